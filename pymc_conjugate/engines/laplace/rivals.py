"""Looks for what one approximation would miss where rows are Student-t: other modes, and heavy tails."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pymc_conjugate.engines.independence.modes import Mode
from pymc_conjugate.engines.laplace.newton import SiteFit
from pymc_conjugate.engines.laplace.restarts import HeavyRows
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.numerics import State, slices
from pymc_conjugate.planning.glm.sites import HeavySites, SiteBlock, SiteConditional

# A predictor that could owe this share of its precision to one row inherits that row's tails.
_MOST_LEVERAGE = 0.35
_MOST_PROBES, _PROBE_ELEMENTS = 1000, 1 << 20
# In log density: how far below the mode a place still matters, and a dip on the way there that chains seldom cross.
_NEGLIGIBLE, _VALLEY = 7.0, 1.5
# A dip that the chains of another route may never cross either.
_CHASM = 4.0
# The other rows pull a mode short of its outlier, so the way to any probe that is within this depth is scanned.
_PROMISING, _LINE_POINTS = 30.0, 21
# Two fits are one unless some residual differs by this many scales, or the hyperparameters by this many sds.
_SAME_FIT, _SAME_MODE = 2.0, 4.0
_MOST_MOVES = 3
_RIVALS = "the posterior may have separate modes, in which different rows are the outliers"


class SeparateModesError(NotConjugateError):
    """Modes that both hold mass, and that the chains of any route may fail to cross between."""


class _Fit(NamedTuple):
    mode: Mode
    residuals: np.ndarray
    is_exact: bool
    restore: Callable[[], None]

    def differs(self, other: "_Fit") -> bool:
        is_moved = np.abs(self.residuals - other.residuals).max() > _SAME_FIT
        return bool(is_moved or other.mode.distance(self.mode.point[None])[0] > _SAME_MODE)


def heaviest(
    block: SiteBlock,
    peak: Mode,
    state_at: Callable[[Mode], State],
    settle: Callable[[Mode | None], Mode],
    rng: np.random.Generator,
) -> Mode:
    """The mode that outweighs all others found, with the sites left fitted there. They must start fitted at `peak`.

    `settle` climbs from the sites as they are, and from a mode's hyperparameters or else the best for those sites.
    Raises `SeparateModesError` if no mode outweighs the others.
    """
    for _ in range(_MOST_MOVES):
        best, *others = _fits(block, peak, HeavyRows(block, state_at(peak)), settle, rng)
        if best.is_exact:
            raise SeparateModesError("so many rows can be fitted exactly that the density grows as their scale shrinks")
        if any(other.mode.log_mass > best.mode.log_mass - _NEGLIGIBLE for other in others):
            break
        if best.mode is peak:
            return peak
        best.restore()
        peak = best.mode
    raise SeparateModesError(_RIVALS)


def _fits(
    block: SiteBlock, peak: Mode, rows: HeavyRows, settle: Callable[[Mode | None], Mode], rng: np.random.Generator
) -> list[_Fit]:
    """The present fit and the distinct ones that restarts lead to, heaviest first."""
    fits = [_Fit(peak, rows.residuals, rows.is_exact(), block.saved())]
    with np.errstate(all="ignore"):
        for is_far in rows.restarts(rng):
            with suppress(NotConjugateError):
                fit = _Fit(settle(None if is_far else peak), rows.fitted(), rows.is_exact(), block.saved())
                if all(map(fit.differs, fits)):
                    fits.append(fit)
    return sorted(fits, key=lambda fit: -fit.mode.log_mass)


def has_heavy_tails(block: SiteBlock, fit: SiteFit, state: State, rng: np.random.Generator) -> bool:
    """Whether some of the block's mass lies where independent proposals would not go.

    Raises `NotConjugateError` if no chain would go there either. The sites must have been fitted at the state.
    """
    rows, restore = HeavyRows(block, state), block.saved()
    with np.errstate(all="ignore"):
        # The first fit began at least squares, and so finds no mode in which the prior overrules a group's rows.
        rows.trust(np.zeros(len(rows.residuals)))
        fit.run(state)
        overruled = [sites.centre for sites in rows.sites]
        restore()
        conditional, shoulders = block.condition(state), []
        for sites, other in zip(rows.sites, overruled, strict=True):
            outliers = sites.outliers(sites.centre, conditional.features)
            moved = np.flatnonzero(np.abs(other - sites.centre) > _SAME_FIT * sites.unit)
            for chosen, goals in ((outliers, 0 * other), (moved, other)):
                chosen = rng.permutation(chosen)[: _MOST_PROBES // len(rows.sites) + 1]
                shoulders.append(_has_shoulders(conditional, sites, chosen, goals))
        return any(shoulders) or not np.all(rows.leverages(rng) < _MOST_LEVERAGE)


def _has_shoulders(conditional: SiteConditional, sites: HeavySites, rows: np.ndarray, goals: np.ndarray) -> bool:
    """Whether the density is still high where the block has moved, as little as it can, to give some row its goal."""

    def height(white: np.ndarray) -> np.ndarray:
        return conditional.remainder(conditional.coloured(white)) - np.square(white).sum(axis=0) / 2

    origin, features, found = np.zeros((conditional.block.basis.size - 1, 1)), conditional.features, False
    moves, peak = goals - sites.predictors(features, conditional.coloured(origin))[0], height(origin)
    for part in slices(len(rows), _PROBE_ELEMENTS / (len(origin) + 1)):
        directions = conditional.whitened_gradient(sites.forms(features, rows[part]))
        white = moves[rows[part]] * directions / np.square(directions).sum(axis=0)
        if (is_promising := height(white) > peak - _PROMISING).any():
            heights = np.array([height(share * white[:, is_promising]) for share in np.linspace(0, 1, _LINE_POINTS)])
            rise = np.max(heights - np.minimum.accumulate(heights), where=heights > peak - _NEGLIGIBLE, initial=0)
            if rise > _VALLEY:
                raise (SeparateModesError if rise > _CHASM else NotConjugateError)(_RIVALS)
            found |= bool(np.any(heights[-1] > peak - _NEGLIGIBLE))
    return found
