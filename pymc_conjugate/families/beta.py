"""The Beta family, and the children that count successes and failures."""

from collections.abc import Callable
from typing import Self

import numpy as np
import scipy

from pymc_conjugate.families.base import Arrays, Family, positive
from pymc_conjugate.numerics import EPSILON, TINY, gammaln


class Beta(Family):
    """Natural parameters `alpha` and `beta`."""

    name = "Beta"

    def params(self) -> dict[str, np.ndarray]:
        return dict(zip(("alpha", "beta"), self.natural, strict=True))

    def log_normaliser(self) -> np.ndarray:
        alpha, beta = map(positive, self.natural)
        return gammaln(alpha) + gammaln(beta) - gammaln(alpha + beta)

    def expected_statistics(self) -> Arrays:
        alpha, beta = self.natural
        both = scipy.special.digamma(alpha + beta)
        return scipy.special.digamma(alpha) - both, scipy.special.digamma(beta) - both

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        alpha, beta = self.natural
        draws = rng.beta(alpha, beta, shape)
        return np.clip(draws, TINY, 1 - EPSILON / 2, out=draws)

    def tempered(self) -> Self:
        return self.plus((np.array(2.0), np.array(2.0)))

    @staticmethod
    def statistics(x: np.ndarray) -> Arrays:
        return np.log(x), np.log1p(-x)

    @staticmethod
    def log_base(x: np.ndarray) -> np.ndarray:
        return -np.log(x) - np.log1p(-x)


def _log_choose(successes: np.ndarray, failures: np.ndarray) -> np.ndarray:
    return gammaln(successes + failures + 1) - gammaln(successes + 1) - gammaln(failures + 1)


PROBABILITY_CHILDREN: dict[str, Callable[..., tuple]] = {
    "Bernoulli": lambda y: (y, 1 - y, 0.0),
    "Binomial": lambda y, n: (y, n - y, _log_choose(y, n - y)),
    "NegativeBinomial": lambda y, n: (n, y, _log_choose(y, n - 1)),
    "Geometric": lambda y: (1.0, y - 1, 0.0),
}
"""From a child's value and other parameters to `(a, b, c)`, where its log density is `a log p + b log(1 - p) + c`."""
