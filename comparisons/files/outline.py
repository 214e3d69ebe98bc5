"""A result as JSON and back, with its arrays kept elsewhere. Nothing is pickled."""

import dataclasses
import datetime
import math
import sys
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from bayesmodels.comparisons.files.tags import class_of, tag_of
from bayesmodels.comparisons.tables.values import Mixed
from bayesmodels.samplers.results import Probability

type Keep = Callable[[Any, str], Any]
"""Puts away an array or a DataTree, given the path of its field, and returns a JSON reference to it."""


def encode(value: Any, keep: Keep, field: str) -> Any:
    """The JSON outline of a value: a plain value as it is, anything else as ``{kind: contents}``."""

    def inner(part: Any, name: str = "") -> Any:
        return encode(part, keep, f"{field}.{name}".removeprefix("result.") if name else field)

    if isinstance(value, Mixed):
        return {"mixed": [str(value), value.problem, value.is_plain_number]}
    if isinstance(value, Probability):
        return {"probability": [inner(float(value)), inner(value.mcse)]}
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = pd.Timestamp(value) if isinstance(value, np.datetime64) else pd.Timedelta(value)
    if isinstance(value, np.number | np.bool_):
        return {"scalar": [inner(value.item()), value.dtype.str]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf":
            return {"kept": keep(value, field)}
        items = value.astype("int64") if value.dtype.kind in "mM" else value
        return {"array": [inner(items.ravel().tolist()), value.dtype.str, value.shape]}
    if isinstance(value, list):
        return [inner(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [inner(item) for item in value]}
    if (tag := tag_of(value)) is not None:
        names = [each.name for each in dataclasses.fields(value) if each.metadata.get("saved", True)]
        fields = {name: inner(getattr(value, name), name) for name in names}
        return {"result": [tag, fields]}
    if isinstance(value, pd.DataFrame):
        if list(set(value.dtypes)) == [np.dtype(float)]:
            body = inner(value.to_numpy())
        else:
            body = [inner(column.array) for _, column in value.items()]
        attributes = [inner(value.attrs)] if "log_evidence" in value.attrs else []  # that it needs no questioning
        return {"table": [body, inner(value.index, "index"), inner(value.columns, "columns"), *attributes]}
    if isinstance(value, pd.Series):
        return {"series": [inner(value.array), inner(value.index, "index"), inner(value.name)]}
    if isinstance(value, pd.Index):
        levels = [inner(value.get_level_values(level).array) for level in range(value.nlevels)]
        return {"index": [levels, inner(list(value.names))]}
    if isinstance(value, pd.Categorical):
        return {"categorical": [inner(value.codes), inner(value.categories), value.ordered]}
    if isinstance(value, pd.api.extensions.ExtensionArray):
        if type(value) is pd.arrays.NumpyExtensionArray:
            return inner(np.asarray(value))
        return {"column": [inner(value.to_numpy(object, na_value=None).tolist()), str(value.dtype)]}
    for kind, (cls, parts, _) in _CELLS.items():
        if isinstance(value, cls):
            return {kind: inner(parts(value))}
    if "xarray" in sys.modules and isinstance(value, sys.modules["xarray"].DataTree):
        return {"kept": keep(value, field)}
    if isinstance(value, Mapping):
        return {"dict": [[inner(key), inner(item)] for key, item in value.items()]}
    raise TypeError(f"Cannot save {field}: a {type(value).__name__} is not a result, a table or an array.")


def decode(outline: Any, fetch: Callable[[Any], Any]) -> Any:
    """The inverse of :func:`encode`; ``fetch`` follows the references that ``keep`` gave."""
    if isinstance(outline, list):
        return [decode(item, fetch) for item in outline]
    if not isinstance(outline, dict):
        return outline
    ((kind, contents),) = outline.items()
    if kind == "kept":
        return fetch(contents)
    if kind == "result":
        *_, tag, fields = contents  # format 1 has a module first
        return class_of(tag)(**{key: decode(item, fetch) for key, item in fields.items()})
    if kind not in _BUILDERS:
        raise ValueError(f"The file holds a {kind!r}, which this version of bayesmodels cannot load.")
    return _BUILDERS[kind](decode(contents, fetch))


def _array(items: list[Any], dtype: str, shape: list[int]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).astype(dtype).reshape(shape)


def _index(levels: list[Any], names: list[Any]) -> pd.Index:
    if len(levels) > 1:
        return pd.MultiIndex.from_arrays(levels, names=names)
    return pd.Index(levels[0], dtype=levels[0].dtype, name=names[0], tupleize_cols=False)


def _table(body: Any, index: pd.Index, columns: pd.Index, attributes: dict[str, Any] | None = None) -> pd.DataFrame:
    if isinstance(body, np.ndarray):
        table = pd.DataFrame(body, index, columns)
    else:
        series = {place: pd.Series(column, dtype=column.dtype) for place, column in enumerate(body)}
        table = pd.DataFrame(series, range(len(index))).set_axis(index).set_axis(columns, axis=1)
    table.attrs = attributes or {}
    return table


# What else a table's cells and labels may be: each one's class, its plain parts, and how to build it from them.
# A subclass comes before its base.
_CELLS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "NaT": (type(pd.NaT), lambda _: None, lambda _: pd.NaT),
    "NA": (type(pd.NA), lambda _: None, lambda _: pd.NA),
    "Timestamp": (pd.Timestamp, pd.Timestamp.isoformat, pd.Timestamp),
    "Timedelta": (pd.Timedelta, pd.Timedelta.isoformat, pd.Timedelta),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "timedelta": (datetime.timedelta, lambda x: [x.days, x.seconds, x.microseconds], lambda x: datetime.timedelta(*x)),
    "Interval": (pd.Interval, lambda x: [x.left, x.right, x.closed], lambda x: pd.Interval(*x)),
    "Period": (pd.Period, lambda x: [x.ordinal, x.freqstr], lambda x: pd.Period(ordinal=x[0], freq=x[1])),
    "Decimal": (Decimal, str, Decimal),
    "UUID": (UUID, str, UUID),
    "Path": (Path, str, Path),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "frozenset": (frozenset, list, frozenset),
    "set": (set, list, set),
}

_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": tuple,
    "dict": dict,
    **{kind: build for kind, (_, _, build) in _CELLS.items()},
    "mixed": lambda parts: Mixed.of(*parts),
    "scalar": lambda parts: np.dtype(parts[1]).type(parts[0]),
    "probability": lambda parts: Probability.of(*parts),
    "array": lambda parts: _array(*parts),
    "index": lambda parts: _index(*parts),
    "table": lambda parts: _table(*parts),
    "series": lambda parts: pd.Series(parts[0], parts[1], dtype=parts[0].dtype, name=parts[2]),
    "column": lambda parts: pd.array(*parts),
    "categorical": lambda parts: pd.Categorical.from_codes(*parts),
}
