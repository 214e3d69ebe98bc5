"""Turn a PyTensor graph into a function of many points, doing the work once per structure."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pytensor.tensor as pt
from cachetools import LRUCache
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import IncSubtensor, Subtensor

from bayesmodels.samplers.base import Array, ModelError, cannot_evaluate
from bayesmodels.samplers.batching import Costly, Ragged, Repeating, Stream, arranged, for_all_points, widest
from bayesmodels.samplers.engine import rules, rules_indexing, rules_ode, rules_random, rules_scan  # noqa: F401
from bayesmodels.samplers.engine.description import scalar_part
from bayesmodels.samplers.engine.distributions import positional
from bayesmodels.samplers.engine.interpreter import Program, Step, Trace
from bayesmodels.samplers.engine.reference import by_pytensor
from bayesmodels.samplers.engine.rewrites import economise, lowered, stabilise
from bayesmodels.samplers.engine.structure import Structure, description_of, structure_of

# Prices, in operations on one element.
CALL = 3_500  # a kernel's overhead
BARE_CALL = 750  # that of an index or a NumPy function, in the loop written for a scan
LOOP = 60_000  # to begin a scan
OPAQUE = 200_000  # the user's Python goes one point at a time, and seldom briefly
VIEWS = (DimShuffle, Subtensor, Alloc, Reshape, CheckAndRaise)  # which copy nothing, as a rule

# The size of a batch.
REPAID = 12  # times its overhead is work enough
LONG_LOOP = 128  # points, which repay the start of NumPy's innermost loop
MAX_ARRAY = 2**20  # elements

# glibc hands large blocks back to the system at once, and each temporary array then pays for fresh
# pages. Freeing one block of this size raises that threshold, which makes long batches 3 times faster.
np.empty(31 << 20, np.uint8)

_PROGRAMS: LRUCache[Any, tuple[Program, dict[Any, "Cost"]]] = LRUCache(512)


class NoGradient(ModelError):
    """Part of the model, such as a Python function, has no derivative."""


def derivatives(scalar: Variable, variables: Sequence[Variable]) -> list[Variable]:
    try:
        gradients = pt.grad(scalar, list(variables), disconnected_inputs="ignore", return_disconnected="none")
    except (NotImplementedError, NullTypeGradError) as error:
        raise NoGradient(f"This method needs the model's gradient, and there is none: {error}. Use 'smc'.") from error
    return [pt.zeros_like(positional(x)) if g is None else g for x, g in zip(variables, gradients, strict=True)]


@dataclass(frozen=True)
class Cost:
    """What a function takes, counted from its arrays so that it is the same on every run."""

    work: float
    """Operations on single elements for one point. Each takes under a nanosecond."""
    overhead: float
    """What a call costs however few points it holds, in the same unit."""
    batch: int
    """How many points to take at once: enough to repay the overhead, few enough to stay in the cache."""


class Function:
    """A graph that is ready to be given its data.

    ``inputs`` vary from point to point and ``fixed`` do not. With ``gradient=k``, the last output is
    replaced by its derivatives with respect to the first ``k`` inputs. A ``random`` graph is run as written.
    A ``sure`` one is left to PyTensor, point by point, and shares nothing.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        fixed: Sequence[Variable] = (),
        *,
        gradient: int | None = None,
        random: bool = False,
        sure: bool = False,
    ):
        self.dtypes = [widest(variable.dtype) for variable in inputs]
        self.costs: dict[Any, Cost] = {}
        structure = structure_of([*inputs, *fixed], outputs)
        self.digest, self.is_opaque = structure.digest, bool(structure.opaque)
        if sure:
            results = [*map(positional, outputs)]
            if gradient is not None:
                results = [*results[:-1], *derivatives(lowered(results)[-1], inputs[:gradient])]
            self.program, self.numbers = Program(inputs, fixed, by_pytensor([*inputs, *fixed], results)), []
            return
        key = (structure.digest, len(inputs), gradient, random)
        if structure.opaque:
            self.program = _program(structure, len(inputs), gradient, random)
        else:
            if key not in _PROGRAMS:
                _PROGRAMS[key] = _program(structure, len(inputs), gradient, random), {}
            self.program, self.costs = _PROGRAMS[key]
        self.numbers = structure.numbers

    def bind(self, *fixed: Array) -> "BoundFunction":
        return BoundFunction(self, [*fixed, *self.numbers])


def _program(structure: Structure, varying: int, gradient: int | None, random: bool) -> Program:
    sources, slots, results = structure.rebuild()
    results = [*map(positional, results)]
    results = lowered(results) if random else stabilise(results)
    if gradient is not None:
        results = stabilise([*results[:-1], *derivatives(results[-1], sources[:gradient])])
    return Program(sources[:varying], [*sources[varying:], *slots], results if random else economise(results))


class BoundFunction:
    """A function with its data. Its inputs and outputs have one row per point."""

    def __init__(self, function: Function, numbers: list[Array]):
        self._function, self._program, self._numbers = function, function.program, numbers
        self.outputs = function.program.outputs

    @cached_property
    def _bound(self) -> list[Any]:
        return self._program.bind([for_all_points(number) for number in self._numbers])

    def __call__(self, *inputs: Array, count: int = 1, rng: np.random.Generator | None = None) -> list[Array]:
        """Evaluate at each row of the inputs, or ``count`` times if there are none."""
        count = len(inputs[0]) if inputs else count
        batch = self.cost(*inputs).batch if count > 2 and rng is None else max(count, 1)
        with self._evaluating():
            try:
                return self._in_batches(inputs, count, batch, rng)
            except Ragged:
                return self._in_batches(inputs, count, 1, rng)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):  # a point with no density is ordinary, and shows in the result
                yield
        except (ValueError, IndexError, AssertionError) as error:
            if self._function.is_opaque:  # the user's own traceback says more
                raise
            raise cannot_evaluate(error) from error

    def trace(self, *inputs: Array, is_lean: bool = False) -> Trace:
        """Each step at the first point, with its inputs and outputs."""
        first = [*self._columns([x[:1] for x in inputs]), _stream(None, 1)]
        with self._evaluating():
            return list(self._program.trace(self._bound, first, is_lean=is_lean))

    def overflows(self, *inputs: Array) -> bool:
        """Whether the arithmetic leaves the range of a double at any of these points."""
        try:
            with np.errstate(all="ignore", over="raise", divide="raise"):
                self._in_batches(inputs, len(inputs[0]), 1, None)
        except FloatingPointError:
            return True
        return False

    def cost(self, *inputs: Array) -> Cost:
        shapes = (*[x.shape[1:] for x in inputs], *[number.shape for number in self._numbers])
        if shapes not in self._function.costs:
            with self._evaluating():
                self._function.costs[shapes] = _measure(self.trace(*inputs, is_lean=True))
        return self._function.costs[shapes]

    def _columns(self, inputs: Sequence[Array]) -> list[Array]:
        pairs = zip(inputs, self._function.dtypes, strict=True)
        return [arranged(np.asarray(x, dtype).transpose(*range(1, x.ndim), 0)) for x, dtype in pairs]

    def _in_batches(
        self, inputs: Sequence[Array], count: int, batch: int, rng: np.random.Generator | None
    ) -> list[Array]:
        results: list[Array] = []
        for rows in batches(count, batch):
            columns = self._columns([x[rows] for x in inputs])
            outputs = self._program.run(self._bound, [*columns, _stream(rng, rows.stop - rows.start)])
            results = results or [np.empty((count, *y.shape[:-1]), y.dtype) for y in outputs]
            for result, y in zip(results, outputs, strict=True):
                result[rows] = y.transpose(-1, *range(y.ndim - 1))
        return results


def batches(count: int, batch: int) -> list[slice]:
    """Equal parts of about this size, with no small remainder."""
    size = -(-count // max(round(count / batch), 1)) if batch > 1 else 1
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _measure(trace: Trace) -> Cost:
    work, overhead = _count(trace)
    largest = max([1, *[_own_size(y) for step, _, outputs in trace if not step.is_steady for y in outputs]])
    batch = max(int(min(max(REPAID * overhead / work, LONG_LOOP), MAX_ARRAY / largest)), 1)
    return Cost(work + overhead / batch, overhead, batch)


def _count(trace: Trace, in_place: Container[int] = (), *, in_loop: bool = False) -> tuple[float, float]:
    """The work for each point, and the overhead."""
    work, overhead = 1.0, 0.0
    for step, inputs, outputs in trace:
        if step.is_steady:
            continue
        if isinstance(step.lean, Repeating):
            steps, ahead, inside, updates = step.lean.first_step(*inputs)
            (early, once), (late, each) = _count(ahead), _count(inside, updates, in_loop=True)
            work += steps * (early + late) + sum(map(_own_size, outputs))
            overhead += LOOP + 2 * once + steps * each
        else:
            work += _work(step, inputs, outputs) if step.writes[0] not in in_place else inputs[1].size
            is_bare = isinstance(step.lean, np.ufunc) or isinstance(step.node.op, Subtensor | IncSubtensor)
            overhead += BARE_CALL if in_loop and is_bare else CALL
    return work, overhead


def _own_size(value: Any) -> int:
    """The elements that an array has in memory. A broadcast adds none."""
    if not isinstance(value, np.ndarray):
        return 0
    return prod(length for length, stride in zip(value.shape, value.strides, strict=True) if stride)


def _work(step: Step, inputs: list[Any], outputs: list[Any]) -> float:
    op, size = step.node.op, max(map(_own_size, outputs))
    if isinstance(op, Costly):
        return op.work(*inputs)
    if description_of(op) is None:
        return OPAQUE
    if isinstance(op, Dot):
        return size * (1 + inputs[0].shape[1] / 16)
    if "linalg" in type(getattr(op, "core_op", op)).__module__:
        return 500 + max(x.size for x in inputs) * (4 + size**0.5 / 8)
    if isinstance(op, VIEWS):
        return 0
    if isinstance(op, CAReduce):
        return _own_size(inputs[0]) * rules.price(op.scalar_op)
    return size * rules.price(scalar_part(op)) * (max(len(inputs) - 1, 1) if isinstance(op, Elemwise) else 1)


_FOR_SHAPES = np.random.default_rng(0)  # a graph that is not random may still ask a draw for its shape


def _stream(rng: np.random.Generator | None, count: int) -> Stream:
    return Stream(_FOR_SHAPES, 1) if rng is None else Stream(rng, count)
