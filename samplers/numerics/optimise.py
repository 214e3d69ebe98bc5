"""Find the peak of a log density, and its curvature there."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize

from bayesmodels.samplers.base import Array, ModelError, TermsAndGradient

type Surface = Callable[[Array], TermsAndGradient]
"""A log density and its gradient at a batch of points."""

MAX_MATRIX = 5000  # rows of a Hessian or covariance
STEPS = 0.5 ** np.arange(-2, 30)  # a line search tries them all in one batch


@dataclass(frozen=True)
class Peak:
    point: Array
    log_density: float
    precision: Array
    """Minus the Hessian."""
    converged: bool
    path: pd.DataFrame

    @property
    def log_mass(self) -> float:
        """The log integral of the Gaussian that matches the peak."""
        log_volume = (len(self.point) * np.log(2 * np.pi) - np.linalg.slogdet(self.precision)[1]) / 2
        return float(self.log_density + log_volume)


def require_small(size: int, method: str) -> None:
    if size > MAX_MATRIX:
        raise ModelError(f"{method} serves up to {MAX_MATRIX} parameters, and this model has {size}. Use 'nuts'.")


def holding(surface: Surface, point: Array, free: Array) -> Surface:
    """A surface over the ``free`` coordinates alone, with the others held as they are in ``point``."""

    def over_free(values: Array) -> TermsAndGradient:
        points = np.tile(point, (len(values), 1))
        points[:, free] = values
        found = surface(points)
        return found._replace(gradient=found.gradient[:, free])

    return over_free


def _at(surface: Surface, point: Array) -> tuple[float, Array]:
    found = surface(point[None])
    return found.log_joint[0], found.gradient[0]


def climb(surface: Surface, start: Array, approach: bool = True) -> Peak:
    """Approach by L-BFGS, then finish by Newton's method, which is indifferent to the parameters' units."""
    log_densities: list[float] = []

    def loss(point: Array) -> tuple[float, Array]:
        log_density, gradient = _at(surface, point)
        is_finite = np.isfinite(log_density) and np.isfinite(gradient).all()
        return (-log_density, -gradient) if is_finite else (1e300, np.zeros_like(point))

    def record(intermediate_result: optimize.OptimizeResult) -> None:
        log_densities.append(-intermediate_result.fun)

    options = {"maxiter": 20 + 2 * len(start)}
    point = start
    if approach:
        point = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", callback=record, options=options).x
    scale, converged = np.ones_like(point), False
    for _ in range(100):
        log_density, gradient = _at(surface, point)
        log_densities.append(log_density)
        precision, scale = curvature(surface, point, scale)
        if not (np.isfinite(precision).all() and np.isfinite(gradient).all()):
            break
        # Away from a peak some curvatures have the wrong sign. Their sizes still give a step uphill.
        values, vectors = np.linalg.eigh(precision * np.outer(scale, scale))
        step = scale * (vectors @ (vectors.T @ (scale * gradient) / np.maximum(np.abs(values), 1e-12)))
        gain = step @ gradient / 2
        tried = surface(point + STEPS[:, None] * step).log_joint
        if gain < 1e-12 or not tried.max() > log_density:
            converged = bool(gain < 1e-4 and values.min() > 1e-12)
            break
        point = point + STEPS[tried.argmax()] * step
    return Peak(point, float(log_density), precision, converged, pd.DataFrame({"log_joint": log_densities}))


def curvature(surface: Surface, point: Array, scale: Array) -> tuple[Array, Array]:
    """Minus the Hessian, by central differences of the exact gradient, and each coordinate's width.

    The step is 1e-4 of the width, which leaves about eight good digits.
    """
    for _ in range(6):
        steps = np.diag(1e-4 * scale)
        below, above = np.split(surface(np.vstack([point - steps, point + steps])).gradient, 2)
        with np.errstate(all="ignore"):
            precision = (below - above) / (2 * steps.diagonal()[:, None])
            width = np.abs(precision.diagonal()) ** -0.5
        width = np.clip(np.where(np.isnan(width), scale / 100, width), scale / 1e3, scale * 1e3)
        is_settled, scale = np.abs(np.log(width / scale)).max() < 2, np.minimum(width, 1e30)
        if is_settled:
            break
    return (precision + precision.T) / 2, scale


def peaks(surface: Surface, candidates: Array, count: int = 4) -> list[Peak]:
    """Climb from the first candidate and from the best of the rest. Proper peaks come first, highest first."""
    log_densities = surface(candidates).log_joint
    chosen = [i for i in [0, *(1 + np.argsort(-log_densities[1:]))] if np.isfinite(log_densities[i])][:count]
    found = [climb(surface, candidates[i]) for i in chosen]
    return sorted(found, key=lambda peak: (not peak.converged, -peak.log_density))
