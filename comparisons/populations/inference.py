"""The posterior and evidence of a population.

1. Each subject's parameters are drawn under a reference as wide as the populations that are still in question.
2. The draws are condensed into sketches, on which Hamiltonian Monte Carlo moves the hyperparameters. That narrows the
   reference, and the two steps alternate until it stays put.
3. The final draws are made, as many as the evidence's error needs. A bridge gives the evidence on their sketches.
4. Each draw of the hyperparameters is weighted by the true likelihood over the sketches'. The mean weight corrects the
   evidence and the weights correct the posterior, so no approximation is left.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from bayesmodels.comparisons.populations import modes, peaks
from bayesmodels.comparisons.populations.cohort import Cohort, Pair
from bayesmodels.comparisons.populations.draws import Posterior, controls_at
from bayesmodels.comparisons.populations.family import Family, Plates, References, Sketched, Weighed
from bayesmodels.samplers.base import Array, listed
from bayesmodels.samplers.integration.bridge import GROUPS
from bayesmodels.samplers.integration.budget import Aim, Budget
from bayesmodels.samplers.integration.effects.covering import Peaks, Reference, cover, is_covered
from bayesmodels.samplers.integration.effects.plate import Draws, noise
from bayesmodels.samplers.integration.effects.sketch import sketched
from bayesmodels.samplers.integration.exploration import Explorer
from bayesmodels.samplers.integration.hamiltonian import CrossFitted, Particles, Tuning, move, settle
from bayesmodels.samplers.integration.refiner import MIN_OVERLAPPING, Refiner
from bayesmodels.samplers.integration.tempering import temper
from bayesmodels.samplers.numerics.sobol import power_of_two
from bayesmodels.samplers.weights import effective_size, log_mean_exp, normalised, pooled

ISLANDS, EACH = 4, 32  # of the particles that follow the population while the reference moves
MAX_ROUNDS, SETTLED = 40, 0.3  # rounds, and the reference's last move, in its own SDs
SKETCHING_WORK = 1e5  # operations for the sketches at one point
MIN_KERNELS, PEAKED_KERNELS, MAX_KERNELS = 64, 256, 2048  # in each sketch
MIN_DRAWS, DRAWS_PER_PARAMETER, MAX_DRAWS, MAX_STORED = 2048, 512, 2**17, 2**26  # of a subject, and numbers in all
MAX_REDRAWS, MAX_REFITS = 3, 2
MIN_EFFECTIVE = 200  # draws of a subject under the reference, with fewer of which the copies' spread means little
DRAWS_SHARE, BRIDGE_SHARE = 0.85, 0.5  # of the tolerance. The bridge also gets what the draws leave of theirs
REFINING = 0.025  # nominal seconds times the squared tolerance, after which a bridge is left as it is
THINNING = 3  # of a mixture's chains, which move slowly in the population of a model that few follow
EVEN_ENOUGH, MIN_WORTH = 0.4, 200  # the effective share and number of the weighted draws
DOUBTED_ERROR = 1.0  # nats, at least
UNDEFINED = 0.005  # the share of a subject's draws
SECONDS = 120  # nominal, for exploring the sketches, and more for large studies


class Inference:
    """The state of one run: the subjects' draws, their references, and the sketches of both."""

    references: References
    sketched: Sketched

    def __init__(self, family: Family, cohort: Cohort, earlier: "Inference | None" = None):
        self.family, self.cohort, self.rng = family, cohort, cohort.rng
        self.plates: Plates = earlier.plates if earlier else []
        self.searched: dict[Pair, peaks.Searched] = earlier.searched if earlier else {}
        self._budget = Budget(SECONDS * max(len(cohort.pairs) / 400, 1), cohort.setting.progressbar)
        affordable = power_of_two(SKETCHING_WORK / family.work / len(cohort.pairs))
        useful = MIN_KERNELS * 2 ** (cohort.size - 1)
        self._kernels = int(np.clip(min(affordable, useful), MIN_KERNELS, MAX_KERNELS // 4))

    def solve(self, tolerance: float, draws: int) -> Posterior:
        if not self.family.density.size:
            return self._without_hyperparameters(tolerance, draws)
        with self._budget:
            points, others, doubts = self._locate()
            variance = self.draw_for(np.vstack([points, others]), DRAWS_SHARE * tolerance)
            left = max(np.sqrt(max((DRAWS_SHARE * tolerance) ** 2 - variance, 0)), BRIDGE_SHARE * tolerance)
            for refits in range(MAX_REFITS + 1):
                self._sketch()
                found = self._sample(points, others, left, draws)
                if effective_size(found.log_weights) > EVEN_ENOUGH * len(found.points) or refits == MAX_REFITS:
                    break
                self._kernels = min(4 * self._kernels, MAX_KERNELS)
                points = found.points[self.rng.choice(len(found.points), len(points), replace=False)]
                self.references = self.family.references(np.vstack([points, others]), self.rng)
        return _with_doubts(found, doubts + self.doubts_of_draws())

    def weigh(self, points: Array) -> tuple[Array, Weighed]:
        """The log weights that take draws from the sketches' posterior to the true one, and what they rest on."""
        on_sketches, shares = self.sketched.log_likelihood(points)
        found = self.family.averages(points, self.plates, self.references, shares, self.cohort)
        weighed = Weighed(self.family.log_frequencies(points), found)
        return np.fmax(weighed.log_likelihoods.sum(0) - on_sketches, -np.inf), weighed

    def _cover(self, title: str, counts: dict[Pair, int]) -> None:
        """Draw again for some models and subjects. A count of zero asks only for enough to sketch."""
        subjects, old = range(len(self.cohort.subjects)), self.plates
        jobs = {}
        for (k, i), count in counts.items():
            earlier, known = old[k][i] if old else None, self._peaks(k, i)
            jobs[k, i] = partial(cover, reference=self.references[k][i], earlier=earlier, count=count, peaks=known)
        found = {pair: Draws(*each) for pair, each in self.cohort.run(title, jobs).items()}
        self.plates = [[found.get((k, i)) or old[k][i] for i in subjects] for k in range(len(self.cohort.models))]

    @property
    def _is_peaked(self) -> bool:
        return sum(len(each.peaks) > 0 for each in self.searched.values()) > len(self.cohort.subjects) / 2

    def _peaks(self, model: int, subject: int) -> Peaks:
        return self.searched[model, subject].peaks if (model, subject) in self.searched else ()

    def follow(self, points: Array) -> None:
        """Set the reference by these populations, cover it, and sketch the subjects under it."""
        self.references = references = self.family.references(points, self.rng)
        pairs, is_first = self.cohort.pairs, not self.plates
        thin = [(k, i) for k, i in pairs if not (self.plates and is_covered(self.plates[k][i], references[k][i]))]
        self._cover("Finding the subjects", dict.fromkeys(thin, 0))
        if is_first:
            self._search()
        self._sketch()

    def _search(self) -> None:
        """Look for peaks while the reference is at its widest, and draw again for those who have several."""

        def run(k: int, subjects: list[int]) -> list[peaks.Searched]:
            jobs = {
                (k, i): partial(peaks.searched, reference=self.references[k][i], draws=self.plates[k][i])
                for i in subjects
            }
            return [peaks.Searched(*each) for each in self.cohort.run("Searching for peaks", jobs).values()]

        for k in [k for k, own in enumerate(self.cohort.parameters) if own.labels]:
            found = peaks.in_rounds(self.rng.permutation(len(self.cohort.subjects)), partial(run, k))
            self.searched |= {(k, i): each for i, each in found.items()}
        peaked = [pair for pair, each in self.searched.items() if len(each.peaks)]
        self._cover("Finding the subjects", dict.fromkeys(peaked, MIN_DRAWS))
        if self._is_peaked:  # each peak needs kernels of its own
            self._kernels = max(self._kernels, PEAKED_KERNELS)

    def _sketch(self) -> None:
        known = [[self._peaks(k, i) for i in range(len(plate))] for k, plate in enumerate(self.plates)]
        models = zip(self.plates, self.references, known, strict=True)
        sketches = [sketched(*each, self._kernels, self.rng, self.family.is_normal) for each in models]
        self.sketched = Sketched(self.family, sketches, self._budget)

    def _locate(self) -> tuple[Array, Array, tuple[str, ...]]:
        """Rough draws of the hyperparameters, at their main mode and at others; and a doubt if they never rested."""
        self._budget.activity = "Finding the population"
        self.follow(Sketched(self.family, [], self._budget).starts(1024, self.rng))
        run = temper(self.sketched, ISLANDS, EACH, self.rng, hasty=True)
        points, others, tuning = run.points, run.points[:0], run.schedule[-1].tunings[-1]
        for _ in range(MAX_ROUNDS):
            before, (points, others) = (
                self.references,
                modes.with_other_modes(self.sketched, points, others, self._is_peaked, self.rng),
            )
            self.follow(np.vstack([points, others]))
            if _distance(before, self.references) < SETTLED:
                return points, others, ()
            particles = Particles.at(self.sketched, points, 1.0)
            watched, spare = np.ones(self.sketched.size, bool), self._budget.spare(0.1)
            particles, tuning = settle(self.sketched, particles, tuning, watched, spare, self.rng)
            points = particles.points
        return (
            points,
            others,
            ("The population did not come to rest. It may lie very far from the subjects' own priors.",),
        )

    def draw_for(self, points: Array, tolerance: float) -> float:
        """Make the subjects' final draws: enough that their noise under these populations is within the tolerance.

        All are drawn again each time. To keep those that happened to agree would bias every subject the same way.
        Returns the variance that they leave.
        """
        sizes = np.array([[each.values.shape[1] for each in plate] for plate in self.plates])
        counts = fewest = np.maximum(MIN_DRAWS, 2 ** np.ceil(np.log2(1 + DRAWS_PER_PARAMETER * sizes) - 0.1))
        most = np.maximum(min(MAX_DRAWS, power_of_two(MAX_STORED / (sizes + 1).sum())), fewest)
        even = np.full(len(points), 1 / len(points))
        for _ in range(MAX_REDRAWS + 1):
            self._cover("Drawing the subjects", {pair: int(counts[pair]) for pair in self.cohort.pairs})
            variances = np.zeros(sizes.shape)
            np.add.at(variances, self.family.models, noise(self.weigh(points)[1].copies(even)))
            shortfalls = MIN_EFFECTIVE / self._effective() * (sizes > 0)
            if variances.sum() < tolerance**2 and shortfalls.max() < 1:
                break
            # The best shares go by each one's SD, which four copies give only roughly.
            sds = np.sqrt((variances + variances.mean(1, keepdims=True)) / 2 * counts)
            wanted = np.maximum(sds * sds.sum() / tolerance**2, 2 * shortfalls * counts)
            before, counts = counts, np.clip(2 ** np.round(np.log2(wanted + 1)), counts, most)
            if (counts == before).all():
                break
        return float(variances.sum())

    def _effective(self) -> Array:
        pairs = self.cohort.pairs
        found = [effective_size(self.references[k][i].log_weights(self.plates[k][i])) for k, i in pairs]
        return np.reshape(found, (len(self.plates), -1))

    def _sample(self, starts: Array, others: Array, tolerance: float, draws: int) -> Posterior:
        """A mixture may have several modes, so it is explored afresh from the prior."""
        target, rng, doubts = self.sketched, self.rng, []
        explorer = Explorer(target, rng, Aim(tolerance, quick=True), False, None) if self.family.models[1:] else None
        refiner = Refiner(target, explorer.chains() if explorer else _chains(target, starts, rng), rng)

        def refine() -> None:
            left = self._budget.left
            refiner.reach(tolerance, reserve=max(left / 2, left - REFINING / tolerance**2))

        if explorer or len(others):
            log_q, known = refiner.bridge.warped.proposal.log_density, np.vstack([starts, others])
            if mounds := modes.missed_modes(target, known, log_q, refiner.solved.log_z, self._is_peaked, rng):
                refiner.add_peaks(mounds)
        refine()
        if explorer and (explorer.complete(refiner, True) or explorer.excess(refiner.solved.log_z, tolerance) > 1):
            doubts.append("The population's posterior may have more modes than were found.")
        refine()
        bridge = refiner.bridge
        steps = -(-draws // len(bridge.chains.points))
        if (missing := steps * (THINNING if explorer else 1) - bridge.draws().shape[1]) > 0:
            bridge.draw_posterior(missing, keep=steps * THINNING)
        solved = bridge.solve()
        if solved.overlap < MIN_OVERLAPPING or refiner.discord:
            doubts.append("The chains of the population's parameters did not settle.")
        chains = bridge.draws()
        points = chains[:, :: -(chains.shape[1] // steps)][:, :steps].reshape(-1, target.size)
        log_weights, weighed = self.weigh(points)
        correction, error = pooled(log_mean_exp(log_weights.reshape(GROUPS, -1)))
        variance = weighed.variance(normalised(log_weights))
        # The log of a noisy estimate runs low by half its variance.
        mcse = np.sqrt(solved.mcse**2 + error**2 + variance + variance**2 / 4)
        is_smooth = self.family.is_normal  # a user's own population may have walls
        return Posterior(
            points=points,
            controls=controls_at(points, target.gradient(points, 1.0).gradient) if is_smooth else points[:, :0],
            log_weights=log_weights,
            weighed=weighed,
            log_z=solved.log_z + correction,
            mcse=max(float(mcse), DOUBTED_ERROR * bool(doubts)),
            doubts=tuple(doubts),
        )

    def _without_hyperparameters(self, tolerance: float, draws: int) -> Posterior:
        points = np.empty((draws, 0))
        self.follow(points)
        self.draw_for(points[:1], tolerance)
        weighed = self.weigh(points)[1]
        log_z, variance = float(weighed.log_likelihoods[:, 0].sum()), weighed.variance(np.ones(draws) / draws)
        found = Posterior(
            points=points,
            controls=points,
            log_weights=np.zeros(draws),
            weighed=weighed,
            log_z=log_z,
            mcse=variance**0.5,
        )
        return _with_doubts(found, self.doubts_of_draws())

    def doubts_of_draws(self) -> tuple[str, ...]:
        doubts, subjects = [], np.array(self.cohort.subjects, object)
        for name, plate, effective in zip(self.cohort.models, self.plates, self._effective(), strict=True):
            if plate[0].values.shape[1] and (is_thin := effective < MIN_EFFECTIVE / 2).any():
                doubts.append(f"Under {name}, few draws carry the posterior of subject {listed(subjects[is_thin])}.")
            if any(is_undefined := [np.isnan(each.log_ratios).mean() > UNDEFINED for each in plate]):
                doubts.append(
                    f"Under {name}, the likelihood of subject {listed(subjects[is_undefined])} is undefined (NaN) at "
                    "values that the population reaches, and was taken as zero. Bound the parameters, or write it in a "
                    "stable form."
                )
        for (k, i), each in self.searched.items():
            if each.is_open:
                doubts.append(
                    f"Under {self.cohort.models[k]}, subject {subjects[i]} may have more peaks than were found."
                )
        return tuple(doubts)


def _chains(target: Sketched, starts: Array, rng: np.random.Generator, steps: int = 8) -> Array:
    """Draws by chain, from points that are already near the posterior."""
    particles = Particles.at(target, starts.repeat(2, 0), 1.0)
    tuning = Tuning(CrossFitted.fit(particles.points, particles.gradient), Tuning.round(target.size).step)
    visited = []
    for _ in range(steps):
        particles, tuning, _ = move(target, particles, 1.0, tuning, rng)
        visited.append(particles.points)
    return np.stack(visited[steps // 4 :], axis=1)


def _distance(before: References, after: References) -> float:
    """The largest move of a reference: of its subjects' means on average, in SDs, or of the log of an SD."""
    moves = [0.0]
    for old, new in zip(before, after, strict=True):
        (old_means, old_sds), (means, sds) = _margins(old), _margins(new)
        moves += [*(np.abs(means - old_means) / sds).mean(0), *np.abs(np.log(sds / old_sds).mean(0))]
    return max(moves)


def _margins(references: list[Reference]) -> tuple[Array, Array]:
    return np.array([each.mean for each in references]), np.linalg.norm([each.cholesky for each in references], axis=2)


def _with_doubts(found: Posterior, doubts: tuple[str, ...]) -> Posterior:
    if (worth := effective_size(found.log_weights)) < min(MIN_WORTH, len(found.points) / 4):
        doubts += (f"The population's {len(found.points)} weighted draws are worth only {worth:.0f}.",)
    if not doubts:
        return found
    unevenness = float(np.var(found.log_weights[np.isfinite(found.log_weights)])) / 2
    return replace(found, doubts=found.doubts + doubts, mcse=max(found.mcse, unevenness, DOUBTED_ERROR))
