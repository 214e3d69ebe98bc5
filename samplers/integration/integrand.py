"""What the evidence is the integral of: a density on continuous coordinates, one period of each angle."""

from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.special import expit, log_expit

from bayesmodels.samplers.base import Array, ModelError, Terms, TermsAndGradient
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.blueprint import Names
from bayesmodels.samplers.engine.function import Cost
from bayesmodels.samplers.integration.budget import SECONDS_PER_OPERATION, Budget
from bayesmodels.samplers.recognition.hazards import angles, has_own_term, suspects
from bayesmodels.samplers.recognition.summing_out import SummedOut
from bayesmodels.samplers.starts import near_initial_point, scattered_points

WINDOW_EDGE = 0.4  # radians
BOOKKEEPING = 30  # operations that a sampler spends on each coordinate of each point
GRADIENT = 2.5  # times the cost of a value
COSTLY = 4e5  # operations for one point, about 0.2 ms
SLOW_TO_BRIDGE = 1e4  # operations for a gradient, at which the bridge's million of them take seconds
BRIDGING_GRADIENTS = 1e5  # that a bridge takes, times the square root of the number of parameters
MAX_PARAMETERS = 20_000


def require_integrable(density: Density) -> None:
    """Refuse an oversized model, before anything is drawn from it."""
    if (count := density.is_continuous.sum()) > MAX_PARAMETERS:
        raise ModelError(
            f"The model has {count:,} parameters, and the limit is {MAX_PARAMETERS:,}. Integrate some out."
        )


class Target(Protocol):
    """A path from a distribution that can be drawn from, ``beta = 0``, to the posterior, ``beta = 1``."""

    size: int

    def draw(self, count: int, rng: np.random.Generator) -> Array: ...

    def terms(self, points: Array) -> Terms:
        """The log density of the start, and the log ratio of the end to it."""

    def gradient(self, points: Array, beta: float) -> TermsAndGradient: ...

    def steering(self, points: Array, beta: float) -> Array:
        """What a leapfrog step follows: the gradient, or something close to it that is cheaper."""

    def to_model(self, points: Array) -> Array: ...


class Integrand:
    """The ``Target`` that starts from the prior. With ``given``, only the variables ``names`` move from that point."""

    def __init__(self, density: Density, budget: Budget, names: Names = (), given: Array | None = None):
        self.density, self.budget = density, budget
        self._whole = given is None
        self._source = SummedOut(density) if density.discrete and self._whole else density
        self.moving = np.flatnonzero(density.is_continuous) if self._whole else density.columns(*names)
        self.size = len(self.moving)
        self._given = np.zeros(density.size) if given is None else given
        self._angles = np.flatnonzero(np.isin(self.moving, density.columns(*angles(density))))
        self._cost: Cost | None = None

    def starts(self, count: int, rng: np.random.Generator) -> Array:
        return scattered_points(self.density, count, rng)[:, self.moving]

    def possible_points(self, count: int, rng: np.random.Generator) -> Array:
        """Points round the initial one at which the likelihood is positive too."""
        return near_initial_point(self.density, count, rng)[:, self.moving]

    def prior_draws(self, count: int, rng: np.random.Generator) -> Array | None:
        """Draws that are known to follow the prior's density, or None if PyMC's cannot be relied on."""
        density = self.density
        if (
            not self._whole
            or suspects(density)
            or len(self._angles)
            or density.prior != density.names
            or not has_own_term(density)
        ):
            return None
        points = density.prior_draws(count, rng)
        return points[:, self.moving] if len(points) and np.isfinite(points).all() else None

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        points = self.prior_draws(count, rng)
        return self.starts(count, rng) if points is None else points  # a stray underflow, in one draw of many

    def terms(self, points: Array) -> Terms:
        log_prior, log_likelihood = self._source.terms(self._embed(points, 1))
        return Terms(log_prior + self._window(points)[0], log_likelihood)

    def heights(self, points: Array) -> Array:
        return self.terms(points).log_joint

    def gradient(self, points: Array, beta: float) -> TermsAndGradient:
        log_prior, log_likelihood, gradient = self._source.gradient(self._embed(points, self.gradient_price), beta)
        gradient = gradient if self.size == self.density.size else gradient[:, self.moving]
        log_window, window_gradient = self._window(points)
        gradient[:, self._angles] += window_gradient
        return TermsAndGradient(log_prior + log_window, log_likelihood, gradient)

    def in_branches(self, points: Array, states: Array) -> TermsAndGradient:
        """The density with the discrete variables of each point held in one of their ``states``, and not summed."""
        assert isinstance(self._source, SummedOut)
        whole = self._source.branches(self._embed(points, self.gradient_price / self.states), states)
        found = self._source.density.gradient(whole)
        return found._replace(gradient=found.gradient[:, self.moving])

    def steering(self, points: Array, beta: float) -> Array:
        return self.gradient(points, beta).gradient

    def to_model(self, points: Array) -> Array:
        return points

    def complete(self, points: Array, rng: np.random.Generator) -> Array:
        """Whole points of the density, with the discrete variables drawn given the rest."""
        whole = self._embed(points, 0)
        return self._source.complete(whole, rng) if isinstance(self._source, SummedOut) else whole

    @property
    def work(self) -> float:
        """Operations for each point."""
        self._cost = self._cost or self._source.cost(scattered_points(self.density, 1, np.random.default_rng(0))[0])
        meter, work = self.density.meter, self._cost.work
        if np.isfinite(self.budget.meter.max_calls):
            return self.states * self.budget.seconds_per_call / SECONDS_PER_OPERATION
        if meter.python_seconds:  # in round numbers, so that runs seldom differ by the machine's mood
            each = meter.python_seconds / meter.calls / SECONDS_PER_OPERATION
            work = self.states * 1.5 ** round(np.emath.logn(1.5, each))
        return work + BOOKKEEPING * self.size

    @property
    def states(self) -> int:
        """Of the discrete variables, each of which takes a call of the model."""
        return self._source.states if isinstance(self._source, SummedOut) else 1

    @cached_property
    def is_costly(self) -> bool:
        return self.density.runs_users_python or self.work > COSTLY

    @property
    def is_slow_to_bridge(self) -> bool:
        return self.is_costly or self.work * GRADIENT > SLOW_TO_BRIDGE

    @property
    def can_be_bridged(self) -> bool:
        work = BRIDGING_GRADIENTS * self.size**0.5 * self.gradient_price * self.work
        return work * SECONDS_PER_OPERATION < self.budget.left

    @property
    def gradient_price(self) -> float:
        """In evaluations of the density."""
        if not self.density.has_gradient:
            return 1 + 2 * self.size
        return 1 if self.density.runs_users_python else GRADIENT  # such calls are all timed alike

    @cached_property
    def is_global(self) -> Array:
        """Coordinates of small variables, which tend to govern the large ones."""
        sizes = [part.stop - part.start for part in self.density.slices.values()]
        return np.repeat(np.less_equal(sizes, 3), sizes)[self.moving]

    def _embed(self, points: Array, price: float) -> Array:
        if self.size != self.density.size:
            points, moving = np.tile(self._given, (len(points), 1)), points
            points[:, self.moving] = moving
        self._cost = self._cost or self._source.cost(points[0])
        self.charge(len(points), price)
        return points

    def charge(self, count: int, price: float) -> None:
        """Pay for ``price`` evaluations at each of ``count`` points."""
        work = count * self.work
        assert self._cost is not None
        self.budget.charge(price * (work + self._cost.overhead + 50_000), price * count * self.states)

    def _window(self, points: Array) -> tuple[Array | float, Array | float]:
        """Keep one period of an angle's repeating density, by a smooth window whose shifted copies sum to 1."""
        if not len(self._angles):
            return 0.0, 0.0
        rise = (np.pi + points[:, self._angles]) / WINDOW_EDGE
        fall = (np.pi - points[:, self._angles]) / WINDOW_EDGE
        log_window = log_expit(rise) + log_expit(fall) + np.log1p(-np.exp(-2 * np.pi / WINDOW_EDGE))
        return log_window.sum(1), (expit(-rise) - expit(-fall)) / WINDOW_EDGE
