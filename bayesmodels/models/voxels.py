"""Variational Bayes for ``autoregressive_glm`` at every voxel at once (Penny, Kiebel and Friston, 2003).

With residuals e = y - X w and the filter c = (1, -autoregression), the innovations' sum of squares is
the sum over lags i, j of c_i c_j (e at lag i)·(e at lag j). So the data enter only through products of
lagged series, which are found once. Weights, autoregression and precision are then updated in turn.

The voxels share their priors, and so each prior can be estimated from all of them: empirical Bayes.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesmodels.samplers.base import Array

WEIGHT_TOLERANCE = 1e-4  # the largest change in any weight, in its posterior SDs
MAX_SWEEPS = 200  # bounds the time where nearly collinear regressors make the updates crawl
CHUNK = 2**20  # numbers in the largest array of a group of voxels


@dataclass(frozen=True, kw_only=True)
class Priors:
    """The arguments of ``autoregressive_glm`` that all voxels share."""

    weight_sigma: Array
    autoregression_sigma: Array
    noise_prior: tuple[float, float]


class Voxels:
    """The lagged products of some voxels' series, and their posteriors. Axes: voxel v, lags i j, regressors k l."""

    def __init__(self, series: Array, lagged_design: Array, contrast: Array):
        lags, self.scans, _ = lagged_design.shape
        y = np.stack([series[:, lags - 1 - i :][:, : self.scans] for i in range(lags)], axis=1, dtype=float)
        # Products of what least squares leaves over keep their digits, however large the baseline.
        self.offset = y[:, 0] @ np.linalg.pinv(lagged_design[0]).T
        y -= np.tensordot(self.offset, lagged_design, (1, 2))
        self.contrast, self.yy = contrast, y @ y.mT
        self.xy = np.einsum("itk,vjt->vijk", lagged_design, y, optimize=True)
        self.xx = np.einsum("itk,jtl->ijkl", lagged_design, lagged_design, optimize=True)
        self.filter = np.zeros((len(y), lags, lags))  # E[c c']
        self.filter[:, 0, 0] = 1
        self.squares = np.maximum(self.yy[:, 0, 0], 1e-20 * series.var(1, dtype=float))
        self.precision, self.weights = self.scans / self.squares, self.offset

    def update(self, priors: Priors) -> float:
        """One sweep. Returns how far the weights moved."""
        weighted = self.precision[:, None, None] * self.filter
        covariance = np.linalg.inv(np.tensordot(weighted, self.xx) + np.diag(priors.weight_sigma**-2))
        gradient = np.einsum("vij,vijk->vk", weighted, self.xy) - self.offset / priors.weight_sigma**2
        shift, before = np.matvec(covariance, gradient), self.weights
        self.weights, self.weights_variances = self.offset + shift, covariance.diagonal(0, 1, 2).copy()
        self.effect_variance = covariance @ self.contrast @ self.contrast

        cross = np.einsum("vijk,vk->vij", self.xy, shift)
        second_moment = covariance + shift[:, :, None] * shift[:, None]
        products = self.yy - cross - cross.mT + np.tensordot(second_moment, self.xx, ((1, 2), (2, 3)))
        weighted = self.precision[:, None, None] * products
        covariance = np.linalg.inv(weighted[:, 1:, 1:] + np.diag(priors.autoregression_sigma**-2))
        self.autoregression = np.matvec(covariance, weighted[:, 1:, 0])
        self.autoregression_variances = covariance.diagonal(0, 1, 2).copy()
        c = np.hstack([np.ones((len(shift), 1)), -self.autoregression])
        self.filter = c[:, :, None] * c[:, None]
        self.filter[:, 1:, 1:] += covariance

        self.squares, (shape, rate) = (self.filter * products).sum((1, 2)), priors.noise_prior
        self.precision = (shape + self.scans / 2) / (rate + self.squares / 2)
        return float((np.abs(self.weights - before) / np.sqrt(self.weights_variances)).max())


def fit_voxels(series: Array, design: Array, contrast: Array, order: int) -> tuple[list[Voxels], Priors, bool]:
    """The posteriors in groups of voxels, the priors that they were found under, and whether they settled."""
    lagged = np.stack([design[order - i : len(design) - i] for i in range(order + 1)])
    size = max(CHUNK // max(design.shape[1] ** 2, lagged[..., 0].size), 1)
    groups = [Voxels(series[first : first + size], lagged, contrast) for first in range(0, len(series), size)]
    typical = gather(groups, "squares").mean() / len(design) / (design**2).sum(0)
    priors = Priors(
        weight_sigma=np.sqrt((gather(groups, "weights") ** 2).mean(0) + typical),
        autoregression_sigma=np.full(order, 0.5),
        noise_prior=_noise_prior(groups),
    )
    for sweep in range(MAX_SWEEPS):
        if sweep:
            priors = Priors(
                weight_sigma=_width(groups, "weights", priors.weight_sigma),
                autoregression_sigma=_width(groups, "autoregression", priors.autoregression_sigma),
                noise_prior=_noise_prior(groups),
            )
        if max([group.update(priors) for group in groups]) < WEIGHT_TOLERANCE and sweep > 1:
            return groups, priors, True
    return groups, priors, False


def gather(groups: list[Voxels], name: str) -> Array:
    return np.concatenate([getattr(group, name) for group in groups])


def _width(groups: list[Voxels], name: str, sigma: Array) -> Array:
    """A Fisher scoring step towards the zero-mean prior's SD of greatest evidence.

    The variance stays above its own standard error, below which the voxels cannot tell it from zero.
    """
    variances = gather(groups, f"{name}_variances")
    determined = np.maximum(1 - variances / sigma**2, 1e-12)  # the data's share in each estimate
    information = (determined**2).sum(0)
    step = (gather(groups, name) ** 2 / sigma**2 - determined).sum(0) / information
    return sigma * np.sqrt(np.maximum(1 + step, np.sqrt(2 / information)).clip(0.1, 10))


def _noise_prior(groups: list[Voxels]) -> tuple[float, float]:
    """The Gamma whose log has the mean and, nearly, the variance of the voxels' log precisions."""
    scans = groups[0].scans
    log_precisions = np.log(scans / gather(groups, "squares"))
    variance = log_precisions.var() + 2 / scans
    shape = (1 + np.sqrt(1 + 2 * variance)) / (2 * variance)  # trigamma(a) is about 1 / a + 1 / 2a²
    return float(shape), float(np.exp(special.digamma(shape) - log_precisions.mean()))
