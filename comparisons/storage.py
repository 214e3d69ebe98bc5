"""Save any result to one NetCDF file, and load it back whole.

A result is a tree of dataclasses, tables, arrays and plain values. Its outline is JSON, in the
file's ``outline`` attribute; its arrays are NetCDF variables named after their fields, and each
DataTree is a group. Nothing is pickled, and loading builds only this package's own dataclasses.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import json
import math
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

FORMAT_VERSION = 1

type Keep = Callable[[Any, str], Any]
"""Puts away an array or a DataTree, given the path of its field, and returns a JSON reference to it."""


def save(result: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write a result to a NetCDF file.

    Parameters
    ----------
    result
        Anything that bayesmodels returns, or a list or dict of such results. A PyMC model or a
        function held by a result is code, and is left out.
    path
        The file, by convention ``*.nc``. It appears only once it is complete.
    overwrite
        Replace a file that exists. Otherwise that raises ``FileExistsError``.
    """
    import xarray as xr

    path = Path(path)
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or pass overwrite=True.")
    arrays: dict[str, list[np.ndarray]] = defaultdict(list)
    filled: Counter[str] = Counter()
    groups: dict[str, Any] = {}

    def keep(value: Any, field: str) -> Any:
        if isinstance(value, xr.DataTree):
            group = f"{field}.{len(groups)}" if field in groups else field
            groups[group] = xr.Dataset()
            attributes = {}
            for place, node in value.subtree_with_keys:
                attributes[place] = encode(dict(node.attrs), keep, "attributes")
                contents = node.to_dataset(inherit=False).drop_attrs(deep=False)
                groups[group if place == "." else f"{group}/{place}"] = contents
            return {"group": group, "attributes": attributes}
        # The arrays of one field share a variable: thousands of small ones would be slow to write.
        name = f"{field}.{value.dtype.name}"
        arrays[name].append(value)
        filled[name] += value.size
        return {"variable": name, "start": filled[name] - value.size, "shape": value.shape}

    outline = json.dumps(encode(result, keep, "result"))
    variables = {}
    for name, parts in arrays.items():
        joined = parts[0] if len(parts) == 1 else np.concatenate([part.ravel() for part in parts])
        variables[name] = ([f"{name}.axis{axis}" for axis in range(joined.ndim)], joined)
    root = xr.Dataset(variables, attrs={"bayesmodels_format": FORMAT_VERSION, "outline": outline})

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as scratch:
        draft = Path(scratch, "result.nc")
        xr.DataTree.from_dict({"/": root, **groups}).to_netcdf(draft, engine="h5netcdf")
        draft.replace(path)
    return path


def load(path: str | os.PathLike[str]) -> Any:
    """Read a result written by :func:`save`."""
    import xarray as xr

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with xr.open_datatree(path, engine="h5netcdf", phony_dims="access") as opened:
            tree = opened.load()
        version, outline = tree.attrs["bayesmodels_format"], tree.attrs["outline"]
    except (OSError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a result saved by bayesmodels.") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, newer than {FORMAT_VERSION}. Upgrade bayesmodels.")
    flat = {name: variable.values.ravel() for name, variable in tree.dataset.variables.items()}

    def fetch(reference: dict[str, Any]) -> Any:
        if "group" in reference:
            nodes = {
                place: node.to_dataset(inherit=False).assign_attrs(decode(reference["attributes"][place], fetch))
                for place, node in tree[reference["group"]].subtree_with_keys
            }
            return xr.DataTree.from_dict(nodes)
        start, shape = reference["start"], reference["shape"]
        return flat[reference["variable"]][start : start + math.prod(shape)].reshape(shape)

    return decode(json.loads(outline), fetch)


def encode(value: Any, keep: Keep, field: str) -> Any:
    """The JSON outline of a value: a plain value as it is, anything else as ``{kind: contents}``."""

    def inner(part: Any, name: str = "") -> Any:
        return encode(part, keep, f"{field}.{name}".removeprefix("result.") if name else field)

    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf":
            return {"kept": keep(value, field)}
        items = value.astype(str) if value.dtype.kind in "mM" else value
        return {"array": [inner(items.ravel().tolist()), value.dtype.str, value.shape]}
    if isinstance(value, list):
        return [inner(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [inner(item) for item in value]}
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("bayesmodels."):
        names = [each.name for each in dataclasses.fields(value) if each.metadata.get("saved", True)]
        fields = {name: inner(getattr(value, name), name) for name in names}
        return {"result": [type(value).__module__, type(value).__name__, fields]}
    if isinstance(value, pd.DataFrame):
        if list(set(value.dtypes)) == [np.dtype(float)]:
            body = inner(value.to_numpy())
        else:
            body = [inner(column.array) for _, column in value.items()]
        return {"table": [body, inner(value.index, "index"), inner(value.columns, "columns")]}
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
    if isinstance(value, pd.Timestamp | pd.Timedelta):
        return {type(value).__name__: value.isoformat()}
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
        module, name, fields = contents
        return _own_class(module, name)(**{key: decode(item, fetch) for key, item in fields.items()})
    if kind not in _BUILDERS:
        raise ValueError(f"The file holds a {kind!r}, which this version of bayesmodels cannot load.")
    return _BUILDERS[kind](decode(contents, fetch))


@functools.cache
def _own_class(module: str, name: str) -> Any:
    if re.fullmatch(r"bayesmodels(\.[a-z]\w*)+", module):
        try:
            found = getattr(importlib.import_module(module), name, None)
        except ModuleNotFoundError:
            found = None
        if isinstance(found, type) and dataclasses.is_dataclass(found) and found.__module__ == module:
            return found
    raise ValueError(f"The file holds a {module}.{name}, which is not a result of bayesmodels.")


def _array(items: list[Any], dtype: str, shape: list[int]) -> np.ndarray:
    return np.fromiter(items, object, len(items)).astype(dtype).reshape(shape)


def _index(levels: list[Any], names: list[Any]) -> pd.Index:
    if len(levels) > 1:
        return pd.MultiIndex.from_arrays(levels, names=names)
    return pd.Index(levels[0], dtype=levels[0].dtype, name=names[0], tupleize_cols=False)


def _table(body: Any, index: pd.Index, columns: pd.Index) -> pd.DataFrame:
    if isinstance(body, np.ndarray):
        return pd.DataFrame(body, index, columns)
    series = {place: pd.Series(column, dtype=column.dtype) for place, column in enumerate(body)}
    return pd.DataFrame(series, range(len(index))).set_axis(index).set_axis(columns, axis=1)


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": tuple,
    "dict": dict,
    "Timestamp": pd.Timestamp,
    "Timedelta": pd.Timedelta,
    "array": lambda parts: _array(*parts),
    "index": lambda parts: _index(*parts),
    "table": lambda parts: _table(*parts),
    "series": lambda parts: pd.Series(parts[0], parts[1], dtype=parts[0].dtype, name=parts[2]),
    "column": lambda parts: pd.array(*parts),
    "categorical": lambda parts: pd.Categorical.from_codes(*parts),
}
