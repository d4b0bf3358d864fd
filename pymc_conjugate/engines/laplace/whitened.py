"""The model's exact density over its hyperparameters and the white coordinates of its Gaussian block."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from pymc_conjugate.numerics import State
from pymc_conjugate.planning.glm.sites import SiteConditional
from pymc_conjugate.planning.laplace import Laplace

# Elements of each latent that is not wanted, which are recorded only to show how the chains mix.
_WATCHED = 50


class Given(NamedTuple):
    """A batch of hyperparameters: the block's approximation given them, and their approximate log density."""

    conditional: SiteConditional
    log_density: np.ndarray


class Whitened:
    """A density that is `given(points).log_density - |white|**2 / 2 + remainder`, up to a constant.

    Points are arrays of (batch, hyperparameter), white coordinates of (coordinate, batch).

    Attributes
    ----------
    size
        The number of white coordinates.
    recorded
        The elements to store for each draw: those of the wanted latents, then a few of the others.
    given_work, block_work
        Roughly how many array elements one value of the hyperparameters costs, and one of the block given them.
    """

    def __init__(self, route: Laplace, wanted: Collection[str]) -> None:
        self.route = route
        self.block = route.block
        self.space = route.space
        self.size = route.block.basis.size - 1
        self.given_work = route.work if route.space.size else 0
        self.block_work = route.block.row_work + 20 * self.size
        numbers = {name: np.arange(part.start, part.stop) for name, part in route.block.layout.parts.items()}
        self._wanted = {name: numbers.pop(name) for name in list(numbers) if name in wanted}
        watched = [others[:: len(others) // _WATCHED + 1] for others in numbers.values()]
        self.recorded = np.concatenate([np.zeros(0, dtype=int), *self._wanted.values(), *watched])

    def given(self, points: np.ndarray) -> Given:
        """The approximation at some hyperparameters. Without any, one value serves the whole batch."""
        state, log_jacobian = self.space.constrain(points if self.space.size else points[:1])
        conditional = self.block.condition(state)
        with np.errstate(invalid="ignore"):
            found = self.route.marginal.log_density(state, [conditional]) + log_jacobian
        return Given(conditional, np.where(np.isfinite(log_jacobian), found, -np.inf))

    def state(self, points: np.ndarray, elements: np.ndarray) -> State:
        """The hyperparameters and the wanted latents, from the recorded elements as (batch, element)."""
        state = self.space.constrain(points)[0]
        for name, numbers in self._wanted.items():
            values, elements = np.split(elements, [len(numbers)], axis=1)
            state[name] = values.reshape(len(points), *self.block.layout.shapes[name])
        return state


def log_joint(given: Given, white: np.ndarray, remainder: np.ndarray) -> np.ndarray:
    """PyMC's `lp`: the density of the block's own elements and the unconstrained hyperparameters."""
    with np.errstate(invalid="ignore"):
        return given.log_density + remainder - np.square(white).sum(axis=0) / 2 - given.conditional.log_volume
