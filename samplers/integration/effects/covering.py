"""Draws of one subject's parameters that cover every population that matters.

The *reference* is a distribution about as wide as those populations together. Draws that follow the subject's posterior
under it serve for all of them, but for a population so narrow that few draws fall within it. That one gets its own.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.integration.effects.plate import COPIES, NOWHERE, Draws, Normals, even_draws, pick
from bayesmodels.samplers.integration.importance.mixture import Bell, Mixture, Part, Sample, fit_bells
from bayesmodels.samplers.numerics.ascent import ascend, by_differences
from bayesmodels.samplers.numerics.gaussians import heavy_draws, heavy_log_density, standard_normal_log_density
from bayesmodels.samplers.numerics.sobol import power_of_two, shifted_copies
from bayesmodels.samplers.weights import effective_size, largest_power, log_mean_exp, normalised

type LogLikelihood = Callable[[Array], Array]
type Peaks = Iterable[Array]  # each is a row for its centre, above the Cholesky factor of its width

BELLS, PEAK_SHARE = 4, 1 / 16
WIDE_SHARE, POPULATION_SHARE = 1 / 8, 1 / 8  # of a proposal: a bell twice as wide as the posterior, and the population
FIRST_DRAWS, DRAWS_PER_PARAMETER, MAX_STEP_DRAWS = 512, 160, 2**14  # in one step towards the posterior
MAX_STEPS, PATIENCE = 40, 3  # steps in all, and those after which the draws are doubled
KEPT = 1 / 8  # the effective share of the draws that a step keeps, so that no mode is lost on the way
EFFECTIVE_PER_PARAMETER = 50  # draws that are enough to fit a proposal to, however small their share
FEW_PARAMETERS, CLIMBS = 8, 8  # above that many, climbs find the posterior more surely than draws do
NARROW_HEAVINESS = 0.5  # of the tails of the draws for one population, in one dimension


class Reference(NamedTuple):
    """A normal distribution, or with ``is_heavy`` a bell's tails."""

    mean: Array
    cholesky: Array
    is_heavy: bool = False

    @property
    def bell(self) -> Bell:
        return Bell(self.mean, self.cholesky)

    def log_density(self, x: Array) -> Array:
        if self.is_heavy:
            return self.bell.log_density(x)
        return standard_normal_log_density(self.bell.standardised(x).T) - np.log(self.cholesky.diagonal()).sum()

    def log_weights(self, draws: Draws) -> Array:
        return np.fmax(draws.log_ratios + self.log_density(draws.values), -np.inf)


def cover(
    log_likelihood: LogLikelihood,
    rng: np.random.Generator,
    *,
    reference: Reference,
    earlier: Draws | None = None,
    count: int = 0,
    peaks: Peaks = (),
) -> Draws:
    """Close in on the posterior, from the ``earlier`` draws or the reference. Then make ``count`` new draws, if any.

    Each of the known ``peaks`` has a share of every proposal.
    """
    size = len(reference.mean)
    if not size:
        if not np.isfinite(value := log_likelihood(np.empty((1, 0)))).all():
            raise ModelError("its likelihood is zero or undefined")
        return Draws(np.empty((COPIES, 0)), value.repeat(COPIES))
    each = max(FIRST_DRAWS, power_of_two(DRAWS_PER_PARAMETER * size))
    draws = earlier or _first_draws(log_likelihood, reference, each, rng)
    for step in range(MAX_STEPS):
        if is_covered(draws, reference):
            break
        number = min(each << step // PATIENCE, max(each, MAX_STEP_DRAWS))
        draws = drawn(log_likelihood, _with_peaks(proposal(draws, reference, rng), peaks), number, rng)
    return drawn(log_likelihood, _with_peaks(proposal(draws, reference, rng), peaks), count, rng) if count else draws


def _with_peaks(q: Mixture, peaks: Peaks) -> Mixture:
    parts = [Part.of(Bell(peak[0], peak[1:]), PEAK_SHARE) for peak in peaks]
    return Mixture((*[part.times(1 - PEAK_SHARE * len(parts)) for part in q.parts], *parts))


def is_covered(draws: Draws, reference: Reference) -> bool:
    """Whether the draws are worth enough, under the reference, to show the posterior's shape."""
    count, size = draws.values.shape
    return effective_size(reference.log_weights(draws)) > min(KEPT * count, EFFECTIVE_PER_PARAMETER * size)


def drawn(log_likelihood: LogLikelihood, q: Mixture, count: int, rng: np.random.Generator) -> Draws:
    values, log_q = even_draws(q, count, rng)
    return Draws(values, log_likelihood(values) - log_q)


def _first_draws(log_likelihood: LogLikelihood, reference: Reference, count: int, rng: np.random.Generator) -> Draws:
    size, bell = len(reference.mean), reference.bell
    draws = drawn(log_likelihood, Mixture.of(bell), count, rng)
    while np.isfinite(draws.log_ratios).sum() <= 4 * size:  # a wall may leave little room
        if len(draws.values) > MAX_STEP_DRAWS:
            raise ModelError("its likelihood is zero or undefined at nearly every value tried")
        draws = drawn(log_likelihood, Mixture.of(Bell(bell.centre, 2 * bell.cholesky)), 8 * len(draws.values), rng)
    if size <= FEW_PARAMETERS:
        return draws

    def heights(x: Array) -> Array:
        return np.fmax(log_likelihood(x) + reference.log_density(x), -np.inf)

    starts = draws.values[np.argsort(-reference.log_weights(draws))[:CLIMBS]]
    summits = ascend(heights, by_differences(heights), starts, np.linalg.norm(bell.cholesky, axis=1))
    peak = Bell.at_highest(summits, heights)
    return drawn(log_likelihood, defended(Part.of(peak), peak, bell), count, rng) if peak else draws


def proposal(draws: Draws, reference: Reference, rng: np.random.Generator) -> Mixture:
    """A mixture fitted to the posterior. Weights that are too uneven are flattened, so it moves there by stages."""
    log_weights = reference.log_weights(draws)
    if not is_covered(draws, reference):
        log_weights *= largest_power(log_weights, KEPT * len(log_weights))
    sample = Sample.of(draws.values, log_weights, rng)
    return defended(fit_bells(sample, rng, most=BELLS), Bell.fit(*sample), reference.bell)


def defended(fitted: Part, whole: Bell, population: Bell) -> Mixture:
    """A likelihood that levels off leaves the population's tails, so that is a part of every proposal."""
    wide = Part.of(Bell(whole.centre, 2 * whole.cholesky), WIDE_SHARE)
    return Mixture((fitted.times(1 - WIDE_SHARE - POPULATION_SHARE), wide, Part.of(population, POPULATION_SHARE)))


def site(draws: Draws, reference: Reference) -> tuple[Array, Array]:
    """The precision and shift of the Gaussian likelihood that would give the posterior's mean and covariance."""
    posterior = Bell.fit(draws.values, normalised(reference.log_weights(draws)))
    root, whiten = reference.bell.standardised(reference.mean + posterior.cholesky.T), np.linalg.inv(reference.cholesky)
    variances, axes = np.linalg.eigh(root @ root.T)
    precision = whiten.T @ (axes * np.maximum(1 / variances - 1, 0)) @ axes.T @ whiten
    return precision, precision @ posterior.centre + whiten.T @ whiten @ (posterior.centre - reference.mean)


def one_by_one(
    log_likelihood: LogLikelihood, rng: np.random.Generator, *, site: tuple[Array, Array], normals: Normals, count: int
) -> tuple[Array, Array]:
    """Under each population, the log integral and a posterior draw, from ``count`` draws of its own.

    They come from the population times the Gaussian ``site``, and so close up as the population does.
    """
    (total, size), (precision, shift) = normals.means.shape, site
    uppers = np.linalg.cholesky(normals.precisions + precision).mT
    roots = np.linalg.inv(uppers)
    moves = roots @ roots.mT @ (shift - normals.means @ precision)[..., None]
    heaviness = NARROW_HEAVINESS / size**0.25
    z = heavy_draws(special.ndtri(shifted_copies(np.arange(size), total, count, rng)), heaviness).swapaxes(0, 1)
    offsets = moves + roots @ z
    log_q = heavy_log_density(z, heaviness).sum(1) + np.log(uppers.diagonal(0, 1, 2)).sum(1)[:, None]
    log_prior = normals.log_heights[:, None] - (offsets * (normals.precisions @ offsets)).sum(1) / 2
    x = offsets.mT + normals.means[:, None]
    log_weights = np.fmax(log_likelihood(x.reshape(-1, size)).reshape(total, count) + log_prior - log_q, NOWHERE)
    return log_mean_exp(log_weights), x[np.arange(total), pick(normalised(log_weights), rng.random((total, 1)))]
