"""Subjects' likelihoods of parameters whose prior is not Gaussian, such as rates and scales.

A Gaussian posterior divided by such a prior is no Gaussian, and a likelihood of a bounded parameter is often flat
on one side. So each subject's model is evaluated again, and expectation propagation (Minka, 2001) finds the
Gaussian *site* that best stands for its likelihood in this group:

1. The *cavity* is what the other subjects predict of this one's parameters.
2. The *tilted* distribution is the cavity times the true likelihood. Importance sampling gives its moments.
3. The site is the Gaussian with those moments, divided by the cavity.

A site times the *reference* prior, a Gaussian as wide as the user's, is then a fit like any other.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayesmodels.comparisons.nested.gaussians import GaussianFit
from bayesmodels.comparisons.peb.algebra import Estimate, Hierarchy, Variances, best_log_precisions, given, hierarchy
from bayesmodels.comparisons.peb.priors import FirstPrior
from bayesmodels.comparisons.peb.tilted import draw, redraw
from bayesmodels.comparisons.studies.fits import Fitted
from bayesmodels.samplers.base import Array, ModelError, listed
from bayesmodels.samplers.base.runtime import one_thread
from bayesmodels.samplers.integration.prior_mass import prior_mass
from bayesmodels.samplers.results import Evidence, Gaussian
from bayesmodels.samplers.weights import STANDARD_ERRORS, log_mean_exp

DRAWS_PER_PARAMETER = 5  # effective ones; with fewer, a covariance is mostly noise and may be singular
MIN_INFORMATION = 1e-3  # of the reference prior's precision. A likelihood that curves upwards gets this
DAMPING = 0.7  # the share of each update that is taken, which stops the sites from swinging
MAX_ROUNDS = 50  # each fits the group again; sites that still swing by then are reported
EFFECT_TOLERANCE = 0.01  # the largest move, in posterior SDs, of an effect that has converged
DISAGREEMENT = 0.5  # nats between the fit's evidence and the draws', beyond the fit's own error


@dataclass(frozen=True)
class Site:
    """The log likelihood ``shift x - x precision x / 2``, where ``x`` is measured from the reference's mean."""

    precision: Array
    shift: Array


class Subject:
    """One subject's true likelihood, at points that follow the tilted distribution as it moves."""

    def __init__(self, name: Hashable, fit: Fitted, prior: FirstPrior):
        self.name, self.reference = name, prior.reference
        self.log_mass = prior_mass(prior.density, np.random.default_rng(0))[0]
        posterior = fit.posterior.marginal(prior.density.labels)
        self.drawn = self.draws = draw(prior, posterior, prior.reference)  # as first weighted, and as last
        self.doubts: tuple[str, ...] = ()
        own = fit.evidence
        if own is not None and own.kind in ("exact", "estimate"):
            log_joint = self.draws.log_likelihood + prior.log_density(self.draws.points)
            log_joint = np.where(np.isfinite(log_joint), log_joint, -np.inf)
            found = log_mean_exp(log_joint - self.draws.log_proposal) - self.log_mass
            if not abs(found - own.log_z) < DISAGREEMENT + STANDARD_ERRORS * own.mcse:
                self.doubts = (
                    f"Its model now gives a log evidence of {found:.2f}, and gave {own.log_z:.2f}: either it has "
                    "changed since the fit, or its posterior is far from Gaussian.",
                )

    def site(self, cavity: Gaussian) -> Site:
        """The site that takes the cavity to the tilted mean, and to its covariance as far as that is narrower."""
        self.draws = replace(self.drawn, cavity=cavity)
        if self.draws.size < self.drawn.size / 2 or self.draws.is_thin:
            self.drawn = self.draws = redraw(self.drawn, cavity)
        if not self.draws.size > DRAWS_PER_PARAMETER * self.draws.points.shape[1]:
            raise ModelError(
                f"PEB cannot cover {listed(self.draws.prior.others)} in subject {self.name}. {self.thinness()}"
            )
        tilted, reference = self.draws.tilted(), self.reference
        cholesky = np.linalg.cholesky(reference.covariance)
        before = np.linalg.inv(cavity.covariance)
        information, axes = np.linalg.eigh(cholesky.T @ (np.linalg.inv(tilted.covariance) - before) @ cholesky)
        axes = np.linalg.solve(cholesky.T, axes)
        precision = axes * np.maximum(information, MIN_INFORMATION) @ axes.T
        return Site(precision, precision @ (tilted.mean - reference.mean) + before @ (tilted.mean - cavity.mean))

    def thinness(self) -> str:
        return (
            f"Its posterior is far from Gaussian: {len(self.draws.points)} draws are worth {self.draws.size:.0f}. "
            "Name the parameters that have a Gaussian prior in parameters=, or write the hierarchical model in PyMC."
        )


def refitted(
    fits: Sequence[Fitted], priors: Sequence[FirstPrior], design: pd.DataFrame, variances: Variances
) -> tuple[list[GaussianFit], tuple[str, ...]]:
    """Each subject's Gaussian fit under the reference prior, and any doubt about them as a whole."""
    references = [prior.reference for prior in priors]
    with one_thread():
        subjects = list(map(Subject, design.index, fits, priors))
        sites = list(map(Subject.site, subjects, references))
        last, log_precisions = None, None
        for _ in range(MAX_ROUNDS):
            first_level = [(x, _times(x, site, x)[0]) for x, site in zip(references, sites, strict=True)]
            h = hierarchy(first_level, design, variances, None)
            log_precisions = best_log_precisions(h, log_precisions)
            estimate = given(h, log_precisions)
            if last is not None and _largest_move(last, estimate) < EFFECT_TOLERANCE:
                return list(map(_as_gaussian_fit, subjects, sites)), ()
            sites = list(map(_damped, sites, map(Subject.site, subjects, _cavities(h, estimate))))
            last = estimate
    return list(map(_as_gaussian_fit, subjects, sites)), (
        f"The subjects' likelihoods are too far from Gaussian for the effects to settle in {MAX_ROUNDS} rounds. "
        "Choose fewer parameters, or write the hierarchical model in PyMC and sample it.",
    )


def _largest_move(before: Estimate, after: Estimate) -> float:
    """Of any effect's mean or SD, in that SD."""
    old, new = np.sqrt(before.covariance.diagonal()), np.sqrt(after.covariance.diagonal())
    return float(np.abs(np.array([after.mean - before.mean, new - old]) / new).max())


def _cavities(h: Hierarchy, estimate: Estimate) -> list[Gaussian]:
    """Each subject's prior, from the others alone."""
    covariates, size = h.design.shape[1], len(h.components)
    means = h.design @ estimate.mean.reshape(covariates, size)
    spreads = np.einsum("ic,cpdq,id->ipq", h.design, estimate.covariance.reshape((covariates, size) * 2), h.design)
    # What each subject told the group, which is taken out again.
    gains = np.linalg.solve(np.eye(size) + h.loadings * estimate.variances @ h.loadings.mT, h.loadings).mT
    precisions = np.linalg.inv(spreads)
    spreads = np.linalg.inv(precisions - gains @ h.loadings)
    means = np.matvec(spreads, np.matvec(precisions, means) - np.matvec(gains, h.readings))
    sd = h.first_prior.sd
    means = h.first_prior.mean + sd * means
    spreads = (spreads + np.diag(estimate.variances)) * np.outer(sd, sd)
    return [replace(h.first_prior, mean=mean, covariance=spread) for mean, spread in zip(means, spreads, strict=True)]


def _damped(old: Site, new: Site) -> Site:
    precision = old.precision + DAMPING * (new.precision - old.precision)
    return Site(precision, old.shift + DAMPING * (new.shift - old.shift))


def _times(prior: Gaussian, site: Site, reference: Gaussian) -> tuple[Gaussian, float]:
    """A prior times a site: the posterior, and the log of the product's integral."""
    before, start = np.linalg.inv(prior.covariance), prior.mean - reference.mean
    covariance, shift = np.linalg.inv(before + site.precision), before @ start + site.shift
    log_volume = np.linalg.slogdet(covariance @ before)[1]
    log_integral = (shift @ covariance @ shift - start @ before @ start + log_volume) / 2
    return replace(prior, mean=reference.mean + covariance @ shift, covariance=covariance), log_integral


def _as_gaussian_fit(subject: Subject, site: Site) -> GaussianFit:
    """The site's height is the one at which it gives the true evidence under the cavity."""
    reference, draws = subject.reference, subject.draws
    posterior, log_integral = _times(reference, site, reference)
    under_cavity = float(log_mean_exp(draws.log_weights)) - subject.log_mass
    evidence = Evidence(
        log_z=under_cavity + log_integral - _times(draws.cavity, site, reference)[1],
        mcse=float(np.sqrt(max(1 / draws.size - 1 / len(draws.points), 0))),
        method="peb",
        kind="approximation",
    )
    doubts = subject.doubts + ((subject.thinness(),) if draws.is_thin else ())
    return GaussianFit(reference, posterior, evidence, (), doubts)
