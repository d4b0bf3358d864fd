"""Simulation-based calibration of every route and family, with rank plots.

Parameters and data are drawn from a model's prior, and the model is sampled given those data. If the sampler is
right, the rank of each true value among its draws is uniform.
"""

import argparse
import sys
import time
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import scipy.special
import scipy.stats
from calibration_models import SCENARIOS
from matplotlib.figure import Figure
from pymc.logprob.basic import conditional_logp
from pytensor.compile.mode import Mode
from pytensor.graph import vectorize_graph
from threadpoolctl import threadpool_limits

import pymc_conjugate as pmc

FALSE_ALARM_RATE = 0.01
_PYTHON = Mode(linker="py", optimizer=None)
_KEPT_DRAWS, _THINNING = 100, 10
_DEGREES = 4


class Ranks(NamedTuple):
    """Ranks scaled to (0, 1), as (simulation, quantity), how many were refused, and what ran in the rest."""

    quantities: list[str]
    values: np.ndarray
    refused: int
    kernels: Counter

    def p_values(self):
        """Neyman's smooth test of uniformity, which is sensitive to errors of location, spread, skew and tails."""
        degrees = np.arange(1, _DEGREES + 1)
        moments = scipy.special.eval_legendre(degrees, 2 * self.values[..., None] - 1).mean(axis=0)
        return scipy.stats.chi2.sf(len(self.values) * (moments**2 @ (2 * degrees + 1)), _DEGREES)

    def p_value(self):
        """The smallest p-value, with Bonferroni's correction for the number of quantities."""
        return min(self.p_values().min() * len(self.quantities), 1.0)


def _log_likelihood(prior, latents):
    """The log likelihood of a batch of latents. Its rank exposes a sampler that ignores the data."""
    values = {rv: rv.type(rv.name) for rv in prior.free_RVs}
    y = values[prior["y"]]
    batches = {values[rv]: pt.tensor(dtype=rv.dtype, shape=(None, *rv.type.shape)) for rv in latents}
    term = vectorize_graph(conditional_logp(values)[y].sum(), batches)
    return pytensor.function([y, *batches.values()], term, mode=_PYTHON, on_unused_input="ignore")


def simulate(name, simulations, seed=0):
    """The ranks for one of `SCENARIOS`."""
    route, declare = SCENARIOS[name]
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    with pm.Model() as prior:
        declare(None)
    latents = [rv for rv in prior.free_RVs if rv.name != "y"]
    log_likelihood = _log_likelihood(prior, latents)
    thinning, ranks, kernels = 1 if route == "exact" else _THINNING, [], Counter()
    for y, *truth in zip(*pm.draw([prior["y"], *latents], simulations, rng, mode=_PYTHON), strict=True):
        seed = int(rng.integers(1 << 32))
        with pm.Model():
            declare(y)
            try:
                tree = pmc.sample(_KEPT_DRAWS * thinning // 2, method=route, chains=2, random_seed=seed, quiet=True)
            except pmc.NotConjugateError:
                continue
        attrs = tree.posterior.attrs
        kernels[attrs.get("conjugate_moves") or attrs.get("conjugate_kernel") or attrs["conjugate_method"]] += 1
        draws = (tree.posterior[rv.name].values[:, ::thinning] for rv in latents)
        pooled = [np.concatenate([[true], *chains]) for true, chains in zip(truth, draws, strict=True)]
        table = np.column_stack([*(x.reshape(len(x), -1) for x in pooled), log_likelihood(y, *pooled)])
        # Spreading each rank evenly over its ties makes it exactly uniform, for discrete quantities too.
        ties = (table == table[0]).sum(axis=0)
        ranks.append(((table < table[0]).sum(axis=0) + ties * rng.random(len(ties))) / len(table))
    elements = [
        f"{rv.name}{list(at) or ''}" for rv, x in zip(latents, truth, strict=True) for at in np.ndindex(x.shape)
    ]
    quantities = [*elements, "log likelihood"]
    return Ranks(quantities, np.reshape(ranks, (-1, len(quantities))), simulations - len(ranks), kernels)


def _timed(name, simulations, seed):
    start = time.process_time()
    with threadpool_limits(1):
        return simulate(name, simulations, seed), time.process_time() - start


def plot(results):
    """One panel for each scenario: the ranks' distribution function less the uniform one, for each quantity."""
    columns = min(len(results), 6)
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(max(3.1 * columns, 9), 2.1 * rows + 0.7), layout="constrained")
    grid = np.linspace(0, 1, 101)
    for place, (name, ranks) in enumerate(results.items(), 1):
        axis, count = figure.add_subplot(rows, columns, place), max(len(ranks.values), 1)
        differences = (ranks.values[:, None] <= grid[:, None]).sum(axis=0) / count - grid[:, None]
        limit = scipy.stats.kstwo.isf(FALSE_ALARM_RATE / len(ranks.quantities), count)
        axis.axhspan(-limit, limit, color="0.92")
        axis.plot(grid, differences[:, :-1], color="tab:blue", linewidth=0.7, alpha=0.7)
        axis.plot(grid, differences[:, -1], color="tab:orange", linewidth=1.3)
        axis.set(xlim=(0, 1), xticks=[0, 0.5, 1])
        axis.set_ylim(np.array([-1.3, 1.3]) * max(limit, np.abs(differences).max()))
        axis.set_title(name, fontsize=10)
    figure.supxlabel(
        "Rank of the true value (blue: each element; orange: log likelihood; grey: 99% band for the panel)"
    )
    figure.supylabel("ECDF minus uniform")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=[""], help="run only the scenarios whose names hold one of these"
    )
    parser.add_argument("--simulations", type=int, default=250)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", type=Path, default=Path("figures/calibration.png"))
    arguments = parser.parse_args()
    names = sorted(name for name in SCENARIOS if any(pattern in name for pattern in arguments.patterns))
    if not names:
        parser.error(f"no scenario matches; there are {', '.join(SCENARIOS)}")
    results, failed = {}, []
    print(f"{'scenario':32}{'refused':>8}{'p':>9}{'CPU s':>7}  {'least uniform':16}what ran")
    with ProcessPoolExecutor() as pool:
        run = pool.map if len(names) > 1 else map
        timed = run(partial(_timed, simulations=arguments.simulations, seed=arguments.seed), names)
        for name, (ranks, seconds) in zip(names, timed, strict=True):
            results[name], worst = ranks, ranks.quantities[ranks.p_values().argmin()]
            if not ranks.p_value() > FALSE_ALARM_RATE / len(names):
                failed.append(name)
            ran = ", ".join(f"{count} {kernel}" for kernel, count in ranks.kernels.most_common())
            print(f"{name:32}{ranks.refused:8}{ranks.p_value():9.2g}{seconds:7.0f}  {worst:16}{ran}", flush=True)
    arguments.figure.parent.mkdir(parents=True, exist_ok=True)
    plot(results).savefig(arguments.figure, dpi=80)
    print(f"Not calibrated: {', '.join(failed)}." if failed else "All calibrated.", f"Rank plots: {arguments.figure}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
