"""Every rule of the evaluator against PyTensor, over dtypes, shapes and extreme values.

The reference has the rewrites that PyMC compiles with, on the Python linker. Where that differs from the default
backend, the default is used. Each case runs on a batch, on single values and as a constant.
"""

import ast
import inspect
import warnings
import zlib
from functools import cache
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from helpers import QUIET, assert_matches, build
from pymc.distributions.dist_math import check_parameters
from pytensor import config, ifelse, scan
from pytensor.compile.mode import Mode, get_default_mode
from pytensor.compile.ops import view_op
from pytensor.graph.op import Op
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.tensor.linalg.summary import Det
from pytensor.tensor.math import Min
from pytensor.tensor.reshape import join_dims, split_dims
from pytensor.tensor.shape import Shape_i, SpecifyShape
from pytensor.tensor.signal.conv import Convolve1d, convolve1d

import pymc_conjugate as pmc
from pymc_conjugate.graph import kernels, ops, simplify, stabilise
from pymc_conjugate.graph.evaluate import program
from pymc_conjugate.graph.evaluate.program import Function, Program
from pymc_conjugate.graph.expressions import Expressions, postorder

REWRITTEN = Mode("py", get_default_mode().provided_optimizer.excluding("fusion", "inplace", "BlasOpt", "numba"))
BATCH = 12
EXTREMES = [0.0, 1.0, 0.5, 2.5, 1e-20, 1e-300, 20.0, 40.0, 730.0, 800.0, 1e10, 1e200, np.inf, np.nan]
POOLS = {
    "any": np.outer([1, -1], EXTREMES).ravel(),
    "tails": np.outer([1, -1], [1e-20, 0.5, 3.0, 30.0, 40.0, 730.0, 800.0, 1e4]).ravel(),
    "sizes": np.outer([1, -1], [1e-200, 1e-20, 0.5, 3.0, 1e200]).ravel(),
    "plain": np.array([0.0, 1.0, -1.0]),
}


class Case(NamedTuple):
    """An expression of inputs, which are given as `dtype` or as `(dtype, shape)`."""

    write: object
    inputs: tuple
    pool: str = "any"
    mode: object = REWRITTEN


def draw(rng, dtype, shape, pool):
    shape, kind = (BATCH, *shape), np.dtype(dtype).kind
    if kind == "c":
        return rng.normal(size=shape) + 1j * rng.normal(size=shape)
    if kind == "f":
        return np.where(rng.random(shape) < 0.6, rng.choice(POOLS[pool], shape), rng.normal(0, 2, shape)).astype(dtype)
    if kind == "b":
        return rng.random(shape) < 0.5
    small = rng.integers(0 if kind == "u" else -2, 3, shape)
    ends = rng.choice([np.iinfo(dtype).max, 100], shape)
    return np.where((rng.random(shape) < 0.3) & (pool == "any"), ends, small).astype(dtype)


def each(names, *inputs, **keywords):
    """One case that applies these functions of `pytensor.tensor`."""
    return Case(lambda *xs: [getattr(pt, name)(*xs) for name in names.split()], inputs, **keywords)


F, I8, I64, U8, B, C = "float64", "int8", "int64", "uint8", "bool", "complex128"
MATRIX, ROW, COLUMN, STACK, SCALAR = (F, (3, 3)), (F, (1, 3)), (F, (3, 1)), (F, (2, 3, 3)), (F, ())
INDEX, ORDER = (I64, ()), np.array([2, 0, 0, 1])
SMOOTH = "exp expm1 log log1p log2 sqrt sin cos tanh arctan arcsinh sigmoid softplus erf erfc reciprocal"
ROUNDED = "abs neg sign sqr floor ceil trunc round_half_to_even round_half_away_from_zero isnan isinf"
BINARY = "add sub mul true_div maximum minimum lt le gt ge eq neq second"
REDUCE = "sum prod max min all any"


def definite(a):
    return a @ a.mT + np.eye(a.type.shape[-1])


def lopsided(a):
    """Each triangle makes a positive definite matrix, but not the same one."""
    return pt.tanh(a) + 4 * np.eye(3)


def reductions(x):
    return [getattr(pt, name)(x, axis=axis) for name in REDUCE.split() for axis in (None, 0, -1)] + [Min(axis=0)(x)]


def moves(x):
    return [
        x.T, x[None, :, ::-1], x[1], x[ORDER], x[:, ORDER], x[ORDER, ORDER], x[np.eye(3, dtype=bool)], x.reshape((-1,)),
        pt.diagonal(x), pt.repeat(x, np.array([1, 0, 2]), axis=1), pt.split(x, [1, 2], n_splits=2)[1],
        pt.concatenate([x, np.ones((1, 3), "int8")]), pt.stack([x[0, 0], 2.5]), pt.alloc(x, 2, 3, 3),
        split_dims(join_dims(x), shape=(3, 3), axis=0), x[0].set(x[1]), x[ORDER].inc(x[0]), x[1:].inc(x[0, 0]),
    ]  # fmt: skip


def logistic(x):
    return pt.exp(x) / (1 + pt.exp(x))


def softmax(x, axis):
    return pt.exp(x) / pt.exp(x).sum(axis, keepdims=True)


CASES = {
    "smooth": each(f"{SMOOTH} log1mexp erfcx erfinv", F),
    "gamma functions": Case(lambda x: [f(abs(x)) for f in (pt.gammaln, pt.psi, pt.tri_gamma)], (F,), "tails"),
    "smooth of integers": each(f"{SMOOTH} gammaln", I64, pool="plain"),
    "smooth of small integers": Case(lambda k: [pt.exp(k), pt.log(k), pt.sqrt(k), k / 3], (I8,), "plain"),
    "single precision": each("exp log sigmoid softplus sqr", "float32", pool="plain"),
    "rounding": each(ROUNDED, F),
    **{f"rounding {k}": each("abs neg sign sqr invert", k) for k in (I8, I64)},
    **{
        f"arithmetic of {a}, {b}": each(BINARY, (a, (3, 1)), (b, (4,)))
        for a, b in [(F, F), (I8, F), (I8, U8), (B, I64)]
    },
    "division": each("int_div mod pow", F, F, pool="plain"),
    "whole division": Case(lambda j, k: [j // (2 * k + 1), j % (2 * k + 1)], (I64, I8), "plain"),
    "logic": each("and_ or_ xor", B, B),
    "mixed sums": Case(
        lambda a, b, j, k: [pt.add(a, b, k), pt.add(j, j, k), pt.mul(j, j, k)], (B, B, I8, I64), mode=None
    ),
    "whole powers": Case(lambda j, k: [(2 * j + 1) ** k], (I64, I64), "plain", None),
    "casts": Case(lambda x, k: [x.astype(I64), x.astype(B), k.astype(I8), k.astype(F)], (F, I64), "plain"),
    "choices": Case(lambda x, y, z: [pt.switch(x, y, z), pt.clip(x, y, z)], (F, F, F)),
    "complex": Case(
        lambda z, x: [abs(z), z.real, z.imag, pt.angle(z), pt.exp(z) * x, abs(1 + 1j * x), z.sum(), pt.log(abs(z**2))],
        (C, F), "plain",
    ),
    **{f"reductions of {k}": Case(reductions, ((k, (2, 3)),), "tails") for k in (F, I8, B)},
    **{f"running {k}": Case(lambda x: [x.cumsum(0), x.cumprod(-1), x.cumsum()], ((k, (2, 3)),)) for k in (F, I8)},
    "walks": Case(lambda x, y: [(x + y).cumsum(0), pt.concatenate([y, x]).cumsum(0)], (MATRIX, ROW), "plain"),
    "empty": Case(lambda x: [x.sum(), x.prod(), pt.exp(x), pt.log(pt.exp(x).sum())], ((F, (0,)),)),
    **{f"moves of {k}": Case(moves, ((k, (3, 3)),), "tails") for k in (F, I8)},
    "unknown indices": Case(
        lambda x, k, ks: [x[k], x[:, ks], x[ks, k], x[ks].inc(1.0), x[k].set(0.0)],
        (MATRIX, INDEX, (I64, (2,))), "plain",
    ),
    "reals into integers": Case(
        lambda k, x: [k[0].set(x[0]), k[1:].inc(x[0]), k[ORDER[:2]].set(x[:2])], (I64, F), "plain", None
    ),
    "views": Case(
        lambda x: [
            SpecifyShape()(x, 8), Shape_i(0)(x), view_op(x), pt.identity(x),
            pt.tensor_from_scalar(ps.as_scalar(x[0])), x + x.shape[0],
            Assert()(x, x[0] < 99), CheckAndRaise(ValueError)(x, x[0] < 99), check_parameters(x, x[0] > 0),
        ],
        (F,), "plain",
    ),
    "products": Case(lambda a, b, k: [a @ b, b[0] @ a[:, 0], k @ a], (MATRIX, STACK, (I8, (2, 3))), "plain"),
    "factors": Case(
        lambda a: [
            pt.linalg.cholesky(definite(a)), pt.linalg.cholesky(definite(a), lower=False), pt.linalg.inv(lopsided(a))
        ],
        (STACK,), "plain",
    ),
    "convolutions": Case(
        lambda a, x: [convolve1d(left, x[:2], mode) for left in (x, a) for mode in ("full", "valid")],
        (MATRIX, (F, (5,))), "plain",
    ),
    "a bare convolution": Case(lambda x: Convolve1d()(x, x[:2], np.True_), ((F, (5,)),), "plain"),
    "eigenvectors": Case(
        lambda a: [x for lower in (False, True) for x in pt.linalg.eigh(lopsided(a) + np.tri(3) + 2, lower=lower)],
        (MATRIX,), "plain",
    ),
    # One sum, which no rewrite reorders: the last digit of an entry can turn an eigenvector round.
    "stacked eigenvectors": Case(lambda a: pt.linalg.eigh(a + (np.diag([9, 3, -4]) + 0.1)), (STACK,), "plain"),
    "tables read by a batch of indices": Case(
        lambda a, x: [
            pt.vectorize(lambda table, i: table[i], "(m,n),()->(n)")(a, (x > 0) + 1),
            pt.vectorize(lambda table, i, j: table[i, j], "(m,n),(),()->()")(a, (x > 0) + 1, -1 * (x < 1)),
            pt.vectorize(lambda table, i: table[i], "(n),()->()")(a, (x > 0) + 1),
        ],
        (MATRIX, (F, (3,))), "plain",
    ),
    "large triangular solves": Case(
        lambda a, b: [pt.linalg.solve_triangular(a + 30 * np.eye(30), b, lower=lower) for lower in (False, True)],
        ((F, (30, 30)), (F, (30, 2))), "plain",
    ),
    "triangular solves": Case(
        lambda a, b: [
            pt.linalg.solve_triangular(lopsided(a), b, lower=lower, unit_diagonal=unit, b_ndim=ndim)
            for lower, unit, ndim in [(True, False, 1), (False, False, 2), (True, True, 2)]
        ],
        (MATRIX, MATRIX), "plain",
    ),
    **{
        f"solve {structure}": Case(
            lambda a, b, structure=structure: [
                pt.linalg.solve(lopsided(a), b, assume_a=structure, lower=lower, b_ndim=1 + lower)
                for lower in (False, True)
            ],
            (MATRIX, MATRIX), "plain",
        )
        for structure in ("gen", "sym", "her", "pos", "tridiagonal", "banded")
    },
    "own code": Case(lambda x: [pt.sort(x), pt.argmax(x, 1), pt.linalg.det(x)], (MATRIX,), "plain"),
    "scan": Case(lambda x: [scan(lambda a, b: a + b / 2, [x], [x[0]], return_updates=False)], (F,), "plain"),
    "ifelse": Case(
        lambda x, k: [
            ifelse(k < 1, x[k + 2], x[0]), *ifelse(k > 0, [x, k], [2 * x, -k]), ifelse(k < 9, x[0], x[k + 9])
        ],
        ((F, (3,)), INDEX), "plain", None,
    ),
    "switch to zero": Case(
        lambda x, y: [pt.switch(x > 0, x, 0) * pt.log(x), pt.switch(x > 0, y, 0) / x], (F, F), "plain"
    ),
    "logs of curves": Case(
        lambda x: [
            pt.log(y) for y in (
                pt.exp(x), 1 + pt.exp(x), pt.exp(x) + np.ones(8), 1 - pt.exp(x), -pt.expm1(x), pt.sigmoid(x),
                1 - pt.sigmoid(x), logistic(x), 1 / (1 + pt.exp(-x)), 1 - 1 / (1 + pt.exp(-x)), pt.erfc(x),
                1 + pt.erf(x), 1 - pt.erf(x), pt.sigmoid(x) / (1 - pt.sigmoid(x)), 1 + x, 1 - x,
            )
        ] + [pt.log1p(y) for y in (pt.exp(x), -pt.exp(x), -1 * pt.exp(x), -pt.sigmoid(x), pt.expm1(x))],
        (F,), "tails",
    ),
    "complements": Case(
        lambda x: [
            pt.exp(x) - 1, -1 + pt.exp(x), 1 - pt.sigmoid(x), 1 + pt.erf(x), 1 - pt.erf(x), pt.erf(x) - 1,
            1 - pt.erfc(x),
        ],
        (F,), "tails",
    ),
    "quotients": Case(
        lambda x, y: [
            logistic(x), logistic(2 * x + y), y * pt.exp(x) / (pt.exp(x) + 1), pt.exp(x) * pt.sigmoid(-x),
            pt.exp(-x) * pt.sigmoid(x), pt.reciprocal(1 + pt.exp(x)), pt.exp(x) / pt.exp(y), pt.exp(x) * pt.exp(y),
            pt.exp(x) / (1 + pt.exp(y / 1e3)), -pt.exp(y) / (1 + pt.exp(y)) * x,
        ],
        (F, SCALAR), "tails",
    ),
    "sums of exponentials": Case(
        lambda x, y: [
            pt.log(pt.exp(x) + pt.exp(y)), pt.log(pt.exp(x) - pt.exp(y)), pt.log(pt.exp(x) + pt.exp(y) + pt.exp(-y)),
            pt.log(pt.exp(x).sum()), pt.log(pt.exp(x).sum(0, keepdims=True)), pt.logsumexp(x, 1), pt.logaddexp(x, y),
            softmax(x, 0), softmax(x, None), pt.log(softmax(x, 1)), pt.special.log_softmax(x, 1),
            pt.log(pt.special.softmax(x, 1)[ORDER, ORDER]),
        ],
        (MATRIX, COLUMN), "tails",
    ),
    "logs of sizes": Case(
        lambda x: [pt.log(x**2), pt.log(pt.sqr(x)), pt.sqrt(pt.sqr(x)), pt.log(abs(x.prod())), pt.log(pt.sqrt(x))],
        (F,), "sizes",
    ),
    "log determinants": Case(
        lambda a: [*pt.linalg.slogdet(1e-150 * lopsided(a)), pt.log(Det()(lopsided(a)))], (MATRIX,), "plain"
    ),
    "stacked log determinants": Case(lambda a: [pt.log(pt.linalg.det(1e150 * lopsided(a)))], (STACK,), "plain"),
    "inverse pairs": Case(lambda x: [pt.arctanh(pt.tanh(x)), pt.arcsinh(pt.sinh(x))], (F,), "tails"),
    "Bessel functions": Case(lambda x: [pt.log(pt.kv(1.5, abs(x))), pt.log(pt.iv(1.5, x**2))], (F,), "tails"),
    "densities": Case(
        lambda x: [
            pm.logp(pm.Bernoulli.dist(logistic(x)), 0), pm.logp(pm.Poisson.dist(pt.exp(x / 2)), 2),
            pm.logp(pm.Categorical.dist(softmax(x, -1)), 1), pm.logp(pm.Binomial.dist(3, logit_p=x), 1),
        ],
        (F,), "tails",
    ),
}  # fmt: skip


@cache
def written(name):
    forms = [(form, (8,)) if isinstance(form, str) else form for form in CASES[name].inputs]
    inputs = [pt.tensor(dtype=dtype, shape=shape) for dtype, shape in forms]
    return inputs, list(CASES[name].write(*inputs))


def declared(inputs):
    expressions = Expressions()
    for position, var in enumerate(inputs):
        expressions.add_unknown(str(position), var)
    return expressions


def assert_agree(found, wanted, label):
    for position, (x, y) in enumerate(zip(found, wanted, strict=True)):
        x, y, where = np.asarray(x), np.asarray(y), f"output {position}, {label}"
        assert x.shape == y.shape, where
        if y.dtype.kind in "biu":
            np.testing.assert_array_equal(x, y, where, strict=True)
        else:
            tolerance = 1e-9 if y.dtype in (float, complex) else 1e-3
            np.testing.assert_allclose(x, y, tolerance, 1e-300, err_msg=where)


@pytest.mark.parametrize("name", CASES)
def test_the_evaluator_gives_what_pymc_compiles(name):
    case, (inputs, outputs) = CASES[name], written(name)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    values = [draw(rng, var.dtype, var.type.shape, case.pool) for var in inputs]
    with warnings.catch_warnings(action="ignore"), config.change_flags(cxx=""):
        compiled = pm.compile(inputs, outputs, mode=case.mode, on_unused_input="ignore")
        wanted = [[np.array(y) for y in compiled(*(x[i, ...] for x in values))] for i in range(BATCH)]
    expressions = declared(inputs)
    assert [expressions.shape(var) for var in outputs] == [y.shape for y in wanted[0]]
    function = Function(expressions, inputs, outputs)
    for i in range(BATCH):
        assert_agree(function(*(x[i, ...] for x in values)), wanted[i], f"at {[x[i] for x in values]}")
    found = Program(expressions, outputs)({str(position): x for position, x in enumerate(values)})
    for i in range(BATCH):
        assert_agree([x[i % len(x)] for x in found], wanted[i], f"value {i} of the batch")
    # Every mix of data and unknowns takes other paths: all data, and then all but one input.
    for free in [None, *range(len(inputs))] if len(inputs) > 1 else [None]:
        expressions, state = Expressions(), {}
        for position, (var, x) in enumerate(zip(inputs, values, strict=True)):
            if position == free:
                expressions.add_unknown("free", var)
                state["free"] = x[[0, 0]]
            else:
                expressions.add_alias(var, pt.constant(x[0, ...], dtype=var.dtype))
        assert_agree([x[-1] for x in Program(expressions, outputs)(state)], wanted[0], f"input {free} unknown")


def test_every_op_with_a_rule_has_a_case():
    kinds, waiting = set(), [Op, ps.ScalarOp]
    while waiting:
        kinds.add((kind := waiting.pop()).__name__)
        waiting += kind.__subclasses__()
    trees = [ast.parse(inspect.getsource(module)) for module in (kernels, ops, program, simplify, stabilise)]
    words = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    ruled = {word for word in words if isinstance(word, str) and word.removeprefix("Blockwise") in kinds}
    covered = set()
    for name in CASES:
        inputs, outputs = written(name)
        expressions = declared(inputs)
        computed = postorder(map(expressions.stable, outputs), expressions.operands)
        covered |= set(map(ops.op_name, [*ancestors(outputs), *computed]))
    assert "Softplus" in ruled
    # A minibatch is random, and is only ever replaced by its whole data.
    assert ruled - covered <= {"MinibatchOp"}


def test_a_matrix_that_is_not_finite_spoils_only_its_own_eigenvectors():
    a = pt.matrix(shape=(2, 2))
    state = {"0": np.array([np.diag([1.0, 2.0]), np.full((2, 2), np.inf)])}
    values, vectors = Program(declared([a]), pt.linalg.eigh(a))(state)
    np.testing.assert_allclose(values, [[1, 2], [np.nan, np.nan]])
    np.testing.assert_allclose(np.abs(vectors), [np.eye(2), np.full((2, 2), np.nan)])


def test_a_branch_that_is_taken_still_fails():
    x, k = inputs = [pt.tensor(shape=(2,)), pt.tensor(dtype=I64, shape=())]
    evaluate = Program(declared(inputs), [ifelse(k > 0, x[k], x[0])])
    with pytest.raises(IndexError):
        evaluate({"0": np.zeros((3, 2)), "1": np.array([0, 1, 2])})


@pytest.mark.parametrize("index", [7, np.array([7, 0])])
def test_data_may_guard_an_index_that_is_out_of_range(index):
    with pm.Model() as model:
        data = pm.Data("data", [3.0, 4.0])
        scale = ifelse(data.size > 7, data[index], data[index * 0])
        pm.Normal("y", pm.Normal("x") * scale, observed=[1.0, 2.0])
    np.testing.assert_allclose(pmc.solve(model).marginal("x").mean(), 9 / 19)


def test_a_constant_that_is_given_anew_is_no_literal():
    data, x = pt.constant(np.ones(2)), pt.tensor(shape=())
    evaluate = Function(declared([x]), [x, data], [pt.log(data + pt.exp(x))])
    np.testing.assert_allclose(evaluate(np.array(0.0), np.array([2.0, 3.0]))[0], np.log([3, 4]))


def test_a_long_recurrence_is_stabilised_without_recursion():
    start = x = pt.tensor(shape=())
    for _ in range(400):
        x = pt.log(1 + pt.exp(x))
    np.testing.assert_allclose(Program(declared([start]), [x])({"0": np.array([800.0])})[0], 800)


GROUPS = np.arange(120) % 2
FAR_OUT = {
    "offset": (lambda b, a: b + pt.log(1 + pt.exp(a[GROUPS])) - a[GROUPS]),
    "coefficient": (lambda b, a: b * pt.exp(a[GROUPS]) / (1 + pt.exp(a[GROUPS]))),
    "complex": (lambda b, a: b * abs(pt.exp(1j * a[GROUPS]))),
}


@pytest.mark.filterwarnings("error::pymc_conjugate.errors.DerivationWarning")
@pytest.mark.parametrize("case", FAR_OUT)
def test_a_design_is_as_stable_as_the_density(case):
    y = np.random.default_rng(0).normal(2, 1, len(GROUPS))
    with pm.Model() as model:
        pm.Normal("y", FAR_OUT[case](pm.Normal("b"), pm.Logistic("a", 800, 1, shape=2)), observed=y)
    found = pmc.sample(500, model=model, method="collapsed", **QUIET).posterior["b"]
    assert_matches(found, y.sum() / (len(y) + 1), (len(y) + 1) ** -0.5)


@pytest.mark.parametrize("structure", ["gen", "sym", "pos", "tridiagonal"])
def test_a_design_reads_the_part_of_a_matrix_that_its_solve_does(structure):
    matrix, y = pt.as_tensor([[4.0, 1, 2], [0, 3, -1], [1, 0.5, 5]]), np.array([1.0, 2, -1])
    x = pt.vector(shape=(3,))
    solve = pm.compile([x], pt.linalg.solve(matrix, x, assume_a=structure), mode=REWRITTEN)
    design = np.transpose([solve(unit).copy() for unit in np.eye(3)])
    model = build(
        lambda: pm.Normal("y", pt.linalg.solve(matrix, pm.Normal("x", shape=3), assume_a=structure), observed=y)
    )
    wanted = np.linalg.solve(np.eye(3) + design.T @ design, design.T @ y)
    np.testing.assert_allclose(pmc.solve(model).marginal("x").mean(), wanted)


def test_a_constant_can_still_be_broadcast_after_pytensor_has_frozen_it():
    constant = pt.constant(2.5, dtype="float64")
    view = Expressions().value(constant)[None]
    assert constant.unique_value == 2.5
    assert np.broadcast_arrays(view, np.zeros(3))[0].tolist() == [2.5] * 3
