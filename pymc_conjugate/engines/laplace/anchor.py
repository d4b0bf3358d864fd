"""One approximation of the block for all values of the hyperparameters, where the data outweigh its prior.

The block then hardly moves with them, so the centred parametrisation mixes well (Papaspiliopoulos, Roberts and Sköld
2007). A move of the hyperparameters that holds the block reads no row and factorises nothing.
"""

from typing import NamedTuple

import numpy as np
import scipy

from pymc_conjugate.engines.laplace.block import LaplaceConditional
from pymc_conjugate.graph.evaluate.density import Unconstrained, joint_density
from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.numerics import finite_or_impossible

_PROBES = 100
# What the excess may have in a far tail. The hyperparameters' draws then have a correlation of up to about a third.
_MOST_VARIANCE = 4.0


class Anchor:
    """The block's approximation at one `point`, and the factors that read the hyperparameters.

    The model's log density anywhere is that at the anchor, with the same elements, plus the *excess* of those factors.

    Parameters
    ----------
    tails
        Points far out along each hyperparameter.

    Attributes
    ----------
    work
        Roughly how many array elements those factors cost for one value of the batch.
    """

    def __init__(
        self,
        graph: ModelGraph,
        space: Unconstrained,
        point: np.ndarray,
        conditional: LaplaceConditional,
        tails: np.ndarray,
    ) -> None:
        self.point, self._space, self._conditional, self._tails = point, space, conditional, tails
        block, read = conditional.block, graph.expressions.bits(space.parts)
        self._density = joint_density(graph, [x for x in graph.factors.values() if graph.mask(x) & read])
        self.work = self._density.work(conditional.outline())
        self._entries = block.quadratic.values(conditional.features)
        self._varying = np.flatnonzero((self._precisions(tails) != self._entries).any(axis=1))
        i, j = block.quadratic.i[self._varying], block.quadratic.j[self._varying]
        self._sources, shares = np.append(j, i), np.tile(np.where(i == j, 0.5, 1), 2)
        self._sums = scipy.sparse.csr_array(
            (shares, (np.append(i, j), np.arange(len(shares)))), (block.basis.size, len(shares))
        )

    def _precisions(self, points: np.ndarray) -> np.ndarray:
        block = self._conditional.block
        return block.quadratic.values(block.feature_values(self._space.constrain(points)[0]))

    def log_density(self, points: np.ndarray, elements: np.ndarray) -> np.ndarray:
        """That of the factors which read the hyperparameters."""
        state, log_jacobian = self._space.constrain(points)
        return finite_or_impossible(self._density(state | self._conditional.block.split(elements)) + log_jacobian)

    def excess(self, points: np.ndarray, elements: np.ndarray) -> np.ndarray:
        """What the log density gains between the anchor and these points."""
        both = np.concatenate([points, np.broadcast_to(self.point, points.shape)])
        there, here = self.log_density(both, np.tile(elements, 2)).reshape(2, -1)
        return finite_or_impossible(there - here)

    def at(self, points: np.ndarray) -> "Excess":
        """The excess of a batch of hyperparameters."""
        changes = self._precisions(points).take(self._varying, axis=0) - self._entries[self._varying]
        return Excess(self, points, np.tile(changes, (2, 1)))

    def gradient(self, changes: np.ndarray, white: np.ndarray) -> np.ndarray:
        """That of the excess in the white coordinates, from the changes in the block's precision."""
        factorisation = self._conditional.factorisation
        coordinates = factorisation.unwhiten(np.concatenate([white, np.ones((1, white.shape[1]))]))
        return -factorisation.whiten(self._sums @ (changes * coordinates.take(self._sources, axis=0)))

    def serves(self, rng: np.random.Generator) -> bool:
        """Whether the block stays nearly as it is out to every tail, as it does not in the neck of a funnel."""
        conditional = self._conditional
        elements = conditional.coloured(rng.standard_normal((conditional.block.basis.size - 1, _PROBES)))
        return all(self.excess(np.tile(end, (_PROBES, 1)), elements).var() < _MOST_VARIANCE for end in self._tails)


class Excess(NamedTuple):
    """A batch of hyperparameters, with how each changes the block's precision from the anchor's."""

    anchor: Anchor
    points: np.ndarray
    changes: np.ndarray

    def __call__(self, elements: np.ndarray) -> np.ndarray:
        """See `Anchor.excess`."""
        return self.anchor.excess(self.points, elements)

    def gradient(self, white: np.ndarray) -> np.ndarray:
        """See `Anchor.gradient`."""
        return self.anchor.gradient(self.changes, white)
