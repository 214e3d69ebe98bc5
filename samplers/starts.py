"""Points of positive density from which a method can start."""

import numpy as np

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density


def scattered_points(density: Density, count: int, rng: np.random.Generator) -> Array:
    """Scattered points at which the prior is positive: its draws, or else points near the initial one."""
    prior = density.only(density.prior)
    points = where_positive(prior, density.prior_draws(4 * count, rng))
    if len(points) >= count // 4 + 1:
        return points[np.arange(count) % len(points)]
    return near_initial_point(prior, count, rng)


def near_initial_point(density: Density, count: int, rng: np.random.Generator) -> Array:
    """Points of positive density, as widely scattered round the initial point as that allows."""
    draws = density.prior_draws(32, rng)
    with np.errstate(all="ignore"):
        widths = np.fmin(1, draws.std(0)) if len(draws) else np.ones(density.size)  # no wider than the prior
    for spread in (1.0, 0.1, 1e-3, 0.0):
        jitter = spread * widths * rng.uniform(-1, 1, (4 * count, density.size)) * density.is_continuous
        points = where_positive(density, density.initial_point + jitter)
        if len(points) > count // 4:
            return points[np.arange(count) % len(points)]
    points = np.vstack([points, where_positive(density, density.prior_draws(64 * count, rng))])
    if not len(points):
        raise nowhere_positive(density)
    return points[np.arange(count) % len(points)]


def where_positive(density: Density, points: Array) -> Array:
    points = points[np.isfinite(points).all(1)]
    return points[np.isfinite(density.log_joint(points))] if len(points) else points


def nowhere_positive(density: Density) -> ModelError:
    terms = density.factors(density.initial_point[None])
    names = ", ".join(repr(name) for name, term in terms.items() if not np.isfinite(term).all())
    return ModelError(
        f"The density of {names or 'the model'} is zero or undefined at every point tried. Check that the data "
        "lie in its support and hold no NaN, or give its parameters an initval at which it is positive."
    )
