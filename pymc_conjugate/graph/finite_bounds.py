"""The bounds that a discrete latent's prior puts on its values."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_conjugate.graph.model import ModelGraph

_COUNTS = frozenset({"poisson", "negative_binomial", "geometric", "binomial"})


def finite_bounds(graph: ModelGraph, name: str) -> tuple[Variable | int, Variable | int] | None:
    """The least and greatest value of a discrete latent, if its prior has them."""
    prior = graph.factors[name]
    if not graph.latents[name].discrete or prior.rv is None:
        return None
    inputs = prior.rv.owner.inputs
    match prior.kind:
        case "Bernoulli":
            return 0, 1
        case "Categorical":
            return 0, graph.expressions.shape(prior.params["p"])[-1] - 1
        case "Binomial" | "BetaBinomial":
            return 0, prior.params["n"]
        case "HyperGeometric":
            return 0, inputs[-1]
        case "DiscreteUniform":
            return prior.params["lower"], prior.params["upper"]
        case "Truncated" if prior.rv.owner.op.base_rv_op.name in _COUNTS:
            # The Op's inputs are the base distribution's, its bounds, and perhaps a generator.
            lower, upper = [x for x in inputs if isinstance(x, pt.TensorVariable)][-2:]
            is_open = not graph.expressions.mask(upper) and np.isinf(graph.expressions.value(upper)).any()
            return None if is_open else (pt.maximum(lower, 0), upper)
    return None
