"""Looks for what one approximation would miss where rows are Student-t: other modes, and heavy tails."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from pymc_conjugate.engines.independence.modes import Mode
from pymc_conjugate.engines.laplace.newton import SiteFit
from pymc_conjugate.engines.laplace.restarts import HeavyRows, is_moved
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.numerics import State, slices
from pymc_conjugate.planning.glm.sites import SiteBlock, SiteConditional

# A predictor that could owe this share of its precision to one row inherits that row's tails.
_MOST_LEVERAGE = 0.35
_MOST_PROBES, _PROBE_ELEMENTS = 1000, 1 << 20
# In log density: how far below the mode a place still matters, and a dip on the way there that chains seldom cross.
_NEGLIGIBLE, _VALLEY = 7.0, 1.5
# A dip that the chains of another route may never cross either.
_CHASM = 4.0
# The other rows pull a mode short of its outlier, so the way to any probe that is within this depth is scanned.
_PROMISING, _LINE_POINTS = 30.0, 21
# Fits that agree on every row are one, unless their hyperparameters are this many standard deviations apart.
_SAME_MODE = 4.0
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
        is_far = other.mode.distance(self.mode.point[None])[0] > _SAME_MODE
        return bool(is_far or is_moved(self.residuals, other.residuals).any())


def heaviest(
    block: SiteBlock,
    peak: Mode,
    state_at: Callable[[Mode], State],
    settle: Callable[[Mode | None], Mode],
    rng: np.random.Generator,
) -> tuple[Mode, list[np.ndarray]]:
    """The mode that outweighs all others found, and their residuals. The sites move there from their fit at `peak`.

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
            return peak, [other.residuals for other in others]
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


def has_heavy_tails(
    block: SiteBlock, fit: SiteFit, state: State, lighter: list[np.ndarray], rng: np.random.Generator
) -> bool:
    """Whether some of the block's mass lies where independent proposals would not go.

    Raises `NotConjugateError` if no chain would go there either. The sites must have been fitted at the state. Each
    of the `lighter` fits is tried a group of rows at a time, since its loss in one group may hide a gain in another.
    """
    rows, restore = HeavyRows(block, state), block.saved()
    with np.errstate(all="ignore"):
        # The first fit began at least squares, and so finds no mode in which the prior overrules a group's rows.
        rows.trust(np.zeros(len(rows.residuals)))
        fit.run(state)
        others = [*lighter, rows.fitted()]
        restore()
        probes = _Probes(block.condition(state), rows, rng)
        is_outlier = np.concatenate([sites.is_outlier(probes.features) for sites in rows.sites])
        found = [probes.has_shoulders(np.arange(len(is_outlier)), is_outlier, np.zeros(len(is_outlier)))]
        for other in others:
            if (moved := is_moved(rows.residuals, other)).any():
                found.append(probes.has_shoulders(probes.groups, moved, other))
        return any(found) or not np.all(rows.leverages(rng) < _MOST_LEVERAGE)


class _Probes:
    """Moves the block, as little as it can, to give some rows other residuals."""

    def __init__(self, conditional: SiteConditional, rows: HeavyRows, rng: np.random.Generator) -> None:
        self._conditional, self._rows, self._rng, self.features = conditional, rows, rng, conditional.features
        self._forms = scipy.sparse.vstack([sites.forms(self.features) for sites in rows.sites], format="csr")
        self._precision = np.concatenate([sites.precision for sites in rows.sites])

    @cached_property
    def groups(self) -> np.ndarray:
        """A number for each row, which those share that have the same element as their rarest."""
        forms = self._forms
        commonness = np.bincount(forms.indices, minlength=forms.shape[1])
        ranks = 1 + np.argsort(np.argsort(-commonness, kind="stable"))
        return scipy.sparse.csr_array((ranks[forms.indices], forms.indices, forms.indptr)).max(axis=1).toarray()

    def _height(self, white: np.ndarray) -> np.ndarray:
        return self._conditional.remainder(self._conditional.coloured(white)) - np.square(white).sum(axis=0) / 2

    def has_shoulders(self, groups: np.ndarray, is_wanted: np.ndarray, goals: np.ndarray) -> bool:
        """Whether the density is still high where one group with a wanted row has moved to its goals."""
        size, moves, found = self._conditional.block.basis.size, self._rows.moves(goals, self._conditional), False
        pulls = scipy.sparse.csr_array((self._precision * moves, (groups, np.arange(len(groups)))))
        chosen = self._rng.permutation(np.unique(groups[is_wanted]))[:_MOST_PROBES]
        peak = self._height(np.zeros((size - 1, 1)))
        for part in slices(len(chosen), _PROBE_ELEMENTS / size):
            own = pulls[chosen[part]]
            directions = self._conditional.whitened_gradient((own @ self._forms).T.toarray())
            white = (own @ moves) * directions / np.square(directions).sum(axis=0)
            if (is_promising := self._height(white) > peak - _PROMISING).any():
                shares = np.linspace(0, 1, _LINE_POINTS)
                heights = np.array([self._height(share * white[:, is_promising]) for share in shares])
                rise = np.max(heights - np.minimum.accumulate(heights), where=heights > peak - _NEGLIGIBLE, initial=0)
                if rise > _VALLEY:
                    raise (SeparateModesError if rise > _CHASM else NotConjugateError)(_RIVALS)
                found |= bool(np.any(heights[-1] > peak - _NEGLIGIBLE))
        return found
