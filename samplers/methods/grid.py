"""Bayes' rule by brute force: evaluate prior times likelihood on a grid, and add it up.

For a smooth density the sum converges faster than any power of the spacing, so with up to three
parameters this is as good as a closed form. The cost multiplies with each further one. The grid
is laid along the posterior's own axes, and stretches towards its edges to take in heavy tails.
"""

import numpy as np

from bayesmodels.samplers.base import Array, Count, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.integration.budget import Aim, Budget
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.integration.integrate import integrate
from bayesmodels.samplers.results import Evidence, Solution, doubted
from bayesmodels.samplers.weights import disagreement, log_mean_exp, resample

MAX_PARAMETERS = 3
MAX_POINTS = 2**21 + 2**17
REACH = 5  # the grid ends at 2 sinh(5) = 148 standard deviations
CONVERGED = 1e-4  # nats of change from halving the spacing, below which the sum is called exact
COARSE = 0.01  # and above which it is doubted: five times an evidence's usual tolerance
SCOUT_SLACK = 1.25  # the scout's error bar rests on few draws


def grid(density: Density, rng: np.random.Generator, *, draws: Count = 4000) -> Solution:
    """Add up the posterior on a grid, halving its spacing until the evidence stops changing.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        The posterior's independent draws to return.

    Returns
    -------
    Solution
        Draws and the evidence.

    Raises
    ------
    ModelError
        If the model has more than three continuous parameters, or none.

    References
    ----------
    Trefethen and Weideman (2014). The exponentially convergent trapezoidal rule. SIAM Review 56, 385-458.
    """
    integrand = Integrand(density, Budget(10))
    size = integrand.size
    if not 0 < size <= MAX_PARAMETERS:
        raise ModelError(
            f"grid serves 1 to {MAX_PARAMETERS} continuous parameters, and {', '.join(map(repr, density.names))} "
            f"have {size}. Use 'smc'."
        )
    scout = integrate(integrand, rng, "auto", Aim(0.02))
    assert scout.evidence is not None
    x = scout.points[0][:, integrand.moving]
    x = x[(np.abs(x - np.median(x, 0)) <= 10 * np.ptp(np.percentile(x, [5, 95], axis=0), axis=0)).all(1)]
    centre, cholesky = x.mean(0), np.linalg.cholesky(np.atleast_2d(np.cov(x.T)))

    def log_joint(u: Array) -> Array:
        parts = np.array_split(centre + 2 * np.sinh(u) @ cholesky.T, -(-len(u) // 2**16))
        log_joints = np.concatenate([integrand.terms(part).log_joint for part in parts])
        return log_joints + np.log(2 * np.cosh(u) * cholesky.diagonal()).sum(1)

    count = {1: 512, 2: 64, 3: 32}[size]
    log_z = np.inf
    while True:
        step = 2 * REACH / count
        axis = step * (np.arange(count) + 0.5) - REACH
        nodes = np.stack(np.meshgrid(*[axis] * size), -1).reshape(-1, size)
        log_joints = log_joint(nodes)
        previous, log_z = log_z, float(log_mean_exp(log_joints) + size * np.log(2 * REACH))
        error = abs(log_z - previous)
        count *= 2
        if error < CONVERGED or count**size > MAX_POINTS:
            break

    chosen = nodes[rng.permutation(resample(log_joints, draws, rng))]
    spread = chosen + step * rng.uniform(-0.5, 0.5, chosen.shape)
    chosen = np.where(np.isfinite(log_joint(spread))[:, None], spread, chosen)
    error = max(error, disagreement(log_z - scout.evidence.log_z, SCOUT_SLACK * scout.evidence.mcse, 0))
    doubts = scout.warnings + (("The grid is too coarse for this posterior. Use 'smc'.",) if error > COARSE else ())
    evidence = Evidence(log_z=log_z, mcse=error, method="grid", kind="exact" if error < CONVERGED else "estimate")
    points = integrand.complete(centre + 2 * np.sinh(chosen) @ cholesky.T, rng)
    return doubted(Solution(points=points[None], evidence=evidence, diagnostics={"points": len(nodes)}), doubts)
