"""Modes at which two effects of one group have changed together."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hard_models import absorbed
from helpers import assert_matches
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.mcmc.profiles import Box
from pymc_conjugate.mcmc.search import UnfinishedSearchError, find_modes

GROUPS = 12


def modes_of(doubtful):
    """Of narrow pairs at (1, -1), the first few of which are as likely to be at (-0.5, 2)."""

    def log_density(points):
        pairs = points.reshape(len(points), 2, GROUPS)
        near, far = (-np.square((pairs - [[x], [y]]) / 0.05).sum(axis=1) / 2 for x, y in ((1, -1), (-0.5, 2)))
        return np.logaddexp(near, np.where(np.arange(GROUPS) < doubtful, far, -np.inf)).sum(axis=1)

    zeros, groups = np.zeros(2 * GROUPS), [np.arange(2 * GROUPS).reshape(2, -1).T]
    box = Box(zeros, zeros - 10, zeros + 10, zeros == 0, np.arange(2).repeat(GROUPS))
    return find_modes(log_density, box, 2000, np.random.default_rng(0), groups=groups).modes


@pytest.mark.parametrize("doubtful", [0, 1, 3])
def test_every_combination_of_the_groups_modes_is_found(doubtful):
    found = [tuple(mode.point[:GROUPS] < 0) for mode in modes_of(doubtful)]
    assert len(found) == len(set(found)) == 2**doubtful


def test_too_many_combinations_leave_the_search_unfinished():
    with pytest.raises(UnfinishedSearchError, match="many groups"):
        modes_of(8)


@pytest.mark.parametrize("groups", [8, 14])
def test_one_subject_whose_rates_may_swap_has_both_modes_in_a_small_model(groups):
    rng, times, noise = np.random.default_rng(groups), np.geomspace(0.1, 8, 8), 0.04
    means = np.tile([1.0, -1], (groups, 1))
    rates, means[0] = rng.normal(means, 0.1), [0.35, 0.25]
    rates[0] = 1.0, -0.4
    y = rng.normal(absorbed(times, rates[:, :1], rates[:, 1:], np), noise)
    with pm.Model() as model:
        a, b = (pt.log(pm.LogNormal(name, means[:, k], 0.3))[:, None] for k, name in enumerate("ab"))
        # A shared noise keeps the subjects in one part, and is so well known that each can be integrated alone.
        pm.Normal("y", absorbed(times, a, b, pt), tau=pm.Gamma("tau", 1e6, 1e6 * noise**2), observed=y)
    tree = pmc.sample(model=model, random_seed=1, progressbar=False)
    a, b = np.meshgrid(*[np.linspace(-2, 2.5, 500)] * 2)
    log_rows = stats.norm.logpdf(y[0], absorbed(times, a[..., None], b[..., None], np), noise).sum(axis=-1)
    mass = special.softmax(log_rows + stats.norm.logpdf(a, 0.35, 0.3) + stats.norm.logpdf(b, 0.25, 0.3))[a > b].sum()
    assert 0.1 < mass < 0.9
    is_faster = (tree.posterior["a"].values > tree.posterior["b"].values)[..., 0]
    assert_matches(is_faster, mass, np.sqrt(mass * (1 - mass)))
