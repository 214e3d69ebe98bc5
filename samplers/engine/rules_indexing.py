"""How indexing acts on arrays whose last axis is the batch.

An index that all points share applies as it is, since it never reaches the last axis. One that
differs between points, such as a latent label, becomes a position in the flattened array.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor import subtensor
from scipy import sparse

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.batching import Kernel, Ragged, batch_size, rule, same_for_all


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


@rule.register(subtensor.Subtensor)
@rule.register(subtensor.AdvancedSubtensor)
def _read(op: Any, node: Apply) -> Kernel:
    def kernel(x: Array, *values: Array) -> Array:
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
    is_one_integer = _is_one_integer(op, node)

    def kernel(x: Array, y: Array, *values: Array) -> Array:
        index: Any
        if is_one_integer and values[0].size == 1:
            index, is_shared, count = values[0].item(), True, max(x.shape[-1], y.shape[-1])
        else:
            index, is_shared = filled_index(op.idx_list, values)
            count = batch_size([x, y, *values])
        result = target = x.copy() if x.shape[-1] == count else x.repeat(count, -1)
        if not is_shared:
            target = result.reshape(-1, count)
            index = (_positions(x.shape[:-1], index), np.arange(count))
        if op.set_instead_of_inc:
            target[index] = y
        elif not may_repeat:
            target[index] += y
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
