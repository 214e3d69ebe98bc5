"""Run a PyTensor graph on a whole batch of points at once, as a list of NumPy calls."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.scan.op import Scan
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import Subtensor

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.batching import (
    Kernel,
    Need,
    Ragged,
    Repeating,
    arranged,
    for_all_points,
    remembering,
    rule,
    some_points,
)
from bayesmodels.samplers.engine.description import is_literal
from bayesmodels.samplers.engine.structure import description_of


@dataclass(eq=False)
class Step:
    node: Apply
    kernel: Kernel
    reads: list[int]
    writes: list[int]
    lean: Kernel
    """The kernel that is run. It may leave out what no later step reads."""
    is_steady: bool = False
    """Whether it reads shapes and fixed inputs alone, and so seldom has to be done again."""
    frees: Sequence[int] = ()


type Trace = list[tuple[Step, list[Any], list[Any]]]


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
        self._moves = set(self._varies)  # with the points' values, and not just with their shapes
        self._known: dict[Any, list[int]] = {}
        registers = [i for i in range(len(self._start)) if i != self._stream]
        self.outputs = self._emit(dict(zip([*varying, *fixed], registers, strict=True)), outputs)

        needed = set(self.outputs)
        for step in reversed(self.steps):  # freeing an array early lets the next reuse its place in the cache
            step.frees = [i for i in dict.fromkeys(step.reads) if i not in needed and i in self._varies]
            needed.update(step.reads)
        self._spare_work()
        # The data that meet the points' arrays element by element, and so should lie in memory as those do.
        arithmetic = [step for step in self.steps if isinstance(step.node.op, Elemwise | Scan | Subtensor)]
        self._operands = {i for step in arithmetic for i in step.reads} - self._varies

    def _spare_work(self) -> None:
        """Tell each loop how much of its outputs is read."""
        needs = defaultdict(lambda: Need.NOTHING, dict.fromkeys(self.outputs, Need.ALL))
        for step in reversed(self.steps):
            op, wanted, asked = step.node.op, [needs[i] for i in step.writes], [Need.ALL] * len(step.reads)
            if isinstance(step.lean, Repeating):
                step.lean, asked = step.lean.giving(wanted)
            elif isinstance(op, Shape | Shape_i) or (isinstance(op, Subtensor) and wanted[0] <= Need.SHAPE):
                asked[0] = Need.SHAPE
            elif isinstance(op, Subtensor) and op.idx_list[:1] == (0,) and is_literal(step.node.inputs[1], -1):
                asked[0] = Need.LAST_ROW
            for i, need in zip(step.reads, asked, strict=True):
                needs[i] = max(needs[i], need)

    def bind(self, fixed: Sequence[Any]) -> list[Any]:
        registers = self._start.copy()
        registers[self._stream + 1 : self._stream + 1 + len(fixed)] = fixed
        _execute(self.setup, registers)
        for i in self._operands:
            if isinstance(x := registers[i], np.ndarray) and x.ndim > 2 and x.shape[-1] == 1 and all(x.strides[:-1]):
                registers[i] = arranged(x)
        return registers

    def run(self, bound: list[Any], varying: Sequence[Any]) -> list[Any]:
        registers = [*varying, *bound[len(varying) :]]
        _execute(self.steps, registers)
        return [registers[i] for i in self.outputs]

    def trace(
        self, bound: list[Any], varying: Sequence[Any], *, is_lean: bool = False
    ) -> Iterator[tuple[Step, list[Any], list[Any]]]:
        """Run, and show each step with its inputs and outputs: all of them, or as little as a run computes."""
        registers = [*varying, *bound[len(varying) :]]
        for step in self.steps:
            inputs = [registers[i] for i in step.reads]
            _execute([step if is_lean else replace(step, lean=step.kernel)], registers)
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
        step = Step(node, kernel, reads, writes, kernel, self._moves.isdisjoint(reads))
        if not step.is_steady and not isinstance(node.op, Shape | Shape_i):
            self._moves.update(writes)
        elif step.is_steady and varies:
            step.lean = remembering(kernel)
        (self.steps if varies else self.setup).append(step)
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
        result = step.lean(*map(read, step.reads))
        if len(step.writes) == 1:
            registers[step.writes[0]] = result
        else:
            for i, value in zip(step.writes, result, strict=True):
                registers[i] = value
        for i in step.frees:
            registers[i] = None
