"""Run a PyTensor graph on a whole batch of points at once, with NumPy.

Every array carries the batch as its *last* axis, of length 1 where all points share the value.
Indexing, reducing and joining then keep their meaning, the innermost loop is long and contiguous
whatever the model's shapes, and a scan takes one step for all points together.
An operation says how it acts on such arrays by registering a ``rule``.
"""

import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, singledispatch
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import toposort, walk
from pytensor.scalar import ScalarType
from pytensor.tensor import TensorType, tensor
from pytensor.tensor.random.type import RandomType

from bayesmodels.samplers.compiling import forgiving_cache
from bayesmodels.samplers.results import Array
from bayesmodels.samplers.structure import description_of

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


def at_point(value: Any, point: int) -> Any:
    return value[..., point % value.shape[-1]] if isinstance(value, np.ndarray) else value


def some_points(value: Any, chosen: Array) -> Any:
    """The part of a batch that a Boolean mask selects."""
    if isinstance(value, Stream):
        return replace(value, count=int(chosen.sum()))
    return value[..., chosen] if isinstance(value, np.ndarray) and value.shape[-1] > 1 else value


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
    is_dense = all(type(v.type) is TensorType for v in [*node.inputs, *node.outputs])
    is_regular = hasattr(op, "gufunc_signature") or hasattr(op, "scalar_op")  # so never ragged
    has_numba_form = is_dense and is_regular and description_of(op) is not None

    def kernel(*inputs: Any) -> Any:
        count = max([batch_size(inputs), *[x.count for x in inputs if isinstance(x, Stream)]])
        outputs = _in_numba(node, inputs, count) if count > 1 and has_numba_form else None
        if outputs is None:
            each = [_perform(node, inputs, point) for point in range(count)]
            outputs = [_side_by_side(column) for column in zip(*each, strict=True)]
        outputs = [np.ascontiguousarray(y, widest(y.dtype)) if isinstance(y, np.ndarray) else y for y in outputs]
        return outputs if len(outputs) > 1 else outputs[0]

    return kernel


def _in_numba(node: Apply, inputs: Sequence[Array], count: int) -> list[Array] | None:
    """None if the operation raises at some point, which Python must then single out."""
    types = tuple((v.type.dtype, v.type.broadcastable) for v in node.inputs)
    first = [np.moveaxis(np.broadcast_to(x, (*x.shape[:-1], count)), -1, 0) for x in inputs]
    arguments = [np.array(x, dtype, order="C") for x, (dtype, _) in zip(first, types, strict=True)]
    try:
        outputs = _numba_loop(node.op, description_of(node.op), types)(*arguments)
    except ValueError:
        return None
    return [np.moveaxis(y, 0, -1) for y in outputs]


@cache
def _numba_loop(op: Op, description: str, types: tuple[tuple[str, tuple[bool, ...]], ...]) -> Kernel:
    shapes = [tuple(1 if single else None for single in pattern) for _, pattern in types]
    singles = [tensor(dtype=dtype, shape=shape) for (dtype, _), shape in zip(types, shapes, strict=True)]
    batches = [tensor(dtype=v.dtype, shape=(None, *v.type.shape)) for v in singles]
    outputs = vectorize_graph(op.make_node(*singles).outputs, dict(zip(singles, batches, strict=True)))
    # The warnings are of object mode, which is still right.
    with forgiving_cache(), warnings.catch_warnings(action="ignore", category=UserWarning):
        return pytensor.function(batches, outputs, mode="NUMBA", on_unused_input="ignore")


def _perform(node: Apply, inputs: Sequence[Any], point: int) -> list[Any]:
    def outputs_at(arguments: list[Any]) -> list[Any]:
        typed = [x[()] if isinstance(v.type, ScalarType) else x for x, v in zip(arguments, node.inputs, strict=True)]
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        node.op.perform(node, typed, storage)
        return [for_all_points(cell[0]) for cell in storage]

    arguments = [
        np.array(at_point(x, point), v.type.dtype) if isinstance(x, np.ndarray) else x
        for x, v in zip(inputs, node.inputs, strict=True)
    ]
    try:
        return outputs_at(arguments)
    except ValueError:
        if all(np.isfinite(x).all() for x in arguments if isinstance(x, np.ndarray)):
            raise
    # SciPy refuses what has overflowed. Like arithmetic, we give NaN, and ask only for its shape.
    tame = [np.nan_to_num(x, nan=1, posinf=1, neginf=1) if isinstance(x, np.ndarray) else x for x in arguments]
    return [y * np.nan for y in outputs_at(tame)]


def _side_by_side(values: Sequence[Any]) -> Any:
    if len(values) == 1 or isinstance(values[0], Stream):
        return values[0]
    if not isinstance(values[0], np.ndarray) or len({value.shape for value in values}) > 1:
        raise Ragged
    return np.concatenate(values, axis=-1)


@dataclass
class Step:
    node: Apply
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

        def always_read(variable: Variable) -> Sequence[Variable]:
            node = None if variable in where else variable.owner
            return [] if node is None else node.inputs[:1] if isinstance(node.op, IfElse) else node.inputs

        needed = {variable.owner for variable in walk(outputs, always_read) if variable not in where}
        for node in toposort(outputs, blockers=list(where)):
            if node in needed and isinstance(node.op, IfElse):
                kernel, used = _branches(node, where)
                writes = self._add(node, kernel, [*map(register, used)])
            elif node in needed:
                writes = self._apply(node, [*map(register, node.inputs)])
            else:
                continue
            where.update(zip(node.outputs, writes, strict=True))
        return [register(variable) for variable in outputs]

    def _apply(self, node: Apply, reads: list[int]) -> list[int]:
        op = node.op
        if isinstance(op, OpFromGraph) and rule.dispatch(type(op)) is rule.dispatch(OpFromGraph):
            return self._emit(dict(zip(op.inner_inputs, reads, strict=True)), op.inner_outputs)
        description = description_of(op)
        is_repeatable = description is not None and not any(isinstance(v.type, RandomType) for v in node.inputs)
        key = (description, *reads, *[v.type for v in node.outputs]) if is_repeatable else object()
        if key not in self._known:
            kernel = rule(op, node)
            self._known[key] = reads[:1] if kernel is None else self._add(node, kernel, reads)
        return self._known[key]

    def _add(self, node: Apply, kernel: Kernel, reads: list[int]) -> list[int]:
        writes = list(range(len(self._start), len(self._start) + len(node.outputs)))
        self._start += [None] * len(writes)
        varies = not self._varies.isdisjoint(reads)
        self._varies.update(writes if varies else ())
        (self.steps if varies else self.setup).append(Step(node, kernel, reads, writes))
        return writes


def _branches(node: Apply, known: Container[Variable]) -> tuple[Kernel, list[Variable]]:
    """An ``ifelse`` runs each branch on its own points alone, since it may guard against an error in the other.

    Returns the kernel, and the variables that it reads: the condition, and then what the branches start from.
    """
    condition, *ends = node.inputs
    above = walk(ends, lambda v: [] if v in known or v.owner is None else v.owner.inputs)
    sources = [v for v in above if v in known or (v.owner is None and isinstance(v.type, RandomType))]
    programs = [Program(sources, [], half) for half in (ends[: len(ends) // 2], ends[len(ends) // 2 :])]
    bound = [program.bind([]) for program in programs]

    def kernel(test: Array, *inputs: Any) -> Any:
        masks = [test != 0, test == 0]
        if masks[0].all() or masks[1].all():
            taken = int(masks[1].all())
            outputs = programs[taken].run(bound[taken], inputs)
        else:
            parts = [programs[i].run(bound[i], [some_points(x, masks[i]) for x in inputs]) for i in (0, 1)]
            outputs = [_interleaved(yes, no, masks[0]) for yes, no in zip(*parts, strict=True)]
        return outputs if len(outputs) > 1 else outputs[0]

    return kernel, [condition, *sources]


def _interleaved(yes: Array, no: Array, is_yes: Array) -> Array:
    if yes.shape[:-1] != no.shape[:-1]:
        raise Ragged
    result = np.empty((*yes.shape[:-1], len(is_yes)), np.result_type(yes, no))
    result[..., is_yes], result[..., ~is_yes] = yes, no
    return result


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
