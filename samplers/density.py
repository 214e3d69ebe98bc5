"""A PyMC model as a log density on a flat, unconstrained vector.

This is all that most methods see of a model. Every function takes a batch: ``points`` has one row
per point and one column per coordinate.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from operator import methodcaller

import numpy as np
import pymc as pm

from bayesmodels.samplers.base import Array, ModelError, Terms, TermsAndGradient
from bayesmodels.samplers.base.meter import Meter, joined
from bayesmodels.samplers.engine.blueprint import Blueprint, Names, blueprint_of, own_blueprint
from bayesmodels.samplers.engine.distributions import positional
from bayesmodels.samplers.engine.expressions import initial_point
from bayesmodels.samplers.engine.function import BoundFunction, Cost, Function, batches
from bayesmodels.samplers.engine.layout import Layout
from bayesmodels.samplers.engine.snapshot import as_pymc
from bayesmodels.samplers.engine.verification import agrees_with_pytensor, is_the_slope, next_use

type Roles = str | Mapping[str, str] | None
type Task = Callable[[Blueprint], Function]
"""One of a blueprint's functions, in a form that can be sent to another process."""

WORTH_SHARING = 2e7  # operations: ten times what it takes to reach another process
MAX_SHARES = 64
TRIAL_DRAWS, TRIAL_POINTS = 24, 5


class Density(Layout):
    """The log prior and log likelihood of a model, which is read and never changed.

    ``potentials`` says whether each Potential is part of the ``"prior"`` or the ``"likelihood"``.
    Where there is no density, both are ``-inf``. The ``meter`` counts the calls of the user's Python, and limits them.
    """

    def __init__(self, model: pm.Model, potentials: Roles = None, meter: Meter | None = None):
        model, self.meter = as_pymc(model), meter or Meter()
        self._adopt(*blueprint_of(model))
        shapes = [model.rvs_to_values[rv].type.shape for rv in model.free_RVs]
        if any(None in shape for shape in shapes):
            shapes = [tuple(shape[0].tolist()) for shape in self.bound(self.blueprint.shapes())()]
        super().__init__(model, shapes)
        self.roles = _declared_roles(model, potentials)
        self.prior: Names = (*self.names, *[name for name, role in self.roles.items() if role == "prior"])
        self.likelihood: Names = tuple(name for name in self.blueprint.names if name not in self.prior)
        self.doubts: tuple[str, ...] = ()
        self._verify()

    def _adopt(self, blueprint: Blueprint, numbers: list[Array]) -> None:
        self.blueprint, self.numbers, self.is_sure = blueprint, numbers, blueprint.is_sure
        self._functions: dict[Function, BoundFunction] = {}

    def _verify(self) -> None:
        """Compare with PyMC's density when that is due, and fall back on it where the two differ."""
        self._record = next_use((self.blueprint.key, self._totals.digest), [*self.numbers, *self._totals.numbers])
        if self._record.is_due and not self._record.has_failed and not self._agrees_with_pymc():
            self._record.has_failed, self.doubts = True, self._record.doubts
        if self._record.has_failed:
            self._adopt(own_blueprint(self.model, is_sure=True), [])

    def _agrees_with_pymc(self) -> bool:
        model = self.model
        terms = own_blueprint(model).with_constants(model.logp(sum=False))
        points = self._trial_points()
        with self.meter.calling_python(TRIAL_POINTS) if self.runs_users_python else nullcontext():
            return agrees_with_pytensor(
                lambda points: [*self.terms(points), *self.constrain(points).values()],
                points,
                self.split,
                self.value_vars,
                [*map(positional, model.replace_rvs_by_values(model.free_RVs))] if self.names else [],
                sums=[[terms[name] for name in names] for names in (self.prior, self.likelihood)],
            )

    def _trial_points(self) -> Array:
        """Where to compare: the likeliest of many draws of the prior, and others spread over its range."""
        rng = np.random.default_rng(0)
        points = self.prior_draws(TRIAL_DRAWS, rng)
        points = points[np.isfinite(points).all(1)]
        if len(points) < TRIAL_POINTS:
            jitter = rng.uniform(-1, 1, (TRIAL_DRAWS, self.size)) * np.linspace(0, 1, TRIAL_DRAWS)[:, None]
            points = self.initial_point + jitter * self.is_continuous
        spread = points.sum(1).argsort()[np.linspace(0, len(points) - 1, TRIAL_POINTS + 2).astype(int)[1:-1]]
        with suppress(ModelError):  # the model's fault or ours, as the comparison will show
            spread[TRIAL_POINTS // 2] = self.log_joint(points).argmax()
        return points[spread]

    @cached_property
    def initial_point(self) -> Array:
        return initial_point(self)

    @property
    def _totals(self) -> Function:
        return self.blueprint.totals(self.prior, self.likelihood, True)

    @property
    def parents(self) -> dict[str, set[str]]:
        """The free variables that each term depends on."""
        return self.blueprint.parents

    def bound(self, function: Function) -> BoundFunction:
        """One of the blueprint's functions, given this model's numbers."""
        if function not in self._functions:
            self._functions[function] = function.bind(*self.numbers)
            self.meter.calls += function.is_opaque  # at which its cost is counted
        return self._functions[function]

    def call(self, function: Function, points: Array, *others: Array) -> list[Array]:
        """One of the blueprint's functions at each point. Any ``others`` are its further inputs."""
        return self.bound(function)(*self.split(points), *others, count=len(points))

    def _metered(self, task: Task, points: Array, *others: Array) -> list[Array]:
        """The same for a function that holds the likelihood, which the meter may count, limit and share out."""
        function, crew = task(self.blueprint), self.meter.crew

        def evaluate(rows: slice) -> list[Array]:
            inputs = [x[rows] for x in (points, *others)]
            pieces = self._batches(function, inputs) if crew and crew.cores > 1 else []
            if not crew or len(pieces) < 2:
                return self.call(function, *inputs)
            return joined(crew.map(self.evaluate, task, [[x[piece] for x in inputs] for piece in pieces]))

        if function.is_opaque:
            return self.meter.in_python(evaluate, len(points))
        self.meter.admit(len(points) if self.likelihood and np.isfinite(self.meter.max_calls) else 0)
        return evaluate(slice(None))

    def _batches(self, function: Function, inputs: list[Array]) -> list[slice]:
        """The parts in which a function would take these points. There are none if they are too little to share."""
        count = len(inputs[0])
        if function.is_opaque:
            step = -(-count // MAX_SHARES) or 1
            return [slice(first, first + step) for first in range(0, count, step)]
        cost = self.bound(function).cost(*self.split(inputs[0]), *inputs[1:]) if count > 2 else None
        return batches(count, cost.batch) if cost and count * cost.work > WORTH_SHARING else []

    def evaluate(self, task: Task, inputs: Sequence[Array]) -> list[Array]:
        return self.call(task(self.blueprint), *inputs)

    def only(self, prior: Names, likelihood: Names = ()) -> "Density":
        """The same coordinates, under some of the terms."""
        part = copy.copy(self)
        part.prior, part.likelihood = prior, likelihood
        return part

    def with_numbers(self, numbers: list[Array]) -> "Density":
        """The density of another model of the same blueprint and shapes, which then need not be built.

        Only its functions are that model's: ``model`` and what was read from it stay this one's.
        """
        other = copy.copy(self)
        other._adopt(self.blueprint, numbers)
        return other

    def terms(self, points: Array, jacobian: bool = True) -> Terms:
        """The log prior, Jacobian included, and the log likelihood."""
        return Terms(*map(_or_nothing, self.terms_or_nan(points, jacobian)))

    def terms_or_nan(self, points: Array, jacobian: bool = True) -> Terms:
        """The same, but NaN where they are undefined."""
        return Terms(*self._metered(methodcaller("totals", self.prior, self.likelihood, jacobian), points))

    def log_joint(self, points: Array) -> Array:
        return self.terms(points).log_joint

    def gradient(self, points: Array, beta: float = 1.0, jacobian: bool = True) -> TermsAndGradient:
        """Both terms, and the gradient of ``log prior + beta * log likelihood``.

        It is found by differences if the model has none, as a black box has not, or if its own is not the true slope.
        """
        if not self.has_gradient:
            return TermsAndGradient(*self.terms(points, jacobian), self._differences(points, beta, jacobian))
        return self._exact_gradient(points, beta, jacobian)

    def _exact_gradient(self, points: Array, beta: float = 1.0, jacobian: bool = True) -> TermsAndGradient:
        task = methodcaller("gradient", self.prior, self.likelihood, jacobian)
        log_prior, log_likelihood, *gradients = self._metered(task, points, np.full(len(points), beta))
        gradient = self.join(gradients, self.order, len(points))
        return TermsAndGradient(_or_nothing(log_prior), _or_nothing(log_likelihood), gradient)

    @property
    def has_gradient(self) -> bool:
        """Whether the model has a gradient of its own, which is its true slope."""
        verdicts, key = self._record.true_gradients, (self.prior, self.likelihood)
        if key not in verdicts:
            try:
                self.blueprint.gradient(self.prior, self.likelihood, True)  # so that a black box is not called for this
                points = self._trial_points()
                blocks = [self.slices[name] for name in self.names if name not in self.discrete]
                verdicts[key] = is_the_slope(self._exact_gradient(points).gradient, self.log_joint, points, blocks)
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
        factors = self._metered(methodcaller("factors", names), points)
        return dict(zip(names, factors, strict=True))

    def weighted_gradient(self, points: Array, weights: dict[str, Array]) -> Array:
        """The gradient of the sum of ``factors`` times ``weights``."""
        gradients = self._metered(methodcaller("weighted_gradient", tuple(weights)), points, *weights.values())
        return self.join(gradients, self.order, len(points))

    def cost(self, point: Array) -> Cost:
        return self.bound(self._totals).cost(*self.split(point[None]))

    def prior_draws(self, count: int, rng: np.random.Generator) -> Array:
        """What PyMC draws from the prior. A draw that a transform cuts off or that underflows is not finite.

        There are no rows if it cannot draw, as from a flat prior or one given by its log density alone.
        """
        try:
            return self.join(self.bound(self.blueprint.prior_draws())(count=count, rng=rng), self.names, count)
        except Exception as error:  # the user's own `random` may fail in any way, and is not needed
            if not (isinstance(error, NotImplementedError | ValueError) or self.blueprint.prior_draws().is_opaque):
                raise
            return np.empty((0, self.size))

    def constrain(self, points: Array) -> dict[str, Array]:
        """The free variables by name, on their own scales."""
        return dict(zip(self.names, self.call(self.blueprint.constrain(), points), strict=True))

    def unconstrain(self, values: Mapping[str, Array]) -> Array:
        arrays = [np.asarray(values[name]) for name in self.names]
        return self.join(self.bound(self.blueprint.unconstrain())(*arrays), self.names, len(arrays[0]))

    @cached_property
    def observations(self) -> dict[str, Array]:
        arrays = self.bound(self.blueprint.observed_values())()
        return {rv.name: array[0] for rv, array in zip(self.model.observed_RVs, arrays, strict=True)}

    @property
    def runs_users_python(self) -> bool:
        return self._totals.is_opaque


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
