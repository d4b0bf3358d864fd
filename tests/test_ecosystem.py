"""Other ways to write a model or hold its data take the same route to the same answer as the plain twin."""

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest
import xarray as xr
from helpers import QUIET, assert_matches, build
from pytensor.xtensor.type import as_xtensor

import pymc_conjugate as pmc

RNG = np.random.default_rng(3)
GROUP, X = RNG.integers(3, size=30), RNG.normal(size=30)
Y = (GROUP + X + RNG.normal(size=30)).astype("float32").astype(float)
COUNTS = RNG.poisson(3, size=(3, 2))
COORDS = {"group": list("abc"), "row": range(30), "arm": ["u", "v"]}


def plain(observed=Y, **sigma_keywords):
    effect = pm.Normal("effect", pm.Normal("mu", 0, 2), 1, dims="group")
    mean = pm.Deterministic("mean", effect[GROUP] + pm.Data("x", X, dims="row"), dims="row")
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2, **sigma_keywords), observed=observed, dims="row")


def with_dims():
    effect = pmd.Normal("effect", pmd.Normal("mu", 0, 2), 1, dims="group")
    mean = pmd.Deterministic("mean", effect[as_xtensor(GROUP, dims=("row",))] + pmd.Data("x", X, dims="row"))
    pmd.Normal("y", mean, pmd.HalfNormal("sigma", 2), observed=as_xtensor(Y, dims=("row",)))


def single_precision():
    with pytensor.config.change_flags(floatX="float32"):
        return build(plain, coords=COORDS)


def frozen():
    transform = pytest.importorskip("pymc.model.transform")
    if not hasattr(transform, "freeze_model"):
        pytest.skip("this PyMC has no frozen models")
    return transform.freeze_model(build(plain, coords=COORDS))


def intervened():
    with pm.Model(coords=COORDS) as model:
        effect = pm.Normal("effect", pm.Normal("mu", 0, 2), pm.Exponential("spread", 1), dims="group")
        mean = pm.Deterministic("mean", effect[GROUP] + pm.Data("x", X, dims="row"), dims="row")
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=Y, dims="row")
    return pm.do(model, {"spread": 1.0})


TWINS = {
    "dims": lambda: build(with_dims, coords=COORDS),
    "observe": lambda: pm.observe(build(lambda: plain(None), coords=COORDS), {"y": Y}),
    "do": intervened,
    "frozen": frozen,
    "float32": single_precision,
    "initval": lambda: build(lambda: plain(initval=0.5), coords=COORDS),
}


@pytest.mark.parametrize("case", TWINS)
def test_twin_takes_the_same_route(case):
    model = TWINS[case]()
    wanted, found = (pmc.sample(model=m, **QUIET).posterior for m in (build(plain, coords=COORDS), model))
    assert found.attrs["conjugate_method"] == pmc.explain(model).method == "collapsed"
    assert found["sigma"].dtype == model["sigma"].dtype
    for name in ("effect", "sigma", "mean"):
        xr.testing.assert_equal(found[name].coords.to_dataset(), wanted[name].coords.to_dataset())
        assert_matches(found[name], wanted[name].mean(("chain", "draw")), wanted[name].std(("chain", "draw")), limit=6)


def test_dims_in_another_order_and_other_families():
    with pm.Model(coords=COORDS):
        rate = pmd.Gamma("rate", as_xtensor([1.0, 2.0, 3.0], dims=("group",)), 1, dims=("group", "arm"))
        pmd.Poisson("y", rate, observed=as_xtensor(COUNTS.T, dims=("arm", "group")), dims=("arm", "group"))
        pmd.Uniform("p", 0, 1)
        found = pmc.solve()
    with pm.Model(coords=COORDS):
        pm.Poisson("y", pm.Gamma("rate", [[1], [2], [3]], 1, dims=("group", "arm")), observed=COUNTS)
        pm.Uniform("p", 0, 1)
        wanted = pmc.solve()
    pd.testing.assert_frame_equal(found.summary(), wanted.summary())
    assert found.log_evidence == pytest.approx(wanted.log_evidence)


def test_dims_transform_of_the_users_own_falls_back():
    with pm.Model(coords=COORDS):
        mu = pmd.Normal("mu", 0, 1, transform=pmd.transforms.log_transform)
        pmd.Normal("y", mu, 1, observed=as_xtensor(Y, dims=("row",)))
        plan = pmc.explain()
    assert plan.method == "pymc"
    assert "transform" in plan["mu"].reason


FLIPS = [1, 0, 1, 1, 0, 1]
HOLDERS = {
    "tuple": lambda: tuple(FLIPS),
    "bools": lambda: np.array(FLIPS, dtype=bool),
    "uint8": lambda: np.array(FLIPS, dtype=np.uint8),
    "floats": lambda: np.array(FLIPS, dtype=np.float32),
    "series": lambda: pd.Series(FLIPS, index=list("fedcba")),
    "nullable": lambda: pd.Series(FLIPS, dtype="Int64"),
    "nullable_bools": lambda: pd.Series(FLIPS, dtype="boolean"),
    "nullable_with_gap": lambda: pd.Series([*FLIPS, None], dtype="Int64"),
    "categorical": lambda: pd.Series(FLIPS, dtype="category"),
    "frame": lambda: pd.DataFrame({"flip": FLIPS}),
    "polars": lambda: pytest.importorskip("polars").Series(FLIPS),
    "xarray": lambda: xr.DataArray(FLIPS, dims="flip"),
    "masked": lambda: np.ma.masked_equal([*FLIPS, 9], 9),
    "nan": lambda: np.array([np.nan, *FLIPS]),
    "data": lambda: pm.Data("flips", np.array(FLIPS, dtype=float)),
}


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning", "ignore:invalid value encountered in cast")
@pytest.mark.parametrize("holder", HOLDERS)
def test_observations_however_they_are_held(holder):
    clean = pmc.solve(build(lambda: pm.Bernoulli("y", pm.Beta("p", 2, 1), observed=np.array(FLIPS))))
    with pm.Model():
        p = pm.Beta("p", 2, 1)
        try:
            pm.Bernoulli("y", p, observed=HOLDERS[holder]())
        except (TypeError, ValueError, NotImplementedError):
            pytest.skip("PyMC itself refuses these observations")
        found = pmc.solve()
    assert found.marginal("p").args == clean.marginal("p").args
    assert found.log_evidence == pytest.approx(clean.log_evidence)
