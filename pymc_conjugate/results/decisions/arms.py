"""Compares a variable's elements along one dim: by quadrature if they are independent, otherwise by draws."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
import xarray as xr

from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.numerics import slices
from pymc_conjugate.results.answers.children import picked_among
from pymc_conjugate.results.answers.exact import ExactAnswers
from pymc_conjugate.results.answers.linear_forms import LinearForms
from pymc_conjugate.results.answers.powers import selection
from pymc_conjugate.results.decisions.quadrature import Pair, by_quadrature
from pymc_conjugate.results.tree import Labels

_DRAWN_ELEMENTS = 1 << 22
_SCIPY_NAMES = {"Beta": "beta", "Gamma": "gamma", "InverseGamma": "invgamma"}


def compare(
    graph: ModelGraph, answers: Any, name: str, dim: str | None, draws: int, draw: Callable[[int], np.ndarray]
) -> tuple[xr.DataArray, xr.DataArray]:
    """Each arm's chance of being largest, and its expected loss. `draw` gives some joint draws of the variable."""
    var = graph.latents[name].var if name in graph.latents else graph.deterministics[name]
    like = Labels(graph).like(name, graph.expressions.shape(var))
    if not like.ndim:
        raise ValueError(f"{name} is a single number, so it has no arms to compare.")
    if dim not in like.dims and (dim is not None or like.ndim != 1):
        raise ValueError(f"dim must be one of the dims of {name}, {list(like.dims)}, not {dim!r}.")
    axis = 0 if dim is None else like.dims.index(dim)
    moved = np.moveaxis(like.values, axis, -1).shape
    shape = (like.size // max(moved[-1], 1), moved[-1])

    def table(values: np.ndarray) -> np.ndarray:
        return np.moveaxis(values, axis, -1).reshape(shape)

    found = None
    if isinstance(answers, ExactAnswers) and like.size:
        found = _scalar(graph, answers, var, table) or _gaussian(graph, answers, name, var, axis, shape)
    method = {"method": "draws" if found is None else "exact"}
    if found is None:
        sums = np.zeros((2, *shape))
        for part in slices(draws if like.size else 0, _DRAWN_ELEMENTS / max(like.size, graph.size(*graph.latents))):
            size = part.stop - part.start
            sums += size * np.array(_from_draws(np.moveaxis(draw(size), axis + 1, -1).reshape(size, *shape)))
        found = sums[0] / draws, sums[1] / draws
    chance, loss = (like.copy(data=np.moveaxis(x.reshape(moved), -1, axis)) for x in found)
    return chance.assign_attrs(method), loss.assign_attrs(method)


def _from_draws(draws: np.ndarray) -> Pair:
    """Chances and losses from joint draws as (draw, experiment, arm). Arms that tie share the win."""
    loss = draws.max(axis=-1, keepdims=True) - draws.astype(float)
    wins = loss == 0
    return (wins / wins.sum(axis=-1, keepdims=True)).mean(axis=0), loss.mean(axis=0)


def _scalar(graph: ModelGraph, answers: ExactAnswers, var: Any, table: Callable) -> Pair | None:
    """For distinct elements of Beta, Gamma or InverseGamma latents of one family."""
    expressions, shape = graph.expressions, graph.expressions.shape(var)
    picks, elements = [], np.zeros(shape)
    for number, name in enumerate(names := expressions.names(expressions.mask(var))):
        family = answers.family(name)
        if family is None or family.event_ndim:
            return None
        if (chosen := selection(graph, var, name, family)) is None or expressions.mask(chosen):
            return None
        picks.append((family, index := np.broadcast_to(expressions.value(chosen), shape)))
        elements = np.where(index != 0, np.abs(index) * len(names) + number, elements)
    kinds, params = {family.name for family, _ in picks}, picked_among(picks)
    if len(kinds) != 1 or params is None or not np.diff(np.sort(table(elements))).all():
        return None
    return by_quadrature(_SCIPY_NAMES[kinds.pop()], [table(x) for x in params])


def _gaussian(
    graph: ModelGraph, answers: ExactAnswers, name: str, var: Any, axis: int, shape: tuple[int, int]
) -> Pair | None:
    """For independent Normal or Student-t arms, and for any two Normal ones."""

    def forms_of(rows: Any) -> LinearForms:
        return LinearForms(name, graph, answers.parts, rows, graph.expressions.shape(rows))

    last = var.transpose(*(other for other in range(var.type.ndim) if other != axis), axis)
    try:
        forms = forms_of(last)
    except NotConjugateError:
        return None
    marginal, arms = forms.elementwise(), shape[1]
    params = [np.reshape(x, shape) for x in marginal.args]
    if not np.all(params[-1] > 1e-13 * np.abs(params[-2]) + 1e-150):
        return None
    is_normal, normal = marginal.dist.name == "norm", scipy.stats.norm
    if is_normal and arms == 2:
        # A vague part that both share cancels exactly in their difference, but not in their covariances.
        gap, spread = (np.reshape(x, shape) for x in forms_of(last - last[..., ::-1]).elementwise().args)
        spread = np.maximum(spread, 1e-100)
        return normal.cdf(gap / spread), spread * normal.pdf(gap / spread) - gap * normal.sf(gap / spread)
    if not forms.are_independent(arms) or not (is_normal or np.isfinite(params[0]).all()):
        return None
    return by_quadrature(marginal.dist.name, params)
