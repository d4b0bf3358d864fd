"""Runs each independent part of a model by its own route, and joins their draws or their evidence."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_conjugate.engines import fallback
from pymc_conjugate.engines.exact import Exact
from pymc_conjugate.engines.jumps import then_jumps
from pymc_conjugate.engines.parts.plan import METHODS, Part, Parts
from pymc_conjugate.engines.route import Draws, Options, SeparateModesError, engine_of
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph.dependence.steps import without_gradient
from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.mcmc.batches import first_steps
from pymc_conjugate.numerics import batch_size
from pymc_conjugate.text import listed, printable

_log = logging.getLogger("pymc.conjugate")


def _by_pymc(graph: ModelGraph, options: Options) -> Draws:
    keywords = fallback.passed_on(options.pymc_keywords, graph.model)
    keywords = fallback.with_slices(graph.model, without_gradient(graph), keywords)
    if all(latent.discrete for latent in graph.latents.values()):
        keywords = {key: value for key, value in keywords.items() if key not in fallback.NUTS_KEYWORDS}
    return fallback.draws_by_pymc(graph.model, graph.latents, options, keywords)


def _draws(whole: Parts, part: Part, options: Options) -> Draws:
    """One part's draws, from the first of its routes that runs to its end."""
    graph, keywords, modes = part.graph, dict(options.pymc_keywords), None
    keywords["initvals"] = fallback.passed_on(keywords, graph.model)["initvals"]
    options = replace(options, wanted=set(options.wanted) & set(graph.latents), pymc_keywords=keywords)
    attempts = then_jumps(whole.attempts(part), lambda: modes, lambda: graph)
    for route in attempts:
        try:
            found = engine_of(route).sample(route, replace(options, mode_pairs=modes.pairs if modes else ()))
        except NotConjugateError as error:
            line = f"pymc_conjugate: leaving the {route.method} route for {listed([*graph.latents])}, because {error}"
            _log.log(logging.DEBUG if keywords.get("quiet") else logging.INFO, printable(line))
            modes = SeparateModesError.known(modes, error)
            continue
        if isinstance(route, Exact):
            # As on the collapsed route, "lp" has the closed forms integrated out.
            found.stats["lp"] = np.full(options.size, route.log_evidence)
        found.attrs.setdefault("conjugate_method", route.method)
        break
    else:
        found = _by_pymc(graph, options)
        found.attrs["conjugate_method"] = "pymc"
    if modes and not found.crosses_modes:
        modes.warn()
    if "logp" in found.stats:
        found.stats["lp"] = found.stats.pop("logp")
    return found


def _by_key(tables: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for table in tables:
        for key, value in table.items():
            found.setdefault(key, []).append(value)
    return found


def _joined(results: list[Draws], chains: int, steps: int) -> Draws:
    """The draws side by side. Where parts share a statistic, flags and counts take the largest, others the mean."""
    stats = {}
    for name, values in _by_key(first_steps(found.stats, chains, steps) for found in results).items():
        if name != "lp":
            stats[name] = np.mean(values, axis=0) if values[0].dtype.kind == "f" else np.max(values, axis=0)
        elif len(values) == len(results):
            stats[name] = np.sum(values, axis=0)
    each = _by_key(found.attrs for found in results)
    attrs = {key: values[-1] if isinstance(values[-1], str) else max(values) for key, values in each.items()}
    attrs["conjugate_method"] = max(each["conjugate_method"], key=METHODS.index)
    state = {name: x for found in results for name, x in first_steps(found.state, chains, steps).items()}
    return Draws(state, stats, attrs, list(dict.fromkeys(line for found in results for line in found.warnings)))


def sample(route: Parts, options: Options) -> Draws:
    """Each part with a generator of its own. The slowest come last, where Ctrl-C keeps the draws so far."""
    results, size = [], options.size
    for part, rng in zip(route.parts, options.rng.spawn(len(route.parts)), strict=True):
        if size < options.size:
            raise KeyboardInterrupt
        results.append(found := _draws(route, part, replace(options, rng=rng)))
        size = batch_size(arrays) if (arrays := found.state or found.stats) else size
    return _joined(results, options.chains, size // options.chains)


def _evidence(whole: Parts, part: Part, rng: np.random.Generator) -> tuple[float, float]:
    refusals = []
    for route in whole.attempts(part):
        try:
            return engine_of(route).log_evidence(route, rng)
        except SeparateModesError:
            raise
        except NotConjugateError as error:
            refusals.append(error)
    raise refusals[0] if refusals else NotConjugateError(part.route.reasons, "Too little integrates out:")


def log_evidence(route: Parts, rng: np.random.Generator) -> tuple[float, float]:
    """The sum over the parts, and its standard error."""
    values, errors = zip(*(_evidence(route, part, rng) for part in route.parts[::-1]), strict=True)
    return math.fsum(values), math.hypot(*errors)
