"""Runs long vectorised work in batches, on several cores where that pays, with a progress bar if it lasts."""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
from rich.progress import Progress
from threadpoolctl import threadpool_limits

from pymc_conjugate.numerics import State, slices

_PATIENCE_SECONDS = 1.0
# In array elements: a batch that amortises the calls and mostly stays in cache, and a job worth starting threads for.
_BATCH_WORK = 3_000_000
_THREADED_WORK = 60_000_000


def with_progress[T](items: Iterable[T], total: int, description: str, *, show: bool) -> Iterator[T]:
    """Yield the items, showing a bar once they have taken longer than a moment."""
    start, bar, task = time.perf_counter(), None, None
    with ExitStack() as stack:
        for done, item in enumerate(items, 1):
            yield item
            if show and bar is None and time.perf_counter() - start > _PATIENCE_SECONDS and done < total:
                bar = stack.enter_context(Progress())
                task = bar.add_task(description, total=total)
            if bar is not None and task is not None:
                bar.update(task, completed=done)


def in_batches(
    compute: Callable[[slice, np.random.Generator], State],
    size: int,
    work: int,
    rng: np.random.Generator | None = None,
    *,
    cores: int = 1,
    progress: str | None = None,
) -> State:
    """Join the results of `compute` over slices of `range(size)`, each item of which costs `work` array elements.

    Each slice has its own generator, so the result does not depend on `cores`.
    """
    work = max(work, 1)
    parts = list(slices(size, max(_BATCH_WORK / work, min(8, 16 * _BATCH_WORK / work))))
    generators = rng.spawn(len(parts)) if rng is not None else [None] * len(parts)
    found: State = {}
    with ExitStack() as stack:
        run: Callable[..., Iterator[State]] = map
        if cores > 1 and len(parts) > 1 and size * work > _THREADED_WORK:
            stack.enter_context(threadpool_limits(1))
            pool = ThreadPoolExecutor(cores)
            stack.callback(pool.shutdown, cancel_futures=True)
            run = pool.map
        results = with_progress(run(compute, parts, generators), len(parts), progress or "", show=bool(progress))
        for result, part in zip(results, parts, strict=True):
            for name, values in result.items():
                if name not in found:
                    found[name] = np.empty((size, *values.shape[1:]), values.dtype)
                found[name][part] = values
    return found
