"""A fit as two Gaussians, prior and posterior, over the same parameters; and how far to trust that."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesmodels.comparisons.studies.fits import Fitted, own_name
from bayesmodels.samplers.base import Array, ModelError, as_list, listed
from bayesmodels.samplers.results import NOTHING, Evidence, Gaussian

type Patterns = str | Iterable[str]


@dataclass(frozen=True)
class GaussianFit:
    """The parameters whose prior is Gaussian, before and after the data."""

    prior: Gaussian
    posterior: Gaussian
    evidence: Evidence | None
    skewed: tuple[str, ...]
    """The parameters whose draws are plainly not Gaussian."""
    warnings: tuple[str, ...]


def log_normal(points: Array, gaussian: Gaussian) -> Array:
    """The log density at each row."""
    cholesky = np.linalg.cholesky(gaussian.covariance)
    scores = (points - gaussian.mean) @ np.linalg.inv(cholesky).T
    return -(np.vecdot(scores, scores) + len(cholesky) * np.log(2 * np.pi)) / 2 - np.log(cholesky.diagonal()).sum()


def choose(labels: Sequence[str], patterns: Patterns, *, transformed: bool = False) -> list[int]:
    """The positions of the labels that match: a whole label, a variable's name, or a pattern with ``*``.

    With ``transformed``, ``rate`` also matches ``rate_log__``.
    """
    if not isinstance(patterns, Iterable):
        raise TypeError(f"Name parameters by a label, a variable or a pattern, or a list of them, not {patterns!r}.")
    chosen = set()
    for pattern in as_list(patterns):
        found = _matches(labels, str(pattern))
        if transformed:
            found += _matches([own_name(label) for label in labels], str(pattern))
        if not found:
            kind = "of the fits" if transformed else "with a Gaussian prior"
            raise ModelError(f"{pattern!r} is not a parameter {kind}. Those are: {listed(labels, 40, '; ')}.")
        chosen.update(found)
    return sorted(chosen)


def _matches(labels: Sequence[str], pattern: str) -> list[int]:
    name = ".*".join(map(re.escape, pattern.split("*")))
    return (
        [k for k, label in enumerate(labels) if label == pattern]
        or [k for k, label in enumerate(labels) if re.fullmatch(rf"{name}(\[.*\])?", label)]
        or [k for k, label in enumerate(labels) if label.replace(" ", "") == pattern.replace(" ", "")]
    )


def normal_prior(fit: Fitted, wanted: Iterable[str] = ()) -> Gaussian:
    """The Gaussian part of a fit's prior. Its model is asked if the fit does not hold all that is ``wanted``."""
    if fit.density is None or (fit.prior is not None and set(wanted) <= set(fit.prior.labels)):
        return fit.prior or NOTHING
    from bayesmodels.samplers.recognition.gaussian_prior import gaussian_prior

    density = fit.density()
    unsure = [each.name for each in density.model.potentials if density.roles.get(each.name) != "likelihood"]
    if unsure:
        raise ModelError(f"The Potential {unsure[0]!r} may be part of the prior, which must be Gaussian.")
    return gaussian_prior(density).gaussian


def gaussian_fit(fit: Fitted, prior: Gaussian) -> GaussianFit:
    """A fit's parameters that have this Gaussian ``prior``."""
    if not prior.labels and fit.density is None:
        raise ModelError("This fit does not hold a Gaussian prior. If it has one, give its pm.Model as model=.")
    if not prior.labels:
        raise ModelError("No variable of this model has a Gaussian prior. Give those of interest a Normal one.")
    return GaussianFit(prior, fit.posterior.marginal(prior.labels), fit.evidence, fit.skewed, fit.warnings)


def shape_doubts(skewed: Iterable[str], used: Sequence[str]) -> tuple[str, ...]:
    """A doubt if any parameter that is ``used`` is skewed."""
    names = [label for label in skewed if label in used]
    if not names:
        return ()
    return (
        f"The posterior of {listed(names, separator='; ')} is skewed, heavy-tailed or has several modes, "
        "but is taken to be Gaussian. Refit the models that matter, and compare them with bm.evidence.",
    )
