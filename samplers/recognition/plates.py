"""Find each subject's own values in a hierarchical model: all that the likelihood knows of the population.

In a centred model they are the effects themselves. In ``mean + spread * z`` they are that sum, the last step of the
graph at which a hyperparameter comes in.
"""

from dataclasses import dataclass

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort, walk

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.blueprint import Blueprint, Names, per_structure
from bayesmodels.samplers.engine.distributions import values_used
from bayesmodels.samplers.engine.function import Function
from bayesmodels.samplers.recognition.dependence import scopes
from bayesmodels.samplers.recognition.effects import Effects, is_quadratic, probes


@dataclass(frozen=True)
class OwnValues:
    density: Density
    function: Function
    cells: Array
    """Where each subject's values lie in the function's flattened outputs."""

    def at(self, points: Array) -> Array:
        outputs = self.density.call(self.function, points)
        return np.hstack([x.reshape(len(points), -1) for x in outputs])[:, self.cells.ravel()]


def own_values(density: Density, effects: Effects, point: Array) -> OwnValues | None:
    """None unless the groups are of one size, have a normal prior, and each has as many own values as effects."""
    sizes, names = np.bincount(effects.groups), effects.names
    if (
        np.ptp(sizes)
        or len(effects.columns) < len(density.columns(*names))
        or not is_quadratic(density, names, density.prior, probes(density))
    ):
        return None
    function = _cut(density.blueprint, names, density.likelihood)
    links = scopes(density, names, point, function=function)
    group_of = np.empty(density.size, int)
    group_of[effects.columns] = effects.groups
    rows, columns = links.nonzero()
    owners = np.unique(np.column_stack([rows, group_of[density.columns(*names)[columns]]]), axis=0)
    if not (len(owners) == links.shape[0] == sizes.sum() and np.array_equal(np.bincount(owners[:, 1]), sizes)):
        return None
    return OwnValues(density, function, owners[np.argsort(owners[:, 1], kind="stable"), 0].reshape(len(sizes), -1))


@per_structure
def _cut(blueprint: Blueprint, effects: Names, likelihood: Names) -> Function:
    """Walk back from the likelihood, as far as an effect or a step that takes in a hyperparameter."""
    values = dict(zip(blueprint.names, blueprint.values, strict=False))
    of_effects = {values[name] for name in effects}
    of_others, terms = set(blueprint.values) - of_effects, [blueprint.terms[name] for name in likelihood]
    ends = set(of_effects)
    for output in (y for node in toposort(terms) for y in node.outputs):
        used = set(values_used(output))
        if used & of_effects:
            of_effects.add(output)
            ends.update([output] if used & of_others else [])
        elif used & of_others:
            of_others.add(output)

    def inputs(variable: Variable) -> list[Variable]:
        return [] if variable in ends else [x for x in values_used(variable) if x in of_effects]

    return blueprint.make(blueprint.arguments, [x for x in walk(terms, inputs) if x in ends])
