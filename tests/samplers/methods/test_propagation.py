"""Expectation propagation against quadrature, and belief propagation against enumeration."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import bayesmodels as bm
from tests.samplers.test_fit import PRECISION, correlated_gaussian

RNG = np.random.default_rng(1)
X = RNG.normal(size=(40, 2)) + 0.5
CLASSES, COUNTS = (RNG.random(40) < special.expit(X @ [1, -1])).astype(int), RNG.poisson(np.exp(X @ [0.5, 0.3]))
CLUTTERED = np.where(RNG.random(30) < 0.7, RNG.normal(2, 1, 30), RNG.normal(0, np.sqrt(10), 30))


def clutter(beta):
    parts = [pm.Normal.dist(beta.sum(), 1), pm.Normal.dist(0, np.sqrt(10))]
    pm.Mixture("y", [0.7, 0.3], parts, observed=CLUTTERED)


TERMS = {
    "probit": lambda beta: pm.Bernoulli("y", pm.math.invprobit(X @ beta), observed=CLASSES),
    "logistic": lambda beta: pm.Bernoulli("y", logit_p=X[:, 0] * beta[0] + X[:, 1] * beta[1], observed=CLASSES),
    "poisson": lambda beta: pm.Poisson("y", pt.exp(X @ beta), observed=COUNTS),
    "potential": lambda beta: pm.Potential("y", -pt.softplus(X @ beta * (1 - 2 * CLASSES)).sum()),
    "clutter": clutter,
}


@pytest.mark.parametrize("name", TERMS)
def test_expectation_propagation_is_close_to_quadrature(name):
    with pm.Model() as model:
        TERMS[name](pm.Normal("beta", 0, 2, shape=2))
    fit, truth = (
        bm.fit(model, "expectation_propagation", random_seed=1),
        bm.fit(model, "grid", draws=100_000, random_seed=1),
    )
    mean, sd = truth.summary()[["mean", "sd"]].to_numpy().T
    assert (np.abs(fit.gaussian.mean - mean) < 0.02 * sd).all()
    np.testing.assert_allclose(np.sqrt(fit.gaussian.covariance.diagonal()), sd, rtol=0.03)
    assert fit.evidence.log_z == pytest.approx(truth.evidence.log_z, abs=0.02)


def test_expectation_propagation_is_exact_on_a_gaussian():
    model, mean, log_z = correlated_gaussian()
    fit = bm.fit(model, "expectation_propagation", random_seed=1)
    np.testing.assert_allclose(fit.gaussian.mean, mean)
    np.testing.assert_allclose(np.linalg.inv(fit.gaussian.covariance), PRECISION)
    assert fit.evidence.log_z == pytest.approx(log_z)


def test_with_one_term_it_has_the_exact_moments():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.math.invprobit(pm.Normal("x")), observed=1)
    fit = bm.fit(model, "expectation_propagation", random_seed=1)
    found = fit.gaussian.mean[0], fit.gaussian.covariance[0, 0], fit.evidence.log_z
    assert found == pytest.approx((*stats.skewnorm(1).stats(), np.log(0.5)), abs=1e-4)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=COUNTS), "'rate' lacks"),
        (lambda: pm.Normal("y", pm.Normal("a"), pt.exp(pm.Normal("b")), observed=X[:, 0]), "'y' to see one linear"),
        (
            lambda: pm.Poisson("y", pt.exp(X @ pm.Normal("a", shape=2)).cumsum(), observed=COUNTS),
            "'y' to see one linear",
        ),
    ],
)
def test_expectation_propagation_refuses(write, message):
    with pm.Model() as model:
        write()
    with pytest.raises(bm.ModelError, match=message):
        bm.fit(model, "expectation_propagation", random_seed=1)


def network(parents, sizes, seed):
    """A random Bayesian network with a noisy reading of each node, and its joint table by enumeration."""
    rng = np.random.default_rng(seed)
    tables = [rng.dirichlet(np.ones(n), [sizes[j] for j in above]) for above, n in zip(parents, sizes, strict=True)]
    y = rng.normal(1, 1, len(sizes))
    with pm.Model() as model:
        nodes = []
        for i, above in enumerate(parents):
            nodes.append(pm.Categorical(f"x{i}", pt.as_tensor(tables[i])[tuple(nodes[j] for j in above)]))
        pm.Normal("y", pt.stack(nodes), 1, observed=y)
    joint = np.zeros(sizes)
    for state in itertools.product(*map(range, sizes)):
        chances = [
            table[(*[state[j] for j in above], own)] for table, above, own in zip(tables, parents, state, strict=True)
        ]
        joint[state] = np.prod(chances) * stats.norm.pdf(y, state).prod()
    return model, joint


def marginal_error(fit, joint):
    axes = set(range(joint.ndim))
    return max(
        np.abs(fit.closed_forms[f"x{i}"].parameters["p"] - joint.sum(tuple(axes - {i})) / joint.sum()).max()
        for i in axes
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_belief_propagation_equals_enumeration_on_a_tree(seed):
    model, joint = network([[], [], [0, 1], [2], [2], [4]], [2, 3, 3, 2, 4, 2], seed)
    fit = bm.fit(model, "belief_propagation", random_seed=1)
    assert marginal_error(fit, joint) < 1e-9
    assert (fit.evidence.kind, fit.evidence.log_z) == ("exact", pytest.approx(np.log(joint.sum())))
    together = fit.probability(lambda x0, x2: x0 == x2)
    assert abs(together - (joint[0, :, 0].sum() + joint[1, :, 1].sum()) / joint.sum()) < 4 * together.mcse


def test_round_a_loop_it_is_labelled_approximate():
    model, joint = network([[], [0], [0], [1, 2]], [2, 2, 3, 2], 1)
    fit = bm.fit(model, "belief_propagation", random_seed=1)
    assert 1e-6 < marginal_error(fit, joint) < 0.05
    assert (fit.evidence.kind, fit.evidence.log_z) == ("approximation", pytest.approx(np.log(joint.sum()), abs=0.1))


def test_explaining_away_with_a_deterministic_gate():
    with pm.Model() as model:
        rain, sprinkler = pm.Bernoulli("rain", 0.2), pm.Bernoulli("sprinkler", 0.4)
        pm.Bernoulli("wet", pt.maximum(rain, sprinkler), observed=1)
    fit = bm.fit(model, "belief_propagation", random_seed=1)
    assert fit.closed_forms["rain"].parameters["p"][1] == pytest.approx(0.2 / 0.52)
    assert fit.evidence.log_z == pytest.approx(np.log(0.52))


def test_belief_propagation_refuses_a_continuous_variable():
    with pytest.raises(bm.ModelError, match="'beta' is continuous"):
        bm.fit(correlated_gaussian()[0], "belief_propagation")
