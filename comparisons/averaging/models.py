"""Estimates that do not hang on one model: Bayesian model averaging (Penny et al., 2010)."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd
from scipy.special import log_softmax, logsumexp, softmax

from bayesmodels.comparisons.figures.effects import plot_effects
from bayesmodels.comparisons.intervals import draws_table
from bayesmodels.comparisons.selection.evidences import as_evidences
from bayesmodels.comparisons.selection.fixed_effects import FixedEffects
from bayesmodels.comparisons.selection.random_effects import GroupSelection
from bayesmodels.comparisons.studies.study import Study
from bayesmodels.comparisons.studies.subject_fit import KEPT_DRAWS, SubjectFit
from bayesmodels.comparisons.tables.families import family_sizes
from bayesmodels.comparisons.tables.subjects import rows_of, with_subjects
from bayesmodels.samplers.base import Array, Positive, Seed, checked, generator, listed, require_among
from bayesmodels.samplers.base.result import Parts, warned
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place
from bayesmodels.samplers.results import TAILS

type Group = GroupSelection | FixedEffects | None

DRAWS = 2000
SAME_EVIDENCE = 0.05  # nats; two runs of one study agree to well within this


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelAverage(Plotted):
    """The result of :func:`average_models`.

    Its ``plot`` shows each parameter's average with its interval.

    Attributes
    ----------
    estimates
        A row per subject and parameter: ``mean``, ``sd``, a 95% interval, and the probability of
        the models that have the parameter (``present``), beside the subject's own columns.
    table
        A row per parameter: the posterior of its average over these subjects, and the SD of their
        means. To generalise to the population, test ``estimates``, or use :func:`peb`.
    weights
        Each model's weight for each subject.
    """

    table: pd.DataFrame
    estimates: pd.DataFrame
    weights: pd.DataFrame
    warnings: tuple[str, ...] = ()

    NUMBER_FORMAT = "{:.3f}"

    def _parts(self) -> Parts:
        models = listed(self.weights.columns, 10)
        return [f"Average over {len(self.weights)} subjects and the models {models}", self.table]

    def _draw(self, ax: Place) -> Drawn:
        return plot_effects(ax, self.table)


@checked
def average_models(
    study: Study,
    group: GroupSelection | FixedEffects | None = None,
    *,
    models: Iterable[Hashable] | None = None,
    family: Hashable | None = None,
    window: Positive | None = None,
    absent: float | Mapping[str, float] | None = None,
    random_seed: Seed = None,
) -> ModelAverage:
    """Average each subject's posterior over models. Parameters are matched by name.

    Parameters
    ----------
    study
        The result of :func:`study`.
    group
        The result of :func:`group_bms` or :func:`fixed_effects`, which then weighs the models.
        Without it, each subject's own evidences do.
    models, family
        Average only over these models, or over this family of ``group``.
    window
        Occam's window: for each subject, leave out models less probable than the best by more than
        these odds, such as 20.
    absent
        A parameter's value in models that lack it, such as 0 for a connection: one number, or a
        dict by name. Otherwise a parameter is averaged over the models that have it.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.

    Returns
    -------
    ModelAverage
        Each subject's averaged estimates, and their average over the subjects.

    References
    ----------
    Penny, Stephan, Daunizeau, Rosa, Friston, Schofield and Leff (2010). Comparing families of dynamic causal models.
    PLoS Computational Biology 6, e1000709.
    """
    if not isinstance(study, Study):
        raise TypeError(f"Averaging needs the result of bm.study, not a {type(study).__name__}.")
    if not isinstance(group, GroupSelection | FixedEffects | None):
        raise TypeError(f"group must be the result of bm.group_bms or bm.fixed_effects, not a {type(group).__name__}.")
    data, rng = as_evidences(study), generator(random_seed)
    log_weights = _log_weights(data.log_z, group)
    log_weights = log_weights[_chosen(log_weights.columns, group, models, family)]
    if window is not None:
        if not window >= 1:
            raise ValueError(f"The window is odds of at least 1, such as 20, not {window}.")
        log_weights = log_weights.where(log_weights.ge(log_weights.max(axis=1) - np.log(window), axis=0), -np.inf)
    fits = [study.fits[model] for model in log_weights]
    names = (own[subject].parameters for own in fits for subject in log_weights.index)
    parameters = pd.Index(dict.fromkeys(name for each in dict.fromkeys(names) for name in each), name="parameter")
    fill = _absent_values(absent, parameters)

    rows, totals, counted = [], np.zeros((DRAWS, len(parameters))), np.zeros(len(parameters))
    for subject, own in zip(log_weights.index, log_weights.to_numpy(), strict=True):
        summary, draws = _mix([each[subject] for each in fits], own, parameters, fill, rng)
        rows.append(summary)
        totals += np.nan_to_num(draws)
        counted += ~np.isnan(draws[0])

    index = pd.MultiIndex.from_product([log_weights.index, parameters])
    estimates = pd.DataFrame(np.vstack(rows), index, ["mean", "sd", "lower", "upper", "present"]).dropna()
    draws = pd.DataFrame(totals / np.maximum(counted, 1), columns=parameters).loc[:, counted > 0]
    result = ModelAverage(
        table=_over_subjects(estimates, draws),
        estimates=with_subjects(estimates.reset_index(), study.subjects),
        weights=pd.DataFrame(softmax(log_weights.to_numpy(), axis=1), *log_weights.axes),
        warnings=tuple(dict.fromkeys(data.warnings + (group.warnings if group else ()))),
    )
    return warned(result)


def _over_subjects(estimates: pd.DataFrame, draws: pd.DataFrame) -> pd.DataFrame:
    """The posterior of each parameter's average over the subjects, of which these are the ``draws``."""
    by_parameter = estimates.groupby("parameter", sort=False)
    means, sds = by_parameter["mean"], by_parameter["sd"]
    # The means are known better than the kept draws show. An absent parameter's exact zeros must not gain a sign.
    draws += (draws != 0) * (means.mean() - draws.mean())
    table = draws_table(draws.to_numpy(), draws.columns)
    return table.assign(mean=means.mean(), sd=sds.apply(np.linalg.norm) / sds.size(), between_subjects_sd=means.std())


def _mix(
    fits: list[SubjectFit], log_weights: Array, parameters: pd.Index, fill: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """One subject's mixture: a row of summaries and a column of draws for each parameter."""
    places = {name: place for place, name in enumerate(parameters)}
    means, sds = np.tile(fill, (len(fits), 1)), np.zeros((len(fits), len(fill)))
    kept, has = np.tile(fill, (len(fits), KEPT_DRAWS, 1)), np.zeros(means.shape, bool)
    for k, fit in enumerate(fits):
        columns = [places[name] for name in fit.parameters]
        means[k, columns], sds[k, columns], has[k, columns] = fit.mean, fit.sd, True
        kept[k][:, columns] = fit.draws
    with np.errstate(invalid="ignore"):  # NaN where no model with any weight has the parameter
        weights = softmax(np.where(np.isnan(means), -np.inf, log_weights[:, None]), axis=0)
    means = np.nan_to_num(means)
    mean = (weights * means).sum(axis=0)
    sd = np.sqrt((weights * (sds**2 + (means - mean) ** 2)).sum(axis=0))
    models = (rng.random((DRAWS, 1, 1)) > weights.cumsum(axis=0)[:-1]).sum(axis=1)
    draws = kept[models, rng.integers(KEPT_DRAWS, size=(DRAWS, 1)), np.arange(len(fill))]
    draws[:, np.isnan(mean)] = np.nan
    present = np.exp(log_weights - logsumexp(log_weights)) @ has
    return np.column_stack([mean, sd, *np.quantile(draws, TAILS, axis=0), present]), draws


def _log_weights(log_z: pd.DataFrame, group: Group) -> pd.DataFrame:
    if group is None:
        return log_z
    if not set(group.table.index) <= set(log_z.columns):
        raise ValueError(f"The group result is of other models than the study: {listed(group.table.index)}.")
    log_z = log_z[group.table.index]
    if isinstance(group, FixedEffects):
        sizes = 1.0 if group.membership is None else family_sizes(group.membership)
        return pd.DataFrame(0.0, *log_z.axes) + (group.table["log_z"] - np.log(sizes))
    # For a subject outside the group, and where an attribution underflows, the frequencies are the prior.
    predicted = log_z + np.log(group.table["frequency"])
    predicted = predicted.sub(logsumexp(predicted.to_numpy(), axis=1), axis=0)
    rows = rows_of(log_z.index, group.log_z.index, "the group")
    # A subject of the same name with other Bayes factors is someone else, or another session.
    theirs, ours = (log_softmax(table.to_numpy(), axis=1) for table in (group.log_z.iloc[rows], log_z))
    is_member = (rows >= 0) & np.isclose(theirs, ours, rtol=0, atol=SAME_EVIDENCE).all(axis=1)
    attributions = group.attributions.iloc[rows].set_axis(log_z.index)
    return np.log(attributions.where(is_member[:, None] & (attributions > 0))).fillna(predicted)


def _chosen(names: pd.Index, group: Group, models: Iterable[Hashable] | None, family: Hashable) -> list[Hashable]:
    is_one = isinstance(models, str) or not isinstance(models, Iterable)
    chosen = list(names if models is None else dict.fromkeys([models] if is_one else models))
    for model in chosen:
        require_among(model, names, "model")
    if family is not None:
        if group is None or group.membership is None or family not in group.membership:
            raise ValueError(f"There is no family {family!r}. Pass a group result that was given `families`.")
        chosen = [model for model in chosen if group.membership.at[model, family]]
    if not chosen:
        raise ValueError("There are no models to average over.")
    return chosen


def _absent_values(absent: float | Mapping[str, float] | None, parameters: pd.Index) -> Array:
    values = absent.values() if isinstance(absent, Mapping) else [] if absent is None else [absent]
    if not all(isinstance(x, Real) and not isinstance(x, bool) and np.isfinite(float(x)) for x in values):
        raise ValueError(f"absent must be a finite number, or a dict of them by parameter, not {absent!r}.")
    if not isinstance(absent, Mapping):
        return np.full(len(parameters), np.nan if absent is None else absent, float)
    variables = [label.partition("[")[0] for label in parameters]
    if unknown := [name for name in absent if name not in parameters and name not in variables]:
        raise ValueError(f"No model has a parameter {unknown[0]!r}. They have: {listed(parameters, 20)}.")
    pairs = zip(parameters, variables, strict=True)
    return np.array([absent.get(label, absent.get(variable, np.nan)) for label, variable in pairs], float)
