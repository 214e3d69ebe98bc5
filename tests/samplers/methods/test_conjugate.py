"""The conjugacy engine and the four methods on it, against textbook formulas."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import integrate, special, stats

import bayesmodels as bm
from benchmarks import problems, unseen
from tests import hazard_cases

Y = np.array([0.9, 0.2, 1.4, -0.3, 0.7, 2.2])
COINS = np.array([1, 0, 1, 1, 1, 0, 1])


def built(write):
    with pm.Model() as model:
        write()
    return model


def in_pieces():
    p = pm.Beta("p", 1, 1)
    pm.Bernoulli("first", p, observed=COINS[:3])
    pm.Categorical("rest", pt.stack([1 - p, p]), observed=COINS[3:])


@pytest.mark.parametrize(
    "write",
    [
        lambda: pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=COINS),
        lambda: pm.Bernoulli("y", 1 - pm.Uniform("p", 0, 1), observed=1 - COINS),
        lambda: pm.Bernoulli("y", logit_p=pm.math.logit(pm.Kumaraswamy("p", 1, 1)), observed=COINS),
        in_pieces,
    ],
)
def test_a_beta_however_it_is_spelt(write):
    fit = bm.fit(built(write), "exact", random_seed=1)
    assert fit.closed_forms["p"].family == "beta"
    assert fit.closed_forms["p"].parameters == pytest.approx({"a": 6, "b": 3})
    assert fit.evidence.log_z == pytest.approx(special.betaln(6, 3))


PRECISIONS = {
    "gamma": lambda: pm.Gamma("scale", 2, 3),
    "invgamma": lambda: 1 / pm.InverseGamma("scale", 2, 3),
}


def normal_gamma(y, family="gamma"):
    with pm.Model() as model:
        tau = PRECISIONS[family]()
        pm.Normal("y", pm.Normal("mu", 1, tau=0.5 * tau), sigma=tau**-0.5, observed=y)
    return model


@pytest.mark.parametrize("family", PRECISIONS)
def test_normal_gamma_has_student_t_marginals_and_predictions(family):
    fit = bm.fit(normal_gamma(Y, family), "exact", random_seed=1)
    kappa, mean, shape = 6.5, (0.5 + Y.sum()) / 6.5, 5
    rate = 3 + (6 * Y.var() + 0.5 * 6 / 6.5 * (Y.mean() - 1) ** 2) / 2
    assert fit.closed_forms["mu"].parameters == pytest.approx(
        {"df": 10, "loc": mean, "scale": np.sqrt(rate / shape / kappa)}
    )
    assert fit.closed_forms["scale"].family == family
    assert fit.closed_forms["scale"].parameters == pytest.approx(
        {"a": shape, "scale": 1 / rate if family == "gamma" else rate}
    )
    assert fit.evidence.log_z == pytest.approx(stats.multivariate_t.logpdf(Y, np.ones(6), 1.5 * (np.eye(6) + 2), df=4))
    for name, form in fit.closed_forms.items():
        assert stats.kstest(fit.idata.posterior[name].values.ravel(), form.distribution.cdf).pvalue > 1e-3
    predictive = stats.t.logpdf(3.0, 10, mean, np.sqrt(rate / shape * (1 + 1 / kappa)))
    assert fit.log_predictive(normal_gamma(3.0, family)).log_z == pytest.approx(predictive)
    sampled = bm.fit(normal_gamma(Y, family), "gibbs", random_seed=1).log_predictive(normal_gamma(3.0, family))
    assert abs(sampled.log_z - predictive) < 4 * sampled.mcse < 0.2


EXACT = [problems.PROBLEMS["regression_50"], unseen.raw_units] + [
    hazard_cases.CASES[name]
    for name in (
        "dirichlet",
        "zero_sum",
        "random_walk_default_start",
        "vague_gamma",
        "categorical_labels",
        "latent_below_observed",
        "potential_likelihood",
    )
]


@pytest.mark.parametrize("problem", EXACT)
def test_exact_evidence(problem):
    model, log_z = problem()
    assert bm.fit(model, "exact", random_seed=1).evidence.log_z == pytest.approx(log_z, abs=1e-5)


NEARLY = {
    "a t with many degrees of freedom": lambda: pm.StudentT("y", nu=1e7, mu=pm.Normal("x"), observed=Y),
    "a far truncation": lambda: pm.Normal(
        "y", pm.TruncatedNormal("x", 0, 1, lower=-12, default_transform=None), observed=Y
    ),
    "a slight bend": lambda: pm.Normal("y", (x := pm.Normal("x")) + 1e-7 * x**2, observed=Y),
    "a lapse rate": lambda: pm.Bernoulli("y", 1e-6 + (1 - 2e-6) * pm.Beta("x", 2, 2), observed=COINS),
    "a noise floor": lambda: pm.Normal("y", 0, pt.sqrt(pm.InverseGamma("x", 2, 1) + 1e-6), observed=Y),
}


@pytest.mark.parametrize("method", ["exact", "gibbs", "coordinate_ascent", "em"])
@pytest.mark.parametrize("case", NEARLY)
def test_nearly_conjugate_is_refused(case, method):
    with pytest.raises(bm.ModelError, match=r"'x'.*'nuts'"):
        bm.fit(built(NEARLY[case]), method, random_seed=1)


def semi_conjugate(y=Y):
    return built(lambda: pm.Normal("y", pm.Normal("mu", 0, 2), tau=pm.Gamma("tau", 2, 2), observed=y))


def test_exact_refuses_what_is_only_conditionally_conjugate():
    with pytest.raises(bm.ModelError, match=r"'mu', 'tau'.*'gibbs'"):
        bm.fit(semi_conjugate(), "exact", random_seed=1)


def test_two_manufacturers(shared):
    data = pd.read_csv(shared / "data/manufacturers.csv")
    with pm.Model() as model:
        mu, tau = pm.Flat("mu", shape=2), pm.HalfFlat("tau", shape=2)
        pm.Potential("limit", -0.5 * pt.log(tau))
        group = (data.manufacturer == "B").to_numpy(int)
        pm.Normal("lifetime", mu[group], tau=tau[group], observed=data.lifetime)
    fit = bm.fit(model, "exact", draws=100_000, random_seed=1)
    both = fit.closed_forms["mu"].distribution
    assert integrate.quad(lambda m: both.pdf(m)[0] * both.sf(m + 3)[1], -200, 300, points=[42])[0] == pytest.approx(
        0.9501, abs=5e-5
    )
    found = fit.probability(lambda mu: mu[1] - mu[0] > 3)
    assert abs(found - 0.950079) < 4 * found.mcse
    assert fit.evidence is None


def test_coordinate_ascent_reaches_the_textbook_fixed_point():
    fit = bm.fit(semi_conjugate(), "coordinate_ascent", random_seed=1)
    mu, tau = (fit.closed_forms[name].distribution for name in ("mu", "tau"))
    assert 1 / mu.var() == pytest.approx(0.25 + 6 * tau.mean(), rel=1e-3)
    assert mu.mean() == pytest.approx(mu.var() * tau.mean() * Y.sum(), rel=1e-3)
    assert tau.mean() == pytest.approx(5 / (2 + (((Y - mu.mean()) ** 2).sum() + 6 * mu.var()) / 2), rel=1e-3)
    m, t = (fit.idata.posterior[name].values.ravel() for name in ("mu", "tau"))
    joint = (
        stats.norm.logpdf(Y[:, None], m, t**-0.5).sum(0)
        + stats.norm.logpdf(m, 0, 2)
        + stats.gamma.logpdf(t, 2, scale=0.5)
    )
    ratios = joint - mu.logpdf(m) - tau.logpdf(t)
    assert abs(fit.evidence.log_z - ratios.mean()) < 4 * stats.sem(ratios)
    assert fit.evidence.log_z < bm.fit(semi_conjugate(), "grid", random_seed=1).evidence.log_z


def test_coordinate_ascent_is_exact_for_a_single_block():
    model, log_z = hazard_cases.dirichlet()
    assert bm.fit(model, "coordinate_ascent", random_seed=1).evidence.log_z == pytest.approx(log_z)


@pytest.fixture(scope="module")
def mixture():
    y = np.random.default_rng(1).normal(np.repeat([-1.5, 1.5], [25, 15]))
    with pm.Model() as model:
        weights, means, tau = pm.Dirichlet("weights", [2, 2]), pm.Normal("means", [-2, 2], 1), pm.Gamma("tau", 3, 3)
        pm.Normal("y", means[pm.Categorical("label", weights, shape=40)], tau=tau, observed=y)
    with pm.Model() as summed:
        weights, means, tau = pm.Dirichlet("weights", [2, 2]), pm.Normal("means", [-2, 2], 1), pm.Gamma("tau", 3, 3)
        pm.NormalMixture("y", weights, means, tau=tau, observed=y)
    return model, summed


def test_the_free_energy_rises_at_every_step_and_stays_under_the_evidence(mixture):
    fit = bm.fit(mixture[0], "coordinate_ascent", random_seed=1)
    assert len(fit.path) > 5
    assert (np.diff(fit.path.free_energy) > -1e-10).all()
    assert 0 < bm.evidence(mixture[1], random_seed=1).log_z - fit.evidence.log_z < 2


def test_em_climbs_to_the_peak_with_the_labels_summed_out(mixture):
    fit, peak = bm.fit(mixture[0], "em", random_seed=1), bm.fit(mixture[1], "map", random_seed=1)
    assert (np.diff(fit.path.free_energy) > -1e-10).all()
    assert fit.diagnostics["log_joint"] == pytest.approx(peak.diagnostics["log_joint"], abs=1e-5)
    for name in ("weights", "means", "tau"):
        np.testing.assert_allclose(fit.idata.posterior[name][0, 0], peak.idata.posterior[name][0, 0], atol=2e-3)


def test_em_with_continuous_latent_variables():
    y = np.random.default_rng(1).normal(0, 2, 30)
    fit = bm.fit(
        built(lambda: pm.Normal("y", pm.Normal("x", 0, pm.HalfFlat("sd"), shape=30), 1, observed=y)),
        "em",
        random_seed=1,
    )
    assert fit.idata.posterior["sd"][0, 0] == pytest.approx(np.sqrt((y**2).mean() - 1), abs=1e-3)


def test_gibbs_agrees_with_the_summed_model(mixture):
    found, truth = bm.fit(mixture[0], "gibbs", random_seed=1), bm.fit(mixture[1], "smc", random_seed=1).summary()
    errors = (found.summary()["mean"][truth.index] - truth["mean"]) / truth["sd"]
    assert errors.abs().max() < 4 * np.sqrt(1 / found.diagnostics["ess_bulk"] + 1 / 2000)


@pytest.mark.filterwarnings("ignore::bayesmodels.TrustWarning")  # short chains
def test_gibbs_passes_simulation_based_calibration():
    rng, ranks = np.random.default_rng(1), []
    for _ in range(100):
        truth = {"mu": rng.normal(0, 2), "tau": rng.gamma(2, 0.5)}
        y = rng.normal(truth["mu"], truth["tau"] ** -0.5, 4)
        draws = bm.fit(semi_conjugate(y), "gibbs", draws=20, tune=10, random_seed=rng).idata.posterior
        ranks.append([(draws[name].values < value).mean() for name, value in truth.items()])
    assert (stats.kstest(ranks, "uniform").pvalue > 1e-3).all()


def sprinkler():
    cloudy = pm.Bernoulli("cloudy", 0.5)
    on, rain = pm.Bernoulli("on", pt.switch(cloudy, 0.1, 0.5)), pm.Bernoulli("rain", pt.switch(cloudy, 0.8, 0.2))
    pm.Bernoulli("wet", pt.as_tensor([[0, 0.9], [0.9, 0.99]])[on, rain], observed=1)


def test_exact_enumerates_a_network_with_a_loop():
    fit = bm.fit(built(sprinkler), "exact", random_seed=1)
    assert fit.evidence.log_z == pytest.approx(np.log(0.6471))  # Murphy's figures for this network
    assert fit.closed_forms["rain"].parameters["p"][1] == pytest.approx(0.4581 / 0.6471)
    assert fit.probability(lambda on: on == 1) == pytest.approx(0.2781 / 0.6471, abs=4 * 0.5 / 4000**0.5)


def locked_network():
    causes = pm.Bernoulli("causes", 0.3, shape=2)
    either = pm.Bernoulli("either", pt.switch(causes.any(), 1.0, 0.0))
    pm.Bernoulli("symptom", pt.switch(either, 0.8, 0.4), observed=1)
    pm.Normal("y", pm.Normal("mean"), observed=Y)


def rare_label():
    pm.Normal("y", pm.Normal("mean") + pm.Bernoulli("shifted", 1e-4), observed=Y)


@pytest.mark.parametrize("write", [locked_network, rare_label])
def test_exact_refuses_labels_whose_dependence_draws_would_miss(write):
    with pytest.raises(bm.ModelError, match="no proper closed form"):
        bm.fit(built(write), "exact", random_seed=1)


def test_gibbs_doubts_a_label_that_zeros_lock():
    with pytest.warns(bm.TrustWarning, match="cannot change either"):
        bm.fit(built(locked_network), "gibbs", draws=200, tune=20, random_seed=1)


def test_gibbs_trusts_a_held_label_that_other_starts_come_back_to():
    def write():
        first = pm.Bernoulli("first", 0.5)
        pm.Bernoulli("second", pt.switch(first, 1.0, 0.5))
        pm.Normal("y", 10 * first + pm.Normal("mean", 0, 0.1), observed=10 + Y)

    assert not bm.fit(built(write), "gibbs", draws=300, tune=20, random_seed=1).warnings


@pytest.mark.parametrize("method", ["exact", "coordinate_ascent"])
def test_a_table_of_dirichlet_rows_has_a_summary(method):
    counts = np.array([[3, 1, 0], [2, 2, 5]])
    model = built(lambda: pm.Multinomial("y", counts.sum(1), pm.Dirichlet("rows", np.ones((2, 3))), observed=counts))
    table = bm.fit(model, method, random_seed=1).summary()
    np.testing.assert_allclose(table["mean"], np.ravel([stats.dirichlet(row + 1).mean() for row in counts]))
    np.testing.assert_allclose(table["sd"] ** 2, np.ravel([stats.dirichlet(row + 1).var() for row in counts]))


def test_censored_lifetimes_are_conjugate():
    times = np.array([30.0, 150, 80, 150, 12])

    def write():
        pm.Censored("t", pm.Exponential.dist(pm.Gamma("rate", 1, 100)), lower=None, upper=150, observed=times)

    found = bm.fit(built(write), "exact", random_seed=1).closed_forms["rate"].parameters
    assert (found["a"], found["scale"]) == pytest.approx((1 + 3, 1 / (100 + times.sum())))


@pytest.mark.parametrize("method", ["exact", "coordinate_ascent", "expectation_propagation"])
def test_a_mean_of_many_digits_is_conjugate(method):
    light = 299_792_458
    model = built(lambda: pm.Normal("y", pm.Normal("speed", light, 1000), 0.5, observed=light + Y))
    truth = stats.multivariate_normal(cov=0.25 * np.eye(len(Y)) + 1000**2).logpdf(Y)
    assert bm.fit(model, method, random_seed=1).evidence.log_z == pytest.approx(truth, abs=1e-4)
