"""Whether draws are plainly not Gaussian."""

from itertools import compress

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.results import Gaussian

MAX_SKEW, MAX_KURTOSIS = 0.5, 0.8  # beyond these, the density two SDs out is wrong by about half a nat
BATCHES = 10  # their spread gives a standard error that allows for autocorrelation


def moments(draws: Array, labels: tuple[str, ...]) -> tuple[Gaussian, tuple[str, ...]]:
    """The Gaussian of the draws' mean and covariance, and the labels of those that it plainly misses."""
    gaussian = Gaussian(mean=draws.mean(axis=0), covariance=np.atleast_2d(np.cov(draws.T)), labels=labels)
    return gaussian, tuple(compress(labels, is_skewed(draws)))


def is_skewed(draws: Array, standard_errors: float = 2.0) -> Array:
    """For each column, whether its skewness or excess kurtosis is beyond both its limit and its noise."""
    size = len(draws) // BATCHES
    if not size:
        return np.zeros(draws.shape[1], bool)
    scores = np.array(draws[: size * BATCHES].T, float, order="C")
    scores -= scores.mean(axis=1, keepdims=True)
    scores /= np.sqrt(np.vecdot(scores, scores) / scores.shape[1] + np.finfo(float).tiny)[:, None]
    squares = scores * scores
    excess = np.array([scores * (squares - 3), squares * (squares - 6) + 3])  # Hermite polynomials, of mean 0
    batches = excess.reshape(2, len(scores), BATCHES, size).mean(axis=-1)
    noise = standard_errors * batches.std(axis=-1, ddof=1) / BATCHES**0.5
    return (np.abs(batches.mean(axis=-1)) > np.maximum([[MAX_SKEW], [MAX_KURTOSIS]], noise)).any(axis=0)
