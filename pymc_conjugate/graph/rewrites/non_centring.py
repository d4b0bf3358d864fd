"""The non-centred parametrisation (Papaspiliopoulos, Roberts and Sköld 2007), which leaves weak data no funnel."""

from dataclasses import replace
from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_conjugate.graph.model import Latent, ModelGraph

# Their last two parameters are a location and a scale, for the LogNormal those of its log.
_LOCATION_SCALE = frozenset({"Normal", "StudentT", "Cauchy", "Laplace", "Logistic", "Gumbel", "LogNormal"})


class _Standardising(NamedTuple):
    """A transform, as PyMC's are, to a latent's distance from its prior's location in units of the scale."""

    location: Variable
    scale: Variable
    is_log: bool

    def forward(self, value: Variable, *_: Variable) -> Variable:
        return ((pt.log(value) if self.is_log else value) - self.location) / self.scale

    def backward(self, free: Variable, *_: Variable) -> Variable:
        value = self.location + self.scale * free
        return pt.exp(value) if self.is_log else value

    def log_jac_det(self, free: Variable, *_: Variable) -> Variable:
        return pt.log(self.scale) + (self.location + self.scale * free if self.is_log else pt.zeros_like(free))


def is_open(latent: Latent) -> bool:
    """Whether its coordinates are its values, or those shifted and scaled, so that none is too large."""
    return latent.transform is None or (isinstance(latent.transform, _Standardising) and not latent.transform.is_log)


def non_centred(graph: ModelGraph) -> ModelGraph | None:
    """The graph in which effects with an unknown scale have standardised coordinates; None if there are none."""
    changed = {}
    for name, latent in graph.latents.items():
        if (prior := graph.factors[name]).kind in _LOCATION_SCALE and not latent.restricted:
            *_, location, scale = prior.params.values()
            if graph.expressions.mask(scale):
                changed[name] = replace(latent, transform=_Standardising(location, scale, prior.kind == "LogNormal"))
    return replace(graph, latents={**graph.latents, **changed}) if changed else None
