"""Parametric empirical Bayes: a linear model of subjects' parameters that uses each one's whole posterior."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from bayesmodels.comparisons.figures.effects import plot_effects
from bayesmodels.comparisons.nested import gaussians, reduction
from bayesmodels.comparisons.nested.gaussians import GaussianFit, Patterns, choose
from bayesmodels.comparisons.nested.reduction import Reduction, Templates
from bayesmodels.comparisons.peb import algebra, spreads
from bayesmodels.comparisons.peb.algebra import Hierarchy, Variances
from bayesmodels.comparisons.peb.design import covariates_of
from bayesmodels.comparisons.peb.first_level import chosen_labels, first_level_of
from bayesmodels.comparisons.peb.prediction import LeaveOneOut, leave_one_out
from bayesmodels.comparisons.peb.spreads import Average
from bayesmodels.comparisons.studies.fits import ManyFits, fits_of
from bayesmodels.comparisons.tables.design import design_matrix
from bayesmodels.comparisons.tables.subjects import Facts
from bayesmodels.samplers.base import Positive, Seed, as_list, checked, generator, listed, require_among
from bayesmodels.samplers.base.result import Parts, warned
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place
from bayesmodels.samplers.results import Evidence, Findings, Gaussian

if TYPE_CHECKING:
    import pymc as pm

MAX_COMBINATIONS = 200_000  # of templates, each a row of every effect's prior
LEVELS = ("covariate", "parameter")
MAX_WIDENING = 1.5  # of a posterior variance over the prior's; sampling noise stays below it


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PEB(Plotted):
    """A group model of parameters.

    Its ``plot`` shows the effects, with intervals and probabilities.

    Attributes
    ----------
    effects
        For each covariate and parameter: the ``mean``, ``sd`` and 95% interval, and the ``probability`` that
        the effect is present when all the others are. Covariates are centred, so ``mean`` is the group's.
    between_sd
        How much subjects most probably differ in each parameter, beyond the design. The effects are averaged over
        its uncertainty.
    subjects
        Each subject's posterior under the empirical prior, over the chosen parameters and, if these all have a
        Gaussian prior, over the others that do.
    evidence
        The free energy of the whole study. If a fit had none, it is relative to the first-level models'.
    gaussian, prior
        Of the effects, labelled as in ``"age on beta"``, so that ``bm.reduce`` takes this result too.
    model_offset
        What to add to the evidence of ``model`` to compare it with ``evidence``.
    """

    effects: pd.DataFrame
    between_sd: pd.Series
    subjects: dict[Any, Gaussian]
    evidence: Evidence
    gaussian: Gaussian
    prior: Gaussian
    design: pd.DataFrame
    model_offset: float
    first_level: list[tuple[Gaussian, Gaussian]]
    """Each subject's prior and posterior of the chosen parameters, and then of the pooled ones."""
    variances: Variances
    like: Literal["spm"] | None
    warnings: tuple[str, ...] = ()

    NUMBER_FORMAT = "{:.3g}"

    @property
    def subject_means(self) -> pd.DataFrame:
        """The updated means, subjects by parameters."""
        return pd.DataFrame([pd.Series(g.mean, g.labels) for g in self.subjects.values()], self.design.index)

    @property
    def pooled(self) -> tuple[str, ...]:
        """The parameters that were not chosen, but have a group model too, lest their priors bias the rest."""
        return self.first_level[0][0].labels[len(self.between_sd) :]

    @property
    def findings(self) -> Findings:
        """The effects as a fit."""
        return Findings(gaussian=self.gaussian, prior=self.prior, evidence=self.evidence, warnings=self.warnings)

    @cached_property
    def model(self) -> pm.Model:
        """The second level as a PyMC model of ``effects`` and ``between_sd``, for ``bm.fit``."""
        h = algebra.hierarchy(self.first_level, self.design, self.variances, self.like, self.pooled)
        return algebra.as_model(h, self.design)

    def compare(self, templates: Templates, covariates: str | Sequence[str] | None = None) -> Reduction:
        """Compare every way of giving each of ``covariates`` one of the templates.

        Parameters
        ----------
        templates
            As in :func:`reduce`. They name first-level parameters.
        covariates
            By default, the mean and the first after it. The others keep all their effects.

        Returns
        -------
        Reduction
            A row for each combination of templates.
        """
        columns = self._columns(self.design.columns[:2] if covariates is None else covariates)
        if not 0 < len(templates) ** len(columns) <= MAX_COMBINATIONS:
            raise ValueError(f"Compare 1 to {MAX_COMBINATIONS} combinations, not {len(templates)}^{len(columns)}.")
        choices = np.indices([len(templates)] * len(columns)).reshape(len(columns), -1)
        means, sds = reduction.unreduced(self.prior, choices.shape[1])
        for column, chosen in zip(columns, choices, strict=True):
            block = self._effects_of(column)
            prior = replace(self.prior.take(block), labels=tuple(self.between_sd.index))
            names, template_means, template_sds = reduction.template_priors(prior, templates)
            means[:, block], sds[:, block] = template_means[chosen], template_sds[chosen]
        levels = [names.rename(self.design.columns[column]) for column in columns]
        index = pd.MultiIndex.from_product(levels) if len(levels) > 1 else levels[0]
        return warned(self._by_effect(reduction.score(self._gaussian_fit(), index, means, sds)))

    @checked
    def search(self, covariates: str | Sequence[str] | None = None, *, random_seed: Seed = 0) -> Reduction:
        """Weigh every on/off pattern of the effects.

        Parameters
        ----------
        covariates
            Whose effects are switched. By default, all.
        random_seed
            A whole number or a NumPy Generator, which makes the result repeatable.

        Returns
        -------
        Reduction
            The patterns, and each effect averaged over them.
        """
        columns = self._columns(self.design if covariates is None else covariates)
        where = [k for column in sorted(columns) for k in self._effects_of(column)]
        return warned(self._by_effect(reduction.search_among(self._gaussian_fit(), where, generator(random_seed))))

    @checked
    def leave_one_out(
        self, covariate: str, parameters: Patterns | None = None, *, prior_width: Positive = 2.0
    ) -> LeaveOneOut:
        """Predict each subject's covariate from their parameters, with a group model of everyone else.

        Parameters
        ----------
        covariate
            A column of the design, other than the mean.
        parameters
            What to predict it from: by default all. Parameters that were picked for their effect in these same subjects
            make the result optimistic.
        prior_width
            The covariate's prior has the other subjects' mean and this many times their SD. The default is SPM's; 1
            shrinks the predictions more, and gives them the least squared error.

        Returns
        -------
        LeaveOneOut
            The predictions, and how well they agree with the actual values.
        """
        if not isinstance(covariate, str):
            raise TypeError(f"covariate is the name of one of: {listed(self.design, 20)}. It is not {covariate!r}.")
        (column,) = self._columns(covariate)
        if column == 0 or len(self.design) < self.design.shape[1] + 2:
            raise ValueError("Leave-one-out needs a covariate other than the mean, and two more subjects than effects.")
        labels = list(self.between_sd.index)
        where = choose(labels, labels if parameters is None else parameters, transformed=True)
        chosen = [(prior.take(where), posterior.take(where)) for prior, posterior in self.first_level]
        h = algebra.hierarchy(chosen, self.design, self.variances, self.like)
        return warned(replace(leave_one_out(h, self.design[covariate], column, prior_width), warnings=self.warnings))

    def _gaussian_fit(self) -> GaussianFit:
        return GaussianFit(self.prior, self.gaussian, self.evidence, (), self.warnings)

    def _columns(self, covariates: str | Sequence[str]) -> list[int]:
        names = list(dict.fromkeys(as_list(covariates)))
        if not names:
            raise ValueError(f"Name at least one covariate. The design has: {listed(self.design, 20)}.")
        for name in names:
            require_among(name, self.design.columns, "covariate")
        return [self.design.columns.get_loc(name) for name in names]

    def _effects_of(self, column: int) -> list[int]:
        return list(range(column * len(self.between_sd), (column + 1) * len(self.between_sd)))

    def _by_effect(self, result: Reduction) -> Reduction:
        return replace(result, parameters=result.parameters.set_axis(self.effects.index))

    @property
    def table(self) -> pd.DataFrame:
        """The ``effects``."""
        return self.effects

    def _parts(self) -> Parts:
        return [f"PEB of {len(self.design)} subjects, free energy {self.evidence.log_z:.2f}", self.effects]

    def _draw(self, ax: Place) -> Drawn:
        return plot_effects(ax, self.effects)


@checked
def peb(
    fits: ManyFits,
    design: Facts | None = None,
    parameters: Patterns | None = None,
    *,
    model: Hashable | None = None,
    variances: Variances = "each",
    like: Literal["spm"] | None = None,
    progressbar: bool = True,
) -> PEB:
    """Explain subjects' parameters by a design, taking account of how well each is known.

    A fit by Laplace's method or a variational one gives a peak, which is not the mean of a skewed posterior. So its
    model is evaluated again under the group's prior. Without the models, the result is in doubt.

    Parameters
    ----------
    fits
        A Study, or one fit for each subject in a list or by name, all of the same model.
    design
        A row for each subject, matched by name to a Study or a dict, and in order to a list. For a Study,
        it may be names of columns of ``study.subjects``. The group mean is always included. Covariates are
        centred, text becomes indicators, and no result depends on their units.
    parameters
        Labels, variables or patterns, as in ``bm.reduce``. The default is all. They are modelled on the
        unconstrained scale: the log odds of a rate, for example. Those without a Gaussian prior need the
        subjects' models, which fits loaded from a file lack.
    model
        Which of a Study's models, if it has several.
    variances
        Whether ``"each"`` parameter has its own variance between subjects, each ``"variable"``, or a
        ``"single"`` one.
    like
        ``"spm"`` takes SPM's tight prior on those variances, its joint peak, and its narrowed posteriors. It takes
        each peak for a mean, as SPM does.
    progressbar
        Show one while the subjects' models are evaluated again.

    Returns
    -------
    PEB
        The group's effects, and each subject's posterior under the group's prior.

    Raises
    ------
    ModelError
        If the subjects have different parameters, or a chosen one has a prior that the group's cannot replace.

    References
    ----------
    Friston, Litvak, Oswal, Razi, Stephan, van Wijk, Ziegler and Zeidman (2016). Bayesian model reduction and empirical
    Bayes for group (DCM) studies. NeuroImage 128, 413-431.

    Minka (2001). Expectation propagation for approximate Bayesian inference. Uncertainty in Artificial Intelligence 17,
    362-369.

    Examples
    --------
    >>> import bayesmodels as bm
    >>> fits = [bm.fit(bm.models.normal_normal([y] * 20), "exact") for y in (0.9, 1.1, 0.8, 1.2)]
    >>> bm.peb(fits).effects["mean"].round(1).tolist()
    [1.0]
    """
    group = fits_of(fits, model)
    matrix = design_matrix(covariates_of(design, group))
    labels = chosen_labels(group, matrix, parameters)
    individual, whole, pooled, further, unsettled = first_level_of(group, labels, matrix, variances, like, progressbar)
    modelled = [*labels, *pooled]
    first_level = [(g.prior.marginal(modelled), g.posterior.marginal(modelled)) for g in individual]

    h = algebra.hierarchy(first_level, matrix, variances, like, pooled)
    peak = algebra.best_log_precisions(h)
    if like:
        found = spreads.at_peak(h, peak, algebra.hierarchy(first_level, matrix, variances, None))
    else:
        found = spreads.averaged(h, peak)
    prior, posterior = _in_own_units(h, found, matrix)
    places = np.arange(len(prior.mean)).reshape(matrix.shape[1], -1)
    own, aside = places[:, : len(labels)].ravel(), places[1:, len(labels) :].ravel()
    base, mcse = _first_level_evidence(individual)
    # The evidence is for a design that acts on the chosen parameters alone, by the Savage-Dickey ratio.
    base += _log_density_at_zero(posterior.take(aside)) - _log_density_at_zero(prior.take(aside))
    prior, posterior = prior.take(own), posterior.take(own)
    between_sd = (np.sqrt(algebra.variances_of(peak[h.components])) * h.first_prior.sd)[: len(labels)]

    for k in np.flatnonzero(h.widening > MAX_WIDENING):
        further[k] += ("The posterior is wider than the prior, so its likelihood is not Gaussian.",)
    doubts = group.warnings(further, matrix.index) + unsettled + found.warnings
    log_z, mcse = base + found.log_factor, float(np.hypot(mcse, found.mcse))
    result = PEB(
        effects=_effects(prior, posterior).set_axis(pd.MultiIndex.from_product([matrix.columns, labels], names=LEVELS)),
        between_sd=pd.Series(between_sd, pd.Index(labels, name="parameter"), name="between_sd"),
        subjects=dict(zip(matrix.index, _subjects(h, found, whole), strict=True)),
        evidence=Evidence(log_z=log_z, mcse=mcse, method="peb", kind="approximation", warnings=doubts),
        gaussian=posterior,
        prior=prior,
        design=matrix,
        model_offset=float(base + h.offsets.sum()),
        first_level=first_level,
        variances=variances,
        like=like,
        warnings=doubts,
    )
    return warned(result)


def _subjects(h: Hierarchy, found: Average, individual: list[GaussianFit]) -> list[Gaussian]:
    unit = h.first_prior
    means = unit.mean + unit.sd * found.subject_means
    covariances = found.subject_covariances * np.outer(unit.sd, unit.sd)
    return [
        algebra.updated(fit.posterior, replace(unit, mean=mean, covariance=covariance))
        for fit, mean, covariance in zip(individual, means, covariances, strict=True)
    ]


def _log_density_at_zero(gaussian: Gaussian) -> float:
    return float(gaussians.log_normal(np.zeros((1, len(gaussian.mean))), gaussian)[0])


def _in_own_units(h: Hierarchy, estimate: Average, matrix: pd.DataFrame) -> tuple[Gaussian, Gaussian]:
    """The effects' prior and posterior, per unit of each covariate."""
    labels = tuple(f"{covariate} on {parameter}" for covariate in matrix for parameter in h.first_prior.labels)
    identity = np.eye(matrix.shape[1])
    centre = np.kron(identity[0], h.first_prior.mean)
    scale = np.kron(1 / algebra.units_of(matrix), h.first_prior.sd)
    units = np.outer(scale, scale)
    prior = Gaussian(mean=centre, covariance=np.kron(identity, h.correlation) * units, labels=labels)
    return prior, replace(prior, mean=centre + scale * estimate.mean, covariance=estimate.covariance * units)


def _effects(prior: Gaussian, posterior: Gaussian) -> pd.DataFrame:
    """An effect's odds of being present are the Savage-Dickey ratio: the prior density at zero over the posterior."""
    before, after = (-((each.mean / each.sd) ** 2) / 2 - np.log(each.sd) for each in (prior, posterior))
    return posterior.table.assign(probability=expit(before - after))


def _first_level_evidence(individual: list[GaussianFit]) -> tuple[float, float]:
    """The subjects' summed log evidence and its error, or zeros if any of them has none."""
    found = [g.evidence for g in individual if g.evidence is not None]
    if len(found) < len(individual):
        return 0.0, 0.0
    return sum(each.log_z for each in found), float(np.linalg.norm([each.mcse for each in found]))
