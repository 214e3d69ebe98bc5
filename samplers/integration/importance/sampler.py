"""Adaptive importance sampling.

The evidence is the mean of p(y, x) / q(x) over draws of any q with tails as heavy as the posterior's.

1. A sweep of the prior shows where the posterior lies, and one bell closes in on it.
2. Evenly spread points from that bell give the estimate.
3. If the posterior is curved or has long tails, a mixture is fitted to all the draws so far, and drawn from in turn.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from bayesmodels.samplers.base import Array, Terms
from bayesmodels.samplers.integration.budget import SECONDS_PER_OPERATION, Aim, Budget
from bayesmodels.samplers.integration.importance.mixture import Bell, Mixture, Part, Sample, fit_bells, flattening
from bayesmodels.samplers.integration.importance.pool import Estimate, Pool, Stage
from bayesmodels.samplers.integration.importance.refitting import FLATTENED, flattened, refitted
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.numerics.ascent import (
    Mound,
    Slopes,
    Summits,
    ascend,
    by_differences,
    calls_to_climb,
    robust_spread,
)
from bayesmodels.samplers.numerics.lattice import even_points
from bayesmodels.samplers.numerics.ridges import Ridge, calls_to_follow, follow, likely_parents
from bayesmodels.samplers.numerics.sobol import REPLICATES, power_of_two
from bayesmodels.samplers.weights import effective_size, normalised, resample

MAX_PARAMETERS = 30
FEW_PARAMETERS = 8  # up to which a bell closes in from the sweep more surely than a climb does
SWEEPING_WORK = 1e8  # operations: a twentieth of a second
MIN_SWEEP, QUICK_SWEEP, MAX_SWEEP = 64, 384, 2**15  # draws
MIN_PER_PARAMETER = 8  # draws of the sweep with any likelihood, below which no covariance can be fitted
MIN_EACH, MAX_ROUNDS, MAX_DRAWS = 4, 30, 2**21
MIN_FITS, MAX_FITS = 3, 8
IMPROVEMENT = 1.1  # the factor by which each further fit must raise the efficiency
POOR = 0.3  # an efficiency
EVEN_ENOUGH = 0.02  # the effective share of the draws. With less, the replicates' spread misses the rare large weights
MANY_EFFECTIVE = 200  # draws, which have met those weights, however small their share
BELL_SHAPED, QUICK_BELL_SHAPED = 0.75, 0.6  # efficiencies, below which there may be tails that no draw reached
WORTH_A_FIT = 4  # times the draws of the last stage, which it would need to reach the aim without a better proposal
MAX_RIDGES, FIRST_CLIMBS = 3, 8
FLATTER = 0.08  # a power of the likelihood at which draws range over much of the prior
BRUTE_FORCE = 4  # parameters, up to which many draws of a poor proposal are still the surest way


class CannotVouch(Exception):
    """Why importance sampling does not suit this posterior. ``near`` may hold points that lie close to it."""

    def __init__(self, cause: str, near: Array | None = None):
        super().__init__(cause)
        self.near = near


class Integrable(Protocol):
    """What importance sampling needs of a density."""

    size: int
    budget: Budget

    @property
    def work(self) -> float: ...

    @property
    def is_costly(self) -> bool:
        """Whether every evaluation must count."""

    @property
    def can_be_bridged(self) -> bool:
        """Whether what is left of the budget would pay for a bridge."""

    def starts(self, count: int, rng: np.random.Generator) -> Array: ...

    def possible_points(self, count: int, rng: np.random.Generator) -> Array: ...

    def prior_draws(self, count: int, rng: np.random.Generator) -> Array | None: ...

    def terms(self, points: Array) -> Terms:
        """They may be noisy if they are unbiased, and NaN where they cannot be found."""

    def heights(self, points: Array) -> Array:
        """The log density, or a smooth approximation of it to climb on."""


@dataclass(frozen=True)
class Sweep:
    """The first draws, from the prior or from a ``bell`` as broad."""

    x: Array
    log_joint: Array
    log_weights: Array
    bell: Bell | None

    def starts(self, count: int) -> Array:
        """Its middle, its best points, and as many others."""
        rows = np.r_[np.argsort(-self.log_joint)[: count // 2], : count // 2 - 1]
        return np.vstack([np.median(self.x, axis=0), self.x[rows]])


class Sampler:
    """The state of one run: all its draws, and the stage that the next belong to."""

    def __init__(self, target: Integrable, aim: Aim, rng: np.random.Generator):
        if target.size > MAX_PARAMETERS:
            raise CannotVouch(f"it serves up to {MAX_PARAMETERS} parameters")
        target.budget.activity = "Importance sampling"
        self.target, self.aim, self.rng, self.pool = target, aim, rng, Pool(target.size)
        self.climbs, self.has_met_peaks = 0, False
        """How many climbs there have been, and whether the first ones ended at different heights."""
        self.sweep = self._sweep()
        is_possible = np.isfinite(self.sweep.log_joint)
        if is_possible.sum() >= MIN_PER_PARAMETER * target.size:
            self.first = self._at_the_peak() or self._close_in(self.sweep.x, self.sweep.log_weights)
        else:  # a constraint leaves little of the prior, so grow outwards from points that meet it
            x = np.vstack([self.sweep.x[is_possible], target.possible_points(QUICK_SWEEP, rng)])
            self.first = self._close_in(x, np.zeros(len(x)))
        self._begin(Mixture.of(self.first))
        self._fits, self._ridges = 0, list[Ridge]()
        self.is_unsearched = False
        """Whether the posterior showed valleys, and the budget allowed no search beyond them."""

    @property
    def free_calls(self) -> float:
        """How many evaluations cost next to nothing."""
        return 0 if self.target.is_costly else self.aim.effort * SWEEPING_WORK / self.target.work

    @property
    def calls_left(self) -> float:
        return self.target.budget.left / SECONDS_PER_OPERATION / (self.target.work + self._bookkeeping)

    @property
    def _bookkeeping(self) -> float:
        return 0 if np.isfinite(self.target.budget.meter.max_calls) else self.pool.work

    def _sweep(self) -> Sweep:
        target, rng, bell = self.target, self.rng, None
        fewest = max(MIN_SWEEP, 2 * MIN_PER_PARAMETER * target.size) if target.is_costly else QUICK_SWEEP
        count = int(np.clip(self.free_calls, fewest, MAX_SWEEP))
        if (x := target.prior_draws(count, rng)) is None:
            starts = target.starts(256, rng)
            bell = Bell(np.median(starts, axis=0), np.diag(robust_spread(starts)))
            x = bell.draw(rng.uniform(1e-12, 1, (count, target.size)))
        terms = target.terms(x)
        self.pool.add(Stage(Mixture(broad=1.0)), x, terms.log_joint, bell.log_density(x) if bell else terms.log_prior)
        return Sweep(x, self.pool.log_joint, self.pool.log_weights + np.log(count), bell)

    def _draw(self, stage: Stage, each: int) -> None:
        """Add ``each`` draws for every replicate to the pool."""
        target, bell = self.target, self.sweep.bell
        cube = (stage.points or even_points(target.size + 1, self.rng)).take(each)
        x, broad = stage.q.draw(cube)
        if len(broad):
            drawn = bell.draw(cube[broad, :-1]) if bell else target.prior_draws(len(broad), self.rng)
            x[broad] = target.starts(len(broad), self.rng) if drawn is None else drawn
        terms = target.terms(x)
        self.pool.add(stage, x, terms.log_joint, bell.log_density(x) if bell else terms.log_prior)
        target.budget.charge(len(x) * self.pool.work)

    def climb(self, starts: Array) -> Summits:
        heights = self.target.heights
        slopes = self._own_slopes or by_differences(heights)
        self.climbs += len(starts)
        return ascend(heights, slopes, starts, robust_spread(self.sweep.x))

    @property
    def _own_slopes(self) -> Slopes | None:
        """Those of a solver in Python, such as PyMC's for differential equations, save most of a climb's calls."""
        target = self.target
        if isinstance(target, Integrand) and target.density.runs_users_python and target.density.has_gradient:
            return lambda x, *_: target.gradient(x, 1.0).gradient
        return None

    @property
    def calls_per_climb(self) -> float:
        return calls_to_climb(self.target.size) * (3 / (self.target.size + 1) if self._own_slopes else 1)

    def _at_the_peak(self) -> Bell | None:
        """Laplace's approximation, where draws are too dear or too thinly spread to close in on the posterior."""
        if not self.target.is_costly and self.target.size <= FEW_PARAMETERS:
            return None
        count = 2 if self.target.is_costly and not self._own_slopes else FIRST_CLIMBS
        summits = self.climb(self.sweep.starts(int(np.clip(self.calls_left / 2 / self.calls_per_climb, 2, count))))
        self.has_met_peaks = len(summits.points) > 1 and summits.log_density[0] - summits.log_density[-1] > 1
        return Bell.at_highest(summits, self.target.heights)

    def _close_in(self, x: Array, log_weights: Array) -> Bell:
        """Fit a bell, draw from it and fit again. Weights that are too uneven are flattened, so it moves by stages."""
        pool = self.pool
        each = power_of_two(np.clip(len(self.sweep.x) // 32, 16 + 8 * self.target.size, 256))
        for done in range(MAX_ROUNDS):
            power = flattening(log_weights, x)
            bell = Bell.fit(x, normalised(power * log_weights))
            if done and power == 1 and (done > 2 or effective_size(log_weights) > len(x) / 4):
                return bell
            if self.calls_left < 2 * each * REPLICATES:
                break
            self._draw(stage := Stage(Mixture.of(bell)), each)
            x, log_weights = pool.x[stage.rows], (pool.log_joint - stage.log_q)[stage.rows]
            if not np.isfinite(log_weights).any():
                break
        raise CannotVouch("the proposal did not settle")

    def _begin(self, q: Mixture) -> None:
        self.stage = Stage(q, even_points(self.target.size + 1, self.rng))

    def restart(self, target: Integrable, bell: Bell) -> None:
        """Go on with a better form of the same density. The values of the old one cannot be mixed with it."""
        self.target, self.first, self.pool, self._fits, self._ridges = target, bell, Pool(target.size), 0, []
        self._begin(Mixture.of(bell))

    def survey(self, calls: float) -> None:
        """Draws under a flattened likelihood. They only show what the estimate's own draws are missing."""
        for power in (FLATTER if self.target.size <= BRUTE_FORCE else FLATTENED, FLATTENED):
            if each := power_of_two(calls / 2 / REPLICATES):
                self._draw(Stage(Mixture((fit_bells(flattened(self.pool, self.rng, power), self.rng),))), each)

    def add_peaks(self, mounds: list[Mound]) -> None:
        """Half of the draws go to peaks that were missed. The stages that missed them no longer count."""
        for stage in self.pool.stages:
            stage.points = None
        q, found = self.stage.q, [Part.of(Bell(each.centre, each.cholesky), 0.5 / len(mounds)) for each in mounds]
        self._begin(Mixture((*[part.times(0.5) for part in q.parts], *found), q.broad / 2))

    def refine(self, aim: Aim, is_patient: bool = True) -> Estimate:
        """Draw until the aim is reached, and refit the proposal where that is the quicker way there.

        Without patience, it returns whatever it has once refitting no longer helps.
        """
        budget, best = self.target.budget, 0.0
        fewest = power_of_two(max(8, 4 * self.target.size)) if self.target.is_costly else 128
        each = power_of_two(np.clip(self.free_calls / REPLICATES, fewest, MAX_SWEEP / REPLICATES))
        found = self.pool.estimate() if self.stage.count else self._extend(min(each, self._affordable))
        while True:
            is_even = found.efficiency > EVEN_ENOUGH or found.effective > MANY_EFFECTIVE
            may_have_tails = not self._fits and found.efficiency < (QUICK_BELL_SHAPED if aim.quick else BELL_SHAPED)
            if found.efficiency < EVEN_ENOUGH:  # precision comes very dear
                aim = replace(aim, enough=2 * self.aim.enough)
            if is_even and aim.is_met(found.mcse, budget.spent) and not may_have_tails:
                return found
            if self.calls_left < self.stage.count / 4 or len(self.pool.x) > MAX_DRAWS:
                break
            each = self.stage.count // REPLICATES
            needed = self.stage.count * (found.mcse / aim.likely(found.mcse, budget.spent)) ** 2
            most_fits = MAX_FITS if is_patient and found.efficiency > IMPROVEMENT * best else MIN_FITS
            would_pay = min(needed, self.calls_left) > WORTH_A_FIT * self.stage.count and found.efficiency < BELL_SHAPED
            best = max(best, found.efficiency)
            if self._fits < most_fits and (may_have_tails or would_pay or not is_even):
                self._refit()
                each = min(each * (2 if each < 128 or needed > 8 * each * REPLICATES else 1), MAX_SWEEP // REPLICATES)
            elif not is_patient:
                return found
            elif not is_even and self.target.size > BRUTE_FORCE:
                break
            elif self._is_outdone(found, needed):
                raise CannotVouch("part of the posterior lies outside the proposal")
            found = self._extend(min(each, self._affordable))
        if not is_even:
            raise CannotVouch("a few draws carry too much of the weight")
        return found

    @property
    def _affordable(self) -> int:
        """Draws for each replicate."""
        return power_of_two(max(self.calls_left / REPLICATES, MIN_EACH))

    def _is_outdone(self, found: Estimate, needed: float) -> bool:
        """Whether the aim is out of reach with a poor proposal, where the bridge would fit a better one."""
        is_out_of_reach = needed > min(MAX_DRAWS, 2 * self.calls_left) and found.efficiency < POOR
        is_rough = self.target.size <= BRUTE_FORCE and isinstance(self.target, Integrand)
        return is_out_of_reach and self.target.can_be_bridged and not is_rough

    def _extend(self, each: int) -> Estimate:
        self._draw(self.stage, each)
        if not np.isfinite(self.pool.log_joint[self.stage.rows]).any():
            raise CannotVouch("the proposal lost the posterior")
        found = self.pool.estimate()
        self.target.budget.activity = f"Importance sampling, error {found.mcse:.2g}"
        return found

    def _refit(self) -> None:
        target, is_first = self.target, not self._fits
        most = int(min(1 if self.aim.quick else MAX_RIDGES, self.calls_left / 3 / calls_to_follow(target.size)))
        if is_first and target.size > 1 and most > 0:
            bell = (
                self.first if target.is_costly else Bell.fit(*Sample.of(self.pool.x, self.pool.log_weights, self.rng))
            )
            covariance = bell.cholesky @ bell.cholesky.T
            parents = likely_parents(target.heights, bell.centre, covariance, self.rng, is_strict=self.aim.quick)
            ridges = [follow(target.heights, bell.centre, covariance, parent) for parent in parents[:most]]
            self._ridges = [ridge for ridge in ridges if ridge]
            if any(ridge.has_open_neck for ridge in self._ridges):
                raise CannotVouch("the posterior runs into a funnel that does not fade")
        self._fits += 1
        self._begin(refitted(self.pool, self.stage.q, self._ridges, is_first, self.rng))

    def draws(self, count: int) -> Array:
        """Posterior points, from all the draws."""
        return self.pool.x[self.rng.permutation(resample(self.pool.log_weights, count, self.rng))]
