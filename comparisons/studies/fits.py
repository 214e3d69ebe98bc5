"""Any fit in one shape, and one model's fits out of a study, each with all its doubts."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import compress
from typing import TYPE_CHECKING

import pandas as pd

from bayesmodels.comparisons.comparable import naming
from bayesmodels.comparisons.studies.failures import require_no_failures
from bayesmodels.comparisons.studies.normality import is_skewed, moments
from bayesmodels.comparisons.studies.study import Study
from bayesmodels.comparisons.studies.subject_fit import MAX_COVARIANCE, SubjectFit
from bayesmodels.samplers.base import ModelError, listed
from bayesmodels.samplers.posterior import Fit, scalars
from bayesmodels.samplers.results import Evidence, Findings, Gaussian

if TYPE_CHECKING:
    import pymc as pm

    from bayesmodels.samplers.density import Density

type OneFit = Findings | SubjectFit
type ManyFits = Study | Mapping[Hashable, OneFit] | Sequence[OneFit]

FACTORISED = ("mean_field", "coordinate_ascent")  # their posteriors have no correlations
# The Gaussians of these sit at or near a peak, which is not the mean of a skewed posterior.
PEAKS = ("laplace", "variational_laplace", "mean_field", "full_rank", "SPM")
DRAWS_PER_PARAMETER = 10  # with fewer, a covariance is mostly noise
# What PyMC adds to the name of a transformed variable. Under any other than these, a coordinate mixes its elements.
TRANSFORM = re.compile(r"_(?:log_exp_m1|[a-z][a-z0-9-]*)__(?=\[|$)")
ELEMENTWISE = re.compile(r"_(log|log_exp_m1|logodds|interval|circular)__(?=\[|$)")
FEW_DRAWS_ERRORS = 4.0  # standard errors by which a study's few kept draws must look skewed


@dataclass(frozen=True, kw_only=True, eq=False)
class Fitted:
    """What an analysis needs of one fit.

    Attributes
    ----------
    posterior
        Its mean and covariance on the unconstrained scale.
    prior
        The part of the prior that the fit knows to be Gaussian.
    skewed
        The parameters whose draws are plainly not Gaussian.
    is_peak
        Whether ``posterior`` describes a peak, and not the true mean and covariance.
    elements
        Lists the labels of its scalars on their own scales, if they are known. A large Deterministic has many.
    density
        Makes the fit's density, if its model is at hand.
    """

    posterior: Gaussian
    prior: Gaussian | None
    evidence: Evidence | None
    warnings: tuple[str, ...]
    skewed: tuple[str, ...] = ()
    is_peak: bool = False
    elements: Callable[[], tuple[str, ...]] = tuple
    density: Callable[[], Density] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelFits:
    """A fit of one model for each subject.

    Attributes
    ----------
    subjects
        Their names, or None for a list of fits.
    known, notes
        From a study: what its trials say of each subject, and the doubts about it as a whole.
    """

    fits: list[Fitted]
    subjects: pd.Index | None
    known: pd.DataFrame = field(default_factory=pd.DataFrame)
    notes: tuple[str, ...] = ()

    def warnings(self, further: Iterable[tuple[str, ...]], names: Iterable[Hashable] | None = None) -> tuple[str, ...]:
        """The notes, and a line for the fits with a doubt of their own or a ``further`` one from an analysis."""
        if names is None:
            names = range(len(self.fits)) if self.subjects is None else self.subjects
        own = {name: fit.warnings for name, fit in zip(names, self.fits, strict=True)}
        return self.notes + _one_line(own) + _one_line(dict(zip(own, further, strict=True)))

    def require_same_categories(self, labels: Iterable[str]) -> None:
        """A coordinate that mixes elements, as a simplex's does, means the same only if they are in the same order."""
        mixed = {own_name(label) for label in labels if TRANSFORM.search(label) and not ELEMENTWISE.search(label)}
        for name in sorted(mixed):
            orders = [tuple(x for x in fit.elements() if x.startswith(f"{name}[")) for fit in self.fits]
            first, *others = dict.fromkeys(filter(None, orders)) or [()]
            if others:
                raise ModelError(
                    f"One subject has {listed(first, 10)} and another {listed(others[0], 10)}. "
                    f"Give {name!r} the same coords, in the same order, for everyone."
                )


def own_name(label: str) -> str:
    """The element that a coordinate stands for, or the whole variable if it stands for no single one."""
    return ELEMENTWISE.sub("", label) if ELEMENTWISE.search(label) else TRANSFORM.split(label)[0]


def fits_of(source: ManyFits, model: Hashable | None = None) -> ModelFits:
    """Take a study and the name of one of its models, or a fit for each subject in a list or by name."""
    if isinstance(source, Study):
        return _of_study(source, model)
    if isinstance(source, Findings | SubjectFit | str) or not isinstance(source, Iterable):
        given = "a single fit" if isinstance(source, Findings | SubjectFit) else f"a {type(source).__name__}"
        raise TypeError(f"Give a study, or a fit for each subject in a list or by name. This is {given}.")
    if model is not None:
        raise ValueError("model= chooses among a study's models, and these fits are not a study. Leave it out.")
    is_named = isinstance(source, Mapping | pd.Series)
    pairs = list(source.items() if isinstance(source, Mapping | pd.Series) else enumerate(source))
    if not pairs:
        raise ValueError("There are no fits.")
    subjects = pd.Index([name for name, _ in pairs], name="subject", tupleize_cols=False)
    return ModelFits(fits=[_of_subject(*pair) for pair in pairs], subjects=subjects if is_named else None)


def _of_study(study: Study, model: Hashable | None) -> ModelFits:
    """Every subject's fit of one model, in the study's order. It is refused if any of them failed."""
    if model is None and len(study.fits) == 1:
        (model,) = study.fits
    if model not in study.fits:
        raise ValueError(f"Choose one of the study's models with model=: {listed(study.fits, 20)}.")
    require_no_failures(study.failures[[name == model for name in study.failures["model"]]])
    fits = [_of_subject(subject, study.fits[model][subject]) for subject in study.log_z.index]
    return ModelFits(fits=fits, subjects=study.log_z.index, known=study.subjects, notes=study.notes)


def as_fitted(fit: OneFit, model: pm.Model | None = None) -> Fitted:
    """``model`` stands in for the fit's own, which a fit loaded from a file lacks."""
    if not isinstance(fit, Findings | SubjectFit):
        raise TypeError(f"Expected a fit, not {type(fit).__name__}.")
    density = _density_of(fit, model)
    if isinstance(fit, SubjectFit):
        posterior, skewed = _kept_posterior(fit)
    elif fit.gaussian is not None:
        posterior, skewed = fit.gaussian, ()
    elif isinstance(fit, Fit) and density is not None:
        posterior, skewed = _moments(fit, density())
    else:
        raise ModelError("This fit does not hold its posterior as a Gaussian. Give its pm.Model as model=.")
    if model is not None and density is not None and not set(posterior.labels) <= set(density().labels):
        raise ModelError(f"This is not the model of the fit, whose parameters are: {listed(posterior.labels, 20)}.")
    doubts = fit.warnings + (fit.evidence.warnings if fit.evidence else ())
    method = fit.method if isinstance(fit, Fit) else fit.evidence and fit.evidence.method
    if method in FACTORISED:
        doubts += (f"{method} ignores posterior correlations, on which this analysis relies. Use 'laplace' or 'nuts'.",)
    return Fitted(
        posterior=posterior,
        prior=fit.prior,
        evidence=fit.evidence,
        warnings=tuple(dict.fromkeys(doubts)),
        skewed=skewed,
        is_peak=method in PEAKS,
        elements=partial(_elements, fit),
        density=density,
    )


def _of_subject(name: Hashable, fit: OneFit) -> Fitted:
    with naming(f"Subject {name}"):
        return as_fitted(fit)


def _elements(fit: OneFit) -> tuple[str, ...]:
    if isinstance(fit, SubjectFit):
        return fit.parameters
    return tuple(scalars(fit)) if isinstance(fit, Fit) else ()


def _density_of(fit: OneFit, model: pm.Model | None) -> Callable[[], Density] | None:
    if model is None and isinstance(fit, SubjectFit):
        return None if fit.rebuild is None else cache(fit.rebuild)
    if model is None and isinstance(fit, Fit):
        model = fit.model
    if model is None:
        return None
    from bayesmodels.samplers.density import Density

    return cache(lambda: Density(model))


def _kept_posterior(fit: SubjectFit) -> tuple[Gaussian, tuple[str, ...]]:
    if fit.gaussian is None:
        raise ModelError(
            f"A study keeps a posterior's covariance for models of 1 to {MAX_COVARIANCE} parameters, and this "
            "is not one. Fit it with bm.fit."
        )
    if fit.skewed is not None:
        return fit.gaussian, fit.skewed
    return fit.gaussian, tuple(compress(fit.parameters, is_skewed(fit.draws, FEW_DRAWS_ERRORS)))


def _moments(fit: Fit, density: Density) -> tuple[Gaussian, tuple[str, ...]]:
    from bayesmodels.samplers.engine.labelled_draws import draws_for

    posterior = fit.idata.children["posterior"].to_dataset()
    if missing := [name for name in density.names if name not in posterior]:
        raise ModelError(f"This is not the model of the fit, which has no variable {missing[0]!r}.")
    draws = density.unconstrain(draws_for(density.model, posterior, density.names))
    if len(draws) < DRAWS_PER_PARAMETER * density.size:
        raise ModelError(f"{len(draws)} draws are too few to estimate the posterior's covariance. Draw more.")
    return moments(draws, density.labels)


def _one_line(doubts: Mapping[Hashable, tuple[str, ...]]) -> tuple[str, ...]:
    doubted = [name for name, own in doubts.items() if own]
    heading = f"The fits of {len(doubted)} subjects ({listed(doubted)}) are in doubt."
    return (f"{heading} For {doubted[0]}: {' '.join(doubts[doubted[0]])}",) if doubted else ()
