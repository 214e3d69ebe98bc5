"""Means, SDs and 95% intervals of draws, in the columns of a ``Gaussian``'s table."""

import numpy as np
import pandas as pd

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.results import TAILS


def draws_table(draws: Array, index: pd.Index) -> pd.DataFrame:
    """A row for each column of ``draws``, which also has the probability of being positive."""
    lower, upper = np.quantile(draws, TAILS, axis=0)
    columns = {"mean": draws.mean(axis=0), "sd": draws.std(axis=0), "lower": lower, "upper": upper}
    return pd.DataFrame(columns, index).assign(probability_positive=(draws > 0).mean(axis=0))
