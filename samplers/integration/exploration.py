"""Find where the posterior lies, and go on looking until nothing new turns up.

Each search is a run of SMC from the prior on independent islands. A proposal is thought complete when
a fresh search finds nothing that it lacks, and each of its modes has been found by several islands. Climbs look
for the peaks that are too narrow for any particle to land on.
"""

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration import search
from bayesmodels.samplers.integration.aliases import SCATTERED, among_aliases
from bayesmodels.samplers.integration.budget import SECONDS_PER_OPERATION, Aim
from bayesmodels.samplers.integration.hamiltonian import Particles, move, settle
from bayesmodels.samplers.integration.integrand import Integrand, Target
from bayesmodels.samplers.integration.proposal import Warped, broad_proposal
from bayesmodels.samplers.integration.refiner import Refiner, fitting_draws
from bayesmodels.samplers.integration.search import MAX_CLIMBS, MIN_CLIMBS
from bayesmodels.samplers.integration.tempering import Run, temper
from bayesmodels.samplers.numerics.ascent import Mound, Summits, ascend, robust_spread, steps_to_climb
from bayesmodels.samplers.weights import STANDARD_ERRORS, normalised, pooled, resample

ISLANDS = 8
MIN_PARTICLES, QUICK_PARTICLES, MAX_PARTICLES = 64, 384, 2048
SEARCHING, SETTLING, CLIMBING, VISITING = 0.3, 0.3, 0.1, 0.5  # shares of what is left of the budget
CLIMBING_WORK = 2e8  # operations: a tenth of a second
MIN_EFFORT = 0.75  # of the particles, at a loose tolerance. With fewer, the proposal's tails fall short
MAX_SEARCHES = 8
ABSURD = 1e22  # nats below zero, from where no schedule of temperatures walks back
ADAPTATION_BIAS = 0.02  # nats by which a run that tunes itself on its own particles may be off
UNRELIABLE_ERROR = 0.5  # nats. A larger standard error means that one island carries the estimate
MARKOV_NATS = 4  # however noisy an unbiased estimate is, it is e^4 times too high in under 2% of runs
SUSPICIOUS = 0.6  # of the excess that would raise a doubt: enough to be worth a second search
REMOTE_NATS = 7  # a factor of 1,000: mass too slight to matter, or a place too rarely drawn to count as covered
MIN_FINDERS = 3  # islands that must have reached a mode before no others like it are expected
MISSED_SHARE, RARE_SHARE = 0.002, 0.01  # of the posterior: the default tolerance, and what a few chains can show
ALIAS_WIDTH = 3  # times its own, for the start of a search within one alias


class Explorer:
    """A ``careful`` one makes runs whose schedules can be repeated for an estimate in their own right."""

    def __init__(self, integrand: Integrand, rng: np.random.Generator, aim: Aim, careful: bool, near: Array | None):
        self.integrand, self.budget, self._rng, self._careful = integrand, integrand.budget, rng, careful
        self.origin = (
            _origin(integrand, rng) if near is None or not len(near) else Warped(integrand, broad_proposal(near))
        )
        self.runs, self._aim = list[Run](), aim
        # As many particles as a tenth of the budget buys, but enough to learn the correlations if it can bear them.
        size = integrand.size
        each_cost = (3 + 3 * size**0.5) * 20 * (integrand.gradient_price * integrand.work + 100 * size)
        affordable = 0.1 * self.budget.seconds / each_cost / SECONDS_PER_OPERATION
        fewest = np.clip(10 * affordable, MIN_PARTICLES, max(128, 3.2 * size if size <= 300 else 0))
        effort = aim.effort if careful or aim.quick else max(aim.effort, MIN_EFFORT)  # a careful run is only a pilot
        most = max(fewest, QUICK_PARTICLES, effort * MAX_PARTICLES)
        self.each = int(np.ceil(np.clip(affordable, fewest, most) / 32)) * 32 // ISLANDS
        self._hasty = 3 * affordable < fewest and not careful
        self._is_rugged = self._has_unvisited_peaks = False
        self._visited_axis: int | None = None
        """The one coordinate with aliases, if they have all been visited."""
        self.was_rushed = False
        """Whether the budget cut some chains short, while they were still drifting."""
        self._accounted_for: list[Array] = []
        """Peaks that a thorough search found. That few islands reached them hints at no others."""
        self.budget.activity = "Exploring from the prior"
        self._search()

    def _search(self) -> None:
        before, integrand = self.budget.spent, self.integrand
        sweep = 0 if self._careful else min(2**21 / integrand.size, min(2e9, 7e7 * self.budget.left) / integrand.work)
        surplus = int(np.clip(sweep / (ISLANDS * self.each), 1, 64))
        spare = self.budget.spare(SEARCHING)
        self.runs.append(
            temper(self.origin, ISLANDS, self.each, self._rng, hasty=self._hasty, surplus=surplus, spare=spare)
        )
        self.cost = self.budget.spent - before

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
        spare, tuning = self.budget.spare(SETTLING), run.schedule[-1].tunings[-1]
        particles, tuning = settle(self.origin, particles, tuning, self.integrand.is_global, spare, rng)
        self.was_rushed |= spare() < 0
        visited = list[Array]()
        wanted = fitting_draws(self.integrand)
        spare = self.budget.spare(SETTLING)
        while len(visited) < 2 or (len(visited) < max(wanted / len(run.points), 4) and spare() > 0):
            particles, tuning, _ = move(self.origin, particles, 1.0, tuning, rng)
            visited.append(self.origin.to_model(particles.points))
        return np.stack(visited, axis=1)

    def complete(self, refiner: Refiner, has_seen_search: bool) -> float:
        """Extend the refiner's proposal to all that can be found. Return the share of the posterior still in doubt."""
        doubt = 0.0
        for searches in range(MAX_SEARCHES):
            if has_seen_search:
                solved, is_first = refiner.solved, len(self.runs) == 1
                doubt = max(doubt, self._rarely_found(refiner))
                is_suspect = (
                    refiner.bridge.warped.proposal.modes > 1 or self.excess(solved.log_z, solved.mcse) > SUSPICIOUS
                )
                if not (doubt or (is_first and is_suspect)) or self.budget.left < (1 if is_first else 2) * self.cost:
                    break
                self.budget.activity = "Searching for more modes"
                self.each *= 2 if searches and self.budget.left > 8 * self.cost else 1
                self._search()
            doubt, has_seen_search = self._missed(refiner), True
            if doubt and self.budget.left > 0:
                refiner.refit(_together(refiner.bridge.draws(), self.chains()))
                refiner.reach(0.02, reserve=0.7 * self.budget.left)
        # Among very many peaks, the highest may be any other.
        return 1.0 if self._has_unvisited_peaks or (doubt and self._is_rugged) else doubt

    def missed_peaks(self, refiner: Refiner) -> list[Mound]:
        """What climbs find that the refiner's proposal lacks."""
        integrand, rng, size = self.integrand, self._rng, self.integrand.size
        work = min(max(self._aim.effort, 0.1) * CLIMBING_WORK, CLIMBING * self.budget.left / SECONDS_PER_OPERATION)
        climb = steps_to_climb(size) * (integrand.work * (1 + integrand.gradient_price) + 10 * size**2)
        if size > search.MAX_PARAMETERS or 2 * MIN_CLIMBS * climb * SECONDS_PER_OPERATION > CLIMBING * self.budget.left:
            return []
        self.budget.activity = "Searching for narrow peaks"
        draws, scattered = rng.permutation(refiner.bridge.draws().reshape(-1, size)), integrand.starts(256, rng)
        scale = np.maximum(robust_spread(scattered), draws.std(0))
        starts = [
            np.median(scattered, axis=0),
            scattered[: int(np.clip(work / climb, MIN_CLIMBS, MAX_CLIMBS))],
            search.from_within(integrand.terms, draws, work / integrand.work, rng),
            search.in_each_branch(integrand, draws[0], scale, rng),
        ]
        summits = self._climb(starts, scale)
        self._is_rugged = search.is_rugged(summits)
        if self._is_rugged:
            summits = self._with_aliases(summits, draws)
        elif len(mixed := search.recombined(summits, len(starts[1]), rng)):
            summits = self._climb([summits.points, mixed], scale)
        # A climb that is still under way is mostly down a funnel's neck, unless it has already passed much mass.
        counts = summits.has_arrived | (summits.log_masses > refiner.solved.log_z)
        log_q = np.where(counts, refiner.bridge.warped.proposal.log_density(summits.points), np.inf)
        mounds = search.missed_peaks(integrand.heights, summits, log_q, refiner.solved.log_z)
        self._accounted_for += [] if self._is_rugged else [mound.centre for mound in mounds]
        return mounds

    def search_one_alias(self, refiner: Refiner, mounds: list[Mound]) -> None:
        """Search the heaviest alias from the prior of all the other coordinates. Few islands reach it, or none.

        Chains from one spot on it may never reach the end of a long ridge, and nothing would show what they miss.
        """
        rng, axis, solved = self._rng, self._visited_axis, refiner.solved
        if self._careful or axis is None or self._missed(refiner) or self.excess(solved.log_z, solved.mcse) > 1:
            return  # what the last search found must not be forgotten
        values = refiner.bridge.draws()[..., axis].ravel()
        centre, width = np.quantile(values, 0.5, method="lower"), robust_spread(values)
        if mounds and self._ended_on_aliases(refiner):
            best = max(mounds, key=lambda mound: mound.log_mass)
            centre, width = best.centre[axis], np.linalg.norm(best.cholesky[axis])
        self.budget.activity = "Exploring the highest peak"
        near = self.integrand.starts(2048, rng)
        near[:, axis] = rng.normal(centre, ALIAS_WIDTH * width, len(near))
        self.origin, self.runs = Warped(self.integrand, broad_proposal(near)), []
        affordable = self.each * SEARCHING * self.budget.left / self.cost
        self.each = int(np.clip(affordable, min(self.each, QUICK_PARTICLES // ISLANDS), self.each)) // 4 * 4
        self._search()
        found = self.chains()
        known = refiner.bridge.draws()
        refiner.refit(_together(known[:: -(-len(known) // len(found))], found))

    def _ended_on_aliases(self, refiner: Refiner) -> bool:
        """Whether every island of the last search did."""
        return self._visited_axis is not None and self.runs[-1].log_z.max() < refiner.solved.log_z - REMOTE_NATS

    def _climb(self, starts: list[Array], scale: Array) -> Summits:
        integrand = self.integrand
        return ascend(integrand.heights, lambda x, *_: integrand.gradient(x, 1.0).gradient, np.vstack(starts), scale)

    def _with_aliases(self, summits: Summits, draws: Array) -> Summits:
        integrand, rng = self.integrand, self._rng
        calls = VISITING * self.budget.left / SECONDS_PER_OPERATION / integrand.work
        found = among_aliases(integrand.heights, draws, integrand.starts(SCATTERED, rng), calls, rng)
        if not found.axes:
            return summits
        summits = self._climb([summits.points, found.starts], found.scale)
        self._has_unvisited_peaks = not found.is_complete
        if len(found.axes) == 1 and found.is_complete:  # with more, a higher peak may differ in two at once
            self._is_rugged, self._visited_axis = False, found.axes[0]
            self._accounted_for.append(summits.points[0])
        return summits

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
        if self._ended_on_aliases(refiner):
            return 0.0
        is_missed = self._log_ratios(run, refiner) > max(np.quantile(known, 0.999) + 3, REMOTE_NATS)
        share = float(normalised(run.log_z) @ is_missed.mean(1))
        return share if share > MISSED_SHARE else 0.0

    def _rarely_found(self, refiner: Refiner) -> float:
        """The weight of the modes that few islands reached. It estimates that of those which none did (Good, 1953)."""
        proposal = refiner.bridge.warped.proposal
        if self._hasty and self.integrand.size > 20 and len(proposal.flows) == 1:
            return 0.0  # such islands have not arrived anywhere yet
        visits = np.zeros(len(proposal.flows))
        for peak in self._accounted_for:
            visits[proposal.joint(peak[None]).argmax()] = MIN_FINDERS
        for run in self.runs:
            labels = proposal.joint(self.origin.to_model(run.points)).argmax(0).reshape(ISLANDS, -1)
            for own, log_ratios in zip(labels, self._log_ratios(run, refiner), strict=True):
                visits[np.unique(own[np.abs(log_ratios) < REMOTE_NATS + self.integrand.size**0.5])] += 1
        share = float(np.isin(refiner.bridge.chains.points[:, -1], np.flatnonzero(visits < MIN_FINDERS)).mean())
        return share if share > RARE_SHARE else 0.0


def _together(known: Array, found: Array) -> Array:
    """Two sets of chains, cut to one length."""
    length = min(known.shape[1], found.shape[1])
    return np.vstack([known[:, -length:], found[:, -length:]])


def _origin(integrand: Integrand, rng: np.random.Generator) -> Target:
    """The path from the prior if PyMC's draws follow it, and otherwise from something as broad."""
    points = integrand.prior_draws(2048, rng)
    starts = integrand.starts(2048, rng) if points is None else points
    log_likelihood = integrand.terms(starts[:256]).log_likelihood
    # Under a Gamma(0.001, 0.001) on a precision, most draws are 1e100 from the data: too far to walk back.
    if not np.isfinite(log_likelihood).any() or np.quantile(log_likelihood[np.isfinite(log_likelihood)], 0.3) < -ABSURD:
        starts, points = integrand.possible_points(2048, rng), None
    return Warped(integrand, broad_proposal(starts)) if points is None else integrand
