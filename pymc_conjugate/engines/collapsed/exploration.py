"""What is found of a collapsed model's posterior before it is sampled: a proposal, or starts and jumps for NUTS."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_conjugate.engines.collapsed.plan import Collapsed
from pymc_conjugate.engines.collapsed.survey import Survey, survey_of
from pymc_conjugate.engines.costs import MOST_HYPERPARAMETERS
from pymc_conjugate.engines.route import SeparateModesError
from pymc_conjugate.engines.target import Target
from pymc_conjugate.mcmc.audit import Auditor
from pymc_conjugate.mcmc.axis_jump import TEMPERING, jump_together
from pymc_conjugate.mcmc.density import LogDensity
from pymc_conjugate.mcmc.explorer import Region, explore_axes, proposal_from_regions
from pymc_conjugate.mcmc.group_search import rival_points
from pymc_conjugate.mcmc.metropolis import resample
from pymc_conjugate.mcmc.mode_jump import ModePairs, jump_between_modes
from pymc_conjugate.mcmc.modes import NEGLIGIBLE
from pymc_conjugate.mcmc.proposal import Proposal

type Kernel = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""A Markov transition of a batch of one point."""

_FEWEST_TRIES, _MOST_TRIES = 4, 64
_MOST_JOINED = 4


class Exploration(NamedTuple):
    """A proposal if one could be fitted. Many unknowns have a survey in tied coordinates and a scan of each axis."""

    auditor: Auditor
    proposal: Proposal | None
    survey: Survey | None = None
    regions: Sequence[Region] = ()

    def starts(self, chains: int, rng: np.random.Generator) -> np.ndarray:
        """Points for chains to start from."""
        if self.proposal:
            return self.proposal.starts(rng, chains)
        # Chains start in different regions, so that R-hat shows if the jumps fail.
        return np.array([self.regions[chain % len(self.regions)].point for chain in range(chains)])

    def kernels(self, rng: np.random.Generator) -> list[Kernel]:
        """The jumps that a local sampler needs."""
        log_density, found = self.auditor.log_density, list[Kernel]()
        if self.proposal and self.proposal.is_multimodal:
            tries = int(np.clip(2 / max(self.proposal.efficiency, 1e-3), _FEWEST_TRIES, _MOST_TRIES))
            found.append(partial(resample, log_density, self.proposal.mixture, tries))
        if self.survey and min(len(self.regions), len(self.survey.modes)) > 1:
            found.append(_between_modes(log_density, self.survey))
        point, profiles, _ = (self.regions or explore_axes(self.auditor, self.starts(1, rng), rng))[0]
        if len(parted := np.flatnonzero(profiles.is_parted(point))):
            found.append(partial(jump_together, log_density, profiles.take(parted).tempered(TEMPERING), parted))
        return found


def explore(route: Collapsed, target: Target, rng: np.random.Generator) -> Exploration:
    """Search a few unknowns for all their modes, and more of them along each axis."""
    if route.space.size <= MOST_HYPERPARAMETERS:
        return Exploration(target.auditor, target.proposal(rng))
    survey = survey_of(route.marginal, rng)
    assert survey.box is not None
    auditor = Auditor(target.log_density, survey.box, target.budget)
    regions = explore_axes(auditor, survey.space.untie(np.array([mode.point for mode in survey.modes])), rng)
    if proposal := proposal_from_regions(auditor, regions, rng):
        point, profiles, _ = regions[0]
        with np.errstate(all="ignore"):
            rivals = rival_points(target.log_density, survey.box, point, profiles.spread, target.groups, math.inf, rng)
        if len(rivals) and target.log_density(rivals).max() > target.log_density(point[None])[0] - NEGLIGIBLE:
            raise SeparateModesError("the effects of some group have separate modes")
    return Exploration(auditor, proposal, survey, regions)


def _between_modes(log_density: LogDensity, survey: Survey) -> Kernel:
    """Jumps of one point between the modes that were found in tied coordinates."""
    pairs, space = ModePairs.among(survey.modes[:_MOST_JOINED]), survey.space

    def kernel(point: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        start = space.project(point[0])[None]

        def at(place: np.ndarray) -> np.ndarray:
            return point + (place - start)[:, space.source]

        return at(jump_between_modes(lambda place: log_density(at(place)), pairs, start, rng)[0])

    return kernel
