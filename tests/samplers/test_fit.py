"""Each general method of ``fit`` against theory."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import bayesmodels as bm
from benchmarks import problems

PRECISION = np.array([[4.0, 3.0, 0.5], [3.0, 5.0, 1.0], [0.5, 1.0, 2.0]])
SAMPLERS = ["nuts", "smc", "metropolis", "rejection", "grid"]


def correlated_gaussian():
    """The posterior has precision PRECISION."""
    design, y = np.linalg.cholesky(PRECISION - np.eye(3)).T, np.array([1.0, -0.5, 0.3])
    with pm.Model(coords={"axis": list("xyz")}) as model:
        beta = pm.Normal("beta", dims="axis")
        pm.Deterministic("total", beta.sum())
        pm.Normal("y", design @ beta, observed=y)
    mean = np.linalg.solve(PRECISION, design.T @ y)
    return model, mean, stats.multivariate_normal.logpdf(y, cov=np.eye(3) + design @ design.T)


def counts(k):
    with pm.Model() as model:
        pm.Poisson("k", pm.Gamma("rate", 2, 1), observed=k)
    return model


@pytest.mark.parametrize("method", [*SAMPLERS, "laplace", "full_rank"])
def test_draws_follow_the_posterior_and_suit_arviz_and_pymc(method):
    model, mean, _ = correlated_gaussian()
    fit = bm.fit(model, method, random_seed=1)
    beta, sd = fit.idata.posterior["beta"], np.sqrt(np.linalg.inv(PRECISION).diagonal())
    ess = np.minimum(az.ess(fit.idata)["beta"].values, 4000)
    assert (np.abs(beta.mean(("chain", "draw")) - mean) < 4 * sd / np.sqrt(ess)).all()
    assert (np.abs(beta.std(("chain", "draw")) / sd - 1) < 4 / np.sqrt(ess)).all()
    assert list(az.summary(fit.idata).index) == ["beta[x]", "beta[y]", "beta[z]", "total"]
    np.testing.assert_allclose(fit.idata.posterior["total"], beta.sum("axis"))
    assert pm.sample_posterior_predictive(fit.idata, model, progressbar=False).posterior_predictive["y"].shape[-1] == 3
    assert fit.idata.posterior.equals(bm.fit(model, method, random_seed=1).idata.posterior)


@pytest.mark.parametrize("method", ["laplace", "full_rank"])
def test_gaussian_approximations_are_exact_on_a_gaussian(method):
    model, mean, log_z = correlated_gaussian()
    fit = bm.fit(model, method, random_seed=1)
    np.testing.assert_allclose(fit.gaussian.mean, mean, atol=1e-6)
    np.testing.assert_allclose(np.linalg.inv(fit.gaussian.covariance), PRECISION, atol=1e-5)
    assert fit.evidence.log_z == pytest.approx(log_z, abs=1e-6)


def test_mean_field_has_the_conditional_variances_and_the_known_gap():
    model, mean, log_z = correlated_gaussian()
    fit = bm.fit(model, "mean_field", random_seed=1)
    np.testing.assert_allclose(fit.gaussian.mean, mean, atol=1e-6)
    np.testing.assert_allclose(fit.gaussian.covariance.diagonal(), 1 / PRECISION.diagonal(), rtol=1e-5)
    gap = (np.log(PRECISION.diagonal()).sum() - np.linalg.slogdet(PRECISION)[1]) / 2
    assert abs(log_z - fit.evidence.log_z - gap) < 4 * fit.evidence.mcse
    complexity = (1 / PRECISION.diagonal() + mean**2 - 1 + np.log(PRECISION.diagonal())).sum() / 2
    assert abs(fit.diagnostics["complexity"] - complexity) < 4 * fit.diagnostics["complexity_mcse"]


@pytest.mark.parametrize("name", ["regression_10", "eight_schools_centred", "poisson_gamma", "two_modes", "learner"])
@pytest.mark.filterwarnings("ignore:The posterior reaches far beyond the best Gaussian")
def test_no_lower_bound_exceeds_the_evidence(name):
    model, log_z = problems.PROBLEMS[name]()
    narrow, wide = (bm.fit(model, method, random_seed=1).evidence for method in ("mean_field", "full_rank"))
    assert narrow.kind == wide.kind == "lower bound"
    assert narrow.log_z - 0.05 < wide.log_z < log_z + 3 * wide.mcse


def test_laplace_has_the_jacobian_and_map_does_not():
    model = counts([1, 0])  # the posterior is Gamma(3, 3)
    gaussian = bm.fit(model, "laplace", random_seed=1).gaussian
    assert (gaussian.mean[0], gaussian.covariance[0, 0]) == pytest.approx((0, 1 / 3), abs=1e-6)
    assert bm.fit(model, "map", random_seed=1).idata.posterior["rate"].item() == pytest.approx(2 / 3)


@pytest.mark.parametrize("method", ["grid", "rejection", "smc"])
def test_evidence_on_the_way(method):
    model, log_z = problems.beta_binomial()
    found = bm.fit(model, method, random_seed=1).evidence
    assert abs(found.log_z - log_z) < 4 * found.mcse + 1e-9 < 0.05


@pytest.mark.filterwarnings("ignore::bayesmodels.TrustWarning")  # short chains
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("nuts", {"draws": 100, "tune": 150, "chains": 1}),
        ("metropolis", {"draws": 10, "tune": 50, "thin": 2}),
        ("rejection", {"draws": 50}),
        ("smc", {"draws": 50, "budget": 0.2}),
    ],
)
@pytest.mark.slow
def test_simulation_based_calibration(method, options):
    """The true parameter's rank among the draws is uniform, and so is that of its log likelihood."""
    rng, ranks = np.random.default_rng(1), []
    for _ in range(100):
        rate = rng.gamma(2)
        k = rng.poisson(rate, 3)
        draws = bm.fit(counts(k), method, random_seed=rng, **options).idata.posterior["rate"].values.ravel()
        values = np.append(draws, rate)
        ranks.append([(x[:-1] < x[-1]).mean() for x in (values, stats.poisson.logpmf(k[:, None], values).sum(0))])
    assert (stats.kstest(ranks, "uniform").pvalue > 1e-3).all()


def test_metropolis_moves_discrete_variables():
    with pm.Model() as model:
        pm.Normal("y", pm.Binomial("k", 5, 0.3) + pm.Normal("shift", 0, 1), observed=3.0)
    p = special.softmax(stats.binom.logpmf(range(6), 5, 0.3) + stats.norm.logpdf(3, np.arange(6), np.sqrt(2)))
    found = bm.fit(model, "metropolis", random_seed=1).probability(lambda k: k == 2)
    assert abs(found - p[2]) < 4 * found.mcse < 0.06
    with pytest.raises(bm.ModelError, match="'k' is discrete"):
        bm.fit(model, "nuts")


def test_nuts_reports_divergences_and_poor_chains():
    with pytest.warns(bm.TrustWarning) as caught:
        fit = bm.fit(problems.eight_schools(centred=True)[0], draws=300, random_seed=1)
    assert fit.diagnostics["divergences"] == fit.idata.sample_stats["diverging"].sum() > 0
    assert [str(each.message) for each in caught] == list(fit.warnings)
    assert "worth only" in repr(fit)
    assert "diverged" in repr(fit)


def test_metropolis_with_too_short_a_step_says_that_its_chains_disagree():
    with pytest.warns(bm.TrustWarning):
        fit = bm.fit(counts([1, 0]), "metropolis", step=0.005, random_seed=1)
    assert "disagree on rate_log__" in fit.warnings[0]


def test_laplace_says_when_its_peak_misleads():
    with pytest.warns(bm.TrustWarning, match="several peaks"):
        bm.fit(problems.two_modes()[0], "laplace", random_seed=1)
    with pytest.raises(bm.ModelError, match=r"tau_log__.*'smc'"):
        bm.fit(problems.eight_schools(centred=True)[0], "laplace", random_seed=1)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_variational_bayes_says_when_it_has_not_converged():
    with pm.Model() as model:
        pm.Flat("drifting")
        pm.Normal("y", pm.Normal("mu"), observed=0.0)
    with pytest.warns(bm.TrustWarning, match="did not converge"):
        bm.fit(model, "mean_field", random_seed=1)


@pytest.mark.parametrize(("method", "message"), [("grid", "1 to 3"), ("rejection", "too small a part")])
def test_a_method_that_cannot_serve_names_one_that_can(method, message):
    with pytest.raises(bm.ModelError, match=f"{message}.*'smc'"):
        bm.fit(problems.regression(100, 10)[0], method, random_seed=1)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="Unknown method 'advi'"):
        bm.fit(counts([1]), "advi")
    with pytest.raises(TypeError, match="no option 'samples'"):
        bm.fit(counts([1]), "laplace", samples=3)


def test_intervals_and_probabilities():
    fit, exact = bm.fit(counts([1, 0]), "rejection", random_seed=1), stats.gamma(3, scale=1 / 3)
    assert abs(exact.cdf(fit.summary(0.8).loc["rate", "90%"]) - 0.9) < 4 * np.sqrt(0.09 / 4000)
    found = fit.probability(lambda rate: rate > 1)
    assert abs(found - exact.sf(1)) < 4 * found.mcse < 0.04


def test_empirical_bayes_finds_the_known_maximum():
    y = np.random.default_rng(1).normal(1, 2, 12)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("theta", pm.Flat("mu"), pm.HalfFlat("tau"), shape=12), 1, observed=y)
    best = bm.empirical_bayes(model, ["mu", "tau"], random_seed=1)
    assert best.values["mu"] == pytest.approx(y.mean(), abs=0.1 * y.std() / np.sqrt(12))
    assert best.values["tau"] == pytest.approx(np.sqrt(y.var() - 1), abs=0.1 * y.std() / np.sqrt(12))
    assert best.evidence.log_z == pytest.approx(stats.norm.logpdf(y, y.mean(), y.std()).sum(), abs=0.01)
    assert [rv.name for rv in best.model.free_RVs] == ["theta"]
