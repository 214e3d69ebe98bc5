"""How PyTensor's arithmetic, shapes and loops act on arrays whose last axis is the batch."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph.basic import Apply
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import basic, extra_ops, math
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.sort import SortOp
from scipy import special

from bayesmodels.samplers.base import AmbiguousSum, Array
from bayesmodels.samplers.batching import Kernel, Ragged, Repeating, batch_size, rule, same_for_all, stack, widest
from bayesmodels.samplers.engine.description import numpy_name, scalar_part
from bayesmodels.samplers.engine.interpreter import Program
from bayesmodels.samplers.engine.looping import looped


def _softplus(x: Array) -> Array:
    y = np.abs(x)
    np.log1p(np.exp(np.negative(y, out=y), out=y), out=y)
    return np.add(y, np.maximum(x, 0), out=y)


def _sigmoid(x: Array) -> Array:
    y = np.negative(x)
    return np.reciprocal(np.add(np.exp(y, out=y), 1, out=y), out=y)


def _switch(condition: Array, yes: Array, no: Array) -> Array:
    # Most switches guard a support, and go the same way everywhere.
    if yes.shape == np.broadcast(condition, yes, no).shape and condition.all():
        return yes
    if no.shape == np.broadcast(condition, yes, no).shape and not condition.any():
        return no
    return np.where(condition, yes, no)


# Those that NumPy lacks, or that it or SciPy computes without vector instructions.
ELEMENTWISE: dict[type, Kernel] = {
    ps.Softplus: _softplus,
    ps.Sigmoid: _sigmoid,
    ps.Log1mexp: lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    ps.Switch: _switch,
    ps.Second: lambda like, x: np.broadcast_to(x, np.broadcast(like[..., :1], x).shape),
    ps.Clip: lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    ps.Reciprocal: np.reciprocal,
    ps.Identity: lambda x: x,
    ps.Cast: lambda x: x,
}


def _numpy_function(scalar_op: Any) -> Any:
    if type(scalar_op) in ELEMENTWISE:
        return ELEMENTWISE[type(scalar_op)]
    name = numpy_name(scalar_op)
    return getattr(special if name.startswith("scipy") else np, name.rpartition(".")[2], None)


@rule.register(Elemwise)
@rule.register(ps.ScalarOp)
def _elementwise(op: Any, node: Apply) -> Kernel | None:
    scalar_op = scalar_part(op) or op
    function = _numpy_function(scalar_op)
    if function is None:
        return looped(op, node)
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
    return _wrapping(lambda x: function.reduce(x, axes, dtype, **options), node)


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
def _shuffle(op: DimShuffle, node: Apply) -> Kernel:
    ndim = node.inputs[0].ndim
    order = (*op.drop, *op.shuffle, ndim)
    index = (*[0] * len(op.drop), *[None if axis == "x" else slice(None) for axis in op.new_order])
    if order == tuple(range(ndim + 1)):
        return lambda x: x[index]
    return lambda x: x.transpose(order)[index]


@rule.register
def _join(op: basic.Join, node: Apply) -> Kernel:
    axis, dtype = op.axis % node.outputs[0].ndim, widest(node.outputs[0].dtype)

    def kernel(*parts: Array) -> Array:
        count = batch_size(parts)
        full = [x if x.shape[-1] == count else x.repeat(count, -1) for x in parts]
        return np.concatenate(full, axis, dtype=dtype)

    return kernel


@rule.register
def _split(op: basic.Split, node: Apply) -> Kernel | None:
    axis = op.axis % node.inputs[0].ndim
    return (lambda x, sizes: np.split(x, same_for_all(sizes)[:-1].cumsum(), axis)) if op.len_splits > 1 else None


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


def _lengths(lengths: tuple[Array, ...]) -> list[int]:
    return [int(same_for_all(length)) for length in lengths]


def _register(kind: type, make: Kernel) -> None:
    rule.register(kind)(lambda op, node: make(op))


for _kind in (TypeCastingOp, DeepCopyOp, SpecifyShape, basic.ScalarFromTensor, basic.TensorFromScalar):
    _register(_kind, lambda op: None)
_register(Shape, lambda op: lambda x: np.array(x.shape[:-1], int)[:, None])
_register(Shape_i, lambda op: lambda x: np.array([x.shape[op.i]]))
_register(Reshape, lambda op: lambda x, new: x.reshape(*same_for_all(new), x.shape[-1]))
_register(basic.Alloc, lambda op: lambda x, *new: np.broadcast_to(x, (*_lengths(new), x.shape[-1])))
_register(basic.AllocEmpty, lambda op: lambda *new: np.zeros((*_lengths(new), 1), widest(op.dtype)))
_register(basic.MakeVector, lambda op: lambda *xs: stack(xs) if xs else np.zeros((0, 1), widest(op.dtype)))
_register(basic.ExtractDiag, lambda op: lambda x: x.diagonal(op.offset, op.axis1, op.axis2).swapaxes(-1, -2))


@rule.register
def _sort(op: SortOp, node: Apply) -> Kernel:
    return lambda x, axis=None: np.sort(x, int(op.axis if axis is None else axis.item()) % (x.ndim - 1))


@rule.register
def _scan(op: Scan, node: Apply) -> Kernel:
    """Take each step of the loop for all points together."""
    info = op.info
    split = len(op.inner_inputs) - info.n_non_seqs
    body = Program(op.inner_inputs[:split], op.inner_inputs[split:], op.inner_outputs)
    # A recurrent output is a list of rows. Step t reads and writes those at t plus these offsets.
    written = [*info.mit_mot_out_slices, *[(0,)] * (info.n_mit_sot + info.n_sit_sot)]
    reads = [(i, tap - min(taps)) for i, taps in enumerate(info.tap_array) for tap in taps]
    writes = [(i, tap - min(info.tap_array[i])) for i, taps in enumerate(written) for tap in taps]
    writes += [(len(written) + i, 0) for i in range(info.n_nit_sot)]
    ends = np.cumsum([0, info.n_seqs, len(written), info.n_untraced_sit_sot, info.n_nit_sot, info.n_non_seqs])

    def no_rows(sequences: Sequence[Array], starts: Sequence[Array], carried: Any, bound: list[Any]) -> list[Array]:
        """The outputs that do not recur, after no step. A step on zeros shows the shape of a row."""
        blanks = [np.zeros(x.shape[1:], x.dtype) for x in [*sequences, *[starts[i] for i, _ in reads]]]
        try:
            results = body.run(bound, [*blanks, *carried])[len(writes) - info.n_nit_sot : len(writes)]
        except (ValueError, IndexError):  # zeros are not valid for it, so do as PyTensor does
            return [np.zeros((0,) * y.ndim + (1,), widest(y.dtype)) for y in op.outer_nitsot_outs(node.outputs)]
        return [np.zeros((0, *y.shape), y.dtype) for y in results]

    def kernel(n_steps: Array, *inputs: Any) -> Any:
        sequences, starts, carried, lengths, fixed = (inputs[ends[i] : ends[i + 1]] for i in range(5))
        steps, bound = int(same_for_all(n_steps)), body.bind(fixed)
        rows: list[list[Any]] = [list(start) for start in starts] + [[None] * steps for _ in lengths]
        for t in range(steps):
            results = body.run(bound, [*[x[t] for x in sequences], *[rows[i][t + k] for i, k in reads], *carried])
            for (i, k), result in zip(writes, results, strict=False):
                rows[i][t + k] = result
            carried = tuple(results[len(writes) : len(writes) + len(carried)])
            if info.as_while and results[-1].any():
                if not results[-1].all():
                    raise Ragged
                rows = [row[: len(row) - (steps - t - 1)] for row in rows]
                break
        traces = [stack(row) for row in rows] if steps else [*starts, *no_rows(sequences, starts, carried, bound)]
        return [*traces, *carried] if len(node.outputs) > 1 else [*traces, *carried][0]

    return Repeating(kernel, calls=lambda n_steps, *_: int(n_steps.max()) * (len(body.steps) + 2))
