"""Graphs evaluated by PyTensor itself: slowly, one point at a time, and owing nothing to our interpreter."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.compile.mode import Mode, get_mode
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.traversal import graph_inputs
from pytensor.link.vm import VMLinker
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.variable import shared_rng

from bayesmodels.samplers.base import AmbiguousSum, Array
from bayesmodels.samplers.engine.compiling import forgiving_cache
from bayesmodels.samplers.engine.structure import detached


@node_rewriter([CheckParameterValue])
def _invalid_is_nan(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    value, *conditions = node.inputs
    if not value.dtype.startswith("float"):
        return None
    return [pt.switch(pt.all(conditions), value, np.nan).astype(value.dtype)]


@node_rewriter([Elemwise])
def _count_booleans(graph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """PyTensor's Python mode leaves a sum to NumPy, for which True + True is True."""
    dtype = node.outputs[0].dtype
    if not isinstance(node.op.scalar_op, ps.Add | ps.Sub) or all(x.dtype != "bool" for x in node.inputs):
        return None
    total = node.op(*[x.astype("int64" if dtype == "bool" else dtype) for x in node.inputs])
    return [CheckAndRaise(AmbiguousSum)(total, (total <= 1).all()).astype(dtype) if dtype == "bool" else total]


def _in_python(*rewrites: str) -> Mode:
    query = RewriteDatabaseQuery(include=["minimum_compile", "lower_xtensor", *rewrites])
    return Mode(VMLinker(use_cloop=False, c_thunks=False), query.register((in2out(_count_booleans), 48)))


# From quick to authoritative. The graph as written can overflow where PyMC's rewrites of it do not.
AS_WRITTEN, STABILISED, AS_PYMC_RUNS_IT = _in_python(), _in_python("canonicalize", "stabilize"), None


class Evaluator:
    """A function of one point. As in our interpreter, a distribution with invalid parameters gives NaN."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable], mode: Mode | None):
        # With copies of its own, drawing leaves the model's generators as they are.
        copies = {x: detached(x) for x in graph_inputs(outputs, inputs) if isinstance(x, SharedVariable)}
        graphs = clone_replace(list(outputs), copies)
        self.generators, self.dtypes = find_rng_nodes(graphs), [x.type.dtype for x in inputs]
        # Whatever the mode, PyTensor would hand the body of a scan to a C compiler.
        with (
            pytensor.config.change_flags(cxx="") if mode else forgiving_cache(),
            warnings.catch_warnings(action="ignore"),
        ):
            mode = get_mode(mode).register((in2out(_invalid_is_nan), -1))
            self.function = pm.compile(list(inputs), graphs, random_seed=0, mode=mode, on_unused_input="ignore")

    def __call__(self, *values: Any) -> list[Array]:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            results = self.function(*[np.asarray(x, dtype) for x, dtype in zip(values, self.dtypes, strict=True)])
        return [np.array(result) for result in results]


class WholeGraph(Op):
    """One operation that runs a whole graph as PyMC would."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]):
        self.evaluate, self.types = Evaluator(inputs, outputs, AS_PYMC_RUNS_IT), [output.type for output in outputs]

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [kind() for kind in self.types])

    def perform(self, node: Apply, inputs: Sequence[Any], storage: list[list[Any]]) -> None:
        stream, *values = inputs
        if self.evaluate.generators:
            reseed_rngs(self.evaluate.generators, stream.rng.integers(2**63))
        for cell, result in zip(storage, self.evaluate(*values), strict=True):
            cell[0] = result


def by_pytensor(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> list[Variable]:
    """The same outputs, from a single operation that leaves the work to PyTensor."""
    return WholeGraph(inputs, outputs).make_node(shared_rng(seed=0), *inputs).outputs
