"""Fits the pseudo-observations at one value of the hyperparameters."""

import numpy as np

from pymc_conjugate.engines.laplace.block import LaplaceBlock, LaplaceConditional
from pymc_conjugate.engines.laplace.pseudo_observations import NO_SPREAD, LinkObservations
from pymc_conjugate.errors import BadInputError, NotConjugateError
from pymc_conjugate.numerics import State
from pymc_conjugate.text import listed

_MOST_STEPS = 60
_SPREAD_DRAWS = 48
_RUNAWAY = 1e5
# The shares of a step that a line search tries, and the predictors that it may start from.
_SHARES = 0.35 ** np.arange(1, 9)
_STARTS, _JITTER = (1.0, 0.5, -1.0), 0.3
# Goldstein's test: a step that gains this share of what its slope promises is too short, and multiples are tried.
_STRAIGHT, _MULTIPLES = 0.9, 2.0 ** np.arange(7)


class Newton:
    """Newton's method on the likelihood averaged over each predictor's uncertainty.

    At the mode itself, the skewness of many small groups would add up to a shift of the whole approximation.

    Attributes
    ----------
    spreads
        What each tile was last averaged over.
    """

    def __init__(self, block: LaplaceBlock, rng: np.random.Generator) -> None:
        self._block = block
        self._flat = [factor.name for factor in block.factors if factor.kind == "Flat"]
        self._is_started = False
        self._first_widths: State = {}
        self._white = rng.standard_normal((block.basis.size, _SPREAD_DRAWS))
        self.spreads = [NO_SPREAD] * len(block.observations)

    def __call__(self, state: State) -> None:
        """Fit the block's pseudo-observations given the hyperparameters."""
        is_first = not self._is_started
        if is_first:
            self.run(state)
            self._is_started = True
        self._block.precondition(state)
        # With formulas, a run measures the spreads as it goes.
        if not (is_first and self._block.has_formulas):
            self._measure_spreads(self._block.condition(state))
            self.run(state)

    def _require_bounded(self, conditional: LaplaceConditional) -> None:
        """Where the data do not bound a Flat latent, each step of Newton's method widens its approximation."""
        draws = self._block.split(conditional.elements(self._white.copy(), 0))
        widths = {name: draws[name].std(axis=0) for name in self._flat}
        self._first_widths = first = self._first_widths or widths
        if runaway := [name for name in self._flat if np.any(widths[name] > _RUNAWAY * first[name])]:
            raise BadInputError(
                f"The posterior is improper: the data do not bound {listed(runaway)}, and a Flat prior adds nothing."
                " The outcomes are separated, or a group has only zeros; use a Normal prior."
            )

    def _measure_spreads(self, conditional: LaplaceConditional) -> None:
        features, mean = conditional.features, conditional.element_means()
        draws = conditional.elements(self._white.copy())
        with np.errstate(all="ignore"):
            for i, rows in enumerate(self._block.observations):
                moves = rows.tile.predictors(features, draws) - rows.tile.predictors(features, mean)
                self.spreads[i] = rows.spread(moves)

    def _start(self, state: State) -> np.ndarray:
        """Elements with a finite density: the present mean, or else the best that bring all predictors to one value."""
        from pymc_conjugate.engines.laplace.expansions import Expansions

        block, first = self._block, self._block.observations
        conditional = block.condition(state)
        starts = conditional.element_means()
        if not self._is_started:
            # A product of effects has a saddle at their prior means.
            moves = conditional.elements(self._white[:, :1].copy(), 0)
            longest = max(np.abs(rows.tile.moves(conditional.features, moves)).max() for rows in first)
            starts = starts + moves * _JITTER / max(longest, 1)
        if np.isfinite(block.log_density(state, starts)).all():
            return starts
        self._is_started = False
        for value in _STARTS:
            block.use([rows.held_at(value) if isinstance(rows, Expansions) else rows for rows in first])
            starts = np.hstack([starts, block.condition(state).element_means()])
        if (heights := block.log_density(state, starts)).max() == -np.inf:
            raise NotConjugateError(f"no values of {listed([*block.names])} were found at which the density is finite")
        return starts[:, [heights.argmax()]]

    def _searched(self, state: State, start: np.ndarray, goal: np.ndarray, promise: float) -> tuple[np.ndarray, float]:
        """The end of a line search on the exact density, and what it gains."""
        block = self._block
        here, there = block.log_density(state, np.hstack([start, goal]), self.spreads)
        if here == -np.inf and self.spreads[0] is not NO_SPREAD:
            self.spreads = [NO_SPREAD] * len(self.spreads)
            return self._searched(state, start, goal, promise)
        if there - here > _STRAIGHT * promise:
            trials = start + (goal - start) * _MULTIPLES
            heights = block.log_density(state, trials, self.spreads)
            top = int(np.cumprod(np.diff(heights) > 0).sum())
            return trials[:, [top]], heights[top] - here
        if there > here:
            return goal, there - here
        trials = start + (goal - start) * _SHARES
        heights = block.log_density(state, trials, self.spreads)
        return (trials[:, [heights.argmax()]], heights.max() - here) if heights.max() > here else (start, 0.0)

    def run(self, state: State, start: np.ndarray | None = None) -> bool:
        """Refit until the predictors stay where their pseudo-observations were fitted. Returns whether they do."""
        block, tolerance = self._block, 0.3 + 0.002 * len(self._white)
        with np.errstate(all="ignore"):
            nudged = block.nudged_features(state)
            if block.has_formulas:
                reached = self._start(state) if start is None else start
                if start is not None or not self._is_started:
                    etas = [rows.tile.predictors(nudged[:, :1], reached)[0] for rows in block.observations]
                    self._refit(etas, nudged, is_last=True)
            for step in range(_MOST_STEPS):
                conditional = block.condition(state)
                mean, features = conditional.element_means(), conditional.features
                if not np.isfinite(mean).all():
                    return False
                if self._flat and not self._is_started and not block.has_formulas:
                    self._require_bounded(conditional)
                present = block.observations
                etas = [rows.tile.predictors(features, mean)[0] for rows in present]
                moves = [(eta - rows.centre, rows) for eta, rows in zip(etas, present, strict=True)]
                gain = sum(rows.weighted(x[None], rows.tile.dispersion(features))[0] @ x for x, rows in moves)
                is_near = all(np.all(np.abs(move) < 0.3 * rows.unit) for move, rows in moves)
                is_done = (step > 0 or block.has_formulas) and is_near and gain < tolerance
                if is_done and all(rows.takes_newton_steps for rows in present):
                    return True
                if block.has_formulas:
                    reached, rise = self._searched(state, reached, mean, max(gain, len(self._white)))
                    # At kinks the expansions go on promising what the density does not give.
                    is_done |= step > 1 and rise < tolerance / 10
                    # Products of many effects have their mode far from their mass, so the search never goes there.
                    self._measure_spreads(conditional)
                    etas = [rows.tile.predictors(features, reached)[0] for rows in present]
                self._refit(etas, nudged, is_last=is_done)
                if is_done:
                    return True
        return False

    def _refit(self, etas: list[np.ndarray], nudged: np.ndarray, *, is_last: bool) -> None:
        refitted = []
        for rows, eta, spread in zip(self._block.observations, etas, self.spreads, strict=True):
            dispersion = rows.tile.dispersion(nudged[:, :1] if isinstance(rows, LinkObservations) else nudged)
            refitted.append((rows.fitted if is_last else rows.advanced)(eta, spread, dispersion))
        if self._block.has_formulas:
            from pymc_conjugate.engines.laplace.expansions import sharpened

            refitted = sharpened(refitted)
        self._block.use(refitted)
