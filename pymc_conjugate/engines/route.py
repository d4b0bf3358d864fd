"""What an engine is given, by a planner and by `sample`, and what it gives back."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from threadpoolctl import threadpool_limits

from pymc_conjugate.errors import PoorMixingError
from pymc_conjugate.numerics import State

type ModePair = tuple[State, State]
"""Values of all latents about two modes, which show where each lies and how wide it is."""


class SeparateModesError(PoorMixingError):
    """An engine has found modes that it cannot cross between. Its `pairs` let the next one do so."""

    def __init__(self, reason: str, pairs: Sequence[ModePair] = ()) -> None:
        super().__init__(reason)
        self.pairs = pairs

    @staticmethod
    def known(before: "SeparateModesError | None", refusal: Exception) -> "SeparateModesError | None":
        """What is known of separate modes once one more route has refused."""
        return refusal if isinstance(refusal, SeparateModesError) and (refusal.pairs or not before) else before

    def warn(self) -> None:
        """Chains that all find one mode pass every diagnostic, so this is said even when the call is quiet."""
        message = f"The draws may miss part of the posterior even if the chains agree: {self}."
        warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parents[1]),))


@dataclass(frozen=True, eq=False, kw_only=True)
class Route:
    """One way to sample a graph. Each planner subclasses this with what its engine needs.

    Attributes
    ----------
    engine
        The module in `engines` whose `sample(route, options)` runs it.
    method
        The public name of the route.
    summary
        One clause for the log, such as "closed form for p".
    treatments
        What happens to each latent, in a few words.
    reasons
        Why a latent has no closed form, for those that have none.
    drawback
        Why any later route that applies should be faster, if it should.
    """

    engine: ClassVar[str]
    method: str
    summary: str
    treatments: dict[str, str]
    reasons: dict[str, str]
    drawback: str | None = None

    @property
    def verdict(self) -> str:
        """How fast the route is, and the one thing that decided it."""
        return "Fast, because the posterior has a closed form."


@dataclass(frozen=True)
class Options:
    """How to sample.

    Attributes
    ----------
    tune
        Warm-up steps for engines that need them; None lets the engine choose.
    wanted
        The latents whose draws are needed. An engine may return more.
    pymc_keywords
        The caller's other keywords for `pm.sample`, for engines that hand part of the work to PyMC.
    mode_pairs
        Pairs of modes that an earlier route has found.
    """

    draws: int
    chains: int
    rng: np.random.Generator
    wanted: Collection[str]
    tune: int | None = None
    cores: int = 1
    progressbar: bool = False
    pymc_keywords: Mapping[str, Any] = field(default_factory=dict)
    mode_pairs: Sequence[ModePair] = ()

    @property
    def size(self) -> int:
        """The number of draws in all chains."""
        return self.draws * self.chains


@dataclass
class Draws:
    """An engine's result. Arrays have one leading axis for all draws, chain after chain.

    Attributes
    ----------
    stats
        For `sample_stats`; `diverging` is added as all false if it is absent.
    warnings
        Convergence problems, for the log.
    crosses_modes
        Whether the chains moved often enough between the modes of `Options.mode_pairs` to weigh them.
    """

    state: State
    stats: State = field(default_factory=dict)
    attrs: dict[str, str | int | float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    crosses_modes: bool = False


def blas_threads(route: Route) -> AbstractContextManager[Any]:
    """One thread for a sampler's many small products, between which more would only spin and stall each other."""
    return nullcontext() if route.method == "exact" else threadpool_limits(1, "blas")


def engine_of(route: Route) -> ModuleType:
    """The module that runs a route: `sample(route, options)`, and for some `log_evidence(route, rng)`."""
    return import_module(f"{__package__}.{route.engine}")
