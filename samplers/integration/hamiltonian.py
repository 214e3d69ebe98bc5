"""Hamiltonian Monte Carlo for a whole population of particles at once (Neal, 2011)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.flows.layers import Linear, fit_linear
from bayesmodels.samplers.integration.integrand import Target

MOST_LEAPS = 32
ACCEPTANCE = 0.78
STRAIGHTNESS = 0.7  # final speed along the path over the average speed; a quarter of a Gaussian orbit has 0.79


@dataclass(frozen=True)
class Particles:
    points: Array
    log_start: Array
    log_ratio: Array
    force: Array

    @classmethod
    def at(cls, target: Target, points: Array, beta: float) -> "Particles":
        log_start, log_ratio, force = target.gradient(points, beta)
        return cls(points, log_start, log_ratio, _finite(force))

    def replaced(self, rows: Array, other: "Particles") -> "Particles":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Particles(*[np.where(rows, new.T, old.T).T for old, new in pairs])


@dataclass(frozen=True)
class CrossFitted:
    """Each half of the particles moves in units fitted to the other. Units fitted to itself would bias it by nats."""

    halves: tuple[Linear, Linear]

    @classmethod
    def fit(cls, points: Array, force: Array) -> "CrossFitted":
        first, second = map(partial(fit_linear, widest=3), np.split(points, 2), np.split(force, 2))
        return cls((second, first))

    def stretch(self, z: Array) -> Array:
        return self._each(Linear.stretch, z)

    def pull(self, gradient: Array) -> Array:
        return self._each(Linear.pull, gradient)

    def _each(self, function: Callable[[Linear, Array], Array], rows: Array) -> Array:
        half = len(rows) // 2
        return np.hstack([function(self.halves[0], rows[:half]).T, function(self.halves[1], rows[half:]).T]).T


@dataclass(frozen=True)
class Kernel:
    """How to move: in what units, with what step, and for how long."""

    metric: Linear | CrossFitted
    step: float
    duration: float = 1.5

    @classmethod
    def round(cls, size: int) -> "Kernel":
        return cls(Linear(np.zeros(size), np.ones(size)), step=min(1.0, 1.4 * size**-0.25))


def move(
    target: Target, old: Particles, beta: float, kernel: Kernel, rng: np.random.Generator
) -> tuple[Particles, Kernel, float]:
    """One transition of every particle, a kernel tuned by how it went, and the share that moved."""
    count, metric = len(old.points), kernel.metric
    leaps = int(np.clip(round(kernel.duration / kernel.step), 1, MOST_LEAPS))
    # Unequal steps avoid resonance, and the few short ones let particles into and out of narrow places.
    step = (kernel.step * rng.uniform(0.6, 1.3, count) * np.where(rng.random(count) < 0.1, 0.15, 1))[:, None]
    velocity = rng.standard_normal((target.size, count)).T
    energy = _squares(velocity) / 2 - old.log_start - beta * old.log_ratio
    points, force, travelled = old.points.copy(order="F"), old.force, np.zeros_like(velocity)
    for leap in range(leaps):
        velocity += (step if leap else step / 2) * metric.pull(force)
        points[:, : target.size] += step * metric.stretch(velocity)
        travelled += velocity
        if leap < leaps - 1:
            force = _finite(target.force(points, beta))
    new = Particles.at(target, points, beta)
    velocity += step / 2 * metric.pull(new.force)
    change = _squares(velocity) / 2 - new.log_start - beta * new.log_ratio - energy
    chance = np.exp(-np.maximum(np.nan_to_num(change, nan=np.inf), 0))
    accepted = rng.random(count) < chance

    step_size = min(kernel.step * np.exp(1.2 * (chance.mean() - ACCEPTANCE)), 1.3)
    duration = leaps * kernel.step if leaps == MOST_LEAPS else kernel.duration
    if accepted.any():
        mean_velocity = travelled[accepted] / leaps
        straightness = (mean_velocity * velocity[accepted]).sum() / _squares(mean_velocity).sum()
        duration *= np.exp(np.clip(straightness - STRAIGHTNESS, -0.3, 0.3))
    tuned = replace(kernel, step=step_size, duration=float(np.clip(duration, step_size, 4)))
    return old.replaced(accepted, new), tuned, float(accepted.mean())


def settle(
    target: Target, particles: Particles, kernel: Kernel, watched: Array, rng: np.random.Generator
) -> tuple[Particles, Kernel]:
    """Move at ``beta = 1``, in ever longer spells, until the density and the ``watched`` coordinates stop drifting."""

    def state() -> Array:
        values = np.column_stack(
            [particles.log_start, particles.log_ratio, particles.points[:, np.flatnonzero(watched)]]
        )
        return np.hstack([values, np.abs(values - np.median(values, axis=0))])  # a spread can drift too

    for spell in (2, 4, 8, 16, 32, 64, 128):
        before = state()
        for _ in range(spell):
            particles, kernel, _ = move(target, particles, 1.0, kernel, rng)
        change = state() - before
        if (
            np.abs(change.mean(0)) <= 3.5 * change.std(0) / np.sqrt(len(change))
        ).all() and spell > target.size**0.5 / 4:
            break
        kernel = replace(kernel, metric=CrossFitted.fit(particles.points[:, : target.size], particles.force))
    return particles, kernel


def _squares(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows)


def _finite(force: Array) -> Array:
    force = np.asfortranarray(force)
    return force if np.isfinite(force.sum()) else np.nan_to_num(force, posinf=0, neginf=0)
