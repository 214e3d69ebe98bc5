"""Importance weights, and the evenly spread random numbers that they are computed on."""

from functools import lru_cache

import numpy as np
from scipy import optimize
from scipy.stats import qmc

from bayesmodels.samplers.errors import ModelError
from bayesmodels.samplers.results import Array

REPLICATES = 16  # independent copies of a quasi-random estimate, whose spread is its error
BITS = 30


def log_mean_exp(values: Array, axis: int = -1) -> Array:
    """Ten times faster than SciPy's ``logsumexp`` on the short arrays of a study."""
    top = values.max(axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(values - top).mean(axis)) + top.squeeze(axis)


def normalised(log_weights: Array) -> Array:
    weights = np.exp(log_weights - log_weights.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def effective_size(log_weights: Array) -> float:
    """How many equally weighted draws these are worth (Kish's formula)."""
    weights = np.exp(log_weights - log_weights.max()).ravel()
    return float(weights.sum() ** 2 / (weights @ weights))


def pooled(log_estimates: Array) -> tuple[float, float]:
    """The log of the mean of independent unbiased estimates, and its standard error."""
    log_mean = float(log_mean_exp(log_estimates))
    return log_mean, float(np.exp(log_estimates - log_mean).std(ddof=1) / np.sqrt(len(log_estimates)))


def largest_power(log_weights: Array, effective: float, limit: float = 1.0) -> float:
    """The largest power of the weights, up to ``limit``, that leaves them worth ``effective`` draws."""
    finite = log_weights[np.isfinite(log_weights)]
    finite, effective = finite - finite.max(), min(effective, 0.9 * finite.size)

    def surplus(log_power: float) -> float:
        return effective_size(np.exp(log_power) * finite) - effective

    if surplus(np.log(limit)) >= 0:
        return limit
    return float(np.exp(optimize.brentq(surplus, np.log(0.01) - np.log(-finite.min()), np.log(limit), xtol=0.02)))


def resample(log_weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Indices in proportion to the weights, by systematic resampling, which adds the least noise."""
    edges = normalised(log_weights).cumsum()
    return np.searchsorted(edges, (rng.random() + np.arange(count)) / count * edges[-1])


def pareto_k(log_weights: Array) -> float:
    """The tail shape of importance weights. Their variance is finite below 0.5 (Vehtari et al., 2024)."""
    from arviz_stats.base import array_stats

    finite = log_weights[np.isfinite(log_weights)]
    if finite.size < 50:
        return np.inf
    if finite.max() - np.median(finite) < 0.01:  # equal but for rounding, so there is no tail to fit
        return 0.0
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(array_stats.psislw(-finite)[1], nan=np.inf))  # it takes minus the log weights


class Sobol:
    """``REPLICATES`` randomised copies of a Sobol sequence, which fills the unit cube more evenly than chance."""

    def __init__(self, size: int, rng: np.random.Generator):
        if size > qmc.Sobol.MAXDIM:
            raise ModelError(
                f"This method serves up to {qmc.Sobol.MAXDIM} parameters, and the model has {size}. Use 'nuts'."
            )
        self.size, self.used = size, 0
        self._shifts = rng.integers(1 << BITS, size=(size, REPLICATES, 1), dtype=np.int32)

    def take(self, count: int) -> Array:
        """The next ``count`` points of every copy, copy by copy. None lies on the cube's surface."""
        digits = _digits(self.size, self.used, count)[:, None] ^ self._shifts
        self.used += count
        return ((digits + 0.5) / (1 << BITS)).reshape(self.size, -1).T


@lru_cache(16)
def _engine(size: int) -> qmc.Sobol:
    return qmc.Sobol(size, bits=BITS, rng=0)


@lru_cache(64)
def _digits(size: int, start: int, count: int) -> Array:
    engine = _engine(size)
    if engine.num_generated != start:
        engine.reset()
        engine.fast_forward(start) if start else None
    return np.ascontiguousarray((engine.random(count) * (1 << BITS)).T, np.int32)
