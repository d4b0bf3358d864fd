"""Reads the observations of a GLM into tiles of distinct rows, each with its design and its likelihood."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import pytensor.tensor as pt
import scipy

from pymc_conjugate.engines.laplace.likelihoods import (
    BINOMIAL_LINKS,
    Likelihood,
    NegativeBinomial,
    Poisson,
    Response,
    Student,
)
from pymc_conjugate.errors import BadInputError, NotConjugateError
from pymc_conjugate.graph.dependence.design import Design, Layout, Terms
from pymc_conjugate.graph.dependence.features import Features
from pymc_conjugate.graph.dependence.inverse_links import Predictor, dispersions
from pymc_conjugate.graph.model import Factor, ModelGraph
from pymc_conjugate.numerics import compact, distinct_rows, scramble, slices

# A tile's predictors for a few values of the batch stay in cache.
TILE_ROWS = 8192
# BLAS beats a sparse product once one entry in this many is filled.
_DENSE_AT = 10


class Tile[R: Likelihood]:
    """Rows whose predictors are `offset + design @ (features[feature] * elements[element])`.

    Features and elements are arrays of (number, batch), predictors of (batch, row). The response's `dispersions` are
    coefficients and the features that they multiply. Each of the `size` rows has `width` predictors: all their first
    ones come first. `columns` numbers the pairs of a feature and an element that the design has.
    """

    def __init__(
        self,
        matrix: "scipy.sparse.csr_array",
        layout: Layout,
        offset: np.ndarray,
        response: R,
        dispersions: tuple[np.ndarray, np.ndarray],
        width: int = 1,
        row_work: int = 6,
    ) -> None:
        self.width, self.size, self.row_work = width, len(offset) // width, row_work
        self.offset, self.response, self.dispersions, self.constant = offset, response, dispersions, layout.constant
        used, column = compact(matrix.indices)
        self.columns = used
        design = scipy.sparse.csr_array((matrix.data, column, matrix.indptr), (matrix.shape[0], len(used)))
        is_dense = matrix.shape[0] * len(used) <= _DENSE_AT * design.nnz
        self._design = design.toarray(order="F") if is_dense else design
        self._transposed = self._design.T
        self._feature, self._element = np.divmod(used, layout.constant + 1)
        self._has_offset, self._has_features = bool(offset.any()), bool(self._feature.any())
        self._entries = scipy.sparse.coo_array(self._design)
        ones = np.ones(len(used)), (self._element, np.arange(len(used)))
        self._by_element = scipy.sparse.csr_array(ones, (layout.constant + 1, len(used)))
        self.work = self._entries.nnz // 4 + row_work * self.size + len(used)

    def terms(self) -> Terms:
        """The predictors without their offsets."""
        entries = self._entries
        return Terms(entries.row, self._element[entries.col], self._feature[entries.col], entries.data)

    def pattern(self) -> "scipy.sparse.csr_array":
        """Flags the elements that each row reads, as (row, element)."""
        row, element, *_ = self.terms()
        flags = np.ones(len(row), dtype=bool), (row % self.size, element)
        return scipy.sparse.csr_array(flags, (self.size, self.constant + 1))

    def gram(self, weights: "scipy.sparse.csr_array") -> "scipy.sparse.csr_array":
        """The design's weighted inner products, as (column, column)."""
        return scipy.sparse.csr_array(self._transposed @ (weights @ self._design))

    def forms(self, features: np.ndarray) -> "scipy.sparse.csr_array":
        """The gradients of the predictors in the elements, as (row, element), at one value of the features."""
        row, element, feature, value = self.terms()
        entries = value * features[feature, 0], (row, element)
        return scipy.sparse.csr_array(entries, (len(self.offset), self.constant + 1))

    def dispersion(self, features: np.ndarray) -> np.ndarray:
        """The response's dispersions, as (batch, kind)."""
        scale, feature = self.dispersions
        return scale * features[feature].T

    def _times_features(self, features: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return columns * features.take(self._feature, axis=0) if self._has_features else columns

    def column_values(self, features: np.ndarray, elements: np.ndarray) -> np.ndarray:
        """What the design multiplies, as (column, batch)."""
        return self._times_features(features, elements.take(self._element, axis=0))

    def moves(self, features: np.ndarray, elements: np.ndarray, order: Literal["C", "K"] = "C") -> np.ndarray:
        """What the elements add to the rows' predictors. Order "K" spares a sparse product its transposition."""
        design, columns = self._design, self.column_values(features, elements)
        return columns.T @ design.T if isinstance(design, np.ndarray) else np.asarray((design @ columns).T, order=order)

    def predictors(self, features: np.ndarray, elements: np.ndarray, order: Literal["C", "K"] = "C") -> np.ndarray:
        """The rows' linear predictors."""
        eta = self.moves(features, elements, order)
        if self._has_offset:
            eta += self.offset
        return eta

    def in_columns(self, slopes: np.ndarray) -> np.ndarray:
        """A gradient in the predictors as one in the columns' values."""
        return self._transposed @ slopes.T

    def in_elements(self, features: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """A gradient in the columns' values as one in the elements."""
        return self._by_element @ self._times_features(features, slopes)


def row_groups(forms: "scipy.sparse.csr_array") -> np.ndarray:
    """A number for each row, which those share that have the same element as their rarest."""
    commonness = np.bincount(forms.indices, minlength=forms.shape[1])
    ranks = 1 + np.argsort(np.argsort(-commonness, kind="stable"))
    return (
        scipy.sparse.csr_array((ranks[forms.indices], forms.indices, forms.indptr), forms.shape).max(axis=1).toarray()
    )


def read_tiles(
    graph: ModelGraph, child: Factor, predictor: Predictor, design: Design, layout: Layout, features: Features
) -> Iterator[Tile[Response]]:
    """The rows of a child whose predictor has this design in the layout's latents."""
    expressions, shape = graph.expressions, graph.rows(child)

    def by_row(values: np.ndarray | int, dtype: type = float) -> np.ndarray:
        return np.broadcast_to(np.asarray(values, dtype), shape).ravel()

    counts = by_row(expressions.value(child.value))
    matrix, offset = read_design(design, layout)
    if np.isnan(offset).any() or np.isnan(matrix.data).any():
        raise BadInputError(f"{child.name}: the data in its linear predictor must be finite, but there is nan.")
    trials = by_row(expressions.value(child.params["n"]) if child.kind == "Binomial" else 1)
    separated = [features.separate(var) for var in dispersions(child) or [pt.constant(1.0)]]
    scale = np.array([by_row(part.coefficient) for part in separated])
    feature = np.array([by_row(features.of(part.values, part.index), int) for part in separated])
    if predictor.link == "identity":
        offset = offset - counts
    # No trials, or no exposure and so no count, is no information.
    kept = np.flatnonzero((trials > 0) & ~((predictor.link == "log") & (offset == -np.inf) & (counts == 0)))
    if not (np.isfinite(offset[kept]).all() and np.isfinite(matrix.data).all() and np.isfinite(scale).all()):
        raise NotConjugateError(f"the linear predictor or dispersion of {child.name} is infinite in some rows")
    # Exposures add up, so Poisson rows merge whatever their offsets.
    keys = [*scale, *feature] + [offset] * (child.kind != "Poisson")
    _, first, place = np.unique(row_hashes(matrix, keys)[kept], return_index=True, return_inverse=True)
    # In order of first appearance, so that sorted data are read in sequence.
    place = np.argsort(np.argsort(first))[place]
    order, starts = kept[np.argsort(place, kind="stable")], np.append(0, np.cumsum(np.bincount(place)))
    for part in slices(len(first), TILE_ROWS):
        bounds = starts[part.start : part.stop + 1]
        rows, leaders = order[bounds[0] : bounds[-1]], order[bounds[:-1]]
        within, merged_offset = np.repeat(np.arange(len(leaders)), np.diff(bounds)), offset[leaders]
        kinds, kind = distinct_rows(*scale[:, rows], *feature[:, rows])
        response: Response
        if child.kind == "Poisson":
            merged_offset = np.logaddexp.reduceat(offset[rows], bounds[:-1] - bounds[0])
            response = Poisson(within, counts[rows], offset[rows] - merged_offset[within])
        elif child.kind == "NegativeBinomial":
            response = NegativeBinomial(within, counts[rows], kind)
        elif predictor.link == "identity":
            response = Student(within, kind)
        else:
            response = BINOMIAL_LINKS[predictor.link](within, counts[rows], trials[rows])
        dispersion = scale[:, rows[kinds]].ravel(), feature[:, rows[kinds]].ravel()
        yield Tile(matrix[leaders], layout, merged_offset, response, dispersion)


def read_design(design: Design, layout: Layout) -> tuple["scipy.sparse.csr_array", np.ndarray]:
    """The terms that vary, with a column for each pair of a feature and an element, and the sum of the others."""
    matrices, offsets = [], []
    for rows, terms in design.chunks():
        column = terms.feature * (layout.constant + 1) + terms.element
        is_fixed = column == layout.constant
        offsets.append(np.bincount(terms.row[is_fixed], terms.coefficient[is_fixed], len(rows)).astype(float))
        entries = terms.coefficient[~is_fixed], (terms.row[~is_fixed], column[~is_fixed])
        matrices.append(scipy.sparse.csr_array(entries, (len(rows), 1 << 60)))
    return scipy.sparse.vstack(matrices, format="csr"), np.concatenate(offsets)


def row_hashes(matrix: "scipy.sparse.csr_array", keys: list[np.ndarray]) -> np.ndarray:
    """A 64-bit hash of each row and its keys."""
    terms = scramble(scramble(matrix.indices.astype(np.uint64)) + matrix.data.view(np.uint64))
    found = np.diff(np.concatenate([np.zeros(1, dtype=np.uint64), np.cumsum(terms)])[matrix.indptr])
    for key in keys:
        found = scramble(found) + np.ascontiguousarray(key).view(np.uint64)
    return found
