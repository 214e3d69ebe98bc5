"""The Bayes factor of one effect: the population's evidence, over that of the same population without it.

Sliding a posterior draw along the effect's regression line until the effect is zero gives nearly a draw of the reduced
posterior. Tempering from the one posterior to the other covers what is left, usually in a single stage.
"""

import numpy as np

from bayesmodels.comparisons.populations.draws import Posterior
from bayesmodels.comparisons.populations.hierarchy import EFFECT_SD
from bayesmodels.comparisons.populations.inference import Inference
from bayesmodels.samplers.base import Array, Terms, TermsAndGradient
from bayesmodels.samplers.integration.effects.plate import noise
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.integration.tempering import temper
from bayesmodels.samplers.weights import log_mean_exp, normalised, pooled

ISLANDS, EACH = 8, 48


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


def log_bayes_factor(inference: Inference, full: Posterior, column: int) -> tuple[float, float]:
    """In favour of the effect at this coordinate, and its error. Both ends are corrected for the sketches."""
    path = TowardsNoEffect(inference.sketched, full.points, column)
    run = temper(path, ISLANDS, EACH, inference.rng)
    log_weights, weighed = inference.weigh(path.to_model(run.points))
    reduced, error = pooled(run.log_z + log_mean_exp(log_weights.reshape(ISLANDS, -1)))
    whole, own_error = pooled(log_mean_exp(full.log_weights.reshape(ISLANDS, -1)))
    # Both rest on the same draws of the subjects, so most of that noise cancels.
    change = weighed.copies(normalised(log_weights)).sum(0) - full.weighed.copies(full.weights).sum(0)
    return whole - reduced, float(np.sqrt(error**2 + own_error**2 + noise(change).sum()))
