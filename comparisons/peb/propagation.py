"""The Gaussian likelihood that best stands for each subject in this group, where the fit's own would mislead.

That is so if the fit is only a peak, since a skewed posterior's mean lies elsewhere, and to the same side in everyone.
It is also so if the prior is not Gaussian, as a rate's is not. So each subject's model is evaluated again, and
expectation propagation (Minka, 2001) finds a Gaussian *site* for its likelihood:

1. The *cavity* is what the other subjects predict of this one's parameters.
2. The *tilted* distribution is the cavity times the true likelihood. ``likelihood.py`` gives its moments.
3. The site is the Gaussian with those moments, divided by the cavity.

A site times the *reference* prior, a Gaussian as wide as the user's, is then a fit like any other.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress

import numpy as np

from bayesmodels.comparisons.nested.gaussians import GaussianFit
from bayesmodels.comparisons.peb.algebra import Estimate, Hierarchy, best_log_precisions, given
from bayesmodels.comparisons.peb.likelihood import Subject, Tilted
from bayesmodels.comparisons.peb.sites import LEAST_KEPT, Sites, cavities_of, matched, stacked, times
from bayesmodels.samplers.base import Array
from bayesmodels.samplers.base.progress import progress
from bayesmodels.samplers.base.runtime import one_thread
from bayesmodels.samplers.integration.effects.covering import FEW_PARAMETERS
from bayesmodels.samplers.integration.prior_mass import prior_mass
from bayesmodels.samplers.results import Evidence, Gaussian
from bayesmodels.samplers.weights import STANDARD_ERRORS

MIN_INFORMATION = 1e-3  # of the reference prior's precision
DAMPING = 0.7  # the share of each update that is taken, which stops the sites from swinging
REACH = 1.0  # of a log precision in one round. A site says little about a cavity much wider than its own
NEAR_PEAK = 1 / 8  # nats for each log precision, or half an SD: so near their peak, many are left where they are
MAX_EXPANSIONS, ROUGH_TOLERANCE = 5, 0.6  # for the rounds without draws, which only say where to draw
MAX_ROUNDS, TOLERANCE = 40, 0.05  # the largest move, in posterior SDs, of an effect that has settled
PATIENCE = 6  # rounds without a smaller move, after which the effects are taken to be adrift
MAX_NOISE, TOP_UPS = 0.3, 3  # of an effect's SD, which the draws' noise then raises by 4%
DISAGREEMENT = 0.5  # nats between the fit's evidence and its model's now, beyond the fit's own error
BY_LAPLACE = ("laplace", "variational_laplace")  # their evidence is the log joint at the peak, and a volume

type SecondLevel = Callable[[list[tuple[Gaussian, Gaussian]]], Hierarchy]


class Group:
    """The sites, and the second level that they give. The effects on the first ``chosen`` parameters are watched."""

    def __init__(self, subjects: list[Subject], second_level: SecondLevel, chosen: int, progressbar: bool):
        self.subjects, self.second_level, self.progressbar = subjects, second_level, progressbar
        self.references = self.cavities = [subject.prior.reference for subject in subjects]
        self.tilted = list(map(Subject.approximate, subjects, self.references))
        self.origins, covariances = stacked(self.references)
        least = MIN_INFORMATION * np.linalg.inv(covariances)
        self.sites = matched(self.tilted, self.cavities, self.origins, least)
        self.floors = (1 - LEAST_KEPT) * least + LEAST_KEPT * self.sites.precisions
        self.h = self._hierarchy(self.sites)
        self.log_precisions = best_log_precisions(self.h, reach=REACH, is_rough=True)
        self.estimate = given(self.h, self.log_precisions)
        self.is_watched = np.arange(len(self.estimate.mean)) % len(self.h.components) < chosen

    def settle(self, tilt: Callable[[Subject, Gaussian], Tilted], rounds: int, tolerance: float) -> bool:
        """Update every site and then the group, until the effects stay put. Returns whether they did."""
        moves = []
        for count in range(rounds):
            before, self.cavities = self.estimate, cavities_of(self.h, self.estimate)
            with progress(
                f"Correcting the subjects, round {count + 1}", len(self.subjects), self.progressbar
            ) as advance:
                for k, each in enumerate(zip(self.subjects, self.cavities, strict=True)):
                    self.tilted[k] = tilt(*each)
                    advance()
            share, proposed = DAMPING if count else 1, matched(self.tilted, self.cavities, self.origins, self.floors)
            self.sites = Sites(*[old + share * (new - old) for old, new in zip(self.sites, proposed, strict=True)])
            self.h = self._hierarchy(self.sites)
            # Raised sites understate the spreads. But final ones swing, until draws have brought the group near rest.
            is_near = count and self.subjects[0].has_draws
            self._move_spreads(self._hierarchy(self.final_sites()) if is_near else self.h)
            self.estimate = given(self.h, self.log_precisions)
            moves.append(_moves(before, self.estimate)[self.is_watched].max() if count else np.inf)
            if moves[-1] < max(tolerance, min(np.sqrt(self.noise().sum()), MAX_NOISE)):  # draws allow no better
                return True
            if count - np.argmin(moves) >= PATIENCE:
                break
        return False

    def noise(self) -> Array:
        """What each subject's draws add to the variance of the effect that they disturb most, as a share of it."""
        errors = np.array([each.errors for each in self.tilted]) @ np.linalg.inv(stacked(self.cavities)[1])
        pulls = self.h.design[:, None, :, None] * (errors * self.h.first_prior.sd)[:, :, None]
        moves = pulls.reshape(-1, len(self.estimate.mean)) @ self.estimate.covariance
        shares = (moves**2).reshape(*errors.shape[:2], -1).sum(1) / self.estimate.covariance.diagonal()
        return shares[:, (shares.sum(0) * self.is_watched).argmax()]

    def final_sites(self) -> Sites:
        return matched(self.tilted, self.cavities, self.origins, self.floors, is_final=True)

    def _hierarchy(self, sites: Sites) -> Hierarchy:
        rows = zip(self.references, *sites, strict=True)
        return self.second_level([(x, times(x, precision, shift, x.mean)[0]) for x, precision, shift in rows])

    def _move_spreads(self, h: Hierarchy) -> None:
        best = best_log_precisions(h, self.log_precisions, reach=REACH, is_rough=True)
        # Small changes in many spreads add up to outdate the draws, and new draws would then move the spreads again.
        slack = NEAR_PEAK * len(best) if len(h.components) > FEW_PARAMETERS else 0
        if given(h, best).log_joint > given(h, self.log_precisions).log_joint + slack:
            self.log_precisions = best


def refitted(
    subjects: list[Subject], second_level: SecondLevel, chosen: int, progressbar: bool
) -> tuple[list[GaussianFit], tuple[str, ...]]:
    """Each subject's Gaussian fit under the reference prior, and any doubt about them as a whole.

    The draws are seeded alike on every call, so PEB needs no seed.
    """
    rng = np.random.default_rng(0)
    with one_thread():
        # A prior without a mass is allowed in a fit without an evidence.
        log_masses = [prior_mass(each.prior.density, rng)[0] if each.evidence else 0.0 for each in subjects]
        changes = [_changes(subject, log_mass, rng) for subject, log_mass in zip(subjects, log_masses, strict=True)]
        group, tilt = Group(subjects, second_level, chosen, progressbar), partial(Subject.tilted, rng=rng)
        if subjects[0].is_smooth:
            group.settle(Subject.expand, MAX_EXPANSIONS, ROUGH_TOLERANCE)
        is_settled = group.settle(tilt, MAX_ROUNDS, TOLERANCE)
        for _ in range(TOP_UPS):
            if (noise := group.noise()).sum() <= MAX_NOISE**2 or not is_settled:
                break
            for subject in compress(subjects, noise >= noise.mean()):
                subject.ask_for_more()
            is_settled = group.settle(tilt, MAX_ROUNDS, TOLERANCE)
        sites = group.final_sites()
        individual = list(map(_as_gaussian_fit, subjects, group.cavities, *sites, log_masses, changes))
    if is_settled and group.noise().sum() <= MAX_NOISE**2:
        return individual, ()
    return individual, (
        "The subjects' likelihoods are too far from Gaussian for the effects to settle. "
        "Choose fewer parameters, or write the hierarchical model in PyMC and sample it.",
    )


def _changes(subject: Subject, log_mass: float, rng: np.random.Generator) -> tuple[str, ...]:
    """A doubt if the model no longer gives the fit's evidence."""
    own, posterior = subject.evidence, subject.posterior
    if not subject.is_smooth:  # the first draws also place the quadratic
        subject.tilted(subject.prior.reference, rng)
    if own and own.method in BY_LAPLACE:
        log_volume = np.linalg.slogdet(2 * np.pi * posterior.covariance)[1] / 2
        found = subject.prior.density.log_joint(posterior.mean[None])[0] + log_volume - log_mass
    elif own and own.kind in ("exact", "estimate") and not subject.is_smooth:
        found = subject.own_log_integral() - log_mass
    else:
        return ()
    if abs(found - own.log_z) < DISAGREEMENT + STANDARD_ERRORS * own.mcse:
        return ()
    return (
        f"Its model now gives a log evidence of {found:.2f}, and gave {own.log_z:.2f}: either it has "
        "changed since the fit, or its posterior is far from Gaussian.",
    )


def _moves(before: Estimate, after: Estimate) -> Array:
    """Of each effect's mean or SD, in that SD."""
    old, new = np.sqrt(before.covariance.diagonal()), np.sqrt(after.covariance.diagonal())
    return np.abs(np.array([after.mean - before.mean, new - old]) / new).max(0)


def _as_gaussian_fit(
    subject: Subject, cavity: Gaussian, precision: Array, shift: Array, log_mass: float, doubts: tuple[str, ...]
) -> GaussianFit:
    """The site's height is the one at which it gives the true evidence under the cavity."""
    reference, (log_z, mcse) = subject.prior.reference, subject.log_integral(cavity)
    posterior, log_integral = times(reference, precision, shift, reference.mean)
    log_z += log_integral - times(cavity, precision, shift, reference.mean)[1] - log_mass
    if subject.is_thin(cavity):
        doubts += (
            f"Its posterior is far from Gaussian: {subject.count} draws are worth {subject.worth(cavity):.0f}. "
            "See whether the effects hold without the subject, or write the hierarchical model in PyMC.",
        )
    evidence = subject.evidence and Evidence(log_z=log_z, mcse=mcse, method="peb", kind="approximation")
    return GaussianFit(reference, posterior, evidence, (), doubts)
