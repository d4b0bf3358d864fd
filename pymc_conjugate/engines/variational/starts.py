"""Finds where to start: from several guesses at a mixture's labels, tried on a sample of the rows."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import scipy

from pymc_conjugate.engines.variational.ascent import Climb, Point, climb, sweep, update_globals
from pymc_conjugate.engines.variational.rows import pilot_rows, sample_rows
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.families.clusters import k_means
from pymc_conjugate.numerics import EPSILON
from pymc_conjugate.planning.variational.labels import LabelBatch
from pymc_conjugate.planning.variational.local import Batch, Local
from pymc_conjugate.planning.variational.objective import Objective

STARTS = 8
_SEED_TRIES = 4
# Terms this many times the size of a row's log density have cancelled too many digits.
_MOST_CANCELLATION = 1e5


class _Sample(NamedTuple):
    local: Local
    rows: np.ndarray
    batch: Batch
    scale: float


def _pilot(objective: Objective, count: int, rng: np.random.Generator) -> list[_Sample]:
    chosen = [(local, sample_rows(local.size, count, rng)) for local in objective.locals]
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
    count = pilot_rows(objective)
    while count < objective.longest_local:
        # A sample may lack the few rows that inform an element with a flat prior.
        with suppress(NotConjugateError):
            return _best_on_sample(objective, count, rng, starts, on_step)
        count *= 8
    return _best_on_sample(objective, count, rng, starts, on_step)


def _best_on_sample(
    objective: Objective, count: int, rng: np.random.Generator, starts: int, on_step: Callable[[float], None]
) -> Point:
    pilot = _pilot(objective, count, rng)
    point = _point(objective, pilot, {})
    q = update_globals(objective, point)
    is_accurate = (
        q.noise(objective.padded(objective.fixed) + point.totals) < _MOST_CANCELLATION * EPSILON * objective.rows
    )
    if not is_accurate and np.isfinite(q.gaussian.mean).all():
        objective.recentre(q.gaussian.mean)
        pilot = _pilot(objective, count, rng)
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

    # The most promising goes first, so that the others can be given up early.
    firsts = [(point, sweep(objective, batches, point)) for point in points]
    for point, first in sorted(firsts, key=lambda pair: -np.nan_to_num(pair[1].elbo, nan=-np.inf)):
        try:
            found = climb(
                objective,
                lambda: batches,
                first,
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
                # The best of several seeds usually finds the clusters; single ones vary more.
                members = k_means(values, count, rng, tries=1 if number % 3 else _SEED_TRIES)
                key.append(np.round(members.mean(axis=1) * 100).tobytes())
                members = members if objective.ordered else _matched(members, batch.log_odds(priors))
                guess[local.name] = (members + 1e-3 / len(rows)) / (1 + 1e-3 * count / len(rows))
            elif number < count and _has_known_centres(objective, local):
                key.append(bytes([number % 256]))
                guess[local.name] = np.eye(count)[:, [number]].repeat(len(rows), axis=1)
            else:
                key.append(bytes([number % 256]))
                guess[local.name] = _seeded(len(rows), count, 2 + 2 * objective.global_size // count, rng)
        if tuple(key) not in seen:
            seen.add(tuple(key))
            yield guess
    if starts > 2:
        yield {}


def _has_known_centres(objective: Objective, local: Local) -> bool:
    """Whether the labels choose among priors that lie at fixed places, as a spike and a slab do.

    Any share of the spike pins the latent there for good, so each component needs a start to itself.
    """
    mask, parts = objective.graph.expressions.mask, local.label.components if local.label else ()
    return any(mask(part.factor.value) and not mask(part.factor.params.get("mu")) for part in parts)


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
    values = np.ascontiguousarray(np.concatenate(found), dtype=float)
    spread = values.std(axis=1, keepdims=True)
    return (values - values.mean(axis=1, keepdims=True)) / np.where(spread > 0, spread, 1.0)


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
