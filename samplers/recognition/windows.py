"""Which values of a count to sum over, when it has no upper bound or a very distant one.

Each point gets windows of its own, so a count is followed wherever its prior and the data take it. A ladder of ever
larger values brackets the mass, and grids of equal steps close in on it. A grid is fine enough if it has every value,
or if its even and odd nodes give the same sum: on a smooth bump, that sum converges faster than any power of the step.
So a population of millions costs little more than one of dozens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import logsumexp

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.weights import log_mean_exp

BATCH = 2**19  # numbers that are worked on together
NODES = 32  # of the ladder, and of the first grid
FARTHEST = 1e12  # beyond this, the log factorial of a count has lost its third decimal
LARGEST = FARTHEST / 100  # a posterior that reaches this may go on past the ladder's end
BLIND_REACH = 1024  # values that are tried in turn if no rung is possible
DEPTH = 16  # nats below the peak at which a tail is negligible
RESOLVED = 1.0  # nats. A peak that falls by less to its neighbours hides nothing much higher between them
AGREEMENT = 1e-5  # between the log sums of the even and the odd nodes
ROUNDING = 1e-14  # of a log term, for each unit of the count or of the term itself
PROGRESS = 0.75  # a step that would shrink by less than this factor calls for more nodes
PLAIN_VALUES = (2**12, 2**18)  # the fewest and the most in the plain sum that checks a window
PLAIN_REACH = 4  # it goes at least this many times as far as the window, and further if the counts are few

type LogTerms = Callable[[Array, Array], Array]
"""From some points, and values by point, node and count, to the log terms by point, node, state and count.

The states are those of the other discrete variables that are tied to a count. Each may put its peak elsewhere.
"""


@dataclass(frozen=True)
class Windows:
    """By point and count, the values ``first, first + step, ...`` up to ``last``, each of which stands for ``step``."""

    first: Array
    last: Array
    step: Array
    error: Array
    """How far each log sum may be out. It is 1 where nothing can be said."""
    nodes: Array
    """By point: enough nodes for its longest window."""
    tried: Array
    """By point: the nodes that the search took."""

    @classmethod
    def of_no_count(cls, points: int) -> "Windows":
        """One node for each point."""
        empty, ones = np.empty((points, 0)), np.ones(points, int)
        return cls(empty, empty, empty, empty, ones, ones)

    @classmethod
    def joined(cls, parts: list["Windows"]) -> "Windows":
        return cls(*map(np.concatenate, zip(*[vars(part).values() for part in parts], strict=True)))

    def grid(self, rows: Array) -> tuple[Array, Array]:
        """Values and their log weights, by point, node and count. Spare nodes repeat the last value, with no weight."""
        first, last, step = (x[rows, None] for x in (self.first, self.last, self.step))
        values = first + step * np.arange(self.nodes[rows].max())[:, None]
        return np.minimum(values, last), np.where(values <= last, np.log(step), -np.inf)


@np.errstate(invalid="ignore")  # where no value is possible, terms of -inf are subtracted
def find_windows(log_terms: LogTerms, points: Array, low: Array, high: Array, max_nodes: int) -> Windows:
    """Windows that hold the mass of counts between ``low`` and ``high``. Those of a point depend on it alone."""
    ladder = low + np.geomspace(1, np.minimum(high - low, FARTHEST) + 1, NODES).round() - 1
    values = np.broadcast_to(ladder, (len(points), *ladder.shape))
    heights, is_hiding = _profile(log_terms(points, values))
    first, last = _bracket(values, heights, is_hiding)
    rungs = np.isfinite(heights).sum(1)
    last = np.where(rungs > 0, last, low + BLIND_REACH)
    nodes = np.full(len(points), NODES)
    windows = Windows(first, last, _step(first, last, NODES), np.zeros(first.shape), nodes, nodes.copy())

    is_open = windows.step > 1
    while is_open.any():
        waiting = is_open.any(1)
        rows = np.flatnonzero(waiting & (nodes == nodes[waiting].min()))
        rows = rows[: max(BATCH // (nodes[rows[0]] * len(low)), 1)]
        is_open[rows] = _refine(windows, rows, is_open[rows], partial(log_terms, points[rows]), max_nodes)

    # What is possible on one rung alone can, at a nearby point, fall between two and be lost.
    is_elusive = (rungs < 2) & np.isinf(heights[:, -1]) & (windows.last - low > BLIND_REACH / 2)
    windows.error[is_elusive | (windows.last > LARGEST)] = 1
    return windows


@np.errstate(invalid="ignore")
def shortfall(log_terms: LogTerms, points: Array, windows: Windows, row: int, low: Array, high: Array) -> Array:
    """How far one point's log sums are from plain ones over every value in a far wider range, by count."""
    first, last = windows.first[row], windows.last[row]
    length = int(np.clip(max(PLAIN_REACH * (last - low).max(), PLAIN_VALUES[1] / len(low)), *PLAIN_VALUES))
    every = np.maximum(low, (first + last - length) // 2) + np.arange(length)[:, None]
    plain = np.minimum(every, high)[None], np.where(every <= high, 0, -np.inf)[None]
    theirs, ours = (
        logsumexp(log_terms(points[[row]], values)[0] + log_weights[0, :, None], axis=(0, 1))
        for values, log_weights in (plain, windows.grid(np.array([row])))
    )
    gap = np.nan_to_num(theirs - ours, posinf=1, neginf=-1)
    return np.where(last - first < length, np.abs(gap), np.maximum(gap, 0))  # a part can only show that more is there


def _refine(
    windows: Windows, rows: Array, is_open: Array, log_terms: Callable[[Array], Array], max_nodes: int
) -> Array:
    """Try the grids of points that have equally many nodes, improve them in place, and say which are still open."""
    (values, log_weights), nodes = windows.grid(rows), windows.nodes[rows[0]]
    heights, is_hiding = _profile(log_terms(values))
    windows.tried[rows] += nodes
    even, odd = (log_mean_exp((heights + log_weights)[:, start::2], axis=1) for start in (0, 1))
    error = np.where(is_hiding.any(1), 1, np.fmin(np.abs(even - odd), 1))
    is_open = is_open & (error > AGREEMENT + ROUNDING * (values[:, -1] + np.abs(np.nan_to_num(even, neginf=0))))

    first, last = _bracket(values, heights, is_hiding)
    is_stuck = is_open & (_step(first, last, nodes) > PROGRESS * windows.step[rows])
    if nodes < max_nodes:
        windows.nodes[rows[is_stuck.any(1)]] *= 2
    else:
        windows.error[rows] += np.where(is_stuck, error, 0)
        is_open &= ~is_stuck
    step = _step(first, last, windows.nodes[rows, None])
    for old, new in ((windows.first, first), (windows.last, last), (windows.step, step)):
        old[rows] = np.where(is_open, new, old[rows])
    return is_open & (step > 1)


def _step(first: Array, last: Array, nodes: Array | int) -> Array:
    return np.maximum(np.ceil((last - first) / (nodes - 1)), 1)


def _bracket(values: Array, heights: Array, is_hiding: Array) -> tuple[Array, Array]:
    """The stretch between the negligible nodes on either side of all those that may matter."""
    peak = np.take_along_axis(values, heights.argmax(1)[:, None], 1)
    log_tails = heights + np.log1p(np.abs(values - peak))  # a slow tail holds about its height times its distance
    matters = (log_tails >= heights.max(1, keepdims=True) - DEPTH) | is_hiding
    fenced = np.concatenate([values[:, :1] - 1, values, values[:, -1:] + 1], axis=1)
    before, after = matters.argmax(1), values.shape[1] + 1 - matters[:, ::-1].argmax(1)
    below, above = (np.take_along_axis(fenced, at[:, None], 1)[:, 0] for at in (before, after))
    return below + 1, np.maximum(above - 1, np.where(matters, values, -np.inf).max(1))


def _profile(terms: Array) -> tuple[Array, Array]:
    """The log sum over the states at each node, and whether in some state it stands sharply above its neighbours.

    However low such a node is, it may hide a high summit beside it.
    """
    rises = np.diff(terms, axis=1, prepend=terms[:, :1], append=terms[:, -1:])  # NaN between impossible nodes
    rise, fall = rises[:, :-1], -rises[:, 1:]
    is_hiding = (rise >= 0) & (fall >= 0) & (np.maximum(rise, fall) > RESOLVED)
    return np.logaddexp.reduce(terms, axis=2), is_hiding.any(2)
