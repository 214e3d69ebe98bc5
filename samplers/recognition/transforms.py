"""Whether a variable has the transform that PyMC would give it, under which its prior keeps its whole mass."""

import warnings
from typing import Any

import numpy as np
from pymc.distributions import transforms
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Constant, Variable, equal_computations
from pytensor.xtensor.type import XTensorType

from bayesmodels.samplers.engine.description import Indescribable, describe
from bayesmodels.samplers.engine.distributions import bare, family, parameters


def plain(transform: Transform | None) -> Transform | None:
    """A transform of ``pymc.dims`` as its plain counterpart, where that has no settings. Any other is left as it is."""
    if transform is None or not type(transform).__module__.startswith("pymc.dims"):
        return transform
    from pymc.dims.distributions import transforms as named  # importing it changes how PyMC derives every density

    counterparts = {
        named.LogTransform: transforms.log,
        named.LogOddsTransform: transforms.logodds,
        named.CircularTransform: transforms.circular,
        named.SimplexTransform: transforms.simplex,
    }
    return counterparts.get(type(transform), transform)


def default_transform(rv: Variable) -> Transform | None:
    """What plain PyMC gives a variable of this distribution."""
    with warnings.catch_warnings(action="ignore"):  # which PyMC gave when the model was made
        return transforms._default_transform(family(rv), bare(rv))


def is_default(used: Transform | None, rv: Variable) -> bool:
    if used is None:  # then the density may have walls, and it still has its whole mass
        return True
    own = default_transform(rv)
    if isinstance(rv.type, XTensorType):
        return own is not None and _is_default_with_dims(used, own, rv)
    try:
        return used is own or describe(used) == describe(own)
    except Indescribable:
        return type(used) is type(own) and _have_equal_graphs(used, own)


def _have_equal_graphs(used: Any, own: Any) -> bool:
    """For transforms, such as those of the LKJ priors, whose settings are all graphs of the matrix's size."""
    ours, theirs = ([*vars(each).values()] for each in (used, own))
    are_graphs = len(ours) == len(theirs) and all(isinstance(x, Variable) for x in ours + theirs)
    return are_graphs and equal_computations(ours, theirs)


def _is_default_with_dims(used: Any, own: Any, rv: Variable) -> bool:
    from pymc.dims.distributions import transforms as named

    joint = set(getattr(bare(rv).owner.op, "core_dims", ((), ()))[1])
    if type(used) is named.ZeroSumTransform:
        return isinstance(own, transforms.ZeroSumTransform) and set(used.dims) == joint
    if type(used) is named.SimplexTransform and {used.core_dim} != joint:
        return False
    if type(used) is named.IntervalTransform and isinstance(own, transforms.IntervalTransform):
        given = parameters(rv)
        inputs = [x.data if isinstance(x, Constant) else np.nan for x in given]
        bounds = zip(own.args_fn(None, None, *inputs), (used.lower, used.upper), (-np.inf, np.inf), strict=True)
        has_one_layout = len({x.type.dims for x in (*given, used.lower, used.upper) if x.ndim}) <= 1
        return has_one_layout and all(np.all((end if x is None else x.data) == bound.data) for x, bound, end in bounds)
    return plain(used) is own
