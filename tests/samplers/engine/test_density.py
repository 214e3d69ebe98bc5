"""The batched density against PyMC's own, one point at a time, on models as users write them."""

import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from pytensor.conditional.op import ifelse
from pytensor.scan import until
from pytensor.sparse import as_sparse_variable, structured_dot
from scipy import sparse, stats

import bayesmodels as bm
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine import function
from bayesmodels.samplers.recognition.fingerprint import fingerprint
from bayesmodels.samplers.starts import near_initial_point, scattered_points
from benchmarks.problems import learner

RNG = np.random.default_rng(0)
Y, X, GROUP = RNG.normal(size=12), RNG.normal(size=(12, 3)), RNG.integers(4, size=12)


def grouped():
    model = pm.modelcontext(None)
    model.add_coord("site", list("abcd"))
    effect = pm.ZeroSumNormal("effect", pm.HalfNormal("spread"), dims="site")
    mean = effect[pm.Data("group", GROUP)] + pm.Data("x", X) @ pm.Laplace("beta", 0, 1, shape=3)
    pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), mu=mean, sigma=pm.Uniform("sigma", 0.1, 5), observed=Y)


def two_taps():
    a = pm.Uniform("a", -0.5, 0.5, shape=2)
    path, squares = pytensor.scan(
        lambda x, old, new, a: (a[0] * old + a[1] * pt.tanh(new) + x, new**2),
        sequences=[pt.as_tensor(Y)],
        outputs_info=[{"initial": pm.Normal("start", shape=2), "taps": [-2, -1]}, None],
        non_sequences=[a],
        return_updates=False,
    )
    pm.Normal("y", path, 1 + squares, observed=Y)


def data_inside_the_loop():
    rate, y = pm.Beta("rate", 2, 2), pt.as_tensor(Y)
    step = lambda t, level, rate: level + rate * (y[t] - level)  # noqa: E731
    pm.Normal("y", pytensor.scan(step, [pt.arange(12)], [pt.zeros(())], [rate], return_updates=False), observed=Y)


def ragged_loop():
    halve = lambda x: (x / 2, until(x < 0.1))  # noqa: E731
    path = pytensor.scan(halve, outputs_info=[pm.LogNormal("x")], n_steps=50, return_updates=False)
    pm.Potential("fit", -path.sum())


def time_series():
    pm.AR(
        "y",
        pm.Normal("rho", 0, 0.3, shape=2),
        sigma=pm.HalfNormal("s"),
        init_dist=pm.Normal.dist(),
        observed=Y,
    )
    pm.Normal("z", pm.GaussianRandomWalk("walk", sigma=0.5, init_dist=pm.Normal.dist(), steps=11), observed=Y)


def mixture():
    means = pm.Normal("means", [-1, 0, 1], transform=pm.distributions.transforms.ordered, initval=[-1, 0, 1])
    pm.NormalMixture("y", w=pm.Dirichlet("w", np.ones(3)), mu=means, sigma=1, observed=Y)
    pm.OrderedLogistic("grade", eta=X[:, 0] * pm.Normal("b"), cutpoints=means, observed=GROUP)


def correlated():
    chol, *_ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("y", pm.Normal("mean", shape=3), chol=chol, observed=X)


def censored_and_counts():
    scale = pm.LogNormal("scale")
    pm.Censored("y", pm.Normal.dist(0, scale), lower=None, upper=0.5, observed=np.minimum(Y, 0.5))
    pm.ZeroInflatedNegativeBinomial("k", psi=pm.Beta("psi", 2, 2), mu=scale, alpha=2, observed=GROUP)


def tensors():
    w = pm.Normal("w", shape=(3, 2))
    hidden = pt.special.softmax(X @ w, axis=1).cumsum(0)
    mean = (
        pt.einsum("ij,kj->i", hidden, w) + pt.sort(w.ravel())[GROUP] + w.T[w[0].argmax(), 1] + pt.max(w) * pt.prod(w[1])
    )
    pm.Normal("y", mean[::-1] + pt.zeros(12)[GROUP].inc(w[0, 0]) + pt.repeat(w[:, 0], 4), observed=Y)


def branches_and_algebra():
    a = pm.Normal("a", shape=(2, 2))
    size = ifelse(a[0, 0] > 0, pt.linalg.det(a), pt.linalg.solve(a @ a.T + np.eye(2), a[0]).sum())
    pm.Normal("y", size + pt.as_tensor(Y)[a[1, 1] < Y].sum(), observed=Y)


def sparse_design():
    pm.Normal(
        "y", structured_dot(as_sparse_variable(sparse.csr_matrix(X)), pm.Normal("w", shape=(3, 1)))[:, 0], observed=Y
    )


def custom():
    pm.CustomDist("y", pm.Normal("mu"), logp=lambda y, mu: -pt.abs(y - mu * X[:, 0]) - np.log(2), observed=Y)


def named_dimensions():
    import pymc.dims as pmd

    pm.modelcontext(None).add_coords({"case": range(12), "feature": range(3)})
    mean = (pmd.Data("x", X, dims=("case", "feature")) * pmd.Normal("beta", dims="feature")).sum("feature")
    pmd.Normal("y", mean, pmd.HalfNormal("sigma"), observed=pmd.as_xtensor(Y, dims="case"))


ZOO = [
    grouped,
    two_taps,
    data_inside_the_loop,
    ragged_loop,
    time_series,
    mixture,
    correlated,
    censored_and_counts,
    tensors,
    sparse_design,
    branches_and_algebra,
    custom,
    named_dimensions,
]


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("write", ZOO)
def test_values_and_gradients_match_pymc(write):
    with pm.Model() as model:
        write()
    density = Density(model)
    points = near_initial_point(density, 5, np.random.default_rng(1))
    logp, dlogp = model.compile_logp(mode="FAST_COMPILE"), model.compile_dlogp(mode="FAST_COMPILE")
    log_prior, log_likelihood, gradient = density.gradient(points)
    np.testing.assert_allclose(density.log_joint(points), log_prior + log_likelihood)
    for point, value, slope in zip(points, log_prior + log_likelihood, gradient, strict=True):
        named = {
            model.rvs_to_values[model[n]].name: point[at].reshape(density.shapes[n]) for n, at in density.slices.items()
        }
        np.testing.assert_allclose(value, logp(named), rtol=1e-6)
        np.testing.assert_allclose(slope, dlogp(named), rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(density.unconstrain(density.constrain(points)), points, atol=1e-8)


def test_a_python_black_box_needs_no_gradient():
    @wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def log_likelihood(mu):
        return np.array(-0.5 * ((Y - mu) ** 2).sum() - 6 * np.log(2 * np.pi))

    with pm.Model() as model:
        pm.Potential("fit", log_likelihood(pm.Normal("mu")))
    exact = stats.multivariate_normal.logpdf(Y, cov=np.eye(12) + 1)
    for method in ("auto", "laplace"):
        found = bm.evidence(model, method, random_seed=1)
        assert abs(found.log_z - exact) < 4 * found.mcse + 1e-3
    with pytest.raises(bm.ModelError, match="gradient"):
        bm.fit(model, "nuts")


@pytest.mark.parametrize("write", [grouped, named_dimensions])
def test_nutpie_sees_the_same_density(write):
    with pm.Model() as model:
        write()
    with warnings.catch_warnings(action="ignore"):  # a short run
        idata = bm.fit(model, draws=20, tune=50, chains=1, random_seed=1).idata
    density = Density(model)
    points = density.unconstrain({name: idata.posterior[name].values[0] for name in density.names})
    np.testing.assert_allclose(density.log_joint(points), idata.sample_stats["lp"].values[0], rtol=1e-6)


def test_subjects_and_trial_counts_share_one_compilation():
    def use(model):
        density = Density(model)
        density.gradient(scattered_points(density, 4, np.random.default_rng(0)))
        return density

    first = use(learner(150, seed=1)[0])
    compiled = set(function._PROGRAMS)
    second = use(learner(190, seed=2)[0])
    assert second.blueprint is first.blueprint
    assert set(function._PROGRAMS) == compiled
    assert fingerprint(first) != fingerprint(second)


@pytest.mark.parametrize("size", [1, 2, 9, 40])
@pytest.mark.parametrize("bound", [1.0, 2.0, 2.7])
def test_numbers_of_an_earlier_model_never_leak(size, bound):
    """Data, priors computed from them, transforms' bounds and closures all differ between these models."""
    y = np.random.default_rng(size).normal(size=size)
    with pm.Model() as model:
        mu = pm.Normal("mu", y.mean(), bound, transform=pm.distributions.transforms.Interval(-bound, bound), initval=0)
        pm.Normal("y", mu, observed=y)
    with pm.Model() as closure:
        pm.CustomDist("y", pm.Normal("mu"), logp=lambda value, mu: -bound * (value - mu) ** 2, observed=y)
    at_zero = stats.norm.logpdf(0, y.mean(), bound) + np.log(bound / 2) + stats.norm.logpdf(y).sum()
    assert Density(model).log_joint(np.zeros((1, 1))) == pytest.approx(at_zero)
    assert Density(closure).terms(np.zeros((1, 1)))[1] == pytest.approx(-bound * (y**2).sum())


def test_the_model_is_unchanged_and_new_data_are_seen():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), observed=pm.Data("data", Y))
    before = pytensor.dprint(model.basic_RVs, file="str"), list(model.named_vars)
    old = Density(model)
    bm.evidence(model, random_seed=1)
    assert (pytensor.dprint(model.basic_RVs, file="str"), list(model.named_vars)) == before
    pm.set_data({"data": Y[:10] + 1}, model)
    assert Density(model).terms(np.zeros((1, 1)))[1] == pytest.approx(stats.norm.logpdf(Y[:10] + 1).sum())
    assert old.terms(np.zeros((1, 1)))[1] == pytest.approx(stats.norm.logpdf(Y).sum())


def test_prior_draws_follow_the_prior_given_observed_parents():
    with pm.Model() as model:
        scale = pm.Gamma("scale", 3, 2)
        pm.Normal("x", pm.Normal("seen", observed=4.0), scale, shape=2)
    density = Density(model)
    draws = density.constrain(density.prior_draws(4000, np.random.default_rng(1)))
    assert stats.kstest(draws["scale"], stats.gamma(3, scale=0.5).cdf).pvalue > 1e-3
    assert stats.kstest((draws["x"][:, 1] - 4) / draws["scale"], "norm").pvalue > 1e-3


@pytest.mark.parametrize(
    ("variable", "mean"),
    [
        (lambda n: pm.Binomial("k", n, 0.5), 1.5),
        (lambda n: pm.BetaBinomial("k", n=n, alpha=1, beta=1), 1.5),
        (lambda n: pm.ZeroInflatedBinomial("k", n=n, psi=0.5, p=0.5), 0.75),
        (lambda n: pm.Multinomial("k", n, [0.5, 0.5]), 1.5),
        (lambda n: pm.DirichletMultinomial("k", n, [1.0, 1.0]), 1.5),
        (lambda n: pm.HyperGeometric("k", 2 * n, n, n), 1.5),
        (lambda n: pm.DiscreteUniform("k", 0 * n, n), 1.5),
    ],
)
def test_counts_may_be_held_as_floats(variable, mean):
    with pm.Model() as model:
        variable(pm.Data("n", 3.0))
    drawn = Density(model).prior_draws(4000, np.random.default_rng(0))[:, 0]
    assert abs(drawn.mean() - mean) < 4 * stats.sem(drawn)
