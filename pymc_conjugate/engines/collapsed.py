"""Samples the latents that a collapsed model leaves, then draws its blocks exactly for each kept value."""

from functools import partial

import numpy as np

from pymc_conjugate.engines.batches import in_batches
from pymc_conjugate.engines.diagnostics import convergence_warnings
from pymc_conjugate.engines.exact import draw_wanted
from pymc_conjugate.engines.hyperparameters import Target
from pymc_conjugate.engines.independence import importance_estimate, run_chains
from pymc_conjugate.engines.options import Draws, Options
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.numerics import State, select
from pymc_conjugate.planning.collapsed import MOST_HYPERPARAMETERS, Collapsed
from pymc_conjugate.planning.marginal import Marginal


def target_of(route: Collapsed, cores: int) -> Target:
    """The marginal density of the latents that remain."""
    marginal = route.marginal
    return Target(marginal.graph, route.space, marginal.log_density, route.work, cores, marginal.recentre)


def draw_blocks(marginal: Marginal, state: State, work: int, options: Options) -> State:
    """One draw of the wanted blocks for each value of the remaining latents."""
    blocks = [block for block in marginal.blocks if not set(options.wanted).isdisjoint(block.names)]

    def draw(part: slice, rng: np.random.Generator) -> State:
        given = select(state, part)
        return draw_wanted([block.condition(given) for block in blocks], options, rng, part.stop - part.start)

    work += 10 * sum(marginal.graph.size(*block.names) for block in blocks)
    progress = "Drawing the blocks" if options.progressbar else None
    return in_batches(draw, options.size, work, options.rng, cores=options.cores, progress=progress) if blocks else {}


def sample(route: Collapsed, options: Options) -> Draws:
    """Independence Metropolis-Hastings on a mixture over the modes."""
    if route.space.size > MOST_HYPERPARAMETERS:
        raise NotConjugateError("too many hyperparameters remain")
    target, rng = target_of(route, options.cores), options.rng
    modes = target.modes(rng)
    proposal = target.proposal(modes, rng)
    route.marginal.verify(route.space.constrain(proposal.starts(rng, 3))[0], rng)
    log_density = partial(target.log_density, progress="Sampling" if options.progressbar else None)
    chains = run_chains(log_density, proposal, options.chains, options.draws, rng, route.work)
    if flaw := chains.flaw():
        raise NotConjugateError(flaw)
    state, _ = route.space.constrain(chains.points)
    return Draws(
        state | draw_blocks(route.marginal, state, route.work, options),
        {"lp": chains.log_density, "accepted": chains.accepted, "acceptance_rate": chains.acceptance_rate},
        {"conjugate_modes": len(modes), "conjugate_thinning": chains.thinning},
        convergence_warnings(state, options.chains),
    )


def log_evidence(route: Collapsed, rng: np.random.Generator) -> tuple[float, float]:
    """The log evidence by importance sampling, and its standard error."""
    if route.space.size > MOST_HYPERPARAMETERS:
        raise NotConjugateError(
            f"{route.space.size} unknowns do not integrate out; the limit is {MOST_HYPERPARAMETERS}"
        )
    target = target_of(route, cores=1)
    return importance_estimate(target.log_density, target.proposal(target.modes(rng), rng), rng)
