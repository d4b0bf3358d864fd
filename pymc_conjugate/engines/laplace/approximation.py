"""Fits the sites and a proposal for the hyperparameters to each other. A poor fit costs speed, not correctness."""

import numpy as np

from pymc_conjugate.engines.hyperparameters import Target
from pymc_conjugate.engines.laplace.whitened import Whitened
from pymc_conjugate.engines.modes import Mode, climb
from pymc_conjugate.engines.proposal import Proposal
from pymc_conjugate.errors import BadInputError, NotConjugateError
from pymc_conjugate.numerics import State, batch_size, select, slices
from pymc_conjugate.planning.route import listed
from pymc_conjugate.planning.sites import SiteBlock, SiteConditional

_MOST_NEWTON_STEPS = 60
_MOST_ROUNDS = 12
_SPREAD_DRAWS = 48
_PROBES = 500
# On the scale of the predictors: the widest Normal that three nodes can average over, and the longest risky step.
_WIDEST_SPREAD = 1.5
_LONGEST_STEP = 3.0


class _SiteFit:
    """Newton's method on the likelihood averaged over each predictor's uncertainty.

    At the mode itself, the skewness of many small groups would add up to a shift of the whole approximation.
    """

    def __init__(self, block: SiteBlock, rng: np.random.Generator) -> None:
        self._block = block
        self._white = rng.standard_normal((block.basis.size, _SPREAD_DRAWS))
        self._spreads: list[np.ndarray | float] = [0.0] * len(block.sites)

    def measure_spreads(self, state: State) -> None:
        conditional = self._block.condition(state)
        mean, draws = self._mean(conditional), conditional.elements(self._white.copy())
        with np.errstate(all="ignore"):
            for i, sites in enumerate(self._block.sites):
                moves = sites.predictors(conditional.features, draws) - sites.predictors(conditional.features, mean)
                self._spreads[i] = np.fmin(np.sqrt(np.square(moves).mean(axis=0)), _WIDEST_SPREAD)

    def _mean(self, conditional: SiteConditional) -> np.ndarray:
        return conditional.elements(np.zeros((len(self._white), 1)))

    def run(self, state: State) -> bool:
        """Refit until the predictors stay where their sites were fitted. Returns whether they came to rest."""
        block = self._block
        for step in range(_MOST_NEWTON_STEPS):
            conditional = block.condition(state)
            mean, features = self._mean(conditional), conditional.features
            if not np.isfinite(mean).all():
                return False
            etas = [sites.predictors(features, mean)[0] for sites in block.sites]
            moves = [eta - sites.centre for eta, sites in zip(etas, block.sites, strict=True)]
            gain = sum(sites.precision @ np.square(move) for move, sites in zip(moves, block.sites, strict=True))
            if step and all(np.abs(move).max() < 0.3 for move in moves) and gain < 0.3 + 0.002 * len(mean):
                return True
            with np.errstate(all="ignore"):
                for sites, eta, move, spread in zip(block.sites, etas, moves, self._spreads, strict=True):
                    dispersion = sites.dispersion(features)
                    # A row that moves ever further to the side of its data may go as far as it likes.
                    is_safe = sites.tile.response.slope(eta[None], dispersion)[0] * move >= 0
                    limited = sites.centre + np.clip(move, -_LONGEST_STEP, _LONGEST_STEP)
                    sites.fit(np.where(is_safe, eta, limited), spread, dispersion)
            block.refresh()
        return False

    def require_bounded(self, state: State, flat: list[str]) -> None:
        """Fit, and raise `BadInputError` if that drives latents with a Flat prior off to infinity."""
        before = self._block.condition(state).mean()
        if not self.run(state):
            after = self._block.condition(state).mean()
            if runaway := [name for name in flat if not np.allclose(before[name], after[name], rtol=0.5, atol=0)]:
                raise BadInputError(
                    f"The posterior is improper: the data do not bound {listed(runaway)}, and a Flat prior adds"
                    " nothing. The outcomes are separated, or a group has only zeros; use a Normal prior."
                )


def _target(model: Whitened, rng: np.random.Generator, cores: int) -> Target:
    """The hyperparameters' density, with the remainder averaged over two opposite values of the white coordinates."""
    route, white = model.route, rng.choice([-1.0, 1.0], (model.size, 1))

    def of_state(state: State) -> np.ndarray:
        conditional = route.block.condition(state)
        found = route.marginal.log_density(state, [conditional])
        sides = (white, -white) if model.size else (white,)
        with np.errstate(all="ignore"):
            elements = (conditional.coloured(np.tile(side, len(found))) for side in sides)
            return found + sum(map(conditional.remainder, elements)) / len(sides)

    return Target(route.marginal.graph, route.space, of_state, model.given_work + 2 * model.block_work, cores)


def _settle(model: Whitened, fit: _SiteFit, target: Target, point: np.ndarray) -> None:
    """Alternate between the sites and the nearest mode of the hyperparameters until neither moves the other."""
    scale = np.full(len(point), 0.3)
    for _ in range(_MOST_ROUNDS):
        if not np.isfinite(height := target.log_density(point[None])).all():
            return
        with np.errstate(all="ignore"):
            modes: list[Mode] = climb(target.log_density, point[None], height, scale, [])
        distance, point, scale = (
            modes[0].distance(point[None])[0],
            modes[0].point,
            np.linalg.norm(modes[0].root, axis=1),
        )
        state, _ = model.space.constrain(point[None])
        model.route.marginal.recentre(state)
        fit.measure_spreads(state)
        fit.run(state)
        if distance < 1:
            return


def _require_finite_predictors(model: Whitened, proposal: Proposal) -> None:
    """An infinite predictor, as from the log of a rate that reaches 0, may be valid in the model but has no site."""
    state, _ = model.space.constrain(proposal.points[-_PROBES:])
    with np.errstate(all="ignore"):
        parts = (select(state, part) for part in slices(batch_size(state), 1e6 / model.block.features.count))
        is_finite = np.concatenate([np.isfinite(model.block.feature_values(part)).all(axis=0) for part in parts])
    # The proposal's far tails overflow now and then.
    if is_finite.mean() < 0.99:
        raise NotConjugateError("a predictor or a scale is not finite over part of the posterior")


def approximate(model: Whitened, rng: np.random.Generator, cores: int) -> Proposal | None:
    """Fit the block's sites and check it against the model. Returns a proposal for the hyperparameters, if any."""
    route, proposal = model.route, None
    graph, fit = route.marginal.graph, _SiteFit(route.block, rng)
    state, _ = route.space.constrain(route.start[None])
    fit.require_bounded(state, [name for name in route.block.names if graph.factors[name].kind == "Flat"])
    route.marginal.recentre(state)
    fit.measure_spreads(state)
    fit.run(state)
    if route.space.size:
        target = _target(model, rng, cores)
        _settle(model, fit, target, route.start)
        modes = target.modes(rng)
        proposal = target.proposal(modes, rng)
        _require_finite_predictors(model, proposal)
        state, _ = route.space.constrain(proposal.starts(rng, 3))
    if not np.isfinite(route.marginal.log_density(state)).all():
        raise NotConjugateError("no Laplace approximation was found")
    route.marginal.verify(state, rng)
    return proposal
