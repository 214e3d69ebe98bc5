"""The point at which SPM's estimation ends.

SPM follows the gradient flow of the log joint for as long as the free energy rises. That ends short of the
peak, often by a posterior SD or more, at a point that depends on the steps taken. So SPM's numbers can be
reproduced only by taking its steps, with the confounds' coefficients moving along with the parameters.
This file finds that point. The posterior and free energy there come from ``variational_laplace``.
"""

from typing import NamedTuple

import numpy as np

from bayesmodels.dcm.integrator import Experiment, prediction
from bayesmodels.samplers.base import Array

NUDGE = np.exp(-8)
ITERATIONS, NOISE_UPDATES = 128, 8


class Priors(NamedTuple):
    variances: Array
    confound_variance: float
    """Of each confound's coefficient."""
    noise_mean: Array
    noise_variance: Array


class Visit(NamedTuple):
    """The free energy at a point, and the gradient and curvature of the log joint there."""

    free_energy: float
    shift: Array
    log_precision: Array
    gradient: Array
    curvature: Array


def flow(curvature: Array, gradient: Array, log_time: float) -> Array:
    """Where a quadratic's gradient flow leads: from steepest ascent to, given time, Newton's step."""
    rates, axes = np.linalg.eigh(curvature)
    rates = np.maximum(rates, 1e-12)
    time = np.exp(log_time - np.log(rates).mean())
    return axes @ (-np.expm1(-time * rates) / rates * (gradient @ axes))


def spm_route(experiment: Experiment, bold: Array, confounds: Array, priors: Priors) -> tuple[Array, list[float]]:
    """The parameters and log precisions at the end, and the free energy after each iteration."""
    n, scans = bold.shape
    start = experiment.theta[experiment.free]
    noise_mean, noise_variance = priors.noise_mean, priors.noise_variance
    size, width = len(start), confounds.shape[1]
    prior = 1 / np.append(priors.variances, np.full(n * width, priors.confound_variance))
    # A region's data depend on the parameters and on its own confounds' coefficients.
    own = np.array([np.r_[:size, size + r * width : size + (r + 1) * width] for r in range(n)])
    blocks = (own[:, :, None] * len(prior) + own[:, None]).ravel()
    nudges = NUDGE * np.eye(size + 1, size, -1)
    design = np.broadcast_to(confounds.T, (n, width, scans))

    def visit(shift: Array, log_precision: Array) -> Visit | None:
        predicted = np.stack([prediction(x, experiment) for x in start + shift[:size] + nudges], axis=1)
        if not np.isfinite(predicted).all():
            return None
        jacobians = np.concatenate([(predicted[:, 1:] - predicted[:, :1]) / NUDGE, design], axis=1)
        errors = bold - predicted[:, 0] - shift[size:].reshape(n, width) @ confounds.T
        grams, squares = jacobians @ jacobians.swapaxes(1, 2), (errors**2).sum(axis=1)
        for _ in range(NOISE_UPDATES):
            used, precision = log_precision, np.exp(log_precision)
            curvature = np.bincount(blocks, (precision[:, None, None] * grams).ravel()).reshape(len(prior), -1)
            curvature += np.diag(prior)
            uncertainty = (grams * np.linalg.inv(curvature).take(blocks).reshape(grams.shape)).sum(axis=(1, 2))
            misfit = precision * (squares + uncertainty) / 2
            noise_gradient = scans / 2 - misfit - (used - noise_mean) / noise_variance
            step = np.clip(flow(np.diag(misfit + 1 / noise_variance), noise_gradient, 4), -1, 1)
            log_precision = used + step
            if noise_gradient @ step < 0.01:
                break
        accuracy = (scans * (used - np.log(2 * np.pi)) - precision * squares).sum()
        complexity = np.linalg.slogdet(curvature)[1] - np.log(prior).sum() + shift @ (prior * shift)
        complexity += (np.log1p(misfit * noise_variance) + (used - noise_mean) ** 2 / noise_variance).sum()
        by_region = precision[:, None] * (jacobians @ errors[..., None])[..., 0]
        gradient = np.bincount(own.ravel(), by_region.ravel()) - prior * shift
        return Visit((accuracy - complexity) / 2, shift, log_precision, gradient, curvature)

    best = visit(np.append(np.zeros(size), np.linalg.lstsq(confounds, bold.T)[0].T), noise_mean)
    if best is None:
        return np.append(start, noise_mean), []
    path, log_time, small_steps = [best.free_energy], -3.5, 0
    while len(path) < ITERATIONS:
        step = flow(best.curvature, best.gradient, log_time)
        small_steps = small_steps + 1 if best.gradient @ step < 0.1 else 0
        if small_steps == 4:
            break
        trial = visit(best.shift + step, best.log_precision)
        if trial and (trial.free_energy > best.free_energy or len(path) == 1):
            best, log_time = trial, min(log_time + 0.5, 4)
        else:
            log_time = min(log_time - 2, -4)
        path.append(best.free_energy)
    return np.append(start + best.shift[:size], best.log_precision), path
