"""Find, in a likelihood term, the linear projection of the parameters that each of its elements sees."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor.math import Sum, neg
from pytensor.tensor.shape import Shape, Shape_i

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.starts import near_initial_point


@dataclass(frozen=True)
class Projected:
    """A term whose i-th element depends on the parameters x through ``design[i] @ x + offset[i]`` alone."""

    design: Array
    offset: Array
    log_terms: Callable[[Array], Array]
    """From rows of projections to rows of elements. Elements with one projection must be given one value."""


def projected(density: Density, term: str, rng: np.random.Generator) -> Projected | None:
    """The term seen through the last linear step that lines up with its elements, if there is one."""
    output, start = _unsummed(density.blueprint.terms[term]), near_initial_point(density, 1, rng)
    line = np.vstack([start + np.arange(3)[:, None] * rng.normal(size=density.size) * size for size in (1, 100)])
    gates = reversed(_gates(density.blueprint.values, output))
    return next(filter(None, (_through(gate, output, density, line, rng) for gate in gates)), None)


def _through(
    gate: Variable, output: Variable, density: Density, line: Array, rng: np.random.Generator
) -> Projected | None:
    blueprint, start = density.blueprint, line[:1]
    function = blueprint.make(blueprint.arguments, [gate]).bind(*density.numbers)
    (values,) = function(*density.split(line))
    triples = values.reshape(2, 3, -1).astype(float)
    with np.errstate(invalid="ignore"):
        is_straight = (np.abs(np.diff(triples, 2, axis=1)) <= 1e-10 * np.abs(triples).max(1, keepdims=True)).all()
        if not is_straight or not np.ptp(triples, axis=1).any():
            return None
    stand_in, shape = gate.type(), values.shape[1:]
    from_gate = graph_replace(output, {gate: stand_in})
    after = blueprint.make([stand_in, *blueprint.arguments], [from_gate]).bind(*density.numbers)

    def elements(gates: Array) -> Array:
        return after(gates.reshape(-1, *shape), *density.split(start.repeat(len(gates), 0)))[0]

    # The gate must line up with the term, and changing some of it must leave the other elements as they were.
    here = values[0].ravel()
    before, halves = elements(here[None]), rng.random((8, len(here))) < 0.5
    if len(here) not in (1, before.size):
        return None
    source = np.arange(before.size) % len(here)
    changed = ~np.isclose(elements(here + halves).reshape(8, -1), before.ravel(), rtol=1e-13, atol=0)
    if (changed & ~halves[:, source]).any():
        return None
    corners = np.vstack([np.zeros(density.size), np.eye(density.size)])
    offset, *columns = function(*density.split(corners))[0].reshape(len(corners), -1)
    design = (np.array(columns) - offset).T[source]
    return Projected(design, offset[source], lambda rows: elements(rows[:, : len(here)]).reshape(len(rows), -1))


def _unsummed(term: Variable) -> Variable:
    """The elements of a Potential that was written as a sum, or as minus one."""
    if term.owner and isinstance(term.owner.op, Sum):
        return _unsummed(term.owner.inputs[0])
    return -_unsummed(term.owner.inputs[0]) if term.owner and term.owner.op == neg else term


def _gates(values: list[Variable], output: Variable) -> list[Variable]:
    """The variables through which every path from the parameters to the output passes, in order."""
    varying, nodes = set(values), []
    for node in toposort([output]):
        if not varying.isdisjoint(node.inputs) and not isinstance(node.op, Shape | Shape_i):
            varying.update(node.outputs)
            nodes.append(node)
    uses = Counter(x for node in nodes for x in node.inputs if x in varying)
    live = {x for x in values if uses[x]}
    gates = list(live) if len(live) == 1 else []
    for node in nodes:
        uses.subtract(node.inputs)
        live = {x for x in (*live, *node.outputs) if uses[x] > 0}
        gates += live if len(live) == 1 else []
    return list(dict.fromkeys(gates))
