"""What follows from the posterior of a Beta, Gamma, InverseGamma, Dirichlet or Wishart latent: children and powers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy
from pytensor.graph.basic import Variable

from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.families.base import Family
from pymc_conjugate.families.gamma import RATE_CHILDREN, Gamma
from pymc_conjugate.families.messages import Child
from pymc_conjugate.graph.links import BlockedLinkError, power_link
from pymc_conjugate.graph.model import Factor, ModelGraph
from pymc_conjugate.graph.new_data import with_trials
from pymc_conjugate.planning.scalar_links import link_child
from pymc_conjugate.results.distributions import BetaNegativeBinomial, Exponentiated, Finite, HalfStudentT, Mirrored
from pymc_conjugate.results.family_marginals import rest_of
from pymc_conjugate.results.vector_distributions import DirichletMultinomial, MultivariateT


def _negative_binomial(a: np.ndarray, b: np.ndarray, n: np.ndarray) -> Any:
    return BetaNegativeBinomial(n, a, b) if np.any(n % 1) else scipy.stats.betanbinom(n, a, b)


# From the two parameters of the child's probability (a Beta) or rate (a Gamma), and its other parameters.
PREDICTIVES: dict[str, Callable[..., Any]] = {
    "Bernoulli": lambda a, b: scipy.stats.bernoulli(a / (a + b)),
    "Binomial": lambda a, b, n: scipy.stats.betabinom(n, a, b),
    "NegativeBinomial": _negative_binomial,
    "Geometric": lambda a, b: scipy.stats.betanbinom(1, a, b, loc=1),
    "Poisson": lambda a, b: scipy.stats.nbinom(a, 1 / (1 + 1 / b)),
    "Exponential": lambda a, b: scipy.stats.lomax(a, scale=b),
    "Gamma": lambda a, b, alpha: scipy.stats.betaprime(alpha, a, scale=b),
    "InverseGamma": lambda a, b, alpha: scipy.stats.betaprime(a, alpha, scale=1 / b),
    "Normal": lambda a, b, mu: scipy.stats.t(2 * a, mu, np.sqrt(b / a)),
    "HalfNormal": lambda a, b, loc: HalfStudentT(2 * a, np.sqrt(b / a)),
    "LogNormal": lambda a, b, mu: Exponentiated(scipy.stats.t(2 * a, mu, np.sqrt(b / a))),
    "Laplace": lambda a, b, mu: Mirrored(scipy.stats.lomax(a, scale=b), mu),
    "Pareto": lambda a, b, m: Exponentiated(scipy.stats.lomax(a, np.log(m), b)),
    "Weibull": lambda a, b, alpha: scipy.stats.burr12(alpha, a, scale=b ** (1 / alpha)),
}


def shaped(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`x` broadcast to a shape, which may lack leading axes that `x` was only padded with."""
    return np.broadcast_to(x.reshape(x.shape[max(x.ndim - len(shape), 0) :]), shape)


def linked_rows(graph: ModelGraph, name: str, family: Family, factor: Factor) -> Child:
    """A child's link to a latent, in the shape of the child's value and without a batch axis."""
    link = link_child(graph, name, type(family), factor)
    return link.child([np.asarray(graph.expressions.value(var)) for var in link.inputs])


def picked(family: Family, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two parameters of the elements that a link's index picks."""
    a, b = family.natural[0], rest_of(family.natural[0]) if family.name == "Dirichlet" else family.natural[1]
    a, b = (np.ravel(x)[np.abs(index).astype(int) - 1] for x in (a, b))
    return np.where(index < 0, b, a), np.where(index < 0, a, b)


def child_distribution(graph: ModelGraph, factor: Factor, families: Mapping[str, Family], *, elementwise: bool) -> Any:
    """The distribution of a child, each of whose rows reads one of these latents; entrywise if `elementwise`."""
    kind, shape = factor.kind, graph.expressions.shape(factor.value)
    if kind == "Categorical":
        shape = (*shape, graph.expressions.shape(factor.params["p"])[-1])
        factor = with_trials(replace(factor, value=pt.zeros(shape)), 1)
    a, b, is_claimed = np.zeros(()), np.zeros(()), np.zeros((), dtype=bool)
    for name, family in families.items():
        child = linked_rows(graph, name, family, factor)
        if kind == "MvNormal":
            return _student_vectors(child, family, shape, elementwise=elementwise)
        first, second = picked(family, child.index)
        if child.coefficient is not None:
            with np.errstate(divide="ignore"):
                second = second / child.coefficient.astype(float) ** RATE_CHILDREN[kind].power(**child.params)
        is_own = child.index != 0
        a, b, is_claimed = np.where(is_own, first, a), np.where(is_own, second, b), is_claimed | is_own
    if not is_claimed.all():
        raise NotConjugateError({factor.name: "only some of its rows depend on an unknown"})

    a, b, params = shaped(a, shape), shaped(b, shape), {slot: shaped(x, shape) for slot, x in child.params.items()}
    if not np.all(b > 0) and kind not in {"Categorical", "Multinomial"}:
        raise ValueError(f"{factor.name}: these data give it a negative or infinite parameter.")
    if kind == "Categorical":
        return Finite(a / a.sum(axis=-1, keepdims=True))
    if kind == "Multinomial" and not elementwise:
        return DirichletMultinomial(params["n"][..., 0], a)
    return PREDICTIVES["Binomial" if kind == "Multinomial" else kind](a, b, **params)


def student_vectors(loc: np.ndarray, shape: np.ndarray, df: np.ndarray | None, *, elementwise: bool) -> Any:
    """Student-t vectors, Normal without `df`; or each of their entries."""
    if not elementwise:
        return MultivariateT(loc, shape, df)
    scale = np.sqrt(np.diagonal(shape, axis1=-2, axis2=-1))
    return scipy.stats.norm(loc, scale) if df is None else scipy.stats.t(df[..., None], loc, scale)


def _student_vectors(child: Child, family: Family, shape: tuple[int, ...], *, elementwise: bool) -> Any:
    size, coefficient = shape[-1], np.ones((1, 1)) if child.coefficient is None else child.coefficient
    if family.name == "Wishart":
        matrix = (child.index[..., 0, 0].astype(int) - 1) // size**2
        df = 2 * np.ravel(family.natural[0])[matrix] - size + 1
        scale = 2 * family.natural[1].reshape(-1, size, size)[matrix] / coefficient[..., :1, :1]
    else:
        a, b = picked(family, child.index[..., 0, 0])
        df, scale = 2 * a, 2 * b[..., None, None] * coefficient

    loc, scale = shaped(child.params["mu"][..., 0], shape), shaped(scale / df[..., None, None], (*shape, size))
    return student_vectors(loc, scale, shaped(df, shape[:-1]), elementwise=elementwise)


def power_distribution(graph: ModelGraph, label: str, var: Variable, name: str, family: Family) -> Any:
    """The distribution of an expression that picks a latent's elements, or for a Gamma, scales powers of them."""
    expressions, shape = graph.expressions, graph.expressions.shape(var)
    try:
        link = power_link(expressions, var, graph.latents[name].var)
    except BlockedLinkError as blocked:
        raise NotConjugateError({label: f"it reads {name} through {blocked}"}) from None
    index, coefficient, power = (
        np.broadcast_to(expressions.value(x) if isinstance(x, Variable) else x, shape)
        for x in (link.index, 1.0 if link.coefficient is None else link.coefficient, link.power)
    )
    if family.name != "Wishart" and np.all(index != 0) and np.all(coefficient > 0) and np.all(power != 0):
        a, b = picked(family, index)
        if isinstance(family, Gamma) and not link.complemented:
            power = power * family.sign
            scale = coefficient * b**-power
            if np.all(power == 1) or np.all(power == -1):
                return (scipy.stats.gamma if np.all(power == 1) else scipy.stats.invgamma)(a, scale=scale)
            return _GammaPower(a, power, scale)
        if not isinstance(family, Gamma) and np.all(power == 1):
            return scipy.stats.beta(a, b, scale=coefficient)
    raise NotConjugateError({label: f"this function of {name} has no standard distribution"})


class _GammaPower:
    """SciPy's `gengamma`, with infinite moments where they do not exist."""

    def __init__(self, shape: np.ndarray, power: np.ndarray, scale: np.ndarray) -> None:
        self._shape, self._power, self._scale = shape, power, scale
        self._frozen = scipy.stats.gengamma(shape, 1 / power, scale=scale)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_frozen"), name)

    def moment(self, order: int) -> np.ndarray:
        found = self._scale**order * scipy.special.poch(self._shape, order * self._power)
        return np.where(self._shape + order * self._power > 0, found, np.inf)[()]

    def mean(self) -> np.ndarray:
        return self.moment(1)

    def var(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.where(np.isinf(self.moment(2)), np.inf, self.moment(2) - self.moment(1) ** 2)[()]

    def std(self) -> np.ndarray:
        return np.sqrt(self.var())
