"""Finds values near the posterior of the remaining latents, however many, and preconditions the blocks there."""

from typing import NamedTuple

import numpy as np

from pymc_conjugate.blocks.marginal import Marginal
from pymc_conjugate.engines.collapsed.plan import valid_state
from pymc_conjugate.engines.costs import MOST_HYPERPARAMETERS
from pymc_conjugate.engines.target import Target
from pymc_conjugate.graph.evaluate.density import Unconstrained
from pymc_conjugate.mcmc.modes import Mode
from pymc_conjugate.mcmc.profiles import Box
from pymc_conjugate.numerics import State


class Tied(Unconstrained):
    """Few enough coordinates for the search for modes: past the limit, all elements of a latent move together.

    Attributes
    ----------
    source
        For each unconstrained number of the latents, the coordinate that moves it.
    """

    def __init__(self, marginal: Marginal, fixed: State, rng: np.random.Generator) -> None:
        self._whole = whole = Unconstrained(marginal.graph, [name for name in marginal.rest if name not in fixed])
        self._fixed = fixed
        self.parts, self.source, self._spread = dict(whole.parts), np.arange(whole.size), np.zeros(whole.size)
        if whole.size > MOST_HYPERPARAMETERS:
            for number, (name, part) in enumerate(whole.parts.items()):
                self.source[part] = place = number % MOST_HYPERPARAMETERS
                self.parts[name] = slice(place, place + 1)
            # Equal elements would let a scale above them shrink for ever.
            noise = 0.3 * rng.standard_normal(whole.size)
            self._spread = noise - self.project(noise)[self.source]
        self.size = int(self.source.max(initial=-1)) + 1

    def by_index(self) -> list[np.ndarray]:
        """None where elements move together."""
        return self._whole.by_index() if self.size == self._whole.size else []

    def project(self, numbers: np.ndarray) -> np.ndarray:
        """The coordinates nearest to one value of all unconstrained numbers."""
        return np.bincount(self.source, numbers) / np.maximum(np.bincount(self.source), 1)

    def untie(self, points: np.ndarray) -> np.ndarray:
        """All unconstrained numbers at these points."""
        return points[:, self.source] + self._spread

    def constrain_each(self, points: np.ndarray, given: State | None = None) -> tuple[State, State]:
        return self._whole.constrain_each(self.untie(points), self._fixed)


class Survey(NamedTuple):
    """The modes found in tied coordinates, heaviest first, the latents' value at the first, and the prior's box."""

    typical: State
    modes: list[Mode]
    space: Tied
    box: Box | None


def survey_of(marginal: Marginal, rng: np.random.Generator, *, must_finish: bool = True) -> Survey:
    """Search for modes, make the marginal accurate near the heaviest, and verify it there.

    Discrete latents stay at the model's initial values.
    """
    graph = marginal.graph
    discrete = [name for name in marginal.rest if graph.latents[name].discrete]
    start = graph.model.initial_point(random_seed=0) if discrete else {}
    space = Tied(marginal, {name: start[name][None] for name in discrete}, rng)
    state, modes, box = valid_state(marginal, space, rng), [], None
    if space.size:
        target = Target(graph, space, marginal.log_density, marginal.work(state), precondition=marginal.precondition)
        target.tied, target.must_finish = np.bincount(space.source).clip(1), must_finish
        modes, box = target.search(rng).modes, target.box.take(space.source)
        state, _ = space.constrain(modes[0].point[None])
    marginal.verify(state, rng)
    return Survey(state, modes, space, box)
