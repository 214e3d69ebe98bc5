"""Improve a bridge until it is precise enough: refit its proposal while that pays, then draw more."""

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration.bridge import GROUPS, WARM_UP, Bridge, Solved, Witnesses
from bayesmodels.samplers.integration.budget import SECONDS_PER_OPERATION
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.integration.proposal import Warped, fit_proposal
from bayesmodels.samplers.integration.search import NEGLIGIBLE_NATS
from bayesmodels.samplers.numerics.ascent import Mound
from bayesmodels.samplers.numerics.sobol import power_of_two
from bayesmodels.samplers.weights import disagreement, normalised

MIN_OVERLAPPING = 30  # draws that could be of either side. With fewer, the error is itself mostly noise
HOPELESS_OVERLAP = 3  # which doubling the draws will not bring to that
IMPROVEMENT = 0.8  # of the best divergence so far, which a new fit must get below to count as a success
FAILURES, FAILURES_IF_NEEDED = 2, 5  # refits in vain before giving up, and the same where the proposal misses draws
MAX_NUMBERS = 2**24  # in the draws that a proposal is fitted to
FIRST_GRADIENTS = 100  # that a chain takes, at most, before it gives a first estimate
MIN_SHARE = 0.1  # of the chains, for a peak that has just been found
MAX_PROPOSALS = 2**24
MAX_WITNESSES = 4  # earlier bridges whose draws are remembered
DISCORD = 4.5 / 4  # widens the usual test, since it is repeated after every round


class Refiner:
    """A bridge, with what is known about whether another fit would pay."""

    bridge: Bridge
    solved: Solved

    def __init__(self, integrand: Integrand, draws: Array, rng: np.random.Generator):
        self.integrand, self.budget, self._rng = integrand, integrand.budget, rng
        self._wanted, self._failures, self._divergence = fitting_draws(integrand), 0, np.inf
        self._fits, self._mounds, self._witnesses = 0, list[Mound](), list[Witnesses]()
        self._start(draws)

    def refit(self, draws: Array) -> None:
        """Start a new bridge from draws shaped ``(chain, draw, coordinate)``."""
        self._witnesses = [*self._witnesses, *self.bridge.witnesses()][-MAX_WITNESSES:]
        self._start(draws)

    def _start(self, draws: Array) -> None:
        self.budget.activity = "Fitting a proposal"
        before, x = self.budget.spent, draws.reshape(-1, self.integrand.size)
        proposal = fit_proposal(x, self.integrand, self._mounds)
        chains = int(min(len(draws), 1024, self._affordable_chains)) // GROUPS * GROUPS or GROUPS
        if len(draws) >= GROUPS:
            starts = draws[np.sort(self._rng.permutation(len(draws))[:chains]), -1]
        else:
            starts = x[np.linspace(0, len(x) - 1, 8 * GROUPS).astype(int)]
        self.bridge = Bridge(Warped(self.integrand, proposal), starts, self._witnesses, self._rng)
        self._fit_cost, self._costs = self.budget.spent - before, {"posterior": 0.0, "proposal": 0.0}
        affordable = self.budget.left / 3 / self._fit_cost * WARM_UP
        self._draw("posterior", int(max(min(-(-min(self._wanted, 4096) // len(starts)), affordable), 4)))
        self._draw("proposal", power_of_two(self.bridge.at_posterior.size / 2))

        # KL(posterior || q) says whether this fit was any better than the last.
        divergence = max(self.bridge.at_posterior.mean() - self.solved.log_z, 0)
        self._fits += 1
        self._failures += divergence > IMPROVEMENT * self._divergence
        self._divergence = min(divergence, self._divergence)

    @property
    def _affordable_chains(self) -> float:
        work = FIRST_GRADIENTS * self.integrand.gradient_price * (self.integrand.work + 200 * self.integrand.size)
        return max(self.budget.left / 2 / (work * SECONDS_PER_OPERATION), 0)

    def add_peaks(self, mounds: list[Mound]) -> None:
        """Start again, with chains at some peaks that were missed, roughly in proportion to their mass."""
        draws = self.bridge.draws()
        shares = normalised(np.array([self.solved.log_z, *[mound.log_mass for mound in mounds]]))
        counts = np.ceil(len(draws) * np.maximum(shares, MIN_SHARE)).astype(int)
        counts[0] *= shares[0] > np.exp(-2 * NEGLIGIBLE_NATS)  # all that was known may have come to nothing
        found = [
            mound.centre + self._rng.standard_normal((count, *draws.shape[1:])) @ mound.cholesky.T
            for mound, count in zip(mounds, counts[1:], strict=True)
        ]
        draws = np.vstack([self._rng.permutation(draws)[: counts[0]], *found])
        is_possible = np.isfinite(self.integrand.heights(draws.reshape(-1, draws.shape[2]))).reshape(draws.shape[:2])
        self._mounds += mounds
        self._fits, self._failures, self._divergence = 0, 0, np.inf
        self.refit(draws[is_possible.all(1)])

    def _draw(self, side: str, count: int) -> None:
        before, bridge = self.budget.spent, self.bridge
        if side == "posterior":
            bridge.draw_posterior(count, keep=MAX_NUMBERS // bridge.chains.points.size + 4)
        else:
            bridge.draw_proposal(count)
        self._costs[side] += self.budget.spent - before
        if bridge.at_proposal.size:
            self.solved = bridge.solve()
            self.budget.activity = f"Bridge sampling, error {self.solved.mcse:.2g}"

    @property
    def discord(self) -> float:
        """How far two different bridges disagree beyond chance. Chains at the posterior would agree."""
        even = self.bridge.solve(odds=1.0)
        return disagreement(even.log_z - self.solved.log_z, DISCORD * even.mcse, DISCORD * self.solved.mcse)

    def cost_to_reach(self, tolerance: float) -> float:
        if self.solved.overlap < MIN_OVERLAPPING:
            return np.inf
        variances = self.solved.proposal_variance, self.solved.posterior_variance
        costs = self._costs["proposal"], self._costs["posterior"]
        return float(np.sqrt(np.multiply(variances, costs)).sum() ** 2 / tolerance**2)

    def reach(self, tolerance: float, reserve: float = 0.0) -> None:
        """Work until the error is within the tolerance, or only ``reserve`` is left of the budget."""
        while (left := self.budget.left - reserve) > 0:
            bridge, solved, costs = self.bridge, self.solved, self._costs
            is_sound = solved.overlap > MIN_OVERLAPPING and not self.discord
            steps = bridge.at_posterior.shape[1]
            round_cost = 2 * self._fit_cost + costs["posterior"] / bridge.at_posterior.size * 2 * self._wanted
            # The first draws come from plain chains, slow to reach the tails, so a rough first fit gets a second.
            is_rough = self._fits == 1 and bridge.at_proposal.max() > solved.log_z + 2 and left > 5 * round_cost
            if is_sound and solved.mcse <= tolerance and not is_rough:
                return
            would_pay = is_rough or self.cost_to_reach(tolerance) > sum(costs.values()) + 2 * round_cost or not is_sound
            # Draws that q has missed are reason to refit even when refitting has not paid before.
            has_missed = solved.posterior_variance > 3 * solved.proposal_variance
            patience = FAILURES_IF_NEEDED if has_missed or not is_sound else FAILURES
            if would_pay and self._failures < patience and left > 2 * round_cost:
                self._wanted = min(int(1.5 * self._wanted), MAX_NUMBERS // self.integrand.size, 2**15)
                chains = len(bridge.at_posterior)
                self._draw("posterior", max(-(-self._wanted // chains) - steps, 1))
                self.refit(bridge.draws()[:, -max(self._wanted // chains, 4) :])
            elif (
                not is_sound
                or solved.posterior_variance / costs["posterior"] > solved.proposal_variance / costs["proposal"]
            ):
                if costs["posterior"] > 1.5 * left or solved.overlap < HOPELESS_OVERLAP:
                    return
                self._draw("posterior", steps)
                if not is_sound:
                    bridge.forget_first_half()
                    self.solved = bridge.solve()
            elif costs["proposal"] > 1.5 * left or bridge.at_proposal.size >= MAX_PROPOSALS:
                return
            else:
                self._draw("proposal", bridge.at_proposal.shape[1])


def fitting_draws(integrand: Integrand) -> int:
    """How many draws the first proposal is fitted to: fewer where they are dear."""
    affordable = np.clip(2e8 / integrand.work, 1024, 6144)
    return int(min(max(affordable, 4 * integrand.size), MAX_NUMBERS // integrand.size))
