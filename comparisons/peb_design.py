"""Match a study's fits with a table of covariates, and make it a design matrix."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.tables import SUBJECT_NAMES, find_column, listed

MEAN = "mean"


def subject_fits(fits: Any, model: str | None) -> tuple[list[Any] | None, list[Any]]:
    """The subjects' names, if they have any, and their fits."""
    if hasattr(fits, "fits"):
        if model is None and len(fits.fits) == 1:
            (model,) = fits.fits
        if model not in fits.fits:
            raise ValueError(f"Choose one of the study's models with model=: {listed(fits.fits, 20)}.")
        fits = fits.fits[model]
    if hasattr(fits, "gaussian"):
        raise TypeError("peb takes a study, or a fit for each subject in a list or by name. This is a single fit.")
    return (list(fits), list(fits.values())) if isinstance(fits, Mapping) else (None, list(fits))


def aligned(design: pd.DataFrame, subjects: list[Any] | None, count: int) -> pd.DataFrame:
    """A row for each fit: by name where both have names, or else in order."""
    if (column := find_column(design, *SUBJECT_NAMES)) is not None:
        design = design.set_index(column)
    if design.index.has_duplicates:
        raise ValueError(f"Subject {design.index[design.index.duplicated()][0]} is in the design twice.")
    if subjects is not None:
        rows = {str(name): row for row, name in enumerate(design.index)}
        missing = [name for name in subjects if str(name) not in rows]
        if not missing:
            design = design.iloc[[rows[str(name)] for name in subjects]]
        elif column is not None or not design.index.equals(pd.RangeIndex(len(design))):
            raise ValueError(f"The design has no row for subject {listed(missing)}. It has: {listed(design.index)}.")
    if len(design) != count:
        raise ValueError(f"The design has {len(design)} rows, but there are {count} subjects.")
    return design.set_axis(pd.Index(design.index if subjects is None else subjects, name="subject"))


def design_matrix(covariates: pd.DataFrame) -> pd.DataFrame:
    """A column of ones named ``mean``, then the covariates. Text has an indicator for each further level."""
    covariates = covariates.rename(columns=str)
    for row, column in np.argwhere((covariates.isna() | covariates.isin([np.inf, -np.inf])).to_numpy())[:1]:
        raise ValueError(f"Subject {covariates.index[row]} has no value for {covariates.columns[column]!r}.")
    columns = {MEAN: pd.Series(1.0, covariates.index)}
    for name, values in covariates.items():
        if values.nunique() == 1:
            if values.iloc[0] == 1:  # the user's own column of ones
                continue
            raise ValueError(f"The covariate {name!r} is the same for every subject. Remove it.")
        if name in columns:
            raise ValueError(f"The design has two columns named {name!r} (the group's is {MEAN!r}). Rename one.")
        if pd.api.types.is_numeric_dtype(values):
            columns[name] = values
        else:
            levels = values.astype("category").cat.remove_unused_categories().cat.categories
            if len(levels) == len(values):
                raise ValueError(
                    f"The column {name!r} is text that differs for every subject. Name it 'subject', or remove it."
                )
            columns |= {f"{name}={level}": values == level for level in levels[1:]}
    design = pd.DataFrame(columns).astype(float)
    if len(design) <= design.shape[1]:
        raise ValueError(f"The subjects ({len(design)}) are too few for the effects: {listed(design)}.")
    standard = (design - design.mean()).iloc[:, 1:] / design.std().iloc[1:]
    for k in np.flatnonzero(np.abs(np.diag(np.linalg.qr(standard, mode="r"))) < 1e-7)[:1]:
        raise ValueError(f"The covariate {standard.columns[k]!r} follows from the mean and those before it. Remove it.")
    return design
