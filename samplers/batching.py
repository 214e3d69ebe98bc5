"""How an operation acts on a whole batch of points at once.

Every array carries the batch as its *last* axis, of length 1 where all points share the value.
Indexing, reducing and joining then keep their meaning, the innermost loop is long and contiguous
whatever the model's shapes, and a scan takes one step for all points together.
Only in a narrow batch of long arrays does another axis come last *in memory*, which no result depends on.
An operation says how it acts on such arrays by registering a ``rule``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import singledispatch
from operator import is_
from typing import Any, Protocol, runtime_checkable

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from bayesmodels.samplers.base import Array

type Kernel = Callable[..., Any]

WIDE = 32  # points, from which a batch is long enough for NumPy's innermost loop


class Need(IntEnum):
    """How much of an array the rest of a graph reads. Each level includes those before it."""

    NOTHING = 0
    SHAPE = 1
    LAST_ROW = 2
    ALL = 3


class Repeating(ABC):
    """A kernel that runs others in a loop."""

    @abstractmethod
    def __call__(self, *inputs: Any) -> Any: ...

    @abstractmethod
    def giving(self, needs: Sequence[Need]) -> tuple[Kernel, list[Need]]:
        """A kernel that gives only so much of each output, and how much that reads of each input."""

    @abstractmethod
    def first_step(self, *inputs: Any) -> tuple[int, Any, Any, set[int]]:
        """The number of steps, traces of what the first does ahead of the loop and in it, and its results in place."""


@runtime_checkable
class Costly(Protocol):
    """An operation that counts its own arithmetic for one point, as one that solves differential equations must."""

    def work(self, *inputs: Array) -> float: ...


class Ragged(Exception):
    """The points of a batch need arrays of different shapes, so each must go alone."""


@dataclass(frozen=True)
class Stream:
    """What a random generator in a graph stands for: a source of ``count`` draws at a time."""

    rng: np.random.Generator
    count: int


def widest(dtype: Any) -> type:
    """Every float is a double and every integer has 64 bits, whatever the graph says."""
    return {"b": bool, "f": np.float64, "c": np.complex128}.get(np.dtype(dtype).kind, np.int64)


def for_all_points(value: Any) -> Any:
    """Give a value that all points share its batch axis."""
    if isinstance(value, np.ndarray | np.generic | int | float):
        value = np.asarray(value)
        return value.astype(widest(value.dtype), copy=False)[..., None]
    return value


def same_for_all(value: Array) -> Array:
    """The value of a shape or a slice's bound, which all points of a batch must share."""
    if value.shape[-1] > 1 and (value != value[..., :1]).any():
        raise Ragged
    return value[..., 0]


def batch_size(values: Sequence[Any]) -> int:
    return max((value.shape[-1] for value in values if isinstance(value, np.ndarray)), default=1)


def at_point(value: Any, point: int) -> Any:
    return value[..., point % value.shape[-1]] if isinstance(value, np.ndarray) else value


def some_points(value: Any, chosen: Array) -> Any:
    """The part of a batch that a Boolean mask selects."""
    if isinstance(value, Stream):
        return replace(value, count=int(chosen.sum()))
    return value[..., chosen] if isinstance(value, np.ndarray) and value.shape[-1] > 1 else value


def memory_order(shape: tuple[int, ...]) -> list[int]:
    """The axes from outermost to innermost. In a narrow batch, a much longer axis serves better as the innermost."""
    axes = list(range(len(shape)))
    if shape[-1] < WIDE and max(shape) >= 2 * WIDE:
        axes.append(axes.pop(shape.index(max(shape))))
    return axes


def empty(shape: tuple[int, ...], dtype: Any, leading: tuple[int, ...] = ()) -> Array:
    """A new array in ``memory_order``, which NumPy's arithmetic passes on. Any ``leading`` axes stay outermost."""
    order = [*range(len(leading)), *[len(leading) + axis for axis in memory_order(shape)]]
    whole = (*leading, *shape)
    return np.empty([whole[axis] for axis in order], dtype).transpose([*map(order.index, range(len(order)))])


def copied(value: Array, count: int) -> Array:
    """A copy in ``memory_order``, for this many points."""
    result = empty((*value.shape[:-1], count), value.dtype)
    result[...] = value
    return result


def arranged(value: Array) -> Array:
    """An array in ``memory_order``, copied if it has to be."""
    is_so = value.transpose(memory_order(value.shape)).flags.c_contiguous
    return value if is_so else copied(value, value.shape[-1])


def remembering(kernel: Kernel) -> Kernel:
    """A kernel that keeps its result for as long as it is given the very same arrays."""
    last: tuple[Sequence[Any], Any] = ((), None)

    def remembered(*inputs: Any) -> Any:
        nonlocal last
        given, result = last
        if not given or not all(map(is_, inputs, given)):
            result = kernel(*inputs)
            last = inputs, result
        return result

    return remembered


def stack(arrays: Sequence[Array]) -> Array:
    """Stack along a new first axis, where some arrays may be shared by all points."""
    stacked = np.empty((len(arrays), *arrays[-1].shape[:-1], batch_size(arrays)), arrays[-1].dtype)
    for row, array in enumerate(arrays):
        stacked[row] = array
    return stacked


@singledispatch
def rule(op: Op, node: Apply) -> Kernel | None:
    """The function that applies ``node`` to batches, or None if it returns its first input as it is."""
    raise TypeError(f"{op!r} is not an Op.")  # every Op has at least the rule of ``engine.compiling``
