"""A normal distribution as a map from standard normal draws."""

import numpy as np

from bayesmodels.samplers.base import Array


def standard_normal_log_density(z: Array) -> Array:
    return -0.5 * (np.einsum("ij,ij->i", z, z) + z.shape[1] * np.log(2 * np.pi))


def gaussian_draws(mean: Array, scale: Array, z: Array) -> tuple[Array, Array]:
    """Standard normal draws ``z`` as points, and their log density. ``scale`` is a matrix or its diagonal."""
    if scale.ndim == 2:
        return mean + z @ scale.T, standard_normal_log_density(z) - np.linalg.slogdet(scale)[1]
    return mean + z * scale, standard_normal_log_density(z) - np.log(scale).sum()
