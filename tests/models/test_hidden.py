"""Mixtures and Markov chains."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesmodels as bm

models = bm.models
TRANSITION = np.array([[0.9, 0.1], [0.25, 0.75]])
DRIVEN = np.array([[[0.95, 0.05], [0.7, 0.3]], [[0.2, 0.8], [0.1, 0.9]]])
SHORT_CHAINS = pytest.mark.filterwarnings("ignore::bayesmodels.TrustWarning")
OPTIONS = {"gibbs": {"draws": 100, "tune": 50}, "em": {"draws": 100}, "coordinate_ascent": {"draws": 100}}


def posterior_mean(fit, name):
    return fit.idata.posterior[name].values.mean((0, 1))


def walk(tables, rng):
    state = 0
    return np.array([state := rng.choice(2, p=table[state]) for table in tables])


@SHORT_CHAINS
@pytest.mark.parametrize("method", OPTIONS)
def test_mixture(method):
    rng, means, sds = np.random.default_rng(1), np.array([10, 50, 90]), np.array([5, 8, 6])
    labels = rng.choice(3, 600, p=[0.5, 0.3, 0.2])
    fit = bm.fit(
        models.gaussian_mixture(rng.normal(means[labels], sds[labels]), 3), method, random_seed=1, **OPTIONS[method]
    )
    order, counts = posterior_mean(fit, "means").argsort(), np.bincount(labels)
    assert (np.abs(posterior_mean(fit, "means")[order] - means) < 4 * sds / np.sqrt(counts)).all()
    assert (np.abs(posterior_mean(fit, "precisions")[order] * sds**2 - 1) < 4 * np.sqrt(2 / counts)).all()
    np.testing.assert_allclose(posterior_mean(fit, "shares")[order], counts / 600, atol=0.02)


def test_segment_is_as_good_as_knowing_the_classes(tmp_path):
    truth = np.digitize(np.hypot(*np.indices((256, 256)) - 128), [40, 100])
    image = np.random.default_rng(1).normal(np.array([30, 70, 120])[truth], 12)
    image[0, 0] = np.nan
    found = bm.load(bm.save(models.segment(image, 3, random_seed=1), tmp_path / "segments.nc"))
    best = (stats.norm.pdf(image[..., None], [30, 70, 120], 12) * np.bincount(truth.ravel())).argmax(-1)
    assert (found.labels == truth).mean() > (best == truth).mean() - 0.002
    np.testing.assert_allclose(found.classes["mean"], [30, 70, 120], atol=1)
    assert found.labels[0, 0] == -1


@pytest.mark.parametrize("transition", [TRANSITION, np.array([[0.7, 0.3], [0, 1]])])
def test_fixed_chain_equals_enumeration(transition):
    y, paths = np.random.default_rng(1).normal(0.5, 1, 8), np.array(list(product(range(2), repeat=8)))
    joint = np.array([0.3, 0.7])[paths[:, 0]] * transition[paths[:, :-1], paths[:, 1:]].prod(1)
    joint *= stats.norm.pdf(y, paths, 0.8).prod(1)
    fixed = {"transition": transition, "means": [0, 1], "sigma": 0.8, "initial": [0.3, 0.7]}
    fit = bm.fit(models.hidden_markov(y, **fixed), "belief_propagation", random_seed=1)
    assert fit.evidence.kind == "exact"
    assert fit.evidence.log_z == pytest.approx(np.log(joint.sum()))
    np.testing.assert_allclose(fit.closed_forms["states"].parameters["p"][:, 1], joint @ paths / joint.sum())
    assert bm.evidence(models.hidden_markov(y, **fixed, summed=True)).log_z == pytest.approx(np.log(joint.sum()))


@SHORT_CHAINS
@pytest.mark.parametrize("method", [*OPTIONS, "laplace"])
def test_learnt_chain(method):
    rng = np.random.default_rng(1)
    states = walk([TRANSITION] * 400, rng)
    model = models.hidden_markov(rng.normal(4 * states), summed=method == "laplace")
    fit, counts = bm.fit(model, method, random_seed=1, **OPTIONS.get(method, {})), np.bincount(states)
    order = posterior_mean(fit, "means").argsort()
    assert (np.abs(posterior_mean(fit, "means")[order] - [0, 4]) < 4 / np.sqrt(counts)).all()
    errors = posterior_mean(fit, "transition")[order][:, order] - TRANSITION
    assert (np.abs(errors) < 4 * np.sqrt(TRANSITION * (1 - TRANSITION) / counts[:, None])).all()


def test_network_recovers_who_drives_whom():
    rng = np.random.default_rng(1)
    a = walk([TRANSITION] * 500, rng)
    b = walk(DRIVEN[np.r_[0, a[:-1]]], rng)
    series = pd.DataFrame({"b": rng.normal(b, 0.25), "a": rng.normal(a, 0.25)})
    fits = [
        bm.fit(models.dynamic_network(series, parents, means=[0, 1]), "coordinate_ascent", starts=1, random_seed=1)
        for parents in ({"b": ["a"]}, {"a": ["b"]})
    ]
    counts = np.bincount(2 * a[:-1] + b[:-1]).reshape(2, 2, 1)
    assert (
        np.abs(posterior_mean(fits[0], "b_transition") - DRIVEN) < 4 * np.sqrt(DRIVEN * (1 - DRIVEN) / counts)
    ).all()
    assert fits[0].evidence.log_z > fits[1].evidence.log_z + 10


def test_loopy_network_is_near_enumeration():
    y = np.random.default_rng(1).normal(0.5, 0.7, (5, 2))
    a, b = np.array(list(product(range(2), repeat=10))).reshape(-1, 2, 5).transpose(1, 0, 2)
    log_p = np.log(TRANSITION[a[:, :-1], a[:, 1:]] * DRIVEN[a[:, :-1], b[:, :-1], b[:, 1:]]).sum(1) - np.log(4)
    log_p += (stats.norm.logpdf(y[:, 0], a, 0.5) + stats.norm.logpdf(y[:, 1], b, 0.5)).sum(1)
    model = models.dynamic_network(y, {1: [0]}, transitions={0: TRANSITION, 1: DRIVEN}, means=[0, 1], sigma=0.5)
    fit = bm.fit(model, "belief_propagation", random_seed=1)
    assert fit.evidence.log_z == pytest.approx(special.logsumexp(log_p), abs=0.1)
    np.testing.assert_allclose(
        fit.closed_forms["1_states"].parameters["p"][:, 1], special.softmax(log_p) @ b, atol=0.05
    )
