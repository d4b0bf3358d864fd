"""`explain`: the route that a model would take, and why."""

from pymc.model.core import BaseModel

from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.planning.planner import Planner
from pymc_conjugate.planning.route import Route
from pymc_conjugate.results.plan import Plan, VariablePlan


def explain(model: BaseModel | None = None) -> Plan:
    """Say how `sample` would treat each variable of a model, without sampling.

    Parameters
    ----------
    model : pymc.Model, optional
        The model in context by default.

    Returns
    -------
    Plan
        The route, with each variable's treatment, its Markov blanket and what keeps it from a closed form.

    Examples
    --------
    >>> with pm.Model():
    ...     sigma = pm.Gamma("sigma", 2, 1)
    ...     y = pm.Normal("y", 0, sigma, observed=[0.3, -1.2])
    ...     plan = pmc.explain()
    >>> plan["sigma"].reason
    'Gamma prior on the standard deviation of y; Gamma is conjugate on its precision (tau=)'
    """
    planner = Planner(model)
    route = next(planner.routes(), None) or _fallback(planner)
    treatments = route.treatments | dict.fromkeys(planner.forward, "drawn last, given its parents")
    variables = {
        name: VariablePlan(
            (route.treatments if route.method == "pymc" else treatments)[name],
            tuple(planner.graph.blanket(name)),
            route.reasons.get(name),
        )
        for name in planner.graph.latents
    }
    passed_over = {method: error for method, error in planner.refusals.items() if method != route.method}
    notes = [f"Not {method}: {error}." for method, error in passed_over.items() if _is_news(error, route)]
    return Plan(route.method, route.summary, variables, tuple(notes))


def _is_news(error: NotConjugateError, route: Route) -> bool:
    return not error.reasons or not error.reasons.keys() <= route.reasons.keys()


def _fallback(planner: Planner) -> Route:
    latents = planner.graph.latents
    return Route(
        method="pymc",
        summary="PyMC's own steps",
        treatments={name: "PyMC's Metropolis steps" if latent.discrete else "NUTS" for name, latent in latents.items()},
        reasons=planner.refusals["exact"].reasons,
    )
