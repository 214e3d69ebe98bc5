"""Importance weights: their mean, their worth, and resampling by them."""

import numpy as np
import scipy  # which loads its parts on first use

from bayesmodels.samplers.base import Array

POOR_PARETO_K = 0.7  # above this, importance weights cannot repair an approximation (Yao et al., 2018)
EVEN_WEIGHTS = 0.5  # the effective share of the draws
STANDARD_ERRORS = 4  # which chance exceeds once in 16,000 times, or more often with errors that are estimated
NEGLIGIBLE_NATS = 1e-3  # a gap that no comparison of models would notice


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
    return float(np.exp(scipy.optimize.brentq(surplus, np.log(0.01) - np.log(-finite.min()), np.log(limit), xtol=0.02)))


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


def misses_tails(diagnostics: dict[str, float]) -> bool:
    """Whether an approximation's importance weights are heavy-tailed. Where they are nearly even, k means nothing."""
    return diagnostics.get("pareto_k", 0) > POOR_PARETO_K and diagnostics.get("efficiency", 0) < EVEN_WEIGHTS


def disagreement(gap: float, error: float, other_error: float) -> float:
    """The size of a gap between two estimates, or zero if their standard errors explain it."""
    return abs(gap) if abs(gap) > STANDARD_ERRORS * np.hypot(error, other_error) + NEGLIGIBLE_NATS else 0.0
