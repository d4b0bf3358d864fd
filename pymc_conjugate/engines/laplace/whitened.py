"""The model's exact density over its hyperparameters and the white coordinates of its Gaussian block."""

from typing import NamedTuple

import numpy as np

from pymc_conjugate.numerics import State
from pymc_conjugate.planning.laplace import Laplace
from pymc_conjugate.planning.sites import SiteConditional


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
    given_work, block_work
        Roughly how many array elements one value of the hyperparameters costs, and one of the block given them.
    """

    def __init__(self, route: Laplace) -> None:
        self.route = route
        self.block = route.block
        self.space = route.space
        self.size = route.block.basis.size - 1
        self.given_work = route.work if route.space.size else 0
        self.block_work = route.block.row_work + 20 * self.size

    def given(self, points: np.ndarray) -> Given:
        """The approximation at some hyperparameters. Without any, one value serves the whole batch."""
        state, log_jacobian = self.space.constrain(points if self.space.size else points[:1])
        conditional = self.block.condition(state)
        with np.errstate(invalid="ignore"):
            found = self.route.marginal.log_density(state, [conditional]) + log_jacobian
        return Given(conditional, np.where(np.isfinite(log_jacobian), found, -np.inf))

    def state(self, points: np.ndarray, elements: np.ndarray) -> State:
        """All latents, from the hyperparameters and the block's elements as (batch, element)."""
        return self.space.constrain(points)[0] | self.block.split(elements.T)


def log_joint(given: Given, white: np.ndarray, remainder: np.ndarray) -> np.ndarray:
    """PyMC's `lp`: the density of the block's own elements and the unconstrained hyperparameters."""
    with np.errstate(invalid="ignore"):
        return given.log_density + remainder - np.square(white).sum(axis=0) / 2 - given.conditional.log_volume
