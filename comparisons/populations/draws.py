"""Weighted draws of a population's hyperparameters, and the errors of their means.

Under any smooth density, the gradient g of its log averages to zero, and so does 1 + x g. Such *controls* show how the
draws happen to be off, and a regression on them takes that out of the weights (Mira, Solgi and Imparato, 2013). For a
normal posterior it leaves next to no error in a mean or a variance.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesmodels.comparisons.populations.family import Weighed
from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration.bridge import GROUPS
from bayesmodels.samplers.integration.effects.plate import noise
from bayesmodels.samplers.weights import normalised

DRAWS_PER_CONTROL = 10  # with fewer, the regression adds more noise than it removes


def controls_at(points: Array, gradients: Array) -> Array:
    both = np.hstack([gradients * points.std(0), 1 + (points - points.mean(0)) * gradients])
    return both[:, : len(points) // DRAWS_PER_CONTROL]


@dataclass(frozen=True, kw_only=True)
class Posterior:
    """The draws are those of the sketches' posterior, chain by chain."""

    points: Array
    controls: Array
    log_weights: Array
    """From that posterior to the true one."""
    weighed: Weighed
    log_z: float
    mcse: float
    doubts: tuple[str, ...] = ()

    @cached_property
    def weights(self) -> Array:
        balance = np.maximum(self._residuals(np.ones(len(self.points))), np.finfo(float).eps)
        return normalised(self.log_weights + np.log(balance))

    def _residuals(self, values: Array) -> Array:
        return values - self.controls @ np.linalg.lstsq(self.controls, values)[0]

    def mcse_of(self, values: Array) -> Array:
        """Of the weighted mean of each column: from the spread of groups of chains, and of the subjects' copies."""
        offsets = values - self.weights @ values
        terms = self._residuals(normalised(self.log_weights)[:, None] * offsets)
        of_chains = terms.reshape(GROUPS, -1, values.shape[1]).sum(1).var(0, ddof=1) * GROUPS
        of_subjects = [noise(self.weighed.copies(self.weights * each).sum(0)).sum() for each in offsets.T]
        return np.sqrt(of_chains / (1 - self.controls.shape[1] / len(values)) ** 2 + of_subjects)
