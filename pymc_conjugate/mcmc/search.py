"""Searches for the modes of a batched log density in a few dimensions, until it finds no more."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from pymc_conjugate.errors import PoorMixingError
from pymc_conjugate.mcmc.density import LogDensity, heights
from pymc_conjugate.mcmc.group_search import Groups, rival_points
from pymc_conjugate.mcmc.modes import MOST_ITERATIONS, NEGLIGIBLE, SEARCH_DEPTH, Mode, climb, heaviest, modes_above
from pymc_conjugate.mcmc.profiles import Box, Profiles, on_axes, scan_axes
from pymc_conjugate.mcmc.rough import is_rough, resolved

MOST_MODES = 12
"""With more modes than this that matter, they are no longer listed one by one."""

OwnPriors = Callable[[np.ndarray], np.ndarray]
"""From points as (axis, offset, dimension) to the log prior of each axis's own latent, given its parents."""

_POWERS = 2.0 ** np.arange(-20, 42)
PRIOR_OFFSETS = np.concatenate([[0], _POWERS, -_POWERS])
"""Where a prior is looked at along each axis, since its scale may be anything."""

PRIOR_DEPTH = 12.0
"""In log density: how far a prior falls halfway to the edge of its box."""

SCATTER_REACHES = (1, 0.4, 0.1)
"""The shares of the box over which points are scattered."""

_MOST_SCATTERS, _MOST_SCANNED = 3, 60
_MOST_SWAPPED, _FEWEST_KNOTS = 20, 24
# How far a log scale is moved, and in standard deviations how far a peak must then move to be climbed from.
_SCALE_STEP, _MOVED = 3.0, 3.0
_TIED_LINES = 24
# A start costs the square of its coordinates, so there are fewer where they would have more than this in all.
_FEWEST_STARTS, _STARTED_NUMBERS = 12, 80
# In log density below a mode.
_HIGH_CLIFF = 4.0
# With more untransformed coordinates than this, scattered points may all fall in one mode's basin.
_FEW_OPEN = 4
# No other sampler would find the highest of many peaks, so an axis that has them is worth many budgets.
_ROUGH_BUDGETS, _MOST_KNOTS = 1000, 1_000_000


def _along_axes(centre: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Points as (axis, offset, dimension) that differ from the centre along one axis. Offsets may differ by axis."""
    return centre + np.eye(len(centre))[:, None, :] * np.atleast_2d(offsets)[:, :, None]


def prior_box(own_priors: OwnPriors, is_open: np.ndarray, groups: np.ndarray, counts: np.ndarray) -> Box:
    """Where to look for the posterior. Each coordinate stands for `counts` numbers, whose priors add up.

    A latent's children have no say, or effects at their centre would draw their scale into the neck of its funnel.
    """
    powers, offsets = _POWERS, PRIOR_OFFSETS
    centre = np.zeros(len(is_open))
    for _ in range(MOST_ITERATIONS):
        values = own_priors(_along_axes(centre, offsets))
        # A prior that rises for ever, or not at all, says nothing about where to look.
        with np.errstate(invalid="ignore"):
            likely = values > values.max(axis=1, keepdims=True) - PRIOR_DEPTH * counts[:, None]
            is_proper = ~likely[:, [len(powers), -1]].any(axis=1) & ~likely[:, np.abs(offsets) == 512].any(axis=1)
            is_proper |= ~likely[:, [len(powers), -1]].any(axis=1) & np.isfinite(
                values[:, np.abs(offsets) == 1024]
            ).all(axis=1)
            moves = is_proper & (values.max(axis=1) > values[:, 0] + 0.5)
        if not moves.any():
            break
        centre = centre + np.where(moves, offsets[values.argmax(axis=1)], 0)
    low, high = (
        np.where(is_proper, 2 * reduce(np.where(likely, offsets, 0), axis=1), 15 * sign)
        for reduce, sign in ((np.min, -1), (np.max, 1))
    )
    return Box(centre, centre + np.minimum(low, -powers[0]), centre + np.maximum(high, powers[0]), is_open, groups)


def _local_peaks(points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The scattered points that are higher than their nearest neighbours."""
    ranks = points.argsort(axis=0).argsort(axis=0).astype(np.float32)
    squares = np.square(ranks).sum(axis=1)
    neighbours = min(4 + 3 * points.shape[1], len(points) - 1)
    nearest = np.argpartition(squares - 2 * ranks @ ranks.T, neighbours, axis=1)[:, : neighbours + 1]
    return np.flatnonzero(np.isfinite(values) & (values >= values[nearest].max(axis=1)))


class UnfinishedSearchError(PoorMixingError):
    """The density has more peaks than could be examined, and any of them may be the highest."""


class Search(NamedTuple):
    """Modes, heaviest first, and a fine scan through the first of each axis along which the density oscillates."""

    modes: list[Mode]
    rough: Mapping[int, Profiles] = MappingProxyType({})


def _scattered(
    log_density: LogDensity, box: Box, groups: np.ndarray, count: int, most: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The peaks among points all over the box, with their heights. The coordinates of a group move together.

    Beyond a plane the points are too sparse to show a peak in each basin, so the highest of the others join those.
    """
    (centre, low, high, *_), reach = box, rng.choice(SCATTER_REACHES, size=(count, 1))
    _, first, place = np.unique(groups, return_index=True, return_inverse=True)
    spread = low + (high - low) * rng.random((count, len(first)))[:, place]
    points = np.concatenate([[centre], centre + reach * (spread - centre)])
    values = heights(log_density, points)
    peaks = _local_peaks(points[:, first], values)
    if len(first) > 2:
        order, fewest = np.argsort(-values), min(_FEWEST_STARTS, _STARTED_NUMBERS // len(centre), most)
        peaks = np.append(peaks, order[~np.isin(order, peaks)][: max(fewest - len(peaks), 0)])
    return points[peaks], values[peaks]


def _line_peaks(mode: Mode, axis: int, line: Profiles) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The other peaks on one axis through a mode, with their heights and the scales to climb them on."""
    [numbers], knots = np.nonzero(line.peaks()[:, 0]), line.knots[:, 0]
    points, scales = (np.tile(x, (len(numbers), 1)) for x in (mode.point, mode.widths))
    points[:, axis], scales[:, axis] = knots[numbers], knots[numbers + 1] - knots[numbers - 1]
    is_new = mode.distance(points) > 1.5
    return points[is_new], line.values[numbers[is_new], 0], scales[is_new]


def mirror_images(log_density: LogDensity, box: Box, point: np.ndarray) -> np.ndarray:
    """A point's reflections in the prior's centre and swaps of two coordinates that are about as high, beyond a valley.

    No axis leads to a mode at which several coordinates have changed together, as the signs of a factor's loadings can.
    """
    flips = np.unique(np.vstack([box.is_open, box.groups == np.unique(box.groups)[:, None]]), axis=0)
    first, second = np.triu_indices(len(point) if len(point) <= _MOST_SWAPPED else 0, 1)
    swapped, pairs = np.tile(point, (len(first), 1)), np.arange(len(first))
    swapped[pairs, first], swapped[pairs, second] = point[second], point[first]
    images = np.vstack([np.where(flips, 2 * box.centre - point, point), swapped])
    found = heights(log_density, np.vstack([point, images, (images + point) / 2]))
    is_high = (found[1:] > found[0] - NEGLIGIBLE).reshape(2, -1)
    return images[is_high[0] & ~is_high[1]]


def _on_axis(log_density: LogDensity, point: np.ndarray, axis: int, knots: np.ndarray) -> np.ndarray:
    return heights(log_density, on_axes(point[None], np.array([axis]), knots))


class _Searcher:
    """The state of one search. A scatter or a scan takes about `budget` points, within limits."""

    def __init__(
        self, log_density: LogDensity, box: Box, budget: float, depth: float, known: Sequence[Mode], tied: np.ndarray
    ) -> None:
        self._log_density, self._box, self._budget, self._depth = log_density, box, budget, depth
        self._is_tied = tied > 1
        self._axes, self._count = np.arange(len(box.centre)), int(np.clip(budget, 100, 2000))
        self._starts = max(min(self._count // 40, 3 * self._count // (len(self._axes) * (len(self._axes) + 3) // 2)), 4)
        self.modes, self.rough = list(known), dict[int, Profiles]()
        self._scanned, self._resolved_at = list[Mode](), -np.inf

    @property
    def weighty(self) -> int:
        return len(heaviest(self.modes, NEGLIGIBLE))

    def _climb(self, points: np.ndarray, values: np.ndarray, scales: np.ndarray) -> None:
        if len(best := np.argsort(-values)[: min(self._starts, np.isfinite(values).sum())]):
            scales = np.broadcast_to(scales, points.shape)[best]
            found = climb(self._log_density, points[best], values[best], scales, self.modes, self._depth)
            self.modes = heaviest(found, self._depth)

    def scatter(self, rng: np.random.Generator) -> None:
        """Climb from points all over the box, and from some at which the coordinates of each group are alike.

        Points with many coordinates seldom have all of them high or all low, and such a corner can be a mode.
        """
        box, count = self._box, min(self._count, 700)
        has_groups = len(set(box.groups)) + 2 < len(self._axes)
        for groups in (box.groups, self._axes) if has_groups else (self._axes,):
            found = _scattered(self._log_density, box, groups, count // (1 + has_groups), self._starts, rng)
            self._climb(*found, box.scales)

    def reflect(self) -> None:
        """Climb from the images of the heaviest mode. Symmetries are seldom exact, so the opposite point may be low."""
        box, best = self._box, self.modes[0]
        images = mirror_images(self._log_density, box, best.point)
        if box.is_open.sum() > _FEW_OPEN:
            images = np.vstack([images, np.where(box.is_open, 2 * box.centre - best.point, best.point)])
        if len(images):
            self._climb(images, heights(self._log_density, images), best.widths)

    def follow_axes(self, rng: np.random.Generator) -> None:
        """Climb from the peaks on the axes through each new mode, until there is none or there are too many."""
        while fresh := [x for x in self.modes[: max(self.weighty, 3)] if not any(x is old for old in self._scanned)]:
            if self.weighty > MOST_MODES and fresh[0] is not self.modes[0]:
                return
            self._scanned += fresh[:3]
            if len(self._scanned) > _MOST_SCANNED:
                raise UnfinishedSearchError("the search for modes kept finding higher ones")
            found = [peaks for mode in fresh[:3] for peaks in self._axis_peaks(mode, rng)]
            self._climb(*map(np.concatenate, zip(*found, strict=True)))

    def shift_scales(self, rng: np.random.Generator) -> None:
        """Climb from other axes' peaks once a scale has moved, as a smaller noise lets data overrule a prior.

        Those are the open axes, and any that moves many numbers, whose priors together outweigh much data.
        """
        best, is_open, is_tied = self.modes[0], self._box.is_open, self._is_tied
        moves = product(np.flatnonzero(~is_open), (-_SCALE_STEP, _SCALE_STEP), np.flatnonzero(is_open | is_tied))
        lines = [(scale, step, axis) for scale, step, axis in moves if scale != axis]
        # Whatever follows a search in tied coordinates scans every one of their numbers.
        if not 0 < len(lines) <= max(self._count / (2 * _FEWEST_KNOTS), _TIED_LINES * bool(is_tied.any())):
            return
        scales, steps, axes = map(np.array, zip(*lines, strict=True))
        anchors = best.point + steps[:, None] * (self._axes == scales[:, None])
        found = scan_axes(self._log_density, anchors, axes, best.widths, self._box, _FEWEST_KNOTS, rng)
        tops = np.take_along_axis(found.knots, found.values.argmax(axis=0)[None], axis=0)
        is_far = np.abs(tops[0] - best.point[axes]) > _MOVED * best.widths[axes]
        self._climb(on_axes(anchors, axes, tops)[0, is_far], found.values.max(axis=0)[is_far], best.widths)

    def follow_groups(self, groups: Groups, rng: np.random.Generator) -> None:
        """Climb from each group's other peaks, and from their combinations with every mode that matters."""
        best, combined = self.modes[0], list[Mode]()
        rivals = rival_points(self._log_density, self._box, best.point, best.widths, groups, self._budget, rng)
        while len(rivals) and (fresh := [x for x in self.modes[: self.weighty] if not any(x is y for y in combined)]):
            if self.weighty > MOST_MODES and heights(self._log_density, rivals).max() < best.log_density - NEGLIGIBLE:
                return
            if self.weighty > MOST_MODES:
                raise UnfinishedSearchError("the effects of many groups have separate modes")
            combined.append(fresh[0])
            starts = np.where(rivals != best.point, rivals, fresh[0].point)
            if (is_high := heights(self._log_density, starts) > self.modes[0].log_density - self._depth).any():
                self.modes = modes_above(self._log_density, starts[is_high], self.modes)

    def _axis_peaks(self, mode: Mode, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        axes, anchors = self._axes, np.tile(mode.point, (len(self._axes), 1))
        lines = scan_axes(
            self._log_density, anchors, axes, mode.widths, self._box, max(self._count // len(axes), _FEWEST_KNOTS), rng
        )
        # What one rough axis has gained may change where another's peak lies.
        is_stale = len(self.rough) > 1 and mode.log_density > self._resolved_at + NEGLIGIBLE
        for axis, line in enumerate(map(lines.take, axes[:, None])):
            density = partial(_on_axis, self._log_density, mode.point, axis)
            if mode is self.modes[0] and (is_stale or axis not in self.rough) and is_rough(density, line):
                if (fine := resolved(density, line, min(_ROUGH_BUDGETS * self._budget, _MOST_KNOTS))) is None:
                    raise UnfinishedSearchError("the density has more peaks than could be examined")
                self.rough[axis], line, self._resolved_at = fine, fine, mode.log_density
            yield _line_peaks(mode, axis, line)


def find_modes(
    log_density: LogDensity,
    box: Box,
    budget: float,
    rng: np.random.Generator,
    known: Sequence[Mode] = (),
    depth: float = SEARCH_DEPTH,
    *,
    must_finish: bool = True,
    groups: Groups = (),
    tied: np.ndarray | int = 1,
) -> Search:
    """Climb from scattered points unless some modes are known, then follow the axes through each new mode.

    While that finds several modes, it starts again from new points. There are none if the density is nowhere finite.
    Then each of the `groups` is searched alone. Without `must_finish`, any high mode will do, and none of that is done.
    `tied` says how many numbers each coordinate moves together.
    """
    search, before = _Searcher(log_density, box, budget, depth, known, np.asarray(tied)), 1
    with np.errstate(all="ignore"):
        for _ in range(1 if known else _MOST_SCATTERS):
            if not known:
                search.scatter(rng)
            if not must_finish:
                break
            search.follow_axes(rng)
            if search.modes:
                search.reflect()
                search.shift_scales(rng)
                search.follow_axes(rng)
            if search.weighty <= before or search.rough:
                break
            before = search.weighty
        if groups and must_finish and not search.rough and search.modes:
            search.follow_groups(groups, rng)
            search.follow_axes(rng)
    return Search(search.modes, search.rough)


def cliffs(log_density: LogDensity, mode: Mode, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points on the axes through a mode where the density is still high or rising as it turns NaN, which hides mass."""
    points = _along_axes(mode.point, np.linspace(low, high, 32).T - mode.point[:, None])
    values = log_density(points.reshape(-1, len(low))).reshape(points.shape[:2])
    before, here, after = values[:, :-2], values[:, 1:-1], values[:, 2:]
    with np.errstate(invalid="ignore"):
        is_cliff = (np.isnan(before) & (here > after + 0.1)) | (np.isnan(after) & (here > before + 0.1))
    is_cliff &= (
        np.isfinite(np.fmax(before, after))
        & (mode.distance(points.reshape(-1, len(low))) > 30).reshape(values.shape)[:, 1:-1]
    )
    is_cliff |= (np.isnan(before) | np.isnan(after)) & (here > mode.log_density - _HIGH_CLIFF)
    return points[:, 1:-1][is_cliff], here[is_cliff]
