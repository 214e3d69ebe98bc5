"""What the second level takes from the subjects' fits: which parameters, and a Gaussian likelihood of them.

A fit's own Gaussian serves if it has the posterior's true moments, and the prior is Gaussian too. Otherwise
``propagation.py`` evaluates the subject's model again.
"""

from functools import partial
from typing import NamedTuple

import pandas as pd

from bayesmodels.comparisons.nested import gaussians
from bayesmodels.comparisons.nested.gaussians import GaussianFit, Patterns, choose
from bayesmodels.comparisons.peb import algebra
from bayesmodels.comparisons.peb.algebra import Variances
from bayesmodels.comparisons.peb.others import independent, pull_doubts, traits_among
from bayesmodels.comparisons.studies.fits import Fitted, ModelFits
from bayesmodels.samplers.base import ModelError

MAX_EFFECTS = 3000  # whose covariance is inverted at each step
ONLY_PEAKS = (
    "These fits give each posterior's peak, and its mean cannot be found {}. Where posteriors are skewed, as a noisy "
    "DCM's are, that invents effects. {}."
)


class FirstLevel(NamedTuple):
    individual: list[GaussianFit]
    whole: list[GaussianFit]
    """The same, over every parameter for which a subject's updated posterior is given."""
    pooled: list[str]
    """The parameters that are modelled besides the chosen ones."""
    further: list[tuple[str, ...]]
    """The doubts that this raises about each subject."""
    doubts: tuple[str, ...]


def chosen_labels(group: ModelFits, matrix: pd.DataFrame, parameters: Patterns | None) -> list[str]:
    """The labels to take to the group level, which every subject must have."""
    labels = list(dict.fromkeys(label for fit in group.fits for label in fit.posterior.labels))
    if parameters is not None:
        labels = [labels[k] for k in choose(labels, parameters, transformed=True)]
    if not 0 < len(labels) * matrix.shape[1] <= MAX_EFFECTS:
        raise ValueError(f"PEB takes from 1 to {MAX_EFFECTS} effects, not {len(labels)} x {matrix.shape[1]}.")
    for name, fit in zip(matrix.index, group.fits, strict=True):
        if missing := [label for label in labels if label not in fit.posterior.labels]:
            raise ModelError(f"Subject {name} has no parameter {missing[0]!r}. Fit the same model to everyone.")
    group.require_same_categories(labels)
    return labels


def first_level_of(
    group: ModelFits, labels: list[str], matrix: pd.DataFrame, variances: Variances, like: str | None, progressbar: bool
) -> FirstLevel:
    """Each subject's fit as two Gaussians."""
    fits = group.fits
    normals = [gaussians.normal_prior(fit, labels) for fit in fits]
    is_gaussian = all(set(labels) <= set(normal.labels) for normal in normals)
    own = list(map(gaussians.gaussian_fit, fits, normals)) if is_gaussian else []
    others = [] if like else independent(normals, labels)
    pooled = traits_among(fits[0], others)
    has_peaks = not like and any(fit.is_peak for fit in fits)
    obstacles = next(filter(None, map(_obstacles, fits)), ()) if has_peaks or pooled else ()
    is_smooth = (has_peaks or bool(pooled)) and not obstacles
    if not is_smooth or (len(labels) + len(pooled)) * matrix.shape[1] > MAX_EFFECTS:
        pooled = []

    doubts: tuple[str, ...] = ()
    if has_peaks and not is_smooth:
        doubts = obstacles
    elif is_gaussian and not pooled:
        doubts = pull_doubts([(each.prior, each.posterior) for each in own], labels, others, matrix, variances)
    if is_gaussian and not is_smooth:
        further = [gaussians.shape_doubts(fit.skewed, labels) for fit in fits]
        return FirstLevel(own, own, [], further, doubts)

    # Only these pay for importing PyMC.
    from bayesmodels.comparisons.peb.likelihood import Subject
    from bayesmodels.comparisons.peb.priors import first_priors
    from bayesmodels.comparisons.peb.propagation import refitted

    priors = first_priors(matrix.index, fits, normals, labels + pooled)
    subjects = [Subject(*each, is_smooth) for each in zip(matrix.index, fits, priors, strict=True)]
    second_level = partial(algebra.hierarchy, design=matrix, variances=variances, like=None, pooled=pooled)
    individual, unsettled = refitted(subjects, second_level, len(labels), progressbar)
    further = [each.warnings for each in individual]
    return FirstLevel(individual, own or individual, pooled, further, doubts + unsettled)


def _obstacles(fit: Fitted) -> tuple[str, ...]:
    """The doubt, if gradients of the fit's model cannot correct its peak."""
    if fit.density is None:
        cause = "without their models", "Fit the subjects again, and pass those fits or their study"
    elif fit.density().discrete:
        cause = "with a discrete variable", "Fit them with 'smc'"
    elif hasattr(fit.density().model, "route"):  # such a fit ends short of the peak, so a climb would replace it
        cause = "from where SPM's steps end", "Fit the default DCM, or give like='spm' here too"
    else:
        return ()
    return (ONLY_PEAKS.format(*cause),)
