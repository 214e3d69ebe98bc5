"""Mean-field variational Bayes: the best Gaussian under which all parameters are independent.

It finds the means well, but cannot lie along a correlation, and so it is too narrow. For a Gaussian
posterior with precision Λ its variances are 1 / Λ_ii, and its free energy falls short of the log
evidence by (Σ log Λ_ii - log det Λ) / 2. The optimiser is in ``gaussian_vb.py``.
"""

import numpy as np

from bayesmodels.samplers.approximation.gaussian_vb import variational
from bayesmodels.samplers.base import Count
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.results import Solution


def mean_field(density: Density, rng: np.random.Generator, *, draws: Count = 4000) -> Solution:
    """Maximise the free energy over a mean and a standard deviation for each parameter.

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
    Giordano, Ingram and Broderick (2024). Black box variational inference with a deterministic objective. Journal of
    Machine Learning Research 25(18), 1-39.
    """
    return variational(density, rng, "mean_field", draws)
