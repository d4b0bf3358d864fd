"""Student-t rows on the laplace route. Given their scales the groups are independent, so quadrature is cheap."""

import numpy as np
import pymc as pm
import pytest
from helpers import QUIET, assert_matches, build
from scipy import special, stats

import pymc_conjugate as pmc
from pymc_conjugate.errors import NotConjugateError

GROUPS = 20
GRID = np.linspace(-12, 12, 1201)


def data(sizes, nu=4):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(GROUPS), sizes)
    return group, rng.normal(size=GROUPS)[group] + rng.standard_t(nu, len(group))


def reference(group, y, scales, log_prior, nu=4):
    """The effects' means and sds, the scale's mean and sd, and the log evidence."""
    rows = stats.t.logpdf(y[:, None, None], nu, GRID, scales[:, None])
    joint = np.add.reduceat(rows, np.searchsorted(group, np.arange(GROUPS))) + stats.norm.logpdf(GRID, 0, 2)
    totals = special.logsumexp(joint, axis=2).sum(axis=0) + GROUPS * np.log(GRID[1] - GRID[0]) + log_prior
    weights = special.softmax(totals)
    densities = weights @ special.softmax(joint, axis=2)
    moments = [(chances @ x, chances @ x**2) for chances, x in ((densities, GRID), (weights, scales))]
    return *[(mean, np.sqrt(np.abs(square - mean**2))) for mean, square in moments], special.logsumexp(totals)


@pytest.mark.parametrize(
    ("sizes", "unit", "kernel"),
    [(25, 1, "independence"), (25, 1e-5, "independence"), ([1, 1, 2, 3, *[25] * 16], 1e4, "hamiltonian")],
)
def test_draws_and_evidence_match_quadrature(sizes, unit, kernel):
    (group, y), scales = data(sizes), np.linspace(0.7, 1.4, 29)
    with pm.Model():
        mean = pm.Normal("a", 0, 2 * unit, shape=GROUPS)[group]
        pm.StudentT("y", nu=4, mu=mean, sigma=pm.HalfNormal("s", unit), observed=unit * y)
        posterior = pmc.sample(**QUIET).posterior
        effects, scale, log_evidence = reference(group, y, scales, stats.halfnorm.logpdf(scales) + np.log(0.025))
        assert posterior.attrs["conjugate_kernel"] == kernel
        assert_matches(posterior["a"] / unit, *effects)
        assert_matches(posterior["s"] / unit, *scale)
        if kernel == "independence":
            found = pmc.log_evidence(random_seed=1)
            assert abs(found.value + len(y) * np.log(unit) - log_evidence) < 4 * found.error
        else:
            with pytest.raises(NotConjugateError, match="heavy tails"):
                pmc.log_evidence(random_seed=1)


def test_cauchy_rows_with_repeats_and_gross_outliers():
    group, y = data(40, nu=1)
    y = np.where(np.arange(len(y)) % 50, y.round(1), 1e7)
    model = build(lambda: pm.Cauchy("y", pm.Normal("a", 0, 2, shape=GROUPS)[group], 1, observed=y))
    posterior = pmc.sample(model=model, **QUIET).posterior
    assert posterior.attrs["conjugate_method"] == "laplace"
    assert_matches(posterior["a"], *reference(group, y, np.ones(1), 0, nu=1)[0])


@pytest.mark.parametrize(
    "rows", [[-4, 4] * 3, [-4] * 12 + [6] * 13, [14] * 8], ids=["saddle", "clusters", "against the prior"]
)
def test_a_group_with_two_modes_is_refused(rows):
    group, y = data([len(rows), *[25] * 19])
    y[: len(rows)] = rows
    with pm.Model():
        pm.StudentT("y", nu=4, mu=pm.Normal("a", 0, 1.15, shape=GROUPS)[group], sigma=0.6, observed=y)
        with pytest.raises(NotConjugateError, match="separate modes"):
            pmc.sample(method="laplace", **QUIET)
