"""Which elements of a latent each row of a density reads, so that elements that share no row can move together."""

from dataclasses import replace
from functools import reduce
from weakref import WeakKeyDictionary

import numpy as np
import pytensor.tensor as pt
import scipy
from pytensor.graph.basic import Variable
from pytensor.tensor.blockwise import Blockwise

from pymc_conjugate.graph import ops
from pymc_conjugate.graph.density import log_density
from pymc_conjugate.graph.expressions import Expressions, postorder
from pymc_conjugate.graph.features import move_arrays
from pymc_conjugate.graph.links import chosen_probability
from pymc_conjugate.graph.model import Factor, ModelGraph

type Incidence = scipy.sparse.csr_array
"""A matrix whose entry (i, j) is set if flat element i of an expression may read flat element j of a latent."""

_REDUCTIONS = ops.REDUCTIONS | {"Argmax"}
_ALONG_AXES = frozenset({"Softmax", "LogSoftmax"})
# Past this many elements read by the average row, little is gained by telling which they are.
_MOST_PER_ROW = 24

_densities: WeakKeyDictionary[Factor, Variable] = WeakKeyDictionary()


def row_density(graph: ModelGraph, factor: Factor) -> Variable:
    """A factor's log density without its weight, in which an invalid parameter spoils only its own rows."""
    if factor not in _densities:
        expressions = graph.expressions
        if factor.kind == "Categorical" and not expressions.mask(factor.value) and _is_from_dirichlet(graph, factor):
            rows = pt.log(chosen_probability(expressions, factor.params["p"], factor.value))
        else:
            rows = _checked_by_row(expressions, log_density(graph, replace(factor, weight=None)))
        _densities[factor] = rows
    return _densities[factor]


def _is_from_dirichlet(graph: ModelGraph, factor: Factor) -> bool:
    """Whether the probabilities need no check, which would read the whole vector of them for every row."""
    parents = graph.expressions.names(graph.expressions.mask(factor.params["p"]))
    return all(graph.latents[name].discrete or graph.factors[name].kind == "Dirichlet" for name in parents)


def _checked_by_row(expressions: Expressions, rows: Variable) -> Variable:
    checked = expressions.resolve(rows)
    if ops.op_name(checked) == "Alloc" and expressions.shape(checked.owner.inputs[0]) == expressions.shape(checked):
        checked = rows = expressions.inputs(checked)[0]
    if ops.op_name(checked) != "CheckParameterValue":
        return rows
    value, *pending = expressions.inputs(checked)
    shape, conditions = expressions.shape(value), []
    while pending:
        condition = pending.pop()
        if not expressions.mask(condition) and np.all(expressions.value(condition)):
            continue
        if ops.op_name(condition) in {"All", "MakeVector"}:
            pending += expressions.inputs(condition)
            continue
        if condition.type.ndim > len(shape):
            condition = condition.all(axis=tuple(range(len(shape), condition.type.ndim)))
        fits = all(own in {1, full} for own, full in zip(expressions.shape(condition)[::-1], shape[::-1], strict=False))
        conditions.append(condition if fits else condition.all())
    # A sum costs less than a switch over every row, and the conditions are mostly small.
    return value + pt.switch(reduce(pt.and_, conditions), 0.0, -np.inf) if conditions else value


def incidence(expressions: Expressions, output: Variable, latent: Variable) -> Incidence | None:
    """What each element of `output` reads of `latent`; None if any may read any. This reads structure, not values."""
    bit, size = expressions.mask(latent), expressions.size(latent)
    known: dict[Variable, Incidence] = {latent: scipy.sparse.eye_array(size, dtype=bool, format="csr")}

    def dependent(var: Variable) -> list[Variable]:
        return [source for source in expressions.value_inputs(var) if expressions.mask(source) & bit]

    output = expressions.resolve(output)
    if not expressions.mask(output) & bit:
        return scipy.sparse.csr_array((expressions.size(output), size), dtype=bool)
    for var in postorder([output], dependent):
        if var not in known:
            inputs = expressions.inputs(var)
            sources = {i: known[x] for i, x in enumerate(inputs) if x in known and (i or not ops.reads_shape_only(var))}
            found = _follow(expressions, var, sources)
            if found is None or found.nnz > _MOST_PER_ROW * max(found.shape):
                return None
            known[var] = found
    return known[output]


def core_ndims(var: Variable) -> list[int]:
    """For an Op on a stack of small arrays, how many axes those have in each input and in the output; else nothing."""
    op = var.owner.op
    if not isinstance(op, Blockwise) or op.batch_ndim(var.owner) == 0:
        return []
    return [len(axes) for axes in (*op.inputs_sig, op.outputs_sig[var.index])]


def _spread(matrix: Incidence, shape: ops.Shape, target: ops.Shape) -> Incidence:
    if matrix.shape[0] == np.prod(target):
        return matrix
    return matrix[np.broadcast_to(np.arange(matrix.shape[0]).reshape(shape), target).ravel()]


def _pooled(matrix: Incidence, shape: ops.Shape, axes: list[int], target: ops.Shape | None = None) -> Incidence | None:
    """What is read anywhere along some axes, spread over a target shape if one is given."""
    axes = [axis % len(shape) for axis in axes]
    kept = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    [groups] = ops.number_elements([kept])
    pooled = _moved_to(matrix, np.broadcast_to(groups, shape).ravel(), groups.size)
    if target is None:
        return pooled
    is_dense = pooled.nnz * np.prod(target) > _MOST_PER_ROW * groups.size * max(np.prod(target), matrix.shape[1])
    return None if is_dense else _spread(pooled, kept, target)


def _moved_to(matrix: Incidence, places: np.ndarray, rows: int) -> Incidence:
    entries = matrix.tocoo()
    return scipy.sparse.csr_array((entries.data, (places[entries.row], entries.col)), (rows, matrix.shape[1]))


def _follow(expressions: Expressions, var: Variable, sources: dict[int, Incidence]) -> Incidence | None:
    name, shape, inputs = ops.op_name(var), expressions.shape(var), expressions.inputs(var)
    shapes = {i: expressions.shape(inputs[i]) for i in sources}
    parts: list[Incidence | None]
    if ops.is_elementwise(var) or name == "CheckParameterValue":
        parts = [_spread(matrix, shapes[i], shape) for i, matrix in sources.items()]
    elif name in _REDUCTIONS or name in _ALONG_AXES:
        axis = var.owner.op.axis
        axes = list(range(len(shapes[0]))) if axis is None else np.atleast_1d(axis).tolist()
        parts = [_pooled(sources[0], shapes[0], axes, shape if name in _ALONG_AXES else None)]
    elif name == "Dot":
        parts = [_pooled(matrix, shapes[i], [-1 - i], shape) for i, matrix in sources.items()]
    elif cores := core_ndims(var):
        parts = [_pooled_cores(matrix, shapes[i], cores[i], shape, cores[-1]) for i, matrix in sources.items()]
    elif name in ops.INDEXING and 0 not in sources:
        parts = [_picked(expressions, var, i, matrix) for i, matrix in sources.items()]
    else:
        parts = [_rearranged(expressions, var, sources)]
    found = [part for part in parts if part is not None]
    return sum(found[1:], found[0]) if len(found) == len(parts) else None


def _picked(expressions: Expressions, var: Variable, position: int, matrix: Incidence) -> Incidence | None:
    """What the elements that an index picks read through that index."""
    if not ops.has_plain_indices(var):
        return None
    shape, index = expressions.shape(var), var.owner.inputs[position]
    return _spread(matrix, expressions.shape(index) + (1,) * (len(shape) - sum(ops.index_axes(var))), shape)


def _pooled_cores(matrix: Incidence, shape: ops.Shape, core: int, target: ops.Shape, extra: int) -> Incidence:
    """What is read anywhere in an input's last `core` axes, spread over a target with `extra` such axes."""
    batch, size = shape[: len(shape) - core], int(np.prod(shape[len(shape) - core :]))
    pooled = _moved_to(matrix, np.arange(matrix.shape[0]) // max(size, 1), int(np.prod(batch)))
    return _spread(pooled, batch + (1,) * extra, target)


def row_incidence(graph: ModelGraph, factor: Factor, latent: Variable) -> Incidence | None:
    """What each row of a factor's density reads of a latent, apart from its weight."""
    expressions = graph.expressions
    if factor.kind != "MvNormal":
        return incidence(expressions, row_density(graph, factor), latent)
    # PyMC checks all the covariances at once, which would tie the rows together.
    parts, rows = [], graph.rows(replace(factor, weight=None))
    for var, core in ((factor.value, 1), (factor.params["mu"], 1), (factor.params["cov"], 2)):
        if (matrix := incidence(expressions, var, latent)) is None:
            return None
        parts.append(_pooled_cores(matrix, expressions.shape(var), core, rows, 0))
    return sum(parts[1:], parts[0])


def _rearranged(expressions: Expressions, var: Variable, sources: dict[int, Incidence]) -> Incidence | None:
    moved, inputs = ops.moved_inputs(var), expressions.inputs(var)
    if not moved or expressions.mask(*[x for i, x in enumerate(inputs) if i not in moved][ops.reads_shape_only(var) :]):
        return None
    numbers = dict(zip(sources, ops.number_elements([expressions.shape(inputs[i]) for i in sources]), strict=True))
    places = move_arrays(expressions, var, {i: numbers.get(i, np.array(-1)) for i in moved})
    blank = scipy.sparse.csr_array((1, next(iter(sources.values())).shape[1]), dtype=bool)
    return scipy.sparse.vstack([*sources.values(), blank], format="csr")[places.ravel()]


def colour_classes(matrices: list[Incidence | None], size: int) -> list[np.ndarray]:
    """Sets of a latent's elements that cover it, such that no row reads two of one set."""
    known = [matrix for matrix in matrices if matrix is not None]
    if len(known) < len(matrices):
        return list(np.arange(size)[:, None])
    shared = [matrix[np.diff(matrix.indptr) > 1] for matrix in known if np.any(np.diff(matrix.indptr) > 1)]
    if not shared:
        return [np.arange(size)]
    rows = scipy.sparse.vstack(shared, format="csr")
    neighbours, colours = (rows.T @ rows).tocsr(), np.full(size, -1)
    for element, near in enumerate(np.split(neighbours.indices, neighbours.indptr[1:-1])):
        colours[element] = min(set(range(len(near) + 1)).difference(colours[near].tolist()))
    return [np.flatnonzero(colours == colour) for colour in range(colours.max() + 1)]
