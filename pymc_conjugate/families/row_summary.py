"""Replaces many Gaussian rows by a few that have the same sums of squares and products.

Rows that pick the same unknowns are stacked, and a QR factorisation leaves a triangle. Sums of squares would do, but
they lose half the digits, and so all of them for data like 1e9 plus or minus 1.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from pymc_conjugate.numerics import distinct_rows

# A block of this many numbers stays in cache while it is factorised.
_BLOCK_ELEMENTS = 1 << 14
# Factorising after each small batch would cost more than holding this many rows a little longer.
_PENDING_ROWS = 64


def _triangles(group: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same rows, with no more left in a group than there are columns."""
    width, done = values.shape[1], []
    while (is_long := (counts := np.bincount(group)) > width).any():
        if not is_long[counts > 0].all():
            is_short = ~is_long[group]
            done.append((group[is_short], values[is_short]))
            group, values, counts = group[~is_short], values[~is_short], counts * is_long
        height = max(min(-(-len(group) // int(is_long.sum())), _BLOCK_ELEMENTS // width), 2 * width)
        blocks = -(-counts // height)
        order = np.argsort(group.astype(np.min_scalar_type(len(counts))), kind="stable")
        starts = (np.cumsum(blocks) - blocks) * height - (np.cumsum(counts) - counts)
        places = np.repeat(starts, counts) + np.arange(len(group))
        stack = np.zeros((width, blocks.sum() * height))
        for column, source in zip(stack, values.T, strict=True):
            column[places] = source[order]
        values = np.linalg.qr(stack.reshape(width, -1, height).transpose(1, 2, 0), mode="r").reshape(-1, width)
        group = np.repeat(np.arange(len(counts)), blocks * width)
    groups, rows = zip(*done, (group, values), strict=True)
    return np.concatenate(groups), np.concatenate(rows)


class RowSummary(NamedTuple):
    """Stands for some rows of a Normal or MvNormal child.

    Attributes
    ----------
    index
        The elements that each row picks, starting with that of its scale.
    values
        Each row's coefficients, followed by its value.
    counts
        How many real rows each element of the scale has.
    constant
        The part of their log density that the rows here leave out.
    settled
        The number of rows after the last factorisation.
    """

    index: np.ndarray  # type: ignore[assignment]
    values: np.ndarray
    counts: np.ndarray
    constant: float
    settled: int = 0

    @classmethod
    def of(cls, index: Sequence[np.ndarray], values: np.ndarray, counts: np.ndarray, constant: float) -> Self:
        """The summary of some rows. `index` comes as sets of columns, of which those of length one broadcast."""
        varying = [column for part in index if len(part) > 1 for column in part.T if column.min() < column.max()]
        if varying:
            first, group = distinct_rows(*varying)
            group, values = _triangles(group, values)
            kept = first[group]
        else:
            values = np.linalg.qr(values, mode="r") if len(values) > values.shape[1] else values
            kept = np.zeros(len(values), dtype=int)
        rows = [part[kept % max(len(part), 1)] for part in index]
        return cls(np.concatenate(rows, axis=1), values, counts, constant, len(values))

    def compressed(self) -> Self:
        """With as few rows as can be."""
        return self.of([self.index], self.values, self.counts, self.constant)

    def plus(self, other: Self) -> Self:
        """The summary of both."""
        index, values = np.concatenate([self.index, other.index]), np.concatenate([self.values, other.values])
        both = type(self)(index, values, self.counts + other.counts, self.constant + other.constant, self.settled)
        return both.compressed() if len(values) > 2 * self.settled + _PENDING_ROWS else both
