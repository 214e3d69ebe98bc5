"""Differential equations, against PyMC's own solutions."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import bayesmodels as bm
from bayesmodels.samplers.density import Density
from benchmarks import problems

TIMES, Y = np.array([0.5, 1, 2, 3]), np.array([0.7, 0.45, 0.3, 0.1])


def observing(equation, start):
    with pm.Model() as model:
        pm.Normal("y", equation(start(), pm.HalfNormal("k", shape=equation.n_theta))[:, 0], 0.1, observed=Y)
    return model


def assert_as_pymc(model):
    density, x = Density(model), np.array([[-0.3, 0.2, 0.4], [0.5, -1, 0.1]])
    x = x[:, : density.size]
    values, gradients = model.compile_logp(), model.compile_dlogp()
    for point, log_joint, gradient in zip(x, density.log_joint(x), density.gradient(x).gradient, strict=True):
        named = {model.rvs_to_values[model[name]].name: point[own] for name, own in density.slices.items()}
        named = {value.name: named[value.name].reshape(value.type.shape) for value in model.value_vars}
        np.testing.assert_allclose([log_joint, *gradient], [values(named), *gradients(named)], rtol=1e-8)
    assert not density.is_sure


def test_a_forced_system_is_solved_as_pymc_would_without_calling_it(monkeypatch):
    def rates(y, t, p):
        return [-p[0] * y[0] * y[1], p[1] * pm.math.sin(t) - y[1]]

    equation = pm.ode.DifferentialEquation(rates, TIMES, n_states=2, n_theta=2, t0=0.1)
    model = observing(equation, lambda: pm.math.stack([pm.LogNormal("start"), 1.0]))
    assert_as_pymc(model)
    density = Density(model)
    monkeypatch.setattr(pm.ode.DifferentialEquation, "perform", lambda *_: pytest.fail("PyMC's slow route was taken"))
    density.log_joint(np.zeros((3, 3)))


def test_the_equation_is_the_one_that_pymc_compiled():
    speed = 1.0
    equation = pm.ode.DifferentialEquation(lambda y, t, p: -speed * p[0] * y[0], TIMES, n_states=1, n_theta=1)
    speed = 2.0
    assert_as_pymc(observing(equation, lambda: [1.0]))


def test_the_evidence_of_a_decay():
    equation = pm.ode.DifferentialEquation(lambda y, t, p: -p[0] * y[0], TIMES, n_states=1, n_theta=1)
    k = np.linspace(0, 4, 2001)
    log_joint = stats.halfnorm.logpdf(k) + stats.norm.logpdf(Y, np.exp(-k[:, None] * TIMES), 0.1).sum(1)
    found = bm.evidence(observing(equation, lambda: [1.0]), max_calls=2000, random_seed=1)
    assert abs(found.log_z - problems.log_integral(log_joint, k)) < 4 * found.mcse + 1e-5 < 0.02
