"""A PyMC model as a log density on a flat, unconstrained vector.

This is all that most methods see of a model. Every function takes a batch: ``points`` has one row
per point and one column per coordinate.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, product
from math import prod
from typing import Any

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_expression
from pymc.pytensorf import replace_vars_in_graphs
from pytensor.graph.basic import Variable

from bayesmodels.samplers.blueprint import Blueprint, Names, blueprint_of, own_blueprint
from bayesmodels.samplers.description import digest
from bayesmodels.samplers.distributions import is_random, positional
from bayesmodels.samplers.errors import ModelError
from bayesmodels.samplers.function import BoundFunction, Cost, Function
from bayesmodels.samplers.results import Array
from bayesmodels.samplers.snapshot import as_pymc
from bayesmodels.samplers.structure import structure_of
from bayesmodels.samplers.verification import agrees_with_pytensor, is_the_slope, next_use

type Roles = str | Mapping[str, str] | None

MOST_ELEMENTS = 10_000_000  # beyond which a handful of points fill the memory
TRIAL_DRAWS = 6


class Density:
    """The log prior and log likelihood of a model, which is read and never changed.

    ``potentials`` says whether each Potential is part of the ``"prior"`` or the ``"likelihood"``.
    Where there is no density, both are ``-inf``. Discrete variables take whole-numbered coordinates.
    """

    def __init__(self, model: pm.Model, potentials: Roles = None):
        self.model = model = as_pymc(model)
        self.names: Names = tuple(rv.name for rv in model.free_RVs)
        self.discrete: Names = tuple(rv.name for rv in model.free_RVs if not rv.dtype.startswith("float"))
        self.order = [name for name in self.names if name not in self.discrete] + list(self.discrete)
        self.roles = _declared_roles(model, potentials)
        self.doubts: tuple[str, ...] = ()
        self._adopt(*blueprint_of(model))
        self._verify()

    def _adopt(self, blueprint: Blueprint, numbers: list[Array]) -> None:
        self.blueprint, self.numbers, self._functions = blueprint, numbers, dict[Any, BoundFunction]()
        self.prior: Names = (*self.names, *[name for name, role in self.roles.items() if role == "prior"])
        self.likelihood: Names = tuple(name for name in blueprint.names if name not in self.prior)
        shapes = [self.model.rvs_to_values[rv].type.shape for rv in self.model.free_RVs]
        if any(None in shape for shape in shapes):
            shapes = [tuple(shape[0].tolist()) for shape in self.function("shapes")()]
        self.shapes: dict[str, tuple[int, ...]] = dict(zip(self.names, shapes, strict=True))
        ends = [0, *accumulate(map(prod, shapes))]
        self.size = ends[-1]
        self.slices = {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(self.names)}
        if self.size > MOST_ELEMENTS:
            raise ModelError(f"The model has {self.size:,} parameters, and the limit is {MOST_ELEMENTS:,}.")

    def _verify(self) -> None:
        """Compare with PyMC's density when that is due, and fall back on it where the two differ."""
        terms = self.blueprint.function("terms", self.prior, self.likelihood, True)
        self._record = next_use((self.blueprint.key, terms.digest), [*self.numbers, *terms.numbers])
        if self._record.is_due and not self._record.has_failed and not self._agrees_with_pymc():
            self._record.has_failed, self.doubts = True, self._record.doubts
        if self._record.has_failed:
            self._adopt(own_blueprint(self.model, is_sure=True), [])

    def _agrees_with_pymc(self) -> bool:
        model = self.model
        terms = dict(zip(self.blueprint.names, map(positional, model.logp(sum=False)), strict=True))
        return agrees_with_pytensor(
            lambda points: [*self.terms(points), *self.constrain(points).values()],
            self._trial_points(),
            self.split,
            self._values,
            [*map(positional, model.replace_rvs_by_values(model.free_RVs))] if self.names else [],
            sums=[[terms[name] for name in names] for names in (self.prior, self.likelihood)],
        )

    def _trial_points(self) -> Array:
        """Where to compare: two draws of the prior as they come, and the likeliest of several more."""
        rng = np.random.default_rng(0)
        try:
            points = self.starts(TRIAL_DRAWS, rng)
            return points[[0, 1, 2 + int(self.log_joint(points[2:]).argmax())]]
        except Exception:  # the model's fault or ours, as the comparison will show
            with np.errstate(all="ignore"):
                return self.initial_point + rng.uniform(-1, 1, (3, self.size)) * self.is_continuous * [[0], [0.1], [1]]

    @property
    def _values(self) -> list[Variable]:
        return [self.model.rvs_to_values[self.model[name]] for name in self.order]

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
        return [points[:, self.slices[name]].reshape(len(points), *self.shapes[name]) for name in self.order]

    def terms(self, points: Array, jacobian: bool = True) -> tuple[Array, Array]:
        """The log prior, Jacobian included, and the log likelihood."""
        log_prior, log_likelihood = self.terms_or_nan(points, jacobian)
        return _or_nothing(log_prior), _or_nothing(log_likelihood)

    def terms_or_nan(self, points: Array, jacobian: bool = True) -> list[Array]:
        """The same, but NaN where they are undefined."""
        return self.function("terms", self.prior, self.likelihood, jacobian)(*self.split(points), count=len(points))

    def log_joint(self, points: Array) -> Array:
        return np.add(*self.terms(points))

    def gradient(self, points: Array, beta: float = 1.0, jacobian: bool = True) -> tuple[Array, Array, Array]:
        """Both terms, and the gradient of ``log prior + beta * log likelihood``.

        It is found by differences if the model has none, as a black box has not, or if its own is not the true slope.
        """
        if not self._has_true_gradient:
            return *self.terms(points, jacobian), self._differences(points, beta, jacobian)
        return self._exact_gradient(points, beta, jacobian)

    def _exact_gradient(self, points: Array, beta: float = 1.0, jacobian: bool = True) -> tuple[Array, Array, Array]:
        function = self.function("gradient", self.prior, self.likelihood, jacobian)
        log_prior, log_likelihood, *slopes = function(*self.split(points), np.full(len(points), beta))
        return _or_nothing(log_prior), _or_nothing(log_likelihood), self.join(slopes, self.order, len(points))

    @property
    def _has_true_gradient(self) -> bool:
        verdicts, key = self._record.true_gradients, (self.prior, self.likelihood)
        if key not in verdicts:
            try:
                points = self._trial_points()
                blocks = [self.slices[name] for name in self.names if name not in self.discrete]
                verdicts[key] = is_the_slope(self._exact_gradient(points)[2], self.log_joint, points, blocks)
            except ModelError:
                verdicts[key] = False
        return verdicts[key]

    def _differences(self, points: Array, beta: float, jacobian: bool) -> Array:
        gradient = np.zeros(points.shape)
        for i in np.flatnonzero(self.is_continuous):
            step = np.outer(1e-5 * np.maximum(np.abs(points[:, i]), 1), np.arange(self.size) == i)
            with np.errstate(invalid="ignore"):
                changes = np.subtract(self.terms(points + step, jacobian), self.terms(points - step, jacobian))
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
        return self.join(slopes, self.order, len(points))

    def cost(self, point: Array) -> Cost:
        return self.function("terms", self.prior, self.likelihood, True).cost(*self.split(point[None]))

    def prior_draws(self, count: int, rng: np.random.Generator) -> Array:
        """What PyMC draws from the prior. A draw that a transform cuts off or that underflows is not finite.

        There are no rows if it cannot draw, as from a flat prior or one given by its log density alone.
        """
        try:
            return self.join(self.function("prior_draws")(count=count, rng=rng), self.names, count)
        except Exception as error:  # the user's own `random` may fail in any way, and is not needed
            if not (
                isinstance(error, NotImplementedError | ValueError) or self.blueprint.function("prior_draws").is_opaque
            ):
                raise
            return np.empty((0, self.size))

    def starts(self, count: int, rng: np.random.Generator) -> Array:
        """Scattered points at which the prior is positive: its draws, or else points near the initial one."""
        prior = self.only(self.prior)
        points = prior.where_positive(self.prior_draws(4 * count, rng))
        if len(points) >= count // 4 + 1:
            return points[np.arange(count) % len(points)]
        return prior.near_initial_point(count, rng)

    def near_initial_point(self, count: int, rng: np.random.Generator) -> Array:
        """Points of positive density, as widely scattered round the initial point as that allows."""
        draws = self.prior_draws(32, rng)
        with np.errstate(all="ignore"):
            widths = np.fmin(1, draws.std(0)) if len(draws) else np.ones(self.size)  # no wider than the prior
        for spread in (1.0, 0.1, 1e-3, 0.0):
            jitter = spread * widths * rng.uniform(-1, 1, (4 * count, self.size)) * self.is_continuous
            points = self.where_positive(self.initial_point + jitter)
            if len(points) > count // 4:
                return points[np.arange(count) % len(points)]
        points = np.vstack([points, self.where_positive(self.prior_draws(64 * count, rng))])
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
        draws = Function([], values, random=True, sure=self.blueprint.is_sure).bind()(rng=np.random.default_rng(0))
        return self.join(draws, self.names, 1)[0]

    def constrain(self, points: Array) -> dict[str, Array]:
        """The free variables by name, on their own scales."""
        return dict(zip(self.names, self.function("constrain")(*self.split(points)), strict=True))

    def unconstrain(self, values: Mapping[str, Array]) -> Array:
        arrays = [np.asarray(values[name]) for name in self.names]
        return self.join(self.function("unconstrain")(*arrays), self.names, len(arrays[0]))

    def evaluate(self, expressions: Sequence[Variable], points: Array) -> list[Array]:
        """Any expressions in the model's variables, such as its Deterministics. A random one is drawn at each point."""
        graphs = [*map(positional, self.model.replace_rvs_by_values(list(expressions)))]
        is_drawn = is_random(graphs)
        rng = np.random.default_rng(int(digest([points]), 16)) if is_drawn else None

        def by(function: Function) -> Callable[[Array], list[Array]]:
            return lambda points: function.bind()(*self.split(points), count=len(points), rng=rng)

        ours = Function(self._values, graphs, random=is_drawn)
        record = next_use(ours.digest, ours.numbers)
        if record.is_due and not (record.has_failed or is_drawn):
            record.has_failed = not agrees_with_pytensor(by(ours), points[:3], self.split, self._values, graphs)
        return by(Function(self._values, graphs, sure=True) if record.has_failed else ours)(points)

    def derived(self, variables: Sequence[Variable], points: Array) -> dict[str, Array]:
        """Deterministics by name. One that is the same all along a named dimension is repeated along it."""
        values = (
            dict(zip([x.name for x in variables], self.evaluate(variables, points), strict=True)) if variables else {}
        )
        for name, x in values.items():
            dims = self.model.named_vars_to_dims.get(name) or [None] * (x.ndim - 1)
            lengths = [len(self.model.coords.get(dim) or ()) or 1 for dim in dims]
            shape = [full if n == 1 else n for n, full in zip(x.shape[1:], lengths, strict=True)]
            values[name] = np.broadcast_to(x, (len(x), *shape)).copy() if tuple(shape) != x.shape[1:] else x
        return values

    def simulate(self, values: Mapping[str, Array], rng: np.random.Generator, names: Names = ()) -> dict[str, Array]:
        """One draw of the observed variables, or of ``names``, for each row of the free variables' values."""
        wanted = [self.model[name] for name in names] or self.model.observed_RVs
        given = {rv: rv.type() for rv in self.model.free_RVs if rv not in wanted}
        function = Function(
            list(given.values()), replace_vars_in_graphs(wanted, given), random=True, sure=self.blueprint.is_sure
        )
        count = len(next(iter(values.values()), [None]))
        draws = function.bind()(*[np.asarray(values[rv.name]) for rv in given], count=count, rng=rng)
        return {rv.name: draw for rv, draw in zip(wanted, draws, strict=True)}

    def require_continuous(self, method: str, names: Sequence[str] | None = None) -> None:
        if discrete := [name for name in self.discrete if names is None or name in names]:
            raise ModelError(
                f"{method} needs continuous variables, but {discrete[0]!r} is discrete. "
                "Use 'smc', which sums it out, or 'metropolis'."
            )

    @cached_property
    def is_continuous(self) -> Array:
        kinds = np.array([name not in self.discrete for name in self.names], bool)
        return kinds.repeat([prod(shape) for shape in self.shapes.values()] or 0)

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

    @property
    def runs_users_python(self) -> bool:
        return self.blueprint.function("terms", self.prior, self.likelihood, True).is_opaque

    @cached_property
    def fingerprint(self) -> str:
        """The same, in any process, only for models that are known to have one density."""
        blueprint = self.blueprint
        if blueprint.key:
            return digest([blueprint.key, self.prior, *self.numbers])
        structure = structure_of(blueprint.values, [*blueprint.terms.values(), *blueprint.at_values(blueprint.free)])
        parts: list[Any] = [structure.fingerprint, blueprint.names, self.prior]
        if structure.opaque:  # the user's code may read a file, which shows only in what it returns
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
