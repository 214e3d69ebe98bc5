"""Bayesian parameter averaging: the posterior if all subjects share one value of each parameter.

The subjects' likelihoods multiply, and the prior counts once. (SPM multiplies their posteriors,
which counts it once per subject.)
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.special import ndtr

from bayesmodels.comparisons.figures.effects import plot_effects
from bayesmodels.comparisons.intervals import draws_table
from bayesmodels.comparisons.nested.gaussians import normal_prior, shape_doubts
from bayesmodels.comparisons.studies.fits import ManyFits, fits_of
from bayesmodels.comparisons.studies.study import Study
from bayesmodels.comparisons.studies.subject_fit import flatten
from bayesmodels.samplers.base import Array, ModelError, TermsAndGradient, listed, warn
from bayesmodels.samplers.base.result import Parts
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place
from bayesmodels.samplers.results import Gaussian

if TYPE_CHECKING:
    from bayesmodels.samplers.density import Density

DRAWS = 20_000
DIFFERENT_PRIORS = "The subjects have different priors or parameters, so there is no one prior to count once."


@dataclass(frozen=True, kw_only=True, repr=False)
class ParameterAverage(Plotted):
    """The result of :func:`average_parameters`.

    Its ``plot`` shows each parameter with its interval.

    Attributes
    ----------
    table
        A row per parameter: ``mean``, ``sd``, a 95% interval, and the probability that it is positive.
    gaussian
        The posterior on the unconstrained scale.
    subjects, method
        How many subjects were pooled, and how.
    """

    table: pd.DataFrame
    gaussian: Gaussian
    subjects: int
    method: str
    warnings: tuple[str, ...] = ()

    NUMBER_FORMAT = "{:.3f}"

    def _parts(self) -> Parts:
        heading = f"Parameters shared by {self.subjects} subjects, with the prior counted once ({self.method})"
        return [heading, self.table]

    def _draw(self, ax: Place) -> Drawn:
        return plot_effects(ax, self.table)


def average_parameters(fits: ManyFits, model: Hashable | None = None) -> ParameterAverage:
    """Pool the subjects' fits of one model, as a fixed effect. Where subjects differ, use :func:`peb`.

    Variational Laplace fits are pooled by adding their precisions, as are fits outside a study and
    a study loaded from a file; their prior must be normal. Any other study is pooled by the Laplace approximation
    to the product of its subjects' likelihoods, which holds for any prior.

    Parameters
    ----------
    fits
        A study, or a fit for each subject in a list or by name.
    model
        The study's model, if it has several.

    Returns
    -------
    ParameterAverage
        The posterior of the shared parameters.

    Raises
    ------
    ModelError
        If the subjects have different parameters or priors.

    References
    ----------
    Kasess, Stephan, Weissenbacher, Pezawas, Moser and Windischberger (2010). Multi-subject analyses with dynamic causal
    modeling. NeuroImage 49, 3065-3074.
    """
    group = fits_of(fits, model)
    labels = group.fits[0].posterior.labels
    for fit in group.fits:
        if set(fit.posterior.labels) != set(labels):
            raise ModelError(
                f"Pooling needs the same parameters, but one subject has {listed(labels, 10)} "
                f"and another has {listed(fit.posterior.labels, 10)}."
            )
    group.require_same_categories(labels)
    posteriors = [fit.posterior.marginal(labels) for fit in group.fits]

    has_models = isinstance(fits, Study) and fits.method != "variational_laplace"
    densities = [fit.density() for fit in group.fits if has_models and fit.density is not None]
    doubts = group.warnings(() if densities else shape_doubts(fit.skewed, labels) for fit in group.fits)
    if densities:
        gaussian = _multiply_likelihoods(densities, np.array([posterior.mean for posterior in posteriors]))
        table = _on_own_scales(gaussian, densities[0])
    else:
        gaussian = _add_precisions(posteriors, [normal_prior(fit, labels) for fit in group.fits])
        table = gaussian.table.assign(probability_positive=ndtr(gaussian.mean / gaussian.sd))
    warn(doubts)
    method = "product of likelihoods" if densities else "sum of precisions"
    return ParameterAverage(table=table, gaussian=gaussian, subjects=len(posteriors), method=method, warnings=doubts)


def _add_precisions(posteriors: list[Gaussian], priors: list[Gaussian]) -> Gaussian:
    labels = posteriors[0].labels
    if any(set(each.labels) != set(labels) for each in priors):
        raise ModelError(
            "These fits have no normal prior on all their parameters, so pooling needs their models. "
            "Pass the result of bm.study; with its checkpoint, nothing is refitted."
        )
    prior, *others = [each.marginal(labels) for each in priors]
    if not all(np.allclose(x.mean, prior.mean) and np.allclose(x.covariance, prior.covariance) for x in others):
        raise ModelError(DIFFERENT_PRIORS)
    powers = np.array([1] * len(posteriors) + [1 - len(posteriors)])
    precisions = powers[:, None, None] * np.linalg.inv([each.covariance for each in (*posteriors, prior)])
    precision = precisions.sum(axis=0)
    if np.linalg.eigvalsh(precision)[0] <= 0:
        raise ModelError("The posteriors are wider than the prior, so they cannot be pooled.")
    shift = np.einsum("nij,nj->i", precisions, [each.mean for each in (*posteriors, prior)])
    return Gaussian(mean=np.linalg.solve(precision, shift), covariance=np.linalg.inv(precision), labels=labels)


def _multiply_likelihoods(densities: list[Density], means: Array) -> Gaussian:
    from bayesmodels.samplers.numerics.optimise import peaks

    densities[0].require_continuous("Averaging parameters")
    candidates = np.vstack([means.mean(axis=0), means[:: len(means) // 16 + 1]])
    orders = [pd.Index(densities[0].labels).get_indexer(density.labels) for density in densities]
    log_priors = np.array([x.only(x.prior).log_joint(candidates[:, k]) for x, k in zip(densities, orders, strict=True)])
    if not np.allclose(log_priors, log_priors[0]):
        raise ModelError(DIFFERENT_PRIORS)
    factors = [densities[0], *[density.only((), density.likelihood) for density in densities[1:]]]

    def product(points: Array) -> TermsAndGradient:
        parts = [factor.gradient(points[:, order]) for factor, order in zip(factors, orders, strict=True)]
        gradient = np.sum([part.gradient[:, order.argsort()] for part, order in zip(parts, orders, strict=True)], 0)
        return TermsAndGradient(parts[0].log_prior, np.sum([part.log_likelihood for part in parts], 0), gradient)

    peak = peaks(product, candidates, count=1)[0]
    if not peak.converged:
        raise ModelError("The subjects' joint posterior has no proper peak, so their parameters cannot be pooled.")
    return Gaussian(mean=peak.point, covariance=np.linalg.inv(peak.precision), labels=densities[0].labels)


def _on_own_scales(gaussian: Gaussian, density: Density) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    half = rng.multivariate_normal(0 * gaussian.mean, gaussian.covariance, DRAWS // 2, method="cholesky")
    labels, draws = flatten(density.constrain(gaussian.mean + np.vstack([half, -half])), density.model)
    return draws_table(draws, pd.Index(labels, name="parameter"))
