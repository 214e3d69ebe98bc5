"""The peaks of a model's posterior."""

from functools import partial

import numpy as np

from bayesmodels.samplers.base import ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.optimise import Peak, peaks, require_small
from bayesmodels.samplers.starts import near_initial_point, scattered_points


def posterior_peaks(density: Density, rng: np.random.Generator, method: str, jacobian: bool = True) -> list[Peak]:
    """The peaks reached from several starts, best first. The first is a proper maximum."""
    density.require_continuous(method)
    require_small(density.size, method)
    candidates = np.vstack([near_initial_point(density, 1, rng), scattered_points(density, 63, rng)])
    found = peaks(partial(density.gradient, jacobian=jacobian), candidates, count=4 if density.size <= 100 else 2)
    if not found[0].converged:
        scale = np.nan_to_num(np.abs(found[0].point - np.median(candidates, 0)) / (candidates.std(0) + 1e-9))
        raise ModelError(
            f"{method} found no proper peak: the density is flat, unbounded or cut off along "
            f"{density.labels[scale.argmax()]}, as in a hierarchical model's funnel. Use 'nuts' or 'smc'."
        )
    return found
