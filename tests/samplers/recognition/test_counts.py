"""Counts with no upper bound, against plain sums in NumPy and the closed forms of thinning."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import bayesmodels as bm
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.recognition.summing_out import SummedOut
from tests.hazard_cases import log_quad
from tests.samplers.recognition.test_hazards import assert_right

N = np.arange(400_000)
SEEN = np.array([0, 3, 11, 6])


def binomial(prior, seen, p):
    return lambda: pm.Binomial("y", prior(), p, observed=seen), lambda: stats.binom.logpmf(seen, N, p)


def normal(prior, y, sd):
    return lambda: pm.Normal("y", prior(), sd, observed=y), lambda: stats.norm.logpdf(y, N, sd)


def two_poissons():
    return pm.Poisson("n", 3000 + 6000 * pm.Bernoulli("large", 0.7))


SUMS = {
    "far in the prior's tail": (*normal(lambda: pm.Poisson("n", 2), 5000.0, 0.3), lambda: stats.poisson.logpmf(N, 2)),
    "a large population": (
        *binomial(lambda: pm.NegativeBinomial("n", n=3, p=1e-4), 4000, 0.1),
        lambda: stats.nbinom.logpmf(N, 3, 1e-4),
    ),
    "highest at its least value": (
        *binomial(lambda: pm.Geometric("n", 1e-3), 0, 1e-3),
        lambda: stats.geom.logpmf(N, 1e-3),
    ),
    "two distant peaks": (
        *normal(two_poissons, 4000.0, 3000),
        lambda: np.logaddexp(np.log(0.3) + stats.poisson.logpmf(N, 3000), np.log(0.7) + stats.poisson.logpmf(N, 9000)),
    ),
    "zero-inflated": (
        *binomial(lambda: pm.ZeroInflatedPoisson("n", 0.6, 5000), 0, 1e-4),
        lambda: np.logaddexp(np.where(N, -np.inf, np.log(0.4)), np.log(0.6) + stats.poisson.logpmf(N, 5000)),
    ),
    "a slow tail between walls": (
        lambda: pm.DiscreteUniform("y", 0, pm.DiscreteUniform("n", 0, 300_000), observed=[60, 412]),
        lambda: np.where(N >= 412, -2 * np.log1p(N), -np.inf),
        lambda: stats.randint.logpmf(N, 0, 300_001),
    ),
    "few possible values": (
        lambda: pm.Uniform("y", (n := pm.Poisson("n", 250)) - 2, n + 2, observed=270.5),
        lambda: stats.uniform.logpdf(270.5, N - 2, 4),
        lambda: stats.poisson.logpmf(N, 250),
    ),
}


@pytest.mark.parametrize("name", SUMS)
def test_one_count_is_summed(name):
    build, log_likelihood, log_prior = SUMS[name]
    with pm.Model() as model:
        build()
    exact = special.logsumexp(log_prior() + log_likelihood())
    assert bm.evidence(model, random_seed=1).log_z == pytest.approx(exact, abs=1e-5)


@pytest.mark.parametrize(("method", "scale"), [("auto", 1), ("auto", 5000), ("bridge", 1)])
def test_counts_under_a_heavy_tailed_mean(method, scale):
    seen = SEEN if scale == 1 else np.array([5 * scale])
    with pm.Model() as model:
        pm.Binomial("y", pm.Poisson("n", pm.HalfCauchy("mean", 1), shape=len(seen)), 0.3, observed=seen)

    def log_joint(u):
        return stats.halfcauchy.logpdf(np.exp(u)) + u + stats.poisson.logpmf(seen, 0.3 * np.exp(u)).sum()

    peak, width = np.log(seen.mean() / 0.3), 10 / np.sqrt(seen.sum())
    found = bm.evidence(model, method, tolerance=0.004, random_seed=1)
    assert_right(found, log_quad(log_joint, peak - width, peak + width))


def test_counts_beside_indicators_keep_the_prior_and_the_gradient_right():
    with pm.Model() as model:
        n = pm.Poisson("n", pm.LogNormal("mean", 3, 2), shape=4)
        pm.Binomial("y", n * pm.Bernoulli("occupied", 0.7, shape=4), 0.3, observed=SEEN)
    density = Density(model)
    summed, u = SummedOut(density), np.array([-3.0, 1.0, 3.0, 9.0])

    def exact(u):
        if_occupied = np.log(0.7) + stats.poisson.logpmf(SEEN, 0.3 * np.exp(u)[:, None])
        if_empty = np.where(SEEN, -np.inf, np.log(0.3))
        return np.array([stats.norm.logpdf(u, 3, 2), np.logaddexp(if_occupied, if_empty).sum(1)])

    points = np.zeros((len(u), density.size))
    points[:, 0] = u
    assert np.allclose(summed.terms(points), exact(u), atol=1e-5, rtol=0)
    assert np.allclose(np.hstack([summed.terms(point[None]) for point in points]), summed.terms(points), rtol=1e-12)
    slope = [1, 0.4] @ (exact(u + 1e-5) - exact(u - 1e-5)) / 2e-5
    assert np.allclose(summed.gradient(points, 0.4).gradient[:, 0], slope, rtol=1e-4)

    whole = summed.branches(points[[1, 1]], np.array([0, summed.states - 1]))
    assert density.constrain(whole)["occupied"].tolist() == [[0] * 4, [1] * 4]
    assert np.isfinite(density.log_joint(whole[1:]))


def test_a_count_above_a_continuous_variable_is_summed_in_the_prior_too():
    with pm.Model() as model:
        n = pm.Poisson("n", 30)
        pm.Normal("x", n, 10)
        pm.Normal("y", n, 1, observed=90.0)
    log_prior = stats.poisson.logpmf(N, 30) + stats.norm.logpdf(25, N, 10)
    found = SummedOut(Density(model)).terms(np.array([[0, 25.0]]))
    assert found.log_prior == pytest.approx(special.logsumexp(log_prior), abs=1e-5)
    assert found.log_joint == pytest.approx(special.logsumexp(log_prior + stats.norm.logpdf(90, N, 1)), abs=1e-5)


def test_draws_of_a_large_count_follow_its_posterior():
    with pm.Model() as model:
        pm.Binomial("y", pm.Poisson("n", 50_000), 0.2, observed=9000)
    unseen = SummedOut(Density(model)).complete(np.zeros((2000, 1)), np.random.default_rng(1))[:, 0] - 9000
    assert stats.kstest(unseen, stats.poisson(40_000).cdf).pvalue > 1e-3


REFUSED = {
    "a spike between the nodes": lambda: 5.0 * pm.math.neq(pm.Poisson("n", 2000), 2001),
    "beyond the ladder": lambda: pm.Poisson("n", 1e13) / 1e13,
    "a mixture": lambda: pm.Mixture("n", [0.5, 0.5], pm.Poisson.dist([3000, 9000])),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_sum_that_cannot_be_vouched_for_is_refused(name):
    with pm.Model() as model:
        pm.Normal("y", REFUSED[name](), 1, observed=0.0)
    with pytest.raises(bm.ModelError, match=r"'n'.*(window|component)"):
        bm.evidence(model, random_seed=1)
