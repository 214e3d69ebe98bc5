"""Sequential Monte Carlo as a way to the posterior. The algorithm is in ``tempering.py``.

Unlike a Markov chain it finds separate modes and weighs them, sums discrete variables out, and gives
the evidence on the way.
"""

import numpy as np

from bayesmodels.samplers.base import Count, Positive
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.integration.bridging import Start
from bayesmodels.samplers.integration.budget import Aim, limited
from bayesmodels.samplers.integration.integrand import require_integrable
from bayesmodels.samplers.integration.integrate import within_budget
from bayesmodels.samplers.results import Solution

TOLERANCE = 0.02  # looser than an evidence's, since here the draws are what is wanted


def smc(
    density: Density,
    rng: np.random.Generator,
    *,
    draws: Count = 4000,
    start: Start = "reference",
    tolerance: Positive | None = None,
    budget: Positive | None = None,
    progressbar: bool = True,
) -> Solution:
    """Sample the posterior, and estimate the evidence, by tempering a population of particles.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        Particles to return.
    start
        Temper from the ``"prior"``, or from a ``"reference"`` fitted after a first run from the prior.
    tolerance
        The evidence's Monte Carlo error to aim for, in nats. The default is 0.02.
    budget
        About how many CPU seconds to allow. The default is 30, or a tenth of the number of parameters.
    progressbar
        Whether a run that lasts over two seconds shows its progress.

    Returns
    -------
    Solution
        Draws, the evidence, and the schedule of temperatures.

    Raises
    ------
    ModelError
        If the discrete variables cannot be summed out, or tempering cannot reach the posterior.

    References
    ----------
    Del Moral, Doucet and Jasra (2006). Sequential Monte Carlo samplers. Journal of the Royal Statistical Society B
    68, 411-436.
    """
    require_integrable(density)
    with limited(density, budget, None):
        return within_budget(
            density,
            rng,
            "smc",
            Aim(TOLERANCE),
            progressbar,
            tolerance=tolerance,
            budget=budget,
            start=start,
            draws=draws,
        )
