"""Take another sampler's draws, once they are shown to belong to this model."""

import numpy as np
from xarray import DataTree

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.starts import scattered_points

FEWEST = 100
MOST = 2**15
BLOCKS = 20  # of neighbouring draws, whose spread measures the noise whatever their autocorrelation
STEIN_ERRORS = 6  # standard errors, since every coordinate is tested and gradients have heavy tails
STEIN_SLACK = 0.25  # posterior SDs by which approximate draws may be off, and still serve to fit a proposal


def given_draws(integrand: Integrand, fit: object) -> Array:
    """Unconstrained points by chain, draw and coordinate."""
    density, idata = integrand.density, getattr(fit, "idata", fit)
    if not isinstance(idata, DataTree) or "posterior" not in idata.children:
        raise TypeError("idata must be a Fit, or a DataTree with a posterior group such as pm.sample returns.")
    posterior = idata.children["posterior"]
    observed_data = idata.children.get("observed_data", DataTree())
    values = {}
    for name, example in density.constrain(scattered_points(density, 1, np.random.default_rng(0))).items():
        if name not in posterior.data_vars:
            raise ModelError(f"The draws lack the free variable {name!r}. Sample this model again, or leave out idata.")
        draws = posterior.data_vars[name].transpose("chain", "draw", ...).values
        if draws.shape[2:] != example.shape[1:]:
            raise ModelError(
                f"The draws of {name!r} have shape {draws.shape[2:]}, but in this model it has {example.shape[1:]}."
            )
        values[name] = draws[:, :: -(-draws.shape[0] * draws.shape[1] // MOST)].reshape(-1, *draws.shape[2:])
    for name, observed in density.observations.items():
        stored = observed_data.data_vars[name].values if name in observed_data else observed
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
    has_walls = is_possible.all() and not np.isfinite(integrand.terms(_mirrored(points)).log_joint).all()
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
        blocks = np.array([block.mean(0) for block in np.array_split(values, BLOCKS)])
        ratios.append(np.abs(blocks.mean(0)) / (STEIN_SLACK + STEIN_ERRORS * blocks.std(0, ddof=1) / np.sqrt(BLOCKS)))
    return np.fmax(*ratios)


def _mirrored(x: Array) -> Array:
    """Points a little beyond the draws. If the density ends there at a wall, Stein's identities do not hold."""
    extremes = x[np.r_[x.argmin(0), x.argmax(0)]]
    return extremes + 0.3 * (extremes - np.median(x, axis=0))
