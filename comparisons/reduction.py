"""Bayesian model reduction: the evidence and posterior of nested models, without refitting."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from bayesmodels.comparisons.beliefs import Beliefs, Patterns, beliefs_of, choose, normal_prior, shape_doubts, summary
from bayesmodels.comparisons.doubted_figures import with_doubts
from bayesmodels.comparisons.fits import OneFit, as_fitted
from bayesmodels.comparisons.reduced_priors import Reducer, sample_patterns
from bayesmodels.comparisons.tables import listed
from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.base.errors import ModelError, warn
from bayesmodels.samplers.base.options import checked
from bayesmodels.samplers.base.seeds import Seed, generator
from bayesmodels.samplers.results import Gaussian, with_warnings

if TYPE_CHECKING:
    import pymc as pm
    from matplotlib.figure import Figure

    from bayesmodels.comparisons.peb import PEB
    from bayesmodels.samplers.density import Density

type Priors = Mapping[str, float | tuple[float, float]]
type Templates = Mapping[Any, Patterns | Priors] | pd.DataFrame

MAX_ENUMERATED, MAX_SEARCHED = 12, 1000
PROBED = 32  # models whose means are checked against the true density
DECISIVE = 5.0  # nats


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Reduction:
    """Reduced models, and their average.

    Attributes
    ----------
    table
        A row for each model: its ``log_bayes_factor`` against the full model, its ``log_z`` if the fit had an
        evidence, and its ``probability`` among the rows.
    parameters
        The average's ``mean`` and ``sd``, with the 95% interval of a Gaussian that has them; the
        ``probability`` that the parameter is present, at even prior odds (NaN if all models agree); and
        whether the best model ``kept`` it.
    gaussian
        The mean and covariance of the average.
    prior_means, prior_sds
        The reduced priors, models by parameters. An SD of 0 fixes a parameter.
    """

    table: pd.DataFrame
    parameters: pd.DataFrame
    gaussian: Gaussian
    prior_means: pd.DataFrame
    prior_sds: pd.DataFrame
    full_prior: Gaussian
    full_posterior: Gaussian
    warnings: tuple[str, ...] = ()

    @property
    def best(self) -> Any:
        """The name of the most probable model."""
        return self.table["log_bayes_factor"].idxmax()

    def posterior(self, model: Hashable) -> Gaussian:
        """The posterior under one of the models."""
        if model not in self.table.index:
            raise ValueError(f"There is no model {model!r}. There are: {listed(self.table.index, 20)}.")
        touched = np.array([self.full_prior.labels.index(label) for label in self.prior_sds])
        means, sds = (table.loc[[model]].to_numpy() for table in (self.prior_means, self.prior_sds))
        return Reducer(self.full_prior, self.full_posterior, touched).average(means, sds, np.ones(1))

    def marginal(self, covariate: str) -> pd.Series:
        """After ``PEB.compare``, the probability of each template for one covariate."""
        if covariate not in self.table.index.names:
            raise ValueError(f"The templates are not of {covariate!r}, but of: {listed(self.table.index.names)}.")
        return self.table["probability"].groupby(level=covariate, sort=False).sum()

    def families(self, families: Mapping[Any, Iterable[Hashable]]) -> pd.Series:
        """The probability of each family of templates, all equally probable beforehand whatever their sizes.

        ``families`` lists the templates of each. After ``PEB.compare``, there is a family for each covariate.
        """
        index, log_weights = self.table.index, self.table["log_bayes_factor"]
        if not isinstance(families, Mapping):
            raise TypeError(f"families maps each family's name to its templates, not {families!r}.")
        members = [
            (name, family)
            for family, names in families.items()
            for name in ([names] if isinstance(names, str) else names)
        ]
        family_of, sizes = dict(members), pd.Series([family for _, family in members]).value_counts()
        if len(members) != len(family_of) or set(family_of) != set(index.get_level_values(0)):
            raise ValueError(f"Put each template in one family: {listed(index.unique(0), 40)}.")
        groups = [index.get_level_values(level).map(family_of) for level in range(index.nlevels)]
        log_weights = log_weights - sum(np.log(sizes.loc[group].to_numpy()) for group in groups)
        return pd.Series(softmax(log_weights), name="probability").groupby(groups, sort=False).sum()

    def plot(self) -> Figure:
        """The averaged parameters that the models differ in, with intervals and probabilities."""
        from bayesmodels.comparisons.reduction_plots import plot_effects

        differing = self.parameters[np.isin(self.full_prior.labels, self.prior_sds.columns)]
        return with_doubts(plot_effects(differing), self.warnings)

    def plot_models(self) -> Figure:
        """Which parameters each model has, beside its probability."""
        from bayesmodels.comparisons.reduction_plots import plot_model_space

        return with_doubts(plot_model_space(self.prior_sds > 0, self.table["probability"]), self.warnings)

    def __repr__(self) -> str:
        top = self.table.nlargest(8, "log_bayes_factor")
        differing = self.parameters[np.isin(self.full_prior.labels, self.prior_sds.columns)]
        tables = [table.to_string(float_format="{:.3f}".format) for table in (top, differing)]
        text = f"The best {len(top)} of {len(self.table)} models\n{tables[0]}\n\nTheir average\n{tables[1]}"
        return with_warnings(text, self.warnings)


def template_priors(prior: Gaussian, templates: Templates) -> tuple[pd.Index, Array, Array]:
    """The templates' names, and each one's prior means and SDs of all parameters."""
    if isinstance(templates, pd.DataFrame):
        if not templates.isin([0, 1]).all(axis=None) or templates.index.has_duplicates:
            raise ValueError("A table of templates has one named row for each, with 1 (on) or 0 (off) in each column.")
        choose(prior.labels, templates.columns)
        templates = {name: list(row.index[row == 0]) for name, row in templates.iterrows()}
    if not isinstance(templates, Mapping) or not templates:
        raise ValueError("templates maps each model's name to the parameters that it switches off.")
    means, sds = (np.tile(x, (len(templates), 1)) for x in (prior.mean, np.sqrt(np.diag(prior.covariance))))
    for row, changes in enumerate(templates.values()):
        if not isinstance(changes, Mapping):
            changes = dict.fromkeys([changes] if isinstance(changes, str) else changes, 0.0)
        for pattern, value in changes.items():
            numbers = np.append(value, 0.0) if np.ndim(value) == 0 else np.asarray(value, float)
            if numbers.shape != (2,) or not np.isfinite(numbers).all() or numbers[1] < 0:
                raise ValueError(f"The prior of {pattern!r} is a value or (mean, sd), not {value!r}.")
            where = choose(prior.labels, pattern)
            means[row, where], sds[row, where] = numbers
    return pd.Index(list(templates), name="model", tupleize_cols=False), means, sds


def score(beliefs: Beliefs, names: pd.Index, means: Array, sds: Array, weights: Array | None = None) -> Reduction:
    """Score models, and average them by their probabilities or by ``weights``."""
    prior, posterior = beliefs.prior, beliefs.posterior
    touched = np.flatnonzero(((means != prior.mean) | (sds != np.sqrt(np.diag(prior.covariance)))).any(axis=0))
    if not len(touched):
        raise ValueError("Every model is the full one. Switch something off.")
    on, means, sds, reducer = sds > 0, means[:, touched], sds[:, touched], Reducer(prior, posterior, touched)
    table = pd.DataFrame({"log_bayes_factor": (log_factors := reducer.log_bayes_factors(means, sds))}, names)
    if beliefs.evidence is not None:
        table["log_z"] = beliefs.evidence.log_z + log_factors
    table["probability"] = probability = softmax(log_factors)
    average = reducer.average(means, sds, probability if weights is None else weights)
    with np.errstate(invalid="ignore"):  # the mean probability of the models with it, and of those without
        present, absent = (probability @ x / x.sum(axis=0) for x in (on, ~on))
    columns = [prior.labels[k] for k in touched]
    return Reduction(
        table=table,
        parameters=summary(average).assign(probability=present / (present + absent), kept=on[log_factors.argmax()]),
        gaussian=average,
        prior_means=pd.DataFrame(means, names, columns),
        prior_sds=pd.DataFrame(sds, names, columns),
        full_prior=prior,
        full_posterior=posterior,
        warnings=beliefs.warnings + shape_doubts(beliefs.skewed, columns),
    )


def search_among(beliefs: Beliefs, where: list[int], rng: np.random.Generator) -> Reduction:
    """Weigh every on/off pattern of some parameters: one by one if they are few, or else by sampling."""
    prior, weights = beliefs.prior, None
    if len(where) > MAX_SEARCHED:
        raise ValueError(f"A search takes up to {MAX_SEARCHED} parameters, not {len(where)}.")
    if len(where) <= MAX_ENUMERATED:
        patterns = np.array(list(product([True, False], repeat=len(where))))
    else:
        reducer = Reducer(prior, beliefs.posterior, np.array(where))
        if not np.allclose(reducer.root, np.eye(len(reducer.root))):
            raise ModelError(f"A search of over {MAX_ENUMERATED} parameters needs independent priors. Use templates.")
        sampled, peaks, probability, error = sample_patterns(reducer, rng)
        patterns, which = np.unique(np.vstack([sampled, peaks, np.ones(len(where), bool)]), axis=0, return_inverse=True)
        weights = np.bincount(which[: len(sampled)], minlength=len(patterns)) / len(sampled)
    means, sds = (np.tile(x, (len(patterns), 1)) for x in (prior.mean, np.sqrt(np.diag(prior.covariance))))
    means[:, where] *= patterns
    sds[:, where] *= patterns
    if weights is not None and len(patterns) == 1:  # every parameter is needed; list a rival to show it
        means, sds, weights = np.tile(means, (2, 1)), np.tile(sds, (2, 1)), np.array([1.0, 0.0])
        means[1, where[probability.argmin()]] = sds[1, where[probability.argmin()]] = 0
    result = score(beliefs, pd.RangeIndex(len(means), name="model"), means, sds, weights)
    if weights is None:
        return result
    rows, parameters, doubts = [prior.labels[k] for k in where], result.parameters.copy(), result.warnings
    parameters.loc[rows, "probability"] = probability
    if error.max() > 0.05:
        doubts += (
            f"The search's chains disagree about {rows[error.argmax()]}, whose probability is uncertain by "
            f"{error.max():.2f}. Search fewer parameters, or compare templates.",
        )
    columns = {"prior_means": means, "prior_sds": sds}
    tables = {name: pd.DataFrame(x[:, where], result.table.index, rows) for name, x in columns.items()}
    return replace(result, parameters=parameters, warnings=doubts, **tables)


def density_doubts(result: Reduction, whole: Gaussian, density: Density) -> tuple[str, ...]:
    """Compare the Gaussian with the true log joint at the reduced models' means, where it is relied on."""
    if density.discrete or density.labels != whole.labels:  # there is no smooth density over these parameters
        return ()
    names = result.table["log_bayes_factor"].nlargest(PROBED).index
    where = [whole.labels.index(label) for label in result.full_prior.labels]
    shifts = np.array([result.posterior(name).mean for name in names]) - whole.mean[where]
    pulls = np.linalg.solve(result.full_posterior.covariance, shifts.T).T
    log_joint = density.log_joint(whole.mean + np.vstack([0 * whole.mean, pulls @ whole.covariance[where]]))
    errors = log_joint[1:] - log_joint[0] + (pulls * shifts).sum(axis=1) / 2
    # An error does no harm if the model is decisively beaten with it or without.
    behind = result.table["log_bayes_factor"].max() - result.table.loc[names, "log_bayes_factor"].to_numpy()
    errors = np.where(np.minimum(behind, behind - errors) < DECISIVE, np.abs(errors), 0)
    if errors.max() < 1:
        return ()
    return (
        "The posterior is poorly described by a Gaussian: "
        f"at the mean of model {names[errors.argmax()]!s}, its log "
        f"density is off by {errors.max():.3g} nats, and the Bayes factor may be too. "
        "Refit the models that matter.",
    )


@checked
def reduce(
    fit: OneFit | PEB,
    off: Patterns | None = None,
    *,
    priors: Priors | None = None,
    templates: Templates | None = None,
    search: Patterns | None = None,
    model: pm.Model | None = None,
    random_seed: Seed = 0,
) -> Reduction:
    """The evidence and posterior of models that differ from a fitted one in their prior alone.

    Give one of ``off``, ``priors``, ``templates`` and ``search``. A parameter is named by its label
    (``"beta[age]"``), its variable (``"beta"``), or a pattern (``"B[Words*"``).

    Parameters
    ----------
    fit
        By any method, or one of a study's ``fits``, or a PEB. The parameters to be reduced need a Gaussian prior.
    off
        Parameters to fix at zero. The models are ``"full"`` and ``"reduced"``.
    priors
        Likewise, with a new ``(mean, sd)`` or a fixed value for each parameter.
    templates
        Several models by name, each given like ``off`` or ``priors``; or a table of models by parameters,
        with 1 for on and 0 for off.
    search
        Parameters of which to weigh every on/off pattern. Above 12 of them, the patterns are sampled.
    model
        The fit's model, if the fit was loaded from a file.

    Warns
    -----
    TrustWarning
        If the posterior is not close to the Gaussian that reduction takes it to be.
    """
    from bayesmodels.comparisons.peb import PEB  # which imports this module

    if sum(x is not None for x in (off, priors, templates, search)) != 1:
        raise ValueError("Give one of off, priors, templates and search.")
    if priors is not None and not isinstance(priors, Mapping):
        raise TypeError(f"priors maps each parameter to a value or (mean, sd), not {priors!r}.")
    fitted = as_fitted(fit.findings if isinstance(fit, PEB) else fit, model)
    beliefs = beliefs_of(fitted, normal_prior(fitted))
    if search is not None:
        result = search_among(beliefs, choose(beliefs.prior.labels, search), generator(random_seed))
    else:
        pair: Any = {"full": (), "reduced": priors if off is None else off}
        result = score(beliefs, *template_priors(beliefs.prior, pair if templates is None else templates))
    if fitted.density is not None and fit.gaussian is not None:
        result = replace(result, warnings=result.warnings + density_doubts(result, fitted.posterior, fitted.density()))
    warn(result.warnings)
    return result
