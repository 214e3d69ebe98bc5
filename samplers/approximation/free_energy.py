"""The free energy of an approximation q, and what it says about q.

    F = E_q[log p(y | x)] - KL(q || prior) = accuracy - complexity = log Z - KL(q || posterior)

So F is a lower bound on the log evidence, and falls short of it by q's distance from the posterior.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.gaussians import gaussian_draws
from bayesmodels.samplers.numerics.sobol import REPLICATES, Sobol
from bayesmodels.samplers.weights import effective_size, pareto_k

ENOUGH = 0.005  # nats of standard error, well below the gaps that a comparison of bounds turns on


@dataclass(frozen=True)
class FreeEnergy:
    """With its parts, their standard errors, and how evenly q's draws are weighted against the posterior."""

    free_energy: float
    free_energy_mcse: float
    accuracy: float
    accuracy_mcse: float
    complexity: float
    complexity_mcse: float
    pareto_k: float
    efficiency: float


def free_energy(density: Density, mean: Array, scale: Array, rng: np.random.Generator) -> FreeEnergy:
    """A Gaussian's free energy, from draws that played no part in fitting it."""
    sobol = Sobol(density.size, rng)
    batches = []
    affordable = np.clip(2e9 / (density.cost(mean).work + 100 * density.size), 2048, 2**17)
    with np.errstate(invalid="ignore", over="ignore"):
        while True:
            points, log_q = gaussian_draws(mean, scale, special.ndtri(sobol.take(min(max(sobol.used, 128), 1024))))
            log_prior, log_likelihood = density.terms(points)
            batches.append(np.reshape([log_likelihood, log_q - log_prior], (2, REPLICATES, -1)))
            accuracy, complexity = np.concatenate(batches, axis=2)
            log_weights = accuracy - complexity
            if not _mean_and_error(log_weights)[1] > ENOUGH or log_weights.size >= affordable:
                break
        return FreeEnergy(
            *_mean_and_error(log_weights),
            *_mean_and_error(accuracy),
            *_mean_and_error(complexity),
            pareto_k=pareto_k(log_weights.ravel()),
            efficiency=effective_size(log_weights.ravel()) / log_weights.size,
        )


def _mean_and_error(replicates: Array) -> tuple[float, float]:
    return float(replicates.mean()), float(replicates.mean(1).std(ddof=1) / np.sqrt(REPLICATES))
