"""Independence Metropolis-Hastings on all latents at once, for posteriors that the approximation nearly matches."""

import math

import numpy as np

from pymc_conjugate.engines.batches import in_batches
from pymc_conjugate.engines.diagnostics import convergence_warnings
from pymc_conjugate.engines.independence import chains_from
from pymc_conjugate.engines.laplace.whitened import Whitened, log_joint
from pymc_conjugate.engines.options import Draws, Options
from pymc_conjugate.engines.proposal import Proposal, efficiency
from pymc_conjugate.numerics import LOG_2PI, State, logsumexp, pareto_k

_PILOT = 300
_LEAST_EFFICIENCY = 0.2
# A share of the proposals is Student-t, which keeps the weights bounded where the likelihood flattens out.
_WIDE_SHARE, _WIDE_DEGREES = 0.06, 4.0


def _draw_white(size: int, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """White coordinates, and the log of their proposal's density over the standard Normal's."""
    white, nu = rng.standard_normal((size, count)), _WIDE_DEGREES
    white *= np.where(rng.random(count) < _WIDE_SHARE, np.sqrt(nu / rng.chisquare(nu, count)), 1)
    squares = np.square(white).sum(axis=0)
    constant = math.lgamma((nu + size) / 2) - math.lgamma(nu / 2) - size / 2 * (math.log(nu * math.pi) - LOG_2PI)
    wide = constant - (nu + size) / 2 * np.log1p(squares / nu) + squares / 2
    return white, np.logaddexp(math.log1p(-_WIDE_SHARE), math.log(_WIDE_SHARE) + wide)


def propose(model: Whitened, proposal: Proposal | None, count: int, options: Options, progress: str | None) -> State:
    """Independent "points" of the hyperparameters followed by the block's elements, with "lp" and "log_weight"."""

    def compute(part: slice, rng: np.random.Generator) -> State:
        size = part.stop - part.start
        points = proposal.mixture.draw(rng, size) if proposal else np.zeros((size, 0))
        white, log_proposal = _draw_white(model.size, size, rng)
        if proposal:
            log_proposal += proposal.mixture.log_density(points)
        with np.errstate(all="ignore"):
            given = model.given(points)
            elements = given.conditional.coloured(white)
            remainder = given.conditional.remainder(elements)
            return {
                "points": np.concatenate([points, elements.T], axis=1),
                "lp": log_joint(given, white, remainder),
                "log_weight": given.log_density + remainder - log_proposal,
            }

    return in_batches(compute, count, model.work, options.rng, cores=options.cores, progress=progress)


def _is_sticky(log_weights: np.ndarray, thinning: int) -> bool:
    """Whether a tail is proposed too seldom. With the gradient to fall back on, less is put up with than elsewhere."""
    longest_stay = math.exp(log_weights.max() - logsumexp(log_weights)) * len(log_weights) / thinning
    return longest_stay > 12 and pareto_k(log_weights) > 0.5


def sample(model: Whitened, proposal: Proposal | None, options: Options) -> Draws | None:
    """The draws, or None if the importance weights show that the approximation is not close enough."""
    pilot = propose(model, proposal, _PILOT, options, None)
    log_weights = np.nan_to_num(pilot["log_weight"], nan=-np.inf, neginf=-np.inf)
    if not np.isfinite(log_weights).any() or (share := efficiency(log_weights)) < _LEAST_EFFICIENCY:
        return None
    thinning = max(round(0.9 / share), 1) * (2 if model.work < 4000 else 1)
    steps = options.draws * thinning + 1
    found = propose(model, proposal, options.chains * steps, options, "Sampling" if options.progressbar else None)
    starts = options.rng.choice(_PILOT, options.chains, p=np.exp(log_weights - logsumexp(log_weights)))
    for name, values in found.items():
        values[::steps] = pilot[name][starts]
    chains = chains_from(found["points"], found["lp"], found["log_weight"].reshape(-1, steps), thinning, options.rng)
    log_weights = np.append(log_weights, np.nan_to_num(chains.log_weights, nan=-np.inf, neginf=-np.inf))
    if chains.flaw() or _is_sticky(log_weights, thinning):
        return None
    state = model.state(*np.split(chains.points, [model.space.size], axis=1))
    return Draws(
        state,
        {"lp": chains.log_density, "accepted": chains.accepted, "acceptance_rate": chains.acceptance_rate},
        {"conjugate_kernel": "independence", "conjugate_thinning": thinning, "pareto_k": pareto_k(log_weights)},
        convergence_warnings(state, options.chains),
    )
