"""Gaussian stand-ins for the rows of a likelihood, and those for rows whose link is known."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from pymc_conjugate.engines.laplace.likelihoods import Likelihood, Response
from pymc_conjugate.engines.laplace.merged_rows import Tile
from pymc_conjugate.graph.dependence.design import Terms
from pymc_conjugate.numerics import TINY, slices

FARTHEST = 1000.0
"""A badly fitted row has slope but no curvature. Its mean is kept so many units near, lest huge squares cancel."""

WIDEST_SPREAD = 1.5
"""In a predictor's units: the widest Normal that three nodes can average over."""

_CACHED_ELEMENTS = 1 << 15
_LONGEST_STEP = 3.0


class Spread(NamedTuple):
    """A rule that averages over Normal predictors: offsets from their mean, as (node, predictor), and weights."""

    offsets: np.ndarray
    weights: np.ndarray

    @classmethod
    def along(cls, axes: np.ndarray) -> Self:
        """The unscented transform (Julier and Uhlmann 1997), which for one axis is Gauss-Hermite quadrature."""
        square = max(len(axes), 3)
        weights = np.append(np.full(2 * len(axes), 0.5), square - len(axes)) / square
        return cls(square**0.5 * np.concatenate([axes, -axes, 0 * axes[:1]])[weights > 0], weights[weights > 0])


NO_SPREAD = Spread(np.zeros((1, 1)), np.ones(1))


@dataclass(frozen=True, eq=False)
class PseudoObservations[R: Likelihood](ABC):
    """A tile's rows, each as the `exp(-precision * (eta - mean)**2 / 2)` that was fitted at `centre`.

    Attributes
    ----------
    unit
        The change in a predictor over which its likelihood curves.
    takes_newton_steps
        Whether `advanced` matches the curvature, so that a search for the mode needs no last fit.
    """

    takes_newton_steps: ClassVar[bool] = True
    tile: Tile[R]
    centre: np.ndarray
    mean: np.ndarray
    precision: np.ndarray
    unit: np.ndarray | float = 1.0

    @abstractmethod
    def fitted(self, centre: np.ndarray, spread: Spread, dispersion: np.ndarray) -> Self:
        """Match each row's slope and curvature, averaged over a Normal predictor."""

    @abstractmethod
    def advanced(self, eta: np.ndarray, spread: Spread, dispersion: np.ndarray) -> Self:
        """One step of a search for the mode, towards these predictors."""

    @abstractmethod
    def spread(self, moves: np.ndarray) -> Spread:
        """What `fitted` should average over, from draws of the predictors less their mean."""

    @abstractmethod
    def chunks(self) -> Iterator[tuple[Terms, np.ndarray, np.ndarray]]:
        """The rows as weighted residuals, for the block to reduce."""

    @abstractmethod
    def constant(self, dispersion: np.ndarray) -> np.ndarray:
        """What the likelihood's `rows` leave out of its total."""

    def weakened(self, share: float) -> Self:
        """With this share of the precision."""
        return replace(self, precision=share * self.precision)

    def complete(self, features: np.ndarray) -> None:  # noqa: B027
        """Fill in any features of their own."""

    def centred(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The predictors less the means, in place."""
        eta -= self.mean
        return eta

    def weighted(self, moves: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The precisions times some moves of the predictors."""
        return moves * self.precision

    def remainder(self, features: np.ndarray, elements: np.ndarray) -> np.ndarray:
        """The remainder for each value of the batch."""
        tile, found = self.tile, np.empty(elements.shape[1])
        for part in slices(len(found), max(_CACHED_ELEMENTS / len(self.centre), 8)):
            own = features[:, part] if features.shape[1] > 1 else features
            eta, dispersion = tile.predictors(own, elements[:, part]), tile.dispersion(own)
            found[part] = tile.response.log_likelihood(eta, dispersion)
            eta = self.centred(eta, dispersion)
            found[part] += np.vecdot(eta, self.weighted(eta, dispersion)) / 2
        return found

    def gradient(self, features: np.ndarray, elements: np.ndarray) -> np.ndarray:
        """The remainder's gradient in the elements."""
        eta, dispersion = self.tile.predictors(features, elements), self.tile.dispersion(features)
        slopes = self.tile.response.slope(eta, dispersion)
        slopes += self.weighted(self.centred(eta, dispersion), dispersion)
        return self.tile.in_elements(features, self.tile.in_columns(slopes))


class LinkObservations(PseudoObservations[Response]):
    """Those of rows with one predictor, whose derivatives are written by hand."""

    @classmethod
    def first(cls, tile: Tile[Response]) -> Self:
        """Fitted to each row's own data."""
        start = tile.response.start()
        return cls(tile, start, start, np.ones(len(start))).fitted(
            start, NO_SPREAD, np.ones((1, len(tile.dispersions[0])))
        )

    def fitted(self, centre: np.ndarray, spread: Spread, dispersion: np.ndarray) -> Self:
        """Match each row's slope and curvature, averaged over a Normal predictor."""
        nodes, response = centre + spread.offsets, self.tile.response
        slope = spread.weights @ response.slope(nodes, dispersion)
        curvature = spread.weights @ response.curvature(nodes, dispersion)
        precision = np.maximum(curvature, np.abs(slope) / (FARTHEST * self.unit) + TINY**0.5)
        return replace(self, centre=centre, mean=centre + slope / precision, precision=precision)

    def advanced(self, eta: np.ndarray, spread: Spread, dispersion: np.ndarray) -> Self:
        """One step of a search for the mode, towards these predictors."""
        move = eta - self.centre
        # A row that moves ever further to the side of its data may go as far as it likes.
        is_safe = self.tile.response.slope(eta[None], dispersion)[0] * move >= 0
        centre = np.where(is_safe, eta, self.centre + np.clip(move, -_LONGEST_STEP, _LONGEST_STEP))
        return self.fitted(centre, spread, dispersion)

    def spread(self, moves: np.ndarray) -> Spread:
        """About each predictor alone."""
        return Spread.along(np.fmin(np.sqrt(np.square(moves).mean(axis=0)), WIDEST_SPREAD * self.unit)[None])

    def constant(self, dispersion: np.ndarray) -> np.ndarray:
        """What the likelihood's `rows` leave out of its total."""
        response, fitting = self.tile.response, self.tile.response.start()[None]
        return response.log_likelihood(fitting, dispersion) - response.rows(fitting, dispersion).sum(axis=1)

    def chunks(self) -> Iterator[tuple[Terms, np.ndarray, np.ndarray]]:
        """The rows as weighted residuals, for the block to reduce."""
        tile, rows = self.tile, np.arange(len(self.centre))
        fixed = Terms(rows, np.full(len(rows), tile.constant), 0 * rows, tile.offset - self.mean)
        yield Terms.joined([tile.terms(), fixed]), self.precision, 0 * rows
