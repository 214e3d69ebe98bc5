"""Random-effects model selection by the variational scheme of Stephan et al. (2009), as in SPM.

It treats the frequencies and the subjects' assignments as independent. Each subject then adds a
whole count to one Dirichlet, even a subject whose data say nothing, so it is overconfident unless
subjects are decisive. Its free energy is a lower bound, which makes the omnibus risk too high.
"""

import numpy as np
from scipy.special import digamma

from bayesmodels.comparisons.selection.dirichlet import DirichletMixture, GroupSolution, log_beta
from bayesmodels.samplers.base import Array

TOLERANCE = 1e-3  # on the change in the counts: SPM's, so that its numbers are reproduced
MAX_ITERATIONS = 100_000  # a few seconds: it is slow only where the subjects say almost nothing


def variational(likelihood: Array, prior: Array) -> GroupSolution:
    """Tiny unequal prior counts can trap the scheme in a poor fixed point, so then it has two starts."""
    starts = [digamma(prior)] + ([np.zeros_like(prior)] if np.ptp(prior) else [])
    return max((_iterate(likelihood, prior, start) for start in starts), key=lambda found: found.log_z)


def _iterate(likelihood: Array, prior: Array, log_weights: Array) -> GroupSolution:
    """Alternate between the subjects' attributions and the Dirichlet's counts."""
    counts, change, iterations = np.zeros_like(prior), np.inf, 0
    while change > TOLERANCE**2 and iterations < MAX_ITERATIONS:
        weights = np.exp(log_weights - log_weights.max()) + 1e-300
        totals = likelihood @ weights
        counts, previous = weights * ((1 / totals) @ likelihood), counts
        change = (counts - previous) @ (counts - previous)
        iterations += 1
        log_weights = digamma(prior + counts)

    # With alpha = prior + counts, the terms in E[log frequency] cancel out of the free energy.
    free_energy = np.log(totals).sum() - counts @ np.log(weights) + log_beta(prior + counts) - log_beta(prior)
    unfinished = f"The variational scheme had not converged after {iterations} iterations."
    return GroupSolution(
        posterior=DirichletMixture(prior=prior, counts=counts[None], weights=np.ones(1)),
        attributions=likelihood * weights / totals[:, None],
        log_z=float(free_energy),
        diagnostics={"iterations": iterations},
        warnings=(unfinished,) if change > TOLERANCE**2 else (),
    )
