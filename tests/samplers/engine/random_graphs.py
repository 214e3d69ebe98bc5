"""Random PyTensor graphs that reach every batch rule, in every dtype, broadcast pattern, index form and scan form.

A graph is a list of steps, each a name and a seed. A step's operands are constants, shared data, inputs that differ
between points, or the results of earlier steps.
"""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytensor.xtensor as px
from hypothesis import strategies as st
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import ifelse
from pytensor.gradient import disconnected_grad
from pytensor.scan import until
from pytensor.tensor.subtensor import Subtensor

FLOATS = ["float64", "float64", "float64", "float32"]
INTEGERS = ["int64", "int32", "int8", "uint8"]
DTYPES = [*FLOATS, *INTEGERS, "bool", "bool"]
LENGTHS = [1, 2, 3, 3, 4, 9]  # 9 is past the lengths that stay in a structure
STEPS = {}


def step(function):
    STEPS[function.__name__] = function
    return function


def recipes(names=STEPS, most=4):
    return st.lists(st.tuples(st.sampled_from(sorted(names)), st.integers(0, 2**32)), min_size=1, max_size=most)


class Graph:
    """``numbers`` seeds the data, and ``choices`` the last option of each step: siblings differ in those alone."""

    def __init__(self, recipe, numbers=0, choices=0, floats_only=False):
        self.floats, self.others, self.shapes, self.outputs = [], [], {}, []
        self.numbers, self.choices, self.floats_only = np.random.default_rng(numbers), choices, floats_only
        for name, seed in recipe:
            self.rng = np.random.default_rng(seed)
            result = STEPS[name](self)
            self.outputs += [*map(pt.as_tensor, result if isinstance(result, list | tuple) else [result])]

    @property
    def inputs(self):
        return self.floats + self.others

    @property
    def total(self):
        """A smooth scalar in which every element of every output has a weight of its own."""
        flat = [x.astype("float64").ravel() for x in self.outputs]
        return sum((pt.arcsinh(x) * pt.cos(pt.arange(x.size, dtype="float64"))).sum() for x in flat)

    def points(self, count, rng):
        return [values(rng, (count, *self.shapes[x]), x.dtype) for x in self.inputs]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def vary(self, *options):
        """A choice that a sibling graph makes differently."""
        return options[(self.rng.integers(len(options)) + self.choices) % len(options)]

    def shape(self, least=0, most=3):
        return tuple(self.pick(*LENGTHS) for _ in range(self.rng.integers(least, most + 1)))

    def broadcastable(self, shape):
        return tuple(self.pick(n, n, 1) for n in shape)[self.rng.integers(len(shape) + 1) * self.pick(0, 1) :]

    def axes(self, ndim):
        return self.vary(
            None, self.pick(*range(-ndim, ndim)), tuple(np.flatnonzero(self.rng.random(ndim) < 0.5).tolist())
        )

    def operand(self, shape, dtypes=DTYPES):
        dtype, source = self.pick(*dtypes), self.pick("constant", "shared", "input", "input", "earlier", "earlier")
        static = tuple(n if n == 1 else self.pick(n, n, None) for n in shape)
        if source == "constant":
            return pt.as_tensor(values(self.numbers, shape, dtype))
        if source == "shared":
            return pytensor.shared(values(self.numbers, shape, dtype), shape=static)
        if source == "earlier" and self.outputs:
            flat = pt.concatenate([self.pick(*self.outputs).astype("float64").ravel(), np.array([0.3])])
            x = flat[np.arange(np.prod(shape, dtype=int)).reshape(shape) % flat.size]
            return _cast(pt.sin(pt.switch(pt.abs(x) < 1e3, x, 0.7) + 0.123), dtype)
        x = pt.tensor(dtype="float64" if self.floats_only else dtype, shape=shape if self.floats_only else static)
        (self.floats if x.dtype.startswith("float") else self.others).append(x)
        self.shapes[x] = shape
        return _cast(pt.sin(x), dtype) if self.floats_only else x

    def index(self, shape, length):
        """Integers from ``-length`` up to ``length``."""
        return (self.operand(shape, INTEGERS).astype("int64") % (2 * length) - length).astype(
            self.pick("int64", "int8")
        )

    def indices(self, shape):
        forms = ["all", "slice", "varying slice", "literal", "integer", "vector", "matrix", "mask", "new axis"]
        index, width, has_mask = [], self.pick(1, 3, 9), False
        for length in shape[: self.rng.integers(1, len(shape) + 1)]:
            form = self.pick(*forms)
            has_array = any(getattr(entry, "ndim", 0) for entry in index)
            if has_mask or (form == "mask" and has_array):  # whose length would have to match
                form = "slice"
            has_mask |= form == "mask"
            ends = (None, *range(-length, length + 1))
            index += {
                "all": lambda: [slice(None)],
                "slice": lambda: [slice(self.pick(*ends), self.pick(*ends), self.vary(None, 2, -1))],  # noqa: B023
                "varying slice": lambda: [slice(None, self.index((), length))],  # noqa: B023
                "literal": lambda: [self.vary(*range(-length, length))],  # noqa: B023
                "integer": lambda: [self.index((), length)],  # noqa: B023
                "vector": lambda: [self.index((width,), length)],  # noqa: B023
                "matrix": lambda: [self.index((2, 1), length)],  # noqa: B023
                "mask": lambda: [self.operand((length,), ["bool"])],  # noqa: B023
                "new axis": lambda: [None, slice(None)],
            }[form]()
        return tuple(index)

    def positive_definite(self, batch, size):
        a = self.operand((*batch, size, size), ["float64"])
        return a @ a.mT + np.eye(size)


def values(rng, shape, dtype):
    if dtype.startswith("float"):
        return np.asarray(rng.normal(size=shape), dtype)
    return np.asarray(
        rng.random(shape) < 0.5 if dtype == "bool" else rng.integers(-3 * (dtype[0] == "i"), 6, shape), dtype
    )


def _cast(x, dtype):
    return (
        x > 0
        if dtype == "bool"
        else x.astype(dtype)
        if dtype.startswith("float")
        else pt.floor(3 * x + 3).astype(dtype)
    )


def _fixed_size(x):
    """Selections can differ in size between points, and results cannot."""
    flat = x.astype("float64").ravel()
    return pt.stack([(flat * pt.cos(pt.arange(flat.size, dtype="float64"))).sum(), flat.size.astype("float64")])


@step
def unary(g):
    x = g.operand(g.shape(), FLOATS + INTEGERS)
    anywhere = [pt.exp, pt.sigmoid, pt.softplus, pt.tanh, pt.erf, pt.erfc, pt.abs, pt.neg, pt.square, pt.sign, pt.expm1]
    anywhere += [
        pt.floor,
        pt.ceil,
        pt.trunc,
        lambda x: pt.round(x * 0.5),
        lambda x: pt.round_half_away_from_zero(x * 0.5),
        pt.cos,
        pt.arctan,
        pt.isnan,
        pt.i0,
    ]
    above_zero = [pt.log, pt.log1p, pt.sqrt, pt.reciprocal, pt.gammaln, pt.psi, pt.log2, lambda x: pt.log1mexp(-x)]
    if g.pick(0, 1):
        return g.vary(*above_zero)(pt.abs(x) + g.pick(1, 0.25) if x.dtype[0] == "f" else pt.abs(x).astype("int64") + 1)
    return g.vary(*anywhere)(x if x.dtype[0] == "f" else x.astype(g.pick("int32", "int64")))


@step
def binary(g):
    shape = g.shape()
    a, b = g.operand(g.broadcastable(shape)), g.operand(g.broadcastable(shape), FLOATS + INTEGERS)
    a, b = g.pick((a, b), (b, a))
    functions = [pt.add, pt.sub, pt.mul, pt.maximum, pt.minimum, pt.lt, pt.ge, pt.eq, pt.neq, pt.second, pt.arctan2]
    functions += [lambda a, b: a / (b * b + 1.5), lambda a, b: (a * a + 0.5) ** b, pt.logaddexp]
    functions += [lambda a, b: a // (b.astype("int64") ** 2 + 2), lambda a, b: a % (b.astype("int64") ** 2 + 2)]
    return g.vary(*functions)(a, b)


@step
def literals(g):
    """Numbers that stay in a graph's structure."""
    x, k = g.operand((3,), FLOATS), g.vary(0, 1, 2)
    return g.pick(x**k, x + k, x[k], x * np.array([1, 0.5, k]))


@step
def counting(g):
    shape = g.shape()
    a, b, c = (g.operand(g.broadcastable(shape), ["bool"]) for _ in range(3))
    x = g.operand(g.broadcastable(shape), FLOATS + INTEGERS)
    return g.vary(pt.add(a, b, x), pt.mul(a, b, x), x - a - b, a.astype("int8") + b + c, (a & b) | ~c, a ^ b, a * b)


@step
def choosing(g):
    shape = g.shape()
    a, b, c = (g.operand(g.broadcastable(shape), FLOATS + INTEGERS) for _ in range(3))
    return g.vary(pt.switch(a > 0, b, c), pt.switch(a, b, c), pt.clip(a, b, c), pt.clip(a, 0.5, -0.5))


@step
def casting(g):
    x = g.operand(g.shape())
    return x.astype(g.vary(*(["float64", "float32", "int64", "int8", "bool"] if x.dtype[0] == "f" else DTYPES)))


@step
def reducing(g):
    x = g.operand(g.shape(1))
    functions = [pt.sum, pt.max, pt.min, pt.all, pt.any, pt.mean, lambda x, axis: pt.prod(pt.cos(x * 1.0) + 0.4, axis)]
    functions += [lambda x, axis: pt.logsumexp(x.astype("float64"), axis), pt.argmax]
    return g.vary(*functions)(x, g.axes(x.ndim))


@step
def along_an_axis(g):
    x = g.operand(g.shape(1), FLOATS + INTEGERS[:2])
    functions = [pt.cumsum, pt.cumprod, pt.sort, pt.flip, lambda x, axis: pt.special.softmax(x * 1.0, axis=axis)]
    functions += [lambda x, axis: pt.special.log_softmax(x * 1.0, axis=axis), lambda x, axis: pt.diff(x, axis=axis)]
    functions += [lambda x, axis: pt.repeat(x, 2, axis), lambda x, axis: pt.roll(x, 1, axis % x.ndim)]
    return g.pick(*functions)(x, g.vary(*range(-x.ndim, x.ndim)))


@step
def arranging(g):
    shape = g.shape(1)
    x, order = g.operand(shape), g.rng.permutation(len(shape)).tolist()
    return g.vary(
        x.dimshuffle([*order[:1], "x", *order[1:]]),
        x.squeeze(),
        x.reshape(shape[::-1]),
        x.reshape((-1, shape[0])),
        pt.broadcast_to(x, (2, *[g.pick(3, 1) if n == 1 else n for n in shape])),
        pt.tile(x, 2),
        pt.specify_shape(x, shape),
        x.shape,
    )


@step
def joining(g):
    shape = g.shape(1)
    axis, parts = g.vary(*range(-len(shape), len(shape))), [g.operand(shape) for _ in range(g.pick(1, 2, 3))]
    halves = pt.split(parts[0], [1, shape[axis] - 1], n_splits=2, axis=axis)
    scalars = pt.stack([g.operand(()) for _ in range(3)])
    return g.pick(pt.concatenate(parts, axis), pt.stack(parts, axis), halves, scalars)


@step
def reading(g):
    shape = g.shape(1)
    return _fixed_size(g.operand(shape)[g.indices(shape)])


@step
def incrementing(g):
    shape = g.shape(1)
    x = g.operand(shape, FLOATS + INTEGERS[:1])
    part = x[tuple(entry for entry in g.indices(shape) if entry is not None)]
    if part.owner is None or part is x:
        return x
    y = g.operand((), DTYPES if x.dtype == "float64" else [x.dtype, "bool"])
    whole = (pt.arange(part.size).reshape(part.shape, ndim=part.ndim) % 3).astype(y.dtype) * y
    # PyTensor's gradient of a cell that is set twice counts both values.
    replaced = part.set(y) if isinstance(part.owner.op, Subtensor) else disconnected_grad(part.set(y))
    return g.vary(part.inc(y), replaced, part.inc(whole))


@step
def multiplying(g):
    n, k, m, batch = g.pick(*LENGTHS), g.pick(*LENGTHS), g.pick(*LENGTHS), g.shape(0, 2)
    numbers = FLOATS + INTEGERS[:1]
    match g.pick("dot", "matmul", "einsum", "diagonal"):
        case "dot":
            return pt.dot(g.operand(g.pick((n, k), (k,))), g.operand(g.pick((k, m), (k,)), numbers))
        case "matmul":
            return g.operand((*g.broadcastable(batch), n, k), numbers) @ g.operand(
                (*g.broadcastable(batch), k, m), numbers
            )
        case "einsum":
            return pt.einsum(
                g.vary("ij,kj->ik", "ij,kj->j", "ij,kj->ki"), g.operand((n, k), FLOATS), g.operand((m, k), FLOATS)
            )
    return pt.diagonal(g.operand((n, k, m)), g.vary(0, 1, -1), *g.pick((0, 1), (2, 0), (1, 2)))


@step
def factoring(g):
    size, batch, lower = g.pick(1, 2, 3, 9, 33), g.shape(0, 1), g.vary(True, False)
    root = pt.linalg.cholesky(g.positive_definite(g.broadcastable(batch), size), lower=lower)
    b_ndim = g.pick(1, 2)
    b = g.operand((*g.broadcastable(batch), size, 2)[: -1 if b_ndim == 1 else None], ["float64"])
    options = {"lower": lower, "unit_diagonal": size < 9 and g.pick(True, False), "b_ndim": b_ndim}
    return g.pick(
        root, pt.linalg.solve_triangular(root, b, **options), pt.linalg.cho_solve((root, lower), b, b_ndim=b_ndim)
    )


@step
def without_a_rule(g):
    a, b = g.positive_definite((), 3), g.operand((3,), ["float64"])
    return g.vary(
        pt.linalg.det(a),
        pt.linalg.solve(a, b),
        pt.linalg.inv(a),
        pt.linalg.eigh(a)[0],
        pt.argsort(b),
        pt.searchsorted(np.array([-1.0, 0, 1]), b),
        pt.gammainc(a[0, 0], b**2),
        _fixed_size(pt.arange(g.index((), 3))),
    )


@step
def branching(g):
    shape = g.shape(1, 2)
    x, at = g.operand(shape, ["float64"]), g.index((), 2 * shape[0])
    guarded = ifelse((at >= 0) & (at < shape[0]), x[at].sum(), x.sum())
    plain = ifelse(g.operand((), ["bool"]), [pt.exp(x), x.sum()], [x * g.operand((), ["float64"]), x.max()])
    return g.pick(disconnected_grad(guarded), plain, _fixed_size(ifelse(at > 0, x.ravel()[1:], x.ravel())))


@step
def looping(g):
    steps, shape = g.pick(0, 1, 2, 5, 9), g.shape(0, 2)
    x, start, rate = (g.operand(s, ["float64"]) for s in ((steps + 2, *shape), shape, g.broadcastable(shape)))
    start = pt.specify_shape(start, shape)
    x, scale = pt.specify_shape(x, (steps + 2, *shape)), values(g.numbers, (), "float64")
    rate, squash = pt.specify_shape(pt.broadcast_to(rate, shape), shape), g.vary(pt.tanh, pt.sin)

    def scan(*arguments, **options):
        return pytensor.scan(*arguments, **options, return_updates=False)

    match g.pick("map", "recur", "taps", "look ahead", "backwards", "until", "table", "nested", "varying length"):
        case "map":
            return _fixed_size(scan(lambda x, rate: squash(x * rate * scale), [x[:steps]], None, [rate]))
        case "recur":
            both = scan(lambda x, s, r: (squash(r * s + x * scale), s**2), [x[:steps]], [start, None], [rate])
            return [*map(_fixed_size, both)]
        case "taps":
            past = {"initial": pt.stack([start, rate, -start]), "taps": g.pick([-3, -1], [-3, -2, -1], [-3])}
            return scan(lambda *s: squash(s[0] * scale + s[-1] / 2), None, [past], n_steps=steps + 1)
        case "look ahead":
            return scan(lambda a, b, s: squash(a * s + b), [{"input": x, "taps": [0, 1]}], [start])
        case "backwards":
            return scan(lambda x, s: squash(s - x), [x], [start], go_backwards=True)
        case "until":
            return _fixed_size(scan(lambda s: (s / 2, until(pt.abs(s).max() < 0.2)), None, [start], n_steps=6))
        case "table":
            arms, table = g.index((steps + 1,), 3), pt.specify_shape(g.operand((3,), ["float64"]), 3)
            return scan(lambda arm, x, q: q[arm].inc(squash(x.sum() - q[arm])), [arms, x], [table])
        case "nested":
            return scan(lambda x, s: scan(lambda t, x: squash(t + x), None, [s], [x], n_steps=2)[-1], [x], [start])
    return scan(lambda s: squash(s + 1), None, [start], n_steps=g.index((), 2) + 3)[-1]


@step
def wrapped(g):
    a, b = pt.dvector(), pt.dscalar()
    inner = OpFromGraph([a, b], [g.vary(pt.sin, pt.cos)(a * b) * values(g.numbers, (), "float64"), a.sum()])
    rows = g.operand((2, 3), ["float64"])
    return g.pick(inner(rows[0], rows[1, 0]), pt.vectorize(inner, "(n),()->(n),()")(rows, rows[:, 0]))


@step
def named_dimensions(g):
    a = px.as_xtensor(g.operand((3, 2), ["float64"]), dims=("a", "b"))
    b = px.as_xtensor(g.operand((2, 3), ["float64"]), dims=("b", "c"))
    return getattr(a * b, g.vary("sum", "max", "min", "mean"))(g.pick("a", "b", ("a", "c"))).values
