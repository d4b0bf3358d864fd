"""The less common keywords of `pm.sample`, the details of its tree, and the memory check."""

import logging

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytest
import threadpoolctl
import xarray as xr
from helpers import QUIET, build
from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.engines import exact
from pymc_conjugate.engines.collapsed import run as collapsed_run
from pymc_conjugate.results import memory

SLOW = QUIET | {"cores": 1, "tune": 7, "nuts_sampler": "pymc", "compile_kwargs": {"mode": "FAST_COMPILE"}}


def regression():
    slope = pm.Normal("slope", pm.Data("centre", 0.5))
    pm.Normal("one", slope, observed=1.0)
    pm.Normal("y", slope * pm.Data("x", np.arange(3.0)), observed=np.array([1.0, 2, 3]))


def test_log_prior_is_the_priors_density():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        tree = pmc.sample(5, model=build(regression), idata_kwargs={"log_prior": True}, **QUIET)
    np.testing.assert_allclose(tree.log_prior["slope"], stats.norm(0.5).logpdf(tree.posterior["slope"]))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"idata_kwargs": {"log_likelyhood": True}}, TypeError, "unexpected keys: log_likelyhood"),
        ({"idata_kwargs": {"prior": {}}, "method": "exact"}, ValueError, r"combined with idata_kwargs\['prior'\]"),
        ({"blas_cores": "all"}, ValueError, "blas_cores must be"),
    ],
)
def test_bad_keywords(keywords, error, message):
    with pytest.raises(error, match=message):
        pmc.sample(model=build(regression), **keywords)


@pytest.mark.parametrize(
    ("keywords", "origin"),
    [
        ({"discard_tuned_samples": False}, 1),
        ({"discard_tuned_samples": False, "idata_kwargs": {"save_warmup": False}}, 0),
        ({"discard_tuned_samples": False, "tune": 0}, 0),
    ],
)
def test_groups_shapes_and_labels_are_pymcs(keywords, origin):
    with build(regression), az.rc_context({"data.index_origin": origin}):
        ours, theirs = (sample(5, **SLOW | keywords) for sample in (pmc.sample, pm.sample))
    assert ours.posterior.attrs["conjugate_method"] == "exact"
    assert ours.posterior.attrs["tuning_steps"] == (7 if "warmup_posterior" in theirs.children else 0)
    assert set(ours.children) == set(theirs.children)
    for group in set(ours.children) - {"sample_stats", "warmup_sample_stats"}:
        xr.testing.assert_equal(0 * ours[group].dataset, 0 * theirs[group].dataset)


def test_warm_up_alone_is_pymcs():
    tree = pmc.sample(0, model=build(regression), discard_tuned_samples=False, **SLOW)
    assert tree.warmup_posterior.sizes["draw"] == 7


def test_blas_cores_holds_while_a_route_runs(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    seen, original = [], exact.sample
    monkeypatch.setattr(exact, "sample", lambda *arguments: seen.append(threads()) or original(*arguments))
    with threadpoolctl.threadpool_limits(2):
        before = threads()
        pmc.sample(5, model=build(regression), blas_cores=1)
        assert threads() == before
    assert seen[0] <= {1}


@pytest.mark.parametrize(("keywords", "wanted"), [({}, 1), ({"blas_cores": None}, 2), ({"blas_cores": 2}, 2)])
def test_a_sampler_has_one_blas_thread_by_default(keywords, wanted, monkeypatch):
    def sample(*arguments):
        seen.extend(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
        return original(*arguments)

    seen, original = [], collapsed_run.sample
    monkeypatch.setattr(collapsed_run, "sample", sample)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), pm.HalfNormal("sigma"), observed=[0.1, 0.7, -0.4])
    with threadpoolctl.threadpool_limits(2):
        pmc.sample(20, model=model, **keywords)
    assert set(seen) == {wanted}


@pytest.mark.parametrize("method", ["exact", "pymc"])
def test_editing_a_tree_leaves_the_model_alone(method):
    model = build(regression)
    tree = pmc.sample(5, model=model, method=method, **SLOW)
    tree.constant_data["x"].values[:] = tree.observed_data["y"].values[:] = -1
    np.testing.assert_array_equal(model["x"].get_value(), [0, 1, 2])
    np.testing.assert_array_equal(model.rvs_to_values[model["y"]].data, [1, 2, 3])


@pytest.mark.parametrize("name", ["draw", "chain"])
def test_a_variable_named_like_a_dim_keeps_its_draws(name):
    with pm.Model(), pytest.warns(UserWarning, match=f"stored as '{name}_values'"):
        pm.Deterministic("twice", 2 * pm.Beta(name, 2, 2))
        draws = pmc.sample(5, **QUIET).posterior
    np.testing.assert_array_equal(draws["twice"], 2 * draws[f"{name}_values"])
    np.testing.assert_array_equal(draws["draw"], range(5))


@pytest.mark.filterwarnings("ignore:'draw' is also the name of a dim")
def test_other_calls_take_a_variable_named_draw():
    with pm.Model():
        pm.Normal("y", pm.Normal("draw") + pm.Normal("b"), observed=[1.0, 2])
        assert pmc.compare_methods(methods=["exact"], draws=200, progressbar=False).table["ess"].notna().all()
        assert list(pmc.sample(5, method="advi", var_names="draw", **QUIET).posterior) == ["draw_values"]


def test_dims_named_like_a_parameter_or_a_path():
    with pm.Model(coords={"alpha": ["a", "b"], "km/h": [30, 50]}):
        pm.Binomial("y", 5, pm.Beta("p", 1, 1, dims="alpha"), observed=[1, 4])
        pm.Gamma("rate", 2, 1, dims="km/h")
        assert pmc.solve().params("p")["alpha"].sel(alpha_dim="b") == 5
        assert pmc.sample(5, var_names=["p"]).posterior["p"].dims[-1] == "alpha"
        with pytest.raises(ValueError, match="cannot hold the dim 'km/h'"):
            pmc.sample(5)


def test_nutpies_draws_are_checked(caplog):
    pytest.importorskip("nutpie")
    keywords = {"tune": 20, "chains": 4, "cores": 1, "random_seed": 1, "progressbar": False, "method": "nuts"}
    with pm.Model(), caplog.at_level(logging.WARNING, logger="pymc"):
        pm.Normal("x", 0, pm.math.exp(pm.Normal("draw", 0, 5)), shape=5)
        tree = pmc.sample(100, target_accept=0.2, **keywords)
    assert f"There were {int(tree.sample_stats['diverging'].sum())} divergences" in caplog.text
    assert az.rhat(tree)["x"].max() > 1.01
    assert "rhat statistic is larger than 1.01" in caplog.text


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 200_000_000}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 200_000_000}),
        ("5:cpu:/\n4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": 200_000_000}),
    ],
)
def test_memory_check_knows_containers_and_dtypes(membership, limits, tmp_path, monkeypatch):
    for name, contents in (limits | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    with pm.Model():
        gaps = pm.Deterministic("gaps", pm.Normal("x") - np.linspace(0, 1, 30_000))
        pm.Deterministic("above", gaps > 0)
        with pytest.raises(MemoryError, match=r"0\.2 GB for 'gaps', but this container or job is limited to 0\.2 GB"):
            pmc.sample(1000, chains=1)
        assert pmc.sample(1000, chains=1, var_names=["above"]).posterior["above"].nbytes == 30_000_000
