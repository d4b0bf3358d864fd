"""A marginal transport map (Parno and Marzouk 2018) that makes each white coordinate follow its posterior's skewness.

A weakly informed effect is only slightly skewed, but hundreds of them add up to very uneven importance weights. Any
increasing map of each coordinate leaves the sampler exact, because its slope enters the weights.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import scipy

from pymc_conjugate.engines.laplace.block import LaplaceConditional
from pymc_conjugate.mcmc.modes import Mode
from pymc_conjugate.mcmc.proposal import Proposal
from pymc_conjugate.mcmc.warp import Warp

# A map is like a cubic within this many standard deviations, and straight beyond.
_KNEE = 2.5
_STRAIGHT = np.array([0.0, 1.0, 0.0, 0.0])
# In standard deviations of the hyperparameters: where maps are fitted, and how far they are extrapolated.
ARM, _REACH = 2.0, 4.0
# A warp has drawn the tails in, so going further would mostly magnify the fit's noise.
_WARPED_REACH = 2.5
_NODES, _DRAWS = 32, 1000
# Each step measures the score afresh, so the later ones average out its noise.
_GAINS = (1.0, 1.0, 1.0, 0.6, 0.4, 0.3)
# The summed squared change of the maps at which a fit stops.
_SETTLED = 0.03


class Maps(NamedTuple):
    """Take each `v` to `shift + scale v + skew s + taper v / s`, where `s = hypot(v, knee)`.

    Arrays are (coordinate, batch).
    """

    shift: np.ndarray
    scale: np.ndarray
    skew: np.ndarray
    taper: np.ndarray

    def _parts(self, reference: np.ndarray) -> tuple[np.ndarray, ...]:
        """The mapped values and the slopes, then `1 / s` and `taper / s`."""
        length = np.square(reference)
        length += _KNEE**2
        inverse = 1 / np.sqrt(length, out=length)
        taper = self.taper * inverse
        slope = self.scale + (self.skew * reference + _KNEE**2 * taper * inverse) * inverse
        return self.shift + (self.scale + taper) * reference + self.skew * length, slope, inverse, taper

    def __call__(self, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mapped coordinates, and the slopes there."""
        mapped, slope, *_ = self._parts(reference)
        return mapped, slope

    def pulled_back(self, gradient: Callable[[np.ndarray], np.ndarray], reference: np.ndarray) -> np.ndarray:
        """The log weight's gradient in the reference coordinates, from the remainder's in the mapped ones."""
        mapped, slope, inverse, taper = self._parts(reference)
        curvature = (self.skew - 3 * reference * taper * inverse) * np.square(_KNEE * inverse) * inverse
        return (gradient(mapped) - mapped) * slope + curvature / slope + reference


class Transport(NamedTuple):
    """Maps that follow the hyperparameters.

    Attributes
    ----------
    coefficients
        As (4, coordinate, term). The terms are 1, then the hyperparameters' scores along the axes of `mode`, then
        their squares.
    warp
        If there is one, `mode` describes its scores rather than the hyperparameters themselves.
    """

    coefficients: np.ndarray
    mode: Mode
    warp: Warp | None = None

    def _scores(self, points: np.ndarray) -> np.ndarray:
        warped = self.warp.scores(points)[0] if self.warp else points
        return np.linalg.solve(self.mode.root, (warped - self.mode.point).T)

    def reaches(self, points: np.ndarray) -> bool:
        """Whether the maps still follow the hyperparameters at all of these points."""
        return bool(np.all(np.abs(self._scores(points)) < _REACH))

    def at(self, points: np.ndarray) -> Maps:
        """The maps for a batch of hyperparameters."""
        reach = _WARPED_REACH if self.warp else _REACH
        scores = np.fmin(np.fmax(self._scores(points), -reach), reach)
        terms = np.concatenate([np.ones((1, len(points))), scores, scores**2])
        coefficients = self.coefficients.reshape(-1, len(terms)) @ terms
        return Maps(*_increasing(coefficients.reshape(4, -1, len(points))))


def _increasing(coefficients: np.ndarray) -> np.ndarray:
    """Limit the coefficients, in place, so that a map's slope is everywhere a tenth of its scale or more."""
    _, scale, skew, taper = coefficients
    np.maximum(scale, 0.2, out=scale)
    np.minimum(np.maximum(skew, -0.85 * scale, out=skew), 0.85 * scale, out=skew)
    np.maximum(taper, -0.5 * _KNEE * scale, out=taper)
    return coefficients


class _Fit:
    """Makes the posterior's score in the reference coordinates that of a standard Normal, by least squares.

    Every coordinate visits the same nodes, in an order of its own, so that one small matrix serves them all.
    """

    def __init__(self) -> None:
        quantiles = scipy.special.ndtri((np.arange(_NODES) + 0.5) / _NODES)
        # Any excess of variance would add up over the effects, and shift the coefficients that they share.
        self._nodes = v = quantiles / quantiles.std()
        s, zero = np.hypot(v, _KNEE), 0 * v
        self._values = np.array([zero + 1, v, s, v / s])
        self._slopes = np.array([zero, zero + 1, v / s, _KNEE**2 / s**3])
        self._curvatures = np.array([zero, zero, _KNEE**2 / s**3, -3 * _KNEE**2 * v / s**5])
        # From the score's miss to the move of each node that cures it, if the posterior is nearly standard Normal.
        self._solver = np.linalg.pinv(self._values + v * self._slopes - self._curvatures) @ self._values
        self._projector = np.linalg.pinv(self._values)

    def improved(self, start: np.ndarray, conditional: LaplaceConditional, rng: np.random.Generator) -> np.ndarray:
        """Better coefficients as (4, coordinate), or the same if the steps run away."""
        coefficients, changes = start, []
        for gain in _GAINS:
            mapped, slope, curvature = (coefficients.T @ x for x in (self._values, self._slopes, self._curvatures))
            order = rng.permuted(np.arange(mapped.size).reshape(mapped.shape), axis=1)
            gradient = np.empty(mapped.shape)
            gradient.put(order, conditional.gradient(conditional.coloured(mapped.take(order))))
            miss = (gradient - mapped) * slope + curvature / slope + self._nodes
            # Beside a steep wall the score is too large to be followed in full.
            moves = np.nan_to_num(miss).clip(-3, 3) @ self._solver
            coefficients = _increasing(coefficients + (gain * moves * slope @ self._projector).T)
            changes.append(np.square(moves).sum() / _NODES)
            if gain**2 * changes[-1] < _SETTLED:
                break
        return coefficients if changes[-1] <= changes[0] else start


def fit_transport(
    condition: Callable[[np.ndarray], LaplaceConditional],
    size: int,
    mode: Mode,
    rng: np.random.Generator,
    warp: Warp | None = None,
) -> Transport:
    """A map of `size` coordinates for hyperparameters near their mode. `condition` gives the block at one point."""
    fit, (common,) = _Fit(), rng.spawn(1)

    # Common random numbers: noise that changed with the hyperparameters would tie them to the block's coordinates.
    def fitted(start: np.ndarray, offset: np.ndarray | float) -> np.ndarray:
        with np.errstate(all="ignore"):
            point = mode.point + offset
            return fit.improved(start, condition(warp.values(point[None])[0] if warp else point), deepcopy(common))

    first = np.tile(_STRAIGHT[:, None], size)
    centre = fitted(first, 0)
    linear, square = [], []
    for arm in ARM * mode.root.T:
        up, down = fitted(first, arm), fitted(first, -arm)
        linear.append((up - down) / (2 * ARM))
        square.append(((up + down) / 2 - centre) / ARM**2)
    return Transport(np.stack([centre, *linear, *square], axis=-1), mode, warp)


def fit_to_proposal(
    condition: Callable[[np.ndarray], LaplaceConditional], size: int, proposal: Proposal, rng: np.random.Generator
) -> Transport:
    """A map for all of the hyperparameters' posterior, which may have a plateau that the mode's curvature hides."""
    if not (warp := proposal.bulk.warp):
        return fit_transport(condition, size, proposal.modes[0], rng)
    scores = warp.scores(proposal.starts(rng, _DRAWS))[0]
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(scores.T)))
    root = axes * np.sqrt(np.maximum(variances, 1e-12)) @ axes.T
    return fit_transport(condition, size, Mode(scores.mean(axis=0), 0.0, root), rng, warp)
