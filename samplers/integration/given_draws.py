"""Take another sampler's draws, once they are shown to belong to this model."""

from typing import Any

import numpy as np

from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.base.errors import ModelError
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.starts import scattered_points

FEWEST = 100
MOST = 2**15


def given_draws(integrand: Integrand, idata: Any) -> Array:
    """Unconstrained points by chain, draw and coordinate."""
    density, idata = integrand.density, getattr(idata, "idata", idata)
    if not hasattr(idata, "posterior"):
        raise TypeError("idata must be a Fit, or a DataTree with a posterior group such as pm.sample returns.")
    values = {}
    for name, example in density.constrain(scattered_points(density, 1, np.random.default_rng(0))).items():
        if name not in idata.posterior.data_vars:
            raise ModelError(f"The draws lack the free variable {name!r}. Sample this model again, or leave out idata.")
        draws = idata.posterior[name].transpose("chain", "draw", ...).values
        if draws.shape[2:] != example.shape[1:]:
            raise ModelError(
                f"The draws of {name!r} have shape {draws.shape[2:]}, but in this model it has {example.shape[1:]}."
            )
        values[name] = draws[:, :: -(-draws.shape[0] * draws.shape[1] // MOST)].reshape(-1, *draws.shape[2:])
    for name, observed in density.observations.items():
        stored = idata.observed_data[name].values if name in getattr(idata, "observed_data", ()) else observed
        if stored.size != observed.size or not np.allclose(stored.ravel(), observed.ravel()):
            raise ModelError(
                f"The draws were made with other data for {name!r}. Sample this model again, or leave out idata."
            )

    points = density.unconstrain(values)[:, integrand.moving]
    points = points[np.isfinite(points).all(1)] if not np.isnan(points).any() else points  # stored values can underflow
    if len(points) < FEWEST:
        raise ModelError(f"A bridge needs at least {FEWEST} posterior draws, and has {len(points)}. Leave out idata.")
    log_prior, log_likelihood, gradient = integrand.gradient(points, 1.0)
    is_possible = np.isfinite(log_prior + log_likelihood)
    strangeness = _strangeness(points, gradient) if is_possible.all() else np.isnan(points).any(0) + 99.0
    has_walls = is_possible.all() and not np.isfinite(np.add(*integrand.terms(_mirrored(points)))).all()
    if strangeness.max() > 1 and not has_walls:
        label = density.labels[integrand.moving[strangeness.argmax()]]
        raise ModelError(
            f"The draws do not follow this model's posterior (see {label}). Sample it again, or leave out idata."
        )
    return points[None]


def _strangeness(x: Array, gradient: Array) -> Array:
    """Above 1 where draws break Stein's identities, E[g] = 0 and E[(x - m) g] = -1, by far more than noise."""
    spread = x.std(0) + 1e-300
    scaled = gradient * spread
    ratios = []
    for values in (scaled, (x - x.mean(0)) / spread * scaled + 1):
        blocks = np.array([block.mean(0) for block in np.array_split(values, 20)])
        ratios.append(np.abs(blocks.mean(0)) / (0.25 + 6 * blocks.std(0, ddof=1) / np.sqrt(20)))
    return np.fmax(*ratios)


def _mirrored(x: Array) -> Array:
    """Points a little beyond the draws. If the density ends there at a wall, Stein's identities do not hold."""
    extremes = x[np.r_[x.argmin(0), x.argmax(0)]]
    return extremes + 0.3 * (extremes - np.median(x, axis=0))
