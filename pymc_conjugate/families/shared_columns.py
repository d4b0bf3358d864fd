"""The log odds of all values of a label as one matrix product.

A mixture's components mostly read the same few columns of data, such as 1, y and its square.
"""

from collections.abc import Sequence

import numpy as np
import scipy

from pymc_conjugate.families.row_forms import Factored, Form, Picked, Squares

# Past this many columns, their products take more memory and time than the forms would.
_MOST_COLUMNS = 12


class SharedColumns:
    """Sums, for each value of a label, those of its forms that need only a few dense columns of `count` rows.

    Attributes
    ----------
    others
        The remaining forms, each with its value.
    """

    def __init__(self, count: int, forms: Sequence[Sequence[Form]]) -> None:
        self.others: list[tuple[int, Form]] = []
        columns, no_ids = [np.ones(count)], np.zeros(0, dtype=np.intp)
        entries = [(no_ids, no_ids, no_ids, np.zeros(0))]
        for value, own in enumerate(forms):
            for form in own:
                factored = form.factored() if isinstance(form, Picked | Squares) else None
                if factored is None or (found := _as_products(factored, columns)) is None:
                    self.others.append((value, form))
                else:
                    entries.append((form.ids, np.full(len(form.ids), value), *found))
        self._ids, values, pairs, coefficients = map(np.concatenate, zip(*entries, strict=True))
        pairs, place = np.unique(pairs, return_inverse=True)
        self._products = np.empty((len(pairs), count))
        for pair, product in zip(pairs, self._products, strict=True):
            np.multiply(columns[pair // _MOST_COLUMNS], columns[pair % _MOST_COLUMNS], out=product)
        self._shape, self._cells, self._coefficients = (
            (len(forms), len(pairs)),
            values * len(pairs) + place,
            coefficients,
        )
        self._sums = scipy.sparse.csc_array(
            (coefficients, self._cells, np.arange(len(place) + 1)), (len(forms) * len(pairs), len(place))
        )

    def rows(self, statistics: np.ndarray) -> np.ndarray:
        """The sums as (value, ..., row), from all statistics, which may have a leading batch axis."""
        multipliers = (self._sums @ statistics[..., self._ids].T).reshape(*self._shape, *statistics.shape[:-1])
        return multipliers.swapaxes(1, -1) @ self._products

    def add(self, weights: np.ndarray, totals: np.ndarray, scale: float) -> None:
        """Add the coefficients of the statistics, under weights as (value, row), to `totals`."""
        np.add.at(totals, self._ids, scale * self._coefficients * (weights @ self._products.T).ravel()[self._cells])


def _as_products(form: Factored, columns: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """Each statistic's pair among `columns`, which gains the new ones, and its coefficient. None if they do not fit."""
    known, places, multiples = list(columns), np.zeros(len(form.columns), dtype=np.intp), np.ones(len(form.columns))
    for number, column in enumerate(form.columns):
        if _are_equal(column, column[:1]):
            multiples[number] = column[0]
            continue
        places[number] = next((at for at, other in enumerate(known) if _are_equal(column, other)), len(known))
        if places[number] == _MOST_COLUMNS:
            return None
        if places[number] == len(known):
            known.append(column)
    columns[:] = known
    left, right = places[form.left], places[form.right]
    pairs = np.maximum(left, right) * _MOST_COLUMNS + np.minimum(left, right)
    return pairs, form.coefficient * multiples[form.left] * multiples[form.right]


def _are_equal(left: np.ndarray, right: np.ndarray) -> bool:
    return bool(left[-1] == right[-1] and (left == right).all())
