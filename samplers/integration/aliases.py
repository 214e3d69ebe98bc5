"""Search a posterior that has a peak every few steps along one coordinate, as it has along a period or a delay.

Climbs and SMC reach a few of those peaks, and mostly the widest. But along one line they can be counted, and then each
can be visited: hold that coordinate at closely spaced values, and let the others adapt, as a periodogram does.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.numerics.ascent import Heights, robust_spread

SCATTERED, FIRST_POINTS = 4096, 512  # of the prior, which give a line its ends; and those with which it starts
MANY_PEAKS, PROMINENT = 16, 1  # along one line, and their nats. Fewer are within the reach of the climbs
PER_SLOPE = 4  # points between each peak and the next valley
NEIGHBOURS, MAX_HIDDEN = 31, 16  # slopes that show the usual length of one, and how many a long one is taken to hide
RESOLVED = 1.05  # the factor by which a finer line has more turns, at most, once they have all been found
SWEEPS, KEPT = 3, 0.25  # through the other coordinates, and the share of the points that each passes on
STRETCHES, BEST = 1024, 24  # of a line, and how many of them get a climb


@dataclass(frozen=True)
class Candidates:
    starts: Array
    """The most promising points, to climb from."""
    scale: Array
    """Generous widths for those climbs. Under the prior's, they would stall on so thin a ridge."""
    axes: list[int]
    """The coordinates that have many peaks."""
    is_complete: bool
    """Whether the calls sufficed to visit them all."""


def among_aliases(
    heights: Heights, draws: Array, scattered: Array, calls: float, rng: np.random.Generator
) -> Candidates:
    """Visit the peaks along each coordinate that has many, in about so many ``calls``."""
    size, scale = draws.shape[1], robust_spread(scattered)
    lines = np.sort(np.vstack([scattered[:FIRST_POINTS], scattered.min(0), scattered.max(0)]), axis=0).T
    rises = [np.diff(_turns(heights, draws[0], axis, line)[1]) for axis, line in enumerate(lines)]
    axes = [axis for axis in range(size) if (rises[axis] > PROMINENT).sum() > MANY_PEAKS]
    most = calls / max(len(axes), 1) / (4 * size)  # points on a line, each of which takes about four calls a coordinate
    starts, widths, is_complete = [np.empty((0, size))], scale.copy(), not axes or most > FIRST_POINTS
    for axis in axes if is_complete else []:
        values, is_resolved = _resolved(heights, draws[0], axis, lines[axis], most)
        starts.append(_best_adapted(heights, draws, axis, values, scale, rng))
        widths[axis] = PER_SLOPE * np.median(np.diff(values))
        is_complete &= is_resolved
    return Candidates(np.vstack(starts), widths, axes, is_complete)


def _turns(heights: Heights, point: Array, axis: int, values: Array) -> tuple[Array, Array]:
    """Where a line through a point has its peaks and valleys, and the heights there."""
    line = np.tile(point, (len(values), 1))
    line[:, axis] = values
    profile = heights(line)
    values, profile = values[np.isfinite(profile)], profile[np.isfinite(profile)]
    is_turn = np.diff(np.diff(profile) > 0)
    return values[1:-1][is_turn], profile[1:-1][is_turn]


def _resolved(heights: Heights, point: Array, axis: int, first: Array, most: float) -> tuple[Array, bool]:
    """Values that lie closest where the turns do, and whether they show every turn."""
    values, count = first, 0
    while len(turns := _turns(heights, point, axis, values)[0]) > RESOLVED * count:
        count, ends = len(turns), np.unique(np.r_[first[0], turns, first[-1]])
        lengths = np.diff(ends)
        slopes = np.minimum(lengths / ndimage.median_filter(lengths, NEIGHBOURS), MAX_HIDDEN)
        places = np.r_[0, PER_SLOPE * slopes.cumsum()]
        if places[-1] > most:
            return values, False
        values = np.union1d(first, np.interp(np.arange(places[-1]), places, ends))
    return values, True


def _best_adapted(
    heights: Heights, draws: Array, axis: int, values: Array, scale: Array, rng: np.random.Generator
) -> Array:
    """Posterior draws with this coordinate replaced, which rise along each other one in turn. The best go on."""
    x = draws[rng.integers(len(draws), size=len(values))]
    x[:, axis] = values
    levels, stretches = heights(x), np.arange(len(x)) * STRETCHES // len(x)
    for _ in range(SWEEPS):
        for other in [each for each in range(x.shape[1]) if each != axis]:
            reach = rng.random(len(x))  # from the posterior's width to the prior's
            x, levels = _raised(heights, x, levels, other, draws[:, other].std() ** (1 - reach) * scale[other] ** reach)
        kept = np.argsort(-levels)[: max(int(KEPT * len(x)), BEST)]
        x, levels, stretches = x[kept], levels[kept], stretches[kept]
    leaders = np.sort(np.unique(stretches, return_index=True)[1])  # or one wide peak could get every climb
    return x[np.union1d(leaders[:BEST], np.arange(min(BEST, len(x))))]


def _raised(heights: Heights, x: Array, levels: Array, axis: int, steps: Array) -> tuple[Array, Array]:
    """The highest of each point, a step to either side, and the top of the parabola through those three."""
    steps = np.outer(steps, np.arange(x.shape[1]) == axis)
    ahead, behind = heights(x + steps), heights(x - steps)
    top = np.nan_to_num((ahead - behind) / np.abs(2 * levels - ahead - behind) / 2, posinf=0, neginf=0)
    moves = np.array([np.zeros(len(x)), np.ones(len(x)), -np.ones(len(x)), top])
    found = np.fmax([levels, ahead, behind, heights(x + top[:, None] * steps)], -np.inf)
    return x + np.choose(found.argmax(0), moves)[:, None] * steps, found.max(0)
