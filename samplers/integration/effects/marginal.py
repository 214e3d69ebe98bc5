"""The density of a model's hyperparameters, with its effects integrated out.

Where the effects are Gaussian, Laplace's approximation is exact. Elsewhere it is biased, so it serves only as a
proposal, and importance weights make the integral unbiased. Each independent group is averaged by itself: the noise
then adds up over the groups, where one joint weight would multiply it.
"""

from collections import deque

import numpy as np
from scipy import special

from bayesmodels.samplers.base import Array, Terms
from bayesmodels.samplers.integration import search
from bayesmodels.samplers.integration.budget import SECONDS_PER_OPERATION
from bayesmodels.samplers.integration.effects.conditional import Conditional, Peaks
from bayesmodels.samplers.integration.importance.mixture import HEAVIEST
from bayesmodels.samplers.integration.importance.sampler import CannotVouch
from bayesmodels.samplers.integration.integrand import COSTLY, GRADIENT, Integrand
from bayesmodels.samplers.numerics.gaussians import heavy_draws, heavy_log_density
from bayesmodels.samplers.numerics.sobol import power_of_two, shifted_copies
from bayesmodels.samplers.recognition.effects import Effects
from bayesmodels.samplers.starts import near_initial_point
from bayesmodels.samplers.weights import log_mean_exp, normalised

SMOOTH_GAIN, PROPOSAL_GAIN = 1e-10, 1e-2  # nats left unclimbed, for a value that is differenced and for a proposal
ROUNDING = 1e-3  # nats by which a Gaussian's weight may differ from Laplace's value
MAX_NUMBERS = 2**20  # in the points evaluated at once
SAMPLING_WORK = 60  # operations for each effect of each draw
TAIL_COST = 0.1  # roughly the variance that heavy tails may add to a group's log weight
TRIAL_DRAWS = 16
NOISE, MAX_NOISE = 0.15, 1.5  # the variance of the log integral at one value of the hyperparameters
MIN_VALUES = 512  # of the hyperparameters, for which the budget must suffice
MAX_VARIANCE = 20  # of one group's weights. Above it, the draws that would show their true variance are too rare
STEADY_BIAS = 0.5  # nats by which Laplace's error for a field may vary
PROBING_DRAWS = 256
HOPELESS_VARIANCE = 1e4  # at one value of the hyperparameters, as judged from its few draws
MAX_KEPT = 2**25  # numbers, in the effects that are kept for the posterior's draws
RECENT = 32
RESTARTS = 6
SEARCHING_WORK = 2e8  # operations
SAME_PEAK = 0.1  # the squared distance between two climbs' ends, in widths
OUT_OF_REACH = 5000  # a weight that too few draws will have


class Marginal:
    """An ``Integrable``. Its ``terms`` are Laplace's until ``calibrate`` has chosen how many draws to weight."""

    def __init__(self, integrand: Integrand, effects: Effects, rng: np.random.Generator):
        self.integrand, self.effects, self.budget, self._rng = integrand, effects, integrand.budget, rng
        self.conditional = Conditional(integrand, effects)
        self.hyperparameters = np.setdiff1d(np.arange(integrand.size), effects.columns)
        self.size, self.draws = len(self.hyperparameters), int(effects.is_gaussian)
        self._best, self.start = -np.inf, np.median(near_initial_point(integrand.density, 9, rng), axis=0)
        self._recent = deque[Array](maxlen=RECENT)
        self.noise, self.is_noisy = 0.0, False
        """Whether the weights vary too much for their spread to be an error bar."""
        self._drawn: dict[bytes, Array] = {}
        sizes = np.bincount(effects.groups)
        self._heaviness = np.minimum((TAIL_COST / sizes) ** 0.25, HEAVIEST)[effects.groups, None, None]
        self._places = np.arange(len(effects.groups)) - (sizes.cumsum() - sizes)[effects.groups]
        self._shift, self._scale = np.zeros_like(self._heaviness), np.ones_like(self._heaviness)

    @property
    def _climbing_work(self) -> float:
        envelope = self.effects.envelope
        step = ((envelope.colours.max() + 2) * GRADIENT + 1) * self.integrand.work + envelope.work
        return step * (1 if self.effects.is_gaussian else 4)

    @property
    def _drawing_work(self) -> float:
        return self.integrand.work + SAMPLING_WORK * len(self._places) + self.effects.envelope.length

    @property
    def work(self) -> float:
        return self._climbing_work + self.draws * self._drawing_work

    @property
    def is_costly(self) -> bool:
        return self.work > COSTLY

    @property
    def can_be_bridged(self) -> bool:
        return self.integrand.can_be_bridged

    def starts(self, count: int, rng: np.random.Generator) -> Array:
        return self.integrand.starts(count, rng)[:, self.hyperparameters]

    def possible_points(self, count: int, rng: np.random.Generator) -> Array:
        raise CannotVouch("under most of the hyperparameters, the effects have no peak")

    def prior_draws(self, count: int, rng: np.random.Generator) -> None:
        """The hyperparameters' prior may rest on the effects, and so have no density of its own."""

    def _peaks(self, values: Array, gain: float, is_rough: bool = False) -> Peaks:
        """Each climb starts from the nearest of the highest peak and some recent ones."""
        known = np.array([self.start, *self._recent])
        starts = known[((values[:, None] - known[:, self.hyperparameters]) ** 2).sum(2).argmin(1)]
        starts[:, self.hyperparameters] = values
        peaks = self.conditional.climb(starts, gain, self._best if is_rough else None)
        totals = np.fmax(peaks.log_masses.sum(1), -np.inf)
        self._recent.extend(peaks.points[np.isfinite(totals)][-RECENT // 2 :])
        if totals.max() > self._best:
            self._best, self.start = totals.max(), peaks.points[totals.argmax()]
            self.conditional.widths = 1 / peaks.factors[totals.argmax(), self.effects.envelope.diagonal]
        return peaks

    def _in_parts(self, values: Array, draws: int) -> list[Array]:
        envelope = self.effects.envelope
        numbers = max(max(draws, envelope.colours.max() + 2) * self.integrand.size, envelope.length)
        return np.array_split(values, min(-(-len(values) * numbers // MAX_NUMBERS), len(values)))

    def heights(self, values: Array) -> Array:
        """Laplace's approximation, which is smooth."""
        parts = [self._peaks(part, SMOOTH_GAIN).log_masses.sum(1) for part in self._in_parts(values, 0)]
        return np.fmax(np.concatenate(parts), -np.inf)

    def terms(self, values: Array) -> Terms:
        """The whole is counted as likelihood. It is NaN where the effects have no peak that can be found."""
        if not self.draws:
            parts = [self._peaks(part, PROPOSAL_GAIN, True).log_masses.sum(1) for part in self._in_parts(values, 0)]
            return Terms(np.zeros(len(values)), np.concatenate(parts))
        return Terms(np.zeros(len(values)), np.concatenate([*map(self._integrals, self._in_parts(values, self.draws))]))

    def _integrals(self, values: Array, must_keep: bool = False) -> Array:
        peaks = self._peaks(values, PROPOSAL_GAIN, is_rough=True)
        points, log_weights = self._weighted(peaks, self._standard_draws(len(values), self.draws))
        totals, laplace = log_mean_exp(log_weights).sum(0), peaks.log_masses.sum(1)
        is_sound = np.abs(totals - laplace) < (ROUNDING if self.effects.is_gaussian else np.inf)
        if self.effects.terms is None and self.draws >= TRIAL_DRAWS:
            is_sound &= _lognormal_variance(log_weights[0]) < HOPELESS_VARIANCE
        # Each group's draw is picked by its weight, which completes a point of the posterior.
        picks = (normalised(log_weights[:-1]).cumsum(-1) > self._rng.random((*log_weights[:-1].shape[:2], 1))).argmax(
            -1
        )
        picked = np.take_along_axis(points[self.effects.columns], picks[self.effects.groups, :, None], -1)[..., 0]
        if must_keep or len(self._drawn) * len(picked) < MAX_KEPT:
            self._drawn.update(zip([row.tobytes() for row in values], picked.T, strict=True))
        return np.where(is_sound, totals, np.nan)

    def _standard_draws(self, rows: int, count: int) -> Array:
        """Draws by effect, row and number, in units of Laplace's approximation.

        They are Sobol points, shifted afresh for each group and row. Each has its mirror image, which cancels skew.
        """
        self.budget.charge(SAMPLING_WORK * len(self._places) * rows * count)
        if self.effects.is_gaussian:
            return self._rng.standard_normal((len(self._places), rows, count))
        z = heavy_draws(special.ndtri(shifted_copies(self._places, rows, count // 2, self._rng)), self._heaviness)
        return self._shift + self._scale * np.concatenate([z, -z], -1)

    def _log_density(self, z: Array) -> Array:
        """Of such draws, by group."""
        if self.effects.is_gaussian:
            return self.conditional.by_group(-(z * z + np.log(2 * np.pi)) / 2, 0)
        each = heavy_log_density((z - self._shift) / self._scale, self._heaviness) - np.log(self._scale)
        return self.conditional.by_group(each, 0)

    def _weighted(self, peaks: Peaks, z: Array) -> tuple[Array, Array]:
        """Whole points by coordinate, row and draw; and log weights by group, the last being the terms of none."""
        points = peaks.points.T[..., None].repeat(z.shape[-1], -1)
        points[self.effects.columns] += self.conditional.spread(peaks.factors, z)
        log_weights = self.conditional.log_joints(points.reshape(len(points), -1).T).reshape(-1, *z.shape[1:])
        log_weights[:-1] += self.conditional.log_volumes(peaks.factors).T[..., None] - self._log_density(z)
        return points, log_weights

    def complete(self, values: Array) -> Array:
        """Whole points for hyperparameters that ``terms`` has seen."""
        if len(forgotten := np.unique([row for row in values if row.tobytes() not in self._drawn], axis=0)):
            for part in self._in_parts(forgotten, self.draws):
                self._integrals(part, must_keep=True)
        points = np.empty((len(values), self.integrand.size))
        points[:, self.hyperparameters] = values
        points[:, self.effects.columns] = [self._drawn[row.tobytes()] for row in values]
        return points

    def rough_points(self, values: Array) -> Array:
        """Whole points, with the effects drawn from Laplace's approximation."""
        parts = [self._peaks(part, PROPOSAL_GAIN) for part in self._in_parts(values, 2)]
        points = [self._weighted(peaks, self._standard_draws(len(peaks.points), 2))[0] for peaks in parts]
        is_found = np.concatenate([np.isfinite(peaks.log_masses).all(1) for peaks in parts])
        return np.concatenate(points, 1)[:, is_found].reshape(self.integrand.size, -1).T

    def peaks_at(self, centre: Array) -> Peaks:
        """The effects' peaks at a typical value, from many starts. A group's mass is NaN where it repeats a peak."""
        first, columns = self._peaks(centre[None], SMOOTH_GAIN), self.effects.columns
        if not np.isfinite(first.log_masses).all():
            raise CannotVouch("the effects have no peak")

        def whole(effects: Array) -> Array:
            points = first.points.repeat(len(effects), 0)
            points[:, columns] = effects
            return points

        peak, scattered = first.points[0, columns], self.integrand.starts(64, self._rng)[:, columns]
        starts = [peak, 2 * np.median(scattered, axis=0) - peak, -peak, scattered[:RESTARTS]]
        if self.effects.terms is None and len(columns) <= search.MAX_PARAMETERS:
            draws = peak + self.conditional.spread(first.factors, self._standard_draws(1, 1024))[:, 0].T
            calls = SEARCHING_WORK / self.integrand.work
            starts.append(search.from_within(lambda x: self.integrand.terms(whole(x)), draws, calls, self._rng))
        peaks = self.conditional.climb(whole(np.vstack(starts)), SAME_PEAK**4)
        for row in range(1, len(peaks.points)):
            gaps = (peaks.points[:row] - peaks.points[row])[:, columns] / self.conditional.widths
            is_known = (self.conditional.by_group(gaps**2) < SAME_PEAK) & np.isfinite(peaks.log_masses[:row, :-1])
            peaks.log_masses[row, :-1][is_known.any(0)] = np.nan
        return peaks

    def calibrate(self, found: Peaks, typical: Array, tolerance: float) -> float:
        """Fit the proposal's shape round the first of these peaks, and choose how many draws to weight.

        Return the share of the posterior that they will not reach.
        """
        peak, groups = found.rows([0]), self.effects.groups
        affordable = self.budget.left / SECONDS_PER_OPERATION / self._drawing_work
        count = power_of_two(np.clip(affordable / 100, 128, min(4096, 8 * MAX_NUMBERS / self.integrand.size)))
        for _ in range(2):
            z = self._standard_draws(1, count)
            weights = 0.9 * normalised(self._weighted(peak, z)[1][:-1])[groups] + 0.1 / count
            self._shift = (weights * z).sum(-1, keepdims=True)
            if self.effects.terms is not None:  # in a large field, the noise of so many widths would add up
                self._scale = np.maximum((weights * (z - self._shift) ** 2).sum(-1, keepdims=True) ** 0.5, 0.9)
        trials = count // TRIAL_DRAWS
        log_weights = self._weighted(found.rows([0] * trials), self._standard_draws(trials, TRIAL_DRAWS))[1][:-1]
        variances = TRIAL_DRAWS * (trials * normalised(log_mean_exp(log_weights))).var(1, ddof=1)
        wanted = max(variances.sum() / NOISE, self._climbing_work / self._drawing_work, TRIAL_DRAWS)
        self.draws = power_of_two(max(min(2 * wanted, affordable / MIN_VALUES), 4))
        if self.effects.terms is None:
            variances = np.fmax(variances, _lognormal_variance(log_weights.ravel()))
            self._require_steady_bias(typical)
        self.noise = float(variances.sum() / self.draws)
        self.is_noisy = not (self.noise < MAX_NOISE and variances.max() < MAX_VARIANCE)
        is_slow = variances.sum() / affordable > (2 * tolerance) ** 2
        is_hopeless = np.isnan(self.noise) or (self.is_noisy and self.effects.terms is None)
        if is_hopeless or (self.can_be_bridged and (self.is_noisy or is_slow)):
            raise CannotVouch("the effects are too far from Gaussian")
        at_other_peaks = np.nansum(np.exp(found.log_masses[1:, :-1] - found.log_masses[0, :-1]))
        return float(at_other_peaks + (0 if self.effects.terms is None else self._out_of_reach(peak, count)))

    def _require_steady_bias(self, typical: Array) -> None:
        """Where Laplace's error changes over the posterior, the true mass may lie where no weight can mend it."""
        peaks = self._peaks(typical, PROPOSAL_GAIN)
        found = [
            self._weighted(peaks.rows([i]), self._standard_draws(1, PROBING_DRAWS))[1][0] for i in range(len(typical))
        ]
        biases = log_mean_exp(np.vstack(found)) - peaks.log_masses[:, 0]
        if not np.nanstd(biases) < STEADY_BIAS:
            raise CannotVouch("the effects are too far from Gaussian")

    def _out_of_reach(self, peak: Peaks, count: int) -> float:
        """Draws that range more widely show the mass where the usual ones would have a huge weight."""
        widening = 1 + 2 / np.bincount(self.effects.groups)[self.effects.groups, None, None] ** 0.5
        usual = self._standard_draws(1, count)
        z = self._shift + widening * (usual - self._shift)
        log_weights = self._weighted(peak, z)[1][:-1]
        own = (
            log_weights
            + self._log_density(z)
            - self._log_density(usual)
            + self.conditional.by_group(np.log(widening), 0)
        )
        return float((normalised(own) * (log_weights > log_mean_exp(own)[..., None] + np.log(OUT_OF_REACH))).sum())


def _lognormal_variance(log_weights: Array) -> Array:
    """A field's log weights are near normal, so their quantiles tell of the weights that are too rare to be seen."""
    middle, high = np.quantile(log_weights, special.ndtr([0, 1]), axis=-1)
    return np.expm1((high - middle) ** 2)
