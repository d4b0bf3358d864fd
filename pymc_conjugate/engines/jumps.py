"""The last resort for a model whose modes a route has found but could not cross between: NUTS with jumps."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from pymc_conjugate.blocks.marginal import Marginal
from pymc_conjugate.engines.costs import no_gradient
from pymc_conjugate.engines.route import Draws, Options, Route, SeparateModesError
from pymc_conjugate.graph.dependence.steps import without_gradient
from pymc_conjugate.graph.evaluate.density import Unconstrained
from pymc_conjugate.graph.model import ModelGraph


@dataclass(frozen=True, eq=False, kw_only=True)
class Jumps(Route):
    """A route for options that have `mode_pairs`."""

    engine = "jumps"
    graph: ModelGraph


def then_jumps(
    routes: Iterable[Route], modes: Callable[[], SeparateModesError | None], graph: Callable[[], ModelGraph]
) -> Iterator[Route]:
    """The routes, and then this one if they have left pairs of modes."""
    yield from routes
    if (known := modes()) and known.pairs:
        summary = "NUTS with jumps between the modes that were found"
        yield Jumps(method="pymc", summary=summary, treatments={}, reasons={}, graph=graph())


def sample(route: Jumps, options: Options) -> Draws:
    """As for a collapsed model from which nothing integrates out."""
    from pymc_conjugate.engines.collapsed import nuts
    from pymc_conjugate.engines.collapsed.plan import Collapsed

    if stepped := without_gradient(route.graph):
        raise no_gradient(stepped)
    marginal, space = Marginal(route.graph, []), Unconstrained(route.graph, list(route.graph.latents))
    work = marginal.work(options.mode_pairs[0][0])
    whole = Collapsed(method="pymc", summary="", treatments={}, reasons={}, marginal=marginal, space=space, work=work)
    return nuts.sample(whole, options, None)
