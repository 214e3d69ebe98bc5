"""Every result feels alike."""

import dataclasses
import inspect
import subprocess
import sys

import bambi
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib.colors import same_color
from matplotlib.figure import Figure
from scipy import stats

import bayesmodels as bm
from bayesmodels.comparisons.studies.fits import own_name
from bayesmodels.samplers.figures.style import METHOD_COLOURS, NOTICE
from bayesmodels.samplers.fit import METHODS
from tests.comparisons.examples import line, make_results

EXPORTED = [getattr(room, name) for room in (bm, bm.dcm, bm.models) for name in room.__all__]
RESULTS = list(dict.fromkeys(x for x in EXPORTED if inspect.isclass(x) and bm.Result in x.__mro__[1:]))
NOTHING_TO_SEE = {"Diagnosis", "EmpiricalBayes", "Evidence", "Findings", "Specification", "SubjectFit"}
MARKUP = "<b>&$x$"
ROWS = pd.DataFrame({"x": [-1.0, 0, 1], "y": [0.3, 0.1, 1.2]})


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """By class, and loaded from a file."""
    loaded = bm.load(bm.save(make_results(), tmp_path_factory.mktemp("results") / "all.nc"))
    return {type(result): result for result in loaded.values()}


def test_every_result_is_exported(examples):
    assert set(examples) == set(RESULTS)


@pytest.mark.parametrize("kind", RESULTS, ids=lambda kind: kind.__name__)
def test_a_result_has_a_table_warnings_and_both_forms(examples, kind):
    result = examples[kind]
    assert isinstance(result.table, pd.DataFrame)
    assert len(result.table)
    assert isinstance(result.warnings, tuple)
    assert kind.__repr__ is bm.Result.__repr__
    assert f"<strong>{repr(result)[:3]}" in result._repr_html_()
    assert hasattr(result, "plot") == (kind.__name__ not in NOTHING_TO_SEE)


@pytest.mark.parametrize("kind", [x for x in RESULTS if x.__name__ not in NOTHING_TO_SEE], ids=lambda x: x.__name__)
def test_a_plot_makes_a_figure_or_takes_a_place_in_one(examples, kind):
    doubted = dataclasses.replace(examples[kind], **{"notes" if kind is bm.Study else "warnings": ("a doubt",)})
    own = doubted.plot()
    assert isinstance(own, Figure)
    assert NOTICE in [text.get_text() for text in own.texts]
    figure, (_, right) = plt.subplots(1, 2)
    assert doubted.plot(ax=right) is figure
    assert len(plt.get_fignums()) == 2
    figure.draw_without_rendering()


def test_labels_stay_text_in_html():
    with pm.Model(coords={"term": [MARKUP]}) as model:
        pm.Normal("y", pm.Normal("effect", dims="term"), observed=[1.0])
    log_z = pd.DataFrame({MARKUP: [-3.0, -4], "b": [-5.0, -3.5]}).rename_axis(columns=MARKUP)
    fit = bm.fit(model, "exact")
    results = [
        fit,
        bm.reduce(fit, templates={MARKUP: "effect", "full": []}),
        bm.group_bms(log_z, "exact"),
        bm.between_groups({MARKUP: log_z, "other": log_z}),
        bm.models.train_classifier(ROWS, [MARKUP, "b", "b"]),
        dataclasses.replace(fit.evidence, warnings=(MARKUP,)),
    ]
    for result in results:
        assert "<b>" not in result._repr_html_()
        assert "&lt;b&gt;&amp;$x$" in result._repr_html_()


def test_a_method_has_its_own_colour_wherever_it_is_drawn():
    assert set(METHOD_COLOURS) == set(METHODS)
    assert len(set(METHOD_COLOURS.values())) == len(METHODS)
    fits = [bm.fit(line(ROWS), method, random_seed=1) for method in ("exact", "laplace", "full_rank")]
    for figure in (bm.plots.marginals(fits), bm.plots.marginals(fits[::2]), bm.plots.free_energy(fits[2])):
        assert same_color(figure.axes[0].lines[-1].get_color(), METHOD_COLOURS["full_rank"])


def test_a_gaussian_is_drawn_from_its_density_through_its_transform():
    with pm.Model():
        pm.Normal("y", pm.Normal("mean"), pm.HalfNormal("sigma"), observed=np.sin(np.arange(60)))
        fit = bm.fit("laplace", random_seed=1)
    mean, sd = fit.gaussian.mean, np.sqrt(fit.gaussian.covariance.diagonal())
    expected = stats.norm(mean[0], sd[0]), stats.lognorm(sd[1], scale=np.exp(mean[1]))
    for panel, distribution in zip(bm.plots.marginals([fit, fit]).axes, expected, strict=True):
        x, density = panel.lines[0].get_data()
        np.testing.assert_allclose(density, distribution.pdf(x), rtol=1e-3)


@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-3), ("grid", 0.03)])
def test_a_highest_density_interval_has_equal_density_at_its_ends(method, tolerance):
    fit = bm.fit(bm.models.beta_binomial(2, 12), method, random_seed=1)
    ends = fit.summary(0.9, interval="hdi").loc["rate", ["hdi_lower", "hdi_upper"]].to_numpy()
    lower = np.linspace(0, 0.1, 100_001)
    candidates = stats.beta(3, 11).ppf([lower, lower + 0.9])
    shortest = candidates[:, np.diff(candidates, axis=0).argmin()]
    assert ends == pytest.approx(shortest, abs=tolerance)


def test_both_intervals_of_a_student_t_agree():
    fit = bm.fit(bm.models.normal_gamma(np.sin(np.arange(18)), np.arange(18) % 2), "exact")
    rows = ["mean[0]", "mean[1]"]
    np.testing.assert_allclose(fit.summary(interval="hdi").loc[rows], fit.summary().loc[rows], atol=1e-6)


def test_the_model_may_be_left_out_inside_its_block(tmp_path):
    with line(ROWS):
        comparison = bm.compare_posteriors(["exact", "laplace"], random_seed=1)
        assert list(bm.compare_posteriors({"exact": {"draws": 50}}).fits) == ["exact"]
        assert comparison.fits["exact"].log_predictive().kind == "exact"
        assert bm.plots.predictive(random_seed=1).axes[0].get_xlabel() == "y"
        loaded = bm.load(bm.save(comparison.fits["laplace"], tmp_path / "fit.nc"))
        with pytest.raises(bm.ModelError, match="model="):  # nothing says that the open model is the file's
            bm.reduce(loaded, "effect[slope]")


def test_a_bambi_model_serves_as_a_pymc_one():
    rows = pd.DataFrame({"x": np.cos(np.arange(40)), "y": np.sin(np.arange(40))})
    model = bambi.Model("y ~ x", rows)
    assert bm.compare_posteriors(model, ["laplace"], random_seed=1).plot().axes
    assert bm.plots.predictive(model, random_seed=1).axes


def test_tables_are_analysed_and_loaded_without_pymc_or_matplotlib(tmp_path):
    code = f"""
import sys, bayesmodels as bm, bayesmodels.cli
repr(bm.load(bm.save(bm.group_bms([[-1.0, -2], [-3, -1]], "exact"), {str(tmp_path / "group.nc")!r})))
assert not {{"pymc", "pytensor", "matplotlib"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_none_never_stands_for_the_open_model_among_several():
    with line(ROWS) as model, pytest.raises(TypeError, match="NoneType"):
        bm.compare_models({"one": model, "forgotten": None})


def test_our_own_models_stay_out_of_an_open_one():
    with line(ROWS) as model:
        names = list(model.named_vars)
        bm.models.beta_binomial(3, 9), bm.models.normal_normal([0.1, 0.2])
        bm.group_bms([[-1.0, -2], [-3, -1]], random_seed=1)
        assert bm.study({"line": line}, {"s1": ROWS}, cores=1, random_seed=1).failures.empty
        bm.prior_sensitivity({"a": lambda _: line(ROWS), "b": lambda _: line(ROWS)}, [1, 2], random_seed=1)
    assert list(model.named_vars) == names


def test_a_prediction_matches_categories_by_name():
    def counts(order, observed):
        with pm.Model(coords={"kind": list(order)}) as model:
            pm.Multinomial("y", sum(observed), pm.Dirichlet("p", np.ones(3), dims="kind"), observed=observed)
        return model

    fit = bm.fit(counts("abc", [30, 2, 5]), "exact", random_seed=1)
    found = fit.log_predictive(counts("bac", [0, 3, 1]))
    assert abs(found.log_z - stats.dirichlet_multinomial([31, 3, 6], 4).logpmf([3, 0, 1])) < 4 * found.mcse
    with pytest.raises(bm.ModelError, match="the new model a, b, d"):
        fit.log_predictive(counts("abd", [0, 3, 1]))


def test_a_variable_may_have_brackets_in_its_name():
    with pm.Model():
        pm.Normal("y", pm.Normal("b[1]"), observed=1.0)
        assert bm.fit("laplace", random_seed=1).plot().axes[0].get_xlabel() == "b[1]"


def grid_of_means(dims, coords, observed):
    with pm.Model(coords=coords) as model:
        pm.Normal("y", pm.Normal("mu", dims=dims), observed=np.array(observed))
    return model


def test_a_prediction_matches_transposed_and_renamed_dimensions():
    y, coords = np.array([[-2.0, 0], [2, 1]]), {"r": [1, "other"], "c": pd.date_range("2020", periods=2)}
    fit = bm.fit(grid_of_means(("r", "c"), coords, y), "exact", random_seed=1)
    for new in (
        grid_of_means(("r", "c"), coords, y),
        grid_of_means(("c", "r"), coords, y.T),
        grid_of_means(("s", "c"), {"s": ["other", 1], "c": coords["c"]}, y[::-1]),
    ):
        found = fit.log_predictive(new)
        assert abs(found.log_z - stats.norm.logpdf(y, y / 2, 1.5**0.5).sum()) < 4 * found.mcse + 1e-9


def test_a_loaded_fit_is_reduced_by_name(tmp_path):
    fit = bm.fit(grid_of_means("k", {"k": list("abc")}, [-2.0, 0, 2]), "smc", draws=4000, random_seed=1)
    loaded = bm.load(bm.save(fit, tmp_path / "fit.nc"))
    table = bm.reduce(loaded, "mu[b]", model=grid_of_means("k", {"k": list("bca")}, [0.0, 2, -2])).table
    error = 2000**-0.5  # of the log of an SD, from 1,000 effective draws
    assert abs(table["log_bayes_factor"].diff().iloc[1] - np.log(2) / 2) < 4 * error


@pytest.mark.parametrize(
    ("label", "name"),
    [
        ("x_log__[a]", "x[a]"),
        ("x_log_exp_m1__", "x"),
        ("x_sumto1__[0]", "x"),
        ("x_y_ordered__[a]", "x_y"),
        ("x_1", "x_1"),
    ],
)
def test_a_coordinate_stands_for_an_element_only_under_an_elementwise_transform(label, name):
    assert own_name(label) == name
