"""Scans against PyTensor, above all where updating a table in place could change what is read elsewhere."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytensor.scan import until
from pytensor.scan.op import Scan

from bayesmodels.samplers.base import ModelError
from bayesmodels.samplers.engine import rules_scan
from bayesmodels.samplers.engine.function import Function, derivatives
from bayesmodels.samplers.engine.reference import AS_WRITTEN, Evaluator
from tests.samplers.engine.test_engines import examples

ARMS = np.array([0, 2, 2, 1, 0, -1, 1, 1, 0])
REWARDS = np.array([1, 0, 1, 1, 0, 0, 1, 0, 1])


def scan(*arguments, **options):
    return pytensor.scan(*arguments, **options, return_updates=False)


def assert_as_pytensor(build, gradient=True):
    """``build`` makes outputs of a rate and a 3 by 3 table, which differ between points."""
    inputs = [pt.dscalar(), pt.tensor(shape=(3, 3))]
    outputs = build(*inputs)
    outputs = outputs if isinstance(outputs, list) else [outputs]
    total = sum((pt.sin(y).ravel() * pt.cos(pt.arange(y.size, dtype="float64"))).sum() for y in outputs)
    pairs = [(Function(inputs, outputs), outputs)]
    if gradient:
        pairs.append((Function(inputs, [total], gradient=2), derivatives(total, inputs)))
    rng = np.random.default_rng(1)
    points = [rng.uniform(0.1, 0.9, 3), rng.normal(size=(3, 3, 3))]
    for function, graphs in pairs:
        ours, theirs = function.bind(), Evaluator(inputs, graphs, AS_WRITTEN)
        expected = [theirs(*point) for point in zip(*points, strict=True)]
        for count in (1, 3, 3, 1):  # a run that wrote over its inputs or its data would spoil the next
            found = ours(*[x[:count] for x in points])
            for i in range(count):
                for y, truth in zip(found, expected[i], strict=True):
                    np.testing.assert_allclose(y[i], truth, rtol=1e-9, atol=1e-9, strict=True)


def read_after_update(a, r, q, rate):
    old = q[a]
    new = q[a].inc(rate * (r - old))
    return new, new[a] - old


def old_table_after_update(a, r, q, rate):
    new = q[a, 0].set(rate * q[0, a] + r)
    return new, new * q


def views_as_outputs(a, r, q, rate):
    new = q[a].inc(rate * (r - q[a]))
    return new, pt.stack([q.T[a], new[a], q[::-1][0]])


def a_view_as_output(a, r, q, rate):
    return q[a].inc(rate * (r - q[a])), q[a]


def two_updates_in_turn(a, r, q, rate):
    between = q[a].inc(rate * (r - q[a]))
    return between[:, a].inc(-rate * between[0]), between


def two_updates_side_by_side(a, r, q, rate):
    one, other = q[a].inc(rate), q[r].set(rate * q[a])
    return one, other[a]


def overlapping_update(a, r, q, rate):
    return q[1:].inc(q[:-1])[a].inc(-rate), q[a, r]


def update_of_a_part(a, r, q, rate):
    return q[r].set(q[a][r].inc(rate)), q[a]


def update_that_may_be_skipped(a, r, q, rate):
    return pt.switch(r, q[a].inc(rate), q)[0, a].inc(rate), q[a]


def index_from_the_table(a, r, q, rate):
    best = q[a].argmax()
    return q[a, best].inc(-rate), q[best]


@pytest.mark.parametrize(
    "step",
    [
        *(read_after_update, old_table_after_update, views_as_outputs, a_view_as_output, two_updates_in_turn),
        *(two_updates_side_by_side, overlapping_update, update_of_a_part, update_that_may_be_skipped),
        index_from_the_table,
    ],
)
@pytest.mark.parametrize("start", ["varies", "is data"])
def test_a_table_updated_in_place_shows_nothing_of_it(step, start):
    def build(rate, table):
        first = table if start == "varies" else pt.as_tensor(np.arange(9.0).reshape(3, 3) / 7)
        tables, rows = scan(step, [pt.as_tensor(ARMS), pt.as_tensor(REWARDS)], [first, None], [rate])
        return [rows, tables[-1], first]

    assert_as_pytensor(build)


def random_step(rng, arm, reward, tables, rate, fixed):
    """Updates, views and reads of two tables, in any order. Any of them may be carried or given out."""

    def pick(options):
        return options[rng.integers(len(options))]

    tables, rows = [*tables, fixed], [rate * pt.ones(3)]
    for _ in range(rng.integers(2, 9)):
        q, row, i = pick(tables[::-1][: pick([1, 3, 9])]), pick(rows), pick([arm, reward, 1])
        made = pick(
            [q[i].inc(rate * row), q[i].inc(row), q[:, i].set(row), q[i, arm].inc(row[0]), q.T, q[::-1], pt.tanh(q)]
        )
        tables.append(pt.specify_shape(made, (3, 3)))
        rows.append(pick([q[i], made[:, i], q[i] - row, q.sum(0) / 3, pt.switch(reward, q[i], row)]))
    return pick(tables[-3:]), pick(tables), pick(rows), pick(tables)


@examples(40)
@given(seed=st.integers(0, 2**32))
def test_random_steps_on_two_tables(seed):
    rng = np.random.default_rng(seed)

    def build(rate, table):
        starts = [table, pt.as_tensor(np.eye(3)), None, None]
        outputs = scan(
            lambda a, r, p, q, rate, fixed: random_step(rng, a, r, [p, q], rate, fixed),
            [pt.as_tensor(ARMS), pt.as_tensor(REWARDS)],
            starts,
            [rate, table],
        )
        read = [[[], [y], [y[-1]], [y[2:5]]][rng.integers(4)] for y in outputs]
        return [rate * table, *[y for some in read for y in some]]

    assert_as_pytensor(build, gradient=seed % 2)


def with_taps(rate, table):
    past = {"initial": pt.stack([table, 2 * table, -table]), "taps": [-3, -1]}
    tables = scan(lambda a, old, q, rate: q[a].inc(rate * old[a]), [pt.as_tensor(ARMS)], [past], [rate])
    return tables[-1]


def nested(rate, table):
    def block(r, q, rate):
        after = scan(lambda a, p, q, rate: p[a].inc(rate * (q[0] - p[a])), [pt.as_tensor(ARMS[:4])], [q], [q, rate])
        return after[-1][r].inc(q[1]), q[r]

    return scan(block, [pt.as_tensor(REWARDS)], [table, None], [rate])[1]


def stopping(rate, table):
    def step(a, r, q, rate):
        return (q[a].inc(rate * q[r]), q[a]), until(pt.eq(a, -1))

    tables, rows = scan(step, [pt.as_tensor(ARMS), pt.as_tensor(REWARDS)], [table, None], [rate])
    return [tables[-1], rows]


def stopping_before_a_bad_index(rate, table):
    arms = pt.as_tensor([0, 1, 2, 99])
    return scan(lambda a, s, q: (s + q[a], until(pt.eq(a, 2))), [arms], [table[0] * rate], [table])


def one_table_carried_twice(rate, table):
    def step(a, q, twin, rate):
        new = q[a].inc(rate)
        return new, new.T, twin * new

    return scan(step, [pt.as_tensor(ARMS)], [table, table, None], [rate])[2]


def counted_but_not_read(rate, table):
    return rate * scan(lambda a, q: q[a].inc(1.0), [pt.as_tensor(ARMS)], [table]).shape[0]


def second_derivative(rate, table):
    return pt.grad((with_taps(rate, table) ** 2).sum(), rate)


@pytest.mark.parametrize(
    "build",
    [
        with_taps,
        nested,
        stopping,
        stopping_before_a_bad_index,
        one_table_carried_twice,
        counted_but_not_read,
        second_derivative,
    ],
)
def test_other_kinds_of_loop(build):
    assert_as_pytensor(build, gradient=build is not stopping_before_a_bad_index)


def test_a_sequence_that_is_too_short_is_refused():
    x = pt.dvector()
    function = Function([x], [scan(lambda x, s: s + x, [x], [pt.zeros(())], n_steps=5)]).bind()
    with pytest.raises(ModelError, match="shorter sequence"):
        function(np.ones((1, 3)))


def test_steps_taken_in_many_chunks(monkeypatch):
    monkeypatch.setattr(rules_scan, "CHUNK", 1)

    def build(rate, table):
        def step(a, r, q, rate):
            return q[a].inc(pt.exp(-rate * r) - q[a] / 2), q[a]

        return scan(step, [pt.as_tensor(ARMS), pt.as_tensor(REWARDS)], [table, None], [rate])

    assert_as_pytensor(build)


def test_a_tables_size_costs_nothing_at_each_step():
    def work(stimuli):
        rate, arms = pt.dscalar(), pt.as_tensor(np.arange(500) % 9)
        _, values = scan(
            lambda a, q, rate: (q[a].inc(rate * (1 - q[a])), q[a]), [arms], [pt.zeros(stimuli), None], rate
        )
        function = Function([rate], [values.sum()]).bind()
        (tables,) = [y[0] for step, _, y in function.trace(np.ones(1)) if isinstance(step.node.op, Scan)]
        assert tables[:3, 0, 0].tolist() == [0, 1, 1]  # a trace still shows every row
        return function.cost(np.ones(1)).work

    assert work(200) < 1.5 * work(10)
