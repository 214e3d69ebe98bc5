"""One subject's true likelihood, and their posterior when the group's prior takes the place of their own.

The posterior's moments come from importance draws, which are weighted anew as the group's prior moves. The group learns
from how those moments differ from its prior's, which can be by less than the draws' noise. So a quadratic stands in for
the log likelihood, and the draws only correct it: they misjudge its known moments much as they do the true ones.
"""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesmodels.comparisons.peb.priors import FirstPrior
from bayesmodels.comparisons.peb.quadratic import Quadratic, expanded
from bayesmodels.comparisons.studies.fits import Fitted
from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.integration.effects.covering import Reference, defended, proposal
from bayesmodels.samplers.integration.effects.plate import COPIES, MIN_EFFECTIVE, Draws, even_draws
from bayesmodels.samplers.integration.importance.mixture import Bell, Mixture, Part, Sample
from bayesmodels.samplers.numerics.sobol import power_of_two
from bayesmodels.samplers.results import Gaussian
from bayesmodels.samplers.weights import effective_size, log_mean_exp, normalised

DRAWS_PER_PARAMETER, MIN_DRAWS, MAX_DRAWS = 512, 1024, 16_384
SMOOTH_PER_PARAMETER, MIN_SMOOTH = 16, 256  # where gradients give the quadratic, which leaves little to correct
MAX_REDRAWS = 4  # from proposals that are fitted to the last draws
GROWTH = 4  # the factor by which too few draws are multiplied
EFFECTIVE_SHARE = 1 / 8  # of the first draws, which they must be worth
FITTED_PER_ENTRY = 4  # draws for each entry of a covariance, from which a better proposal can be fitted
LEAST_PER_PARAMETER = 2  # draws for each parameter; with fewer, a covariance may be singular
OTHERS_WIDTH = 3  # posterior SDs: the reference's width in the parameters that keep their own prior


class Tilted(NamedTuple):
    """A subject's posterior of the modelled parameters, under a prior from the group."""

    mean: Array
    covariance: Array
    errors: Array
    """Rows whose outer products sum to the mean's Monte Carlo covariance."""


class Subject:
    """The quadratic and the draws, over all of a subject's parameters. Both follow the posterior as it moves.

    If ``is_smooth``, gradients place the quadratic. Otherwise the draws do. A ``cavity`` is the group's prior of the
    modelled parameters, and a ``reference`` is that prior extended to all of them.
    """

    def __init__(self, name: Hashable, fit: Fitted, prior: FirstPrior, is_smooth: bool):
        self.name, self.evidence, self.prior, self.is_smooth = name, fit.evidence, prior, is_smooth
        self.posterior = fit.posterior.marginal(prior.density.labels)
        self.first = self.reference(prior.reference)
        self.quadratic = Quadratic.between(self.first, _normal(self.posterior))
        each, least = (SMOOTH_PER_PARAMETER, MIN_SMOOTH) if is_smooth else (DRAWS_PER_PARAMETER, MIN_DRAWS)
        self.count = min(max(power_of_two(each * prior.density.size), least), MAX_DRAWS)
        self.first_count, self.enough, self.first_worth = self.count, EFFECTIVE_SHARE * self.count, 0.0
        self.draws, self.log_proposal = Draws(np.empty((0, prior.density.size)), np.empty(0)), np.empty(0)

    @property
    def has_draws(self) -> bool:
        return len(self.draws.values) > 0

    def reference(self, cavity: Gaussian) -> Reference:
        """The cavity, beside a Gaussian of the other parameters that ``_log_likelihood`` divides out again."""
        mean, covariance = self.posterior.mean.copy(), np.diag((OTHERS_WIDTH * self.posterior.sd) ** 2)
        where = self.prior.where
        mean[where], covariance[np.ix_(where, where)] = cavity.mean, cavity.covariance
        return Reference(mean, np.linalg.cholesky(covariance))

    def approximate(self, cavity: Gaussian) -> Tilted:
        """The quadratic's posterior."""
        where, (mean, cholesky, _) = self.prior.where, self.quadratic.times(self.reference(cavity))
        return Tilted(mean[where], cholesky[where] @ cholesky[where].T, np.zeros((COPIES, len(where))))

    def expand(self, cavity: Gaussian) -> Tilted:
        """The same, once gradients have placed the quadratic for this cavity."""
        reference = self.reference(cavity)
        log_posterior = partial(self._log_posterior, Quadratic.between(self.first, reference))
        self.quadratic = expanded(self.quadratic, reference, log_posterior)
        return self.approximate(cavity)

    def tilted(self, cavity: Gaussian, rng: np.random.Generator) -> Tilted:
        """The true posterior. The draws are weighted anew, and replaced only once they are worth too little."""
        if len(self.draws.values) != self.count or self.worth(cavity) <= min(self.first_worth / 2, self.enough):
            if self.is_smooth and self.has_draws:
                self.expand(cavity)
            self._draw(self.reference(cavity), rng)
            self.first_worth = self.worth(cavity)
        if self.is_thin(cavity):  # their correction would be mostly noise. The result says so
            return self.expand(cavity) if self.is_smooth else self.approximate(cavity)
        mean, covariance, _ = self.approximate(cavity)
        cholesky = np.linalg.cholesky(covariance)
        z = Bell(mean, cholesky).standardised(self.draws.values[:, self.prior.where]).T
        shift, spread, errors = corrections(z, *map(normalised, self._log_weights(cavity)))
        return Tilted(mean + cholesky @ shift, cholesky @ spread @ cholesky.T, errors @ cholesky.T)

    def worth(self, cavity: Gaussian) -> float:
        """How many independent draws they are as good as."""
        return min(map(effective_size, self._log_weights(cavity)))

    def is_thin(self, cavity: Gaussian) -> bool:
        return self.worth(cavity) < max(MIN_EFFECTIVE, len(self.prior.where))

    def ask_for_more(self) -> None:
        self.count = min(GROWTH * self.count, MAX_DRAWS)

    def log_integral(self, cavity: Gaussian) -> tuple[float, float]:
        """Of the likelihood under the cavity, with its standard error."""
        true, control = self._log_weights(cavity)
        copies = (normalised(true) - normalised(control)).reshape(COPIES, -1).sum(1)
        return float(log_mean_exp(true) - log_mean_exp(control)), float(copies.std(ddof=1) * np.sqrt(COPIES))

    def own_log_integral(self) -> float:
        """Under the subject's own prior."""
        return float(log_mean_exp(np.fmax(self.draws.log_ratios + self._log_divisor(self.draws.values), -np.inf)))

    def _log_weights(self, cavity: Gaussian) -> tuple[Array, Array]:
        """The draws', for the true posterior and for the quadratic's."""
        reference = self.reference(cavity)
        control = self.quadratic.times(reference).log_density(self.draws.values) - self.log_proposal
        return reference.log_weights(self.draws), control

    def _log_likelihood(self, x: Array) -> Array:
        """Of the modelled parameters, so that it holds the others' prior."""
        with np.errstate(invalid="ignore"):  # where the prior underflows
            values = self.prior.density.log_joint(x) - self._log_divisor(x)
        return np.where(np.isfinite(values), values, -np.inf)

    def _log_divisor(self, x: Array) -> Array:
        others = self.first.log_density(x) - _normal(self.prior.reference).log_density(x[:, self.prior.where])
        return self.prior.log_density(x) + others

    def _log_posterior(self, swap: Quadratic, x: Array) -> tuple[Array, Array]:
        """``swap`` is the log of the new prior over the old. If the old is not Gaussian, the draws make up for that."""
        found, (heights, slopes) = self.prior.density.gradient(x), swap.at(x)
        heights, slopes = heights + found.log_prior + found.log_likelihood, slopes + found.gradient
        return np.where(np.isfinite(heights) & np.isfinite(slopes).all(1), heights, -np.inf), slopes

    def _draw(self, reference: Reference, rng: np.random.Generator) -> None:
        """Draw from the quadratic's posterior. If that fails, fit a proposal to the draws, or else make more."""
        bell = self.quadratic.times(reference).bell
        attempts = [self._attempt(first := defended(Part.of(bell), bell, reference.bell), reference, rng)]
        can_fit = self.count >= FITTED_PER_ENTRY * bell.cholesky.size
        while can_fit and attempts[-1].worth < self.enough and len(attempts) <= MAX_REDRAWS:
            attempts.append(self._attempt(proposal(attempts[-1].draws, reference, rng), reference, rng))
        if not can_fit and attempts[0].worth < self.enough and self.count == self.first_count:
            self.ask_for_more()
            attempts = [self._attempt(first, reference, rng)]
        worth, self.draws, self.log_proposal = best = max(attempts, key=lambda attempt: attempt.worth)
        if can_fit and worth >= MIN_EFFECTIVE and (best is not attempts[0] or not self.is_smooth):
            bell = Bell.fit(*Sample.of(self.draws.values, reference.log_weights(self.draws), rng))
            self.quadratic = Quadratic.between(reference, Reference(bell.centre, bell.cholesky))

    def _attempt(self, q: Mixture, reference: Reference, rng: np.random.Generator) -> "_Attempt":
        values, log_q = even_draws(q, self.count, rng)
        draws = Draws(values, self._log_likelihood(values) - log_q)
        if not np.isfinite(draws.log_ratios).sum() > LEAST_PER_PARAMETER * values.shape[1]:
            raise ModelError(
                f"PEB cannot cover subject {self.name}, whose model has no likelihood at the values of the others. "
                "Leave the subject out, or write the hierarchical model in PyMC."
            )
        return _Attempt(effective_size(reference.log_weights(draws)), draws, log_q)


class _Attempt(NamedTuple):
    worth: float
    draws: Draws
    log_proposal: Array


def _normal(gaussian: Gaussian) -> Reference:
    return Reference(gaussian.mean, np.linalg.cholesky(gaussian.covariance))


def corrections(z: Array, weights: Array, control: Array) -> tuple[Array, Array, Array]:
    """The mean, covariance and mean's errors of weighted draws, which the ``control`` weights make standard normal."""

    def moments(w: Array) -> tuple[Array, Array, Array, Array]:
        """The mean and covariance, and what each copy of the draws adds to their errors."""
        offsets = (z - w @ z).reshape(COPIES, -1, z.shape[1])
        weighted = offsets * w.reshape(COPIES, -1, 1)
        scatters = weighted.mT @ offsets
        shares = w.reshape(COPIES, -1).sum(1)[:, None, None]
        return w @ z, scatters.sum(0), weighted.sum(1), scatters - shares * scatters.sum(0)

    (mean, covariance, *true_errors), (seen_mean, seen, *seen_errors) = moments(weights), moments(control)
    pairs = zip(true_errors, seen_errors, strict=True)
    errors, scatter_errors = ((a - b) * np.sqrt(COPIES / (COPIES - 1)) for a, b in pairs)
    variances, axes = np.linalg.eigh(seen)
    undo, identity = axes / np.sqrt(variances) @ axes.T, np.eye(z.shape[1])
    change = undo @ covariance @ undo - identity
    # With dozens of parameters most of that change is noise, so only the share that is not is kept (James and Stein).
    noise = (scatter_errors**2).sum()
    return mean - seen_mean, identity + change * (1 - noise / max((change**2).sum(), noise, 1e-300)), errors
