"""The algebra of *sites*: Gaussian likelihoods that stand for the subjects' true ones in one group."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from bayesmodels.comparisons.peb.algebra import Estimate, Hierarchy
from bayesmodels.comparisons.peb.likelihood import Tilted
from bayesmodels.samplers.base import Array
from bayesmodels.samplers.results import Gaussian

RARE = 1e-3  # the chance that a Gaussian likelihood is steeper, for its curvature, than a site may be
LEAST_KEPT = 0.25  # of the precision that a subject's fit gave, and of the group's when it is balanced


class Sites(NamedTuple):
    """Each subject's log likelihood, ``shift x - x precision x / 2``, with ``x`` measured from the reference's mean."""

    precisions: Array
    shifts: Array


def stacked(each: Sequence[Gaussian] | Sequence[Tilted]) -> tuple[Array, Array]:
    return np.array([one.mean for one in each]), np.array([one.covariance for one in each])


def cavities_of(h: Hierarchy, estimate: Estimate) -> list[Gaussian]:
    """Each subject's prior, from the others alone: what that subject told the group is taken out again."""
    spreads = np.linalg.inv(np.linalg.inv(estimate.uncertainty) - estimate.weights)
    sd = h.first_prior.sd
    means = h.first_prior.mean + sd * (estimate.expected - np.matvec(spreads, estimate.pulls))
    spreads = (spreads + np.diag(estimate.variances)) * np.outer(sd, sd)
    return [replace(h.first_prior, mean=mean, covariance=spread) for mean, spread in zip(means, spreads, strict=True)]


def matched(
    tilted: Sequence[Tilted], cavities: Sequence[Gaussian], origins: Array, floors: Array, *, is_final: bool = False
) -> Sites:
    """Sites that take each cavity to the tilted mean, and to its covariance as nearly as a Gaussian may.

    A noisy subject's log likelihood may curve upwards, which no Gaussian's does, so it is raised to a floor. That
    shortens the group's steps, which would otherwise swing. It also invents information, which final sites give back.
    """
    (means, covariances), (centres, spreads) = stacked(tilted), stacked(cavities)
    before = np.linalg.inv(spreads)
    slopes, true = np.matvec(before, means - centres), np.linalg.inv(covariances) - before
    # A steep site with little curvature would promise more than chance allows, and draw the group far away.
    floors = floors + slopes[:, :, None] * slopes[:, None] / chdtri(means.shape[1], RARE)
    precisions = _raised(true, floors, spreads)
    if is_final:
        precisions = _balanced(precisions, true, spreads)
    return Sites(precisions, np.matvec(precisions, means - origins) + slopes)


def times(prior: Gaussian, precision: Array, shift: Array, origin: Array) -> tuple[Gaussian, float]:
    """A prior times a site: the posterior, and the log of the product's integral."""
    before, start = np.linalg.inv(prior.covariance), prior.mean - origin
    covariance, shift = np.linalg.inv(before + precision), before @ start + shift
    log_volume = np.linalg.slogdet(covariance @ before)[1]
    log_integral = (shift @ covariance @ shift - start @ before @ start + log_volume) / 2
    return replace(prior, mean=origin + covariance @ shift, covariance=covariance), log_integral


def _raised(precisions: Array, floors: Array, cavities: Array) -> Array:
    """The nearest precisions, in the cavities' units, that are in no direction below the floors."""
    choleskys = np.linalg.cholesky(cavities)
    surplus, axes = np.linalg.eigh(choleskys.mT @ (precisions - floors) @ choleskys)
    axes = np.linalg.solve(choleskys.mT, axes)
    return floors + axes * np.maximum(surplus, 0)[:, None] @ axes.mT


def _balanced(precisions: Array, true: Array, cavities: Array) -> Array:
    """The precisions, all scaled alike so that together they tell the group as much as the ``true`` ones do."""
    identity = np.eye(precisions.shape[-1])
    told, due = (np.linalg.solve(identity + each @ cavities, each).sum(0) for each in (precisions, true))
    root = np.linalg.cholesky((told + told.T) / 2)
    whiten = np.linalg.inv(root)
    shares, axes = np.linalg.eigh(whiten @ due @ whiten.T)
    scaling = root @ (axes * np.sqrt(np.maximum(shares, LEAST_KEPT)) @ axes.T) @ whiten
    return scaling @ precisions @ scaling.T
