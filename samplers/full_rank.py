"""Full-rank variational Bayes: the best Gaussian, correlations included.

Where ``laplace`` matches the curvature at the peak, this matches it on average over q. It is exact
for a Gaussian posterior, and otherwise misses skew and heavy tails. The optimiser is in ``variational.py``.
"""

import numpy as np

from bayesmodels.samplers.density import Density
from bayesmodels.samplers.optimise import require_small
from bayesmodels.samplers.options import Count
from bayesmodels.samplers.results import Solution
from bayesmodels.samplers.variational import variational


def full_rank(density: Density, rng: np.random.Generator, *, draws: Count = 4000) -> Solution:
    """Maximise the free energy over a mean and a covariance matrix."""
    require_small(density.size, "full_rank")
    return variational(density, rng, "full_rank", draws)
