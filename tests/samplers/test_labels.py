"""Draws and Gaussians are matched by their labels."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import bayesmodels as bm

Y = np.array([[-2.0, 3], [-3, 1]])


def means(coords, y):
    with pm.Model(coords=coords) as model:
        pm.Normal("y", pm.Normal("mu", dims=tuple(coords)), observed=y)
    return model


@pytest.mark.parametrize(
    ("coords", "y"), [({"column": [1, 2], "other": [1, 2]}, Y.T), ({"row": [2.0, 1.0], "column": [1.0, 2.0]}, Y[::-1])]
)
def test_axes_are_paired_by_name_and_labels_by_value(coords, y):
    fit = bm.fit(means({"row": [1, 2], "column": [1, 2]}, Y), "exact", random_seed=1)
    found = fit.log_predictive(means(coords, y))
    assert abs(found.log_z - stats.norm.logpdf(Y, Y / 2, 1.5**0.5).sum()) < 4 * found.mcse + 1e-6


def test_a_gaussian_takes_one_name_or_a_tuple_of_positions():
    gaussian = bm.Gaussian(mean=np.arange(3.0), covariance=np.eye(3), labels=("a", "b", "ab"))
    assert gaussian.marginal("ab").mean.tolist() == gaussian.take((2,)).mean.tolist() == [2]
    with pytest.raises(ValueError, match="no parameter 'c'"):
        gaussian.marginal(["c"])


def test_a_column_named_by_a_tuple_does_not_stop_a_study():
    trials = pd.DataFrame({"subject": [1, 1, 2, 2], "y": Y.ravel(), ("rt", "mean"): [5, 5, 6, 6]})
    models = {"means": lambda rows: means({"trial": [0, 1]}, rows["y"].to_numpy())}
    study = bm.study(models, trials, by="subject", cores=1, random_seed=1)
    assert study.log_z["means"].to_numpy() == pytest.approx(stats.norm.logpdf(Y, 0, 2**0.5).sum(1), abs=0.01)


@pytest.mark.parametrize("cells", [pd.MultiIndex.from_product([["a", "b"], [1, 2]]), [("a",), ("a", 1), "b", (2, 3)]])
def test_tuples_label_one_axis(cells, tmp_path):
    y = Y.ravel()
    fit = bm.fit(means({"cell": cells}, y), "exact", random_seed=1)
    assert fit.table["mean"].to_numpy() == pytest.approx(y / 2, abs=0.1)
    assert fit.table.index[1] == f"mu[{list(cells)[1]}]"
    assert bm.load(bm.save(fit, tmp_path / "fit.nc")).idata.posterior["cell"].values.tolist() == list(cells)
    found = fit.log_predictive(means({"cell": cells[::-1]}, y[::-1]))
    assert abs(found.log_z - stats.norm.logpdf(y, y / 2, 1.5**0.5).sum()) < 4 * found.mcse + 1e-6
