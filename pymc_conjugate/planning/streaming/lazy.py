"""Reduces Dask collections chunk by chunk, on whatever scheduler is active."""

from collections.abc import Iterable, Mapping
from typing import Any

import dask
import dask.array as da
import numpy as np
from threadpoolctl import threadpool_limits

from pymc_conjugate.errors import BadInputError
from pymc_conjugate.planning.streaming.batches import Batches, Seen, merged

# How many partial results one task adds up.
_FAN_IN = 16


def reduce_lazily(batches: Batches, data: dict[str, Any], lazy: list[str]) -> Seen:
    """Reduce each chunk where it lives, and add up the statistics in a tree."""
    axes = {
        source: axis
        for reducer, sources in batches.reducers
        for source, axis in zip(sources, reducer.intake.row_axes, strict=True)
        if isinstance(source, str)
    }
    cut = [name for name in data if axes.get(name) is not None]
    # Batches whose rows are not along a common axis cannot be cut, and are no larger than the model's own arrays.
    if not set(cut) & set(lazy) or not all(reducer.intake.is_free for reducer, _ in batches.reducers):
        return batches(*dask.compute(data))
    [whole] = dask.compute({name: values for name, values in data.items() if name not in cut})
    # One task holds the reducers, so that they cross the network once for each worker.
    worker = dask.delayed(_Worker(batches, whole, cut), traverse=False)
    parts = [dask.delayed(_Worker.run)(worker, chunk) for chunk in _chunks({name: data[name] for name in cut}, axes)]
    while len(parts) > 1:
        parts = [dask.delayed(merged)(*parts[start : start + _FAN_IN]) for start in range(0, len(parts), _FAN_IN)]
    # Dask's threads already fill the cores, and those of BLAS would spin while they wait for one.
    with threadpool_limits(1, "blas"):
        return parts[0].compute()


class _Worker:
    def __init__(self, batches: Batches, whole: dict[str, Any], names: list[str]) -> None:
        self._batches, self._whole, self._names = batches, whole, names

    def run(self, columns: Iterable[Any]) -> Seen:
        return self._batches(self._whole | dict(zip(self._names, columns, strict=True)))


def _packed(*columns: Any) -> tuple[Any, ...]:
    return columns


def _chunks(columns: dict[str, Any], axes: Mapping[str, Any]) -> Iterable[Any]:
    """Delayed pieces of the columns that hold the same rows."""

    def blocks(name: str, values: Any) -> list[Any]:
        if isinstance(values, da.Array):
            values = values.rechunk({axis: -1 for axis in range(values.ndim) if axis != axes[name]})
        return list(np.ravel(values.to_delayed()))

    def is_sized(values: Any) -> bool:
        return not hasattr(values, "to_delayed") or (isinstance(values, da.Array) and not np.isnan(values.size))

    first = next(iter(columns.values()))
    if all(hasattr(x, "to_dask_array") and x.npartitions == first.npartitions for x in columns.values()):
        # Columns of one table are read together. Dask would join small partitions, which only costs memory here.
        with dask.config.set({"optimization.tune.active": False}):
            others = list(columns.values())[1:]
            packed = first.map_partitions(
                _packed, *others, meta=(None, object), align_dataframes=False, enforce_metadata=False
            )
            return packed.to_delayed()
    arrays = {
        name: values.to_dask_array(lengths=True) if hasattr(values, "to_dask_array") else da.asarray(values)
        for name, values in columns.items()
    }
    arrays = {name: x if is_sized(x) else x.copy().compute_chunk_sizes() for name, x in arrays.items()}
    lengths = {name: x.shape[axes[name]] if x.ndim > axes[name] else 1 for name, x in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise BadInputError(f"Unequal lengths: {', '.join(f'{name} has {n}' for name, n in lengths.items())}.")
    finest = max((x.chunks[axes[name]] for name, x in arrays.items()), key=len)
    return zip(*(blocks(name, x.rechunk({axes[name]: finest})) for name, x in arrays.items()), strict=True)
