"""Hierarchical models, whose effects are integrated out, against quadrature."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import bayesmodels as bm
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.integration.effects import nesting
from bayesmodels.samplers.recognition.effects import find_effects
from benchmarks import problems, unseen

NODES, NODE_WEIGHTS = special.roots_hermitenorm(80)


def assert_right(found, exact, effects, within=0.002):
    assert found.diagnostics["effects"] == effects
    assert abs(found.log_z - exact) < 4 * found.mcse + 1e-4
    assert found.mcse <= within
    assert not found.warnings


def hierarchy(groups, centred):
    mean, spread = pm.Normal("mean"), pm.HalfNormal("spread")
    return pm.Normal("own", mean, spread, shape=groups) if centred else mean + spread * pm.Normal("z", shape=groups)


def by_quadrature(log_likelihoods):
    """The evidence under ``hierarchy``, and the spread's posterior mean. The function maps values to groups' logs."""
    grid = np.linspace(-25, 25, 5001)
    likelihoods = np.exp(log_likelihoods(grid))
    means, spreads = np.linspace(-4, 4, 161), (np.arange(160) + 0.5) / 40
    own = means[:, None, None] + spreads[:, None] * NODES
    log_joint = sum(np.log(np.interp(own, grid, each) @ NODE_WEIGHTS / NODE_WEIGHTS.sum()) for each in likelihoods)
    log_joint += stats.norm.logpdf(means)[:, None] + stats.halfnorm.logpdf(spreads)
    return special.logsumexp(log_joint) - np.log(20 * 40), special.softmax(log_joint).sum(0) @ spreads


def rare_events(centred, groups=30):
    """Few trials, and often no event: there Laplace's approximation is biased."""
    rng = np.random.default_rng(1)
    events = rng.binomial(4, special.expit(rng.normal(-1, 1.5, groups)))
    with pm.Model() as model:
        pm.Binomial("events", 4, logit_p=hierarchy(groups, centred), observed=events)
    return model, *by_quadrature(lambda x: stats.binom.logpmf(events[:, None], 4, special.expit(x)))


@pytest.mark.parametrize("centred", [True, False])
def test_groups_are_weighted_one_by_one(centred):
    model, exact, _ = rare_events(centred)
    assert_right(bm.evidence(model, random_seed=1), exact, effects=30)


@pytest.mark.slow
def test_the_error_bars_of_weighted_effects_match_their_errors():
    (model, exact, _), runs = rare_events(centred=False, groups=12), 24
    found = [bm.evidence(model, tolerance=0.02, random_seed=seed) for seed in range(runs)]
    z = np.array([(each.log_z - exact) / each.mcse for each in found])
    assert abs(z.mean()) < 4 / np.sqrt(runs)
    assert abs(z.std() - 1) < 4 / np.sqrt(2 * runs)


@pytest.mark.parametrize(
    ("problem", "effects"), [(problems.many_groups, 101), (unseen.state_space, 80), (unseen.gaussian_process, 25)]
)
def test_gaussian_effects_and_fields(problem, effects):
    model, exact = problem()
    assert_right(bm.evidence(model, random_seed=1), exact, effects)


def learners(centred, subjects=40, trials=100):
    """A scan across subjects, each with a learning rate of their own."""
    rng = np.random.default_rng(2)
    outcomes = (rng.random((trials, subjects)) < 0.2 + 0.6 * (np.arange(trials)[:, None] // 10 % 2)).astype(float)

    def beliefs(logits, outcomes):
        found = [np.full(np.broadcast(logits, outcomes[0]).shape, 0.5)]
        for outcome in outcomes[:-1]:
            found.append(found[-1] + special.expit(logits) * (outcome - found[-1]))
        return np.array(found)

    choices = rng.random((trials, subjects)) < special.expit(6 * beliefs(rng.normal(-1, 1, subjects), outcomes) - 3)
    with pm.Model() as model:
        rate, start = pt.sigmoid(hierarchy(subjects, centred)), pt.full(subjects, 0.5, "float64")
        later = pytensor.scan(lambda o, q, a: q + a * (o - q), [outcomes[:-1]], [start], [rate], return_updates=False)
        pm.Bernoulli("choice", logit_p=6 * pt.concatenate([start[None], later]) - 3, observed=choices)
    signs = 2 * choices[..., None] - 1
    return model, *by_quadrature(lambda x: special.log_expit(signs * (6 * beliefs(x, outcomes[..., None]) - 3)).sum(0))


@pytest.mark.parametrize("centred", [True, False])
def test_one_set_of_draws_serves_every_population(centred, monkeypatch):
    model, exact, spread = learners(centred)
    plates, by_plate = [], nesting._by_plate
    monkeypatch.setattr(nesting, "_by_plate", lambda *arguments: plates.append(by_plate(*arguments)) or plates[-1])
    monkeypatch.setattr(nesting, "HEAVY_SUBJECT", 0)
    fit = bm.study({"model": lambda _: model}, {"all": 0}, tolerance=0.01, cores=1, random_seed=1).fits["model"]["all"]
    assert len(plates) == 1
    assert_right(fit.evidence, exact, effects=40, within=0.015)
    found = fit.table.loc["spread"]
    assert abs(found["mean"] - spread) < 4 * found["sd"] / np.sqrt(min(fit.evidence.diagnostics["ess"], 1000) / 2)


def test_populations_beyond_the_draws_are_unknown_only_if_they_could_matter(monkeypatch):
    """A refitted proposal makes a few draws as broad as the prior. They must not cost the run its estimate."""
    (model, exact, _), seen, finished = learners(centred=False), [], nesting._finished

    def watched(sampler, *arguments):
        population, peak = sampler.target, sampler.first.centre[None]
        seen.append(population.terms(peak + np.array([[8, -1], [-8, -1]])).log_joint - exact)
        with monkeypatch.context() as patch:
            patch.setattr("bayesmodels.samplers.integration.effects.population.MIN_EFFECTIVE", np.inf)
            seen.append(population.terms(peak).log_joint)
        return finished(sampler, *arguments)

    monkeypatch.setattr(nesting, "_finished", watched)
    monkeypatch.setattr(nesting, "HEAVY_SUBJECT", 0)
    assert_right(bm.evidence(model, tolerance=0.02, random_seed=1), exact, effects=40, within=0.03)
    remote, at_the_peak = seen
    assert (remote < -25).all()
    assert np.isnan(at_the_peak).all()


def test_subjects_who_share_a_step_of_the_scan_are_not_independent():
    def groups(step):
        with pm.Model() as model:
            states = pytensor.scan(step, None, [pm.Normal("start", shape=15)], n_steps=3, return_updates=False)
            pm.Poisson("y", pm.HalfNormal("scale") * pt.exp(states[-1]), observed=np.ones(15))
        return find_effects(Density(model)).groups.max() + 1

    assert groups(lambda x: x / 2) == 15
    assert groups(lambda x: (x + x[::-1]) / 2) == 8
    assert groups(lambda x: (x + pt.roll(x, 1)) / 2) == 1


def test_groups_with_two_peaks_are_not_taken_for_one():
    y = np.random.default_rng(1).normal(4, 0.5, 3)
    with pm.Model() as model:
        effects = pm.Normal("effects", 0, pm.HalfNormal("spread", 2), shape=12)
        pm.Normal("y", effects[:3] ** 2, 0.5, observed=y)
    x, spreads = np.linspace(-5, 5, 2001), np.linspace(0.05, 14, 1000)
    each = stats.norm.pdf(y[:, None], x**2, 0.5) @ stats.norm.pdf(x[:, None], 0, spreads) * (x[1] - x[0])
    exact = problems.log_integral(np.log(each).sum(0) + stats.halfnorm.logpdf(spreads, scale=2), spreads)
    found = bm.evidence(model, tolerance=0.02, random_seed=1)
    assert abs(found.log_z - exact) < 4 * found.mcse < 0.1


def test_a_spread_that_may_be_next_to_zero_keeps_its_plateau(monkeypatch):
    monkeypatch.setattr(nesting, "HEAVY_SUBJECT", 0)
    events = np.random.default_rng(3).binomial(200, special.expit(0.2 * stats.norm.ppf((np.arange(24) + 0.5) / 24)))
    with pm.Model() as model:
        pm.Binomial(
            "events", 200, logit_p=pm.Normal("own", 0, pm.LogNormal("spread", -3, 2.5), shape=24), observed=events
        )
    u = np.linspace(-16, 0.5, 400)
    each = stats.binom.pmf(events[:, None, None], 200, special.expit(np.exp(u)[:, None] * NODES)) @ NODE_WEIGHTS
    exact = problems.log_integral(np.log(each / NODE_WEIGHTS.sum()).sum(0) + stats.norm.logpdf(u, -3, 2.5), u)
    assert_right(bm.evidence(model, tolerance=0.005, random_seed=1), exact, effects=24, within=0.005)
