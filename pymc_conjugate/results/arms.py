"""Compares a variable's elements along one dim: by quadrature if they are independent, otherwise by draws."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
import xarray as xr

from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph.links import BlockedLinkError, power_link
from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.numerics import slices
from pymc_conjugate.results import decisions, exact_answers
from pymc_conjugate.results.linear_forms import LinearForms
from pymc_conjugate.results.scalar_predictives import picked
from pymc_conjugate.results.tree import Labels

_DRAWN_ELEMENTS = 1 << 22


def compare(
    graph: ModelGraph, answers: Any, name: str, dim: str | None, draws: int, draw: Callable[[int], np.ndarray]
) -> tuple[xr.DataArray, xr.DataArray]:
    """Each arm's chance of being largest, and its expected loss. `draw` gives some joint draws of the variable."""
    var = graph.latents[name].var if name in graph.latents else graph.deterministics[name]
    like = Labels(graph).array(name, np.zeros(graph.expressions.shape(var)))
    if dim not in like.dims and (dim is not None or like.ndim != 1):
        raise ValueError(f"dim must be one of the dims of {name}, {list(like.dims)}, not {dim!r}.")
    axis = 0 if dim is None else like.dims.index(dim)
    moved = np.moveaxis(like.values, axis, -1).shape
    shape = (like.size // max(moved[-1], 1), moved[-1])

    def table(values: np.ndarray) -> np.ndarray:
        return np.moveaxis(values, axis, -1).reshape(shape)

    found = None
    if isinstance(answers, exact_answers.Answers) and like.size:
        found = _scalar(graph, answers, var, table) or _gaussian(graph, answers, name, var, axis, shape)
    method = {"method": "draws" if found is None else "exact"}
    if found is None:
        sums = np.zeros((2, *shape))
        for part in slices(draws if like.size else 0, _DRAWN_ELEMENTS / max(like.size, graph.size(*graph.latents))):
            size = part.stop - part.start
            sums += size * np.array(decisions.from_draws(np.moveaxis(draw(size), axis + 1, -1).reshape(size, *shape)))
        found = sums[0] / draws, sums[1] / draws
    chance, loss = (like.copy(data=np.moveaxis(x.reshape(moved), -1, axis)) for x in found)
    return chance.assign_attrs(method), loss.assign_attrs(method)


def _scalar(graph: ModelGraph, answers: exact_answers.Answers, var: Any, table: Callable) -> decisions.Pair | None:
    """For distinct elements of Beta, Gamma or InverseGamma latents of one family."""
    expressions, shape = graph.expressions, graph.expressions.shape(var)
    params, picks, kinds = np.zeros((2, *shape)), np.zeros(shape), set()
    for number, name in enumerate(names := expressions.names(expressions.mask(var))):
        family = answers.family(name)
        try:
            link = power_link(expressions, var, graph.latents[name].var)
        except BlockedLinkError:
            return None
        is_selection = link.coefficient is None and link.power == 1.0 and not expressions.mask(link.index)
        if family is None or family.event_ndim or not is_selection or (link.complemented and family.name != "Beta"):
            return None
        index = np.broadcast_to(expressions.value(link.index), shape)
        params = np.where(index != 0, picked(family, index), params)
        picks = np.where(index != 0, np.abs(index) * len(names) + number, picks)
        kinds.add({"Beta": "beta", "Gamma": "gamma", "InverseGamma": "invgamma"}[family.name])
    if len(kinds) != 1 or not picks.all() or not np.diff(np.sort(table(picks))).all():
        return None
    return decisions.by_quadrature(kinds.pop(), [table(x) for x in params])


def _gaussian(
    graph: ModelGraph, answers: exact_answers.Answers, name: str, var: Any, axis: int, shape: tuple[int, int]
) -> decisions.Pair | None:
    """For independent Normal or Student-t arms, and for any two Normal ones."""
    last = var.transpose(*(other for other in range(var.type.ndim) if other != axis), axis)
    try:
        forms = LinearForms(name, graph, answers.parts, last, graph.expressions.shape(last))
    except NotConjugateError:
        return None
    marginal, arms = forms.elementwise(), shape[1]
    params = [np.reshape(x, shape) for x in marginal.args]
    if not np.all(params[-1] > 1e-13 * np.abs(params[-2]) + 1e-150):
        return None
    is_normal = marginal.dist.name == "norm"
    if is_normal and arms == 2:
        cov, gap = forms.covariances(2), params[0] - params[0][:, ::-1]
        spread = np.sqrt(np.maximum(cov[:, 0, 0] + cov[:, 1, 1] - 2 * cov[:, 0, 1], 1e-300))[:, None]
        return scipy.stats.norm.cdf(gap / spread), (
            spread * scipy.stats.norm.pdf(gap / spread) - gap * scipy.stats.norm.sf(gap / spread)
        )
    if not forms.are_independent(arms) or not (is_normal or np.isfinite(params[0]).all()):
        return None
    return decisions.by_quadrature(marginal.dist.name, params)
