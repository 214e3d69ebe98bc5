"""The table of means, SDs and 95% intervals that the analyses of parameters share."""

import numpy as np
import pandas as pd
from scipy.special import ndtri

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.results import Gaussian

TAILS = (0.025, 0.975)


def gaussian_table(gaussian: Gaussian) -> pd.DataFrame:
    mean, sd = gaussian.mean, np.sqrt(np.maximum(gaussian.covariance.diagonal(), 0))
    lower, upper = mean + np.outer(ndtri(TAILS), sd)
    index = pd.Index(gaussian.labels, name="parameter")
    return pd.DataFrame({"mean": mean, "sd": sd, "lower": lower, "upper": upper}, index)


def draws_table(draws: Array, index: pd.Index) -> pd.DataFrame:
    """A row for each column of ``draws``, which also has the probability of being positive."""
    lower, upper = np.quantile(draws, TAILS, axis=0)
    columns = {"mean": draws.mean(axis=0), "sd": draws.std(axis=0), "lower": lower, "upper": upper}
    return pd.DataFrame(columns, index).assign(probability_positive=(draws > 0).mean(axis=0))
