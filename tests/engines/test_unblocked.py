"""The laplace route with an empty block."""

from functools import partial
from unittest import mock

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from helpers import QUIET, assert_matches, build, quadrature
from pytensor.compile.ops import wrap_py
from pytensor.raise_op import Assert
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.engines.laplace import unblocked
from pymc_conjugate.engines.planner import Planner
from pymc_conjugate.engines.route import Options
from pymc_conjugate.graph.evaluate.density import Unconstrained
from pymc_conjugate.graph.rewrites.non_centring import non_centred

pytestmark = pytest.mark.filterwarnings("error::pymc_conjugate.errors.InternalErrorWarning", "error::RuntimeWarning")
RNG = np.random.default_rng(0)
X, Y = RNG.uniform(0, 3, 12), RNG.normal(1, 1, 12)


def extremes(value, location, shape):
    t = 1 + shape * (value - location)
    return pt.switch(t > 0, -(1 + 1 / shape) * pt.log(t) - t ** (-1 / shape), -np.inf)


SMALL = {
    "lifetimes": lambda: pm.Weibull("y", pm.Gamma("a", 2, 1), pm.LogNormal("b", 0, 1), observed=X),
    "saturation": lambda: pm.Gumbel("y", pm.Gamma("a", 2, 1) * X / (pm.LogNormal("b", 0, 1) + X), 1, observed=Y),
    "two modes": lambda: pm.Logistic("y", pm.Logistic("a", 0.5, 0.7) ** 2, pm.LogNormal("b", -1, 0.5), observed=Y + 2),
    "moving edge": lambda: pm.CustomDist("y", pm.Logistic("a", 0, 0.5), pm.Beta("b", 2, 4), logp=extremes, observed=Y),
}


@pytest.mark.parametrize("name", SMALL)
def test_draws_and_evidence_match_quadrature(name):
    model = build(SMALL[name])
    reference, posterior = quadrature(model, -8, 8, 401), pmc.sample(model=model, **QUIET).posterior
    assert posterior.attrs["conjugate_method"] == "laplace"
    for variable in "ab":
        assert_matches(posterior[variable], reference.mean[variable], reference.sd[variable])
    if name != "moving edge":
        found = pmc.log_evidence(model, random_seed=1)
        assert found.value == pytest.approx(reference.log_evidence, abs=4 * found.error)


def test_log_gammas_that_cancel_far_out_raise_no_peaks():
    rng = np.random.default_rng(2)
    counts = rng.geometric(rng.beta(2, 8, 400))
    with pm.Model() as model:
        share, size = pm.Uniform("a", 0, 1), pm.Pareto("b", 1, 1)
        a, b = share * size, (1 - share) * size
        rising = pt.gammaln(b + counts - 1) - pt.gammaln(b) + pt.gammaln(size) - pt.gammaln(size + counts)
        pm.Potential("lifetimes", pt.log(a) + rising)
    far = {"a": np.full(2, 0.2), "b": np.array([10, 1e40])}
    assert list(np.isnan(Planner(model).route("laplace").log_density(far))) == [False, True]
    reference, posterior = quadrature(model, -4, 6, 201), pmc.sample(model=model, **QUIET).posterior
    assert posterior.attrs["conjugate_method"] == "laplace"
    assert_matches(posterior["a"], reference.mean["a"], reference.sd["a"])


def test_a_scan_is_sampled():
    with pm.Model():
        rate = pm.Beta("rate", 2, 2)
        path = pytensor.scan(
            lambda x, last, rate: pt.tanh(x - rate * last), [X], [pt.ones(())], [rate], return_updates=False
        )
        pm.Normal("y", path, observed=Y)
        found = pmc.sample(**QUIET).posterior
    grid, path, masses = np.linspace(0, 1, 1001)[1:-1], 1.0, 0.0
    for x, y in zip(X, Y, strict=True):
        masses = masses + stats.norm.logpdf(y, path := np.tanh(x - grid * path))
    weights = special.softmax(masses + stats.beta.logpdf(grid, 2, 2))
    assert found.attrs["conjugate_method"] == "laplace"
    assert_matches(found["rate"], weights @ grid, np.sqrt(weights @ grid**2 - (weights @ grid) ** 2))


def test_it_is_the_second_chance_of_a_forced_route():
    model = build(lambda: pm.Poisson("y", pt.exp(pm.Normal("a")), observed=[2, 0, 3]))
    with mock.patch("pymc_conjugate.engines.laplace.run.sample", side_effect=pmc.NotConjugateError("planted")):
        found = pmc.sample(model=model, method="laplace", **QUIET).posterior["a"]
    reference = quadrature(model)
    assert_matches(found, reference.mean["a"], reference.sd["a"])


def test_single_precision_is_kept():
    with pytensor.config.change_flags(floatX="float32"):
        found = pmc.sample(model=build(SMALL["lifetimes"]), **QUIET).posterior
    reference = quadrature(build(SMALL["lifetimes"]))
    assert found["a"].dtype == np.float32
    assert_matches(found["a"], reference.mean["a"], reference.sd["a"])


def observe(mean):
    pm.Gumbel("y", mean, 1, observed=Y)


@wrap_py([pt.dscalar], [pt.dscalar])
def black_box(x):
    raise AssertionError("it must not be run")


LEFT_TO_PYMC = {
    "plateau": lambda: observe(pt.tanh(pm.Flat("a"))),
    "level": lambda: observe(0 * pm.HalfFlat("a")),
    "ridge": lambda: observe(pm.Flat("a") + pm.Flat("b")),
    "own code": lambda: observe(black_box(pm.Logistic("a"))),
    "ode": lambda: observe(
        pm.ode.DifferentialEquation(lambda y, t, p: -p[0] * y[0], [1.0], n_states=1, n_theta=1)(
            [1.0], [pm.Beta("a", 2, 2)]
        )[0]
    ),
    "assertion": lambda: observe(Assert()((a := pm.Logistic("a")) ** 3, a < 6)),
    "simulator": lambda: pm.Simulator("y", lambda rng, a, size: rng.normal(a, 1, size), pm.Logistic("a"), observed=Y),
    "noise": lambda: observe(pm.Logistic("a") + pm.Normal.dist()),
    "too many": lambda: observe(pt.tanh(pm.Logistic("a", shape=33)).sum()),
}


@pytest.mark.filterwarnings("ignore:The draws may miss")
@pytest.mark.parametrize("name", LEFT_TO_PYMC)
def test_what_it_cannot_do_goes_to_pymc(name):
    with mock.patch("pymc_conjugate.engines.fallback.sample") as fallback:
        assert pmc.sample(model=build(LEFT_TO_PYMC[name]), **QUIET) is fallback.return_value


@pytest.mark.filterwarnings("ignore:The draws may miss")
def test_a_centred_funnel_is_sampled_down_to_its_neck():
    model = build(lambda: observe(1e-4 * pt.tanh(pm.Logistic("x", 0, pm.LogNormal("s", 0, 3), shape=4)).sum()))
    posterior = (tree := pmc.sample(model=model, **QUIET)).posterior
    assert posterior.attrs["conjugate_method"] == "laplace"
    # The data say next to nothing, so this is the prior.
    assert_matches(np.log(posterior["s"]), 0, 3)
    point = {"s_log__": np.log(posterior["s"].values[0, 0]), "x": posterior["x"].values[0, 0]}
    assert tree.sample_stats["lp"].values[0, 0] == pytest.approx(model.compile_logp(mode="FAST_COMPILE")(point))


@pytest.mark.parametrize("seed", range(3))
def test_a_funnel_about_a_known_centre_has_no_evidence(seed):
    model = build(lambda: observe(1e-4 * pt.tanh(pm.Logistic("x", 0, pm.LogNormal("s", 0, 3), shape=4)).sum()))
    with pytest.raises(pmc.NotConjugateError, match="a part that the proposal lacks"):
        pmc.log_evidence(model, random_seed=seed)


@pytest.mark.parametrize("seed", [1, 8])
def test_a_funnel_of_skewed_effects_under_a_rate_has_no_evidence(seed):
    with pm.Model(), pytest.raises(pmc.NotConjugateError, match="a part that the proposal lacks"):
        x = pm.Weibull("x", pm.LogNormal("rate", 1, 3) + 0.5, pt.exp(pm.Normal("centre", 0, 0.5)), shape=3)
        pm.Normal("y", 3 * pt.tanh(x / 3), observed=[0.2, -0.6, 1.1])
        pmc.log_evidence(random_seed=seed)


def test_the_search_stops_at_its_allowance_unless_forced(monkeypatch):
    monkeypatch.setattr(unblocked, "_FEWEST_POINTS", 0)
    monkeypatch.setattr(unblocked, "_SEARCH_SHARE", 1e-3)
    model = build(SMALL["lifetimes"])
    with mock.patch("pymc_conjugate.engines.fallback.sample") as fallback:
        assert pmc.sample(model=model, **QUIET) is fallback.return_value
    assert pmc.sample(model=model, method="laplace", **QUIET).posterior.sizes["draw"] == 1000


def test_a_wrong_sum_is_caught_by_the_models_density(monkeypatch):
    monkeypatch.setattr("pymc_conjugate.graph.evaluate.sums._weighted", lambda weights, values: values.sum(axis=1))
    with pytest.warns(UserWarning, match="disagrees"), pytest.raises(pmc.NotConjugateError):
        Planner(build(SMALL["lifetimes"])).route("laplace")


@pytest.mark.parametrize("seed", [1, 2])
def test_modes_that_no_axis_or_mirror_joins_are_all_weighed(seed):
    beacons = np.array([3 + 1j, 7 + 3j])
    ranges = np.abs(np.array([[2.2 + 5.4j], [3.9 + 6.1j], [1.7 + 7j]]) - beacons)
    with pm.Model() as model:
        east, north = pm.Normal("east", 4, 8, shape=(3, 1)), pm.Normal("north", 2, 8, shape=(3, 1))
        pm.Normal("y", pt.sqrt((east - beacons.real) ** 2 + (north - beacons.imag) ** 2), 0.1, observed=ranges)
    route = unblocked.plan(Planner(model).structure, forced=True)
    found = unblocked.sample(route, Options(draws=500, chains=2, rng=np.random.default_rng(seed), wanted=()))
    # The prior's centre is almost on the line through the beacons, so either side of it is about as likely.
    is_north = found.state["north"] > 1 + (found.state["east"] - 3) / 2
    assert found.attrs["conjugate_modes"] == 8
    assert is_north.mean(axis=0) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("prior", [pm.Logistic, pm.LogNormal, partial(pm.StudentT, nu=4)])
def test_coordinates_that_are_not_centred_have_the_right_jacobian(prior):
    with pm.Model() as model:
        scale = {"s" if prior is pm.Logistic else "sigma": pm.HalfNormal("sd")}
        pm.Normal("y", pt.tanh(prior("x", mu=pm.Normal("mu"), **scale, shape=2)), observed=[0.3, -0.2])
    graph = non_centred(Planner(model).graph)
    space, point = Unconstrained(graph, list(graph.latents)), np.random.default_rng(0).normal(size=(1, 4))
    state, log_jacobian = space.constrain(point)
    nudged, _ = space.constrain(point + 1e-7 * np.eye(4))
    slopes = np.column_stack([nudged[name] - state[name] for name in graph.latents]) / 1e-7
    np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(slopes)[1], atol=1e-5)
    np.testing.assert_allclose(space.unconstrain(state), point)
