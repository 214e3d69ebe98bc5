"""Run a PyTensor graph on a whole batch of points at once, with NumPy.

Every array carries the batch as its *last* axis, of length 1 where all points share the value.
Indexing, reducing and joining then keep their meaning, the innermost loop is long and contiguous
whatever the model's shapes, and a scan takes one step for all points together. Nothing waits for a
compiler. An operation says how it acts on such arrays by registering a ``rule``.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, singledispatch
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarType
from pytensor.tensor import TensorType, tensor
from pytensor.tensor.random.type import RandomType

from bayesmodels.samplers.results import Array
from bayesmodels.samplers.structure import structure_of

type Kernel = Callable[..., Any]


class Ragged(Exception):
    """The points of a batch need arrays of different shapes, so each must go alone."""


@dataclass(frozen=True)
class Stream:
    """What a random generator in a graph stands for: a source of ``count`` draws at a time."""

    rng: np.random.Generator
    count: int


def widest(dtype: Any) -> type:
    """Every float is a double and every integer has 64 bits, whatever the graph says."""
    return {"b": bool, "f": np.float64, "c": np.complex128}.get(np.dtype(dtype).kind, np.int64)


def for_all_points(value: Any) -> Any:
    """Give a value that all points share its batch axis."""
    if isinstance(value, np.ndarray | np.generic | int | float):
        value = np.asarray(value)
        return value.astype(widest(value.dtype), copy=False)[..., None]
    return value


def same_for_all(value: Array) -> Array:
    """The value of a shape or a slice's bound, which all points of a batch must share."""
    if value.shape[-1] > 1 and (value != value[..., :1]).any():
        raise Ragged
    return value[..., 0]


def batch_size(values: Sequence[Any]) -> int:
    return max((value.shape[-1] for value in values if isinstance(value, np.ndarray)), default=1)


def stack(arrays: Sequence[Array]) -> Array:
    """Stack along a new first axis, where some arrays may be shared by all points."""
    stacked = np.empty((len(arrays), *arrays[-1].shape[:-1], batch_size(arrays)), arrays[-1].dtype)
    for row, array in enumerate(arrays):
        stacked[row] = array
    return stacked


@singledispatch
def rule(op: Op, node: Apply) -> Kernel | None:
    """The function that applies ``node`` to batches, or None if it returns its first input as it is."""
    return looped(op, node)


def looped(op: Op, node: Apply) -> Kernel:
    """An operation without a rule goes point by point: in a Numba loop if PyTensor can make one, else in Python."""
    has_numba_form = cache(lambda: _is_pytensors_own(node))

    def kernel(*inputs: Any) -> Any:
        count = batch_size(inputs)
        if count > 1 and has_numba_form():
            types = tuple((v.type.dtype, v.type.broadcastable) for v in node.inputs)
            first = [np.moveaxis(np.broadcast_to(x, (*x.shape[:-1], count)), -1, 0) for x in inputs]
            arguments = [np.array(x, dtype, order="C") for x, (dtype, _) in zip(first, types, strict=True)]
            outputs = [np.moveaxis(y, 0, -1) for y in _numba_loop(op, types)(*arguments)]
        else:
            each = [_perform(node, inputs, point) for point in range(count)]
            outputs = [_side_by_side(column) for column in zip(*each, strict=True)]
        outputs = [np.ascontiguousarray(y, widest(y.dtype)) if isinstance(y, np.ndarray) else y for y in outputs]
        return outputs if len(outputs) > 1 else outputs[0]

    return kernel


def _is_pytensors_own(node: Apply) -> bool:
    dense = all(type(v.type) is TensorType for v in [*node.inputs, *node.outputs])
    regular = hasattr(node.op, "gufunc_signature") or hasattr(node.op, "scalar_op")  # so never ragged
    return dense and regular and not structure_of(node.inputs, node.outputs).opaque


@cache
def _numba_loop(op: Op, types: tuple[tuple[str, tuple[bool, ...]], ...]) -> Kernel:
    shapes = [tuple(1 if single else None for single in pattern) for _, pattern in types]
    singles = [tensor(dtype=dtype, shape=shape) for (dtype, _), shape in zip(types, shapes, strict=True)]
    batches = [tensor(dtype=v.dtype, shape=(None, *v.type.shape)) for v in singles]
    outputs = vectorize_graph(op.make_node(*singles).outputs, dict(zip(singles, batches, strict=True)))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of object mode, which is still right
        return pytensor.function(batches, outputs, mode="NUMBA", on_unused_input="ignore")


def _perform(node: Apply, inputs: Sequence[Any], point: int) -> list[Any]:
    arguments = [
        np.array(x[..., point % x.shape[-1]], v.type.dtype) if isinstance(x, np.ndarray) else x
        for x, v in zip(inputs, node.inputs, strict=True)
    ]
    arguments = [x[()] if isinstance(v.type, ScalarType) else x for x, v in zip(arguments, node.inputs, strict=True)]
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.perform(node, arguments, storage)
    return [for_all_points(cell[0]) for cell in storage]


def _side_by_side(values: Sequence[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    if len({value.shape for value in values}) > 1:
        raise Ragged
    return np.concatenate(values, axis=-1)


@dataclass
class Step:
    op: Op
    kernel: Kernel
    reads: list[int]
    writes: list[int]
    frees: Sequence[int] = ()


class Program:
    """A graph as a list of NumPy calls on numbered registers.

    The steps that depend on the ``fixed`` inputs alone, such as the data, run once, in ``bind``.
    Random generators in the graph become one more varying input, the last, which takes a ``Stream``.
    """

    def __init__(self, varying: Sequence[Variable], fixed: Sequence[Variable], outputs: Sequence[Variable]):
        self.setup: list[Step] = []
        self.steps: list[Step] = []
        self._stream = len(varying)
        self._start: list[Any] = [None] * (len(varying) + 1 + len(fixed))
        self._varies = set(range(len(varying) + 1))
        self._known: dict[Any, list[int]] = {}
        registers = [i for i in range(len(self._start)) if i != self._stream]
        self.outputs = self._emit(dict(zip([*varying, *fixed], registers, strict=True)), outputs)

        needed = set(self.outputs)
        for step in reversed(self.steps):  # freeing an array early lets the next reuse its place in the cache
            step.frees = [i for i in dict.fromkeys(step.reads) if i not in needed and i in self._varies]
            needed.update(step.reads)

    def bind(self, fixed: Sequence[Any]) -> list[Any]:
        registers = self._start.copy()
        registers[self._stream + 1 : self._stream + 1 + len(fixed)] = fixed
        _execute(self.setup, registers)
        return registers

    def run(self, bound: list[Any], varying: Sequence[Any]) -> list[Any]:
        registers = [*varying, *bound[len(varying) :]]
        _execute(self.steps, registers)
        return [registers[i] for i in self.outputs]

    def trace(self, bound: list[Any], varying: Sequence[Any]) -> Iterator[tuple[Step, list[Any], list[Any]]]:
        """Run, and show each step with its inputs and outputs."""
        registers = [*varying, *bound[len(varying) :]]
        for step in self.steps:
            inputs = [registers[i] for i in step.reads]
            _execute([step], registers)
            yield step, inputs, [registers[i] for i in step.writes]

    def _emit(self, where: dict[Variable, int], outputs: Sequence[Variable]) -> list[int]:
        def register(variable: Variable) -> int:
            if variable in where:
                return where[variable]
            if isinstance(variable.type, RandomType):
                return self._stream
            if not isinstance(variable, Constant):
                raise ValueError(f"{variable} is not a variable of this model")
            key = variable.signature() if isinstance(variable.type, TensorType) else variable
            if key not in self._known:
                self._known[key] = [len(self._start)]
                self._start.append(for_all_points(variable.data))
            return self._known[key][0]

        for node in toposort(outputs, blockers=list(where)):
            reads = [register(variable) for variable in node.inputs]
            where.update(zip(node.outputs, self._apply(node, reads), strict=True))
        return [register(variable) for variable in outputs]

    def _apply(self, node: Apply, reads: list[int]) -> list[int]:
        op = node.op
        if isinstance(op, OpFromGraph) and rule.dispatch(type(op)) is rule.dispatch(OpFromGraph):
            return self._emit(dict(zip(op.inner_inputs, reads, strict=True)), op.inner_outputs)
        is_random = any(isinstance(variable.type, RandomType) for variable in node.inputs)
        key = node if is_random else (op, *reads)
        if key in self._known and not is_random:
            return self._known[key]
        kernel = rule(op, node)
        if kernel is None:
            return reads[:1]
        writes = self._known[key] = list(range(len(self._start), len(self._start) + len(node.outputs)))
        self._start += [None] * len(writes)
        varies = not self._varies.isdisjoint(reads)
        self._varies.update(writes if varies else ())
        (self.steps if varies else self.setup).append(Step(op, kernel, reads, writes))
        return writes


@rule.register
def _inlined(op: OpFromGraph, node: Apply) -> Kernel:
    program = Program(op.inner_inputs, [], op.inner_outputs)
    bound = program.bind([])
    if len(node.outputs) == 1:
        return lambda *inputs: program.run(bound, inputs)[0]
    return lambda *inputs: program.run(bound, inputs)


def _execute(steps: list[Step], registers: list[Any]) -> None:
    read = registers.__getitem__
    for step in steps:
        result = step.kernel(*map(read, step.reads))
        if len(step.writes) == 1:
            registers[step.writes[0]] = result
        else:
            for i, value in zip(step.writes, result, strict=True):
                registers[i] = value
        for i in step.frees:
            registers[i] = None
