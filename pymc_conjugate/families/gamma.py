"""The Gamma and InverseGamma families, and the children that have a rate."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import scipy

from pymc_conjugate.families.base import Arrays, Family, log_gamma_draws, positive
from pymc_conjugate.numerics import LOG_2PI, gammaln

# Keeps draws, their reciprocals and their square roots finite and nonzero.
_LOG_LIMIT = 700.0


class Gamma(Family):
    """Natural parameters `alpha` and `beta`, the shape and rate of `x ** sign`."""

    name = "Gamma"
    sign = 1

    def params(self) -> dict[str, np.ndarray]:
        return dict(zip(("alpha", "beta"), self.natural, strict=True))

    def log_normaliser(self) -> np.ndarray:
        alpha, beta = map(positive, self.natural)
        return gammaln(alpha) - alpha * np.log(beta)

    def expected_statistics(self) -> Arrays:
        alpha, beta = self.natural
        return scipy.special.digamma(alpha) - np.log(beta), -alpha / beta

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        alpha, beta = self.natural
        return np.exp(self.sign * np.clip(log_gamma_draws(rng, alpha, shape) - np.log(beta), -_LOG_LIMIT, _LOG_LIMIT))

    def tempered(self) -> Self:
        return self.plus((np.array(2.0), np.array(0.0)))

    @staticmethod
    def statistics(x: np.ndarray) -> Arrays:
        return np.log(x), -x

    @staticmethod
    def log_base(x: np.ndarray) -> np.ndarray:
        return -np.log(x)


class InverseGamma(Gamma):
    """The reciprocal of a Gamma variable."""

    name = "InverseGamma"
    sign = -1

    @staticmethod
    def statistics(x: np.ndarray) -> Arrays:
        return -np.log(x), -1 / x


class RateChild(NamedTuple):
    """A distribution whose log density is `a log t - b t + c`, where the rate `t` is one parameter to some power.

    Attributes
    ----------
    slot
        That parameter, as the graph holds it.
    power
        From the other parameters to the power.
    terms
        From the value and the other parameters to `(a, b, c)`.
    spellings
        What users call the rate and its reciprocal, and how they write them.
    """

    slot: str
    power: Callable[..., float | np.ndarray]
    terms: Callable[..., tuple]
    spellings: tuple[str, str]


def _half_normal(y: np.ndarray, loc: np.ndarray) -> tuple:
    return 0.5, 0.5 * (y - loc) * np.abs(y - loc), math.log(2) - LOG_2PI / 2


def _weibull(y: np.ndarray, alpha: np.ndarray) -> tuple:
    return 1.0, y**alpha, np.log(alpha) + np.where(alpha == 1, 0.0, (alpha - 1) * np.log(y))


def _gamma(y: np.ndarray, alpha: np.ndarray) -> tuple:
    return alpha, y, np.where(alpha == 1, 0.0, (alpha - 1) * np.log(y)) - gammaln(alpha)


_PRECISION = ("precision (tau=)", "variance (sigma=sqrt(x))")

RATE_CHILDREN = {
    "Poisson": RateChild("mu", lambda: 1, lambda y: (y, 1.0, -gammaln(y + 1)), ("rate (mu=)", "inverse rate (mu=1/x)")),
    "Exponential": RateChild("scale", lambda: -1, lambda y: (1.0, y, 0.0), ("rate (lam=)", "scale (scale=)")),
    "Gamma": RateChild("scale", lambda alpha: -1, _gamma, ("rate (beta=)", "scale (beta=1/x)")),
    "InverseGamma": RateChild(
        "beta",
        lambda alpha: 1,
        lambda y, alpha: (alpha, 1 / y, -(alpha + 1) * np.log(y) - gammaln(alpha)),
        ("scale (beta=)", "inverse scale (beta=1/x)"),
    ),
    "Normal": RateChild("sigma", lambda mu: -2, lambda y, mu: (0.5, 0.5 * (y - mu) ** 2, -LOG_2PI / 2), _PRECISION),
    "HalfNormal": RateChild("sigma", lambda loc: -2, _half_normal, _PRECISION),
    "LogNormal": RateChild(
        "sigma", lambda mu: -2, lambda y, mu: (0.5, 0.5 * (np.log(y) - mu) ** 2, -np.log(y) - LOG_2PI / 2), _PRECISION
    ),
    "Laplace": RateChild(
        "b", lambda mu: -1, lambda y, mu: (1.0, np.abs(y - mu), -math.log(2)), ("rate (b=1/x)", "scale (b=)")
    ),
    "Pareto": RateChild(
        "alpha",
        lambda m: 1,
        lambda y, m: (1.0, np.log(y / m), -np.log(y)),
        ("shape (alpha=)", "inverse shape (alpha=1/x)"),
    ),
    "Weibull": RateChild(
        "beta", lambda alpha: -alpha, _weibull, ("rate (beta=x**(-1/alpha))", "inverse rate (beta=x**(1/alpha))")
    ),
}
