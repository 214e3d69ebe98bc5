"""Populations whose posterior and evidence can be found without the method: by linear algebra, sums and quadrature."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import bayesmodels as bm
from bayesmodels.comparisons.populations.bayes_factors import MAX_SHARPNESS, TowardsNoEffect
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.integration.budget import Budget
from bayesmodels.samplers.integration.integrand import Integrand

fit = partial(bm.population, cores=1, random_seed=1, progressbar=False)
SPREADS = (np.arange(600) + 0.5) / 100  # in units of the prior's scale
SPREAD_MASSES = stats.halfnorm.pdf(SPREADS) / 100


def level(rows, centre=0.0, scale=1.0):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", centre, scale), rows["noise"].to_numpy(), observed=rows["y"].to_numpy())
    return model


def levels(rows):
    with pm.Model() as model:
        x = pm.Normal("x", 0, 1, shape=rows["which"].nunique())[rows["which"].to_numpy()]
        pm.Normal("y", x, rows["noise"].to_numpy(), observed=rows["y"].to_numpy())
    return model


def nothing(rows):
    with pm.Model() as model:
        pm.Normal("y", 0, rows["noise"].to_numpy(), observed=rows["y"].to_numpy())
    return model


def readings(values, noise, seed=0):
    """One noisy reading of each subject's value."""
    noise = np.broadcast_to(noise, np.shape(values))
    y = values + noise * np.random.default_rng(seed).standard_normal(np.shape(values))
    return pd.DataFrame({"subject": range(len(y)), "y": y, "noise": noise})


class Linear:
    """y = design @ coefficients + normal terms, for standard normal coefficients and each of some covariances."""

    def __init__(self, y, design, covariances, masses):
        totals = covariances + design @ design.T
        self.solved = np.linalg.solve(totals, y)
        self.log_terms = -(self.solved @ y + np.linalg.slogdet(2 * np.pi * totals)[1]) / 2 + np.log(masses)
        self.log_z, self.weights = special.logsumexp(self.log_terms), special.softmax(self.log_terms)
        self.design, self.totals = design, totals

    def moments(self, values, variances=0.0):
        mean = self.weights @ values
        return mean, np.sqrt(self.weights @ ((values - mean) ** 2 + variances))

    def coefficient(self, k):
        column = self.design[:, k]
        return self.moments(self.solved @ column, 1 - np.linalg.solve(self.totals, column) @ column)


def one_level(trials, covariates=()):
    covariances = np.eye(len(trials)) * (SPREADS[:, None, None] ** 2 + trials["noise"].to_numpy() ** 2)
    design = np.column_stack([np.ones(len(trials)), *[stats.zscore(trials[name]) / 2 for name in covariates]])
    return Linear(trials["y"].to_numpy(), design, covariances, SPREAD_MASSES)


def assert_evidence(evidence, truth, largest=0.1):
    assert not evidence.warnings
    assert abs(evidence.log_z - truth) < 4 * evidence.mcse < 4 * largest


def assert_row(row, truth):
    """The draws are worth about a thousand, which gives an SD to 2.5%."""
    mean, sd = truth
    assert abs(row["mean"] - mean) < 4 * row["mcse"] + 0.02 * sd < 0.25 * sd
    assert row["sd"] == pytest.approx(sd, rel=0.12)


@pytest.mark.parametrize(
    ("mean", "spread", "noise"),
    [(0.5, 0.7, 0.5), (0.5, 0.0, 0.5), (7.0, 0.5, 0.3), (5.0, 0.0, 2.0), (0.0, 1.5, 0.002)],
    ids=["usual", "no spread", "far from the prior", "far and weak", "sharp"],
)
def test_one_parameter(mean, spread, noise):
    rng = np.random.default_rng(2)
    trials = readings(rng.normal(mean, spread, 30), noise * rng.uniform(0.5, 1.5, 30))
    people, truth = fit(level, trials), one_level(trials)
    assert_evidence(people.evidence, truth.log_z)
    assert_row(people.table.loc["level", "mean", "x"], truth.coefficient(0))
    assert_row(people.table.loc["level", "spread", "x"], truth.moments(SPREADS))
    shrunken = trials["y"].to_numpy() - trials["noise"].to_numpy() ** 2 * (truth.weights @ truth.solved)
    assert (np.abs(people.estimates["mean"] - shrunken) < 0.15 * people.estimates["sd"]).all()


def test_subjects_who_are_either_a_narrow_population_far_away_or_a_wide_one_nearby():
    trials, spreads = readings(np.full(10, 11.0), 0.1), np.geomspace(1e-4, 10, 1000)
    masses = stats.halfnorm.pdf(spreads) * np.gradient(spreads)
    truth = Linear(trials["y"].to_numpy(), np.ones((10, 1)), np.eye(10) * (spreads[:, None, None] ** 2 + 0.01), masses)
    assert 0.05 < truth.weights @ (spreads < 1) < 0.95
    people = fit(level, trials)
    assert_evidence(people.evidence, truth.log_z)
    assert_row(people.table.loc["level", "spread", "x"], truth.moments(spreads))


@pytest.mark.slow
def test_error_bars_match_actual_errors():
    trials, runs = readings(np.random.default_rng(3).normal(0.3, 0.2, 12), 0.6), 24
    truth = one_level(trials)
    found = [fit(level, trials, random_seed=seed) for seed in range(runs)]
    rows = [each.table.loc["level", "spread", "x"] for each in found]
    for z in (
        np.array([(each.evidence.log_z - truth.log_z) / each.evidence.mcse for each in found]),
        np.array([(row["mean"] - truth.moments(SPREADS)[0]) / row["mcse"] for row in rows]),
    ):
        assert abs(z.mean()) < 4 / np.sqrt(runs)
        assert abs(z.std() - 1) < 4 / np.sqrt(2 * runs)


@pytest.mark.slow
def test_a_vector_whose_spreads_are_all_zero():
    """No one set of draws covers such populations, so they get their own."""
    parts = [readings(np.full(20, 0.3 * k), 0.5, seed=k).assign(which=k) for k in range(5)]
    people, truths = fit(levels, pd.concat(parts)), list(map(one_level, parts))
    assert_evidence(people.evidence, sum(truth.log_z for truth in truths))
    for k, truth in enumerate(truths):
        assert_row(people.table.loc["levels", "spread", f"x[{k}]"], truth.moments(SPREADS))


@pytest.mark.parametrize(("slope", "noise"), [(0.0, 0.3), (0.01, 0.3), (0.1, 0.05)])
def test_an_effect_is_per_unit_and_has_its_bayes_factor(slope, noise):
    rng = np.random.default_rng(4)
    age = rng.normal(40, 10, 24)
    trials = readings(slope * (age - 40) + rng.normal(0, noise, 24), noise).assign(age=age)
    people, truth = fit(level, trials, covariates=["age"]), one_level(trials, ["age"])
    row = people.table.loc["level", "age", "x"]
    assert_evidence(people.evidence, truth.log_z)
    assert_row(row, np.divide(truth.coefficient(1), 2 * age.std()))
    error = row["log_bayes_factor"] - (truth.log_z - one_level(trials).log_z)
    assert abs(error) < 4 * row["log_bayes_factor_mcse"] < 1


@pytest.mark.parametrize(("width", "is_sharp"), [(1.0, False), (0.05, True)])
def test_an_effect_with_a_spike_is_not_slid_to_zero(width, is_sharp):
    with pm.Model() as model:
        pm.NormalMixture("effect", [0.5, 0.5], 0, [1, width])
    draws = pm.draw(model["effect"], 4000, random_seed=1)[:, None]
    sharpness = TowardsNoEffect(Integrand(Density(model), Budget(10, False)), draws, 0).sharpness()
    assert (sharpness > MAX_SHARPNESS) if is_sharp else sharpness == pytest.approx(1, abs=4 * (8 / 4000) ** 0.5)


def test_the_priors_follow_the_centre_and_scale_of_a_transformed_prior():
    def rate(rows):
        with pm.Model() as model:
            log_odds = pm.math.logit(pm.Beta("rate", 2, 5))
            pm.Normal("y", log_odds, rows["noise"].to_numpy(), observed=rows["y"].to_numpy())
        return model

    lower, centre, upper = special.logit(stats.beta.ppf(special.ndtr([-1, 0, 1]), 2, 5))
    scale, trials = (upper - lower) / 2, readings(np.random.default_rng(5).normal(2, 0.5, 20), 0.3)
    people = fit(rate, trials)
    truth = one_level(trials.assign(y=(trials["y"] - centre) / scale, noise=0.3 / scale))
    assert_evidence(people.evidence, truth.log_z - 20 * np.log(scale))
    mean, sd = truth.coefficient(0)
    assert_row(people.table.loc["rate", "mean", "rate"], (centre + scale * mean, scale * sd))
    median = people.own_scale.loc["rate", "median", "rate"]
    assert median["mean"] == pytest.approx(special.expit(centre + scale * mean), abs=0.25 * median["sd"])


def by_assignment(trials, log_evidence):
    """The log joint of each way to sort the subjects in two, with the frequencies integrated out."""
    ways = np.array(list(product([False, True], repeat=len(trials))))
    log_priors = special.betaln(1 + ways.sum(1), 1 + (~ways).sum(1))
    return ways, log_priors, np.array([log_evidence(trials, way) for way in ways])


def test_rival_models_one_of_which_has_no_parameter():
    def log_evidence(trials, way):
        rest = stats.norm.logpdf(trials["y"][~way], 0, 0.4).sum()
        return rest + (one_level(trials[way]).log_z if way.any() else 0)

    trials = readings(np.array([0, 0, 0, 1.2, 1.5, 1.0, 1.9, 1.4]), 0.4)
    ways, log_priors, log_z = by_assignment(trials, log_evidence)
    people, weights = fit([level, nothing], trials), special.softmax(log_priors + log_z)
    whole, counts, selection = special.logsumexp(log_priors + log_z), ways.sum(1), people.selection
    assert_evidence(people.evidence, whole)
    row = selection.table.loc["level"]
    assert abs(row["frequency"] - weights @ (counts + 1) / 10) < 4 * row["frequency_mcse"] < 0.03
    assert abs(row["exceedance"] - weights @ stats.beta.sf(0.5, 1 + counts, 9 - counts)) < 4 * row["exceedance_mcse"]
    risk = special.expit(special.logsumexp(log_z) - 8 * np.log(2) - whole)
    assert abs(selection.omnibus_risk - risk) < 4 * selection.omnibus_risk_mcse < 0.04
    np.testing.assert_allclose(selection.attributions["level"], weights @ ways, atol=0.04)

    # A new subject's posterior is the one that a refit would give them.
    new = pd.DataFrame({"subject": ["new"], "y": [0.7], "noise": [0.4]})
    ways, log_priors, log_z = by_assignment(pd.concat([trials, new], ignore_index=True), log_evidence)
    truth = special.softmax(log_priors + log_z) @ ways[:, -1]
    assert people.diagnose(new, random_seed=1).table.loc["new", "level"] == pytest.approx(truth, abs=0.03)


@pytest.mark.slow
def test_the_evidence_for_the_number_of_subgroups():
    def log_evidence(trials, way):
        covariances = np.eye(len(way)) * (SPREADS[:, None, None] ** 2 + 0.2**2)
        return Linear(trials["y"].to_numpy(), np.column_stack([way, ~way]) * 1.0, covariances, SPREAD_MASSES).log_z

    trials = readings(np.array([-1, -1, -1, 1, 1, 1, 1, 1.0]), 0.2)
    people = fit(level, trials, subgroups=2)
    truths = one_level(trials).log_z, special.logsumexp(np.add(*by_assignment(trials, log_evidence)[1:]))
    assert (np.abs(people.subgroups["log_z"] - list(truths)) < 4 * people.subgroups["mcse"]).all()
    assert people.evidence.log_z == people.subgroups.loc[2, "log_z"]
    assert (people.selection.attributions["subgroup 2"] > 0.5).tolist() == [False] * 3 + [True] * 5
    new = pd.DataFrame({"subject": [1, 2], "y": [-1.0, 1.0], "noise": 0.2})
    assert (np.diag(people.diagnose(new, random_seed=1).table) > 0.9).all()


def test_sessions_of_which_some_are_missed():
    rng = np.random.default_rng(6)
    subject, drug = np.repeat(range(14), 2), np.tile([0, 1], 14)
    values = rng.normal(0, 0.8, 14)[subject] + rng.normal(0, 0.4, 28) + 0.5 * drug
    trials = readings(values, 0.3).assign(subject=subject, visit=drug + 1, drug=drug).drop([0, 7])
    spreads, shares = (x.ravel() for x in np.meshgrid(SPREADS[2:300:5], (np.arange(100) + 0.5) / 100))
    is_same, identity = np.equal.outer(*[trials["subject"].to_numpy()] * 2), np.eye(26)
    patterns = shares[:, None, None] * (is_same - identity) + identity
    design = np.column_stack([np.ones(26), stats.zscore(trials["drug"]) / 2])
    covariances = spreads[:, None, None] ** 2 * patterns + 0.09 * identity
    truth = Linear(trials["y"].to_numpy(), design, covariances, stats.halfnorm.pdf(spreads) * 0.05 / 100)
    people = fit(level, trials.sample(frac=1, random_state=0), sessions="visit", covariates=["drug"])
    assert_evidence(people.evidence, truth.log_z)
    assert_row(people.table.loc["level", "reliability", "x"], truth.moments(shares))
    assert_row(people.table.loc["level", "drug", "x"], np.divide(truth.coefficient(1), 2 * trials["drug"].std(ddof=0)))
    shrunken = trials["y"].to_numpy() - 0.09 * (truth.weights @ truth.solved)
    found = people.estimates.sort_values(["subject", "session"])
    assert (np.abs(found["mean"] - shrunken) < 0.15 * found["sd"]).all()


def test_a_correlation():
    values = np.random.default_rng(7).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 12)
    trials = pd.concat([readings(values[:, k], 0.3, seed=k).assign(which=k) for k in range(2)])
    cube = stats.qmc.Sobol(3, rng=0).random(2**13)
    sds, correlations = stats.halfnorm.ppf(cube[:, :2]), 2 * stats.beta.ppf(cube[:, 2], 2, 2) - 1
    pairs = sds[:, :, None] * sds[:, None] * (np.eye(2) + correlations[:, None, None] * (1 - np.eye(2)))
    design = np.kron(np.eye(2), np.ones((12, 1)))
    truth = Linear(trials["y"].to_numpy(), design, np.kron(pairs, np.eye(12)) + 0.09 * np.eye(24), 2.0**-13)
    people = fit(levels, trials, correlations=True)
    assert_evidence(people.evidence, truth.log_z)
    assert_row(people.table.loc["levels", "correlation", "x[0], x[1]"], truth.moments(correlations))


def test_variables_that_keep_their_own_priors():
    """An offset with no population adds to the noise, and a discrete sign is summed out."""

    def offset(rows):
        with pm.Model() as model:
            x = pm.Normal("x", 0, 1)
            pm.Normal("y", pm.Normal("own", x, 0.4), 0.3, observed=rows["y"].to_numpy())
            pm.Bernoulli("guess", 0.2 + 0.5 * pm.Bernoulli("lucky", 0.4), observed=1)
        return model

    trials = readings(np.random.default_rng(8).normal(1, 0.8, 12), 0.5)
    people, truth = fit(offset, trials, parameters="x"), one_level(trials)
    assert_evidence(people.evidence, truth.log_z + 12 * np.log(0.4))
    assert_row(people.table.loc["offset", "spread", "x"], truth.moments(SPREADS))
    with pytest.raises(bm.ModelError, match="'own' depends on 'x'"):
        fit(offset, trials)


@pytest.mark.parametrize(("mean", "spread"), [(0.0, 1.0), (1.2, 0.1)], ids=["of each subject", "of the population too"])
def test_two_modes(mean, spread):
    def square(rows):
        with pm.Model() as model:
            pm.Normal("y", pm.math.abs(pm.Normal("x", 0.5, 1)), 0.05, observed=rows["y"].to_numpy())
        return model

    trials = readings(np.abs(np.random.default_rng(9).normal(mean, spread, 20)) + 0.4, 0.05)
    means, y = np.linspace(-4, 4, 801)[:, None, None], trials["y"].to_numpy()
    sds = np.hypot(SPREADS, 0.05)[:, None]
    log_likelihood = np.logaddexp(stats.norm.logpdf(y, means, sds), stats.norm.logpdf(-y, means, sds)).sum(2)
    truth = special.logsumexp(log_likelihood, b=stats.norm.pdf(means[..., 0], 0.5) * 0.01 * SPREAD_MASSES)
    assert_evidence(fit(square, trials).evidence, truth)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_light_mode_far_out_in_the_prior(seed):
    def square(rows):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("x", 1, 1) ** 2, 0.3, observed=rows["y"].to_numpy())
        return model

    # The two modes mirror each other, so only the prior of the mean sets their odds.
    values = np.random.default_rng(1).normal(2, 0.2, 40)
    means = fit(square, readings(values**2, 0.3), random_seed=seed).idata.posterior["mean"].to_numpy()
    share = special.expit(-2 * values.mean())
    assert abs((means < 0).mean() - share) < 4 * np.sqrt(share / means.size)


def wave(rows):
    with pm.Model() as model:
        phases = pm.Normal("frequency", 6, 3) * rows["time"].to_numpy()
        pm.Normal("y", pm.Normal("height", 0, 1) * pm.math.sin(phases), 0.5, observed=rows["y"].to_numpy())
    return model


def waves(subjects, longest):
    """Trials, and their evidence if the heights keep their own prior."""
    rng, step = np.random.default_rng(10), 0.1 / longest
    times, grid = rng.uniform(0, longest, (subjects, 30)), np.arange(-15, 25, step)
    y = np.sin(rng.normal(7, 1.5, (subjects, 1)) * times) + rng.normal(0, 0.5, times.shape)
    means, spreads = (x.reshape(-1, 1) for x in np.meshgrid(np.arange(-3, 15, 0.1), 3 * SPREADS[2:400:5]))
    log_terms = (stats.norm.logpdf(means, 6, 3) + stats.halfnorm.logpdf(spreads / 3) + np.log(0.1 * 0.05))[:, 0]
    for own_times, own in zip(times, y, strict=True):
        shapes = np.sin(np.outer(grid, own_times))
        precisions = 1 + 4 * (shapes**2).sum(1)
        gains = (4 * shapes @ own) ** 2 / precisions / 2 - np.log(precisions) / 2
        kept = gains > gains.max() - 14
        log_terms += special.logsumexp(gains[kept] + stats.norm.logpdf(grid[kept], means, spreads), 1, step)
    trials = pd.DataFrame({"subject": np.repeat(range(subjects), 30), "time": times.ravel(), "y": y.ravel()})
    return trials, special.logsumexp(log_terms) + stats.norm.logpdf(y, 0, 0.5).sum()


@pytest.mark.slow
def test_narrow_peaks_among_many_low_ones():
    trials, truth = waves(4, 600)
    assert_evidence(fit(wave, trials, parameters="frequency").evidence, truth)


@pytest.mark.slow
def test_a_population_that_the_user_writes():
    def coin(rows):
        with pm.Model() as model:
            pm.Binomial("heads", 20, pm.Beta("rate", 1, 1), observed=rows["heads"].to_numpy())
        return model

    def beta(subjects):
        with pm.Model() as model:
            mean, size = pm.Beta("mean", 2, 2), pm.LogNormal("size", 2, 0.7)
            pm.Beta("rate", mean * size, (1 - mean) * size, shape=len(subjects))
        return model

    trials = pd.DataFrame({"subject": range(12), "heads": [3, 9, 14, 17, 12, 8, 15, 11, 19, 6, 13, 16]})
    cube = stats.qmc.Sobol(2, rng=0).random(2**14)
    means, sizes = stats.beta.ppf(cube[:, :1], 2, 2), stats.lognorm.ppf(cube[:, 1:], 0.7, scale=np.exp(2))
    log_terms = stats.betabinom.logpmf(trials["heads"].to_numpy(), 20, means * sizes, (1 - means) * sizes).sum(1)
    people, weights = fit(coin, trials, prior=beta), special.softmax(log_terms)
    assert_evidence(people.evidence, special.logsumexp(log_terms) - 14 * np.log(2))
    mean = weights @ means[:, 0]
    assert_row(people.table.loc["coin", "population", "mean"], (mean, np.sqrt(weights @ (means[:, 0] - mean) ** 2)))
    shrunken = weights @ ((means * sizes + trials["heads"].to_numpy()) / (sizes + 20))
    assert (np.abs(people.estimates["mean"] - shrunken) < 0.15 * people.estimates["sd"]).all()


def test_models_with_no_parameters_at_all():
    def shifted(rows):
        return nothing(rows.assign(y=rows["y"] - 1))

    trials = readings(np.array([0, 0, 1, 1, 1, 1.0]), 0.7)
    alone = fit(nothing, trials)
    assert alone.evidence.log_z == pytest.approx(stats.norm.logpdf(trials["y"], 0, 0.7).sum())
    study = bm.study([nothing, shifted], trials, cores=1, same_data=False)
    assert_evidence(fit(study, same_data=False).evidence, bm.group_bms(study, "exact").evidence.log_z)
