"""Joint-distribution tests: a kernel that is given draws from the model's joint distribution must return such draws.

The data take few values, so all prior draws with the same data share one plan and move as one batch.
"""

from copy import copy
from unittest import mock

import numpy as np
import pymc as pm
import pytest
from arviz_stats.base import array_stats
from scipy import special, stats

from pymc_conjugate.engines.laplace import independent, moves, quadrature
from pymc_conjugate.engines.laplace.anchor import Anchor, Excess
from pymc_conjugate.engines.laplace.approximation import approximate
from pymc_conjugate.engines.laplace.audit import Findings, HeavyTails
from pymc_conjugate.engines.laplace.axes import Axes
from pymc_conjugate.engines.laplace.block import LaplaceConditional
from pymc_conjugate.engines.laplace.transport import Transport
from pymc_conjugate.engines.laplace.whitened import Whitened
from pymc_conjugate.engines.planner import Planner
from pymc_conjugate.engines.route import Options
from pymc_conjugate.mcmc import independence, metropolis
from pymc_conjugate.mcmc.hmc import Metric
from pymc_conjugate.mcmc.modes import Mode

TRIALS, SIZE, LIMIT = 2, 24_000, 4.5


def statistics(log_sigma, u, y):
    """Functions of the parameters, and of the parameters with the data."""
    fit = (y * u - TRIALS * np.logaddexp(0, u)).sum(axis=1)
    z = u / np.exp(log_sigma)[:, None]
    return np.column_stack([log_sigma, log_sigma**2, z, z**2, fit, (y * z).sum(axis=1), log_sigma * y.sum()])


@pytest.fixture(scope="module")
def cases():
    """For each value of the data: the fitted model, its proposal, and exact draws of log sigma and u."""
    rng, found = np.random.default_rng(0), []
    log_sigma = rng.normal(0.4, 0.3, SIZE)
    u = rng.normal(0.5, np.exp(log_sigma)[:, None], (SIZE, 2))
    data = rng.binomial(TRIALS, special.expit(u))
    for y in np.unique(data, axis=0):
        with pm.Model() as model:
            effects = pm.Normal("u", 0.5, pm.LogNormal("sigma", 0.4, 0.3), shape=2)
            pm.Binomial("y", TRIALS, logit_p=effects, observed=y)
        whitened, rows = Whitened(Planner(model).route("laplace"), ["u"]), (data == y).all(axis=1)
        found.append((whitened, approximate(whitened, rng, 1), log_sigma[rows], u[rows], y))
    return found


def poor_transport(proposal):
    coefficients = np.array([[-0.5, 0.1, 0], [1.2, 0, 0.02], [0.25, -0.05, 0], [-0.2, 0, 0]])[:, None].repeat(2, axis=1)
    return Transport(coefficients, proposal.modes[0])


def unmapped(maps, white):
    reference = white
    for _ in range(12):
        mapped, slope = maps(reference)
        reference = reference + (white - mapped) / slope
    return reference


def anchored(fitted, transport):
    """Held away from the mode, where the excess matters most."""
    model = copy(fitted)
    model.transport = transport
    with mock.patch.object(Anchor, "serves", return_value=True):
        model.try_anchor(np.array([0.9]), np.array([[-0.5], [1.3]]), np.random.default_rng(0))
    return model


def worst_drift(cases, move, *, is_anchored=False):
    """How many standard errors the statistics change by when each exact draw is moved a few times."""
    rng, changes = np.random.default_rng(1), []
    for number, (fitted, proposal, log_sigma, u, y) in enumerate(cases):
        model = copy(fitted)
        model.transport = poor_transport(proposal) if number % 3 else None
        model = anchored(model, model.transport) if is_anchored else model
        conditional, _, maps, _ = model.mapped(log_sigma[:, None])
        mean, *axes = (conditional.coloured(np.tile(w[:, None], len(u)))[:2].T for w in np.eye(3, 2, -1))
        white = np.linalg.solve(np.stack(axes, axis=2) - mean[..., None], (u - mean)[..., None])[..., 0]
        with np.errstate(all="ignore"):
            walkers = moves.walkers_at(model, log_sigma[:, None], unmapped(maps, white.T) if maps else white.T)
            for _ in range(16):
                walkers = move(model, walkers, proposal, rng)
        moved = walkers.block.elements[:2].T
        assert np.mean(np.abs(moved - u) > 1e-6) > 0.5
        changes.append(statistics(walkers.points[:, 0], moved, y) - statistics(log_sigma, u, y))
    changes = np.concatenate(changes)
    return np.max(np.abs(changes.mean(axis=0)) / (changes.std(axis=0) / np.sqrt(SIZE) + 1e-12))


def trajectory(_, walkers, __, rng):
    return moves.follow(rng.uniform(0.8, 1.5), 2, walkers, rng)[0]


def stretched_trajectory(_, walkers, __, rng):
    metric = Metric(np.array([[0.6, 0.8]]), np.array([1.7]))
    return moves.follow(rng.uniform(0.4, 0.9), 2, walkers, rng, metric)[0]


def jump(model, walkers, proposal, rng):
    return moves.shift(model, metropolis.independent(proposal.mixture, rng.integers(1, 3)), walkers, rng)


def walk(model, walkers, proposal, rng):
    return moves.shift(model, metropolis.random_walk(proposal.modes[0].root, rng.integers(1, 4)), walkers, rng)


def slide(model, walkers, _, rng):
    return moves.slide(model.axes[0], walkers, rng)


def slide_one_and_follow_the_other(model, walkers, _, rng):
    first = Axes(np.zeros(1, dtype=int), [np.zeros(1, dtype=int)], [np.ones((1, 2))])
    return moves.sweep(model, moves.Tuning(angle=1.0, sliced=[first]), walkers, rng)[0]


def sweep(model, walkers, proposal, rng):
    for move in (jump, trajectory, walk, trajectory):
        walkers = move(model, walkers, proposal, rng)
    return walkers


@pytest.mark.parametrize(
    "move", [trajectory, stretched_trajectory, jump, walk, sweep, slide, slide_one_and_follow_the_other]
)
def test_move_keeps_the_joint_distribution(cases, move):
    assert worst_drift(cases, move) < LIMIT


@pytest.mark.parametrize("move", [sweep, slide])
def test_move_at_an_anchor_keeps_the_joint_distribution(cases, move):
    assert worst_drift(cases, move, is_anchored=True) < LIMIT


def test_drift_shows_a_missing_excess(cases, monkeypatch):
    monkeypatch.setattr(Excess, "__call__", lambda _, elements: np.zeros(elements.shape[1]))
    assert worst_drift(cases, slide, is_anchored=True) > LIMIT


def test_walkers_at_an_anchor_carry_the_models_log_density(cases):
    (fitted, proposal, *_, y), rng = cases[1], np.random.default_rng(3)
    model = anchored(fitted, poor_transport(proposal))
    walkers = moves.walkers_at(model, rng.normal(0.4, 0.3, (20, 1)), rng.normal(size=(2, 20)))
    walkers = walk(model, trajectory(model, walkers, proposal, rng), proposal, rng)
    u, log_sigma = walkers.block.elements[:2].T, walkers.points
    rows = stats.norm.logpdf(u, 0.5, np.exp(log_sigma)) + stats.binom.logpmf(y, TRIALS, special.expit(u))
    np.testing.assert_allclose(walkers.log_joint, rows.sum(axis=1) + stats.norm.logpdf(log_sigma[:, 0], 0.4, 0.3))


@pytest.mark.parametrize(("trials", "serves"), [(400, True), (1, False)])
def test_an_anchor_serves_only_where_the_data_outweigh_the_prior(trials, serves):
    rng = np.random.default_rng(4)
    with pm.Model() as model:
        effects = pm.Normal("u", 0, pm.HalfNormal("sigma"), shape=30)
        pm.Binomial("y", trials, logit_p=effects, observed=rng.binomial(trials, special.expit(rng.normal(size=30))))
    whitened = Whitened(Planner(model).route("laplace"), ["u"])
    proposal = approximate(whitened, rng, 1)
    whitened.try_anchor(proposal.modes[0].point, proposal.tail_points(0.001), rng)
    assert (whitened.anchor is not None) == serves


def test_drift_shows_a_missing_proposal_ratio(cases):
    def faulty(model, walkers, proposal, rng):
        def propose(points, rng):
            return proposal.mixture.draw(rng, len(points)), np.zeros(2 * len(points))

        return moves.shift(model, propose, walkers, rng)

    assert worst_drift(cases, faulty) > 2 * LIMIT


@pytest.mark.parametrize("move", [trajectory, walk])
def test_drift_shows_a_wrong_remainder(cases, move, monkeypatch):
    remainder = LaplaceConditional.remainder
    monkeypatch.setattr(LaplaceConditional, "remainder", lambda self, x: -remainder(self, x))
    assert worst_drift(cases, move) > LIMIT


@pytest.mark.parametrize("is_anchored", [False, True])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_gradient_is_that_of_the_log_weight(cases, is_mapped, is_anchored):
    model, proposal = copy(cases[0][0]), cases[0][1]
    model.transport = poor_transport(proposal) if is_mapped else None
    given = (anchored(model, model.transport) if is_anchored else model).mapped(np.array([[0.2], [1.5]]))
    white, step = np.array([[0.3, -1.0], [1.2, 0.4]]), 1e-6 * np.eye(2)[:, :, None]
    ups, downs = ([given.weighed(white + sign * h).log_weight for h in step] for sign in (1, -1))
    np.testing.assert_allclose(given.gradient(white), (np.array(ups) - downs) / 2e-6, atol=1e-6)


def test_any_transport_map_is_increasing_and_gives_its_slope():
    rng, white = np.random.default_rng(0), np.linspace(-9, 9, 2001)[None]
    for point in rng.normal(0, 3, (30, 1, 1)):
        maps = Transport(rng.normal(size=(4, 1, 3)), Mode(np.zeros(1), 0.0, np.eye(1))).at(point)
        (mapped, slope), (nearby, _) = maps(white), maps(white + 1e-6)
        assert np.all(nearby > mapped)
        np.testing.assert_allclose(slope, (nearby - mapped) / 1e-6, rtol=1e-4)


def worst_gap(cases, tries, monkeypatch, kernel=independent, heavy=()):
    """How many standard errors whole runs of an independence kernel are from the exact draws, pooled over the data."""
    monkeypatch.setattr(independent, "_tries", lambda *_: tries)
    monkeypatch.setattr(independence, "needed_thinning", lambda _: 2)
    rng, gap, variance = np.random.default_rng(2), 0, 0
    findings = Findings(np.zeros(2), np.zeros(2), HeavyTails(np.array(heavy, dtype=int)), 1, 0)
    for model, proposal, log_sigma, u, y in cases:
        state = kernel.sample(model, proposal, findings, Options(len(u), 2, rng, ())).state
        found, exact = statistics(np.log(state["sigma"]), state["u"], y), statistics(log_sigma, u, y)
        error = array_stats.mcse(found.T.reshape(-1, 2, len(u)) + 1e-9 * rng.random((2, len(u))), method="mean")
        gap += len(u) * (found.mean(axis=0) - exact.mean(axis=0))
        variance += len(u) ** 2 * error**2 + len(u) * exact.var(axis=0)
    return np.max(np.abs(gap) / np.sqrt(variance))


@pytest.mark.parametrize("tries", [1, 3])
def test_independence_kernel_gives_the_joint_distribution(cases, tries, monkeypatch):
    assert worst_gap(cases, tries, monkeypatch) < LIMIT


def test_independence_kernel_gives_the_joint_distribution_under_a_poor_transport_map(cases, monkeypatch):
    for model, proposal, *_ in cases:
        monkeypatch.setattr(model, "transport", poor_transport(proposal))
    assert worst_gap(cases, 1, monkeypatch) < LIMIT


@pytest.mark.parametrize("tries", [1, 3])
def test_gap_shows_a_wrong_proposal_density(cases, tries, monkeypatch):
    draw = independent._draw_white

    def faulty(*arguments):
        white, log_proposal = draw(*arguments)
        return 0.85 * white, log_proposal

    monkeypatch.setattr(independent, "_draw_white", faulty)
    assert worst_gap(cases, tries, monkeypatch) > LIMIT


def test_independence_kernel_gives_the_joint_distribution_with_a_heavy_tail(cases, monkeypatch):
    monkeypatch.setattr(HeavyTails, "share", 0.6)
    assert worst_gap(cases, 1, monkeypatch, heavy=[1]) < LIMIT


@pytest.mark.parametrize("nodes", [4, 20])
def test_quadrature_kernel_gives_the_joint_distribution_however_coarse_its_rule(cases, nodes, monkeypatch):
    monkeypatch.setattr(quadrature, "_NODES", nodes)
    assert worst_gap(cases, 1, monkeypatch, quadrature) < LIMIT


def test_gap_shows_nodes_that_are_not_shifted(cases, monkeypatch):
    nodes = quadrature._nodes
    monkeypatch.setattr(quadrature, "_NODES", 4)
    monkeypatch.setattr(quadrature, "_nodes", lambda lines, shifts: nodes(lines, 0.4 + shifts / 5))
    assert worst_gap(cases, 1, monkeypatch, quadrature) > LIMIT
