"""What the method needs of a kind of population.

A population has *components*, of which each subject follows one: rival models, or subgroups of one model. Its own
parameters, such as means and spreads, are the *hyperparameters*. Arrays are by component, subject and then point.
"""

from collections.abc import Callable, Hashable
from typing import Protocol

import numpy as np

from bayesmodels.comparisons.populations.cohort import Cohort
from bayesmodels.samplers.base import Array, Terms, TermsAndGradient
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.integration.budget import Budget
from bayesmodels.samplers.integration.effects.covering import Reference
from bayesmodels.samplers.integration.effects.plate import BLOCK, Averages, Draws, noise
from bayesmodels.samplers.integration.effects.sketch import Sketch
from bayesmodels.samplers.integration.integrand import Integrand

type Row = tuple[Hashable, str, str]  # of the table: a model, a term and a parameter
type Plates = list[list[Draws]]
type References = list[list[Reference]]
"""Both are by model and subject."""

AT_ONCE = 2**21  # subjects times points times the family's work


class Family(Protocol):
    density: Density
    """The prior of the hyperparameters. Any likelihood that it has is a further factor of their posterior."""
    names: tuple[str, ...]
    """The hyperparameters, if the density has other variables too."""
    models: list[int]
    """Each component's."""
    effects: dict[Row, int]
    """The coordinates that get a Bayes factor."""
    is_normal: bool
    work: float
    """Operations for each kernel of a sketch."""

    def references(self, points: Array, rng: np.random.Generator) -> References:
        """Distributions as wide as these populations together."""

    def on_sketches(self, points: Array, sketches: list[Sketch]) -> tuple[Array, Callable[[Array], Array]]:
        """Each component's log frequency plus log integral, and the gradient of a weighted sum of them."""

    def log_frequencies(self, points: Array) -> Array: ...

    def averages(
        self, points: Array, plates: Plates, references: References, shares: Array, cohort: Cohort
    ) -> list[Averages]:
        """The true integrals, for each component. The sketches' ``shares`` say which of them matter."""

    def quantities(self, points: Array) -> dict[Row, Array]:
        """What the table shows."""


class Weighed:
    """The subjects' true likelihood at some hyperparameters."""

    def __init__(self, log_frequencies: Array, averages: list[Averages]):
        self.averages = averages
        self.log_integrals = np.array([each.log_integrals for each in averages])
        self.log_likelihoods, self.attributions = mixed(self.log_integrals + log_frequencies[:, None])

    def copies(self, weights: Array) -> Array:
        """By component and subject: what each copy of the draws makes of the evidence, for weighted points."""
        pairs = zip(self.attributions, self.averages, strict=True)
        return np.array([np.einsum("sn,snk->sk", (weights * shares).astype("f"), x.copies) for shares, x in pairs])

    def variance(self, weights: Array) -> float:
        return float(noise(self.copies(weights).sum(0)).sum())


def mixed(log_terms: Array) -> tuple[Array, Array]:
    """Each subject's log likelihood, and the components' shares in it."""
    if len(log_terms) == 1:
        return log_terms[0], np.ones_like(log_terms)
    top = log_terms.max(0)
    totals = (terms := np.exp(log_terms - top)).sum(0)
    return top + np.log(totals), terms / totals


class Sketched(Integrand):
    """The hyperparameters' posterior, with sketches in place of the subjects' likelihoods."""

    def __init__(self, family: Family, sketches: list[Sketch], budget: Budget):
        given = family.density.initial_point if family.names else None
        super().__init__(family.density, budget, family.names, given)
        self.family, self.sketches = family, sketches

    @property
    def work(self) -> float:
        return super().work + self.family.work * sum(self.sketches[k].log_masses.size for k in self.family.models)

    @property
    def gradient_price(self) -> float:
        return 1.5

    def _in_parts(self, points: Array) -> list[Array]:
        subjects, kernels = self.sketches[0].log_masses.shape
        step = max(int(min(AT_ONCE / self.family.work / subjects, BLOCK / kernels)), 1)
        return [points[first : first + step] for first in range(0, len(points), step)]

    def log_likelihood(self, points: Array) -> tuple[Array, Array]:
        """And the components' shares in each subject's."""
        parts = [self.family.on_sketches(part, self.sketches)[0] for part in self._in_parts(points)]
        log_likelihoods, shares = mixed(np.concatenate(parts, axis=2))
        return np.fmax(log_likelihoods.sum(0), -np.inf), shares

    def terms(self, points: Array) -> Terms:
        log_prior, further = super().terms(points)
        return Terms(log_prior, further + self.log_likelihood(points)[0])

    def gradient(self, points: Array, beta: float) -> TermsAndGradient:
        log_prior, further, gradient = super().gradient(points, beta)
        totals, slopes = [], []
        for part in self._in_parts(points):
            log_terms, pullback = self.family.on_sketches(part, self.sketches)
            log_likelihoods, shares = mixed(log_terms)
            totals.append(log_likelihoods.sum(0))
            slopes.append(pullback(shares))
        total = np.fmax(np.concatenate(totals), -np.inf)
        return TermsAndGradient(log_prior, further + total, gradient + beta * np.vstack(slopes))
