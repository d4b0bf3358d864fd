"""A PyMC step that carries a chain between modes, which NUTS alone does not cross."""

from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.step_methods.compound import BlockedStep

from pymc_conjugate.engines.hyperparameters import Target
from pymc_conjugate.engines.independence import accept
from pymc_conjugate.engines.proposal import Proposal

_STEPS_AHEAD = 50
_FEWEST_TRIES, _MOST_TRIES = 4, 64


class Jump(BlockedStep):
    """Several steps of independence Metropolis-Hastings. The model's values must be the target's coordinates."""

    name = "jump"
    stats_dtypes_shapes: ClassVar = {"jumped": (bool, [])}

    def __init__(self, vars: list[Any], *, model: pm.Model, target: Target, proposal: Proposal) -> None:
        self.vars = vars
        self._parts = {model.rvs_to_values[model[name]].name: part for name, part in target.space.parts.items()}
        self._target, self._mixture = target, proposal.mixture
        self._tries = int(np.clip(2 / max(proposal.efficiency, 1e-3), _FEWEST_TRIES, _MOST_TRIES))
        self._ahead: list[tuple[np.ndarray, np.ndarray]] = []

    def setup_chain(self, rng: np.random.Generator, *arguments: Any, **keywords: Any) -> None:
        super().setup_chain(rng, *arguments, **keywords)
        self._ahead = []

    def _log_weights(self, points: np.ndarray) -> np.ndarray:
        return self._target.log_density(points) - self._mixture.log_density(points)

    def step(self, point: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[dict[str, bool]]]:
        if not self._ahead:
            points = self._mixture.draw(self.rng, _STEPS_AHEAD * self._tries)
            batches = np.split(points, _STEPS_AHEAD), np.split(self._log_weights(points), _STEPS_AHEAD)
            self._ahead = list(zip(*batches, strict=True))
        points, log_weights = self._ahead.pop()
        here = np.concatenate([np.ravel(point[name]) for name in self._parts])
        log_weights = np.concatenate([self._log_weights(here[None]), log_weights])
        if held := accept(log_weights, -self.rng.standard_exponential(len(log_weights)))[-1]:
            point = point | {
                name: points[held - 1, part].reshape(point[name].shape).astype(point[name].dtype)
                for name, part in self._parts.items()
            }
        return point, [{"jumped": bool(held)}]
