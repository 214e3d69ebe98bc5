"""One integral inside another: the effects given the hyperparameters, and then the hyperparameters."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration.budget import Aim
from bayesmodels.samplers.integration.effects.conditional import Peaks
from bayesmodels.samplers.integration.effects.marginal import Marginal
from bayesmodels.samplers.integration.effects.population import Population
from bayesmodels.samplers.integration.importance.lookout import look_out, searched, with_doubts
from bayesmodels.samplers.integration.importance.mixture import Bell
from bayesmodels.samplers.integration.importance.pool import Estimate
from bayesmodels.samplers.integration.importance.sampler import MANY_EFFECTIVE, POOR, CannotVouch, Sampler
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.recognition.effects import Effects
from bayesmodels.samplers.recognition.plates import own_values

MANY_SUBJECTS = 20  # from which the population is usually narrow enough for one set of draws to cover it
HEAVY_SUBJECT = 1000  # operations for one subject's likelihood, from which it pays to evaluate that only once
HOPELESS = 0.05  # a share of the posterior that the effects' draws do not reach
NOISY = 4  # times the spread of weights whose largest have not been seen
FAR_FROM_GAUSSIAN = "Given the hyperparameters, the other parameters are far from Gaussian. Raise the budget."
PROBES, FURTHER = 16, 1.5  # values of the hyperparameters at which the proposal is tried, and their spread in SDs
TAIL, FADED = 6, 9  # standard deviations out, and the nats that the population's density must have lost there
TYPICAL = 64  # values of the hyperparameters, which stand for their posterior


def nested(
    integrand: Integrand, effects: Effects, aim: Aim, draws: int, rng: np.random.Generator
) -> tuple[Estimate, Array]:
    """The estimate, and whole posterior points."""
    marginal = Marginal(integrand, effects, rng)
    sampler = Sampler(marginal, aim, rng)
    if effects.is_gaussian:
        searched(sampler)
        return _finished(sampler, aim, 0.0), marginal.complete(sampler.draws(draws))

    bell, subjects = sampler.first, effects.groups.max() + 1
    peaks = marginal.peaks_at(bell.centre)
    log_z = marginal.heights(bell.centre[None])[0] - bell.log_density(bell.centre[None])[0]
    if look_out(sampler, bell.centre, bell.draw(rng.random((1000, marginal.size))), log_z):
        raise CannotVouch("the hyperparameters have several separate peaks")
    is_heavy = subjects >= MANY_SUBJECTS and integrand.work > HEAVY_SUBJECT * subjects
    if is_heavy and _fades_quickly(marginal, bell) and (own := own_values(integrand.density, effects, marginal.start)):
        with suppress(CannotVouch):
            return _by_plate(Population(marginal, own, rng), peaks, sampler, draws)
    typical = bell.centre + rng.standard_normal((TYPICAL, marginal.size)) @ bell.cholesky.T
    try:
        probes = bell.centre + FURTHER * (typical[:PROBES] - bell.centre)
        if not (unreached := marginal.calibrate(peaks, probes, max(aim.tolerance, aim.enough))) < HOPELESS:
            raise CannotVouch("the effects have several peaks, or long tails")
    except CannotVouch as cause:
        if not integrand.can_be_bridged:  # from the prior. From here it may yet be
            cause.near = marginal.rough_points(typical)
        raise
    sampler.restart(marginal, bell)
    found = _finished(sampler, aim, unreached)
    if marginal.is_noisy or (found.effective < MANY_EFFECTIVE and found.efficiency < POOR):
        found = replace(found, mcse=max(NOISY * found.mcse, marginal.noise), doubts=(FAR_FROM_GAUSSIAN,))
    return found, marginal.complete(sampler.draws(draws))


def _fades_quickly(marginal: Marginal, bell: Bell) -> bool:
    """Whether the population is well determined. No one set of draws covers a spread that may be next to zero."""
    covariance = bell.cholesky @ bell.cholesky.T
    lines = covariance / covariance.diagonal()[:, None] ** 0.5
    heights = marginal.terms(bell.centre + TAIL * np.vstack([0 * lines[0], lines, -lines])).log_joint
    return not (heights[1:] > heights[0] - FADED).any()


def _by_plate(population: Population, peaks: Peaks, sampler: Sampler, draws: int) -> tuple[Estimate, Array]:
    aim = sampler.aim
    bell = population.adapt(sampler.first, peaks, max(aim.tolerance, aim.enough))
    sampler.restart(population, bell)
    error = np.sqrt(population.variance(bell.centre[None]))
    found = _finished(sampler, replace(aim, tolerance=max(aim.tolerance, error)), 0.0)
    error = np.sqrt(population.variance(sampler.draws(TYPICAL)))
    return replace(found, mcse=float(np.hypot(found.mcse, error))), population.complete(sampler.draws(draws))


def _finished(sampler: Sampler, aim: Aim, unreached: float) -> Estimate:
    """What could not be evaluated or reached is a one-sided error. It is added, unless it would be the main one."""
    found = sampler.refine(replace(aim, tolerance=aim.tolerance - min(unreached, aim.tolerance / 2)))
    unsure = unreached + sampler.pool.unknown_share()
    if unsure > max(found.mcse, aim.tolerance):
        raise CannotVouch("the effects could not be integrated over part of the posterior")
    return with_doubts(replace(found, mcse=found.mcse + unsure), sampler)
