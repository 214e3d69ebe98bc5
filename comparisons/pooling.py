"""Bayesian parameter averaging: the posterior if all subjects share one value of each parameter.

The subjects' likelihoods multiply, and the prior counts once. (SPM multiplies their posteriors,
which counts it once per subject.)
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from bayesmodels.comparisons.evidences import describe_failures
from bayesmodels.comparisons.study import Study
from bayesmodels.comparisons.subject_fit import flatten
from bayesmodels.comparisons.tables import listed, printed
from bayesmodels.samplers.errors import ModelError, warn
from bayesmodels.samplers.results import Array, Gaussian, with_warnings

if TYPE_CHECKING:
    from bayesmodels.samplers.density import Density

DRAWS = 20_000
DIFFERENT_PRIORS = "The subjects have different priors or parameters, so there is no one prior to count once."


@dataclass(frozen=True, kw_only=True, repr=False)
class ParameterAverage:
    """The result of :func:`average_parameters`: a ``table``, and the unconstrained ``gaussian``."""

    table: pd.DataFrame
    gaussian: Gaussian
    subjects: int
    method: str
    warnings: tuple[str, ...] = ()

    def __repr__(self) -> str:
        title = f"Parameters shared by {self.subjects} subjects, with the prior counted once ({self.method})"
        return with_warnings(f"{title}\n{printed(self.table)}", self.warnings)


def average_parameters(fits: Study | Sequence[Any], model: Hashable | None = None) -> ParameterAverage:
    """Pool the subjects' fits of one model, as a fixed effect. Where subjects differ, use :func:`peb`.

    Variational Laplace fits are pooled by adding their precisions, as are fits whose models are no
    longer at hand; their prior must be normal. Any other study is pooled by the Laplace approximation
    to the product of its subjects' likelihoods, which holds for any prior.

    Parameters
    ----------
    fits
        A study, or a list of fits that each have a ``gaussian`` and a ``prior``.
    model
        The study's model, if it has several.
    """
    densities = []
    if isinstance(fits, Study):
        study = fits
        model = next(iter(study.fits)) if model is None and len(study.fits) == 1 else model
        if model not in study.fits:
            raise ValueError(f"Name one of the study's models: {listed(study.fits, 20)}.")
        if len(failed := study.failures[study.failures["model"] == model]):
            raise ValueError(f"Some fits failed: {describe_failures(failed)}. See study.without_failures().")
        fits, doubts = list(study.fits[model].values()), study.warnings
        if study.functions is not None and study.method != "variational_laplace":
            from bayesmodels.samplers.density import Density

            densities = [Density(study.model(model, subject), study.potentials) for subject in study.fits[model]]
    else:
        doubts = tuple(dict.fromkeys(doubt for fit in fits for doubt in getattr(fit, "warnings", ())))
    if not fits or any(fit.gaussian is None for fit in fits):
        raise ModelError("Averaging parameters needs fits that each have a posterior mean and covariance.")
    first, *others = dict.fromkeys(fit.gaussian.labels for fit in fits)
    if others:
        raise ModelError(
            f"Pooling needs the same parameters in the same order, but one subject has {listed(first, 10)} "
            f"and another has {listed(others[0], 10)}."
        )

    if densities:
        gaussian = _multiply_likelihoods(densities, np.array([fit.gaussian.mean for fit in fits]))
        table = _on_own_scales(gaussian, densities[0])
    else:
        gaussian = _add_precisions([fit.gaussian for fit in fits], [fit.prior for fit in fits])
        mean, sd = gaussian.mean, np.sqrt(gaussian.covariance.diagonal())
        table = _table(gaussian.labels, mean, sd, mean + ndtri(0.025) * sd, mean + ndtri(0.975) * sd, ndtr(mean / sd))
    warn(doubts)
    method = "product of likelihoods" if densities else "sum of precisions"
    return ParameterAverage(table=table, gaussian=gaussian, subjects=len(fits), method=method, warnings=doubts)


def _add_precisions(posteriors: list[Gaussian], priors: list[Any]) -> Gaussian:
    labels, prior = posteriors[0].labels, priors[0]
    if any(each is None or each.labels != labels for each in priors):
        raise ModelError(
            "These fits have no normal prior on all their parameters, so pooling needs their models. "
            "Pass the result of bm.study; with its checkpoint, nothing is refitted."
        )
    if not all(
        np.allclose(each.mean, prior.mean) and np.allclose(each.covariance, prior.covariance) for each in priors
    ):
        raise ModelError(DIFFERENT_PRIORS)
    powers = np.array([1] * len(posteriors) + [1 - len(posteriors)])
    precisions = powers[:, None, None] * np.linalg.inv([each.covariance for each in (*posteriors, prior)])
    precision = precisions.sum(axis=0)
    if np.linalg.eigvalsh(precision)[0] <= 0:
        raise ModelError("The posteriors are wider than the prior, so they cannot be pooled.")
    pull = np.einsum("nij,nj->i", precisions, [each.mean for each in (*posteriors, prior)])
    return Gaussian(mean=np.linalg.solve(precision, pull), covariance=np.linalg.inv(precision), labels=labels)


def _multiply_likelihoods(densities: list[Density], means: Array) -> Gaussian:
    from bayesmodels.samplers.optimise import peaks

    densities[0].require_continuous("Averaging parameters")
    candidates = np.vstack([means.mean(axis=0), means[:: len(means) // 16 + 1]])
    log_priors = np.array([density.only(density.prior).log_joint(candidates) for density in densities])
    if not np.allclose(log_priors, log_priors[0]):
        raise ModelError(DIFFERENT_PRIORS)
    likelihoods = [density.only((), density.likelihood) for density in densities[1:]]

    def surface(points: Array) -> tuple[Array, Array]:
        parts = [part.gradient(points) for part in (densities[0], *likelihoods)]
        return np.sum([part[0] + part[1] for part in parts], axis=0), np.sum([part[2] for part in parts], axis=0)

    peak = peaks(surface, candidates, count=1)[0]
    if not peak.converged:
        raise ModelError("The subjects' joint posterior has no proper peak, so their parameters cannot be pooled.")
    return Gaussian(mean=peak.point, covariance=np.linalg.inv(peak.precision), labels=densities[0].labels)


def _on_own_scales(gaussian: Gaussian, density: Density) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    half = rng.multivariate_normal(0 * gaussian.mean, gaussian.covariance, DRAWS // 2, method="cholesky")
    labels, draws = flatten(density.constrain(gaussian.mean + np.vstack([half, -half])), density.model)
    ends = np.quantile(draws, [0.025, 0.975], axis=0)
    return _table(labels, draws.mean(axis=0), draws.std(axis=0), *ends, (draws > 0).mean(axis=0))


def _table(labels: tuple[str, ...], *columns: Array) -> pd.DataFrame:
    names = ["mean", "sd", "lower", "upper", "probability_positive"]
    return pd.DataFrame(np.column_stack(columns), pd.Index(labels, name="parameter"), names)
