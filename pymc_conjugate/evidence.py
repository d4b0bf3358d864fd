"""`log_evidence` and `bayes_factor`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pymc.model.core import BaseModel
from pymc.util import RandomState, get_random_generator

from pymc_conjugate.bambi_models import pymc_model
from pymc_conjugate.engines.planner import Planner
from pymc_conjugate.engines.route import Route, SeparateModesError, blas_threads, engine_of
from pymc_conjugate.errors import BadInputError, NotConjugateError, PoorProposalError
from pymc_conjugate.graph.evaluate.density import require_normalised
from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.text import listed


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
    model : pymc.Model or bambi.Model, optional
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
        If too many unknowns do not integrate out, or no proposal fits their posterior.

    Examples
    --------
    >>> with pm.Model():
    ...     heads = pm.Binomial("heads", 10, pm.Uniform("p", 0, 1), observed=2)
    ...     evidence = pmc.log_evidence()
    >>> round(1 / math.exp(evidence.value))
    11
    """
    planner = Planner(pymc_model(model))
    require_normalised(planner.graph)
    return _evidence(planner, get_random_generator(random_seed))


def _evidence(planner: Planner, rng: np.random.Generator) -> Evidence:
    methods = ("exact", "laplace", "collapsed")
    refusal: NotConjugateError | None = None
    for route in planner.routes(*methods, forced=True, in_parts=True):
        # Only a search of few unknowns is sure to find the modes that another route has seen.
        if isinstance(refusal, SeparateModesError) and not _has_few_unknowns(route):
            break
        try:
            with blas_threads(route):
                value, error = engine_of(route).log_evidence(route, rng)
        except PoorProposalError as flaw:
            refusal = refusal or PoorProposalError(f"the evidence cannot be estimated reliably, because {flaw}")
        except NotConjugateError as declined:
            refusal = refusal or declined
        else:
            return Evidence(value, error, route.method)
    raise refusal or planner.refusal(methods[-1])


def _has_few_unknowns(route: Route) -> bool:
    from pymc_conjugate.engines.collapsed.plan import Collapsed
    from pymc_conjugate.engines.costs import FEW_UNKNOWNS

    return isinstance(route, Collapsed) and route.space.size <= FEW_UNKNOWNS


def bayes_factor(model_a: BaseModel, model_b: BaseModel, *, random_seed: RandomState = None) -> BayesFactor:
    """Compare two models of the same observations by their evidence.

    Parameters
    ----------
    model_a, model_b : pymc.Model or bambi.Model
        Each must be one that `log_evidence` accepts.
    random_seed : int or numpy.random.Generator, optional
        Seeds the importance sampling.

    Returns
    -------
    BayesFactor
        The evidence of `model_a` over that of `model_b`, its log, and the log's error.

    Raises
    ------
    ValueError
        If the models do not observe the same values. Their order, and the variables that hold them, may differ.

    Examples
    --------
    >>> def coin(alpha, beta):
    ...     with pm.Model() as model:
    ...         pm.Bernoulli("y", pm.Beta("p", alpha, beta), observed=[1, 1])
    ...     return model
    >>> round(pmc.bayes_factor(coin(2, 1), coin(1, 1)).ratio, 6)
    1.5
    """
    planners = Planner(pymc_model(model_a)), Planner(pymc_model(model_b))
    for planner in planners:
        require_normalised(planner.graph)
    _require_same_observations(*(planner.graph for planner in planners))
    a, b = map(_evidence, planners, get_random_generator(random_seed).spawn(2))
    log = a.value - b.value
    return BayesFactor(math.exp(log) if log < 709 else math.inf, log, math.hypot(a.error, b.error))


def _observations(graph: ModelGraph) -> dict[str, np.ndarray]:
    """Each observed variable's values, as often as the density counts them."""
    found, factors = {}, graph.as_written
    for rv in graph.model.observed_RVs:
        values, factor = np.asarray(graph.expressions.value(graph.model.rvs_to_values[rv])), factors[rv.name]
        rows = graph.rows(factor)
        is_broadcast = not graph.expressions.mask(factor.value) and values.ndim >= len(rows)
        found[rv.name] = np.broadcast_to(values, rows + values.shape[len(rows) :]) if is_broadcast else values
    return found


def _require_same_observations(*graphs: ModelGraph) -> None:
    observed = [_observations(graph) for graph in graphs]
    a, b = (np.sort(np.concatenate([[], *(x.ravel() for x in found.values())])) for found in observed)
    is_single = any(x.dtype == np.float32 for found in observed for x in found.values())
    if len(a) == len(b) and np.allclose(a, b, rtol=2e-7 if is_single else 1e-13, atol=0):
        return
    first, second = (listed(list(found)) or "no variable" for found in observed)
    raise BadInputError(
        f"A Bayes factor compares models of the same observations, but model_a has {len(a):,} values in {first} and"
        f" model_b has {len(b):,} {'different ' * (len(a) == len(b))}values in {second}. Give both the same rows, and"
        " transform or aggregate the data of neither."
    )
