"""The Laplace approximation: a Gaussian at the posterior's peak, with the curvature found there.

It is made on the unconstrained scale, Jacobian included, where posteriors are closer to Gaussian.
The Gaussian's integral approximates the evidence:

    log Z ≈ log p(y, peak) + d/2 log 2π - 1/2 log det(precision)
"""

import numpy as np

from bayesmodels.samplers.density import Density
from bayesmodels.samplers.errors import ModelError
from bayesmodels.samplers.free_energy import free_energy, gaussian_draws
from bayesmodels.samplers.optimise import Peak, Surface, peaks, require_small
from bayesmodels.samplers.options import Count
from bayesmodels.samplers.results import Array, Evidence, Gaussian, Solution


def laplace(density: Density, rng: np.random.Generator, *, draws: Count = 4000) -> Solution:
    """Fit the Gaussian at the highest peak found from several starts."""
    best, *others = posterior_peaks(density, rng, "laplace")
    root = _root(best)
    log_z, doubts = best.log_mass, []
    for other in others:
        distance = (other.point - best.point) @ best.precision @ (other.point - best.point)
        if other.converged and distance > 1 and other.log_mass > log_z - 3:
            doubts = ["The posterior has several peaks, and the Laplace approximation covers one. Use 'smc'."]
    diagnostics = free_energy(density, best.point, root, rng)
    # For a Gaussian posterior these two are equal, so a wide gap means that the peak misleads.
    if not abs(log_z - diagnostics["free_energy"]) < 2 + 0.05 * density.size:
        doubts.append("The posterior is far from Gaussian, so its peak says little about it. Use 'nuts' or 'smc'.")
    points, _ = gaussian_draws(best.point, root)(rng.normal(size=(draws, density.size)))
    return Solution(
        points=points[None],
        gaussian=Gaussian(mean=best.point, covariance=root @ root.T, labels=density.labels),
        evidence=Evidence(log_z=log_z, mcse=0.0, method="laplace", kind="approximation", warnings=tuple(doubts)),
        path=best.path,
        diagnostics=diagnostics,
        warnings=tuple(doubts),
    )


def posterior_peaks(density: Density, rng: np.random.Generator, method: str, jacobian: bool = True) -> list[Peak]:
    """The peaks reached from several starts, best first. The first is a proper maximum."""
    density.require_continuous(method)
    require_small(density.size, method)
    candidates = np.vstack([density.near_initial_point(1, rng), density.starts(63, rng)])
    found = peaks(surface_of(density, jacobian), candidates, count=4 if density.size <= 100 else 2)
    if not found[0].converged:
        scale = np.nan_to_num(np.abs(found[0].point - np.median(candidates, 0)) / (candidates.std(0) + 1e-9))
        raise ModelError(
            f"{method} found no proper peak: the density is flat, unbounded or cut off along "
            f"{density.labels[scale.argmax()]}, as in a hierarchical model's funnel. Use 'nuts' or 'smc'."
        )
    return found


def surface_of(density: Density, jacobian: bool = True) -> Surface:
    def surface(points: Array) -> tuple[Array, Array]:
        log_prior, log_likelihood, gradient = density.gradient(points, jacobian=jacobian)
        return log_prior + log_likelihood, gradient

    return surface


def _root(peak: Peak) -> Array:
    """A square root of the covariance. Scaling first keeps it accurate whatever the parameters' units."""
    scale = peak.precision.diagonal() ** -0.5
    values, vectors = np.linalg.eigh(peak.precision * np.outer(scale, scale))
    return scale[:, None] * vectors / np.sqrt(values)
