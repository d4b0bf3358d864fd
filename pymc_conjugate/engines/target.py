"""Finds the posterior of the few latents that a collapsed model leaves: its modes, then a proposal that covers them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from pymc_conjugate.engines.route import SeparateModesError
from pymc_conjugate.errors import SPOILT, BadInputError, NotConjugateError, RoundingError
from pymc_conjugate.graph.evaluate.density import Unconstrained, joint_density, runs_scan
from pymc_conjugate.graph.evaluate.scans import SCANNED_BATCH
from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.graph.rewrites.non_centring import is_open
from pymc_conjugate.mcmc.allowance import spend
from pymc_conjugate.mcmc.audit import Auditor
from pymc_conjugate.mcmc.batches import in_batches
from pymc_conjugate.mcmc.density import LAST_DIGITS
from pymc_conjugate.mcmc.explorer import proposal_from_modes
from pymc_conjugate.mcmc.group_search import Groups
from pymc_conjugate.mcmc.independence import IndependenceSampler
from pymc_conjugate.mcmc.modes import SEARCH_DEPTH, Mode
from pymc_conjugate.mcmc.profiles import Box
from pymc_conjugate.mcmc.proposal import Proposal
from pymc_conjugate.mcmc.search import OwnPriors, Search, UnfinishedSearchError, cliffs, find_modes, prior_box
from pymc_conjugate.numerics import State, finite_or_impossible, select

LOWEST = -1e200
"""A lower log density is taken for none."""

# In array elements: what the search and each round of adaptation may spend, within bounds on their number of points.
_SEARCH_WORK = 10_000_000
# What the calls for one batch cost, and making and transforming each number of a point.
_CALL_WORK, _NUMBER_WORK = 500_000, 20
# In log density: how far below its own best value tying may hold each number.
_TYING_LOSS = 4.0
_DEAR_WORK = 8000
_FEW_COORDINATES = 12
_FEW_GROUPS, _WIDEST_GROUP = 3, 6
# What comes after the independence sampler has to compile, so it is given many steps and second tries.
_MOST_STEPS, _REFITS = 24, 2


def open_coordinates(graph: ModelGraph, space: Unconstrained) -> np.ndarray:
    """Flags the coordinates along which the data may carry a latent any distance."""
    found = np.ones(space.size, dtype=bool)
    for name, part in space.parts.items():
        found[part] &= is_open(graph.latents[name])
    return found


@dataclass
class Target:
    """A log density over unconstrained values of some latents of a graph.

    Attributes
    ----------
    of_state
        The log density of a state, without the Jacobian; NaN where it cannot be computed accurately.
    work
        Roughly how many array elements that costs for each value.
    precondition
        Makes the density accurate near a state, and says whether that changed it.
    is_rough
        Whether rounding has been seen to raise false peaks, so that every evaluation is now tested for it.
    tied
        How many numbers each coordinate moves together.
    must_finish
        Whether a search raises `SeparateModesError` if it cannot examine every mode, or just gives a high one.
    dear_work
        The work of a density that costs as much as the rest of a run. Cheaper ones get more steps for each draw.
    """

    graph: ModelGraph
    space: Unconstrained
    of_state: Callable[[State], np.ndarray]
    work: int
    cores: int = 1
    precondition: Callable[[State], bool] = lambda _: False
    is_rough: bool = False
    tied: np.ndarray | int = 1
    must_finish: bool = True
    dear_work: int = _DEAR_WORK

    def log_density(self, points: np.ndarray, cores: int | None = None) -> np.ndarray:
        """The log density at points given as (batch, dimension)."""
        found = self._evaluate(points, cores or self.cores)
        return np.where(self._jitters(points, found), np.nan, found) if self.is_rough else found

    @cached_property
    def _least_batch(self) -> int:
        return SCANNED_BATCH if runs_scan(self.graph) else 1

    @property
    def _steps(self) -> int:
        if self.work >= self.dear_work / 2:
            return 1
        # With many coordinates the search and the audit dwarf the steps, and each step is accepted less often.
        return (3 if self.work < self.dear_work / 8 else 2) + 2 * (self.space.size > _FEW_COORDINATES)

    def sampler(self, progressbar: bool = False) -> IndependenceSampler:
        """The independence sampler for this density. It keeps "lp"."""

        def evaluate(points: np.ndarray, _: object) -> State:
            return dict.fromkeys(["log_density", "lp"], self.log_density(points, cores=1))

        return IndependenceSampler(
            evaluate, self.work, self._steps, _MOST_STEPS, _REFITS, self.cores, progressbar, self._least_batch
        )

    def _jitters(self, points: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Where the last digits of a point move the density, as they do once the log-gammas of huge shapes cancel."""
        nearby = points * LAST_DIGITS[:, None, None]
        with np.errstate(invalid="ignore"):
            gaps = np.abs(self._evaluate(np.concatenate(nearby)).reshape(len(nearby), -1) - values)
            return (gaps > 0.05 + 1e-10 * np.abs(values)).any(axis=0)

    def require_smooth(self, points: np.ndarray, values: np.ndarray) -> None:
        """Raise `NotConjugateError` if the highest of these points owe their height to rounding."""
        highest = np.argsort(-values)[:: max(len(values) // 20, 1)][:3]
        if self._jitters(points[highest], values[highest]).any():
            raise RoundingError(SPOILT)

    def _evaluate(self, points: np.ndarray, cores: int = 1) -> np.ndarray:
        def compute(part: slice, _: object) -> State:
            state, log_jacobian = self.space.constrain(points[part])
            with np.errstate(invalid="ignore"):
                found = self.of_state(state) + log_jacobian
            # Cutting off absurdly low values keeps later arithmetic from overflowing.
            return {"": np.where(np.isfinite(log_jacobian) & ~(found < LOWEST), found, -np.inf)}

        spend(_CALL_WORK + max(len(points), self._least_batch) * (self.work + _NUMBER_WORK * self.space.size))
        return in_batches(compute, len(points), self.work, cores=cores, least=self._least_batch)[""]

    @cached_property
    def box(self) -> Box:
        """The prior's centre and its lower and upper reach."""
        groups = np.zeros(self.space.size, dtype=int)
        for part in self.space.parts.values():
            groups[part] = part.start
        return prior_box(self._own_priors(), open_coordinates(self.graph, self.space), groups, 0 * groups + self.tied)

    @property
    def groups(self) -> Groups:
        """The coordinates that may be the effects of one group. A search of the whole covers a few groups."""
        return [x for x in self.space.by_index() if len(x) > _FEW_GROUPS and 1 < x.shape[1] <= _WIDEST_GROUP]

    def _own_priors(self) -> OwnPriors:
        graph, own = self.graph, self.graph.expressions.bits(self.space.parts)
        priors = {name: graph.factors[name] for name in self.space.parts}
        densities = {name: joint_density(graph, [x]) for name, x in priors.items() if not graph.mask(x) & ~own}

        def own_priors(points: np.ndarray) -> np.ndarray:
            state, log_jacobians = self.space.constrain_each(points.reshape(-1, self.space.size))
            found, offsets = np.zeros(points.shape[0] * points.shape[1]), points.shape[1]
            with np.errstate(invalid="ignore"):
                for name, part in self.space.parts.items():
                    rows = slice(part.start * offsets, part.stop * offsets)
                    found[rows] += np.broadcast_to(log_jacobians.get(name, 0), len(found))[rows]
                    found[rows] += densities[name](select(state, rows)) if name in densities else 0
            return finite_or_impossible(found).reshape(-1, offsets)

        return own_priors

    def search(self, rng: np.random.Generator, known: Sequence[Mode] = ()) -> Search:
        """The modes that hold any mass, found blindly or from those that are known."""
        box, depth = self.box, SEARCH_DEPTH + _TYING_LOSS * np.sum(self.tied - 1)
        search = partial(find_modes, must_finish=self.must_finish, groups=self.groups, tied=self.tied)
        for _ in range(4):
            try:
                found = search(self.log_density, box, self.budget, rng, known, depth)
            except UnfinishedSearchError as error:
                raise SeparateModesError(str(error)) from None
            modes = found.modes
            if not modes:
                raise NotConjugateError("no mode was found at which the density is finite")
            edges, heights = cliffs(self.log_density, modes[0], box.low, box.high)
            if any(self.precondition(self.space.constrain(point[None])[0]) for point in (modes[0].point, *edges[:1])):
                continue
            if heights.max(initial=-np.inf) > modes[0].log_density - 5:
                raise RoundingError(SPOILT)
            peaks = np.array([mode.point for mode in modes]), np.array([mode.log_density for mode in modes])
            if self.is_rough or not self._jitters(*peaks).any():
                break
            self.is_rough = True
        self._require_proper(modes[0])
        return found

    def _require_proper(self, mode: Mode) -> None:
        """Under an improper prior, the density must fall on both sides of its mode."""
        for name, part in self.space.parts.items():
            if (kind := self.graph.factors[name].kind) in {"Flat", "HalfFlat"}:
                axes = np.eye(self.space.size)[part]
                reach = 25 if kind == "HalfFlat" else 1e6 * (1 + np.abs(mode.point).max() + np.abs(mode.root).max())
                far = self.log_density(mode.point + reach * np.concatenate([axes, -axes]))
                has_run_off = kind == "HalfFlat" and np.abs(mode.point[part]).max() > 150
                if has_run_off or np.any(far > mode.log_density - 1):
                    raise BadInputError(f"The posterior of {name} is improper: the data do not bound its {kind} prior.")

    @property
    def budget(self) -> float:
        """How many points a search, an audit or a round of fitting may evaluate, within their own bounds."""
        return _SEARCH_WORK / self.work

    @property
    def auditor(self) -> Auditor:
        """Fits and audits proposals."""
        return Auditor(self.log_density, self.box, self.budget, self._steps)

    def proposal(self, rng: np.random.Generator, modes: Sequence[Mode] = ()) -> Proposal:
        """An audited proposal for these modes, or for all that a search finds."""
        return proposal_from_modes(self.auditor, Search(list(modes)) if modes else self.search(rng), rng)
