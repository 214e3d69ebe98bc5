"""The second level averaged over the spreads between subjects, which a study never knows exactly.

Given the spreads, all else is Gaussian. So they alone are drawn, and weighted by their exact posterior. That is far
from Gaussian, since the data seldom rule out a spread of zero. Each is therefore drawn from its own profile on a grid.
"""

from typing import NamedTuple

import numpy as np

from bayesmodels.comparisons.peb.algebra import Estimate, Hierarchy, free_energy, given, variances_of
from bayesmodels.samplers.base import Array
from bayesmodels.samplers.numerics.sobol import Sobol, power_of_two
from bayesmodels.samplers.weights import effective_size, largest_power, log_mean_exp, normalised, pooled

POINTS_PER_SPREAD, MAX_POINTS, COPIES = 64, 256, 4
EDGES = np.sinh(np.linspace(-6, 6, 241)) / 10  # of the grid's cells: fine at the peak, and out to 20 either side
TEMPER = 0.9  # the power of a profile. It ignores the other spreads' uncertainty, and so is a little narrow
KEPT = 1 / 4  # the least effective share of the points, when moments are averaged over them
FEWEST = 8  # effective points, below which the average is in doubt


class Average(NamedTuple):
    """Moments of the effects and of each subject's parameters, and the log Bayes factor against the first level."""

    mean: Array
    covariance: Array
    subject_means: Array
    subject_covariances: Array
    log_factor: float
    mcse: float
    warnings: tuple[str, ...] = ()


def profiles(h: Hierarchy, peak: Array, estimate: Estimate) -> Array:
    """About how probable each cell of the grid is for each log precision, while the others stay at the peak.

    A subject's pull on a parameter has the variance ``sharpness``, and says how much more spread is wanted.
    """
    log_precisions = peak[:, None] + (EDGES[1:] + EDGES[:-1]) / 2
    sharpness = np.linalg.diagonal(estimate.weights - estimate.weights @ estimate.uncertainty @ estimate.weights)
    heights = -((log_precisions / h.log_precision_sd) ** 2) / 2
    for k, component in enumerate(h.components):
        change = (variances_of(log_precisions[component]) - estimate.variances[k])[:, None]
        widening = np.maximum(1 + change * sharpness[:, k], 1e-12)
        heights[component] += (change * estimate.pulls[:, k] ** 2 / widening - np.log(widening)).sum(1) / 2
    return normalised(TEMPER * heights + np.log(np.diff(EDGES)))


def at_peak(h: Hierarchy, peak: Array, as_fitted: Hierarchy) -> Average:
    """As in SPM, the spreads are taken as known, and so are the effects when the subjects are updated.

    That update starts from the posteriors ``as_fitted``, and not from the narrowed ones in ``h``.
    """
    estimate, loadings = given(h, peak), as_fitted.loadings
    covariances = np.linalg.inv(loadings.mT @ loadings + np.diag(1 / estimate.variances))
    pulls = np.vecmat(as_fitted.readings - np.matvec(loadings, estimate.expected), loadings)
    means = estimate.expected + np.matvec(covariances, pulls)
    return Average(estimate.mean, estimate.covariance, means, covariances, free_energy(h, peak), 0.0)


def averaged(h: Hierarchy, peak: Array) -> Average:
    """Integrate over the log precisions. The points are fixed, so PEB needs no seed."""
    points, log_proposal = _points(h, peak)
    log_prior_volume = len(peak) * np.log(h.log_precision_sd * np.sqrt(2 * np.pi))
    log_weights, effects, subjects = _gathered(h, points, log_proposal + log_prior_volume, 1)
    log_factor, mcse = pooled(log_mean_exp(log_weights.reshape(COPIES, -1)))
    if (power := largest_power(log_weights, KEPT * len(points))) < 1:
        # Weights that are too uneven are flattened, towards the profiles' answer.
        _, effects, subjects = _gathered(h, points, log_proposal, power)
    doubts = (
        "The spreads between subjects depend too much on each other to be averaged over. Choose fewer parameters or "
        "variances, or sample the result's model with 'nuts'.",
    ) * (effective_size(log_weights) < FEWEST)
    return Average(*effects.moments, *subjects.moments, log_factor, mcse, doubts)


def _points(h: Hierarchy, peak: Array) -> tuple[Array, Array]:
    """Evenly spread draws from the profiles, copy by copy, and their log density."""
    count = min(power_of_two(POINTS_PER_SPREAD * len(peak)), MAX_POINTS)
    cube = Sobol(len(peak), np.random.default_rng(0), COPIES).take(count // COPIES)
    offsets, log_density = np.empty(cube.shape), np.zeros(count)
    for k, shares in enumerate(profiles(h, peak, given(h, peak))):
        offsets[:, k] = np.interp(cube[:, k], np.append(0, shares.cumsum()), EDGES)
        log_density += np.log((shares / np.diff(EDGES))[np.searchsorted(EDGES[1:-1], offsets[:, k])])
    return peak + offsets, log_density


def _gathered(h: Hierarchy, points: Array, log_divisors: Array, power: float) -> tuple[Array, "_Mixture", "_Mixture"]:
    """The points' log weights, and the effects and subjects averaged under a power of them."""
    log_weights, effects, subjects = -log_divisors, _Mixture(), _Mixture()
    for k, point in enumerate(points):
        estimate = given(h, point)
        log_weights[k] += estimate.log_joint
        effects.add(power * log_weights[k], estimate.mean, estimate.covariance)
        subjects.add(power * log_weights[k], *subject_moments(estimate))
    return log_weights, effects, subjects


def subject_moments(estimate: Estimate) -> tuple[Array, Array]:
    """Each subject's posterior at given spreads, with the uncertainty of the effects."""
    kept = np.eye(len(estimate.variances)) - estimate.variances[:, None] * estimate.weights
    covariances = kept * estimate.variances + kept @ estimate.uncertainty @ kept.mT
    return estimate.expected + estimate.variances * estimate.pulls, covariances


class _Mixture:
    """The moments of weighted Gaussians, gathered one at a time."""

    def __init__(self) -> None:
        self.log_total, self.moments = -np.inf, (np.zeros(1), np.zeros(1))

    def add(self, log_weight: float, mean: Array, covariance: Array) -> None:
        self.log_total = np.logaddexp(self.log_total, log_weight)
        share, (before, spread) = np.exp(log_weight - self.log_total), self.moments
        gap = mean - before
        between = share * gap[..., None] * gap[..., None, :]
        self.moments = before + share * gap, (1 - share) * (spread + between) + share * covariance
