"""Exact draws of the variables that turn other distributions into Normal ones, for whole arrays at once."""

import math

import numpy as np
import scipy

# Where the two series for the Polya-Gamma density meet; Devroye (2009) found this the best place.
_JOIN = 0.64


def inverse_gaussian(rng: np.random.Generator, mean: np.ndarray) -> np.ndarray:
    """Inverse Gaussian draws with shape 1. NumPy's own lose all their digits where the mean is large."""
    half = mean * np.square(rng.standard_normal(mean.shape)) / 2
    ratio = 1 + half + np.sqrt(half) * np.sqrt(half + 2)
    return np.where(rng.random(mean.shape) * (1 + ratio) <= ratio, mean / ratio, mean * ratio)


def normal_tail(rng: np.random.Generator, least: np.ndarray) -> np.ndarray:
    """Standard Normal draws above a bound, however far out it lies."""
    special = scipy.special
    draws = -special.ndtri_exp(special.log_ndtr(-least) - rng.standard_exponential(least.shape))
    return np.maximum(draws, least)


def polya_gamma(rng: np.random.Generator, counts: np.ndarray, tilt: np.ndarray) -> np.ndarray:
    """PG(count, tilt) draws for positive whole counts, as sums of PG(1, tilt); Polson, Scott and Windle (2013)."""
    owners = np.repeat(np.arange(tilt.size), np.broadcast_to(counts, tilt.shape).ravel().astype(int))
    half = np.abs(tilt.ravel()[owners]) / 2
    found, pending = np.full(len(half), np.nan), np.flatnonzero(np.isfinite(half))
    while len(pending):
        proposed, is_kept = _proposed_jacobi(rng, half[pending])
        found[pending[is_kept]] = proposed[is_kept] / 4
        pending = pending[~is_kept]
    return np.bincount(owners, found, tilt.size).reshape(tilt.shape)


def _proposed_jacobi(rng: np.random.Generator, half: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Proposals for the tilted Jacobi distribution from the first term of its series, and which are accepted."""
    rate, is_steep = math.pi**2 / 8 + half**2 / 2, half > 1 / _JOIN
    # Left of the join the envelope is a whole inverse Gaussian if the tilt is steep, else an untilted piece of one.
    left_mass = np.where(is_steep, 2 * np.exp(-half), 2 * math.erfc((2 * _JOIN) ** -0.5))
    log_odds = np.where(is_steep, math.log(2) - half, np.log(left_mass)) + rate * _JOIN - np.log(math.pi / 2 / rate)
    is_left = rng.logistic(size=len(half)) < log_odds
    x = _JOIN + rng.standard_exponential(len(half)) / rate
    steep, gentle = np.flatnonzero(is_left & is_steep), np.flatnonzero(is_left & ~is_steep)
    x[steep] = inverse_gaussian(rng, 1 / half[steep])
    x[gentle] = scipy.special.ndtri((1 - rng.random(len(gentle))) * math.erfc((2 * _JOIN) ** -0.5) / 2) ** -2.0
    # Later terms of the series over the first; the fourth is below 1e-15.
    decay = np.exp(-np.where(is_left, 4 / x, math.pi**2 * x))
    cube = decay * decay * decay
    chance = 1 - 3 * decay + 5 * cube - 7 * cube * cube
    chance[steep] *= x[steep] < _JOIN
    chance[gentle] *= np.exp(-np.square(half[gentle]) * x[gentle] / 2)
    return x, rng.random(len(half)) < chance
