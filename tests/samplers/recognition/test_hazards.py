"""Models on which the integral of exp(logp) is not the evidence: each is right, or refused with the cause."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.distributions import transforms
from scipy import stats

import bayesmodels as bm
from tests import hazard_cases as cases
from tests.hazard_cases import Y

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pymc", "ignore::pymc.exceptions.ImputationWarning")

REFUSED = {
    "ordered_random_gap": "'x'.*'gap'", "log_twice": "'mu'.*default_transform", "transform_on_observed": "'y'",
    "truncated_counts": "'y'.*Round", "spike_and_slab": "'mu'.*indicator", "negative_scale": "'y'.*'sigma'",
    "flat_prior": "'mu'.*improper", "potential_constraint": "'positive'.*potentials=", "potential_prior": "'shrink'",
    "gp_sparse_bound": "Marginal", "minibatch": "'y'", "simulator": "'y'.*random", "no_data": "observed=",
}  # fmt: skip


def assert_right(found, exact):
    assert abs(found.log_z - exact) < 4 * found.mcse + 1e-5 < 0.02


@pytest.mark.parametrize("name", cases.CASES)
def test_right_or_refused(name):
    model, expected = cases.CASES[name]()
    if name in REFUSED:
        assert expected == "refuse" or name in cases.MAY_REFUSE
        with pytest.raises(bm.ModelError, match=REFUSED[name]):
            bm.evidence(model, random_seed=1)
    else:
        assert_right(bm.evidence(model, random_seed=1), expected)


@pytest.mark.parametrize("method", ["bridge", "smc"])
@pytest.mark.parametrize(
    "name",
    [
        "von_mises",
        "ordered_unequal",
        "no_transform",
        "initval",
        "vague_gamma",
        "car",
        "latent_below_observed",
        "bernoulli_inclusion",
    ],
)
def test_explicit_estimators_are_held_to_the_same(name, method):
    model, expected = cases.CASES[name]()
    assert_right(bm.evidence(model, method, random_seed=1), expected)


@pytest.mark.parametrize("name", ["potential_constraint", "potential_prior"])
def test_a_prior_potential_is_normalised(name):
    model, expected = cases.CASES[name]()
    assert_right(bm.evidence(model, potentials="prior", random_seed=1), expected)


def test_a_likelihood_potential_is_not():
    model, expected = cases.potential_prior()
    assert_right(bm.evidence(model, potentials={"shrink": "likelihood"}, random_seed=1), expected + np.log(0.5))


def test_an_ordered_prior_with_a_random_mean_has_one_mass():
    y = np.array([-0.5, 1.0])
    with pm.Model() as model:
        x = pm.Normal("x", pm.Normal("mean"), 1, shape=2, transform=transforms.ordered, initval=[-1, 1])
        pm.Normal("y", x, 1, observed=y)
    in_order = stats.norm.logcdf(np.diff(y)[0] / 2)  # the gap's posterior is Normal(dy / 2, 1)
    assert_right(bm.evidence(model, random_seed=1), cases.gaussian(y, 2 * np.eye(2) + 1) + in_order + np.log(2))


def test_a_partly_observed_multivariate_normal():
    cov = np.array([[1, 0.6], [0.6, 1]])
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("mu") * np.ones(2), cov, observed=np.array([[0.5, np.nan], [1.0, 0.2]]))
    seen = np.array([[1, 0, 0], [0, 1, 0.6], [0, 0.6, 1]])
    assert_right(bm.evidence(model, random_seed=1), cases.gaussian([0.5, 1.0, 0.2], seen + 1))


BAD_PRIORS = {
    "improper": lambda: pm.Mixture("mu", [0.5, 0.5], [pm.Flat.dist(), pm.Normal.dist()]),
    "improper|could not": lambda: pm.CustomDist("mu", logp=lambda x: pt.zeros_like(x)),
    "single points": lambda: pm.CustomDist("mu", dist=lambda size: pt.clip(pm.Normal.dist(size=size), -1, 1)),
    "invalid parameters": lambda: pm.Normal("mu", 0, pm.Normal("scale", 1, 1)),
    "too many values": lambda: pm.Poisson("mu", 2, shape=2).sum(),
    "joint values": lambda: pm.Bernoulli("mu", 0.5, shape=30).sum(),
    "surface": lambda: pm.Dirichlet("mu", [2, 3], default_transform=None)[0],
}


@pytest.mark.parametrize("message", BAD_PRIORS)
def test_refusals_name_the_variable(message):
    with pm.Model() as model:
        pm.Normal("y", BAD_PRIORS[message](), 1, observed=Y)
    with pytest.raises(bm.ModelError, match=message) as caught:
        bm.evidence(model, random_seed=1)
    assert "'mu'" in str(caught.value)


def test_overflow_under_a_vague_prior_is_no_reason_to_refuse():
    with pm.Model() as model:
        pm.Normal("y", 0, pt.exp(pm.Normal("log_sd", 0, 1000)), observed=Y)
    exact = cases.log_quad(lambda u: stats.norm.logpdf(u, 0, 1000) + stats.norm.logpdf(Y, 0, np.exp(u)).sum(), -5, 15)
    assert_right(bm.evidence(model, random_seed=1), exact)


@pytest.mark.parametrize("heads", [0, 10])
def test_mass_beyond_the_reach_of_a_double_is_counted_or_refused(heads):
    with pm.Model() as model:
        pm.Binomial("heads", 10, pm.Beta("rate", 0.01, 0.01), observed=heads)
    with pm.Model() as simplex:
        pm.Multinomial("counts", 10, pm.Dirichlet("rate", [0.002, 0.002]), observed=[heads, 10 - heads])
    for each, weight in ((model, 0.01), (simplex, 0.002)):
        found = outcome(each)
        assert (
            "'rate'" in found
            if isinstance(found, str)
            else abs(found.log_z - stats.betabinom.logpmf(heads, 10, weight, weight)) < 0.01
        )


def test_overflow_where_the_posterior_is_high_is_refused():
    with pm.Model() as model:
        odds = pt.exp(pm.HalfNormal("heat", 100) * np.array([5.0, 9.0]))
        pm.Bernoulli("y", odds / (odds + pt.exp(-np.array([5.0, 9.0]))), observed=[1, 1])
    assert "'y' overflows" in outcome(model)


def test_a_peak_of_rounding_noise_is_refused():
    with pm.Model() as model:
        pm.StudentT("y", nu=pm.LogNormal("nu", 0, 30), observed=np.random.default_rng(1).normal(size=25))
    assert "nu" in outcome(model)


def test_the_vague_priors_of_bugs_on_a_hierarchy():
    y = np.array([14.0, 4, -1.5, 3.5, -0.5, 0.5, 9, 6])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effects", 0, tau=pm.Gamma("precision", 0.001, 0.001), shape=8), 1, observed=y)
    prior = stats.loggamma(0.001, loc=np.log(1000))
    exact = cases.log_quad(lambda u: prior.logpdf(u) + stats.norm.logpdf(y, 0, np.sqrt(1 + np.exp(-u))).sum(), -15, 12)
    assert_right(bm.evidence(model, "bridge", random_seed=1), exact)


def outcome(model):
    try:
        return bm.evidence(model, random_seed=1)
    except bm.ModelError as error:
        return str(error)


def test_impossible_data_are_named():
    with pm.Model() as model:
        pm.Exponential("y", pm.HalfNormal("rate"), observed=Y)
    with pytest.raises(bm.ModelError, match="'y' is zero"):
        bm.evidence(model, random_seed=1)


@pytest.mark.parametrize("method", ["smc", "laplace", "full_rank", "grid"])
def test_a_posterior_stands_where_only_the_evidence_is_undefined(method):
    fit = bm.fit(cases.flat_prior()[0], method, random_seed=1)
    assert fit.evidence is None
    assert "improper" in fit.refusal
    assert abs(fit.summary().loc["mu", "mean"] - Y.mean()) < 5 / np.sqrt(5 * 4000)


def test_approximations_are_normalised_too():
    model, expected = cases.log_on_normal()
    assert expected - 0.2 < bm.fit(model, "full_rank", random_seed=1).evidence.log_z < expected
