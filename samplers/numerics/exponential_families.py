"""Exponential families on the unconstrained scale, each able to read its parameters off a gradient.

A log density that is linear in a family's sufficient statistics T(u) has the gradient η·T'(u), so a few
gradients give the natural parameters η. Arrays have one row for each case, such as each chain.

``nodes`` are equally weighted points over which T averages to its expectation. Averaging any function
that is linear in T over them gives its expectation exactly, which is all that variational Bayes needs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesmodels.samplers.base import Array

type Gradients = Callable[[Array], Array]
"""Gradients at points shaped (probe, case, coordinate)."""


def log_gamma_draws(shape: Array, rng: np.random.Generator) -> Array:
    """Logs of standard Gamma draws, which would underflow for a small shape."""
    return np.log(rng.standard_gamma(shape + 1)) - rng.exponential(size=shape.shape) / shape


def _log_gamma(shape: Array) -> Array:
    """NaN where the density would be improper."""
    return np.where(shape > 1e-10, special.gammaln(shape), np.nan)


@dataclass(frozen=True)
class Normal:
    """T = (u, u u'). ``cholesky`` is the Cholesky factor of the precision, or its diagonal for independent elements."""

    mean: Array
    cholesky: Array

    @classmethod
    def read(cls, gradients: Gradients, at: Array, joint: bool) -> "Normal":
        size, steps = at.shape[1], np.maximum(np.abs(at), 1)
        directions = np.eye(size) if joint else np.ones((1, size))
        here, *there = gradients(at + np.vstack([np.zeros(size), directions])[:, None] * steps)
        if not joint:
            precision = (here - there[0]) / steps
            return cls(at + here / precision, np.sqrt(precision))
        precision = (here - np.array(there)).transpose(1, 2, 0) / steps[:, None]
        precision = (precision + precision.mT) / 2
        return cls(at + np.linalg.solve(precision, here[..., None])[..., 0], np.linalg.cholesky(precision))

    def _colour(self, z: Array) -> Array:
        if self.cholesky.ndim == 2:
            return z / self.cholesky
        if len(self.cholesky) == 1:
            return np.linalg.solve(self.cholesky[0].T, z.T).T
        return np.linalg.solve(self.cholesky.mT, z[..., None])[..., 0]

    def log_density(self, u: Array) -> Array:
        is_joint, offset = self.cholesky.ndim == 3, u - self.mean
        z = (offset[..., None, :] @ self.cholesky)[..., 0, :] if is_joint else offset * self.cholesky
        diagonal = self.cholesky.diagonal(axis1=1, axis2=2) if is_joint else self.cholesky
        return (np.log(diagonal) - z**2 / 2 - np.log(2 * np.pi) / 2).sum(-1)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return self.mean + self._colour(rng.normal(size=(count, self.mean.shape[1])))

    def nodes(self) -> Array:
        size = self.mean.shape[1]
        z = np.sqrt(size) * np.eye(size) if self.cholesky.ndim == 3 else np.ones((1, size))
        return self.mean + self._colour(np.vstack([z, -z]))

    def peak(self, of_log: bool) -> Array:
        """The mode on the variable's own scale, which is exp(u) if ``of_log``."""
        return self.mean - self.covariance().sum(0) if of_log else self.mean

    def covariance(self) -> Array:
        inverse = np.linalg.inv(self.cholesky[0]) if self.cholesky.ndim == 3 else np.diag(1 / self.cholesky[0])
        return inverse.T @ inverse

    def variance(self) -> Array:
        return self.covariance().diagonal() if self.cholesky.ndim == 3 else self.cholesky[0] ** -2.0


@dataclass(frozen=True)
class Gamma:
    """T = (u, exp(power u)): a positive variable whose ``power`` is Gamma. It is 1 for a precision, -2 for an SD."""

    shape: Array
    rate: Array
    power: int

    @classmethod
    def read(cls, gradients: Gradients, at: Array, power: int) -> "Gamma":
        here, far = gradients(np.array([at, at - 30 / power])) / power  # each is shape - rate exp(power u)
        pull = (far - here) / -np.expm1(-30)
        return cls(far + pull * np.exp(-30), pull * np.exp(-power * at), power)

    def log_density(self, u: Array) -> Array:
        v = self.power * u + np.log(self.rate)
        return (self.shape * v - np.exp(v) - _log_gamma(self.shape) + np.log(abs(self.power))).sum(-1)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        shape = np.broadcast_to(self.shape, (count, self.shape.shape[1]))
        return (log_gamma_draws(shape, rng) - np.log(self.rate)) / self.power

    def nodes(self) -> Array:
        mean_log = special.digamma(self.shape)
        gap = np.log(self.shape) - mean_log
        reach = gap + np.log1p(np.sqrt(-np.expm1(-2 * gap)))  # so that cosh(reach) = exp(gap)
        return (mean_log - np.log(self.rate) + np.vstack([reach, -reach])) / self.power

    def peak(self, of_log: bool) -> Array:
        return np.log(np.maximum(self.shape - of_log / self.power, 1e-12) / self.rate) / self.power


@dataclass(frozen=True)
class Dirichlet:
    """T = log p, for rows of probabilities p = softmax(u @ link). With two, it is the Beta family."""

    counts: Array
    """By case, row and category."""
    link: Array

    @classmethod
    def read(cls, gradients: Gradients, at: Array, link: Array) -> "Dirichlet":
        probes = np.array([np.zeros_like(at), np.ones_like(at)])
        found = gradients(probes).reshape(2, len(at), -1, len(link))  # each is (counts - total p) @ link.T
        means = special.softmax(np.array([np.zeros(len(link)), np.ones(len(link))]) @ link, axis=1) @ link.T
        change = means[1] - means[0]
        total = ((found[0] - found[1]) @ change / (change @ change))[..., None]
        known = np.concatenate([found[0] + total * means[0], total], axis=-1)
        return cls(known @ np.linalg.inv(np.vstack([link, np.ones(link.shape[1])])).T, link)

    @property
    def _to_odds(self) -> Array:
        return self.link[:, :-1] - self.link[:, -1:]

    def _unconstrain(self, log_p: Array) -> Array:
        return ((log_p[..., :-1] - log_p[..., -1:]) @ np.linalg.inv(self._to_odds)).reshape(len(log_p), -1)

    def log_density(self, u: Array) -> Array:
        log_p = special.log_softmax(u.reshape(*u.shape[:-1], -1, len(self.link)) @ self.link, axis=-1)
        constant = special.gammaln(self.counts.sum(-1)) + np.linalg.slogdet(self._to_odds)[1]
        return ((self.counts * log_p - _log_gamma(self.counts)).sum(-1) + constant).sum(-1)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return self._unconstrain(log_gamma_draws(np.broadcast_to(self.counts, (count, *self.counts.shape[1:])), rng))

    def nodes(self) -> Array:
        """Two points that differ only in how they share the mass between the first category and the rest."""
        mean_log = special.digamma(self.counts) - special.digamma(self.counts.sum(-1, keepdims=True))
        first = mean_log[..., :1]
        rest = special.logsumexp(mean_log[..., 1:], axis=-1, keepdims=True)
        gap = np.log(-np.expm1(np.logaddexp(2 * first, 2 * rest)) / 2) - first - rest
        reach = gap + np.log1p(np.sqrt(np.maximum(-np.expm1(-2 * gap), 0)))
        is_first = np.arange(mean_log.shape[-1]) == 0
        return self._unconstrain(mean_log + np.vstack([reach, -reach]) * is_first)

    def peak(self, of_log: bool) -> Array:
        return self._unconstrain(np.log(np.maximum(self.counts - 1, 1e-12)))


@dataclass(frozen=True)
class Categorical:
    """Independent discrete elements. Any density is linear in the indicators of their values."""

    log_p: Array
    """By case, element and value."""
    values: Array

    def log_density(self, u: Array) -> Array:
        return self.log_p[0, np.arange(u.shape[1]), (u - self.values[0]).astype(int)].sum(1)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return self.values[(self.log_p + rng.gumbel(size=(count, *self.log_p.shape[1:]))).argmax(-1)]

    def entropy(self) -> float:
        return float(special.entr(np.exp(self.log_p)).sum())


type Continuous = Normal | Gamma | Dirichlet
type Reader[Family] = Callable[[Gradients, Array], Family]
"""A family's ``read``, which finds its parameters from the gradients around some points."""
