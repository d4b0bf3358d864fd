"""Finds the data that index a table, such as group codes, and checks that they stay inside it."""

from collections.abc import Iterator, Sequence

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable

from pymc_conjugate.errors import BadInputError
from pymc_conjugate.graph import ops
from pymc_conjugate.graph.expressions import Expressions, postorder


def lookups(expressions: Expressions, roots: Sequence[Variable]) -> Iterator[tuple[Variable, Variable, int]]:
    """The indices below the roots that are data, inner ones first, each with its table and axis."""
    for var in postorder(map(expressions.resolve, roots), expressions.value_inputs):
        if ops.op_name(var) in ops.INDEXING and not expressions.unknown(var):
            table, *indices = expressions.inputs(var)
            if any(index.type.dtype == "bool" for index in indices):
                continue
            for axis, entry in enumerate(var.owner.op.idx_list):
                if isinstance(entry, int) and not expressions.mask(indices[entry]):
                    yield indices[entry], table, axis


def require_group(name: str, codes: np.ndarray, count: int) -> None:
    """Raise `BadInputError` unless all codes are among `count` groups. pandas codes an unknown group as -1."""
    if codes.size and not 0 <= codes.min() <= codes.max() < count:
        wrong = codes[(codes < 0) | (codes >= count)][0]
        raise BadInputError(f"{name} holds {wrong}, an unknown group: the model has groups 0 to {count - 1}.")


def _data_names(expressions: Expressions, var: Variable) -> str:
    """The `pm.Data` that an expression reads, for a message."""
    found = postorder([expressions.resolve(var)], expressions.value_inputs)
    return ", ".join(source.name for source in found if isinstance(source, SharedVariable) and source.name)


def require_known_groups(expressions: Expressions, roots: Sequence[Variable]) -> None:
    """Raise `BadInputError` if a `pm.Data` below the roots indexes outside its table."""
    for index, table, axis in lookups(expressions, roots):
        if name := _data_names(expressions, index):
            require_group(name, np.asarray(expressions.value(index)), expressions.shape(table)[axis])
