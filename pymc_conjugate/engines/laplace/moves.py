"""The moves of the Hamiltonian kernel: split HMC for the block, and shifts of the hyperparameters with it held.

Coordinates that have a wall on one side and a long tail on the other would need tiny steps, so slice steps move them
instead: a local-global kernel in the sense of Samsonov et al. (2022).
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_conjugate.engines.laplace.anchor import Anchor
from pymc_conjugate.engines.laplace.axes import Axes, Lines
from pymc_conjugate.engines.laplace.transport import Maps
from pymc_conjugate.engines.laplace.whitened import Given, Weighed, Whitened, log_joint
from pymc_conjugate.mcmc.hmc import Metric
from pymc_conjugate.mcmc.metropolis import Proposer, acceptance_rate, is_accepted, last_held
from pymc_conjugate.mcmc.slice import slice_step
from pymc_conjugate.numerics import State, spliced

MOST_STEPS = 64
"""In one trajectory."""

_DIVERGENT_ERROR = 1000.0
# In `arcsinh` of a coordinate.
_SLICE_WIDTH = 8.0
_UNIT = Metric(np.zeros((0, 0)), np.zeros(0))


class Walkers(NamedTuple):
    """The hyperparameters of each chain, the approximation given them, and the block's coordinates under it."""

    points: np.ndarray
    given: Given
    reference: np.ndarray
    block: Weighed

    @property
    def log_joint(self) -> np.ndarray:
        """PyMC's `lp`."""
        return log_joint(self.given, self.block.white, self.block.remainder)

    @property
    def log_weight(self) -> np.ndarray:
        """The log density, but for the standard Normal's of the reference coordinates."""
        return self.given.log_density + self.block.log_weight


class Tuning(NamedTuple):
    """What warm-up learns: the step and its limit, a trajectory's length, and the moves of the hyperparameters.

    The `sliced` axes take no part in trajectories, and the first proposer makes so many `tries`.
    """

    angle: float = 0.5
    widest: float = math.pi / 2
    duration: float = math.pi / 2
    proposers: Sequence[Proposer] = ()
    sliced: Sequence[Axes] = ()
    tries: int = 1
    metric: Metric = _UNIT

    @property
    def has_funnel(self) -> bool:
        """Whether groups' effects have long tails. Their scale then has one too, which its proposal understates."""
        return any(len(axes.members) > 1 for axes in self.sliced)


@np.errstate(all="ignore")
def walkers_at(model: Whitened, points: np.ndarray, reference: np.ndarray) -> Walkers:
    """Evaluate the model."""
    given = model.mapped(points)
    return Walkers(points, given, reference, given.weighed(reference))


def shift(model: Whitened, proposer: Proposer, walkers: Walkers, rng: np.random.Generator) -> Walkers:
    """Metropolis-Hastings on the hyperparameters. The block follows them, so that no funnel holds them back.

    No trial depends on whether the one before is accepted, so all are evaluated in one batch.
    """
    if model.anchor:
        return _shift_alone(model, model.anchor, proposer, walkers, rng)
    points, log_proposal = proposer(walkers.points, rng)
    trials = walkers_at(model, points, np.tile(walkers.reference, len(points) // len(walkers.points)))
    log_weights = np.concatenate([walkers.log_weight, trials.log_weight]) - log_proposal
    sources = last_held(log_weights.reshape(-1, len(walkers.points)), rng) - len(walkers.points)
    if np.all(sources < 0):
        return walkers
    block = Weighed(*map(partial(spliced, sources=sources), walkers.block, trials.block))
    points = spliced(walkers.points, points, sources, axis=0)
    return Walkers(points, walkers.given.spliced(trials.given, sources), walkers.reference, block)


def _shift_alone(
    model: Whitened, anchor: Anchor, proposer: Proposer, walkers: Walkers, rng: np.random.Generator
) -> Walkers:
    """The same with the block's elements held, which leaves the rows' likelihood as it is."""
    (trials, log_proposal), block, batch = proposer(walkers.points, rng), walkers.block, len(walkers.points)
    points = np.concatenate([walkers.points, trials])
    heights = anchor.log_density(points, np.tile(block.elements, len(points) // batch))
    held = last_held((heights - log_proposal).reshape(-1, batch), rng)
    rise = heights[held] - heights[:batch]
    block = block._replace(remainder=block.remainder + rise, log_weight=block.log_weight + rise)
    return Walkers(points[held], model.mapped(points[held]), walkers.reference, block)


def slide(axes: Axes, walkers: Walkers, rng: np.random.Generator) -> Walkers:
    """Slice steps of independent coordinates. In their `arcsinh`, one width serves a tail of any length."""
    (conditional, _, maps, excess), reference = walkers.given, walkers.reference.copy()
    lines, work = Lines(conditional, axes, walkers.block.white), reference.shape[1] * conditional.block.row_work // 4
    maps = maps and Maps(*(x[axes.members].T for x in maps))

    def density(trials: np.ndarray) -> np.ndarray:
        white, slope = maps(np.sinh(trials)) if maps else (np.sinh(trials), 1)
        return lines.log_density(white) + np.log(slope * np.cosh(trials))

    start = np.arcsinh(reference[axes.members].T)
    reference[axes.members] = np.sinh(slice_step(density, start, _SLICE_WIDTH, rng, work, is_coupled=True)).T
    end = walkers.given.weighed(reference)
    if not excess:
        return walkers._replace(reference=reference, block=end)
    # The lines know only the anchor's density, for which the steps are reversible.
    return _moved(walkers, reference, end, excess(end.elements) - excess(walkers.block.elements), rng)


def _moved(
    walkers: Walkers, reference: np.ndarray, end: Weighed, log_ratio: np.ndarray, rng: np.random.Generator
) -> Walkers:
    """Accept or reject each chain's new block. The arrays that hold it are overwritten."""
    if len(rejected := np.flatnonzero(~is_accepted(log_ratio, rng))):
        for new, old in zip((reference, *end), (walkers.reference, *walkers.block), strict=True):
            new[..., rejected] = old[..., rejected]
    return walkers._replace(reference=reference, block=end)


def follow(
    angle: np.ndarray | float, steps: int, walkers: Walkers, rng: np.random.Generator, metric: Metric = _UNIT
) -> tuple[Walkers, State]:
    """One trajectory of the block for each chain, with its statistics."""
    reference, log_ratio = metric.trajectory(walkers.given.gradient, walkers.reference, angle, steps, rng)
    end = walkers.given.weighed(reference)
    log_ratio += end.log_weight - walkers.block.log_weight
    stats = {"acceptance_rate": acceptance_rate(log_ratio), "diverging": ~(log_ratio > -_DIVERGENT_ERROR)}
    return _moved(walkers, reference, end, log_ratio, rng), stats | {"n_steps": np.full(len(log_ratio), steps)}


@np.errstate(all="ignore")
def sweep(model: Whitened, tuning: Tuning, walkers: Walkers, rng: np.random.Generator) -> tuple[Walkers, State]:
    """Moves of the hyperparameters, slices, then one trajectory."""
    for proposer in tuning.proposers:
        walkers = shift(model, proposer, walkers, rng)
    steps = min(math.ceil(tuning.duration / tuning.angle * rng.uniform(0.7, 1)), MOST_STEPS)
    # Some short steps get a chain out of places that are too steep for the usual ones.
    jitter = rng.uniform(0.95, 1.3) * (0.3 if rng.random() < 0.04 else 1)
    angle = min(tuning.angle / 0.7, tuning.duration / steps) * jitter
    angles = np.full((model.size, 1), angle)
    for axes in tuning.sliced:
        walkers, angles[axes.members] = slide(axes, walkers, rng), 0
    return follow(angles if tuning.sliced else angle, steps, walkers, rng, tuning.metric)
