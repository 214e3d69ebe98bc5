"""The effects' posterior given the hyperparameters, by Laplace's approximation, for many hyperparameters at once.

As in INLA (Rue, Martino and Chopin, 2009) and TMB (Kristensen and others, 2016), Newton's method finds the peak, with
sparse algebra. Independent groups take their steps side by side, each with a line search of its own.
"""

from dataclasses import dataclass

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.engine.compiling import compiled
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.numerics.envelope import factorise, solve_lower, solve_upper
from bayesmodels.samplers.recognition.effects import Effects
from bayesmodels.samplers.recognition.factor_graph import flat_factors

MAX_NEWTON_STEPS, MAX_BACKTRACKS, MAX_DAMPINGS = 40, 12, 8
NUDGE = 1e-6  # of an effect's width, for differences of the gradient. A Gaussian's are exact at any length
MAX_TERMS, PER_TERM = 2**20, 15  # that are held at once, and the operations that gather each into its group
FAR_BELOW = 25  # nats, and times what the next step promises
SAFE_GAIN = 1e-3  # nats, below which a Newton step needs no line search


@dataclass(frozen=True)
class Peaks:
    """One row for each value of the hyperparameters."""

    points: Array
    """Whole points of the density, with the effects at their peak."""
    factors: Array
    """The Cholesky factor of the effects' precision, by its envelope."""
    log_masses: Array
    """By group, and last the terms of none. NaN where no peak was found."""

    def rows(self, rows: list[int]) -> "Peaks":
        return Peaks(self.points[rows], self.factors[rows], self.log_masses[rows])


class Conditional:
    def __init__(self, integrand: Integrand, effects: Effects):
        self.integrand, self.effects, self.columns = integrand, effects, effects.columns
        self._starts = np.flatnonzero(np.diff(effects.groups, prepend=-1))
        self.widths = np.ones(len(self.columns))
        """Roughly, each effect's standard deviation given all else."""

    def by_group(self, values: Array, axis: int = -1) -> Array:
        """Sums over each group's effects."""
        return np.add.reduceat(values, self._starts, axis)

    def log_joints(self, points: Array) -> Array:
        """By group and point, and last the terms of no group. One NaN may have spread to all groups, so it stays."""
        if self.effects.terms is None:
            return np.vstack([self.integrand.terms(points).log_joint, np.zeros(len(points))])
        terms = self.effects.terms
        self.integrand.charge(len(points), 1 + PER_TERM * terms.shape[1] / self.integrand.work)
        parts = np.array_split(points, min(-(-len(points) * terms.shape[1] // MAX_TERMS), len(points)))
        return np.hstack([terms @ flat_factors(self.integrand.density, part, undefined=np.nan).T for part in parts])

    def spread(self, factors: Array, z: Array) -> Array:
        """Turn standard normal vectors, by effect, factor and vector, into offsets from the peaks."""
        envelope, z = self.effects.envelope, np.array(z, order="C")
        self.integrand.budget.charge(z[0].size * envelope.length)
        compiled(solve_upper)(factors, envelope.first, envelope.diagonal, z)
        return z

    def log_volumes(self, factors: Array) -> Array:
        """The log of each group's Jacobian determinant in ``spread``."""
        return -self.by_group(np.log(factors[:, self.effects.envelope.diagonal]))

    def _log_widths(self, factors: Array) -> Array:
        """What turns each group's log density at its peak into Laplace's log mass."""
        return self.log_volumes(factors) + np.bincount(self.effects.groups) * np.log(2 * np.pi) / 2

    def climb(self, starts: Array, gain: float, best: float | None = None) -> Peaks:
        """Newton's method, until no group expects more than ``gain`` nats from another step.

        Given the ``best`` log mass so far, it stops early at a row that will stay far below the best.
        """
        points, groups = starts.copy(), self.effects.groups
        heights, factors = self.log_joints(points).T, np.ones((len(points), self.effects.envelope.length))
        is_found = np.zeros((len(points), len(self._starts)), bool)
        active = np.flatnonzero(np.isfinite(heights).all(1))
        for _ in range(MAX_NEWTON_STEPS):
            if not len(active):
                break
            factors[active], step, gains, is_concave = self._newton(points[active])
            is_last = (gains < gain) | self.effects.is_gaussian
            is_found[active] = is_last & is_concave
            is_trusted = is_last | ((gains < SAFE_GAIN) & is_concave)
            if best is not None:
                totals = heights[active].sum(1) + self._log_widths(factors[active]).sum(1)
                best = np.fmax.reduce(totals, initial=best)
                is_hopeless = np.isfinite(totals) & (best - totals > FAR_BELOW * (1 + gains.sum(1)))
                is_last[is_hopeless] = is_found[active[is_hopeless]] = True
            strides, reached = self._line_search(points[active], step, heights[active, :-1], is_trusted)
            points[np.ix_(active, self.columns)] += strides[:, groups] * step
            heights[active, :-1] = np.where(is_trusted, heights[active, :-1] + gains, reached)
            active = active[(~is_last & (strides > 0)).any(1)]
        heights = self.log_joints(points).T
        heights[:, :-1] += self._log_widths(factors)
        heights[:, :-1][~is_found] = np.nan
        return Peaks(points, factors, heights)

    def _newton(self, points: Array) -> tuple[Array, Array, Array, Array]:
        """The factors and the step; and by group, the gain that it promises and whether the density is concave."""
        envelope = self.effects.envelope
        nudges = self.widths * (1 if self.effects.is_gaussian else NUDGE)
        offsets = np.zeros((envelope.colours.max() + 2, points.shape[1]))
        offsets[1 + envelope.colours, self.columns] = nudges
        gradients = self.integrand.gradient((points[:, None] + offsets).reshape(-1, points.shape[1]), 1.0).gradient
        gradients = gradients[:, self.columns].reshape(len(points), len(offsets), -1)
        precisions = envelope.matrices(gradients[:, :1] - gradients[:, 1:])
        factors, is_concave = self._factorised(precisions / nudges.repeat(np.diff(envelope.diagonal, prepend=-1)))
        whitened = np.array(gradients[:, 0], order="C")
        compiled(solve_lower)(factors, envelope.first, envelope.diagonal, whitened)
        step = np.nan_to_num(self.spread(factors, whitened.T[..., None])[..., 0].T, posinf=0, neginf=0)
        return factors, step, self.by_group(whitened**2) / 2, is_concave

    def _factorised(self, precisions: Array) -> tuple[Array, Array]:
        """Where a group's density is not concave, its diagonal is raised until it is, as by Levenberg and Marquardt."""
        envelope, factors, rows = self.effects.envelope, precisions.copy(), np.arange(len(precisions))
        damping = np.zeros((len(precisions), len(self._starts)))
        for _ in range(MAX_DAMPINGS):
            tried, is_definite = precisions[rows], np.empty((len(rows), len(self.columns)), bool)
            own = tried[:, envelope.diagonal]
            tried[:, envelope.diagonal] += damping[rows][:, self.effects.groups] * (np.abs(own) + 1e-6 / self.widths**2)
            self.integrand.budget.charge(len(rows) * envelope.work)
            compiled(factorise)(tried, envelope.first, envelope.diagonal, is_definite)
            factors[rows], has_failed = tried, self.by_group(~is_definite) > 0
            damping[rows] = np.where(has_failed, np.maximum(4 * damping[rows], 0.02), damping[rows])
            if not len(rows := rows[has_failed.any(1)]):
                break
        return factors, damping == 0

    def _line_search(self, points: Array, step: Array, heights: Array, is_trusted: Array) -> tuple[Array, Array]:
        """The share of its step that takes each group higher, or zero; and the height there."""
        strides, reached, is_open = np.ones(heights.shape), heights.copy(), ~is_trusted
        for _ in range(MAX_BACKTRACKS):
            if not len(rows := np.flatnonzero(is_open.any(1))):
                break
            tried = points[rows]
            tried[:, self.columns] += (strides * is_open)[rows][:, self.effects.groups] * step[rows]
            found = self.log_joints(tried).T[:, :-1]
            is_higher = is_open[rows] & (found > heights[rows])
            reached[rows] = np.where(is_higher, found, reached[rows])
            is_open[rows] &= ~is_higher
            strides[is_open] /= 3
        return strides * ~is_open, reached
