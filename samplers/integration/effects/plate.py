"""Many subjects whose likelihoods depend on their own parameters alone, under a normal population.

Given the population, p(y | population) is a product of small integrals, one for each subject. Each is an average over
draws of that subject's parameters, and only the population's density in it changes from one population to the next.
So the likelihood is evaluated once, and the same draws serve for every population.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration.importance.mixture import Bell, Mixture, Part, Sample, fit_bells
from bayesmodels.samplers.numerics.lattice import even_points
from bayesmodels.samplers.weights import normalised

COPIES = 4  # of each subject's evenly spread points. Their spread is averaged over many subjects, so few will do
BELLS = 4
WIDE_SHARE, POPULATION_SHARE = 0.1, 0.1  # of a proposal: a bell twice as wide as the posterior, and the population
MIN_EFFECTIVE = 20  # draws of a subject, below which a population is beyond what they cover
BLOCK = 2**16  # weights at a time, which stay in the cache


class Populations(NamedTuple):
    """Normal distributions, by subject and then by population."""

    means: Array
    choleskys: Array


@dataclass(frozen=True)
class Plate:
    values: Array
    """By subject, draw and parameter. The draws come copy by copy."""
    log_ratios: Array
    """Each draw's likelihood over its proposal's density."""

    @classmethod
    def drawn(
        cls, proposals: list[Mixture], count: int, log_likelihood: Callable[[Array], Array], rng: np.random.Generator
    ) -> "Plate":
        size = len(proposals[0].parts[0].bells[0].centre)
        values, log_q = np.empty((len(proposals), count, size)), np.empty((len(proposals), count))
        for subject, q in enumerate(proposals):
            cube = even_points(size + 1, rng, COPIES).take(count // COPIES)
            values[subject] = q.draw(cube)[0]
            log_q[subject] = q.log_density(values[subject])
        return cls(values, log_likelihood(values) - log_q)

    def _weights(self, subject: int, populations: Populations, draws: slice = slice(None)) -> Callable[[slice], Array]:
        """A subject's log weights under some of the populations. A normal's log density is linear in x and x xᵀ."""
        origin = self.values[subject, :64].mean(0)
        x, means = (self.values[subject, draws] - origin).T, populations.means[subject] - origin
        inverses = np.linalg.inv(populations.choleskys[subject])
        precisions = inverses.mT @ inverses
        pulls, (i, j) = np.einsum("nij,nj->ni", precisions, means), np.triu_indices(len(x))
        constants = np.log(inverses.diagonal(0, 1, 2) / np.sqrt(2 * np.pi)).sum(1) - (pulls * means).sum(1) / 2
        coefficients = np.column_stack([constants, pulls, -precisions[:, i, j] / (1 + (i == j)), np.ones(len(means))])
        features = np.vstack([np.ones(x.shape[1]), x, x[i] * x[j], np.fmax(self.log_ratios[subject, draws], -1e300)])
        return lambda rows: coefficients[rows] @ features

    def averages(self, populations: Populations) -> tuple[Array, Array, Array]:
        """By subject and population: the log integral, the draws' effective number, and each copy's relative mean."""
        (subjects, count), total = self.log_ratios.shape, populations.means.shape[1]
        tops, squares, sums = (
            np.empty((subjects, total)),
            np.empty((subjects, total)),
            np.empty((subjects, total, COPIES)),
        )
        for subject in range(subjects):
            log_weights = self._weights(subject, populations)
            for first in range(0, total, step := max(BLOCK // count, 4)):
                weights = log_weights(rows := slice(first, first + step))
                tops[subject, rows] = weights.max(1)
                weights -= tops[subject, rows, None]
                np.exp(np.maximum(weights, -200, out=weights), out=weights)
                sums[subject, rows] = weights.reshape(len(weights), COPIES, -1).sum(2)
                squares[subject, rows] = np.einsum("ij,ij->i", weights, weights)
        totals = sums.sum(2)
        return tops + np.log(totals / count), totals**2 / squares, COPIES * sums / totals[..., None]

    def variance(self, populations: Populations) -> float:
        """What the draws' noise adds to the variance of the log evidence, given draws of the population."""
        return float(self.averages(populations)[2].mean(1).var(1, ddof=1).sum() / COPIES)

    def proposals(self, population: Populations, rng: np.random.Generator) -> list[Mixture]:
        """For each subject, a mixture fitted to its posterior under one population."""
        proposals = []
        for subject, values in enumerate(self.values):
            sample = Sample.of(values, self._weights(subject, population)(slice(1))[0], rng)
            own = Bell(population.means[subject, 0], population.choleskys[subject, 0])
            proposals.append(defended(fit_bells(sample, rng, most=BELLS), Bell.fit(*sample), own))
        return proposals

    def posterior(self, populations: Populations, rng: np.random.Generator, most: int = 2048) -> Array:
        """A draw of each subject's parameters under each population, picked among the first ``most`` by weight."""
        picked = np.empty(populations.means.shape)
        for subject, values in enumerate(self.values):
            below = normalised(self._weights(subject, populations, slice(most))(slice(None))).cumsum(1)
            picked[subject] = values[(below > rng.random((len(below), 1))).argmax(1)]
        return picked


def defended(fitted: Part, whole: Bell, population: Bell) -> Mixture:
    """A likelihood that levels off leaves the population's tails, so that is a part of every proposal."""
    wide = Part.of(Bell(whole.centre, 2 * whole.cholesky), WIDE_SHARE)
    return Mixture((fitted.times(1 - WIDE_SHARE - POPULATION_SHARE), wide, Part.of(population, POPULATION_SHARE)))
