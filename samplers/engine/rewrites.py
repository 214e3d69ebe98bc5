"""Simplify a graph before it is differentiated or run."""

from collections.abc import Sequence
from math import prod

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.pytensorf import pregrad_inner_graphs
from pytensor.graph import rewrite_graph
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import (
    EquilibriumGraphRewriter,
    MergeOptimizer,
    PatternNodeRewriter,
    in2out,
    node_rewriter,
)
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Shape
from pytensor.tensor.special import Softmax

from bayesmodels.samplers.engine.description import is_literal

# PyTensor leaves this form for a later stage than we run. Beta densities have it, and lose all beyond a logit of 37.
_log_complement = PatternNodeRewriter(
    (pt.log1p, (pt.mul, -1.0, (pt.sigmoid, "x"))), (pt.neg, (pt.softplus, "x")), allow_multiple_clients=True
)


@node_rewriter([pt.betainc])
def _beta_of_one(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """The chance of a negative binomial's zero, which every hurdle needs, is a power and takes no series."""
    a, b, x = node.inputs
    if not is_literal(b, 1):
        return None
    return [pt.switch((a > 0) & (x >= 0) & (x <= 1), x**a, np.nan).astype(node.outputs[0].dtype)]


@node_rewriter([Elemwise, Sum, Shape])
def _softmax_is_valid(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A softmax lies from 0 to 1 and sums to 1. Checking that at every point is a fifth of a choice model's cost."""
    source = node.inputs[0].owner
    if source is None or not isinstance(source.op, Softmax):
        return None
    (logits,), (output,) = source.inputs, node.outputs
    if isinstance(node.op, Shape):
        return [node.op(logits)]
    if isinstance(node.op, Sum):
        is_total = node.op.axis == source.op.axis
        return [_ones(logits, output.dtype).max(node.op.axis)] if is_total else None
    bound = {ps.GE: 0, ps.LE: 1}.get(type(node.op.scalar_op))
    other = node.inputs[-1]
    if bound is not None and is_literal(other, bound):
        return [_ones(logits, output.dtype)]
    return None


def _ones(like: Variable, dtype: str) -> Variable:
    """Ones that depend on a shape alone."""
    return pt.specify_shape(pt.ones(like.shape, dtype), like.type.shape)


def _scalar_op(x: Variable) -> ps.ScalarOp | None:
    return x.owner.op.scalar_op if x.owner and isinstance(x.owner.op, Elemwise) else None


@node_rewriter([Shape])
def _shape_of_operand(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A function of one array need not be computed for its shape."""
    (x,) = node.inputs
    return [x.owner.inputs[0].shape] if _scalar_op(x) and len(x.owner.inputs) == 1 else None


@node_rewriter([pt.le])
def _sigmoid_is_valid(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """A sigmoid is at most 1 unless it is NaN."""
    x, bound = node.inputs
    if isinstance(_scalar_op(x), ps.Sigmoid) and is_literal(bound, 1):
        return [pt.le(x.owner.inputs[0], np.inf)]
    return None


@node_rewriter([pt.switch])
def _choose_first(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Where both branches of a switch apply one function, choose its argument and apply it once.

    A Bernoulli's ``switch(y, -softplus(-x), -softplus(x))`` becomes ``-softplus(switch(y, -1, 1) * x)``.
    """
    test, yes, no = node.inputs

    def is_full(x: Variable) -> bool:
        return x.dtype == "float64" and x.type.broadcastable == node.outputs[0].type.broadcastable

    def factors(x: Variable) -> tuple[list[Variable], Variable]:
        """The single numbers by which an array was multiplied, and that array."""
        if isinstance(_scalar_op(x), ps.Neg) and is_full(x.owner.inputs[0]):
            return [pt.constant(-1.0, dtype="float64")], x.owner.inputs[0]
        operands = x.owner.inputs if isinstance(_scalar_op(x), ps.Mul) else []
        arrays = [operand for operand in operands if not all(operand.type.broadcastable)]
        if len(arrays) != 1 or not is_full(arrays[0]):
            return [], x
        return [operand.astype("float64") for operand in operands if operand is not arrays[0]], arrays[0]

    def is_one_function(a: Variable, b: Variable) -> bool:
        is_private = len(graph.clients[a]) == len(graph.clients[b]) == 1
        return is_private and _scalar_op(a) is not None and _scalar_op(a) == _scalar_op(b)

    if not (is_full(yes) and is_full(no)):
        return None
    (scales_yes, a), (scales_no, b) = factors(yes), factors(no)
    if (scales_yes or scales_no) and (a is b or is_one_function(a, b)):
        common = [x for x in scales_yes if scales_yes.count(x) == scales_no.count(x)]
        own = [prod(x for x in scales if x not in common) for scales in (scales_yes, scales_no)]
        chosen = a if a is b else pt.switch(test, a, b)
        return [pt.mul(*common, pt.switch(test, *own).astype("float64"), chosen)]
    if is_one_function(yes, no) and len(yes.owner.inputs) == len(no.owner.inputs):
        pairs = list(zip(yes.owner.inputs, no.owner.inputs, strict=True))
        differing = [pair for pair in pairs if pair[0] is not pair[1]]
        if len(differing) == 1 and all(map(is_full, differing[0])):
            return [yes.owner.op(*[a if a is b else pt.switch(test, a, b) for a, b in pairs])]
    return None


def lowered(outputs: Sequence[Variable]) -> list[Variable]:
    """The same graph with positions in place of named dimensions."""
    return rewrite_graph(list(outputs), include=("lower_xtensor",), clone=True)


def stabilise(outputs: Sequence[Variable]) -> list[Variable]:
    """Replace what would overflow, such as the log of a sigmoid, and drop what need not be computed."""
    simplified = rewrite_graph(
        list(outputs),
        include=("lower_xtensor", "canonicalize", "stabilize"),
        exclude=("local_view_op",),  # views can carry instructions for the gradient
        custom_rewrite=pregrad_inner_graphs,
        clone=True,
    )
    own = in2out(_log_complement, _softmax_is_valid, _beta_of_one)
    return rewrite_graph(simplified, include=(), custom_rewrite=own, clone=False)


def economise(outputs: Sequence[Variable]) -> list[Variable]:
    """Spare work on long arrays. It comes last, since ``stabilise`` would not know the forms that it leaves."""
    rewriters = [_shape_of_operand, _sigmoid_is_valid, _choose_first]
    everywhere = EquilibriumGraphRewriter([MergeOptimizer(), *rewriters], max_use_ratio=10)
    return rewrite_graph(list(outputs), include=(), custom_rewrite=everywhere, clone=True)
