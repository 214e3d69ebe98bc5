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


def weighted_columns(draws: Array, weights: Array) -> dict[str, Array]:
    """The same columns, of draws along the last axis whose weights sum to 1."""
    mean = np.vecdot(weights, draws)
    order = draws.argsort(-1)
    ordered, below = np.take_along_axis(draws, order, -1), np.take_along_axis(weights, order, -1).cumsum(-1)
    lower, upper = (np.take_along_axis(ordered, (below >= tail).argmax(-1)[..., None], -1)[..., 0] for tail in TAILS)
    sd = np.sqrt(np.vecdot(weights, (draws - mean[..., None]) ** 2))
    return {"mean": mean, "sd": sd, "lower": lower, "upper": upper}
