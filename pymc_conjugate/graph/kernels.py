"""NumPy functions that compute one node, on plain arrays or with a leading batch axis. Nothing is compiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import scipy
from pytensor.graph.basic import Variable
from pytensor.tensor.subtensor import indices_from_subtensor
from pytensor.tensor.utils import import_func_from_string

from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph import ops
from pymc_conjugate.numerics import aligned, cholesky, gammaln, sigmoid, softplus

type Kernel = Callable[..., Any]

_ELEMENTWISE: dict[str, Any] = {
    "Add": lambda *terms: reduce(np.add, terms),
    "Mul": lambda *terms: reduce(np.multiply, terms),
    "Cast": lambda x: x,
    "Clip": lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    "GammaLn": gammaln,
    "Log1mexp": lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    "Second": ops.second,
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "TriGamma": lambda x: scipy.special.polygamma(1, x),
}
_REDUCTIONS: dict[str, np.ufunc] = {
    "Sum": np.add,
    "Prod": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "All": np.logical_and,
    "Any": np.logical_or,
}
# Up to this size, one vectorised pass beats a LAPACK call for each matrix of a batch.
_SMALL_MATRIX = 24
# In array elements: one value of a special function, and of one that loops in Python.
_SPECIAL_WORK, _LOOPED_WORK = 10, 1000
# In array elements: calling an Op's own Python code.
_PYTHON_OP = 10_000


class _Annotated(partial):
    """A kernel with what `on_batches` and `python_work` tell of it. Calling a `partial` runs no Python of its own."""

    on_batches: Kernel | None = None
    work_per_element = work_per_call = 0


@dataclass(frozen=True)
class Failure:
    """Stands for a value that could not be computed. It is an error only if no `ifelse` passes it over."""

    error: Exception


def attempt(function: Kernel, inputs: Sequence[Any]) -> Any:
    """A kernel's result, or the `Failure` of it or of an input that it needs."""
    needed = inputs[:1] if getattr(function, "func", None) is _if_else else inputs
    if failure := next((x for x in needed if isinstance(x, Failure)), None):
        return failure
    try:
        return function(*inputs)
    except Exception as error:
        return Failure(error)


def succeeded(value: Any) -> Any:
    """The value itself; for a `Failure`, its error is raised."""
    if isinstance(value, Failure):
        raise value.error
    return value


def kernel(var: Variable, batched: Sequence[bool]) -> Kernel:
    """The function that computes `var` from its inputs, of which those flagged carry a batch axis."""
    name, op, lead = ops.op_name(var), ops.core_op(var.owner), int(any(batched))
    if ops.is_elementwise(var):
        return _elementwise(var)
    if name in _REDUCTIONS:
        axes = range(var.owner.inputs[0].type.ndim) if op.axis is None else op.axis
        start: dict[str, Any] = {"initial": -np.inf} if name == "Max" and ops.is_float(var) else {}
        return partial(_REDUCTIONS[name].reduce, axis=tuple(axis + lead for axis in axes), dtype=_dtype(var), **start)
    if name == "IfElse":
        return partial(_if_else, (var.index, var.index + len(var.owner.outputs)), batched)
    if name == "CheckParameterValue":
        return partial(_check_parameters, var.type.ndim)
    if name == "Dot":
        return _matmul
    if name == "Cholesky":
        return cholesky if op.lower else lambda x: cholesky(x.mT).mT
    if name == "BlockwiseEigh" and len(batched) == 1 and not ops.is_complex(var.owner.inputs[0]):
        return partial(_eigh, op.lower, op.driver, var.index)
    if name == "MatrixInverse":
        return _inverse
    if name == "BlockwiseSLogDet":
        return lambda x: np.linalg.slogdet(x)[var.index]
    if name == "Solve" and ops.is_float(var):
        return partial(_solve, op.assume_a, op.lower, op.b_ndim)
    if name == "SolveTriangular" and not op.unit_diagonal and ops.is_float(var):
        return partial(_solve_triangular, op.lower, op.b_ndim)
    if name.removeprefix("Blockwise") == "Convolve1d" and ops.is_float(var) and lead and not batched[2]:
        return _convolve
    if name == "CumOp" and op.axis is not None:
        return partial(np.cumsum if op.mode == "add" else np.cumprod, axis=op.axis + lead if op.axis >= 0 else op.axis)
    if moved := ops.moved_inputs(var):
        return _move(var, moved, batched)
    if name in ops.UPDATING and not getattr(op, "ignore_duplicates", False):
        if lead and not any(batched[2:]):
            return partial(_increment, op.idx_list, batched)
        if not ops.is_float(var):
            # The Op's own code refuses to add real numbers to integers; compiled, it truncates the sum.
            alone = partial(_increment_one, op.idx_list)
            return _looped(alone, batched) if lead else alone
    if name.startswith("pytensor.xtensor"):
        raise NotConjugateError("the model computes with pytensor.xtensor outside pymc.dims")
    single = _thunk(var) if name == "Scan" else ops.performer(var)
    return _looped(single, batched) if lead else single


def _dtype(var: Variable) -> Any:
    return float if ops.is_float(var) else complex if ops.is_complex(var) else var.type.dtype


def _elementwise(var: Variable) -> Kernel:
    op, name, dtype = ops.core_op(var.owner), ops.op_name(var), _dtype(var)
    is_whole = dtype not in (float, complex)
    function = _whole_power if name == "Pow" and is_whole else _ELEMENTWISE.get(name)
    if function is None and getattr(op, "nfunc_spec", None):
        function = import_func_from_string(op.nfunc_spec[0])
    if is_in_python := function is None:
        loop = np.frompyfunc(op.impl, len(var.owner.inputs), len(var.owner.outputs))
        function = loop if len(var.owner.outputs) == 1 else lambda *inputs: loop(*inputs)[var.index]
    # NumPy would take the log of an int8 in half precision, and add two booleans as a boolean.
    is_uncast = name in {"Switch", "Second", "GammaLn"} or (is_whole and name not in {"Add", "Mul"})
    working = complex if any(map(ops.is_complex, var.owner.inputs)) else dtype

    def compute(*inputs: Any) -> np.ndarray:
        return np.asarray(function(*(inputs if is_uncast else [np.asarray(x, working) for x in inputs])), dtype)

    found = _Annotated(compute)
    found.work_per_element = _LOOPED_WORK * is_in_python
    ufunc = {"Add": np.add, "Mul": np.multiply}.get(name, function)
    if isinstance(ufunc, np.ufunc) and ufunc.nin == len(var.owner.inputs) and not is_in_python and working is float:
        found.on_batches = partial(ufunc, dtype=float)
    return found


def on_batches(function: Kernel) -> Kernel:
    """A kernel for inputs of which one has a batch axis. An elementwise one then needs no Python around it."""
    return (function.on_batches or function) if isinstance(function, _Annotated) else function


def python_work(function: Kernel, size: int) -> int:
    """What a kernel spends in Python on one value of the batch, for a result of this size, in array elements."""
    return function.work_per_element * size + function.work_per_call if isinstance(function, _Annotated) else 0


def elementwise_work(var: Variable) -> int:
    """Roughly how many array elements each element of an elementwise node costs."""
    name, spec = ops.op_name(var), getattr(ops.core_op(var.owner), "nfunc_spec", None)
    if spec is None and name not in _ELEMENTWISE:
        return _LOOPED_WORK
    return _SPECIAL_WORK if name != "Sigmoid" and spec and spec[0].startswith("scipy") else 1


def _whole_power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """Compiled code truncates a negative power of an integer, where NumPy raises."""
    return np.where(
        (exponent < 0) & (np.abs(base) != 1), 0, np.power(base, np.where(exponent < 0, exponent % 2, exponent))
    )


def _check_parameters(ndim: int, value: np.ndarray, *conditions: np.ndarray) -> np.ndarray:
    holds = np.asarray(reduce(np.logical_and, conditions))
    return value if holds.all() else np.where(holds.reshape(holds.shape + (1,) * ndim), value, -np.inf)


def _matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left.ndim == 2 and right.ndim == 3 and right.shape[-1] == 1:
        return (right[..., 0] @ left.T)[..., None]
    return left @ right


def _convolve(left: np.ndarray, right: np.ndarray, is_full: np.ndarray) -> np.ndarray:
    short, long = sorted((left, right), key=lambda x: x.shape[-1])
    if np.all(is_full):
        long = np.pad(long, [(0, 0)] * (long.ndim - 1) + [(short.shape[-1] - 1,) * 2])
    windows = np.lib.stride_tricks.sliding_window_view(long, short.shape[-1], axis=-1)
    if long.ndim < short.ndim:
        # Data are convolved with the whole batch in one matrix product.
        return np.moveaxis(np.moveaxis(short[..., ::-1], 0, -2) @ np.ascontiguousarray(windows.mT, float), -2, 0)
    return np.einsum("...ij,...j->...i", windows, short[..., ::-1], dtype=float)


def _eigh(lower: bool, driver: str, index: int, matrices: np.ndarray) -> np.ndarray:
    """Eigenvalues, or eigenvectors with the signs that the Op's own driver gives; NaN where a matrix is not finite."""
    is_finite = np.isfinite(matrices).all(axis=(-2, -1), keepdims=True)
    matrices = np.where(is_finite, matrices, 0.0)
    if not index:
        return np.where(is_finite[..., 0], np.linalg.eigvalsh(matrices, "L" if lower else "U"), np.nan)
    vectors = np.empty(matrices.shape)
    # SciPy takes stacks only from version 1.16.
    for place in np.ndindex(matrices.shape[:-2]):
        vectors[place] = scipy.linalg.eigh(matrices[place], lower=lower, driver=driver, check_finite=False)[1]
    return np.where(is_finite, vectors, np.nan)


def _inverse(matrices: np.ndarray) -> np.ndarray:
    singular = ~np.isfinite(np.linalg.slogdet(matrices)[1])[..., None, None]
    return np.where(singular, np.nan, np.linalg.inv(np.where(singular, np.eye(matrices.shape[-1]), matrices)))


def _solve(structure: str, lower: bool, b_ndim: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Solve with the part of the matrix that its promised structure says to read; NaN if that is singular."""
    a, b = np.asarray(a, float), b[..., None] if b_ndim == 1 else b
    if structure in {"sym", "her", "pos"}:
        # PyTensor compiles "pos" to a lower Cholesky factor, whatever `lower` says.
        half = np.tril(a if lower or structure == "pos" else a.mT)
        a = half + np.tril(half, -1).mT
    elif structure == "tridiagonal":
        a = np.triu(np.tril(a, 1), -1)
    size = cholesky(a).sum(axis=(-2, -1)) if structure == "pos" else np.linalg.slogdet(a)[1]
    singular = ~np.isfinite(size)[..., None, None]
    x = np.where(singular, np.nan, np.linalg.solve(np.where(singular, np.eye(a.shape[-1]), a), b))
    return x[..., 0] if b_ndim == 1 else x


def _solve_triangular(lower: bool, b_ndim: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    b = b[..., None] if b_ndim == 1 else b
    size = a.shape[-1]
    x = np.empty(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    if size > _SMALL_MATRIX and a.size == size * size and np.diagonal(a, axis1=-2, axis2=-1).all():
        columns = np.moveaxis(np.broadcast_to(b, x.shape), -2, 0)
        solved = scipy.linalg.solve_triangular(
            a.reshape(size, size), columns.reshape(size, -1), lower=lower, check_finite=False
        )
        x = np.moveaxis(solved.reshape(columns.shape), 0, -2)
    elif size > _SMALL_MATRIX and x.size and np.diagonal(a, axis1=-2, axis2=-1).all():
        a, b = np.broadcast_to(a, (*x.shape[:-1], size)), np.broadcast_to(b, x.shape)
        for at in np.ndindex(x.shape[:-2]):
            x[at] = scipy.linalg.blas.dtrsm(1.0, a[at].T, b[at].T, side=1, lower=not lower).T
    else:
        for i in range(size) if lower else reversed(range(size)):
            known = slice(0, i) if lower else slice(i + 1, size)
            inner = np.einsum("...k,...kj->...j", a[..., i, known], x[..., known, :])
            x[..., i, :] = (b[..., i, :] - inner) / a[..., i, i, None]
    return x[..., 0] if b_ndim == 1 else x


def _increment(entries: Any, batched: Sequence[bool], x: np.ndarray, y: np.ndarray, *indices: Any) -> np.ndarray:
    x, y = (value if flag else value[None] for value, flag in zip((x, y), batched, strict=False))
    found = np.repeat(x, max(len(x), len(y)) // len(x), axis=0)
    targets = np.asarray(ops.number_elements([x.shape[1:]])[0][indices_from_subtensor(indices, entries)])
    places: Any = (slice(None), targets)
    np.add.at(found.reshape(len(found), -1), places, aligned(y, targets.ndim))
    return found


def _increment_one(entries: Any, *inputs: Any) -> np.ndarray:
    return _increment(entries, (False, False), *map(np.asarray, inputs[:2]), *inputs[2:])[0]


def _if_else(positions: tuple[int, int], batched: Sequence[bool], condition: np.ndarray, *branches: Any) -> Any:
    """The branch that each value of the batch takes. One that none takes may be a `Failure`."""
    holds = np.asarray(condition, bool)
    taken = [i for i, is_taken in zip(positions, (holds.any(), not holds.all()), strict=True) if is_taken]
    values = [succeeded(branches[i]) for i in taken]
    if any(batched):
        values = [x if batched[1 + i] else np.asarray(x)[None] for i, x in zip(taken, values, strict=True)]
    if len(values) == 1:
        return values[0]
    if values[0].shape[1:] != values[1].shape[1:]:
        raise NotConjugateError("the shape of an expression depends on the value of a variable")
    return np.where(holds.reshape(-1, *(1,) * (values[0].ndim - 1)), *values)


def _thunk(var: Variable) -> Kernel:
    node = var.owner
    storage: dict[Variable, list[Any]] = {v: [None] for v in (*node.inputs, *node.outputs)}
    run = node.op.make_thunk(node, storage, {v: [True] for v in storage}, [], impl="py")

    def compute(*inputs: Any) -> Any:
        for v, value in zip(node.inputs, inputs, strict=True):
            storage[v][0] = np.array(value, dtype=v.type.dtype)
        for v in node.outputs:
            storage[v][0] = None
        run()
        return storage[var][0]

    return compute


def _looped(single: Kernel, batched: Sequence[bool]) -> Kernel:
    def loop(*inputs: Any) -> np.ndarray:
        size = max(len(x) for x, flag in zip(inputs, batched, strict=True) if flag)
        results = [
            single(*(x[i % len(x), ...] if flag else x for x, flag in zip(inputs, batched, strict=True)))
            for i in range(size)
        ]
        if any(scipy.sparse.issparse(result) or np.shape(result) != np.shape(results[0]) for result in results):
            raise NotConjugateError("the shape of an expression depends on the value of a variable")
        return np.stack(results)

    found = _Annotated(loop)
    found.work_per_call = _PYTHON_OP
    return found


def _move(var: Variable, moved: Sequence[int], batched: Sequence[bool]) -> Kernel:
    """Move a whole batch at once, by first moving the elements' numbers."""
    name, op, move = ops.op_name(var), var.owner.op, ops.mover(var)
    if not any(batched):
        return move
    if name == "DimShuffle":
        order = (0, *(axis + 1 for axis in (*op.shuffle, *op.drop)))
        pattern = (slice(None), *(None if axis == "x" else slice(None) for axis in op.new_order), *(0,) * len(op.drop))
        return lambda x: x.transpose(order)[pattern]
    if name == "Alloc" and not any(batched[1:]):
        return lambda x, *shape: np.broadcast_to(aligned(x, len(shape)), (len(x), *map(int, shape)))
    if name == "Subtensor" and not any(batched[1:]):
        return lambda x, *indices: x[:, *indices_from_subtensor(indices, op.idx_list)]
    if any(flag for position, flag in enumerate(batched) if position not in moved):
        return _gather(var, batched) if ops.has_plain_indices(var) else _looped(move, batched)
    if name == "Reshape":
        return lambda x, shape: x.reshape(len(x), *map(int, shape))
    if len(batched) == 2 and ops.has_plain_indices(var):
        return partial(np.take, axis=ops.index_axes(var)[0] + 1)

    def apply(*inputs: Any) -> np.ndarray:
        sources = [inputs[i] if batched[i] else np.asarray(inputs[i])[None] for i in moved]
        numbers = dict(zip(moved, ops.number_elements([source.shape[1:] for source in sources]), strict=True))
        places = move(*(numbers.get(i, x) for i, x in enumerate(inputs)))
        size = max(map(len, sources))
        flat = [np.broadcast_to(source, (size, *source.shape[1:])).reshape(size, -1) for source in sources]
        return np.take(flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1), places, axis=1)

    return apply


def _gather(var: Variable, batched: Sequence[bool]) -> Kernel:
    """Index with integers that differ along the batch."""
    entries, (start, depth) = var.owner.op.idx_list, ops.index_axes(var)

    def gather(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        x = x if batched[0] else x[None]
        padded = [
            index.reshape(len(index), *(1,) * (depth + 1 - index.ndim), *index.shape[1:]) if flag else index
            for index, flag in zip(indices, batched[1:], strict=True)
        ]
        taken = x[np.arange(len(x)).reshape(-1, *(1,) * depth), *indices_from_subtensor(padded, entries)]
        return np.moveaxis(taken, range(1, depth + 1), range(start + 1, start + depth + 1)) if start else taken

    return gather
