"""Whether Markov chains can be trusted: R-hat and effective sample size (Vehtari et al., 2021).

The figures are ArviZ's. It takes one coordinate at a time, which would cost as much as NUTS takes to draw them.
"""

from functools import lru_cache

import numpy as np
from scipy import fft, special

from bayesmodels.samplers.base import Array

HIGHEST_R_HAT = 1.01  # as that paper recommends
LOWEST_ESS = 400  # below this, R-hat and the ESS itself are too noisy to rely on
TAILS = (0.05, 0.95)
AT_ONCE = 2**16  # numbers, which stay in the cache


def diagnose(points: Array, labels: tuple[str, ...]) -> tuple[dict[str, float], tuple[str, ...]]:
    """The worst R-hat and ESS of draws shaped ``(chain, draw, coordinate)``, and what they say against them."""
    if points.shape[1] < 8:
        return {}, ("There are too few draws to tell whether the chains converged.",)
    moving = np.flatnonzero(points.std((0, 1)) > 0)
    if not moving.size:
        return {}, ("The chains never moved.",)
    blocks = np.array_split(moving, min(-(-points.size // AT_ONCE), moving.size))
    r_hat, bulk, tail = np.hstack([statistics(points[..., block].transpose(2, 0, 1).copy()) for block in blocks])
    ess, doubts = np.fmin(bulk, tail), []
    # Of many coordinates, one exceeds 1.01 by chance: R-hat - 1 is about a chi-square over twice the ESS.
    chance = (2 * max(len(points), 2) + 3 * np.log(moving.size)) / max(np.nanmedian(ess), LOWEST_ESS)
    if r_hat.max() > max(HIGHEST_R_HAT, 1 + chance):
        worst = labels[moving[r_hat.argmax()]]
        doubts.append(
            f"The chains disagree on {worst} (R-hat {r_hat.max():.3f}). Draw more, "
            "or use 'smc' if it has several modes."
        )
    if np.nanmin(ess) < LOWEST_ESS:
        worst = labels[moving[np.nanargmin(ess)]]
        doubts.append(f"The draws of {worst} are worth only {np.nanmin(ess):.0f} independent ones. Draw more.")
    diagnostics = {"r_hat": r_hat.max(), "ess_bulk": np.nanmin(bulk), "ess_tail": np.nanmin(tail)}
    return {name: float(value) for name, value in diagnostics.items()}, tuple(doubts)


@np.errstate(all="ignore")  # a variable with two values has no spread about its median
def statistics(draws: Array) -> Array:
    """R-hat, the bulk ESS and the tail ESS of draws shaped ``(coordinate, chain, draw)``."""
    split, ordered = _halves(draws), np.sort(draws.reshape(len(draws), -1))
    scores = _normal_scores(split)
    compared = split if draws.shape[1] > 1 else _halves(split)  # one chain's halves stand for two
    located = scores if compared is split else _normal_scores(compared)
    spread = _normal_scores(np.abs(compared - np.median(compared, (1, 2), keepdims=True)))
    r_hat = np.nan_to_num(np.fmax(_r_hat(located), _r_hat(spread)), nan=1.0, posinf=np.inf)
    edges = ordered[:, (np.array(TAILS) * (ordered.shape[1] - 1)).astype(int)].T[..., None, None]
    return np.array([r_hat, _ess(scores), np.minimum(*[_ess((split <= edge).astype(float)) for edge in edges])])


def _halves(draws: Array) -> Array:
    """A chain that drifts disagrees with itself."""
    half = draws.shape[2] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def _normal_scores(draws: Array) -> Array:
    """The normal quantiles of the ranks, which heavy tails do not sway. Equal draws share their mean rank."""
    flat = draws.reshape(len(draws), -1)
    order = (flat.argsort() + flat.shape[1] * np.arange(len(flat))[:, None]).ravel()
    ordered = flat.ravel()[order]
    is_new = np.r_[True, ordered[1:] != ordered[:-1], True]
    is_new[:: flat.shape[1]] = True
    bounds = np.flatnonzero(is_new)
    twice_rank = (bounds[:-1] + bounds[1:] - 1) % (2 * flat.shape[1])
    scores = np.empty(flat.size)
    scores[order] = _quantiles(flat.shape[1])[twice_rank].repeat(np.diff(bounds))
    return scores.reshape(draws.shape)


@lru_cache(4)
def _quantiles(count: int) -> Array:
    """Blom's scores, for ranks in steps of a half."""
    return special.ndtri((np.arange(2 * count - 1) / 2 + 5 / 8) / (count + 1 / 4))


def _r_hat(draws: Array) -> Array:
    """How much wider all the chains are than each."""
    return np.sqrt(draws.mean(2).var(1, ddof=1) / draws.var(2, ddof=1).mean(1) + 1 - 1 / draws.shape[2])


def _ess(draws: Array) -> Array:
    """The number of draws over the sum of their autocorrelations, in pairs for as long as those are positive."""
    length, count, means = draws.shape[2], draws[0].size, draws.mean(2, keepdims=True)
    padded = fft.next_fast_len(2 * length, real=True)
    spectra = fft.rfft(draws - means, padded)
    covariances = fft.irfft((spectra.real**2 + spectra.imag**2).mean(1), padded)[:, :length] / length
    variance = covariances[:, :1] + means.var(1, ddof=1)
    correlations = 1 - (covariances[:, :1] * length / (length - 1) - covariances) / variance
    correlations[:, 0] = 1
    lags = 2 * max((length - 1) // 2, 1)
    pairs = correlations[:, 0:lags:2] + correlations[:, 1:lags:2]
    last = np.c_[pairs[:, :-1] <= 0, np.ones(len(pairs), bool)].argmax(1)
    is_counted = np.arange(pairs.shape[1]) < last[:, None]
    even, pair = (x[np.arange(len(x)), at] for x, at in ((correlations, 2 * last), (pairs, last)))
    time = 2 * (np.minimum.accumulate(pairs, axis=1) * is_counted).sum(1) - 1 + even * ((even > 0) | (pair >= 0))
    return np.where(variance[:, 0] > 0, count / np.maximum(time, 1 / np.log10(count)), count)
