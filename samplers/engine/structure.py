"""Split a PyTensor graph into its structure and its numbers.

Users bake their data into the graph, so every subject brings a new one. Once its constants are
lifted out as inputs and its lengths are forgotten, what remains is the same for all of them, and
work done on it is done once.
"""

import secrets
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pymc.model.fgraph import deepcopy_shared_variable
from pytensor.compile.builders import SymbolicOp
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.graph.type import HasShape
from pytensor.scalar import Add, Sub
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import TensorType
from scipy import sparse

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.engine.description import Indescribable, describe, describe_as_it_stands, digest, scalar_part

# Small integers and short axes stay in the structure: they count axes, arms or states, and the
# rewrites that keep a density stable look for literals, as in `1 - p` and `x ** 2`.
SMALL = 8
LITERALS = frozenset({-np.inf, -1, -0.5, 0, 0.5, 1, 2, np.inf})

_DESCRIPTIONS: dict[int, str] = {}  # by identity, since operations that differ can compare equal


@dataclass
class Structure:
    """A graph without its numbers. Graphs of one ``digest`` and nothing ``opaque`` differ in ``numbers`` alone."""

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    nodes: list[Apply] = field(default_factory=list)
    lifted: list[Variable] = field(default_factory=list)
    loops: dict[Apply, "Structure"] = field(default_factory=dict)
    opaque: list[Op] = field(default_factory=list)
    """Operations that cannot be fully described, such as the user's own Python. They are never shared."""
    digest: str = ""

    @property
    def fingerprint(self) -> str:
        """The same, in any process, only for graphs that are known to compute the same."""
        try:
            return digest([self.digest, *self.numbers, describe_as_it_stands(self.opaque)])
        except Indescribable:
            return secrets.token_hex(16)

    @property
    def numbers(self) -> list[Array]:
        own = [np.array(value_of(variable)) for variable in self.lifted]
        return own + [number for loop in self.loops.values() for number in loop.numbers]

    def rebuild(self) -> tuple[list[Variable], list[Variable], list[Variable]]:
        """A general copy of the graph: its inputs, a slot for each of ``numbers``, and its outputs."""
        copies = {old: _general(old.type)(name=old.name) for old in [*self.inputs, *self.lifted]}
        slots = [copies[old] for old in self.lifted]

        def copy_of(old: Variable) -> Variable:
            if old not in copies:
                copies[old] = detached(old)
            return copies[old]

        for node in self.nodes:
            op, inputs = node.op, [*map(copy_of, node.inputs)]
            if node in self.loops:
                inner_inputs, inner_slots, inner_outputs = self.loops[node].rebuild()
                info = replace(op.info, n_non_seqs=op.info.n_non_seqs + len(inner_slots))
                op = Scan([*inner_inputs, *inner_slots], inner_outputs, info)  # whose gradient is never truncated
                outer_slots = [slot.type() for slot in inner_slots]
                inputs += outer_slots
                slots += outer_slots
            elif isinstance(scalar_part(op), Add | Sub):
                # PyTensor simplifies 0 + a + b to a + b, which for Booleans is no longer a count.
                inputs = [x.astype(node.outputs[0].dtype) if x.dtype == "bool" else x for x in inputs]
            elif isinstance(op, SymbolicOp):  # its inner graph is made for the types it is called on
                op = op(*inputs, return_list=True)[0].owner.op
            outputs = [_general(old.type)(name=old.name) for old in node.outputs]
            copies.update(zip(node.outputs, Apply(op, inputs, outputs).outputs, strict=True))
        return [copies[old] for old in self.inputs], slots, [*map(copy_of, self.outputs)]


def structure_of(
    inputs: Sequence[Variable], outputs: Sequence[Variable], *, data: Collection[Variable] = ()
) -> Structure:
    """Find the structure of a graph. Constants in ``data`` are lifted however plain they look."""
    structure = Structure(inputs, outputs, list(toposort(outputs, blockers=inputs)))
    names: dict[Variable, int] = {variable: i for i, variable in enumerate(inputs)}
    parts: list[Any] = [_describe_type(variable.type) for variable in inputs]

    def name(variable: Variable) -> int:
        if variable not in names:
            names[variable] = len(names)
            if _is_number(variable, data):
                structure.lifted.append(variable)
            elif isinstance(variable, Constant | SharedVariable) and not isinstance(variable.type, RandomType):
                parts.append(value_of(variable))
            parts.append(_describe_type(variable.type))
        return names[variable]

    for node in structure.nodes:
        parts.append([*map(name, node.inputs)])
        if type(node.op) is Scan:
            loop = structure.loops[node] = structure_of(node.op.inner_inputs, node.op.inner_outputs)
            structure.opaque += loop.opaque
            parts.append(f"{loop.digest}{node.op.info}")
        elif (description := description_of(node.op)) is not None:
            parts.append(description)
        else:
            structure.opaque.append(node.op)
            parts.append(type(node.op).__name__)
        for variable in node.outputs:
            name(variable)
    parts.append([*map(name, outputs)])
    structure.digest = digest(parts)
    return structure


def description_of(op: Op) -> str | None:
    """Everything that decides what an operation computes, or None if some of that is out of sight."""
    if id(op) not in _DESCRIPTIONS:
        try:
            _DESCRIPTIONS[id(op)] = digest([describe(op)])
        except Indescribable:
            return None
        weakref.finalize(op, _DESCRIPTIONS.pop, id(op)).atexit = False
    return _DESCRIPTIONS[id(op)]


def value_of(variable: Variable) -> Any:
    return variable.data if isinstance(variable, Constant) else variable.get_value(borrow=True)


def detached(root: Variable) -> Variable:
    """A constant or shared variable with a value of its own. PyTensor's hold the user's array, which may change."""
    if isinstance(root, SharedVariable):
        return deepcopy_shared_variable(root)
    if isinstance(root, Constant) and (isinstance(root.data, np.ndarray) or sparse.issparse(root.data)):
        return root.type.make_constant(root.data.copy(), name=root.name)
    return root


def _is_number(variable: Variable, data: Collection[Variable]) -> bool:
    if not isinstance(variable, Constant | SharedVariable) or not isinstance(variable.type, HasShape):
        return False
    if sparse.issparse(value_of(variable)):
        return False
    if isinstance(variable, SharedVariable) or variable in data:
        return True
    if variable.data.size > SMALL:
        return not np.isinf(variable.data).all()  # PyMC leaves out a bound that it can see is infinite
    values = variable.data.ravel().tolist()
    return not all(value in LITERALS or (isinstance(value, int) and abs(value) <= SMALL) for value in values)


def _short_axes(shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
    return tuple(length if length is not None and length <= SMALL else None for length in shape)


def _general(kind: Any) -> Any:
    return kind.clone(shape=_short_axes(kind.shape)) if type(kind) is TensorType else kind


def _describe_type(kind: Any) -> str:
    return f"{kind.dtype}{_short_axes(kind.shape)}" if type(kind) is TensorType else describe(kind)
