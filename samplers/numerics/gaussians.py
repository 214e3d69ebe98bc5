"""A normal distribution as a map from standard normal draws."""

from collections.abc import Callable

import numpy as np

from bayesmodels.samplers.base.arrays import Array


def standard_normal_log_density(z: Array) -> Array:
    return -0.5 * (np.einsum("ij,ij->i", z, z) + z.shape[1] * np.log(2 * np.pi))


def gaussian_draws(mean: Array, root: Array) -> Callable[[Array], tuple[Array, Array]]:
    """A map from standard normal draws to points and their log density. ``root`` is a matrix or its diagonal."""
    log_volume = np.linalg.slogdet(root)[1] if root.ndim == 2 else np.log(root).sum()
    return lambda z: (
        mean + (z @ root.T if root.ndim == 2 else z * root),
        standard_normal_log_density(z) - log_volume,
    )
