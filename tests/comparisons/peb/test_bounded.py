"""PEB of one bounded parameter is a nested integral in three dimensions, which a grid can do."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import bayesmodels as bm
from bayesmodels.comparisons.peb import algebra, propagation

run = partial(bm.study, cores=1, progressbar=False, random_seed=1)
GRID = np.linspace(-12, 12, 1201)


def by_quadrature(log_likelihoods, prior, between_sd=None):
    """The group mean's posterior mean and SD, at ``between_sd`` or over all such SDs, and the log evidence.

    ``log_likelihoods`` has a row over GRID for each subject, and ``prior`` maps probabilities to quantiles.
    """
    lower, centre, upper = prior(special.ndtr([-1, 0, 1]))
    scale, step = (upper - lower) / 2, GRID[1] - GRID[0]
    means = centre + scale * np.linspace(-4, 4, 321)

    def log_joint(sd):
        kernel = special.softmax(-(((GRID[:, None] - means) / sd) ** 2) / 2, axis=0)
        each = np.log(np.exp(log_likelihoods) @ kernel + 1e-300)
        return each.sum(axis=0) + stats.norm.logpdf(means, centre, scale) + np.log(means[1] - means[0])

    precisions = np.arange(-8, 12, 0.25)
    sds = np.maximum(scale / 4 / np.sqrt(np.exp(-8) + np.exp(precisions)), step)
    joint = special.logsumexp([log_joint(sd) for sd in sds] + stats.norm.logpdf(precisions, 0, 3)[:, None], axis=0)
    log_z, weights = (
        special.logsumexp(joint) + np.log(0.25),
        special.softmax(log_joint(between_sd) if between_sd else joint),
    )
    mean = weights @ means
    return mean, np.sqrt(weights @ (means - mean) ** 2), log_z


def assert_agrees(group, log_likelihoods, prior):
    mean, sd, log_z = by_quadrature(log_likelihoods, prior, group.between_sd.item())
    h = algebra.hierarchy(group.first_level, group.design, "each", None)
    at_peak, unit = algebra.given(h, algebra.best_log_precisions(h)), h.first_prior
    assert (unit.mean + unit.sd * at_peak.mean).item() == pytest.approx(mean, abs=0.1 * sd)
    assert (unit.sd * at_peak.covariance**0.5).item() == pytest.approx(sd, rel=0.05)
    assert group.evidence.log_z == pytest.approx(log_z, abs=0.3)
    assert group.evidence.kind == "approximation"

    # At other spreads the likelihoods are still taken to be those Gaussians. These are the limits that the docs give.
    mean, sd, _ = by_quadrature(log_likelihoods, prior)
    assert group.effects["mean"].item() == pytest.approx(mean, abs=0.15 * sd)
    assert group.effects["sd"].item() == pytest.approx(sd, rel=0.25)


def coin(heads, a=1, b=1):
    with pm.Model() as model:
        pm.Binomial("heads", 12, pm.Beta("rate", a, b), observed=heads)
    return model


HEADS = dict(enumerate([12, 12, 12, 11, 11, 11, 10, 10, 9, 8, 12, 6, 11, 12, 4, 9]))  # flat on one side at 12


@pytest.mark.parametrize(("a", "b", "method"), [(1, 1, "auto"), (2, 5, "auto"), (1, 1, "laplace")])
def test_a_rate_agrees_with_quadrature(a, b, method):
    group = bm.peb(run({"coin": partial(coin, a=a, b=b)}, HEADS, method=method))
    log_likelihoods = stats.binom.logpmf(np.c_[list(HEADS.values())], 12, special.expit(GRID))
    assert_agrees(group, log_likelihoods, lambda p: special.logit(stats.beta.ppf(p, a, b)))


def decaying(y):
    with pm.Model() as model:
        pm.Normal("y", pm.math.exp(-pm.Normal("log_rate")), 0.8, observed=y)
    return model


def test_skewed_posteriors_agree_with_quadrature_where_their_peaks_do_not(tmp_path):
    rng = np.random.default_rng(2)
    data = dict(enumerate(rng.normal(np.exp(-rng.normal(0, 0.3, 60)), 0.8)))
    study = run([decaying], data, method="laplace")
    log_likelihoods = stats.norm.logpdf(np.c_[list(data.values())], np.exp(-GRID), 0.8)
    assert_agrees(bm.peb(study), log_likelihoods, stats.norm.ppf)

    with pytest.warns(bm.TrustWarning, match="peak, and its mean cannot be found without their models"):
        peaks = bm.peb(bm.load(bm.save(study, tmp_path / "study.nc")))
    mean, sd, _ = by_quadrature(log_likelihoods, stats.norm.ppf)
    assert abs(peaks.effects["mean"].item() - mean) > 2 * sd


def test_a_fits_model_that_was_given_other_data_is_noticed():
    def fitted(y):
        with pm.Model():
            pm.Normal("y", pm.Normal("mean"), observed=pm.Data("data", y))
            return bm.fit(method="laplace", draws=2, random_seed=0)

    fits = [fitted(y) for y in (0.1, 0.5, -0.3)]
    pm.set_data({"data": 4.0}, model=fits[1].model)
    with pytest.warns(bm.TrustWarning, match="changed since the fit"):
        bm.peb(fits)


def test_nothing_is_corrected_where_the_likelihood_is_gaussian():
    """Then the draws and their control agree exactly, whatever becomes of the parameter that is left out."""

    def summed(y):
        with pm.Model() as model:
            w = pm.Normal("w", shape=2)
            pm.Normal("y", w[0] + np.linspace(-1, 2, 6) * w[1], observed=y)
        return model

    closed, again = (bm.peb(run([summed], SAMPLES, method=method), None, "w[0]") for method in ("exact", "laplace"))
    np.testing.assert_allclose(again.effects, closed.effects, atol=1e-3)
    np.testing.assert_allclose(again.subject_means, closed.subject_means, atol=1e-3)
    assert again.evidence.log_z == pytest.approx(closed.evidence.log_z, abs=1e-3)


def test_effects_that_do_not_settle_are_doubted(monkeypatch):
    monkeypatch.setattr(propagation, "MAX_ROUNDS", 1)
    with pytest.warns(bm.TrustWarning, match="too far from Gaussian for the effects to settle"):
        bm.peb(run([coin], HEADS))


def noisy(y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean"), pm.HalfNormal("sigma", 2), observed=y)
    return model


RNG = np.random.default_rng(0)
SAMPLES = {f"s{k}": RNG.normal(RNG.normal(), np.exp(RNG.normal(-0.5, 0.7)), 6) for k in range(14)}


def test_a_scale_agrees_with_quadrature_while_the_mean_keeps_its_own_prior():
    fits = {name: bm.fit(noisy(y), "smc", tolerance=0.05, random_seed=1) for name, y in SAMPLES.items()}
    y, variance = np.array(list(SAMPLES.values())), np.exp(2 * GRID)
    scatter = -6 * y.var(axis=1)[:, None] / variance / 2 - 2.5 * np.log(2 * np.pi * variance) - np.log(6) / 2
    log_likelihoods = scatter + stats.norm.logpdf(y.mean(axis=1)[:, None], 0, np.sqrt(1 + variance / 6))
    assert_agrees(bm.peb(fits, None, "sigma"), log_likelihoods, lambda p: np.log(stats.halfnorm.ppf(p, 0, 2)))


@pytest.mark.slow
def test_a_covariates_effect_has_a_calibrated_error():
    rng, scores = np.random.default_rng(1), []
    dose = np.linspace(-1, 1, 20)
    fits = run([coin], {heads: heads for heads in range(13)}).fits["coin"]
    for _ in range(25):
        heads = rng.binomial(12, special.expit(1.5 + dose + rng.normal(0, 0.7, 20)))
        effects = bm.peb([fits[count] for count in heads], pd.DataFrame({"dose": dose})).effects
        scores += list((effects["mean"] - [1.5, 1]) / effects["sd"])
    assert abs(np.mean(scores)) < 4 / np.sqrt(50)
    assert abs(np.std(scores) - 1) < 4 / np.sqrt(100)


def test_the_ready_made_learner_is_covered_whole(tmp_path):
    trials = bm.models.simulate_bandit(8, 60, random_seed=1)
    study = run({"m": partial(bm.models.rescorla_wagner, sticky=True)}, trials)
    effects, truth = bm.peb(study).effects.loc["mean"], study.subjects
    assert list(effects.index) == ["learning_rate_logodds__", "inverse_temperature_log__", "stickiness"]
    values = (
        special.logit(truth["true_learning_rate"]),
        np.log(truth["true_inverse_temperature"]),
        truth["true_stickiness"],
    )
    assert (np.abs(effects["mean"] - np.mean(values, axis=1)) < 3 * effects["sd"]).all()
    with pytest.raises(bm.ModelError, match=r"cannot cover 'learning_rate_logodds__'.*a file does not hold"):
        bm.peb(bm.load(bm.save(study, tmp_path / "study.nc")))


def nested(y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean", 0, pm.Gamma("width", 9, 9)), observed=y)
    return model


def own_bounds(y):
    with pm.Model() as model:
        pm.Normal("y", pm.Uniform("mean", -5, 5 + y[0] ** 2), observed=y)
    return model


def switched(y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean") + pm.Bernoulli("on", 0.5), observed=y)
    return model


def turned(y):
    with pm.Model() as model:
        pm.Normal("y", pm.math.sin(pm.VonMises("angle", 0, 1)), observed=y)
    return model


def undrawable(y):
    with pm.Model() as model:
        pm.Normal("y", pm.CustomDist("mean", logp=lambda x: pm.logp(pm.Logistic.dist(), x)), observed=y)
    return model


def shares(y):
    with pm.Model() as model:
        pm.Categorical("y", pm.Dirichlet("share", np.full(3, 3)), observed=np.digitize(y, [-1, 1]))
    return model


@pytest.mark.parametrize(
    ("model", "parameters", "message"),
    [
        (nested, None, "'mean': it has a prior that depends on 'width'"),
        (own_bounds, None, "'mean': it has other bounds for subject s1"),
        (switched, None, "discrete 'on'"),
        (turned, None, "'angle': it is an angle"),
        (shares, "share_simplex__[0]", "'share': it has one prior for several elements"),
    ],
)
def test_what_cannot_be_covered_is_refused_by_name(model, parameters, message):
    with pytest.raises(bm.ModelError, match=message):
        bm.peb(run([model], dict(list(SAMPLES.items())[:3]), tolerance=0.05), None, parameters)


def test_a_prior_without_draws_gets_its_width_from_its_density():
    prior = bm.peb(run([undrawable], dict(list(SAMPLES.items())[:3]), tolerance=0.05)).prior
    assert prior.sd.item() == pytest.approx(stats.logistic.ppf(special.ndtr(1)), rel=1e-3)


def test_a_parameter_that_only_a_later_subject_has_is_not_omitted():
    study = run({"m": lambda y: noisy(y) if y[0] else own_bounds(y)}, {"a": np.zeros(3), "b": SAMPLES["s0"]})
    with pytest.raises(bm.ModelError, match="Subject a has no parameter"):
        bm.peb(study)


def test_a_model_or_data_that_changed_since_the_study_is_noticed():
    heads, settings = dict(HEADS), {"a": 1}
    study = run({"coin": lambda count: coin(count, **settings)}, heads)
    settings["a"] = 9
    with pytest.warns(bm.TrustWarning, match="changed since the fit"):
        bm.peb(study)
    heads[3] = 0
    with pytest.raises(bm.ModelError, match="data of subject 3 have changed"):
        bm.peb(study)
