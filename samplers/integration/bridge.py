"""Bridge sampling (Meng and Wong, 1996).

Let w = p(y, x) / q(x), for a proposal q. Its mean under q is the evidence, but a q that misses part
of the posterior gives a wrong answer with no sign of it. The bridge also looks from the other side:
for any c,

    E_q[w / (w + c)] = Z E_posterior[1 / (w + c)],

and neither term can blow up. Whatever q misses shows as posterior draws with a huge w, and is counted.

``Identity`` is Meng and Wong's estimator. The overlap and the rest of the error in ``solve_bridge`` are rules of thumb.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.integration.hamiltonian import Particles, Tuning, move
from bayesmodels.samplers.integration.proposal import Warped
from bayesmodels.samplers.numerics.sobol import REPLICATES, Sobol, power_of_two
from bayesmodels.samplers.weights import log_mean_exp, resample

GROUPS = 32  # of neighbouring chains, whose spread measures the error of an average over the posterior
SATURATED = 300  # a log ratio beyond which nothing changes but the risk of overflow
WARM_UP = 3  # moves before a chain's draws count
CAUTION = 16  # how much more the bridge leans on the proposal's draws, which are exact where a chain may be slow
RARE_WEIGHT = 20  # times the evidence. Chains enter the regions of higher w too rarely to measure them
UNSEEN_TAIL = 2  # times the share of the largest draw, which stands for the tail that no draw has reached
THINNING, MAX_REMEMBERED = 16, 2**18  # of the proposal's draws, for each that is remembered; and the numbers in those


@dataclass(frozen=True)
class Solved:
    log_z: float
    proposal_variance: float
    posterior_variance: float
    overlap: float
    """How many draws could have come from either side. Under about 30, the error means little."""
    unmeasured: float
    """The part of the proposal's error that stands for tails which no draw has reached."""

    @property
    def mcse(self) -> float:
        return float(np.sqrt(self.proposal_variance + self.posterior_variance))


@dataclass(frozen=True)
class Witnesses:
    """Weighted draws of an earlier proposal. A tail that they found is still there if the next proposal misses it."""

    x: Array
    log_joint: Array
    log_masses: Array
    """Each one's part of the evidence."""


@dataclass(frozen=True)
class Identity:
    """The bridge's identity, for w at draws of each side. Each row is an independent replicate."""

    w_posterior: Array
    w_proposal: Array
    odds: float
    """``c = odds * Z``. The best odds are those of the two effective sample sizes."""

    def sides(self, log_z: float) -> tuple[Array, Array]:
        """E_q[w / (w + c)] and E_posterior[c / (w + c)]. At the true Z, the second is ``odds`` times the first."""
        c = self.odds * np.exp(log_z)
        return (self.w_proposal / (self.w_proposal + c)).mean(1), (c / (self.w_posterior + c)).mean(1)

    def imbalance(self, log_z: float) -> float:
        forward, backward = self.sides(log_z)
        return np.log(self.odds * forward.mean() + 1e-300) - np.log(backward.mean() + 1e-300)

    def solve(self) -> float:
        """The imbalance falls steadily with Z, so a bracketed search cannot fail. A narrow bracket is quicker."""
        reach = next((x for x in (1, 10) if self.imbalance(-x) > 0 > self.imbalance(x)), SATURATED + 40)
        return optimize.brentq(self.imbalance, -reach, reach, xtol=1e-7)

    def variances(self, log_z: float) -> list[float]:
        """What each side's noise adds to the variance of log Z."""
        return [side.var(ddof=1) / len(side) / side.mean() ** 2 for side in self.sides(log_z)]


def solve_bridge(
    at_posterior: Array, at_proposal: Array, odds: float | None = None, earlier: Sequence[tuple[Array, Array]] = ()
) -> Solved:
    """Solve the identity from log w, with safeguards against overflow, slow chains and unseen tails.

    ``earlier`` holds log w and the log masses of each set of ``Witnesses``.
    """
    if not (np.isfinite(at_posterior).any() and np.isfinite(at_proposal).any()):
        raise ModelError("The posterior runs past the range of a double, or is improper. Narrow the priors.")
    log_unit = np.clip(log_mean_exp(at_proposal.ravel()), at_posterior.min() - SATURATED, None)
    posterior, proposal = (np.exp(np.clip(x - log_unit, -SATURATED, SATURATED)) for x in (at_posterior, at_proposal))
    effective = posterior.size / _correlation_time(1 / (1 + posterior))
    identity = Identity(posterior, proposal, odds or CAUTION * proposal.size / effective)
    log_z = identity.solve()
    of_proposal, of_posterior = identity.variances(log_z)
    overlap = effective * identity.sides(log_z - np.log(CAUTION))[1].mean()
    unmeasured = _unmeasured(identity, log_z, [(np.exp(w - log_unit), np.exp(m - log_unit)) for w, m in earlier])
    return Solved(float(log_z + log_unit), of_proposal + unmeasured**2, of_posterior, overlap, unmeasured)


def _unmeasured(identity: Identity, log_z: float, earlier: Sequence[tuple[Array, Array]]) -> float:
    """The share of the evidence at the edge of what the chains visit, which shows what is at stake beyond it."""
    weights, c = identity.w_proposal, identity.odds * np.exp(log_z)
    shares = identity.odds * weights / (weights + c) / weights.size
    rare = max(c / 100, RARE_WEIGHT * np.exp(log_z))
    witnessed = max([masses[w > rare].sum() for w, masses in earlier], default=0) / np.exp(log_z)
    return max(shares[weights > rare].sum(), min(witnessed, 1)) + UNSEEN_TAIL * shares.max()


def _correlation_time(values: Array) -> float:
    return max(1.0, values.shape[1] * values.mean(1).var(ddof=1) / (values.var() + 1e-300))


class Bridge:
    """Both samples of a bridge, which grow on request. The posterior's are new, so never those that q was fitted to.

    ``at_posterior`` and ``at_proposal`` hold log w. A draw of q has one more coordinate, which picks its component.
    """

    def __init__(self, warped: Warped, starts: Array, earlier: Sequence[Witnesses], rng: np.random.Generator):
        self.warped, self._rng = warped, rng
        self._earlier = [(each.log_joint - warped.log_density(each.x), each.log_masses) for each in earlier]
        self._sobol, self._tuning = Sobol(warped.size + 1, rng), Tuning.round(warped.size)
        self.chains = Particles.at(warped, warped.from_model(starts, rng), beta=1.0)
        self.at_posterior, self.at_proposal = np.empty((len(starts), 0)), np.empty((REPLICATES, 0))
        self._visited: list[Array] = []
        self._remembered: list[tuple[Array, Array, Array]] = []
        for _ in range(WARM_UP):
            self._advance()

    def _advance(self) -> None:
        """A Hamiltonian move, then a jump to a fresh draw of q, which crosses between modes and into funnels."""
        chains, self._tuning, _ = move(self.warped, self.chains, 1.0, self._tuning, self._rng)
        offered = Particles.at(self.warped, self.warped.draw(len(chains.points), self._rng), 1.0)
        accepted = offered.log_ratio - chains.log_ratio > -self._rng.exponential(size=len(chains.points))
        self.chains = chains.replaced(accepted, offered)

    def draw_posterior(self, steps: int, keep: int) -> None:
        """Advance every chain, and keep the last ``keep`` points of each."""
        columns = []
        for _ in range(steps):
            self._advance()
            columns.append(self.chains.log_ratio)
            self._visited = [*self._visited, self.chains.points][-keep:]
        self.at_posterior = np.column_stack([self.at_posterior, *columns])

    def draw_proposal(self, count: int) -> None:
        """Add ``count`` draws, a power of two, to each replicate."""
        block = min(count, power_of_two(max(2**14 // self.warped.size, 8)))
        ratios = [self._weigh(self.warped.from_uniform(self._sobol.take(block))) for _ in range(count // block)]
        self.at_proposal = np.hstack([self.at_proposal, *[x.reshape(REPLICATES, -1) for x in ratios]])

    def _weigh(self, points: Array) -> Array:
        log_ratios = self.warped.terms(points).log_likelihood  # on a path that starts from q, the "likelihood" is w
        if np.isfinite(log_ratios).any() and sum(kept.size for kept, *_ in self._remembered) < MAX_REMEMBERED:
            rows = resample(log_ratios, len(points) // THINNING, self._rng)
            self._remembered.append((points[rows], log_ratios[rows], np.full(len(rows), log_mean_exp(log_ratios))))
        return log_ratios

    def witnesses(self) -> list[Witnesses]:
        """One set, or none if no draw had any weight."""
        if not self._remembered:
            return []
        points, log_ratios, log_masses = map(np.concatenate, zip(*self._remembered, strict=True))
        x, count = self.warped.to_model(points), THINNING * len(points)
        # One lucky draw would overstate its region, so weights are cut at the root of their number (Ionides, 2008).
        excess = np.maximum(log_ratios - log_mean_exp(log_masses) - np.log(count) / 2, 0)
        return [Witnesses(x, log_ratios + self.warped.log_density(x), log_masses - excess - np.log(len(x)))]

    def forget_first_half(self) -> None:
        """Drop the draws from before the chains had settled."""
        self.at_posterior = self.at_posterior[:, self.at_posterior.shape[1] // 2 :]

    def solve(self, odds: float | None = None) -> Solved:
        return solve_bridge(self.at_posterior.reshape(GROUPS, -1), self.at_proposal, odds, self._earlier)

    def draws(self) -> Array:
        """The kept points on the model's scale, chain by chain."""
        return np.stack([self.warped.to_model(points) for points in self._visited], axis=1)
