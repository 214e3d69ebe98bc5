"""Evidences against closed forms and quadrature, and their error bars against their actual errors."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import bayesmodels as bm
from bayesmodels.samplers.base.meter import Meter
from bayesmodels.samplers.integration.bridge import solve_bridge
from benchmarks import calibration, problems, unseen

QUADRATURE = 1e-4  # the accuracy of the exact values themselves
QUICK = [
    "beta_binomial",
    "regression_10",
    "eight_schools",
    "eight_schools_centred",
    "many_groups",
    "poisson_gamma",
    "bananas",
    "heavy_tails",
    "two_modes",
    "learner",
]


def assert_right(found, exact, within=0.01):
    assert abs(found.log_z - exact) < 4 * found.mcse + QUADRATURE
    assert found.mcse <= within
    assert not found.warnings


@pytest.mark.parametrize("name", QUICK)
def test_auto_reaches_its_tolerance(name):
    model, exact = problems.PROBLEMS[name]()
    assert_right(bm.evidence(model, random_seed=1), exact, within=0.002)


@pytest.mark.parametrize("name", ["frequency", "signs", "labels", "raw_units"])
def test_many_modes_and_raw_units(name):
    model, exact = unseen.PROBLEMS[name]()
    assert_right(bm.evidence(model, tolerance=0.01, random_seed=1), exact)


@pytest.mark.parametrize("options", [{"method": "bridge"}, {"method": "smc"}, {"method": "smc", "start": "prior"}])
@pytest.mark.parametrize("name", ["eight_schools_centred", "two_modes", "bananas"])
def test_each_estimator(name, options):
    model, exact = problems.PROBLEMS[name]()
    found = bm.evidence(model, tolerance=0.02, random_seed=2, **options)
    assert found.method == options["method"]
    assert_right(found, exact, within=0.02)


@pytest.mark.parametrize(
    ("options", "runs"),
    [({"method": "importance"}, 100), ({"method": "bridge"}, 40), ({"method": "smc", "start": "prior"}, 40)],
)
def test_error_bars_match_actual_errors(options, runs):
    model, exact = problems.regression(8, 2)
    found = [bm.evidence(model, tolerance=0.05, budget=3, random_seed=seed, **options) for seed in range(runs)]
    z = np.array([(each.log_z - exact) / each.mcse for each in found])
    assert abs(z.mean()) < 4 / np.sqrt(runs)
    assert abs(z.std() - 1) < 4 / np.sqrt(2 * runs)


def test_the_bridge_counts_mass_that_its_proposal_misses():
    """The proposal covers one of two equal modes, so plain importance sampling is short by log 2."""
    rng = np.random.default_rng(1)
    at_posterior = rng.normal(size=(32, 100)) + 40 * rng.integers(2, size=(32, 100))

    def log_ratio(x):
        return np.logaddexp(stats.norm.logpdf(x), stats.norm.logpdf(x, 40)) - np.log(2) - stats.norm.logpdf(x, 0, 1.2)

    solved = solve_bridge(log_ratio(at_posterior), log_ratio(rng.normal(0, 1.2, (16, 500))))
    assert abs(solved.log_z) < 4 * solved.mcse < 0.1


def test_model_probabilities_are_calibrated():
    truth, log_factor = calibration.simulate(250)
    assert np.abs(calibration.z_scores(truth, log_factor)).max() < 3.5
    assert np.abs(calibration.z_scores(truth, log_factor + 1)).max() > 3.5  # a lost constant would show


def test_a_bridge_on_draws_from_one_mode_finds_the_other():
    model, exact = problems.two_modes()
    draws = bm.fit(model, "smc", random_seed=1).idata.copy()
    draws.posterior["mu"].values[:] = np.sort(draws.posterior["mu"].values, axis=-1)
    assert_right(bm.evidence(model, "bridge", idata=draws, random_seed=1), exact)


def test_a_bridge_on_the_draws_of_pymc():
    model, exact = problems.eight_schools(centred=False)
    idata = pm.sample(500, model=model, chains=2, cores=1, random_seed=1, progressbar=False)
    assert_right(bm.evidence(model, "bridge", idata=idata, random_seed=1), exact)


def normal_mean(y, prior_sd=1.0, name="mu"):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal(name, 0, prior_sd), 1, observed=y)
    return model


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"y": [5.0, 6.0]}, "other data for 'y'"),
        ({"prior_sd": 0.2}, "do not follow"),
        ({"name": "mean"}, "lack the free variable 'mu'"),
    ],
)
def test_draws_of_another_model_are_refused(other, message):
    idata = bm.fit(normal_mean(**{"y": [2.0, 3.0]} | other), "laplace", random_seed=1).idata
    with pytest.raises(bm.ModelError, match=message):
        bm.evidence(normal_mean([2.0, 3.0]), "bridge", idata=idata, random_seed=1)


def test_an_unmet_tolerance_is_reported_and_stays_in_the_result():
    model, exact = problems.poisson_gamma()
    with pytest.warns(bm.TrustWarning, match="budget ran out"):
        found = bm.evidence(model, tolerance=1e-6, budget=0.5, random_seed=1)
    assert "budget ran out" in repr(found)
    assert abs(found.log_z - exact) < 4 * found.mcse


@pytest.mark.filterwarnings("ignore::bayesmodels.TrustWarning")
@pytest.mark.parametrize("options", [{}, {"method": "smc", "start": "prior"}])
def test_too_small_a_budget_never_gives_a_small_error_on_a_wrong_value(options, monkeypatch):
    monkeypatch.setattr(Meter, "seconds", 0.0)  # or a slower machine's clock would refuse these runs
    for model, exact in (unseen.frequency(600), problems.regression(100, 30)):
        found = bm.evidence(model, budget=0.3, random_seed=1, **options)
        assert found.warnings or abs(found.log_z - exact) < 4 * found.mcse


def test_importance_sampling_refuses_what_it_cannot_vouch_for():
    with pytest.raises(bm.ModelError, match="cannot vouch"):
        bm.evidence(unseen.frequency()[0], "importance", random_seed=1)


def test_a_heavy_tail_does_not_fool_importance_sampling():
    x, g = np.linspace(-1, 1, 10), np.linspace(-np.pi / 2, np.pi / 2, 20_001)[1:-1]
    with pm.Model() as separated:
        pm.Bernoulli("y", logit_p=pm.Cauchy("slope", 0, 2.5) * x, observed=x > 0)
    exact = problems.log_integral(special.log_expit(2.5 * np.tan(g)[:, None] * np.abs(x)).sum(1) - np.log(np.pi), g)
    for seed in range(10):
        assert_right(bm.evidence(separated, random_seed=seed), exact)


def test_one_seed_gives_one_result():
    model = problems.bananas()[0]
    assert bm.evidence(model, random_seed=3) == bm.evidence(model, random_seed=3) != bm.evidence(model, random_seed=4)


def test_a_label_for_each_observation_is_summed_out():
    y = np.random.default_rng(1).normal(np.tile([0, 3], 20))
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("shift", 2, 1) * pm.Bernoulli("label", 0.4, shape=40), observed=y)
    g = np.linspace(-4, 8, 2000)
    each = np.logaddexp(np.log(0.6) + stats.norm.logpdf(y), np.log(0.4) + stats.norm.logpdf(y, g[:, None]))
    exact = problems.log_integral(each.sum(1) + stats.norm.logpdf(g, 2), g)
    for method in ("auto", "bridge"):
        assert_right(bm.evidence(model, method, random_seed=1), exact)


def test_a_change_point_is_summed_out_and_drawn():
    counts = np.random.default_rng(2).poisson(np.repeat([4, 1.5], [14, 16]))
    with pm.Model() as model:
        change, rates = pm.DiscreteUniform("change", 0, 29), pm.Gamma("rates", 2, 1, shape=2)
        pm.Poisson("counts", pt.switch(np.arange(30) < change, rates[0], rates[1]), observed=counts)
    parts = [np.split(counts, [t]) for t in range(30)]
    each = [sum(special.gammaln(2 + k.sum()) - (2 + k.sum()) * np.log(1 + len(k)) for k in pair) for pair in parts]
    assert_right(
        bm.evidence(model, random_seed=1),
        special.logsumexp(each) - np.log(30) - special.gammaln(counts + 1).sum(),
    )
    draws, p = (
        bm.fit(model, "smc", random_seed=1).idata.posterior["change"].values.ravel(),
        special.softmax(each),
    )
    assert abs((draws == p.argmax()).mean() - p.max()) < 4 * np.sqrt(2 * p.max() / len(draws))


def test_information_criteria():
    y = np.random.default_rng(1).normal(size=20)
    best = stats.norm.logpdf(y, y.mean()).sum()
    bic, aic = (bm.evidence(normal_mean(y), method, random_seed=1) for method in ("bic", "aic"))
    assert (bic.log_z, aic.log_z) == pytest.approx((best - np.log(20) / 2, best - 1))
    assert bic.kind == aic.kind == "approximation"


@pytest.mark.parametrize(("column", "exact"), [("density", -310.12829), ("adjusted_density", -301.70460)])
def test_radiata_pine(shared, column, exact):
    data = pd.read_csv(shared / "data/radiata_pine.csv")
    with pm.Model() as model:
        tau = pm.Gamma("tau", 3, 2 * 300**2)
        alpha, beta = pm.Normal("alpha", 3000, tau=0.06 * tau), pm.Normal("beta", 185, tau=6 * tau)
        pm.Normal("y", alpha + beta * (data[column] - data[column].mean()).values, tau=tau, observed=data.strength)
    assert_right(bm.evidence(model, random_seed=1), exact, within=0.002)


@pytest.mark.parametrize(
    ("tau", "count", "exact"),
    [(0.01, 4, -257.2326), (0.01, 5, -259.8576), (1, 4, -247.3036), (1, 5, -247.5627)],
)
def test_pima(shared, tau, count, exact):
    data = pd.read_csv(shared / "data/pima.csv")
    x = data[["npreg", "glu", "bmi", "ped", "age"][:count]]
    x = np.column_stack([np.ones(len(x)), (x - x.mean()) / x.std()])
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("beta", 0, tau=tau, shape=count + 1), observed=data.diabetes)
    assert_right(bm.evidence(model, random_seed=1), exact, within=0.002)


def test_a_bridge_remembers_a_tail_that_an_earlier_proposal_found():
    """Neither the new proposal nor its chains reach a far 2% of the mass, which a wider proposal had drawn."""
    rng = np.random.default_rng(1)

    def log_joint(x):
        return np.logaddexp(np.log(0.98) + stats.norm.logpdf(x), np.log(0.02) + stats.norm.logpdf(x, 12))

    def log_ratio(x, sd=1.1):
        return log_joint(x) - stats.norm.logpdf(x, 0, sd)

    sides, wide = (log_ratio(rng.normal(0, sd, (32, 2000))) for sd in (1, 1.1)), rng.normal(0, 8, 10_000)
    sides, earlier = [*sides], [(log_ratio(wide), log_ratio(wide, 8) - np.log(len(wide)))]
    forgetful, solved = solve_bridge(*sides), solve_bridge(*sides, earlier=earlier)
    assert 4 * forgetful.mcse < abs(solved.log_z) < 2 * solved.mcse < 0.06
