"""`solve`: the posterior in closed form."""

from pymc.model.core import BaseModel

from pymc_conjugate.planning.planner import Planner
from pymc_conjugate.results.posterior import Posterior


def solve(model: BaseModel | None = None) -> Posterior:
    """Find a model's posterior in closed form.

    Parameters
    ----------
    model : pymc.Model, optional
        The model in context by default.

    Returns
    -------
    Posterior

    Raises
    ------
    NotConjugateError
        If there is no closed form, with the reason for each variable in the way.

    Examples
    --------
    >>> with pm.Model():
    ...     p = pm.Beta("p", 2, 2)
    ...     y = pm.Bernoulli("y", p, observed=[1, 0, 1, 1])
    ...     posterior = pmc.solve()
    >>> float(posterior.marginal("p").mean())
    0.625
    """
    planner = Planner(model)
    return Posterior(planner, planner.route("exact"))
