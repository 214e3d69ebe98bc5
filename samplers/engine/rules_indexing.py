"""How indexing, joining and reshaping act on arrays whose last axis is the batch.

An index that all points share applies as it is, since it never reaches the last axis. One that
differs between points, such as a latent label, becomes a position in the flattened array.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph.basic import Apply
from pytensor.tensor import basic, subtensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from scipy import sparse

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.batching import (
    WIDE,
    Kernel,
    Ragged,
    arranged,
    batch_size,
    copied,
    empty,
    memory_order,
    remembering,
    rule,
    same_for_all,
    stack,
    widest,
)

DENSE = 8  # an index that picks one element in this many repays a list of where they lie


def filled_index(template: Sequence[Any], values: Sequence[Array]) -> tuple[tuple[Any, ...], bool]:
    """Fill in an operation's index, and say whether all points share it."""
    is_shared = all(values[entry].shape[-1] == 1 for entry in template if not isinstance(entry, slice))

    def fill(entry: Any) -> Any:
        if isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            return slice(*[None if i is None else int(same_for_all(values[i])) for i in bounds])
        return values[entry][..., 0][()] if is_shared else values[entry]

    return tuple(map(fill, template)), is_shared


def _positions(shape: tuple[int, ...], index: tuple[Any, ...]) -> Array:
    """Where each point's selection lies in a flattened array of this shape."""
    grid = np.arange(np.prod(shape)).reshape(shape)
    axes = [axis for axis, entry in enumerate(index) if not isinstance(entry, slice)]
    if any(index[axis].dtype == bool for axis in axes):
        raise Ragged
    if any(((index[axis] >= shape[axis]) | (index[axis] < -shape[axis])).any() for axis in axes):
        raise IndexError(f"an index is out of bounds for an array of shape {shape}")
    offset = sum(index[axis] % shape[axis] * (grid.strides[axis] // grid.itemsize) for axis in axes)
    origin = np.zeros(np.shape(offset)[:-1], int)
    corner = np.asarray(grid[tuple(origin if axis in axes else entry for axis, entry in enumerate(index))])
    # NumPy leaves the indexed axes in place if they are adjacent, and otherwise puts them first.
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    after = corner.ndim - before - origin.ndim
    return corner[..., None] + np.expand_dims(offset, tuple(range(-after - 1, -1)))


def _flat(x: Array) -> Array:
    """The elements in the order of memory. It is a view if the array is ``arranged``."""
    return x.transpose(memory_order(x.shape)).reshape(-1)


def _is_long_and_narrow(op: Any, shape: tuple[int, ...], values: Sequence[Array]) -> bool:
    """Whether shared index arrays pick much of a narrow batch, which NumPy would copy a few numbers at a time."""
    if not isinstance(op, subtensor.AdvancedSubtensor | subtensor.AdvancedIncSubtensor) or batch_size(values) > 1:
        return False
    return shape[-1] < WIDE and max(prod(shape[:-1]) / DENSE, WIDE) < max(value.size for value in values)


def _cells(op: Any) -> Kernel:
    """A function that says where in the ``_flat`` array each indexed element lies, given the shape and the indices."""

    def cells(shape: Array, *values: Array) -> Array:
        grid = empty(tuple(shape[:, 0]), int)
        _flat(grid)[:] = np.arange(grid.size)
        return arranged(grid[filled_index(op.idx_list, values)[0]])

    return remembering(cells)


@rule.register(subtensor.Subtensor)
@rule.register(subtensor.AdvancedSubtensor)
def _read(op: Any, node: Apply) -> Kernel:
    cells_of = _cells(op)

    def kernel(x: Array, *values: Array) -> Array:
        if _is_long_and_narrow(op, x.shape, values):
            cells = cells_of(_as_array(x.shape), *values)
            result = empty(cells.shape, x.dtype)
            _flat(arranged(x)).take(_flat(cells), out=_flat(result), mode="clip")  # they are known to be in bounds
            return result
        index, is_shared = filled_index(op.idx_list, values)
        if is_shared:
            return x[index]
        positions = _positions(x.shape[:-1], index)
        return x.reshape(-1, x.shape[-1])[positions, np.arange(x.shape[-1])]

    if not _is_one_integer(op, node):
        return kernel
    return lambda x, i: x[i.item()] if i.size == 1 else kernel(x, i)


@rule.register(subtensor.IncSubtensor)
@rule.register(subtensor.AdvancedIncSubtensor)
def _write(op: Any, node: Apply) -> Kernel:
    may_repeat = isinstance(op, subtensor.AdvancedIncSubtensor) and not op.ignore_duplicates
    is_one_integer, cells_of = _is_one_integer(op, node), _cells(op)

    def kernel(x: Array, y: Array, *values: Array) -> Array:
        index: Any
        if is_one_integer and values[0].size == 1:
            index, is_shared, count = values[0].item(), True, max(x.shape[-1], y.shape[-1])
        else:
            index, is_shared = filled_index(op.idx_list, values)
            count = batch_size([x, y, *values])
        result = target = copied(x, count) if is_shared else np.broadcast_to(x, (*x.shape[:-1], count)).copy()
        if not is_shared:
            target = result.reshape(-1, count)
            index = (_positions(x.shape[:-1], index), np.arange(count))
        if op.set_instead_of_inc:
            target[index] = y
        elif not may_repeat:
            target[index] += y
        elif x.dtype == y.dtype == float and _is_long_and_narrow(op, result.shape, values):
            cells = cells_of(_as_array(result.shape), *values)
            np.add.at(_flat(result), _flat(cells), _flat(np.broadcast_to(y, cells.shape)))
        elif is_shared:
            result += _scatter(x.shape[:-1], index, y.astype(np.result_type(y, np.int64), copy=False)).astype(
                x.dtype, copy=False
            )
        else:
            np.add.at(target, index, y)
        return result

    return kernel


def _is_one_integer(op: Any, node: Apply) -> bool:
    """The commonest index inside a scan, where every microsecond is paid at each step."""
    return tuple(op.idx_list) == (0,) and node.inputs[-1].type.ndim == 0


def _scatter(shape: tuple[int, ...], index: tuple[Any, ...], y: Array) -> Array:
    """Sum ``y`` into the indexed cells. A sparse product is many times faster than ``np.add.at``."""
    size = int(np.prod(shape))
    cells = np.arange(size).reshape(shape)[index]
    y = np.broadcast_to(y, (*cells.shape, y.shape[-1])).reshape(cells.size, y.shape[-1])
    gather = sparse.csc_array(
        (np.ones(cells.size, y.dtype), cells.ravel(), np.arange(cells.size + 1)), (size, cells.size)
    )
    return (gather @ y).reshape(*shape, y.shape[-1])


@rule.register
def _shuffle(op: DimShuffle, node: Apply) -> Kernel:
    ndim = node.inputs[0].ndim
    order = (*op.drop, *op.shuffle, ndim)
    index = (*[0] * len(op.drop), *[None if axis == "x" else slice(None) for axis in op.new_order])
    if order == tuple(range(ndim + 1)):
        return lambda x: x[index]
    return lambda x: x.transpose(order)[index]


@rule.register
def _join(op: basic.Join, node: Apply) -> Kernel:
    axis, dtype = op.axis % node.outputs[0].ndim, widest(node.outputs[0].dtype)

    def kernel(*parts: Array) -> Array:
        count, shape = batch_size(parts), list(parts[0].shape[:-1])
        full = [x if x.shape[-1] == count else np.broadcast_to(x, (*x.shape[:-1], count)) for x in parts]
        shape[axis] = sum(x.shape[axis] for x in parts)
        return np.concatenate(full, axis, empty((*shape, count), dtype))

    return kernel


@rule.register
def _split(op: basic.Split, node: Apply) -> Kernel | None:
    axis = op.axis % node.inputs[0].ndim
    return (lambda x, sizes: np.split(x, same_for_all(sizes)[:-1].cumsum(), axis)) if op.len_splits > 1 else None


def _lengths(lengths: tuple[Array, ...]) -> list[int]:
    return [int(same_for_all(length)) for length in lengths]


@lru_cache(1024)
def _as_array(shape: tuple[int, ...] | int) -> Array:
    """The same array for the same shape, by which later steps know that they have nothing new to do."""
    return np.array(shape, int)[..., None]


def _register(kind: type, make: Kernel) -> None:
    rule.register(kind)(lambda op, node: make(op))


for _kind in (TypeCastingOp, DeepCopyOp, SpecifyShape, basic.ScalarFromTensor, basic.TensorFromScalar):
    _register(_kind, lambda op: None)
_register(Shape, lambda op: lambda x: _as_array(x.shape[:-1]))
_register(Shape_i, lambda op: lambda x: _as_array(x.shape[op.i]))
_register(Reshape, lambda op: lambda x, new: x.reshape(*same_for_all(new), x.shape[-1]))
_register(basic.Alloc, lambda op: lambda x, *new: np.broadcast_to(x, (*_lengths(new), x.shape[-1])))
_register(basic.AllocEmpty, lambda op: lambda *new: np.zeros((*_lengths(new), 1), widest(op.dtype)))
_register(basic.MakeVector, lambda op: lambda *xs: stack(xs) if xs else np.zeros((0, 1), widest(op.dtype)))
_register(basic.ExtractDiag, lambda op: lambda x: x.diagonal(op.offset, op.axis1, op.axis2).swapaxes(-1, -2))
