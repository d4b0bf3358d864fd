"""A heavy-tailed mixture fitted to a log density by adaptive importance sampling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pymc_conjugate.engines.modes import LogDensity, Mode
from pymc_conjugate.numerics import logsumexp

# Components that follow the bulk, and wide copies of them that keep the weights bounded in the tails.
_BULK_DEGREES, _WIDE_DEGREES = 15.0, 3.0
_WIDE_SHARE, _WIDE_STRETCH = 0.05, 1.8
_GOOD_ENOUGH = 0.85
_MOST_ROUNDS = 8
_MOST_SPLITS = 6


@dataclass(frozen=True)
class Mixture:
    """Multivariate Student-t components, each with a root of its scale matrix."""

    weights: np.ndarray
    means: np.ndarray
    roots: np.ndarray
    degrees: np.ndarray

    @cached_property
    def _whitener(self) -> tuple[np.ndarray, np.ndarray]:
        size = self.means.shape[1]
        constants = [
            math.lgamma((nu + size) / 2) - math.lgamma(nu / 2) - size / 2 * math.log(nu * math.pi)
            for nu in self.degrees
        ]
        return np.linalg.inv(self.roots), np.log(self.weights) + constants - np.linalg.slogdet(self.roots)[1]

    def components(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each component's weighted log density and squared distance, as (component, point)."""
        (inverse, constants), degrees = self._whitener, self.degrees[:, None]
        distances = np.square(inverse @ (points.T - self.means[:, :, None])).sum(axis=1)
        return constants[:, None] - (degrees + points.shape[1]) / 2 * np.log1p(distances / degrees), distances

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The log density at points given as (batch, dimension)."""
        return logsumexp(self.components(points)[0], axis=0)

    def draw(self, rng: np.random.Generator, size: int) -> np.ndarray:
        """Independent points."""
        which = rng.choice(len(self.weights), size, p=self.weights / self.weights.sum())
        degrees = self.degrees[which]
        white = rng.standard_normal((size, self.means.shape[1])) * np.sqrt(degrees / rng.chisquare(degrees))[:, None]
        return self.means[which] + np.einsum("nij,nj->ni", self.roots[which], white)

    def widened(self, share: float = _WIDE_SHARE) -> Self:
        """With a wide copy of each component. Light components get more than their share, so none is forgotten."""
        count = len(self.weights)
        return type(self)(
            np.concatenate([(1 - share) * self.weights, share * (self.weights + 1 / count) / 2]),
            np.tile(self.means, (2, 1)),
            np.concatenate([self.roots, _WIDE_STRETCH * self.roots]),
            np.concatenate([self.degrees, np.full(count, _WIDE_DEGREES)]),
        )

    def refitted(self, points: np.ndarray, weights: np.ndarray) -> Self:
        """One step of expectation-maximisation on points whose weights sum to their effective number."""
        size, (log_parts, distances), degrees = points.shape[1], self.components(points), self.degrees[:, None]
        shares = np.exp(log_parts - logsumexp(log_parts, axis=0)) * weights
        counts, pull = shares.sum(axis=1), shares * (degrees + size) / (degrees + distances)
        # A few imagined points at the present fit keep components with little weight from collapsing.
        anchor = size + 2.0
        offsets = points.T - self.means[:, :, None]
        shift = (offsets @ pull[:, :, None]) / (pull.sum(axis=1) + anchor)[:, None, None]
        white = self._whitener[0] @ (offsets - shift)
        scatter = ((white * pull[:, None]) @ white.mT + anchor * np.eye(size)) / (counts + anchor)[:, None, None]
        mass = (counts + 0.1) / (counts + 0.1).sum()
        return type(self)(mass, self.means + shift[..., 0], self.roots @ np.linalg.cholesky(scatter), self.degrees)

    def split(self, points: np.ndarray, log_weights: np.ndarray) -> Self:
        """With one more component, halfway from the nearest one to where the proposal falls shortest."""
        shortfall = np.exp(2 * (log_weights - log_weights.max()))
        log_parts, _ = self.components(points)
        nearest = log_parts.argmax(axis=0)
        parent = np.bincount(nearest, shortfall, len(self.weights)).argmax()
        white = (points[nearest == parent] - self.means[parent]) @ self._whitener[0][parent].T
        shortfall = shortfall[nearest == parent] / shortfall[nearest == parent].sum()
        axis = np.linalg.eigh((white.T * shortfall) @ white)[1][:, -1]
        step = self.roots[parent] @ axis * (1.0 if shortfall @ (white @ axis) > 0 else -1.0)
        weights = np.append(self.weights, 0.3 * self.weights[parent])
        weights[parent] *= 0.7
        return type(self)(
            weights,
            np.concatenate([self.means, [self.means[parent] + step]]),
            np.concatenate([self.roots, self.roots[[parent]]]),
            np.append(self.degrees, _BULK_DEGREES),
        )


def efficiency(log_weights: np.ndarray) -> float:
    """The effective share of points with these importance weights."""
    return float(np.exp(2 * logsumexp(log_weights) - logsumexp(2 * log_weights)) / len(log_weights))


def _tempered_weights(log_weights: np.ndarray, least: float) -> np.ndarray:
    """Weights that sum to their effective number, flattened until that is at least `least`."""
    while efficiency(log_weights) * len(log_weights) < min(least, np.isfinite(log_weights).sum() / 2):
        log_weights = 0.7 * log_weights
    return np.exp(log_weights - logsumexp(log_weights)) * efficiency(log_weights) * len(log_weights)


@dataclass(frozen=True)
class Proposal:
    """A fitted mixture, and the weighted points that it was fitted to."""

    mixture: Mixture
    points: np.ndarray
    log_weights: np.ndarray
    efficiency: float

    def starts(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Points from nearly the target itself."""
        return self.points[
            rng.choice(len(self.points), count, p=np.exp(self.log_weights - logsumexp(self.log_weights)))
        ]


def fit_proposal(log_density: LogDensity, modes: Sequence[Mode], per_round: int, rng: np.random.Generator) -> Proposal:
    """Start with a component at each mode, then refit and add components until the weights are nearly even."""
    masses = np.array([mode.log_mass for mode in modes])
    shares = np.exp(masses - logsumexp(masses)) + 0.05 / len(modes)
    means, roots = np.array([mode.point for mode in modes]), np.array([mode.root for mode in modes])
    bulk = Mixture(shares / shares.sum(), means, roots, np.full(len(modes), _BULK_DEGREES))
    size, points, targets, used, history = means.shape[1], np.zeros((0, means.shape[1])), np.zeros(0), [], [0.0]
    for _ in range(_MOST_ROUNDS):
        used.append(bulk.widened(0.3))
        fresh = used[-1].draw(rng, per_round)
        points, targets = np.concatenate([points, fresh]), np.concatenate([targets, log_density(fresh)])
        targets[np.isnan(targets)] = -np.inf
        # Weighing every point against all proposals so far lets each round reuse the earlier ones.
        log_weights = targets - logsumexp(np.array([mixture.log_density(points) for mixture in used]), axis=0)
        if not np.isfinite(log_weights).any():
            break
        weights = _tempered_weights(log_weights, 10 * size)
        for attempt in range(3):
            if (
                attempt
                and len(bulk.weights) < len(modes) + _MOST_SPLITS
                and weights.sum() > (30 + 4 * size**2) * len(bulk.weights)
            ):
                bulk = bulk.split(points, (log_weights + targets - bulk.widened().log_density(points)) / 2)
            elif attempt:
                break
            for _ in range(8 if attempt else 3):
                bulk = bulk.refitted(points, weights)
            ratios = targets - bulk.widened().log_density(points)
            expected = float(
                np.exp(2 * logsumexp(log_weights) - logsumexp(log_weights + ratios)) * len(used) / len(points)
            )
            if expected > _GOOD_ENOUGH:
                break
        history.append(expected)
        is_trusted = efficiency(log_weights) > 0.3 or len(history) > 2
        if is_trusted and (expected > _GOOD_ENOUGH or (expected > 0.5 and expected < history[-2] + 0.03)):
            break
    return Proposal(bulk.widened(), points, log_weights, min(history[-1], 1.0))
