"""A cheap, smooth stand-in for many subjects' likelihoods, on which their population can be explored.

Each likelihood is written as a sum of a few dozen equal Gaussian kernels, sum_m a_m N(x; c_m, H). Under a population
N(mean, covariance) its integral is then sum_m a_m N(c_m; mean, covariance + H), which stays smooth as a spread goes to
zero. The centres are posterior draws, pulled together by as much as the kernels spread them (Liu and West, 2001). So
under the reference, a sketch has the subject's true evidence, posterior mean and covariance.

No result rests on a sketch: importance weights correct whatever is found on it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration.effects.covering import Peaks, Reference
from bayesmodels.samplers.integration.effects.plate import (
    BLOCK,
    FAINTEST,
    Draws,
    Normals,
    quadratic_coefficients,
    quadratic_features,
)
from bayesmodels.samplers.integration.importance.mixture import Bell
from bayesmodels.samplers.weights import log_mean_exp, normalised, resample

WIDEST = 0.9  # of a kernel, as a share of the posterior's variance
CENTRES_PER_SUBJECT = 3  # within a narrow population, times the subjects, which keeps their summed noise small

type Pullback = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class Sketch:
    centres: Array
    """By subject, kernel and parameter."""
    log_masses: Array
    kernel: Array

    @cached_property
    def _parts(self) -> tuple[Array, Array, Array]:
        """Each subject's origin and largest mass, and its features about them, which single precision can hold."""
        origins, tops = self.centres.mean(1, keepdims=True), self.log_masses.max(1, keepdims=True)
        features = [quadratic_features((self.centres - origins).mT), (self.log_masses - tops)[:, None]]
        return origins.mT, tops, np.concatenate(features, axis=1, dtype=np.float32)

    def log_integrals(self, means: Array, covariances: Array) -> tuple[Array, Pullback]:
        """By subject and population, for ``means`` by subject, parameter and population.

        The pullback gives the gradient of a weighted sum of them, by the means and by the covariances.
        """
        (origins, tops, features), (subjects, size, total) = self._parts, means.shape
        _, precisions, log_heights = Normals.of(means, np.linalg.cholesky(covariances + self.kernel))
        offsets = means - origins
        pulls = _each(precisions, offsets)
        step = max(BLOCK // (total * features.shape[2]), 1)
        coefficients = np.ones((min(step, subjects), features.shape[1], total), np.float32)
        coefficients[:, size:-1] = quadratic_coefficients(precisions).T
        peaks, sums = np.empty((subjects, total)), np.empty((subjects, features.shape[1], total), np.float32)
        for first in range(0, subjects, step):
            own = features[rows := slice(first, first + step)].copy()
            coefficients[: len(own), :size] = pulls[rows]
            weights = own.mT @ coefficients[: len(own)]
            peaks[rows] = peak = weights.max(1)
            weights -= peak[:, None]
            np.exp(np.clip(weights, FAINTEST, 0, out=weights), out=weights)
            own[:, -1] = 1
            np.matmul(own, weights, out=sums[rows])

        def pullback(shares: Array) -> tuple[Array, Array]:
            """Both gradients follow from each subject's posterior moments, as in EM."""
            scaled, (i, j) = shares / sums[:, -1], np.triu_indices(size)
            firsts, seconds = scaled[:, None] * sums[:, :size], np.empty((total, size, size))
            seconds[:, i, j] = seconds[:, j, i] = np.einsum("sn,skn->nk", scaled.astype("f"), sums[:, size:-1])
            misses = firsts - shares[:, None] * offsets
            scatter = seconds - np.einsum("sin,sjn->nij", firsts + misses, offsets)
            scatter = (scatter + scatter.mT) / 2
            by_covariance = (precisions @ scatter @ precisions - shares.sum(0)[:, None, None] * precisions) / 2
            return _each(precisions, misses), by_covariance

        return peaks + np.log(sums[:, -1]) + tops + log_heights - np.einsum("sin,sin->sn", pulls, offsets) / 2, pullback


def _each(matrices: Array, vectors: Array) -> Array:
    """Each population's matrix times its vectors, which are by subject, parameter and population."""
    return np.einsum("ijn,sjn->sin", np.ascontiguousarray(np.moveaxis(matrices, 0, -1)), vectors)


def sketched(
    plate: Sequence[Draws],
    references: Sequence[Reference],
    peaks: Sequence[Peaks],
    count: int,
    rng: np.random.Generator,
    is_smooth: bool,
) -> Sketch:
    """``count`` kernels for each subject. A smooth sketch needs references that are normal, with one covariance."""
    bells = [[Bell(peak[0], peak[1:]) for peak in own] for own in peaks]
    thinned = [_thinned(*each, count, rng) for each in zip(plate, references, bells, strict=True)]
    log_z, posteriors, points = zip(*thinned, strict=True)
    means, whiten = np.array([each.mean for each in references]), np.linalg.inv(references[0].cholesky)
    # In units in which the reference is a standard normal.
    roots = whiten @ np.array([each.cholesky for each in posteriors])
    shifts = (np.array([each.centre for each in posteriors]) - means) @ whiten.T
    # A kernel must not blur a subject's separate peaks into one.
    pairs = zip(posteriors, bells, strict=True)
    widths = whiten @ np.array([min([y.cholesky for y in (x, *own[:1])], key=np.linalg.det) for x, own in pairs])
    blur = _blur(widths @ widths.mT, count) * is_smooth
    gain = np.linalg.inv(np.eye(len(blur)) - blur)  # from a kernel's posterior mean back to its centre
    narrowed = _mapped(np.eye(len(blur)) - np.linalg.solve(roots, np.linalg.solve(roots, blur).mT), _root)
    centres = (shifts[:, None] + np.array(points) @ (roots @ narrowed).mT) @ gain
    cholesky = references[0].cholesky
    centres, kernel = means[:, None] + centres @ cholesky.T, cholesky @ gain @ blur @ cholesky.T
    widened = np.linalg.cholesky(cholesky @ gain @ cholesky.T)
    log_densities = [
        (each._replace(cholesky=widened) if is_smooth else each).log_density(own)
        for each, own in zip(references, centres, strict=True)
    ]
    return Sketch(centres, np.array(log_z)[:, None] - np.log(count) - np.array(log_densities), kernel)


def _thinned(
    draws: Draws, reference: Reference, peaks: list[Bell], count: int, rng: np.random.Generator
) -> tuple[float, Bell, Array]:
    """The log evidence, the posterior's moments, and a few standardised draws.

    Their own mean and covariance are made 0 and 1, unless that would move them off their several peaks.
    """
    log_weights = reference.log_weights(draws)
    posterior = Bell.fit(draws.values, normalised(log_weights))
    distances = np.array([(bell.standardised(draws.values) ** 2).sum(0) for bell in peaks or [posterior]])
    order = np.lexsort([distances.min(0), distances.argmin(0)])  # so that each peak and its tails get their due
    z = posterior.standardised(draws.values[order[resample(log_weights[order], count, rng)]]).T
    if len(peaks) < 2:
        z -= z.mean(0)
        z @= _mapped(z.T @ z / count, lambda x: (x + 1e-6) ** -0.5)
    return float(log_mean_exp(log_weights)), posterior, z


def _blur(covariances: Array, count: int) -> Array:
    """The part of a typical posterior's covariance that the kernel takes.

    A spread can be near zero only along the *weak* axes, where a posterior is nearly as wide as the reference. There
    the kernel must be wide enough to leave any population a few centres for each subject. Wider, it would hide skew.
    """
    subjects = len(covariances)
    log_variances, axes = np.linalg.eigh(_mapped(covariances, lambda x: np.log(np.maximum(x, 1e-300))).mean(0))
    variances = np.exp(np.minimum(log_variances, 0))
    weak = max((variances**2).sum(), 1)
    widest = min((CENTRES_PER_SUBJECT * subjects / count) ** (2 / weak), WIDEST)
    return axes * variances * np.maximum(widest * variances**2, count**-0.5) @ axes.T


def _root(x: Array) -> Array:
    return np.sqrt(np.maximum(x, 0))


def _mapped(matrices: Array, function: Callable[[Array], Array]) -> Array:
    """A function of symmetric matrices, by way of their eigenvalues."""
    values, axes = np.linalg.eigh(matrices)
    return axes * function(values)[..., None, :] @ axes.mT
