"""Plans exact inference over finite discrete variables."""

from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.planning.route import Route
from pymc_conjugate.planning.structure import Structure


def plan(structure: Structure, *, forced: bool) -> Route:
    """The route, or `NotConjugateError`."""
    raise NotConjugateError(structure.left_over([]))
