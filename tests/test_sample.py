"""`sample` as a drop-in for `pm.sample`, its fallback, `explain`, and bad input."""

import logging
import subprocess
import sys
import threading

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from helpers import PYTHON, QUIET, assert_matches, build, quadrature

import pymc_conjugate as pmc

ARM, WON = np.array([0, 1, 1, 0, 1, 1, 0]), np.array([1, 1, 0, 0, 1, 1, 0])
SIZES = np.array([0.8, 1.9, 1.1, 2.6, 1.4])
# PyMC's own samplers, without compiling.
SLOW = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False, "compile_kwargs": {"mode": "FAST_COMPILE"}}


def experiment():
    with pm.Model(coords={"arm": ["old", "new"], "visit": range(7)}) as model:
        rate = pm.Beta("rate", pm.Data("strength", 2.0), 2, dims="arm")
        pm.Deterministic("uplift", rate[1] / rate[0])
        pm.Deterministic("grid", rate[:, None] * np.arange(3))
        pm.Bernoulli("won", rate[pm.Data("arm_of", ARM, dims="visit")], observed=pm.Data("outcome", WON), dims="visit")
    return model


def scale_and_mean():
    pm.Normal("y", pm.Normal("mu", 0, 3), pm.HalfNormal("sigma", 2), observed=SIZES)


def not_conjugate():
    pm.Gumbel("y", pm.Logistic("mu", 0, 1), 1, observed=SIZES)


def test_tree_has_the_layout_of_pymcs():
    model, keywords = experiment(), SLOW | {"tune": 5, "idata_kwargs": {"include_transformed": True}}
    ours = pmc.sample(20, model=model, **keywords)
    theirs = pm.sample(20, model=model, nuts_sampler="pymc", **keywords)
    assert set(ours.children) == set(theirs.children)
    for group in ("observed_data", "constant_data"):
        xr.testing.assert_equal(ours[group].dataset, theirs[group].dataset)
    xr.testing.assert_equal(0 * ours.posterior.dataset, 0 * theirs.posterior.dataset)
    assert set(ours.posterior.attrs) >= set(theirs.posterior.attrs) - {"creation_library_version"}
    assert not ours.sample_stats["diverging"].any()
    np.testing.assert_allclose(
        ours.posterior["uplift"], ours.posterior["rate"][..., 1] / ours.posterior["rate"][..., 0]
    )


@pytest.mark.parametrize("model", [experiment(), build(scale_and_mean)], ids=["exact", "collapsed"])
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Estimated shape parameter")
def test_tree_works_downstream(model, tmp_path):
    tree, slow = pmc.sample(200, model=model, **QUIET), {"progressbar": False, "compile_kwargs": {"mode": PYTHON}}
    name = model.free_RVs[0].name
    assert az.summary(tree, var_names=[name], round_to="none")["r_hat"].max() < 1.05
    pm.compute_log_likelihood(tree, model=model, **slow)
    assert np.isfinite(az.loo(tree).elpd)
    pm.sample_posterior_predictive(tree, model=model, extend_inferencedata=True, **slow)
    assert az.plot_trace_dist(tree, var_names=[name]).get_viz("figure").axes
    tree.to_netcdf(tmp_path / "tree.nc")
    xr.testing.assert_equal(az.from_netcdf(tmp_path / "tree.nc").posterior.dataset, tree.posterior.dataset)


@pytest.mark.parametrize("model", [experiment(), build(scale_and_mean)], ids=["exact", "collapsed"])
def test_draws_follow_the_seed_alone(model):
    first, again, other = (
        pmc.sample(model=model, chains=2, cores=cores, random_seed=seed).posterior.dataset
        for seed, cores in ((5, 1), (5, 2), (6, 1))
    )
    xr.testing.assert_equal(first, again)
    assert not first.equals(other)


def test_data_are_read_afresh_and_results_keep_theirs():
    model = experiment()
    before = pmc.solve(model)
    pm.set_data({"outcome": 1 - WON, "strength": 3.0}, model=model)
    np.testing.assert_allclose(pmc.solve(model).marginal("rate").mean(), [5 / 8, 4 / 9])
    pm.set_data({"outcome": WON[:2], "arm_of": ARM[:2]}, coords={"visit": ["a", "b"]}, model=model)
    np.testing.assert_array_equal(before.sample(5).observed_data["won"], WON)


def test_var_names_keeps_only_those():
    tree = pmc.sample(10, model=experiment(), var_names=["uplift"])
    assert list(tree.posterior.data_vars) == ["uplift"]
    with pytest.raises(ValueError, match="var_names holds rates"):
        pmc.sample(model=experiment(), var_names=["rates"])


def test_one_line_names_the_route(caplog):
    with caplog.at_level(logging.INFO, logger="pymc"):
        pmc.sample(model=build(scale_and_mean), target_accept=0.9, tune=50, nuts_sampler="pymc", **QUIET)
        pmc.sample(model=build(scale_and_mean), quiet=True)
    assert caplog.messages == ["pymc_conjugate: collapsed, integrating out mu and sampling sigma"]


def test_closed_forms_compile_nothing():
    script = (
        "import sys, pymc as pm, pymc_conjugate as pmc\n"
        "with pm.Model():\n"
        "    pm.Normal('y', pm.Normal('m'), pm.HalfNormal('s'), observed=[1, 2, 4])\n"
        "    pm.Bernoulli('z', pm.Beta('p', 1, 1), observed=[1, 0])\n"
        "    pmc.sample()\n"
        "print(sorted({'numba', 'arviz', 'matplotlib', 'scipy.stats'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_missing_values_and_variables_without_data():
    with pm.Model(), pytest.warns(pm.exceptions.ImputationWarning):
        rate = pm.Gamma("rate", 2, 1)
        pm.Poisson("y", rate, observed=[3, np.nan, 5])
        pm.Laplace("later", pm.Normal("next", rate, 2), 1)
        draws = pmc.sample(**QUIET).posterior
    assert draws.attrs["conjugate_method"] == "exact"
    assert (draws["y"][..., [0, 2]] == [3, 5]).all()
    assert_matches(draws["y"][..., 1], 10 / 3, np.sqrt(10 / 3 + 10 / 9))
    assert_matches(draws["later"], 10 / 3, np.sqrt(10 / 9 + 4 + 2))


def test_empty_data_give_the_prior():
    with pm.Model():
        pm.Bernoulli("y", pm.Beta("p", 2, 5), observed=[])
        pm.Normal("z", pm.Normal("mu", 1, 3) * np.zeros(0), observed=[])
        posterior = pmc.solve()
    assert posterior.marginal("p").mean() == pytest.approx(2 / 7)
    assert posterior.marginal("mu").std() == pytest.approx(3)
    assert posterior.log_evidence == pytest.approx(0)


def test_tiny_shapes_give_no_nan():
    with pm.Model():
        pm.Deterministic("log_rate", pt.log(rate := pm.Gamma("rate", 0.001, 0.001)))
        pm.Poisson("y", rate, observed=[0, 0])
        pm.Categorical("c", pm.Dirichlet("w", np.full((50, 3), 1e-4))[0], observed=[1])
        pm.InverseGamma("v", 0.001, 0.001)
        pm.Deterministic("logit", pm.math.logit(pm.Beta("p", 0.001, 0.001)))
        draws = pmc.sample(**QUIET).posterior
    assert all(np.isfinite(values).all() for values in draws.data_vars.values())
    np.testing.assert_allclose(draws["w"].sum("w_dim_1"), 1)


def test_deterministics_of_any_op():
    with pm.Model():
        x = pm.Normal("x", shape=4)
        pm.Deterministic("positive", x[x > 0].sum())
        pm.Deterministic("order", pt.argsort(x))
        pm.Deterministic("branch", pytensor.ifelse(x[0] > 0, x[1], x[2]))
        draws = pmc.sample(20, **QUIET).posterior
    x = draws["x"].values
    np.testing.assert_allclose(draws["positive"], np.maximum(x, 0).sum(axis=-1))
    np.testing.assert_array_equal(draws["order"], x.argsort(axis=-1))
    np.testing.assert_array_equal(draws["branch"], np.where(x[..., 0] > 0, x[..., 1], x[..., 2]))


@pytest.mark.parametrize(("method", "stat"), [("auto", "step_size"), ("nuts", "step_size"), ("metropolis", "scaling")])
@pytest.mark.usefixtures("only_with_blocks")
def test_pymc_samples_what_has_no_structure(method, stat):
    model = build(not_conjugate)
    tree, reference = (
        pmc.sample(500, tune=300, method=method, model=model, target_accept=0.8, **SLOW),
        quadrature(model),
    )
    assert tree.posterior.attrs["conjugate_method"] == method.replace("auto", "pymc")
    assert {stat, "diverging"} <= set(tree.sample_stats.data_vars)
    assert_matches(tree.posterior["mu"], reference.mean["mu"], reference.sd["mu"])


def test_metropolis_uses_gibbs_steps_for_labels(caplog):
    with pm.Model(), caplog.at_level(logging.INFO, logger="pymc"):
        pm.Normal(
            "y", pm.Bernoulli("flag", 0.5) + pm.Categorical("kind", [0.2, 0.3, 0.5]), pm.HalfNormal("s"), observed=1
        )
        pmc.sample(5, tune=5, method="metropolis", **SLOW)
    assert all(step in caplog.text for step in ("BinaryGibbsMetropolis: [flag]", "CategoricalGibbsMetropolis: [kind]"))


def test_step_goes_straight_to_pymc():
    with experiment():
        tree = pmc.sample(5, tune=5, step=pm.Slice(compile_kwargs=SLOW["compile_kwargs"]), **SLOW)
    assert tree.posterior.attrs["conjugate_method"] == "pymc"
    assert "nstep_out" in tree.sample_stats


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"chain": 2}, TypeError, "unexpected keyword arguments: chain"),
        ({"method": "fast"}, ValueError, "Unknown method 'fast'"),
        ({"method": "exact"}, pmc.NotConjugateError, "sigma: HalfNormal prior on the standard deviation of y"),
        ({"method": "collapsed", "callback": print}, ValueError, "cannot be combined with callback"),
        ({"chains": 0}, ValueError, "chains must be at least 1"),
        ({"draws": 10**13}, MemoryError, "GB for 'mu'"),
    ],
)
def test_bad_keywords(keywords, error, message):
    with pytest.raises(error, match=message):
        pmc.sample(model=build(scale_and_mean), **keywords)


BAD_MODELS = {
    "y: the observations of a Bernoulli must be between 0 and 1, but there is 2 at index 1": lambda: pm.Bernoulli(
        "y", pm.Beta("p", 1, 1), observed=[0, 2]
    ),
    "y: .* at most n, but there is 7": lambda: pm.Binomial("y", 5, pm.Beta("p", 1, 1), observed=[7]),
    "y: .* finite, but there is inf": lambda: pm.Normal("y", pm.Normal("m"), pm.HalfNormal("s"), observed=[1, np.inf]),
    "y: .* below 2": lambda: pm.Categorical("y", pm.Dirichlet("p", [1, 1]), observed=[2]),
    "y: .* sum to n": lambda: pm.Multinomial("y", 3, pm.Dirichlet("p", [1, 1]), observed=[1, 1]),
    "y: .* at least m": lambda: pm.Pareto("y", pm.Gamma("a", 1, 1), 2, observed=[1.0]),
    "p: the parameter alpha of a Beta must be positive": lambda: pm.Beta("p", -1, 1),
    "r: the rate or scale of a Gamma": lambda: pm.Gamma("r", 1, 0),
    "m: .* positive definite": lambda: pm.MvNormal("m", [0, 0], cov=np.array([[1.0, 2], [2, 1]])),
    "y: its density is not finite": lambda: pm.Poisson("y", pm.Gamma("r", 1, 1) * [0, 1], observed=[2, 1]),
    "y: .*infinite or missing predictor": lambda: pm.Normal(
        "y", pm.Normal("m") * np.array([1, np.inf]), observed=[2, 1]
    ),
    "y: .*missing predictor": lambda: pm.Normal(
        "y", pm.Normal("m") * np.array([1, np.nan]), pm.HalfNormal("s"), observed=[2, 1]
    ),
    "y: .*index 3 is out of bounds": lambda: pm.Poisson(
        "y", pm.Gamma("r", 1, 1, shape=3)[pm.Data("group", [1, 3])], observed=[2, 1]
    ),
    "m is improper": lambda: pm.Normal("later", pm.Flat("m")),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_bad_models_get_their_cause(message):
    with pytest.raises(ValueError, match=message) as raised:
        pmc.sample(model=build(BAD_MODELS[message]))
    assert not isinstance(raised.value, pmc.NotConjugateError)


def test_no_model_or_nothing_to_infer():
    with pytest.raises(TypeError, match="No model in context"):
        pmc.sample()
    with pytest.raises(pm.exceptions.SamplingError, match="no free variables"):
        pmc.solve(build(lambda: pm.Normal("y", observed=1)))


def test_explain_gives_treatments_blankets_and_reasons():
    plan = pmc.explain(build(scale_and_mean))
    assert (plan.method, plan["mu"].reason, set(plan["mu"].blanket)) == ("collapsed", None, {"y", "sigma"})
    assert plan["mu"].treatment.startswith("integrated out")
    assert "HalfNormal prior on the standard deviation of y" in plan["sigma"].reason
    assert max(map(len, str(plan).splitlines())) <= 120


def test_names_stay_text(caplog):
    model = build(lambda: pm.Beta("<b>\x1b[2J", 1, 1))
    plan = pmc.explain(model)
    with caplog.at_level(logging.INFO, logger="pymc"):
        pmc.sample(5, model=model)
    assert "\x1b" not in str(plan) + caplog.text
    assert "&lt;b&gt;\\x1b" in plan._repr_html_()


@pytest.mark.usefixtures("only_with_blocks")
def test_variables_with_one_reason_share_a_line():
    with pm.Model():
        pm.Normal("y", pm.Normal("a") + pm.Normal("b"), observed=[0.3, 1.2])
        with pytest.raises(pmc.NotConjugateError, match="\na, b: it is not an effect under") as caught:
            pmc.sample(method="laplace")
    assert list(caught.value.reasons) == ["a", "b"]


def test_a_model_in_place_of_the_draws_is_named():
    with pm.Model() as model:
        pm.Normal("x")
    with pytest.raises(TypeError, match="Pass the model as model="):
        pmc.sample(model)


@pytest.mark.parametrize("is_users", [False, True], ids=["known ops", "the user's code"])
def test_large_deterministics_take_threads_unless_they_run_python(is_users):
    grid, threads = np.linspace(0, 1, 20_000), set()

    @pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def same(x):
        threads.add(threading.current_thread())
        return x

    with pm.Model():
        rate = pm.Beta("rate", 2, 2)
        pm.Deterministic("curve", pt.exp(grid * (same(rate) if is_users else rate)))
        pm.Bernoulli("won", rate, observed=WON)
        posterior = pmc.sample(500, cores=2, **QUIET).posterior
    np.testing.assert_allclose(
        posterior["curve"][..., ::999], np.exp(posterior["rate"].values[..., None] * grid[::999])
    )
    assert threads == ({threading.current_thread()} if is_users else set())
