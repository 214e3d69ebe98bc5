"""Both engines against PyTensor on random graphs. ``--hypothesis-profile=long`` runs many more of them."""

import ctypes
import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors

from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.function import Function, NoGradient, derivatives
from bayesmodels.samplers.engine.numba_density import for_nutpie
from bayesmodels.samplers.engine.reference import AS_PYMC_RUNS_IT, AS_WRITTEN, Evaluator
from bayesmodels.samplers.engine.rewrites import lowered
from tests.samplers.engine.random_graphs import STEPS, Graph, recipes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning", "ignore::FutureWarning")

BATCHES = st.sampled_from([1, 2, 3, 4, 9, 40])  # some as long as an axis, with which the batch could be confused


def examples(count):
    """The profile's ``max_examples`` multiplies each test's own number."""
    return settings(max_examples=count * settings().max_examples)


def is_close(ours, theirs, graph):
    is_single = any(x.type.dtype in ("float16", "float32") for x in pytensor_variables(graph))
    tolerance = 5e-3 if is_single else 1e-7
    size = 1 + np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=tolerance * size, equal_nan=True)


def pytensor_variables(graph):
    return [x for x in ancestors(graph.outputs) if hasattr(x.type, "dtype")]


def assert_matches(graph, ours, outputs, points, modes):
    """A quick mode is taken at its word where it agrees. The default mode decides."""
    for mode in modes:
        try:
            evaluate = Evaluator(graph.inputs, outputs, mode)
            theirs = [evaluate(*[x[i] for x in points]) for i in range(len(ours[0]))]
        except Exception:
            assume(mode is not AS_PYMC_RUNS_IT)  # PyTensor cannot run every graph that it can build
            continue
        wrong = [
            (k, i) for i, row in enumerate(theirs) for k, y in enumerate(row) if not is_close(ours[k][i], y, graph)
        ]
        if not wrong:
            return
    k, i = wrong[0]
    pytest.fail(f"Output {k} at point {i} is {ours[k][i]!r}, but PyTensor gives {theirs[i][k]!r}")


def check_interpreter(graph, count, modes, gradient=True):
    points = graph.points(count, np.random.default_rng(count))
    values = Function(graph.inputs, graph.outputs).bind()(*points, count=count)
    assert_matches(graph, values, graph.outputs, points, modes)
    if gradient and graph.floats:
        try:
            with warnings.catch_warnings(action="ignore"):
                slopes = derivatives(lowered([graph.total])[0], graph.floats)
        except (NoGradient, TypeError):
            return
        ours = Function(graph.inputs, [graph.total], gradient=len(graph.floats)).bind()(*points)
        assert_matches(graph, ours, slopes, points, modes)


def each_rule(name):
    @examples(12)
    @given(recipe=recipes([name], most=1), count=BATCHES)
    def check(recipe, count):
        check_interpreter(Graph(recipe), count, [AS_WRITTEN, AS_PYMC_RUNS_IT])

    check()


def siblings(name):
    @examples(6)
    @given(recipe=recipes([name], most=1))
    def check(recipe):
        for numbers, choices in ((0, 0), (1, 0), (0, 1), (0, 2)):
            check_interpreter(Graph(recipe, numbers, choices), 2, [AS_WRITTEN, AS_PYMC_RUNS_IT], gradient=False)

    check()


@pytest.mark.parametrize("name", STEPS)
def test_each_rule_in_the_interpreter(name):
    each_rule(name)


@pytest.mark.parametrize("name", STEPS)
def test_a_graph_is_never_served_its_siblings_program(name):
    siblings(name)


@examples(30)
@given(recipe=recipes(), count=BATCHES)
def test_whole_graphs_in_the_interpreter(recipe, count):
    check_interpreter(Graph(recipe), count, [AS_WRITTEN, AS_PYMC_RUNS_IT])


@examples(3)
@given(recipe=recipes(), count=BATCHES)
def test_the_interpreter_beside_the_default_mode_alone(recipe, count):
    check_interpreter(Graph(recipe), count, [AS_PYMC_RUNS_IT])


@examples(2)
@given(recipe=recipes(most=3))
def test_the_compiled_engine(recipe):
    for numbers in (0, 1):  # the second reuses the machine code
        graph = Graph(recipe, numbers, floats_only=True)
        assume(graph.inputs)
        with pm.Model() as model:
            free = {x: pm.Flat(f"x{i}", shape=graph.shapes[x]) for i, x in enumerate(graph.inputs)}
            pm.Potential("total", graph_replace(graph.total, free, strict=False))
        try:
            slopes = derivatives(lowered([graph.total])[0], graph.inputs)
        except (NoGradient, TypeError):
            assume(False)
        points = graph.points(1, np.random.default_rng(numbers))
        value, gradient = compiled_at(Density(model), np.concatenate([x.ravel() for x in points]))
        assume(np.isfinite(gradient).all())
        flat = pt.concatenate([slope.ravel() for slope in slopes])
        assert_matches(graph, [value, gradient[None]], [graph.total, flat], points, [AS_PYMC_RUNS_IT])


def long_rows(x, w, y):
    """Each operation that arranges the memory of a narrow batch, on axes long enough for it to do so."""
    rng = np.random.default_rng(0)
    data, picks = rng.normal(size=(4, 70, 3)), rng.integers(-3, 3, (4, 70))
    cells = np.arange(4)[:, None], np.arange(70), picks
    rows = pytensor.scan(lambda d, q: q[:, 0].inc(d[:, 1] * w) / 2, [pt.as_tensor(data)], [x], return_updates=False)
    rows = pt.concatenate([x[None], rows[:-1]]) * data
    return [rows[cells], rows[:, rng.integers(70, size=90)].inc(w), rows[cells].set(w), rows.max(2), rows.sum((0, 1))]


def long_vectors(x, w, y):
    """Each function that takes another route on a long array."""
    far = pt.softplus(300 * y + 400) / 1e3
    return [pt.sin(9 * y), pt.softplus(y), far, y**3, (y > -9).all() * w, (y > -1).all() * w, pt.clip(y, -w, w)]


def series(x, w, y):
    """Their derivatives are loops, which end at another step for each element."""
    a, p = pt.exp(x[:4, 0]), pt.sigmoid(y[:4])
    return [pt.betainc(a, pt.exp(w), p), pt.betainc(a, 1, p), pt.gammainc(a, 9 * p), pt.gammaincc(a, 9 * p)]


def one_function_in_both_branches(x, w, y):
    test, other = np.arange(600) % 3 == 0, y[::-1]
    branches = [(-pt.softplus(-y), -pt.softplus(y)), (w * w * pt.exp(y), w * pt.exp(other)), (y / w, other / w)]
    return [pt.switch(test, *pair) for pair in [*branches, (w * y, 3 * y), (pt.tanh(y) - w, w - pt.tanh(other))]]


@pytest.mark.parametrize("build", [long_rows, long_vectors, series, one_function_in_both_branches])
@pytest.mark.parametrize("count", [1, 3, 40])
def test_the_quick_routes_for_long_arrays(build, count):
    graph = Graph([])
    for shape in ((70, 3), (), (600,)):
        graph.floats.append(pt.tensor(shape=shape))
        graph.shapes[graph.floats[-1]] = shape
    graph.outputs = build(*graph.floats)
    check_interpreter(graph, count, [AS_WRITTEN])


def compiled_at(density, point):
    """Call the machine code as nutpie does."""
    compiled, value, gradient = (
        for_nutpie(density, density.blueprint, density.numbers, None),
        np.full(1, np.nan),
        np.full(len(point), np.nan),
    )
    arrays = [x.ctypes.data_as(ctypes.POINTER(ctypes.c_double)) for x in (point, gradient, value)]
    compiled.compiled_logp_func.ctypes(len(point), *arrays, compiled.user_data.ctypes.data)
    return value, gradient
