"""`log_evidence` and `bayes_factor`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from pymc.model.core import BaseModel
from pymc.util import RandomState, get_random_generator

from pymc_conjugate.engines.options import engine_of
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph.density import require_normalised
from pymc_conjugate.planning.planner import Planner


@dataclass(frozen=True)
class Evidence:
    """A model's log marginal likelihood.

    Attributes
    ----------
    value : float
        The log of the data's density under the model, with every constant.
    error : float
        Its Monte Carlo standard error; 0 for a closed form.
    method : str
        ``"exact"``, or the route whose proposal gave an importance-sampling estimate: ``"collapsed"`` or ``"laplace"``.

    Examples
    --------
    >>> evidence = pmc.log_evidence(model)
    >>> low, high = evidence.value - 2 * evidence.error, evidence.value + 2 * evidence.error
    """

    value: float
    error: float
    method: str

    def __float__(self) -> float:
        return self.value


class BayesFactor(NamedTuple):
    """How much more probable the data are under one model than under another.

    Attributes
    ----------
    ratio : float
        The Bayes factor; infinite or 0 where it leaves the range of floats.
    log : float
        Its natural log.
    error : float
        The Monte Carlo standard error of `log`.

    Examples
    --------
    >>> ratio, log, error = pmc.bayes_factor(model_a, model_b)
    """

    ratio: float
    log: float
    error: float


def log_evidence(model: BaseModel | None = None, *, random_seed: RandomState = None) -> Evidence:
    """Compute a model's log marginal likelihood.

    Parameters
    ----------
    model : pymc.Model, optional
        The model in context by default. The exact, collapsed or laplace route must apply to it.
    random_seed : int or numpy.random.Generator, optional
        Seeds the importance sampling.

    Returns
    -------
    Evidence

    Raises
    ------
    ValueError
        If the model's density is not known to be normalised: it has an improper prior, a Potential, a transform
        that may restrict a support, CAR, ICAR, a custom distribution, ``total_size``, or LKJCholeskyCov with an
        ``sd_dist`` whose support is not the positive numbers.
    NotConjugateError
        If too little integrates out.

    Examples
    --------
    >>> with pm.Model():
    ...     heads = pm.Binomial("heads", 10, pm.Uniform("p", 0, 1), observed=2)
    ...     evidence = pmc.log_evidence()
    >>> round(1 / math.exp(evidence.value))
    11
    """
    planner = Planner(model)
    require_normalised(planner.graph)
    methods, rng, refusal = ("exact", "laplace", "collapsed"), get_random_generator(random_seed), None
    for route in planner.routes(*methods, forced=True):
        try:
            value, error = engine_of(route).log_evidence(route, rng)
        except NotConjugateError as declined:
            refusal = refusal or declined
        else:
            return Evidence(value, error, route.method)
    raise refusal or planner.refusal(methods[-1])


def bayes_factor(model_a: BaseModel, model_b: BaseModel, *, random_seed: RandomState = None) -> BayesFactor:
    """Compare two models of the same observations by their evidence.

    Parameters
    ----------
    model_a, model_b : pymc.Model
        Each must be one that `log_evidence` accepts.
    random_seed : int or numpy.random.Generator, optional
        Seeds the importance sampling.

    Returns
    -------
    BayesFactor
        The evidence of `model_a` over that of `model_b`, its log, and the log's error.

    Examples
    --------
    >>> def coin(alpha, beta):
    ...     with pm.Model() as model:
    ...         pm.Bernoulli("y", pm.Beta("p", alpha, beta), observed=[1, 1])
    ...     return model
    >>> round(pmc.bayes_factor(coin(2, 1), coin(1, 1)).ratio, 6)
    1.5
    """
    seeds = get_random_generator(random_seed).spawn(2)
    a, b = (log_evidence(model, random_seed=seed) for model, seed in zip((model_a, model_b), seeds, strict=True))
    log = a.value - b.value
    return BayesFactor(math.exp(log) if log < 709 else math.inf, log, math.hypot(a.error, b.error))
