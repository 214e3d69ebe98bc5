"""The free energy of an approximation q, and what it says about q.

    F = E_q[log p(y | x)] - KL(q || prior) = accuracy - complexity = log Z - KL(q || posterior)

So F is a lower bound on the log evidence, and falls short of it by q's distance from the posterior.
"""

import numpy as np
from scipy import special

from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.gaussians import gaussian_draws
from bayesmodels.samplers.numerics.sobol import REPLICATES, Sobol
from bayesmodels.samplers.weights import effective_size, pareto_k


def free_energy(density: Density, mean: Array, root: Array, rng: np.random.Generator) -> dict[str, float]:
    """A Gaussian's free energy and its parts, with standard errors, from draws that played no part in fitting it."""
    sobol, draw, batches = Sobol(density.size, rng), gaussian_draws(mean, root), []
    most = np.clip(2e9 / (density.cost(mean).work + 100 * density.size), 2048, 2**17)
    with np.errstate(invalid="ignore", over="ignore"):
        while True:
            points, log_q = draw(special.ndtri(sobol.take(min(max(sobol.used, 128), 1024))))
            log_prior, log_likelihood = density.terms(points)
            batches.append(np.reshape([log_likelihood, log_q - log_prior], (2, REPLICATES, -1)))
            accuracy, complexity = np.concatenate(batches, axis=2)
            parts = {"free_energy": accuracy - complexity, "accuracy": accuracy, "complexity": complexity}
            found = {}
            for name, values in parts.items():
                found[name] = float(values.mean())
                found[f"{name}_mcse"] = float(values.mean(1).std(ddof=1) / np.sqrt(REPLICATES))
            if not found["free_energy_mcse"] > 0.005 or accuracy.size >= most:
                log_weights = parts["free_energy"].ravel()
                return found | {
                    "pareto_k": pareto_k(log_weights),
                    "efficiency": effective_size(log_weights) / log_weights.size,
                }
