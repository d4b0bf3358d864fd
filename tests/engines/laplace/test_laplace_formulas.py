"""Rows of any density above Gaussian effects, against PyMC's own density and against quadrature."""

from contextlib import suppress

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hard_models import FIRST_ROW_SEED, absorbed, hard_model
from helpers import PYTHON, QUIET, assert_matches, build, quadrature
from pymc.logprob.utils import ParameterValueError
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.engines.laplace import choice
from pymc_conjugate.engines.laplace.approximation import approximate
from pymc_conjugate.engines.laplace.axes import Lines
from pymc_conjugate.engines.laplace.newton import Newton
from pymc_conjugate.engines.laplace.quadrature import Integrated
from pymc_conjugate.engines.laplace.whitened import Whitened
from pymc_conjugate.engines.planner import Planner

pytestmark = pytest.mark.filterwarnings("error::pymc_conjugate.errors.DerivationWarning")

RNG = np.random.default_rng(11)
ROWS, GROUPS = 48, 6
X, GROUP = RNG.normal(size=ROWS), np.arange(ROWS) % GROUPS
REAL, POSITIVE, SHARE = RNG.normal(size=ROWS) + X / 2, RNG.gamma(3, 0.4, ROWS), RNG.beta(3, 3, ROWS)
COUNTS, GRADES = RNG.poisson(2, ROWS) * (RNG.random(ROWS) < 0.7), RNG.integers(0, 4, ROWS)
FLIPS, WEIGHTS = RNG.random(ROWS) < special.expit(X), RNG.integers(0, 3, ROWS) * 0.7
CHOICES = RNG.multinomial(5, [0.2, 0.3, 0.5], ROWS)
ORDERED = pm.distributions.transforms.ordered


def scale(name="s"):
    return pm.LogNormal(name, 0, 0.3)


def cutpoints(count=3):
    return pm.Normal("cuts", np.linspace(-1, 1, count), transform=ORDERED)


def shares(e):
    return pm.math.softmax(pt.stack([0 * X, e, -e / 2 + pm.Normal("other") * X], axis=1), axis=1)


def gamma(e):
    alpha = scale()
    return pm.Gamma.dist(alpha, alpha / pt.exp(e))


def observed(dist, data):
    return lambda e: pm.modelcontext(None).register_rv(dist(e), "y", observed=data)


def stick_breaking(e):
    stops = pm.math.sigmoid(pm.Normal("stops", shape=3) - e[:, None])
    left = pt.concatenate([pt.ones((ROWS, 1)), pt.cumprod(1 - stops, axis=1)], axis=1)
    return pm.Categorical("y", left * pt.concatenate([stops, pt.ones((ROWS, 1))], axis=1), observed=GRADES)


LIKELIHOODS = {
    "ordered_logit": lambda e: pm.OrderedLogistic("y", e, cutpoints(), observed=GRADES),
    "ordered_logit_wide": lambda e: pm.OrderedLogistic("y", e, cutpoints(8), observed=np.arange(ROWS) % 9),
    "ordered_probit": lambda e: pm.OrderedProbit("y", e, cutpoints(), observed=GRADES),
    "ordered_probit_scaled": lambda e: pm.OrderedProbit("y", e, [-1, 0, 1.5], scale(), observed=GRADES),
    "stick_breaking": stick_breaking,
    "softmax": lambda e: pm.Categorical("y", shares(e), observed=GRADES % 3),
    "multinomial": lambda e: pm.Multinomial("y", 5, shares(e), observed=CHOICES),
    "gamma": observed(gamma, POSITIVE),
    "gamma_by_mean": lambda e: pm.Gamma("y", mu=pt.exp(e), sigma=scale(), observed=POSITIVE),
    "beta": lambda e: pm.Beta("y", mu=pm.math.sigmoid(e), nu=5 * scale(), observed=SHARE),
    "beta_binomial": lambda e: pm.BetaBinomial("y", pt.exp(e), scale(), 9, observed=COUNTS),
    "wald": lambda e: pm.Wald("y", pt.exp(e), scale(), observed=POSITIVE),
    "logistic": lambda e: pm.Logistic("y", e, scale(), observed=REAL),
    "asymmetric_laplace": lambda e: pm.AsymmetricLaplace("y", mu=e, b=scale(), q=0.8, observed=REAL),
    "spread": lambda e: pm.Normal("y", e, pt.exp(pm.Normal("c", 0, 0.3, shape=GROUPS)[GROUP]), observed=REAL),
    "volatility": lambda e: pm.StudentT("y", 5 * scale(), lam=pt.exp(-2 * e), observed=REAL),
    "zero_inflated": lambda e: pm.ZeroInflatedNegativeBinomial(
        "y", pm.math.sigmoid(1 - e), pt.exp(e), scale(), observed=COUNTS
    ),
    "hurdle": lambda e: pm.HurdlePoisson("y", pm.Beta("psi", 2, 2), pt.exp(e), observed=COUNTS),
    "truncated": lambda e: pm.TruncatedNormal("y", e, scale(), lower=0, observed=POSITIVE),
    "censored": lambda e: pm.Censored(
        "y", pm.Weibull.dist(scale(), pt.exp(e)), lower=0.5, upper=1.5, observed=POSITIVE.clip(0.5, 1.5)
    ),
    "guessing": lambda e: pm.Bernoulli("y", 0.2 + 0.8 * pm.math.sigmoid(e), observed=FLIPS),
    "identity_link": lambda e: pm.Poisson("y", 2 + e, observed=COUNTS),
    "nonlinear_mean": lambda e: pm.Normal("y", pt.exp(e) / (1 + pt.exp(e * X)), scale(), observed=REAL),
    "weighted": lambda e: pm.Potential("y", (WEIGHTS * pm.logp(gamma(e), POSITIVE)).sum()),
    "written_out": lambda e: pm.Potential("y", pt.sum(COUNTS * e) - pt.sum(pt.exp(e))),
    "custom": lambda e: pm.CustomDist("y", e, logp=lambda y, m: m - y - pt.exp(m - y), observed=REAL),
}


def mixed_model(respond):
    def write():
        effects = pm.HalfNormal("sd", 0.5) * pm.Normal("z", shape=GROUPS)
        respond(pm.Normal("a", 0, 0.5) + pm.Normal("b", 0, 0.5) * X + effects[GROUP])

    return build(write)


def dispersed(route, rng, spread):
    """A value of the hyperparameters, and several of the block."""
    state, _ = route.space.constrain(rng.normal(0, 0.5, (1, route.space.size)))
    elements = rng.normal(0, spread, (route.block.layout.constant + 1, 6))
    elements[-1] = 1
    return state, elements


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_density_is_pymcs_and_slopes_are_its_derivatives(name):
    model, rng = mixed_model(LIKELIHOODS[name]), np.random.default_rng(0)
    route = Planner(model).route("laplace")
    block, plain = route.block, pm.model.transform.remove_value_transforms(model)
    assert block.has_formulas
    assert {"z", "b"} <= set(block.names)
    compiled = plain.compile_logp(mode=PYTHON)

    def logp(point):
        with suppress(ParameterValueError):
            return compiled(point)
        return -np.inf

    for spread in (0.3, 1.5):
        state, elements = dispersed(route, rng, spread)
        values = state | block.split(elements)
        wanted = [logp({key: x[i % len(x)] for key, x in values.items()}) for i in range(elements.shape[1])]
        found = block.log_density(state, elements) + route.marginal.other_density(state)
        # PyMC rounds probabilities to zero sooner.
        np.testing.assert_allclose(np.maximum(found, -1000), np.fmax(wanted, -1000), rtol=1e-8)
    state, elements = dispersed(route, rng, 0.2)
    features, step = block.feature_values(state), 1e-7 * rng.normal(size=elements.shape)
    for tile in (rows.tile for rows in block.observations):
        eta, dispersion = tile.predictors(features, elements), tile.dispersion(features)
        move = tile.moves(features, step)
        rise = tile.response.log_likelihood(eta + move, dispersion) - tile.response.log_likelihood(
            eta - move, dispersion
        )
        np.testing.assert_allclose(
            np.vecdot(tile.response.slope(eta, dispersion), 2 * move), rise, rtol=1e-4, atol=1e-12
        )


SMALL = [
    "ordered_probit_scaled",
    "softmax",
    "gamma",
    "asymmetric_laplace",
    "zero_inflated",
    "censored",
]


@pytest.mark.parametrize("name", SMALL)
def test_draws_and_evidence_match_quadrature(name, monkeypatch):
    monkeypatch.setattr(choice, "FEW_UNKNOWNS", 0)
    model = build(lambda: LIKELIHOODS[name](pm.Normal("b", 0.2, 0.5) * (1 + X / 3)))
    assert Planner(model).route("laplace").block.has_formulas
    posterior, wanted = pmc.sample(model=model, method="laplace", **QUIET).posterior, quadrature(model, -2.5, 2.5, 81)
    for latent in model.free_RVs:
        assert_matches(posterior[latent.name], wanted.mean[latent.name], wanted.sd[latent.name])
    found = pmc.log_evidence(model, random_seed=1)
    assert abs(found.value - wanted.log_evidence) < 4 * found.error + 1e-3


def test_newtons_method_comes_back_from_far_along_a_straight_slope(monkeypatch):
    monkeypatch.setattr(choice, "FEW_UNKNOWNS", 0)
    model = build(lambda: pm.Logistic("y", pm.Normal("mu", 0, 1e6, shape=2)[GROUP % 2], 1, observed=REAL))
    block = Planner(model).route("laplace").block
    fit = Newton(block, np.random.default_rng(0))
    fit({})
    start = block.condition({}).element_means()
    start[:-1] += 300_000
    assert fit.run({}, start)
    wanted = [stats.logistic.fit(rows, fscale=1)[0] for rows in REAL.reshape(-1, 2).T]
    assert block.split(block.condition({}).element_means())["mu"][0] == pytest.approx(wanted, abs=0.1)


@pytest.mark.parametrize("batch", [2, 16])
@pytest.mark.parametrize("slopes", [False, True], ids=["cutpoints", "two predictors"])
def test_gradient_is_that_of_the_remainder(slopes, batch):
    rng = np.random.default_rng(0)
    person, item = np.divmod(np.arange(60 * 8), 8)
    with pm.Model() as model:
        eta = (pm.HalfNormal("sd") * pm.Normal("z", shape=60))[person] + pm.Normal("ease", shape=8)[item] + item / 9
        eta *= pm.LogNormal("slope", 0, 0.3, shape=8)[item] if slopes else 1
        pm.OrderedLogistic("y", eta, cutpoints(), observed=rng.integers(4, size=len(item)), compute_p=False)
    whitened = Whitened(Planner(model).route("laplace"), [])
    Newton(whitened.block, rng)(whitened.space.constrain(np.zeros((1, whitened.space.size)))[0])
    given = whitened.given(rng.normal(0, 0.2, (batch, whitened.space.size)))
    white, direction = rng.normal(size=(2, whitened.size, batch))
    up, down = (given.weighed(white + step * direction).remainder for step in (1e-5, -1e-5))
    np.testing.assert_allclose((given.gradient(white) * direction).sum(axis=0), (up - down) / 2e-5, atol=1e-5)


def test_a_parameter_check_is_a_wall(monkeypatch):
    """Rows with no count have a finite formula at negative rates, which only PyMC's check rules out."""
    monkeypatch.setattr(choice, "FEW_UNKNOWNS", 0)
    dose, counts = np.linspace(0, 1, 12), np.array([3, 2, 1, 2, 1, 1, 2, 1, 1, 0, 0, 0])
    model = build(lambda: pm.Poisson("y", 2 + pm.Normal("b", -1, 0.6) * dose, observed=counts))
    grid = np.linspace(-2, 3, 5001)[1:]
    heights = stats.norm.logpdf(grid, -1, 0.6) + stats.poisson.logpmf(counts, 2 + grid[:, None] * dose).sum(axis=1)
    weights, draws = special.softmax(heights), pmc.sample(model=model, method="laplace", **QUIET).posterior["b"]
    assert_matches(draws, weights @ grid, np.sqrt(weights @ grid**2 - (weights @ grid) ** 2))


def effects_by_quadrature(log_prior, log_likelihood, grid):
    """Means and sds of independent effects and the log evidence, from an even grid."""
    heights = log_prior(grid) + np.array([log_likelihood(group, grid[:, None]).sum(axis=1) for group in range(24)])
    weights = special.softmax(heights, axis=1)
    mean = weights @ grid
    return mean, np.sqrt(weights @ grid**2 - mean**2), special.logsumexp(heights, axis=1, b=grid[1] - grid[0]).sum()


PRIORS = {
    "LogNormal": (lambda: pm.LogNormal("u", 0.2, 0.6, shape=24), stats.lognorm(0.6, scale=np.exp(0.2))),
    "Gamma": (lambda: pm.Gamma("u", 4, 3, shape=24), stats.gamma(4, scale=1 / 3)),
    "Uniform": (lambda: pm.Uniform("u", 0.2, 4, shape=24), stats.uniform(0.2, 3.8)),
}


@pytest.mark.parametrize("name", PRIORS)
def test_effects_with_any_prior_join_the_block(name):
    (prior, known), times = PRIORS[name], np.random.default_rng(1).weibull(2, (24, 5)) * 1.3
    model = build(lambda: pm.Logistic("y", prior()[:, None], 0.4, observed=times))
    mean, sd, evidence = effects_by_quadrature(
        known.logpdf, lambda group, u: stats.logistic.logpdf(times[group], u, 0.4), np.linspace(0.0005, 7.9995, 8000)
    )
    tree = pmc.sample(2000, model=model, method="laplace", **QUIET)
    assert Planner(model).route("laplace").block.names == ("u",)
    assert_matches(tree.posterior["u"], mean, sd)
    found = pmc.log_evidence(model, random_seed=1)
    assert abs(found.value - evidence) < 4 * found.error


def test_a_density_that_rounds_to_infinity_far_out_is_no_peak():
    """PyMC's zero-truncated Poisson has one below a log rate of -37, which the scans of a long tail reach."""
    model = mixed_model(LIKELIHOODS["hurdle"])
    whitened, state = Whitened(Planner(model).route("laplace"), ()), {"sd": np.ones(1), "psi": np.full(1, 0.5)}
    Newton(whitened.block, np.random.default_rng(0))(state)
    lines = Lines(whitened.block.condition(state), whitened.axes[0], np.zeros((whitened.size, 1)))
    with np.errstate(all="ignore"):
        heights = lines.log_density(np.linspace(-400, 0, 81)[:, None, None] * np.ones(len(whitened.axes[0].members)))
    assert np.all(heights[0] < heights[-1])
    assert heights.max() < np.inf


def test_all_that_reads_an_unconstrained_effect_sees_its_own_values():
    def write():
        u = pm.Gamma("u", 4, pm.LogNormal("rate", 1, 0.2), shape=24)
        pm.Logistic("y", u[np.arange(ROWS) % 24], 0.4, observed=POSITIVE)
        pm.Deterministic("twice", 2 * u)

    model = build(write)
    tree = pmc.sample(300, model=model, method="laplace", **QUIET)
    first = tree.posterior.isel(chain=0, draw=0)
    point = {"u_log__": np.log(first["u"].values), "rate_log__": np.log(first["rate"].values)}
    np.testing.assert_allclose(tree.sample_stats["lp"][0, 0], model.compile_logp(mode=PYTHON)(point))
    with model:
        pm.Normal("later", model["u"], 1e-9)
    some = pmc.sample(300, model=model, method="laplace", var_names=["twice", "later"], **QUIET).posterior
    np.testing.assert_allclose(some["twice"], 2 * some["later"].values, atol=1e-6)
    np.testing.assert_allclose(some["later"].mean(), tree.posterior["u"].mean(), rtol=0.02)


def test_nodes_fill_only_the_range_of_an_effect_whose_prior_is_not_gaussian():
    hard, rng = hard_model(FIRST_ROW_SEED + 121), np.random.default_rng(0)
    whitened = Whitened(Planner(hard.model).route("laplace"), ())
    peak = approximate(whitened, rng, cores=1).modes[0]
    assert Integrated(whitened).estimate(np.tile(peak.point, (50, 1)), rng)["log_density"].std() < 0.3


def test_the_block_follows_the_cutpoints():
    """The effects' mean is confounded with the cutpoints, so fixed pseudo-observations would make them far too sure."""
    route = Planner(mixed_model(LIKELIHOODS["ordered_logit"])).route("laplace")
    block, point = route.block.copy(), np.array([[-0.5, -1.0, 0.0, 0.0]])
    states = [route.space.constrain(point + shift)[0] for shift in (0, np.array([0, 0.3, 0, 0]))]
    Newton(block, np.random.default_rng(0))(states[0])
    before, followed = (block.condition(state).mean()["a"] for state in states)
    Newton(block, np.random.default_rng(0))(states[1])
    refitted = block.condition(states[1]).mean()["a"]
    assert abs(refitted - before) > 0.1
    assert abs(followed - refitted) < 0.1 * abs(refitted - before)


def test_a_remainder_that_cancels_the_approximation_raises_no_false_peak():
    """At tiny scales the pseudo-observations of standardised residuals are enormous, and so is what corrects them."""
    data = np.random.default_rng(3).normal(size=(200, 4))

    def write():
        root, _, _ = pm.LKJCholeskyCov("root", n=4, eta=2, sd_dist=pm.Exponential.dist(1))
        pm.MvStudentT("y", nu=5, mu=pm.Normal("mean", shape=4), chol=root, observed=data)

    posterior = pmc.sample(model=build(write), method="laplace", **QUIET).posterior
    assert "conjugate_kernel" in posterior.attrs
    np.testing.assert_allclose(posterior["mean"].mean(("chain", "draw")), data.mean(axis=0), atol=0.1)


def mirrored():
    rng = np.random.default_rng(2)
    flips = rng.random((30, 25)) < special.expit(2 * np.outer(rng.normal(size=30), rng.normal(size=25)))
    pm.Bernoulli("y", logit_p=pm.Normal("p", shape=(30, 1)) * pm.Normal("q", shape=25), observed=flips)


def periodic():
    rng = np.random.default_rng(2)
    times = rng.uniform(0, 10, (35, 20))
    data = np.sin(times * rng.normal(2, 0.5, (35, 1))) + rng.normal(0, 0.3, times.shape)
    pm.Normal("y", pt.sin(times * pm.Normal("w", 2, 1, shape=(35, 1))), 0.3, observed=data)


def rotating():
    rng = np.random.default_rng(1)
    row, column = rng.integers(30, size=900), rng.integers(20, size=900)
    counts = rng.poisson(np.exp(0.6 * np.vecdot(rng.normal(size=(30, 2))[row], rng.normal(size=(20, 2))[column])))
    eta = (pm.Normal("u", shape=(30, 2))[row] * pm.Normal("v", shape=(20, 2))[column]).sum(axis=1)
    pm.Poisson("y", pt.exp(eta), observed=counts)


@pytest.mark.parametrize(
    ("write", "reason"),
    [(mirrored, "separate modes"), (periodic, "several peaks|separate modes"), (rotating, "does not settle")],
)
def test_a_block_with_rival_modes_is_refused(write, reason):
    with pytest.raises(pmc.NotConjugateError, match=reason):
        pmc.sample(model=build(write), method="laplace", **QUIET)


@pytest.mark.parametrize("groups", [3, 12, 100])
def test_one_subject_whose_rates_may_swap_is_found_among_any_number(groups):
    rng, times, means = np.random.default_rng(groups), np.geomspace(0.1, 8, 10), np.tile([1.0, -1, 0], (groups, 1))
    rates, means[0] = rng.normal(means, 0.3), 0.02 * means[0]
    rates[0] = 0.7, -0.7, 0

    def level(p, math):
        return absorbed(times, p[:, :1], p[:, 1:2], math) * math.exp(p[:, 2:])

    def write():
        effects = pm.Normal("mean", 0, 0.1, shape=3) + pm.LogNormal("sd", -1, 0.2) * pm.Normal("z", shape=(groups, 3))
        pm.Normal("y", level(means + effects, pt), 0.02, observed=rng.normal(level(rates, np), 0.02))

    with pytest.raises(pmc.NotConjugateError, match="some group have separate modes"):
        pmc.sample(model=build(write), method="laplace", **QUIET)


def test_no_later_route_gives_an_evidence_that_lacks_a_groups_other_mode():
    with pytest.raises(pmc.NotConjugateError, match="separate modes"):
        pmc.log_evidence(hard_model(FIRST_ROW_SEED + 77).model, random_seed=1)


@pytest.mark.parametrize("by_row", [False, True])
def test_a_check_in_a_branch_that_is_not_taken_is_no_wall(by_row):
    """With a negative `tail` the rows are Normal, and PyMC ignores the check of the other branch."""

    def respond(e):
        tail = pm.Normal("tail")
        heavy = pm.logp(pm.Logistic.dist(e, tail * pt.exp(e) if by_row else tail), REAL)
        pm.Potential("y", pt.switch(tail > 0, heavy, pm.logp(pm.Normal.dist(e), REAL)))

    with pytest.raises(pmc.NotConjugateError, match="may hide a check"):
        choice.choose(Planner(mixed_model(respond)).structure)


def test_a_mixture_whose_components_may_swap_is_left_to_the_sweep():
    model = mixed_model(lambda e: pm.NormalMixture("y", [0.5, 0.5], pt.stack([e, -e], axis=1), 1, observed=REAL))
    assert not any(getattr(route, "block", None) for route in Planner(model).routes("laplace"))
