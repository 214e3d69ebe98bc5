"""The posterior over a group's model frequencies: a mixture of Dirichlet distributions.

If we knew how many subjects use each model, the frequencies would be Dirichlet(prior + counts).
We do not, so the posterior is a weighted mixture over the counts. The exact method lists them all,
NUTS samples them, and the variational scheme keeps one set of fractional counts.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import betainc, betaincinv, gammainc, gammainccinv, gammaincinv, gammaln

from bayesmodels.samplers.base import Array

TAIL = 1e-10  # probability left outside the range of the quadrature
BLOCK = 2**15  # elements handled at once, to stay in the cache


@dataclass(frozen=True, kw_only=True)
class DirichletMixture:
    """The sum over rows ``m`` of ``weights[m] * Dirichlet(prior + counts[m])``."""

    prior: Array
    counts: Array
    weights: Array

    def means(self) -> Array:
        """Each component's expected frequencies."""
        alpha = self.prior + self.counts
        alpha /= alpha[0].sum()
        return alpha

    def exceedances(self) -> Array:
        """Each component's probability that each frequency is the largest.

        Dirichlet frequencies are independent Gamma variables over their sum, so this is the integral
        of one Gamma density times the others' distribution functions (Soch and Allefeld, 2016).
        The trapezoid rule in ``log x`` converges exponentially fast on it.
        """
        shapes, places = self.shapes()
        largest = shapes[places].max(axis=1)
        low = max(gammaincinv(largest.min(), TAIL), TAIL)
        high = gammainccinv(largest.max() + 1, TAIL)
        step = 0.5 / np.sqrt(high)  # under half the width of the narrowest density
        x = np.exp(np.arange(np.log(low), np.log(high) + step, step))
        below = np.maximum(gammainc(shapes[:, None], x), 1e-300)
        hazard = np.exp(shapes[:, None] * np.log(x) - x - gammaln(shapes)[:, None]) / below
        result = np.empty(places.shape)
        for block in blocks(len(places), len(x) * len(self.prior) // 8):
            all_below = below[places[block]].prod(axis=1)
            result[block] = (hazard[places[block]] @ all_below[:, :, None])[:, :, 0]
        result /= result.sum(axis=1, keepdims=True)
        return result

    def shapes(self) -> tuple[Array, Array]:
        """A short list of Dirichlet parameters, and the place in it of each of ``prior + counts``."""
        least, most = self.counts.min(axis=0), self.counts.max(axis=0)
        lengths = (most - least + 1).astype(np.int32)
        starts = (lengths.cumsum() - lengths).astype(np.int32)
        steps = np.arange(lengths.sum()) - np.repeat(starts, lengths)
        shapes = np.repeat(self.prior + least, lengths) + steps
        return shapes, (self.counts - least).astype(np.int32) + starts

    def quantile(self, level: float) -> Array:
        """Of each frequency, whose marginal is a mixture of Beta distributions."""
        total = self.prior.sum() + self.counts[0].sum()
        ends = self.prior + np.array([self.counts.min(axis=0), self.counts.max(axis=0)])
        low, high = betaincinv(ends, total - ends, level)
        for model in np.flatnonzero(low < high):
            weights = np.bincount(self.counts[:, model], self.weights)
            shapes, weights = self.prior[model] + np.flatnonzero(weights), weights[weights != 0]
            while high[model] - low[model] > 1e-7:  # by bisection
                middle = (low[model] + high[model]) / 2
                (low if weights @ betainc(shapes, total - shapes, middle) < level else high)[model] = middle
        return (low + high) / 2

    def density_ratios(self, frequencies: Array) -> Array:
        """Each component's density over the prior's. Their mean is the Savage-Dickey Bayes factor."""
        rising = log_beta(self.prior + self.counts) - log_beta(self.prior)
        return np.exp(self.counts @ np.log(frequencies) - rising)

    def pairwise(self) -> Array:
        """The probability that the row's frequency is above the column's."""
        shapes, places = self.shapes()
        result = np.full((len(self.prior),) * 2, np.nan)
        for row, column in zip(*np.triu_indices(len(result), 1), strict=True):
            codes = places[:, row].astype(np.int64) * len(shapes) + places[:, column]
            pairs, which = np.unique(codes, return_inverse=True)
            beats = betainc(shapes[pairs % len(shapes)], shapes[pairs // len(shapes)], 0.5)
            result[row, column] = self.weights @ beats[which]
            result[column, row] = 1 - result[row, column]
        return result

    def merge(self, membership: Array) -> DirichletMixture:
        """The frequencies of families; ``membership`` is a Boolean table of models by families."""
        counts = self.counts @ membership.astype(self.counts.dtype)
        return replace(self, prior=self.prior @ membership, counts=counts)

    def draws(self, count: int, rng: np.random.Generator) -> Array:
        components = rng.choice(len(self.weights), count, p=self.weights)
        gammas = rng.gamma(self.prior + self.counts[components])
        return gammas / gammas.sum(axis=1, keepdims=True)


@dataclass(frozen=True, kw_only=True)
class GroupSolution:
    """What a method finds, given each subject's likelihoods scaled to a maximum of one."""

    posterior: DirichletMixture
    attributions: Array
    log_z: float
    log_z_error: float = 0.0
    sampling_error: Callable[[Array], Array] = lambda values: np.zeros(values.shape[1:])
    """The standard error of the weighted mean of ``values``, which has a row per component."""
    diagnostics: dict[str, float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


def log_beta(alpha: Array) -> Array:
    """The log of the Dirichlet distribution's normalising constant."""
    return gammaln(alpha).sum(axis=-1) - gammaln(alpha.sum(axis=-1))


def blocks(count: int, width: int) -> list[slice]:
    """Slices of ``count`` rows of this width, each small enough to work on at once."""
    step = max(BLOCK // max(width, 1), 1)
    return [slice(start, start + step) for start in range(0, count, step)]
