"""Writes users' text (names, coordinates) for messages, tables and plots, and keeps it plain there."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product


def printable(text: object) -> str:
    r"""Return `text` with control characters spelled out, so that it cannot steer a terminal.

    Examples
    --------
    >>> print(printable("rate\x1b[2J"))
    rate\x1b[2J
    """
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))


def plot_label(text: object) -> str:
    r"""Return `text` so that Matplotlib draws it as it stands, not as mathtext.

    Examples
    --------
    >>> print(plot_label("$5 to $10"))
    \$5 to \$10
    """
    return printable(text).replace("$", r"\$")


def element_names(name: str, coords: Sequence[Iterable[object]]) -> Iterator[str]:
    """The names of a variable's elements as ArviZ writes them, in C order, from the labels along each axis.

    Examples
    --------
    >>> list(element_names("p", [["A", "B"], [0]]))
    ['p[A, 0]', 'p[B, 0]']
    """
    for labels in product(*coords):
        yield f"{name}[{', '.join(map(str, labels))}]" if labels else name


def listed(names: list[str], most: int = 6) -> str:
    """Names for a message, cut short if there are many."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
