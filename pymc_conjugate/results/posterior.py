"""A posterior in closed form."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import RandomState, get_random_generator

from pymc_conjugate.engines.options import Options
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph.density import require_normalised
from pymc_conjugate.graph.model import ModelGraph
from pymc_conjugate.planning.planner import Planner
from pymc_conjugate.results.completion import needed_latents, run_route
from pymc_conjugate.results.tree import Labels
from pymc_conjugate.text import printable

if TYPE_CHECKING:
    from pymc_conjugate.results.questions import Questions

_MOST_SHOWN = 20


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
    """A posterior in closed form, as `solve` and `load` return it. It never changes.

    Examples
    --------
    >>> with pm.Model():
    ...     p = pm.Beta("p", 2, 2)
    ...     y = pm.Bernoulli("y", p, observed=[1, 0, 1, 1])
    ...     posterior = pmc.solve()
    >>> posterior
    Posterior in closed form
      p  Beta(alpha=5, beta=3)
    """

    def __init__(self, planner: Planner, route: Any) -> None:
        self._planner = planner
        self._route = route

    @cached_property
    def _questions(self) -> "Questions":
        from pymc_conjugate.results.questions import Questions

        return Questions(self._planner, self._route)

    def marginal(self, name: str) -> Any:
        """The marginal distribution of each element of a variable.

        Parameters
        ----------
        name : str
            A free variable or a Deterministic.

        Returns
        -------
        frozen distribution
            In the variable's shape: SciPy's where it has one, otherwise an object with the same methods.

        Raises
        ------
        NotConjugateError
            If this variable's marginal has no closed form; `sample` still draws it.

        Examples
        --------
        >>> probability = posterior.marginal("p").sf(0.5)
        """
        return self._questions.marginal(name)

    def params(self, name: str) -> xr.Dataset:
        """The family of a free variable's posterior, and its parameters as PyMC names them.

        Parameters
        ----------
        name : str
            A free variable.

        Returns
        -------
        xarray.Dataset
            The parameters, labelled with the variable's dims, and the attribute ``family``. A Gaussian variable has
            ``mu`` and ``cov``, or under an unknown scale ``nu``, ``mu`` and ``scale``; the second set of a matrix's
            dims ends in ``_bis``. A scalar has ``sigma``.

        Examples
        --------
        >>> params = posterior.params("p")
        >>> params.family, float(params["alpha"])
        ('Beta', 5.0)
        """
        family, found = self._questions.params(name)
        graph = self._planner.graph
        like = Labels(graph).array(name, np.broadcast_to(0, graph.shape(name)))
        seconds = {f"{dim}_bis": like[dim].values for dim in like.dims}
        variables = {
            key: ((*like.dims, *(seconds if extra is None else extra))[: np.ndim(values)], np.array(values))
            for key, (values, extra) in found.items()
        }
        is_paired = any(extra is None for _, extra in found.values())
        return xr.Dataset(variables, {**like.coords, **(seconds if is_paired else {})}, {"family": family})

    def joint(self, names: Sequence[str]) -> xr.DataArray:
        """The joint probabilities of some discrete variables.

        Parameters
        ----------
        names : sequence of str
            Free variables that take finitely many values.

        Returns
        -------
        xarray.DataArray
            With one dim for each variable's values.

        Examples
        --------
        >>> both = posterior.joint(["rain", "sprinkler"]).sel(rain=1, sprinkler=1)
        """
        return self._questions.joint([names] if isinstance(names, str) else list(names))

    def summary(self, var_names: Sequence[str] | None = None, *, ci_prob: float = 0.89) -> pd.DataFrame:
        """Means, standard deviations and equal-tailed intervals, without Monte Carlo error.

        Parameters
        ----------
        var_names : sequence of str, optional
            By default every free variable and Deterministic whose marginal has a closed form.
        ci_prob : float, default 0.89
            The probability inside each interval.

        Returns
        -------
        pandas.DataFrame
            Like ``az.summary(kind="stats")``.

        Examples
        --------
        >>> float(posterior.summary().loc["p", "mean"])
        0.625
        """
        if not 0 < ci_prob < 1:
            raise ValueError(f"ci_prob must be between 0 and 1, not {ci_prob}.")
        graph, marginals = self._planner.graph, {}
        if var_names is None:
            for name in (*graph.latents, *graph.deterministics):
                with suppress(NotConjugateError):
                    marginals[name] = self.marginal(name)
        else:
            names = [var_names] if isinstance(var_names, str) else var_names
            marginals = {name: self.marginal(name) for name in names}
        return summarise(marginals, graph, ci_prob)

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood of all data seen, with every constant.

        Raises
        ------
        ValueError
            If the model's density is not known to be normalised.

        Examples
        --------
        >>> round(posterior.log_evidence, 3)
        -2.862
        """
        require_normalised(self._planner.graph)
        return self._route.log_evidence

    def sample(
        self,
        draws: int = 1000,
        *,
        chains: int = 4,
        random_seed: RandomState = None,
        var_names: Sequence[str] | None = None,
    ) -> xr.DataTree:
        """Independent joint draws.

        Parameters
        ----------
        draws, chains : int, default 1000 and 4
            Draws in each chain, and chains.
        random_seed : int or numpy.random.Generator, optional
        var_names : sequence of str, optional
            The variables to store; all by default.

        Returns
        -------
        xarray.DataTree
            As from `pymc.sample`. After `update` or `load` it has no groups for the data, whose rows are not kept.

        Examples
        --------
        >>> posterior.sample(500, random_seed=1).posterior["p"].shape
        (4, 500)
        """
        if min(draws, chains) < 1:
            raise ValueError(f"draws and chains must be at least 1, not {draws} and {chains}.")
        wanted = needed_latents(self._planner, var_names, draws * chains)
        options = Options(draws, chains, get_random_generator(random_seed), wanted)
        return run_route(self._planner, self._route, options, var_names)[0]

    def predictive(self, name: str, data: Mapping[str, Any] | None = None, *, trials: Any = None) -> Any:
        """The distribution of a new value of an observed variable.

        Parameters
        ----------
        name : str
            The observed variable.
        data : mapping, optional
            New values of the model's `pm.Data`, as for `pm.set_data`. The model itself is not changed.
        trials : int or array, optional
            Count the outcomes of this many Bernoulli or Categorical trials; replaces the ``n`` of a Binomial or
            Multinomial.

        Returns
        -------
        frozen distribution
            Each row's own distribution, in the shape that the variable's parameters broadcast to. Rows share the
            unknowns, so they are not independent; `rvs` draws each from its marginal.

        Raises
        ------
        NotConjugateError
            If the predictive has no closed form.

        Examples
        --------
        >>> float(posterior.predictive("y", trials=8).mean())
        5.0
        """
        return self._questions.predictive(name, data, trials)

    def _described(self, name: str) -> str:
        graph = self._planner.graph
        if name in self._planner.forward:
            return f"{graph.factors[name].kind} given its parents (no data below it)"
        if graph.shape(name):
            family = self._route.treatments[name].removeprefix("closed form (").removesuffix(")")
            return f"{family}, shape {graph.shape(name)}"
        with suppress(NotConjugateError):
            family, found = self._questions.params(name)
            if all(not np.ndim(values) for values, _ in found.values()):
                return f"{family}({', '.join(f'{key}={x:.6g}' for key, (x, _) in found.items() if key != 'cov')})"
        return self._route.treatments[name]

    def __repr__(self) -> str:
        names = list(self._planner.graph.latents)
        shown = {printable(name): self._described(name) for name in names[:_MOST_SHOWN]}
        width = max(map(len, shown))
        lines = ["Posterior in closed form", *(f"  {name:<{width}}  {text}" for name, text in shown.items())]
        return "\n".join(lines + [f"  and {len(names) - _MOST_SHOWN} more"] * (len(names) > _MOST_SHOWN))
