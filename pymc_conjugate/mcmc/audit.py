"""Looks for mass that a proposal lacks, and refits it.

Importance weights and R-hat see only where a proposal goes. So the density is scanned along every axis through some
of its points, as one step of a Gibbs sampler would move them. Mass where the proposal is rare on such a line is a hole.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_conjugate.mcmc.density import LogDensity, heights
from pymc_conjugate.mcmc.importance import log_mean
from pymc_conjugate.mcmc.mixture import Product
from pymc_conjugate.mcmc.modes import Mode, heaviest
from pymc_conjugate.mcmc.profiles import SLIGHT_MASS, Box, Profiles, on_axes, scan_axes
from pymc_conjugate.mcmc.proposal import MOST_FITTED, Proposal, fit_proposal
from pymc_conjugate.mcmc.search import MOST_MODES
from pymc_conjugate.numerics import LOG_2PI

TABLE_ANCHORS = 12
"""The most conditionals that are averaged into a marginal density."""

FEW_AXES = 4
"""Up to this many coordinates, Student-t components cover a region better than a product of its profiles."""

# A proposal that is this many times too rare has a hole. At a mode, the ratio is less sure.
_HOLE, HOLE_AT_MODE = 6.0, 30.0
_KNOTS = 42
_TYPICAL_ANCHORS, _TAIL_ANCHORS = 4, 8
# An anchor in a tail has this share of its coordinate beyond it, and stands for twice that.
TAIL = 0.02
# How far some are pushed on, as shares of the distance between the two tails.
PUSHES = (0.15, 0.45)
_TABLE_BUDGETS = 10
_MOST_REPAIRS, _MOST_NEW_COMPONENTS = 5, 4
_FAIR_EFFICIENCY, _HOPELESS_EFFICIENCY = 0.5, 0.005
_FLATTER = 0.8


class Holes(NamedTuple):
    """What one audit found.

    Attributes
    ----------
    shortfall
        How many times too rare the proposal is, apart from a slight mass on each axis.
    axes
        Those along which most anchors see a hole, which is then a matter of that coordinate alone.
    parted
        Those along which a valley parts some mass from the rest.
    places
        The other holes.
    """

    shortfall: float
    axes: set[int]
    parted: set[int]
    places: list[Mode]


@dataclass(frozen=True)
class Auditor:
    """Fits proposals to one density, and audits them.

    Attributes
    ----------
    budget
        About how many points one audit, or one round of fitting, may evaluate.
    steps
        Those that chains will take for each draw in any case. With two or more, a hole may be twice as deep.
    """

    log_density: LogDensity
    box: Box
    budget: float
    steps: int = 1

    def fitted(self, proposal: Proposal, rng: np.random.Generator) -> Proposal:
        """The proposal after some rounds of learning from its own draws."""
        size = len(self.box.centre)
        size = size if size <= MOST_FITTED else 5
        per_round = int(np.clip(self.budget, 100 * size + 100, 300 * size + 1000))
        return fit_proposal(self.log_density, proposal, max(per_round, 100 * len(proposal.bulk.weights)), rng)

    def repaired(self, proposal: Proposal, rough: Mapping[int, Profiles], rng: np.random.Generator) -> Proposal:
        """Audit and refit in turn, until no hole is found or refitting stops helping."""
        tried: list[Proposal] = []
        while True:
            holes = self.holes(proposal, rng)
            tried.append(proposal := replace(proposal, shortfall=holes.shortfall, is_parted=bool(holes.parted)))
            is_uneven = proposal.efficiency < _FAIR_EFFICIENCY and bool(proposal.marginals or holes.parted)
            if holes.shortfall < _HOLE * min(self.steps, 2) and not is_uneven:
                return proposal
            if len(tried) > _MOST_REPAIRS or (len(tried) > 2 and _has_stalled(tried)):
                return min(tried, key=_cost)
            # A rough axis is too dear to scan again. Its lesser peaks gain where the other coordinates fit worse.
            rough = {axis: line.tempered(_FLATTER) for axis, line in rough.items()}
            mended = self._mended(proposal, holes, rough, rng)
            # Such a hole is one of too many combinations of modes to patch, and a later audit would pass by chance.
            if len(proposal.modes) > MOST_MODES and len(mended.others) > len(proposal.others):
                return replace(proposal, shortfall=np.inf)
            proposal = self.fitted(mended, rng)

    def _mended(
        self, proposal: Proposal, holes: Holes, rough: Mapping[int, Profiles], rng: np.random.Generator
    ) -> Proposal:
        """New marginals for the holes that belong to an axis, or else a new part at each of the others."""
        places, widths = holes.places[:_MOST_NEW_COMPONENTS], proposal.modes[0].widths
        has_row_of_peaks = not set(rough).isdisjoint(proposal.marginals)
        if (holes.axes and not proposal.others) or not places or has_row_of_peaks:
            axes = holes.axes | holes.parted | set(proposal.marginals)
            count = int(np.clip(_TABLE_BUDGETS * self.budget / (_KNOTS * max(len(axes), 1)), 2, TABLE_ANCHORS))
            tables = self.tables(proposal.bulk_points(rng, count), axes - set(rough), widths, rng)
            return proposal.with_marginals(tables | {axis: rough[axis] for axis in axes & set(rough)})
        if len(widths) <= FEW_AXES:
            return proposal.with_components(places)
        scans = (self.scan(place.point[None], np.arange(len(widths)), widths, rng) for place in places)
        return proposal.with_others([Product.flattened(lines) for lines in scans])

    def scan(self, anchors: np.ndarray, axes: np.ndarray, widths: np.ndarray, rng: np.random.Generator) -> Profiles:
        """Lines that lie anchor after anchor."""
        lines = np.repeat(anchors, len(axes), axis=0), np.tile(axes, len(anchors))
        return scan_axes(self.log_density, *lines, widths, self.box, _KNOTS, rng)

    def tables(
        self, anchors: np.ndarray, axes: set[int], widths: np.ndarray, rng: np.random.Generator
    ) -> dict[int, Profiles]:
        """The marginal density on some axes, as the mean of their conditionals (Gelfand and Smith 1990)."""
        if not axes:
            return {}
        lines = self.scan(anchors, np.array(sorted(axes)), widths, rng)
        parts = [lines.take(numbers) for numbers in np.arange(lines.knots.shape[1]).reshape(len(anchors), -1)]
        mean = Profiles.mean_of(parts)
        return {axis: mean.take(np.array([line])) for line, axis in enumerate(sorted(axes))}

    def _anchors(self, proposal: Proposal, rng: np.random.Generator) -> tuple[np.ndarray, int, int]:
        """Typical points, some from the tails, and those pushed further out; and the counts of the first two kinds."""
        size = len(self.box.centre)
        count = int(max(self.budget / (_KNOTS * size), 2))
        typical = proposal.starts(rng, min(_TYPICAL_ANCHORS, (count + 1) // 2))
        tails = proposal.tail_points(TAIL)
        if not 1 < size <= FEW_AXES or count < len(typical) + len(tails) * (1 + len(PUSHES)):
            # A parameter that stands alone may govern many others, which an element of a long vector seldom does.
            alike = np.bincount(self.box.groups)[self.box.groups].repeat(2)
            tails = tails[np.lexsort([rng.random(len(tails)), alike])[: min(count - len(typical), _TAIL_ANCHORS)]]
            return np.concatenate([typical, tails]), len(typical), len(tails)
        outward = np.eye(size).repeat(2, axis=0) * (tails - tails[np.arange(len(tails)) ^ 1])
        pushed = [tails + push * outward for push in PUSHES]
        return np.concatenate([typical, tails, *pushed]), len(typical), len(tails)

    def holes(self, proposal: Proposal, rng: np.random.Generator) -> Holes:
        """Compare the density with the proposal on every axis through a few anchors, and at the known modes."""
        (anchors, typical, tails), size = self._anchors(proposal, rng), len(self.box.centre)
        lines = self.scan(anchors, np.arange(size), proposal.modes[0].widths, rng)
        points = on_axes(np.repeat(anchors, size, axis=0), np.tile(np.arange(size), len(anchors)), lines.knots)
        with np.errstate(all="ignore"):
            proposed = Profiles(lines.knots, np.fmax(heights(proposal.mixture.log_density, points), -1e100))
            shares = _shares(lines.log_total.reshape(-1, size), typical, tails)
            # Beyond the tails the proposal may lack a whole line, so there its share of the line is not enough.
            is_pushed = np.arange(len(anchors)).repeat(size) >= typical + tails
            levels = np.where(is_pushed, log_mean(proposal.log_weights), lines.log_total - proposed.log_total)
            log_ratios = lines.values - proposed.values - levels
        # Each of these is (knot, anchor, axis).
        knots, own, log_ratios = (x.reshape(-1, len(anchors), size) for x in (lines.knots, lines.masses, log_ratios))
        masses, is_hole = own * shares, log_ratios > np.log(_HOLE)
        shortfall = max(_beyond(log_ratios[..., axis].ravel(), masses[..., axis].ravel()) for axis in range(size))
        has_hole = (masses * is_hole).sum(axis=(0, 1)) > SLIGHT_MASS
        is_shared = ((own * is_hole).sum(axis=0)[:typical] > SLIGHT_MASS / 3).mean(axis=0) > 0.5
        is_parted = lines.is_parted(anchors.ravel()).reshape(-1, size)[:typical].any(axis=0)
        places = [
            place
            for axis in np.flatnonzero(has_hole).tolist()
            for place in _places(proposal, anchors, axis, knots[..., axis], (masses * is_hole)[..., axis])
        ]
        missed, ratio = _missed([*proposal.modes, *proposal.witnesses], proposal)
        axes, parted = (set(np.flatnonzero(flags).tolist()) for flags in (has_hole & is_shared, is_parted))
        return Holes(max(shortfall, ratio), axes, parted, missed + sorted(places, key=lambda x: -x.log_density))


def _shares(log_totals: np.ndarray, typical: int, tails: int) -> np.ndarray:
    """The mass that each line stands for, from the lines' integrals. Both are (anchor, axis).

    A line across a pushed anchor meets a ridge that has curved away from every axis through the others.
    """
    size, shares = log_totals.shape[1], np.full(log_totals.shape, 2 * TAIL)
    shares[:typical] = 1 / typical
    if len(pushed := log_totals[typical + tails :].reshape(-1, max(tails, 1), size)):
        falls = np.exp(np.minimum(pushed - log_totals[typical : typical + tails], 0))
        shares[typical + tails :] *= np.concatenate(np.nan_to_num(falls) * (1 - np.eye(size).repeat(2, axis=0)))
    return shares


def _cost(proposal: Proposal) -> float:
    """Roughly the steps that a chain needs for each draw."""
    return max(proposal.shortfall / _HOLE, 1 / max(proposal.efficiency, 1e-9))


def _has_stalled(tried: Sequence[Proposal]) -> bool:
    """Whether the last two repairs gained little. Far from any fit, the shortfall falls by chance."""
    return _cost(tried[-1]) > _cost(tried[-3]) / 2 or max(x.efficiency for x in tried) < _HOPELESS_EFFICIENCY


def _beyond(log_ratios: np.ndarray, masses: np.ndarray) -> float:
    """The ratio that only a slight mass exceeds."""
    order = np.argsort(-np.nan_to_num(log_ratios, nan=-np.inf))
    return float(np.exp(min(log_ratios[order[np.searchsorted(np.cumsum(masses[order])[:-1], SLIGHT_MASS)]], 100)))


def _places(proposal: Proposal, anchors: np.ndarray, axis: int, knots: np.ndarray, masses: np.ndarray) -> list[Mode]:
    """The largest hole on each side of the anchors, with the log of its mass as its height."""
    found = []
    for side in (knots < anchors[:, axis], knots > anchors[:, axis]):
        totals = (masses * side).sum(axis=0)
        if totals.sum() > SLIGHT_MASS / 2:
            best = totals.argmax()
            shares, point = (masses * side)[:, best] / totals[best], anchors[best].copy()
            widths = np.linalg.norm(proposal.bulk.roots_at(point[None])[0], axis=1)
            point[axis] = shares @ knots[:, best]
            spread = np.sqrt(shares @ np.square(knots[:, best] - point[axis]))
            widths[axis] = max(spread, np.diff(knots[:, best])[min(shares.argmax(), len(shares) - 2)] / 2)
            found.append(Mode(point, float(np.log(totals.sum())), np.diag(widths)))
    return found


def _missed(modes: Sequence[Mode], proposal: Proposal) -> tuple[list[Mode], float]:
    """The modes with real mass at which the proposal is far too rare, and the worst of those ratios."""
    points, log_total = np.array([mode.point for mode in modes]), log_mean(proposal.log_weights)
    masses = np.array([mode.log_mass for mode in modes]) + points.shape[1] * LOG_2PI / 2
    log_ratios = np.array([mode.log_density for mode in modes]) - proposal.mixture.log_density(points) - log_total
    is_missed = (log_ratios > np.log(HOLE_AT_MODE)) & (masses > log_total + np.log(SLIGHT_MASS))
    ratio = float(np.exp(min(log_ratios[is_missed].max(initial=0), 100)))
    return heaviest((modes[number] for number in np.flatnonzero(is_missed).tolist()), np.inf), ratio
