"""Read a fit's draws into another model, whose dimensions and categories may come in another order."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pymc as pm
from pymc.backends.arviz import coords_and_dims_for_inferencedata
from xarray import DataArray, Dataset

from bayesmodels.samplers.base import Array, ModelError, listed


def draws_for(model: pm.Model, posterior: Dataset, names: Iterable[str]) -> dict[str, Array]:
    """Each variable's draws, chains one after another. Axes that both have labelled are matched by their labels."""
    coords, dims = coords_and_dims_for_inferencedata(model)
    return {name: np.concatenate(_aligned(posterior[name], dims.get(name, []), coords).values) for name in names}


def _aligned(draws: DataArray, dims: list[str], coords: dict[str, Array]) -> DataArray:
    if set(dims) == set(draws.dims[2:]):
        draws = draws.transpose(..., *dims)
    for own, dim in zip(draws.dims[2:], dims, strict=False):
        if dim not in coords or str(own).startswith(f"{draws.name}_dim_"):  # which is ArviZ's name for a bare axis
            continue
        fitted, wanted = (pd.Index([*map(str, pd.Index(list(x)))]) for x in (draws[own].values, coords[dim]))
        if fitted.equals(wanted):
            continue
        if not fitted.is_unique or sorted(fitted) != sorted(wanted):
            raise ModelError(f"For {draws.name!r} the fit has {listed(fitted)}, and the new model {listed(wanted)}.")
        draws = draws.isel({own: fitted.get_indexer(wanted)})
    return draws
