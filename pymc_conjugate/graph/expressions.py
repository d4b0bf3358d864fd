"""What is known about the expressions of one model: their unknowns, shapes and constant values."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor.exceptions import ShapeError
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph import ops
from pymc_conjugate.graph.kernels import Failure, attempt, kernel, succeeded
from pymc_conjugate.graph.simplify import simpler
from pymc_conjugate.graph.stabilise import Stabiliser
from pymc_conjugate.graph.traversal import postorder

STRAY = 1
"""The dependence bit for randomness or inputs that are not variables of the model."""

# Larger constants are recomputed rather than kept, so that memory stays near the data's own.
_KEPT_ELEMENTS = 1 << 20


def dependents(expressions: "Expressions", inputs: Iterable[Variable], outputs: Iterable[Variable]) -> set[Variable]:
    """The inputs, and every node on the way from them to the outputs."""
    found = set(inputs)
    for var in postorder(map(expressions.resolve, outputs), expressions.inputs):
        if not found.isdisjoint(expressions.inputs(var)):
            found.add(var)
    return found


def substitute(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """The outputs with some variables replaced. Only the nodes above those are copied."""
    copies = dict(replacements)
    for var in postorder(outputs, lambda v: v.owner.inputs if v.owner and v not in replacements else ()):
        if var not in copies and var.owner and any(source in copies for source in var.owner.inputs):
            node = var.owner.clone_with_new_inputs([copies.get(source, source) for source in var.owner.inputs])
            for old, new in zip(var.owner.outputs, node.outputs, strict=True):
                copies.setdefault(old, new)
    return [copies.get(var, var) for var in outputs]


def fixed_at(expressions: "Expressions", output: Variable, latent: Variable, value: np.ndarray) -> Variable:
    """`output` with a constant in place of a latent's value. Whatever reads only its shape is left alone."""
    bit, output = expressions.mask(latent), expressions.resolve(output)
    copies = {latent: pt.constant(value, dtype=latent.type.dtype)}
    for var in postorder([output], lambda var: expressions.inputs_reading(var, bit)):
        if var not in copies and expressions.mask(var) & bit:
            inputs, skipped = list(var.owner.inputs), ops.reads_shape_only(var)
            inputs[skipped:] = [copies.get(expressions.resolve(source), source) for source in inputs[skipped:]]
            copies[var] = var.owner.op.make_node(*inputs).outputs[var.index]
    return copies.get(output, output)


def conjuncts(
    checks: Iterable[Variable],
    inputs: Callable[[Variable], Sequence[Variable]],
    joins: Container[str] = ("All", "MakeVector"),
) -> list[Variable]:
    """The conditions that PyMC has joined into some parameter checks, each of which must hold in all its elements."""

    def parts(check: Variable) -> Sequence[Variable]:
        return inputs(check) if ops.op_name(check) in joins else ()

    return [check for check in postorder(checks, parts) if not parts(check)]


def as_data(value: Any) -> Any:
    """A stored value as the kernels want it: real numbers in double precision."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value, dtype=float if value.dtype.kind == "f" else None)
    return value


class Expressions:
    """Answers questions about PyTensor expressions without compiling them or visiting a node twice.

    A set of unknowns is an integer with one bit for each, which keeps long sums of many variables cheap.
    """

    def __init__(self) -> None:
        self._names = [""]
        self._bits: dict[str, int] = {}
        self._unknowns: dict[Variable, str] = {}
        self._aliases: dict[Variable, Variable] = {}
        self._stabiliser = Stabiliser(self)
        self._masks: dict[Variable, int] = {}
        self._shapes: dict[Variable, ops.Shape] = {}
        self._values: dict[Variable, Any] = {}
        self.stand_ins: dict[Variable, Variable] = {}

    def add_unknown(self, name: str, var: Variable, shape: ops.Shape | None = None) -> None:
        """Declare that `var` takes its value from the state, under `name`."""
        if name not in self._bits:
            self._bits[name] = 1 << len(self._names)
            self._names.append(name)
        self._unknowns[var] = name
        self._aliases[var] = var
        self._masks[var] = self._bits[name]
        if shape is not None:
            self._shapes[var] = shape

    def stand_in_for(self, var: Variable, name: str) -> tuple[str, Variable]:
        """An unknown that those who know the value of a dear expression may read instead, with its name."""
        if var not in self.stand_ins:
            self.stand_ins[var] = var.type()
            self.add_unknown(name, self.stand_ins[var], self.shape(var))
        return name, self.stand_ins[var]

    def add_alias(self, var: Variable, meaning: Variable) -> None:
        """Declare that `var` stands for another expression, as an observed variable does for its data."""
        self._aliases[var] = meaning
        self._unknowns.pop(var, None)

    def copy(self) -> "Expressions":
        """The same expressions, in which an unknown can still be made an alias."""
        other = Expressions()
        other._names, other._bits, other._aliases = self._names.copy(), self._bits.copy(), self._aliases.copy()
        other._shapes, other._values, other.stand_ins = self._shapes.copy(), self._values.copy(), self.stand_ins.copy()
        for var, name in self._unknowns.items():
            other.add_unknown(name, var)
        return other

    def snapshot(self, shared: Iterable[Variable]) -> None:
        """Hold on to today's values, so that a later `pm.set_data` changes nothing here."""
        for var in shared:
            if isinstance(var, SharedVariable):
                self._values[var] = as_data(var.get_value(borrow=True))

    def unknown(self, var: Variable) -> str | None:
        """The name under which the state holds `var`, if it does."""
        return self._unknowns.get(var)

    def resolve(self, var: Variable) -> Variable:
        """The node that really computes `var`: past views, observed variables and Ops made of other Ops."""
        if self._aliases.get(var) is var:
            return var
        trail = []
        while True:
            if var not in self._aliases:
                self._aliases[var] = simpler(var)
            if self._aliases[var] is var:
                break
            trail.append(var)
            var = self._aliases[var]
        self._aliases.update(dict.fromkeys(trail, var))
        return var

    def inputs(self, var: Variable) -> list[Variable]:
        """The resolved inputs of a resolved variable; none for data and unknowns."""
        if var.owner is None or var in self._unknowns:
            return []
        return [self.resolve(source) for source in var.owner.inputs]

    def stable(self, var: Variable) -> Variable:
        """The node to compute for `var`: its resolved self, or an equal one that does not overflow or cancel."""
        return self._stabiliser.stable(var)

    def operands(self, var: Variable) -> list[Variable]:
        """The nodes to compute for the inputs of `var`."""
        return self._stabiliser.operands(var)

    def has_stable_log(self, var: Variable) -> bool:
        """Whether the log of an expression may be finite where its value has overflowed or rounded off."""
        return self._stabiliser.is_curved(var)

    def value_inputs(self, var: Variable) -> list[Variable]:
        """The inputs whose values `var` reads."""
        return self.inputs(var)[ops.reads_shape_only(var) :]

    def taken_branch(self, var: Variable) -> Variable | None:
        """For an `ifelse` on data, the branch that today's data take."""
        if ops.op_name(var) != "IfElse" or not (inputs := self.inputs(var)) or self.mask(inputs[0]):
            return None
        return inputs[1 + var.index + (0 if self.value(inputs[0]) else len(var.owner.outputs))]

    def inputs_reading(self, var: Variable, mask: int) -> list[Variable]:
        """The inputs through which the value of `var` depends on some unknowns."""
        return [source for source in self.value_inputs(var) if self.mask(source) & mask]

    def is_known_apart_from(self, var: Variable, positions: Container[int]) -> bool:
        """Whether `var` reads unknowns only through its inputs at these positions."""
        inputs = list(enumerate(self.inputs(var)))[ops.reads_shape_only(var) :]
        return not self.mask(*(source for position, source in inputs if position not in positions))

    def fixed_moves(self, var: Variable) -> Sequence[int]:
        """The inputs that `var` only copies elements from, if data alone say where those go; else none."""
        moved = () if var in self._unknowns else ops.moved_inputs(var)
        return moved if moved and self.is_known_apart_from(var, moved) else ()

    def moved(self, var: Variable, arrays: Mapping[int, np.ndarray]) -> np.ndarray:
        """Run a moving Op with arrays in place of the inputs that it moves. An unknown index is taken for zero."""
        arguments = [
            np.broadcast_to(arrays[position], self.shape(source))
            if position in arrays
            else (self.stand_in if ops.reads_shape_only(var) or self.mask(source) else self.value)(source)
            for position, source in enumerate(self.inputs(var))
        ]
        return np.asarray(ops.mover(var)(*arguments))

    def origins(self, var: Variable) -> np.ndarray:
        """For each flat element of a moving Op, its number among all elements of the inputs that are moved."""
        moved, inputs = ops.moved_inputs(var), self.inputs(var)
        numbers = ops.number_elements([self.shape(inputs[position]) for position in moved])
        return self.moved(var, dict(zip(moved, numbers, strict=True))).ravel()

    def unexpanded(self, var: Variable) -> Variable:
        """The resolved expression without the leading axes that broadcasting added."""
        var = self.resolve(var)
        while ops.op_name(var) == "DimShuffle" and var.owner.op.is_left_expand_dims:
            [var] = self.inputs(var)
        return var

    def mask(self, *expressions: Variable | None) -> int:
        """The unknowns whose values the expressions depend on."""
        roots = [self.resolve(var) for var in expressions if var is not None]
        masks = self._masks
        unseen = [root for root in roots if root not in masks]
        for var in postorder(unseen, lambda v: () if v in masks else self.value_inputs(v)) if unseen else ():
            if var not in masks:
                stray = ops.is_random(var) if var.owner else not isinstance(var, Constant | SharedVariable)
                masks[var] = union(masks[source] for source in self.value_inputs(var)) | (STRAY if stray else 0)
        return union(masks[root] for root in roots)

    def reads_shared(self, var: Variable) -> bool:
        """Whether the value of an expression reads anything that `pm.set_data` can change."""
        return any(isinstance(v, SharedVariable) for v in postorder([self.resolve(var)], self.value_inputs))

    def bits(self, names: Iterable[str]) -> int:
        """The set of the named unknowns."""
        return union(self._bits[name] for name in names)

    def names(self, mask: int) -> list[str]:
        """The names in a set of unknowns, in the order they were declared."""
        bits = np.frombuffer(mask.to_bytes(mask.bit_length() // 8 + 1, "little"), dtype=np.uint8)
        return [self._names[i] for i in np.unpackbits(bits, bitorder="little").nonzero()[0].tolist() if i]

    def size(self, var: Variable) -> int:
        """The number of elements of an expression."""
        return math.prod(self.shape(var))

    def shape(self, var: Variable) -> ops.Shape:
        """The shape of an expression under today's data."""
        var = self.resolve(var)
        if var not in self._shapes:
            self._settle((var, False))
        return self._shapes[var]

    def value(self, var: Variable) -> Any:
        """The value of an expression that depends on data alone."""
        var = self.stable(var)
        return succeeded(self._values[var] if var in self._values else self._settle((var, True)))

    def number(self, var: Variable) -> float | None:
        """The value of an expression that is one known number."""
        return None if self.mask(var) or self.size(var) != 1 else float(self.value(var).item())

    def stand_in(self, var: Variable) -> np.ndarray:
        """An array with the shape of `var` that takes no memory."""
        return np.broadcast_to(np.zeros((), dtype=np.int8), self.shape(var))

    def _settle(self, goal: tuple[Variable, bool]) -> Any:
        """Work out a shape (False) or a value (True). Each may need the other, so one walk does both."""
        passing: dict[Variable, Any] = {}
        with np.errstate(all="ignore"):
            for var, wants_value in postorder([goal], self._needs):
                if not wants_value:
                    if var not in self._shapes:
                        self._shapes[var] = self._infer_shape(var)
                elif var not in self._values:
                    value = self._compute(var, passing)
                    is_kept = var.owner is None or getattr(value, "size", 0) <= _KEPT_ELEMENTS
                    is_kept &= not isinstance(value, Failure)
                    (self._values if is_kept else passing)[var] = value
        return passing.get(goal[0], self._values.get(goal[0]))

    def _needs(self, goal: tuple[Variable, bool]) -> list[tuple[Variable, bool]]:
        var, wants_value = goal
        if wants_value:
            if var in self._values:
                return []
            if var in self._unknowns or ops.is_random(var):
                raise NotConjugateError(f"{var.name or 'a random draw'} is used where only data can be handled")
            return [(source, bool(i) or not ops.reads_shape_only(var)) for i, source in enumerate(self.operands(var))]
        if var in self._shapes or None not in getattr(var.type, "shape", ()):
            return []
        if var.owner is None:
            return [(var, True)]
        if (branch := self.taken_branch(var)) is not None:
            return [(branch, False)]
        return [(self.resolve(source), False) for source in var.owner.inputs]

    def _compute(self, var: Variable, passing: dict[Variable, Any]) -> Any:
        if isinstance(var, Constant):
            # PyTensor may freeze a scalar later, and NumPy then refuses to broadcast our earlier views of it.
            return as_data(var.data.copy() if isinstance(var.data, np.ndarray) and not var.data.ndim else var.data)
        if isinstance(var, SharedVariable) and not isinstance(var.type, RandomType):
            return as_data(var.get_value(borrow=True))
        if var.owner is None:
            raise NotConjugateError(f"the model uses {var}, which is neither data nor one of its variables")
        inputs = [
            self.stand_in(source)
            if not i and ops.reads_shape_only(var)
            else passing.get(source, self._values.get(source))
            for i, source in enumerate(self.operands(var))
        ]
        return as_data(attempt(kernel(var, [False] * len(inputs)), inputs))

    def _infer_shape(self, var: Variable) -> ops.Shape:
        static = getattr(var.type, "shape", ())
        if None not in static:
            return tuple(static)
        if var.owner is None:
            return tuple(self._values[var].shape)
        if (branch := self.taken_branch(var)) is not None:
            return self._shapes[branch]
        node, name = var.owner, ops.op_name(var)
        shapes = [self._shapes[self.resolve(source)] for source in node.inputs]
        if ops.is_elementwise(var):
            return np.broadcast_shapes(*shapes)
        if name == "DimShuffle":
            return tuple(1 if axis == "x" else shapes[0][axis] for axis in node.op.new_order)
        if name == "CheckParameterValue" or name in ops.UPDATING:
            return shapes[0]
        if name == "Dot":
            return (*np.broadcast_shapes(shapes[0][:-2], shapes[1][:-2]), shapes[0][-2], shapes[1][-1])
        if isinstance(node.op, RandomVariable) and node.op.ndim_supp == 0 and not any(node.op.ndims_params):
            size = self.value(node.inputs[1])
            return np.broadcast_shapes(*shapes[2:]) if size is None else tuple(map(int, size))
        if moved := ops.moved_inputs(var):
            sources = [self.resolve(source) for source in node.inputs]
            return np.shape(ops.mover(var)(*(self._placement(var, i, x, moved) for i, x in enumerate(sources))))
        if not self.mask(var):
            return tuple(self.value(var).shape)
        if name == "IfElse" and shapes[1 + var.index] == shapes[1 + var.index + len(node.outputs)]:
            return shapes[1 + var.index]
        return self._ask_op(var, shapes)

    def _placement(self, var: Variable, position: int, source: Variable, moved: Sequence[int]) -> Any:
        """An input of a moving Op that gives its output the right shape."""
        if position in moved:
            return self.stand_in(source)
        is_index = ops.op_name(var) in ops.INDEXING and position - 1 in var.owner.op.idx_list
        if is_index and source.type.dtype != "bool" and self.mask(source):
            return self.stand_in(source)
        return self.value(source)

    def _ask_op(self, var: Variable, shapes: Sequence[ops.Shape]) -> ops.Shape:
        node = var.owner
        known = [
            tuple(pt.constant(length, dtype="int64") for length in shape) if hasattr(source.type, "shape") else None
            for source, shape in zip(node.inputs, shapes, strict=True)
        ]
        try:
            lengths = node.op.infer_shape(node, known)[var.index]
        except (AttributeError, NotImplementedError, ShapeError):
            raise NotConjugateError(f"the shape of {ops.describe(var)} cannot be worked out in advance") from None
        return tuple(int(self.value(pt.as_tensor(length))) for length in lengths)


def union(masks: Iterable[int]) -> int:
    """All unknowns of the given sets."""
    return reduce(or_, masks, 0)
