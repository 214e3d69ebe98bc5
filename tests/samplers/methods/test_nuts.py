"""The choice of NUTS's settings, and the machine code that it runs."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import bayesmodels as bm
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.methods import nuts
from tests.samplers.engine.test_engines import compiled_at


@pytest.fixture
def runs(monkeypatch):
    """The settings of each run of nutpie."""
    found, run = [], nuts._run_chains

    def recording(*arguments, **settings):
        found.append({name: settings[name] for name in nuts.CAREFUL})
        return run(*arguments, **settings)

    monkeypatch.setattr(nuts, "_run_chains", recording)
    return found


def ridge():
    with pm.Model() as model:
        pm.Normal("b", pm.Normal("a"), 0.03)
    return model


def funnel():
    with pm.Model() as model:
        pm.Normal("x", 0, pt.exp(pm.Normal("log_scale", 0, 2)), shape=8)
    return model


def test_a_smooth_posterior_is_sampled_on_quick_settings(runs):
    fit = bm.fit(ridge(), cores=1, random_seed=1)
    assert runs[1:] == [nuts.QUICK]
    a, ess = fit.idata.posterior["a"].values, fit.diagnostics["ess_bulk"]
    assert a.shape == (4, 1000)
    assert ess > 2000
    assert abs(a.mean()) < 4 / np.sqrt(ess)


def test_settings_that_are_given_are_never_overruled(runs):
    bm.fit(ridge(), adaptation="low_rank", cores=1, random_seed=1)
    assert runs == [nuts.CAREFUL | {"adaptation": "low_rank"}]


def test_a_funnel_fails_the_pilot(runs):
    with pytest.warns(bm.TrustWarning):
        bm.fit(funnel(), cores=1, random_seed=1)
    assert runs[1:] == [nuts.CAREFUL]


def test_quick_chains_that_diverge_are_run_again_with_care(runs, monkeypatch):
    monkeypatch.setattr(nuts, "_went_smoothly", lambda *_: True)
    with pytest.warns(bm.TrustWarning):
        bm.fit(funnel(), cores=1, random_seed=1)
    assert runs[1:] == [nuts.QUICK, nuts.CAREFUL]


def test_the_compiled_slope_of_an_arma_model():
    y = np.random.default_rng(1).normal(size=200)
    with pm.Model() as model:
        mu, phi, theta = pm.Normal("mu", 0, 10), pm.Normal("phi", 0, 2), pm.Normal("theta", 0, 2)
        surprise = y - mu - phi * pt.concatenate([mu[None], y[:-1]])
        errors = pytensor.scan(lambda s, e, t: s - t * e, [surprise], [pt.zeros(())], [theta], return_updates=False)
        pm.Normal("y", y - errors, pm.HalfCauchy("sigma", 2.5), observed=y)
    density, point = Density(model), np.array([0.1, 0.2, 0.3, 0.4])
    assert compiled_at(density, point)[1] == pytest.approx(density.gradient(point[None]).gradient[0])
