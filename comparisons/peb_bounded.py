"""Subjects' likelihoods of parameters whose prior is not Gaussian, such as rates and scales.

A Gaussian posterior divided by such a prior is no Gaussian, and a likelihood of a bounded parameter is often flat
on one side. So each subject's model is evaluated again, and expectation propagation (Minka, 2001) finds the
Gaussian *site* that best stands for its likelihood in this group:

1. The *cavity* is what the other subjects predict of this one's parameters.
2. The *tilted* distribution is the cavity times the true likelihood. Importance sampling gives its moments.
3. The site is the Gaussian with those moments, divided by the cavity.

A site times the *reference* prior, a Gaussian as wide as the user's, is then a fit like any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pandas as pd
from scipy import special, stats

from bayesmodels.comparisons import peb_fit
from bayesmodels.comparisons.beliefs import Beliefs, log_normal, part
from bayesmodels.comparisons.fits import Fitted
from bayesmodels.comparisons.peb_priors import FirstPrior
from bayesmodels.samplers.fit import one_thread
from bayesmodels.samplers.normalisation import prior_mass
from bayesmodels.samplers.results import Array, Evidence, Gaussian
from bayesmodels.samplers.weights import effective_size, log_mean_exp, normalised

POINTS_PER_PARAMETER, FEWEST_POINTS, MOST_POINTS = 256, 1024, 16_384
SPARE_FREEDOM = 4  # the proposal's degrees of freedom beyond its dimensions: tails that cover a flat likelihood
MOST_REDRAWS = 4  # for one cavity
EFFECTIVE_SHARE = 0.1  # of the points; with less, the moments are too noisy to be divided by the cavity
LEAST_INFORMATION = 1e-3  # of the reference prior's precision. A likelihood that curves upwards gets this
DAMPING = 0.7  # the share of each update that is taken, which stops the sites from swinging
MOST_ROUNDS = 50
SETTLED = 0.01  # the largest move, in posterior SDs, of an effect that has converged
DISAGREEMENT = 0.5  # nats between the fit's evidence and the draws', beyond the fit's own error


@dataclass(frozen=True)
class Site:
    """The log likelihood ``shift x - x precision x / 2``, where ``x`` is measured from the reference's mean."""

    precision: Array
    shift: Array


class Subject:
    """One subject's true likelihood, at points that follow the tilted distribution as it moves."""

    def __init__(self, fit: Fitted, prior: FirstPrior):
        self.prior = prior
        self.density = density = prior.density
        self.log_mass = prior_mass(density, np.random.default_rng(0))[0]
        self.doubts: tuple[str, ...] = ()
        self._draw(part(fit.posterior, [fit.posterior.labels.index(label) for label in density.labels]))
        own = fit.evidence
        if own is not None and own.kind in ("exact", "estimate"):
            found = log_mean_exp(self.log_weights + prior.log_density(self.points)) - self.log_mass
            if not abs(found - own.log_z) < DISAGREEMENT + 4 * own.mcse:
                self.doubts = (
                    f"Its model now gives a log evidence of {found:.2f}, and gave {own.log_z:.2f}: either it has "
                    "changed since the fit, or its posterior is far from Gaussian.",
                )

    def _draw(self, proposal: Gaussian) -> None:
        scores, log_density = _student_points(self.density.size)
        root = np.linalg.cholesky(proposal.covariance)
        self.proposal, self.points = proposal, proposal.mean + scores @ root.T
        self.log_proposal = log_density - np.log(root.diagonal()).sum()
        log_joint = self.density.log_joint(self.points)
        with np.errstate(invalid="ignore"):  # where the prior underflows
            log_likelihood = log_joint - self.prior.log_density(self.points)
        self.log_weights = np.where(np.isfinite(log_likelihood), log_likelihood, -np.inf) - self.log_proposal
        self.drawn_size = np.inf  # the effective size when these points were new

    def site(self, cavity: Gaussian) -> Site:
        """The site that takes the cavity to the tilted mean, and to its covariance as far as that is narrower."""
        self.cavity = cavity
        tilted, reference = self._tilt(cavity), self.prior.reference
        root, before = np.linalg.cholesky(reference.covariance), np.linalg.inv(cavity.covariance)
        information, axes = np.linalg.eigh(root.T @ (np.linalg.inv(tilted.covariance) - before) @ root)
        axes = np.linalg.solve(root.T, axes)
        precision = axes * np.maximum(information, LEAST_INFORMATION) @ axes.T
        return Site(precision, precision @ (tilted.mean - reference.mean) + before @ (tilted.mean - cavity.mean))

    def _tilt(self, cavity: Gaussian) -> Gaussian:
        """The chosen parameters' moments under the ``cavity`` as their prior. It also sets ``log_z`` and ``size``."""
        where = self.prior.where
        for attempt in range(MOST_REDRAWS + 1):
            log_weights = self.log_weights + log_normal(self.points[:, where], cavity)
            self.size = effective_size(log_weights)
            if attempt:
                self.drawn_size = self.size
            is_enough = self.size > min(len(self.points), self.drawn_size) / 2
            if attempt == MOST_REDRAWS or (is_enough and not (attempt and self.is_thin)):
                break
            self._draw(self._next_proposal(log_weights))
        self.log_z = float(log_mean_exp(log_weights)) - self.log_mass
        if self.is_thin:
            return part(self._next_proposal(log_weights), where)
        # The same points misjudge a Gaussian of these moments in nearly the same way, which shows their error.
        found = self._moments(log_weights)
        control = part(self._moments(log_normal(self.points, found) - self.log_proposal), where)
        found = part(found, where)
        covariance = found.covariance @ np.linalg.solve(control.covariance, found.covariance)
        return replace(found, mean=2 * found.mean - control.mean, covariance=covariance)

    @property
    def is_thin(self) -> bool:
        return self.size < EFFECTIVE_SHARE * len(self.points)

    def _moments(self, log_weights: Array) -> Gaussian:
        weights = normalised(log_weights)
        mean = weights @ self.points
        offsets = self.points - mean
        return replace(self.proposal, mean=mean, covariance=offsets.T * weights @ offsets)

    def _next_proposal(self, log_weights: Array) -> Gaussian:
        """The weighted moments, with as much of the last proposal as keeps a few heavy points from collapsing it."""
        found, share = self._moments(log_weights), self.density.size / (self.density.size + self.size)
        return replace(found, covariance=(1 - share) * found.covariance + share * self.proposal.covariance / 2)


def refitted(
    fits: Sequence[Fitted], priors: Sequence[FirstPrior], design: pd.DataFrame, variances: peb_fit.Variances
) -> tuple[list[Beliefs], tuple[str, ...]]:
    """Each subject's Gaussian fit under the reference prior, and any doubt about them as a whole."""
    references = [prior.reference for prior in priors]
    with one_thread():
        subjects = list(map(Subject, fits, priors))
        sites = list(map(Subject.site, subjects, references))
        last, log_precisions = None, None
        for _ in range(MOST_ROUNDS):
            first_level = [
                (prior, _times(prior, site, prior)[0]) for prior, site in zip(references, sites, strict=True)
            ]
            h, average, _ = peb_fit.hierarchy(first_level, design, variances, None)
            log_precisions = peb_fit.best_log_precisions(h, log_precisions)
            estimate = peb_fit.given(h, log_precisions)
            if last is not None and _largest_move(last, estimate) < SETTLED:
                return list(map(_as_beliefs, subjects, sites)), ()
            sites = list(map(_damped, sites, map(Subject.site, subjects, _cavities(h, estimate, average))))
            last = estimate
    return list(map(_as_beliefs, subjects, sites)), (
        f"The subjects' likelihoods are too far from Gaussian for the effects to settle in {MOST_ROUNDS} rounds. "
        "Choose fewer parameters, or write the hierarchical model in PyMC and sample it.",
    )


def _largest_move(before: peb_fit.Estimate, after: peb_fit.Estimate) -> float:
    """Of any effect's mean or SD, in that SD."""
    old, new = np.sqrt(before.covariance.diagonal()), np.sqrt(after.covariance.diagonal())
    return float(np.abs(np.array([after.mean - before.mean, new - old]) / new).max())


def _cavities(h: peb_fit.Hierarchy, estimate: peb_fit.Estimate, average: Gaussian) -> list[Gaussian]:
    """Each subject's prior, from the others alone."""
    covariates, size = h.design.shape[1], len(h.components)
    means = h.design @ estimate.mean.reshape(covariates, size)
    spreads = np.einsum("ic,cpdq,id->ipq", h.design, estimate.covariance.reshape((covariates, size) * 2), h.design)
    # What each subject told the group, which is taken out again.
    gains = np.linalg.solve(np.eye(size) + h.loadings * estimate.variances @ h.loadings.mT, h.loadings).mT
    precisions = np.linalg.inv(spreads)
    spreads = np.linalg.inv(precisions - gains @ h.loadings)
    means = np.matvec(spreads, np.matvec(precisions, means) - np.matvec(gains, h.readings))
    sd = np.sqrt(average.covariance.diagonal())
    return [
        replace(
            average, mean=average.mean + sd * mean, covariance=(spread + np.diag(estimate.variances)) * np.outer(sd, sd)
        )
        for mean, spread in zip(means, spreads, strict=True)
    ]


def _damped(old: Site, new: Site) -> Site:
    return Site(
        old.precision + DAMPING * (new.precision - old.precision), old.shift + DAMPING * (new.shift - old.shift)
    )


def _times(prior: Gaussian, site: Site, reference: Gaussian) -> tuple[Gaussian, float]:
    """A prior times a site: the posterior, and the log of the product's integral."""
    before, start = np.linalg.inv(prior.covariance), prior.mean - reference.mean
    covariance, pull = np.linalg.inv(before + site.precision), before @ start + site.shift
    log_volume = np.linalg.slogdet(covariance @ before)[1]
    log_integral = (pull @ covariance @ pull - start @ before @ start + log_volume) / 2
    return replace(prior, mean=reference.mean + covariance @ pull, covariance=covariance), log_integral


def _as_beliefs(subject: Subject, site: Site) -> Beliefs:
    """The site's height is the one at which it gives the true evidence under the cavity."""
    reference, doubts = subject.prior.reference, subject.doubts
    posterior, log_integral = _times(reference, site, reference)
    if subject.is_thin:
        doubts += (
            f"Under the group's prior, {len(subject.points)} draws of its posterior are worth only {subject.size:.0f}. "
            "Choose the parameters that have a Gaussian prior, or write the hierarchical model in PyMC.",
        )
    evidence = Evidence(
        log_z=subject.log_z + log_integral - _times(subject.cavity, site, reference)[1],
        mcse=float(np.sqrt(max(1 / subject.size - 1 / len(subject.points), 0))),
        method="peb",
        kind="approximation",
    )
    return Beliefs(reference, posterior, evidence, (), doubts)


@lru_cache(4)
def _student_points(size: int) -> tuple[Array, Array]:
    """Evenly spread points of a standard Student t, and its log density. They are fixed, so PEB needs no seed."""
    count, freedom = np.clip(POINTS_PER_PARAMETER * size, FEWEST_POINTS, MOST_POINTS), size + SPARE_FREEDOM
    cube = stats.qmc.Sobol(size + 1, bits=52, rng=0).random_base2(int(np.ceil(np.log2(count))))
    scores = special.ndtri(cube[:, 1:]) / np.sqrt(special.chdtri(freedom, cube[:, :1]) / freedom)
    return scores, stats.multivariate_t(np.zeros(size), df=freedom).logpdf(scores)
