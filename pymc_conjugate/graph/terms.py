"""Splits a log density into terms whose elements each read as little as possible."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.basic import logp
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import random_generator_type

from pymc_conjugate.graph import distributions, ops
from pymc_conjugate.graph.expressions import Expressions, postorder
from pymc_conjugate.graph.model import Factor, ModelGraph
from pymc_conjugate.graph.program import Program
from pymc_conjugate.numerics import State

_SIGNS = {"Sum": (1,), "DimShuffle": (1,), "Neg": (-1,), "Sub": (1, -1)}


def additive_terms(expressions: Expressions, density: Variable) -> list[Variable]:
    """Expressions whose elements add up to those of `density`, with sums opened and parameter checks made by row."""
    root = expressions.resolve(density)
    weights, terms = {root: 1.0}, []
    summands = cache(lambda var: _summands(expressions, var))
    for var in reversed(postorder([root], lambda var: [part for part, _ in summands(var)])):
        weight = weights[var]
        for part, factor in summands(var):
            weights[part] = weights.get(part, 0.0) + weight * factor
        if not summands(var):
            parts = _checked_by_row(expressions, var) if weight > 0 else [var]
            terms += [part if weight == 1 else np.float64(weight) * part for part in parts]
    return terms


def unclaimed_terms(expressions: Expressions, rows: Variable) -> list[Variable]:
    """The terms of one of `Marginal.unclaimed`, whose parameter checks hold for the claimed rows too."""
    is_claimed, _, density = expressions.inputs(rows)
    while ops.op_name(density) == "Alloc":
        density = expressions.inputs(density)[0]
    return _checked_by_row(expressions, density, pt.broadcast_to(is_claimed, expressions.shape(rows)))


def _summands(expressions: Expressions, var: Variable) -> list[tuple[Variable, float]]:
    """The inputs whose totals, times these numbers, add up to the total of `var`; none if it is not such a sum."""
    name, inputs = ops.op_name(var), expressions.inputs(var)
    if not inputs or not expressions.mask(var) or not expressions.size(var):
        return []
    if name in {"Mul", "TrueDiv"}:
        unknown = [x for x in inputs if expressions.mask(x) or expressions.size(x) > 1]
        if len(unknown) > 1 or (name == "TrueDiv" and unknown[0] is inputs[1]):
            return []
        scale = np.prod([np.float64(expressions.value(x).item()) for x in inputs if x is not unknown[0]])
        return [(unknown[0], float(scale if name == "Mul" else 1 / scale))] if 0 < abs(scale) < np.inf else []
    if name == "Alloc":
        return [(inputs[0], expressions.size(var) / expressions.size(inputs[0]))]
    signs = (1,) * len(inputs) if name in {"Add", "MakeVector", "Join"} else _SIGNS.get(name)
    if signs is None or var.type.dtype == "bool":
        return []
    repeats = [expressions.size(var) / expressions.size(x) if ops.is_elementwise(var) else 1 for x in inputs]
    return [(x, sign * times) for x, sign, times in zip(inputs, signs, repeats, strict=True)]


def _checked_by_row(expressions: Expressions, var: Variable, skipped: Variable | None = None) -> list[Variable]:
    """PyMC makes all rows impossible if one has an invalid parameter. Making that row impossible gives the same sum."""
    checks = []
    while ops.op_name(var) == "CheckParameterValue":
        var, *conditions = expressions.inputs(var)
        checks += conditions

    def parts(check: Variable) -> list[Variable]:
        return expressions.inputs(check) if ops.op_name(check) in {"All", "MakeVector"} else []

    var = var if skipped is None else pt.switch(skipped, 0.0, var)
    rows, apart = expressions.shape(var) if checks else (), []
    for check in postorder(checks, parts):
        if parts(check) or (not expressions.mask(check) and np.all(expressions.value(check))):
            continue
        shape = expressions.shape(check)
        if rows and rows in (shape, shape[:-1]):
            var = pt.switch(check if shape == rows else check.all(axis=-1), var, -np.inf)
        else:
            apart.append(pt.switch(check, 0.0, -np.inf))
    return [var, *apart]


@cache
def _template(op: RandomVariable, forms: tuple[tuple[str, ops.Shape], ...]) -> Program:
    expressions, inputs = Expressions(), [pt.tensor(dtype=dtype, shape=shape) for dtype, shape in forms]
    for position, var in enumerate(inputs):
        expressions.add_unknown(str(position), var)
    rv = op.make_node(random_generator_type(), None, *inputs[1:]).out
    return Program(expressions, [logp(rv, inputs[0], warn_rvs=False)])


class SharedDensity:
    """PyMC's density of a factor with one row, called like a `Program`.

    Building a density's expression costs far more than filling a small table, so factors of one form share it.
    """

    def __init__(self, graph: ModelGraph, factor: Factor) -> None:
        assert factor.rv is not None
        op, expressions = factor.rv.owner.op, graph.expressions
        inputs: Sequence[Any] = [factor.value, *op.dist_params(factor.rv.owner)]
        self._inputs = Program(expressions, inputs)
        self._density = _template(op, tuple((var.type.dtype, expressions.shape(var)) for var in inputs))

    @staticmethod
    def serves(graph: ModelGraph, factor: Factor) -> bool:
        """Whether the factor is one draw from a plain distribution of PyMC's."""
        rv = factor.rv
        is_plain = rv is not None and isinstance(rv.owner.op, RandomVariable) and distributions.is_builtin(rv)
        # Only the whole expression lets the log of a sigmoid be taken stably.
        is_plain &= all(ops.op_name(graph.expressions.resolve(x)) != "Sigmoid" for x in factor.params.values())
        return is_plain and factor.weight is None and not graph.rows(factor)

    def __call__(self, state: State) -> list[np.ndarray]:
        """The log density at each value of the batch."""
        return self._density({str(position): value for position, value in enumerate(self._inputs(state))})

    def work(self, state: State) -> int:
        """Roughly how many array elements one value of the batch costs."""
        return self._inputs.work(state) + 20
