"""Bayesian model reduction: the evidence and posterior of nested models, without refitting."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from bayesmodels.comparisons.figures.effects import plot_effects, plot_model_space
from bayesmodels.comparisons.nested.algebra import Reducer, sample_patterns
from bayesmodels.comparisons.nested.gaussians import GaussianFit, Patterns, choose, shape_doubts
from bayesmodels.comparisons.tables.families import Families, membership
from bayesmodels.samplers.base import Array, ModelError, as_list, listed, require_among
from bayesmodels.samplers.base.result import Parts
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place, finished
from bayesmodels.samplers.results import Gaussian

if TYPE_CHECKING:
    from matplotlib.figure import Figure


type NewPriors = Mapping[str, float | tuple[float, float]]
type Templates = Mapping[Any, Patterns | NewPriors] | pd.DataFrame

MAX_ENUMERATED = 12  # parameters, whose 4,096 patterns are quicker to list than to sample
MAX_SEARCHED = 1000  # each flip costs its square
NOISY = 0.05  # a standard error of a probability that could change a conclusion


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Reduction(Plotted):
    """Reduced models, and their average.

    Its ``plot`` shows the averaged parameters that the models differ in, with intervals and probabilities.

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

    NUMBER_FORMAT = "{:.3f}"

    @property
    def best(self) -> Hashable:
        """The name of the most probable model."""
        return self.table["log_bayes_factor"].idxmax()

    def posterior(self, model: Hashable) -> Gaussian:
        """The posterior under one of the models.

        Parameters
        ----------
        model
            A label of ``table``'s rows.

        Returns
        -------
        Gaussian
            Over all the parameters that have a Gaussian prior.
        """
        require_among(model, self.table.index, "model")
        touched = np.array([self.full_prior.labels.index(label) for label in self.prior_sds])
        means, sds = (table.loc[[model]].to_numpy() for table in (self.prior_means, self.prior_sds))
        return Reducer(self.full_prior, self.full_posterior, touched).average(means, sds, np.ones(1))

    def marginal(self, covariate: str) -> pd.Series:
        """After ``PEB.compare``, the probability of each template for one covariate.

        Parameters
        ----------
        covariate
            One of those that were compared.

        Returns
        -------
        Series
            By template, summed over the other covariates' templates.
        """
        if covariate not in self.table.index.names:
            raise ValueError(f"The templates are not of {covariate!r}, but of: {listed(self.table.index.names)}.")
        return self.table["probability"].groupby(level=covariate, sort=False).sum()

    def families(self, families: Families) -> pd.Series:
        """The probability of each family of templates, all equally probable beforehand whatever their sizes.

        Parameters
        ----------
        families
            ``{family: [template, ...]}``.

        Returns
        -------
        Series
            By family. After ``PEB.compare``, there is a family for each covariate.
        """
        index = self.table.index
        members = membership(families, index.unique(0))
        groups = [index.get_level_values(level).map(members.idxmax(axis=1)) for level in range(index.nlevels)]
        log_weights = self.table["log_bayes_factor"] - sum(np.log(members.sum().loc[x].to_numpy()) for x in groups)
        return pd.Series(softmax(log_weights), name="probability").groupby(groups, sort=False).sum()

    def plot_models(self, ax: Place = None) -> Figure:
        """Which parameters each model has, beside its probability.

        Parameters
        ----------
        ax
            Matplotlib axes to draw on. By default there is a new figure.

        Returns
        -------
        Figure
            The whole figure that was drawn on.
        """
        return finished(plot_model_space(ax, self.prior_sds > 0, self.table["probability"]), self.warnings)

    def _differing(self) -> pd.DataFrame:
        return self.parameters[np.isin(self.full_prior.labels, self.prior_sds.columns)]

    def _parts(self) -> Parts:
        top = self.table.nlargest(8, "log_bayes_factor")
        return [f"The best {len(top)} of {len(self.table)} models", top, "Their average", self._differing()]

    def _draw(self, ax: Place) -> Drawn:
        return plot_effects(ax, self._differing())


def unreduced(prior: Gaussian, count: int) -> tuple[Array, Array]:
    """The prior means and SDs of ``count`` models, a row each, that are all still the full one."""
    return np.tile(prior.mean, (count, 1)), np.tile(prior.sd, (count, 1))


def template_priors(prior: Gaussian, templates: Templates) -> tuple[pd.Index, Array, Array]:
    """The templates' names, and each one's prior means and SDs of all parameters."""
    if isinstance(templates, pd.DataFrame):
        if not templates.isin([0, 1]).all(axis=None) or templates.index.has_duplicates:
            raise ValueError("A table of templates has one named row for each, with 1 (on) or 0 (off) in each column.")
        choose(prior.labels, templates.columns)
        templates = {name: list(row.index[row == 0]) for name, row in templates.iterrows()}
    if not isinstance(templates, Mapping) or not templates:
        raise ValueError("templates maps each model's name to the parameters that it switches off.")
    means, sds = unreduced(prior, len(templates))
    for row, changes in enumerate(templates.values()):
        if not isinstance(changes, Mapping):
            changes = dict.fromkeys(as_list(changes), 0.0)
        for pattern, value in changes.items():
            numbers = np.append(value, 0.0) if np.ndim(value) == 0 else np.asarray(value, float)
            if numbers.shape != (2,) or not np.isfinite(numbers).all() or numbers[1] < 0:
                raise ValueError(f"The prior of {pattern!r} is a value or (mean, sd), not {value!r}.")
            where = choose(prior.labels, pattern)
            means[row, where], sds[row, where] = numbers
    return pd.Index(list(templates), name="model", tupleize_cols=False), means, sds


def score(fit: GaussianFit, names: pd.Index, means: Array, sds: Array, weights: Array | None = None) -> Reduction:
    """Score models, and average them by their probabilities or by ``weights``."""
    prior, posterior = fit.prior, fit.posterior
    touched = np.flatnonzero(((means != prior.mean) | (sds != prior.sd)).any(axis=0))
    if not len(touched):
        raise ValueError("Every model is the full one. Switch something off.")
    on = sds > 0
    reducer = Reducer(prior, posterior, touched)
    means, sds = means[:, touched], sds[:, touched]
    table = pd.DataFrame({"log_bayes_factor": (log_factors := reducer.log_bayes_factors(means, sds))}, names)
    if fit.evidence is not None:
        table["log_z"] = fit.evidence.log_z + log_factors
    table["probability"] = probability = softmax(log_factors)
    average = reducer.average(means, sds, probability if weights is None else weights)
    with np.errstate(invalid="ignore"):  # the mean probability of the models with it, and of those without
        present, absent = (probability @ x / x.sum(axis=0) for x in (on, ~on))
    columns = [prior.labels[k] for k in touched]
    return Reduction(
        table=table,
        parameters=average.table.assign(probability=present / (present + absent), kept=on[log_factors.argmax()]),
        gaussian=average,
        prior_means=pd.DataFrame(means, names, columns),
        prior_sds=pd.DataFrame(sds, names, columns),
        full_prior=prior,
        full_posterior=posterior,
        warnings=fit.warnings + shape_doubts(fit.skewed, columns),
    )


def search_among(fit: GaussianFit, where: list[int], rng: np.random.Generator) -> Reduction:
    """Weigh every on/off pattern of some parameters: one by one if they are few, or else by sampling."""
    if len(where) > MAX_SEARCHED:
        raise ValueError(f"A search takes up to {MAX_SEARCHED} parameters, not {len(where)}.")
    if len(where) <= MAX_ENUMERATED:
        return _score_patterns(fit, where, np.array(list(product([True, False], repeat=len(where)))))
    reducer = Reducer(fit.prior, fit.posterior, np.array(where))
    if not np.allclose(reducer.cholesky, np.eye(len(reducer.cholesky))):
        raise ModelError(f"A search of over {MAX_ENUMERATED} parameters needs independent priors. Use templates.")
    sampled, peaks, probability, error = sample_patterns(reducer, rng)
    patterns, which = np.unique(np.vstack([sampled, peaks, np.ones(len(where), bool)]), axis=0, return_inverse=True)
    if len(patterns) == 1:  # every parameter is needed; list a rival to show it
        patterns = np.vstack([patterns, np.arange(len(where)) != probability.argmin()])
    weights = np.bincount(which[: len(sampled)], minlength=len(patterns)) / len(sampled)
    result = _score_patterns(fit, where, patterns, weights)

    searched = fit.prior.take(where)
    labels = list(searched.labels)
    result.parameters.loc[labels, "probability"] = probability
    doubts = result.warnings
    if error.max() > NOISY:
        doubts += (
            f"The search's chains disagree about {labels[error.argmax()]}, whose probability is uncertain by "
            f"{error.max():.2f}. Search fewer parameters, or compare templates.",
        )
    means, sds = (pd.DataFrame(patterns * x, result.table.index, labels) for x in (searched.mean, searched.sd))
    return replace(result, prior_means=means, prior_sds=sds, warnings=doubts)


def _score_patterns(fit: GaussianFit, where: list[int], patterns: Array, weights: Array | None = None) -> Reduction:
    """Each row of ``patterns`` says which of the parameters at ``where`` stay on."""
    means, sds = unreduced(fit.prior, len(patterns))
    means[:, where] *= patterns
    sds[:, where] *= patterns
    return score(fit, pd.RangeIndex(len(patterns), name="model"), means, sds, weights)
