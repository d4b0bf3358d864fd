"""Reads models written with `pm.Minibatch` and `total_size` as the models of their whole data."""

import numpy as np
from pymc.data import MinibatchOp
from pymc.model.core import BaseModel
from pymc.model.transform import remove_minibatched_nodes
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_conjugate.graph.model import Factor, ModelGraph


def minibatch_size(model: BaseModel) -> int | None:
    """The size of the model's largest minibatch, or None if it has none."""
    observed = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    nodes = {var.owner for var in ancestors([*model.basic_RVs, *model.potentials, *observed]) if var.owner}
    return max((node.outputs[0].type.shape[0] or 1 for node in nodes if isinstance(node.op, MinibatchOp)), default=None)


def with_whole_data(model: BaseModel) -> BaseModel:
    """A model that reads all rows where this one reads a minibatch."""
    if minibatch_size(model) is None:
        return model
    # PyMC refuses to copy a model that has initial values.
    bare = object.__new__(type(model))
    vars(bare).update(vars(model), rvs_to_initial_values=dict.fromkeys(model.rvs_to_initial_values))
    whole = remove_minibatched_nodes(bare)
    for rv, value in model.rvs_to_initial_values.items():
        if value is not None and not isinstance(value, Variable):
            whole.set_initval(whole[rv.name], value)
    return whole


def without_unit_scaling(graph: ModelGraph) -> ModelGraph:
    """The graph with plain factors for those whose `total_size` is the size that they have."""
    expressions, factors = graph.expressions, []
    for factor in graph.factors.values():
        if factor.kind == "MinibatchRandomVariable" and factor.rv is not None and factor.name not in graph.latents:
            rv, *totals = factor.rv.owner.inputs
            pairs = zip(map(expressions.value, totals), expressions.shape(factor.value), strict=True)
            if all(total is None or np.equal(total, length) for total, length in pairs):
                factors.append(Factor.of(factor.name, rv, factor.value))
    return graph.rewritten(factors=factors)
