"""Independence Metropolis-Hastings (Tierney 1994). No proposal depends on a chain, so all are evaluated in batches."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_conjugate.errors import SPOILT, PoorProposalError
from pymc_conjugate.mcmc.audit import FEW_AXES
from pymc_conjugate.mcmc.batches import along_chains
from pymc_conjugate.mcmc.density import without_nan
from pymc_conjugate.mcmc.importance import efficiency, log_mean, pareto_k, resampled
from pymc_conjugate.mcmc.metropolis import acceptance_rate, held_proposals
from pymc_conjugate.mcmc.profiles import SLIGHT_MASS
from pymc_conjugate.mcmc.proposal import Proposal
from pymc_conjugate.mcmc.surrogate import screened
from pymc_conjugate.numerics import State

WANTED_SHARE = 0.65
"""Effective proposals for each draw."""

# The most draws that a chain may spend at one point of a heavy tail.
LONGEST_STAY = 12
# The draws that it may spend at one point of a hole that an audit has found and could not mend.
STAY_IN_A_HOLE = 6
FEWEST_PROPOSALS = 300
_EVIDENCE_DRAWS, _EVIDENCE_STEPS = 2000, 4
# How many times too rare the proposal for an evidence may be.
_DEEPEST_HOLE = 25.0
_MOST_SPOILT = 0.03


class Chains(NamedTuple):
    """The result of a run, chain after chain.

    Attributes
    ----------
    kept
        The "points" that the chains held, with all that `evaluate` gave for them.
    impossible
        The proposed points that had no density.
    """

    kept: State
    stats: State
    thinning: int
    impossible: np.ndarray


def needed_thinning(log_weights: np.ndarray) -> float:
    """The steps for each draw that make the draws nearly independent, and long stays in a thin tail harmless."""
    if np.isnan(log_weights).mean() > _MOST_SPOILT or np.isposinf(log_weights).any():
        raise PoorProposalError(SPOILT)
    if not np.isfinite(log_weights := without_nan(log_weights)).any():
        raise PoorProposalError("no proposal had a finite density")
    # A chain stays at a point for about as many steps as its weight is times the mean.
    longest_stay = math.exp(log_weights.max() - log_mean(log_weights))
    bearable = LONGEST_STAY * (1 if pareto_k(log_weights) > 0.5 else 2)
    return max(WANTED_SHARE / efficiency(log_weights), longest_stay / bearable)


def _joined(parts: list[State]) -> State:
    if len(parts) == 1:
        return parts[0]
    return {key: np.concatenate([part.pop(key) for part in parts]) for key in list(parts[0])}


def _taken(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`values[rows]`, in place if they are as many: what is kept with the points may fill most of the memory."""
    if len(rows) != len(values):
        return values[rows]
    moved = np.flatnonzero(rows != np.arange(len(rows)))
    values[moved] = values[rows[moved]]
    return values


@dataclass(frozen=True)
class IndependenceSampler:
    """Draws as many proposals as their own weights call for, or raises `PoorProposalError`.

    Attributes
    ----------
    evaluate
        From points to their "log_density", and to anything else that is kept with them. The density may be an unbiased
        estimate, as in the pseudo-marginal method of Andrieu and Roberts (2009).
    work
        Roughly how many array elements that costs for each point.
    steps, most_steps
        For each draw: the steps to take even with a perfect proposal, and the most before another kernel is cheaper.
    refits
        How often weights that call for many more steps may instead refit the proposal, and start the run again.
    """

    evaluate: Callable[[np.ndarray, np.random.Generator], State]
    work: int
    steps: int
    most_steps: int
    refits: int
    cores: int = 1
    progressbar: bool = False
    least_batch: int = 1

    def propose(self, proposal: Proposal, count: int, rng: np.random.Generator) -> State:
        """Evaluated "points" with their "log_weight"; after Ctrl-C, those so far."""

        def compute(rows: np.ndarray, rng: np.random.Generator) -> State:
            return self.evaluate(points[rows], rng)

        points, progress = proposal.mixture.draw(rng, count), "Sampling" if self.progressbar else None
        found = along_chains(
            compute, (1, count), self.work, rng, cores=self.cores, progress=progress, least=self.least_batch
        )
        points = points[: len(found["log_density"])]
        return found | {"points": points, "log_weight": found["log_density"] - proposal.mixture.log_density(points)}

    def _enough(self, proposal: Proposal, size: int, rng: np.random.Generator) -> tuple[State, int, bool]:
        """The proposals for `size` draws, the steps for each draw, and whether Ctrl-C came first."""
        steps = min(self.steps * max(round(0.9 / max(proposal.efficiency, 1e-3)), 1), self.most_steps)
        parts: list[State] = []
        done, needed = 0, max(WANTED_SHARE / max(proposal.efficiency, 1e-3), proposal.shortfall / STAY_IN_A_HOLE)
        while needed <= self.most_steps and not (self.refits and done and needed > 2 * done + 1):
            steps = max(steps, math.ceil(needed))
            count = max((steps - done) * size, FEWEST_PROPOSALS)
            try:
                parts.append(self.propose(proposal, count, rng))
                is_cut = len(parts[-1]["points"]) < count
            except KeyboardInterrupt:
                if not parts:
                    raise
                is_cut = True
            done, needed = steps, needed_thinning(np.concatenate([part["log_weight"] for part in parts]))
            if is_cut and needed > 3 * steps:
                raise KeyboardInterrupt
            if is_cut or needed <= steps:
                return _joined(parts), steps, is_cut
        if not self.refits or not parts:
            raise PoorProposalError("the proposal fits poorly")
        points, log_density = (np.concatenate([part[key] for part in parts]) for key in ("points", "log_density"))
        refitted = proposal.learned(proposal.mixture, points, log_density)
        return replace(self, refits=self.refits - 1)._enough(refitted, size, rng)

    def chains(self, proposal: Proposal, chains: int, draws: int, rng: np.random.Generator) -> Chains:
        """Chains that start from resampled proposals, and so need no warm-up. Ctrl-C gives shorter ones."""
        found, thinning, _ = self._enough(screened(proposal, self.work, rng), chains * draws, rng)
        log_weights = found.pop("log_weight")
        if not (draws := min(draws, len(log_weights) // (chains * thinning))):
            raise KeyboardInterrupt
        dealt = np.arange(chains * draws * thinning).reshape(chains, -1)
        dealt = np.column_stack([resampled(without_nan(log_weights), chains, rng), dealt])
        held = np.array([numbers[held_proposals(log_weights[numbers], rng)] for numbers in dealt])
        rates = acceptance_rate(log_weights[dealt[:, 1:]] - log_weights[held[:, :-1]])
        held = held[:, ::thinning]
        stats = {"accepted": np.diff(held).ravel() != 0, "acceptance_rate": rates.reshape(-1, thinning).mean(axis=1)}
        impossible = found["points"][np.isneginf(log_weights)]
        kept = {key: _taken(values, held[:, 1:].ravel()) for key, values in found.items()}
        return Chains(kept, stats, thinning, impossible)

    def log_integral(self, proposal: Proposal, rng: np.random.Generator) -> tuple[float, float]:
        """The log of the density's integral and its standard error, from points that the proposal was not fitted to."""
        sampler = replace(self, steps=_EVIDENCE_STEPS)
        if proposal.points.shape[1] > FEW_AXES:
            # Among many coordinates, a hole on one axis is the edge of mass that no scan sees and no refit reaches.
            if proposal.shortfall > _DEEPEST_HOLE:
                raise PoorProposalError("the posterior has a part that the proposal lacks")
            sampler = replace(sampler, refits=0)
        found, _, is_cut = sampler._enough(proposal, _EVIDENCE_DRAWS, rng)
        if is_cut:
            raise KeyboardInterrupt
        log_weights = without_nan(found["log_weight"])
        variance = max(1 / efficiency(log_weights) - 1, 0) / len(log_weights)
        # The audit cannot rule out a slight mass along each axis.
        return log_mean(log_weights), math.sqrt(variance + found["points"].shape[1] * SLIGHT_MASS**2)
