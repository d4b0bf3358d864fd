"""Runs the Hamiltonian kernel, which serves many weakly informed effects and posteriors that are far from Gaussian."""

import math
from functools import partial

import numpy as np

from pymc_conjugate.engines.laplace.audit import Findings
from pymc_conjugate.engines.laplace.moves import Tuning, Walkers, sweep, walkers_at
from pymc_conjugate.engines.laplace.warm_up import MOST_THINNING, hopeless_time, prepared, sweep_costs, warm_up
from pymc_conjugate.engines.laplace.whitened import Whitened
from pymc_conjugate.engines.route import Draws, Options
from pymc_conjugate.errors import TooDearError
from pymc_conjugate.mcmc.diagnostics import convergence_warnings
from pymc_conjugate.mcmc.proposal import Proposal
from pymc_conjugate.mcmc.run import SLOW_TIME, Runner, Segments
from pymc_conjugate.numerics import State

_TUNE, _LEAST_TUNE = 200, 60
_WASTED_SWEEPS = 100
# A group of chains may have a thread if its work is this many times that of its calls.
_THREADED = 1.2


def _layout(model: Whitened, options: Options) -> tuple[int, int]:
    """The segments of each chain, and the groups of chains that may each have a thread.

    Segments save calls, but each wastes some sweeps in warm-up and in joining. The number of cores is not read, so
    that the draws do not depend on it.
    """
    most, (calls, work) = options.draws / _WASTED_SWEEPS, sweep_costs(model, Tuning(angle=1, tries=2))
    # Where a short batch wastes work, there must be enough members to fill two.
    least = model.block.elimination.least_batch
    wanted = max(math.sqrt(most * calls / (options.chains * max(work, 1))), 2 * least // options.chains * (least > 1))
    segments = max(int(min(wanted, 0.8 * most)), 1)
    groups = int(np.clip(segments * options.chains * min(work / (_THREADED * calls), 1 / least), 1, options.chains))
    return segments, 2 ** int(math.log2(groups))


def sample(model: Whitened, proposal: Proposal, findings: Findings, options: Options) -> Draws:
    """The draws, or `NotConjugateError` if they mix badly even when thinned, unless the route was forced."""
    if 2 * model.given_work > model.route.budget:
        raise TooDearError("the posterior is too far from Gaussian for a block that costs so much to factorise")
    proposal = prepared(model, proposal, findings, options.rng)

    def observe(walkers: Walkers) -> State:
        elements = walkers.block.elements.take(model.recorded, axis=0).T
        return {"points": walkers.points, "elements": elements, "lp": walkers.log_joint}

    def select(walkers: Walkers, members: np.ndarray) -> Walkers:
        return walkers_at(model, walkers.points[members], walkers.reference[:, members])

    def of_segments(walkers: Walkers, chosen: np.ndarray) -> Walkers:
        return select(walkers, np.arange(len(walkers.points)).reshape(-1, segments)[:, chosen].ravel())

    (segments, groups), rng = _layout(model, options), options.rng
    members = np.arange(options.chains * segments).reshape(-1, segments)
    tune = max(_TUNE // segments if options.tune is None else options.tune, _LEAST_TUNE)
    walkers, tuning = warm_up(model, proposal, findings, members.size, tune, rng)
    runner = Runner(
        partial(sweep, model, tuning),
        observe,
        ["points", "elements"],
        MOST_THINNING,
        options.cores,
        options.progressbar,
        hopeless_time(model, tuning),
        Segments(segments, of_segments),
    )
    starts = [select(walkers, part.ravel()) for part in np.array_split(members, groups)]
    found, stats, thinning, time = runner.run(starts, options.draws, rng)
    is_slow = time > 1.2 * SLOW_TIME
    state = model.state(found["points"], found["elements"])
    stats |= {"lp": found["lp"], "diverging": stats["diverging"] > 0}
    stats["n_steps"] = np.rint(thinning * stats["n_steps"]).astype(int)
    warnings = convergence_warnings(state, options.chains)
    if is_slow and not warnings:
        warnings.append(f"Some elements mix badly: each of their draws is worth {1 / time:.2g} independent ones.")
    if diverged := int(stats["diverging"].sum()):
        warnings.append(f"There were {diverged} divergences after tuning. Tighter priors would remove the steep walls.")
    attrs: dict[str, str | int | float] = {"conjugate_kernel": "hamiltonian", "conjugate_thinning": thinning}
    return Draws(state, stats, attrs | {"tuning_steps": tune, "step_size": tuning.angle}, warnings)
