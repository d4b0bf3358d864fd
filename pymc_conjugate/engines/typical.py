"""Finds a value near the posterior of the remaining latents, however many, and recentres the blocks there."""

import numpy as np

from pymc_conjugate.engines.hyperparameters import Target
from pymc_conjugate.graph.density import Unconstrained
from pymc_conjugate.numerics import State
from pymc_conjugate.planning.collapsed import MOST_HYPERPARAMETERS, valid_state
from pymc_conjugate.planning.marginal import Marginal


class _Tied(Unconstrained):
    """Few enough coordinates for the search for modes: past the limit, all elements of a latent move together."""

    def __init__(self, marginal: Marginal, fixed: State, rng: np.random.Generator) -> None:
        self._whole = whole = Unconstrained(marginal.graph, [name for name in marginal.rest if name not in fixed])
        self._fixed = fixed
        self.parts, self._source, self._spread = dict(whole.parts), np.arange(whole.size), np.zeros(whole.size)
        if whole.size > MOST_HYPERPARAMETERS:
            for number, (name, part) in enumerate(whole.parts.items()):
                self._source[part] = place = number % MOST_HYPERPARAMETERS
                self.parts[name] = slice(place, place + 1)
            # Equal elements would let a scale above them shrink for ever.
            self._spread = 0.3 * rng.standard_normal(whole.size)
        self.size = int(self._source.max(initial=-1)) + 1

    def constrain(self, points: np.ndarray, given: State | None = None) -> tuple[State, np.ndarray]:
        return self._whole.constrain(points[:, self._source] + self._spread, self._fixed)


def typical_state(marginal: Marginal, rng: np.random.Generator) -> State:
    """One value of the remaining latents, around which the marginal has been made accurate and then verified.

    Discrete latents take the model's initial values.
    """
    graph = marginal.graph
    discrete = [name for name in marginal.rest if graph.latents[name].discrete]
    start = graph.model.initial_point(random_seed=0) if discrete else {}
    space = _Tied(marginal, {name: start[name][None] for name in discrete}, rng)
    state, point = valid_state(marginal, space, rng), np.zeros(0)
    if space.size:
        target = Target(graph, space, marginal.log_density, marginal.work(state), recentre=marginal.recentre)
        point = target.modes(rng)[0].point
    state, _ = space.constrain(point[None])
    marginal.verify(state, rng)
    return state
