"""A quadratic that stands in for a log likelihood, and how gradients place it without any draws.

A climb finds the posterior's peak. The gradients one SD to each side of it then give the curvature, and their failure
to cancel gives the skew, which is what puts the mean away from the peak.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration.effects.covering import Reference

FLATTEST = 0.25  # of the prior's precision, so that a quadratic that curves upwards still has a posterior
MAX_STEPS, FLAT_SLOPE = 40, 0.05  # of a climb, which ends at this many nats for each posterior SD
WALL = 1e12  # the loss where there is no likelihood, which the climb needs to be finite
RADII = (1.0, 0.1)  # posterior SDs at which gradients are taken; the second, if the first meets a cliff
CLIFF = 4.5  # nats below the peak, which a Gaussian reaches only at three SDs
MAX_SKEW_SHIFT = 2.0  # posterior SDs from the peak to the mean, beyond which a cubic no longer describes the skew
SHIFT_SHARES = np.array([1, 0.5, 0.25, 0])  # of that shift, tried in turn until the mean is not over a cliff

type LogPosterior = Callable[[Array], tuple[Array, Array]]
"""Gives the height at each row, which is -inf where there is none, and the gradient."""


def precision_of(normal: Reference) -> Array:
    whiten = np.linalg.inv(normal.cholesky)
    return whiten.T @ whiten


class Quadratic(NamedTuple):
    """A log likelihood's gradient, and minus its Hessian, at a centre."""

    centre: Array
    gradient: Array
    curvature: Array

    @classmethod
    def between(cls, prior: Reference, posterior: Reference) -> "Quadratic":
        """The log of one normal over another."""
        before = precision_of(prior)
        return cls(posterior.mean, before @ (posterior.mean - prior.mean), precision_of(posterior) - before)

    def at(self, x: Array) -> tuple[Array, Array]:
        """Each row's height above the centre, and its gradient."""
        slopes = self.gradient - (x - self.centre) @ self.curvature
        return np.vecdot(self.gradient + slopes, x - self.centre) / 2, slopes

    def times(self, prior: Reference) -> Reference:
        """The posterior."""
        gains, axes = np.linalg.eigh(prior.cholesky.T @ self.curvature @ prior.cholesky)
        root = prior.cholesky @ axes / np.sqrt(np.maximum(1 + gains, FLATTEST))
        pull = self.gradient - precision_of(prior) @ (self.centre - prior.mean)
        return Reference(self.centre + root @ (pull @ root), np.linalg.cholesky(root @ root.T))


def climbed(quadratic: Quadratic, prior: Reference, log_posterior: LogPosterior) -> Quadratic:
    """Move the quadratic so that its posterior peaks where the true one does. Its curvature stays."""
    mean, cholesky, _ = quadratic.times(prior)

    def loss(z: Array) -> tuple[float, Array]:
        (height,), (gradient,) = log_posterior((mean + cholesky @ z)[None])
        return (-height, -gradient @ cholesky) if height > -np.inf else (WALL, 0 * z)

    starts = np.array([mean, quadratic.centre, prior.mean])
    start = np.linalg.solve(cholesky, starts[log_posterior(starts)[0].argmax()] - mean)
    options = {"maxiter": MAX_STEPS, "gtol": FLAT_SLOPE, "ftol": 0}
    peak = mean + cholesky @ minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x
    return Quadratic(peak, precision_of(prior) @ (peak - prior.mean), quadratic.curvature)


def expanded(quadratic: Quadratic, prior: Reference, log_posterior: LogPosterior) -> Quadratic:
    """Give the quadratic the gradient and Hessian averaged around the peak. Averaging brings in the skew."""
    quadratic = climbed(quadratic, prior, log_posterior)
    peak, cholesky, _ = quadratic.times(prior)
    for radius in RADII:
        steps = radius * cholesky.T
        heights, gradients = log_posterior(peak + np.vstack([0 * peak, steps, -steps]))
        if heights.min() > heights[0] - CLIFF:
            up, down = np.split(gradients[1:], 2)
            precision = np.linalg.solve(steps, down - up) / 2
            quadratic = quadratic._replace(curvature=(precision + precision.T) / 2 - precision_of(prior))
            skew = (up + down - 2 * gradients[0]).sum(0) / (2 * radius**2)
            return _shifted(quadratic, skew, prior, log_posterior)
    return quadratic


def _shifted(quadratic: Quadratic, skew: Array, prior: Reference, log_posterior: LogPosterior) -> Quadratic:
    """Add as much of ``skew`` to the gradient as leaves the posterior's mean on high ground."""
    peak, cholesky, _ = quadratic.times(prior)
    shares = SHIFT_SHARES / max(np.linalg.norm(skew @ cholesky) / MAX_SKEW_SHIFT, 1)
    heights, _ = log_posterior(peak + np.outer(shares, cholesky @ (skew @ cholesky)))
    return quadratic._replace(gradient=quadratic.gradient + skew * shares[np.argmax(heights >= heights[-1] - CLIFF)])
