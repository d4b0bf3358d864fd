"""Jumps of all continuous latents at once, with labels summed out and auxiliary latents integrated out."""

from functools import partial

import numpy as np

from pymc_conjugate.engines.batches import in_batches
from pymc_conjugate.engines.diagnostics import convergence_warnings
from pymc_conjugate.engines.hyperparameters import Target
from pymc_conjugate.engines.independence import run_chains
from pymc_conjugate.engines.modes import Mode, climb
from pymc_conjugate.engines.options import Draws, Options
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph.density import Unconstrained
from pymc_conjugate.numerics import State, select
from pymc_conjugate.planning.updates.sweep import Sweep

# Past this many modes, or modes this far below the best in log mass, a proposal is not worth fitting to them.
_MOST_MODES, _NEGLIGIBLE = 6, 20.0


def _climbed(target: Target, points: np.ndarray, modes: list[Mode]) -> list[Mode]:
    """The modes above some points, added to those known. A point within reach of a known mode is taken to be its."""
    size, heights = points.shape[1], target.log_density(points)
    scale = np.clip(points.std(axis=0), 1e-3, 0.3)
    for row in np.argsort(-heights):
        is_known = any(mode.distance(points[[row]])[0] < 3 + np.sqrt(size) for mode in modes)
        if np.isfinite(heights[row]) and not is_known:
            with np.errstate(all="ignore"):
                modes = climb(target.log_density, points[[row]], heights[[row]], scale, modes)
    heaviest = max(mode.log_mass for mode in modes)
    return sorted((mode for mode in modes if mode.log_mass > heaviest - _NEGLIGIBLE), key=lambda mode: -mode.log_mass)


def _renumbered(sweep: Sweep, target: Target, mode: Mode, ends: State) -> np.ndarray:
    """The points that swapping two components makes of a mode, where the density is still high."""
    found = [np.zeros((0, target.space.size))]
    for move in sweep.relabellings:
        first, second = np.tril_indices(move.count, -1)
        orders, rows = np.tile(np.arange(move.count), (len(first), 1)), np.arange(len(first))
        orders[rows, first], orders[rows, second] = second, first
        given = {name: value[0 * rows] for name, value in ends.items()}
        state = target.space.constrain(np.tile(mode.point, (len(rows), 1)), given)[0]
        points = target.space.unconstrain(state | move.permuted(state, orders))
        points = points[target.log_density(points) > mode.log_density - 2 * _NEGLIGIBLE]
        if move.count > 3 and len(points):
            raise NotConjugateError("the components can be numbered in too many ways")
        found.append(points)
    return np.concatenate(found)


def _modes(sweep: Sweep, target: Target, ends: State, rng: np.random.Generator) -> list[Mode]:
    # Short chains find a mixture's modes far better than a blind search does, but have no edge on other models.
    modes = _climbed(target, target.space.unconstrain(ends), [] if sweep.finite else target.modes(rng))
    done: list[Mode] = []
    while sweep.relabellings and len(modes) <= _MOST_MODES:
        if (mode := next((x for x in modes if not any(x is old for old in done)), None)) is None:
            break
        done.append(mode)
        if len(points := _renumbered(sweep, target, mode, ends)):
            modes = _climbed(target, points, modes)
    if len(modes) > _MOST_MODES:
        raise NotConjugateError("the posterior has too many modes")
    return modes


def sample_jumps(sweep: Sweep, ends: State, options: Options) -> tuple[Draws, bool]:
    """Independence chains on the modes that short chains ended near, and whether the components' numbers switch.

    Raises `NotConjugateError` if no proposal fits.
    """
    summed, rng = sweep.summed, options.rng
    space, work = Unconstrained(sweep.graph, summed.rest), summed.work(ends)
    target = Target(sweep.graph, space, summed, work, options.cores)
    with np.errstate(all="ignore"):
        for block in summed.blocks:
            block.verify(select(ends, slice(2)), rng)
    modes = _modes(sweep, target, ends, rng)
    proposal = target.proposal(modes, rng)
    if proposal.efficiency < 0.2:
        raise NotConjugateError("the proposal fits poorly")
    log_density = partial(target.log_density, progress="Sampling" if options.progressbar else None)
    chains = run_chains(log_density, proposal, options.chains, options.draws, rng, work)
    if flaw := chains.flaw():
        raise NotConjugateError(flaw)
    state, _ = space.constrain(chains.points)
    blocks = [block for block in summed.blocks if not set(options.wanted).isdisjoint(block.names)]

    def draw(part: slice, rng: np.random.Generator) -> State:
        with np.errstate(all="ignore"):
            drawn = [block.condition(select(state, part)).draw(rng, part.stop - part.start) for block in blocks]
        return {name: values for found in drawn for name, values in found.items()}

    labels = in_batches(draw, options.size, work, rng, cores=options.cores) if blocks else {}
    stats = {"lp": chains.log_density, "accepted": chains.accepted, "acceptance_rate": chains.acceptance_rate}
    attrs = {"conjugate_moves": "jumps", "conjugate_modes": len(modes), "conjugate_thinning": chains.thinning}
    images = (
        target.log_density(_renumbered(sweep, target, modes[0], ends)) if len(modes) > 1 and sweep.relabellings else []
    )
    switches = any(height > modes[0].log_density - 5 for height in images)
    return Draws(state | labels, stats, attrs, convergence_warnings(state, options.chains)), switches
