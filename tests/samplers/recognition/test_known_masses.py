"""Constants and masses that are known, against SciPy's densities and plain integration."""

import numpy as np
import pymc as pm
import pytest
from pymc.distributions import transforms
from scipy import sparse, special, stats

import bayesmodels as bm
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.integration.prior_mass import prior_mass
from bayesmodels.samplers.recognition.hazards import suspects
from tests import hazard_cases as cases
from tests.samplers.recognition.test_hazards import assert_right

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:bayesmodels")  # as when the check against PyMC fails

W = np.array([[0, 1, 1, 0], [1, 0, 1, 0], [1, 1, 0, 1], [0, 0, 1, 0]])
Y = np.array([0.4, -0.3, 1.1, -0.9])


def car_covariance(alpha, tau, adjacency=W):
    return np.linalg.inv(tau * (np.diag(adjacency.sum(0)) - alpha * adjacency))


def mass_of(prior):
    with pm.Model() as model:
        pm.Normal("y", prior().sum(), observed=0.3)
    return prior_mass(Density(model), np.random.default_rng(1))


@pytest.mark.filterwarnings("ignore:.*converted to dense")
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_matrix])
def test_a_car_has_the_whole_gaussian_density_and_is_drawn_from_it(form, batch):
    weights = W * np.add.outer(np.arange(4.0), np.arange(4.0))
    with pm.Model() as model:
        pm.CAR("x", Y, form(weights), alpha=pm.Beta("alpha", 2, 2), tau=pm.Gamma("tau", 2, 1), shape=(*batch, 4))
    density = Density(model)
    points = np.random.default_rng(1).normal(size=(3, density.size))
    at = density.constrain(points)
    for term, x, alpha, tau in zip(density.factors(points)["x"], at["x"], at["alpha"], at["tau"], strict=True):
        assert np.allclose(term, stats.multivariate_normal.logpdf(x, Y, car_covariance(alpha, tau, weights)))

    draws = density.constrain(density.prior_draws(2000, np.random.default_rng(1)))
    precisions = np.linalg.inv(
        [car_covariance(*each, weights) for each in zip(draws["alpha"], draws["tau"], strict=True)]
    )
    white = (draws["x"] - Y).reshape(2000, -1, 4) @ np.linalg.cholesky(precisions)
    assert np.allclose(np.cov(white.reshape(2000, -1).T), np.eye(white[0].size), atol=4 * np.sqrt(2 / 2000))


@pytest.mark.parametrize(("method", "is_observed"), [("auto", False), ("auto", True), ("smc", True), ("grid", True)])
def test_the_evidence_of_a_car_with_a_random_precision(method, is_observed):
    with pm.Model() as model:
        x = pm.CAR("x", np.zeros(4), W, alpha=0.8, tau=pm.LogNormal("tau", 0, 0.5), observed=Y if is_observed else None)
        if not is_observed:
            pm.Normal("y", x, 1, observed=Y)

    def log_joint(u):
        return stats.norm.logpdf(u, 0, 0.5) + cases.gaussian(Y, car_covariance(0.8, np.exp(u)) + noise)

    noise = np.eye(4) * (not is_observed)
    assert prior_mass(Density(model), np.random.default_rng(1)) == (0, 0)
    assert_right(bm.evidence(model, method, random_seed=1), cases.log_quad(log_joint, -5, 5))


def test_an_icar_of_a_fixed_scale_is_a_gaussian():
    with pm.Model() as model:
        pm.Normal("y", pm.ICAR("x", W, sigma=1.7, zero_sum_stdev=0.01), 1, observed=Y)
    precision = (np.diag(W.sum(0)) - W) / 1.7**2 + 1 / (4 * 0.01) ** 2
    assert_right(bm.evidence(model, random_seed=1), cases.gaussian(Y, np.linalg.inv(precision) + np.eye(4)))


BAD_PRIORS = {
    "'x'.*random sigma": lambda: pm.ICAR("x", W, sigma=pm.HalfNormal("sigma")),
    "'x'.*2 parts": lambda: pm.ICAR("x", np.kron(np.eye(2, dtype=int), [[0, 1], [1, 0]])),
    "'x' has invalid": lambda: pm.CAR("x", np.zeros(4), W, alpha=pm.Normal("alpha", 0.5, 0.5), tau=1),
    "'cuts' has invalid": lambda: pm.Normal(
        "cuts", 0, pm.Normal("scale", 1, 1), shape=2, transform=transforms.ordered, initval=[0, 1]
    ),
}


@pytest.mark.parametrize("message", BAD_PRIORS)
def test_what_has_no_known_mass_is_refused(message):
    with pytest.raises(bm.ModelError, match=message):
        mass_of(BAD_PRIORS[message])


ORDERED = {"transform": transforms.ordered, "initval": [0.2, 0.4, 0.6]}
FALLING = {"transform": transforms.Ordered(ascending=False), "initval": [1, 0]}
GAPS = stats.multivariate_normal([-1, -2], [[5, -4], [-4, 4.25]], abseps=1e-9)  # of Normal([-1, 0, 2], [1, 2, 0.5])
CHANCES = [
    (lambda: pm.Normal("x", pm.Normal("mean"), pm.HalfNormal("sd"), shape=3, **ORDERED), 1 / 6),
    (lambda: pm.Beta("x", [2, 2, 2], 3, **ORDERED), 1 / 6),
    (
        lambda: pm.Gamma("x", 2, 1, shape=3, default_transform=transforms.Ordered(positive=True), initval=[1, 2, 3]),
        1 / 6,
    ),
    (lambda: pm.Normal("x", [[0], [5]], shape=(2, 2), transform=transforms.ordered, initval=[[0, 1]] * 2), 1 / 4),
    (lambda: pm.Normal("x", [-1, 1], 2, **FALLING), stats.norm.cdf(-2 / np.sqrt(8))),
    (lambda: pm.Normal("x", [-1, 0, 2], [1, 2, 0.5], **ORDERED), GAPS.cdf([0, 0])),
]


@pytest.mark.parametrize(("prior", "chance"), CHANCES)
def test_the_chance_of_an_order_is_known(prior, chance):
    assert mass_of(prior) == (pytest.approx(np.log(chance), abs=1e-6), 0)


def test_other_orders_are_still_measured():
    found, error = mass_of(lambda: pm.Exponential("x", [1, 3], transform=transforms.ordered, initval=[1, 2]))
    assert abs(found - np.log(1 / 4)) < 4 * error


@pytest.mark.parametrize("eta", [0.7, 1.0, 3.0])
@pytest.mark.parametrize("n", [2, 3, 4])
@pytest.mark.parametrize("with_scales", [False, True])
def test_lkj_priors_integrate_to_one(with_scales, n, eta):
    """PyMC's constants were wrong before 6.4, and we rely on them."""
    with pm.Model() as model:
        if with_scales:
            pm.LKJCholeskyCov("x", n=n, eta=eta, sd_dist=pm.LogNormal.dist(0, 0.3), compute_corr=False)
        else:
            pm.LKJCorr("x", n=n, eta=eta)
    density, count = Density(model), 40_000
    assert not suspects(density)
    draws = density.prior_draws(2000, np.random.default_rng(1))  # they only place the proposal
    proposal = stats.t(3, np.median(draws, 0), 0.8 * stats.iqr(draws, 0))
    points = proposal.rvs((count, density.size), random_state=1)
    log_weights = density.log_joint(points) - proposal.logpdf(points).sum(1)
    error = stats.variation(special.softmax(log_weights)) / np.sqrt(count)
    assert abs(special.logsumexp(log_weights) - np.log(count)) < 4 * error < 0.15


def test_lkj_scales_that_can_be_negative_are_measured():
    found, error = mass_of(lambda: pm.LKJCholeskyCov("x", n=2, eta=2, sd_dist=pm.Normal.dist(), compute_corr=False))
    assert abs(found - np.log(1 / 4)) < 4 * error
