"""Full-rank variational Bayes: the best Gaussian, correlations included.

Where ``laplace`` matches the curvature at the peak, this matches it on average over q. It is exact
for a Gaussian posterior, and otherwise misses skew and heavy tails. The optimiser is in ``gaussian_vb.py``.
"""

from dataclasses import replace

import numpy as np

from bayesmodels.samplers.approximation.gaussian_vb import variational
from bayesmodels.samplers.base import Count
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.optimise import require_small
from bayesmodels.samplers.results import Solution
from bayesmodels.samplers.weights import misses_tails

POOR_EFFICIENCY = 0.2  # of its draws as an importance sample. Above this, a missed tail barely moves an SD


def full_rank(density: Density, rng: np.random.Generator, *, draws: Count = 4000) -> Solution:
    """Maximise the free energy over a mean and a covariance matrix.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        Draws of the Gaussian to return.

    Returns
    -------
    Solution
        The Gaussian, its draws and the free energy, which is a lower bound on the log evidence.

    Raises
    ------
    ModelError
        If a variable is discrete, or the density is zero somewhere on the unconstrained scale.

    References
    ----------
    Opper and Archambeau (2009). The variational Gaussian approximation revisited. Neural Computation 21, 786-792.
    """
    require_small(density.size, "full_rank")
    solution = variational(density, rng, "full_rank", draws)
    if not misses_tails(solution.diagnostics) or solution.diagnostics["efficiency"] > POOR_EFFICIENCY:
        return solution
    doubt = "The posterior reaches far beyond the best Gaussian, whose SDs may be much too small. Use 'nuts' or 'smc'."
    return replace(solution, warnings=(*solution.warnings, doubt))  # its free energy is a bound all the same
