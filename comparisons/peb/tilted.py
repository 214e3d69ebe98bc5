"""One subject's true posterior under a Gaussian prior of some parameters, by importance sampling."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from scipy import special, stats

from bayesmodels.comparisons.nested.gaussians import log_normal
from bayesmodels.comparisons.peb.priors import FirstPrior
from bayesmodels.samplers.base import Array
from bayesmodels.samplers.results import Gaussian
from bayesmodels.samplers.weights import effective_size, normalised

POINTS_PER_PARAMETER, MIN_POINTS, MAX_POINTS = 256, 1024, 16_384
SPARE_FREEDOM = 4  # the proposal's degrees of freedom beyond its dimensions: tails that cover a flat likelihood
EFFECTIVE_SHARE = 0.1  # of the points; with less, the moments are too noisy to be divided by the cavity
MAX_REDRAWS = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class Draws:
    """Points of all a subject's parameters, weighted for the prior ``cavity`` on the chosen ones."""

    prior: FirstPrior
    proposal: Gaussian
    points: Array
    log_proposal: Array
    log_likelihood: Array
    """Of the chosen parameters, so that it holds the others' prior."""
    cavity: Gaussian

    @cached_property
    def log_weights(self) -> Array:
        return self.log_likelihood + log_normal(self.points[:, self.prior.where], self.cavity) - self.log_proposal

    @cached_property
    def size(self) -> float:
        """How many independent draws they are worth."""
        return effective_size(self.log_weights)

    @property
    def is_thin(self) -> bool:
        return self.size < EFFECTIVE_SHARE * len(self.points)

    def tilted(self) -> Gaussian:
        """The chosen parameters' mean and covariance."""
        # The same points misjudge a Gaussian of these moments in nearly the same way, which shows their error.
        found = self.moments(self.log_weights)
        control = self.moments(log_normal(self.points, found) - self.log_proposal)
        found, control = found.take(self.prior.where), control.take(self.prior.where)
        covariance = found.covariance @ np.linalg.solve(control.covariance, found.covariance)
        return replace(found, mean=2 * found.mean - control.mean, covariance=covariance)

    def moments(self, log_weights: Array) -> Gaussian:
        weights = normalised(log_weights)
        mean = weights @ self.points
        offsets = self.points - mean
        return replace(self.proposal, mean=mean, covariance=offsets.T * weights @ offsets)


def draw(prior: FirstPrior, proposal: Gaussian, cavity: Gaussian) -> Draws:
    """Evaluate the subject's model at the points of a Student t like ``proposal``."""
    scores, log_density = _student_points(prior.density.size)
    cholesky = np.linalg.cholesky(proposal.covariance)
    points = proposal.mean + scores @ cholesky.T
    with np.errstate(invalid="ignore"):  # where the prior underflows
        log_likelihood = prior.density.log_joint(points) - prior.log_density(points)
    return Draws(
        prior=prior,
        proposal=proposal,
        points=points,
        log_proposal=log_density - np.log(cholesky.diagonal()).sum(),
        log_likelihood=np.where(np.isfinite(log_likelihood), log_likelihood, -np.inf),
        cavity=cavity,
    )


def redraw(draws: Draws, cavity: Gaussian) -> Draws:
    """The best draws for a new cavity that a few attempts give."""
    best = latest = replace(draws, cavity=cavity)
    proposal = _moved(draws, cavity) or _adapted(latest)
    for _ in range(MAX_REDRAWS):
        latest = draw(draws.prior, proposal, cavity)
        best = latest if latest.size > best.size else best
        if not best.is_thin:
            break
        proposal = _adapted(latest)
    return best


def _moved(draws: Draws, cavity: Gaussian) -> Gaussian | None:
    """The proposal under a new cavity if the likelihood is Gaussian, which has none of the weights' noise."""
    where, mean = draws.prior.where, draws.proposal.mean
    precision, shift = np.linalg.inv(draws.proposal.covariance), np.zeros(len(mean))
    for sign, prior in ((1, cavity), (-1, draws.cavity)):
        own = sign * np.linalg.inv(prior.covariance)
        precision[np.ix_(where, where)] += own
        shift[where] += own @ (prior.mean - mean[where])
    try:
        whitening = np.linalg.inv(np.linalg.cholesky(precision))
    except np.linalg.LinAlgError:  # the likelihood curves upwards
        return None
    return replace(draws.proposal, mean=mean + whitening.T @ whitening @ shift, covariance=whitening.T @ whitening)


def _adapted(draws: Draws) -> Gaussian:
    """The weighted moments. The old covariance counts as a draw for each of its entries, to temper their noise."""
    found, entries = draws.moments(draws.log_weights), draws.proposal.covariance.size
    share = entries / (entries + draws.size)
    return replace(found, covariance=(1 - share) * found.covariance + share * draws.proposal.covariance)


@lru_cache(4)
def _student_points(size: int) -> tuple[Array, Array]:
    """Evenly spread points of a standard Student t, and its log density. They are fixed, so PEB needs no seed."""
    count = np.clip(POINTS_PER_PARAMETER * size, MIN_POINTS, MAX_POINTS)
    freedom = size + SPARE_FREEDOM
    cube = stats.qmc.Sobol(size + 1, bits=52, rng=0).random_base2(int(np.ceil(np.log2(count))))
    scores = special.ndtri(cube[:, 1:]) / np.sqrt(special.chdtri(freedom, cube[:, :1]) / freedom)
    return scores, stats.multivariate_t(np.zeros(size), df=freedom).logpdf(scores)
