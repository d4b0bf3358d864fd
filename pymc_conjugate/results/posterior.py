"""A posterior in closed form."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy
from pymc.util import RandomState, get_random_generator
from xarray import DataTree

from pymc_conjugate.engines.options import Options
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph.density import require_normalised
from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.planning.compound import CompoundConditional
from pymc_conjugate.planning.gaussian import GaussianConditional
from pymc_conjugate.planning.planner import Planner
from pymc_conjugate.results.completion import needed_latents, run_route
from pymc_conjugate.results.tree import Labels


def summarise(marginals: Mapping[str, Any], graph: ModelGraph, ci_prob: float = 0.89) -> pd.DataFrame:
    """A table like `az.summary(kind="stats")` from elementwise marginals with the interface of SciPy's."""
    labels, tables, percent = Labels(graph), [], f"{100 * ci_prob:g}"
    for name, marginal in marginals.items():
        columns = {"mean": marginal.mean(), "sd": marginal.std()}
        columns |= {
            f"eti{percent}_lb": marginal.ppf((1 - ci_prob) / 2),
            f"eti{percent}_ub": marginal.ppf((1 + ci_prob) / 2),
        }
        like = labels.array(name, np.asarray(columns["mean"]))
        places = pd.MultiIndex.from_product([like[dim].values for dim in like.dims]) if like.ndim else None
        index = [name] if places is None else [f"{name}[{', '.join(map(str, place))}]" for place in places]
        tables.append(pd.DataFrame({key: np.ravel(values) for key, values in columns.items()}, index=index))
    return pd.concat(tables)


class Posterior:
    """A posterior in closed form."""

    def __init__(self, planner: Planner, route: Any) -> None:
        self._planner = planner
        self._route = route

    def marginal(self, name: str) -> Any:
        """Elementwise marginals."""
        pairs = zip(self._route.marginal.blocks, self._route.conditionals, strict=True)
        part = next((part for block, part in pairs if name in block.names), None)
        if part is None:
            raise NotConjugateError({name: "it has no closed-form marginal"})
        if isinstance(part, GaussianConditional):
            return scipy.stats.norm(part.mean()[name][0], np.sqrt(part.variance()[name][0]))
        if isinstance(part, CompoundConditional):
            if name != part.block.names[0]:
                owner = part.block.gaussian.split(part.block.owner[:, None])[name][0]
                degrees, factor = part.student()
                scale = np.sqrt(part.gaussian.variance()[name][0] * factor[owner])
                return scipy.stats.t(degrees[owner], part.gaussian.mean()[name][0], scale)
            part = part.scale
        family = part.posterior
        a, b = (np.broadcast_to(x[0], part.block.shape) for x in (family.natural[0], family.natural[-1]))
        if family.name == "Dirichlet":
            return scipy.stats.beta(a, a.sum(axis=-1, keepdims=True) - a)
        if family.name == "Beta":
            return scipy.stats.beta(a, b)
        return scipy.stats.gamma(a, scale=1 / b) if family.name == "Gamma" else scipy.stats.invgamma(a, scale=b)

    def summary(self) -> pd.DataFrame:
        """Means, standard deviations and intervals."""
        graph = self._planner.structure.graph
        return summarise({name: self.marginal(name) for name in graph.latents}, graph)

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood."""
        require_normalised(self._planner.graph)
        return self._route.log_evidence

    def sample(self, draws: int = 1000, *, chains: int = 4, random_seed: RandomState = None) -> DataTree:
        """Independent joint draws."""
        wanted = needed_latents(self._planner, None, draws * chains)
        return run_route(self._planner, self._route, Options(draws, chains, get_random_generator(random_seed), wanted))[
            0
        ]
