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
# How many times as many points show where the effects are heading, and the log of their widest range of spreads.
_FITTED, _DEEPEST = 20, 12.0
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


def _limits(end: np.ndarray, scale: int, effects: np.ndarray, power: float) -> np.ndarray:
    """Where each point's effects would be with no spread, by weighted regression on it and the other coordinates."""
    spread = np.exp(np.clip(power * (end[:, [scale]] - end[-1, scale]), -_DEEPEST, 0))
    others = np.delete(end, [scale, *effects], axis=1)
    design = np.column_stack([np.ones(len(end)), others - others.mean(axis=0)])
    slopes = np.linalg.lstsq(np.hstack([design, spread]) / spread, end[:, effects] / spread)[0]
    return design @ slopes[:-1]


def has_neck(auditor: Auditor, proposal: Proposal, rng: np.random.Generator) -> bool:
    """Whether the end of a scale keeps real mass as it goes much further and some effects shrink with it.

    They shrink to their mean, to the prior's centre, or to where they are heading. No mixture covers such a neck. The
    move is one of Liu and Sabatti's (2000) group moves.
    """
    for scale, effects, power in product(*_scales_and_effects(auditor.box), _POWERS):
        points = proposal.starts(rng, round(_END_POINTS * _FITTED / _END))
        end = points[np.argsort(power * points[:, scale])[: _END_POINTS * _FITTED]]
        moved, own = np.array([end[::_FITTED]] * 4), end[::_FITTED, effects]
        limits = _limits(end, scale, effects, power)[::_FITTED]
        centres = np.array(np.broadcast_arrays(own.mean(axis=1, keepdims=True), auditor.box.centre[effects], limits))
        moved[1:, :, scale] -= _NECK / power
        moved[1:, :, effects] = centres + np.exp(-_NECK) * (own - centres)
        found = auditor.log_density(moved.reshape(-1, moved.shape[-1])).reshape(moved.shape[:-1])
        # Where rounding spoils the density, the neck may go on.
        found, shrunk = np.where(np.isnan(found), np.inf, found), len(effects) - np.array([1, 0, 0])
        if np.any(np.median(found[1:] - found[0], axis=1) - shrunk * _NECK > np.log(SLIGHT_MASS / (2 * _END))):
            return True
    return False
