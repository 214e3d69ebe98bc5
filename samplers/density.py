"""A PyMC model as a log density on a flat, unconstrained vector.

This is all that most methods see of a model. Every function takes a batch: ``points`` has one row
per point and one column per coordinate.
"""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, product
from math import prod
from typing import Any

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_expression
from pymc.pytensorf import replace_vars_in_graphs
from pytensor.graph.basic import Variable

from bayesmodels.samplers.blueprint import Names, blueprint_of
from bayesmodels.samplers.errors import ModelError
from bayesmodels.samplers.function import BoundFunction, Cost, Function, NoGradient
from bayesmodels.samplers.results import Array
from bayesmodels.samplers.structure import digest

type Roles = str | Mapping[str, str] | None


class Density:
    """The log prior and log likelihood of a model, which is read and never changed.

    ``potentials`` says whether each Potential is part of the ``"prior"`` or the ``"likelihood"``.
    Where there is no density, both are ``-inf``. Discrete variables take whole-numbered coordinates.
    """

    def __init__(self, model: pm.Model, potentials: Roles = None):
        if not isinstance(model, pm.model.core.BaseModel):
            raise TypeError(f"Expected a pm.Model, not {type(model).__name__}.")
        self.model = model
        self.blueprint, self._structure, self.numbers = blueprint_of(model)
        self._functions: dict[Any, BoundFunction] = {}
        self.met_nan = False  # whether the likelihood was undefined at some point, which calls for a closer look
        self.names: Names = tuple(rv.name for rv in model.free_RVs)
        self.roles = _declared_roles(model, potentials)
        self.prior: Names = (*self.names, *[name for name, role in self.roles.items() if role == "prior"])
        self.likelihood: Names = tuple(name for name in self.blueprint.names if name not in self.prior)

        shapes = [model.rvs_to_values[rv].type.shape for rv in model.free_RVs]
        if any(None in shape for shape in shapes):
            shapes = [tuple(shape[0].tolist()) for shape in self.function("shapes")()]
        self.shapes: dict[str, tuple[int, ...]] = dict(zip(self.names, shapes, strict=True))
        ends = [0, *accumulate(map(prod, shapes))]
        self.size = ends[-1]
        self.slices = {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(self.names)}
        self.discrete: Names = tuple(rv.name for rv in model.free_RVs if not rv.dtype.startswith("float"))
        self._order = [name for name in self.names if name not in self.discrete] + list(self.discrete)

    def function(self, *name: Any) -> BoundFunction:
        """One of the blueprint's functions, given this model's numbers."""
        if name not in self._functions:
            self._functions[name] = self.blueprint.function(*name).bind(*self.numbers)
        return self._functions[name]

    def only(self, prior: Names, likelihood: Names = ()) -> "Density":
        """The same coordinates, under some of the terms."""
        part = copy.copy(self)
        part.prior, part.likelihood = prior, likelihood
        return part

    def split(self, points: Array) -> list[Array]:
        """The arguments of the blueprint's functions."""
        return [points[:, self.slices[name]].reshape(len(points), *self.shapes[name]) for name in self._order]

    def terms(self, points: Array) -> tuple[Array, Array]:
        """The log prior, Jacobian included, and the log likelihood."""
        terms = self.function("terms", self.prior, self.likelihood)(*self.split(points), count=len(points))
        self.met_nan = self.met_nan or bool(np.isnan(terms[1]).any())
        return _or_nothing(terms[0]), _or_nothing(terms[1])

    def log_joint(self, points: Array) -> Array:
        return np.add(*self.terms(points))

    def gradient(self, points: Array, beta: float = 1.0, jacobian: bool = True) -> tuple[Array, Array, Array]:
        """Both terms, and the gradient of ``log prior + beta * log likelihood``. A black box is differenced."""
        if self.blueprint.memo.get("has no gradient") and jacobian:
            return *self.terms(points), self._differences(points, beta)
        try:
            function = self.function("gradient", self.prior, self.likelihood, jacobian)
        except NoGradient:
            if not jacobian:
                raise
            self.blueprint.memo["has no gradient"] = True
            return self.gradient(points, beta)
        log_prior, log_likelihood, *slopes = function(*self.split(points), np.full(len(points), beta))
        return (
            _or_nothing(log_prior),
            _or_nothing(log_likelihood),
            self.join(slopes, self._order, len(points)),
        )

    def _differences(self, points: Array, beta: float) -> Array:
        gradient = np.zeros(points.shape)
        for i in np.flatnonzero(self.is_continuous):
            step = np.outer(1e-5 * np.maximum(np.abs(points[:, i]), 1), np.arange(self.size) == i)
            with np.errstate(invalid="ignore"):
                changes = np.subtract(self.terms(points + step), self.terms(points - step))
                gradient[:, i] = (changes[0] + beta * changes[1]) / (2 * step[:, i])
        return gradient

    def factors(self, points: Array, names: Names | None = None) -> dict[str, Array]:
        """Each term's elementwise log density. It is NaN where a distribution's parameters are invalid."""
        names = self.prior + self.likelihood if names is None else names
        factors = self.function("factors", names)(*self.split(points), count=len(points))
        return dict(zip(names, factors, strict=True))

    def weighted_gradient(self, points: Array, weights: dict[str, Array]) -> Array:
        """The gradient of the sum of ``factors`` times ``weights``."""
        slopes = self.function("weighted_gradient", tuple(weights))(*self.split(points), *weights.values())
        return self.join(slopes, self._order, len(points))

    def cost(self, point: Array) -> Cost:
        return self.function("terms", self.prior, self.likelihood).cost(*self.split(point[None]))

    def prior_draws(self, count: int, rng: np.random.Generator) -> Array:
        """What PyMC draws from the prior. A draw that a transform cuts off or that underflows is not finite."""
        return self.join(self.function("prior_draws")(count=count, rng=rng), self.names, count)

    def starts(self, count: int, rng: np.random.Generator) -> Array:
        """Scattered points at which the prior is positive: its draws, or else points near the initial one."""
        prior = self.only(self.prior)
        with suppress(Exception):  # flat and custom priors have no draws, and each says so in its own way
            points = prior.where_positive(self.prior_draws(4 * count, rng))
            if len(points) >= count // 4 + 1:
                return points[np.arange(count) % len(points)]
        return prior.near_initial_point(count, rng)

    def near_initial_point(self, count: int, rng: np.random.Generator) -> Array:
        """Points of positive density, as widely scattered round the initial point as that allows."""
        widths = np.ones(self.size)
        with suppress(Exception), np.errstate(all="ignore"):  # no wider than the prior, where it has draws
            widths = np.fmin(widths, self.prior_draws(32, rng).std(0))
        for spread in (1.0, 0.1, 1e-3, 0.0):
            jitter = spread * widths * rng.uniform(-1, 1, (4 * count, self.size)) * self.is_continuous
            points = self.where_positive(self.initial_point + jitter)
            if len(points) > count // 4:
                return points[np.arange(count) % len(points)]
        with suppress(Exception):
            points = self.where_positive(self.prior_draws(64 * count, rng))
        if not len(points):
            raise self.nowhere_positive()
        return points[np.arange(count) % len(points)]

    def where_positive(self, points: Array) -> Array:
        points = points[np.isfinite(points).all(1)]
        return points[np.isfinite(self.log_joint(points))] if len(points) else points

    def nowhere_positive(self) -> ModelError:
        terms = self.factors(self.initial_point[None])
        names = ", ".join(repr(name) for name, term in terms.items() if not np.isfinite(term).all())
        return ModelError(
            f"The density of {names or 'the model'} is zero or undefined at every point tried. Check that the data "
            "lie in its support and hold no NaN, or give its parameters an initval at which it is positive."
        )

    @cached_property
    def initial_point(self) -> Array:
        """PyMC's starting point, which follows ``initval``."""
        model = self.model
        values = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=model.rvs_to_initial_values,
            return_transformed=True,
        )
        draws = Function([], values, random=True).bind()(rng=np.random.default_rng(0))
        return self.join(draws, self.names, 1)[0]

    def constrain(self, points: Array) -> dict[str, Array]:
        """The free variables by name, on their own scales."""
        return dict(zip(self.names, self.function("constrain")(*self.split(points)), strict=True))

    def unconstrain(self, values: Mapping[str, Array]) -> Array:
        arrays = [np.asarray(values[name]) for name in self.names]
        return self.join(self.function("unconstrain")(*arrays), self.names, len(arrays[0]))

    def evaluate(self, expressions: Sequence[Variable], points: Array) -> list[Array]:
        """Any expressions in the model's variables, such as its Deterministics."""
        values = [self.model.rvs_to_values[self.model[name]] for name in self._order]
        function = Function(values, self.model.replace_rvs_by_values(list(expressions))).bind()
        return function(*self.split(points), count=len(points))

    def simulate(self, values: Mapping[str, Array], rng: np.random.Generator, names: Names = ()) -> dict[str, Array]:
        """One draw of the observed variables, or of ``names``, for each row of the free variables' values."""
        wanted = [self.model[name] for name in names] or self.model.observed_RVs
        given = {rv: rv.type() for rv in self.model.free_RVs if rv not in wanted}
        function = Function(list(given.values()), replace_vars_in_graphs(wanted, given), random=True)
        count = len(next(iter(values.values()), [None]))
        draws = function.bind()(*[np.asarray(values[rv.name]) for rv in given], count=count, rng=rng)
        return {rv.name: draw for rv, draw in zip(wanted, draws, strict=True)}

    def require_continuous(self, method: str) -> None:
        if self.discrete:
            raise ModelError(
                f"{method} needs continuous variables, but {self.discrete[0]!r} is discrete. "
                "Use 'smc', which sums it out, or 'metropolis'."
            )

    @cached_property
    def is_continuous(self) -> Array:
        return np.array(
            [name not in self.discrete for name in self.names for _ in range(prod(self.shapes[name]))], bool
        )

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """A name for each coordinate, such as ``sigma_log__``, ``beta[2]`` or, with dims, ``beta[age]``."""
        model, labels = self.model, []
        for name, shape in self.shapes.items():
            named = [model.coords.get(dim) for dim in model.named_vars_to_dims.get(name, ())] or [None] * len(shape)
            axes = [ticks if ticks and len(ticks) == n else range(n) for ticks, n in zip(named, shape, strict=False)]
            stem = model.rvs_to_values[model[name]].name
            labels += [f"{stem}[{', '.join(map(str, index))}]" if index else stem for index in product(*axes)]
        return tuple(labels)

    @cached_property
    def observations(self) -> dict[str, Array]:
        arrays = self.function("observations")()
        return {rv.name: array[0] for rv, array in zip(self.model.observed_RVs, arrays, strict=True)}

    @cached_property
    def data_digest(self) -> str:
        """The same for models of the same observed values, in any order or pieces. Empty if a Potential hides them."""
        if len(self.likelihood) > len(self.model.observed_RVs) or not self.likelihood:
            return ""
        values = np.sort(np.concatenate([x.ravel() for x in self.observations.values()]).astype(np.float32)) + 0
        return f"{values.size} values, {digest([values])[:12]}"

    @cached_property
    def fingerprint(self) -> str:
        """Changes with any change to the model's density, and is the same in every process."""
        parts = [self._structure.digest, self.blueprint.names, self.prior, *self._structure.numbers]
        if self._structure.opaque:  # the user's own Python is known only by what it returns
            parts += self.terms(self.starts(8, np.random.default_rng(0)))
        return digest(parts)

    def join(self, arrays: Sequence[Array], names: Sequence[str], count: int) -> Array:
        """The reverse of ``split``. Variables that are left out get zeros."""
        points = np.zeros((count, self.size))
        for name, array in zip(names, arrays, strict=False):
            points[:, self.slices[name]] = array.reshape(count, -1)
        return points


def _or_nothing(log_density: Array) -> Array:
    return np.where(log_density < np.inf, log_density, -np.inf)


def check_roles(potentials: Roles) -> None:
    roles = potentials.values() if isinstance(potentials, Mapping) else [] if potentials is None else [potentials]
    for role in roles:
        if role not in ("prior", "likelihood"):
            raise ValueError(f"potentials must be 'prior' or 'likelihood', or a dict of them by name, not {role!r}.")


def _declared_roles(model: pm.Model, potentials: Roles) -> dict[str, str]:
    check_roles(potentials)
    names = [potential.name for potential in model.potentials]
    roles = dict.fromkeys(names, potentials) if isinstance(potentials, str) else dict(potentials or {})
    return {name: roles[name] for name in names if name in roles}  # one mapping can serve several models
