"""Sparse Cholesky factorisation of a batch of matrices in NumPy.

Each level eliminates a set of variables that share no entry, in a few array operations; a chain of length n takes about
log(n) levels. What remains once the matrix has filled in goes to LAPACK.
"""

import math
from copy import copy
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import scipy

from pymc_conjugate.linalg.fill import core_work, pivot_sets
from pymc_conjugate.numerics import TINY, cholesky, compact, ramps, scramble, spliced

_SMALL_CORE = 40
_LONG_BATCH = 16
_FULL_AT = 4


class _Panel(NamedTuple):
    """A level's columns as a dense matrix of (pivot, distinct neighbour), whose Gram matrix holds all their pairs."""

    shape: tuple[int, int]
    neighbours: np.ndarray
    edge_cells: np.ndarray
    target_cells: np.ndarray

    @property
    def work(self) -> int:
        height, width = self.shape
        return 1500 + 3 * len(self.edge_cells) + (height + 2 * width) * width // 2 + height * width**2 // 50

    @property
    def is_full(self) -> bool:
        """Whether so many cells are filled that solves should use the panel too."""
        return math.prod(self.shape) <= _FULL_AT * len(self.edge_cells)

    def filled(self, columns: np.ndarray) -> np.ndarray:
        found = np.zeros((columns.shape[1], *self.shape))
        found.reshape(len(found), -1)[:, self.edge_cells] = columns.T
        return found


class _Level(NamedTuple):
    pivots: np.ndarray
    # One edge for each pivot and neighbour, sorted by pivot.
    owner: np.ndarray
    neighbour: np.ndarray
    slot: np.ndarray
    by_pivot: "scipy.sparse.csr_array"
    by_neighbour: "scipy.sparse.csr_array"
    # Each pair of one pivot's edges updates an entry.
    left: np.ndarray
    right: np.ndarray
    updated: np.ndarray
    # Pairs that are equal for every matrix of the pattern are multiplied once.
    distinct: tuple[np.ndarray, np.ndarray]
    targets: np.ndarray
    by_target: "scipy.sparse.csr_array"
    # Present where the pivots share so many neighbours that BLAS is faster than the pairs.
    panel: _Panel | None = None

    @property
    def update_work(self) -> int:
        return self.panel.work if self.panel else 3 * len(self.distinct[0]) + self.by_target.nnz // 2

    def eliminated(self, columns: np.ndarray) -> tuple["_Edges | _Panels", np.ndarray]:
        """The columns in the form that solves fastest, and what eliminating the pivots takes from each target."""
        if self.panel:
            panels = self.panel.filled(columns)
            updates = (panels.mT @ panels).reshape(len(panels), -1).take(self.panel.target_cells, axis=1).T
            return _Panels(self.panel, panels) if self.panel.is_full else _Edges(self, columns), updates
        products = columns.take(self.distinct[0], axis=0)
        products *= columns.take(self.distinct[1], axis=0)
        return _Edges(self, columns), self.by_target @ products


class _Edges(NamedTuple):
    """A level's columns of the Cholesky factor, as (edge, batch)."""

    level: _Level
    columns: np.ndarray

    def spliced(self, other: "_Edges | _Panels", sources: np.ndarray) -> Self:
        return self._replace(columns=spliced(self.columns, other.columns, sources))

    def at_pivots(self, values: np.ndarray) -> np.ndarray:
        known = values.take(self.level.neighbour, axis=0)
        known *= self.columns
        return self.level.by_pivot @ known

    def take_from_neighbours(self, values: np.ndarray, solved: np.ndarray) -> None:
        values -= self.level.by_neighbour @ (self.columns * solved.take(self.level.owner, axis=0))


class _Panels(NamedTuple):
    """The same as (batch, pivot, distinct neighbour)."""

    panel: _Panel
    matrices: np.ndarray

    @property
    def columns(self) -> np.ndarray:
        return self.matrices.reshape(len(self.matrices), -1).take(self.panel.edge_cells, axis=1).T

    def spliced(self, other: "_Edges | _Panels", sources: np.ndarray) -> Self:
        return self._replace(matrices=spliced(self.matrices, other[1], sources, axis=0))

    def at_pivots(self, values: np.ndarray) -> np.ndarray:
        return _times(self.matrices, values.take(self.panel.neighbours, axis=0))

    def take_from_neighbours(self, values: np.ndarray, solved: np.ndarray) -> None:
        values[self.panel.neighbours] -= _times(self.matrices.mT, solved)


def _times(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each matrix times its own column, or a single one times all."""
    return matrices[0] @ right if len(matrices) == 1 else (matrices @ right.T[..., None])[..., 0].T


def _summing(group: np.ndarray, column: np.ndarray, shape: tuple[int, int]) -> "scipy.sparse.csr_array":
    return scipy.sparse.csr_array((np.ones(len(group)), (group, column)), shape)


class Levels:
    """The tables of an `Elimination` by levels.

    The dense core keeps the variables' own order, or with `sorts_core` begins with those that have fewest neighbours.
    """

    least_batch = 1

    def __init__(
        self, size: int, i: np.ndarray, j: np.ndarray, fingerprints: np.ndarray, *, sorts_core: bool = False
    ) -> None:
        self.size = size
        self.levels: list[_Level] = []
        self.slots = self.entries = len(i)
        self._hashes = fingerprints.copy()
        alive = np.ones(size, dtype=bool)
        i, j, slot = i[size:], j[size:], np.arange(size, len(i))
        for chosen in pivot_sets(size, i, j):
            i, j, slot = self._add_level(chosen, i, j, slot)
            alive &= ~chosen
        self.core = np.flatnonzero(alive)
        if sorts_core:
            degrees = np.bincount(np.concatenate([i, j]), minlength=size)[self.core[:-1]]
            self.core[:-1] = self.core[np.argsort(degrees, kind="stable")]
        place = np.zeros(size, dtype=int)
        place[self.core] = np.arange(len(self.core))
        ends = place[np.concatenate([self.core, i])], place[np.concatenate([self.core, j])]
        self.core_slots = np.concatenate([self.core, slot])
        self.core_cells = np.maximum(*ends) * len(self.core) + np.minimum(*ends)
        self.work = self.slots + core_work(len(self.core))
        for level in self.levels:
            self.work += 3 * (len(level.slot) + len(level.targets)) + level.update_work

    def factorise(self, entries: np.ndarray) -> "LevelFactor":
        """The factors of matrices given as (entry, batch)."""
        return LevelFactor(self, entries)

    def local_reach(self) -> tuple[np.ndarray, "scipy.sparse.csr_array"]:
        """The white coordinates that move no other variable of the core, and flags of (variable, coordinate) moved."""
        later, earlier = np.divmod(self.core_cells, len(self.core))
        local = np.setdiff1d(np.arange(self.size - 1), self.core[later[later > earlier]])
        reach = scipy.sparse.eye_array(self.size, dtype=bool, format="csc")[:, local].tocsr()
        for level in self.levels[::-1]:
            edges = np.ones(len(level.owner), dtype=bool), (level.pivots[level.owner], level.neighbour)
            reach += scipy.sparse.csr_array(edges, (self.size, self.size)) @ reach
        return local, reach

    def _add_level(self, chosen: np.ndarray, i: np.ndarray, j: np.ndarray, slot: np.ndarray) -> tuple[np.ndarray, ...]:
        size, pivots = self.size, np.flatnonzero(chosen)
        touched = chosen[i] | chosen[j]
        pivot, neighbour = np.where(chosen[i], i, j)[touched], np.where(chosen[i], j, i)[touched]
        order = np.argsort(pivot * size + neighbour)
        owner, neighbour, edge_slot = (np.cumsum(chosen) - 1)[pivot[order]], neighbour[order], slot[touched][order]
        earlier = ramps(np.bincount(owner, minlength=len(pivots))) + 1
        left = np.repeat(np.arange(len(owner)), earlier)
        right = left - ramps(earlier)

        i, j, slot = i[~touched], j[~touched], slot[~touched]
        keys, place = compact(np.concatenate([i * size + j, neighbour[left] * size + neighbour[right]]))
        new_i, new_j = np.divmod(keys, size)
        slots = np.where(new_i == new_j, new_i, -1)
        slots[place[: len(slot)]] = slot
        filled = np.flatnonzero(slots < 0)
        slots[filled] = self.slots + np.arange(len(filled))
        self.slots += len(filled)
        updated = slots[place[len(slot) :]]

        self._hashes = np.concatenate([self._hashes, np.zeros(len(filled), dtype=np.uint64)])
        edge_hashes = scramble(self._hashes[edge_slot] + scramble(self._hashes[pivots])[owner])
        pair_hashes = scramble(edge_hashes[left] + edge_hashes[right])
        np.add.at(self._hashes, updated, pair_hashes)
        _, first, product = np.unique(pair_hashes, return_index=True, return_inverse=True)
        # Keep products in the order of their edges, which reads memory in sequence.
        order = np.argsort(first)
        first, product = first[order], np.argsort(order)[product]
        targets, target = compact(updated)
        edges = np.arange(len(owner))
        by_end = _summing(owner, edges, (len(pivots), len(edges))), _summing(neighbour, edges, (size, len(edges)))
        by_target = _summing(target, product, (len(targets), len(first)))
        distinct = (left[first], right[first])
        level = _Level(pivots, owner, neighbour, edge_slot, *by_end, left, right, updated, distinct, targets, by_target)
        shared, column = compact(neighbour)
        cells = np.empty(len(targets), dtype=np.int64)
        cells[target] = column[left] * len(shared) + column[right]
        panel = _Panel((len(pivots), len(shared)), shared, owner * len(shared) + column, cells)
        self.levels.append(level._replace(panel=panel) if panel.work < level.update_work else level)
        off_diagonal = new_i != new_j
        return new_i[off_diagonal], new_j[off_diagonal], slots[off_diagonal]


def _substitute(lower: np.ndarray, right: np.ndarray, *, transposed: bool) -> np.ndarray:
    """Triangular solves a row at a time for the whole batch, which beats a LAPACK call for each matrix."""
    found, diagonal = right.T.copy(), np.diagonal(lower, axis1=1, axis2=2)
    for k in reversed(range(len(right))) if transposed else range(len(right)):
        known = slice(k + 1, None) if transposed else slice(k)
        found[:, k] -= np.vecdot(lower[:, known, k] if transposed else lower[:, k, known], found[:, known])
        found[:, k] /= diagonal[:, k]
    return found.T


class LevelFactor:
    """What a `Factorisation` does, with the factors as columns for each level and a dense core."""

    def __init__(self, elimination: Levels, entries: np.ndarray) -> None:
        self._elimination = elimination
        size, batch, core = elimination.size, entries.shape[1], elimination.core
        values = np.zeros((elimination.slots, batch))
        values[: len(entries)] = entries
        # Each level's columns of the Cholesky factor, and the inverse of its diagonal.
        self._columns: list[tuple[_Edges | _Panels, np.ndarray]] = []
        for level in elimination.levels:
            scale = 1 / np.sqrt(values.take(level.pivots, axis=0))
            # `take` copies rows several times faster than indexing does.
            columns = values.take(level.slot, axis=0)
            columns *= scale.take(level.owner, axis=0)
            updated, (kept, updates) = values.take(level.targets, axis=0), level.eliminated(columns)
            updated -= updates
            values[level.targets] = updated
            self._columns.append((kept, scale))
        dense = np.zeros((batch, len(core) ** 2))
        dense[:, elimination.core_cells] = values.take(elimination.core_slots, axis=0).T
        # The constant's pivot may be zero or less, which LAPACK would refuse.
        dense[:, -1] = 1 / TINY
        lower = cholesky(dense.reshape(batch, len(core), len(core)))
        self._lower, self._shift = lower[:, :-1, :-1], lower[:, -1, :-1].T
        self.pivots = values[:size]
        self.pivots[core[:-1]] = np.diagonal(self._lower, axis1=1, axis2=2).T ** 2
        self.pivots[-1] -= np.square(self._shift).sum(axis=0)

    def spliced(self, other: Self, sources: np.ndarray) -> Self:
        """See `Factorisation`."""
        found, join = copy(self), partial(spliced, sources=sources)
        found._columns = [
            (own.spliced(new, sources), join(scale, new_scale))
            for (own, scale), (new, new_scale) in zip(self._columns, other._columns, strict=True)
        ]
        found.pivots = join(self.pivots, other.pivots)
        found._lower, found._shift = join(self._lower, other._lower, axis=0), join(self._shift, other._shift)
        return found

    def _solve_core(self, right: np.ndarray, *, transposed: bool) -> np.ndarray:
        lower, size = self._lower, len(right)
        if not size:
            return right
        if len(lower) >= _LONG_BATCH:
            return _substitute(lower, right, transposed=transposed)
        if size <= _SMALL_CORE:
            matrices = lower.mT if transposed else lower
            return (
                np.linalg.solve(matrices[0], right)
                if len(lower) == 1
                else np.linalg.solve(matrices, right.T[..., None])[..., 0].T
            )
        from pymc_conjugate.linalg.dense import one_thread

        sides = [right] if len(lower) == 1 else right.T
        # SciPy's checks around this take many times as long as a small solve.
        solve = partial(scipy.linalg.lapack.dtrtrs, trans=int(not transposed))
        with one_thread():
            return np.column_stack([solve(matrix.T, side)[0] for matrix, side in zip(lower, sides, strict=True)])

    def unwhiten(self, white: np.ndarray, constant: float) -> np.ndarray:
        """See `Factorisation`."""
        core = self._elimination.core[:-1]
        white[core] = self._solve_core(white[core] - constant * self._shift, transposed=True)
        for level, (columns, scale) in zip(self._elimination.levels[::-1], self._columns[::-1], strict=True):
            white[level.pivots] = (white.take(level.pivots, axis=0) - columns.at_pivots(white)) * scale
        return white

    def whiten(self, forms: np.ndarray) -> np.ndarray:
        """See `Factorisation`."""
        found, core = forms.astype(float), self._elimination.core[:-1]
        for level, (columns, scale) in zip(self._elimination.levels, self._columns, strict=True):
            found[level.pivots] = solved = found.take(level.pivots, axis=0) * scale
            columns.take_from_neighbours(found, solved)
        found[core] = self._solve_core(found[core], transposed=False)
        return found

    def moments(self, *, centred: bool) -> np.ndarray:
        """See `Factorisation`."""
        elimination, batch = self._elimination, len(self._lower)
        inverse = np.linalg.inv(self._lower)
        dense = np.zeros((batch, len(elimination.core), len(elimination.core)))
        dense[:, :-1, :-1] = inverse.mT @ inverse
        if not centred:
            mean = np.concatenate([-(self._shift.T[:, None, :] @ inverse), np.ones((batch, 1, 1))], axis=2)
            dense += mean.mT * mean
        found = np.zeros((elimination.slots, batch))
        found[elimination.core_slots] = dense.reshape(batch, -1)[:, elimination.core_cells].T
        for level, (kept, scale) in zip(elimination.levels[::-1], self._columns[::-1], strict=True):
            slopes, known = kept.columns * scale[level.owner], found[level.updated]
            edges = np.zeros(slopes.shape)
            np.subtract.at(edges, level.left, known * slopes[level.right])
            np.subtract.at(edges, level.right, known * slopes[level.left] * (level.left != level.right)[:, None])
            found[level.slot] = edges
            found[level.pivots] = scale**2 - level.by_pivot @ (slopes * edges)
        return found[: elimination.entries]
