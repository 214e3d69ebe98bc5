"""Sequential Monte Carlo by tempering (Del Moral, Doucet and Jasra, 2006).

Particles start as draws from a distribution that integrates to 1, and the likelihood is turned on by
degrees, as its power beta rises from 0 to 1. At each stage they are weighted by the rise, resampled
and moved. The product of the mean weights estimates the evidence.

The particles live on islands that never exchange any, so the islands' estimates are independent and
their spread is the error. A run that tunes itself on its own particles is slightly biased. One that
follows an earlier run's schedule is not.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.integration.hamiltonian import CrossFitted, Particles, Tuning, move
from bayesmodels.samplers.integration.integrand import Target
from bayesmodels.samplers.weights import largest_power, log_mean_exp, resample

KEPT = 0.6  # the effective share of the particles that each stage keeps
FORGOTTEN = 0.35  # moves go on until a particle's likelihood has this correlation with its old one
MAX_MOVES = 6


@dataclass(frozen=True)
class Stage:
    beta: float
    tunings: tuple[Tuning, ...]


@dataclass(frozen=True)
class Run:
    points: Array
    """The last particles on the target's scale, island by island."""
    log_z: Array
    """Each island's estimate."""
    schedule: tuple[Stage, ...]


def temper(
    target: Target,
    islands: int,
    each: int,
    rng: np.random.Generator,
    *,
    schedule: tuple[Stage, ...] = (),
    fit_metric: bool = True,
    hasty: bool = False,
    surplus: int = 1,
    spare: Callable[[], float] = lambda: np.inf,
) -> Run:
    """Carry ``islands * each`` particles from the target's start to its end.

    A ``hasty`` run takes longer strides and fewer moves. It still finds the posterior, but its estimate runs low.
    The first stage chooses among ``surplus`` times as many draws, which is the cheapest way to find narrow modes.
    Strides also lengthen as far as is needed to finish within the seconds that ``spare`` has left.
    """
    points = target.draw(islands * each * surplus, rng)
    log_ratio = target.terms(points).log_likelihood
    beta, log_z, tuning, stages = 0.0, np.zeros(islands), Tuning.round(target.size), list[Stage]()
    allowance = spare()
    while beta < 1:
        if not np.isfinite(log_ratio).any() or len(stages) > 100 + 80 * target.size**0.5:
            raise ModelError(
                "Tempering could not reach the posterior: the likelihood is zero on nearly all of the prior, or the "
                "posterior is improper. Check that the data lie in the likelihood's support, and narrow the priors."
            )
        if schedule:
            rise = schedule[len(stages)].beta - beta
        else:
            rise = largest_power(
                log_ratio,
                (KEPT / 3 if hasty else KEPT) * min(np.isfinite(log_ratio).sum(), 2 * islands * each),
                1 - beta,
            )
            if stages and np.isfinite(allowance):
                affordable = spare() / (allowance - spare()) * len(stages)
                rise = max(rise, beta ** (1 - 1 / max(affordable, 1)) - beta)
        beta = 1.0 if beta + rise > 1 - 1e-12 else beta + rise
        log_weights = rise * log_ratio.reshape(islands, -1)
        log_z += log_mean_exp(log_weights)
        alive = np.isfinite(log_weights).any(1)  # an island that dies counts as zero, and follows another from then on
        sources = np.where(alive, np.arange(islands), alive.argmax())
        points = points[
            np.concatenate([i * log_weights.shape[1] + resample(log_weights[i], each, rng) for i in sources])
        ]
        if schedule and not schedule[len(stages)].tunings:
            stages.append(Stage(beta, ()))
            continue

        particles = Particles.at(target, points, beta)
        if schedule:
            tunings = schedule[len(stages)].tunings
            for tuning in tunings:
                particles = move(target, particles, beta, tuning, rng)[0]
        else:
            if fit_metric:
                tuning = replace(tuning, metric=CrossFitted.fit(points[:, : target.size], particles.gradient))
            particles, tuning, tunings = _move_until_mixed(
                target, particles, beta, tuning, 2 if hasty else MAX_MOVES, rng
            )
        points, log_ratio = particles.points, particles.log_ratio
        stages.append(Stage(beta, tunings))
    return Run(points, log_z, tuple(stages))


def _move_until_mixed(
    target: Target, particles: Particles, beta: float, tuning: Tuning, most: int, rng: np.random.Generator
) -> tuple[Particles, Tuning, tuple[Tuning, ...]]:
    before, used = particles.log_ratio.argsort().argsort(), list[Tuning]()
    while len(used) < most:
        moved, tuned, share = move(target, particles, beta, tuning, rng)
        if share > 0.2 or tuning.step < 1e-6:  # a move that nearly all refused only serves to shorten the step
            used.append(tuning)
        particles, tuning = moved, tuned
        if used and np.corrcoef(before, particles.log_ratio.argsort().argsort())[0, 1] < FORGOTTEN:
            break
    return particles, tuning, tuple(used)
