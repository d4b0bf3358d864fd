"""Array helpers that every layer shares."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import scipy
from numpy.typing import ArrayLike

type State = dict[str, np.ndarray]
"""Values of variables by name, each with a leading batch axis; a batch of one broadcasts."""

EPSILON = float(np.finfo(float).eps)
TINY = float(np.finfo(float).tiny)
LOG_2PI = math.log(2 * math.pi)
# Stands for the log of zero where a weight of zero must cancel it, or a sum must count the constraints broken.
IMPOSSIBLE = -1e12
# A chunk of this many numbers, and the arrays made from it, stay in cache.
CHUNK_ELEMENTS = 1 << 18
# A batch of this many numbers makes calls cheap beside arithmetic, and takes little memory.
BATCH_ELEMENTS = 1 << 22

_SMALL = 2048
_TINY_ARRAY = 200
_lgamma = np.frompyfunc(math.lgamma, 1, 1)
_STIRLING = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)


def floats(x: ArrayLike) -> np.ndarray:
    """`x` in double precision. Array look-alikes stay what they are, so that the same formulas can build a graph."""
    return x.astype(float, copy=False) if hasattr(x, "astype") else np.asarray(x, dtype=float)


def gammaln(x: ArrayLike) -> np.ndarray:
    """Log-gamma. Counts use a table, and small arrays avoid `scipy.special`, whose import outlasts a small model."""
    if isinstance(x, np.ndarray) and x.dtype.kind == "i" and x.size > _SMALL and 0 <= x.min() <= x.max() < _SMALL:
        return np.append(np.inf, gammaln(np.arange(1.0, x.max() + 1))).take(x)
    x = floats(x)
    if 0 < x.size <= _SMALL and x.min() > 0 and x.max() < 1e30:
        return np.asarray(_lgamma(x), dtype=float) if x.size <= _TINY_ARRAY else _stirling(x)
    return scipy.special.gammaln(x)


def _stirling(x: np.ndarray) -> np.ndarray:
    """Stirling's series for log-gamma at `x + 8`, where it has double precision, less the logs of the eight factors."""
    shifted, ends = x + 8, x * (x + 7)
    factors = ends * (ends + 6) * (ends + 10) * (ends + 12)
    series = np.polyval(_STIRLING, 1 / np.square(shifted)) / shifted
    return (x + 7.5) * np.log(shifted) - shifted + math.log(2 * math.pi) / 2 + series - np.log(factors)


def softplus(x: ArrayLike) -> np.ndarray:
    """`log(1 + exp(x))`, in place but for one array. Beyond the cut-off it rounds to `x`."""
    found = np.asarray(np.minimum(x, 40.0))
    return np.maximum(np.log1p(np.exp(found, out=found), out=found), x, out=found)


def sigmoid(x: ArrayLike) -> np.ndarray:
    """`1 / (1 + exp(-x))`, likewise. SciPy's `expit` takes several times as long."""
    found = np.asarray(np.negative(x, dtype=float))
    np.exp(found, out=found)
    found += 1
    return np.reciprocal(found, out=found)


def finite_or_impossible(log_densities: np.ndarray) -> np.ndarray:
    """With minus infinity wherever a log density is not finite."""
    return np.where(np.isfinite(log_densities), log_densities, -np.inf)


def logsumexp(x: np.ndarray, axis: int = -1) -> np.ndarray:
    """Log of a sum of exponentials, without the import or the per-call cost of SciPy's."""
    top = np.max(x, axis=axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0.0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(x - top).sum(axis=axis)) + np.squeeze(top, axis)


def total(x: np.ndarray) -> np.ndarray:
    """Sum over everything but the batch axis."""
    return x.sum(axis=tuple(range(1, x.ndim)), dtype=float)


def aligned(x: np.ndarray, ndim: int) -> np.ndarray:
    """`x` with `ndim` axes after its batch axis, so that it broadcasts as it would without the batch."""
    return x.reshape(len(x), *(1,) * (ndim + 1 - x.ndim), *x.shape[1:])


def batch_size(state: Mapping[str, np.ndarray]) -> int:
    """The length of a state's batch axis."""
    return max((len(value) for value in state.values()), default=1)


def select(state: Mapping[str, np.ndarray], rows: slice | np.ndarray) -> State:
    """Part of a state's batch."""
    return {name: value if len(value) == 1 else value[rows] for name, value in state.items()}


def spliced(own: np.ndarray, other: np.ndarray, sources: np.ndarray, axis: int = -1) -> np.ndarray:
    """Along an axis, item `sources[i]` of `other` in place of item `i`, unless that number is negative.

    An array with one item for a longer batch is taken to be constant.
    """
    if own.shape[axis] < len(sources):
        return own
    found = other.take(sources % other.shape[axis], axis=axis)
    kept = (slice(None),) * (axis % own.ndim) + (sources < 0,)
    found[kept] = own[kept]
    return found


def slices(length: int, step: float) -> Iterator[slice]:
    """Consecutive slices of about `step` items that cover `length`."""
    step = max(int(step), 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def count_below(knots: np.ndarray, x: np.ndarray) -> np.ndarray:
    """How many knots lie below each number. They run along the first axis, and broadcast against `x` on the others."""
    found = np.zeros(x.shape, np.min_scalar_type(len(knots)))
    for part in slices(len(knots), CHUNK_ELEMENTS / max(x.size, 1)):
        found += (knots[part, None] < x).view(np.uint8).sum(axis=0, dtype=found.dtype)
    return found.astype(np.intp)


def compact(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct non-negative integer keys and each key's place among them, in linear time where possible."""
    if keys.size and keys.max() < 8 * keys.size + 1024:
        present = np.bincount(keys) > 0
        return np.flatnonzero(present), (np.cumsum(present) - 1)[keys]
    return np.unique(keys, return_inverse=True)


def distinct_rows(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows made of equally long columns: one position of each distinct row, and each row's place among those."""
    place = np.zeros(len(columns[0]), dtype=np.int64)
    count = min(len(place), 1)
    for column in columns:
        values, codes = np.unique(column, return_inverse=True) if column.dtype.kind == "f" else compact(column)
        keys, place = compact(place * len(values) + codes)
        count = len(keys)
    first = np.empty(count, dtype=np.int64)
    first[place] = np.arange(len(place))
    return first, place


def ramps(counts: np.ndarray) -> np.ndarray:
    """0 to count - 1 for each count, joined."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def scramble(x: np.ndarray) -> np.ndarray:
    """Mix the bits of 64-bit integers, with the constants of the SplitMix64 generator."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(multiplier)
    return x ^ (x >> np.uint64(31))


def eigh(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`numpy.linalg.eigh` for a stack. Order two takes one Jacobi rotation, which beats a LAPACK call for each."""
    if matrices.shape[-1] == 1:
        return matrices[..., 0], np.ones(matrices.shape)
    if matrices.shape[-1] != 2:
        return np.linalg.eigh(matrices)
    first, last, off = matrices[..., 0, 0], matrices[..., 1, 1], matrices[..., 1, 0]
    half = last / 2 - first / 2
    radius = np.abs(half) + np.hypot(half, off)
    tangent = np.where(half < 0, -off, off) / np.where(radius > 0, radius, 1)
    values, cos = np.stack([first - tangent * off, last + tangent * off], axis=-1), 1 / np.hypot(tangent, 1)
    axes = np.stack([cos, tangent * cos, -tangent * cos, cos], axis=-1).reshape(matrices.shape)
    is_reversed = (half < 0)[..., None]
    return np.where(is_reversed, values[..., ::-1], values), np.where(is_reversed[..., None], axes[..., ::-1], axes)


def cholesky(matrices: np.ndarray) -> np.ndarray:
    """Lower Cholesky factors of a stack of matrices; NaN for those that are not positive definite."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.full(matrices.shape, np.nan)
        if len(matrices) == 1:
            return cholesky(matrices[0])[None]
        return np.concatenate([cholesky(half) for half in np.array_split(matrices, 2)])
