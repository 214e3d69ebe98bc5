"""Hamiltonian Monte Carlo for a whole population of particles at once (Neal, 2011)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.flows.layers import Linear, fit_linear
from bayesmodels.samplers.integration.integrand import Target

MAX_LEAPFROG_STEPS = 32
ACCEPTANCE = 0.78
STRAIGHTNESS = 0.7  # final speed along the path over the average speed; a quarter of a Gaussian orbit has 0.79


@dataclass(frozen=True)
class Particles:
    points: Array
    log_start: Array
    log_ratio: Array
    gradient: Array

    @classmethod
    def at(cls, target: Target, points: Array, beta: float) -> "Particles":
        log_start, log_ratio, gradient = target.gradient(points, beta)
        return cls(points, log_start, log_ratio, _finite(gradient))

    def replaced(self, rows: Array, other: "Particles") -> "Particles":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Particles(*[np.where(rows, new.T, old.T).T for old, new in pairs])


@dataclass(frozen=True)
class CrossFitted:
    """Each half of the particles moves in units fitted to the other. Units fitted to itself would bias it by nats."""

    halves: tuple[Linear, Linear]

    @classmethod
    def fit(cls, points: Array, gradient: Array) -> "CrossFitted":
        first, second = map(partial(fit_linear, widest=3), np.split(points, 2), np.split(gradient, 2))
        return cls((second, first))

    def stretch(self, z: Array) -> Array:
        return self._each(Linear.stretch, z)

    def pull(self, gradient: Array) -> Array:
        return self._each(Linear.pull, gradient)

    def _each(self, function: Callable[[Linear, Array], Array], rows: Array) -> Array:
        half = len(rows) // 2
        return np.hstack([function(self.halves[0], rows[:half]).T, function(self.halves[1], rows[half:]).T]).T


@dataclass(frozen=True)
class Tuning:
    """How to move: in what units, with what step, and for how long."""

    metric: Linear | CrossFitted
    step: float
    duration: float = 1.5

    @classmethod
    def round(cls, size: int) -> "Tuning":
        return cls(Linear(np.zeros(size), np.ones(size)), step=min(1.0, 1.4 * size**-0.25))


def move(
    target: Target, old: Particles, beta: float, tuning: Tuning, rng: np.random.Generator
) -> tuple[Particles, Tuning, float]:
    """One transition of every particle, a tuning revised by how it went, and the share that moved."""
    count, metric = len(old.points), tuning.metric
    leapfrog_steps = int(np.clip(round(tuning.duration / tuning.step), 1, MAX_LEAPFROG_STEPS))
    # Unequal steps avoid resonance, and the few short ones let particles into and out of narrow places.
    step = (tuning.step * rng.uniform(0.6, 1.3, count) * np.where(rng.random(count) < 0.1, 0.15, 1))[:, None]
    velocity = rng.standard_normal((target.size, count)).T
    energy = _squares(velocity) / 2 - old.log_start - beta * old.log_ratio
    points, gradient, travelled = old.points.copy(order="F"), old.gradient, np.zeros_like(velocity)
    for k in range(leapfrog_steps):
        velocity += (step if k else step / 2) * metric.pull(gradient)
        points[:, : target.size] += step * metric.stretch(velocity)
        travelled += velocity
        if k < leapfrog_steps - 1:
            gradient = _finite(target.steering(points, beta))
    new = Particles.at(target, points, beta)
    velocity += step / 2 * metric.pull(new.gradient)
    change = _squares(velocity) / 2 - new.log_start - beta * new.log_ratio - energy
    chance = np.exp(-np.maximum(np.nan_to_num(change, nan=np.inf), 0))
    accepted = rng.random(count) < chance

    step_size = min(tuning.step * np.exp(1.2 * (chance.mean() - ACCEPTANCE)), 1.3)
    duration = leapfrog_steps * tuning.step if leapfrog_steps == MAX_LEAPFROG_STEPS else tuning.duration
    if accepted.any():
        mean_velocity = travelled[accepted] / leapfrog_steps
        straightness = (mean_velocity * velocity[accepted]).sum() / _squares(mean_velocity).sum()
        duration *= np.exp(np.clip(straightness - STRAIGHTNESS, -0.3, 0.3))
    tuned = replace(tuning, step=step_size, duration=float(np.clip(duration, step_size, 4)))
    return old.replaced(accepted, new), tuned, float(accepted.mean())


def settle(
    target: Target,
    particles: Particles,
    tuning: Tuning,
    watched: Array,
    spare: Callable[[], float],
    rng: np.random.Generator,
) -> tuple[Particles, Tuning]:
    """Move at ``beta = 1``, in ever longer spells, until the density and the ``watched`` coordinates stop drifting.

    It ends early if ``spare`` has no time left.
    """

    def state() -> Array:
        values = np.column_stack(
            [particles.log_start, particles.log_ratio, particles.points[:, np.flatnonzero(watched)]]
        )
        return np.hstack([values, np.abs(values - np.median(values, axis=0))])  # a spread can drift too

    for spell in (2, 4, 8, 16, 32, 64, 128):
        before = state()
        for _ in range(spell):
            if spare() < 0:
                return particles, tuning
            particles, tuning, _ = move(target, particles, 1.0, tuning, rng)
        change = state() - before
        if (
            np.abs(change.mean(0)) <= 3.5 * change.std(0) / np.sqrt(len(change))
        ).all() and spell > target.size**0.5 / 4:
            break
        tuning = replace(tuning, metric=CrossFitted.fit(particles.points[:, : target.size], particles.gradient))
    return particles, tuning


def _squares(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows)


def _finite(gradient: Array) -> Array:
    gradient = np.asfortranarray(gradient)
    return gradient if np.isfinite(gradient.sum()) else np.nan_to_num(gradient, posinf=0, neginf=0)
