"""Sequential Monte Carlo as a way to the posterior. The algorithm is in ``tempering.py``.

Unlike a Markov chain it finds separate modes and weighs them, sums discrete variables out, and gives
the evidence on the way.
"""

import numpy as np

from bayesmodels.samplers.base.options import Count, Positive
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.integration.budget import Budget
from bayesmodels.samplers.integration.integrand import Integrand, require_integrable
from bayesmodels.samplers.integration.integrate import Start, held_to, integrate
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
    """Temper from the ``"prior"``, or from a ``"reference"`` fitted after a first run from the prior."""
    require_integrable(density)
    with Budget.for_model(density.size, budget, progressbar) as allowed:
        solution = integrate(Integrand(density, allowed), rng, "smc", tolerance or TOLERANCE, start=start, draws=draws)
    return held_to(tolerance, solution)
