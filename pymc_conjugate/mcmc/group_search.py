"""Looks for modes at which a few coordinates have changed together, as the two rates of one subject do when they swap.

No axis leads to such a mode, and among many groups a scattered point is near it only if all the others are near theirs
too. So each group is searched with the rest held, all in one batch.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pymc_conjugate.mcmc.density import LogDensity, heights
from pymc_conjugate.mcmc.modes import MOST_ITERATIONS, NEGLIGIBLE, SEARCH_DEPTH, has_stalled, is_hopeless, newton_step
from pymc_conjugate.mcmc.profiles import Box

type Groups = Sequence[np.ndarray]
"""Arrays of (group, member) that number the coordinates which may belong together."""

# For each group: the points that are scattered, and the starts among them.
_FEWEST_POINTS, _MOST_POINTS, _STARTS = 24, 64, 4
# The shares of the box that they fill, which are about four and two of the prior's standard deviations.
_REACHES = (0.4, 0.2)
# In log density: how far below a chord the density must dip to show that it is not concave.
_DIP = 1.0
# In widths of each coordinate: what a proposal reaches.
_NEAR = 2.0


def _placed(point: np.ndarray, members: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Copies of a point, in which each start's members take the values of its trials, as (start, trial, member)."""
    found = np.tile(point, (*trials.shape[:2], 1))
    np.put_along_axis(found, members[:, None], trials, axis=2)
    return found


def _heights(log_density: LogDensity, point: np.ndarray, members: np.ndarray, trials: np.ndarray) -> np.ndarray:
    return heights(log_density, _placed(point, members, trials))


def rival_points(
    log_density: LogDensity,
    box: Box,
    point: np.ndarray,
    widths: np.ndarray,
    groups: Groups,
    budget: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Copies of a high point, each with one group at another of its peaks that lies on no axis."""
    found, peak = [np.zeros((0, len(point)))], heights(log_density, point[None])[0]
    at = partial(_heights, log_density, point)
    for members in groups:
        count, own = int(np.clip(budget / members.size, _FEWEST_POINTS, _MOST_POINTS)), point[members][:, None]
        centre, low, high, *_ = box.take(members[:, None])
        spread = low + (high - low) * rng.random((len(members), count, members.shape[1]))
        trials = centre + rng.choice(_REACHES, (count, 1)) * (spread - centre)
        values, halfway = np.split(at(members, np.hstack([trials, (trials + own) / 2])), 2, axis=1)
        # The highest points are mostly on the known hill, so half of the starts are those with a valley before them.
        values[halfway >= (values + peak) / 2 - _DIP] = -np.inf
        ranks = (np.argsort(-x)[:, : _STARTS // 2] for x in (values, np.where(values > halfway, values, -np.inf)))
        group, start = np.unique([np.arange(len(members)).repeat(_STARTS), np.hstack([*ranks]).ravel()], axis=1)
        group, start = (x[np.isfinite(values[group, start])] for x in (group, start))
        members, ends, values = members[group], trials[group, start], values[group, start]
        roots = np.eye(members.shape[1]) * box.scales[members][:, None]
        for iteration in range(MOST_ITERATIONS):
            if not len(members):
                break
            ends, values, roots, gain, is_done = newton_step(partial(at, members), ends, values, roots)
            is_done |= has_stalled(gain, iteration)
            is_open = np.any(np.abs(ends - point[members]) > _NEAR * widths[members], axis=1)
            is_open &= ~is_hopeless(values, gain, iteration, peak)
            if (new := is_open & is_done & (values > peak - SEARCH_DEPTH)).any():
                moves = (ends - point[members])[new, None] * np.eye(members.shape[1])
                on_axes = at(members[new], point[members[new]][:, None] + moves).max(axis=1)
                found.append(_placed(point, members[new], ends[new, None])[on_axes < values[new] - NEGLIGIBLE, 0])
            members, ends, values, roots = (x[is_open & ~is_done] for x in (members, ends, values, roots))
    return np.concatenate(found)
