"""Reduces batches of new rows, however they are held."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from pymc_conjugate.graph.new_data import as_array
from pymc_conjugate.planning.streaming.reducer import Reducer

type Data = Mapping[str, Any] | Iterable[Mapping[str, Any]]
type Seen = dict[str, Any]
"""The statistics of each observed variable's rows."""


def merged(*parts: Seen) -> Seen:
    """The statistics of all the parts."""
    found = dict(parts[0])
    for part in parts[1:]:
        for name, statistics in part.items():
            found[name] = found[name].plus(statistics) if name in found else statistics
    return found


class Batches:
    """Reduces batches that give the same names. It is all that a worker needs.

    Attributes
    ----------
    reducers
        For each observed variable in the batch: its reducer, and for each input a name in the batch or a value.
    """

    def __init__(self, reducers: list[tuple[Reducer, list[Any]]], fixed: Mapping[str, tuple[Any, Exception]]) -> None:
        self.reducers = reducers
        self._fixed = fixed

    def __call__(self, data: Mapping[str, Any]) -> Seen:
        """The statistics of one batch that is in memory."""
        for name, (value, refusal) in self._fixed.items():
            if not np.array_equal(as_array(name, data[name]), value):
                raise refusal
        found = {}
        for reducer, sources in self.reducers:
            statistics = reducer([as_array(x, data[x]) if type(x) is str else x for x in sources])
            if statistics is not None:
                found[reducer.factor.name] = statistics
        return found

    def reduce(self, data: dict[str, Any]) -> Seen:
        """The statistics of one batch, in memory or in Dask collections."""
        if lazy := [name for name, values in data.items() if hasattr(values, "to_delayed")]:
            from pymc_conjugate.planning.streaming.lazy import reduce_lazily

            return reduce_lazily(self, data, lazy)
        return self(data)


def each_batch(data: Any) -> Iterable[dict[str, Any]]:
    """One batch or many, each as a dict."""
    if type(data) is dict:
        return [data]
    is_one = isinstance(data, Mapping | str | bytes | np.ndarray) or hasattr(data, "columns")
    return map(_as_dict, [data] if is_one or not isinstance(data, Iterable) else data)


def _as_dict(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping) and not hasattr(batch, "columns"):
        raise TypeError(f"A batch must map names to values, as for pm.set_data, not be a {type(batch).__name__}.")
    return {name: batch[name] for name in (batch if isinstance(batch, Mapping) else batch.columns)}
