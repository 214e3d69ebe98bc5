"""Match a study's fits with a table of covariates."""

import pandas as pd

from bayesmodels.comparisons.studies.fits import ModelFits
from bayesmodels.comparisons.tables.subjects import Facts, for_subjects, in_order


def covariates_of(design: Facts | None, group: ModelFits) -> pd.DataFrame:
    """A row for each fit: by name, or in order if the fits have no names."""
    subjects, count = group.subjects, len(group.fits)
    if design is None:
        return pd.DataFrame(index=pd.RangeIndex(count, name="subject") if subjects is None else subjects)
    if subjects is not None:
        return for_subjects(design, subjects, group.known, "design")
    if not isinstance(design, pd.DataFrame | pd.Series):
        raise ValueError("For a list of fits, design is a DataFrame with a row for each, in their order.")
    return in_order(pd.DataFrame(design), count, "design")
