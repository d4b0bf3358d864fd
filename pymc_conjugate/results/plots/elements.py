"""Chooses which elements of some variables a figure shows."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pymc_conjugate.errors import require_counts
from pymc_conjugate.text import plot_label


class Element(NamedTuple):
    """One number of a variable, with a label that Matplotlib draws as it stands."""

    name: str
    position: tuple[int, ...]
    label: str


def elements_of(name: str, shape: tuple[int, ...], labels: Iterable[str]) -> Iterator[Element]:
    """A variable's elements in C order."""
    return (Element(name, at, plot_label(label)) for at, label in zip(np.ndindex(shape), labels, strict=True))


def shared_out(variables: Sequence[Iterable[Element]], most: int) -> list[Element]:
    """The first elements of each variable, taken in turn until there are `most`, and then listed by variable."""
    require_counts(max_elements=most)
    in_turn = (pair for turn in itertools.zip_longest(*variables) for pair in enumerate(turn) if pair[1] is not None)
    return [element for _, element in sorted(itertools.islice(in_turn, most))]
