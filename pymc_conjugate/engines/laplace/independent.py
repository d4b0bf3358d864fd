"""Independence Metropolis-Hastings on all latents at once, for posteriors that the approximation nearly matches.

Several tries of the block give a pseudo-marginal estimate (Andrieu and Roberts 2009) of the hyperparameters' density.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from pymc_conjugate.engines.costs import CHEAP_WORK, HAMILTONIAN_OVERHEAD, LEAST_EFFICIENCY
from pymc_conjugate.engines.draws import draws_of
from pymc_conjugate.engines.laplace.audit import Findings, HeavyTails
from pymc_conjugate.engines.laplace.whitened import Given, Whitened, log_joint
from pymc_conjugate.engines.route import Draws, Options
from pymc_conjugate.errors import PoorProposalError
from pymc_conjugate.mcmc.density import student_log_density, without_nan
from pymc_conjugate.mcmc.importance import efficiency, upper_spread
from pymc_conjugate.mcmc.independence import WANTED_SHARE, IndependenceSampler
from pymc_conjugate.mcmc.proposal import Proposal
from pymc_conjugate.numerics import LOG_2PI, State

_PILOT, _PROBED_POINTS = 300, 4
_MOST_TRIES, _MOST_STEPS = 8, 6
# No other kernel gives an evidence, so it may take more.
_EVIDENCE_TRIES, _MOST_EVIDENCE_STEPS = 4, 13
# Below this, one try leaves the block's share of an evidence's error under 0.006.
_EVEN_EXCESS = 0.25
# A share of the proposals is Student-t, which keeps the weights bounded where the likelihood flattens out.
_WIDE_SHARE, _WIDE_DEGREES = 0.06, 4.0
# With more coordinates than this the share shrinks, because ever fewer such proposals are accepted.
_WIDE_SIZE = 30


def _draw_white(size: int, tails: HeavyTails, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """White coordinates, and the log of their proposal's density over the standard Normal's."""
    white, nu = rng.standard_normal((size, count)), _WIDE_DEGREES
    share = _WIDE_SHARE * _WIDE_SIZE / max(size, _WIDE_SIZE)
    is_wide = rng.random(count) < share
    white[:, is_wide] *= np.sqrt(nu / rng.chisquare(nu, is_wide.sum()))
    white[np.ix_(tails.coordinates, ~is_wide)] = tails.draw(count - int(is_wide.sum()), rng)
    squares = np.einsum("ij,ij->j", white, white)
    wide = student_log_density(squares, nu, size) + (squares + size * LOG_2PI) / 2
    bulk = tails.log_ratio(white[tails.coordinates]).sum(axis=0)
    return white, np.logaddexp(math.log1p(-share) + bulk, math.log(share) + wide)


def _try(model: Whitened, tails: HeavyTails, count: int, given: Given, rng: np.random.Generator) -> State:
    """One value of the block for each of the given hyperparameters."""
    white, log_proposal = _draw_white(model.size, tails, count, rng)
    white, elements, remainder, log_weight = given.weighed(white)
    # PyMC's `lp` is a density of the logs of positive latents.
    lp = log_joint(given, white, remainder) + np.log(np.abs(elements[model.block.positive])).sum(axis=0)
    return {"elements": elements.take(model.recorded, axis=0), "lp": lp, "log_weight": log_weight - log_proposal}


def _estimate(model: Whitened, tails: HeavyTails, tries: int, points: np.ndarray, rng: np.random.Generator) -> State:
    """The hyperparameters' "log_density" by the mean weight of some tries, and the "elements" and "lp" of one.

    Each factorisation serves all the tries, of which one is kept by weight.
    """
    with np.errstate(all="ignore"):
        given = model.mapped(points)
        kept = _try(model, tails, len(points), given, rng)
        log_total = kept["log_weight"]
        for _ in range(tries - 1):
            found = _try(model, tails, len(points), given, rng)
            log_total = np.logaddexp(log_total, found["log_weight"])
            wins = rng.random(len(points)) < np.exp(found["log_weight"] - log_total)
            kept = {name: np.where(wins, found[name], kept[name]) for name in kept}
        log_density = given.log_density + log_total - math.log(tries)
    return {"elements": kept["elements"].T, "lp": kept["lp"], "log_density": log_density}


def _most_steps(model: Whitened, tries: int) -> int:
    """As many steps for each draw as cost a sweep of the Hamiltonian kernel."""
    work, sweep = model.given_work + tries * model.block_work, HAMILTONIAN_OVERHEAD + 4 * model.given_work
    return min((sweep + 6 * model.block_work) // work, _MOST_STEPS)


def _sampler(model: Whitened, tails: HeavyTails, tries: int, cores: int = 1) -> IndependenceSampler:
    work, estimate = model.given_work + tries * model.block_work, partial(_estimate, model, tails, tries)
    # A second step pays while it is cheap beside the fit, which takes about three times as long for formulas.
    is_cheap = work < CHEAP_WORK * (3 if model.block.has_formulas else 1)
    return IndependenceSampler(estimate, work, 1 + is_cheap, _most_steps(model, tries), 0, cores)


def _block_excess(model: Whitened, proposal: Proposal, rng: np.random.Generator) -> float:
    """The variance of the block's own weights over their squared mean, at its worst among a few hyperparameters."""
    return math.expm1(min(max(model.unevenness(point, rng) for point in proposal.starts(rng, _PROBED_POINTS)), 10))


def _tries(model: Whitened, log_weights: np.ndarray, proposal: Proposal, rng: np.random.Generator) -> int | None:
    """How many tries each proposal should have, judging by single tries; None if this kernel would not pay.

    More tries cure only the unevenness of the block's own weights, not that of the hyperparameters' proposal.
    """
    if not np.isfinite(log_weights).any():
        return None
    # A pilot seldom sees the largest weights, but the spread of the upper half foretells them if they are log-normal.
    share = min(efficiency(log_weights), math.exp(-(upper_spread(log_weights) ** 2)))
    if share < LEAST_EFFICIENCY:
        return None
    excess = max(proposal.efficiency / share - 1, 0)
    if round(4 * excess) > 1:
        # One large weight in the pilot may as well have come from the hyperparameters.
        excess = min(excess, _block_excess(model, proposal, rng))
    tries = min(max(round(4 * excess), 1), _MOST_TRIES)
    steps = math.ceil(WANTED_SHARE * (1 + excess / tries) / (1 + excess) / share)
    # Where many tries are needed, the pilot tends to flatter.
    return tries if steps + (tries > 2) <= _most_steps(model, tries) else None


def _audited(proposal: Proposal, findings: Findings) -> Proposal:
    if not findings.is_mended:
        raise PoorProposalError("the posterior has a tail that the proposal lacks")
    return replace(proposal, shortfall=max(proposal.shortfall, findings.shortfall))


def sample(model: Whitened, proposal: Proposal, findings: Findings, options: Options) -> Draws:
    """The draws, or `PoorProposalError` if the audit or the weights show that the approximation is not close enough."""
    rng, tails, proposal = options.rng, findings.tails, _audited(proposal, findings)
    pilot = without_nan(_sampler(model, tails, 1, options.cores).propose(proposal, _PILOT, rng)["log_weight"])
    if len(pilot) < _PILOT:
        raise KeyboardInterrupt
    if not (tries := _tries(model, pilot, proposal, rng)):
        raise PoorProposalError("the proposal fits poorly")
    # After an even pilot, a few large weights come from a corner of the hyperparameters that the proposal missed.
    refits = int(model.space.size > 0 and efficiency(pilot) > WANTED_SHARE)
    sampler = replace(_sampler(model, tails, tries, options.cores), refits=refits, progressbar=options.progressbar)
    chains = sampler.chains(proposal, options.chains, options.draws, rng)
    state = model.state(chains.kept["points"], chains.kept["elements"])
    return draws_of(chains, options.chains, state, {}, {"conjugate_kernel": "independence", "conjugate_tries": tries})


def log_evidence(
    model: Whitened, proposal: Proposal, findings: Findings, rng: np.random.Generator
) -> tuple[float, float]:
    """The log of the proposals' mean weight, and an error that also covers the mass that they may not reach."""
    is_even = model.block_work > CHEAP_WORK and _block_excess(model, proposal, rng) < _EVEN_EXCESS
    sampler = replace(
        _sampler(model, findings.tails, 1 if is_even else _EVIDENCE_TRIES), most_steps=_MOST_EVIDENCE_STEPS
    )
    value, error = sampler.log_integral(_audited(proposal, findings), rng)
    return value, math.hypot(error, findings.unseen)
