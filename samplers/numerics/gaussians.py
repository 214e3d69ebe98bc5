"""A normal distribution as a map from standard normal draws."""

from collections.abc import Callable

import numpy as np

from bayesmodels.samplers.base import Array


def standard_normal_log_density(z: Array) -> Array:
    return -0.5 * (np.einsum("ij,ij->i", z, z) + z.shape[1] * np.log(2 * np.pi))


def gaussian_draws(mean: Array, scale: Array) -> Callable[[Array], tuple[Array, Array]]:
    """A map from standard normal draws to points and their log density. ``scale`` is a matrix or its diagonal."""
    log_volume = np.linalg.slogdet(scale)[1] if scale.ndim == 2 else np.log(scale).sum()
    return lambda z: (
        mean + (z @ scale.T if scale.ndim == 2 else z * scale),
        standard_normal_log_density(z) - log_volume,
    )
