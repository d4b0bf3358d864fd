"""Builds the PyMC model whose density is a `Marginal`'s."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import deepcopy_shared_variable
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from pymc_conjugate.blocks.agreement import agrees, disagreement
from pymc_conjugate.blocks.marginal import Marginal
from pymc_conjugate.blocks.scalar import ScalarBlock, ScalarConditional
from pymc_conjugate.engines.collapsed.symbolic.gaussian import gaussian_terms
from pymc_conjugate.engines.collapsed.symbolic.tracing import Traced, expression
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.families.messages import Message
from pymc_conjugate.graph.evaluate.density import joint_density, log_density
from pymc_conjugate.graph.expressions import postorder
from pymc_conjugate.graph.model import ModelGraph, read_model
from pymc_conjugate.graph.upstream import set_coords
from pymc_conjugate.numerics import State

POTENTIAL = "collapsed_blocks"
"""The name of the Potential that stands for the blocks."""


class _Copier:
    """Copies a model's expressions, with today's data as constants and some variables replaced."""

    def __init__(self, graph: ModelGraph, replaced: Mapping[Variable, Variable]) -> None:
        self._expressions = graph.expressions
        self._replaced = replaced
        self._copies: dict[Variable, Variable] = {}

    def _sources(self, var: Variable) -> list[Variable]:
        if var in self._copies:
            return []
        if var in self._replaced:
            return [self._replaced[var]]
        if var.owner is not None:
            return var.owner.inputs
        meaning = self._expressions.resolve(var)
        return [] if meaning is var else [meaning]

    def _leaf(self, var: Variable) -> Variable:
        if isinstance(var, Constant):
            return var.clone() if var.name is None else var.type.constant_type(var.type, var.data, var.name)
        if isinstance(var, SharedVariable) and isinstance(var.type, RandomType):
            return deepcopy_shared_variable(var)
        if getattr(var.tag, "is_table", False):
            return var
        return var.type.constant_type(var.type, self._expressions.value(var).astype(var.dtype), var.name)

    def __call__(self, output: Variable) -> Variable:
        copies = self._copies
        for var in postorder([output], self._sources):
            if var in copies:
                continue
            sources = [copies[source] for source in self._sources(var)]
            if var in self._replaced or (var.owner is None and sources):
                copies[var] = sources[0]
            elif var.owner is None:
                copies[var] = self._leaf(var)
            else:
                node = var.owner.clone_with_new_inputs(sources, strict=False)
                for old, new in zip(var.owner.outputs, node.outputs, strict=True):
                    if old not in self._replaced:
                        copies[old], new.name = new, old.name
        return copies[output]


def _integral(marginal: Marginal) -> list[Variable]:
    """Expressions whose elements sum to the log integral of the blocks' factors."""
    terms = list(marginal.unclaimed.values())
    for block in marginal.blocks:
        terms += gaussian_terms(block.gaussian) if block.gaussian else [_scalar_term(marginal.graph, block.scalar)]
    return terms


def collapsed_model(marginal: Marginal, typical: State, *, bare: bool = False) -> pm.Model:
    """A new model of the latents that remain. It shares nothing with the original.

    A remaining latent whose prior reads a block keeps its distribution, and so its support, transform and step method.
    That distribution reads a fixed value of the block instead, and the Potential takes its density out again.

    Parameters
    ----------
    typical
        One value of the remaining latents at which their density is finite.
    bare
        Leaves out the Deterministics, and gives each latent the coordinates that `Unconstrained` has for it.
    """
    graph, old, expressions = marginal.graph, marginal.graph.model, marginal.graph.expressions
    # What was read in pieces stays as it is written unless a block takes one of them.
    broken = {factor.source for block in marginal.blocks for factor in block.factors if factor.source}
    others = {(factor.source or factor).name for factor in marginal.other_factors if factor.source not in broken}
    nodes = {old[name].owner for name in marginal.rest}
    kept = [rv for rv in old.basic_RVs if rv.name in others or rv.owner in nodes]
    stand_ins = [log_density(graph, graph.factors[rv.name]) for rv in kept if rv.name not in others]
    terms = _integral(marginal) + [pt.switch(pt.isinf(rows), 0.0, -rows) for rows in stand_ins]
    terms += [log_density(graph, factor) for factor in marginal.other_factors if factor.source in broken]

    rng = np.random.default_rng(0)
    fixed: State = {}
    for conditional in marginal.condition(typical):
        fixed |= conditional.scatter(rng, 1)[0]
    gone = [rv for rv in old.free_RVs if rv not in kept]
    replaced = {rv: old.rvs_to_values[rv] for rv in old.observed_RVs if rv not in kept}
    for rv in gone:
        value = fixed[rv.name][0] if rv.name in fixed else np.zeros(expressions.shape(rv))
        replaced[rv] = pt.constant(np.asarray(value, dtype=rv.dtype))
    copy = _Copier(graph, replaced)

    new = pm.Model(model=None, check_bounds=old.check_bounds)
    set_coords(new, old.coords, {dim: copy(n) for dim, n in old.dim_lengths.items()})

    def add(role: list[Variable], var: Variable) -> Variable:
        role.append(copied := copy(var))
        new.add_named_variable(copied, old.named_vars_to_dims.get(var.name))
        return copied

    # A block that needed preconditioning may be lost in rounding at PyMC's usual starting point.
    is_delicate = any(block.gaussian and block.gaussian.centre is not None for block in marginal.blocks)
    for var in old.data_vars:
        add(new.data_vars, var)
    for rv in kept:
        if rv in old.observed_RVs:
            value = copy(old.rvs_to_values[rv])
            new.create_value_var(add(new.observed_RVs, rv), transform=None, default_transform=None, value_var=value)
            continue
        copied, start = add(new.free_RVs, rv), old.rvs_to_initial_values[rv]
        transform = graph.latents[rv.name].transform if bare else old.rvs_to_transforms[rv]
        if start is None and is_delicate and rv.name in typical:
            start = typical[rv.name][0]
        _require_portable(graph, copied, transform)
        new.create_value_var(copied, transform=transform, default_transform=None)
        new.set_initval(copied, copy(start) if isinstance(start, Variable) else start)
    for var in old.potentials:
        if not any(var is source.value for source in broken):
            add(new.potentials, var)
    for var in () if bare else old.deterministics:
        if not expressions.mask(var) & expressions.bits(rv.name for rv in gone):
            add(new.deterministics, var)
    total = pt.add(*[copy(term).sum() for term in terms] or [pt.zeros(())])
    # Where a parameter is invalid, such as a negative scale, samplers expect minus infinity.
    pm.Potential(POTENTIAL, pt.switch(pt.isnan(total), -np.inf, total), model=new)
    _verify(new, marginal, typical)
    return new


def _scalar_term(graph: ModelGraph, block: ScalarBlock) -> Variable:
    """A scalar block's log integral, as an expression in the other latents. Whatever reads data alone is a number."""
    expressions = graph.expressions

    def batch_of_one(inputs: Iterable[Variable]) -> list[Any]:
        return [
            Traced(var[None], expressions.shape) if expressions.mask(var) else np.asarray(expressions.value(var))[None]
            for var in inputs
        ]

    with np.errstate(all="ignore"):
        prior = block.prior.at(batch_of_one(graph.factors[block.names[0]].params.values()))
        varying = [block.send(edge.child(batch_of_one(edge.inputs)), block.shape) for edge, _ in block.varying]
        messages = block.fixed + varying
        evidence = ScalarConditional(block, prior, reduce(Message.plus, messages) if messages else None).log_evidence
    return pt.as_tensor(expression(evidence))


def _verify(model: pm.Model, marginal: Marginal, state: State) -> None:
    """Raise `NotConjugateError` unless the new model's density is the marginal's."""
    graph = read_model(model)
    found, expected = joint_density(graph, graph.factors.values())(state), marginal.log_density(state)
    if not agrees(found, expected, atol=0.01):
        raise disagreement([name for block in marginal.blocks for name in block.names])


def _require_portable(graph: ModelGraph, rv: Variable, transform: Any) -> None:
    """A transform may hold variables of the original model in a closure, where no copy can reach them."""
    if graph.latents[rv.name].restricted:
        originals = {*graph.model.basic_RVs, *graph.model.data_vars}
        if not originals.isdisjoint(ancestors([transform.forward(rv, *rv.owner.inputs)])):
            raise NotConjugateError({rv.name: "its transform reads other variables of the model"})
