"""Find the part of a model's prior that is Gaussian on the unconstrained scale, however it is spelt.

A log density is Gaussian if it is quadratic, and then its gradient gives its mean and precision. This
recognises Normal and MvNormal, LogNormal (normal once transformed), random walks, and
hierarchies of these with fixed scales.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.blueprint import Names
from bayesmodels.samplers.numerics.exponential_families import Normal
from bayesmodels.samplers.recognition.conjugacy import Block
from bayesmodels.samplers.recognition.transforms import default_transform
from bayesmodels.samplers.results import NOTHING, Gaussian
from bayesmodels.samplers.starts import scattered_points

LINES = 16
ROUNDING = 1e-7


def quadratic_terms(density: Density, names: Names, scattered: Array) -> dict[str, bool]:
    """The terms that are quadratic between scattered points, and whether each curves downwards."""
    ends = np.split(scattered, 2)
    along = np.concatenate([ends[0] + t * (ends[1] - ends[0]) for t in np.linspace(0, 1, 4)])
    found = {}
    for name, factor in density.factors(along, names).items():
        values = factor.reshape(4, len(ends[0]), -1).sum(axis=-1)
        with np.errstate(invalid="ignore"):
            second, third = np.diff(values, 2, axis=0), np.diff(values, 3, axis=0)
        if (np.abs(third) < ROUNDING * (1 + np.abs(values).max(axis=0))).all():
            found[name] = bool((second < 0).any())
    return found


def gaussian_names(density: Density, scattered: Array) -> Names:
    """The variables whose log prior, like all their ancestors', is quadratic between scattered points."""
    found = {name for name, curves in quadratic_terms(density, density.names, scattered).items() if curves}
    found -= set(density.discrete)
    # Without its transform, a half-normal is a parabola wherever it is drawn, beside a wall.
    used = density.model.rvs_to_transforms
    found -= {rv.name for rv in density.model.free_RVs if used[rv] is None and default_transform(rv) is not None}
    while orphans := {name for name in found if not density.parents[name] <= found}:
        found -= orphans
    return tuple(name for name in density.names if name in found)


class GaussianPrior(NamedTuple):
    names: Names
    gaussian: Gaussian
    centre: Array
    """A point in the middle of the whole prior, Gaussian or not."""


def gaussian_prior(density: Density) -> GaussianPrior:
    scattered = scattered_points(density, 2 * LINES, np.random.default_rng(0))
    names, centre = gaussian_names(density, scattered), np.median(scattered, axis=0)
    where = density.columns(*names)
    if not names:
        return GaussianPrior(names, NOTHING, centre)
    block = Block("", where, partial(Normal.read, joint=True))
    try:
        normal = block.given(density.only(names), centre[None])
    except np.linalg.LinAlgError:
        raise ModelError(f"The prior of {', '.join(names)} is flat in some direction. Make it proper.") from None
    centre[where] = normal.mean[0]
    labels = tuple(density.labels[k] for k in where)
    return GaussianPrior(names, Gaussian(mean=centre[where], covariance=normal.covariance(), labels=labels), centre)
