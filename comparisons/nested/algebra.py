"""The algebra of Bayesian model reduction (Friston and Penny, 2011, NeuroImage 56:2089).

The likelihood is posterior / prior, times the evidence. If both are Gaussian, it can be multiplied by any
other Gaussian prior and integrated in closed form. The new prior enters through a square root of its
covariance and is never inverted, so a variance of exactly zero, which fixes a parameter, is no special case.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import expit

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.results import Gaussian

BLOCK = 2**21  # array elements at a time
CHAINS, VISITS, KEPT = 8, 100_000, 512


class Reducer:
    """A fit, ready for other priors on its ``touched`` parameters.

    A reduced model is a row of prior ``means`` and a row of prior ``sds`` for them. Correlations in the prior
    are kept. Inside, parameters are measured from the posterior mean, in prior SDs.
    """

    def __init__(self, prior: Gaussian, posterior: Gaussian, touched: Array):
        sd = prior.sd
        _, group = connected_components(np.abs(prior.covariance / np.outer(sd, sd)) > 1e-9, directed=False)
        self.involved = np.flatnonzero(np.isin(group, group[touched]))
        self.touched = np.searchsorted(self.involved, touched)
        self.posterior, self.sd = posterior, sd[self.involved]
        before, after = prior.take(self.involved), posterior.take(self.involved)
        units = np.outer(self.sd, self.sd)
        self.centre, self.prior_mean = after.mean, (before.mean - after.mean) / self.sd
        self.cholesky = np.linalg.cholesky(before.covariance / units)
        prior_precision, self.precision = (np.linalg.inv(g.covariance / units) for g in (before, after))
        # log(posterior / prior) = constant + gradient x - x curvature x / 2
        self.curvature, self.gradient = self.precision - prior_precision, -prior_precision @ self.prior_mean
        log_ratio = np.linalg.slogdet(self.precision)[1] - np.linalg.slogdet(prior_precision)[1]
        self.constant = (log_ratio - self.prior_mean @ self.gradient) / 2

    def blocks(self, means: Array, sds: Array) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Log Bayes factors against the full model, and the posteriors' means and covariance roots."""
        size = len(self.sd)
        for start in range(0, len(means), count := max(BLOCK // size**2, 1)):
            rows = slice(start, start + count)
            mean, scale = (np.tile(x, (len(means[rows]), 1)) for x in (self.prior_mean, np.ones(size)))
            mean[:, self.touched] = (means[rows] - self.centre[self.touched]) / self.sd[self.touched]
            scale[:, self.touched] = sds[rows] / self.sd[self.touched]
            root = scale[:, :, None] * self.cholesky
            try:
                cholesky = np.linalg.cholesky(np.eye(size) + root.mT @ self.curvature @ root)
            except np.linalg.LinAlgError:
                raise ModelError(
                    "This prior gives no posterior: it is wider than the full model's where the data say little. "
                    "Fit the model with the widest prior, and reduce that."
                ) from None
            root = np.linalg.solve(cholesky, root.mT).mT
            whitened = (self.gradient - mean @ self.curvature)[:, None] @ root
            log_factor = self.constant + ((self.gradient - mean @ self.curvature / 2) * mean).sum(axis=1)
            log_factor += (whitened**2).sum(axis=(1, 2)) / 2 - np.log(np.linalg.diagonal(cholesky)).sum(axis=1)
            yield rows, log_factor, mean + (whitened @ root.mT)[:, 0], root

    def log_bayes_factors(self, means: Array, sds: Array) -> Array:
        return np.concatenate([log_factor for _, log_factor, _, _ in self.blocks(means, sds)])

    def average(self, means: Array, sds: Array, weights: Array) -> Gaussian:
        """The mean and covariance of the weighted mixture of the reduced posteriors, over all parameters."""
        used = weights > 1e-12
        means, sds, weights = means[used], sds[used], weights[used] / weights[used].sum()
        centres, within = np.empty((len(means), len(self.sd))), 0.0
        for rows, _, centres[rows], root in self.blocks(means, sds):
            within += np.tensordot(weights[rows], root @ root.mT, 1)
        mean = weights @ centres
        covariance = within + (centres - mean).T * weights @ (centres - mean)
        # The other parameters follow by their posterior regression on these.
        shared = self.posterior.covariance[:, self.involved] / self.sd
        regression = shared @ self.precision
        rest = self.posterior.covariance - regression @ shared.T
        regression[self.involved], rest[self.involved], rest[:, self.involved] = np.diag(self.sd), 0, 0
        mean = self.posterior.mean + regression @ mean
        covariance = rest + regression @ covariance @ regression.T
        fixed = (sds == 0).all(axis=0) & (means == means[0]).all(axis=0)
        where = self.involved[self.touched[fixed]]
        mean[where] = means[0, fixed]  # exactly, with no rounding
        covariance[where] = covariance[:, where] = 0
        return Gaussian(mean=mean, covariance=covariance, labels=self.posterior.labels)


class Switchboard:
    """One on/off pattern of parameters with independent priors, with the evidence for flipping each.

    It is a regression's subset selection, so the sweep operator updates it in O(k^2) for each flip.
    """

    def __init__(self, reducer: Reducer):
        zero = -reducer.centre / reducer.sd
        self.penalty = (reducer.prior_mean - zero) ** 2 / 2
        information = -reducer.precision @ zero
        self.table = np.column_stack([reducer.precision, information])
        self.on = np.zeros(len(zero), bool)
        for k in range(len(zero)):
            self.flip(k)

    def log_odds(self, k: int | Array) -> Array:
        """Of having ``k`` on against off, with the rest as they are."""
        pivot = np.abs(self.table[k, k])
        return (self.table[k, -1] ** 2 / pivot + np.log(pivot) * (2 * self.on[k] - 1)) / 2 - self.penalty[k]

    def flip(self, k: int) -> None:
        pivot, row, sign = self.table[k, k], self.table[k].copy(), -1 if self.on[k] else 1
        self.table -= np.outer(row[:-1], row / pivot)
        self.table[k], self.table[:, k] = sign * row / pivot, sign * row[:-1] / pivot
        self.table[k, k], self.on[k] = -1 / pivot, not self.on[k]

    def climb(self) -> Array:
        """Make the best single flip until none gains, and return the pattern."""
        everything = np.arange(len(self.on))
        while (gains := self.log_odds(everything) * (1 - 2 * self.on)).max() > 1e-9:
            self.flip(int(gains.argmax()))
        return self.on.copy()


class Sampled(NamedTuple):
    patterns: Array
    peaks: Array
    """The patterns that were climbed to."""
    probability: Array
    """Of each parameter's being on."""
    mcse: Array


def sample_patterns(reducer: Reducer, rng: np.random.Generator) -> Sampled:
    """Gibbs-sample the on/off patterns, all equally probable beforehand."""
    size = len(reducer.sd)
    sweeps, everything = max(VISITS // (CHAINS * size), KEPT // CHAINS), np.arange(size)
    patterns, peaks, probabilities = [], [], np.zeros((CHAINS, size))
    for chain in range(CHAINS):
        board = Switchboard(reducer)
        for k in np.flatnonzero(rng.random(size) < chain / CHAINS).tolist():  # each chain starts sparser than the last
            board.flip(k)
        peaks.append(board.climb())
        for sweep, thresholds in enumerate(rng.logistic(size=(sweeps + 8, size)), start=-8):
            for k in range(size):
                if (board.log_odds(k) > thresholds[k]) != board.on[k]:
                    board.flip(k)
            if sweep >= 0:
                probabilities[chain] += expit(board.log_odds(everything)) / sweeps
                patterns.append(board.on.copy())
        peaks.append(board.climb())
    kept = np.array(patterns)[np.linspace(0, len(patterns) - 1, KEPT).astype(int)]
    return Sampled(kept, np.array(peaks), probabilities.mean(axis=0), probabilities.std(axis=0, ddof=1) / CHAINS**0.5)
