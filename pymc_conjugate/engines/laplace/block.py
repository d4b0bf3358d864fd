"""A Gaussian block in which each row of a likelihood is replaced by a pseudo-observation.

This is the Gaussian approximation of Rue, Martino and Chopin (2009, section 2.2). The *remainder* is the log likelihood
less that of the pseudo-observations. The model's density is the block's times the exponential of the remainder,
whatever they are, so they decide a sampler's speed and never its target.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy, deepcopy
from functools import cached_property
from itertools import repeat
from typing import TYPE_CHECKING, Self

import numpy as np
import pytensor.tensor as pt
import scipy

from pymc_conjugate.blocks.agreement import is_spoilt
from pymc_conjugate.blocks.gaussian.block import GaussianBlock, GaussianConditional
from pymc_conjugate.engines.laplace.choice import Choice
from pymc_conjugate.engines.laplace.merged_rows import read_tiles
from pymc_conjugate.engines.laplace.pseudo_observations import NO_SPREAD, LinkObservations, PseudoObservations, Spread
from pymc_conjugate.engines.laplace.student_observations import first_observations
from pymc_conjugate.engines.laplace.walls import Walls
from pymc_conjugate.errors import LimitError
from pymc_conjugate.graph.dependence.design import Design, Terms
from pymc_conjugate.graph.evaluate.density import Total, Unconstrained, joint_density
from pymc_conjugate.graph.rewrites.residuals import Residual, residuals
from pymc_conjugate.linalg.budget import limited_to
from pymc_conjugate.numerics import State, finite_or_impossible, spliced
from pymc_conjugate.text import listed

if TYPE_CHECKING:
    from pymc_conjugate.graph.rows.formulas import PredictorFormula

_OUTLINE_PAIRS = 8
# The step in an unconstrained hyperparameter over which pseudo-observations are differentiated.
_NUDGE = 1e-4


class LaplaceBlock(GaussianBlock):
    """Gaussian latents with their Gaussian factors, and with pseudo-observations for their other factors.

    Parameters
    ----------
    space
        The hyperparameters.
    budget
        From `row_work` to the most that one factorisation may cost.

    Attributes
    ----------
    row_work
        Roughly how many array elements the remainder costs for one value of the batch.
    has_formulas
        Whether some rows are not written by hand, and so may be anything but log-concave.
    is_centred
        Whether the other latents act on the block only through its Gaussian factors, and not on its elements' meaning.
    positive
        The elements that must be positive, though the density goes on beyond zero.
    """

    # Even a few groups' effects are then eliminated first, and so are independent given the other white coordinates.
    sorts_core = True
    observations: tuple[PseudoObservations, ...] = ()

    def __init__(self, choice: Choice, space: Unconstrained, budget: Callable[[int], float]) -> None:
        graph, expressions = choice.graph, choice.graph.expressions
        self._graph = graph
        formulas = {factor: choice.formulas(factor) for factor in choice.general}
        linear = {child: [eta] for child, (_, eta) in choice.predictors.items()}
        linear |= {factor: [x.var for one in found for x in one.predictors] for factor, found in formulas.items()}
        parts = {factor: residuals(expressions, factor) or [] for factor in choice.gaussian}
        # No rows of a predictor are reduced as they stand, but the layout must know its cumulative sums.
        for factor, predictors in linear.items():
            parts[factor] = [Residual(eta.ravel()[:0], pt.constant(1.0)) for eta in dict.fromkeys(predictors)]
        super().__init__(graph, choice.names, parts, with_dense=True)
        parts_of = self.layout.parts
        self.positive = [i for name in choice.positive for i in range(parts_of[name].start, parts_of[name].stop)]
        if self.positive and (self.dense or self.layout.substitution):
            raise LimitError(
                f"{listed([*choice.positive])} must be positive, which a block with a process cannot ensure"
            )
        self._gaussian_factors, self._space = choice.gaussian, space
        rows_read = any(graph.mask(factor) & expressions.bits(space.parts) for factor in linear)
        self.is_centred = not (rows_read or self.dense or self.layout.substitution)
        self.has_formulas, self._followed = bool(formulas), np.zeros(0, dtype=int)
        observations = list[PseudoObservations]()
        for child, predictor in choice.predictors.items():
            design = Design(expressions, predictor.value, graph.rows(child), self.layout, self.features)
            self._require_narrow(design)
            tiles = read_tiles(graph, child, predictor, design, self.layout, self.features)
            observations += map(first_observations, tiles)
        if formulas:
            observations += self._expansions([formula for found in formulas.values() for formula in found])
        self._evaluate, self._program = self.features.evaluator()
        self.row_work = sum(rows.tile.work for rows in observations)
        with limited_to(budget(self.row_work), "draw"):
            self.use(observations)

    def _expansions(self, formulas: Sequence["PredictorFormula"]) -> Iterator[PseudoObservations]:
        from pymc_conjugate.engines.laplace.expansions import Expansions
        from pymc_conjugate.engines.laplace.formula_rows import formula_tiles

        expressions, features = self._graph.expressions, self.features
        followed = [self._followed]
        for name in expressions.names(expressions.mask(*(x.var for formula in formulas for x in formula.given))):
            latent, part = self._graph.latents[name], self._space.parts[name]
            free = latent.var if latent.transform is None else latent.forward()
            followed.append(features.of(free.ravel(), np.arange(part.stop - part.start)))
            self._followed = np.append(self._followed, np.arange(part.start, part.stop))
        for formula in formulas:
            for tile in formula_tiles(expressions, formula, self.layout, features, np.concatenate(followed)):
                yield Expansions.before_fit(tile, features.reserved(2), len(self._followed))

    def feature_values(self, state: State) -> np.ndarray:
        """The features, with those that the pseudo-observations add."""
        values = self._evaluate(state)
        for rows in self.observations:
            rows.complete(values)
        return self.with_offsets(values)

    def has_finite_design(self, state: State) -> np.ndarray:
        """Flags the values with finite features. Those in formulas do not count, since a branch may hide them."""
        is_finite = np.isfinite(self.feature_values(state)[: self.features.count])
        for rows in self.observations:
            is_finite[rows.tile.dispersions[1]] |= not isinstance(rows, LinkObservations)
        return is_finite.all(axis=0)

    def nudged_features(self, state: State) -> np.ndarray:
        """The features at a state of one value, and then with each hyperparameter moved that the formulas read."""
        if not len(self._followed):
            return self.feature_values(state)
        point = self._space.unconstrain(state)
        nudges = np.insert(np.eye(self._space.size)[self._followed], 0, 0, axis=0) * _NUDGE * np.hypot(point, 0.01)
        return self.feature_values(self._space.constrain(point + nudges)[0])

    @cached_property
    def _gaussian_density(self) -> Total:
        return joint_density(self._graph, self._gaussian_factors)

    def log_density(self, state: State, elements: np.ndarray, spreads: Sequence[Spread] = ()) -> np.ndarray:
        """That of the block's factors given one value of the other latents, with each tile's averaged if asked."""
        features, found = self.feature_values(state), self._gaussian_density(state | self.split(elements))
        for rows, (offsets, weights) in zip(self.observations, spreads or repeat(NO_SPREAD), strict=False):
            eta, dispersion = rows.tile.predictors(features, elements), rows.tile.dispersion(features)
            for offset, weight in zip(offsets, weights, strict=True):
                found = found + weight * rows.tile.response.log_likelihood(eta + offset, dispersion)
        return finite_or_impossible(found)

    def use(self, observations: Sequence[PseudoObservations]) -> None:
        """Take in these pseudo-observations, one set for each tile. Earlier conditionals are then out of date."""
        self.observations = tuple(observations)
        self._reduce()

    def _weighted_terms(self) -> Iterator[tuple[Terms, np.ndarray, np.ndarray]]:
        yield from super()._weighted_terms()
        for rows in self.observations:
            yield from rows.chunks()

    def work(self, state: State) -> int:
        """Roughly how many array elements one value of the batch costs."""
        return super().work(state) + len(self.positive) * (len(self.positive) + 10) * self.basis.size

    def copy(self) -> Self:
        """A block that can be fitted and preconditioned while this one stays as it is."""
        other = copy(self)
        other.basis, other._cliques = deepcopy((self.basis, self._cliques))
        return other

    def condition(self, state: State) -> "LaplaceConditional":
        """The Gaussian approximation given the other latents."""
        with np.errstate(all="ignore"):
            features = self.feature_values(state)
            return LaplaceConditional(self, state, features)


class LaplaceConditional(GaussianConditional):
    """The Gaussian approximation for each value of a batch. `white` is standard Normal under it."""

    block: LaplaceBlock

    def __init__(self, block: LaplaceBlock, state: State, features: np.ndarray) -> None:
        super().__init__(block, state, block.factorised(features))
        self.features = features

    @cached_property
    def noise(self) -> np.ndarray:
        """The rounding error to expect in `log_evidence`."""
        return super().noise

    @property
    def is_lost(self) -> np.ndarray:
        """The remainder may cancel all of `log_evidence`, so an error is not small just because that is large."""
        return is_spoilt(np.zeros(1), self.noise) & np.isfinite(self.factorisation.pivots[-1])

    def spliced(self, other: Self, sources: np.ndarray) -> Self:
        """With some of the batch taken from another's, as in `numerics.spliced`. It no longer knows its state."""
        found = object.__new__(type(self))
        found.block, found.factorisation = self.block, self.factorisation.spliced(other.factorisation, sources)
        found.features = spliced(self.features, other.features, sources)
        return found

    def coloured(self, white: np.ndarray) -> np.ndarray:
        """The layout's elements, from (coordinate, batch) without the constant's row."""
        return self.elements(np.concatenate([white, np.ones((1, white.shape[1]))]))

    @cached_property
    def walls(self) -> Walls:
        """Those of the block's positive elements."""
        means, forms = self.element_means(), []
        for element in self.block.positive:
            unit = np.zeros(means.shape)
            unit[element] = 1
            forms.append(self.whitened_gradient(unit))
        with np.errstate(all="ignore"):
            return Walls(means[self.block.positive], np.array(forms))

    def outline(self, white: np.ndarray | float = 0.0) -> State:
        """A few values of all latents about a point, with the approximation's spread and always the same noise."""
        noise = np.random.default_rng(0).standard_normal((self.block.basis.size - 1, _OUTLINE_PAIRS))
        return self._state | self.block.split(self.coloured(white + np.hstack([noise, -noise])))

    def remainder(self, elements: np.ndarray) -> np.ndarray:
        """The log of the model's density over the approximation's, up to `log_evidence`."""
        with np.errstate(all="ignore"):
            found = sum((x.remainder(self.features, elements) for x in self.block.observations), np.zeros(1))
        return finite_or_impossible(found)

    @cached_property
    def _pull_back(self) -> "scipy.sparse.sparray | None":
        return None if self.block.basis.matrix is None else self.block.basis.matrix.T

    def gradient(self, elements: np.ndarray) -> np.ndarray:
        """The remainder's gradient in the white coordinates."""
        found = sum((x.gradient(self.features, elements) for x in self.block.observations), np.zeros(elements.shape))
        return self.whitened_gradient(found)

    def whitened_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient in the elements as one in the white coordinates."""
        return self.factorisation.whiten(gradient if self._pull_back is None else self._pull_back @ gradient)

    def scatter(self, rng: np.random.Generator, size: int) -> tuple[State, np.ndarray]:
        """Points with the log of the model's density over `log_evidence`, which the check compares with its own."""
        white = 2 * rng.standard_normal((self.block.basis.size - 1, size))
        # Far on the wrong side of an observation, the model's own probabilities round to 0 or 1.
        mean, elements, reach = self.coloured(0 * white), self.coloured(white), np.ones(size)
        for rows in self.block.observations:
            moves = rows.tile.predictors(self.features, elements) - rows.tile.predictors(self.features, mean)
            reach = np.maximum(reach, np.abs(moves / rows.unit).max(axis=1))
        # The other points may lie beyond a wall.
        reach[0] *= 4
        elements = self.coloured(white / reach)
        log_density = self.remainder(elements) - np.square(white / reach).sum(axis=0) / 2 - self.log_volume
        return self.block.split(elements), log_density
