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


def heavy_draws(z: Array, heaviness: Array | float) -> Array:
    """Give standard normal draws heavier tails, by ``sinh(c z) / c``."""
    return np.sinh(heaviness * z) * (_width(heaviness) / heaviness)


def heavy_log_density(x: Array, heaviness: Array | float) -> Array:
    """The log density that ``heavy_draws`` gives each element."""
    sinh = np.abs(x) * (heaviness / _width(heaviness))
    cosh = np.sqrt(1 + sinh * sinh)
    z = np.log(sinh + cosh) / heaviness  # on most processors, arcsinh and log1p take several times as long as log
    return -0.5 * z * z - np.log(cosh * (np.sqrt(2 * np.pi) * _width(heaviness)))


def _width(heaviness: Array | float) -> Array | float:
    """A narrower middle makes up for the tails, and keeps the whole close to a standard normal."""
    return 1 - heaviness**2 / 6
