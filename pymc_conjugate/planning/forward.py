"""Variables with no data below them: they leave the others' posterior alone, and are drawn last."""

from collections.abc import Sequence

import numpy as np

from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph import distributions
from pymc_conjugate.graph.expressions import STRAY
from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.graph.program import Program
from pymc_conjugate.numerics import State, aligned
from pymc_conjugate.planning.priors import Prior, family_of
from pymc_conjugate.planning.validation import is_always_valid


def unobserved_below(graph: ModelGraph) -> list[str]:
    """The latents to draw forward, parents first. Roots of a conjugate family stay, as blocks without children."""
    found: dict[str, None] = {}
    for name, latent in reversed(list(graph.latents.items())):
        prior = graph.factors[name]
        if latent.restricted or prior.rv is None or not distributions.is_drawable(prior.rv):
            continue
        parents = graph.expressions.mask(*prior.arguments)
        is_block = not parents and (prior.kind in {"Normal", "MvNormal"} or family_of(graph, name))
        is_last = all(child.name in found for child in graph.children(name))
        if not is_block and not parents & STRAY and is_last and is_always_valid(graph, prior):
            found[name] = None
    return list(reversed(found))


def draw_forward(graph: ModelGraph, names: Sequence[str], state: State, size: int, rng: np.random.Generator) -> State:
    """Add `size` draws of the named latents, parents first, to a state that holds their other parents."""
    state = dict(state)
    for name in names:
        rv, shape = graph.latents[name].var, graph.shape(name)
        if family_of(graph, name):
            state[name] = Prior(graph, name)(state).draw(rng, (size, *shape))
            continue
        prior = graph.factors[name]
        if prior.kind in distributions.SAMPLERS:
            values = Program(graph.expressions, list(prior.params.values()))(state)
            params = [aligned(np.array(value), len(shape)) for value in values]
            state[name] = distributions.SAMPLERS[prior.kind](rng, *params, (size, *shape))
            continue
        op, batch = rv.owner.op, shape[: len(shape) - distributions.event_ndim(rv)]
        values = Program(graph.expressions, op.dist_params(rv.owner))(state)
        params = [
            aligned(np.array(value), len(batch) + core) for value, core in zip(values, op.ndims_params, strict=True)
        ]
        dtype = rv.dtype if graph.latents[name].discrete else float
        try:
            state[name] = np.asarray(op.rng_fn(rng, *params, (size, *batch)), dtype=dtype)
        except ValueError as error:
            raise NotConjugateError({name: f"it cannot be drawn given its parents: {error}"}) from None
    return state
