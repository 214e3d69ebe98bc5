"""Parts of a posterior that draws alone do not find: narrow peaks, branches, long tails and thin supports."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import bayesmodels as bm
from benchmarks import problems

pytestmark = pytest.mark.slow


def assert_right(found, exact):
    assert abs(found.log_z - exact) < 4 * found.mcse + 1e-4
    assert found.mcse < 0.02
    assert not found.warnings


def in_a_study(model, count):
    """The same model as many subjects, each with a seed of its own."""
    study = bm.study({"model": lambda _: model}, dict.fromkeys(range(count), 0), cores=1, random_seed=1)
    return study.log_z["model"].to_numpy(), study.mcse["model"].to_numpy()


def two_peaks(size, half_width, peaks):
    with pm.Model() as model:
        x = pm.Uniform("x", -half_width, half_width, shape=size)
        terms = [np.log(mass) + pm.logp(pm.Normal.dist(at, sd), x).sum() for mass, at, sd in peaks]
        pm.Potential("likelihood", pt.logaddexp(*terms))
    inside = sum(mass * np.diff(stats.norm.cdf([-half_width, half_width], at, sd))[0] ** size for mass, at, sd in peaks)
    return model, np.log(inside) - size * np.log(2 * half_width)


@pytest.mark.parametrize("size", [6, 12])
def test_a_narrow_peak_at_the_centre_of_the_prior(size):
    model, exact = two_peaks(size, 10, [(0.2, 0, 0.45), (1, 6, 1)])
    assert_right(bm.evidence(model, tolerance=0.01, random_seed=1), exact)


@pytest.mark.parametrize(("size", "offset"), [(6, 0.031), (20, 0), (20, 0.031)])
def test_a_spike_inside_a_slab(size, offset):
    model, exact = two_peaks(size, 0.5, [(100, offset, 0.01), (1, 0, 0.1)])
    assert_right(bm.evidence(model, random_seed=1), exact)


@pytest.mark.parametrize("size", [5, 30])
def test_a_narrow_branch_of_a_discrete_variable(size):
    y = np.random.default_rng(0).normal(size=size)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", shape=size), pt.switch(pm.Bernoulli("precise", 0.5), 0.02, 1.0), observed=y)
    exact = np.logaddexp(*[stats.norm.logpdf(y, 0, np.hypot(1, sd)).sum() for sd in (0.02, 1)]) - np.log(2)
    assert_right(bm.evidence(model, random_seed=1), exact)


def test_a_study_counts_a_cauchy_tail():
    x, angles = np.linspace(-1, 1, 10), np.pi * ((np.arange(1500) + 0.5) / 1500 - 0.5)
    with pm.Model() as separated:
        pm.Bernoulli("y", logit_p=pm.Cauchy("a", 0, 2.5) + pm.Cauchy("slope", 0, 2.5) * x, observed=x > 0)
    values = 2.5 * np.tan(angles)
    each = [special.log_expit((a + values[:, None] * x) * np.sign(x)).sum(1) for a in values]
    log_z, mcse = in_a_study(separated, 60)
    z = (log_z - special.logsumexp(each) + 2 * np.log(len(values))) / mcse
    assert abs(z.mean()) < 4 / np.sqrt(len(z))
    assert np.abs(z).max() < 4.5


def test_the_far_end_of_a_curved_ridge_is_counted():
    rng, t = np.random.default_rng(6), np.linspace(0, 5, 60)
    drifts = np.cos(np.pi * np.outer(t / 5, [0, 2, 3]))
    y = 2 * np.exp(-t / 0.8) + drifts @ rng.normal(0, 0.5, 3) + 0.3 * rng.normal(size=60)
    with pm.Model() as model:
        decay = pm.Normal("a") * pt.exp(-t / pm.LogNormal("tau"))
        pm.Normal("y", decay + drifts @ pm.Normal("b", shape=3), 0.3, observed=y)
    u = np.linspace(-6, 6, 300)
    designs = [np.column_stack([np.exp(-t * np.exp(-each)), drifts]) for each in u]
    given = [stats.multivariate_normal.logpdf(y, cov=x @ x.T + 0.09 * np.eye(60)) for x in designs]
    found = [bm.evidence(model, tolerance=0.005, random_seed=seed) for seed in range(16)]
    z = np.array([(each.log_z - problems.log_integral(given + stats.norm.logpdf(u), u)) / each.mcse for each in found])
    assert abs(z.mean()) < 4 / np.sqrt(len(z))


@pytest.mark.parametrize("size", [7, 14])
def test_an_order_constraint_as_the_likelihood(size):
    with pm.Model() as model:
        x = pm.Gamma("x", 3, 1, shape=size, initval=np.linspace(4, 1, size))
        pm.Potential("ranking", pt.switch(pt.any(x[1:] > x[:-1]), -np.inf, 0))
    assert_right(bm.evidence(model, tolerance=0.005, random_seed=1), -special.gammaln(size + 1))


def test_an_order_constraint_in_the_prior():
    """The evidence of an informative hypothesis is the unconstrained one, times its posterior over its prior chance."""
    y, rng = np.linspace(-3, 3, 8), np.random.default_rng(1)
    with pm.Model() as model:
        means = pm.Normal("means", 0, 2, shape=8, initval=y)
        pm.Potential("rising", pt.switch(pt.all(pt.diff(means) > 0), 0, -np.inf))
        pm.Normal("y", means, 0.5, observed=y)
    is_rising = (np.diff(rng.normal(y * 4 / 4.25, 4.25**-0.5, (10**6, 8))) > 0).all(1)
    exact = stats.norm.logpdf(y, 0, 4.25**0.5).sum() + np.log(is_rising.mean()) + special.gammaln(9)
    found = bm.evidence(model, potentials="prior", tolerance=0.005, random_seed=1)
    assert abs(found.log_z - exact) < 4 * np.hypot(found.mcse, is_rising.sum() ** -0.5) < 0.03


def test_a_constraint_that_allows_either_direction_keeps_both():
    with pm.Model() as model:
        steps = pt.diff(pm.Normal("x", shape=4, initval=np.arange(4.0)))
        pm.Potential("monotone", pt.switch(pt.all(steps > 0) | pt.all(steps < 0), 0, -np.inf))
    assert_right(bm.evidence(model, tolerance=0.01, random_seed=1), np.log(2 / 24))


def test_a_rough_patch_with_no_peak_to_climb():
    """Beside a smooth peak, a band of fine spikes holds a third of the mass."""

    def log_likelihood(x, xp):
        spikes = 12 * (xp.cos(3001 * x[0]) * xp.cos(2003 * x[1]) - 1) - ((x[0] - 3) ** 2 + x[1] ** 2) / 0.5
        return xp.logaddexp(-((x[0] + 3) ** 2 + x[1] ** 2) / 0.02, spikes - 0.3)

    with pm.Model() as model:
        pm.Potential("likelihood", log_likelihood(pm.Normal("x", 0, 10, shape=2), pt))
    heights = [(0.01, 1), (0.25, np.exp(-0.3) * special.i0e(6) ** 2)]  # the spikes' mean is known in closed form
    exact = np.log(sum(2 * np.pi * v * h * stats.norm.pdf([3, 0], 0, (100 + v) ** 0.5).prod() for v, h in heights))
    log_z, mcse = in_a_study(model, 3)
    assert (np.abs(log_z - exact) < 4 * mcse).all()


@pytest.mark.parametrize("either", [lambda d: pt.all(d > 0) | pt.all(d < 0), lambda d: pt.all(d[1:] * d[:-1] > 0)])
def test_a_rare_choice_of_orders_is_refused(either):
    with pm.Model() as model:
        a, b = (pt.diff(pm.Normal(name, shape=5, initval=np.arange(5.0))) for name in "ab")
        pm.Potential("orders", pt.switch(either(a) & pt.all(b > 0), 0, -np.inf))
    with pytest.raises(bm.ModelError, match="several orders"):
        bm.evidence(model, random_seed=1)


@pytest.mark.parametrize(("size", "mean", "sd"), [(2, 1, 0.05), (2, 1, 0.2), (3, 0, 0.2), (4, 1.5, 0.2)])
def test_a_study_finds_every_sign_of_a_square(size, mean, sd):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", mean, 1, shape=size) ** 2, sd, observed=np.ones(size))
    x = np.linspace(-3, 3, 6001)
    exact = size * problems.log_integral(stats.norm.logpdf(x, mean) + stats.norm.logpdf(1, x**2, sd), x)
    log_z, mcse = in_a_study(model, 9)
    assert (np.abs(log_z - exact) < 4.5 * mcse + 0.002).all()


def sinusoid(span, has_phase=False):
    """A short period among thousands of aliases. Given the frequency, the evidence is that of a regression."""
    rng = np.random.default_rng(0)
    t = rng.uniform(-span / 2, span / 2, 25)
    y = 2 * np.cos(5.3 * t) + np.sin(5.3 * t) + 0.6 * rng.normal(size=len(t))
    with pm.Model() as model:
        angles, weights = pt.exp(pm.Uniform("log_frequency", -6, 2)) * t, pm.Normal("weights", 0, 3, shape=3)
        if has_phase:  # the weights can undo it, so the evidence stays and the peak becomes a helix
            angles += pm.Uniform("phase", 0, 4 * np.pi)
        pm.Normal("y", weights[0] * pt.cos(angles) + weights[1] * pt.sin(angles) + weights[2], 0.6, observed=y)
    frequencies = 5.3 + np.linspace(-3, 3, 300) / span  # the aliases hold under a millionth
    designs = [np.column_stack([np.cos(each * t), np.sin(each * t), np.ones(len(t))]) for each in frequencies]
    given = [stats.multivariate_normal.logpdf(y, cov=9 * x @ x.T + 0.36 * np.eye(len(t))) for x in designs]
    return model, problems.log_integral(np.array(given) - np.log(8 * frequencies), frequencies)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_needle_among_aliases_is_found(seed):
    model, exact = sinusoid(10_000)
    assert_right(bm.evidence(model, "bridge", tolerance=0.01, budget=6, random_seed=seed), exact)


@pytest.mark.filterwarnings("ignore::bayesmodels.TrustWarning")
@pytest.mark.parametrize("seed", [1, 2])
def test_a_needle_that_is_a_long_ridge_is_counted_to_its_ends(seed):
    model, exact = sinusoid(10_000, has_phase=True)
    found = bm.evidence(model, "bridge", tolerance=0.02, budget=6, random_seed=seed)
    assert abs(found.log_z - exact) < 4 * found.mcse
    assert abs(found.log_z - exact) < 0.5  # chains from the summit alone are nearly 2 low


def test_aliases_too_many_to_visit_leave_a_doubt_that_covers_the_needle():
    model, exact = sinusoid(10**7)
    with pytest.warns(bm.TrustWarning, match="more modes"):
        found = bm.evidence(model, "bridge", tolerance=0.1, budget=2, random_seed=1)
    assert abs(found.log_z - exact) < 4 * found.mcse


def test_a_thin_ridge_is_not_taken_for_several_peaks():
    """Years that are not centred tie the intercept to the slope."""
    years, u = 4000 + np.arange(60.0), np.linspace(-1, 1.2, 200)
    y = 9 + 0.02 * (years - 4030) + np.random.default_rng(0).normal(size=60)
    with pm.Model() as model:
        line = pm.Normal("intercept", 0, 100) + pm.Normal("slope", 0, 0.03) * years
        pm.Normal("y", line, pm.LogNormal("sd"), observed=y)
    shared = 100**2 + 0.03**2 * np.outer(years, years)
    given = [stats.multivariate_normal.logpdf(y, cov=shared + np.exp(2 * each) * np.eye(60)) for each in u]
    exact = problems.log_integral(given + stats.norm.logpdf(u), u)
    for seed in range(12):
        assert_right(bm.evidence(model, "importance", random_seed=seed), exact)
