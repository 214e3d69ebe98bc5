"""Tables and plots of posteriors and of rival models."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import bayesmodels as bm

Y = np.array([0.9, 0.2, 1.4, -0.3, 0.7, 1.9, 1.1, 0.8])


def null(y=Y):
    with pm.Model() as model:
        pm.Normal("y", 0, 1, observed=y)
    return model


def effect(width=1.0, y=Y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, width), 1, observed=y)
    return model


def log_factor(width):
    return stats.multivariate_normal.logpdf(Y, cov=np.eye(8) + width**2) - stats.norm.logpdf(Y).sum()


@pytest.fixture(scope="module")
def posteriors():
    with pm.Model() as model:  # the posterior precision is [[9, 8], [8, 9]]
        pm.Normal("y", pm.Normal("$a$") + pm.Normal("b"), 1, observed=Y)
    return bm.compare_posteriors(model, ["laplace", "grid", "mean_field"], random_seed=1)


def test_posteriors_are_set_against_the_best_reference(posteriors):
    row = posteriors.table.loc["mean_field"]
    assert posteriors.reference == "grid"
    assert row.sd_low == pytest.approx(np.sqrt(17 / 81), rel=4 / np.sqrt(4000))
    assert abs(row.gap - np.log(81 / 17) / 2) < 4 * row.gap_mcse
    assert row.free_energy == pytest.approx(row.accuracy - row.complexity)
    assert posteriors.table.loc["laplace", "gap"] == pytest.approx(0, abs=1e-4)


def test_a_reference_is_run_if_none_is_given():
    assert bm.compare_posteriors(effect(), ["laplace"], random_seed=1).reference == "smc"


def test_plots_show_the_right_curves(posteriors):
    panel = posteriors.plot().axes[0]
    laplace, mean_field = (line.get_ydata().max() for line in panel.lines)
    assert (laplace, mean_field) == pytest.approx(stats.norm.pdf(0, 0, np.sqrt([9 / 17, 1 / 9])), rel=0.12)
    assert panel.get_xlabel() == r"\$a\$"

    figure, axes = plt.subplots(1, 4)
    fit = bm.fit(effect(), "grid", random_seed=1)
    assert bm.plots.bayes_rule(fit, ax=axes[0]) is figure
    (x, prior), (_, likelihood) = (line.get_data() for line in axes[0].lines)
    np.testing.assert_allclose(prior, stats.norm.pdf(x))
    assert x[likelihood.argmax()] == pytest.approx(Y.mean(), abs=0.02)
    bm.plots.free_energy(posteriors.fits["mean_field"], posteriors.evidence, ax=axes[1])
    assert axes[1].lines[0].get_ydata().max() < axes[1].lines[1].get_ydata()[0]
    bm.plots.pair({name: posteriors.fits[name] for name in ("grid", "mean_field")}, "$a$", "b", ax=axes[2])
    contour = axes[2].collections[1].get_paths()[0].vertices
    assert np.ptp(contour[:, 0]) / 2 == pytest.approx(np.sqrt(stats.chi2.ppf(0.9, 2) / 9), rel=0.1)
    bm.plots.predictive(fit, ax=axes[3], random_seed=1)
    assert np.mean([line.get_xdata().mean() for line in axes[3].lines[:-1]]) == pytest.approx(Y.sum() / 9, abs=0.4)
    plt.close("all")


def test_bayes_factors_probabilities_and_grades():
    prior = pd.Series({"effect": 1, "null": 3})
    result = bm.compare_models({"null": null(), "effect": effect()}, prior=prior, random_seed=1)
    row = result.table.loc["null"]
    assert abs(row.log_bayes_factor + log_factor(1)) < 4 * row.log_bayes_factor_mcse
    assert abs(row.probability - 3 / (3 + np.exp(log_factor(1)))) < 4 * row.probability_mcse
    assert row.grade == "positive"
    assert len(result.plot().axes[0].get_yticklabels()) == 2
    plt.close("all")


def test_approximations_and_leave_one_out():
    table = bm.compare_models({"null": null(), "effect": effect()}, approximations=True, loo=True, random_seed=1).table
    assert table.laplace["effect"] == pytest.approx(stats.norm.logpdf(Y).sum() + log_factor(1))
    assert table.aic["effect"] == pytest.approx(stats.norm.logpdf(Y, Y.mean()).sum() - 1)
    left_out = stats.norm.logpdf(Y, (Y.sum() - Y) / 8, np.sqrt(1 + 1 / 8)).sum()
    assert list(table.elpd_loo) == pytest.approx([stats.norm.logpdf(Y).sum(), left_out], abs=0.06)


@pytest.mark.parametrize("other", [Y[1:], np.exp(Y)])
def test_models_of_different_data_are_refused(other):
    models = {"whole": effect(), "other": effect(y=other)}
    with pytest.raises(bm.ModelError, match="'whole' and 'other' explain different data"):
        bm.compare_models(models)
    assert bm.compare_models(models, same_data=False, random_seed=1).table.probability.sum() == pytest.approx(1)


def test_a_doubt_reaches_the_table():
    doubted = bm.Evidence(log_z=-9.0, mcse=1.0, method="bridge", kind="estimate", warnings=("A mode may be missing.",))
    with pytest.warns(bm.TrustWarning, match="other: A mode"):
        result = bm.compare_models({"null": null(), "other": doubted})
    assert list(result.table.doubted) == [False, True]
    assert "A mode may be missing" in repr(result)


def test_sensitivity_to_the_width_of_a_prior(tmp_path):
    widths = [0.1, 1, 100]
    result = bm.prior_sensitivity({"null": null(), "effect": effect}, widths, random_seed=1)
    assert (np.abs(result.table.log_bayes_factor - [*map(log_factor, widths)]) < 4 * result.table.mcse).all()
    assert list(result.table.favours) == ["effect", "effect", "null"]
    assert repr(bm.load(bm.save(result, tmp_path / "result.nc"))) == repr(result)
