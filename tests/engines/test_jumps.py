"""NUTS with jumps between the modes that a route has found."""

from unittest import mock

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from helpers import assert_matches

import pymc_conjugate as pmc
from pymc_conjugate.engines import fallback


def with_free_signs(count):
    """Each set of effects may change its sign with its mean, so all combinations of signs weigh the same."""
    rng = np.random.default_rng(0)
    groups, x = rng.integers(22, size=(count, 400)), rng.random((count, 400))
    with pm.Model() as model:
        effects = [pm.Normal(f"effects{k}", pm.Normal(f"mean{k}"), 0.1, shape=22) for k in range(count)]
        eta = sum(effect[group] ** 2 * own for effect, group, own in zip(effects, groups, x, strict=True))
        pm.Poisson("y", pt.exp(1 + eta), observed=rng.poisson(np.exp(1 + x.sum(axis=0))))
    return model


def test_every_mode_that_the_restarts_reach_is_weighed():
    with pytest.warns(UserWarning, match="may miss part of the posterior"):
        tree = pmc.sample(400, tune=200, model=with_free_signs(2), random_seed=1, chains=2, cores=1, progressbar=False)
    quadrants = 2 * (tree.posterior["mean0"].values > 0) + (tree.posterior["mean1"].values > 0)
    for quadrant in range(4):
        assert_matches(quadrants == quadrant, 0.25, np.sqrt(0.25 * 0.75))


def test_with_many_modes_the_chains_are_left_to_disagree():
    with mock.patch.object(fallback, "sample") as sample, pytest.warns(UserWarning, match="may miss"):
        assert pmc.sample(model=with_free_signs(4), random_seed=1, progressbar=False) is sample.return_value
