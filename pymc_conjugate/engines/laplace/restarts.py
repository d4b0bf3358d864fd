"""Looks for other modes of a block whose rows have formulas, by searching again from far away."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import numpy as np
import scipy

from pymc_conjugate.engines.laplace.block import LaplaceBlock
from pymc_conjugate.engines.laplace.group_modes import VALLEY, deepest_dip, rival_modes
from pymc_conjugate.engines.laplace.merged_rows import Tile, row_groups
from pymc_conjugate.engines.laplace.newton import Newton
from pymc_conjugate.engines.laplace.pseudo_observations import PseudoObservations
from pymc_conjugate.engines.route import SeparateModesError
from pymc_conjugate.errors import PoorMixingError
from pymc_conjugate.mcmc.modes import NEGLIGIBLE
from pymc_conjugate.numerics import State

_PAIRS, _FEWEST_SEARCHES, _MOST_SEARCHES = 6, 1, 8
# Where the way from a mode to another point is looked at.
_SHARES = np.linspace(0, 1, 9)
# With more groups in doubt than this, no sampler jumps between the modes of all.
_MOST_RIVALS = 8
# If the starts lead to more other modes than this, there are likely to be yet more.
_MOST_FOUND = 3
# How much of its precision a row keeps in the wide approximation that the starts are drawn from.
_FAINT = 1e-6
# In log density for each row: how far below the mode a start may lie, so that a search from it ends soon.
_DEEPEST, _MOST_HALVINGS = 1e4, 20
# In array elements: what searches that no dip calls for may cost in each step, and the fixed cost of a tile.
_SPARE_WORK, _STEP_WORK = 200_000, 20_000
SEPARATE = "the posterior has separate modes that no one approximation serves"
_IN_A_GROUP = "the effects of some group have separate modes"


def require_one_mode(block: LaplaceBlock, fit: Newton, state: State, rng: np.random.Generator) -> None:
    """Raise `PoorMixingError` if Newton's method finds no mode, or a rival one from a draw of the block's prior.

    Searches start beyond the deepest dips in the density, and from every start once there is a rival. The block is left
    fitted at the state.
    """
    with np.errstate(all="ignore"):
        if not fit.run(state):
            raise PoorMixingError("the search for the mode of its effects does not settle")
        fitted, conditional = block.observations, block.condition(state)
        peak, outline = conditional.element_means(), conditional.outline()
        if rivals := list(islice(rival_modes(conditional, rng), _MOST_RIVALS + 1)):
            pairs = [(outline, conditional.outline(white)) for white in rivals]
            raise SeparateModesError(_IN_A_GROUP, pairs if len(pairs) <= _MOST_RIVALS else [])
        density = partial(block.log_density, state, spreads=fit.spreads)
        if not np.isfinite(density(peak)[0]):
            density = partial(block.log_density, state)
        height = density(peak)[0]
        starts = _starts(block, state, peak, height - _DEEPEST * sum(rows.tile.size for rows in fitted), rng)
        dips = np.array([_dip(density, peak, start[:, None]) for start in starts.T])
        spare = max(_SPARE_WORK // (_STEP_WORK * len(fitted) + block.row_work), _FEWEST_SEARCHES)
        is_concave = all(_is_concave(rows.tile, conditional.features, peak, starts) for rows in fitted)
        searches = max(int(np.sum(dips > VALLEY)), 0 if is_concave else spare)
        others: list[tuple[np.ndarray, State]] = []
        for number, start in enumerate(starts.T[np.argsort(-dips)]):
            if len(others) > _MOST_FOUND or (not others and number >= min(searches, _MOST_SEARCHES)):
                break
            is_found = Newton(block, rng).run(state, start[:, None])
            other = block.condition(state).element_means()
            rise = density(other)[0] - height
            is_apart = (is_found or rise > NEGLIGIBLE) and _dip(density, peak, other) > VALLEY
            # Searches on one hill end at heights that differ, but by less than those of its draws do.
            if is_apart or rise > NEGLIGIBLE + np.sqrt(len(peak)):
                # The spreads were measured at the peak, and flatter it beside a mode that is as high.
                if max(rise, *np.diff(block.log_density(state, np.hstack([peak, other])))) > -NEGLIGIBLE:
                    if all(_dip(density, known, other) > VALLEY for known, _ in others):
                        others.append((other, block.condition(state).outline()))
                elif not others and _rivals_in_a_group(fitted, conditional.features, peak, other, rise):
                    raise PoorMixingError("its likelihood has several peaks")
                searches = _MOST_SEARCHES
            elif is_found and rise > NEGLIGIBLE:
                fitted, peak, height = block.observations, other, height + rise
        if others:
            pairs = [(outline, found) for _, found in others]
            raise SeparateModesError(SEPARATE, pairs if len(pairs) <= _MOST_FOUND else [])
        block.use(fitted)


def _rivals_in_a_group(
    fitted: Sequence[PseudoObservations], features: np.ndarray, peak: np.ndarray, other: np.ndarray, rise: float
) -> bool:
    """Whether a mode that is low in all fits some group of rows about as well as the peak does, in another way."""
    moved, rises = [], []
    for rows in fitted:
        eta = rows.tile.predictors(features, np.hstack([peak, other]))
        moved.append((np.abs(eta[1] - eta[0]) > 3 * rows.unit).reshape(rows.tile.width, -1).any(axis=0))
        rises.append(np.diff(rows.tile.response.rows(eta, rows.tile.dispersion(features)), axis=0)[0])
    groups = row_groups(scipy.sparse.vstack([rows.tile.pattern() for rows in fitted], format="csr"))
    by_group = np.bincount(groups, np.concatenate(rises))
    prior_rise = max(rise - by_group.sum(), 0)
    return not np.all(by_group[groups[np.concatenate(moved)]] + prior_rise < -NEGLIGIBLE)


def _is_concave(tile: Tile, features: np.ndarray, peak: np.ndarray, starts: np.ndarray) -> bool:
    """Whether every row's log likelihood is concave on the way to each start. One that is everywhere has one mode."""
    first, last = tile.predictors(features, peak), tile.predictors(features, starts)
    heights = tile.response.rows(first + (last - first) * _SHARES[:, None, None] ** 3, tile.dispersion(features))
    slopes = np.diff(heights, axis=0) / np.diff(_SHARES**3)[:, None, None]
    return bool(np.all(np.diff(slopes, axis=0) < 1e-6 * (1 + np.abs(slopes[1:]))))


def _starts(block: LaplaceBlock, state: State, peak: np.ndarray, floor: float, rng: np.random.Generator) -> np.ndarray:
    """Draws of the prior, as (element, start), each brought towards the peak until its density is above the floor."""
    block.use([rows.weakened(_FAINT) for rows in block.observations])
    white = rng.standard_normal((block.basis.size - 1, _PAIRS))
    starts = block.condition(state).coloured(np.hstack([white, -white]))
    for _ in range(_MOST_HALVINGS):
        if not (is_low := ~(block.log_density(state, starts) > floor)).any():
            break
        starts[:, is_low] = (starts[:, is_low] + peak) / 2
    return starts


def _dip(density: Callable[[np.ndarray], np.ndarray], peak: np.ndarray, other: np.ndarray) -> float:
    """How far the density falls between two points, below what it reaches on both sides."""
    return float(deepest_dip(density(peak + (other - peak) * _SHARES)))
