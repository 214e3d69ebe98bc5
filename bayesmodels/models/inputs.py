"""The checks that the models make of their data."""

from typing import Annotated, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable

from bayesmodels.comparisons.tables.values import refuse_mixed
from bayesmodels.samplers.base import Array, Rule

type Tensor = TensorVariable
type Fraction = Annotated[float, Rule("from 0 to 1", lambda x: _is_finite(x) and np.ndim(x) == 0 and 0 <= x <= 1)]


def numbers(values: ArrayLike, name: str, ndim: int = 1) -> Array:
    """Finite floats with ``ndim`` axes. A vector serves as a table of one column."""
    try:
        array = np.atleast_1d(np.asarray(values, float))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers only: {error}.") from None
    array = array[:, None] if array.ndim == 1 and ndim == 2 else array
    if array.ndim != ndim or not array.size:
        kind = "table" if ndim == 2 else "vector"
        raise ValueError(f"{name} must be a {kind} of numbers, not of shape {array.shape}.")
    if len(gaps := np.argwhere(~np.isfinite(array))):
        raise ValueError(f"{name} has a missing or infinite value at position {gaps[0, 0]}.")
    return array


def whole_numbers(values: ArrayLike, name: str) -> Array:
    array = numbers(values, name)
    if (wrong := (array < 0) | (array % 1 != 0)).any():
        raise ValueError(f"{name} must hold whole numbers from 0, not {array[wrong][0]:g}.")
    return array.astype(int)


def table(values: ArrayLike, name: str, rows: int | None = None) -> tuple[Array, list[Any]]:
    """A matrix and the names of its columns, which are their numbers unless it is a DataFrame."""
    array = numbers(values, name, 2)
    if rows not in (None, len(array)):
        raise ValueError(f"{name} has {len(array)} rows, but there are {rows} observations.")
    columns = list(values.columns if isinstance(values, pd.DataFrame) else range(array.shape[1]))
    if len(set(columns)) < len(columns):
        raise ValueError(f"{name} has two columns of one name.")
    return array, columns


def codes(values: ArrayLike, name: str) -> tuple[Array, list[Any]]:
    """Each value's place among the sorted labels, or among a categorical column's own, and those labels."""
    if isinstance(values, pd.Series):
        refuse_mixed(values)  # a slip among numbers would be a label of its own
    found = pd.Categorical(values)
    if (found.codes < 0).any():
        raise ValueError(f"{name} has a missing value at position {found.codes.argmin()}.")
    return found.codes.astype(int), found.categories.tolist()


def require_positive(**values: Any) -> None:
    for name, value in values.items():
        if not (_is_finite(value) and np.all(np.greater(value, 0))):
            raise ValueError(f"{name} must be positive and finite, not {value!r}.")


def require_finite(**values: Any) -> None:
    for name, value in values.items():
        if not _is_finite(value):
            raise ValueError(f"{name} must be a finite number, not {value!r}.")


def require_length(length: int, of: str, **values: Any) -> None:
    """Each value is one for all, or has one for each."""
    for name, value in values.items():
        if np.shape(value) not in ((), (1,), (length,)):
            raise ValueError(f"{name} needs one value, or one for each of the {length} {of}, not {np.size(value)}.")


def _is_finite(value: Any) -> bool:
    array = np.asarray(value)
    return array.dtype.kind in "iuf" and bool(np.isfinite(array).all())


def spread(values: Array) -> Array:
    """Each column's SD. It is infinite for a constant, which then drops out when divided by it."""
    return np.where(np.ptp(values, axis=0) > 0, values.std(0), np.inf)


def scale(y: Array, name: str) -> float:
    if not np.ptp(y):
        raise ValueError(f"{name} never varies, so it gives the priors no scale.")
    return float(y.std())
