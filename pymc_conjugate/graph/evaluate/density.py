"""The model's own log density, as PyMC defines it, for a batch of values."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.basic import logp
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_conjugate.errors import BadInputError, NotConjugateError
from pymc_conjugate.graph import distributions, ops
from pymc_conjugate.graph.evaluate.program import Program, chunkable_rows
from pymc_conjugate.graph.expressions import STRAY, postorder, substitute
from pymc_conjugate.graph.lookups import chosen_probability
from pymc_conjugate.graph.model import Factor, ModelGraph
from pymc_conjugate.graph.spatial import FEW_AREAS, plain_map, sparse_log_density
from pymc_conjugate.numerics import State, batch_size, total

# PyMC's Categorical density needs every row's whole vector of probabilities; past this many, it is read directly.
_WIDEST_CATEGORICAL = 1 << 22
_RUNS_USERS_CODE = frozenset(
    {"FromFunctionOp", "DifferentialEquation", "MinimizeOp", "MinimizeScalarOp", "RootOp", "RootScalarOp"}
)


def log_density(graph: ModelGraph, factor: Factor) -> Variable:
    """The expression for a factor's log density, row by row."""
    expressions = graph.expressions
    if factor.rv is None:
        return factor.value if factor.kind == "Potential" else pt.constant(0.0)
    if factor.kind == "Categorical" and expressions.size(factor.params["p"]) > _WIDEST_CATEGORICAL:
        rows = pt.log(chosen_probability(expressions, factor.params["p"], factor.value))
    elif (areas := plain_map(expressions, factor)) and areas.size > FEW_AREAS:
        rows = sparse_log_density(areas, factor)
    else:
        rv, value = factor.rv, factor.value
        if not (isinstance(rv.owner.op, RandomVariable) and distributions.is_builtin(rv)):
            rv, value = _detached(graph, rv, value)
        try:
            rows = logp(rv, value, warn_rvs=False)
        except NotImplementedError:
            raise NotConjugateError({factor.name: "PyMC cannot derive its density alone"}) from None
        # PyMC broadcasts even where that changes nothing, which would keep the rows from being taken in chunks.
        if ops.op_name(rows) == "Alloc" and expressions.shape(rows.owner.inputs[0]) == expressions.shape(rows):
            rows = rows.owner.inputs[0]
    return rows if factor.weight is None else pt.switch(pt.eq(factor.weight, 0), 0.0, factor.weight * rows)


def _detached(graph: ModelGraph, rv: Variable, value: Variable) -> tuple[Variable, Variable]:
    """A copy that reads placeholders for the model's variables: PyMC clones such graphs to derive their density."""
    expressions, variables = graph.expressions, set(graph.model.basic_RVs)
    reached = postorder([*rv.owner.inputs, value], lambda v: v.owner.inputs if v.owner and v not in variables else ())
    copies = {var: var.type() for var in reached if var in variables}
    for var, placeholder in copies.items():
        expressions.add_alias(placeholder, var)
    *inputs, value = substitute([*rv.owner.inputs, value], copies)
    return rv.owner.clone_with_new_inputs(inputs).outputs[rv.index], value


class Total:
    """The sum of all elements of some expressions. Large ones are summed in chunks, constant ones only once."""

    def __init__(self, graph: ModelGraph, terms: Iterable[Variable]) -> None:
        expressions, small = graph.expressions, []
        self._programs = []
        self._constant = 0.0
        for term in terms:
            rows = chunkable_rows(expressions.shape(term))
            if not expressions.mask(term):
                self._constant += sum(total(part)[0] for [part] in Program(expressions, [term], rows).chunks({}))
            elif rows:
                self._programs.append(Program(expressions, [term], rows))
            else:
                small.append(term)
        self._programs.append(Program(expressions, small))

    def __call__(self, state: State) -> np.ndarray:
        """The sum for each value of the batch."""
        found = np.full(batch_size(state), self._constant)
        with np.errstate(invalid="ignore", over="ignore"):
            for program in self._programs:
                for parts in program.chunks(state):
                    for part in parts:
                        found += total(part)
        return found

    def work(self, state: State) -> int:
        """Roughly how many array elements one value of the batch costs."""
        return sum(program.work(state) for program in self._programs)


def joint_density(graph: ModelGraph, factors: Iterable[Factor]) -> Total:
    """The summed log density of some factors, as a function of the state."""
    return Total(graph, [log_density(graph, factor) for factor in factors])


def runs_scan(graph: ModelGraph) -> bool:
    """Whether the density loops over the steps of a scan, which takes as long for one value as for hundreds."""
    roots: list[Variable] = []
    for factor in graph.factors.values():
        is_looped = factor.rv is not None and _holds_scan(factor.rv)
        roots += [log_density(graph, factor)] if is_looped else [factor.value, *factor.arguments]
    return any(ops.op_name(var) == "Scan" for var in _computed(graph, roots))


def foreign_op(graph: ModelGraph, terms: Iterable[Variable]) -> str | None:
    """An Op by which these expressions run the user's code on the latents. Nothing says what it costs or accepts."""
    for var in _computed(graph, terms):
        if "." in (name := ops.op_name(var)) or name.removeprefix("Blockwise") in _RUNS_USERS_CODE:
            return ops.describe(var)
    return None


def _computed(graph: ModelGraph, roots: Iterable[Variable]) -> list[Variable]:
    """The nodes between the latents and these expressions."""
    expressions = graph.expressions
    reached = postorder(map(expressions.resolve, roots), lambda var: expressions.inputs_reading(var, ~STRAY))
    return [var for var in reached if expressions.mask(var) and not expressions.unknown(var)]


def _holds_scan(var: Variable) -> bool:
    inner = getattr(var.owner.op, "fgraph", None)
    nodes = () if inner is None else inner.toposort()
    return ops.op_name(var) == "Scan" or any(_holds_scan(node.outputs[0]) for node in nodes)


def require_normalised(graph: ModelGraph) -> None:
    """Raise `BadInputError` unless the model's density is known to integrate to one."""
    if reason := why_unnormalised(graph):
        raise BadInputError(f"The evidence is undefined, because the density may not be normalised: {reason}.")


def why_unnormalised(graph: ModelGraph) -> str | None:
    """Why the model's density is not known to integrate to one, or None if it is."""
    expressions = graph.expressions
    for name, factor in graph.as_written.items():
        if factor.kind == "Potential":
            return f"{name} is a Potential"
        if name in graph.latents and graph.latents[name].restricted:
            return f"the transform of {name} may restrict its support"
        if factor.rv is None:
            continue
        parts = postorder(map(expressions.resolve, factor.arguments), expressions.value_inputs)
        inner = [var for var in parts if ops.is_random(var) and not expressions.unknown(var)]
        for rv in (factor.rv, *inner):
            if not distributions.is_normalised(rv):
                kind = distributions.identify(rv)[0]
                return f"{name} uses {'total_size' if kind == 'MinibatchRandomVariable' else kind}"
    return None


class Unconstrained:
    """Maps flat vectors of unconstrained numbers to continuous latents, through PyMC's transforms.

    Attributes
    ----------
    size
        The length of a vector.
    parts
        Each latent's place in it.
    """

    def __init__(self, graph: ModelGraph, names: Sequence[str]) -> None:
        self.size = 0
        self.parts: dict[str, slice] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._backward: dict[str, Program] = {}
        self._forward: dict[str, Program] = {}
        expressions = graph.expressions
        for name in expressions.names(expressions.bits(names)):
            latent, shape = graph.latents[name], graph.shape(name)
            if latent.transform is not None:
                forward = latent.forward()
                shape = expressions.shape(forward)
                free = pt.tensor(dtype=forward.dtype, shape=shape)
                expressions.add_unknown(self._key(name), free)
                self._backward[name] = Program(expressions, latent.backward(free))
                self._forward[name] = Program(expressions, [forward])
            self._shapes[name] = shape
            self.parts[name] = slice(self.size, self.size + math.prod(shape))
            self.size = self.parts[name].stop

    def by_index(self) -> list[np.ndarray]:
        """The coordinates that share an index along their latents' longest axis, as (index, member) for each length."""
        found = defaultdict[int, list[np.ndarray]](list)
        for name, part in self.parts.items():
            if (shape := self._shapes[name]) and all(shape):
                places = np.arange(part.start, part.stop).reshape(shape)
                found[max(shape)].append(np.moveaxis(places, np.argmax(shape), 0).reshape(max(shape), -1))
        return [np.hstack(parts) for parts in found.values()]

    @staticmethod
    def _key(name: str) -> str:
        return f"{name}/unconstrained"

    def constrain(self, points: np.ndarray, given: State | None = None) -> tuple[State, np.ndarray]:
        """The state at each point, added to the `given` values of other latents, and the log Jacobian."""
        state, log_jacobians = self.constrain_each(points, given)
        return state, sum(log_jacobians.values(), np.zeros(len(points)))

    def constrain_each(self, points: np.ndarray, given: State | None = None) -> tuple[State, State]:
        """As `constrain`, with the log Jacobian of each latent that has a transform."""
        state, log_jacobians = dict(given or {}), {}
        for name, part in self.parts.items():
            state[name] = points[:, part].reshape(len(points), *self._shapes[name])
            if name in self._backward:
                state[name], term = self._backward[name](state | {self._key(name): state[name]})
                log_jacobians[name] = total(term)
        return state, log_jacobians

    def unconstrain(self, state: State) -> np.ndarray:
        """The points that `constrain` maps to this state."""
        points = np.empty((batch_size(state), self.size))
        for name, part in self.parts.items():
            value = self._forward[name](state)[0] if name in self._forward else state[name]
            points[:, part] = value.reshape(len(value), -1)
        return points
