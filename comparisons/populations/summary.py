"""Weighted draws of a population as tables, and as an ``idata``."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from bayesmodels.comparisons.intervals import weighted_columns
from bayesmodels.comparisons.populations.draws import Posterior
from bayesmodels.comparisons.populations.family import Row
from bayesmodels.samplers.base import Array

LEVELS = ("model", "term", "parameter")
CHAINS = 4  # into which the many short ones are joined


def rows_table(quantities: Mapping[Row, Array], weights: Array) -> pd.DataFrame:
    draws = np.reshape(list(quantities.values()), (len(quantities), len(weights)))
    index = pd.MultiIndex.from_tuples(list(quantities), names=LEVELS)
    return pd.DataFrame(weighted_columns(draws, weights[None]), index)


def main_table(
    quantities: Mapping[Row, Array], found: Posterior, factors: Mapping[Row, tuple[float, float]]
) -> pd.DataFrame:
    table = rows_table(quantities, found.weights)
    table["mcse"] = found.mcse_of(np.column_stack(list(quantities.values()))) if quantities else []
    if factors:
        table[["log_bayes_factor", "log_bayes_factor_mcse"]] = [factors.get(row, (np.nan,) * 2) for row in quantities]
    return table


def as_idata(
    quantities: Mapping[Row, Array],
    frequencies: pd.DataFrame | None,
    subjects: Iterable[tuple[Hashable, str, Array]],
    cells: pd.Index,
    models: list[Hashable],
) -> xr.DataTree:
    """A variable for each model and term, and for each parameter of the subjects. The draws are equally weighted."""

    def name(model: Hashable, label: str) -> str:
        return (f"{model} {label}" if len(models) > 1 else label).replace("/", "_")  # a slash would name a group

    def variable(draws: Array, dim: str, labels: Iterable[Hashable]) -> xr.DataArray:
        chains = draws.reshape(CHAINS, -1, draws.shape[1])
        ticks = pd.Index(list(labels), tupleize_cols=False)
        ticks = ticks.to_numpy() if ticks.dtype.kind in "iuf" else np.array(list(map(str, ticks)))
        coords = {"chain": range(CHAINS), "draw": range(chains.shape[1]), dim: ticks}
        return xr.DataArray(chains, coords)

    terms: dict[tuple[Hashable, str], dict[str, Array]] = {}
    for (model, term, parameter), draws in quantities.items():
        terms.setdefault((model, term), {})[parameter] = draws
    posterior = {
        name(model, term): variable(
            np.column_stack(list(own.values())), name(model, "pair" if term == "correlation" else "parameter"), own
        )
        for (model, term), own in terms.items()
    }
    if frequencies is not None:
        posterior["frequency"] = variable(frequencies.to_numpy(), str(frequencies.columns.name), frequencies)
    labels = [", ".join(map(str, cell)) for cell in cells] if cells.nlevels > 1 else cells
    own = {name(model, label): variable(x, "subject", labels) for model, label, x in subjects}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(posterior), "subjects": xr.Dataset(own)})
