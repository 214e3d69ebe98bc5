"""The maximum a posteriori estimate: the single most probable value of the parameters.

A density's peak moves when a parameter is rescaled. This is the peak on the scale on which the
model is written, so it has no Jacobian, and differs from the centre of ``laplace``.
"""

import numpy as np

from bayesmodels.samplers.approximation.peaks import posterior_peaks
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.results import Solution


def posterior_mode(density: Density, rng: np.random.Generator) -> Solution:
    """Find the highest peak of the posterior, from several starts.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.

    Returns
    -------
    Solution
        One draw, the peak.

    Raises
    ------
    ModelError
        If a variable is discrete, or the posterior has no proper peak.

    References
    ----------
    Bishop (2006). Pattern Recognition and Machine Learning, section 1.2.5. Springer.
    """
    best = posterior_peaks(density, rng, "map", jacobian=False)[0]
    return Solution(points=best.point[None, None], path=best.path, diagnostics={"log_joint": best.log_density})
