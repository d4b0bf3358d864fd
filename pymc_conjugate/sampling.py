"""`sample`, the drop-in for `pm.sample`."""

import inspect
import logging
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from importlib import import_module
from numbers import Integral
from typing import Any

from pymc.backends.arviz import to_inference_data
from pymc.model.core import BaseModel
from pymc.stats.log_density import compute_log_likelihood, compute_log_prior
from pymc.util import get_random_generator
from threadpoolctl import threadpool_limits
from xarray import DataTree

from pymc_conjugate import bambi_models
from pymc_conjugate.engines import fallback
from pymc_conjugate.engines.guard import Guard
from pymc_conjugate.engines.jumps import then_jumps
from pymc_conjugate.engines.planner import ROUTES, Planner
from pymc_conjugate.engines.route import Options, Route, SeparateModesError, blas_threads
from pymc_conjugate.errors import NotConjugateError, require_counts
from pymc_conjugate.graph.upstream import cpu_count
from pymc_conjugate.results.completion import needed_latents, run_route
from pymc_conjugate.results.labels import name_list
from pymc_conjugate.results.tree import without_data
from pymc_conjugate.text import printable

# A child of PyMC's logger, so that it shows and is silenced along with PyMC's own lines.
_log = logging.getLogger("pymc.conjugate")

_PYMC_METHODS = {"pymc": "PyMC's own steps", "nuts": "NUTS", "metropolis": "PyMC's Metropolis steps"}
_BAMBI_KEYWORDS = {"omit_offsets": True, "include_response_params": False}
_IDATA_KEYWORDS = {"log_likelihood", "log_prior", "coords", "dims", "save_warmup", "include_transformed"}
_DEFAULT_TUNE = 1000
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

    Warns
    -----
    InternalErrorWarning
        If, under ``"auto"``, a route failed through a fault of this package and a later one gave the draws.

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
    check_keywords(method, keywords, _BAMBI_KEYWORDS if bambi_models.is_bambi(model) else ())
    if data is not None:
        return _sample_with_data(draws, method, model, data, keywords)
    if bambi_models.is_bambi(model):
        cleaning = {key: keywords.pop(key, default) for key, default in _BAMBI_KEYWORDS.items()}
        names = None if keywords.get("var_names") is None else name_list(keywords["var_names"])
        keywords["var_names"] = bambi_models.sampled_names(model, names)
        tree = _sample(Planner(bambi_models.pymc_model(model)), draws, method, keywords, bambi_models.fall_back)
        return bambi_models.as_fitted(model, tree, names, **cleaning)
    return _sample(Planner(model), draws, method, keywords)


def _sample_with_data(draws: int, method: str, model: Any, data: Any, keywords: dict[str, Any]) -> DataTree:
    from pymc_conjugate.streaming.feeding import fed_planner

    # Each of these would see only the model's own rows.
    conflicts = _demands_on_pymc(draws, keywords)
    if bambi_models.is_bambi(model):
        conflicts.append("a Bambi model")
    if _idata_kwargs(keywords).get("log_likelihood"):
        conflicts.append("log_likelihood")
    if conflicts:
        raise ValueError(f"data= cannot be combined with {', '.join(conflicts)}.")
    with _blas_limit(keywords):
        planner = fed_planner(model, data)
    return without_data(_sample(planner, draws, method, keywords))


def _sample(
    planner: Planner,
    draws: int,
    method: str,
    keywords: dict[str, Any],
    fall_back: Callable[[BaseModel, str, dict[str, Any]], DataTree] | None = None,
) -> DataTree:
    if demands := _demands_on_pymc(draws, keywords):
        able = ["pymc"] if "step" in demands else list(_PYMC_METHODS)
        if method not in ("auto", *able):
            raise ValueError(f"method={method!r} cannot be combined with {', '.join(demands)}.")
        method = "pymc" if method == "auto" else method
    guard, tree = Guard(active=method == "auto"), None
    if method in _PYMC_METHODS:
        _say(f"{method}, {_PYMC_METHODS[method]}", keywords)
    else:
        with _blas_limit(keywords):
            if method == "advi":
                _say("advi, an approximation", keywords)
                return _sample_advi(planner, draws, keywords)
            tree = _sample_by_routes(planner, draws, method, keywords, guard)
    if tree is None:
        guard.require_sound(planner.model)
        if method == "auto":
            method, keywords = "pymc", fallback.with_slices(planner.model, planner.without_gradient(guard), keywords)
        tree = (fall_back or fallback.sample)(planner.model, method, {"draws": draws, **keywords})
        if _wants_warnings(keywords):
            with suppress(NotConjugateError), guard.around("checking the draws"):
                _log_warnings(fallback.missing_warnings(planner.model, tree))
    guard.warn()
    return tree


def _sample_by_routes(
    planner: Planner, draws: int, method: str, keywords: dict[str, Any], guard: Guard
) -> DataTree | None:
    """The tree from the first of this package's routes that runs to its end, if any does."""
    modes: SeparateModesError | None = None
    var_names = keywords.get("var_names")
    refusal: NotConjugateError | None = None
    automatic = then_jumps(planner.routes(guard=guard), lambda: modes, lambda: planner.structure.graph)
    for route in automatic if method == "auto" else planner.routes(method, forced=True):
        options, warmup = _options(draws, keywords), _kept_warmup(keywords)
        try:
            with guard.around(f"running the {route.method} route"), _blas_limit(keywords, route):
                wanted = needed_latents(planner, var_names, options.size + warmup * options.chains)
                options = replace(options, wanted=wanted, mode_pairs=modes.pairs if modes else ())
                _say(f"{route.method}, {route.summary}", keywords)
                tree, result = run_route(planner, route, options, var_names, _idata_kwargs(keywords), warmup)
        except NotConjugateError as error:
            refusal = refusal or error
            _say(f"leaving the {route.method} route, because {error}", keywords)
            modes = SeparateModesError.known(modes, error)
            continue
        if modes and not result.crosses_modes:
            modes.warn()
        return _finished(tree, result.warnings, planner.model, keywords)
    if method != "auto":
        raise refusal or planner.refusal(method)
    _say(f"pymc, because {'the routes that apply have given up' if refusal else planner.obstacle(guard)}", keywords)
    if modes:
        modes.warn()
    return None


def _say(line: str, keywords: dict[str, Any]) -> None:
    _log.log(logging.DEBUG if keywords.get("quiet") else logging.INFO, printable(f"pymc_conjugate: {line}"))


def check_keywords(method: str, keywords: dict[str, Any], also: Iterable[str]) -> None:
    """Raise for an unknown method, or for a keyword that is neither PyMC's nor in `also`."""
    if method not in METHODS:
        raise ValueError(f"Unknown method {method!r}; choose from {', '.join(METHODS)}.")
    if unknown := sorted(set(keywords) - fallback.known_keywords() - set(also)):
        raise TypeError(f"sample() got unexpected keyword arguments: {', '.join(unknown)}")
    if unknown := sorted(set(_idata_kwargs(keywords)) - set(inspect.signature(to_inference_data).parameters)):
        raise TypeError(f"idata_kwargs has unexpected keys: {', '.join(unknown)}")


def _demands_on_pymc(draws: int, keywords: dict[str, Any]) -> list[str]:
    """The given keywords that only PyMC's own sampling loop can honour."""
    demands = [key for key in ("step", "trace", "callback") if keywords.get(key) is not None]
    if not keywords.get("return_inferencedata", True):
        demands.append("return_inferencedata=False")
    if not draws and _kept_warmup(keywords):
        demands.append("warm-up alone")
    given = [key for key, value in _idata_kwargs(keywords).items() if value is not None]
    return demands + [f"idata_kwargs[{key!r}]" for key in given if key not in _IDATA_KEYWORDS]


def _idata_kwargs(keywords: dict[str, Any]) -> dict[str, Any]:
    return keywords.get("idata_kwargs") or {}


def _kept_warmup(keywords: dict[str, Any]) -> int:
    """How many warm-up steps of each chain the caller wants back."""
    is_kept = not keywords.get("discard_tuned_samples", True) and _idata_kwargs(keywords).get("save_warmup", True)
    return _count("tune", keywords.get("tune"), _DEFAULT_TUNE) if is_kept and keywords.get("tune") != 0 else 0


def _blas_limit(keywords: dict[str, Any], route: Route | None = None) -> AbstractContextManager[Any]:
    """Holds BLAS to `blas_cores` threads. As in PyMC, "auto" gives a sampler one, and None sets no limit."""
    if (limit := keywords.get("blas_cores", "auto")) in (None, "auto"):
        return blas_threads(route) if route and limit else nullcontext()
    if not isinstance(limit, Integral):
        raise ValueError(f"blas_cores must be a whole number, 'auto' or None, not {limit!r}.")
    # SciPy has a BLAS of its own, and a limit reaches only the libraries that are loaded.
    import_module("scipy.linalg")
    return threadpool_limits(int(limit))


def _count(name: str, value: Any, default: int) -> int:
    count = default if value is None else value
    require_counts(**{name: count})
    return int(count)


def _options(draws: int, keywords: dict[str, Any]) -> Options:
    cores = _count("cores", keywords.get("cores"), max(min(4, cpu_count()), 1))
    draws, chains = _count("draws", draws, 0), _count("chains", keywords.get("chains"), max(2, cores))
    return Options(
        draws=draws,
        chains=chains,
        rng=get_random_generator(keywords.get("random_seed")),
        wanted=(),
        tune=keywords.get("tune"),
        cores=cores,
        progressbar=bool(keywords.get("progressbar", True)) and not keywords.get("quiet"),
        pymc_keywords=keywords,
    )


def _wants_warnings(keywords: dict[str, Any]) -> bool:
    return keywords.get("compute_convergence_checks", True) and not keywords.get("quiet")


def _log_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        _log.warning(printable(warning))


def _finished(tree: DataTree, warnings: list[str], model: BaseModel, keywords: dict[str, Any]) -> DataTree:
    if _wants_warnings(keywords):
        _log_warnings(warnings)
    for group, compute in {"log_likelihood": compute_log_likelihood, "log_prior": compute_log_prior}.items():
        if wanted := _idata_kwargs(keywords).get(group):
            compute(tree, var_names=None if wanted is True else wanted, model=model, progressbar=False)
    return tree


def _sample_advi(planner: Planner, draws: int, keywords: dict[str, Any]) -> DataTree:
    from pymc_conjugate.fitting import fit

    options = _options(draws, keywords)
    # Unknown names and too many draws are refused before the fit.
    needed_latents(planner, keywords.get("var_names"), options.size)
    seed = int(options.rng.integers(1 << 30))
    approximation = fit("advi", model=planner.model, random_seed=seed, progressbar=options.progressbar)
    tree = approximation.sample(draws, chains=options.chains, random_seed=options.rng)
    if (var_names := keywords.get("var_names")) is not None:
        found, unwanted = tree["posterior"].dataset, set(planner.model.named_vars) - set(name_list(var_names))
        tree["posterior"] = found[[name for name in found.data_vars if name not in unwanted]]
    return _finished(tree, [], planner.model, keywords)
