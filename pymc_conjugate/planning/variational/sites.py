"""Writes any rows of a factor's log density as forms that are linear in the statistics."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.families.beta import PROBABILITY_CHILDREN
from pymc_conjugate.families.dirichlet import CATEGORY_CHILDREN
from pymc_conjugate.families.gamma import RATE_CHILDREN
from pymc_conjugate.families.row_forms import Form, Matrix, Picked, Squares, Sums
from pymc_conjugate.graph.density import log_density
from pymc_conjugate.graph.design import Layout, Terms
from pymc_conjugate.graph.features import element_map, reader
from pymc_conjugate.graph.links import chosen_probability
from pymc_conjugate.graph.model import Factor, ModelGraph
from pymc_conjugate.graph.monomials import Base, OpenDesign, data_less_mean, precision_behind
from pymc_conjugate.graph.residuals import Residual, residuals, zero_sum_axes
from pymc_conjugate.numerics import LOG_2PI, compact, distinct_rows
from pymc_conjugate.planning.basis import Basis
from pymc_conjugate.planning.variational.statistics import IMPOSSIBLE, Statistics

type Reader = Callable[[np.ndarray], np.ndarray]

# The power of its value that multiplies a distribution's rate.
_VALUE_POWERS = {"Exponential": 1, "Gamma": 1, "InverseGamma": -1, "HalfNormal": 2}
_ONE = np.zeros(1, dtype=np.intp)


class Site(NamedTuple):
    """Part of a log density with `size` flat rows. `forms` gives the terms that any of them sum to."""

    size: int
    forms: Callable[[np.ndarray], list[Form]]


def constant(values: np.ndarray | float) -> Picked:
    """Rows that depend on no unknown."""
    return Picked(_ONE, _ONE, np.maximum(values, IMPOSSIBLE))


def _distinct(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct features and each row's place among them, which is left out if they are all one."""
    features = np.atleast_1d(features)
    return (features[:1], _ONE) if features.min() == features.max() else compact(features)


def _elements(rows: np.ndarray, width: int) -> np.ndarray:
    return rows if width == 1 else (rows[:, None] * width + np.arange(width)).ravel()


def _picked(number: Callable[[np.ndarray], np.ndarray], feature: np.ndarray, coefficient: np.ndarray | float) -> Picked:
    used, place = _distinct(feature)
    return Picked(number(used), place, coefficient)


class Columns(NamedTuple):
    """The matrix of some rows of an affine expression, and what each column multiplies."""

    matrix: Matrix
    coordinate: np.ndarray
    feature: np.ndarray
    group: np.ndarray
    position: np.ndarray


@dataclass(frozen=True, eq=False)
class Sites:
    """Makes the sites of one graph, whose Gaussian latents are in `layout`."""

    graph: ModelGraph
    layout: Layout
    basis: Basis
    statistics: Statistics

    def of(self, factor: Factor, rows: tuple[int, ...]) -> list[Site]:
        """The sites of a factor without its weight, with its density broadcast to `rows`."""
        factor, expressions = replace(factor, weight=None), self.graph.expressions
        if not self.graph.mask(factor):
            values = self.data(log_density(self.graph, factor), rows)
            return [Site(math.prod(rows), lambda at: [constant(values(at))])]
        if factor.kind == "MvNormal":
            precision = precision_behind(expressions, factor.params["cov"])
            if precision is not None and expressions.mask(precision):
                return [self._matrix_normal(factor, precision, rows)]
        if (parts := residuals(expressions, factor)) is not None:
            return [self._normal(factor, part, rows) for part in parts]
        if factor.kind in RATE_CHILDREN:
            return [self._rate(factor, rows)]
        if factor.kind in PROBABILITY_CHILDREN or factor.kind in CATEGORY_CHILDREN:
            return [self._counts(factor, rows)]
        raise self.refusal(factor, *factor.arguments, factor.value)

    def refusal(self, factor: Factor, *culprits: Variable) -> NotConjugateError:
        """The error for the unknowns in some expressions, which the factor cannot send a message."""
        names = self.graph.expressions.names(self.graph.expressions.mask(*culprits))
        reason = f"{factor.name} ({factor.kind}) gives it no closed-form update"
        return NotConjugateError(dict.fromkeys(names, reason) or reason)

    def data(self, var: Variable, shape: tuple[int, ...], factor: Factor | None = None) -> Reader:
        """Reads the rows of an expression that must be data."""
        if factor is not None and self.graph.expressions.mask(var):
            raise self.refusal(factor, var)
        read = reader(np.asarray(self.graph.expressions.value(var)), shape)
        return lambda rows: read(rows).astype(float, copy=False)

    def power(self, var: Variable, power: float, shape: tuple[int, ...]) -> tuple[Reader, Reader]:
        """Reads the rows of a power of an expression as data times a feature."""
        features = self.statistics.features
        coefficient, values, index = features.separate(var)
        if values is not None and power != 1:
            values = values.astype("float64") ** power
        ids, read = reader(features.of(values, index), shape), reader(coefficient, shape)
        features.table()
        return lambda rows: read(rows).astype(float) ** power, ids

    def columns(self, deviation: Variable, shape: tuple[int, ...], width: int = 1) -> Callable[..., Columns]:
        """Reads an affine expression, given rows, a scale and a group for each. A row spans `width` elements."""
        design = OpenDesign(self.graph.expressions, deviation, shape, self.layout, self.statistics.features)
        self.statistics.features.table()
        around_one_mean = self._around_one_mean(deviation, shape, width)

        def read(rows: np.ndarray, scale: np.ndarray | None = None, group: np.ndarray = _ONE) -> Columns:
            groups, group = _distinct(group)
            if len(groups) == 1 and around_one_mean and (found := around_one_mean(rows, scale, groups)):
                return found
            terms = self._in_basis(design.pull(_elements(rows, width)))
            row, position = np.divmod(terms.row, width) if width > 1 else (terms.row, _ONE)
            fields = [terms.element, terms.feature, group[row] if len(groups) > 1 else _ONE, position]
            first, column = distinct_rows(terms.element, *(field for field in fields[1:] if field.any()))
            coordinate, feature, group, position = (np.broadcast_to(field, row.shape)[first] for field in fields)
            value = terms.coefficient if scale is None else terms.coefficient * (scale[row] if scale.ndim else scale)
            matrix = Matrix.of(len(rows), row, column, value, may_be_dense=len(groups) == 1)
            return Columns(matrix, coordinate, feature, groups[group], position)

        return read

    def _in_basis(self, terms: Terms) -> Terms:
        return terms if self.basis.matrix is None else terms.through(self.basis.matrix)

    def _around_one_mean(
        self, deviation: Variable, shape: tuple[int, ...], width: int
    ) -> Callable[..., Columns | None] | None:
        """Reads rows that are data less one mean, as a component's are, with no work for each term. None for others."""
        expressions, statistics = self.graph.expressions, self.statistics
        if (sides := data_less_mean(expressions, deviation)) is None:
            return None
        data, design = (
            self.data(sides[0], shape),
            OpenDesign(expressions, sides[1], shape, self.layout, statistics.features),
        )
        statistics.features.table()
        outer = slice(-1 if width > 1 else None)
        mean_of = element_map(expressions.shape(sides[1])[outer], shape[outer])
        ones = Terms(np.arange(width), np.full(width, statistics.constant), _ONE.repeat(width), np.zeros(width))

        def read(rows: np.ndarray, scale: np.ndarray | None, group: np.ndarray) -> Columns | None:
            if not len(rows) or np.ptp(mean_of(rows)):
                return None
            terms = Terms.joined([ones, self._in_basis(design.pull(_elements(rows[:1], width)))])
            first, column = distinct_rows(terms.element, terms.feature, terms.row)
            dense = np.repeat(-np.bincount(column, terms.coefficient)[:, None], len(rows), axis=1)
            for place, values in zip(column, data(_elements(rows, width)).reshape(-1, width).T, strict=False):
                dense[place] += values
            if scale is not None:
                dense *= scale
            position, coordinate, feature, _ = terms.take(first)
            return Columns(
                Matrix(np.arange(len(first)), dense), coordinate, feature, group.repeat(len(first)), position
            )

        return read

    def squares(self, columns: Columns, scale: float, width: int = 1) -> Squares:
        """The squares of the rows, weighted by the feature that is their group, or by the matrix that starts there."""
        matrix, coordinate, feature, group, position = columns

        def number(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            low, high = np.sort([position[left], position[right]], axis=0)
            weight = group[left] + high * width + low
            return self.statistics.product(coordinate[left], coordinate[right], feature[left], feature[right], weight)

        return Squares(matrix, number, scale)

    def sums(self, columns: Columns, scale: np.ndarray) -> Sums:
        """The rows themselves, times a scale."""
        statistics = self.statistics
        return Sums(
            columns.matrix,
            lambda at: statistics.product(columns.coordinate[at], statistics.constant, columns.feature[at]),
            scale,
        )

    def standardised(
        self, deviation: Variable, sigma: Variable, shape: tuple[int, ...], scale: float, share: float = 1.0
    ) -> Callable[[np.ndarray], tuple[Squares, list[Form]]]:
        """Reads `scale * (deviation / sigma)**2`, and `share` of a Normal's log normalising constant."""
        inverse_data, precision = self.power(sigma, -2, shape)
        columns = self.columns(deviation, shape)

        def read(rows: np.ndarray) -> tuple[Squares, list[Form]]:
            inverse, feature = inverse_data(rows), precision(rows)
            normaliser: list[Form] = [constant(share * (np.log(inverse) - LOG_2PI) / 2)]
            if feature.any():
                normaliser.append(_picked(self.statistics.log, feature, share / 2))
            return self.squares(columns(rows, np.sqrt(inverse), feature), scale), normaliser

        return read

    def _normal(self, factor: Factor, part: Residual, rows: tuple[int, ...]) -> Site:
        expressions = self.graph.expressions
        shape = np.broadcast_shapes(expressions.shape(part.deviation), expressions.shape(part.sigma))
        if factor.kind in {"Normal", "LogNormal", "MvNormal"}:
            shape = rows + shape[len(shape) - (factor.kind == "MvNormal") :]
        share = math.prod(1 - 1 / length for length in shape[len(shape) - zero_sum_axes(factor) :])
        extra = None if part.extra is None or zero_sum_axes(factor) else self.data(part.extra, shape, factor)
        read = self.standardised(part.deviation, part.sigma, shape, -0.5, share)

        def forms(at: np.ndarray) -> list[Form]:
            squares, normaliser = read(at)
            return [squares, *normaliser, *([] if extra is None else [constant(extra(at))])]

        return Site(math.prod(shape), forms)

    def _matrix_normal(self, factor: Factor, precision: Variable, rows: tuple[int, ...]) -> Site:
        """A multivariate Normal whose precisions are multiples of the matrices of a Wishart latent."""
        expressions, features = self.graph.expressions, self.statistics.features
        *batch, size, _ = expressions.shape(precision)
        name, *others = expressions.names(expressions.mask(precision))
        if others or self.graph.factors[name].kind != "Wishart" or self.graph.shape(name)[-1] != size:
            raise self.refusal(factor, precision)
        ids = features.of(pt.as_tensor(precision).ravel(), np.arange(expressions.size(precision)))
        entries = features.table().take(ids)
        is_lone, column = entries.lone()
        cell = (column - len(Base) * features.starts[features.names.index(name)]) % (len(Base) * size**2)
        is_whole = is_lone.all() and np.all(cell.reshape(-1, size**2) == len(Base) * np.arange(size**2))
        if not is_whole or np.ptp(entries.coefficient.reshape(-1, size**2), axis=1).any():
            raise self.refusal(factor, precision)
        first, place = distinct_rows(column[:: size**2], entries.coefficient[:: size**2])
        corner = reader(ids[:: size**2][first][place].reshape(batch), rows)
        columns = self.columns(factor.value - factor.params["mu"], (*rows, size), size)

        def forms(at: np.ndarray) -> list[Form]:
            squares = self.squares(columns(at, None, corner(at)), -0.5, size)
            return [squares, _picked(self.statistics.log, corner(at), size / 2), constant(-size * LOG_2PI / 2)]

        return Site(math.prod(rows), forms)

    def _rate(self, factor: Factor, rows: tuple[int, ...]) -> Site:
        rule, statistics, expressions = RATE_CHILDREN[factor.kind], self.statistics, self.graph.expressions
        others = {key: var for key, var in factor.params.items() if key != rule.slot}
        params = {key: self.data(var, rows, factor) for key, var in others.items()}
        powers = np.unique(rule.power(**{key: expressions.value(var) for key, var in others.items()}))
        is_latent = bool(expressions.mask(factor.value))
        is_shifted = "loc" in others and np.any(expressions.value(others["loc"]))
        if len(powers) != 1 or (is_latent and (factor.kind not in _VALUE_POWERS or is_shifted)):
            raise self.refusal(factor, factor.value, factor.params[rule.slot])
        rate_data, rate = self.power(factor.params[rule.slot], float(powers[0]), rows)
        value_power = _VALUE_POWERS[factor.kind] if is_latent else 1
        value_data, value = self.power(factor.value, value_power, rows)

        def forms(at: np.ndarray) -> list[Form]:
            given = {key: read(at) for key, read in params.items()}
            y, scale, feature = value_data(at) ** (1 / value_power), rate_data(at), rate(at)
            count, exposure, rest = rule.terms(y, **given)
            rest = np.where(y < 0, -np.inf, rest) + np.where(np.equal(count, 0), 0.0, count * np.log(scale))
            found: list[Form] = [constant(rest), _picked(statistics.log, feature, count)]
            if is_latent:
                # What is left of each of these densities is linear in the log of the value.
                slope = rule.terms(np.array(math.e), **given)[2] - rule.terms(np.array(1.0), **given)[2]
                found.append(_picked(statistics.log, value(at), slope / value_power))
                feature = statistics.features.times(*np.broadcast_arrays(feature, value(at), at)[:2])
            one = statistics.constant
            return [*found, _picked(lambda used: statistics.product(one, one, used), feature, -exposure * scale)]

        return Site(math.prod(rows), forms)

    def _counts(self, factor: Factor, rows: tuple[int, ...]) -> Site:
        expressions, p = self.graph.expressions, factor.params["p"]
        if factor.kind in CATEGORY_CHILDREN and expressions.mask(factor.value, factor.params.get("n")):
            raise self.refusal(factor, factor.value, *factor.arguments)
        if factor.kind == "Categorical":
            return self.log_probability(chosen_probability(expressions, p, factor.value), rows)
        if factor.kind == "Multinomial":
            y, n = expressions.value(factor.value), expressions.value(factor.params["n"])
            rows = rows + y.shape[-1:]
            parts = [reader(np.asarray(part, float), rows) for part in CATEGORY_CHILDREN[factor.kind](y, n[..., None])]
            return self.log_probability(p, rows, lambda at: tuple(part(at) for part in parts))
        return self.log_probability(p, rows, self.trials(factor, rows))

    def trials(self, factor: Factor, rows: tuple[int, ...]) -> Callable[[np.ndarray], tuple]:
        """Reads the successes, failures and log constant of one of the `PROBABILITY_CHILDREN`."""
        value = self.data(factor.value, rows, factor)
        params = {key: self.data(var, rows, factor) for key, var in factor.params.items() if key != "p"}
        return lambda at: PROBABILITY_CHILDREN[factor.kind](value(at), **{k: read(at) for k, read in params.items()})

    def log_probability(
        self, p: Variable, rows: tuple[int, ...], counts: Callable[[np.ndarray], tuple] = lambda _: (1.0, 0.0, 0.0)
    ) -> Site:
        """The site of `a * log(p) + b * log(1 - p) + c`, where `counts` reads the three."""
        (data, ids), log, expressions = self.power(p, 1, rows), self.statistics.log, self.graph.expressions

        def forms(at: np.ndarray) -> list[Form]:
            (a, b, c), scale, feature = counts(at), data(at), ids(at)
            c = np.where(np.less(a, 0) | np.less(b, 0), -np.inf, c) + np.where(np.equal(a, 0), 0.0, a * np.log(scale))
            found: list[Form] = [_picked(log, feature, a)]
            if np.any(b):
                if np.any((feature > 0) & (scale != 1)):
                    names = expressions.names(expressions.mask(p))
                    raise NotConjugateError(dict.fromkeys(names, "a probability is a product of it"))
                c = c + np.where((feature > 0) | np.equal(b, 0), 0.0, b * np.log1p(-scale))
                found.append(_picked(lambda used: log(used, complement=True), feature, b * (feature > 0)))
            return [*found, constant(c)]

        return Site(math.prod(rows), forms)
