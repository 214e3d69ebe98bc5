"""The density is PyMC's: on models that once differed, and with bugs put in on purpose."""

import itertools
import logging
import os
import subprocess
import sys
import warnings

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
import scipy.sparse
from cachetools import LRUCache
from pymc.distributions.transforms import Interval
from pytensor.conditional.op import ifelse
from pytensor.graph import Op
from scipy import special, stats

import bayesmodels as bm
from bayesmodels.samplers.base import Terms
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine import blueprint, description, function, rules, rules_indexing, structure, verification
from bayesmodels.samplers.engine.expressions import simulate
from bayesmodels.samplers.recognition.fingerprint import fingerprint
from tests import hazard_cases as cases
from tests.hazard_cases import Y
from tests.samplers.engine import test_engines

X = np.linspace(-1, 1, 8)
LINE = 2 * X + np.array([0.1, -0.2, 0.3, 0.0, -0.4, 0.2, 0.1, -0.1])


def linear_evidence(x, y, prior_sd=1, noise=1):
    return cases.gaussian(y, noise**2 * np.eye(len(x)) + prior_sd**2 * np.outer(x, x))


def assert_evidence(model, truth, **options):
    found = bm.evidence(model, random_seed=1, **options)
    assert abs(found.log_z - truth) < 4 * found.mcse + 1e-4 < 0.05


def regression_on(drive, y=LINE):
    with pm.Model() as model:
        pm.Normal("y", drive(pm.Normal("w")), 1, observed=y)
    return model


# Arithmetic


def test_a_sum_of_comparisons_is_a_count():
    day, y, levels = np.arange(12), np.repeat([0.0, 3, 6], 4), np.array([0.0, 3, 6])
    with pm.Model() as model:
        changes = [pm.DiscreteUniform("first", 1, 5), pm.DiscreteUniform("second", 6, 10)]
        pm.Normal("y", pt.as_tensor(levels)[sum(t <= day for t in changes)], 1, observed=y)
    pairs = itertools.product(range(1, 6), range(6, 11))
    each = [stats.norm.logpdf(y, levels[sum(t <= day for t in pair)]).sum() for pair in pairs]
    assert_evidence(model, special.logsumexp(each) - np.log(25))


def test_booleans_that_pytensor_adds_either_way_get_its_answer():
    model = regression_on(lambda w: 1.5 * ((w < X + 3) + (w < X + 4)))
    with pytest.warns(RuntimeWarning, match="PyMC's is used"):
        density = Density(model)
    assert density.log_joint(np.zeros((1, 1)))[0] == pytest.approx(model.compile_logp()({"w": 0.0}))


def test_increments_by_booleans_are_counted():
    arm, won, y = np.repeat([0, 1], [4, 6]), np.arange(10) < 5, np.array([4.1, 0.9])
    assert_evidence(regression_on(lambda w: w * pt.zeros(2)[arm].inc(won), y), linear_evidence(np.array([4, 1]), y))


@pytest.mark.parametrize("earlier", [0, 5])
def test_a_column_that_would_broadcast_is_refused_as_in_pymc(earlier):
    def model_of(y):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("slope") * X + earlier, 0.3, observed=pm.Data("response", y))
        return model

    for _ in range(earlier):  # so that no check is due for the structure alone
        Density(model_of(np.tile(LINE, (3, 1))))
    with pytest.raises(bm.ModelError, match="broadcast"):
        bm.evidence(model_of(LINE[:, None]))


def test_a_random_deterministic_is_drawn_for_each_point():
    with pm.Model() as model:
        pm.Normal("y", mean := pm.Normal("mean"), 1, observed=Y)
        pm.Deterministic("new", pm.Normal.dist(mean, 1))
    sd = bm.fit(model, "exact", random_seed=1).idata.posterior["new"].std()
    assert sd == pytest.approx(np.sqrt(1 + 1 / 6), rel=4 / np.sqrt(2 * 4000))


def test_a_clip_with_crossed_bounds():
    truth = cases.log_quad(lambda w: stats.norm.logpdf(w) + stats.norm.logpdf(0.3, 1 if w < 1 else -1), -9, 9)
    assert_evidence(regression_on(lambda w: pt.clip(w, 1, -1), 0.3), truth)


def test_a_scan_of_no_steps():
    def drive(w):
        steps = pytensor.scan(lambda x, w: x * w * pt.ones(8), [pt.zeros(0)], None, [w], return_updates=False)
        return w * X + steps.sum()

    assert bm.evidence(regression_on(drive), "exact").log_z == pytest.approx(linear_evidence(X, LINE))


def test_a_correlation_whose_draws_take_a_scan_of_no_steps():
    with pm.Model() as model:
        pm.MvNormal("y", np.zeros(2), chol=pm.LKJCorr("chol", n=2, eta=2.5), observed=cases.PAIRS)
    assert_evidence(model, cases.lkj_corr()[1])


def test_a_custom_random_function_that_fails_is_done_without():
    with pm.Model() as model:
        logp, broken = lambda x: pm.logp(pm.Normal.dist(), x), lambda rng, size: rng.normal(size=len(size))
        pm.Normal("y", pm.CustomDist("mean", logp=logp, random=broken), observed=Y)
    assert_evidence(model, cases.shared_mean(Y))


def test_an_ifelse_that_guards_an_index():
    levels = pt.as_tensor(np.array([0.0, 1, 2]))
    with pm.Model() as model:
        k = pm.DiscreteUniform("k", 0, 4)
        pm.Normal("y", ifelse(k < 3, levels[k], np.float64(-1)) + pm.Normal("shift"), 1, observed=0.4)
    assert_evidence(model, np.log(stats.norm.pdf(0.4, [0, 1, 2, -1, -1], np.sqrt(2)).mean()))


def test_a_custom_random_function_gets_the_variables_own_size():
    def walk(sd, rng=None, size=None):
        return rng.normal(0, sd, size).cumsum(axis=0)

    with pm.Model() as model:
        pm.CustomDist("y", pm.LogNormal("sd"), random=walk, logp=lambda y, sd: -(y**2), observed=np.zeros(9))
    draws = simulate(Density(model), {"sd": np.ones(2000)}, np.random.default_rng(1))["y"]
    np.testing.assert_allclose(draws.var(0), np.arange(1, 10), rtol=4 * np.sqrt(2 / 2000))


def test_infinite_bounds_in_a_vector():
    def peak(upper):
        with pm.Model() as model:
            mean, sd = pm.Normal("mean", 0, 3), pm.HalfNormal("sd", 2)
            pm.TruncatedNormal("y", mean, sd, lower=0, upper=upper, observed=np.tile(Y + 1, 2))
        return bm.fit(model, "laplace", random_seed=1).gaussian.mean

    np.testing.assert_allclose(peak(np.full(10, np.inf)), peak(np.inf), atol=1e-4)
    np.testing.assert_allclose(peak(np.r_[np.full(9, np.inf), 1e3]), peak(np.inf), atol=1e-4)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_sparse_neighbours():
    def peak(neighbours):
        with pm.Model() as model:
            field = pm.CAR("field", np.zeros(5), neighbours, alpha=pm.Beta("alpha", 2, 2), tau=1.0)
            pm.Normal("y", field, observed=Y)
        return bm.fit(model, "map", random_seed=1).idata.posterior["alpha"].item()

    dense = np.eye(5, k=1) + np.eye(5, k=-1)
    assert peak(scipy.sparse.csr_matrix(dense)) == pytest.approx(peak(dense), abs=1e-3)


def test_an_operation_that_refuses_an_overflow_gives_no_density_there():
    with pm.Model() as model:
        k = pm.Gamma("k", 0.01, 0.01)
        pm.Normal("y", pt.linalg.eigh(pt.stack([[1 / k, 1.0], [1.0, 2.0]]))[0][0], 1, observed=Y)
    log_likelihood = Density(model).terms(np.array([[0.0], [-800.0]]))[1]
    assert log_likelihood.tolist() == pytest.approx([cases.fit((3 - np.sqrt(5)) / 2), -np.inf])


def test_an_index_out_of_range_is_refused():
    with pm.Model() as model:
        pm.Normal("y", pt.as_tensor(Y)[pm.DiscreteUniform("k", 0, 5)], observed=0.0)
    with pytest.raises(bm.ModelError, match="out of bounds"):
        bm.evidence(model)


def test_a_truncated_gradient_is_taken_whole():
    def peak(**options):
        with pm.Model() as model:
            a, shocks = pm.Normal("a"), pm.Normal("shocks", shape=5)
            step = lambda x, s, a: pt.tanh(a * s + x)  # noqa: E731
            pm.Normal("y", pytensor.scan(step, [shocks], [a], [a], return_updates=False, **options), observed=Y)
        return bm.fit(model, "map", random_seed=1).diagnostics["log_joint"]

    assert peak(truncate_gradient=3) == pytest.approx(peak())


@pytest.mark.parametrize("hide", [pytensor.gradient.zero_grad, lambda w: pytensor.gradient.grad_scale(w, 3.0)])
def test_a_gradient_that_is_not_the_slope_is_not_used(hide):
    found = bm.evidence(regression_on(lambda w: hide(w) * X), "laplace", random_seed=1)
    assert found.log_z == pytest.approx(linear_evidence(X, LINE), abs=1e-4)


def test_data_in_a_bound_or_a_scale_raise_no_complaint_from_pytensor(caplog, capfd):
    with pm.Model() as bounded:
        pm.Normal("y", pm.Uniform("mu", 0, pm.Data("top", 3.5)), observed=Y)
    with pm.Model() as wishart:
        pm.MvNormal("y", np.zeros(2), pm.Wishart("cov", 4, pm.Data("scale", np.eye(2))), observed=cases.PAIRS)
    with caplog.at_level(logging.WARNING):
        assert_evidence(bounded, cases.log_quad(cases.fit, 0, 3.5) - np.log(3.5))
        bm.fit(wishart, "laplace", random_seed=1)
    assert not caplog.records
    assert "BUG" not in "".join(capfd.readouterr())


# Sharing


def dims_reduction(rule):
    cues = np.column_stack([X + 1, X**2])
    with pm.Model(coords={"trial": range(8), "cue": range(2)}) as model:
        drive = getattr(pmd.as_xtensor(cues, dims=("trial", "cue")), rule)("cue") * pmd.Normal("w")
        pmd.Normal("y", drive, 1, observed=pmd.as_xtensor(LINE, dims="trial"))
    return model, linear_evidence(getattr(cues, rule)(1), LINE)


@pytest.mark.parametrize("rule", ["sum", "max", "min"])
def test_operations_that_declare_no_properties_are_told_apart(rule):
    assert_evidence(*dims_reduction(rule))


def test_optimisers_with_other_settings_are_told_apart():
    from pytensor.tensor.optimize import minimize

    def digest_of(**options):
        x, target = pt.dscalar(), pt.dscalar()
        return structure.structure_of([x, target], [minimize((x - target) ** 2, x, **options)[0]]).digest

    assert digest_of() == digest_of() != digest_of(method="CG") != digest_of(optimizer_kwargs={"tol": 0.1})


@pytest.mark.parametrize("top", [3.5, 9.5])
def test_a_bound_in_both_the_graph_and_a_transform(top):
    with pm.Model() as model:
        bound = pt.as_tensor(np.float64(top))
        x = pm.Uniform("x", 0, bound, default_transform=Interval(bounds_fn=lambda *_: (0, bound)))
        pm.Normal("y", x, 1, observed=6.0)
    assert_evidence(model, np.log((stats.norm.cdf(top, 6) - stats.norm.cdf(0, 6)) / top))


class HoldsItsData(Op):
    __props__ = ()
    itypes, otypes = (pt.dscalar,), (pt.dscalar,)

    def __init__(self, y):
        self.y = y

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.array(-0.5 * ((self.y - inputs[0]) ** 2 + np.log(2 * np.pi)).sum())


def black_box(likelihood):
    with pm.Model() as model:
        pm.Potential("likelihood", likelihood(pm.Normal("mean")))
    return model


def test_operations_that_compare_equal_keep_their_own_data():
    for shift in range(3):
        assert_evidence(black_box(HoldsItsData(Y + shift)), cases.shared_mean(Y + shift))


def test_python_called_on_a_literal_is_called_again_for_the_next_model():
    setting = {}
    level = pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])(lambda x: np.array(x * setting["gain"]))
    for setting["gain"] in (1.0, 3.0, 5.0):
        model = regression_on(lambda w: w + level(pt.as_tensor(np.float64(1))), Y)
        assert bm.evidence(model, "exact").log_z == pytest.approx(cases.shared_mean(Y, setting["gain"]))


def test_an_array_that_is_changed_later_does_not_change_what_is_shared():
    x = np.array([1.0, 2, 0, 1, 1])  # all literals, which stay in the structure
    first = Density(regression_on(lambda w: pt.exp(w * x), Y))
    original, x[:] = x.copy(), 0
    second = Density(regression_on(lambda w: pt.exp(w * original), Y))
    assert second.blueprint is first.blueprint
    assert second.factors(np.ones((1, 1)))["y"][0] == pytest.approx(stats.norm.logpdf(Y, np.exp(original)))


def test_a_fit_keeps_the_data_that_it_saw():
    new, offsets = np.array([3.0, 3.5, 2.5]), np.zeros(1)
    with pm.Model() as model:
        y = pm.Data("data", Y)
        pm.Normal("y", pm.Normal("mean", 0, 2, initval=0.1) + offsets, 1, observed=y, shape=y.shape)
    fit = bm.fit(model, "exact", random_seed=1)
    pm.set_data({"data": new}, model=model)
    truth = cases.shared_mean(np.r_[Y, new], sd=2) - cases.shared_mean(Y, sd=2)
    assert fit.log_predictive(model).log_z == pytest.approx(truth)
    offsets += 7
    assert bm.evidence(fit.model, "exact").log_z == pytest.approx(cases.shared_mean(Y, sd=2))


def capped(cap, y=Y):
    def helper(mean):
        return min(mean, cap)

    @pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def log_likelihood(mean):
        return np.array(-0.5 * ((y - helper(mean)) ** 2).sum())

    return black_box(log_likelihood)


def decay(rate=1.0):
    equation = pm.ode.DifferentialEquation(lambda y, t, p: -rate * p[0] * y[0], [1.0, 2.0], n_states=1, n_theta=1)
    with pm.Model() as model:
        pm.Normal("y", equation(y0=[1.0], theta=[pm.HalfNormal("k")])[:, 0], observed=[0.5, 0.2])
    return model


def custom(cap):
    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("mean"), logp=lambda y, mean: -((y - pt.minimum(mean, cap)) ** 2), observed=Y)
    return model


@pytest.mark.parametrize("build", [capped, decay, custom, lambda shift: black_box(HoldsItsData(np.r_[Y, shift]))])
def test_a_fingerprint_follows_the_users_code_and_data(build):
    """An edit that shows only beyond 30 changes nothing that any draw would see."""
    first, again, edited = (fingerprint(Density(build(setting))) for setting in (30.0, 30.0, 31.0))
    assert first == again != edited


def test_code_that_cannot_be_read_has_no_lasting_fingerprint():
    def build():
        return black_box(pytensor.wrap_py([pt.dscalar], [pt.dscalar])(lambda mean: np.array(eval("-(mean**2)"))))

    assert fingerprint(Density(build())) != fingerprint(Density(build()))


# Bugs put in on purpose


def booleans_are_not_counted(patch):
    scatter = rules_indexing._scatter
    patch.setattr(rules_indexing, "_scatter", lambda shape, index, y: np.minimum(scatter(shape, index, y), 1))
    arm, won, y = np.repeat([0, 1], [4, 6]), np.arange(10) < 5, np.array([4.1, 0.9])
    model = regression_on(lambda w: pt.zeros(2)[arm].inc(won & (w < 99)) * w, y)
    return [(model, linear_evidence(np.array([4, 1]), y))], "incrementing"


def the_first_point_decides_a_switch(patch):
    """It is right for a point alone, and wrong in a batch."""
    patch.setitem(rules.ELEMENTWISE, ps.Switch, lambda test, yes, no: np.where(test[..., :1], yes, no))
    model = regression_on(lambda w: pt.switch(w > 0, w, -2 * w), 1.0)
    truth = cases.log_quad(lambda w: stats.norm.logpdf(w) + stats.norm.logpdf(1, max(w, -2 * w)), -9, 9)
    return [(model, truth)], "choosing"


def the_key_trusts_declared_properties(patch):
    def by_properties(reader, op):
        return reader.read([type(op), [getattr(op, name) for name in getattr(op, "__props__", ())]])

    patch.setattr(description._Reader, "_operation", by_properties)
    return [dims_reduction("sum"), dims_reduction("max")], "named_dimensions"


def the_key_omits_small_constants(patch):
    digest = structure.digest
    patch.setattr(
        structure, "digest", lambda parts: digest(x for x in parts if not isinstance(x, np.ndarray | np.generic))
    )
    models = [regression_on(lambda w, k=k: w * pt.as_tensor(X)[k], 1.0) for k in (1, 3)]
    return [(model, linear_evidence(X[[k]], [1.0])) for model, k in zip(models, (1, 3), strict=True)], "literals"


BUGS = [
    booleans_are_not_counted,
    the_first_point_decides_a_switch,
    the_key_trusts_declared_properties,
    the_key_omits_small_constants,
]


@pytest.fixture
def patch(monkeypatch):
    """Nothing made under a bug outlives the test."""
    monkeypatch.setattr(function, "_PROGRAMS", LRUCache(512))
    monkeypatch.setattr(blueprint, "_BLUEPRINTS", LRUCache(128))
    monkeypatch.setattr(verification, "_RECORDS", LRUCache(128))
    monkeypatch.setattr(structure, "_DESCRIPTIONS", {})
    return monkeypatch


@pytest.mark.parametrize("bug", BUGS)
def test_the_run_time_check_catches_a_bug_and_the_evidence_is_still_right(bug, patch):
    *earlier, last = bug(patch)[0]
    for model, truth in earlier:
        assert_evidence(model, truth)
    with pytest.warns(RuntimeWarning, match="PyMC's is used"):
        assert_evidence(*last, tolerance=0.005)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("bug", BUGS)
def test_the_property_tests_catch_a_bug(bug, patch):
    step = bug(patch)[1]
    with pytest.raises(pytest.fail.Exception, match="but PyTensor gives"):
        (test_engines.each_rule if bug in BUGS[:2] else test_engines.siblings)(step)


def test_a_late_mismatch_says_that_earlier_models_went_unchecked(patch):
    models = [regression_on(lambda w: pt.switch(w > 0, w, -2 * w), y) for y in np.linspace(1.1, 1.8, 8)]
    for model in models[:7]:
        Density(model)
    patch.setattr(Density, "terms", lambda density, points, jacobian=True: Terms(*np.zeros((2, len(points)))))
    with warnings.catch_warnings(action="ignore"):
        assert "Earlier results" in Density(models[7]).doubts[0]


def test_the_check_of_a_scan_waits_for_no_compiler(tmp_path):
    code = """
import pandas as pd, bayesmodels as bm
bm.evidence(bm.models.rescorla_wagner(pd.DataFrame({"choice": [0, 1, 1, 0], "reward": [0, 1, 1, 0]})))
"""
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert not list(tmp_path.rglob("*.so"))
