"""The laplace route with an empty block: a few unknowns, sampled by an audited proposal that starts at their modes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from pymc_conjugate.blocks.agreement import CHECKED_POINTS, disagreement, is_spoilt
from pymc_conjugate.blocks.marginal import is_same_density
from pymc_conjugate.blocks.structure import Structure
from pymc_conjugate.engines import costs
from pymc_conjugate.engines.draws import draws_of
from pymc_conjugate.engines.route import Draws, Options, Route, SeparateModesError
from pymc_conjugate.engines.target import Target
from pymc_conjugate.errors import (
    BadInputError,
    LimitError,
    NotConjugateError,
    PoorMixingError,
    PoorProposalError,
    TooDearError,
)
from pymc_conjugate.graph.distributions import IMPROPER
from pymc_conjugate.graph.evaluate.density import Total, Unconstrained, foreign_op, log_density
from pymc_conjugate.graph.evaluate.sums import RowSums
from pymc_conjugate.graph.expressions import STRAY
from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.graph.rewrites.non_centring import non_centred
from pymc_conjugate.graph.rewrites.processes import dense_covariance
from pymc_conjugate.mcmc.allowance import allowing
from pymc_conjugate.mcmc.density import heights
from pymc_conjugate.mcmc.explorer import proposal_from_modes
from pymc_conjugate.mcmc.independence import IndependenceSampler
from pymc_conjugate.mcmc.modes import Mode, are_separate, modes_above
from pymc_conjugate.mcmc.proposal import Proposal
from pymc_conjugate.numerics import State, finite_or_impossible, select
from pymc_conjugate.text import counted, listed

# The shares of NUTS's work that may be spent on finding a proposal, and on sampling with it.
_SEARCH_SHARE, _SAMPLING_SHARE = 0.2, 0.5
# About how many points a run evaluates at least.
_FEWEST_POINTS = 12_000
_DEAR_WORK = 160_000
# How many times further out the second of two far points lies.
_FURTHER = 1000.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Unblocked(Route):
    """A model's whole density in unconstrained coordinates.

    Attributes
    ----------
    density, plain
        The density as it is sampled, and as PyMC writes it.
    processes
        The density of the factors with large covariances, if there are any, which `density` then leaves out.
    work, compiled_work
        Roughly how many array elements it costs at one point, and would cost if it were compiled.
    is_forced
        Whether to stay on this route even where NUTS should be faster.
    """

    engine = "laplace.unblocked"
    graph: ModelGraph
    space: Unconstrained
    density: RowSums
    plain: Total
    processes: Total | None
    work: int
    compiled_work: int
    is_forced: bool

    def log_density(self, state: State) -> np.ndarray:
        """Minus infinity where the state is invalid, and NaN where rounding would raise false peaks."""
        found, noise = self._with_noise(state)
        return np.where(is_spoilt(found, noise), np.nan, found)

    def _with_noise(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        try:
            found, noise = self.density.with_noise(state)
            found = found + (self.processes(state) if self.processes else 0)
        except (ArithmeticError, AssertionError, IndexError, ValueError) as error:
            # An Op's own code may refuse the extreme values that a search tries, and NUTS never meets.
            raise NotConjugateError(f"the density cannot be computed everywhere ({error})") from None
        return finite_or_impossible(found), noise

    @property
    def verdict(self) -> str:
        """That there are few unknowns."""
        return f"Fast, because one proposal can cover all {counted(self.space.size, 'unknown')}, with nothing compiled."

    def verify(self, state: State) -> None:
        """Raise `NotConjugateError` unless the density is the model's own at these values."""
        if not is_same_density(self._with_noise(state)[0], self.plain, state, has_processes=bool(self.processes)):
            raise disagreement(list(self.graph.latents))


def plan(structure: Structure, *, forced: bool) -> Unblocked:
    """The route, or `NotConjugateError` if it does not apply or, unless forced, if NUTS should be faster."""
    graph, names = structure.graph, list(structure.graph.latents)
    if not names or any(latent.discrete for latent in graph.latents.values()):
        raise NotConjugateError("the laplace route takes continuous latents alone")
    # A simplex has one number fewer than elements, so this spares most large models the transforms.
    if (
        graph.size(*names) > 2 * costs.MOST_UNBLOCKED
        or not 0 < (space := Unconstrained(graph, names)).size <= costs.MOST_UNBLOCKED
    ):
        raise LimitError(f"there are more than {costs.MOST_UNBLOCKED} unknowns")
    terms = [log_density(graph, factor) for factor in graph.factors.values()]
    if graph.expressions.mask(*terms) & STRAY:
        raise NotConjugateError("the density draws random numbers of its own")
    if not forced and (foreign := foreign_op(graph, terms)):
        raise TooDearError(f"{foreign} would have to run in Python for every draw")
    processes, dense = None, [x for x in graph.factors.values() if dense_covariance(graph.expressions, x) is not None]
    if dense:
        from pymc_conjugate.blocks.gaussian.dense import DenseTotal

        processes = DenseTotal(graph, dense)
    others = [term for factor, term in zip(graph.factors.values(), terms, strict=True) if factor not in dense]
    density, plain = RowSums(graph.expressions, others), Total(graph, terms)
    state, _ = space.constrain(0.3 * np.random.default_rng(0).standard_normal((CHECKED_POINTS, space.size)))
    work, in_python = density.work(state) + (processes.work(state) if processes else 0), density.python_work(state)
    # What loops here is also slow to compile and to differentiate.
    compiled = max(plain.work(state), work) - 3 * in_python // 4 + costs.gradient_of_matrices(graph)
    if not forced and _FEWEST_POINTS * work > 2 * _SEARCH_SHARE * costs.nuts_work(compiled):
        raise costs.too_dear(work, "draw")
    route = Unblocked(
        method="laplace",
        summary=f"sampling {listed(names)} from a proposal fitted at the modes",
        treatments=dict.fromkeys(names, "proposed jointly, starting from a Laplace approximation"),
        reasons=structure.left_over([]),
        graph=graph,
        space=space,
        density=density,
        plain=plain,
        processes=processes,
        work=work,
        compiled_work=compiled,
        is_forced=forced,
    )
    route.verify(state)
    return route


def _require_decay(target: Target, mode: Mode) -> None:
    """Under an improper prior the density must fall far out, fast enough to have an integral."""
    is_open, axes = target.box.is_open, np.eye(target.space.size)
    reach = np.where(is_open, 1e6 * (1 + np.abs(mode.point).max() + mode.widths.max()), 30.0)
    steps = np.array([reach, np.where(is_open, _FURTHER, 2) * reach])[:, None] * np.concatenate([axes, -axes])
    far, further = heights(target.log_density, mode.point + steps)
    log_stretch = np.tile(np.where(is_open, math.log(_FURTHER), 0), 2)
    is_level = (further + log_stretch > far - 0.01).reshape(2, -1).any(axis=0)
    for name, part in target.space.parts.items():
        if target.graph.factors[name].kind in IMPROPER and is_level[part].any():
            raise NotConjugateError(f"the posterior of {name} may be improper")


@contextmanager
def _fitted(route: Unblocked, options: Options) -> Iterator[tuple[Target, IndependenceSampler, Proposal]]:
    """A sampler and its proposal, unless finding or running them would cost too much beside NUTS."""
    nuts = math.inf if route.is_forced else costs.nuts_work(route.compiled_work, options.chains, options.draws)
    target = Target(route.graph, route.space, route.log_density, route.work, options.cores, dear_work=_DEAR_WORK)
    modes: list[Mode] = []
    try:
        with allowing(_SEARCH_SHARE * nuts) as allowance, np.errstate(all="ignore"):
            search = target.search(options.rng)
            for state in (state for pair in options.mode_pairs for state in pair):
                points = route.space.unconstrain(state)
                search = search._replace(modes=modes_above(target.log_density, points, search.modes))
            _require_decay(target, (modes := search.modes)[0])
            # NUTS would weigh separate modes wrongly, so those are worth more.
            allowance.most *= 3 if are_separate(modes) else 1
            proposal = proposal_from_modes(target.auditor, search, options.rng)
        sampler = target.sampler(options.progressbar)
        with allowing(math.inf) as allowance:
            proposal.mixture.log_density(proposal.points[:1])
        affordable = _SAMPLING_SHARE * nuts / (options.size * (route.work + 2 * allowance.spent))
        yield target, replace(sampler, most_steps=int(np.clip(affordable, 4, sampler.most_steps)), refits=1), proposal
    except BadInputError as error:
        if route.is_forced:
            raise
        # PyMC samples these without complaint.
        raise NotConjugateError(str(error)) from None
    except (PoorProposalError, TooDearError) as error:
        if modes and are_separate(modes):
            raise SeparateModesError(f"the density has several peaks, and {error}") from None
        raise


def sample(route: Unblocked, options: Options) -> Draws:
    """Independence Metropolis-Hastings on a mixture over the modes, with the effects not centred if need be."""
    try:
        return _sample(route, options)
    except (PoorMixingError, TooDearError) as refusal:
        if not (graph := non_centred(route.graph)):
            raise
        try:
            found = _sample(replace(route, graph=graph, space=Unconstrained(graph, list(graph.latents))), options)
        except NotConjugateError as error:
            raise SeparateModesError.known(None, error) or refusal from None
        # Peaks at a large scale are narrow in those coordinates, and may have been lost.
        if isinstance(refusal, SeparateModesError):
            refusal.warn()
    _, log_jacobian = route.space.constrain(route.space.unconstrain(found.state))
    return replace(found, stats=found.stats | {"lp": route.log_density(found.state) + log_jacobian})


def _sample(route: Unblocked, options: Options) -> Draws:
    with _fitted(route, options) as (target, sampler, proposal):
        chains = sampler.chains(proposal, options.chains, options.draws, options.rng)
    target.require_smooth(chains.kept["points"], chains.kept["lp"])
    state, _ = route.space.constrain(chains.kept["points"])
    route.verify(select(state, slice(CHECKED_POINTS)))
    found = draws_of(chains, options.chains, state, {}, {"conjugate_modes": len(proposal.modes)})
    return replace(found, crosses_modes=bool(options.mode_pairs))


def log_evidence(route: Unblocked, rng: np.random.Generator) -> tuple[float, float]:
    """The log evidence by importance sampling, and its standard error."""
    with _fitted(route, Options(draws=1, chains=1, rng=rng, wanted=())) as (_, sampler, proposal):
        route.verify(route.space.constrain(proposal.starts(rng, CHECKED_POINTS))[0])
        return sampler.log_integral(proposal, rng)
