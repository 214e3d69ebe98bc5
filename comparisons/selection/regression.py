"""Does a covariate predict which model a subject uses? A multinomial regression on latent models."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd
from scipy.special import expit

from bayesmodels.comparisons.figures.effects import plot_effects
from bayesmodels.comparisons.intervals import draws_table
from bayesmodels.comparisons.selection.evidences import MAX_LEVELS, EvidenceTable, Source, as_evidences
from bayesmodels.comparisons.selection.random_effects import Prior, prior_counts
from bayesmodels.comparisons.tables.subjects import Facts, design_columns, for_subjects, require_complete
from bayesmodels.samplers.base import Array, Positive, Seed, checked, generator
from bayesmodels.samplers.base.result import Parts, warned, without_tiny_errors
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place
from bayesmodels.samplers.results import Evidence

if TYPE_CHECKING:
    import pymc as pm


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelRegression(Plotted):
    """The result of :func:`model_regression`.

    Its ``plot`` shows the effects with their intervals.

    Attributes
    ----------
    table
        A row per covariate: the log Bayes factor for it, given the others, and its probability at even odds.
    effects
        The change in each model's log odds (against the models' average) for one SD of a covariate, or
        for a level against the first: mean, 95% interval, and the probability that it is positive.
    """

    table: pd.DataFrame
    effects: pd.DataFrame
    warnings: tuple[str, ...] = ()
    model: pm.Model | None = field(default=None, compare=False, metadata={"saved": False})

    NUMBER_FORMAT = "{:.3f}"

    def _parts(self) -> Parts:
        return ["Do the covariates predict the model?", without_tiny_errors(self.table), "Their effects", self.effects]

    def _draw(self, ax: Place) -> Drawn:
        return plot_effects(ax, self.effects, "change in log odds, with 95% interval")


@checked
def model_regression(
    evidences: Source, covariates: Facts, *, prior: Prior = 1.0, effect_sd: Positive = 1.0, random_seed: Seed = None
) -> ModelRegression:
    """Test whether covariates predict which model a subject uses.

    A subject's chance of model ``k`` is proportional to ``frequency[k] * exp(covariates @ effect[:, k])``.
    With no effects, that is the model of :func:`group_bms`.

    Parameters
    ----------
    evidences
        A study or a table of log evidences.
    covariates
        Columns of the study's trials, or a Series or DataFrame by subject. Numbers are standardised,
        so their units do not matter; text is a factor.
    prior
        The Dirichlet count of each model, as for :func:`group_bms`.
    effect_sd
        The prior SD of the change in the log odds between two models, for one SD of a covariate.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.

    Returns
    -------
    ModelRegression
        The Bayes factor for each covariate, and its effects.

    References
    ----------
    Stephan, Penny, Daunizeau, Moran and Friston (2009). Bayesian model selection for group studies. NeuroImage 46,
    1004-1017.
    """
    from bayesmodels.samplers.base.runtime import one_thread
    from bayesmodels.samplers.density import Density
    from bayesmodels.samplers.evidence import estimate

    data, rng = as_evidences(evidences), generator(random_seed)
    models = data.log_z.columns
    table = for_subjects(covariates, data.log_z.index, data.subjects, "covariates")
    if table.columns.empty:
        raise ValueError("There is no covariate: the table holds only the subjects' names.")
    require_complete(table)
    terms = {name: _design(column) for name, column in table.items()}
    design, counts = pd.concat(terms.values(), axis=1), prior_counts(prior, models, None)

    subsets = [design, *(design.drop(columns=term.columns) for term in terms.values())]
    densities = [Density(_regression_model(data, subset, counts, effect_sd)) for subset in subsets]
    with one_thread():
        solutions = [estimate(density, rng, tolerance=0.02) for density in densities]
    full, *reduced = (cast(Evidence, solution.evidence) for solution in solutions)
    log_factors = np.array([full.log_z - evidence.log_z for evidence in reduced])
    errors = [np.hypot(full.mcse, evidence.mcse) for evidence in reduced]
    draws = densities[0].constrain(solutions[0].points.reshape(-1, densities[0].size))["effect"]
    effects = pd.MultiIndex.from_product([design.columns, models], names=["covariate", "model"])
    columns = {"log_bayes_factor": log_factors, "mcse": errors, "probability": expit(log_factors)}
    result = ModelRegression(
        table=pd.DataFrame(columns, pd.Index(terms, name="covariate")),
        effects=draws_table(draws.reshape(len(draws), -1), effects).drop(columns="sd"),
        warnings=data.warnings + tuple(doubt for each in (full, *reduced) for doubt in each.warnings),
        model=densities[0].model,
    )
    return warned(result)


def _design(covariate: pd.Series) -> pd.DataFrame:
    """A covariate's centred columns. Numbers are measured in their SDs."""
    is_numbers = covariate.dtype.kind in "iuf"
    if not is_numbers and (count := covariate.nunique()) > MAX_LEVELS:
        raise ValueError(
            f"The covariate {covariate.name!r} is text with {count} different values. Convert it to numbers."
        )
    columns = design_columns(covariate, " = ")
    return (columns - columns.mean()) / (columns.std() if is_numbers else 1)


def _regression_model(data: EvidenceTable, design: pd.DataFrame, prior: Array, effect_sd: float) -> pm.Model:
    import pymc as pm
    import pytensor.tensor as pt

    with pm.Model(coords={"covariate": list(design.columns), "model": list(data.log_z.columns)}, model=None) as model:
        chances = pm.Dirichlet("frequency", prior, dims="model")[None]
        if design.shape[1]:
            effect = pm.ZeroSumNormal("effect", effect_sd / np.sqrt(2), dims=("covariate", "model"))
            chances = pt.special.softmax(pt.log(chances) + design.to_numpy(float) @ effect, axis=1)
        pm.Potential("subjects", pt.log((chances * data.likelihood()).sum(axis=1)))
    return model
