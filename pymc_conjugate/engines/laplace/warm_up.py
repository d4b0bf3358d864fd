"""Tunes the Hamiltonian kernel, and weighs what it costs."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_conjugate.engines.costs import BESIDE_HAMILTONIAN, GRADIENT_CALLS
from pymc_conjugate.engines.laplace.audit import Findings
from pymc_conjugate.engines.laplace.axes import Axes
from pymc_conjugate.engines.laplace.moves import MOST_STEPS, Tuning, Walkers, shift, sweep, walkers_at
from pymc_conjugate.engines.laplace.newton import Newton
from pymc_conjugate.engines.laplace.student import student_tiles
from pymc_conjugate.engines.laplace.transport import fit_transport
from pymc_conjugate.engines.laplace.whitened import Whitened
from pymc_conjugate.mcmc.audit import FEW_AXES
from pymc_conjugate.mcmc.density import Distribution
from pymc_conjugate.mcmc.hmc import curved_axes, metric_along
from pymc_conjugate.mcmc.metropolis import independent, random_walk
from pymc_conjugate.mcmc.mixture import BULK_DEGREES, Mixture
from pymc_conjugate.mcmc.modes import Mode
from pymc_conjugate.mcmc.proposal import Proposal
from pymc_conjugate.mcmc.run import SLOW_TIME, require_mixing

MOST_THINNING = 4
"""A sweep costs about as much as a draw of NUTS, so little thinning pays."""

_ACCEPTANCE = 0.85
# The sweeps between finding the metric's axes and measuring its widths.
_FRESH = 3
_MOST_TRIES, _MOST_SLICED, _MOST_REFITS = 4, 4, 2
# At an anchor, trials of the hyperparameters cost little, and the block is what mixes slowest. Past a quarter turn,
# its accepted moves make up for the correlation that rejections leave.
_ANCHORED_TRIES, _ANCHORED_DURATION = 8, 1.2 * math.pi / 2
# What calls for slices: a mass far out, or in a hole of a block that has at most so many coordinates.
_FAR_MASS, _HOLE_MASS, _FEW_EFFECTS = 0.0005, 0.003, 100
# Random walks are not tried beside independent proposals that are each worth this share of an independent draw.
_FAIR_WORTH = 0.25
# In standard deviations of a hyperparameter: how far the chains may be from where the approximation expects them.
_ASTRAY = 0.75
# Further rounds of fitting, which take about a tenth as many points as the chains will try.
_ROUNDS = (600, 600)
# The share of a hyperparameter that may lie beyond where an anchor is tested.
_FAR_TAIL = 0.001


def _starts(model: Whitened, points: np.ndarray, rng: np.random.Generator) -> Walkers:
    white = rng.standard_normal((model.size, len(points)))
    # Beside a steep wall, a draw from the approximation may be too unlikely for any step to leave it.
    floor = walkers_at(model, points, 0 * white).log_joint - model.size - 10
    for _ in range(20):
        walkers = walkers_at(model, points, white)
        if not (is_lost := ~(walkers.log_joint > floor)).any():
            break
        white = np.where(is_lost, white / 2, white)
    return walkers


class _Window(NamedTuple):
    """The outcome of some adapting sweeps: their points, each proposer's mean squared moves, and the white's spread."""

    walkers: Walkers
    tuning: Tuning
    points: np.ndarray
    moved: np.ndarray
    spread: np.ndarray


def _window(
    model: Whitened, tuning: Tuning, walkers: Walkers, length: int, rng: np.random.Generator, *, is_first: bool = False
) -> _Window:
    visited, angles, (angle, widest, duration, proposers, *_) = [], [], tuning
    moved, moments = np.zeros((len(proposers), model.space.size)), np.zeros((2, model.size))
    for _ in range(length):
        for i, proposer in enumerate(proposers):
            before, walkers = walkers.points, shift(model, proposer, walkers, rng)
            moved[i] += np.square(walkers.points - before).mean(axis=0) / length
        walkers, stats = sweep(model, tuning._replace(angle=angle, proposers=()), walkers, rng)
        # A wall that is seldom met hardly shows in the acceptance rate.
        if not is_first and stats["diverging"].any():
            widest = max(0.8 * angle, 4 * duration / MOST_STEPS)
        miss = stats["acceptance_rate"].mean() - _ACCEPTANCE
        angle = min(angle * math.exp(miss * (1 if is_first else 0.3)), widest)
        angles.append(angle)
        visited.append(walkers.points)
        moments += walkers.reference.mean(axis=1), np.square(walkers.reference).mean(axis=1)
    tuning = tuning._replace(angle=min(float(np.exp(np.log(angles[length // 2 :]).mean())), widest), widest=widest)
    mean, square = moments / length
    return _Window(walkers, tuning, np.concatenate(visited), moved, np.sqrt(np.maximum(square - mean**2, 0)))


def _sliced(model: Whitened, findings: Findings) -> list[Axes]:
    """The sets of axes with the longest tails."""
    # Among few effects, a mere hole may be the start of a funnel, and slices cost little.
    flaws = np.maximum(findings.far / _FAR_MASS, findings.holes / _HOLE_MASS * (model.size <= _FEW_EFFECTS))
    worst = np.array([flaws[axes.members].max() for axes in model.axes])
    found = [model.axes[number] for number in np.argsort(-worst) if worst[number] > 1]
    # Where most axes are flawed, the walls lie across them, and slicing a few does not help.
    return found if len(found) <= _MOST_SLICED else [x for x in found[:_MOST_SLICED] if len(x.members) > 1]


def sweep_costs(model: Whitened, tuning: Tuning) -> tuple[float, float]:
    """What a sweep costs for its calls, and for each member of the batch."""
    gradients = tuning.duration / tuning.angle + 3 * len(tuning.sliced)
    trial = model.anchor.work if model.anchor else model.given_work + model.block_work
    work = tuning.tries * trial + (1 + 1.5 * gradients) * model.block_work
    return (gradients + 3) * GRADIENT_CALLS, work


def hopeless_time(model: Whitened, tuning: Tuning) -> float:
    """The autocorrelation time at which thinning would take longer than NUTS, if that could be trusted."""
    calls, work = sweep_costs(model, tuning)
    # Four chains share the calls, and usually some segments of each.
    sweeps = math.inf if tuning.has_funnel else BESIDE_HAMILTONIAN.budget(model.block_work) / (calls / 8 + work)
    return math.inf if model.route.is_forced else float(np.clip(4 * sweeps, SLOW_TIME, MOST_THINNING * SLOW_TIME))


def _worth(moved: np.ndarray, root: np.ndarray) -> np.ndarray:
    """For each proposer, its least move beside that of an independent draw, which is twice the variance."""
    return (moved / (2 * np.square(root).sum(axis=1))).min(axis=1)


def _tries(model: Whitened, worth: float, tuning: Tuning, batch: int) -> int:
    """The trials of the hyperparameters in each sweep that give the most effective draws for the work."""
    tries = np.arange(1, _MOST_TRIES + 1)
    # Rejected trajectories leave the block about as correlated as the floor.
    correlation = np.maximum(max(1 - worth, 0) ** tries, 1 - _ACCEPTANCE)
    calls, work = np.transpose([sweep_costs(model, tuning._replace(tries=x)) for x in tries.tolist()])
    return int(tries[np.argmax((1 - correlation) / (1 + correlation) / (2 * calls / batch + work))])


def _tuned_block(
    model: Whitened, tuning: Tuning, points: np.ndarray, root: np.ndarray, length: int, rng: np.random.Generator
) -> _Window:
    """Start afresh from some hyperparameters, and tune the trajectories. The first proposer is independent."""
    walkers = _starts(model, points, rng)
    walkers, tuning, _, moved, _ = _window(model, tuning, walkers, 2 * length // 7, rng, is_first=True)
    if len(root) and _worth(moved, root)[0] > _FAIR_WORTH:
        tuning = tuning._replace(proposers=tuning.proposers[:1])
    is_free = ~np.isin(np.arange(model.size), [member for axes in tuning.sliced for member in axes.members])
    axes = curved_axes(walkers.given.gradient, walkers.reference, is_free, rng)
    for _ in range(_FRESH):
        walkers, _ = sweep(model, tuning, walkers, rng)
    metric = metric_along(axes, walkers.given.gradient, walkers.reference)
    found = _window(model, tuning._replace(metric=metric), walkers, length - 2 * length // 7 - _FRESH, rng)
    spread = found.spread / np.sqrt(1 + (metric.widths**2 - 1) @ np.square(metric.axes))
    duration = tuning.duration * float(np.clip(spread[is_free].max(initial=0) / 1.3, 1, 4))
    return found._replace(tuning=found.tuning._replace(duration=duration))


def _moments(points: np.ndarray, root: np.ndarray) -> Mode:
    """The points' mean and spread, with a few imagined ones that have the spread of `root`."""
    centred, imagined = points - points.mean(axis=0), 10 * len(root)
    covariance = (centred.T @ centred + imagined * root @ root.T) / (len(points) + imagined)
    return Mode(points.mean(axis=0), 0.0, np.linalg.cholesky(covariance))


def _about(mode: Mode) -> Distribution:
    return Mixture(np.ones(1), mode.point[None], mode.root[None], np.full(1, BULK_DEGREES)).widened()


def prepared(model: Whitened, proposal: Proposal, findings: Findings, rng: np.random.Generator) -> Proposal:
    """A proposal that is fit for long chains. The model gets an anchor if one serves."""
    if not model.target:
        return proposal
    if 1 < model.space.size <= FEW_AXES:
        # Scales that compete for one variance make a curved ridge, which the first fit may be too brief to find.
        for count in _ROUNDS:
            proposal = proposal.explored(model.target.log_density, count, rng)
    if model.block.is_centred and not (proposal.is_multimodal or Tuning(sliced=_sliced(model, findings)).has_funnel):
        model.try_anchor(proposal.modes[0].point, proposal.tail_points(_FAR_TAIL), rng)
    return proposal


@np.errstate(all="ignore")
def warm_up(
    model: Whitened, proposal: Proposal, findings: Findings, batch: int, length: int, rng: np.random.Generator
) -> tuple[Walkers, Tuning]:
    """Tune the trajectories, and keep the kind of proposal that moves the slowest hyperparameter farthest.

    If the chains leave the place where the approximation was fitted, it is fitted again where they went.
    """
    sliced, first, points = _sliced(model, findings), 7 * length // 10, proposal.starts(rng, batch)
    mixture, root = proposal.mixture, proposal.modes[0].root
    if not model.space.size:
        walkers, tuning, *_ = _tuned_block(model, Tuning(sliced=sliced), points, root, first, rng)
        return _window(model, tuning, walkers, length - first, rng)[:2]
    # A new fit could change the axes or the choice of outliers, and would leave an anchor behind.
    may_refit = not (sliced or proposal.is_multimodal or student_tiles(model.block) or model.anchor)
    expected = _moments(proposal.starts(rng, 1000), root)
    for refits_left in reversed(range(1 + may_refit * _MOST_REFITS)):
        tuning = Tuning(proposers=[independent(mixture), random_walk(root)], sliced=sliced)
        tuning = tuning._replace(duration=_ANCHORED_DURATION) if model.anchor else tuning
        walkers, tuning, visited, *_ = _tuned_block(model, tuning, points, root, first, rng)
        seen, latest = _moments(visited, root), visited[len(visited) // 2 :].mean(axis=0)
        if not refits_left or np.all(np.abs(latest - expected.point) < _ASTRAY * expected.widths):
            break
        seen = seen._replace(point=latest)
        Newton(model.block, rng)(model.space.constrain(seen.point[None])[0])
        model.transport = fit_transport(model.condition, model.size, seen, rng)
        expected, mixture, root, points = seen, _about(seen), seen.root, walkers.points
    kinds = [partial(independent, mixture), partial(independent, _about(seen)), partial(random_walk, seen.root)]
    tuning = tuning._replace(proposers=[kind() for kind in kinds[: 1 + len(tuning.proposers)]])
    walkers, tuning, _, moved, _ = _window(model, tuning, walkers, length - first, rng)
    worth = _worth(moved, seen.root)
    best = int(worth.argmax())
    tries = _ANCHORED_TRIES if model.anchor else _tries(model, worth[best], tuning, batch)
    chosen = [kinds[best](tries)] + [kinds[0]()] * (proposal.is_multimodal and best > 0)
    chosen += [kinds[2](2)] * (tuning.has_funnel and best < 2)
    tuning = tuning._replace(proposers=chosen, tries=tries)
    require_mixing(2 / max(tries * worth[best], 1e-3), batch * (length - first), hopeless_time(model, tuning))
    return walkers, tuning
