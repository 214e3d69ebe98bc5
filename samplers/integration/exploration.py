"""Find where the posterior lies, and go on looking until nothing new turns up.

Each search is a run of SMC from the prior on independent islands. A proposal is thought complete when
a fresh search finds nothing that it lacks, and each of its modes has been found by several islands.
"""

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration.budget import SECONDS_PER_OPERATION
from bayesmodels.samplers.integration.hamiltonian import Particles, move, settle
from bayesmodels.samplers.integration.integrand import Integrand, Target
from bayesmodels.samplers.integration.proposal import Warped, broad_proposal
from bayesmodels.samplers.integration.refiner import Refiner, fitting_draws
from bayesmodels.samplers.integration.tempering import Run, temper
from bayesmodels.samplers.starts import near_initial_point
from bayesmodels.samplers.weights import STANDARD_ERRORS, normalised, pooled, resample

ISLANDS = 8
MAX_SEARCHES = 8
ABSURD = 1e22  # nats below zero, from where no schedule of temperatures walks back
ADAPTATION_BIAS = 0.02  # nats by which a run that tunes itself on its own particles may be off
UNRELIABLE_ERROR = 0.5  # nats. A larger standard error means that one island carries the estimate
MARKOV_NATS = 4  # however noisy an unbiased estimate is, it is e^4 times too high in under 2% of runs
SUSPICIOUS = 0.6  # of the excess that would raise a doubt: enough to be worth a second search
REMOTE_NATS = 7  # a factor of 1,000: mass too slight to matter, or a place too rarely drawn to count as covered
MIN_FINDERS = 3  # islands that must have reached a mode before no others like it are expected
MISSED_SHARE, RARE_SHARE = 0.002, 0.01  # of the posterior: the default tolerance, and what a few chains can show


class Explorer:
    """A ``careful`` one makes runs whose schedules can be repeated for an estimate in their own right.

    A ``quick`` one, for the many fits of a study, uses fewer particles.
    """

    def __init__(self, integrand: Integrand, rng: np.random.Generator, careful: bool, quick: bool):
        self.integrand, self.budget, self._rng, self._careful = integrand, integrand.budget, rng, careful
        self.origin, self.runs, self._quick = _origin(integrand, rng), list[Run](), quick
        # As many particles as a tenth of the budget buys, but enough to learn the correlations.
        size = integrand.size
        each_cost = (3 + 3 * size**0.5) * 50 * (integrand.work + 40 * size) * SECONDS_PER_OPERATION
        affordable = 0.1 * self.budget.seconds / each_cost
        fewest = max(128, 3.2 * size if size <= 300 else 0)
        self.each = int(np.ceil(np.clip(affordable, fewest, max(fewest, 384) if quick else 2048) / 32)) * 32 // ISLANDS
        self._hasty = 3 * affordable < fewest and not careful
        self.budget.activity = "Exploring from the prior"
        self._search()

    def _search(self) -> None:
        before, integrand = self.budget.spent, self.integrand
        sweep = 0 if self._careful else min(2**21 / integrand.size, 2e9 / integrand.work)
        surplus = int(np.clip(sweep / (ISLANDS * self.each), 1, 64))
        self.runs.append(temper(self.origin, ISLANDS, self.each, self._rng, hasty=self._hasty, surplus=surplus))
        self._cost = self.budget.spent - before

    @property
    def estimate(self) -> tuple[float, float]:
        """The log evidence from all searches, and its error. It is rough, but owes nothing to any proposal."""
        return pooled(np.concatenate([run.log_z for run in self.runs]))

    def excess(self, log_z: float, mcse: float) -> float:
        """How far the searches' estimate exceeds another, in units of what chance allows."""
        own, error = self.estimate
        allowed = STANDARD_ERRORS * np.hypot(error, mcse) + ADAPTATION_BIAS
        if error > UNRELIABLE_ERROR:
            allowed += MARKOV_NATS
        return (own - log_z) / allowed

    def chains(self) -> Array:
        """Posterior draws by chain, continued from the last search's particles."""
        run, rng = self.runs[-1], self._rng
        is_lost = self._is_lost(run).repeat(len(run.points) // ISLANDS)
        particles = Particles.at(
            self.origin, run.points[resample(np.where(is_lost, -np.inf, 0), len(is_lost), rng)], 1.0
        )
        particles, tuning = settle(self.origin, particles, run.schedule[-1].tunings[-1], self.integrand.is_global, rng)
        visited = []
        wanted = fitting_draws(self.integrand) // (3 if self._quick and self.integrand.size < 10 else 1)
        for _ in range(max(-(-wanted // len(run.points)), 4)):
            particles, tuning, _ = move(self.origin, particles, 1.0, tuning, rng)
            visited.append(self.origin.to_model(particles.points))
        return np.stack(visited, axis=1)

    def complete(self, refiner: Refiner, has_seen_search: bool) -> float:
        """Extend the refiner's proposal to all that can be found. Return the share of the posterior still in doubt."""
        doubt = 0.0
        for search in range(MAX_SEARCHES):
            if has_seen_search:
                solved, is_first = refiner.solved, len(self.runs) == 1
                doubt = max(doubt, self._rarely_found(refiner))
                is_suspect = (
                    refiner.bridge.warped.proposal.modes > 1 or self.excess(solved.log_z, solved.mcse) > SUSPICIOUS
                )
                if not (doubt or (is_first and is_suspect)) or (not is_first and self.budget.left < 2 * self._cost):
                    break
                self.budget.activity = "Searching for more modes"
                self.each *= 2 if search and self.budget.left > 8 * self._cost else 1
                self._search()
            doubt, has_seen_search = self._missed(refiner), True
            if doubt:
                known, found = refiner.bridge.draws(), self.chains()
                length = min(known.shape[1], found.shape[1])
                refiner.refit(np.vstack([known[:, -length:], found[:, -length:]]))
                refiner.reach(0.02, reserve=0.7 * self.budget.left)
        return doubt

    def _is_lost(self, run: Run) -> Array:
        """The islands that ended somewhere else, with far less mass. They hold nothing of the posterior."""
        log_joints = np.median(self.origin.terms(run.points).log_joint.reshape(ISLANDS, -1), axis=1)
        is_elsewhere = np.abs(log_joints - log_joints[run.log_z.argmax()]) > 5 + 2 * self.integrand.size**0.5
        noise = run.log_z.max() - np.quantile(run.log_z[~is_elsewhere], 0.25, method="higher")
        return is_elsewhere & (run.log_z < run.log_z.max() - noise - REMOTE_NATS)

    def _log_ratios(self, run: Run, refiner: Refiner) -> Array:
        x = self.origin.to_model(run.points)
        log_ratios = self.integrand.terms(x).log_joint - refiner.bridge.warped.proposal.log_density(x)
        return log_ratios.reshape(ISLANDS, -1) - refiner.solved.log_z

    def _missed(self, refiner: Refiner) -> float:
        """The share of the last search's posterior that lies where the proposal hardly ever draws."""
        run, known = self.runs[-1], refiner.bridge.at_posterior - refiner.solved.log_z
        is_missed = self._log_ratios(run, refiner) > max(np.quantile(known, 0.999) + 3, REMOTE_NATS)
        share = float(normalised(run.log_z) @ is_missed.mean(1))
        return share if share > MISSED_SHARE else 0.0

    def _rarely_found(self, refiner: Refiner) -> float:
        """The weight of the modes that few islands reached. It estimates that of those which none did (Good, 1953)."""
        proposal = refiner.bridge.warped.proposal
        if self._hasty and self.integrand.size > 20 and len(proposal.flows) == 1:
            return 0.0  # such islands have not arrived anywhere yet
        visits = np.zeros(len(proposal.flows))
        for run in self.runs:
            labels = proposal.joint(self.origin.to_model(run.points)).argmax(0).reshape(ISLANDS, -1)
            for own, log_ratios in zip(labels, self._log_ratios(run, refiner), strict=True):
                visits[np.unique(own[np.abs(log_ratios) < REMOTE_NATS + self.integrand.size**0.5])] += 1
        share = float(np.isin(refiner.bridge.chains.points[:, -1], np.flatnonzero(visits < MIN_FINDERS)).mean())
        return share if share > RARE_SHARE else 0.0


def _origin(integrand: Integrand, rng: np.random.Generator) -> Target:
    """The path from the prior if PyMC's draws follow it, and otherwise from something as broad."""
    points = integrand.prior_draws(2048, rng)
    starts = integrand.starts(2048, rng) if points is None else points
    log_likelihood = integrand.terms(starts[:256]).log_likelihood
    # Under a Gamma(0.001, 0.001) on a precision, most draws are 1e100 from the data: too far to walk back.
    if not np.isfinite(log_likelihood).any() or np.quantile(log_likelihood[np.isfinite(log_likelihood)], 0.3) < -ABSURD:
        starts, points = near_initial_point(integrand.density, 2048, rng)[:, integrand.moving], None
    return Warped(integrand, broad_proposal(starts)) if points is None else integrand
