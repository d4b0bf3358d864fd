"""Variables with one element for each row of the data: mixture labels, and the scales that make a row Gaussian.

None is ever stored. A batch of rows takes the global statistics to its best factor of q, and returns what that says.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pytensor.tensor as pt

from pymc_conjugate.families.row_forms import Form, Gathered, Squares
from pymc_conjugate.families.shared_columns import SharedColumns
from pymc_conjugate.graph.inverse_links import linear_predictor
from pymc_conjugate.graph.links import chosen_probability
from pymc_conjugate.graph.mixtures import Component, Label
from pymc_conjugate.graph.model import Factor, ModelGraph
from pymc_conjugate.numerics import LOG_2PI, TINY, gammaln, logsumexp, ramps
from pymc_conjugate.planning.variational.sites import Site, Sites, constant

# Rows of one label up to this many get forms of their own, which are dense; more share sparse ones.
_MOST_SEPARATE = 16


class Summand(Protocol):
    """A part of the ELBO that a sweep updates."""

    def update(self, statistics: np.ndarray, totals: np.ndarray, scale: float) -> float:
        """Add `scale` times the rows' coefficients of the statistics to `totals`. Returns their part of the ELBO."""


class Batch(Summand, Protocol):
    """Some rows of a local variable."""

    def start(self, totals: np.ndarray, scale: float) -> None:
        """Add the coefficients under a factor that knows nothing of the global ones."""

    def slack(self, statistics: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """A function from the statistics at some points to how far the bound of `update` falls short there."""

    def exact(self, points: np.ndarray) -> np.ndarray:
        """Each row's log density with the local variable integrated out, from the statistics at some points."""


class Local(NamedTuple):
    """`size` independent elements, of which `batch` reads any. `label` says whether they are mixture labels."""

    name: str
    size: int
    batch: Callable[[np.ndarray], Batch]
    label: Label | None = None


def add_forms(forms: Sequence[Form], weights: np.ndarray, totals: np.ndarray, scale: float = 1.0) -> None:
    """Add the coefficients of the statistics in the weighted sum of some rows to `totals`."""
    for form in forms:
        np.add.at(totals, form.ids, scale * form.summed(weights))


def _exponentiate(odds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn log odds into odds in place. Returns their sums, and the log normaliser of all labels together."""
    top = odds.max(axis=0)
    odds -= top
    sums = np.exp(odds, out=odds).sum(axis=0)
    return sums, top.sum(axis=-1) + np.log(sums).sum(axis=-1)


class LabelBatch:
    """Labels, with the forms of their log odds for each value."""

    def __init__(self, count: int, forms: list[list[Form]]) -> None:
        self._shape, self._shared = (len(forms), count), SharedColumns(count, forms)

    def log_odds(self, statistics: np.ndarray) -> np.ndarray:
        """The expected log density of each label with its rows, as (value, ..., label)."""
        found = self._shared.rows(statistics)
        for value, form in self._shared.others:
            found[value] += form.rows(statistics)
        return found

    def responsibilities(self, statistics: np.ndarray) -> tuple[np.ndarray, float]:
        """The labels' probabilities as (value, label), and their part of the ELBO."""
        odds = self.log_odds(statistics)
        sums, value = _exponentiate(odds)
        odds /= sums
        return odds, float(value)

    def add(self, responsibilities: np.ndarray, totals: np.ndarray, scale: float) -> None:
        """Add the coefficients of the statistics under these probabilities."""
        self._shared.add(responsibilities, totals, scale)
        for value, form in self._shared.others:
            add_forms([form], responsibilities[value], totals, scale)

    def update(self, statistics: np.ndarray, totals: np.ndarray, scale: float) -> float:
        responsibilities, value = self.responsibilities(statistics)
        self.add(responsibilities, totals, scale)
        return scale * value

    def start(self, totals: np.ndarray, scale: float) -> None:
        self.add(np.full(self._shape, 1 / self._shape[0]), totals, scale)

    def slack(self, statistics: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        responsibilities, _ = self.responsibilities(statistics)
        entropy = -np.vdot(responsibilities, np.log(np.maximum(responsibilities, TINY)))

        def at(points: np.ndarray) -> np.ndarray:
            odds = self.log_odds(points)
            bound = (odds @ responsibilities[..., None]).sum(axis=(0, 2)) + entropy
            return _exponentiate(odds)[1] - bound

        return at

    def exact(self, points: np.ndarray) -> np.ndarray:
        return logsumexp(self.log_odds(points), axis=0)


def label_local(sites: Sites, label: Label) -> Local:
    """The local variable for the labels of a mixture."""
    graph = sites.graph
    shape, size = graph.shape(label.name), graph.size(label.name)
    readers: list[list[Callable[[np.ndarray], list[Form]]]] = [
        [sites.log_probability(chosen_probability(graph.expressions, label.probabilities, pt.constant(k)), shape).forms]
        for k in range(label.count)
    ]
    for part in label.components:
        rows = graph.rows(part.factor)
        for site in sites.of(part.factor, rows):
            for k in range(label.count) if part.category is None else [part.category]:
                readers[k].append(_member(site, site.size // max(math.prod(rows), 1), part, k, label.count, size))

    def batch(labels: np.ndarray) -> LabelBatch:
        return LabelBatch(len(labels), [[form for read in own for form in read(labels)] for own in readers])

    return Local(label.name, size, batch, label)


def _member(site: Site, width: int, part: Component, k: int, count: int, size: int) -> Callable[..., list[Form]]:
    """Reads the forms that a site, with `width` rows for each of its factor's, adds to the odds of value `k`."""
    owner = part.owner
    if (
        owner is not None
        and len(owner) % size == 0
        and np.array_equal(owner, np.arange(size).repeat(len(owner) // size))
    ):
        width *= len(owner) // size
        owner = None
    if owner is not None:
        order, lengths = np.argsort(owner, kind="stable"), np.bincount(owner, minlength=size)
        starts = np.cumsum(lengths) - lengths

    def read(labels: np.ndarray) -> list[Form]:
        if owner is not None:
            whose = np.repeat(np.arange(len(labels)), lengths[labels])
            rows = order[starts[labels][whose] + ramps(lengths[labels])]
        else:
            rows = labels if part.category is not None else labels * count + k if part.axis else labels + k * size
            if width <= _MOST_SEPARATE:
                return [form for position in range(width) for form in site.forms(rows * width + position)]
            whose = np.arange(len(labels))
        forms = site.forms((rows[:, None] * width + np.arange(width)).ravel()) if len(rows) else []
        return [Gathered(form, whose.repeat(width), len(labels)) for form in forms]

    return read


class TangentBatch(NamedTuple):
    """Rows that are `linear` plus a convex `curve` of a square, which its tangent bounds from below.

    The best tangent touches at the expected square. Its slope is the mean of the scale that makes the row Gaussian.
    """

    size: int
    linear: list[Form]
    squares: Squares
    curve: Callable[[np.ndarray], np.ndarray]
    slope: Callable[[np.ndarray], np.ndarray]

    def update(self, statistics: np.ndarray, totals: np.ndarray, scale: float) -> float:
        square = np.maximum(self.squares.rows(statistics), TINY)
        own = np.zeros(len(totals))
        add_forms(self.linear, np.ones(len(square)), own, scale)
        totals += own
        add_forms([self.squares], self.slope(square), totals, scale)
        return float(own @ statistics + scale * self.curve(square).sum())

    def start(self, totals: np.ndarray, scale: float) -> None:
        ones = np.ones(self.size)
        add_forms(self.linear, ones, totals, scale)
        add_forms([self.squares], self.slope(ones), totals, scale)

    def slack(self, statistics: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        touching = np.maximum(self.squares.rows(statistics), TINY)
        slope, height = self.slope(touching), self.curve(touching).sum()

        def at(points: np.ndarray) -> np.ndarray:
            square = np.maximum(self.squares.rows(points), 0)
            return self.curve(square).sum(axis=-1) - height - (square - touching) @ slope

        return at

    def exact(self, points: np.ndarray) -> np.ndarray:
        return self.curve(np.maximum(self.squares.rows(points), 0)) + sum(form.rows(points) for form in self.linear)


def gaussian_stand_in(graph: ModelGraph, factor: Factor) -> Factor | None:
    """A Normal factor with the structure that a logistic or Student-t likelihood has given its local scales."""
    expressions, params = graph.expressions, factor.params
    if factor.weight is not None or not graph.mask(factor) or expressions.mask(factor.value):
        return None
    if factor.kind == "StudentT" and not expressions.mask(params["nu"]):
        return Factor(factor.name, "Normal", factor.value, {"mu": params["mu"], "sigma": params["sigma"]}, factor.rv)
    if factor.kind in {"Bernoulli", "Binomial"}:
        predictor = linear_predictor(expressions, factor)
        if predictor is not None and predictor.link == "logit":
            return Factor(
                factor.name, "Normal", factor.value, {"mu": predictor.value, "sigma": pt.constant(1.0)}, factor.rv
            )
    return None


def tangent_local(sites: Sites, factor: Factor, stand_in: Factor) -> Local:
    """The local scales of a factor that has a `gaussian_stand_in`."""
    rows = sites.graph.rows(factor)
    make = _student if factor.kind == "StudentT" else _logistic
    return Local(factor.name, math.prod(rows), make(sites, factor, stand_in, rows))


def _logistic(sites: Sites, factor: Factor, stand_in: Factor, rows: tuple[int, ...]) -> Callable[..., TangentBatch]:
    read, trials = sites.columns(stand_in.params["mu"], rows), sites.trials(factor, rows)

    def batch(at: np.ndarray) -> TangentBatch:
        columns, (successes, failures, rest) = read(at), trials(at)
        count = successes + failures

        def curve(square: np.ndarray) -> np.ndarray:
            root = np.sqrt(square)
            return -count * (root / 2 + np.log1p(np.exp(-root)))

        def slope(square: np.ndarray) -> np.ndarray:
            root = np.sqrt(square)
            return -count * np.tanh(root / 2) / (4 * root)

        linear: list[Form] = [sites.sums(columns, (successes - failures) / 2), constant(rest)]
        return TangentBatch(len(at), linear, sites.squares(columns, 1.0), curve, slope)

    return batch


def _student(sites: Sites, factor: Factor, stand_in: Factor, rows: tuple[int, ...]) -> Callable[..., TangentBatch]:
    read = sites.standardised(factor.value - factor.params["mu"], factor.params["sigma"], rows, 1.0)
    degrees = sites.data(factor.params["nu"], rows)

    def batch(at: np.ndarray) -> TangentBatch:
        (squares, normaliser), nu = read(at), degrees(at)
        rest = gammaln((nu + 1) / 2) - gammaln(nu / 2) - np.log(nu * math.pi) / 2 + LOG_2PI / 2
        return TangentBatch(
            len(at),
            [*normaliser, constant(rest)],
            squares,
            lambda square: -(nu + 1) / 2 * np.log1p(square / nu),
            lambda square: -(nu + 1) / 2 / (nu + square),
        )

    return batch
