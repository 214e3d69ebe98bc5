"""Supports, dependences, atoms and measures are read from the model, however rare a value and however it is spelt."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
from hypothesis import given
from pytensor.graph.replace import graph_replace
from scipy import special, stats

import bayesmodels as bm
from bayesmodels.samplers.base.meter import Meter
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.recognition.dependence import scopes
from bayesmodels.samplers.recognition.observations import observed_by
from bayesmodels.samplers.recognition.supports import support
from bayesmodels.samplers.starts import scattered_points
from tests import hazard_cases as cases
from tests.hazard_cases import Y
from tests.samplers.engine.random_graphs import Graph, recipes
from tests.samplers.engine.test_engines import examples
from tests.samplers.recognition.test_dims import modelled
from tests.samplers.recognition.test_hazards import assert_right

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pymc", "ignore::pymc.exceptions.ImputationWarning")


def rare():
    return pm.Binomial("n", 20, 0.01)


SUPPORTS = {
    "a rare parent": (lambda: pm.Binomial("k", rare(), 0.5), 0, 20),
    "a gap": (lambda: pm.Categorical("k", np.r_[0, 0.999, np.zeros(40), 0.001, 0]), 1, 42),
    "arithmetic": (lambda: pm.DiscreteUniform("k", 1 - rare(), 2 * pm.Bernoulli("z", 0.01, shape=3).sum() + 1), -19, 7),
    "any function": (lambda: pm.DiscreteUniform("k", 0, rare() ** 2 // 7), 0, 57),
    "a table": (lambda: pm.BetaBinomial("k", n=pt.as_tensor([3, 90])[pm.Bernoulli("z", 1e-9)], alpha=1, beta=1), 0, 90),
    "a continuous parent": (lambda: pm.DiscreteUniform("k", 0, pt.floor(30.5 * pm.Beta("x", 1, 50))), 0, 30),
    "an observed parent": (lambda: pm.Binomial("k", pm.Poisson("n", 3, observed=40), 0.1), 0, 40),
    "truncated": (lambda: pm.Truncated("k", pm.Poisson.dist(0.5), upper=50), 0, 50),
    "censored": (lambda: pm.Censored("k", pm.Poisson.dist(1), lower=None, upper=60), 0, 60),
    "inflated": (lambda: pm.ZeroInflatedBinomial("k", 0.001, 70, 0.99), 0, 70),
    "a mixture": (lambda: pm.Mixture("k", [0.999, 0.001], [pm.Bernoulli.dist(0.5), pm.DiracDelta.dist(80)]), 0, 80),
    "an urn": (lambda: pm.HyperGeometric("k", 50, rare(), 10), 0, 10),
    "derived": (lambda: pm.CustomDist("k", dist=lambda size: pm.Bernoulli.dist(0.5, size=size) + 5), 5, 6),
    "custom": (
        lambda: pm.CustomDist("k", logp=lambda k: pt.log(0.999 * pt.eq(k, 0) + 0.001 * pt.eq(k, 99)), dtype="int64"),
        0,
        99,
    ),
    "named": (lambda: pmd.Binomial("k", pmd.Binomial("n", 20, 0.01) + 1, 0.5), 0, 21),
}


@pytest.mark.parametrize("name", SUPPORTS)
def test_a_support_holds_every_possible_value(name):
    write, low, high = SUPPORTS[name]
    density = Density(modelled(write))
    assert support(density, "k", scattered_points(density, 16, np.random.default_rng(0))).tolist() == list(
        range(low, high + 1)
    )


@pytest.mark.parametrize("method", ["auto", "exact", "belief_propagation"])
def test_a_value_that_needs_a_rare_parent_is_summed(method):
    model = modelled(lambda: pm.Normal("y", pm.Binomial("k", pm.Binomial("n", 20, 0.2), 0.5), 1, observed=16.0))
    k = np.arange(21)
    truth = special.logsumexp(stats.binom.logpmf(k, 20, 0.1) + stats.norm.logpdf(16, k))
    assert bm.evidence(model, method).log_z == pytest.approx(truth)


def test_a_support_with_a_gap_is_summed():
    p = np.r_[0.999, np.zeros(18), 0.001]
    model = modelled(lambda: pm.Normal("y", pm.Categorical("k", p), 1, observed=19.0))
    assert bm.evidence(model).log_z == pytest.approx(np.log(p @ stats.norm.pdf(19, np.arange(20))))


def test_a_term_that_one_pattern_in_thousands_changes():
    pattern = np.arange(13) % 3 == 0
    model = modelled(lambda: pm.Normal("y", 9 * pt.eq(pm.Bernoulli("z", 0.5, shape=13), pattern).all(), observed=9.0))
    assert bm.evidence(model).log_z == pytest.approx(np.log(stats.norm.pdf([0, 9]) @ [2**-13, 1 - 2**-13]))


@pytest.mark.parametrize("method", ["auto", "belief_propagation"])
def test_a_value_that_is_invalid_for_one_element_does_not_cost_the_others_theirs(method):
    def remaining(totals):
        pm.Binomial("y", totals - pm.Binomial("k", totals, 0.5), 0.5, observed=np.ones(len(totals)))

    totals = np.array([3, 8, 3, 8])
    assert bm.evidence(modelled(remaining, totals), method).log_z == pytest.approx(
        stats.binom.logpmf(1, totals, 0.25).sum()
    )


@pytest.mark.parametrize("rate", [lambda a, left: left + 0.5, lambda a, left: a + left])
def test_nor_when_many_are_summed_out_or_only_part_of_the_prior_shows_it(rate):
    totals, y = np.array([3, 8] * 10), np.array([1, 2] * 10)
    with pm.Model() as model:
        pm.Poisson("y", rate(pm.Uniform("a", 1, 100), totals - pm.Binomial("k", totals, 0.9)), observed=y)

    def log_f(a):
        each = [
            stats.binom.pmf(range(n + 1), n, 0.1) @ stats.poisson.pmf(x, rate(a, np.arange(n + 1)))
            for n, x in ((3, 1), (8, 2))
        ]
        return 10 * np.log(each).sum() - np.log(99)

    assert_right(bm.evidence(model, random_seed=1), cases.log_quad(log_f, 1, 100))


@pytest.mark.parametrize("y", [[1.0, 1, 1], [0.0, 0], [1.7] * 6])
def test_data_that_a_model_fits_exactly_are_refused(y):
    model = modelled(lambda: pm.Normal("y", pm.Normal("mean"), pm.HalfNormal("sigma"), observed=y))
    with pytest.raises(bm.ModelError, match="sigma"):
        bm.evidence(model, budget=3, random_seed=1)


def test_indicators_behind_a_sparse_design_stay_apart():
    design, y = np.kron(np.eye(30), np.ones((2, 1))), np.random.default_rng(0).normal(size=60)
    model = modelled(lambda: pm.Normal("y", pt.dot(design, pm.Bernoulli("z", 0.5, shape=30)), observed=y))
    each = stats.norm.logpdf(y.reshape(30, 2, 1), [0, 1]).sum(1) - np.log(2)
    assert bm.evidence(model).log_z == pytest.approx(special.logsumexp(each, axis=1).sum())


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:numpy")
@examples(40)
@given(recipe=recipes(most=2))
def test_no_dependence_is_missed_in_a_random_graph(recipe):
    graph, rng = Graph(recipe, floats_only=True), np.random.default_rng(0)
    if not graph.inputs or any(name in ("factoring", "without_a_rule") for name, _ in recipe):  # slow to compile
        return
    with pm.Model() as model:
        free = {x: 1.3 * pm.DiscreteUniform(f"k{i}", -3, 3, shape=graph.shapes[x]) for i, x in enumerate(graph.inputs)}
        free = {x: pt.specify_shape(k.astype("float64"), graph.shapes[x]) for x, k in free.items()}
        for i, output in enumerate(graph.outputs):
            pm.Potential(f"term{i}", graph_replace(output, free, strict=False).astype("float64"))
    density = Density(model)
    start = scattered_points(density, 1, rng)[0]
    touches = scopes(density, density.names, start).toarray()
    for point, column in itertools.product(scattered_points(density, 3, rng), rng.permutation(density.size)[:8]):
        points = np.tile(point, (7, 1))
        points[:, column] = range(-3, 4)
        terms = np.hstack([x.reshape(7, -1) for x in density.factors(points).values()])
        assert touches[~np.isclose(terms, terms[0], equal_nan=True).all(0), column].all()


def test_a_discrete_prior_potential_is_normalised():
    with pm.Model() as model:
        k = pm.Bernoulli("k", 0.5, shape=3)
        pm.Potential("at_most_one", pt.switch(k.sum() <= 1, 0, -np.inf))
        pm.Normal("y", k.sum(), 1, observed=0.3)
    found = bm.evidence(model, potentials="prior")
    assert (found.log_z, found.kind) == (pytest.approx(np.log(stats.norm.pdf(0.3, [0, 1]) @ [0.25, 0.75])), "exact")


def with_an_atom(other, y):
    pm.Mixture("y", pm.Dirichlet("shares", np.ones(2)), [pm.DiracDelta.dist(0.0), other], observed=np.r_[0, 0, 0, y])


def slightly_clipped(size):
    return pt.clip(pm.Normal.dist(size=size), -4, 4)


REFUSALS = {
    "invalid parameters": lambda: pm.Normal("y", pm.Bernoulli("k", 0.5), pm.Normal("sigma"), observed=Y),
    "'y' lies on a point mass": lambda: with_an_atom(pm.Normal.dist(), Y),
    "'mu' puts mass on single": lambda: pm.Normal("y", pm.CustomDist("mu", dist=slightly_clipped), observed=Y + 9),
    "sigma_log__.*infinite": lambda: pm.Normal("y", pm.Normal("mean"), pm.HalfNormal("sigma"), observed=np.ones(2)),
    "'k' for a continuous": lambda: pm.Normal("y", pm.Truncated("k", pm.Geometric.dist(0.5), upper=9), observed=Y),
    "'y' is a count truncated": lambda: pm.Mixture(
        "y", [0.5, 0.5], [pm.Truncated.dist(pm.Poisson.dist(pm.Gamma("a", 2, 1)), 1.5), pm.Poisson.dist(1)], observed=3
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_see_through_wrappers(message):
    with pytest.raises(bm.ModelError, match=message):
        bm.evidence(modelled(REFUSALS[message]), budget=2, random_seed=1)


def test_an_atom_where_the_other_component_has_no_density_is_right():
    found = bm.evidence(modelled(with_an_atom, pm.LogNormal.dist(), np.exp(Y)), random_seed=1)
    assert_right(found, special.betaln(4, 6) + stats.lognorm.logpdf(np.exp(Y), 1).sum())
    assert found.scored == (3, 5)


def test_a_neck_that_the_draws_do_not_reach_is_doubted_and_covered(monkeypatch):
    """A run that does reach it is refused, since the density there is rounding noise."""
    monkeypatch.setattr(Meter, "seconds", 0.0)  # so that how far a run gets does not depend on the machine
    y = np.array([1, 1 + 1e-9])
    model = modelled(lambda: pm.Normal("y", pm.Normal("mean"), pm.HalfNormal("sigma"), observed=y))

    def log_f(u):  # the sum and the difference of the two values are independent
        sd = np.exp(u)
        parts = stats.norm.logpdf([y.sum(), np.diff(y)[0]], 0, np.sqrt([4 + 2 * sd**2, 2 * sd**2])).sum()
        return parts + np.log(2) + stats.halfnorm.logpdf(sd) + u

    doubted, refusals = [], []
    for seed in range(1, 5):
        with warnings.catch_warnings(action="ignore", category=bm.TrustWarning):
            try:
                doubted.append(bm.evidence(model, budget=0.5, random_seed=seed))
            except bm.ModelError as error:
                refusals.append(str(error))
    assert doubted
    assert all("sigma_log__ the density is rounding noise" in each for each in refusals)
    for found in doubted:
        assert "funnel along sigma_log__" in " ".join(found.warnings)
        assert abs(found.log_z - cases.log_quad(log_f, -25, 3)) < 2 * found.mcse
    assert min(found.mcse for found in doubted) < 1.5


def test_a_julian_date_is_no_rounding_noise():
    centre, noise, z = 2_459_000.0, 1e-3, np.tile(Y, 6)
    model = modelled(lambda: pm.Normal("y", pm.Normal("time", centre, 20 * noise), noise, observed=centre + noise * z))
    assert_right(bm.evidence(model, random_seed=1), cases.shared_mean(z, sd=20) - 30 * np.log(noise))


def test_imputed_values_are_neither_parameters_nor_observations():
    model = modelled(lambda: pm.Normal("y", pm.Normal("mean"), pm.HalfNormal("sd"), observed=np.r_[Y, [np.nan] * 3]))
    best = stats.norm.logpdf(Y, Y.mean(), Y.std()).sum()
    assert bm.evidence(model, "bic", random_seed=1).log_z == pytest.approx(best - np.log(5), abs=1e-3)
    with model:
        pm.Normal("z", model["y"], observed=np.zeros(8))
    with pytest.raises(bm.ModelError, match="y_unobserved"):
        bm.evidence(model, "bic")


VALUES = np.array([0.0, 0, 1, 2, 2, 2])


def named(values):
    pm.modelcontext(None).add_coord("trial", range(len(values)))
    return pmd.as_xtensor(values, dims=("trial",))


def censored(mean, **bounds):
    return pm.Censored.dist(pm.Normal.dist(mean), **bounds)


MEASURES = {
    "normal": (lambda mu: pm.Normal("y", mu, observed=VALUES), (0, 6)),
    "poisson": (lambda mu: pm.Poisson("y", mu, observed=VALUES), (6, 0)),
    "censored": (lambda mu: pm.Censored("y", pm.Normal.dist(mu), lower=None, upper=2, observed=VALUES), (3, 3)),
    "uncensored": (lambda mu: pm.Censored("y", pm.Normal.dist(mu), lower=-1, upper=9, observed=VALUES), (0, 6)),
    "named": (lambda mu: pmd.Censored("y", pmd.Normal.dist(mu), lower=0, upper=2, observed=named(VALUES)), (5, 1)),
    "truncated": (lambda mu: pm.Truncated("y", pm.Geometric.dist(1 / (1 + mu)), upper=5, observed=VALUES + 1), (6, 0)),
    "hurdle": (lambda mu: pm.HurdleGamma("y", 0.5, mu, 1, observed=VALUES), (2, 4)),
    "mixed": (
        lambda mu: pm.Mixture("y", [0.5, 0.5], [censored(mu, upper=2), censored(-mu, upper=2)], observed=VALUES),
        (3, 3),
    ),
    "rounded": (
        lambda mu: pm.CustomDist("y", mu, dist=lambda mu, size: pm.Normal.dist(mu, size=size).round(), observed=VALUES),
        (6, 0),
    ),
    "shifted": (
        lambda mu: pm.CustomDist("y", mu, dist=lambda mu, size: pm.Gamma.dist(mu, 1, size=size) - 1, observed=VALUES),
        (0, 6),
    ),
    "simplex": (lambda mu: pm.Dirichlet("y", mu * np.ones(3), observed=np.full((2, 3), 1 / 3)), (2, 4)),
    "custom": (lambda mu: pm.CustomDist("y", mu, logp=lambda y, mu: -((y - mu) ** 2), observed=VALUES), None),
}


def measured(name):
    return modelled(lambda: MEASURES[name][0](pm.LogNormal("mu")))


@pytest.mark.parametrize("name", MEASURES)
def test_each_value_is_given_a_probability_or_a_density(name):
    assert observed_by(Density(measured(name))).scored == MEASURES[name][1]


@pytest.mark.parametrize("same_data", [True, False])
@pytest.mark.parametrize("name", ["poisson", "censored", "hurdle", "rounded"])
def test_a_probability_is_not_compared_with_a_density(name, same_data):
    with pytest.raises(bm.ModelError, match=f"'{name}' gives a probability.*'normal'"):
        bm.compare_models({"normal": measured("normal"), name: measured(name)}, same_data=same_data)


def test_nor_are_they_as_evidences_or_in_a_study():
    found = {name: bm.evidence(measured(name), random_seed=1) for name in ("normal", "poisson", "rounded")}
    with pytest.raises(bm.ModelError, match="gives a probability"):
        bm.compare_models(found)
    assert len(bm.compare_models({name: found[name] for name in ("poisson", "rounded")}).table) == 2
    functions = {name: lambda rows, name=name: measured(name) for name in ("normal", "poisson")}
    with pytest.raises(bm.ModelError, match=r"gives a probability.*subject 1"):
        bm.study(functions, pd.DataFrame({"subject": [1]}), cores=1, progressbar=False)
