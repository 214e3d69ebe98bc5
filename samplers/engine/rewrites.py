"""Simplify a graph before it is differentiated or run."""

from collections.abc import Sequence

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.pytensorf import pregrad_inner_graphs
from pytensor.graph import rewrite_graph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import PatternNodeRewriter, in2out, node_rewriter
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Shape
from pytensor.tensor.special import Softmax

# PyTensor leaves this form for a later stage than we run. Beta densities have it, and lose all beyond a logit of 37.
_log_complement = PatternNodeRewriter(
    (pt.log1p, (pt.mul, -1.0, (pt.sigmoid, "x"))), (pt.neg, (pt.softplus, "x")), allow_multiple_clients=True
)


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
        return [pt.ones_like(logits, dtype=output.dtype).max(node.op.axis)] if is_total else None
    bound = {ps.GE: 0, ps.LE: 1}.get(type(node.op.scalar_op))
    other = node.inputs[-1]
    if isinstance(other, Constant) and other.data.size == 1 and np.all(other.data == bound):
        return [pt.ones_like(logits, dtype=output.dtype)]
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
    return rewrite_graph(simplified, include=(), custom_rewrite=in2out(_log_complement, _softmax_is_valid), clone=False)
