"""`fit`: variational inference."""

import numbers
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from pymc.model.core import BaseModel
from pymc.util import RandomState, get_random_generator
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from pymc_conjugate.engines.advi import fit_advi
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.planning.planner import Planner
from pymc_conjugate.planning.validation import require_informed
from pymc_conjugate.results.approximation import Approximation, Family, VariationalPosterior
from pymc_conjugate.solving import solve

# An engine takes (graph, rng, *, max_iter, tolerance, on_step) and returns its family, its ELBO after each step and
# whether it converged. It raises NotConjugateError, before any long work, if it does not apply.
ENGINES: dict[str, Callable[..., tuple[Family, np.ndarray, bool]]] = {
    "advi": partial(fit_advi, full_rank=False),
    "fullrank_advi": partial(fit_advi, full_rank=True),
}
_POOR_PARETO_K = 0.7
_PARETO_DRAWS = 4000


def fit(
    method: str = "auto",
    *,
    model: BaseModel | None = None,
    max_iter: int = 5000,
    tolerance: float | None = None,
    random_seed: RandomState = None,
    progressbar: bool = True,
) -> Approximation:
    """Fit a distribution to the posterior, and keep going until the fit has converged.

    Parameters
    ----------
    method : {"auto", "exact", "advi", "fullrank_advi"}
        "auto" gives the exact posterior where there is one, and otherwise runs "advi". That fits independent
        Gaussians on the unconstrained scale; "fullrank_advi" also fits their correlations.
    model : pymc.Model, optional
        By default the model in context.
    max_iter : int
        The most optimiser steps to take.
    tolerance : float, optional
        ADVI has converged when a refit on more draws moves no mean by this many sds and no sd by this fraction.
        By default 0.1.
    random_seed : int or numpy.random.Generator, optional
        Makes the fit reproducible.
    progressbar : bool
        Whether to show progress.

    Returns
    -------
    Approximation

    Raises
    ------
    NotConjugateError
        If the method does not apply, as ADVI does not to discrete variables.

    Warns
    -----
    UserWarning
        If the fit did not converge, or if its Pareto k shows it to be poor.

    Examples
    --------
    >>> with pm.Model():
    ...     mu = pm.StudentT("mu", nu=3)
    ...     pm.Normal("y", mu, 1, observed=[0.3, 1.2, 0.8])
    ...     approximation = pmc.fit(random_seed=1)
    >>> approximation.method, approximation.converged
    ('advi', True)
    """
    methods = ("auto", "exact", *ENGINES)
    if method not in methods:
        raise ValueError(f"method must be one of {', '.join(methods)}, not {method!r}")
    if not isinstance(max_iter, numbers.Integral) or max_iter < 1:
        raise ValueError(f"max_iter must be a positive whole number, not {max_iter!r}")
    if tolerance is not None and not tolerance > 0:
        raise ValueError(f"tolerance must be positive, not {tolerance!r}")

    if method not in ENGINES:
        try:
            return _exact(model)
        except NotConjugateError:
            if method == "exact":
                raise
        method = "advi"

    graph, rng = Planner(model).graph, get_random_generator(random_seed)
    require_informed(graph)
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not progressbar) as progress:
        task = progress.add_task(f"{method}: starting", total=None)

        def show(elbo: float) -> None:
            progress.update(task, description=f"{method}: ELBO {elbo:,.2f}")

        family, elbo, converged = ENGINES[method](graph, rng, max_iter=max_iter, tolerance=tolerance, on_step=show)
        tail_shape = _tail_shape(family.log_weights(_PARETO_DRAWS, rng))

    if not converged:
        advice = "Raise max_iter" if len(elbo) >= max_iter else "Look for an improper posterior or a hard bound"
        message = f"{method} did not converge in {len(elbo)} steps, so its answer is unreliable. {advice}"
        warnings.warn(f"{message}, or use pmc.sample.", stacklevel=2)
    elif tail_shape > _POOR_PARETO_K:
        message = f"{method} converged to a poor approximation (Pareto k {tail_shape:.2f}, above {_POOR_PARETO_K})"
        warnings.warn(f"{message}: its intervals may be too narrow. pmc.sample gives the posterior.", stacklevel=2)
    return Approximation(method, elbo, converged, tail_shape, VariationalPosterior(graph, family, method))


def _tail_shape(log_weights: np.ndarray) -> float:
    """Pareto k by Hill's estimator, on the largest weights.

    The generalised Pareto fit of PSIS ignores how far the weights spread, so it condemns fits whose weights are all
    but equal.
    """
    ordered = np.sort(np.where(np.isnan(log_weights), -np.inf, log_weights))
    threshold, *tail = ordered[-int(3 * np.sqrt(len(ordered))) - 1 :]
    return float(np.mean(tail) - threshold) if np.isfinite(threshold) else np.inf


def _exact(model: BaseModel | None) -> Approximation:
    posterior = solve(model)
    try:
        elbo = [posterior.log_evidence]
    except ValueError:
        elbo = []
    return Approximation("exact", np.array(elbo), True, 0.0, posterior)
