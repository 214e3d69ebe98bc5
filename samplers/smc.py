"""Sequential Monte Carlo as a way to the posterior. The algorithm is in ``tempering.py``.

Unlike a Markov chain it finds separate modes and weighs them, sums discrete variables out, and gives
the evidence on the way.
"""

import numpy as np

from bayesmodels.samplers.budget import Budget
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.integrand import Integrand
from bayesmodels.samplers.integrate import integrate
from bayesmodels.samplers.results import Solution


def smc(
    density: Density,
    rng: np.random.Generator,
    *,
    draws: int = 4000,
    start: str = "reference",
    tolerance: float = 0.02,
    budget: float | None = None,
    progressbar: bool = True,
) -> Solution:
    """Temper from the ``"prior"``, or from a ``"reference"`` fitted after a first run from the prior."""
    with Budget.for_model(density.size, budget, progressbar) as allowed:
        return integrate(Integrand(density, allowed), rng, "smc", tolerance, start=start, draws=draws)
