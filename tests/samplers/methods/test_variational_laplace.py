import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp

import bayesmodels as bm

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3)) + 0.5
Y = X @ [1.0, -0.5, 0.0] + 0.7 * RNG.normal(size=60)
T = np.linspace(0, 4, 80)


def fit(model, **options):
    return bm.fit(model, "variational_laplace", random_seed=0, **options)


@pytest.mark.parametrize("unit", [1.0, 1e-6, 1e6])
def test_exact_for_a_linear_model_with_known_noise_in_any_units(unit):
    mean, covariance = np.array([0.3, 0, 0]) * unit, (np.eye(3) + 0.5) * unit**2
    with pm.Model() as model:
        pm.Normal("y", X / unit @ pm.MvNormal("b", mean, covariance), 0.7, observed=Y)
    result, x = fit(model), X / unit
    evidence = stats.multivariate_normal(x @ mean, x @ covariance @ x.T + 0.49 * np.eye(60)).logpdf(Y)
    posterior = np.linalg.inv(np.linalg.inv(covariance) + x.T @ x / 0.49)
    assert result.evidence.log_z == pytest.approx(evidence, abs=1e-6)
    assert result.evidence.kind == "approximation"
    assert result.path["free_energy"].iloc[-1] == pytest.approx(evidence, abs=1e-6)
    np.testing.assert_allclose(result.gaussian.covariance, posterior, rtol=1e-6)
    expected = mean + posterior @ x.T @ (Y - x @ mean) / 0.49
    np.testing.assert_allclose(result.gaussian.mean / unit, expected / unit, atol=1e-6)
    np.testing.assert_allclose(result.prior.covariance, covariance, rtol=1e-9)
    np.testing.assert_allclose(result.prior.mean / unit, mean / unit, atol=1e-9)


SPELLINGS = {  # the likelihood's argument, and the prior density of the log SD
    "log precision": (lambda: {"tau": pt.exp(pm.Normal("h", 0, 2))}, stats.norm().logpdf),
    "log sd": (lambda: {"sigma": pt.exp(-pm.Normal("h", 0, 2) / 2)}, stats.norm().logpdf),
    "lognormal": (lambda: {"sigma": pm.LogNormal("s", 0, 1)}, stats.norm().logpdf),
    "covariance": (lambda: {"cov": pm.LogNormal("v", 0, 2) * np.eye(60)}, stats.norm().logpdf),
    "half normal": (
        lambda: {"sigma": pm.HalfNormal("s", 2)},
        lambda s: stats.halfnorm(0, 2).logpdf(np.exp(s)) + s,
    ),
    "gamma": (lambda: {"tau": pm.Gamma("t", 2, 1)}, lambda s: stats.loggamma(2).logpdf(-2 * s) + np.log(2)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_unknown_noise_however_it_is_spelt(spelling):
    make, log_prior = SPELLINGS[spelling]
    with pm.Model() as model:
        mean, noise = X @ pm.Normal("b", 0, 2, shape=3), make()
        (pm.MvNormal if "cov" in noise else pm.Normal)("y", mean, **noise, observed=Y)
    grid = np.linspace(-1.2, 0.6, 61)
    likelihood = [stats.multivariate_normal(cov=4 * X @ X.T + np.exp(2 * s) * np.eye(60)).logpdf(Y) for s in grid]
    exact = logsumexp(likelihood + log_prior(grid)) + np.log(grid[1] - grid[0])
    # Ignoring the dependence of 3 coefficients on the noise of 60 observations costs about 3 / 120 nats.
    assert fit(model).evidence.log_z == pytest.approx(exact - 0.025, abs=0.02)


def test_nonlinear_model_with_two_kinds_of_observation():
    y = 2 * np.exp(-0.8 * T) + 0.1 * RNG.normal(size=80)
    with pm.Model() as model:
        height, rate = pm.Normal("height", 0, 3), pm.LogNormal("rate", 0, 1)
        pm.Normal("y", height * pt.exp(-rate * T), 0.1, observed=y)
        pm.Normal("z", height, 0.2, observed=2.1)

    def log_joint(height, log_rate):
        errors = y - height[..., None] * np.exp(-np.exp(log_rate)[..., None] * T)
        prior = stats.norm.logpdf(height, 0, 3) + stats.norm.logpdf(log_rate)
        return prior + stats.norm.logpdf(errors, 0, 0.1).sum(-1) + stats.norm.logpdf(2.1, height, 0.2)

    result, grid = fit(model), np.meshgrid(np.arange(1.6, 2.4, 0.01), np.arange(-0.6, 0.2, 0.01))
    peak = optimize.minimize(lambda x: -log_joint(*map(np.array, x)), [2, 0]).x
    assert np.abs((result.gaussian.mean - peak) / np.diag(result.gaussian.covariance) ** 0.5).max() < 0.01
    assert result.evidence.log_z == pytest.approx(logsumexp(log_joint(*grid)) + np.log(1e-4), abs=0.03)


def test_hierarchy_with_fixed_scales_is_one_gaussian_prior():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b", pm.Normal("m", 1, 2), 0.5, shape=3), 1, observed=Y[:3])
    exact = stats.multivariate_normal(np.ones(3), 4 + 1.25 * np.eye(3)).logpdf(Y[:3])
    assert fit(model).evidence.log_z == pytest.approx(exact, abs=1e-6)


def test_noise_alone_far_from_its_prior():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.LogNormal("s", 0, 10), observed=Y * 1e6)
    assert fit(model).gaussian.mean[0] == pytest.approx(np.log(np.mean(Y**2) * 1e12) / 2, abs=0.01)


def test_leaves_a_saddle_at_the_prior_mean():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * pm.Normal("b") * X[:, 0], 0.7, observed=X[:, 0] * 2)
    assert fit(model).gaussian.mean.prod() == pytest.approx(2, abs=0.05)


def test_more_starts_find_a_higher_peak_and_initval_is_followed():
    def wave(initval=None):
        with pm.Model() as model:
            pm.Normal("y", pt.sin(pm.Normal("w", 2, 3, initval=initval) * T), 0.3, observed=np.sin(5.5 * T))
        return model

    assert abs(fit(wave()).gaussian.mean[0] - 5.5) > 1
    for result in (fit(wave(), starts=30), fit(wave(5.3))):
        assert result.gaussian.mean[0] == pytest.approx(5.5, abs=0.01)


def test_stopping_early_warns():
    with pm.Model() as model:
        pm.Normal("y", pt.exp(pm.Normal("a") * T), 0.1, observed=np.exp(T))
    with pytest.warns(bm.TrustWarning, match="still to gain"):
        assert fit(model, iterations=2).evidence.warnings


@pytest.mark.parametrize(
    "build",
    [
        lambda: pm.Poisson("culprit", pt.exp(pm.Normal("a")), observed=[1, 2]),
        lambda: pm.StudentT("culprit", 4, pm.Normal("a"), observed=Y),
        lambda: pm.Normal("y", pm.Laplace("culprit", 0, 1), observed=Y),
        lambda: pm.Normal("y", pm.StudentT("culprit", 30), observed=Y),
        lambda: pm.Normal("y", pm.HalfNormal("culprit"), observed=Y),
        lambda: pm.Normal("y", pm.Flat("culprit"), observed=Y),
        lambda: pm.Normal("y", pm.Bernoulli("culprit", 0.5), observed=Y),
        lambda: pm.Normal("y", pm.Normal("culprit", 0, pt.exp(pm.Normal("s"))), observed=Y),
        lambda: pm.Normal("y", (a := pm.Normal("culprit")), pt.exp(a), observed=Y),
        lambda: pm.Normal("y", pm.Normal("culprit", 0, (s := pm.HalfNormal("s"))), s, observed=Y),
        lambda: pm.Potential("culprit", pm.Normal("y", pm.Normal("a"), observed=Y).sum()),
    ],
)
def test_other_models_are_refused_with_the_variable_and_a_cure(build):
    with pm.Model() as model:
        build()
    with pytest.raises(bm.ModelError, match=r"'culprit'.*'(nuts|smc)'"):
        fit(model)
