"""Finds the conjugate structure of a PyMC model, and uses it to reach the posterior sooner."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pymc_conjugate.comparing import compare_methods
    from pymc_conjugate.errors import NotConjugateError
    from pymc_conjugate.evidence import BayesFactor, Evidence, bayes_factor, log_evidence
    from pymc_conjugate.explaining import explain
    from pymc_conjugate.fitting import fit
    from pymc_conjugate.results.approximation import Approximation
    from pymc_conjugate.results.comparison import Comparison
    from pymc_conjugate.results.plan import Plan
    from pymc_conjugate.results.posterior import Posterior
    from pymc_conjugate.sampling import sample
    from pymc_conjugate.solving import solve

# Imported on first use, because importing everything would take longer than most models take to sample.
_HOMES = {
    "Approximation": "results.approximation",
    "BayesFactor": "evidence",
    "Comparison": "results.comparison",
    "ConjugateStep": "step",
    "Evidence": "evidence",
    "NotConjugateError": "errors",
    "Plan": "results.plan",
    "Posterior": "results.posterior",
    "bayes_factor": "evidence",
    "collapse": "collapsing",
    "compare_methods": "comparing",
    "explain": "explaining",
    "fit": "fitting",
    "load": "storage",
    "log_evidence": "evidence",
    "recover": "collapsing",
    "sample": "sampling",
    "solve": "solving",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
