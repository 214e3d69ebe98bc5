"""Many subjects whose likelihoods depend on their own parameters alone, under a normal population.

Given the population, p(y | population) is a product of small integrals, one for each subject. Each is an average over
draws of that subject's parameters, and only the population's density in it changes from one population to the next.
So the likelihood is evaluated once, and the same draws serve for every population.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration.importance.mixture import Mixture, Part
from bayesmodels.samplers.numerics.lattice import even_points

COPIES = 4  # of each subject's evenly spread points. Their spread is averaged over many subjects, so few will do
SLICES = 16  # of a copy, in which the shares of a proposal's bells are counted
MIN_EFFECTIVE = 20  # draws of a subject, below which a population is beyond what they cover
BLOCK = 2**17  # weights at a time, which stay in the cache
RUN = 64  # draws. One is picked by first picking its run, which spares a running sum over them all
FAINTEST = -40  # nats below the largest weight. The square of a smaller one would underflow in single precision
NOWHERE = -1e30


class Draws(NamedTuple):
    """One subject's. They come copy by copy."""

    values: Array
    log_ratios: Array
    """Each one's likelihood over its proposal's density. An undefined likelihood is NaN, and counts as zero."""


class Normals(NamedTuple):
    """The distribution of one subject's parameters under each of several populations."""

    means: Array
    precisions: Array
    log_heights: Array

    @classmethod
    def of(cls, means: Array, choleskys: Array) -> "Normals":
        inverses = np.linalg.inv(choleskys)
        return cls(means, inverses.mT @ inverses, np.log(inverses.diagonal(0, 1, 2) / np.sqrt(2 * np.pi)).sum(1))

    def take(self, rows: Array) -> "Normals":
        return Normals(*[each[rows] for each in self])


class Averages(NamedTuple):
    """One subject's integral under each of several populations."""

    log_integrals: Array
    copies: Array
    """Each copy's estimate, relative to their mean."""
    squares: Array
    """Each copy's sum of squared weights, as shares of the whole."""
    picks: Array
    """A draw of the subject's posterior."""

    @property
    def effective(self) -> Array:
        return 1 / self.squares.sum(-1)


def even_draws(proposal: Mixture, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Points, copy by copy, and their log density. Each bell takes whole slices of a copy, which are even too."""
    bells = [bell for part in proposal.parts for bell in part.bells]
    shares = np.concatenate([part.shares for part in proposal.parts])
    slices = np.maximum(np.floor(SLICES * shares), 1)
    while surplus := np.sign(slices.sum() - SLICES):
        slices[np.where(slices > surplus, surplus * (slices - SLICES * shares), -np.inf).argmax()] -= surplus
    size, each = len(bells[0].centre), count // COPIES
    cube = even_points(size, rng, COPIES).take(each).reshape(COPIES, each, size)
    parts = zip(bells, np.split(cube, slices.cumsum()[:-1].astype(int) * each // SLICES, axis=1), strict=True)
    values = np.hstack([bell.draw(own.reshape(-1, size)).reshape(own.shape) for bell, own in parts]).reshape(-1, size)
    return values, Mixture((Part(tuple(bells), slices / SLICES),)).log_density(np.asfortranarray(values))


def quadratic_features(x: Array) -> Array:
    """A normal's log density is linear in x and x xᵀ. The coordinates are on the last axis but one."""
    i, j = np.triu_indices(x.shape[-2])
    return np.concatenate([x, x[..., i, :] * x[..., j, :]], axis=-2)


def quadratic_coefficients(precisions: Array) -> Array:
    """Those of the products among the features."""
    i, j = np.triu_indices(precisions.shape[-1])
    return -precisions[:, i, j] / (1 + (i == j))


def averages(draws: Draws, normals: Normals, rng: np.random.Generator, dtype: type = np.float64) -> Averages:
    """Single precision is twice as quick. It errs by under 1e-5, which is too rough only for taking differences."""
    log_ratios = np.fmax(draws.log_ratios, NOWHERE)
    origin, top = draws.values[:RUN].mean(0), log_ratios.max()
    offsets = normals.means - origin
    pulls = np.einsum("nij,nj->ni", normals.precisions, offsets)
    coefficients = np.column_stack([pulls, quadratic_coefficients(normals.precisions), np.ones(len(pulls))])
    coefficients = coefficients.astype(dtype)
    features: Array = np.vstack([quadratic_features((draws.values - origin).T), log_ratios - top], dtype=dtype)
    found = tally(draws.values, lambda rows: coefficients[rows] @ features, len(pulls), rng)
    return found._replace(log_integrals=found.log_integrals + top + normals.log_heights - (pulls * offsets).sum(1) / 2)


def tally(values: Array, log_weights: Callable[[slice], Array], total: int, rng: np.random.Generator) -> Averages:
    """Average the weights of ``values`` under ``total`` populations, which ``log_weights`` gives a few at a time."""
    count = len(values)
    run, step = min(RUN, count // COPIES), max(BLOCK // count, 4)
    tops, squares, sums = np.empty(total), np.empty((total, COPIES)), np.empty((total, count // run))
    runs, within, uniform = np.empty(total, int), np.empty((total, run)), rng.random((2, total, 1))
    for first in range(0, total, step):
        weights = log_weights(rows := slice(first, first + step))
        tops[rows] = top = weights.max(1)
        weights -= top[:, None]
        np.exp(np.clip(weights, FAINTEST, 0, out=weights), out=weights)
        by_copy, by_run = weights.reshape(len(weights), COPIES, -1), weights.reshape(-1, run)
        squares[rows] = np.vecdot(by_copy, by_copy)
        sums[rows] = (by_run @ np.ones(run, weights.dtype)).reshape(len(weights), -1)
        runs[rows] = pick(sums[rows], uniform[0, rows])
        within[rows] = by_run[np.arange(0, len(by_run), count // run) + runs[rows]]
    totals = sums.sum(1, keepdims=True)
    copies = COPIES * sums.reshape(total, COPIES, -1).sum(2) / totals
    picks = values[runs * run + pick(within, uniform[1])]
    return Averages(tops + np.log(totals[:, 0] / count), copies, squares / totals**2, picks)


def pick(weights: Array, uniform: Array) -> Array:
    """A column for each row, in proportion to its weights."""
    below = weights.cumsum(-1)
    return (below >= uniform * below[..., -1:]).argmax(-1)


def stacked(each: Iterable[Averages]) -> Averages:
    """Many subjects' averages, along a new first axis."""
    return Averages(*map(np.array, zip(*each, strict=True)))


def noise(copies: Array) -> Array:
    """What each subject's draws add to the variance of the log evidence, given their copies' mean over a posterior."""
    return copies.var(-1, ddof=1) / COPIES
