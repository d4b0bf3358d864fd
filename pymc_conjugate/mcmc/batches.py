"""Runs long vectorised work in batches, on several cores where that pays, with a progress bar if it lasts."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache

import numpy as np
from rich.progress import Progress
from threadpoolctl import threadpool_limits

from pymc_conjugate.numerics import State, slices

_PATIENCE_SECONDS = 1.0
# In array elements: a batch that amortises the calls and mostly stays in cache, and a job worth starting threads for.
_BATCH_WORK = 3_000_000
_THREADED_WORK = 60_000_000
# Just under the most to which glibc raises its mmap threshold.
_REUSED_BYTES = 31 << 20


@cache
def reuse_freed_memory() -> None:
    """Have the allocator keep a batch's arrays for the next, which otherwise spends a third of its time on page faults.

    Once glibc has freed a mapped block, it takes smaller ones from the heap, and keeps twice that size for reuse (the
    dynamic mmap threshold of mallopt(3)). The block is never touched, so it costs no memory, and other allocators
    just hand it back.
    """
    with suppress(MemoryError):
        np.empty(_REUSED_BYTES, dtype=np.uint8)


def with_progress[T](items: Iterable[T], total: int, description: str, *, show: bool) -> Generator[T, None, None]:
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


@contextmanager
def threaded_map(cores: int) -> Iterator[Callable[..., Iterator]]:
    """A `map` on so many threads, each of which has one thread of BLAS."""
    reuse_freed_memory()
    if cores == 1:
        yield map
        return
    with threadpool_limits(1), ExitStack() as stack:
        pool = ThreadPoolExecutor(cores)
        stack.callback(pool.shutdown, cancel_futures=True)
        yield pool.map


def in_batches(
    compute: Callable[[slice, np.random.Generator], State],
    size: int,
    work: int,
    rng: np.random.Generator | None = None,
    *,
    cores: int = 1,
    progress: str | None = None,
    least: int = 1,
) -> State:
    """Join the results of `compute` over slices of `range(size)`, each item of which costs `work` array elements.

    Each slice has its own generator, so the result does not depend on `cores`. All but the last have `least` items
    or more.
    """
    found: State = {}

    def fill(part: slice, rng: np.random.Generator) -> None:
        _store(found, size, part, compute(part, rng))

    with closing(_finished(fill, size, work, rng, cores, progress, least)) as batches:
        list(batches)
    return found


def along_chains(
    compute: Callable[[np.ndarray, np.random.Generator], State],
    shape: tuple[int, int],
    work: int,
    rng: np.random.Generator | None = None,
    *,
    cores: int = 1,
    progress: str | None = None,
    least: int = 1,
) -> State:
    """Like `in_batches`, over rows that lie chain after chain. On Ctrl-C, the steps that every chain has finished.

    `shape` is (chain, step). All chains advance together, and `compute` is given the numbers of its rows.
    """
    chains, size, done = shape[0], shape[0] * shape[1], 0
    rows = np.arange(size).reshape(shape).T.ravel()
    found: State = {}

    def fill(part: slice, rng: np.random.Generator) -> None:
        _store(found, size, rows[part], compute(rows[part], rng))

    try:
        with closing(_finished(fill, size, work, rng, cores, progress, least)) as batches:
            for part in batches:
                done = part.stop // chains
    except KeyboardInterrupt:
        if not done:
            raise
    return first_steps(found, chains, done)


def first_steps(arrays: State, chains: int, steps: int) -> State:
    """The start of each chain, in arrays that hold chain after chain."""
    return {
        name: x.reshape(chains, len(x) // chains, *x.shape[1:])[:, :steps].reshape(chains * steps, *x.shape[1:])
        for name, x in arrays.items()
    }


def _store(found: State, size: int, rows: slice | np.ndarray, result: State) -> None:
    for name, values in result.items():
        if name not in found:
            # Another thread may have made the array meanwhile.
            found.setdefault(name, np.empty((size, *values.shape[1:]), values.dtype))
        found[name][rows] = values


def _finished(
    fill: Callable[[slice, np.random.Generator], None],
    size: int,
    work: int,
    rng: np.random.Generator | None,
    cores: int,
    progress: str | None,
    least: int,
) -> Generator[slice, None, None]:
    """Each batch's slice once it is filled, in order."""
    work = max(work, 1)
    # Compiled factorisations serve four values at once, so a dear batch of five would cost as much as one of eight.
    few = next((count for count in (8, 4) if count * work <= 16 * _BATCH_WORK), 16 * _BATCH_WORK / work)
    parts = list(slices(size, max(_BATCH_WORK / work, few, least)))
    generators = rng.spawn(len(parts)) if rng is not None else [None] * len(parts)
    with threaded_map(cores if len(parts) > 1 and size * work > _THREADED_WORK else 1) as run:
        results = with_progress(run(fill, parts, generators), len(parts), progress or "", show=bool(progress))
        yield from (part for _, part in zip(results, parts, strict=True))
