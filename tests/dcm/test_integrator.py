"""The integrator, against SciPy's solution of the equations as published and against finite differences."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

import bayesmodels as bm
from bayesmodels.dcm.generative import arrange, confound_mirrors
from bayesmodels.dcm.integrator import gradient, prediction

REGIONS, SCANS = ["a", "b", "c"], 24


def example(seed, *, gated=False, two_state=False, repetition_time=2.0, bins=16):
    rng = np.random.default_rng(seed)
    inputs = np.repeat(rng.integers(2, size=(SCANS * bins // 37 + 1, 2)), 37, axis=0)[: SCANS * bins] * [
        1,
        0.7,
    ]
    everything = np.ones((3, 3))
    spec = bm.dcm.specify(
        REGIONS,
        inputs,
        scans=SCANS,
        dt=repetition_time / bins,
        repetition_time=repetition_time,
        echo_time=0.03,
        drives=np.ones((3, 2)),
        connections=everything,
        modulations=dict.fromkeys(["U1", "U2", *["c"] * gated], everything),
        delays=np.array([1, 0.5, 0.25]) * repetition_time,
        two_state=two_state,
    )
    values = {}
    for field, mean in spec.prior_mean.items():
        sd = np.sqrt(spec.prior_variance[field]) * (0.15 if field == "B" else 0.7)
        values[field] = np.array(mean + sd * rng.normal(size=mean.shape))
    values["C"] = np.abs(values["C"])
    return spec, values


def reference(spec, p):
    def change(_, x, u):
        z, s, f, v, q, w = x.reshape(6, -1)
        g = p["A"] + p["B"] @ u + p["D"] @ z
        if spec.two_state:
            g = np.exp(g) / 8
            neural = -z / 2 - np.diag(g) * w
        else:
            neural = -np.exp(np.diag(g)) * z / 2
        tau, out = 2 * np.exp(p["transit"]), v ** (1 / 0.32)
        neural = neural + g @ z - np.diag(g) * z + p["C"] @ u / 16
        signal = z - 0.64 * np.exp(p["decay"]) * s - 0.32 * (f - 1)
        oxygen = f * (1 - 0.6 ** (1 / f)) / 0.4 - out * q / v
        return np.concatenate([neural, signal, s, (f - out) / tau, oxygen / tau, z - w])

    states = [np.repeat([0.0, 0, 1, 1, 1, 0], 3)]
    for u in spec.inputs.to_numpy():
        states.append(solve_ivp(change, (0, spec.dt), states[-1], args=(u,), rtol=1e-7, atol=1e-9).y[:, -1])
    times = np.arange(SCANS)[:, None] * spec.repetition_time + spec.delays
    bins = np.round(times / spec.dt).astype(int) - 1
    v, q = (np.array(states)[bins, 3 * block + np.arange(3)] for block in (3, 4))
    e, te = np.exp(p["epsilon"]), spec.echo_time
    return 4 * (4.3 * 40.3 * 0.4 * te * (1 - q) + 25 * e * 0.4 * te * (1 - q / v) + (1 - e) * (1 - v))


@pytest.mark.parametrize("two_state", [False, True])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("repetition_time", "bins"), [(0.72, 16), (3.6, 16), (3.0, 4)])
def test_default_solves_the_published_equations(gated, two_state, repetition_time, bins):
    spec, values = example(1, gated=gated, two_state=two_state, repetition_time=repetition_time, bins=bins)
    expected = reference(spec, values)
    assert np.abs(expected).max() > 0.5
    assert np.abs(bm.dcm.simulate(spec, values) - expected).max(axis=None) < 1e-3


def test_stiff_self_inhibition_is_still_accurate():
    spec, values = example(2)
    values["B"][0, 0, 0] = 5.0  # 74 Hz, where an explicit step of this length would explode
    assert np.abs(bm.dcm.simulate(spec, values) - reference(spec, values)).max(axis=None) < 1e-3


@pytest.mark.parametrize("two_state", [False, True])
def test_spm_model_is_the_expansion_of_the_default_about_rest(two_state):
    spec, values = example(3, two_state=two_state)
    spec = replace(spec, echo_time=0.04)
    values["B"], values["C"] = values["B"] / 100, values["C"] / 1e4
    exact, expanded = (bm.dcm.simulate(spec, values, like).to_numpy() for like in (None, "spm"))
    assert np.abs(exact - expanded).max() < 1e-3 * np.abs(exact).max()


def test_gates_of_no_strength_change_nothing():
    (plain, _), (gated, values) = example(4), example(4, gated=True)
    values["D"] *= 0
    pd.testing.assert_frame_equal(*(bm.dcm.simulate(s, values, "spm") for s in (plain, gated)), atol=1e-7)


@pytest.mark.parametrize("two_state", [False, True])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("spm", [False, True])
def test_gradient_is_exact(spm, gated, two_state):
    spec, values = example(5, gated=gated, two_state=two_state)
    rng = np.random.default_rng(0)
    e = arrange(spec, values, spm, confound_mirrors(rng.normal(size=(SCANS, 3)))[0])
    x, weights = e.theta[e.free], rng.normal(size=(3, SCANS))
    differences = [(prediction(x + h, e) - prediction(x - h, e)) / 2e-5 for h in 1e-5 * np.eye(len(x))]
    np.testing.assert_allclose(gradient(x, weights, e), np.tensordot(differences, weights), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("spm", [False, True])
def test_wild_parameters_give_a_number_or_infinity(spm, gated):
    spec, values = example(6, gated=gated)
    e, rng = arrange(spec, values, spm, np.empty((0, SCANS))), np.random.default_rng(0)
    diverged = 0
    for scale in [*np.logspace(-2, 3, 40), 1e300, np.inf, np.nan]:
        x = scale * rng.normal(size=len(e.free))
        bold = prediction(x, e)
        assert np.isfinite(bold).all() or (bold == np.inf).all()
        if np.isinf(bold).all():
            diverged += 1
            assert not gradient(x, np.ones_like(bold), e).any()
    assert 3 < diverged < 40


def test_simulating_a_runaway_network_says_so():
    spec, values = example(7)
    with pytest.raises(bm.ModelError, match="activity explodes"):
        bm.dcm.simulate(spec, values | {"A": np.full((3, 3), 2.0) * (1 - np.eye(3))})
