"""Times `solve`, `update`, `draw`, `prob_best` and streaming from Parquet.

python benchmarks/streaming.py [--rows 100000000] [--cpu]
"""

import argparse
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pymc as pm

import pymc_conjugate as pmc

ARMS, GROUPS, ROWS_PER_FILE = 10, 1000, 2_000_000


def best_of(repeats, clock, call, *arguments):
    times = []
    for _ in range(repeats):
        start = clock()
        call(*arguments)
        times.append(clock() - start)
    return min(times)


def bandit():
    with pm.Model(coords={"arm": range(ARMS)}) as model:
        pulled = pm.Data("pulled", np.zeros(0, dtype=int))
        pm.Bernoulli("reward", pm.Beta("p", 1, 1, dims="arm")[pulled], observed=[])
    return model


def regression():
    with pm.Model() as model:
        tau = pm.Gamma("tau", 2, 2)
        b = pm.Normal("b", 0, tau=tau / 100, shape=2)
        pm.Normal("y", b[0] + b[1] * pm.Data("x", np.zeros(0)), tau=tau, observed=[])
    return model


def regression_by_group():
    with pm.Model() as model:
        tau = pm.Gamma("tau", 2, 2)
        level = pm.Normal("level", 0, tau=tau / 100, shape=GROUPS)[pm.Data("group", np.zeros(0, dtype=int))]
        pm.Normal("y", level + pm.Normal("b", 0, tau=tau / 100) * pm.Data("x", np.zeros(0)), tau=tau, observed=[])
    return model


def steps(posterior, batches, rng):
    for batch in batches:
        posterior = posterior.update(batch)
        posterior.draw(rng)


def small_calls(clock):
    rng = np.random.default_rng(0)
    print(f"repeated solve, 10 arms: {1e3 * best_of(20, clock, pmc.solve, bandit()):.1f} ms")
    pulls = [{"pulled": rng.integers(ARMS, size=3), "reward": rng.integers(2, size=3)} for _ in range(2000)]
    points = [{"x": rng.normal(size=3), "y": rng.normal(size=3)} for _ in range(50)]
    for name, model, batches in (
        ("10-arm Beta-Bernoulli", bandit(), pulls),
        ("Normal-Gamma line", regression(), points),
    ):
        seconds = best_of(5, clock, steps, pmc.solve(model), batches, rng) / len(batches)
        print(f"update with 3 rows and draw, {name}: {1e6 * seconds:,.0f} us")
    visits = rng.integers(100, 100_000, size=(10_000, 4))
    with pm.Model():
        rate = pm.Beta("p", 1, 1, shape=visits.shape)
        pm.Binomial("sales", visits, rate, observed=rng.binomial(visits, 0.05))
        seconds = best_of(3, clock, pmc.solve().prob_best, "p", "p_dim_1")
    print(f"prob_best, 10,000 experiments of 4 arms: {seconds:.2f} s")


def write_parquet(folder, rows):
    import pandas as pd

    rng = np.random.default_rng(0)
    for number, start in enumerate(range(0, rows, ROWS_PER_FILE)):
        size = min(ROWS_PER_FILE, rows - start)
        pulled, x = rng.integers(ARMS, size=size), rng.normal(size=size)
        reward = (rng.random(size) < (pulled + 1) / 20).astype(int)
        frame = pd.DataFrame({"pulled": pulled, "reward": reward, "x": x, "y": 1 + 2 * x + rng.normal(size=size)})
        frame["group"] = rng.integers(GROUPS, size=size)
        frame.to_parquet(Path(folder) / f"{number}.parquet")


def from_parquet(folder, build, columns, clock):
    import dask.dataframe as dd

    table, posterior = dd.read_parquet(folder, columns=columns), pmc.solve(build())
    updating = best_of(2, clock, lambda: posterior.update(table).log_evidence)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    summing = best_of(2, clock, lambda: table.sum().compute())
    print(
        f"{len(table):,} rows from Parquet, {build.__name__}: {updating:.2f} s, {updating / summing:.2f} times reading"
        f" and summing; updating peaked at {peak / 1e9:.2f} GB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=100_000_000, help="rows of Parquet, 20 bytes each on disk")
    parser.add_argument("--cpu", action="store_true", help="measure CPU time, for a machine that is busy")
    options = parser.parse_args()
    clock = time.process_time if options.cpu else time.perf_counter
    small_calls(clock)
    if not options.rows:
        return
    # Each job has a process of its own, so that its peak memory is its own.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        pool.submit(write_parquet, folder, options.rows).result()
        for build, columns in (
            (bandit, ["pulled", "reward"]),
            (regression, ["x", "y"]),
            (regression_by_group, ["group", "x", "y"]),
        ):
            pool.submit(from_parquet, folder, build, columns, clock).result()


if __name__ == "__main__":
    main()
