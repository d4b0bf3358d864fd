"""The likelihoods of GLMs, for rows that have been merged where their predictors are equal.

Predictors are arrays of (batch, merged row). `place` gives each observation's merged row.
"""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import scipy

from pymc_conjugate.numerics import LOG_2PI, distinct_rows, gammaln, sigmoid, softplus


class Likelihood(Protocol):
    """A likelihood as a function of its predictors. Most do not read `dispersion`."""

    def log_likelihood(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The sum over the rows, with every constant."""

    def rows(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's log likelihood, up to a constant. The predictors may have more leading axes."""

    def slope(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's derivative."""


class Response(Likelihood, Protocol):
    """One that is written by hand, because that is faster than its formula and merges more rows."""

    def start(self) -> np.ndarray:
        """A finite predictor that nearly fits each row."""

    def curvature(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's second derivative, negated."""


def _log_factorials(counts: np.ndarray) -> float:
    values, repeats = np.unique(counts[counts > 1], return_counts=True)
    return float(gammaln(values + 1) @ repeats) if len(values) else 0.0


def _softplus_sum(eta: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted sum of `log(1 + exp(eta))` over each row of the batch, in few passes since most time goes here."""
    work = np.abs(eta)
    found = (np.vecdot(work, weights) + np.vecdot(eta, weights)) / 2
    np.exp(np.negative(work, out=work), out=work)
    return found + np.vecdot(np.log1p(work, out=work), weights)


def _logistic_density(eta: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(eta))
    return small / np.square(1 + small)


class _Trials:
    """Successes and failures, which add up over merged rows."""

    def __init__(self, place: np.ndarray, successes: np.ndarray, trials: np.ndarray) -> None:
        self._successes, self._trials = np.bincount(place, successes), np.bincount(place, trials)
        self._failures = self._trials - self._successes
        self._constant = _log_factorials(trials) - _log_factorials(successes) - _log_factorials(trials - successes)

    def start(self) -> np.ndarray:
        """The empirical logit."""
        return np.log((self._successes + 0.5) / (self._failures + 0.5))


class Logit(_Trials):
    """Binomial counts whose probability is `1 / (1 + exp(-eta))`."""

    def log_likelihood(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The sum over the rows."""
        return self._constant + eta @ self._successes - _softplus_sum(eta, self._trials)

    def rows(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's log likelihood, up to a constant."""
        return eta * self._successes - self._trials * softplus(eta)

    def slope(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's derivative."""
        return self._successes - self._trials * sigmoid(eta)

    def curvature(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's second derivative, negated."""
        return self._trials * _logistic_density(eta)


class Probit(_Trials):
    """Binomial counts whose probability is the standard Normal's distribution function at `eta`."""

    def __init__(self, place: np.ndarray, successes: np.ndarray, trials: np.ndarray) -> None:
        super().__init__(place, successes, trials)
        # The function is slow, so a row's rarer outcome is evaluated only where it occurred.
        self._sign = np.where(self._successes >= self._failures, 1.0, -1.0)
        self._common, rare = np.maximum(self._successes, self._failures), np.minimum(self._successes, self._failures)
        self._mixed = np.flatnonzero(rare)
        self._rare = rare[self._mixed]

    def start(self) -> np.ndarray:
        """The empirical probit."""
        return scipy.special.ndtri((self._successes + 0.5) / (self._trials + 1))

    def log_likelihood(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The sum over the rows."""
        x = eta * self._sign
        return self._constant + _log_ndtr(x) @ self._common + _log_ndtr(-x[:, self._mixed]) @ self._rare

    def rows(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's log likelihood, up to a constant."""
        x = eta * self._sign
        found = self._common * _log_ndtr(x)
        found[..., self._mixed] += self._rare * _log_ndtr(-x[..., self._mixed])
        return found

    def slope(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's derivative."""
        x = eta * self._sign
        found = self._common * _mills(x)
        found[:, self._mixed] -= self._rare * _mills(-x[:, self._mixed])
        return found * self._sign

    def curvature(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's second derivative, negated."""
        up, down = _mills(eta), _mills(-eta)
        return self._successes * up * (up + eta) + self._failures * down * (down - eta)


def _log_ndtr(x: np.ndarray) -> np.ndarray:
    return np.log(scipy.special.ndtr(x)) if x.min(initial=0) > -30 else scipy.special.log_ndtr(x)


def _mills(x: np.ndarray) -> np.ndarray:
    """The derivative of `_log_ndtr`."""
    return math.exp(-LOG_2PI / 2) * 2 / scipy.special.erfcx(x * -math.sqrt(0.5))


class Cloglog(_Trials):
    """Binomial counts whose probability is `1 - exp(-exp(eta))`."""

    def start(self) -> np.ndarray:
        """The link of the empirical probability."""
        return np.log(-np.log((self._failures + 0.5) / (self._trials + 1)))

    @staticmethod
    def _hazard(eta: np.ndarray) -> np.ndarray:
        # Past these bounds an outcome is certain or impossible to every digit.
        return np.exp(np.clip(eta, -700, 600))

    def log_likelihood(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The sum over the rows."""
        return self._constant + self.rows(eta, dispersion).sum(axis=1)

    def rows(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's log likelihood, up to a constant."""
        hazard = self._hazard(eta)
        return np.log(-np.expm1(-hazard)) * self._successes - hazard * self._failures

    def slope(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's derivative."""
        hazard = self._hazard(eta)
        return hazard * (self._successes / np.expm1(hazard) - self._failures)

    def curvature(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's second derivative, negated."""
        hazard = self._hazard(eta)
        ratio = hazard / np.expm1(hazard)
        return self._successes * ratio * (ratio + hazard - 1) + self._failures * hazard


class Poisson:
    """Counts whose mean is `exp(eta + log_share)`, where the shares of a merged row sum to one."""

    def __init__(self, place: np.ndarray, counts: np.ndarray, log_share: np.ndarray) -> None:
        self._totals = np.bincount(place, counts)
        self._constant = float(counts @ log_share) - _log_factorials(counts)

    def start(self) -> np.ndarray:
        """Nearly the log of the count."""
        return np.log(self._totals + 0.3)

    def log_likelihood(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The sum over the rows."""
        return self._constant + eta @ self._totals - np.exp(eta).sum(axis=1)

    def rows(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's log likelihood, up to a constant."""
        return eta * self._totals - np.exp(eta)

    def slope(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's derivative."""
        return self._totals - np.exp(eta)

    def curvature(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's second derivative, negated."""
        return np.exp(eta)


class NegativeBinomial:
    """Counts whose mean is `exp(eta)`. `kind` gives each observation's column of the dispersions, PyMC's `alpha`."""

    def __init__(self, place: np.ndarray, counts: np.ndarray, kind: np.ndarray) -> None:
        self._totals, self._sizes = np.bincount(place, counts), np.bincount(place).astype(float)
        self._kind = kind[distinct_rows(place)[0]] if kind.any() else kind[:1]
        first, pair = distinct_rows(counts, kind)
        self._pairs = counts[first], kind[first], np.bincount(pair).astype(float)

    def start(self) -> np.ndarray:
        """Nearly the log of the mean count."""
        return np.log((self._totals + 0.3) / self._sizes)

    def _as_logit(self, eta: np.ndarray, dispersion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logit and the number of trials of the binomial with the same kernel."""
        return eta - np.log(dispersion)[:, self._kind], self._totals + self._sizes * dispersion[:, self._kind]

    def log_likelihood(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The sum over the rows."""
        (counts, kind, repeats), (logit, trials) = self._pairs, self._as_logit(eta, dispersion)
        # Neither a difference of log-gammas nor `_softplus_sum` keeps its digits as the dispersion grows.
        normaliser = (
            scipy.special.betaln(dispersion[:, kind], counts + 1) + np.log(dispersion[:, kind] + counts)
        ) @ repeats
        return logit @ self._totals - np.vecdot(softplus(logit), trials) - normaliser

    def rows(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's log likelihood, up to a constant."""
        logit, trials = self._as_logit(eta, dispersion)
        return logit * self._totals - trials * softplus(logit)

    def slope(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's derivative."""
        logit, trials = self._as_logit(eta, dispersion)
        return self._totals - trials * sigmoid(logit)

    def curvature(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's second derivative, negated."""
        logit, trials = self._as_logit(eta, dispersion)
        return trials * _logistic_density(logit)


class Student:
    """Student-t rows, whose predictor is the mean less the observation. These alone are not log-concave.

    `place` gives each observation's merged row, and `kind` its column among the scales, which are followed in the
    dispersions by as many degrees of freedom.
    """

    def __init__(self, place: np.ndarray, kind: np.ndarray) -> None:
        self.repeats, self._kind_sizes = np.bincount(place).astype(float), np.bincount(kind).astype(float)
        self._kind = kind[distinct_rows(place)[0]] if kind.any() else kind[:1]

    def start(self) -> np.ndarray:
        """The predictor that fits each row."""
        return np.zeros(len(self.repeats))

    def reach(self, dispersion: np.ndarray) -> np.ndarray:
        """The predictor beyond which a row's likelihood is log-convex."""
        scale, nu = self._by_row(dispersion)
        return scale * np.sqrt(nu)

    def scale(self, dispersion: np.ndarray) -> np.ndarray:
        """Each row's scale."""
        return self._by_row(dispersion)[0]

    def _by_row(self, dispersion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return dispersion[:, self._kind], dispersion[:, self._kind + len(self._kind_sizes)]

    def log_likelihood(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The sum over the rows."""
        scale, nu = dispersion[:, : len(self._kind_sizes)], dispersion[:, len(self._kind_sizes) :]
        # A difference of log-gammas would lose its digits as the degrees of freedom grow.
        normaliser = (scipy.special.betaln(nu / 2, 0.5) + np.log(nu) / 2 + np.log(scale)) @ self._kind_sizes
        work = eta * (1 / self.reach(dispersion))
        np.log1p(np.square(work, out=work), out=work)
        powers = (self._by_row(dispersion)[1] + 1) / 2
        if len(self._kind) == 1:
            return -powers[:, 0] * (work @ self.repeats) - normaliser
        return -(powers * work) @ self.repeats - normaliser

    def weight(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The precision of the Gaussian about zero that touches each row's likelihood from below."""
        scale, nu = self._by_row(dispersion)
        return (nu + 1) * self.repeats / (np.square(eta) + nu * np.square(scale))

    def rows(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's log likelihood, up to a constant."""
        powers = (self._by_row(dispersion)[1] + 1) / 2 * self.repeats
        return -powers * np.log1p(np.square(eta / self.reach(dispersion)))

    def slope(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's derivative."""
        return -eta * self.weight(eta, dispersion)

    def curvature(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's second derivative, negated."""
        squares = np.square(eta / self.reach(dispersion))
        return self.weight(eta, dispersion) * (1 - squares) / (1 + squares)


BINOMIAL_LINKS: dict[str, Callable[..., Response]] = {"logit": Logit, "probit": Probit, "cloglog": Cloglog}
