"""The Bayes point machine."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import bayesmodels as bm

train = bm.models.train_classifier


def cases(count, weights, seed=1):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, len(weights)))
    return x, x @ weights + rng.normal(size=count) > 0


def test_recovers_weights_and_equals_the_fit_of_its_model():
    x, y = cases(1000, [1.5, -0.5, 0])
    trained = train(x, y)
    truth = np.r_[x.mean(0) @ [1.5, -0.5, 0], x.std(0) * [1.5, -0.5, 0]]
    assert (np.abs(trained.mean - truth) < 4 * np.sqrt(trained.covariance.diagonal())).all()
    fit = bm.fit(bm.models.bayes_point_machine(x, y), "expectation_propagation", random_seed=1)
    np.testing.assert_allclose(fit.gaussian.mean, trained.mean, atol=1e-4)


def test_predictions_agree_with_quadrature():
    x, y = cases(30, [1.0])
    grid = np.stack(np.meshgrid(*[np.linspace(-5, 5, 200)] * 2)).reshape(2, -1)
    scores = np.c_[np.ones(30), (x - x.mean()) / x.std()] @ grid
    posterior = special.softmax(special.log_ndtr((2 * y - 1)[:, None] * scores).sum(0) - (grid**2).sum(0) / 2)
    np.testing.assert_allclose(train(x, y).predict(x), special.ndtr(scores) @ posterior, atol=0.01)


@pytest.mark.parametrize("options", [{}, {"kernel": "rbf"}, {"prior": "heavy_tailed"}])
def test_rescaling_a_feature_changes_nothing(options):
    x, y = cases(60, [1, -1])
    rescaled = x * [1e6, -1e-3] + [0, 5]
    np.testing.assert_allclose(
        train(x, y, **options).predict(x), train(rescaled, y, **options).predict(rescaled), atol=1e-4
    )


@pytest.mark.parametrize("prior", ["gaussian", "heavy_tailed"])
def test_updates_come_close_to_training_on_everything(prior, tmp_path):
    x, y = cases(600, [1, -1, 0])
    x, y = pd.DataFrame(x, columns=[*"abc"]), np.where(y, "yes", "no")
    first = bm.load(bm.save(train(x[:200], y[:200], prior=prior), tmp_path / "first.nc"))
    updated = first.update(x[200:599][[*"cab"]], y[200:599]).update(x[599:], y[599:])
    whole = train(x, y, prior=prior).predict(x)
    assert updated.cases == 600
    assert np.abs(updated.predict(x) - whole).max() < 0.01 < np.abs(first.predict(x) - whole).max()
    with pytest.raises(ValueError, match="only the classes"):
        first.update(x[:1], ["maybe"])


def test_a_kernel_learns_a_ring():
    x = np.random.default_rng(1).normal(size=(700, 2))
    y = np.hypot(*x.T) > 1.2
    assert ((train(x[:200], y[:200], kernel="rbf").predict(x[200:]) > 0.5) == y[200:]).mean() > 0.93


@pytest.mark.filterwarnings("ignore::bayesmodels.TrustWarning")  # the sampler's, of heavy tails
def test_heavy_tails_let_a_large_weight_grow_as_in_the_hierarchical_model():
    x, y = cases(300, [5, 0])
    heavy = train(x, y, prior="heavy_tailed")
    draws = bm.fit(bm.models.bayes_point_machine(x, y, prior="heavy_tailed"), "smc", random_seed=1).idata.posterior
    weights = draws["weights"].values.reshape(-1, 3)
    assert (np.abs(heavy.mean - weights.mean(0)) < 0.3 * weights.std(0)).all()
    assert heavy.mean[1] > train(x, y).mean[1] + 0.5
