"""Reduction is exact for linear models, so each reduced model is checked against its own closed form."""

from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from matplotlib import pyplot as plt
from scipy import stats
from scipy.special import softmax

import bayesmodels as bm
from bayesmodels.comparisons.nested import reduction
from bayesmodels.samplers.results import Evidence, Findings, Gaussian


def regression(size, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(30, size)) + rng.normal(size=(30, 1))
    return x, x[:, :2] @ [1.0, 0.4] + rng.normal(size=30)


def solve(x, y, mean, covariance):
    marginal = x @ covariance @ x.T + np.eye(len(y))
    gain, labels = covariance @ x.T @ np.linalg.inv(marginal), tuple(f"b[{k}]" for k in range(len(mean)))
    log_z = stats.multivariate_normal(x @ mean, marginal).logpdf(y)
    return Findings(
        prior=Gaussian(mean=mean, covariance=covariance, labels=labels),
        gaussian=Gaussian(
            mean=mean + gain @ (y - x @ mean), covariance=covariance - gain @ x @ covariance, labels=labels
        ),
        evidence=Evidence(log_z=log_z, mcse=0, method="exact", kind="exact"),
    )


X, Y = regression(4)
MEAN, SD = np.array([0.2, 0, 0, -0.1]), np.array([1, 2, 0.5, 1])
FULL = solve(X, Y, MEAN, np.diag(SD**2))


def test_a_sampled_search_that_needs_every_parameter_lists_a_rival():
    size = reduction.MAX_ENUMERATED + 1
    result = bm.reduce(solve(np.eye(size), np.full(size, 30.0), np.zeros(size), np.eye(size)), search="b")
    assert (result.prior_sds > 0).sum(axis=1).tolist() == [size, size - 1]
    np.testing.assert_allclose(result.parameters[["mean", "probability"]], [[15, 1]] * size)


@pytest.mark.parametrize("correlation", [0, 0.6])
def test_reduced_evidence_and_posterior_equal_a_refit(correlation):
    shape = correlation + (1 - correlation) * np.eye(4)
    result = bm.reduce(solve(X, Y, MEAN, shape * np.outer(SD, SD)), priors={"b[0]": 0.8, "b[1]": (0.5, 3), "b[3]": 0})
    sd = np.array([0, 3, 0.5, 0])
    refit, posterior = (
        solve(X, Y, np.array([0.8, 0.5, 0, 0]), shape * np.outer(sd, sd)),
        result.posterior("reduced"),
    )
    assert result.table.loc["reduced", "log_z"] == pytest.approx(refit.evidence.log_z, abs=1e-9)
    assert result.table.loc["full", "log_bayes_factor"] == pytest.approx(0, abs=1e-9)
    np.testing.assert_allclose(posterior.mean, refit.gaussian.mean, atol=1e-9)
    np.testing.assert_allclose(posterior.covariance, refit.gaussian.covariance, atol=1e-9)


def test_search_average_and_probabilities_equal_those_of_all_refits():
    patterns = np.array(list(product([1, 0], repeat=4)))
    refits = [solve(X, Y, MEAN * on, np.diag(SD**2 * on)) for on in patterns]
    weights, means = softmax([r.evidence.log_z for r in refits]), np.array([r.gaussian.mean for r in refits])
    squares = means**2 + [np.diag(r.gaussian.covariance) for r in refits]
    table = bm.reduce(FULL, search="b").parameters
    np.testing.assert_allclose(table["probability"], weights @ patterns, atol=1e-9)
    np.testing.assert_allclose(table["mean"], weights @ means, atol=1e-9)
    np.testing.assert_allclose(table["sd"] ** 2, weights @ squares - (weights @ means) ** 2, atol=1e-9)
    assert table["kept"].tolist() == patterns[weights.argmax()].astype(bool).tolist()


def test_sampled_search_agrees_with_enumeration(monkeypatch):
    full = solve(*regression(14), np.full(14, 0.1), np.diag(np.linspace(0.1, 1, 14)))
    sampled = bm.reduce(full, search="b")
    monkeypatch.setattr(reduction, "MAX_ENUMERATED", 14)
    exact = bm.reduce(full, search="b").parameters
    assert (sampled.parameters["probability"] - exact["probability"]).abs().max() < 0.02  # 4 SE of 7,000 sweeps
    assert ((sampled.parameters["mean"] - exact["mean"]) / exact["sd"]).abs().max() < 4 / 512**0.5
    assert sampled.parameters["kept"].equals(exact["kept"])


def test_templates_as_names_or_a_table_and_their_families(tmp_path):
    named = bm.reduce(FULL, templates={"all": [], "no 1": "b[1]", "$few": ["b[2]", "b[3*"]})
    table = pd.DataFrame([[1, 1, 1], [0, 1, 1], [1, 0, 0]], ["all", "no 1", "$few"], ["b[1]", "b[2]", "b[3]"])
    pd.testing.assert_frame_equal(bm.reduce(FULL, templates=table).table, named.table)
    p = named.table["probability"]
    odds = (p["all"] + p["$few"]) / 2 / p["no 1"]
    assert named.families({"with": ["all", "$few"], "without": ["no 1"]})["with"] == pytest.approx(odds / (1 + odds))
    assert named.parameters.loc["b[1]", "probability"] == pytest.approx(odds / (1 + odds))
    loaded = bm.load(bm.save(named, tmp_path / "reduction.nc"))
    assert repr(loaded) == repr(named)
    assert r"\$few" in [label.get_text() for label in loaded.plot_models().axes[0].get_yticklabels()]
    assert loaded.plot().axes[0].texts[0].get_text() == f"{odds / (1 + odds):.2f}"
    plt.close("all")


@pytest.mark.parametrize(("method", "tolerance"), [("laplace", 1e-4), ("variational_laplace", 1e-6), ("nuts", 0.2)])
def test_any_method_will_do(method, tolerance):
    with pm.Model(coords={"term": list("wxyz")}) as model:
        pm.Normal("y", X @ pm.Normal("b", MEAN, SD, dims="term"), 1, observed=Y)
    result = bm.reduce(bm.fit(model, method, random_seed=0), ["b[y]", "b[z]"])
    expected = bm.reduce(FULL, ["b[2]", "b[3]"]).table["log_bayes_factor"]
    assert result.table["log_bayes_factor"].tolist() == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize(("method", "message"), [("laplace", "poorly described"), ("smc", "skewed")])
@pytest.mark.filterwarnings("ignore::bayesmodels.TrustWarning")
def test_says_when_the_posterior_is_not_gaussian(method, message):
    with pm.Model() as model:  # the likelihood is a wall on one side, and the prior is wide on the other
        pm.Bernoulli("y", logit_p=pm.Normal("slope", 0, 10) * pt.ones(12), observed=np.ones(12))
    fit = bm.fit(model, method, random_seed=0)
    with pytest.warns(bm.TrustWarning, match=message):
        assert bm.reduce(fit, "slope").warnings


def test_mistakes_are_named():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a"), pm.HalfNormal("s"), observed=Y)
    with pytest.raises(bm.ModelError, match=r"'s' is not a parameter with a Gaussian prior. Those are: a"):
        bm.reduce(bm.fit(model, "variational_laplace"), "s")
    with pytest.raises(ValueError, match="one of off"):
        bm.reduce(FULL)
    with pytest.raises(ValueError, match=r"\(mean, sd\)"):
        bm.reduce(FULL, priors={"b": (0, -1)})
    with pytest.raises(ValueError, match="one family"):
        bm.reduce(FULL, "b").families({"only": ["full"]})
