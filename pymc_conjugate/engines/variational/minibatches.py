"""Samples of the rows, and a fit from several that knows its own error."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pymc_conjugate.engines.variational.ascent import (
    Batches,
    Climb,
    Point,
    Sweep,
    climb,
    require_finite,
    sweep,
    update_globals,
)
from pymc_conjugate.engines.variational.cavi import level_gain
from pymc_conjugate.engines.variational.mean_field import draw_globals
from pymc_conjugate.engines.variational.starts import pilot_rows, sample_rows
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.numerics import slices
from pymc_conjugate.planning.variational.global_step import Globals
from pymc_conjugate.planning.variational.local import Batch
from pymc_conjugate.planning.variational.objective import CHUNK_ROWS, Objective

_REFITS = 8
_MOST_SWEEPS = 300
_STANDARD_ERRORS = 2.5
_DRAWS = 100


def minibatch(objective: Objective, count: int, rng: np.random.Generator) -> Iterator[tuple[Batch, float]]:
    """`count` random rows of each local variable, a chunk at a time."""
    for local in objective.locals:
        for part in slices(min(count, local.size), CHUNK_ROWS):
            # Each chunk samples a run of the data of its own, so nothing as long as the batch is held either.
            start, stop = (end * local.size // min(count, local.size) for end in (part.start, part.stop))
            rows = start + sample_rows(stop - start, part.stop - part.start, rng)
            yield local.batch(rows), (stop - start) / len(rows)


class _Tilt(NamedTuple):
    """A term of the ELBO that is linear in the statistics."""

    coefficients: np.ndarray

    def update(self, statistics: np.ndarray, totals: np.ndarray, scale: float) -> float:
        totals[: len(self.coefficients)] += scale * self.coefficients
        return scale * float(self.coefficients @ statistics[: len(self.coefficients)])


def _refit(objective: Objective, start: Point, count: int, rng: np.random.Generator) -> tuple[Sweep, float]:
    """About the optimum for `count` fresh rows, and their estimate of the ELBO at `start`.

    They are read once, for the gradient; a few others, which are held, give the curvature.
    """
    held = list(minibatch(objective, max(pilot_rows(objective), CHUNK_ROWS), rng))
    wanted, own = (sweep(objective, rows, start) for rows in (minibatch(objective, count, rng), held))
    tilted: Batches = [*held, (_Tilt(objective.padded(wanted.totals) - own.totals), 1.0)]
    found = climb(
        objective, lambda: tilted, start, max_iter=_MOST_SWEEPS, tolerance=level_gain(objective), on_step=lambda _: None
    )
    if not found.converged:
        raise NotConjugateError("a refit did not converge")
    return found.last, wanted.elbo


def average_of_refits(objective: Objective, start: Point, rows: float, rng: np.random.Generator) -> Climb | None:
    """The average of several optima near `start` that share `rows` fresh rows, or None if one cannot be found.

    The size of a step says little of the way left, since sweeps creep wherever labels are uncertain. Independent
    fits that each run to their end have no such lag, and their spread gives the error of their average.
    """
    count = int(rows / _REFITS) + 1
    try:
        refits, elbos = zip(*(_refit(objective, start, count, rng) for _ in range(_REFITS)), strict=True)
        totals = np.mean([objective.padded(refit.totals) for refit in refits], axis=0)
        moments = np.mean([update_globals(objective, refit.point).moments for refit in refits], axis=0)
        last = require_finite(sweep(objective, minibatch(objective, count, rng), Point(totals, moments)))
    except NotConjugateError:
        return None

    def draws(q: Globals) -> np.ndarray:
        state = draw_globals(objective, q, _DRAWS, rng)[0]
        return np.concatenate([values.reshape(_DRAWS, -1) for values in state.values()], axis=1)

    error = np.std([draws(refit.q).mean(axis=0) for refit in refits], axis=0, ddof=1) / _REFITS**0.5
    sd, elbo = draws(last.q).std(axis=0), float(np.mean([*elbos, last.elbo]))
    stray = _STANDARD_ERRORS * float(np.max(error[sd > 0] / sd[sd > 0], initial=0.0))
    return Climb(last._replace(elbo=elbo), [elbo], True, stray)
