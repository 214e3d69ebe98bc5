"""The centre and scale of a parameter's own prior, from which its population's priors are set.

The centre is the prior's median on the unconstrained scale, and the scale is half the distance between its quantiles at
one SD of a normal. So a normal prior has its own mean and SD.
"""

import numpy as np
from scipy import integrate, special

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density

LEVELS = special.ndtr([-1, 0, 1])
NODES, REACH, PASSES = 4001, 30, 4  # of the quadrature, which spans sinh(REACH) scales and then closes in
PRIOR_DRAWS, MIN_KEPT = 2**20, 2**14  # for a joint prior. They give its scales to 0.2%
WALL = 4  # scales from the centre, within which a prior must not end


def prior_units(density: Density, name: str) -> tuple[Array, Array]:
    """For each coordinate of a variable whose prior depends on no other."""
    columns = density.columns(name)
    is_elementwise = density.factors(density.initial_point[None], (name,))[name].size == len(columns)
    lower, centre, upper = _by_quadrature(density, name) if is_elementwise else _by_draws(density, name)
    if not (np.isfinite(upper - lower) & (upper > lower)).all():
        raise ModelError(f"The prior of {name!r} is too vague to have a centre and a scale. Narrow it.")
    return centre, (upper - lower) / 2


def _by_quadrature(density: Density, name: str) -> Array:
    columns, t = density.columns(name), np.linspace(-1, 1, NODES)[:, None]
    points = np.tile(density.initial_point, (NODES, 1))
    centre, scale = points[0, columns], 1e-3
    for reach in (REACH, *[REACH / 2] * (PASSES - 1)):
        points[:, columns] = x = centre + scale * np.sinh(reach * t)
        with np.errstate(all="ignore"):
            log_density = np.fmax(density.factors(points, (name,))[name].reshape(NODES, -1), -np.inf)
            masses = np.exp(log_density - log_density.max(0)) * np.cosh(reach * t)
            below = integrate.cumulative_trapezoid(masses, axis=0, initial=0)
            quantiles = np.transpose([np.interp(LEVELS, p / p[-1], own) for p, own in zip(below.T, x.T, strict=True)])
        centre, scale = quantiles[1], (quantiles[2] - quantiles[0]) / 2
    has_no_transform = density.model.rvs_to_transforms[density.model[name]] is None
    if has_no_transform and np.isinf(log_density[np.abs(x - centre) < WALL * scale]).any():
        raise ModelError(
            f"The prior of {name!r} ends at a bound that a normal population would cross. Give it PyMC's default "
            "transform, or one that maps its range to the whole line."
        )
    return quantiles


def _by_draws(density: Density, name: str) -> Array:
    """A draw that a transform cuts off, as an ordered one does, is not one of the prior."""
    rng, columns = np.random.default_rng(0), density.columns(name)
    draws = np.vstack([density.prior_draws(PRIOR_DRAWS // 16, rng)[:, columns] for _ in range(16)])
    draws = draws[np.isfinite(draws).all(1)]
    if len(draws) < MIN_KEPT:
        raise ModelError(f"The prior of {name!r} has too few draws to give it a centre and a scale.")
    return np.quantile(draws, LEVELS, axis=0)
