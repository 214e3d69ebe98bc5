"""Climb a log density from many points at once, and measure the peaks from its values alone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesmodels.samplers.base import Array

type Heights = Callable[[Array], Array]
"""A log density at a batch of points."""
type Slopes = Callable[[Array, Array, Array], Array]
"""Its gradient at a batch of points, given its values there and its rough widths."""

ARRIVED = 1e-4  # nats that a further step is expected to gain
LONGEST_STEP = 2.0  # in units of the given scale, for each coordinate
DIFFERENCE = 1e-3  # of a width
ROUND_ENOUGH = 2.5  # the factor by which a curvature may differ from the one that it was measured under
MAX_MEASUREMENTS, MAX_RESCALINGS = 5, 5
STRIDES = np.array([1, 0.3, 0])  # of a Newton step


@dataclass(frozen=True)
class Summits:
    """Where each climb ended, highest first."""

    points: Array
    log_density: Array
    covariances: Array
    """Each climb's rough idea of the inverse curvature there."""
    has_arrived: Array

    @property
    def log_masses(self) -> Array:
        """By Laplace's approximation, and as rough as the covariances."""
        return self.log_density + np.linalg.slogdet(2 * np.pi * self.covariances)[1] / 2


@dataclass(frozen=True)
class Mound:
    """The Gaussian that matches a peak over its width."""

    centre: Array
    cholesky: Array
    log_height: float

    @property
    def log_mass(self) -> float:
        return float(self.log_height + np.log(np.sqrt(2 * np.pi) * self.cholesky.diagonal()).sum())

    def distance(self, points: Array) -> Array:
        """Squared, in standard deviations."""
        return (np.linalg.solve(self.cholesky, (points - self.centre).T) ** 2).sum(0)


def robust_spread(x: Array) -> Array:
    """Standard deviations that heavy tails do not sway."""
    return np.maximum(np.ptp(np.percentile(x, [16, 84], axis=0), axis=0), 1e-6) / 2


def steps_to_climb(size: int) -> int:
    return min(40 + 4 * size, 200)


def calls_to_climb(size: int) -> int:
    """What a climb by differences usually takes."""
    return steps_to_climb(size) * (size + 1) // 3


def by_differences(heights: Heights) -> Slopes:
    def slopes(points: Array, here: Array, widths: Array) -> Array:
        steps, size = DIFFERENCE * widths, points.shape[1]
        nudged = heights((points[:, None] + steps[:, None] * np.eye(size)).reshape(-1, size))
        return (nudged.reshape(points.shape) - here[:, None]) / steps

    return slopes


def ascend(heights: Heights, slopes: Slopes, starts: Array, scale: Array) -> Summits:
    """BFGS from every start, with one batch of evaluations for each step. ``scale`` is a generous width."""

    def scaled_slopes(points: Array, values: Array, widths: Array) -> Array:
        return np.nan_to_num(slopes(points, values, widths * scale) * scale, posinf=0, neginf=0)

    points, values = starts.copy(), heights(starts)
    points, values = points[np.isfinite(values)], values[np.isfinite(values)]
    gradient = scaled_slopes(points, values, np.full(points.shape, 0.1)) if len(points) else points
    inverse = np.eye(len(scale)) / np.maximum(np.linalg.norm(gradient, axis=1), 1)[:, None, None]
    stride, active = np.ones(len(points)), np.arange(len(points))
    for _ in range(steps_to_climb(len(scale))):
        step = np.einsum("nij,nj->ni", inverse[active], gradient[active])
        is_moving = stride[active] * (step * gradient[active]).sum(1) > ARRIVED
        active, step = active[is_moving], step[is_moving] * stride[active[is_moving], None]
        if not len(active):
            break
        step /= np.maximum(np.abs(step).max(1, keepdims=True) / LONGEST_STEP, 1)
        tried = heights(points[active] + step * scale)
        is_higher = tried > values[active] + 0.01 * (step * gradient[active]).sum(1)
        stride[active] = np.where(is_higher, 1, stride[active] / 4)
        rows, step = active[is_higher], step[is_higher]
        if len(rows):
            points[rows] += step * scale
            values[rows] = tried[is_higher]
            new = scaled_slopes(points[rows], values[rows], np.minimum(inverse[rows].diagonal(0, 1, 2), 1) ** 0.5)
            inverse[rows] = _updated(inverse[rows], step, gradient[rows] - new)
            gradient[rows] = new
    order = np.argsort(-values)
    return Summits(points[order], values[order], inverse[order] * np.outer(scale, scale), ~np.isin(order, active))


def _updated(inverse: Array, step: Array, change: Array) -> Array:
    """The BFGS update, after enlarging a matrix that has proved too small. Uphill curvature only enlarges it."""
    along, image = (step * change).sum(1)[:, None, None], np.einsum("nij,nj->ni", inverse, change)
    expected = (change * image).sum(1)[:, None, None]
    growth = np.clip(np.nan_to_num(along / expected), 1, 4)
    mixed = growth * step[:, :, None] * image[:, None]
    outer = step[:, :, None] * step[:, None]
    updated = growth * inverse - (mixed + mixed.mT) / along + (1 + growth * expected / along) * outer / along
    is_sound = np.isfinite(updated).all((1, 2)) & (updated.diagonal(0, 1, 2) > 0).all(1)  # rounding can spoil it
    return np.where((along > 0) & is_sound[:, None, None], updated, 3 * inverse)


def mound_at(heights: Heights, point: Array, covariance: Array) -> Mound | None:
    """Second differences, one standard deviation long, repeated until they agree with the widths that they used.

    None if the point is no peak, as on a ridge, at a wall or in the neck of a funnel.
    """
    size = len(point)
    first, second = np.triu_indices(size, 1)
    axes = np.eye(size)
    offsets = (axes[first] + axes[second]) / 2
    variances, directions = np.linalg.eigh(covariance / np.sqrt(np.outer(*[covariance.diagonal()] * 2)))
    root = np.sqrt(covariance.diagonal())[:, None] * directions * np.sqrt(np.abs(variances))
    for _ in range(MAX_MEASUREMENTS):
        root, along_axes = _rescaled(heights, point, root)
        across = heights(point + np.vstack([offsets, -offsets]) @ root.T) if size > 1 else np.empty(0)
        values = np.r_[along_axes[: 1 + size], across[: len(offsets)], along_axes[1 + size :], across[len(offsets) :]]
        if not np.isfinite(values).all():
            root = root / 4
            continue
        ahead, behind = np.split(values[1:], 2)
        bends = 2 * values[0] - ahead - behind
        precision = np.diag(bends[:size])
        precision[first, second] = precision[second, first] = 2 * bends[size:] - (bends[first] + bends[second]) / 2
        curvatures, directions = np.linalg.eigh(precision)
        turn = directions / np.sqrt(np.clip(np.abs(curvatures), 1e-2, 1e4))
        root, newton = root @ turn, (ahead - behind)[:size] / 2 @ turn
        tried = point + np.outer(STRIDES, root @ newton)
        rises = heights(tried) - values[0]
        point = tried[rises.argmax()]
        is_round = curvatures.min() > 1 / ROUND_ENOUGH and curvatures.max() < ROUND_ENOUGH
        expected = newton @ newton / 2
        if is_round and abs(rises[0] - expected) < 0.3 + expected / 5:
            upper = np.linalg.qr(root.T, "r")
            return Mound(point, upper.T * np.sign(upper.diagonal()), float(values[0] + rises.max()))
    return None


def _rescaled(heights: Heights, point: Array, root: Array) -> tuple[Array, Array]:
    """Axes of about the right lengths, which few calls find; and the heights at the point, ahead and behind."""
    for rescalings in range(MAX_RESCALINGS + 1):
        values = heights(point + np.vstack([np.zeros(len(point)), root.T, -root.T]))
        bends = np.abs(2 * values[0] - values[1:].reshape(2, -1).sum(0))
        if rescalings == MAX_RESCALINGS or (np.abs(np.log(bends + 1e-300)) < 2 * np.log(ROUND_ENOUGH)).all():
            break
        root = root / np.sqrt(np.clip(np.nan_to_num(bends, nan=16, posinf=16), 1e-2, 1e4))
    return root, values
