"""Rejection sampling: draw from the prior, and keep each draw with a chance in proportion to its likelihood.

The draws that remain are independent and follow the posterior, and the mean likelihood of all of them
is the evidence. The share kept is the evidence over the largest likelihood. It falls exponentially
with the number of parameters, which is why the other samplers exist.

The largest likelihood is not known in advance. The largest so far stands in for it, and earlier draws
are judged again whenever it rises (Caffo, Booth and Davison, 2002).
"""

import numpy as np

from bayesmodels.samplers.base import Array, Count, ModelError, Positive
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.integration.budget import Budget
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.results import Evidence, Solution
from bayesmodels.samplers.weights import log_mean_exp, pooled


def rejection(density: Density, rng: np.random.Generator, *, draws: Count = 4000, budget: Positive = 20) -> Solution:
    """Sample the posterior by keeping draws of the prior in proportion to their likelihood.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        Draws to keep.
    budget
        About how many CPU seconds to allow.

    Returns
    -------
    Solution
        Independent draws, the evidence and the share of proposals kept.

    Raises
    ------
    ModelError
        If the prior cannot be drawn from, or too few draws would be kept within the budget.

    References
    ----------
    Caffo, Booth and Davison (2002). Empirical supremum rejection sampling. Biometrika 89, 745-754.
    """
    integrand = Integrand(density, Budget(budget))
    names = ", ".join(map(repr, density.names))
    batch = int(np.clip(2**18 // density.size, 64, max(draws, 256)))
    kept = np.empty((0, integrand.size))
    scores = np.empty(0)
    highest = -np.inf
    log_means = list[Array]()
    while len(kept) < draws or len(log_means) < 32:
        proposed = integrand.prior_draws(batch, rng)
        if proposed is None:
            raise ModelError(f"rejection needs exact draws from the prior of {names}, and PyMC has none. Use 'smc'.")
        log_likelihood = integrand.terms(proposed).log_likelihood
        log_means.append(log_mean_exp(log_likelihood))
        highest = max(highest, log_likelihood.max())
        # A draw is kept if u < likelihood / highest, for a uniform u; and -log u is exponential.
        kept = np.vstack([kept, proposed])
        scores = np.r_[scores, log_likelihood + rng.exponential(size=batch)]
        kept, scores = kept[scores > highest], scores[scores > highest]
        is_hopeless = integrand.budget.spent * draws > budget * (2 * len(kept) + 10)
        if is_hopeless or (integrand.budget.left < 0 and len(kept) < draws):
            raise ModelError(
                f"rejection kept {len(kept)} of {batch * len(log_means):,} draws: the posterior of {names} is too "
                "small a part of the prior. Use 'nuts' or 'smc'."
            )
    log_z, mcse = pooled(np.array(log_means))
    return Solution(
        points=integrand.complete(kept[:draws], rng)[None],
        evidence=Evidence(log_z=log_z, mcse=mcse, method="rejection", kind="estimate"),
        diagnostics={"acceptance": len(kept) / (batch * len(log_means))},
    )
