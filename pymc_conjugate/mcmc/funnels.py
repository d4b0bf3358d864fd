"""Looks into the mouth and the neck of a funnel. Both have mass but no peak, and no axis leads there."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from pymc_conjugate.mcmc.audit import Auditor
from pymc_conjugate.mcmc.density import heights
from pymc_conjugate.mcmc.modes import Mode
from pymc_conjugate.mcmc.profiles import SLIGHT_MASS, Box
from pymc_conjugate.mcmc.proposal import Proposal
from pymc_conjugate.numerics import LOG_2PI

# How far a scale is moved, on the log scale.
_STEPS = np.outer([-1, 1], [2.0, 4.0, 6.0, 8.5, 11.0, 14.0]).ravel()
# The spread of effects goes as these powers of a standard deviation, a variance, a precision and a rate.
_POWERS = (1.0, 0.5, -0.5, -1.0)
# The log of how far a neck narrows, the share of the mass that is the end of a scale, and the points tried there.
_NECK, _END, _END_POINTS = 2.0, 0.05, 9
# How many times as many points give the fitted centres, and the log of their widest range of spreads.
_FITTED, _DEEPEST = 20, 12.0
# In log mass: what a neck keeps at least, and what each effect may lose by shrinking to a slightly wrong centre.
_KEPT, _OFF_CENTRE = np.log(SLIGHT_MASS / (2 * _END)), 5.0
_STAGES = 2
_FEWEST_EFFECTS = 3
# The most scales that are moved, and the budget that each coordinate of each needs.
_MOST_SCALES, _LEAST_BUDGET = 4, 50
# In log mass: how far above one draw's own weight an estimate is believed.
_LUCK = 4.0


def _witnesses(points: np.ndarray, found: np.ndarray, log_masses: np.ndarray) -> Iterator[Mode]:
    """Points with their heights, each as the round mode that would have the given mass."""
    for point, height, log_mass in zip(points, found, log_masses, strict=True):
        if abs(log_width := (log_mass - height) / len(point) - LOG_2PI / 2) < 100:
            yield Mode(point, float(height), np.exp(log_width) * np.eye(len(point)))


def _given_scale(auditor: Auditor, mode: Mode, scale: int, rng: np.random.Generator) -> Iterator[Mode]:
    """Draws of the other coordinates given other values of a scale, with their mass if they are then independent."""
    size = len(mode.point)
    anchors, others = mode.point + _STEPS[:, None] * (np.arange(size) == scale), np.delete(np.arange(size), scale)
    levels = heights(auditor.log_density, anchors)
    anchors, levels = anchors[np.isfinite(levels)], levels[np.isfinite(levels)]
    if len(anchors):
        lines, shape = auditor.scan(anchors, others, mode.widths, rng), (len(anchors), len(others))
        promised = levels + (lines.log_total.reshape(shape) - levels[:, None]).sum(axis=1)
        anchors[:, others] = (drawn := lines.draw(rng, 1)).reshape(shape)
        found = heights(auditor.log_density, anchors)
        log_weights = found - lines.log_density(drawn).reshape(shape).sum(axis=1)
        yield from _witnesses(anchors, found, np.minimum(promised, log_weights + _LUCK))


def _scales_and_effects(box: Box) -> tuple[list[int], list[np.ndarray]]:
    """The single transformed coordinates, and the groups that they may govern; neither unless there are both."""
    counts = np.bincount(box.groups)
    scales = np.flatnonzero(~box.is_open & (counts[box.groups] == 1)).tolist()
    groups = [np.flatnonzero(box.groups == group) for group in np.flatnonzero(counts >= _FEWEST_EFFECTS)]
    return (scales, groups) if scales and groups else ([], [])


def mouth_points(auditor: Auditor, mode: Mode, rng: np.random.Generator) -> list[Mode]:
    """Points away from a mode at which a single scale and many other coordinates differ, each with its rough mass."""
    scales, _ = _scales_and_effects(auditor.box)
    if len(scales) > min(_MOST_SCALES, auditor.budget / (_LEAST_BUDGET * len(mode.point))):
        return []
    with np.errstate(all="ignore"):
        return [witness for scale in scales for witness in _given_scale(auditor, mode, scale, rng)]


def _regressed(end: np.ndarray, scale: int, effects: np.ndarray, power: float) -> np.ndarray:
    """Each point's effects as its other coordinates predict them. Points deep in a neck count for more."""
    spread = np.exp(np.clip(power * (end[:, [scale]] - end[-1, scale]), -_DEEPEST, 0))
    others = np.delete(end, [scale, *effects], axis=1)
    design = np.column_stack([np.ones(len(end)), others - others.mean(axis=0)])
    return design @ np.linalg.lstsq(design / spread, end[:, effects] / spread)[0]


def _shrunk(
    auditor: Auditor, points: np.ndarray, scale: int, effects: np.ndarray, power: float, fitted: np.ndarray
) -> float:
    """The log of how much mass is kept as effects shrink to their mean, the prior's centre or fitted values.

    The move is one of Liu and Sabatti's (2000) group moves.
    """
    moved, own = np.array([points] * 4), points[:, effects]
    centres = np.array(np.broadcast_arrays(own.mean(axis=1, keepdims=True), auditor.box.centre[effects], fitted))
    moved[1:, :, scale] -= _NECK / power
    moved[1:, :, effects] = centres + np.exp(-_NECK) * (own - centres)
    found = auditor.log_density(moved.reshape(-1, moved.shape[-1])).reshape(moved.shape[:-1])
    # Where rounding spoils the density, the neck may go on.
    rises = np.median(np.where(np.isnan(found[1:]), np.inf, found[1:] - found[0]), axis=1)
    return float(np.max(rises - (len(effects) - np.array([1, 0, 0])) * _NECK))


def _redrawn(
    auditor: Auditor,
    points: np.ndarray,
    scale: int,
    effects: np.ndarray,
    power: float,
    widths: np.ndarray,
    rng: np.random.Generator,
) -> float:
    """The same with no centre: the scale moves by steps, and the effects are integrated along their own axes.

    It is minus infinity if the scale can go there alone, or the effects do not narrow.
    """
    points, log_masses, spreads = points.copy(), [], []
    alone = points - _NECK / power * (np.arange(points.shape[1]) == scale)
    if np.median(np.subtract(*heights(auditor.log_density, np.array([alone, points])))) > _KEPT:
        return -np.inf
    for step in range(_STAGES + 1):
        lines = auditor.scan(points, effects, widths * np.exp(-_NECK * step / _STAGES), rng)
        points[:, effects] = (drawn := lines.draw(rng, 1)).reshape(len(points), -1)
        proposed = lines.log_density(drawn).reshape(len(points), -1).sum(axis=1)
        log_masses.append(heights(auditor.log_density, points) - proposed)
        spreads.append(lines.spread)
        points[:, scale] -= _NECK / (_STAGES * power)
    has_narrowed = np.median(spreads[-1] / spreads[0]) < np.exp(-_NECK / 2)
    return float(np.median(log_masses[-1] - log_masses[0])) if has_narrowed else -np.inf


@np.errstate(all="ignore")
def has_neck(auditor: Auditor, proposal: Proposal, rng: np.random.Generator) -> bool:
    """Whether the end of a scale keeps real mass as it goes much further and some effects shrink with it.

    No mixture covers such a neck. Shrinking is cheap but needs the exact centre, so a near miss is looked at again.
    """
    for scale, effects, power in product(*_scales_and_effects(auditor.box), _POWERS):
        points = proposal.starts(rng, round(_END_POINTS * _FITTED / _END))
        end = points[np.argsort(power * points[:, scale])[: _END_POINTS * _FITTED]]
        fitted, widths = _regressed(end, scale, effects, power), np.ones(end.shape[1])
        kept = _shrunk(auditor, end[::_FITTED], scale, effects, power, fitted[::_FITTED])
        if _KEPT - _OFF_CENTRE * len(effects) < kept <= _KEPT:
            widths[effects] = np.maximum(np.abs(end[:, effects] - fitted).mean(axis=0), np.finfo(float).eps)
            kept = _redrawn(auditor, end[:: 3 * _FITTED], scale, effects, power, widths, rng)
        if kept > _KEPT:
            return True
    return False
