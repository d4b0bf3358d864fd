"""A posterior in closed form."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc.util import RandomState, get_random_generator

from pymc_conjugate.engines.options import Options, engine_of
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph.density import require_normalised
from pymc_conjugate.planning.closed_form import ClosedForm
from pymc_conjugate.planning.forward import draw_forward
from pymc_conjugate.planning.planner import Planner
from pymc_conjugate.results.completion import needed_latents, run_route
from pymc_conjugate.results.summary import summarise
from pymc_conjugate.results.tree import Labels, without_data
from pymc_conjugate.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pymc_conjugate.planning.streaming.batches import Data, Seen
    from pymc_conjugate.planning.streaming.stream import Stream
    from pymc_conjugate.results.questions import Questions
    from pymc_conjugate.results.quick_draws import QuickDraws

_MOST_SHOWN = 20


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
        self._seen: Seen | None = None

    @cached_property
    def _route(self) -> Any:
        return self._stream.route(self._seen or {})

    @cached_property
    def _stream(self) -> "Stream":
        from pymc_conjugate.planning.streaming.stream import Stream

        if not isinstance(self._route, ClosedForm):
            raise NotConjugateError("A posterior with discrete unknowns cannot be updated or saved; solve it again.")
        return Stream(self._planner, self._route)

    @cached_property
    def _quick(self) -> "QuickDraws":
        from pymc_conjugate.results.quick_draws import QuickDraws

        return QuickDraws(self._planner.graph)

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
        tree = run_route(self._planner, self._route, options, var_names)[0]
        return tree if self._seen is None else without_data(tree)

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

    def update(self, data: "Data") -> "Posterior":
        """The posterior that has also seen new rows. Only their statistics are kept, and this one is unchanged.

        Parameters
        ----------
        data : mapping, data frame, or iterable of those
            New rows, by the names of the model's `pm.Data` and observed variables. Values may be Dask arrays or
            columns of a Dask data frame.

        Returns
        -------
        Posterior

        Raises
        ------
        NotConjugateError
            If a row depends on other rows, as under centring or lags in the model, or if the data feed a prior.
        ValueError
            For a wrong name, a missing predictor, unequal lengths, an unknown group or a value outside the support.

        Examples
        --------
        >>> float(posterior.update({"y": [0, 0]}).marginal("p").mean())
        0.5
        """
        updated = having_seen(self._planner, self._stream, self._stream.added(self._seen or {}, data))
        updated._quick = self._quick
        return updated

    def draw(self, random_seed: RandomState = None) -> dict[str, xr.DataArray]:
        """One joint draw of the free variables, as Thompson sampling needs.

        Parameters
        ----------
        random_seed : int or numpy.random.Generator, optional
            In a loop, pass one Generator.

        Returns
        -------
        dict of str to xarray.DataArray
            Labelled with the model's coords.

        Examples
        --------
        >>> arm = int(bandit.draw(rng)["p"].values.argmax())
        """
        planner = self._planner
        is_plain = random_seed is None or isinstance(random_seed, np.random.Generator)
        rng = np.random.default_rng(random_seed) if is_plain else get_random_generator(random_seed)
        state = None if self._seen is None else self._quick.draw(self._stream, self._seen, rng)
        if state is None:
            options = Options(1, 1, rng, set(planner.graph.latents) - set(planner.forward))
            state = engine_of(self._route).sample(self._route, options).state
        state = draw_forward(planner.graph, planner.forward, state, 1, rng)
        return {name: like.copy(deep=False, data=state[name][0, ...]) for name, like in self._quick.templates.items()}

    def _compared(self, name: str, dim: str | None, draws: int, seed: RandomState) -> tuple[xr.DataArray, xr.DataArray]:
        from pymc_conjugate.results.arms import compare

        self._questions.require_variable(name)
        if draws < 1:
            raise ValueError(f"draws must be at least 1, not {draws}.")
        rng = get_random_generator(seed)

        def draw(size: int) -> np.ndarray:
            tree = self.sample(size, chains=1, random_seed=rng.spawn(1)[0], var_names=[name])
            return tree["posterior"].dataset[name].to_numpy()[0]

        return compare(self._planner.graph, self._questions.answers, name, dim, draws, draw)

    def prob_best(
        self, name: str, dim: str | None = None, *, draws: int = 100_000, random_seed: RandomState = 0
    ) -> xr.DataArray:
        """The probability that each element of a variable is the largest along a dim.

        Parameters
        ----------
        name : str
            A free variable or a Deterministic.
        dim : str, optional
            The dim of the arms; a vector needs none. Every other dim counts separate experiments.
        draws, random_seed
            For arms that are not independent, which are compared by joint draws.

        Returns
        -------
        xarray.DataArray
            Labelled like the variable. ``attrs["method"]`` is ``"exact"`` (quadrature) or ``"draws"``.

        Examples
        --------
        >>> chance = float(experiment.prob_best("p", "arm").sel(arm="B"))
        """
        return self._compared(name, dim, draws, random_seed)[0]

    def expected_loss(
        self, name: str, dim: str | None = None, *, draws: int = 100_000, random_seed: RandomState = 0
    ) -> xr.DataArray:
        """By how much each element of a variable is expected to fall short of the largest along a dim.

        The parameters and the result are as for `prob_best`.

        Examples
        --------
        >>> choice = experiment.expected_loss("p", "arm").idxmin("arm")
        """
        return self._compared(name, dim, draws, random_seed)[1]

    def save(self, path: str | PathLike[str]) -> None:
        """Write the statistics of all data seen to a netCDF file, which `load` reads.

        A file already at `path` is replaced only once the new one is complete.

        Examples
        --------
        >>> posterior.save("coin.nc")
        """
        from pymc_conjugate.results.storage import write

        write(path, self._stream, self._seen or {})

    def plot_prior_posterior(self, var_names: Sequence[str] | None = None, *, max_elements: int = 12) -> "Figure":
        """Plot each element's prior beside its posterior.

        Parameters
        ----------
        var_names : sequence of str, optional
            By default the free variables that have data below them.
        max_elements : int, default 12
            The most panels.

        Examples
        --------
        >>> posterior.plot_prior_posterior().savefig("coin.png")
        """
        from pymc_conjugate.results import posterior_plots
        from pymc_conjugate.results.questions import prior_marginals

        planner = self._planner
        solved = [name for name in planner.graph.latents if name not in planner.forward] or planner.forward
        names = [var_names] if isinstance(var_names, str) else var_names or solved
        marginals = {name: self.marginal(name) for name in names}
        return posterior_plots.prior_posterior(planner.graph, prior_marginals(planner, names), marginals, max_elements)

    def plot_updates(
        self, name: str, batches: Iterable[Mapping[str, Any]], *, ci_prob: float = 0.89, max_elements: int = 10
    ) -> "Figure":
        """Plot a variable's median and interval as batches arrive, starting from this posterior.

        Parameters
        ----------
        name : str
            A free variable or a Deterministic.
        batches : iterable of mappings
            Each as for `update`.
        ci_prob : float, default 0.89
            The probability inside each band.
        max_elements : int, default 10
            The most elements to show.

        Examples
        --------
        >>> figure = posterior.plot_updates("p", [{"y": [flip]} for flip in (1, 0, 1)])
        """
        from pymc_conjugate.results import posterior_plots

        if isinstance(batches, Mapping):
            raise TypeError("batches must be a sequence of batches, not one batch.")
        marginals = (step.marginal(name) for step in accumulate(batches, Posterior.update, initial=self))
        return posterior_plots.updates(self._planner.graph, name, marginals, ci_prob, max_elements)

    def plot_predictive(
        self, name: str, data: Mapping[str, Any] | None = None, *, trials: Any = None, max_elements: int = 12
    ) -> "Figure":
        """Plot what `predictive` returns: each row's distribution, or with more than `max_elements`, their intervals.

        Examples
        --------
        >>> figure = posterior.plot_predictive("y", trials=20)
        """
        from pymc_conjugate.results import posterior_plots

        predictive = self._questions.predictive(name, data, trials, elementwise=True)
        return posterior_plots.predictive(self._planner.graph, name, predictive, max_elements, is_own=data is None)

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
        if len(names) > _MOST_SHOWN:
            lines.append(f"  and {len(names) - _MOST_SHOWN} more")
        return "\n".join(lines)


def having_seen(planner: Planner, stream: "Stream", seen: "Seen") -> Posterior:
    """The posterior that has also seen some statistics. It is solved when it is first asked about."""
    posterior = Posterior.__new__(Posterior)
    posterior._planner, posterior._stream, posterior._seen = planner, stream, seen
    return posterior
