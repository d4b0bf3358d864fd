"""Independence Metropolis-Hastings for every part of a batch: each has its own steps, and its own acceptances."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_conjugate.engines.parts.density import PartDensity
from pymc_conjugate.engines.parts.proposals import Proposals, audited_proposals, resampled
from pymc_conjugate.engines.target import Target
from pymc_conjugate.graph.evaluate.density import Unconstrained
from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.mcmc.density import without_nan
from pymc_conjugate.mcmc.independence import FEWEST_PROPOSALS, LONGEST_STAY, STAY_IN_A_HOLE
from pymc_conjugate.mcmc.metropolis import held_by_chains
from pymc_conjugate.mcmc.profiles import SLIGHT_MASS, Box
from pymc_conjugate.numerics import State, slices

# Effective proposals for each draw. Among thousands of elements, fewer would leave some R-hat too high by chance.
_WANTED_SHARE = 0.8
_MOST_STEPS = 24
_MOST_PROPOSED = 1 << 22


class Pool(NamedTuple):
    """Enough proposals for some parts: so many `steps` for each draw. The batch is the last axis."""

    parts: np.ndarray
    steps: int
    points: np.ndarray
    log_density: np.ndarray
    log_weights: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Pool":
        """For some of the parts."""
        return Pool(self.parts[rows], self.steps, *(x[rows] for x in self[2:]))

    def moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each part's log mean weight, its effective share of points, and its largest weight over the mean."""
        top = self.log_weights.max(axis=1)
        weights = np.exp(self.log_weights - top[:, None])
        mean = weights.mean(axis=1)
        return top + np.log(mean), mean**2 * weights.shape[1] / np.vecdot(weights, weights), 1 / mean


def pools(density: PartDensity, box: Box, size: int, rng: np.random.Generator) -> Iterator[Pool]:
    """Proposals for `size` draws of each part that a batch can serve; one with uneven weights or a hole gets more."""
    count, size = len(density), max(size, FEWEST_PROPOSALS)
    if not density.size:
        exact = np.repeat(density(np.zeros((count, 0, 1))), size, axis=1)
        yield Pool(np.arange(count), 1, np.zeros((count, 0, size)), exact, exact).take(np.isfinite(exact[:, 0]))
        return
    proposals, shortfall = audited_proposals(density, box, rng)
    empty = Pool(np.arange(count), 0, np.zeros((count, density.size, 0)), *np.zeros((2, count, 0)))
    pending = [(empty, np.maximum(shortfall / STAY_IN_A_HOLE, 1))]
    while pending:
        pool, needed = pending.pop()
        if (is_done := needed <= pool.steps).any():
            yield pool if is_done.all() else pool.take(is_done)
        if len(going := np.flatnonzero(~is_done & (needed <= _MOST_STEPS))):
            steps = max(math.ceil(needed[going].min()), round(1.3 * pool.steps))
            for rows in slices(len(going), _MOST_PROPOSED / (steps * size)):
                longer = _extended(density, proposals, pool.take(going[rows]), steps, size, rng)
                _, efficiency, stay = longer.moments()
                hole = shortfall[longer.parts] / STAY_IN_A_HOLE
                is_spoilt = np.isnan(longer.log_density).mean(axis=1) > SLIGHT_MASS
                found = np.max([_WANTED_SHARE / efficiency, stay / LONGEST_STAY, hole], axis=0)
                pending.append((longer, np.where(is_spoilt, np.inf, found)))


def _extended(
    density: PartDensity, proposals: Proposals, pool: Pool, steps: int, size: int, rng: np.random.Generator
) -> Pool:
    """More proposals. Those so far are kept, since dropping the uneven ones would thin the tails."""
    points, proposed = proposals.take(pool.parts).draw(rng, (steps - pool.steps) * size)
    found = density.take(pool.parts)(points)
    arrays = zip(pool[2:], (points, found, without_nan(found - proposed)), strict=True)
    return Pool(pool.parts, steps, *(np.concatenate(pair, axis=-1) if pool.steps else pair[1] for pair in arrays))


def chains_of(pool: Pool, chains: int, draws: int, rng: np.random.Generator) -> State:
    """The "points" and "lp" of chains that start from resampled proposals, and whether each draw "moved"."""
    count, length = len(pool.parts), draws * pool.steps
    starts = resampled(pool.log_weights[:, -FEWEST_PROPOSALS:], chains, rng) - FEWEST_PROPOSALS
    starts += pool.log_weights.shape[1]
    first = np.take_along_axis(pool.log_weights, starts, axis=1)[..., None]
    dealt = np.concatenate([first, pool.log_weights[:, : chains * length].reshape(count, chains, length)], axis=2)
    held = held_by_chains(dealt.reshape(count * chains, -1), rng).reshape(dealt.shape)[..., :: pool.steps]
    moved, held = np.diff(held) != 0, held[..., 1:]
    kept = np.where(held > 0, held - 1 + length * np.arange(chains)[:, None], starts[..., None]).reshape(count, -1)
    kept += pool.log_weights.shape[1] * np.arange(count)[:, None]
    points = np.empty((count, pool.points.shape[1], chains * draws))
    for axis in range(points.shape[1]):
        points[:, axis] = pool.points[:, axis].take(kept)
    return {"points": points, "lp": pool.log_density.take(kept), "moved": moved.reshape(count, -1)}


class _Bare(Unconstrained):
    """Coordinates that a density takes as they stand."""

    def __init__(self, size: int) -> None:
        self.size, self.parts = size, {}

    def constrain_each(self, points: np.ndarray, given: State | None = None) -> tuple[State, State]:
        return {"": points}, {}


def target_of(graph: ModelGraph, density: PartDensity, box: Box, part: int) -> Target:
    """One part alone, for the search, the mixtures and the audit that a model of a few unknowns gets."""
    alone = density.take(np.array([part]))
    found = Target(graph, _Bare(alone.size), lambda state: alone(state[""].T[None])[0], 10 * int(alone.rows[0]))
    found.box = Box(*(x[part] for x in box))
    return found
