"""Adaptive importance sampling, for models with few parameters.

The evidence is the mean of p(y, x) / q(x) over draws of any q with tails as heavy as the posterior's.
A sweep of the prior shows where the posterior lies. A Student t is fitted to the weighted draws, drawn
from and fitted again, and Sobol points from the last one give the estimate. It needs no gradient and
only a few thousand evaluations, but it suits one mode only: it gives up when it finds signs of more.
"""

from dataclasses import dataclass

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.numerics.sobol import REPLICATES, Sobol
from bayesmodels.samplers.results import Evidence, Solution
from bayesmodels.samplers.weights import effective_size, largest_power, log_mean_exp, normalised, pooled, resample

MAX_PARAMETERS = 8
MAX_ROUNDS = 30
MAX_DRAWS = 2**17
WIDTH = 0.86  # of a t with 4 degrees of freedom, in standard deviations of what it is fitted to
MIN_PER_PARAMETER = 8  # draws of the sweep with any likelihood, below which no covariance can be fitted
EVEN_ENOUGH = 0.05  # the effective share of the draws. With less, the replicates' spread misses the rare large weights
OUTERMOST = 6  # draws, whose weight shows whether the posterior's tails outlast the proposal's
HOPELESS = 15  # times the tolerance: a share out of reach that more draws will not bring in
WELL_SWEPT = 10  # effective points of the sweep on the peak's slopes, which a second such peak would have had too
VALLEY_NATS, RUGGED_SHARE = 2, 0.02  # a dip on the way to the peak, and the share of paths that may cross one


class CannotVouch(Exception):
    """Why importance sampling does not suit this posterior."""


@dataclass(frozen=True)
class Student:
    """Independent t variables with 4 degrees of freedom, whose quantiles have a closed form, then a linear map."""

    centre: Array
    cholesky: Array

    @classmethod
    def fit(cls, x: Array, weights: Array) -> "Student":
        centre = weights @ x
        covariance = ((x - centre).T * weights) @ (x - centre)
        return cls(centre, WIDTH * np.linalg.cholesky(covariance + np.diag(1e-10 * covariance.diagonal() + 1e-300)))

    def draw(self, cube: Array) -> tuple[Array, Array]:
        root = 2 * np.sqrt(cube * (1 - cube))
        t = np.copysign(2 * np.sqrt(np.maximum(np.cos(np.arccos(root) / 3) / root - 1, 0)), cube - 0.5)
        return (self.cholesky @ t.T).T + self.centre, self._log_density(t)

    def log_density(self, x: Array) -> Array:
        return self._log_density((np.linalg.inv(self.cholesky) @ (x - self.centre).T).T)

    def _log_density(self, t: Array) -> Array:
        return -2.5 * np.log1p(t * t / 4).sum(1) + np.log(0.375 / self.cholesky.diagonal()).sum()


@dataclass(frozen=True)
class Batch:
    x: Array
    log_joint: Array
    log_q: Array

    @property
    def log_weights(self) -> Array:
        return self.log_joint - self.log_q


def importance(integrand: Integrand, rng: np.random.Generator, tolerance: float, sweep: int, draws: int) -> Solution:
    """The evidence and ``draws`` posterior points."""
    if integrand.size > MAX_PARAMETERS:
        raise CannotVouch(f"it serves up to {MAX_PARAMETERS} parameters")
    integrand.budget.activity = "Importance sampling"
    seen = [_sweep(integrand, sweep, rng)]
    if np.isfinite(seen[0].log_weights).sum() < MIN_PER_PARAMETER * integrand.size:
        raise CannotVouch("too little of the prior has any likelihood")

    def sample(q: Student, sobol: Sobol, count: int) -> Batch:
        x, log_q = q.draw(sobol.take(count))
        log_joint = integrand.terms(x).log_joint
        return Batch(x, log_joint, log_q)

    # Until the weights are even enough, flatten them: q then closes in on the posterior by stages.
    needed = 12 + 6 * integrand.size
    each = 2 ** int(np.log2(np.clip(sweep // 32, 16 + 8 * integrand.size, 256)))
    for _ in range(MAX_ROUNDS):
        last = seen[-1]
        power = largest_power(last.log_weights, needed)
        q = Student.fit(last.x, normalised(power * last.log_weights))
        if len(seen) > 1 and power == 1 and (len(seen) > 3 or effective_size(last.log_weights) > 0.25 * len(last.x)):
            break
        seen.append(sample(q, Sobol(integrand.size, rng), each))
    else:
        raise CannotVouch("the proposal did not settle")

    sobol = Sobol(integrand.size, rng)
    final = [sample(q, sobol, 2 ** int(np.log2(max(sweep // 16, 128))))]
    earlier = [(batch.log_joint - q.log_density(batch.x), batch.log_weights) for batch in seen]
    while True:
        log_weights = np.hstack([batch.log_weights.reshape(REPLICATES, -1) for batch in final])
        log_z, mcse = pooled(log_mean_exp(log_weights))
        effective = effective_size(log_weights)
        if not effective > EVEN_ENOUGH * log_weights.size:
            raise CannotVouch("a few draws carry too much of the weight")
        unsure = _out_of_reach(log_weights - log_z, [(a - log_z, b - log_z) for a, b in earlier])
        # Tails heavier than q's show as weights that have not fallen by its outermost draws.
        log_q, log_joint = np.hstack([(batch.log_q, batch.log_joint) for batch in final])
        unsure += np.exp((log_joint - log_q)[np.argpartition(log_q, OUTERMOST)[:OUTERMOST]] - log_z).sum() / len(log_q)
        if (mcse := float(np.hypot(mcse, unsure))) <= tolerance:
            break
        if unsure > HOPELESS * tolerance or log_weights.size >= MAX_DRAWS or integrand.budget.left < 0:
            raise CannotVouch("part of the posterior lies outside the proposal")
        final.append(sample(q, sobol, sobol.used))

    x = np.vstack([batch.x for batch in final])
    if _may_hide_a_peak(integrand, seen[0], x[np.concatenate([batch.log_joint for batch in final]).argmax()]):
        raise CannotVouch("the posterior is rugged, and may have narrow peaks elsewhere")

    rows = resample(np.concatenate([batch.log_weights for batch in final]), draws, rng)
    evidence = Evidence(log_z=log_z, mcse=mcse, method="importance", kind="estimate", diagnostics={"ess": effective})
    is_defined = bool(np.isfinite(seen[0].log_joint).all()) and not integrand.density.discrete  # a sum can hide a NaN
    return Solution(points=x[rng.permutation(rows)][None], evidence=evidence, is_defined_on_prior=is_defined)


def _out_of_reach(log_weights: Array, earlier: list[tuple[Array, Array]]) -> float:
    """The share of the posterior where q draws too rarely for the replicates' spread to show it.

    Earlier draws, which ranged more widely, measure it: each comes with the weight that q would give it, and its own.
    """
    count, limit = log_weights.size, np.log(max(8, log_weights.size / 1000))
    shares = [np.exp(own[under_q > limit]).sum() / own.size for under_q, own in [(log_weights, log_weights), *earlier]]
    at_a_wall = np.exp(log_weights.max()) / count * np.isinf(log_weights).any()  # where replicates can agree by chance
    return float(max(shares) + at_a_wall)


def _sweep(integrand: Integrand, count: int, rng: np.random.Generator) -> Batch:
    x = integrand.prior_draws(count, rng)
    if x is not None:
        log_prior, log_likelihood = integrand.terms(x)
        return Batch(x, log_prior + log_likelihood, np.where(np.isfinite(log_prior), log_prior, 0))
    low, middle, high = np.percentile(integrand.starts(256, rng), [16, 50, 84], axis=0)
    x, log_q = Student(middle, np.diag(np.maximum(high - low, 1e-6) / 2)).draw(
        rng.uniform(1e-12, 1, (count, integrand.size))
    )
    log_joint = integrand.terms(x).log_joint
    return Batch(x, log_joint, log_q)


def _may_hide_a_peak(integrand: Integrand, sweep: Batch, peak: Array) -> bool:
    """Whether a second peak as wide as the one found could have slipped between the sweep's points.

    It could not if many of them fell on this one's slopes, or if the density rises towards it from everywhere.
    """
    if effective_size(sweep.log_weights / 4) > WELL_SWEPT:
        return False
    best = np.argsort(-sweep.log_joint)[: min(len(sweep.x) // 8, 256)]
    steps = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9])[:, None, None]
    log_joints = integrand.terms((sweep.x[best] + steps * (peak - sweep.x[best])).reshape(-1, integrand.size)).log_joint
    path = np.vstack([sweep.log_joint[best], log_joints.reshape(len(steps), -1)])
    return bool((np.diff(path, axis=0) < -VALLEY_NATS).any(0).mean() > RUGGED_SHARE)
