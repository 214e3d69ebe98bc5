"""The maximum a posteriori estimate: the single most probable value of the parameters.

A density's peak moves when a parameter is rescaled. This is the peak on the scale on which the
model is written, so it has no Jacobian, and differs from the centre of ``laplace``.
"""

import numpy as np

from bayesmodels.samplers.approximation.peaks import posterior_peaks
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.results import Solution


def posterior_mode(density: Density, rng: np.random.Generator) -> Solution:
    """One draw: the highest peak found from several starts."""
    best = posterior_peaks(density, rng, "map", jacobian=False)[0]
    return Solution(points=best.point[None, None], path=best.path, diagnostics={"log_joint": best.height})
