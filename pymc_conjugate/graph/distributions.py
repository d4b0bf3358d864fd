"""Names PyMC's distributions and their parameters as the graph holds them."""

from collections.abc import Callable

import numpy as np
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import LogTransform
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_conjugate.graph import ops

# Op -> the distribution and its parameters, which are the Op's last inputs. Gamma and Exponential hold a scale.
_LAST_INPUTS = {
    "BernoulliRV": ("Bernoulli", "p"),
    "BetaBinomialRV": ("BetaBinomial", "n alpha beta"),
    "BetaRV": ("Beta", "alpha beta"),
    "BinomialRV": ("Binomial", "n p"),
    "CategoricalRV": ("Categorical", "p"),
    "CauchyRV": ("Cauchy", "alpha beta"),
    "CensoredRV": ("Censored", "dist lower upper"),
    "DirichletRV": ("Dirichlet", "a"),
    "DiscreteUniformRV": ("DiscreteUniform", "lower upper"),
    "ExponentialRV": ("Exponential", "scale"),
    "GammaRV": ("Gamma", "alpha scale"),
    "GeometricRV": ("Geometric", "p"),
    "GumbelRV": ("Gumbel", "mu beta"),
    "HalfCauchyRV": ("HalfCauchy", "beta"),
    "HalfNormalRV": ("HalfNormal", "loc sigma"),
    "HalfStudentTRV": ("HalfStudentT", "nu sigma"),
    "InvGammaRV": ("InverseGamma", "alpha beta"),
    "LaplaceRV": ("Laplace", "mu b"),
    "LogisticRV": ("Logistic", "mu s"),
    "LogNormalRV": ("LogNormal", "mu sigma"),
    "MultinomialRV": ("Multinomial", "n p"),
    "MvNormalRV": ("MvNormal", "mu cov"),
    "NegBinomialRV": ("NegativeBinomial", "n p"),
    "NormalRV": ("Normal", "mu sigma"),
    "ParetoRV": ("Pareto", "alpha m"),
    "PoissonRV": ("Poisson", "mu"),
    "RandomWalkRV": ("RandomWalk", "init_dist innovation_dist steps"),
    "SkewNormalRV": ("SkewNormal", "mu sigma alpha"),
    "StudentTRV": ("StudentT", "nu mu sigma"),
    "TriangularRV": ("Triangular", "lower c upper"),
    "TruncatedNormalRV": ("TruncatedNormal", "mu sigma lower upper"),
    "UniformRV": ("Uniform", "lower upper"),
    "WaldRV": ("Wald", "mu lam alpha"),
    "WeibullBetaRV": ("Weibull", "alpha beta"),
    "WishartRV": ("Wishart", "nu scale_chol"),
    "ZeroSumNormalRV": ("ZeroSumNormal", "sigma support_shape"),
    "AutoRegressiveRV": ("AR", "rho sigma init_dist steps rng"),
}
_UNNORMALISED = frozenset({"Flat", "HalfFlat", "CAR", "ICAR", "MinibatchRandomVariable"})

SAMPLERS: dict[str, Callable[..., np.ndarray]] = {
    "HalfCauchy": lambda rng, beta, size: beta * np.abs(rng.standard_cauchy(size)),
    "HalfStudentT": lambda rng, nu, sigma, size: sigma * np.abs(rng.standard_t(nu, size)),
    "Weibull": lambda rng, alpha, beta, size: beta * rng.weibull(alpha, size),
}
"""Draws for the distributions that PyMC builds from others, whose Ops have no `rng_fn`."""


def identify(rv: Variable) -> tuple[str, dict[str, Variable]]:
    """The kind of a distribution, and its named parameters if it is one that the package has rules for."""
    name = ops.op_name(rv)
    if name not in _LAST_INPUTS:
        return name.rpartition(".")[2].strip("_").removesuffix("RV") + "*" * ("." in name), {}
    kind, slots = _LAST_INPUTS[name][0], _LAST_INPUTS[name][1].split()
    return kind, dict(zip(slots, rv.owner.inputs[-len(slots) :], strict=True))


def is_builtin(rv: Variable) -> bool:
    """Whether PyMC itself wrote the distribution's density."""
    return "." not in ops.op_name(rv) and not ops.op_name(rv).startswith("CustomDist")


def is_normalised(rv: Variable) -> bool:
    """Whether the distribution's own density, apart from any inner distributions, is known to integrate to one."""
    kind = identify(rv)[0]
    if kind == "LKJCholeskyCov":
        # Whatever mass its `sd_dist` puts below zero is lost.
        scales = rv.owner.inputs[-1]
        return isinstance(_default_transform(scales.owner.op, scales), LogTransform)
    return is_builtin(rv) and kind not in _UNNORMALISED


def is_drawable(rv: Variable) -> bool:
    """Whether one vectorised call draws from the density that the model uses."""
    kind, params = identify(rv)
    return (isinstance(rv.owner.op, RandomVariable) or kind in SAMPLERS) and is_normalised(rv) and bool(params)


def event_ndim(rv: Variable) -> int:
    """How many trailing axes one draw of the distribution takes."""
    return int(rv.owner.op.ndim_supp or 0)
