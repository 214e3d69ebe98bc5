"""Where Numba comes in: an operation that has no batch rule goes point by point, in a compiled loop if it can."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pickle import UnpicklingError
from typing import Any

import numpy as np
import pytensor
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.replace import vectorize_graph
from pytensor.scalar import ScalarType
from pytensor.tensor import TensorType, tensor

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.batching import Kernel, Ragged, Stream, at_point, batch_size, for_all_points, rule, widest
from bayesmodels.samplers.engine.description import scalar_part
from bayesmodels.samplers.engine.structure import description_of


@rule.register
def looped(op: Op, node: Apply) -> Kernel:
    """In a Numba loop if PyTensor can make one, and otherwise in Python."""
    is_dense = all(type(v.type) is TensorType for v in [*node.inputs, *node.outputs])
    is_regular = hasattr(op, "gufunc_signature") or scalar_part(op) is not None  # so never ragged
    has_numba_form = is_dense and is_regular and description_of(op) is not None

    def kernel(*inputs: Any) -> Any:
        count = max([batch_size(inputs), *[x.count for x in inputs if isinstance(x, Stream)]])
        outputs = _in_numba(node, inputs, count) if count > 1 and has_numba_form else None
        if outputs is None:
            each = [_perform(node, inputs, point) for point in range(count)]
            outputs = [_side_by_side(column) for column in zip(*each, strict=True)]
        outputs = [np.ascontiguousarray(y, widest(y.dtype)) if isinstance(y, np.ndarray) else y for y in outputs]
        return outputs if len(outputs) > 1 else outputs[0]

    return kernel


def _in_numba(node: Apply, inputs: Sequence[Array], count: int) -> list[Array] | None:
    """None if the operation raises at some point, which Python must then single out."""
    types = tuple((v.type.dtype, v.type.broadcastable) for v in node.inputs)
    first = [np.moveaxis(np.broadcast_to(x, (*x.shape[:-1], count)), -1, 0) for x in inputs]
    arguments = [np.array(x, dtype, order="C") for x, (dtype, _) in zip(first, types, strict=True)]
    try:
        outputs = _numba_loop(node.op, description_of(node.op), types)(*arguments)
    except ValueError:
        return None
    return [np.moveaxis(y, 0, -1) for y in outputs]


@cache
def _numba_loop(op: Op, description: str, types: tuple[tuple[str, tuple[bool, ...]], ...]) -> Kernel:
    shapes = [tuple(1 if single else None for single in pattern) for _, pattern in types]
    singles = [tensor(dtype=dtype, shape=shape) for (dtype, _), shape in zip(types, shapes, strict=True)]
    batches = [tensor(dtype=v.dtype, shape=(None, *v.type.shape)) for v in singles]
    outputs = vectorize_graph(op.make_node(*singles).outputs, dict(zip(singles, batches, strict=True)))
    # The warnings are of object mode, which is still right.
    with forgiving_cache(), warnings.catch_warnings(action="ignore", category=UserWarning):
        return pytensor.function(batches, outputs, mode="NUMBA", on_unused_input="ignore")


def _perform(node: Apply, inputs: Sequence[Any], point: int) -> list[Any]:
    def outputs_at(arguments: list[Any]) -> list[Any]:
        typed = [x[()] if isinstance(v.type, ScalarType) else x for x, v in zip(arguments, node.inputs, strict=True)]
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        node.op.perform(node, typed, storage)
        return [for_all_points(cell[0]) for cell in storage]

    arguments = [
        np.array(at_point(x, point), v.type.dtype, order="C") if isinstance(x, np.ndarray) else x
        for x, v in zip(inputs, node.inputs, strict=True)
    ]
    try:
        return outputs_at(arguments)
    except ValueError:
        if all(np.isfinite(x).all() for x in arguments if isinstance(x, np.ndarray)):
            raise
    # SciPy refuses what has overflowed. Like arithmetic, we give NaN, and ask only for its shape.
    tame = [np.nan_to_num(x, nan=1, posinf=1, neginf=1) if isinstance(x, np.ndarray) else x for x in arguments]
    return [y * np.nan for y in outputs_at(tame)]


def _side_by_side(values: Sequence[Any]) -> Any:
    if len(values) == 1 or isinstance(values[0], Stream):
        return values[0]
    if not isinstance(values[0], np.ndarray) or len({value.shape for value in values}) > 1:
        raise Ragged
    return np.concatenate(values, axis=-1)


@contextmanager
def forgiving_cache() -> Iterator[None]:
    """Functions given to Numba in this block are compiled afresh whenever their cache fails. Others are left alone.

    Numba keeps machine code on disk. A cache that is damaged, full or read-only should cost time, and nothing else.
    """
    from numba.core import caching, ccallback, dispatcher  # most models never wait for this import

    class ForgivingCache(caching.FunctionCache):
        def load_overload(self, *arguments: Any) -> Any:
            try:
                return super().load_overload(*arguments)
            except Exception:  # unpickling a damaged file can raise anything
                with suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, *arguments: Any) -> None:
            with suppress(OSError, EOFError, UnpicklingError):  # it reads the index too
                super().save_overload(*arguments)

    def cache_for(function: Callable[..., Any]) -> Any:
        try:
            return ForgivingCache(function)
        except RuntimeError:  # no folder can be written to
            return caching.NullCache()

    before = dispatcher.FunctionCache, ccallback.FunctionCache
    dispatcher.FunctionCache = ccallback.FunctionCache = cache_for
    try:
        yield
    finally:
        dispatcher.FunctionCache, ccallback.FunctionCache = before


@cache
def compiled(function: Callable[..., None]) -> Callable[..., None]:
    """A loop over arrays as machine code, whose sums may be taken in any order."""
    import numba

    with forgiving_cache():
        return numba.njit(cache=True, error_model="numpy", fastmath={"reassoc", "contract"})(function)
