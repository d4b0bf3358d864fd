"""Pseudo-observations for rows that have any formula: second-order expansions in each row's predictors.

Slopes are exact derivatives. Curvatures are differences of slopes across a predictor's uncertainty, which a kink has
too. An expansion follows the hyperparameters in its formula to first order, so that the block moves with them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import scipy

from pymc_conjugate.engines.laplace.curvatures import gauss_newton, made_definite, natural_units
from pymc_conjugate.engines.laplace.formula_rows import FormulaResponse
from pymc_conjugate.engines.laplace.merged_rows import Tile
from pymc_conjugate.engines.laplace.pseudo_observations import FARTHEST, WIDEST_SPREAD, PseudoObservations, Spread
from pymc_conjugate.graph.dependence.design import Terms
from pymc_conjugate.numerics import TINY, eigh

# In a predictor's units: the half-widths between which slopes are compared.
_NARROWEST, _WIDEST = 0.1, 2.5
# In those units: how far below zero rounding and differences may leave the curvature of a concave row.
_FLAT = 0.01
_MOST_DENSE_COLUMNS, _MOST_SHRINKINGS = 300, 6
_MOST_LOG_SCALE = 30.0
_FAINT = 1e-6
# With more entries, a product with the Gram matrix costs more than the passes over the rows that it saves.
_GRAM_PER_PREDICTOR = 4
# From this length on, NumPy's loops may run along the batch.
_LONG_BATCH = 12


class _Expansion(NamedTuple):
    """What was measured, in units of the predictors. Vectors are (row, predictor), with matrices to match.

    Attributes
    ----------
    curvature, definite
        The second derivatives negated, and a stand-in for them with no negative eigenvalue.
    turns, growth, anchor
        For each followed hyperparameter: the derivatives in it of the slopes and of the log of the total curvature,
        and its value at the fit.
    """

    slope: np.ndarray
    curvature: np.ndarray
    definite: np.ndarray
    turns: np.ndarray
    growth: np.ndarray
    anchor: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Expansions(PseudoObservations[FormulaResponse]):
    """Each row's precision is a matrix, as (predictor, predictor, row), which the hyperparameters scale.

    Attributes
    ----------
    scales
        The features that hold that factor and its negative.
    drift
        How far each hyperparameter moves the means.
    eigen
        Each precision as the weights of some linear forms in the row's predictors.
    """

    takes_newton_steps = False
    scales: np.ndarray
    expansion: _Expansion
    drift: np.ndarray
    eigen: tuple[np.ndarray, np.ndarray]

    @classmethod
    def before_fit(cls, tile: Tile[FormulaResponse], scales: np.ndarray, followed: int) -> Self:
        """So faint that the block stays at its prior's mean."""
        flat, none = np.zeros((tile.size, tile.width)), np.zeros(followed)
        faint = np.broadcast_to(_FAINT * np.eye(tile.width), (*flat.shape, tile.width))
        expansion = _Expansion(flat, faint, faint, np.zeros((followed, *flat.shape)), none, none)
        zeros = flat.ravel()
        return cls(
            tile, zeros, zeros, zeros, zeros + 1, scales=scales, expansion=expansion, drift=none, eigen=(flat, faint)
        )._with(faint)

    def held_at(self, predictor: float) -> Self:
        """With every predictor drawn to one value."""
        fresh = self.before_fit(self.tile, self.scales, len(self.drift))
        return replace(fresh, centre=fresh.centre + predictor)._with(fresh.expansion.definite / _FAINT**2)

    def weakened(self, share: float) -> Self:
        """With this share of the precision."""
        return replace(super().weakened(share), eigen=(share * self.eigen[0], self.eigen[1]))

    @property
    def is_concave(self) -> bool:
        """Whether every row was so at the fit."""
        return self.expansion.definite is self.expansion.curvature

    @property
    def _units(self) -> np.ndarray:
        return np.asarray(self.unit)[:: self.tile.size]

    def _offsets(self, dispersion: np.ndarray) -> np.ndarray:
        anchor = self.expansion.anchor
        return dispersion[:, dispersion.shape[1] - len(anchor) :] - anchor

    def _scale(self, dispersion: np.ndarray) -> np.ndarray:
        return np.exp(np.clip(self._offsets(dispersion) @ self.expansion.growth, -_MOST_LOG_SCALE, _MOST_LOG_SCALE))

    def complete(self, features: np.ndarray) -> None:
        """Fill in the features that scale the precisions."""
        features[self.scales] = np.outer([1, -1], self._scale(self.tile.dispersion(features)))

    def centred(self, eta: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The predictors less the means, in place."""
        eta -= self.mean + self._offsets(dispersion) @ self.drift if self._is_following else self.mean
        return eta

    @cached_property
    def _is_following(self) -> bool:
        return bool(self.drift.any() or self.expansion.growth.any())

    def weighted(self, moves: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The precisions times some moves of the predictors."""
        stacked = moves.reshape(len(moves), self.tile.width, 1, -1)
        found = stacked[:, 0] * self.precision[0]
        for k in range(1, self.tile.width):
            found += stacked[:, k] * self.precision[k]
        found = found.reshape(moves.shape)
        return found * self._scale(dispersion)[:, None] if self._is_following else found

    @cached_property
    def gram(self) -> "scipy.sparse.csr_array":
        """The precision of the values of the design's columns, before the hyperparameters scale it."""
        width, size = self.tile.width, self.tile.size
        columns = np.tile(np.arange(width * size).reshape(width, size).T.ravel(), width)
        entries = self.precision.mT.ravel(), columns, np.arange(0, len(columns) + 1, width)
        return self.tile.gram(scipy.sparse.csr_array(entries, (width * size,) * 2))

    @cached_property
    def _pulls(self) -> np.ndarray:
        """The means' pull on the columns, and its derivative in each followed hyperparameter."""
        means = np.concatenate([[self.mean - self.tile.offset], self.drift])
        return self.tile.in_columns(self.weighted(means, self.expansion.anchor[None]))

    def gradient(self, features: np.ndarray, elements: np.ndarray) -> np.ndarray:
        """The remainder's gradient in the elements. The expansions' part is linear, so it need not read the rows."""
        tile, dispersion = self.tile, self.tile.dispersion(features)
        if self.gram.nnz > _GRAM_PER_PREDICTOR * len(self.centre):
            return super().gradient(features, elements)
        eta = tile.predictors(features, elements, "K" if elements.shape[1] >= _LONG_BATCH else "C")
        pull = self._pulls[:, :1] + self._pulls[:, 1:] @ self._offsets(dispersion).T
        linear = (self.gram @ tile.column_values(features, elements) - pull) * self._scale(dispersion)
        return tile.in_elements(features, tile.in_columns(tile.response.slope(eta, dispersion)) + linear)

    def constant(self, dispersion: np.ndarray) -> np.ndarray:
        """What `rows` leaves out of the log likelihood."""
        return np.zeros(1)

    def spread(self, moves: np.ndarray) -> Spread:
        """Along the axes of each row's covariance."""
        scaled = (moves / self.unit).reshape(len(moves), self.tile.width, -1)
        variances, axes = eigh(np.nan_to_num(np.einsum("djr,dkr->jkr", scaled, scaled).T / len(moves)))
        lengths = np.sqrt(np.maximum(variances, 0))
        roots = axes * (lengths / np.maximum(lengths[:, -1:] / WIDEST_SPREAD, 1))[:, None]
        return Spread.along(roots.T.reshape(self.tile.width, -1) * self.unit)

    def fitted(self, centre: np.ndarray, spread: Spread, dispersion: np.ndarray) -> Self:
        """Expanded at the first row of the dispersions. Each other row has one followed hyperparameter moved."""
        return self._expanded(centre, spread, dispersion, 0.0)

    def advanced(self, eta: np.ndarray, spread: Spread, dispersion: np.ndarray) -> Self:
        """As `fitted`, with the curvature over the whole of the last step."""
        return self._expanded(eta, spread, dispersion, np.abs(eta - self.centre))

    def _expanded(self, centre: np.ndarray, spread: Spread, dispersion: np.ndarray, step: np.ndarray | float) -> Self:
        tile, response, width = self.tile, self.tile.response, self.tile.width

        def by_row(stacked: np.ndarray) -> np.ndarray:
            return stacked.reshape(*stacked.shape[:-1], width, -1).mT

        slopes = by_row(response.slope(centre[None], dispersion))
        before = np.diagonal(self.expansion.definite, axis1=1, axis2=2) / np.square(self._units)
        units = natural_units(slopes[0], before, response.repeats, self._units)
        half = by_row(np.maximum(np.sqrt(3 * spread.weights @ np.square(spread.offsets)), step + 0 * centre))
        half = np.clip(half, _NARROWEST * units, _WIDEST * units)
        moves = (half[:, None] * np.eye(width)).T.reshape(width, 1, -1)
        shares = self._inside(
            centre, np.concatenate([moves[:, 0], -moves[:, 0], spread.offsets + 0 * centre]), dispersion
        )
        half, beside = half * shares[: tile.size, None], centre + shares * np.stack([moves, -moves])
        up, down = by_row(response.slope(beside, dispersion))
        # As (hyperparameter, row, predictor, predictor).
        curvatures = np.moveaxis(down - up, 0, -1) / (2 * half[:, None]) * np.outer(units, units)
        curvature, slope = (curvatures[0] + curvatures[0].mT) / 2, slopes[0]
        if len(spread.weights) > 1:
            slope = by_row(spread.weights @ response.slope(centre + shares * spread.offsets, dispersion[:1]))
        definite = curvature
        if eigh(np.nan_to_num(curvature))[0][:, 0].min() < -_FLAT:
            if response.function.link is not None:
                definite = gauss_newton(response, beside, dispersion[:1], half / units)
            definite = made_definite(np.nan_to_num(definite))
        offsets = self._offsets(dispersion)
        steps = np.diagonal(offsets[1:] - offsets[0])
        totals = np.abs(np.diagonal(curvatures, axis1=2, axis2=3)).sum(axis=(1, 2))
        expansion = _Expansion(
            slope * units,
            curvature,
            definite,
            np.nan_to_num((slopes[1:] - slopes[0]) * units / steps[:, None, None], posinf=0, neginf=0),
            np.nan_to_num(np.log(totals[1:] / totals[0]) / steps, posinf=0, neginf=0),
            offsets[0] + self.expansion.anchor,
        )
        return replace(self, centre=centre, unit=np.repeat(units, tile.size), expansion=expansion)._with(definite)

    def _inside(self, centre: np.ndarray, moves: np.ndarray, dispersion: np.ndarray) -> np.ndarray:
        """The share of some moves that keeps each row well inside its support, as an inverse link may not."""
        shares = np.ones(self.tile.size)
        for _ in range(_MOST_SHRINKINGS):
            heights = self.tile.response.rows(centre + 2 * np.tile(shares, self.tile.width) * moves, dispersion[:1])
            if (is_inside := np.isfinite(heights).all(axis=0)).all():
                break
            shares[~is_inside] /= 3
        return np.tile(shares, self.tile.width)

    def _with(self, curvature: np.ndarray, *, is_signed: bool = False) -> Self:
        """With this curvature, kept far enough from zero that the means stay near."""
        expansion, units = self.expansion, self._units
        values, axes = eigh(np.nan_to_num(curvature))
        turns = expansion.turns - expansion.growth[:, None, None] * expansion.slope
        pulls = np.einsum("jik,ikm->jim", np.concatenate([expansion.slope[None], turns]), axes)
        floor = np.abs(pulls[0]) / FARTHEST + np.abs(pulls[1:]).max(axis=0, initial=0) / FARTHEST**2 + TINY**0.25
        values = np.where(is_signed & (values < -floor), values, np.maximum(values, floor))
        moves = (np.einsum("jim,ikm->jki", pulls / values, axes) * units[:, None]).reshape(len(pulls), -1)
        forms = axes / units[:, None]
        precision = np.ascontiguousarray(((forms * values[:, None]) @ forms.mT).T)
        return replace(self, mean=self.centre + moves[0], drift=moves[1:], precision=precision, eigen=(values, forms))

    def chunks(self) -> Iterator[tuple[Terms, np.ndarray, np.ndarray]]:
        """The rows as weighted residuals, one for each eigenvector of a row's precision."""
        tile, (values, forms), stacked = self.tile, self.eigen, np.arange(len(self.centre))
        followed = tile.dispersions[1][len(tile.dispersions[1]) - len(self.drift) :]
        offsets = [(0, tile.offset - self.mean + self.expansion.anchor @ self.drift)]
        offsets += [(feature, -drift) for feature, drift in zip(followed, self.drift, strict=True) if drift.any()]
        fixed = [Terms(stacked, 0 * stacked + tile.constant, 0 * stacked + feature, x) for feature, x in offsets]
        terms = Terms.joined([tile.terms(), *fixed])
        kind, row = np.divmod(terms.row, tile.size)
        parts = [
            terms._replace(row=row + m * tile.size, coefficient=terms.coefficient * forms[row, kind, m])
            for m in range(tile.width)
        ]
        yield Terms.joined(parts), np.abs(values.T.ravel()), self.scales[(values.T.ravel() < 0).astype(int)]


def sharpened(observations: Sequence[PseudoObservations]) -> list[PseudoObservations]:
    """With every row's own curvature, even if negative, where that leaves their sum definite for all features."""
    expanded = [rows for rows in observations if isinstance(rows, Expansions)]
    columns = np.unique(np.concatenate([np.zeros(0, dtype=int), *(rows.tile.columns for rows in expanded)]))
    if all(rows.is_concave for rows in expanded) or len(columns) > _MOST_DENSE_COLUMNS:
        return list(observations)
    # One scale must serve all, or the sum would change its shape with the hyperparameters.
    weights = [np.einsum("ikk->", rows.expansion.definite) + TINY for rows in expanded]
    growth = (
        np.average([rows.expansion.growth for rows in expanded], axis=0, weights=weights)
        if len(expanded[0].drift)
        else np.zeros(0)
    )
    signed: dict[PseudoObservations, PseudoObservations] = {}
    total = np.zeros((len(columns), len(columns)))
    for rows in expanded:
        expansion, places = rows.expansion._replace(growth=growth), np.searchsorted(columns, rows.tile.columns)
        signed[rows] = found = replace(rows, expansion=expansion)._with(expansion.curvature, is_signed=True)
        total[np.ix_(places, places)] += found.gram.toarray()
    is_varying = columns % (expanded[0].tile.constant + 1) < expanded[0].tile.constant
    total = total[np.ix_(is_varying, is_varying)]
    roots = np.sqrt(np.abs(np.diagonal(total))) + TINY**0.25
    is_definite = (
        np.isfinite(total).all() and np.linalg.eigvalsh(total / np.outer(roots, roots)).min(initial=0) > -1e-12
    )
    return [signed.get(rows, rows) if is_definite else rows for rows in observations]
