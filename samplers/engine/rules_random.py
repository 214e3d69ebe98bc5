"""How random draws are made for all the points of a batch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from pymc.distributions.multivariate import CARRV, MatrixNormalRV, StickBreakingWeightsRV
from pytensor.graph.basic import Apply
from pytensor.tensor.random.basic import BinomialRV, CategoricalRV, HyperGeometricRV, MultinomialRV
from pytensor.tensor.random.op import RandomVariable

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.batching import Kernel, Stream, at_point, rule, same_for_all, widest
from bayesmodels.samplers.engine.description import is_library_class

UNBATCHED = (CARRV, MatrixNormalRV, StickBreakingWeightsRV)  # some of their parameters take no batch axis
# How many of the first parameters are counts. PyMC lets them be floats, as `pm.Data("n", 3)` is, and NumPy does not.
COUNTS: dict[type, int] = {BinomialRV: 1, MultinomialRV: 1, HyperGeometricRV: 3}


@rule.register
def _draw(op: RandomVariable, node: Apply) -> Kernel:
    depth, dtype = op.batch_ndim(node), widest(op.dtype)
    # The user's own function knows nothing of our batch axis either, and gets what PyMC would give it.
    takes_batches = is_library_class(type(op)) and not isinstance(op, UNBATCHED)

    def all_at_once(stream: Stream, size: tuple[int, ...] | None, parameters: tuple[Array, ...]) -> Array:
        first = [
            np.moveaxis(x[(None,) * (depth + ndim + 1 - x.ndim)], -1, 0)
            for x, ndim in zip(parameters, op.ndims_params, strict=True)
        ]
        each = np.broadcast_shapes(*[x.shape[1 : 1 + depth] for x in first]) if size is None else size
        if isinstance(op, CategoricalRV):  # PyTensor draws these one at a time
            return (first[0].cumsum(-1)[..., :-1] <= stream.rng.random((stream.count, *each, 1))).sum(-1)
        return np.asarray(op.rng_fn(stream.rng, *first, (stream.count, *each)), dtype)

    def kernel(stream: Stream, lengths: Array | None, *parameters: Any) -> tuple[Stream, Array]:
        size = None if lengths is None else tuple(same_for_all(lengths).tolist())
        counts = COUNTS.get(type(op), 0)
        parameters = (*[np.nan_to_num(n, nan=-1).astype(int) for n in parameters[:counts]], *parameters[counts:])
        if takes_batches:
            with suppress(ValueError):  # NumPy refuses the whole batch for one invalid parameter
                return stream, np.moveaxis(all_at_once(stream, size, parameters), 0, -1)

        def draw(point: int) -> Array:
            return np.asarray(op.rng_fn(stream.rng, *[at_point(x, point) for x in parameters], size), dtype)

        return stream, _one_at_a_time(draw, stream.count)

    return kernel


def _one_at_a_time(draw: Callable[[int], Array], count: int) -> Array:
    """A point whose parameters are invalid gets NaN."""
    valid = {}
    for point in range(count):
        try:
            valid[point] = draw(point)
        except ValueError:
            if point == count - 1 and not valid:
                raise
    nothing = np.full(next(iter(valid.values())).shape, np.nan)
    return np.stack([valid.get(point, nothing) for point in range(count)], -1)
