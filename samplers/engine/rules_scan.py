"""How a scan acts on a batch: each step is taken for all points together, by a Python loop written for its body.

A step is short, so what counts is the number of NumPy calls in it. Three things keep that low. What needs no earlier
step is done for many steps in one call. A table is updated in place where nothing can see its old values. And an
output keeps only the rows that the rest of the graph reads.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, toposort, walk
from pytensor.scan.op import Scan
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.subtensor import Subtensor

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.batching import Kernel, Need, Repeating, Stream, empty, rule, same_for_all, widest
from bayesmodels.samplers.engine.description import is_literal, scalar_part
from bayesmodels.samplers.engine.interpreter import Program, Trace
from bayesmodels.samplers.engine.loop_writer import LoopWriter
from bayesmodels.samplers.engine.rules import has_own_rule

FIRST_CHUNK = 2  # steps, which show how large the rows are
CHUNK = 2**16  # elements in an array that is worked out ahead, so that it is still in the cache when it is read


@dataclass
class Output:
    """One output of a scan. Step ``t`` sees its rows from ``t`` on, and writes some of them."""

    start: int | None
    """Which input of the scan holds its first rows, if it recurs."""
    window: list[Variable] = field(default_factory=list)
    """The rows that are carried from step to step."""
    writes: dict[int, Variable] = field(default_factory=dict)
    """The new rows, by their distance from ``t``."""
    has_rows: bool = True
    """Otherwise it is its last value alone, as a random generator is."""

    @property
    def next_window(self) -> list[Variable]:
        return [self.writes[k] if k in self.writes else self.window[k] for k in range(1, len(self.window) + 1)]


class Body:
    """A scan's step, in terms of what is carried, what is given for each step, and what is fixed."""

    def __init__(self, op: Scan):
        info, inner = op.info, iter(op.inner_inputs)
        # For each sequence: the input of the scan that holds it, and its first row there.
        self.sequences = {next(inner): (1 + i, 0) for i in range(info.n_seqs)}
        taps = [[(tap - min(own), next(inner)) for tap in own] for own in info.tap_array]
        untraced = [next(inner) for _ in range(info.n_untraced_sit_sot)]
        first_fixed = 1 + info.n_seqs + len(taps) + len(untraced) + info.n_nit_sot
        self.fixed = {variable: first_fixed + i for i, variable in enumerate(inner)}
        rows = [dict(reversed(own)) for own in taps]
        repeated = {variable: row[k] for own, row in zip(taps, rows, strict=True) for k, variable in own}
        results = iter(_in_pairs(op.inner_outputs, repeated, self.fixed, self.sequences))

        self.outputs: list[Output] = []
        written = [*info.mit_mot_out_slices, *[(0,)] * (info.n_mit_sot + info.n_sit_sot)]
        for start, (row, read, wrote) in enumerate(zip(rows, info.tap_array, written, strict=True), 1 + info.n_seqs):
            writes = {tap - min(read): next(results) for tap in wrote}
            reach, kind = max(*row, *writes), row[0].type
            if reach in row or reach not in writes:  # a gradient's scan reads a row before any step has written it
                self.sequences[row.setdefault(reach, kind())] = start, reach
                writes.setdefault(reach, row[reach])
            self.outputs.append(Output(start, [row[k] if k in row else kind() for k in range(reach)], writes))
        self.outputs += [Output(None, [], {0: next(results)}) for _ in range(info.n_nit_sot)]
        for start, variable in enumerate(untraced, 1 + info.n_seqs + len(taps)):
            self.outputs.append(Output(start, [variable], {1: next(results)}, has_rows=False))
        self.stop = list(results)  # the condition of a while loop

    def sources(self, results: Iterable[Variable]) -> set[int]:
        """The inputs of the scan on which these results depend, through any number of steps."""
        owners = {variable: output for output in self.outputs for variable in output.window}

        def parents(variable: Variable) -> Iterable[Variable]:
            return owners[variable].writes.values() if variable in owners else _inputs_of(variable)

        positions = {x: at for x, (at, _) in self.sequences.items()} | self.fixed
        positions |= {x: output.start for x, output in owners.items() if output.start is not None}
        return {positions[variable] for variable in walk(results, parents) if variable in positions}


def _inputs_of(variable: Variable) -> list[Variable]:
    return variable.owner.inputs if variable.owner else []


def _in_pairs(
    outputs: Sequence[Variable], same: dict[Variable, Variable], fixed: Iterable[Variable], given: Iterable[Variable]
) -> list[Variable]:
    """The same graph, with each cast and each pair of a long sum or product as an operation of its own.

    Those that are known soonest are paired first, so that they can leave the loop.
    """
    copies, stages = dict(same), dict.fromkeys(fixed, 0) | dict.fromkeys(given, 1)

    def stage(x: Variable) -> int:
        return stages.get(x, 0 if isinstance(x, Constant) else 2)

    def applied(node: Apply) -> list[Variable]:
        stages.update(dict.fromkeys(node.outputs, max(map(stage, node.inputs), default=0)))
        return node.outputs

    for node in toposort(outputs):
        op, inputs = node.op, [copies.get(x, x) for x in node.inputs]
        is_arithmetic = isinstance(op, Elemwise) and isinstance(op.scalar_op, ps.Add | ps.Sub | ps.Mul | ps.TrueDiv)
        if is_arithmetic and node.outputs[0].dtype == "float64":
            inputs = [x if x.dtype == "float64" else applied(x.astype("float64").owner)[0] for x in inputs]
            if len(inputs) > 2:
                *others, last = sorted(inputs, key=lambda x: (stage(x), -sum(x.type.broadcastable)))
                inputs = [reduce(lambda a, b, op=op: applied(op.make_node(a, b))[0], others), last]  # type: ignore[misc]
        elif _is_square(node):
            op, inputs = Elemwise(ps.sqr), inputs[:1]
        copies.update(zip(node.outputs, applied(Apply(op, inputs, [y.type() for y in node.outputs])), strict=True))
    return [copies.get(y, y) for y in outputs]


def _is_square(node: Apply) -> bool:
    if not (isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, ps.Pow)):
        return False
    return node.inputs[0].dtype == "float64" and is_literal(node.inputs[1], 2)


def _known_ahead(
    results: Sequence[Variable], sequences: Iterable[Variable], fixed: Iterable[Variable]
) -> list[Variable]:
    """The last values on the way to ``results`` that need no earlier step, and can be had for all steps at once."""
    ahead, still = set(sequences), set(fixed)
    found = list(results)
    for node in toposort(results):
        moving = [x for x in node.inputs if x not in still and not isinstance(x, Constant)]
        is_plain = isinstance(node.op, Elemwise | CAReduce) and has_own_rule(scalar_part(node.op))
        is_view = isinstance(node.op, DimShuffle | Subtensor) and moving == node.inputs[:1]
        if not moving:
            still.update(node.outputs)
        elif (is_plain or is_view) and ahead.issuperset(moving):
            ahead.update(node.outputs)
        else:
            found += moving
    return [x for x in dict.fromkeys(found) if x in ahead]


class Loop(Repeating):
    """The kernel of a scan, which computes as much of each output as ``needs`` asks."""

    def __init__(self, node: Apply, body: Body, needs: Sequence[Need]):
        self._node, self._body = node, body
        # The shape of an output that does not recur is known only by computing it.
        self._stored = {
            j: output
            for j, (output, need) in enumerate(zip(body.outputs, needs, strict=True))
            if output.has_rows and need > (Need.LAST_ROW if output.window else Need.NOTHING)
        }
        wanted = [output for j, output in enumerate(body.outputs) if j in self._stored or needs[j] >= Need.LAST_ROW]
        self._used = body.sources([*body.stop, *[y for output in wanted for y in output.writes.values()]])
        self._used |= {output.start for output in wanted if output.start is not None}
        self._carried = [output for output in body.outputs if output.window and output.start in self._used]
        self._sources = {j: body.sources([*x.window, *x.writes.values()]) for j, x in self._stored.items()}

    def giving(self, needs: Sequence[Need]) -> tuple["Loop", list[Need]]:
        loop = Loop(self._node, self._body, needs)
        return loop, [Need.ALL if i in {0, *loop._used} else Need.SHAPE for i in range(len(self._node.inputs))]

    @cached_property
    def _parts(self) -> tuple[Program, LoopWriter]:
        """What is worked out ahead of the steps, and the steps themselves."""
        body = self._body
        following = [y for output in self._carried for y in output.next_window]
        stores = [(j, k, y) for j, output in self._stored.items() for k, y in output.writes.items()]
        results = [*following, *[y for *_, y in stores], *body.stop]
        if body.stop:  # the steps that it never takes may have no meaning
            given = [x for x in ancestors(results) if x in body.sequences]
        else:
            given = _known_ahead(results, body.sequences, body.fixed)
        whole = {x: TensorType(x.type.dtype, (None, *x.type.shape))() for x in body.sequences}
        ahead = Program([*whole.values()], [*body.fixed], vectorize_graph(given, whole) if given else [])
        step = Program([*given, *[x for output in self._carried for x in output.window]], [*body.fixed], results)
        return ahead, LoopWriter(step, len(given), len(following), [(j, k) for j, k, _ in stores])

    def _begin(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """The fixed registers of both parts, and what the first step starts from."""
        (ahead, writer), fixed = self._parts, [inputs[i] for i in self._body.fixed.values()]
        starts = [(inputs[x.start or 0], x) for x in self._carried]
        carried = [row for start, x in starts for row in (start[: len(x.window)] if x.has_rows else [start])]
        return ahead.bind(fixed), writer.step.bind(fixed), carried

    def _rows(self, inputs: Sequence[Any], first: int, last: int) -> list[Array]:
        return [inputs[i][first + offset : last + offset] for i, offset in self._body.sequences.values()]

    def first_step(self, *inputs: Any) -> tuple[int, Trace, Trace, set[int]]:
        (ahead, writer), (early, bound, carried) = self._parts, self._begin(inputs)
        if not (steps := int(inputs[0].max())):
            return 0, [], [], set()
        rows = self._rows(inputs, 0, 1)
        given = ahead.run(early, rows)
        inside = [*writer.step.trace(bound, [*[x[0] for x in given], *carried], is_lean=True)]
        return steps, [*ahead.trace(early, rows, is_lean=True)], inside, writer.in_place(given, bound)

    def __call__(self, *inputs: Any) -> Any:
        steps = int(same_for_all(inputs[0]))
        if any(len(rows) < steps for rows in self._rows(inputs, 0, steps)):
            raise ValueError(f"a scan of {steps} steps is given a shorter sequence")
        outputs = self._run(steps, inputs) if steps else self._after_no_step(inputs)
        return outputs if len(outputs) > 1 else outputs[0]

    def _run(self, steps: int, inputs: Sequence[Any]) -> list[Any]:
        (ahead, writer), (early, bound, carried) = self._parts, self._begin(inputs)
        histories: dict[int, Array] = {}

        def history(j: int, row: Array) -> Array:
            if j not in histories:
                output, width = self._stored[j], max((_width(inputs[i]) for i in self._sources[j]), default=1)
                start = row[None][:0] if output.start is None else inputs[output.start]
                histories[j] = rows = empty((*row.shape[:-1], width), row.dtype, (max(len(start), steps),))
                reach = len(output.window)
                rows[:reach], rows[reach + steps :] = start[:reach], start[reach + steps :]
            return histories[j]

        taken, count, has_stopped = 0, FIRST_CHUNK, False
        while taken < steps and not has_stopped:
            rows = self._rows(inputs, taken, last := min(taken + count, steps))
            given = ahead.run(early, rows)
            taken, has_stopped, carried = writer.run(taken, last, given, carried, bound, history)
            count = max(CHUNK // max((x[0].size for x in given), default=1), FIRST_CHUNK) if ahead.steps else steps

        last_rows = iter(carried)
        ends = {x.start: [next(last_rows) for _ in x.window][-1] for x in self._carried}

        def result(j: int, output: Output) -> Any:
            if j in histories:
                return histories[j][: len(histories[j]) - (steps - taken)]
            if output.start is None:
                return None
            start = inputs[output.start]
            if not output.has_rows:
                return ends.get(output.start, start)
            # Of these rows only the number and the last are read, so one stands for all.
            is_last_written = output.start in ends and len(start) == steps + len(output.window)
            end = ends[output.start] if is_last_written else start[taken - steps - 1]
            return np.broadcast_to(end, (len(start) - (steps - taken), *end.shape))

        return [result(j, output) for j, output in enumerate(self._body.outputs)]

    def _after_no_step(self, inputs: Sequence[Any]) -> list[Any]:
        """An output that does not recur has no rows. A step on zeros shows what shape they would have."""
        blanks = list(inputs)
        lengths = {x.start: len(x.window) + 1 for x in self._body.outputs if x.start is not None and x.has_rows}
        for i, length in ({i: 1 for i, _ in self._body.sequences.values()} | lengths).items():
            blanks[i] = np.zeros((length, *inputs[i].shape[1:]), inputs[i].dtype)
        try:
            shown = self._run(1, blanks)
        except (ValueError, IndexError):  # zeros are not valid for it, so do as PyTensor does
            shown = [
                np.zeros((0,) * y.ndim + (1,), widest(y.dtype)) if x.start is None else None
                for x, y in zip(self._body.outputs, self._node.outputs, strict=True)
            ]
        pairs = zip(self._body.outputs, shown, strict=True)
        return [inputs[x.start] if x.start is not None else y if y is None else y[:0] for x, y in pairs]


def _width(value: Any) -> int:
    return value.count if isinstance(value, Stream) else value.shape[-1] if isinstance(value, np.ndarray) else 1


@rule.register
def _scan(op: Scan, node: Apply) -> Kernel:
    return Loop(node, Body(op), [Need.ALL] * len(node.outputs))
