"""Runs a route and completes its draws: variables with no data below them, Deterministics, labels."""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from xarray import DataTree

from pymc_conjugate.blocks.forward import draw_forward
from pymc_conjugate.engines.planner import Planner
from pymc_conjugate.engines.route import Draws, Options, Route, engine_of
from pymc_conjugate.graph.rewrites.processes import with_products
from pymc_conjugate.numerics import batch_size
from pymc_conjugate.results.labels import Labels
from pymc_conjugate.results.memory import require_memory
from pymc_conjugate.results.tree import build_tree, stored_variables


def needed_latents(planner: Planner, var_names: Collection[str] | None, size: int) -> set[str]:
    """The latents that the stored variables need, once `size` draws of all are known to fit in memory."""
    graph = planner.graph
    stored = stored_variables(graph, var_names)
    mask = graph.expressions.mask(*stored.values())
    for name in reversed(planner.forward):
        if mask & graph.expressions.bits([name]):
            mask |= graph.mask(graph.factors[name])
    names = graph.expressions.names(mask)
    require_memory(graph, stored | {name: graph.latents[name].var for name in names}, size)
    return set(names)


def run_route(
    planner: Planner,
    route: Route,
    options: Options,
    var_names: Collection[str] | None = None,
    idata_kwargs: Mapping[str, Any] | None = None,
    warmup: int = 0,
) -> tuple[DataTree, Draws]:
    """The tree for a route, and what its engine returned.

    Each chain first takes `warmup` more steps, which are returned as its warm-up. An engine's own adaptation moves
    only some latents, or other chains than those it keeps, so it has no draws of the model to show.
    """
    draws, options = options.draws, replace(options, draws=warmup + options.draws)
    start, graph, idata_kwargs = time.perf_counter(), planner.graph, idata_kwargs or {}
    wanted = with_products(set(options.wanted) - set(planner.forward))
    result = engine_of(route).sample(route, replace(options, wanted=wanted))
    # An interrupted engine returns fewer draws.
    size = batch_size(arrays) if (arrays := result.state or result.stats) else options.size
    warmup = max(size // options.chains - draws, 0)
    attrs = {"tuning_steps": 0} | result.attrs | ({"tuning_steps": warmup} if warmup else {})
    forward = [name for name in planner.forward if name in options.wanted]
    state = draw_forward(graph, forward, result.state, size, options.rng)

    def by_chain(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: x.reshape(options.chains, size // options.chains, *x.shape[1:]) for name, x in arrays.items()}

    tree = build_tree(
        graph,
        by_chain(state),
        method=route.method,
        stats=by_chain({"diverging": np.zeros(size, dtype=bool)} | result.stats),
        var_names=var_names,
        attrs={"sampling_time": time.perf_counter() - start} | attrs,
        labels=Labels(graph, idata_kwargs.get("coords"), idata_kwargs.get("dims")),
        transformed=idata_kwargs.get("include_transformed", False),
        warmup=warmup,
        cores=options.cores,
    )
    return tree, result
