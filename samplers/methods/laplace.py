"""The Laplace approximation: a Gaussian at the posterior's peak, with the curvature found there.

It is made on the unconstrained scale, Jacobian included, where posteriors are closer to Gaussian.
The Gaussian's integral approximates the evidence:

    log Z ≈ log p(y, peak) + d/2 log 2π - 1/2 log det(precision)
"""

from dataclasses import asdict

import numpy as np

from bayesmodels.samplers.approximation.free_energy import free_energy
from bayesmodels.samplers.approximation.peaks import posterior_peaks
from bayesmodels.samplers.base import Array, Count
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.gaussians import gaussian_draws
from bayesmodels.samplers.numerics.optimise import Peak
from bayesmodels.samplers.results import Evidence, Gaussian, Solution, doubted

RIVAL_MASS = 0.05  # relative to the best peak's, from which leaving a peak out moves the means
GAP_NATS, GAP_PER_PARAMETER = 2, 0.05  # a slight skew in each of many parameters adds up, and does no harm


def laplace(density: Density, rng: np.random.Generator, *, draws: Count = 4000) -> Solution:
    """Fit a Gaussian at the highest peak of the posterior.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        Draws of the Gaussian to return.

    Returns
    -------
    Solution
        The Gaussian, its draws and its approximation to the evidence.

    Raises
    ------
    ModelError
        If a variable is discrete, or the posterior has no proper peak.

    References
    ----------
    Tierney and Kadane (1986). Accurate approximations for posterior moments and marginal densities. Journal of the
    American Statistical Association 81, 82-86.
    """
    best, *others = posterior_peaks(density, rng, "laplace")
    scale = _scale(best)
    log_z = best.log_mass
    doubts = []
    if any(_is_rival(other, best) for other in others):
        doubts.append("The posterior has several peaks, and the Laplace approximation covers one. Use 'smc'.")
    bound = free_energy(density, best.point, scale, rng)
    # For a Gaussian posterior these two are equal, so a wide gap means that the peak misleads.
    if not abs(log_z - bound.free_energy) < GAP_NATS + GAP_PER_PARAMETER * density.size:
        doubts.append("The posterior is far from Gaussian, so its peak says little about it. Use 'nuts' or 'smc'.")
    points, _ = gaussian_draws(best.point, scale, rng.normal(size=(draws, density.size)))
    solution = Solution(
        points=points[None],
        gaussian=Gaussian(mean=best.point, covariance=scale @ scale.T, labels=density.labels),
        evidence=Evidence(log_z=log_z, mcse=0.0, method="laplace", kind="approximation"),
        path=best.path,
        diagnostics=asdict(bound),
    )
    return doubted(solution, tuple(doubts))


def _is_rival(other: Peak, best: Peak) -> bool:
    """Whether it is another peak than the best, and holds enough of the posterior to matter."""
    distance = (other.point - best.point) @ best.precision @ (other.point - best.point)
    return other.converged and distance > 1 and other.log_mass > best.log_mass + np.log(RIVAL_MASS)


def _scale(peak: Peak) -> Array:
    """A square root of the covariance. Scaling first keeps it accurate whatever the parameters' units."""
    scale = peak.precision.diagonal() ** -0.5
    values, vectors = np.linalg.eigh(peak.precision * np.outer(scale, scale))
    return scale[:, None] * vectors / np.sqrt(values)
