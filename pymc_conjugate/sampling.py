"""`sample`, the drop-in for `pm.sample`."""

import inspect
import logging
from dataclasses import replace
from numbers import Integral
from typing import Any
from warnings import warn

import pymc as pm
from pymc.model.core import BaseModel
from pymc.sampling.parallel import _cpu_count
from pymc.util import get_random_generator
from xarray import DataTree

from pymc_conjugate import bambi_models
from pymc_conjugate.engines import fallback
from pymc_conjugate.engines.options import Options, SeparateModesError
from pymc_conjugate.errors import NotConjugateError, require_counts
from pymc_conjugate.planning.planner import ROUTES, Planner
from pymc_conjugate.results.completion import needed_latents, run_route
from pymc_conjugate.results.tree import without_data
from pymc_conjugate.text import printable

# A child of PyMC's logger, so that it shows and is silenced along with PyMC's own lines.
_log = logging.getLogger("pymc.conjugate")

_PYMC_METHODS = {"pymc": "PyMC's own steps", "nuts": "NUTS", "metropolis": "PyMC's Metropolis steps"}
_BAMBI_KEYWORDS = {"omit_offsets": True, "include_response_params": False}
METHODS = ("auto", *ROUTES, *_PYMC_METHODS, "advi")


def sample(
    draws: int = 1000, *, method: str = "auto", model: BaseModel | None = None, data: Any = None, **keywords: Any
) -> DataTree:
    """Draw from a model's posterior by the fastest correct route.

    Parameters
    ----------
    draws : int, default 1000
        Draws in each chain.
    method : str, default "auto"
        ``"auto"`` picks the route. ``"exact"``, ``"collapsed"``, ``"gibbs"`` and ``"laplace"`` force one of this
        package's; ``"pymc"``, ``"nuts"``, ``"metropolis"`` and ``"advi"`` force one of PyMC's.
    model : pymc.Model or bambi.Model, optional
        The model in context by default. For a Bambi model the tree is that of its ``fit``, whose keywords
        ``omit_offsets`` and ``include_response_params`` apply too.
    data : mapping or iterable of mappings, optional
        More rows, as for `Posterior.update`. They are reduced to statistics chunk by chunk and count in addition to
        the model's own. The tree then has no groups for the data.
    **keywords
        Those of `pymc.sample`. Keywords for NUTS apply only if NUTS runs. With ``step``, ``trace``, ``callback`` or
        ``return_inferencedata=False`` the call goes straight to PyMC.

    Returns
    -------
    xarray.DataTree
        The groups that `pymc.sample` gives. ``posterior.attrs["conjugate_method"]`` names the route.

    Raises
    ------
    NotConjugateError
        If a forced route does not apply.

    Examples
    --------
    >>> with pm.Model():
    ...     p = pm.Beta("p", 2, 2)
    ...     y = pm.Bernoulli("y", p, observed=[1, 0, 1, 1])
    ...     tree = pmc.sample(random_seed=1)
    >>> tree.posterior.attrs["conjugate_method"]
    'exact'
    """
    if not isinstance(draws, Integral):
        advice = " Pass the model as model=." if isinstance(draws, BaseModel) or bambi_models.is_bambi(draws) else ""
        raise TypeError(f"draws must be a whole number, not {type(draws).__name__}.{advice}")
    if data is not None:
        return _sample_with_data(draws, method, model, data, keywords)
    if bambi_models.is_bambi(model):
        cleaning = {key: keywords.pop(key, default) for key, default in _BAMBI_KEYWORDS.items()}
        keywords.setdefault("var_names", bambi_models.sampled_names(model))
        tree = sample(draws, method=method, model=bambi_models.pymc_model(model), **keywords)
        return bambi_models.as_fitted(model, tree, **cleaning)
    _check_keywords(method, keywords)
    return _sample(Planner(model), draws, method, keywords)


def _sample_with_data(draws: int, method: str, model: Any, data: Any, keywords: dict[str, Any]) -> DataTree:
    from pymc_conjugate.planning.streaming.feeding import fed_planner

    _check_keywords(method, keywords)
    # Each of these would see only the model's own rows.
    conflicts = _demands_on_pymc(keywords)
    if bambi_models.is_bambi(model):
        conflicts.append("a Bambi model")
    if _wanted_log_likelihood(keywords):
        conflicts.append("log_likelihood")
    if conflicts:
        raise ValueError(f"data= cannot be combined with {', '.join(conflicts)}.")
    return without_data(_sample(fed_planner(model, data), draws, method, keywords))


def _sample(planner: Planner, draws: int, method: str, keywords: dict[str, Any]) -> DataTree:
    say = _log.debug if keywords.get("quiet") else _log.info
    if demands := _demands_on_pymc(keywords):
        able = ["pymc"] if "step" in demands else list(_PYMC_METHODS)
        if method not in ("auto", *able):
            raise ValueError(f"method={method!r} cannot be combined with {', '.join(demands)}.")
        method = "pymc" if method == "auto" else method
    if method == "advi":
        say("pymc_conjugate: advi, an approximation")
        return _sample_advi(planner, draws, keywords)
    modes: SeparateModesError | None = None
    if method not in _PYMC_METHODS:
        for route in planner.routes() if method == "auto" else [planner.route(method)]:
            options = replace(_options(planner, draws, keywords), leaps=modes.leaps if modes else ())
            say(printable(f"pymc_conjugate: {route.method}, {route.summary}"))
            try:
                tree, warnings = run_route(
                    planner, route, options, keywords.get("var_names"), keywords.get("idata_kwargs")
                )
            except NotConjugateError as error:
                if method != "auto":
                    raise
                say(f"pymc_conjugate: leaving the {route.method} route, because {error}")
                modes = error if isinstance(error, SeparateModesError) else modes
                continue
            if modes and tree["posterior"].attrs.get("conjugate_moves") != "sweeps and leaps":
                _warn_of(modes)
            return _finished(tree, warnings, planner.model, keywords)
        method = "pymc"
        say("pymc_conjugate: pymc, because no structure would pay; pmc.explain() says why")
    else:
        say(f"pymc_conjugate: {method}, {_PYMC_METHODS[method]}")
    if modes:
        _warn_of(modes)
    return fallback.sample(planner.model, method, {"draws": draws, **keywords})


def _warn_of(modes: SeparateModesError) -> None:
    """Chains that all find one mode pass every diagnostic, so this is said even when the call is quiet."""
    warn(f"The draws may miss part of the posterior even if the chains agree: {modes}.", stacklevel=4)


def _check_keywords(method: str, keywords: dict[str, Any]) -> None:
    if method not in METHODS:
        raise ValueError(f"Unknown method {method!r}; choose from {', '.join(METHODS)}.")
    known = set(inspect.signature(pm.sample).parameters) - {"kwargs"} | fallback.step_keywords()
    if unknown := sorted(set(keywords) - known):
        raise TypeError(f"sample() got unexpected keyword arguments: {', '.join(unknown)}")


def _demands_on_pymc(keywords: dict[str, Any]) -> list[str]:
    """The given keywords that only PyMC's own sampling loop can honour."""
    demands = [key for key in ("step", "trace", "callback") if keywords.get(key) is not None]
    if not keywords.get("return_inferencedata", True):
        demands.append("return_inferencedata=False")
    return demands


def _wanted_log_likelihood(keywords: dict[str, Any]) -> Any:
    """True or the variables' names if the caller asks for the `log_likelihood` group."""
    return (keywords.get("idata_kwargs") or {}).get("log_likelihood")


def _count(name: str, value: Any, default: int) -> int:
    count = default if value is None else value
    require_counts(**{name: count})
    return int(count)


def _options(planner: Planner, draws: int, keywords: dict[str, Any]) -> Options:
    cores = _count("cores", keywords.get("cores"), max(min(4, _cpu_count()), 1))
    draws, chains = _count("draws", draws, 0), _count("chains", keywords.get("chains"), max(2, cores))
    return Options(
        draws=draws,
        chains=chains,
        rng=get_random_generator(keywords.get("random_seed")),
        wanted=needed_latents(planner, keywords.get("var_names"), draws * chains),
        tune=keywords.get("tune"),
        cores=cores,
        progressbar=bool(keywords.get("progressbar", True)) and not keywords.get("quiet"),
        pymc_keywords=keywords,
    )


def _finished(tree: DataTree, warnings: list[str], model: BaseModel, keywords: dict[str, Any]) -> DataTree:
    if keywords.get("compute_convergence_checks", True) and not keywords.get("quiet"):
        for warning in warnings:
            _log.warning(printable(warning))
    if wanted := _wanted_log_likelihood(keywords):
        pm.compute_log_likelihood(tree, var_names=None if wanted is True else wanted, model=model, progressbar=False)
    return tree


def _sample_advi(planner: Planner, draws: int, keywords: dict[str, Any]) -> DataTree:
    from pymc_conjugate.fitting import fit

    options = _options(planner, draws, keywords)
    seed = int(options.rng.integers(1 << 30))
    approximation = fit("advi", model=planner.model, random_seed=seed, progressbar=options.progressbar)
    tree = approximation.sample(draws, chains=options.chains, random_seed=options.rng)
    if (var_names := keywords.get("var_names")) is not None:
        tree["posterior"] = tree["posterior"].dataset[list(var_names)]
    return _finished(tree, [], planner.model, keywords)
