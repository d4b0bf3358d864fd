"""The likelihood of rows that have any formula, and their tiles."""

from collections.abc import Iterator, Sequence

import numpy as np
import pytensor.tensor as pt
import scipy

from pymc_conjugate.engines.laplace.merged_rows import TILE_ROWS, Tile, read_design, row_hashes
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph.dependence.design import Design, Layout
from pymc_conjugate.graph.dependence.features import Features
from pymc_conjugate.graph.expressions import Expressions
from pymc_conjugate.graph.rows.formulas import PredictorFormula
from pymc_conjugate.graph.rows.function import RowFunction
from pymc_conjugate.numerics import compact, slices

_STEP = 1e-6


class FormulaResponse:
    """Rows that each stand for `repeats` equal ones. Predictors come one kind after another along the last axis.

    Each of the formula's `given` values is a column of the dispersions, the same for all rows or one for each.
    """

    def __init__(
        self,
        function: RowFunction,
        width: int,
        repeats: np.ndarray,
        given: Sequence[np.ndarray],
        columns: Sequence[np.ndarray],
    ) -> None:
        self.function, self.repeats = function, repeats
        self._width, self._given, self._columns = width, given, columns

    def arguments(self, eta: np.ndarray, dispersion: np.ndarray) -> list[np.ndarray]:
        """Those of the formula."""
        size = len(self.repeats)
        predictors = [eta[..., k * size : (k + 1) * size] for k in range(self._width)]
        return [*predictors, *(dispersion.take(places, axis=1) for places in self._given), *self._columns]

    def _shape(self, eta: np.ndarray, dispersion: np.ndarray) -> tuple[int, ...]:
        return (*np.broadcast_shapes(eta.shape[:-1], dispersion.shape[:1]), len(self.repeats))

    def log_likelihood(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The sum over the rows."""
        found = self.function(*self.arguments(eta, dispersion))
        return np.broadcast_to(found, self._shape(eta, dispersion)) @ self.repeats

    def rows(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's log likelihood, with every constant."""
        return (
            np.broadcast_to(self.function(*self.arguments(eta, dispersion)), self._shape(eta, dispersion))
            * self.repeats
        )

    def slope(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """Each row's derivatives. They only guide a sampler, so differences or zeros serve where they overflow."""
        *leading, size = self._shape(eta, dispersion)
        found = np.empty_like(eta, float, shape=(*leading, eta.shape[-1]))
        for k, slope in enumerate(self.function.slopes(*self.arguments(eta, dispersion))):
            np.multiply(slope, self.repeats, out=found[..., k * size : (k + 1) * size])
        if not np.isfinite(found.sum()):
            found = np.where(np.isfinite(found), found, self._differences(eta, dispersion))
        return found

    def _differences(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        steps, found = _STEP * (1 + np.abs(eta)), []
        for is_moved in np.repeat(np.eye(self._width, dtype=bool), len(self.repeats), axis=1):
            rise = self.rows(eta + steps * is_moved, dispersion) - self.rows(eta - steps * is_moved, dispersion)
            found.append(rise / (2 * steps[..., is_moved]))
        return np.nan_to_num(np.concatenate(found, axis=-1), posinf=0, neginf=0)


def formula_tiles(
    expressions: Expressions, formula: PredictorFormula, layout: Layout, features: Features, followed: np.ndarray
) -> Iterator[Tile[FormulaResponse]]:
    """The tiles of a formula's distinct rows. The `followed` features come last among their dispersions."""
    # Rows that do not read the block have a predictor that is always zero.
    predictors = [var.ravel()[pt.constant(places)] for var, places in formula.predictors] or [pt.constant(0.0)]
    designs = [read_design(Design(expressions, x, (formula.size,), layout, features), layout) for x in predictors]
    if not all(np.isfinite(matrix.data).all() and np.isfinite(offset).all() for matrix, offset in designs):
        raise NotConjugateError("a linear predictor is not finite in some rows")
    given = []
    for var, places in formula.given:
        # Elements that no row reads may not be finite.
        used, place = compact(places)
        given.append(features.of(var[pt.constant(used)], place))
    keys = [*given, *(column.astype(float) for column in formula.columns)]
    for matrix, offset in designs:
        keys = [row_hashes(matrix, [*keys, offset])]
    _, first, repeats = np.unique(keys[0], return_index=True, return_counts=True)
    order = np.argsort(first)
    for part in slices(len(first), TILE_ROWS):
        rows = first[order[part]]
        ids = [x[rows[:1]] if np.all(x[rows] == x[rows[0]]) else x[rows] for x in given]
        used = np.unique(np.concatenate([followed[:0], *ids]))
        response = FormulaResponse(
            formula.function,
            len(formula.predictors),
            repeats[order[part]].astype(float),
            [np.searchsorted(used, x) for x in ids],
            [column[rows] for column in formula.columns],
        )
        yield Tile(
            scipy.sparse.vstack([matrix[rows] for matrix, _ in designs], format="csr"),
            layout,
            np.concatenate([offset[rows] for _, offset in designs]),
            response,
            (np.ones(len(used) + len(followed)), np.concatenate([used, followed])),
            width=len(designs),
            row_work=formula.function.work,
        )
