"""Write the steps of a scan as the source of one Python loop, whose registers are local variables.

For the learner ``q[a].inc(rate * (r - q[a]))``, whose history nothing reads, the loop is::

    for t, i0, s1 in zip(range(first, last), given[0].ravel().tolist(), nditer(given[1], order="C")):
        r5 = r2[i0]
        r6 = kernel1(s1, r5)
        r7 = kernel2(r4, r6)
        r8 = r2 if r2.shape[-1] >= r7.shape[-1] else copied(r2, r7.shape[-1])
        part = r8[i0]; add(part, r7, part)
        r2, = r8,

Register 5 is ``r5`` as an array. One that holds a single number for all points is also ``i5``, a Python index, and
``s5``, an array with no axes, which NumPy broadcasts in half the time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.tensor.subtensor import IncSubtensor, Subtensor

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.batching import Kernel, Ragged, copied
from bayesmodels.samplers.engine.interpreter import Program, Step

SOURCE = """
def loop(first, last, given, carried, bound, history):
    [{carried}] = carried
    {prologue}
    for t, {names} in zip(range(first, last), {rows}):
        {body}
        [{carried}] = [{following}]
        if stop:
            break
    return t + 1, stop, [{carried}]
"""
FORMS = {"r": "{}", "s": "{}.reshape(())", "i": "{}.item()"}
FORMS_OF_ROWS = {"r": "{}", "s": "nditer({}, order='C')", "i": "{}.ravel().tolist()"}


class LoopWriter:
    """Runs ``step`` many times. Its first inputs are ``given`` for each step, and the others are ``carried``.

    Its outputs are what is carried next, then the rows to store, and last any condition to stop on. Each of
    ``stores`` names a history, and the row's distance from the step's number.
    """

    def __init__(self, step: Program, given: int, carried: int, stores: Sequence[tuple[int, int]]):
        self.step, self._given, self._carried = step, range(given), range(given, given + carried)
        self._following, self._stop = step.outputs[:carried], step.outputs[carried + len(stores) :]
        self._stores = list(zip(stores, step.outputs[carried:], strict=False))
        self._order = _updates_last(step.steps)
        inside = {*self._given, *self._carried, *[i for each in step.steps for i in each.writes]}
        self._fixed = sorted({*step.outputs, *[i for each in step.steps for i in each.reads]} - inside)
        self._loops: dict[frozenset[int], Kernel] = {}

    def run(
        self, first: int, last: int, given: list[Array], carried: list[Any], bound: list[Any], history: Kernel
    ) -> tuple[int, bool, list[Any]]:
        """Take these steps. Returns the number of the next, whether the loop has stopped, and what is carried."""
        single = self._single(given, bound)
        if single not in self._loops:
            self._loops[single] = self._write(single)
        return self._loops[single](first, last, given, carried, bound, history)

    def in_place(self, given: list[Array], bound: list[Any]) -> set[int]:
        """The registers whose values are written over their table."""
        return self._ownership(self._single(given, bound))[1]

    def _single(self, given: list[Array], bound: list[Any]) -> frozenset[int]:
        """The registers that are known to hold one number, the same for all points."""
        fixed = [i for i in self._fixed if isinstance(bound[i], np.ndarray) and bound[i].size == 1]
        return frozenset([*fixed, *[i for i in self._given if given[i].size == len(given[i])]])

    def _write(self, single: frozenset[int]) -> Kernel:
        used: dict[tuple[str, int], None] = {}

        def name(i: int, form: str = "r") -> str:
            used[form, i] = None
            return f"{form}{i}"

        def store(made: Sequence[int]) -> list[str]:
            """A row is copied out as soon as it exists, since it may be a view of a table."""
            lines = []
            for (j, distance), i in self._stores:
                if i in made:
                    lines += [f"if t == first: h{j} = history({j}, {name(i)})", f"h{j}[t + {distance}] = r{i}"]
            return lines

        owned, in_place = self._ownership(single)
        body = store([*self._given, *self._carried, *self._fixed])
        for number, step in enumerate(self._order):
            body += [*_lines(step, f"kernel{number}", single, in_place, name), *store(step.writes)]
        body += [f"stop = all_or_none({name(i)})" for i in self._stop]
        following = ", ".join(map(name, self._following))

        prologue = ["stop = False", *[f"r{i} = copied(r{i}, r{i}.shape[-1])" for i in owned]]
        prologue += [f"{form}{i} = {FORMS[form].format(f'bound[{i}]')}" for form, i in used if i in self._fixed]
        rows = {f"{form}{i}": FORMS_OF_ROWS[form].format(f"given[{i}]") for form, i in used if i in self._given}
        source = SOURCE.format(
            carried=", ".join(map(name, self._carried)),
            following=following,
            prologue="\n    ".join(prologue),
            names=", ".join(rows),
            rows=", ".join(rows.values()),
            body="\n        ".join(body),
        )
        scope: dict[str, Any] = {f"kernel{number}": step.lean for number, step in enumerate(self._order)}
        scope |= {"add": np.add, "copied": copied, "nditer": np.nditer, "all_or_none": _all_or_none}
        exec(compile(source, "<the steps of a scan>", "exec"), scope)
        return scope["loop"]

    def _ownership(self, single: frozenset[int]) -> tuple[list[int], set[int]]:
        """The carried tables that the loop must copy before it starts, and the updates that may then be in place.

        An array is overwritten only if the loop made it, and neither it nor any view of it is read afterwards.
        A result is taken for a view of all its inputs, unless it is known to be new.
        """
        updates = [step for step in self._order if _is_plain(step, IncSubtensor, single)]
        new = {step.writes[0] for step in self._order if isinstance(step.lean, np.ufunc) or step in updates}
        behind = {i: {i} for i in [*self._given, *self._carried, *self._fixed, *new]}  # whose memory each may share
        for step in self._order:
            for i in set(step.writes) - new:
                behind[i] = set().union(*[behind[source] for source in step.reads])
        ours = new | {
            i
            for i, following in zip(self._carried, self._following, strict=True)
            if following in new and sum(following in behind[other] for other in self._following) == 1
        }
        read_later, in_place = set().union(*[behind[i] for i in [*self._following, *self._stop]]), {}
        for step in reversed(self._order):
            if step in updates and step.reads[0] in ours - read_later:
                in_place[step.writes[0]] = step.reads[0]
            read_later.update(*[behind[i] for i in step.reads])
        return [i for i in self._carried if i in in_place.values()], set(in_place)


def _updates_last(steps: Sequence[Step]) -> list[Step]:
    """An order in which a table is read before it is updated, wherever the graph allows."""
    depths: dict[int, int] = {}
    for step in steps:
        depth = max(depths.get(i, 0) for i in step.reads) + isinstance(step.node.op, IncSubtensor)
        depths |= dict.fromkeys(step.writes, depth)
    return sorted(steps, key=lambda step: depths[step.writes[0]])


def _indices(step: Step) -> list[int]:
    return step.reads[2 if isinstance(step.node.op, IncSubtensor) else 1 :]


def _is_plain(step: Step, kind: type, single: frozenset[int]) -> bool:
    """Whether a step indexes by integers and slices that all points share."""
    return isinstance(step.node.op, kind) and single.issuperset(_indices(step))


def _index(step: Step, name: Callable[..., str]) -> str:
    def text(entry: slice | int | None) -> str:
        if isinstance(entry, slice):
            return ":".join(map(text, (entry.start, entry.stop, entry.step)))
        return "" if entry is None else name(_indices(step)[entry], "i")

    return ", ".join(map(text, step.node.op.idx_list)) or "..."


def _lines(step: Step, kernel: str, single: frozenset[int], in_place: set[int], name: Callable[..., str]) -> list[str]:
    result = ", ".join(map(name, step.writes))
    if _is_plain(step, Subtensor, single):
        return [f"{result} = {name(step.reads[0])}[{_index(step, name)}]"]
    if _is_plain(step, IncSubtensor, single):
        table, new, part = name(step.reads[0]), name(step.reads[1]), f"{result}[{_index(step, name)}]"
        own = table if step.writes[0] in in_place else f"{table}.copy('K')"
        return [
            f"{result} = {own} if {table}.shape[-1] >= {new}.shape[-1] else copied({table}, {new}.shape[-1])",
            f"{part} = {new}" if step.node.op.set_instead_of_inc else f"part = {part}; add(part, {new}, part)",
        ]
    # One operand at least must keep its axes, or the result would have none.
    takes_numbers = isinstance(step.lean, np.ufunc) and not single.issuperset(step.reads)
    operands = [name(i, "s" if takes_numbers and i in single else "r") for i in step.reads]
    return [f"{result} = {kernel}({', '.join(operands)})"]


def _all_or_none(stop: Array) -> bool:
    if stop.any() != stop.all():
        raise Ragged
    return bool(stop.any())
