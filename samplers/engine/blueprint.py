"""The graphs that all models of one structure share: log density, transforms and prior draws."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from cachetools import LRUCache
from pymc.distributions.multivariate import CARRV, ICARRV
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.transforms import Transform
from pymc.logprob.utils import replace_rvs_by_values
from pymc.pytensorf import replace_vars_in_graphs, resolve_shapes
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.sparse import SparseTensorType, dense_from_sparse
from pytensor.tensor.type_other import NoneTypeT

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.engine.description import Indescribable, describe, digest
from bayesmodels.samplers.engine.distributions import aligned_parameters, family, is_random, parameters, positional
from bayesmodels.samplers.engine.function import Function
from bayesmodels.samplers.engine.structure import structure_of

type Names = tuple[str, ...]

_BLUEPRINTS: LRUCache[str, "Blueprint"] = LRUCache(128)
ZERO_EIGENVALUE = 1e-10  # above rounding, and below any other of a graph's Laplacian, which is at least 4 / nodes**2


def per_structure[*Arguments, T](
    compute: Callable[["Blueprint", *Arguments], T],
) -> Callable[["Blueprint", *Arguments], T]:
    """Compute once what depends on a blueprint alone, for all the models that share it."""

    def cached(blueprint: "Blueprint", *arguments: *Arguments) -> T:
        if (compute, *arguments) not in blueprint._results:
            blueprint._results[compute, *arguments] = compute(blueprint, *arguments)
        return blueprint._results[compute, *arguments]

    return cached


@dataclass(eq=False)
class Blueprint:
    """A model whose numbers are the ``slots``. Each function is made when it is first needed."""

    free: list[Variable]
    observed: list[Variable]
    potentials: list[Variable]
    values: list[Variable]
    """The free variables on the unconstrained scale."""
    observations: list[Variable]
    transforms: dict[Variable, Transform | None]
    slots: list[Variable]
    names: Names
    key: str = ""
    """What the models that share it have in common. It is empty if it serves one model alone."""
    is_sure: bool = False
    """Whether its functions are left to PyTensor, because ours did not agree with it."""
    _results: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def rvs_to_values(self) -> dict[Variable, Variable]:
        return dict(zip(self.free + self.observed, self.values + self.observations, strict=True))

    def variable(self, name: str) -> Variable:
        return (self.free + self.observed)[self.names.index(name)]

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
        except (ValueError, NotImplementedError) as error:
            cure = "If it has a scan, give the step each variable that it uses in non_sequences."
            raise ModelError(f"PyMC cannot derive this model's density. {error} {cure}") from error
        terms = [*terms, *(self.at_values(self.potentials) if self.potentials else [])]
        for name, term in zip(self.names, terms, strict=True):
            if is_random([term]):
                raise ModelError(
                    f"The log density of {name!r} is random, as with a Minibatch, a Simulator or a .dist() inside a "
                    "Potential. Give it all the data and an explicit likelihood."
                )
        return self.with_constants(terms)

    def with_constants(self, terms: Sequence[Variable]) -> dict[str, Variable]:
        """PyMC's terms by name, each with the constant that PyMC leaves out of it."""
        named = dict(zip(self.names, map(positional, terms), strict=True))
        return named | {name: named[name] + constant for name, constant in self.constants.items()}

    @cached_property
    def constants(self) -> dict[str, Variable]:
        """What PyMC leaves out of each CAR and ICAR.

        A part that changes with a free variable stays out, since the posterior would no longer be PyMC's.
        """
        fields = (rv for rv in self.free + self.observed if isinstance(family(rv), CARRV | ICARRV))
        parts = {self.names[(self.free + self.observed).index(rv)]: self.at_values([_left_out(rv)])[0] for rv in fields}
        return {name: part for name, part in parts.items() if set(self.values).isdisjoint(ancestors([part]))}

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

    def make(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        *,
        gradient: int | None = None,
        random: bool = False,
    ) -> Function:
        """A function of some of the blueprint's variables, which is bound to a model's numbers."""
        return Function(inputs, outputs, self.slots, gradient=gradient, random=random, sure=self.is_sure)

    @per_structure
    def totals(self, prior: Names, likelihood: Names, jacobian: bool) -> Function:
        return self.make(self.arguments, [self.total(prior, jacobian), self.total(likelihood)])

    @per_structure
    def gradient(self, prior: Names, likelihood: Names, jacobian: bool) -> Function:
        beta, terms = pt.dscalar(), [self.total(prior, jacobian), self.total(likelihood)]
        outputs = [*terms, terms[0] + beta * terms[1]]
        return self.make([*self.arguments, beta], outputs, gradient=len(self.continuous))

    @per_structure
    def factors(self, names: Names) -> Function:
        return self.make(self.arguments, [self.terms[name] for name in names])

    @per_structure
    def weighted_gradient(self, names: Names) -> Function:
        return self._pullback([self.terms[name] for name in names])

    def _pullback(self, outputs: list[Variable]) -> Function:
        """The gradient of a weighted sum of outputs. It takes the weights after the values."""
        weights = [pt.tensor(dtype="float64", shape=output.type.shape) for output in outputs]
        total = sum((weight * output).sum() for weight, output in zip(weights, outputs, strict=True))
        return self.make([*self.arguments, *weights], [total], gradient=len(self.continuous))

    def _location_and_log_scale(self, name: str) -> list[Variable]:
        rv, value = self.variable(name), self.values[self.names.index(name)]
        location, scale = self.at_values(aligned_parameters(rv)[-2:])
        return [pt.broadcast_to(x.astype("float64"), positional(value).shape) for x in (location, pt.log(scale))]

    @per_structure
    def placement(self, name: str) -> Function:
        return self.make(self.arguments, self._location_and_log_scale(name))

    @per_structure
    def placement_gradient(self, name: str) -> Function:
        return self._pullback(self._location_and_log_scale(name))

    @per_structure
    def constrain(self) -> Function:
        return self.make(self.arguments, self.at_values(self.free))

    @per_structure
    def unconstrain(self) -> Function:
        given = {rv: rv.type() for rv in self.free}
        return self.make(list(given.values()), self._forward(given), random=True)

    @per_structure
    def prior_draws(self) -> Function:
        return self.make([], _with_true_draws(self._forward({})), random=True)

    @per_structure
    def shapes(self) -> Function:
        return self.make(
            [],
            resolve_shapes([positional(x).shape for x in self._forward({})]),
            random=True,
        )

    @per_structure
    def observed_values(self) -> Function:
        return self.make([], self.observations, random=True)

    def _forward(self, given: dict[Variable, Variable]) -> list[Variable]:
        """The free variables on the unconstrained scale. Those below an observed one see its data."""
        graphs = [
            rv if (transform := self.transforms[rv]) is None else transform.forward(rv, *rv.owner.inputs)
            for rv in self.free
        ]
        data = {rv: rv.type.filter_variable(x) for rv, x in zip(self.observed, self.observations, strict=True)}
        return replace_vars_in_graphs(graphs, given | data)


def _left_out(field: Variable) -> Variable:
    """The part of a Gaussian field's log normaliser, ``log det(precision / 2 pi) / 2``, that PyMC drops.

    With adjacency ``W`` and degrees ``D``, a CAR's precision is ``tau D (I - alpha W / D)``, and PyMC drops ``D``.
    An ICAR's is ``(D - W) / sigma**2``, all dropped, in each direction but the sum's, which has a whole Normal density.
    """
    is_intrinsic = isinstance(family(field), ICARRV)
    adjacency, sigma = parameters(field)[:2] if is_intrinsic else (parameters(field)[1], None)
    adjacency = _as_matrix(adjacency)
    degrees = adjacency.sum(0)
    if sigma is None:
        return pt.log(degrees / (2 * np.pi)).sum() / 2
    eigenvalues = pt.linalg.eigh(pt.diag(degrees) - adjacency)[0]
    variance = sigma.astype("float64").mean() ** 2
    log_precisions = pt.switch(eigenvalues > ZERO_EIGENVALUE, pt.log(eigenvalues / (2 * np.pi * variance)), 0)
    return (log_precisions.sum() + pt.log(degrees.size.astype("float64"))) / 2  # the sum is sqrt(size) unit steps


def _as_matrix(adjacency: Variable) -> Variable:
    dense = dense_from_sparse(adjacency) if isinstance(adjacency.type, SparseTensorType) else adjacency
    return dense[(0,) * (dense.ndim - 2)].astype("float64")  # a batch of fields shares one graph


def _with_true_draws(graphs: list[Variable]) -> list[Variable]:
    """PyMC draws a CAR with the square of its covariance. These graphs draw it from its density."""
    new: dict[Variable, Variable] = {}
    for node in toposort(graphs):
        inputs = [new.get(x, x) for x in node.inputs]
        if isinstance(node.op, CARRV):
            new.update(zip(node.outputs, _draw_car(*inputs[:-1]), strict=True))
        elif not new.keys().isdisjoint(node.inputs):
            new.update(zip(node.outputs, node.clone_with_new_inputs(inputs, strict=False).outputs, strict=True))
    return [new.get(graph, graph) for graph in graphs]


def _draw_car(
    rng: Variable, size: Variable, mu: Variable, adjacency: Variable, alpha: Variable, tau: Variable
) -> list[Variable]:
    """Scaled by the roots of the degrees, a CAR is independent along the eigenvectors of its adjacency."""
    adjacency = _as_matrix(adjacency)
    roots = pt.sqrt(adjacency.sum(0))
    eigenvalues, vectors = pt.linalg.eigh(adjacency / pt.outer(roots, roots))
    batch = tuple(mu.shape)[:-1] if isinstance(size.type, NoneTypeT) else tuple(size)
    rng, noise = pt.random.normal(size=(*batch, roots.size), rng=rng, return_next_rng=True)
    precisions = pt.switch(abs(alpha) < 1, tau * (1 - alpha * eigenvalues), np.nan)
    return [rng, mu + pt.dot(noise / pt.sqrt(precisions), vectors.T) / roots]


def blueprint_of(model: pm.Model) -> tuple[Blueprint, list[Array]]:
    """A model's blueprint, shared if all that it rests on can be described, and the numbers that fill its slots."""
    own = own_blueprint(model)
    graphs = own.free + own.observed + own.potentials + own.observations
    structure = structure_of(own.values, graphs, data=own.observations)
    try:
        transforms = describe(list(own.transforms.values()))
    except Indescribable:
        return own, []
    if structure.opaque:
        return own, []
    key = digest([structure.digest, own.names, len(own.free), len(own.observed), transforms])
    if key not in _BLUEPRINTS:
        values, slots, copies = structure.rebuild()
        general = dict(zip(graphs, copies, strict=True))
        shared = Blueprint(
            free=[general[rv] for rv in own.free],
            observed=[general[rv] for rv in own.observed],
            potentials=[general[potential] for potential in own.potentials],
            values=values,
            observations=[general[data] for data in own.observations],
            transforms={general[rv]: transform for rv, transform in own.transforms.items()},
            slots=slots,
            names=own.names,
            key=key,
        )
        try:
            shared.terms  # noqa: B018
        except Exception:  # some densities insist on a constant; a fault of the model itself is raised again later
            return own, []
        _BLUEPRINTS[key] = shared
    return _BLUEPRINTS[key], structure.numbers


def own_blueprint(model: pm.Model, *, is_sure: bool = False) -> Blueprint:
    """A blueprint on the model's own graph."""
    rvs = model.free_RVs + model.observed_RVs
    return Blueprint(
        free=list(model.free_RVs),
        observed=list(model.observed_RVs),
        potentials=list(model.potentials),
        values=[model.rvs_to_values[rv] for rv in model.free_RVs],
        observations=[model.rvs_to_values[rv] for rv in model.observed_RVs],
        transforms={rv: model.rvs_to_transforms[rv] for rv in rvs},
        slots=[],
        names=tuple(variable.name for variable in rvs + model.potentials),
        is_sure=is_sure,
    )
