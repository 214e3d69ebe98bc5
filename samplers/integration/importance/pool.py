"""Every draw that importance sampling has made, whatever its proposal.

Together they are a sample of the mixture of all the proposals (Owen and Zhou, 2000), which ranges more widely than
any one. So they serve to fit the next proposal, and to show what each one misses. The estimate weights each draw by
its own proposal alone: the later ones were fitted to it, and would bias it low.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy import spatial

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration.importance.mixture import Bell, Mixture
from bayesmodels.samplers.numerics.sobol import REPLICATES, Sobol
from bayesmodels.samplers.weights import STANDARD_ERRORS, log_mean_exp, normalised, pooled

HIGH_WEIGHT = 8  # times the evidence. Such draws are too rare for evenly spread points to average out
OUTERMOST = 6  # draws, whose weight shows whether the posterior's tails outlast the proposal's
OUTGROWN = 0.1  # a stage's share of the draws
NOWHERE = -1e300  # for a log density of minus infinity, which could not be subtracted
ROUNDING = 1e-9  # nats. A lattice in one dimension can be more exact than the density itself
LUCKY = 3  # draws, whose large weights may be chance
MIN_SHARE = 0.05  # of the best stage's precision, below which a stage is left out of the estimate


@dataclass(eq=False)
class Stage:
    """One proposal. If its draws are to count in the estimate, they come from one sequence of even ``points``."""

    q: Mixture
    points: Sobol | None = None
    log_q: Array = field(default_factory=lambda: np.empty(0))
    """At every draw of the pool."""
    rows: Array = field(default_factory=lambda: np.empty(0, int))
    """Its own draws. Those that count are in turn of each replicate."""

    @property
    def count(self) -> int:
        return self.rows.size


@dataclass(frozen=True)
class Estimate:
    log_z: float
    mcse: float
    efficiency: float
    """The effective share of the last stage's draws."""
    effective: float
    """What all the draws that count are worth."""
    doubts: tuple[str, ...] = ()


class Pool:
    def __init__(self, size: int):
        self.stages: list[Stage] = []
        self.x = np.empty((0, size))
        self.log_joint, self.log_broad = np.empty((2, 0))
        self.log_weights = np.empty(0)
        """Each draw's part of the evidence."""
        self.is_unknown = np.empty(0, bool)

    def add(self, stage: Stage, x: Array, log_joint: Array, log_broad: Array) -> None:
        """A NaN in ``log_joint`` means that it could not be found."""
        if stage not in self.stages:
            if stage.points:  # which takes over from all before it
                self._forget_outgrown()
            stage.log_q = np.fmax(stage.q.log_density(self.x, self.log_broad), NOWHERE)
            self.stages.append(stage)
        for each in self.stages:
            each.log_q = np.r_[each.log_q, np.fmax(each.q.log_density(x, log_broad), NOWHERE)]
        rows = len(self.x) + np.arange(len(x))
        stage.rows = np.r_[stage.rows, rows.reshape(REPLICATES, -1).T.ravel() if stage.points else rows]
        self.x, self.log_broad = np.vstack([self.x, x]), np.r_[self.log_broad, log_broad]
        self.is_unknown = np.r_[self.is_unknown, np.isnan(log_joint)]
        self.log_joint = np.r_[self.log_joint, np.fmax(log_joint, -np.inf)]
        totals = np.array([each.log_q + np.log(each.count) for each in self.stages])
        self._log_total = log_mean_exp(totals, axis=0) + np.log(len(totals))
        self.log_weights = self.log_joint - self._log_total

    def _forget_outgrown(self) -> None:
        """A mixture with few of the draws would take longer to evaluate at all the rest than it is worth."""
        is_kept = np.ones(len(self.x), bool)
        for stage in [
            each for each in self.stages if each.q.parts and each.q.broad and each.count < OUTGROWN * len(self.x)
        ]:
            self.stages.remove(stage)
            is_kept[stage.rows] = False
        for stage in self.stages:
            stage.log_q, stage.rows = stage.log_q[is_kept], (is_kept.cumsum() - 1)[stage.rows]
        self.x, self.log_broad = self.x[is_kept], self.log_broad[is_kept]
        self.log_joint, self.is_unknown = self.log_joint[is_kept], self.is_unknown[is_kept]

    @property
    def work(self) -> float:
        """Operations for each draw that is added."""
        parts = [part for stage in self.stages for part in stage.q.parts]
        size = self.x.shape[1]
        return sum((25 * size + 40) * (len(part.bells) + size * bool(part.ridge)) for part in parts) + 200 * len(
            self.stages
        )

    def estimate(self) -> Estimate:
        """The stages' unbiased estimates, averaged by their precisions.

        A stage of n draws has the relative variance (E[w] - 1) / n, where w is its weight in units of the evidence and
        the mean is over the posterior. The whole pool gives that mean, so a stage is judged on places it never drew.
        """
        stages = [stage for stage in self.stages if stage.points]
        masses = normalised(self.log_weights)
        rough = log_mean_exp(self.log_weights) + np.log(len(self.x))
        counts = np.array([stage.count for stage in stages])
        # What one draw of each stage, landing on each point, would add to that stage's estimate.
        jumps = np.exp(np.minimum([self.log_joint - stage.log_q - rough for stage in stages], 50)) / counts[:, None]
        worths = 1 / (np.minimum(jumps, 1) @ masses)
        precisions = 1 / np.maximum(1 / worths - 1 / counts, 0.01 / counts)
        shares = np.where(precisions < MIN_SHARE * precisions.max(), 0, precisions)
        shares /= shares.sum()
        replicates = [
            log_mean_exp((self.log_joint - each.log_q)[each.rows].reshape(-1, REPLICATES).T) for each in stages
        ]
        log_z, spread = pooled(np.log(shares @ np.exp(np.array(replicates) - rough)) + rough)
        rare = _rare_variance(shares**2 @ jumps, masses, HIGH_WEIGHT * shares**2 @ (1 / counts))
        beyond = sum(share * self._beyond(stage, log_z) for share, stage in zip(shares, stages, strict=True) if share)
        mcse = np.sqrt(max(spread**2, rare) + beyond**2) + ROUNDING
        return Estimate(log_z, float(mcse), float(worths[-1] / counts[-1]), float(1 / (shares**2 @ (1 / worths))))

    def _beyond(self, stage: Stage, log_z: float) -> float:
        """The share of the evidence that a stage's outermost draws hold, which stands for what lies past them."""
        log_q = stage.log_q[stage.rows]
        weights = np.exp(self.log_joint[stage.rows] - log_q - log_z) / stage.count
        at_a_wall = weights.max() * np.isinf(self.log_joint[stage.rows]).any()  # where replicates can agree by chance
        return float(weights[np.argpartition(log_q, OUTERMOST)[:OUTERMOST]].sum() + at_a_wall)

    def at_least(self) -> float:
        """A log evidence that the draws make all but sure: without their largest weights, and less their noise."""
        top = self.log_weights.max()
        weights = np.sort(np.exp(self.log_weights - top))[:-LUCKY]
        return float(top + np.log(max(weights.sum() - STANDARD_ERRORS * np.linalg.norm(weights), 0)))

    def unknown_share(self) -> float:
        """The share of the evidence at the points that could not be evaluated, if each is as high as its neighbour."""
        if not self.is_unknown.any():
            return 0.0
        masses, is_known = normalised(self.log_weights), ~self.is_unknown
        z = Bell.fit(self.x, masses).standardised(self.x).T
        neighbours = np.flatnonzero(is_known)[spatial.KDTree(z[is_known]).query(z[self.is_unknown])[1]]
        return float(
            masses[neighbours] @ np.exp(np.minimum(self._log_total[neighbours] - self._log_total[self.is_unknown], 50))
        )


def _rare_variance(jumps: Array, masses: Array, threshold: float) -> float:
    """The squared error owed to the places where draws are rare, whether or not any has landed there.

    A place adds its mass times the jump that a draw there causes. If none is expected, its mass is simply missing.
    """
    rows = np.flatnonzero(jumps > threshold)
    rows = rows[np.argsort(-jumps[rows])]
    return float(masses[rows] @ np.minimum(jumps[rows], 2 * masses[rows].cumsum() - masses[rows]))
