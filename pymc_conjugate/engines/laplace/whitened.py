"""The model's exact density over its hyperparameters and the white coordinates of its Gaussian block."""

from collections.abc import Collection
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from pymc_conjugate.engines.laplace.anchor import Anchor, Excess
from pymc_conjugate.engines.laplace.axes import Axes, independent_axes
from pymc_conjugate.engines.laplace.block import LaplaceConditional
from pymc_conjugate.engines.laplace.plan import Laplace
from pymc_conjugate.engines.laplace.transport import Maps, Transport
from pymc_conjugate.engines.route import SeparateModesError
from pymc_conjugate.engines.target import Target
from pymc_conjugate.numerics import State, spliced

# Elements of each latent that is not wanted, which are recorded only to show how the chains mix.
_WATCHED = 50
_PROBES = 40


class Weighed(NamedTuple):
    """Proposals of the block, with the log of their importance weights given the hyperparameters."""

    white: np.ndarray
    elements: np.ndarray
    remainder: np.ndarray
    log_weight: np.ndarray


class Given(NamedTuple):
    """A batch of hyperparameters: the block's approximation given them, and their approximate log density.

    The `maps`, if there are any, take *reference* coordinates to white ones. With an `excess`, all the rest is that of
    the anchor, and the excess counts as part of the remainder.
    """

    conditional: LaplaceConditional
    log_density: np.ndarray
    maps: Maps | None = None
    excess: Excess | None = None

    def weighed(self, reference: np.ndarray) -> Weighed:
        """The block at these coordinates. Their exact density is the standard Normal's times the weight."""
        white, log_ratio = reference, np.zeros(1)
        if self.maps:
            white, slope = self.maps(reference)
            log_ratio = np.einsum("ij->j", np.log(slope) + (np.square(reference) - np.square(white)) / 2)
        if self.conditional.block.positive:
            white, log_share = self.conditional.walls.inside(white)
            log_ratio = log_ratio + log_share
        elements = self.conditional.coloured(white)
        remainder = self.conditional.remainder(elements) + (self.excess(elements) if self.excess else 0)
        return Weighed(white, elements, remainder, remainder + log_ratio)

    def gradient(self, reference: np.ndarray) -> np.ndarray:
        """That of the log weight."""

        def of_remainder(white: np.ndarray) -> np.ndarray:
            found = self.conditional.gradient(self.conditional.coloured(white))
            return found + self.excess.gradient(white) if self.excess else found

        return self.maps.pulled_back(of_remainder, reference) if self.maps else of_remainder(reference)

    def spliced(self, other: "Given", sources: np.ndarray) -> "Given":
        """With some of the batch taken from another's, as in `numerics.spliced`."""
        join = partial(spliced, sources=sources)
        maps = Maps(*map(join, self.maps, other.maps)) if self.maps and other.maps else None
        conditional = self.conditional.spliced(other.conditional, sources)
        return Given(conditional, join(self.log_density, other.log_density), maps)


class Whitened:
    """A density that is `given(points).log_density - |white|**2 / 2 + remainder`, up to a constant.

    Points are arrays of (batch, hyperparameter), white coordinates of (coordinate, batch).

    Attributes
    ----------
    block, marginal
        Copies of the route's, which a run fits.
    size
        The number of white coordinates.
    recorded
        The elements to store for each draw: those of the wanted latents, then a few of the others.
    transport
        What proposals of the block are passed through, once it is fitted.
    anchor
        Where the block's approximation is held, if it does not follow the hyperparameters.
    target
        The approximate density of the hyperparameters, if there are any, once the block is fitted.
    separate_modes
        The refusal for any kernel that needs the approximation to hold at every mode, if it does not.
    has_heavy_tails
        Whether Student-t rows are known to put mass where independent proposals of the block would not go.
    given_work, block_work
        Roughly how many array elements one value of the hyperparameters costs, and one of the block given them.
    """

    def __init__(self, route: Laplace, wanted: Collection[str]) -> None:
        self.route = route
        self.block = route.block.copy()
        self.marginal = route.marginal.with_blocks([self.block])
        self.space = route.space
        self.size = route.block.basis.size - 1
        self.transport: Transport | None = None
        self.anchor: Anchor | None = None
        self.target: Target | None = None
        self.separate_modes: SeparateModesError | None = None
        self.has_heavy_tails = False
        self.given_work = route.work if route.space.size else 0
        self.block_work = (
            route.block.row_work + (20 + len(route.block.positive)) * self.size + 100 * len(route.block.positive)
        )
        numbers = {name: np.arange(part.start, part.stop) for name, part in route.block.layout.parts.items()}
        self._wanted = {name: numbers.pop(name) for name in list(numbers) if name in wanted}
        watched = [others[:: len(others) // _WATCHED + 1] for others in numbers.values()]
        self.recorded = np.concatenate([np.zeros(0, dtype=int), *self._wanted.values(), *watched])

    @cached_property
    def axes(self) -> list[Axes]:
        """The sets of white coordinates that are independent given the others, once the block is fitted."""
        return independent_axes(self.block)

    def given(self, points: np.ndarray) -> Given:
        """The approximation at some hyperparameters. Without any, one value serves the whole batch."""
        state, log_jacobian = self.space.constrain(points if self.space.size else points[:1])
        conditional = self.block.condition(state)
        with np.errstate(invalid="ignore"):
            found = self.marginal.log_density(state, [conditional]) + log_jacobian
        return Given(conditional, np.where(np.isfinite(log_jacobian), found, -np.inf))

    def condition(self, point: np.ndarray) -> LaplaceConditional:
        """The block's approximation at one point."""
        return self.block.condition(self.space.constrain(point[None])[0])

    def mapped(self, points: np.ndarray) -> Given:
        """The approximation with its transport map."""
        if self.anchor:
            return self._anchored._replace(excess=self.anchor.at(points))
        return self.given(points)._replace(maps=self.transport and self.transport.at(points))

    def try_anchor(self, point: np.ndarray, tails: np.ndarray, rng: np.random.Generator) -> None:
        """Hold the approximation at a point from now on, if that serves out to these tails of the hyperparameters."""
        given = self.mapped(point[None])
        with np.errstate(all="ignore"):
            if (anchor := Anchor(self.marginal.graph, self.space, point, given.conditional, tails)).serves(rng):
                self.anchor, self._anchored = anchor, given

    def log_weights(self, point: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Those of the block's proposals at one point, for standard Normal draws."""
        given = Given(self.condition(point), np.zeros(1), self.transport and self.transport.at(point[None]))
        with np.errstate(all="ignore"):
            return given.weighed(reference).log_weight

    def unevenness(self, point: np.ndarray, rng: np.random.Generator) -> float:
        """The variance of the block's log weights at one point, read from their bulk since some may be infinite."""
        found = self.log_weights(point, rng.standard_normal((self.size, _PROBES)))
        # These quantiles of a Normal lie two standard deviations apart.
        low, high = np.quantile(np.fmax(found, -1e100), [0.16, 0.84])
        return float((high - low) / 2) ** 2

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
        return given.log_density + remainder - np.einsum("ij,ij->j", white, white) / 2 - given.conditional.log_volume
