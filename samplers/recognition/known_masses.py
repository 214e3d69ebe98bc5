"""The masses of suspect priors that follow from their types and parameters, and so need no sampling."""

from math import lgamma, prod

import numpy as np
from pymc.distributions import transforms
from pytensor.graph.basic import Variable
from pytensor.tensor.random.basic import NormalRV
from pytensor.tensor.random.op import RandomVariable
from scipy.special import ndtr

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.distributions import is_random, parameters
from bayesmodels.samplers.engine.expressions import evaluate
from bayesmodels.samplers.recognition.hazards import is_made_of_densities
from bayesmodels.samplers.recognition.transforms import default_transform, is_default

STANDARD_GRID = np.linspace(-8, 8, 2**14)  # fine enough for an error of about 1e-7 nats for each element
LEAST_CHANCE = 1e-7  # of being in order. A smaller one may owe something to the tails beyond the grid


def known_log_mass(density: Density, name: str) -> float | None:
    """The log mass of one variable's prior, whatever its parents are, or None if it must be measured."""
    rv = density.model[name]
    op = rv.owner.op
    if not (isinstance(op, RandomVariable) and op.ndim_supp == 0 and rv.ndim and is_made_of_densities(density, rv)):
        return None
    order = _ordering(density, rv)
    return None if order is None else _log_chance_of_order(density, rv, order.ascending)


def _ordering(density: Density, rv: Variable) -> transforms.Ordered | None:
    """The transform that orders a variable's elements, if it cuts nothing else from their prior."""
    used, own = density.model.rvs_to_transforms[rv], default_transform(rv)
    *first, last = used.transform_list if isinstance(used, transforms.ChainedTransform) else [used]
    if type(last) is not transforms.Ordered or own is transforms.circular:
        return None
    if last.positive:
        return last if own is transforms.log and not first else None
    # An interval with one end turns the order round, which changes nothing for elements that are alike.
    return last if len(first) <= 1 and all(is_default(each, rv) for each in first) else None


def _log_chance_of_order(density: Density, rv: Variable, ascending: bool) -> float | None:
    """The chance that independent elements fall in order along their last axis."""
    *rows, length = shape = density.shapes[rv.name]
    given = parameters(rv)
    is_fixed = [not is_random([x], density.model.observed_RVs) for x in given]
    values = [np.broadcast_to(x[0], shape) for x in evaluate(density, given, density.initial_point[None])]
    are_alike = (
        (value == value[..., :1]).all() if fixed else all(x.type.broadcastable[-1:])
        for x, value, fixed in zip(given, values, is_fixed, strict=True)
    )
    if all(are_alike):  # then every order is as likely as any other
        return -prod(rows) * lgamma(length + 1)
    if not (isinstance(rv.owner.op, NormalRV) and all(is_fixed)):
        return None
    means, sds = (x.reshape(-1, length)[:, :: 1 if ascending else -1] for x in values)
    chances = np.array([*map(_chance_of_rising, means, sds)])
    return float(np.log(chances).sum()) if (chances > LEAST_CHANCE).all() else None


def _chance_of_rising(means: Array, sds: Array) -> float:
    """For independent Normals. The chance that the first k rise and end below t is an integral of that for k - 1."""
    grid = np.unique(means + np.outer(STANDARD_GRID, sds))
    chance = np.ones(len(grid))
    for mean, sd in zip(means, sds, strict=True):
        chance = np.r_[0, np.cumsum(np.diff(ndtr((grid - mean) / sd)) * (chance[:-1] + chance[1:]) / 2)]
    return float(chance[-1])
