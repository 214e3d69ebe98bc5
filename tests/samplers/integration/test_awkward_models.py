"""Textbook models whose vague priors, units or spelling make the methods and plots work harder."""

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import bayesmodels as bm

Y = np.random.default_rng(0).normal(500, 100, 30)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("seed", range(3))
def test_mean_field_starts_near_the_data_under_a_very_vague_prior(seed):
    hours, failures = (
        np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5]),
        [5, 1, 5, 14, 3, 19, 1, 1, 4, 22],
    )
    with pm.Model() as pumps:
        pm.Poisson("y", pm.Gamma("rates", 1.8, pm.Gamma("scale", 0.01, 1), shape=10) * hours, observed=failures)
    scale = np.linspace(0.01, 12, 4000)[:, None]
    log_joint = stats.nbinom.logpmf(failures, 1.8, scale / (scale + hours)).sum(1) + stats.gamma.logpdf(
        scale[:, 0], 0.01
    )
    log_z = special.logsumexp(log_joint) + np.log(scale[1, 0] - scale[0, 0])
    assert log_z - 1 < bm.fit(pumps, "mean_field", random_seed=seed).evidence.log_z < log_z


def test_expectation_propagation_serves_an_ordered_probit():
    rng, cuts = np.random.default_rng(1), np.array([-1.0, 1.0])
    x = rng.normal(size=60)
    grades = np.digitize(x + rng.normal(size=60), cuts)
    with pm.Model() as model:
        pm.OrderedProbit("y", pm.Normal("slope", 0, 2) * x, cutpoints=cuts, observed=grades, compute_p=False)
    slope, edges = np.linspace(0, 2.2, 2000)[:, None], np.r_[-np.inf, cuts, np.inf]
    each = stats.norm.cdf(edges[grades + 1] - slope * x) - stats.norm.cdf(edges[grades] - slope * x)
    log_z = np.log(each.prod(1) @ stats.norm.pdf(slope[:, 0], 0, 2) * slope[1, 0])
    assert bm.fit(model, "expectation_propagation", random_seed=1).evidence.log_z == pytest.approx(log_z, abs=0.01)


@pytest.mark.parametrize("unit", [1e-5, 1, 1e3])
def test_empirical_bayes_finds_hyperparameters_far_from_their_start(unit):
    with pm.Model() as model:
        scores = pm.Normal("scores", pm.Flat("centre"), pm.HalfFlat("spread"), shape=len(Y))
        pm.Normal("y", scores, 30 * unit, observed=Y * unit)
    best = bm.empirical_bayes(model, ["centre", "spread"], random_seed=1)
    assert best.values["centre"] / unit == pytest.approx(Y.mean(), abs=1)  # whose standard error is 15
    assert best.values["spread"] / unit == pytest.approx(np.sqrt(Y.var() - 30**2), abs=1)


@pytest.fixture
def vague():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean", 0, 1000), tau=pm.Gamma("precision", 0.001, 0.001), observed=Y / 100)
    return model


def test_the_prior_predictive_plot_survives_overflow(vague):
    assert len(bm.plots.predictive(vague, random_seed=1).axes[0].lines) > 5


def test_bayes_rule_draws_a_prior_that_draws_would_miss(vague):
    prior, likelihood = (
        bm.plots.bayes_rule(bm.fit(vague, "coordinate_ascent", random_seed=1), "precision").axes[0].lines
    )
    np.testing.assert_allclose(prior.get_ydata(), stats.gamma.pdf(prior.get_xdata(), 0.001, scale=1000), rtol=1e-6)
    assert np.isfinite(likelihood.get_ydata()).all()


def test_bayes_rule_is_readable_where_the_prior_is_infinite():
    with pm.Model() as model:
        pm.Binomial("y", 40, pm.Beta("rate", 0.5, 0.5), observed=0)
        pm.Normal("other")
    ax = bm.plots.bayes_rule(bm.fit(model, "exact", random_seed=1), "rate").axes[0]
    x, likelihood = ax.lines[1].get_data()
    np.testing.assert_allclose(likelihood / likelihood[0], ((1 - x) / (1 - x[0])) ** 40, rtol=1e-6)
    assert ax.get_ylim()[1] < 1000


def test_marginals_tick_whole_numbers_and_refuse_a_model():
    with pm.Model() as model:
        pm.DiscreteUniform("year", 1882, 1896)
    ticks = bm.plots.marginals(bm.fit(model, "exact", random_seed=1)).axes[0].get_xticks()
    assert (ticks % 1 == 0).all()
    with pytest.raises(TypeError, match=r"results of bm\.fit"):
        bm.plots.marginals(model)


def test_expectation_propagation_settles_on_many_cases_under_a_vague_prior():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 10))
    with pm.Model() as model:
        weights = pm.Normal("weights", 0, 100, shape=10)
        pm.Bernoulli("y", logit_p=x @ weights, observed=x[:, 0] + rng.normal(size=3000) > 0)
    fit, laplace = (bm.fit(model, method, random_seed=1) for method in ("expectation_propagation", "laplace"))
    assert len(fit.path) < 20
    assert fit.evidence.log_z == pytest.approx(laplace.evidence.log_z, abs=0.05)  # whose error falls as 1 / cases
