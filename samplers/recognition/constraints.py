"""Whether the Potentials that rule values out leave one convex region, as ``a < b`` and ``b < c`` do.

"Rising or falling" leaves two, and looks the same from inside either. Only the graph can tell them apart.
"""

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Reshape

from bayesmodels.samplers.engine.description import scalar_part

MOVING = (DimShuffle, Reshape, TypeCastingOp, subtensor.Subtensor, subtensor.AdvancedSubtensor)  # their first input
JOINING = (basic.Join, basic.MakeVector)


def are_convex(model: pm.Model, potentials: list[Variable]) -> bool:
    return all(_Reader(model).allows_convex_region(potential) for potential in potentials)


class _Reader:
    def __init__(self, model: pm.Model):
        self.free = set(model.free_RVs)

    def _varying(self, variable: Variable) -> list[Variable]:
        inputs = variable.owner.inputs if variable.owner and variable not in self.free else []
        return [x for x in inputs if self.free.intersection(ancestors([x]))]

    def _only_moves(self, variable: Variable) -> bool:
        op = variable.owner.op
        is_moving = isinstance(op, MOVING) and self._varying(variable) == variable.owner.inputs[:1]
        return is_moving or isinstance(op, JOINING) or isinstance(scalar_part(op), ps.Cast | ps.Identity)

    def allows_convex_region(self, term: Variable) -> bool:
        """Whether a term is finite just where some comparisons all hold."""
        if not (inputs := self._varying(term)):
            return True
        op = scalar_part(term.owner.op)
        if isinstance(op, ps.Switch):
            condition, *branches = term.owner.inputs
            is_ruled_out = [any(_is_infinite(x) for x in ancestors([branch])) for branch in branches]
            return inputs == [condition] and self._is_convex(condition, holds=is_ruled_out[1])
        if isinstance(op, ps.Log):
            return self._is_convex(inputs[0], holds=True)
        return (isinstance(op, ps.Add) or self._only_moves(term)) and all(map(self.allows_convex_region, inputs))

    def _is_convex(self, condition: Variable, holds: bool) -> bool:
        """Whether the region is convex in which all of a condition's elements hold, or else all fail."""
        if not (inputs := self._varying(condition)):
            return condition not in self.free
        op = scalar_part(condition.owner.op)
        if isinstance(op, ps.GT | ps.GE | ps.LT | ps.LE):
            sign = 1 if isinstance(op, ps.LT | ps.LE) == holds else -1
            return self._curves(condition.owner.inputs[0], sign) and self._curves(condition.owner.inputs[1], -sign)
        if isinstance(op, ps.Invert):
            return self._is_convex(inputs[0], not holds)
        is_joint = isinstance(op, ps.AND | ps.Mul if holds else ps.OR)
        return (is_joint or self._only_moves(condition)) and all(self._is_convex(x, holds) for x in inputs)

    def _curves(self, variable: Variable, sign: int) -> bool:
        """Whether ``sign`` times an expression is convex in the free variables."""
        if not (inputs := self._varying(variable)):
            return True
        op = scalar_part(variable.owner.op)
        if isinstance(op, ps.Sub):
            return self._curves(variable.owner.inputs[0], sign) and self._curves(variable.owner.inputs[1], -sign)
        if isinstance(op, ps.Neg) or (isinstance(op, ps.Mul) and len(inputs) == 1 < len(variable.owner.inputs)):
            return self._curves(inputs[0], 1) and self._curves(inputs[0], -1)
        keeps = isinstance(op, ps.Add | (ps.Maximum if sign > 0 else ps.Minimum)) or self._only_moves(variable)
        return keeps and all(self._curves(x, sign) for x in inputs)


def _is_infinite(variable: Variable) -> bool:
    return isinstance(variable, Constant) and bool(np.any(variable.data == -np.inf))
