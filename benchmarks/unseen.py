"""Ten models with exact log evidence that played no part in the design of the estimator.

``PROBLEMS[name]()`` returns ``(model, log_evidence)``. Each value comes from a closed form or from
quadrature in SciPy, never from PyMC's own log density.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats


def log_integral(log_values, *axes, axis=None):
    """Log of a Riemann sum over evenly spaced axes."""
    return special.logsumexp(log_values, axis=axis) + sum(np.log(a[1] - a[0]) for a in axes)


def on_log_scale(prior, u):
    return prior.logpdf(np.exp(u)) + u


def spectral_normal(y, values, vectors):
    """The log density of N(0, vectors diag(values) vectors'), for many sets of values at once."""
    return stats.norm.logpdf(vectors.T @ y, 0, np.sqrt(values)).sum(-1)


def state_space(steps=80):
    """A random walk seen through noise, with both scales unknown."""
    rng = np.random.default_rng(1)
    y = 0.4 * rng.normal(size=steps).cumsum() + 0.8 * rng.normal(size=steps)
    with pm.Model() as model:
        drift, noise = pm.HalfNormal("drift", 1), pm.HalfNormal("noise", 1)
        level = pm.GaussianRandomWalk("level", sigma=drift, init_dist=pm.Normal.dist(0, drift), shape=steps)
        pm.Normal("y", level, noise, observed=y)
    values, vectors = np.linalg.eigh(np.minimum.outer(np.arange(steps), np.arange(steps)) + 1.0)
    u = np.linspace(-7, 2, 400)
    fit = spectral_normal(y, np.exp(2 * u)[:, None, None] * values + np.exp(2 * u)[:, None], vectors)
    prior = on_log_scale(stats.halfnorm(), u)
    return model, log_integral(fit + prior + prior[:, None], u, u)


def horseshoe(size=20):
    """A few large means among many zeros, written non-centred."""
    y = np.random.default_rng(2).normal(size=size) + np.r_[5, -6, 4, np.zeros(size - 3)]
    with pm.Model() as model:
        scale = pm.HalfCauchy("overall", 0.5) * pm.HalfCauchy("own", 1, shape=size)
        pm.Normal("y", scale * pm.Normal("z", shape=size), 1, observed=y)
    u = np.linspace(-22, 22, 600)
    sd = np.sqrt(1 + np.exp(2 * (u[:, None] + u)))
    each = [log_integral(stats.norm.logpdf(x, 0, sd) + on_log_scale(stats.halfcauchy(), u), u, axis=1) for x in y]
    return model, log_integral(sum(each) + on_log_scale(stats.halfcauchy(scale=0.5), u), u)


def frequency(size=120):
    """A sinusoid sampled too slowly: six narrow aliases among hundreds of side lobes."""
    t = np.arange(size)
    y = 0.9 * np.sin(2 * np.pi * 0.137 * t + 1) + np.random.default_rng(3).normal(size=size)
    with pm.Model() as model:
        phase, amplitude = 2 * np.pi * pm.Uniform("frequency", 0, 3) * t, pm.Normal("amplitude", shape=2)
        pm.Normal("y", amplitude[0] * pt.sin(phase) + amplitude[1] * pt.cos(phase), 1, observed=y)
    grid = (np.arange(20_000) + 0.5) / 20_000  # one period, which the prior repeats three times
    x = np.stack([f(2 * np.pi * grid[:, None] * t) for f in (np.sin, np.cos)], axis=1)
    precision, pull = np.eye(2) + x @ x.transpose(0, 2, 1), x @ y
    gain = (pull * np.linalg.solve(precision, pull[..., None])[..., 0]).sum(1) - np.linalg.slogdet(precision)[1]
    return model, stats.norm.logpdf(y).sum() + log_integral(gain / 2, grid)


def signs(pairs=5):
    """Only products are observed, so each pair can change sign: 32 curved modes."""
    y = np.random.default_rng(4).choice([-1, 1], pairs) * np.linspace(2, 4, pairs)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", shape=pairs) * pm.Normal("b", shape=pairs), 0.3, observed=y)
    a = np.linspace(-9, 9, 4001)
    each = stats.norm.logpdf(y[:, None], 0, np.sqrt(a**2 + 0.09)) + stats.norm.logpdf(a)
    return model, log_integral(each, a, axis=1).sum()


def labels():
    """Four clusters so far apart that each point's label is certain, up to the 24 ways of naming them."""
    rng, counts = np.random.default_rng(5), np.array([15, 25, 30, 40])
    clusters = [rng.normal(centre, 1, count) for centre, count in zip([-21, -7, 7, 21], counts, strict=True)]
    with pm.Model() as model:
        weights, means = pm.Dirichlet("weights", np.ones(4)), pm.Normal("means", 0, 20, shape=4)
        pm.NormalMixture("y", w=weights, mu=means, sigma=1, observed=np.concatenate(clusters))
    fit = sum(stats.multivariate_normal.logpdf(y, cov=np.eye(len(y)) + 400) for y in clusters)
    shares = special.gammaln(counts + 1).sum() + special.gammaln(4) - special.gammaln(counts.sum() + 4)
    return model, fit + shares + np.log(24)


def raw_units(size=150):
    """A regression on calendar year, income and the like, with nothing centred or scaled."""
    rng = np.random.default_rng(6)
    year, age = rng.integers(1990, 2021, size), rng.uniform(18, 80, size)
    dose = rng.uniform(0, 1e-3, size)
    x = np.column_stack(
        [np.ones(size), year, age, age**2, rng.lognormal(10.5, 0.5, size), dose, rng.normal(size=(size, 4))]
    )
    y = x @ np.r_[-900, 0.5, 2, -0.02, 3e-4, 4000, 1, 0, 0, -2] + 5 * rng.normal(size=size)
    with pm.Model() as model:
        precision = pm.Gamma("precision", 1, 10)
        pm.Normal("y", x @ pm.Normal("beta", 0, 1000 / pt.sqrt(precision), shape=10), tau=precision, observed=y)
    r = np.linalg.qr(np.block([[x, y[:, None]], [np.eye(10) / 1000, np.zeros((10, 1))]]), mode="r").diagonal()
    volume = -np.log(np.abs(1000 * r[:-1])).sum() - size / 2 * np.log(2 * np.pi)
    return model, volume + np.log(10) + special.gammaln(1 + size / 2) - (1 + size / 2) * np.log(10 + r[-1] ** 2 / 2)


def gaussian_process(size=25):
    """A latent Gaussian process with unknown amplitude and length."""
    rng = np.random.default_rng(7)
    x = np.sort(rng.uniform(0, 10, size))
    y = np.sin(x) + 0.4 * rng.normal(size=size)
    with pm.Model() as model:
        cov = pm.HalfNormal("amplitude") ** 2 * pm.gp.cov.Matern32(1, ls=pm.LogNormal("length", 0.5, 0.5))
        pm.Normal("y", pm.gp.Latent(cov_func=cov).prior("f", x[:, None]), 0.4, observed=y)
    u, rows = np.linspace(-4, 4, 200), []
    for length in np.exp(u):
        distance = np.sqrt(3) * np.abs(x[:, None] - x) / length
        values, vectors = np.linalg.eigh((1 + distance) * np.exp(-distance))
        rows.append(spectral_normal(y, np.exp(2 * u)[:, None] * values + 0.16 + 1e-6, vectors))
    prior = stats.norm.logpdf(u, 0.5, 0.5)[:, None] + on_log_scale(stats.halfnorm(), u)
    return model, log_integral(np.array(rows) + prior, u, u)


def random_intercepts(groups, each, seed=8):
    """Balanced groups, with both scales unknown."""
    rng = np.random.default_rng(seed)
    y = 1 + 0.7 * rng.normal(size=(groups, 1)) + 1.5 * rng.normal(size=(groups, each))
    with pm.Model() as model:
        mean, between, within = (
            pm.Normal("mean", 0, 3),
            pm.HalfNormal("between", 2),
            pm.HalfNormal("within", 2),
        )
        effect = pm.Normal("effect", mean, between, shape=groups)
        pm.Normal("y", effect[np.arange(groups).repeat(each)], within, observed=y.ravel())
    u, v = np.linspace(-3, 2, 1500), np.linspace(-0.5, 1.2, 1500)
    noise, means = np.exp(2 * v), y.mean(1)
    spread = np.exp(2 * u)[:, None] + noise / each
    fit = (
        -groups * (each - 1) / 2 * np.log(2 * np.pi * noise)
        - y.var(1).sum() * each / (2 * noise)
        - groups / 2 * np.log(each)
    )
    fit = fit - (groups - 1) / 2 * np.log(2 * np.pi * spread) - groups * means.var() / (2 * spread) - np.log(groups) / 2
    fit += stats.norm.logpdf(means.mean(), 0, np.sqrt(9 + spread / groups))
    prior = stats.halfnorm(scale=2)
    return model, log_integral(fit + on_log_scale(prior, u)[:, None] + on_log_scale(prior, v), u, v)


def lasso(size=30):
    """Laplace priors with a shared scale, on an orthogonal design."""
    rng = np.random.default_rng(9)
    x = np.linalg.qr(rng.normal(size=(100, size)))[0]
    y = x @ (rng.normal(0, 4, size) * (rng.random(size) < 0.3)) + rng.normal(size=100)
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Laplace("beta", 0, pm.Exponential("scale", 1), shape=size), 1, observed=y)
    u, z = np.linspace(-6, 4, 1000), (x.T @ y)[:, None]
    rate = np.exp(-u)
    sides = [sign * rate * z + special.log_ndtr(-sign * z - rate) for sign in (-1, 1)]
    each = np.log(rate / 2) + rate**2 / 2 + np.logaddexp(*sides)
    rest = -(100 - size) / 2 * np.log(2 * np.pi) - (y @ y - (z**2).sum()) / 2
    return model, rest + log_integral(each.sum(0) + on_log_scale(stats.expon(), u), u)


def pooled_rates(units=60):
    """Binomial rates with a Beta population, many of them with no event."""
    rng = np.random.default_rng(10)
    trials = rng.integers(5, 40, units)
    events = rng.binomial(trials, rng.beta(1.5, 12, units))
    with pm.Model() as model:
        mean, weight = pm.Beta("mean", 1, 1), pm.LogNormal("weight", 2, 1.5)
        pm.Binomial(
            "events",
            trials,
            pm.Beta("rate", mean * weight, (1 - mean) * weight, shape=units),
            observed=events,
        )
    u, v = np.linspace(-5, 1, 250), np.linspace(-3, 12, 250)
    mean, weight = special.expit(u)[:, None, None], np.exp(v)[:, None]
    fit = stats.betabinom.logpmf(events, trials, mean * weight, (1 - mean) * weight).sum(-1)
    return model, log_integral(fit + stats.logistic.logpdf(u)[:, None] + stats.norm.logpdf(v, 2, 1.5), u, v)


def many_observations():
    return random_intercepts(groups=40, each=200)


PROBLEMS = {
    problem.__name__: problem
    for problem in (
        state_space,
        horseshoe,
        frequency,
        signs,
        labels,
        raw_units,
        gaussian_process,
        many_observations,
        lasso,
        pooled_rates,
    )
}
