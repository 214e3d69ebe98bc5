"""The ready-made models recover the parameters that made their data, and agree with answers found independently."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, signal, special, stats

import bayesmodels as bm
from bayesmodels.comparisons.studies.trials import Trials

models = bm.models


def assert_recovers(fit, **truths):
    for name, truth in truths.items():
        draws = fit.idata.posterior[name].values
        assert np.abs((draws.mean((0, 1)) - truth) / draws.std((0, 1))).max() < 4, name


def test_conjugate_pairs():
    rng = np.random.default_rng(1)
    exact = partial(bm.fit, method="exact", random_seed=1)
    assert_recovers(exact(models.beta_binomial(rng.binomial(20, 0.3, 50), 20)), rate=0.3)
    assert_recovers(exact(models.gamma_poisson(rng.poisson(4 * np.arange(1, 30)), np.arange(1, 30))), intensity=4)
    shares = [0.1, 0.3, 0.6]
    assert_recovers(exact(models.dirichlet_multinomial(rng.multinomial(900, shares))), probabilities=shares)
    assert_recovers(exact(models.normal_normal(rng.normal(1, 2, 400), 2)), mean=1)
    grouped = models.normal_gamma(rng.normal([1, -1] * 300, [2, 0.5] * 300), ["b", "a"] * 300)
    assert_recovers(exact(grouped), mean=[-1, 1], precision=[4, 0.25])
    assert exact(models.beta_binomial(7, 10)).evidence.log_z == pytest.approx(-np.log(11))
    y = [0.3, 1.2, -0.4]
    assert exact(models.normal_gamma(y, prior_mean=1, kappa=0.5, shape=2, rate=3)).evidence.log_z == pytest.approx(
        stats.multivariate_t.logpdf(y, np.ones(3), 1.5 * (np.eye(3) + 2), df=4)
    )


def test_two_manufacturers(shared):
    data = pd.read_csv(shared / "data/manufacturers.csv")
    fit = bm.fit(models.normal_gamma(data.lifetime, data.manufacturer, kappa=0, shape=0, rate=0), "exact")
    both = fit.closed_forms["mean"].distribution
    found = integrate.quad(lambda m: both.pdf(m)[0] * both.sf(m + 3)[1], -200, 300, points=[42])[0]
    assert found == pytest.approx(0.950079, abs=1e-5)
    assert fit.evidence is None


@pytest.mark.parametrize(
    ("prior", "method"),
    [("ridge", "coordinate_ascent"), ("ard", "coordinate_ascent"), ("lasso", "full_rank"), ("horseshoe", "smc")],
)
@pytest.mark.filterwarnings("ignore::bayesmodels.TrustWarning")  # of the tails, which this does not test
def test_regression_recovers_weights_and_shrinks_the_idle(prior, method):
    rng, units = np.random.default_rng(1), np.array([1, 1000, 1, 0.01, 1, 1])
    x, weights = rng.normal(3, 1, (60, 6)) * units, np.array([2, -1.5, 0, 0, 0, 0]) / units
    y = 50 + x @ weights + rng.normal(size=60)
    fit = bm.fit(models.linear_regression(x, y, prior=prior), method, random_seed=1)
    assert_recovers(fit, weights=weights, intercept=50, precision=1)
    if prior != "ridge":
        least_squares = np.linalg.lstsq(np.c_[x, np.ones(60)], y)[0][:6] * units
        found = fit.idata.posterior["weights"].values.mean((0, 1)) * units
        assert np.linalg.norm(found[2:]) < np.linalg.norm(least_squares[2:])


def test_autoregressive_glm():
    rng = np.random.default_rng(1)
    design = np.c_[np.arange(600) // 20 % 2, np.ones(600)]
    y = design @ [2, 100] + signal.lfilter([1], [1, -0.5, 0.3], rng.normal(0, 2, 600))
    fit = bm.fit(models.autoregressive_glm(y, design, order=2), "coordinate_ascent", random_seed=1)
    assert_recovers(fit, weights=[2, 100], autoregression=[0.5, -0.3], precision=0.25)


def play(rng, trials, gain, loss, inverse_temperature, stickiness, forgetting):
    """A learner on three arms, and the log probability of its choices."""
    values, last, rows, log_p = np.full(3, 0.5), None, [], 0
    for t in range(trials):
        p = special.softmax(inverse_temperature * values + stickiness * (np.arange(3) == last))
        last = rng.choice(3, p=p)
        reward = int(rng.random() < (0.8 if last == t // 25 % 3 else 0.2))
        learnt = values[last] + (gain if reward else loss) * (reward - values[last])
        values += forgetting * (0.5 - values)
        values[last], log_p = learnt, log_p + np.log(p[last])
        rows.append((last, reward))
    return pd.DataFrame(rows, columns=["choice", "reward"]), log_p


def log_likelihood(model, **values):
    from bayesmodels.samplers.density import Density

    density = Density(model)
    return density.terms(density.unconstrain({name: np.array([x], float) for name, x in values.items()}))[1][0]


def test_rescorla_wagner_with_every_variant():
    truth = {"gain_rate": 0.5, "loss_rate": 0.2, "inverse_temperature": 4, "stickiness": 0.7, "forgetting_rate": 0.15}
    rows, log_p = play(np.random.default_rng(1), 400, *truth.values())
    build = partial(models.rescorla_wagner, dual_rates=True, sticky=True, forgetting=True)
    assert_recovers(bm.fit(build(rows), "laplace", random_seed=1), **truth)
    missed = pd.concat([rows[:9], pd.DataFrame({"choice": [np.nan], "reward": [np.nan]}), rows[9:]])
    for same in rows, missed, rows.assign(choice=rows.choice + 1), rows.assign(choice=np.array([*"xyz"])[rows.choice]):
        assert log_likelihood(build(same), **truth) == pytest.approx(log_p)


def test_win_stay_lose_shift():
    rng, rows = np.random.default_rng(1), [(0, 1)]
    for _ in range(600):
        choice, reward = rows[-1]
        stays = rng.random() < (0.9 if reward else 0.3)
        rows.append((choice if stays else (choice + rng.integers(1, 3)) % 3, rng.integers(2)))
    model = models.win_stay_lose_shift(pd.DataFrame(rows, columns=["choice", "reward"]))
    assert_recovers(bm.fit(model, "exact", random_seed=1), win_stay=0.9, lose_shift=0.7)


def test_a_study_finds_the_sticky_subjects_and_recover_can_simulate_them():
    trials = models.simulate_bandit(6, 200, random_seed=1)
    candidates = {
        "plain": models.rescorla_wagner,
        "sticky": partial(models.rescorla_wagner, sticky=True),
        "heuristic": models.win_stay_lose_shift,
    }
    options = {"cores": 1, "progressbar": False, "random_seed": 1}
    log_z = bm.study(candidates, trials, by="subject", **options).log_z
    is_sticky = trials.groupby("subject").true_stickiness.first() > 0
    assert (log_z.sticky - log_z.plain)[is_sticky].sum() > 3 > (log_z.sticky - log_z.plain)[~is_sticky].sum()

    def respond(rows, rng):
        return rows.assign(reward=1 * (rng.random(len(rows)) < np.where(rows.choice == rows.best_arm, 0.8, 0.2)))

    del candidates["sticky"]
    recovery = bm.recover(candidates, trials[trials.trial < 60], simulations=6, respond=respond, **options)
    assert np.diag(recovery.confusion).mean() > 0.6


def test_the_observer_is_a_kalman_filter():
    stimuli = np.random.default_rng(1).normal(size=12)
    prior = 1 + 0.3 * np.minimum.outer(*[np.arange(1, 12)] * 2)  # of a random walk, conditioned on all at once
    last = stimuli[0] + prior[-1] @ np.linalg.solve(prior + np.eye(11), stimuli[:11] - stimuli[0])
    assert models.prediction_errors(stimuli, volatility=0.3).prediction.iloc[-1] == pytest.approx(last)


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.slow
def test_the_observer_gives_a_mismatch_response_and_is_recovered_from_it(rate):
    def mismatch(share):
        stimuli = 3 * models.oddball(300, share, random_seed=1)
        sizes = models.prediction_errors(stimuli, volatility=0.2, volatility_rate=rate).weighted_error.abs()
        return stimuli, sizes, sizes[stimuli > 0].mean() - sizes[stimuli == 0].mean()

    stimuli, sizes, rare = mismatch(0.1)
    assert (stimuli > 0).sum() == 30
    assert np.diff(np.flatnonzero(stimuli)).min() > 2
    assert rare > mismatch(0.3)[2] > 0
    responses = 1 - 4 * sizes + np.random.default_rng(1).normal(0, 0.2, 300)
    fit = bm.fit(models.predictive_coding(stimuli, responses, levels=1 + (rate > 0)), "laplace", random_seed=1)
    assert_recovers(fit, volatility=0.2, gain=-4, baseline=1, noise=0.2, **({"volatility_rate": rate} if rate else {}))


def bandit(choice=(0, 1, 1, 0), reward=(1, 0, 1, 1)):
    return pd.DataFrame({"choice": choice, "reward": reward})


def test_rewards_are_put_on_the_scale_of_the_priors():
    point = {"learning_rate": 0.3, "inverse_temperature": 4}
    in_points = models.rescorla_wagner(bandit(reward=[25, -25, 25, 25]), reward_range=(-25, 25))
    assert log_likelihood(in_points, **point) == pytest.approx(
        log_likelihood(models.rescorla_wagner(bandit()), **point)
    )


def test_an_untried_arm_is_known_from_categories():
    model = models.win_stay_lose_shift(bandit(pd.Categorical([*"bccb"], [*"abc"])))
    assert log_likelihood(model, win_stay=0.5, lose_shift=0.5) == pytest.approx(np.log(1 / 3 * 1 / 4 * 1 / 2 * 1 / 4))


def in_study(own, others):
    trials = pd.concat([bandit(own).assign(subject=1), bandit(others).assign(subject=2)])
    return Trials(trials, "subject")[1]


@pytest.mark.parametrize(
    ("own", "others"),
    [([1, 2, 2, 1], [1, 2, 99, 1]), ([*"abba"], ["a", "b", "timeout", "a"]), ([*"aaaa"], [*"abba"])],
)
def test_two_arms_stay_two_in_a_study(own, others):
    model = models.win_stay_lose_shift(in_study(own, others))
    assert log_likelihood(model, win_stay=0.5, lose_shift=0.5) == pytest.approx(np.log(1 / 16))


@pytest.mark.parametrize(("own", "others"), [([1, 2, 2, 1], [0, 1, 2, 1]), ([*"abba"], [*"abca"])])
def test_a_choice_that_only_others_made_is_neither_added_nor_dropped(own, others):
    with pytest.raises(ValueError, match="which others in the study chose"):
        models.rescorla_wagner(in_study(own, others))


ROWS = pd.DataFrame({"choice": [0, 1, 2], "reward": [0, 1, np.nan]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: models.normal_gamma([1, np.nan]), "missing or infinite value at position 1"),
        (lambda: models.normal_gamma([1, 2], ["a"]), "1 group labels"),
        (lambda: models.beta_binomial(3, 2), "more successes"),
        (lambda: models.gamma_poisson([1.5]), "whole numbers"),
        (lambda: models.linear_regression(np.eye(3), [1, 2]), "3 rows"),
        (lambda: models.linear_regression(np.eye(2), [1, 2], prior="spike"), "horseshoe"),
        (lambda: models.rescorla_wagner(ROWS), "reward has a missing"),
        (lambda: models.win_stay_lose_shift(ROWS.fillna(0), arms=2), "arms="),
        (lambda: models.win_stay_lose_shift(bandit([0, 1, 99, 1])), "do not count the arms"),
        (lambda: models.rescorla_wagner(bandit([1, 3, 3, 1])), "do not count the arms"),
        (lambda: models.rescorla_wagner(bandit([0, 1, -1, 1])), "do not count the arms"),
        (lambda: models.rescorla_wagner(bandit(["left", "right", "timeout", "left"])), "no choice"),
        (lambda: models.rescorla_wagner(bandit(reward=[25, -25, 25, 25])), "reward_range="),
        (lambda: models.rescorla_wagner(bandit(), reward_range=(1, 0)), "worst reward and then"),
        (lambda: models.rescorla_wagner(bandit(), sticky="no"), "sticky must be"),
        (lambda: models.win_stay_lose_shift(bandit(reward=[1, 2, 2, 1])), "every trial would be a win"),
        (lambda: models.predictive_coding([1000, 1200, 1000], [1, 2, 3], levels=2), "sensory_sigma"),
        (lambda: models.simulate_bandit(2.5, 10), "subjects must be"),
        (lambda: models.beta_binomial(1, alpha=np.inf), "alpha must be"),
        (lambda: models.gamma_poisson([1], [1, 2]), "exposure needs one value"),
        (lambda: models.normal_normal([1], prior_mean=np.nan), "prior_mean must be"),
        (lambda: models.train_classifier(np.eye(2), [0, 1], length_scale=2), "belongs to kernel"),
        (lambda: models.hidden_markov([1, 2], transition=[[0.5, 0.6], [0.5, 0.4]]), "sum to 1"),
        (lambda: models.dynamic_network(np.eye(2), {0: [1], 1: [0]}), "cycle"),
        (lambda: models.segment(np.ones((4, 4)), 2), "never varies"),
        (lambda: models.train_classifier(np.eye(3), [0, 1, 2]), "two classes"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
