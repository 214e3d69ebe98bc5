"""Parametric empirical Bayes: a linear model of subjects' parameters that uses each one's whole posterior."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from scipy.special import expit

from bayesmodels.comparisons import peb_fit, peb_prediction
from bayesmodels.comparisons.beliefs import Patterns, beliefs_of, choose, part, shape_doubts, summary
from bayesmodels.comparisons.peb_design import covariates_of, design_matrix, subject_fits
from bayesmodels.comparisons.peb_fit import Variances, hierarchy, units_of, updated
from bayesmodels.comparisons.reduction import Reduction, Templates, score, search_among, template_priors
from bayesmodels.comparisons.tables import listed
from bayesmodels.samplers.errors import ModelError, warn
from bayesmodels.samplers.results import Evidence, Gaussian, Seed, generator, with_warnings

if TYPE_CHECKING:
    import pymc as pm
    from matplotlib.figure import Figure

MAX_EFFECTS, MAX_COMBINATIONS = 3000, 200_000
MAX_WIDENING = 1.5  # of a posterior variance over the prior's; sampling noise stays below it


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PEB:
    """A group model of parameters.

    Attributes
    ----------
    effects
        For each covariate and parameter: the ``mean``, ``sd`` and 95% interval, and the ``probability`` that
        the effect is present when all the others are. Covariates are centred, so ``mean`` is the group's.
    between_sd
        How much subjects differ in each parameter, beyond the design.
    subjects
        Each subject's posterior under the empirical prior, over all the first level's Gaussian parameters.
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
    """Each subject's prior and posterior of the chosen parameters."""
    variances: Variances
    like: Literal["spm"] | None
    warnings: tuple[str, ...] = ()

    @property
    def subject_means(self) -> pd.DataFrame:
        """The updated means, subjects by parameters."""
        return pd.DataFrame([pd.Series(g.mean, g.labels) for g in self.subjects.values()], self.design.index)

    @cached_property
    def model(self) -> pm.Model:
        """The second level as a PyMC model of ``effects`` and ``between_sd``, for ``bm.fit``."""
        h, prior, _ = hierarchy(self.first_level, self.design, self.variances, self.like)
        return peb_fit.as_model(h, prior, list(self.design), units_of(self.design))

    def compare(self, templates: Templates, covariates: str | Sequence[str] | None = None) -> Reduction:
        """Compare every way of giving each of ``covariates`` one of the templates.

        ``templates`` are as in ``bm.reduce``, and name first-level parameters. The default covariates are the
        mean and the first after it; the others keep all their effects.
        """
        columns, size = (
            self._columns(list(self.design)[:2] if covariates is None else covariates),
            len(self.between_sd),
        )
        if not 0 < len(templates) ** len(columns) <= MAX_COMBINATIONS:
            raise ValueError(f"Compare from 1 to {MAX_COMBINATIONS} combinations, not {len(templates)}^{len(columns)}.")
        choices = np.indices([len(templates)] * len(columns)).reshape(len(columns), -1)
        full = self.prior.mean, np.sqrt(np.diag(self.prior.covariance))
        means, sds = (np.tile(x, (choices.shape[1], 1)) for x in full)
        for column, chosen in zip(columns, choices, strict=True):
            block = np.arange(size) + column * size
            prior = replace(part(self.prior, block), labels=tuple(self.between_sd.index))
            names, template_means, template_sds = template_priors(prior, templates)
            means[:, block], sds[:, block] = template_means[chosen], template_sds[chosen]
        levels = [names.rename(self.design.columns[column]) for column in columns]
        index = pd.MultiIndex.from_product(levels) if len(levels) > 1 else levels[0]
        return self._by_effect(score(beliefs_of(self), index, means, sds))

    def search(self, covariates: str | Sequence[str] | None = None, *, random_seed: Seed = 0) -> Reduction:
        """Weigh every on/off pattern of the effects of ``covariates``, which by default are all."""
        columns, size = (
            self._columns(list(self.design) if covariates is None else covariates),
            len(self.between_sd),
        )
        where = [column * size + k for column in sorted(columns) for k in range(size)]
        result = self._by_effect(search_among(beliefs_of(self), where, generator(random_seed)))
        warn(doubt for doubt in result.warnings if doubt not in self.warnings)
        return result

    def leave_one_out(
        self, covariate: str, parameters: Patterns | None = None, *, prior_width: float = 2.0
    ) -> peb_prediction.LeaveOneOut:
        """Predict each subject's ``covariate`` from their ``parameters`` (by default all).

        The covariate's prior has the other subjects' mean and ``prior_width`` times their SD. The default is
        SPM's; 1 shrinks the predictions more, and gives them the least squared error. Parameters that were
        picked for their effect in these same subjects make the result optimistic.
        """
        (column,), labels = self._columns(covariate), list(self.between_sd.index)
        if column == 0 or len(self.design) < self.design.shape[1] + 2:
            raise ValueError("Leave-one-out needs a covariate other than the mean, and two more subjects than effects.")
        if not 0 < prior_width < np.inf:
            raise ValueError(f"prior_width must be positive, not {prior_width}.")
        where = choose(labels, labels if parameters is None else parameters, transformed=True)
        chosen = [(part(prior, where), part(posterior, where)) for prior, posterior in self.first_level]
        h = hierarchy(chosen, self.design, self.variances, self.like)[0]
        return replace(
            peb_prediction.leave_one_out(h, self.design[covariate], column, prior_width),
            warnings=self.warnings,
        )

    def plot(self) -> Figure:
        """The effects, with intervals and probabilities."""
        from bayesmodels.comparisons.reduction_plots import plot_effects

        return plot_effects(self.effects)

    def _columns(self, covariates: str | Sequence[str]) -> list[int]:
        names = [covariates] if isinstance(covariates, str) else list(dict.fromkeys(covariates))
        if unknown := [name for name in names if name not in self.design]:
            raise ValueError(f"There is no covariate {unknown[0]!r}. The design has: {listed(self.design, 20)}.")
        return [self.design.columns.get_loc(name) for name in names]

    def _by_effect(self, result: Reduction) -> Reduction:
        return replace(result, parameters=result.parameters.set_axis(self.effects.index))

    def __repr__(self) -> str:
        table = self.effects.to_string(float_format="{:.3g}".format)
        return with_warnings(
            f"PEB of {len(self.design)} subjects, free energy {self.evidence.log_z:.2f}\n{table}",
            self.warnings,
        )


def peb(
    fits: Any,
    design: pd.DataFrame | Sequence[str] | None = None,
    parameters: Patterns | None = None,
    *,
    model: str | None = None,
    variances: Variances = "each",
    like: Literal["spm"] | None = None,
) -> PEB:
    """Explain subjects' parameters by a design, taking account of how well each is known.

    Parameters
    ----------
    fits
        A Study, or one fit for each subject in a list or by name, all of the same model.
    design
        A row for each subject, matched by its ``subject`` column or its index, or else in order. For a Study,
        it may be names of columns of ``study.subjects``. The group mean is always included. Covariates are
        centred, text becomes indicators, and no result depends on their units.
    parameters
        Labels, variables or patterns, as in ``bm.reduce``. The default is all with a Gaussian prior.
        They are modelled on the unconstrained scale: the log of a LogNormal, for example.
    model
        Which of a Study's models, if it has several.
    variances
        Whether ``"each"`` parameter has its own variance between subjects, each ``"variable"``, or a
        ``"single"`` one.
    like
        ``"spm"`` takes SPM's tight prior on those variances, its joint peak, and its narrowed posteriors.
    """
    if variances not in ("each", "variable", "single") or like not in (None, "spm"):
        raise ValueError("variances is 'each', 'variable' or 'single', and like is 'spm' or None.")
    names, each = subject_fits(fits, model)
    subjects = None if names is None else pd.Index(names, name="subject", tupleize_cols=False)
    matrix = design_matrix(covariates_of(design, subjects, len(each), getattr(fits, "subjects", pd.DataFrame())))
    beliefs = [beliefs_of(fit) for fit in each]
    available = beliefs[0].prior.labels
    labels = [
        available[k] for k in choose(available, available if parameters is None else parameters, transformed=True)
    ]
    if not 0 < len(labels) * matrix.shape[1] <= MAX_EFFECTS:
        raise ValueError(f"PEB takes from 1 to {MAX_EFFECTS} effects, not {len(labels)} x {matrix.shape[1]}.")
    places, doubted = [], {}
    for name, b in zip(matrix.index, beliefs, strict=True):
        if missing := [label for label in labels if label not in b.prior.labels]:
            raise ModelError(f"Subject {name} has no parameter {missing[0]!r}. Fit the same model to everyone.")
        places.append(np.array([b.prior.labels.index(label) for label in labels]))
        if found := b.warnings + shape_doubts(b, places[-1]):
            doubted[name] = found[0]
    first_level = [(part(b.prior, k), part(b.posterior, k)) for b, k in zip(beliefs, places, strict=True)]

    h, first_prior, widening = hierarchy(first_level, matrix, variances, like)
    log_precisions = peb_fit.best_log_precisions(h)
    fit, sd = peb_fit.given(h, log_precisions), np.sqrt(np.diag(first_prior.covariance))
    index = pd.MultiIndex.from_product([matrix.columns, labels], names=["covariate", "parameter"])
    scale, effect_labels = np.kron(1 / units_of(matrix), sd), tuple(f"{c} on {p}" for c, p in index)
    centre, units = np.kron(np.eye(matrix.shape[1])[0], first_prior.mean), np.outer(scale, scale)
    prior = Gaussian(
        mean=centre, covariance=np.kron(np.eye(matrix.shape[1]), h.correlation) * units, labels=effect_labels
    )
    posterior = Gaussian(mean=centre + scale * fit.mean, covariance=fit.covariance * units, labels=effect_labels)
    effects = summary(posterior).set_axis(index)
    # The Savage-Dickey ratio: the prior's density at zero over the posterior's.
    log_odds = ((effects["mean"] / effects["sd"]) ** 2 - (centre / scale) ** 2) / 2 + np.log(effects["sd"] / scale)
    expected = first_prior.mean + sd * (h.design @ fit.mean.reshape(matrix.shape[1], -1))

    for name in matrix.index[widening > MAX_WIDENING]:
        doubted[name] = "The posterior is wider than the prior, so its likelihood is not Gaussian."
    doubts = tuple(
        f"The fits of {len(doubted)} subjects ({listed(doubted)}) are in doubt. For {name}: {doubt}"
        for name, doubt in list(doubted.items())[:1]
    )
    evidences = [b.evidence for b in beliefs if b.evidence is not None]
    evidences = evidences if len(evidences) == len(beliefs) else []
    base = sum(evidence.log_z for evidence in evidences)
    warn(doubts)
    return PEB(
        effects=effects.assign(probability=expit(log_odds)),
        between_sd=pd.Series(np.sqrt(fit.variances) * sd, pd.Index(labels, name="parameter"), name="between_sd"),
        subjects={
            name: updated(b.prior, b.posterior, where, mean, fit.variances * sd**2)
            for name, b, where, mean in zip(matrix.index, beliefs, places, expected, strict=True)
        },
        evidence=Evidence(
            log_z=base + peb_fit.free_energy(h, log_precisions),
            mcse=float(np.linalg.norm([evidence.mcse for evidence in evidences])),
            method="peb",
            kind="approximation",
            warnings=doubts,
        ),
        gaussian=posterior,
        prior=prior,
        design=matrix,
        model_offset=float(base + h.offsets.sum()),
        first_level=first_level,
        variances=variances,
        like=like,
        warnings=doubts,
    )
