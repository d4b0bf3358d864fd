"""Builds the DataTree that `pm.sample` would return."""

import datetime
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants
from pytensor.graph.basic import Variable

from pymc_conjugate.errors import BadInputError, NotConjugateError
from pymc_conjugate.graph import ops
from pymc_conjugate.graph.evaluate.program import Function, Program
from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.graph.rewrites.processes import reading_products
from pymc_conjugate.mcmc.batches import in_batches
from pymc_conjugate.numerics import State, select
from pymc_conjugate.results.labels import Labels, name_list


def _index_origin() -> int:
    """ArviZ's setting, without the time that importing it would take if the caller has not."""
    return sys.modules["arviz_base"].rcParams["data.index_origin"] if "arviz_base" in sys.modules else 0


def stored_variables(graph: ModelGraph, var_names: Iterable[str] | None) -> dict[str, Variable]:
    """The latents and Deterministics that the posterior group should hold."""
    found = {name: latent.var for name, latent in graph.latents.items()} | dict(graph.deterministics)
    if var_names is None:
        return found
    names = name_list(var_names)
    if unknown := [name for name in names if name not in found]:
        raise BadInputError(f"var_names holds {', '.join(map(str, unknown))}: not a free variable or a Deterministic.")
    return {name: var for name, var in found.items() if name in names}


def evaluate(graph: ModelGraph, outputs: Mapping[str, Variable], state: State, size: int, cores: int = 1) -> State:
    """Expressions at each draw."""
    expressions = graph.expressions
    try:
        program = Program(expressions, reading_products(graph, list(outputs.values()), state))

        def compute(part: slice, _: object) -> State:
            return dict(zip(outputs, program(select(state, part)), strict=True))

        # An Op's own Python code gains nothing from threads, and may not be safe in them.
        cores = 1 if cores == 1 or program.python_work(state) else cores
        return in_batches(compute, size, program.work(state), cores=cores)
    except NotConjugateError:
        # A shape or a scan's length that depends on the draw: each is computed alone.
        state = {name: values for name, values in state.items() if name in graph.latents}
        function = Function(expressions, [graph.latents[name].var for name in state], list(outputs.values()))
        rows = [function(*(values[i, ...] for values in state.values())) for i in range(size)]
        return dict(zip(outputs, map(np.stack, zip(*rows, strict=True)), strict=True))


def _attrs(*, sampled: bool) -> dict[str, Any]:
    return {
        "created_at": datetime.datetime.now(datetime.UTC).isoformat(),
        "creation_library": "pymc_conjugate",
        "creation_library_language": "Python",
        "inference_library": "pymc",
        "inference_library_version": pm.__version__,
        "sample_dims": ["chain", "draw"] if sampled else [],
    }


def data_groups(graph: ModelGraph) -> dict[str, State]:
    """Copies of the observed and constant data, as the model held them when it was read."""
    model, expressions = graph.model, graph.expressions

    def stored(var: Variable) -> np.ndarray:
        var = ops.unbatched(var)
        value = expressions.value(var)
        return value.toarray() if hasattr(value, "toarray") else np.array(value, dtype=var.dtype)

    observed = {rv.name: stored(model.rvs_to_values[rv]) for rv in model.observed_RVs}
    constant = {name: stored(model[name]) for name in find_constants(model)}
    return {"observed_data": observed, "constant_data": constant}


def without_data(tree: xr.DataTree) -> xr.DataTree:
    """The tree without the model's own data, for a posterior that has seen other rows too."""
    return tree.drop_nodes(["observed_data", "constant_data"], errors="ignore")


def build_tree(
    graph: ModelGraph,
    draws: Mapping[str, np.ndarray],
    *,
    method: str,
    stats: Mapping[str, np.ndarray] | None = None,
    var_names: Collection[str] | None = None,
    attrs: Mapping[str, Any] | None = None,
    labels: Labels | None = None,
    transformed: bool = False,
    warmup: int = 0,
    cores: int = 1,
) -> xr.DataTree:
    """The tree for draws of the latents, given as (chain, draw, ...), with Deterministics and the data.

    `transformed` adds each latent's unconstrained values under PyMC's names for them. The first `warmup` draws of each
    chain go to the warm-up groups.
    """
    labels, stats = labels or Labels(graph), dict(stats or {})
    chains, length = next(iter({**draws, **stats}.values())).shape[:2]
    state = {name: values.reshape(chains * length, *values.shape[2:]) for name, values in draws.items()}
    variables = stored_variables(graph, var_names)
    for name in [name for name in variables if transformed and name in graph.latents]:
        rv = graph.latents[name].var
        if (transform := graph.model.rvs_to_transforms.get(rv)) is not None:
            variables[graph.model.rvs_to_values[rv].name] = transform.forward(rv, *rv.owner.inputs)
    if derived := {name: var for name, var in variables.items() if name not in state}:
        state |= evaluate(graph, derived, state, chains * length, cores)
    posterior = {
        name: state[name].reshape(chains, length, *state[name].shape[1:]).astype(var.dtype, copy=False)
        for name, var in variables.items()
    }
    stats.setdefault("diverging", np.zeros((chains, length), dtype=bool))
    whole = {"posterior": posterior, "sample_stats": stats}
    parts = {"": slice(warmup, None)} | ({"warmup_": slice(warmup)} if warmup else {})
    sampled = {
        prefix + group: {name: x[:, part] for name, x in arrays.items()}
        for prefix, part in parts.items()
        for group, arrays in whole.items()
    }
    origin = _index_origin()
    groups = {name: labels.dataset(arrays, ("chain", "draw"), origin) for name, arrays in sampled.items()}
    groups |= {name: labels.dataset(arrays, (), origin) for name, arrays in data_groups(graph).items() if arrays}
    for name, group in groups.items():
        group.attrs = _attrs(sampled=name in sampled)
        if slashed := [dim for dim in group.dims if "/" in str(dim)]:
            raise BadInputError(f"A DataTree cannot hold the dim {slashed[0]!r}, because of its '/'. Rename the dim.")
    groups["posterior"].attrs |= {"conjugate_method": method, **(attrs or {})}
    return xr.DataTree.from_dict(groups)
