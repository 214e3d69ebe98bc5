"""The graphs that all models of one structure share: log density, transforms and prior draws."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from cachetools import LRUCache
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pymc.pytensorf import replace_vars_in_graphs, resolve_shapes
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, walk
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from bayesmodels.samplers.errors import ModelError
from bayesmodels.samplers.function import Function
from bayesmodels.samplers.results import Array
from bayesmodels.samplers.structure import Structure, structure_of

type Names = tuple[str, ...]

_BLUEPRINTS: LRUCache[Any, "Blueprint"] = LRUCache(128)


@dataclass
class Blueprint:
    """A model whose numbers are the ``slots``. Each function is made when it is first needed."""

    free: list[Variable]
    observed: list[Variable]
    potentials: list[Variable]
    values: list[Variable]
    """The free variables on the unconstrained scale."""
    observations: list[Variable]
    transforms: dict[Variable, Any]
    slots: list[Variable]
    names: Names
    memo: dict[Any, Any] = field(default_factory=dict)
    """For whatever else depends on the structure alone."""

    @cached_property
    def rvs_to_values(self) -> dict[Variable, Variable]:
        return dict(zip(self.free + self.observed, self.values + self.observations, strict=True))

    def at_values(self, graphs: Sequence[Variable]) -> list[Variable]:
        return replace_rvs_by_values(graphs, rvs_to_values=self.rvs_to_values, rvs_to_transforms=self.transforms)

    @cached_property
    def terms(self) -> dict[str, Variable]:
        """Each variable's elementwise log density, Jacobian included, and each potential."""
        return self._derive(jacobian=True)

    def _derive(self, jacobian: bool) -> dict[str, Variable]:
        try:
            terms = transformed_conditional_logp(
                self.free + self.observed,
                rvs_to_values=self.rvs_to_values,
                rvs_to_transforms=self.transforms,
                jacobian=jacobian,
            )
        except ValueError as error:
            if "Random variables detected" not in str(error):
                raise
            cure = "A scan's step must be given each variable that it uses in non_sequences."
            raise ModelError(f"PyMC cannot derive this model's density. {error} {cure}") from error
        terms = [*terms, *(self.at_values(self.potentials) if self.potentials else [])]
        for name, term in zip(self.names, terms, strict=True):
            if any(isinstance(variable.type, RandomType) for variable in walk([term], _values_used)):
                raise ModelError(
                    f"The log density of {name!r} is random, as with a Minibatch, a Simulator or a .dist() inside a "
                    "Potential. Give it all the data and an explicit likelihood."
                )
        return dict(zip(self.names, [pt.as_tensor(t, allow_xtensor_conversion=True) for t in terms], strict=True))

    @cached_property
    def parents(self) -> dict[str, set[str]]:
        """The free variables that each term depends on."""
        names = dict(zip(self.values, self.names, strict=False))
        return {name: {names[v] for v in ancestors([term]) if v in names} for name, term in self.terms.items()}

    @cached_property
    def continuous(self) -> list[Variable]:
        return [value for value in self.values if value.dtype.startswith("float")]

    @cached_property
    def arguments(self) -> list[Variable]:
        """The order in which functions take the values: those with derivatives first."""
        return self.continuous + [value for value in self.values if value not in self.continuous]

    def total(self, names: Names, jacobian: bool = True) -> Variable:
        terms = self.terms if jacobian else self._derive(jacobian=False)
        return sum((terms[name].sum() for name in names), pt.zeros((), "float64"))

    def function(self, name: str, *options: Any) -> Function:
        if (name, *options) not in self.memo:
            self.memo[name, *options] = getattr(self, f"_{name}")(*options)
        return self.memo[name, *options]

    def _terms(self, prior: Names, likelihood: Names) -> Function:
        return Function(self.arguments, [self.total(prior), self.total(likelihood)], self.slots)

    def _gradient(self, prior: Names, likelihood: Names, jacobian: bool) -> Function:
        beta, terms = pt.dscalar(), [self.total(prior, jacobian), self.total(likelihood)]
        outputs = [*terms, terms[0] + beta * terms[1]]
        return Function([*self.arguments, beta], outputs, self.slots, gradient=len(self.continuous))

    def _factors(self, names: Names) -> Function:
        return Function(self.arguments, [self.terms[name] for name in names], self.slots)

    def _weighted_gradient(self, names: Names) -> Function:
        return self._pullback([self.terms[name] for name in names])

    def _pullback(self, outputs: list[Variable]) -> Function:
        """The gradient of a weighted sum of outputs. It takes the weights after the values."""
        weights = [pt.tensor(dtype="float64", shape=output.type.shape) for output in outputs]
        total = sum((weight * output).sum() for weight, output in zip(weights, outputs, strict=True))
        return Function([*self.arguments, *weights], [total], self.slots, gradient=len(self.continuous))

    def _location_and_log_scale(self, name: str) -> list[Variable]:
        rv, value = self.free[self.names.index(name)], self.values[self.names.index(name)]
        location, scale = self.at_values(rv.owner.inputs[-2:])
        return [pt.broadcast_to(x.astype("float64"), value.shape) for x in (location, pt.log(scale))]

    def _placement(self, name: str) -> Function:
        return Function(self.arguments, self._location_and_log_scale(name), self.slots)

    def _placement_gradient(self, name: str) -> Function:
        return self._pullback(self._location_and_log_scale(name))

    def _constrain(self) -> Function:
        return Function(self.arguments, self.at_values(self.free), self.slots)

    def _unconstrain(self) -> Function:
        given = {rv: rv.type() for rv in self.free}
        return Function(list(given.values()), self._forward(given), self.slots, random=True)

    def _prior_draws(self) -> Function:
        return Function([], self._forward({}), self.slots, random=True)

    def _shapes(self) -> Function:
        return Function(
            [],
            resolve_shapes([pt.as_tensor(x, allow_xtensor_conversion=True).shape for x in self._forward({})]),
            self.slots,
            random=True,
        )

    def _observations(self) -> Function:
        return Function([], self.observations, self.slots, random=True)

    def _forward(self, given: dict[Variable, Variable]) -> list[Variable]:
        """The free variables on the unconstrained scale. Those below an observed one see its data."""
        graphs = [
            rv if self.transforms[rv] is None else self.transforms[rv].forward(rv, *rv.owner.inputs) for rv in self.free
        ]
        data = {rv: rv.type.filter_variable(x) for rv, x in zip(self.observed, self.observations, strict=True)}
        return replace_vars_in_graphs(graphs, given | data)


def _values_used(variable: Variable) -> Sequence[Variable]:
    return [] if variable.owner is None or isinstance(variable.owner.op, Shape | Shape_i) else variable.owner.inputs


def blueprint_of(model: pm.Model) -> tuple[Blueprint, Structure, list[Array]]:
    """A model's blueprint, its structure, and the numbers that fill the blueprint's slots."""
    rvs = model.free_RVs + model.observed_RVs
    values, observations = ([model.rvs_to_values[rv] for rv in part] for part in (model.free_RVs, model.observed_RVs))
    transforms = [model.rvs_to_transforms[rv] for rv in rvs]
    names = tuple(variable.name for variable in rvs + model.potentials)
    # A transform holds its bounds in a closure, from where they cannot be lifted.
    bounds = [t.backward(model.rvs_to_values[rv], *rv.owner.inputs) for rv, t in zip(rvs, transforms, strict=True) if t]
    structure = structure_of(values, rvs + model.potentials + observations, data=observations, verbatim=bounds)

    def assemble(values: list[Variable], slots: list[Variable], outputs: Sequence[Variable]) -> Blueprint:
        free, seen, end = len(values), len(rvs), len(names)
        parts = (list(part) for part in (outputs[:free], outputs[free:seen], outputs[seen:end]))
        by_rv = dict(zip(outputs, transforms, strict=False))
        return Blueprint(*parts, values, list(outputs[end:]), by_rv, slots, names)  # type: ignore[call-arg, arg-type]

    key = (structure.digest, names, len(values), *[type(transform) for transform in transforms])
    if key not in _BLUEPRINTS and not structure.opaque:
        general = assemble(*structure.rebuild())
        try:
            general.terms  # noqa: B018
            _BLUEPRINTS[key] = general
        except Exception:  # some densities insist on a constant; a fault of the model itself is raised again below
            pass
    if key in _BLUEPRINTS and not structure.opaque:
        return _BLUEPRINTS[key], structure, structure.numbers
    return assemble(values, [], structure.outputs), structure, []
