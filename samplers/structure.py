"""Split a PyTensor graph into its structure and its numbers.

Users bake their data into the graph, so every subject brings a new one. Once its constants are
lifted out as inputs and its lengths are forgotten, what remains is the same for all of them, and
work done on it is done once.
"""

import hashlib
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import toposort
from pytensor.graph.type import HasShape
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.symbolic import SymbolicOp
from pytensor.tensor.type import TensorType
from scipy import sparse

from bayesmodels.samplers.results import Array

# Small integers and short axes stay in the structure: they count axes, arms or states, and the
# rewrites that keep a density stable look for literals, as in `1 - p` and `x ** 2`.
SMALL = 8
LITERALS = frozenset({-np.inf, -1, -0.5, 0, 0.5, 1, 2, np.inf})
LIBRARIES = ("pytensor.", "pymc.", "bayesmodels.")


def digest(parts: Iterable[Any]) -> str:
    """A short name for a sequence of texts and arrays that is the same in every process."""
    total = hashlib.blake2b(digest_size=16)
    for part in parts:
        if sparse.issparse(part):
            part = digest([str(part.shape), *sparse.find(part)])
        if isinstance(part, np.ndarray | np.generic):
            total.update(f"{part.dtype}{part.shape}".encode() + part.tobytes())
        else:
            total.update(f"{part};".encode())
    return total.hexdigest()


@dataclass
class Structure:
    """A graph without its numbers. Graphs with equal ``key`` differ in ``numbers`` alone."""

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    nodes: list[Apply] = field(default_factory=list)
    lifted: list[Variable] = field(default_factory=list)
    loops: dict[Apply, "Structure"] = field(default_factory=dict)
    opaque: list[Op] = field(default_factory=list)
    """Operations that run the user's own Python, which the digest cannot see into."""
    digest: str = ""

    @property
    def key(self) -> tuple[Any, ...]:
        return self.digest, *self.opaque

    @property
    def numbers(self) -> list[Array]:
        own = [np.array(value_of(variable)) for variable in self.lifted]
        return own + [number for loop in self.loops.values() for number in loop.numbers]

    def rebuild(self) -> tuple[list[Variable], list[Variable], list[Variable]]:
        """A general copy of the graph: its inputs, a slot for each of ``numbers``, and its outputs."""
        copies = {old: _general(old.type)(name=old.name) for old in [*self.inputs, *self.lifted]}
        slots = [copies[old] for old in self.lifted]
        for node in self.nodes:
            op, inputs = node.op, [copies.get(old, old) for old in node.inputs]
            if node in self.loops:
                inner_inputs, inner_slots, inner_outputs = self.loops[node].rebuild()
                info = replace(op.info, n_non_seqs=op.info.n_non_seqs + len(inner_slots))
                op = Scan([*inner_inputs, *inner_slots], inner_outputs, info, truncate_gradient=op.truncate_gradient)
                outer_slots = [slot.type() for slot in inner_slots]
                inputs += outer_slots
                slots += outer_slots
            elif isinstance(op, SymbolicOp):  # its inner graph is made for the types it is called on
                op = op(*inputs, return_list=True)[0].owner.op
            outputs = [_general(old.type)(name=old.name) for old in node.outputs]
            copies.update(zip(node.outputs, Apply(op, inputs, outputs).outputs, strict=True))
        return [copies[old] for old in self.inputs], slots, [copies.get(old, old) for old in self.outputs]


def structure_of(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    *,
    data: Collection[Variable] = (),
    verbatim: Sequence[Variable] = (),
) -> Structure:
    """Find the structure of a graph.

    Constants in ``data`` are lifted however plain they look. ``verbatim`` holds further outputs that
    belong to the structure, numbers and all.
    """
    structure = Structure(inputs, outputs)
    names: dict[Variable, int] = {variable: i for i, variable in enumerate(inputs)}
    parts: list[Any] = [_describe_type(variable.type, general=True) for variable in inputs]

    def name(variable: Variable, general: bool) -> int:
        if variable not in names:
            names[variable] = len(names)
            if general and _is_number(variable, data):
                structure.lifted.append(variable)
            elif isinstance(variable, Constant | SharedVariable) and not isinstance(variable.type, RandomType):
                parts.append(value_of(variable))
            parts.append(_describe_type(variable.type, general))
        return names[variable]

    for ends, general in ((outputs, True), (verbatim, False)):
        for node in toposort(ends, blockers=list(names)):
            arguments = [name(variable, general) for variable in node.inputs]
            if general:
                structure.nodes.append(node)
            if general and isinstance(node.op, Scan):
                loop = structure.loops[node] = structure_of(node.op.inner_inputs, node.op.inner_outputs)
                structure.opaque += loop.opaque
                parts.append(f"{loop.digest}{node.op.info}{node.op.truncate_gradient}")
            else:
                parts.append(_describe(node.op, structure.opaque))
            parts.append(arguments)
            for variable in node.outputs:
                name(variable, general)
        parts.append([name(variable, general) for variable in ends])
    structure.digest = digest(parts)
    return structure


def value_of(variable: Variable) -> Any:
    return variable.data if isinstance(variable, Constant) else variable.get_value(borrow=True)


def _is_number(variable: Variable, data: Collection[Variable]) -> bool:
    if not isinstance(variable, Constant | SharedVariable) or not isinstance(variable.type, HasShape):
        return False
    if sparse.issparse(value_of(variable)):
        return False
    if isinstance(variable, SharedVariable) or variable in data or variable.data.size > SMALL:
        return True
    values = variable.data.ravel().tolist()
    return not all(value in LITERALS or (isinstance(value, int) and abs(value) <= SMALL) for value in values)


def _short_axes(shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
    return tuple(length if length is not None and length <= SMALL else None for length in shape)


def _general(kind: Any) -> Any:
    return kind.clone(shape=_short_axes(kind.shape)) if type(kind) is TensorType else kind


def _describe_type(kind: Any, general: bool) -> str:
    if type(kind) is TensorType:
        return f"{kind.dtype}{_short_axes(kind.shape) if general else kind.shape}"
    return str(kind)


def runs_users_python(op: Op) -> bool:
    """Whether an operation is the user's own class, a class made on the fly, or a wrapper round their function."""
    kind = type(op)
    is_declared = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    is_wrapper = kind.__name__ in ("FromFunctionOp", "DifferentialEquation")
    return is_wrapper or not (is_declared and kind.__module__.startswith(LIBRARIES))


def _describe(op: Any, opaque: list[Op]) -> str:
    """Everything that decides what an operation computes."""
    if not isinstance(op, Op):
        return digest([op]) if isinstance(op, np.ndarray) else repr(op)
    kind = type(op)
    text = f"{kind.__module__}.{kind.__name__}"
    if runs_users_python(op):
        opaque.append(op)
    text += str([_describe(getattr(op, name), opaque) for name in getattr(op, "__props__", ())])
    if isinstance(op, HasInnerGraph) and not isinstance(op, SymbolicOp):
        inner = structure_of(op.inner_inputs, [], verbatim=op.inner_outputs)
        opaque += inner.opaque
        return f"{text}{inner.digest}{[v.type for v in op.inner_inputs]}{getattr(op, 'info', '')}"
    return text + str(op)
