"""Finds faults in the data that an expression reads: indices out of range, and missing or infinite predictors."""

from collections.abc import Iterator

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.graph import ops
from pymc_conjugate.graph.expressions import Expressions, postorder

# Ops that pass every missing value in their inputs on to their output; the first kind infinite values too.
_LINEAR = frozenset({"Add", "Sub", "Neg", "Mul", "Dot", "Sum", "DimShuffle"})
_SMOOTH = frozenset({"Exp", "Sigmoid", "Softplus", "Sqrt", "TrueDiv"})


class DataFaults:
    """Reads expressions in turn, each node once."""

    def __init__(self, expressions: Expressions) -> None:
        self._expressions = expressions
        self._indexed: set[Variable] = set()
        self._followed: set[tuple[Variable, bool]] = set()

    def bad_indices(self, output: Variable) -> Iterator[str]:
        """The indices that point outside their array, in words."""
        expressions, seen = self._expressions, self._indexed
        for var in postorder([expressions.resolve(output)], lambda v: () if v in seen else expressions.value_inputs(v)):
            if var not in seen and ops.has_plain_indices(var):
                table, *indices = expressions.inputs(var)
                for axis, entry in enumerate(var.owner.op.idx_list):
                    if isinstance(entry, int) and not expressions.mask(indices[entry]):
                        yield from _outside(expressions.value(indices[entry]), expressions.shape(table)[axis], table)
            seen.add(var)

    def bad_predictors(self, output: Variable) -> Iterator[str]:
        """The data that make an expression of latents NaN or infinite for all their values, in words."""
        expressions = self._expressions
        for node in postorder([(expressions.resolve(output), True)], self._parts):
            var, is_linear = node
            if node not in self._followed and not expressions.mask(var) and ops.is_float(var):
                values = expressions.value(var)
                if (
                    isinstance(values, np.ndarray)
                    and (bad := ~np.isfinite(values) if is_linear else np.isnan(values)).any()
                ):
                    place = np.argwhere(bad.squeeze())[0]
                    where = f" at index {', '.join(map(str, place))}" if len(place) else ""
                    yield f"it has an infinite or missing predictor ({values[bad][0]}{where})"
            self._followed.add(node)

    def _parts(self, node: tuple[Variable, bool]) -> list[tuple[Variable, bool]]:
        (var, is_linear), name = node, ops.op_name(node[0])
        if node in self._followed or name not in _LINEAR | _SMOOTH or not self._expressions.mask(var):
            return []
        return [(source, is_linear and name in _LINEAR) for source in self._expressions.inputs(var)]


def _outside(index: np.ndarray, length: int, table: Variable) -> Iterator[str]:
    for end in (index.min(initial=0), index.max(initial=-1)) if index.size else ():
        if not -length <= end < length:
            yield f"index {end} is out of bounds for {table.name or 'an array'}, whose axis has length {length}"
