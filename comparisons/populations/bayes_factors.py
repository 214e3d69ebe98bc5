"""The Bayes factor of one effect: the population's evidence, over that of the same population without it.

Sliding a posterior draw along the effect's regression line until the effect is zero gives nearly a draw of the reduced
posterior. Tempering from the one posterior to the other covers what is left. But without a strong effect the
population is quite another, with a wider spread. And the effect of a model that may have no followers is far from
normal. In both cases the reduced population is fitted afresh.
"""

from dataclasses import replace

import numpy as np

from bayesmodels.comparisons.populations.draws import Posterior
from bayesmodels.comparisons.populations.family import Row
from bayesmodels.comparisons.populations.hierarchy import EFFECT_SD
from bayesmodels.comparisons.populations.inference import Inference
from bayesmodels.comparisons.populations.normal import NormalFamily
from bayesmodels.samplers.base import Array, Terms, TermsAndGradient
from bayesmodels.samplers.base.progress import progress
from bayesmodels.samplers.integration.effects.plate import noise
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.integration.tempering import temper
from bayesmodels.samplers.weights import effective_size, log_mean_exp, normalised, pooled

ISLANDS, EACH = 8, 48
NEAR_ENOUGH = 0.1  # the effective share of the draws that sliding them must leave
MAX_SHARPNESS = 1.5  # a Student t with five degrees of freedom has 1.25
DRAWS = 512  # of a population that is fitted only for its evidence


class TowardsNoEffect:
    """A ``Target``. At its end the effect's coordinate is only a spare normal variable, which integrates to 1."""

    def __init__(self, posterior: Integrand, draws: Array, column: int):
        self.size, self._posterior, self._draws, self._column = posterior.size, posterior, draws, column
        self._mean, self._sd = draws[:, column].mean(), draws[:, column].std()
        self._line = (draws[:, column] - self._mean) @ draws / len(draws) / self._sd**2

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return self._draws[rng.choice(len(self._draws), count, replace=count > len(self._draws))]

    def to_model(self, points: Array) -> Array:
        return points - np.outer(points[:, self._column], self._line)

    def sharpness(self) -> float:
        """The posterior's information along the line, times its variance. It is 1 for a normal, and otherwise more."""
        slopes = self._posterior.gradient(self._draws, 1.0).gradient @ self._line
        return float(np.mean(slopes**2) * self._sd**2)

    def _spare(self, points: Array) -> tuple[Array, Array]:
        """The spare variable's log density, less that of the effect's prior at zero; and its slope."""
        z = (points[:, self._column] - self._mean) / self._sd
        return np.log(EFFECT_SD / self._sd) - z * z / 2, -z / self._sd

    def terms(self, points: Array) -> Terms:
        here, there = (self._posterior.terms(x).log_joint for x in (points, self.to_model(points)))
        return Terms(here, np.fmax(there + self._spare(points)[0] - here, -np.inf))

    def gradient(self, points: Array, beta: float) -> TermsAndGradient:
        here, there = (self._posterior.gradient(x, 1.0) for x in (points, self.to_model(points)))
        (log_spare, slope), pulled = self._spare(points), there.gradient
        pulled[:, self._column] += slope - pulled @ self._line
        log_ratio = np.fmax(there.log_joint + log_spare - here.log_joint, -np.inf)
        return TermsAndGradient(here.log_joint, log_ratio, beta * pulled + (1 - beta) * here.gradient)

    def steering(self, points: Array, beta: float) -> Array:
        return self.gradient(points, beta).gradient


def log_bayes_factors(
    inference: Inference, full: Posterior, tolerance: float
) -> tuple[dict[Row, tuple[float, float]], tuple[str, ...]]:
    """In favour of each effect, with its error; and any doubts."""
    family, factors, doubts = inference.family, dict[Row, tuple[float, float]](), list[str]()
    with progress("Bayes factors", len(family.effects), inference.cohort.setting.progressbar) as advance:
        for row, column in family.effects.items():
            if found := _by_sliding(inference, full, column):
                factors[row] = found
            else:
                assert isinstance(family, NormalFamily)
                without = NormalFamily(replace(family.hierarchy, without=row), family.design)
                reduced = Inference(without, inference.cohort, inference).solve(tolerance, DRAWS)
                factors[row] = full.log_z - reduced.log_z, float(np.hypot(full.mcse, reduced.mcse))
                doubts += [f"In the Bayes factor of {row[1]} on {row[2]}: {each}" for each in reduced.doubts]
            advance()
    return factors, tuple(doubts)


def _by_sliding(inference: Inference, full: Posterior, column: int) -> tuple[float, float] | None:
    """Both ends are corrected for the sketches. None if they are too far apart."""
    path = TowardsNoEffect(inference.sketched, full.points, column)
    if not effective_size(path.terms(full.points).log_likelihood) > NEAR_ENOUGH * len(full.points):
        return None
    if not path.sharpness() < MAX_SHARPNESS:
        return None
    run = temper(path, ISLANDS, EACH, inference.rng)
    log_weights, weighed = inference.weigh(path.to_model(run.points))
    if not effective_size(log_weights) > NEAR_ENOUGH * len(log_weights):
        return None
    reduced, error = pooled(run.log_z + log_mean_exp(log_weights.reshape(ISLANDS, -1)))
    whole, own_error = pooled(log_mean_exp(full.log_weights.reshape(ISLANDS, -1)))
    # Both rest on the same draws of the subjects, so most of that noise cancels.
    change = weighed.copies(normalised(log_weights)).sum(0) - full.weighed.copies(full.weights).sum(0)
    return whole - reduced, float(np.sqrt(error**2 + own_error**2 + noise(change).sum()))
