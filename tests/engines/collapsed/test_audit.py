"""Modes and plateaus that a proposal's own draws would never show. Each model factorises, or has one unknown."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import QUIET, assert_matches
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.engines.collapsed import exploration
from pymc_conjugate.mcmc import search

LOG_SD = np.linspace(-14, 7, 4000)


def assert_share(flags, wanted):
    assert_matches(flags.astype(float), wanted, np.sqrt(wanted * (1 - wanted)))


def variance_components(count):
    """The first two sds may be near zero or not. Returns the model, and each log sd's log masses on a grid."""
    y = np.random.default_rng(3).normal(size=(count, 6))
    y *= np.r_[2.5, 2.7, np.full(count - 2, 7.0)][:, None] / np.sqrt(np.square(y).mean(axis=1, keepdims=True))
    with pm.Model() as model:
        precision = pm.Gamma("precision", 1, 1e-4, shape=(count, 1))
        pm.Normal("y", pm.Normal("u", 0, tau=precision, shape=y.shape), 1, observed=y)
    prior = stats.expon.logpdf(np.exp(-2 * LOG_SD), scale=1e4) - 2 * LOG_SD + np.log(2 * np.diff(LOG_SD)[0])
    return model, prior + stats.norm.logpdf(y[..., None], 0, np.hypot(1, np.exp(LOG_SD))).sum(axis=1)


def assert_plateaus_have_their_weights(posterior, masses):
    for j in (0, 1):
        wanted = special.softmax(masses[j])[np.log(0.3) > LOG_SD].sum()
        assert 0.02 < wanted < 0.98
        assert_share(posterior["precision"][..., j, 0] > 0.3**-2, wanted)


@pytest.mark.parametrize("count", [3, 18, 90])
@pytest.mark.usefixtures("as_a_whole")
def test_plateaus_among_many_scales_have_their_weight_in_draws_and_evidence(count):
    model, masses = variance_components(count)
    assert_plateaus_have_their_weights(pmc.sample(model=model, **QUIET).posterior, masses)
    found = pmc.log_evidence(model, random_seed=1)
    assert found.error < 0.03
    assert found.value == pytest.approx(special.logsumexp(masses, axis=1).sum(), abs=4 * found.error)


@pytest.mark.usefixtures("as_a_whole")
def test_nuts_jumps_onto_the_plateaus_where_no_proposal_fits(monkeypatch):
    monkeypatch.setattr(exploration, "proposal_from_regions", lambda *_: None)
    model, masses = variance_components(22)
    posterior = pmc.sample(500, model=model, tune=150, **QUIET | {"chains": 2}).posterior
    assert posterior.attrs["conjugate_sampler"] == "nuts"
    assert_plateaus_have_their_weights(posterior, masses)


@pytest.mark.usefixtures("as_a_whole")
def test_every_sign_of_many_scales_is_as_likely():
    y = np.random.default_rng(4).normal(0, 3, (14, 8))
    with pm.Model():
        pm.Normal("y", pm.Normal("scale", 0, 3, shape=(14, 1)) * pm.Normal("z", shape=y.shape), 1, observed=y)
        is_positive = pmc.sample(**QUIET).posterior["scale"][..., 0] > 0
    assert_share(is_positive[..., 0], 0.5)
    assert_share(is_positive[..., 3] == is_positive[..., 9], 0.5)


def sinusoid():
    rng = np.random.default_rng(5)
    times = rng.uniform(0, 600, 120)
    y = np.cos(2 * np.pi * times / 0.9) + rng.normal(size=120)
    with pm.Model() as model:
        wave = pt.cos(2 * np.pi * times / pm.Uniform("period", 0.5, 50))
        pm.Normal("y", pm.Normal("amplitude") * wave, 1, observed=y)
    return model, times, y


def test_the_one_narrow_peak_among_a_thousand_periods_is_found():
    model, times, y = sinusoid()
    frequencies = np.arange(0.02, 2, 2e-5)
    waves = np.cos(2 * np.pi * frequencies[:, None] * times)
    precision = 1 + np.square(waves).sum(axis=1)
    masses = (np.square(waves @ y) / precision - np.log(precision)) / 2 + stats.norm.logpdf(y).sum()
    masses += np.log(2e-5 / 49.5 / frequencies**2)
    weights, periods = special.softmax(masses), 1 / frequencies
    assert weights[np.abs(periods - 0.9) < 0.002].sum() > 0.9999
    assert np.mean(np.abs(pmc.sample(model=model, **QUIET).posterior["period"] - 0.9) < 0.002) > 0.998
    found = pmc.log_evidence(model, random_seed=1)
    assert found.value == pytest.approx(special.logsumexp(masses), abs=4 * found.error)


def test_a_search_that_cannot_finish_warns_and_gives_no_evidence(monkeypatch):
    monkeypatch.setattr(search, "_MOST_KNOTS", 3000)
    model = sinusoid()[0]
    with pytest.raises(pmc.NotConjugateError, match="more peaks than could be examined"):
        pmc.log_evidence(model, random_seed=1)
    monkeypatch.setattr("pymc_conjugate.engines.fallback.sample", lambda *_, **__: None)
    with pytest.warns(UserWarning, match="may miss part of the posterior"):
        pmc.sample(20, model=model, tune=20, **QUIET)
    assert [rv.name for rv in pmc.collapse(model).free_RVs] == ["period"]


def observed_through_a_block(mean, y, sd):
    pm.Normal("y", mean + pm.Normal("offset", 0, 0.6 * sd, shape=len(y)), 0.8 * sd, observed=y)


@pytest.mark.parametrize("seed", range(3))
def test_a_ridge_that_narrows_as_it_curves_is_followed(seed):
    with pm.Model():
        a, b = pm.LogNormal("a", 0, 1.2), pm.Normal("b", 0, 2)
        observed_through_a_block((a * pt.sinh(b))[None], [1.0], 0.02)
        found = pmc.log_evidence(random_seed=seed)
    log_a, product = np.linspace(-8, 8, 801)[:, None], np.linspace(0.88, 1.12, 121)
    ratio = product / np.exp(log_a)
    masses = stats.norm.logpdf(log_a, 0, 1.2) + stats.norm.logpdf(np.arcsinh(ratio), 0, 2) - log_a
    masses += stats.norm.logpdf(1, product, 0.02) - np.log1p(ratio**2) / 2 + np.log(0.02 * 0.002)
    assert found.value == pytest.approx(special.logsumexp(masses), abs=4 * found.error)


@pytest.mark.parametrize("seed", range(3))
def test_a_mode_that_no_axis_leads_to_is_found(seed):
    direction = np.resize([1.0, -1.0], 16) / 4
    with pm.Model():
        x = pm.Normal("x", 0, 3, shape=16)
        along = pm.Deterministic("along", x @ direction)
        across = x - along * direction
        observed_through_a_block(pt.concatenate([across, [(along - 0.4) ** 2]]), np.r_[np.zeros(16), 25.0], 0.3)
        draws = pmc.sample(**QUIET | {"random_seed": seed}).posterior["along"]
    grid = np.linspace(-8, 8, 16001)
    weights = special.softmax(stats.norm.logpdf(grid, 0, 3) + stats.norm.logpdf(25, (grid - 0.4) ** 2, 0.3))
    assert_share(draws > 0, weights[grid > 0].sum())


@pytest.mark.parametrize("seed", range(4))
def test_mass_that_rounding_hides_gives_no_evidence(seed):
    with pm.Model(), pytest.raises(pmc.NotConjugateError, match="rounding"):
        shape = pm.LogNormal("shape", 0, 14)
        pm.Poisson("y", pm.Gamma("rate", shape, shape / 5, shape=6), observed=[5, 4, 6, 5, 7, 3])
        pmc.log_evidence(random_seed=seed)
