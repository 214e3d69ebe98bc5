"""The hazards and the evidences a second time, wherever ``pymc.dims`` can spell them. The answers are the same."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
from pymc.dims.distributions import transforms
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from scipy import special, stats

import bayesmodels as bm
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.recognition.hazards import suspects
from benchmarks import problems
from tests import hazard_cases as cases
from tests.hazard_cases import TRIPLE, Y
from tests.samplers.recognition.test_hazards import REFUSED, assert_right

SPELLINGS = {}


def spelling(write):
    SPELLINGS[write.__name__] = write
    return write


def along(dim, values):
    model = pm.modelcontext(None)
    if dim not in model.coords:
        model.add_coord(dim, range(len(values)))
    return pmd.as_xtensor(np.asarray(values), dims=(dim,))


def observe(mean, sd=1, y=Y):
    pmd.Normal("y", mean, sd, observed=along("trial", y))


def modelled(write, *arguments):
    with pm.Model() as model:
        write(*arguments)
    return model


@spelling
def zero_sum():
    y = along("trial", TRIPLE)
    pmd.Normal("y", pmd.ZeroSumNormal("effect", 2.0, core_dims="trial", dims="trial"), 1, observed=y)


@spelling
def von_mises():
    pmd.VonMises("y", pmd.VonMises("direction", 0.0, 0.5), 2.0, observed=along("trial", [2.9, -3.0, 2.4, -2.6]))


@spelling
def log_on_normal():
    observe(pmd.Normal("mu", 0, 1, transform=transforms.log_transform, initval=1.0))


@spelling
def transform_on_observed():
    pmd.Normal("y", pmd.Normal("mu"), 1, observed=along("trial", [0.5, 1, 2]), transform=transforms.log_transform)


@spelling
def no_transform():
    pmd.Binomial("k", 20, pmd.Beta("rate", 1, 1, default_transform=None), observed=pmd.as_xtensor(0))


@spelling
def truncated_and_censored():
    rate = pmd.as_xtensor(pm.Truncated("rate", pm.Gamma.dist(2, 1), upper=2))
    pmd.Censored("y", pmd.Exponential.dist(rate), upper=2, observed=along("trial", [0.4, 2, 1.1, 2]))


@spelling
def spike_and_slab():
    observe(pmd.Censored("mu", pmd.Normal.dist(), lower=0.0))


@spelling
def random_bound():
    observe(pmd.Uniform("mu", 0, pmd.Gamma("upper", 2, 1), default_transform=None))


@spelling
def negative_scale():
    observe(0, pmd.Normal("sigma", 0.5, 1))


@spelling
def flat_prior():
    observe(pmd.Flat("mu"))


@spelling
def potential_likelihood():
    pmd.Potential("fit", -((along("trial", Y) - pmd.Normal("mu")) ** 2 + np.log(2 * np.pi)) / 2)


@spelling
def potential_constraint():
    observe(mu := pmd.Normal("mu", initval=1.0))
    pmd.Potential("positive", pmd.math.where(mu > 0, 0.0, -np.inf))


@spelling
def potential_prior():
    observe(mu := pmd.Normal("mu"))
    pmd.Potential("shrink", -1.5 * mu**2)


@spelling
def custom_prior_unnormalised():
    observe(pmd.CustomDist("mu", 2.0, logp=lambda x, sd: -0.5 * (x / sd) ** 2))


@spelling
def gp_marginal():
    x, y = np.linspace(-2, 2, len(Y))[:, None], along("trial", Y)
    kernel, noise = (pmd.as_xtensor(a, dims=("trial", "other")) for a in (np.exp(-((x - x.T) ** 2) / 2), np.eye(5) / 4))
    cov = pmd.HalfNormal("amplitude") ** 2 * kernel + noise
    pmd.MvNormal("y", 0 * y, cov, core_dims=("trial", "other"), observed=y)


@spelling
def latent_below_observed():
    observe(pmd.Normal("mu", pmd.Normal("first", 0, 1, observed=pmd.as_xtensor(2.5)), 0.5), y=Y + 2)


@spelling
def bernoulli_inclusion():
    observe(pmd.Bernoulli("included", 0.3) * pmd.Normal("mu"))


@spelling
def categorical_labels():
    y = along("trial", TRIPLE)
    label = pmd.Categorical("label", along("class", [0.2, 0.3, 0.5]), core_dims="class", dims="trial")
    pmd.Normal("y", along("class", [-1.0, 0, 2]).isel({"class": label}), 1, observed=y)


@spelling
def initval():
    observe(pmd.Normal("mu", 0, 10, initval=0.5))


@spelling
def vague_gamma():
    observe(0, pmd.Gamma("precision", 0.001, 0.001) ** -0.5)


@spelling
def vague_gamma_no_events():
    pmd.Poisson("y", pmd.Gamma("rate", 0.001, 0.001), observed=along("trial", np.zeros(3, int)))


@spelling
def unused_parameter():
    pmd.HalfCauchy("unused", 5)
    observe(pmd.Normal("mu"))


@spelling
def no_free_variables():
    observe(0)


@spelling
def no_data():
    pmd.Normal("y", pmd.Normal("mu"), pmd.HalfNormal("sigma"))


@pytest.mark.parametrize("name", SPELLINGS)
def test_hazards_are_right_or_refused(name):
    model = modelled(SPELLINGS[name])
    if name in REFUSED:
        with pytest.raises(bm.ModelError, match=REFUSED[name]):
            bm.evidence(model, random_seed=1)
    else:
        assert_right(bm.evidence(model, random_seed=1), cases.CASES[name]()[1])


@pytest.mark.parametrize("name", ["potential_constraint", "potential_prior"])
def test_a_prior_potential_is_normalised(name):
    assert_right(bm.evidence(modelled(SPELLINGS[name]), potentials="prior", random_seed=1), cases.CASES[name]()[1])


def test_dirichlet():
    a, counts = np.array([2.0, 3, 1, 1, 2]), np.array([5, 1, 0, 3, 2])
    with pm.Model() as model:
        p = pmd.Dirichlet("p", along("class", a), core_dims="class")
        pmd.Categorical("y", p, core_dims="class", observed=along("trial", np.repeat(range(5), counts)))
    orders = special.gammaln(12) - special.gammaln(counts + 1).sum()
    assert_right(bm.evidence(model, random_seed=1), cases.dirichlet()[1] - orders)


def test_only_a_transform_that_cuts_the_prior_is_suspect():
    """These three share one structure, and differ in whether the transform's bounds are the prior's."""

    def uniform(top):
        observe(pmd.Uniform("mu", 0, top, default_transform=transforms.IntervalTransform(0, 3.5), initval=1.0))

    assert [suspects(Density(modelled(uniform, top))) for top in (3.5, 7.5, 3.5)] == [(), ("mu",), ()]
    truth = cases.log_quad(cases.fit, 0, 3.5) - np.log(3.5)
    assert_right(bm.evidence(modelled(uniform, 7.5), random_seed=1), truth)


def constant_of(model, shape):
    """The one array of this shape, besides the data, in a model's graph."""
    (found,) = [x.data for x in ancestors(model.observed_RVs) if isinstance(x, Constant) and np.shape(x.data) == shape]
    return found


def beta_binomial(k, plain):
    pmd.Binomial("k", 40, pmd.Beta("rate", 2, 3), observed=pmd.as_xtensor(k))


def regression_10(y, plain):
    pm.modelcontext(None).add_coord("feature", range(10))
    x, sd = pmd.as_xtensor(constant_of(plain, (100, 10)), dims=("trial", "feature")), pmd.Gamma("tau", 3, 2) ** -0.5
    observe(x.dot(pmd.Normal("beta", 0, 2 * sd, dims="feature")), sd, y)


def eight_schools(y, plain):
    se, mu, tau = along("trial", constant_of(plain, y.shape)), pmd.Normal("mu", 0, 5), pmd.HalfCauchy("tau", 5)
    observe(mu + tau * pmd.Normal("z", dims="trial"), se, y)


def eight_schools_centred(y, plain):
    se = along("trial", constant_of(plain, y.shape))
    observe(pmd.Normal("theta", pmd.Normal("mu", 0, 5), pmd.HalfCauchy("tau", 5), dims="trial"), se, y)


def poisson_gamma(counts, plain):
    exposure = along("unit", constant_of(plain, counts.shape))
    rate = pmd.Gamma("rate", pmd.Exponential("a", 1), pmd.Gamma("b", 2, 2), dims="unit")
    pmd.Poisson("counts", rate * exposure, observed=along("unit", counts))


def bananas(y, plain):
    along("trial", y)
    observe(pmd.Normal("a", dims="trial") + pmd.Normal("b", dims="trial") ** 2, 0.4, y)


def heavy_tails(y, plain):
    data = along("trial", y)
    pmd.Cauchy("y", pmd.Cauchy("location", 0, 2, dims="trial"), 1, observed=data)


def two_modes(y, plain):
    along("class", range(2))
    each = -((along("trial", y) - pmd.Normal("mu", 0, 3, dims="class")) ** 2 + np.log(8 * np.pi)) / 2
    pmd.Potential("y", pmd.math.logsumexp(each, dim="class"))


PROBLEMS = {
    write.__name__: write
    for write in (
        beta_binomial,
        regression_10,
        eight_schools,
        eight_schools_centred,
        poisson_gamma,
        bananas,
        heavy_tails,
        two_modes,
    )
} | {"many_groups": eight_schools_centred}


def in_dims(name):
    plain, exact = problems.PROBLEMS[name]()
    return modelled(PROBLEMS[name], plain.rvs_to_values[plain.observed_RVs[0]].data, plain), exact


@pytest.mark.parametrize("name", PROBLEMS)
def test_evidences_reach_their_tolerance(name):
    model, exact = in_dims(name)
    found = bm.evidence(model, random_seed=1)
    assert abs(found.log_z - exact) < 4 * found.mcse + 1e-4
    assert found.mcse <= 0.002


@pytest.mark.parametrize("options", [{"method": "bridge"}, {"method": "smc"}, {"method": "smc", "start": "prior"}])
def test_each_estimator(options):
    model, exact = in_dims("eight_schools_centred")
    found = bm.evidence(model, tolerance=0.02, random_seed=2, **options)
    assert abs(found.log_z - exact) < 4 * found.mcse < 0.08


@pytest.mark.parametrize("method", ["exact", "laplace", "variational_laplace", "full_rank", "expectation_propagation"])
def test_a_linear_model_with_transposed_dimensions_and_an_unused_variable(method):
    y, sd = np.arange(6.0).reshape(2, 3) / 4, np.array([0.5, 1, 2])
    with pm.Model(coords={"a": range(2), "b": range(3)}) as model:
        pmd.Normal("unused", dims="b")
        data = pmd.as_xtensor(y, dims=("a", "b"))
        pmd.Normal("y", pmd.Normal("mu", dims="a"), along("b", sd), observed=data, dims=("b", "a"))
    truth = stats.multivariate_normal.logpdf(y, np.zeros(3), np.diag(sd**2) + 1).sum()
    assert bm.evidence(model, method, random_seed=1).log_z == pytest.approx(truth, abs=1e-4)


def test_variational_laplace_with_correlated_noise():
    cov, y = np.array([[1, 0.6], [0.6, 2]]), cases.PAIRS
    with pm.Model(coords={"trial": range(5), "k": range(2)}) as model:
        noise, data = pmd.as_xtensor(cov, dims=("k", "j")), pmd.as_xtensor(y.T, dims=("k", "trial"))
        pmd.MvNormal("y", pmd.Normal("mu", dims="k"), noise, core_dims=("k", "j"), observed=data, dims=("k", "trial"))
    truth = cases.gaussian(y.ravel(), np.kron(np.eye(5), cov) + np.kron(np.ones((5, 5)), np.eye(2)))
    assert bm.evidence(model, "variational_laplace", random_seed=1).log_z == pytest.approx(truth, abs=1e-4)
