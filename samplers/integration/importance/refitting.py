"""A better proposal, from all the draws so far.

A fit to weighted draws only follows where they have been. So some bells are fitted under a flattened likelihood,
and some lie along the ridges that Laplace's approximation has traced. Both run ahead into the tails.
"""

from collections.abc import Sequence

import numpy as np

from bayesmodels.samplers.integration.importance.mixture import MAX_FITTED, Bell, Mixture, Part, Sample, fit_bells
from bayesmodels.samplers.integration.importance.pool import Pool
from bayesmodels.samplers.numerics.ridges import Ridge
from bayesmodels.samplers.weights import log_mean_exp, resample

FLATTENED = 0.4  # the power of the likelihood
FLATTENED_SHARE = 0.15
BROAD_SHARES = np.array([0.03, 0.06, 0.12, 0.25, 0.5])[:, None]
NEW_RIDGES_SHARE, RIDGES_SHARE = 0.75, 0.25
WIDER = 1.15  # than Laplace's widths, which are those of the peak alone


def flattened(pool: Pool, rng: np.random.Generator, power: float = FLATTENED) -> Sample:
    return Sample.of(pool.x, pool.log_weights - (1 - power) * (pool.log_joint - pool.log_broad), rng)


def refitted(pool: Pool, last: Mixture, ridges: Sequence[Ridge], are_new: bool, rng: np.random.Generator) -> Mixture:
    sample = Sample.of(pool.x, pool.log_weights, rng)
    along_ridges = 0.0 if not ridges else NEW_RIDGES_SHARE if are_new else RIDGES_SHARE
    parts, scores = [], [Bell.fit(*sample).log_density(sample.x) @ sample.weights]
    for ridge in ridges:
        z, log_volume = ridge.inverse(sample.x)
        fitted = Bell.fit(z, sample.weights)
        scores.append((fitted.log_density(z) - log_volume) @ sample.weights)
        bell = Bell(np.r_[0, fitted.centre[1:]], WIDER * np.eye(z.shape[1]))
        parts.append(Part.of(bell, along_ridges / len(ridges), ridge))
    straightest = [None, *ridges][np.nanargmax(scores)]
    near, far = fit_bells(sample, rng, straightest), fit_bells(flattened(pool, rng), rng, straightest)
    shares = np.r_[(1 - FLATTENED_SHARE) * near.shares, FLATTENED_SHARE * far.shares]
    fitted_part = Part(near.bells + far.bells, (1 - along_ridges) * shares, straightest)
    broad = max(_broad_share(last, pool, rng), last.broad)
    return Mixture(tuple(part.times(1 - broad) for part in (fitted_part, *parts)), broad)


def _broad_share(q: Mixture, pool: Pool, rng: np.random.Generator) -> float:
    """The share for the prior that leaves the weights most even. It is large where the posterior keeps its tails.

    It is judged beside the last proposal, since the new one was fitted to these very draws and would seem to need none.
    """
    rows = resample(pool.log_weights, MAX_FITTED, rng)
    log_q, log_broad = q.log_density(pool.x[rows]), pool.log_broad[rows]
    mixed = np.logaddexp(np.log1p(-BROAD_SHARES) + log_q, np.log(BROAD_SHARES) + log_broad)
    return float(BROAD_SHARES[log_mean_exp(pool.log_joint[rows] - mixed).argmin(), 0])
