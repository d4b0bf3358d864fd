"""Finds where to start: from several guesses at a mixture's labels, tried on a sample of the rows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy

from pymc_conjugate.engines.variational.ascent import Climb, Point, climb, update_globals
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.numerics import EPSILON
from pymc_conjugate.planning.variational.labels import LabelBatch
from pymc_conjugate.planning.variational.local import Batch, Local
from pymc_conjugate.planning.variational.objective import Objective

STARTS = 8
_PILOT_ROWS = 4096
_PILOT_ROWS_PER_UNKNOWN = 20
# Terms this many times the size of a row's log density have cancelled too many digits.
_MOST_CANCELLATION = 1e5


class _Sample(NamedTuple):
    local: Local
    rows: np.ndarray
    batch: Batch
    scale: float


def pilot_rows(objective: Objective) -> int:
    """How many rows of each local variable the starts are tried on."""
    return max(_PILOT_ROWS, _PILOT_ROWS_PER_UNKNOWN * objective.global_size)


def sample_rows(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` of `size` rows, or all; one from each of equal runs, which needs no memory for the others."""
    if count >= size:
        return np.arange(size)
    return np.minimum((np.arange(count) + rng.random(count)) * (size / count), size - 1).astype(np.intp)


def _pilot(objective: Objective, rng: np.random.Generator) -> list[_Sample]:
    chosen = [(local, sample_rows(local.size, pilot_rows(objective), rng)) for local in objective.locals]
    return [_Sample(local, rows, local.batch(rows), local.size / len(rows)) for local, rows in chosen if len(rows)]


def _point(objective: Objective, pilot: list[_Sample], guesses: dict[str, np.ndarray], share: float = 1.0) -> Point:
    totals = objective.padded(np.zeros(1))
    for local, _, batch, scale in pilot:
        if isinstance(batch, LabelBatch) and local.name in guesses:
            batch.add(guesses[local.name], totals, share * scale)
        else:
            batch.start(totals, share * scale)
    return Point(totals, np.ones(1))


def best_start(objective: Objective, rng: np.random.Generator, starts: int, on_step: Callable[[float], None]) -> Point:
    """Reduce the rows that can be, and return the point to go on from."""
    objective.reduce()
    pilot = _pilot(objective, rng)
    point = _point(objective, pilot, {})
    q = update_globals(objective, point)
    is_accurate = (
        q.noise(objective.padded(objective.fixed) + point.totals) < _MOST_CANCELLATION * EPSILON * objective.rows
    )
    if not is_accurate and np.isfinite(q.gaussian.mean).all():
        objective.recentre(q.gaussian.mean)
        pilot = _pilot(objective, rng)
        point = _point(objective, pilot, {})
    is_whole = all(sample.scale == 1 for sample in pilot)
    has_labels = any(sample.local.label for sample in pilot)
    if has_labels:
        points = [_point(objective, pilot, guess) for guess in _guesses(objective, pilot, starts, rng)]
    else:
        points = [point._replace(moments=moments) for moments in objective.step.scale_starts()[:starts]]
    if is_whole and len(points) == 1:
        return points[0]
    batches = [(sample.batch, sample.scale) for sample in pilot]
    sweeps, tolerance, patience = (200, 1e-6, 1000) if is_whole and has_labels else (60, 1e-5, 20)
    best, goal, errors = None, (False, -np.inf), []

    def is_hopeless(elbo: list[float]) -> bool:
        return goal[0] and len(elbo) > 3 and elbo[-1] + patience * (elbo[-1] - elbo[-4]) / 3 < goal[1]

    for point in points:
        try:
            found = climb(
                objective,
                lambda: batches,
                point,
                max_iter=sweeps,
                tolerance=tolerance * objective.rows,
                on_step=on_step,
                is_hopeless=is_hopeless,
            )
        except NotConjugateError as error:
            errors.append(error)
            continue
        if (score := (_is_in_order(objective, found), found.last.elbo)) > goal:
            # On the whole data the winner runs again, which gives its ELBO a history.
            best, goal = point if is_whole else found.last.point, score
    if best is None:
        raise errors[0]
    return best


def _is_in_order(objective: Objective, run: Climb) -> bool:
    means = objective.split(run.last.q.gaussian.mean[:, None])
    return all(np.all(np.diff(means[name]) > 0) for name in objective.ordered if name in means)


def _guesses(
    objective: Objective, pilot: list[_Sample], starts: int, rng: np.random.Generator
) -> Iterator[dict[str, np.ndarray]]:
    """Probabilities of the labels: by turns from clusters of the data and from a few random rows, then all equal."""
    labelled = [(sample, sample.local.label.count) for sample in pilot if sample.local.label]
    data = {sample.local.name: _observations(objective, sample) for sample, _ in labelled}
    # With the weight of about one row, the components are still their priors.
    priors = update_globals(objective, _point(objective, pilot, {}, 1 / objective.local_rows)).statistics
    seen = set()
    for number in range(starts - (starts > 2)):
        guess, key = {}, []
        for (local, rows, batch, _), count in labelled:
            if number % 3 < 2 and (values := data[local.name]) is not None and isinstance(batch, LabelBatch):
                members = _clusters(values, count, rng)
                key.append(np.round(members.mean(axis=1) * 100).tobytes())
                members = members if objective.ordered else _matched(members, batch.log_odds(priors))
                guess[local.name] = (members + 1e-3 / len(rows)) / (1 + 1e-3 * count / len(rows))
            else:
                key.append(bytes([number % 256]))
                guess[local.name] = _seeded(len(rows), count, 2 + 2 * objective.global_size // count, rng)
        if tuple(key) not in seen:
            seen.add(tuple(key))
            yield guess
    if starts > 2:
        yield {}


def _observations(objective: Objective, sample: _Sample) -> np.ndarray | None:
    """The standardised numbers that each label's rows observe, as (number, label)."""
    expressions, (local, rows, _, _), found = objective.graph.expressions, sample, []
    for factor, category, _, owner in local.label.components if local.label else ():
        if category or factor.kind == "Categorical" or expressions.mask(factor.value):
            continue
        values = np.asarray(expressions.value(factor.value))
        if owner is None and not values.size % local.size:
            found.append(values.reshape(local.size, -1)[rows].T)
        elif owner is not None and values.size == len(owner):
            sums, counts = (np.bincount(owner, x, local.size)[None, rows] for x in (values.ravel(), None))
            found.append(sums / np.maximum(counts, 1))
    if not found:
        return None
    values = np.concatenate(found, dtype=float)
    spread = values.std(axis=1, keepdims=True)
    return (values - values.mean(axis=1, keepdims=True)) / np.where(spread > 0, spread, 1.0)


def _clusters(values: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Memberships as (cluster, label) after k-means++ and a few of Lloyd's steps, in order of the first number."""
    nearest, centres = np.full(values.shape[1], np.inf), np.empty((count, len(values)))
    for k in range(count):
        odds = np.cumsum(nearest + 1e-12) if k else np.arange(1.0, len(nearest) + 1)
        centres[k] = values[:, np.searchsorted(odds, rng.random() * odds[-1])]
        nearest = np.minimum(nearest, np.square(values - centres[k, :, None]).sum(axis=0))
    for _ in range(8):
        closeness = centres @ values - np.square(centres).sum(axis=1, keepdims=True) / 2
        members = (closeness == closeness.max(axis=0)).astype(float)
        members /= members.sum(axis=0)
        sizes = members.sum(axis=1, keepdims=True)
        centres = np.where(sizes > 0, members @ values.T / np.maximum(sizes, 1e-9), centres)
    return members[np.argsort(centres[:, 0])]


def _matched(members: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """The clusters in the order of the components whose priors suit them best."""
    scores = log_odds @ members.T
    if not np.isfinite(scores).all() or np.allclose(scores, scores[:1]):
        return members
    return members[scipy.optimize.linear_sum_assignment(scores, maximize=True)[1]]


def _seeded(size: int, count: int, seeds: int, rng: np.random.Generator) -> np.ndarray:
    """Weights that give each component mostly a few random rows. Random labels would average out to a saddle point."""
    weights = np.full((count, size), 0.1 / count)
    np.add.at(weights, (np.arange(count)[:, None], rng.integers(size, size=(count, seeds))), 0.9 * size / count / seeds)
    return weights
