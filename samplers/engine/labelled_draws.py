"""Read a fit's draws into another model, whose dimensions and categories may come in another order."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from xarray import DataArray, Dataset

from bayesmodels.samplers.base import Array, ModelError, listed


def coords_and_dims(model: pm.Model) -> tuple[dict[str, Array], dict[str, list[Any]]]:
    """The labels along each dimension, and the dimensions of each variable."""
    coords = {dim: _along_one_axis(labels) for dim, labels in model.coords.items() if labels is not None}
    return coords, {name: list(dims) for name, dims in model.named_vars_to_dims.items()}


def _along_one_axis(labels: Sequence[object]) -> Array:
    """NumPy would make a table of tuples, such as those of a MultiIndex."""
    return np.fromiter(labels, object) if any(isinstance(label, tuple) for label in labels) else np.array(labels)


def draws_for(model: pm.Model, posterior: Dataset, names: Iterable[str]) -> dict[str, Array]:
    """Each variable's draws, chains one after another. Axes that both have labelled are matched by their labels."""
    coords, dims = coords_and_dims(model)
    return {name: np.concatenate(_aligned(posterior[name], dims.get(name, []), coords).values) for name in names}


def _aligned(draws: DataArray, dims: list[str], coords: dict[str, Array]) -> DataArray:
    if len(dims) == draws.ndim - 2:  # axes of one name go together, and the rest in order
        others = (own for own in draws.dims[2:] if own not in dims)
        draws = draws.transpose(..., *[dim if dim in draws.dims else next(others) for dim in dims])
    for own, dim in zip(draws.dims[2:], dims, strict=False):
        if dim not in coords or str(own).startswith(f"{draws.name}_dim_"):  # which is ArviZ's name for a bare axis
            continue
        fitted, wanted = (pd.Index(list(x), tupleize_cols=False) for x in (draws[own].values, coords[dim]))
        if set(fitted) != set(wanted):  # a saved file may hold the labels as text
            fitted, wanted = (pd.Index([*map(str, x)]) for x in (fitted, wanted))
        if fitted.equals(wanted):
            continue
        if not fitted.is_unique or len(fitted) != len(wanted) or set(fitted) != set(wanted):
            raise ModelError(f"For {draws.name!r} the fit has {listed(fitted)}, and the new model {listed(wanted)}.")
        draws = draws.isel({own: fitted.get_indexer(wanted)})
    return draws
