"""Starts a proposal from what has been found of a density: its modes, or the profile of each of its axes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_conjugate.mcmc.audit import FEW_AXES, TABLE_ANCHORS, Auditor
from pymc_conjugate.mcmc.density import heights
from pymc_conjugate.mcmc.funnels import has_neck, mouth_points
from pymc_conjugate.mcmc.importance import log_mean, upper_spread
from pymc_conjugate.mcmc.mixture import Product
from pymc_conjugate.mcmc.modes import NEGLIGIBLE, Mode
from pymc_conjugate.mcmc.profiles import Profiles
from pymc_conjugate.mcmc.proposal import Proposal
from pymc_conjugate.mcmc.search import MOST_MODES, Search, mirror_images
from pymc_conjugate.numerics import logsumexp

_MOST_ROUNDS = 4
# The shares of its coordinates that a point may redraw at once, and how many such moves it tries of each.
_SHARES, _TRIES = np.array([1.0, 0.5, 0.2, 0.05]), 8
# A proposal costs the square of its coordinates, and the errors of their profiles add up.
_MOST_PROPOSED = 300
# The spread of the log weights below which a product of profiles is worth improving on.
_MOST_SPREAD = 4.0
# The product must be nearly right to beat a mixture at one mode, or at a few.
_ONE_MODE_SPREAD, _FEW_MODES_SPREAD = 0.25, 0.8
_HOPELESS = 0.03
_FIRST_WIDTH = 0.3
_MOST_REGIONS = 4
# In log density: how much rarer than its own draws a product may find a point that it covers.
_COVERED = 4.0


class Region(NamedTuple):
    """A point from the bulk of some region, the profile of every axis through it, and log weights of their product."""

    point: np.ndarray
    profiles: Profiles
    log_weights: np.ndarray

    def covers(self, point: np.ndarray, height: float) -> bool:
        """Whether the product would propose a point about as often as it should."""
        return bool(height - self.profiles.log_density(point[None]).sum() < self.log_weights.max() + _COVERED)

    def is_product(self, most_spread: float) -> bool:
        """Whether the coordinates are nearly independent."""
        return upper_spread(self.log_weights) < most_spread


def _region(auditor: Auditor, point: np.ndarray, widths: np.ndarray, rng: np.random.Generator) -> Region:
    """Move a point to values from its own profiles, until it is about as high as they promise."""
    size = len(point)
    for left in reversed(range(_MOST_ROUNDS)):
        profiles = auditor.scan(point[None], np.arange(size), widths, rng)
        drawn = profiles.draw(rng, len(_SHARES) * _TRIES)
        promised = profiles.log_density(drawn).sum(axis=1).mean() - profiles.log_density(point[None]).sum()
        if not left or promised < 2 * np.sqrt(size):
            break
        trials = np.where(rng.random(drawn.shape) < _SHARES.repeat(_TRIES)[:, None], drawn, point)
        trials, widths = np.vstack([point, trials]), profiles.spread
        if not (best := heights(auditor.log_density, trials).argmax()):
            break
        point = trials[best]
    return Region(point, profiles, heights(auditor.log_density, drawn) - profiles.log_density(drawn).sum(axis=1))


@np.errstate(all="ignore")
def explore_axes(
    auditor: Auditor, points: np.ndarray, rng: np.random.Generator, widths: np.ndarray | float = _FIRST_WIDTH
) -> list[Region]:
    """The regions that hold any mass, heaviest first, from each point or mirror image that no earlier one covers."""
    regions: list[Region] = []

    def visit(points: np.ndarray) -> None:
        for point, height in zip(points, heights(auditor.log_density, points), strict=True):
            if len(regions) < _MOST_REGIONS and not any(region.covers(point, height) for region in regions):
                regions.append(_region(auditor, point, np.broadcast_to(widths, point.shape), rng))

    visit(points)
    if len(images := mirror_images(auditor.log_density, auditor.box, regions[0].point)):
        visit(images)
    regions.sort(key=lambda region: -log_mean(region.log_weights))
    # Where the coordinates depend on each other, a product's mean weight says less of the mass.
    masses = [log_mean(x.log_weights) + (0 if x.is_product(_MOST_SPREAD) else 2 * NEGLIGIBLE) for x in regions]
    return [x for x, mass in zip(regions, masses, strict=True) if mass >= log_mean(regions[0].log_weights) - NEGLIGIBLE]


def _of_products(auditor: Auditor, regions: Sequence[Region]) -> Proposal:
    (point, profiles, _), masses = regions[0], np.array([log_mean(region.log_weights) for region in regions])
    start = Proposal.at([Mode(point, float(auditor.log_density(point[None])[0]), np.diag(profiles.spread))])
    start = start.with_marginals({axis: profiles.take(np.array([axis])) for axis in range(len(point))})
    others = [Product.flattened(region.profiles) for region in regions[1:]]
    return replace(start, others=others, shares=np.exp(masses - logsumexp(masses)).tolist())


def _audited(auditor: Auditor, fitted: Proposal, rough: Mapping[int, Profiles], rng: np.random.Generator) -> Proposal:
    found = auditor.repaired(fitted, rough, rng)
    return replace(found, shortfall=np.inf) if has_neck(auditor, found, rng) else found


def proposal_from_regions(auditor: Auditor, regions: Sequence[Region], rng: np.random.Generator) -> Proposal | None:
    """An audited proposal for many coordinates, if they are nearly independent."""
    if len(regions[0].point) > _MOST_PROPOSED or not regions[0].is_product(_MOST_SPREAD):
        return None
    fitted = auditor.fitted(_of_products(auditor, regions), rng)
    return _audited(auditor, fitted, {}, rng) if fitted.efficiency > _HOPELESS else None


def proposal_from_modes(auditor: Auditor, search: Search, rng: np.random.Generator) -> Proposal:
    """An audited proposal for the modes that a search has found."""
    (modes, rough), box = search, auditor.box
    points, widths = np.array([mode.point for mode in modes]), modes[0].widths
    regions = explore_axes(auditor, points, rng, widths) if len(widths) > FEW_AXES and not rough else []
    start = Proposal.at(modes, (box.high - box.low) / 16)
    spread = _MOST_SPREAD if len(modes) > MOST_MODES else _FEW_MODES_SPREAD if len(modes) > 1 else _ONE_MODE_SPREAD
    if regions and regions[0].is_product(spread):
        start = replace(_of_products(auditor, regions), modes=modes)
    elif len(modes) > MOST_MODES:
        # So many modes are combinations of a few on each axis, or lie in a row.
        axes = set(np.flatnonzero(np.ptp(points, axis=0) > 3 * widths).tolist()) - set(rough)
        start = start.with_marginals({**auditor.tables(points[:TABLE_ANCHORS], axes, widths, rng), **rough})
    start = replace(start, witnesses=mouth_points(auditor, modes[0], rng) if regions else ())
    return _audited(auditor, auditor.fitted(start, rng), rough, rng)
