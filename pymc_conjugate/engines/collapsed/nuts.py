"""Gives the latents that a collapsed model leaves to NUTS, then draws its blocks exactly for each kept value."""

from functools import reduce
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.step_methods.compound import BlockedStep

from pymc_conjugate.engines.collapsed.exploration import Exploration, Kernel
from pymc_conjugate.engines.collapsed.plan import Collapsed
from pymc_conjugate.engines.collapsed.symbolic.model import collapsed_model
from pymc_conjugate.engines.draws import draw_blocks
from pymc_conjugate.engines.fallback import draws_by_pymc, passed_on
from pymc_conjugate.engines.route import Draws, Options
from pymc_conjugate.errors import SPOILT, NotConjugateError, RoundingError
from pymc_conjugate.graph.evaluate.density import Unconstrained
from pymc_conjugate.mcmc.mode_jump import ENOUGH_JUMPS, ModePairs, jump_between_modes
from pymc_conjugate.numerics import floats, select

_DRIVER_KEYWORDS = {"nuts_sampler", "init", "jitter_max_retries", "n_init"}
_STEP_KEYWORDS = {"target_accept", "max_treedepth", "early_max_treedepth", "step_scale", "Emax", "compile_kwargs"}
# Where all data reach the remaining latents through blocks, their posterior is tame: it needs little warm-up, and trees
# so short that nutpie earns back its longer compiling only if gradients are dear.
_TUNE = 500
_WORK_WORTH_NUTPIE = 100_000
# One step size must serve modes of different widths.
_JUMPING_ACCEPTANCE = 0.9
_CHECKED_DRAWS = 16


class Jump(BlockedStep):
    """Carries a chain between modes, by kernels on a model whose values are the coordinates of `space`."""

    name = "jump"
    stats_dtypes_shapes: ClassVar[dict] = {"jumped": (bool, [])}

    def __init__(self, vars: list[Any], *, model: pm.Model, space: Unconstrained, kernels: list[Kernel]) -> None:
        self.vars = vars
        self._kernels = kernels
        self._parts = {model.rvs_to_values[model[name]].name: part for name, part in space.parts.items()}

    def step(self, point: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[dict[str, bool]]]:
        here = np.concatenate([np.ravel(point[name]) for name in self._parts])
        [there] = reduce(lambda point, kernel: kernel(point, self.rng), self._kernels, here[None])
        moved = {x: there[part].reshape(point[x].shape).astype(point[x].dtype) for x, part in self._parts.items()}
        return point | moved, [{"jumped": bool(np.any(there != here))}]


def sample(route: Collapsed, options: Options, explored: Exploration | None) -> Draws:
    """NUTS on the collapsed model, with jumps wherever separate modes were found. Those need PyMC's own NUTS."""
    marginal, rng, given = route.marginal, options.rng, options.pymc_keywords
    if given.get("nuts_sampler") in {"numpyro", "blackjax"} or given.get("backend") == "jax":
        raise NotConjugateError("the collapsed model does not run under JAX")
    kernels = explored.kernels(rng) if explored else []
    if options.mode_pairs:
        outlines = np.array([list(map(route.space.unconstrain, pair)) for pair in options.mode_pairs])
        log_density, pairs = route.target().log_density, ModePairs.outlined_by(outlines)
        kernels.append(lambda point, rng: jump_between_modes(log_density, pairs, point, rng)[0])
        # Chains start in different modes, so that R-hat shows if the jumps fail.
        points = np.resize(outlines[:, :, 0], (options.chains, route.space.size))
    starts, _ = route.space.constrain(explored.starts(options.chains, rng) if explored else points)
    model = collapsed_model(marginal, select(starts, slice(1)), bare=True)
    keywords = _keywords(route, options, model)
    if kernels:
        keywords = _with_jumps(keywords, model, Jump(model.value_vars, model=model, space=route.space, kernels=kernels))
        keywords["initvals"] = [{name: x[chain] for name, x in starts.items()} for chain in range(options.chains)]
    found = draws_by_pymc(model, [rv.name for rv in model.free_RVs], options, keywords)
    state, stats, warnings = {name: floats(x) for name, x in found.state.items()}, found.stats, found.warnings

    spread = select(state, np.linspace(0, len(stats["diverging"]) - 1, _CHECKED_DRAWS).astype(int))
    marginal.verify(spread, rng)
    if any(part.noise.max() > 0.01 for part in marginal.condition(spread)):
        raise RoundingError(SPOILT)
    blocks = draw_blocks(marginal, state, route.work, options)
    if kernels and stats["jumped"].sum() < ENOUGH_JUMPS * options.chains:
        warnings.append("The posterior has several modes and the chains seldom jumped, so their weights are uncertain.")
    return Draws(state | blocks, stats, {"conjugate_sampler": "nuts"} | found.attrs, warnings)


def _keywords(route: Collapsed, options: Options, model: pm.Model) -> dict[str, Any]:
    """The caller's keywords for `pm.sample`, with defaults that suit a collapsed model."""
    given = passed_on(options.pymc_keywords, model)
    is_tame = all(factor.name in route.marginal.graph.latents for factor in route.marginal.other_factors)
    suits_pymc = set(given.get("nuts") or given.get("nuts_sampler_kwargs") or ()) <= _STEP_KEYWORDS
    prefers_pymc = is_tame and suits_pymc and route.work < _WORK_WORTH_NUTPIE
    return given | {
        "tune": _TUNE if options.tune is None and is_tame else options.tune,
        "progressbar": given.get("progressbar", options.progressbar),
        "nuts_sampler": given.get("nuts_sampler") or ("pymc" if prefers_pymc else None),
    }


def _with_jumps(keywords: dict[str, Any], model: pm.Model, jump: Jump) -> dict[str, Any]:
    """`pm.sample` hands no keywords to steps that it is given, so those for NUTS go to it here."""
    for_nuts = {key: keywords[key] for key in _STEP_KEYWORDS & set(keywords)} | keywords.get("nuts", {})
    rest = {key: keywords[key] for key in set(keywords) - _STEP_KEYWORDS - _DRIVER_KEYWORDS - {"nuts"}}
    return rest | {"step": [jump, pm.NUTS(model=model, **{"target_accept": _JUMPING_ACCEPTANCE} | for_nuts)]}
