"""How PyTensor's arithmetic, reductions and matrix operations act on arrays whose last axis is the batch."""

from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.loop import ScalarLoop
from pytensor.tensor import extra_ops, math
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.sort import SortOp
from scipy import linalg, special

from bayesmodels.samplers.base import AmbiguousSum, Array
from bayesmodels.samplers.batching import Kernel, batch_size, copied, rule, some_points, widest
from bayesmodels.samplers.engine.compiling import looped
from bayesmodels.samplers.engine.description import numpy_name, scalar_part
from bayesmodels.samplers.engine.interpreter import Program

SMALL = 32  # rows, up to which a loop over them keeps up with LAPACK, and waits for no compiler
LONG = 512  # elements, from which several quick passes over an array beat one slow one
LARGEST_LOG = 700  # whose exponential is a double
WHOLE_POWERS = (2, 3, 4)
ONE = np.ones(())  # which NumPy takes faster than a Python number


def _softplus(x: Array) -> Array:
    if x.size >= LONG and x.max() < LARGEST_LOG:
        y = np.exp(x)
        return np.log1p(y, out=y)
    y = np.abs(x)
    np.log1p(np.exp(np.negative(y, out=y), out=y), out=y)
    return np.add(y, np.maximum(x, 0), out=y)


def _sigmoid(x: Array) -> Array:
    y = np.negative(x)
    return np.divide(ONE, np.add(np.exp(y, out=y), ONE, out=y), out=y)


def _power(x: Array, exponent: Array) -> Array:
    """Small whole powers by multiplying, which for a negative base is a hundred times faster."""
    n = exponent.item() if exponent.size == 1 and x.dtype == np.float64 else None
    if n not in WHOLE_POWERS or exponent.ndim > x.ndim:
        return np.power(x, exponent)
    result = np.square(x)
    for _ in range(int(n) - 2):
        result *= x
    return result


def _sine(x: Array) -> Array:
    """NumPy has vector instructions for the tangent, and none for the sine."""
    if x.size < LONG:
        return np.sin(x)
    tangent = np.tan(x / 2)
    return 2 * tangent / (1 + np.square(tangent))


def _clip(x: Array, low: Array, high: Array) -> Array:
    if (low <= high).all():
        return np.clip(x, low, high)
    return np.where(x < low, low, np.where(x > high, high, x))  # as PyTensor does for bounds that cross


def _switch(condition: Array, yes: Array, no: Array) -> Array:
    # Most switches guard a support, and go the same way everywhere.
    if max(condition.size, yes.size, no.size) >= LONG and ((is_yes := condition.all()) or not condition.any()):
        return np.broadcast_to(yes if is_yes else no, np.broadcast(condition, yes, no).shape)
    return np.where(condition, yes, no)


# Those that NumPy lacks, or that it or SciPy computes without vector instructions.
ELEMENTWISE: dict[type, Kernel] = {
    ps.Softplus: _softplus,
    ps.Sigmoid: _sigmoid,
    ps.Log1mexp: lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    ps.Switch: _switch,
    ps.Pow: _power,
    ps.Sin: _sine,
    ps.Second: lambda like, x: np.broadcast_to(x, np.broadcast(like[..., :1], x).shape),
    ps.Clip: _clip,
    ps.Reciprocal: np.reciprocal,
    ps.Identity: lambda x: x,
    ps.Cast: lambda x: x,
}
PLAIN, SPECIAL = 0.6, 30
PRICES: dict[type, float] = {
    **dict.fromkeys([ps.Exp, ps.Log, ps.Log1p, ps.Expm1, ps.Tanh, ps.Sqrt], 1.6),
    **dict.fromkeys([ps.Sigmoid, ps.Sin], 4),
    **dict.fromkeys([ps.Softplus, ps.Log1mexp], 6),
    ps.Cos: 20,
}


def _numpy_function(scalar_op: Any) -> Any:
    if type(scalar_op) in ELEMENTWISE:
        return ELEMENTWISE[type(scalar_op)]
    name = numpy_name(scalar_op)
    return getattr(special if name.startswith("scipy") else np, name.rpartition(".")[2], None)


def price(scalar_op: Any) -> float:
    """Operations for each element. SciPy's special functions have no vector instructions."""
    if type(scalar_op) in PRICES:
        return PRICES[type(scalar_op)]
    return SPECIAL if numpy_name(scalar_op).startswith("scipy") or isinstance(scalar_op, ScalarLoop) else PLAIN


def has_own_rule(scalar_op: Any) -> bool:
    return _numpy_function(scalar_op) is not None


@rule.register(Elemwise)
@rule.register(ps.ScalarOp)
def _elementwise(op: Any, node: Apply) -> Kernel | None:
    scalar_op = scalar_part(op) or op
    function = _numpy_function(scalar_op)
    if function is None:
        return _compound(scalar_op, node) if isinstance(scalar_op, ps.Composite | ScalarLoop) else looped(op, node)
    if isinstance(scalar_op, ps.Add) and node.outputs[0].dtype == "bool":
        return _add_booleans
    if isinstance(function, np.ufunc) and len(node.inputs) != function.nin:  # a sum or product of many
        pairwise = function

        def function(*terms: Array) -> Array:
            return reduce(pairwise, sorted(terms, key=np.size))

    # Arithmetic is done in the type of its result, so that True + True is 2. A comparison takes its inputs as they are.
    dtype = widest(node.outputs[0].dtype)
    operands = node.inputs[isinstance(scalar_op, ps.Switch | ps.Second) :]
    if all(widest(v.dtype) is dtype for v in operands):
        return _wrapping(function, node)
    if all(np.can_cast(widest(v.dtype), dtype) for v in operands):
        kept = len(node.inputs) - len(operands)
        return _wrapping(lambda *xs: function(*xs[:kept], *[x.astype(dtype, copy=False) for x in xs[kept:]]), node)
    return _wrapping(lambda *inputs: function(*inputs).astype(dtype, copy=False), node)


def _compound(op: ps.Composite | ScalarLoop, node: Apply) -> Kernel:
    """A graph of scalars, such as the series for an incomplete beta's derivative, run on all elements together."""
    program = Program(op.inputs, [], op.outputs)
    bound = program.bind([])

    def kernel(*inputs: Array) -> Any:
        shape = np.broadcast_shapes(*[x.shape for x in inputs])
        flat = [x.reshape(1) if x.size == 1 else np.broadcast_to(x, shape).ravel() for x in inputs]
        results = _iterate(op, partial(program.run, bound), flat) if isinstance(op, ScalarLoop) else None
        results = [np.broadcast_to(y, prod(shape)).reshape(shape) for y in results or program.run(bound, flat)]
        return results if len(results) > 1 else results[0]

    return kernel


def _iterate(op: ScalarLoop, step: Kernel, inputs: list[Array]) -> list[Array]:
    """Take steps for the elements that have not finished. A while loop's last result says which have stopped."""
    (limits, *inputs), size = inputs, max(x.size for x in inputs) * all(x.size for x in inputs)
    carried = len(op.outputs) - op.is_while
    results = [copied(x, size) for x in [*inputs[:carried], *[np.zeros(1, bool)] * op.is_while]]
    for t in range(limits.max(initial=0)):
        going = np.broadcast_to(t < limits, size) & (~results[-1] if op.is_while else True)
        if not going.any():
            break
        new = step([some_points(x, going) for x in [*results[:carried], *inputs[carried:]]])
        for result, y in zip(results, new, strict=True):
            result[going] = y
    return results


def _add_booleans(*terms: Array) -> Array:
    count = sum(term.astype(int) for term in terms)
    if np.max(count, initial=0) > 1:
        raise AmbiguousSum(AmbiguousSum.CAUSE)
    return np.asarray(count, bool)


def _wrapping(function: Kernel, node: Apply) -> Kernel:
    """Our integers have 64 bits, but a result of a narrower type wraps round as it does in PyTensor."""
    declared = np.dtype(node.outputs[0].dtype)
    if declared.kind not in "iu" or declared.itemsize == 8:
        return function
    return lambda *inputs: function(*inputs).astype(declared).astype(np.int64)


@rule.register
def _reduce(op: CAReduce, node: Apply) -> Kernel | None:
    axes = tuple(range(node.inputs[0].ndim) if op.axis is None else op.axis)
    function, dtype = _numpy_function(op.scalar_op), widest(node.outputs[0].dtype)
    if function is None:
        return looped(op, node)
    start = {np.maximum: -np.inf, np.minimum: np.inf}.get(function) if dtype is np.float64 else None
    options = {} if start is None else {"initial": start}
    is_leading_sum = function is np.add and dtype is np.float64 and axes == tuple(range(len(axes)))
    halves = [(*[slice(None)] * axes[0], i) for i in (0, 1)] if len(axes) == 1 and dtype is np.float64 else None

    def kernel(x: Array) -> Array:
        if halves and x.shape[axes[0]] == 2:  # as for two arms, where one call takes half the time of a reduction
            return function(x[halves[0]], x[halves[1]], dtype=dtype)
        if x.size >= LONG and isinstance(op, math.All) and x.all():  # a check that passes, as most do
            return np.ones([length for axis, length in enumerate(x.shape) if axis not in axes], dtype)
        if x.size >= LONG and is_leading_sum and x.dtype == np.float64 and x.flags.c_contiguous:
            rest = x.shape[len(axes) :]  # BLAS is quick however short the rows are
            return (np.ones(x.size // prod(rest)) @ x.reshape(-1, prod(rest))).reshape(rest)
        return function.reduce(x, axes, dtype, **options)

    return _wrapping(kernel, node)


@rule.register
def _blockwise(op: Blockwise, node: Apply) -> Kernel:
    """Fold the operation's own batch axes into ours."""
    core = op._create_dummy_core_node(node.inputs)
    apply, depth = rule(core.op, core) or (lambda x, *_: x), op.batch_ndim(node)
    front, back = range(depth), range(-depth - 1, -1)

    def kernel(*inputs: Array) -> Any:
        batch = (*np.broadcast_shapes(*[x.shape[:depth] for x in inputs]), batch_size(inputs))

        def fold(x: Array) -> Array:
            x = np.moveaxis(x, front, back)
            own = x.shape[: -depth - 1]
            is_shared = np.prod(x.shape[len(own) :]) == 1
            return x.reshape(*own, 1) if is_shared else np.broadcast_to(x, own + batch).reshape(*own, -1)

        def unfold(y: Array) -> Array:
            y = np.broadcast_to(y, (*y.shape[:-1], int(np.prod(batch)))).reshape(y.shape[:-1] + batch)
            return np.moveaxis(y, back, front)

        outputs = apply(*map(fold, inputs))
        return unfold(outputs) if len(node.outputs) == 1 else [unfold(y) for y in outputs]

    return kernel


@rule.register
def _argmax(op: math.Argmax, node: Apply) -> Kernel:
    axes = op.axis if op.axis is not None else range(node.inputs[0].ndim)

    def kernel(x: Array) -> Array:
        x = np.moveaxis(x, axes, range(len(axes)))
        return x.reshape(-1, *x.shape[len(axes) :]).argmax(0)

    return kernel


@rule.register
def _accumulate(op: extra_ops.CumOp, node: Apply) -> Kernel:
    function, axis = np.cumsum if op.mode == "add" else np.cumprod, op.axis % node.inputs[0].ndim
    return lambda x: function(x, axis)


@rule.register
def _check(op: CheckAndRaise, node: Apply) -> Kernel:
    """A distribution with invalid parameters gives NaN, to tell "no model here" from "density zero"."""

    def kernel(x: Array, *conditions: Array) -> Array:
        valid = reduce(np.logical_and, conditions)
        if valid.all():
            return x
        if isinstance(op, CheckParameterValue):
            return np.where(valid, x, np.nan)
        raise op.exc_type(op.msg)

    return kernel


@rule.register
def _sort(op: SortOp, node: Apply) -> Kernel:
    return lambda x, axis=None: np.sort(x, int(op.axis if axis is None else axis.item()) % (x.ndim - 1))


@rule.register
def _dot(op: math.Dot, node: Apply) -> Kernel:
    def kernel(a: Array, b: Array) -> Array:
        if a.shape[-1] == 1:
            return (a[..., 0] @ b.reshape(len(b), b.shape[1] * b.shape[2])).reshape(len(a), *b.shape[1:])
        if b.shape[-1] == 1:
            return b[..., 0].T @ a
        if min(*a.shape[:2], b.shape[1]) < 8:  # too thin for BLAS to repay the copies
            return np.einsum("ikn,kjn->ijn", a, b)
        a, b = (np.ascontiguousarray(x.transpose(2, 0, 1)) for x in (a, b))
        return np.ascontiguousarray((a @ b).transpose(1, 2, 0))

    return kernel


@rule.register
def _cholesky(op: Cholesky, node: Apply) -> Kernel:
    in_general = looped(op, node)

    def kernel(a: Array) -> Array:
        if len(a) > SMALL:
            return in_general(a)
        a, cholesky = a if op.lower else a.swapaxes(0, 1), np.zeros(a.shape)
        for j in range(len(a)):
            column = a[j:, j] - np.einsum("ikn,kn->in", cholesky[j:, :j], cholesky[j, :j])
            cholesky[j:, j] = column / np.sqrt(column[0])
        return cholesky if op.lower else cholesky.swapaxes(0, 1)

    return kernel


@rule.register
def _solve_triangular(op: SolveTriangular, node: Apply) -> Kernel:
    in_general = looped(op, node)

    def kernel(a: Array, b: Array) -> Array:
        if a.shape[-1] == 1 and np.diagonal(a).all():
            options = {"lower": op.lower, "unit_diagonal": op.unit_diagonal, "check_finite": False}
            return linalg.solve_triangular(a[..., 0], b.reshape(len(b), -1), **options).reshape(b.shape)
        if len(a) > SMALL:
            return in_general(a, b)
        x = np.empty((*b.shape[:-1], batch_size([a, b])))
        for i in range(len(a)) if op.lower else reversed(range(len(a))):
            known = slice(i) if op.lower else slice(i + 1, None)
            x[i] = (b[i] - np.einsum("kn,k...n->...n", a[i, known], x[known])) / (1 if op.unit_diagonal else a[i, i])
        return x

    return kernel
