"""Which elements of the density's terms depend on which elements of its variables.

This is read from the graph, by following each element through every step of the program. Trying values would miss
a term that changes only when, say, twelve indicators are all on. What cannot be followed is taken to mix all its
inputs, which is safe: variables that are wrongly thought to interact cost time, and no accuracy.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import prod
from operator import add
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor import basic, extra_ops, math, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, Shape, Shape_i
from pytensor.tensor.sort import SortOp
from scipy import sparse

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.description import scalar_part
from bayesmodels.samplers.engine.function import Function
from bayesmodels.samplers.engine.interpreter import Program, Step
from bayesmodels.samplers.engine.rules_indexing import filled_index

MAX_LINKS = 2**26  # between elements of one array and coordinates
MAX_PASSES = 32  # through a scan's step, after which it is taken to mix everything
READING = (subtensor.Subtensor, subtensor.AdvancedSubtensor)
WRITING = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
MOVING = (DimShuffle, Reshape, basic.Alloc, basic.Split, basic.ExtractDiag)  # the elements of their first input

type Links = sparse.csr_array
"""Whether each element of an array (rows) depends on each coordinate (columns)."""


class TooTangled(Exception):
    pass


@dataclass(frozen=True)
class Traced:
    """An array at one point, and what it depends on."""

    value: Array
    links: Links
    overall: Links
    """One row: what every element depends on, and perhaps the shape too."""
    varies: bool
    """Whether it changes with any variable at all."""

    @property
    def cells(self) -> Array:
        return np.arange(self.links.shape[0]).reshape(self.value.shape[:-1])


def scopes(
    density: Density, names: Sequence[str], point: Array, *, with_checks: bool = False, function: Function | None = None
) -> Links:
    """Whether each element of each term (rows) may change with each element of these variables (columns).

    PyMC checks a term's parameters all at once, so one invalid element makes every element NaN. That ties them all
    together, and is counted only ``with_checks``: a caller that meets a NaN must ask again.
    The outputs of another of the blueprint's functions can take the place of the terms.
    """
    bound = density.bound(function or density.blueprint.factors(density.prior + density.likelihood))
    arguments = density.split(point[None])
    columns = density.columns(*names)
    identity = sparse.eye_array(density.size, dtype=bool, format="csr")[:, columns]
    nothing = sparse.csr_array((1, len(columns)), dtype=bool)
    traced = {
        i: Traced(
            np.moveaxis(x, 0, -1).astype(int if name in density.discrete else float),
            identity[density.slices[name]],
            nothing,
            True,
        )
        for i, (name, x) in enumerate(zip(density.order, arguments, strict=True))
    }
    try:
        _propagate(bound.trace(*arguments), traced, with_checks)
        outputs = zip(bound.outputs, bound(*arguments), strict=True)
        terms = [traced.get(i) or _constant(x, len(columns)) for i, x in outputs]
        return sparse.vstack([x.links + _take(x.overall, np.zeros(x.value.size, int)) for x in terms], format="csr")
    except TooTangled:
        raise ModelError(
            f"Too many elements of {', '.join(map(repr, names))} interact. Sum them out in the model."
        ) from None


def _constant(value: object, columns: int) -> Traced:
    array = value if isinstance(value, np.ndarray) else np.zeros(1)
    links, overall = (sparse.csr_array((rows, columns), dtype=bool) for rows in (array.size, 1))
    return Traced(array, links, overall, False)


def _propagate(
    trace: Iterable[tuple[Step, list[Any], list[Any]]], traced: dict[int, Traced], with_checks: bool
) -> None:
    """Add each step's outputs to the registers that have been ``traced``."""
    columns = traced[0].links.shape[1]
    for step, inputs, outputs in trace:
        given = [traced.get(i) or _constant(x, columns) for i, x in zip(step.reads, inputs, strict=True)]
        given = given[:1] if isinstance(step.node.op, CheckAndRaise) and not with_checks else given
        traced.update(zip(step.writes, _through(step, given, [_constant(y, columns) for y in outputs]), strict=True))


def _through(step: Step, inputs: list[Traced], outputs: list[Traced]) -> list[Traced]:
    op = step.node.op
    overall, varies = reduce(add, [x.overall for x in inputs]), any(x.varies for x in inputs)
    if isinstance(op, Shape | Shape_i):
        return [Traced(y.value, y.links, overall, bool(overall.nnz)) for y in outputs]
    links = _follow(step, inputs, outputs) if any(x.links.nnz for x in inputs) else [y.links for y in outputs]
    if links is None:
        overall = reduce(add, [_collect(x.links, np.zeros(x.value.size, int), 1) for x in inputs], overall)
        links = [y.links for y in outputs]
    return [Traced(y.value, own, overall, varies) for y, own in zip(outputs, links, strict=True)]


def _follow(step: Step, inputs: list[Traced], outputs: list[Traced]) -> list[Links] | None:
    """The links of a step's outputs, or None if its elements cannot be followed."""
    op, first, result = step.node.op, inputs[0], outputs[0].cells
    if isinstance(op, Elemwise | ps.ScalarOp | CheckAndRaise):
        scalar_op = scalar_part(op) or op
        used = inputs[1:] if isinstance(scalar_op, ps.Second) else inputs
        masks = [x.value[..., 0] != 0 for x in inputs if isinstance(scalar_op, ps.Mul) and not x.varies]
        is_live = np.broadcast_to(reduce(np.logical_and, masks, np.True_), result.shape)
        return [reduce(add, [_take(x.links, np.where(is_live, x.cells, -1)) for x in used])] * len(outputs)
    if isinstance(op, CAReduce | math.Argmax):
        return [_merged(first.links, first.cells, op.axis)[0]]
    if isinstance(op, extra_ops.CumOp | SortOp) and len(inputs) == 1:
        return [_spread(first.links, first.cells, op.axis)]
    if isinstance(op, Blockwise):
        depth = op.batch_ndim(step.node)
        merged = [_merged(x.links, x.cells, range(depth, x.cells.ndim)) for x in inputs]
        # With the axes reversed, the batch axes come last and so broadcast.
        return [
            reduce(
                add,
                [
                    _take(links, np.broadcast_to(at.reshape(at.shape[:depth]).T, y.cells.T.shape).T)
                    for links, at in merged
                ],
            )
            for y in outputs
        ]
    if isinstance(op, math.Dot):
        a, b = (sparse.csr_array((x.value[..., 0] != 0) | x.varies) for x in inputs)
        rows, columns = (sparse.eye_array(n, dtype=bool) for n in result.shape)
        if max(a.nnz * result.shape[1], b.nnz * result.shape[0]) > MAX_LINKS:
            return None
        return [
            sparse.csr_array(
                sparse.kron(rows, b.T) @ first.links + sparse.kron(a, columns) @ inputs[1].links, dtype=bool
            )
        ]
    if isinstance(op, basic.Join | basic.MakeVector):
        starts = np.cumsum([0, *[x.value.size for x in inputs]])
        cells = [x.cells + start for x, start in zip(inputs, starts, strict=False)]
        joined = np.concatenate(cells, op.axis) if isinstance(op, basic.Join) else np.array(cells)
        return [_take(sparse.vstack([x.links for x in inputs], format="csr"), joined)]
    if isinstance(op, MOVING) and not any(x.varies for x in inputs[1:]):
        moved = step.kernel(first.cells[..., None], *[x.value for x in inputs[1:]])
        return [_take(first.links, cells) for cells in (moved if len(outputs) > 1 else [moved])]
    if isinstance(op, READING + WRITING):
        return _indexed(op, inputs)
    return _scanned(op, inputs, outputs) if isinstance(op, Scan) else None


def _scanned(op: Scan, inputs: list[Traced], outputs: list[Traced]) -> list[Links] | None:
    """Follow one step that stands for all, until its states gain no links. So a scan over subjects keeps them apart."""
    info, (steps, *given) = op.info, inputs
    if info.as_while or info.n_mit_mot or info.n_untraced_sit_sot or steps.varies or not steps.value.all():
        return None
    body = Program(op.inner_inputs, [], op.inner_outputs)
    rows = [
        Traced(x.value[0], _merged(x.links, x.cells, 0)[0], x.overall, True)
        for x in given[: info.n_seqs + len(info.tap_array)]
    ]
    sequences, states = rows[: info.n_seqs], rows[info.n_seqs :]
    for _ in range(MAX_PASSES):
        taps = [state for state, own in zip(states, info.tap_array, strict=True) for _ in own]
        traced = dict(enumerate([*sequences, *taps, *given[len(given) - info.n_non_seqs :]]))
        _propagate(body.trace(body.bind([]), [x.value for x in traced.values()]), traced, with_checks=False)
        if not traced.keys() >= set(body.outputs):
            return None
        results = [traced[i].links + _take(traced[i].overall, 0 * traced[i].cells) for i in body.outputs]
        grown = [replace(state, links=state.links + links) for state, links in zip(states, results, strict=False)]
        if all(new.links.nnz == old.links.nnz for new, old in zip(grown, states, strict=True)):
            results[: len(states)] = [state.links for state in states]
            pairs = zip(results, outputs, strict=True)
            return [_take(links, y.cells % links.shape[0]) for links, y in pairs]
        states = grown
    return None


def _indexed(op: subtensor.Subtensor, inputs: list[Traced]) -> list[Links] | None:
    """An index that varies may pick any element along its axis, and passes on its own links."""
    array, parts = inputs[0], inputs[2 if isinstance(op, WRITING) else 1 :]
    index = filled_index(op.idx_list, [part.value for part in parts])[0]
    pickers = {axis: parts[at] for axis, at in enumerate(op.idx_list) if not isinstance(at, slice) and parts[at].varies}
    has_mask = any(part.value.dtype == bool for part in parts)
    if sum(part.varies for part in parts) > len(pickers) or (pickers and has_mask):  # so the shape varies
        return None
    picked = array.cells[index]
    own = _take(array.links, np.full(np.shape(picked), -1))
    for axis, picker in pickers.items():
        lengths = [*array.cells.shape[:axis], picker.value.size, *array.cells.shape[axis + 1 :]]
        along = np.arange(picker.value.size).reshape(-1, *[1] * (array.cells.ndim - axis - 1))
        own += _take(picker.links, np.broadcast_to(along, lengths)[*index[:axis], picker.cells, *index[axis + 1 :]])
    if isinstance(op, READING):
        links, at = _merged(array.links, array.cells, list(pickers))
        return [own + _take(links, np.broadcast_to(at, array.cells.shape)[index])]
    written = own + _take(inputs[1].links, np.broadcast_to(inputs[1].cells, np.shape(picked)))
    return [array.links + _spread(_collect(written, picked, array.value.size), array.cells, list(pickers))]


def _take(links: Links, rows: Array) -> Links:
    """Some rows, in order. Row -1 is empty."""
    rows = np.ravel(rows)
    if np.r_[np.diff(links.indptr), 0][rows].sum() > MAX_LINKS:
        raise TooTangled
    return sparse.vstack([links, sparse.csr_array((1, links.shape[1]), dtype=bool)], format="csr")[rows]


def _collect(links: Links, targets: Array, size: int) -> Links:
    """Add each row into the row that ``targets`` names."""
    targets = np.ravel(targets)
    into = sparse.csr_array((np.ones(len(targets), bool), (targets, np.arange(len(targets)))), (size, len(targets)))
    return into @ links


def _merged(links: Links, cells: Array, axes: Sequence[int] | int | None) -> tuple[Links, Array]:
    """The links after a reduction over some axes, and the cells of its result with those axes kept."""
    axes = range(cells.ndim) if axes is None else np.array(axes, int, ndmin=1) % max(cells.ndim, 1)
    lengths = [1 if axis in axes else length for axis, length in enumerate(cells.shape)]
    at = np.arange(prod(lengths)).reshape(lengths)
    return _collect(links, np.broadcast_to(at, cells.shape), at.size), at


def _spread(links: Links, cells: Array, axes: Sequence[int] | int | None) -> Links:
    """Give each element the links of all those that differ from it along these axes alone."""
    merged, at = _merged(links, cells, axes)
    return _take(merged, np.broadcast_to(at, cells.shape))
