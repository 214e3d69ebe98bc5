"""A table of covariates as a design matrix."""

import numpy as np
import pandas as pd

from bayesmodels.comparisons.tables.subjects import design_columns, require_complete
from bayesmodels.samplers.base import listed

MEAN = "mean"
ROUNDING = 1e-7  # in SDs: a covariate that adds less than this to the others adds nothing


def design_matrix(covariates: pd.DataFrame) -> pd.DataFrame:
    """A column of ones named ``mean``, then the covariates. Text has an indicator for each further level."""
    covariates = covariates.rename(columns=str)
    require_complete(covariates)
    design = pd.DataFrame({MEAN: 1.0}, covariates.index)
    for name, values in covariates.items():
        if values.nunique() == 1 and values.iloc[0] == 1:  # the user's own column of ones
            continue
        is_text = not pd.api.types.is_numeric_dtype(values)
        columns = design_columns(values if is_text else values.astype(float), "=")
        if name in design:
            raise ValueError(f"The design has two columns named {name!r} (the group's is {MEAN!r}). Rename one.")
        if is_text and values.is_unique:
            raise ValueError(
                f"The column {name!r} is text that differs for every subject. Name it 'subject', or remove it."
            )
        design[columns.columns] = columns.to_numpy()
    if len(design) <= design.shape[1]:
        raise ValueError(f"The subjects ({len(design)}) are too few for the effects: {listed(design)}.")
    standard = (design - design.mean()).iloc[:, 1:] / design.std().iloc[1:]
    redundant = standard.columns[np.abs(np.diag(np.linalg.qr(standard, mode="r"))) < ROUNDING]
    if len(redundant):
        raise ValueError(f"The covariate {redundant[0]!r} follows from the mean and those before it. Remove it.")
    return design
