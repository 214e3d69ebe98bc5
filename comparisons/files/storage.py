"""Save any result to one NetCDF file, and load it back whole.

A result is a tree of dataclasses, tables, arrays and plain values. Its outline is JSON, in the
file's ``outline`` attribute; its arrays are NetCDF variables named after their fields, and each
DataTree is a group. Nothing is pickled, and loading builds only this package's own dataclasses.
"""

import io
import json
import math
import mimetypes
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.files.outline import decode, encode
from bayesmodels.comparisons.files.writing import replacing, require_free
from bayesmodels.samplers.base import checked

FORMAT_VERSION = 2
NETCDF = {".nc", ".nc4", ".cdf", ".h5", ".hdf5"}
# A name that ends in one of these promises a file that another program can open.
OTHER_FORMATS = {".mat", ".xlsx", ".xlsm", ".ods", ".parquet", ".pq", ".feather", ".jsonl", ".yaml", ".yml", ".gz"}
OTHER_FORMATS |= {".pkl", ".pickle", ".joblib", ".npy", ".npz", ".rds", ".rda", ".rdata", ".sav", ".dta", ".nii"}
OTHER_FORMATS |= {".zarr", *mimetypes.types_map}


@checked
def save(result: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write a result to a NetCDF file.

    Parameters
    ----------
    result
        Anything that bayesmodels returns, or a list or dict of such results. A PyMC model or a
        function held by a result is code, and is left out.
    path
        The file, by convention ``*.nc``. It appears only once it is complete. A name that promises another
        format, such as ``*.mat``, is refused.
    overwrite
        Replace a file that exists. Otherwise that raises ``FileExistsError``.

    Returns
    -------
    Path
        Of the file.
    """
    import xarray as xr

    path = Path(path)
    if path.suffix.lower() in OTHER_FORMATS - NETCDF:
        raise ValueError(
            f"bm.save writes NetCDF, which {path.name} would hide. Name it {path.stem}.nc. "
            "For another format, export the result's tables, as with result.table.to_csv(...)."
        )
    require_free(path, overwrite)
    arrays: dict[str, list[np.ndarray]] = defaultdict(list)
    filled: Counter[str] = Counter()
    groups: dict[str, Any] = {}

    def keep(value: Any, field: str) -> Any:
        if isinstance(value, xr.DataTree):
            group = f"{field}.{len(groups)}" if field in groups else field
            groups[group] = xr.Dataset()
            attributes, labels = {}, {}
            for place, node in value.subtree_with_keys:
                attributes[place] = encode(dict(node.attrs), keep, "attributes")
                contents = node.to_dataset(inherit=False).drop_attrs(deep=False)
                odd = {name: index for name, index in contents.indexes.items() if not _netcdf_holds(index)}
                of_dimensions = {name: index for name, index in odd.items() if name in contents.dims}
                labels[place] = encode(of_dimensions, keep, "labels")
                groups[group if place == "." else f"{group}/{place}"] = contents.drop_vars(odd)
            return {"group": group, "attributes": attributes, "labels": labels}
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

    # HDF5 crashes the process if the disk fills under it, so it writes to memory alone.
    contents = io.BytesIO()
    xr.DataTree.from_dict({"/": root, **groups}).to_netcdf(contents, engine="h5netcdf")
    with replacing(path) as draft:
        draft.write_bytes(contents.getvalue())
    return path


def _netcdf_holds(labels: pd.Index) -> bool:
    """It has numbers and text, but no intervals, categories, tuples or mixed labels."""
    is_numbers = isinstance(labels.dtype, np.dtype) and labels.dtype.kind in "biuf"
    return is_numbers or labels.inferred_type == "string"


def load(path: str | os.PathLike[str]) -> Any:
    """Read a result written by :func:`save`.

    Parameters
    ----------
    path
        A file from this version of bayesmodels or an earlier one.

    Returns
    -------
    object
        The result, list or dict that was saved, without its PyMC models and functions.

    Raises
    ------
    ValueError
        If the file is damaged, or was not written by :func:`save`.
    """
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
            nodes = {}
            for place, node in tree[reference["group"]].subtree_with_keys:
                contents = node.to_dataset(inherit=False).assign_attrs(decode(reference["attributes"][place], fetch))
                for name, labels in decode(reference.get("labels", {}).get(place, {"dict": []}), fetch).items():
                    if isinstance(labels, pd.MultiIndex):
                        contents = contents.assign_coords(xr.Coordinates.from_pandas_multiindex(labels, name))
                    else:
                        contents = contents.assign_coords({name: (name, labels)})
                nodes[place] = contents
            return xr.DataTree.from_dict(nodes)
        start, shape = reference["start"], reference["shape"]
        return flat[reference["variable"]][start : start + math.prod(shape)].reshape(shape)

    return decode(json.loads(outline), fetch)
