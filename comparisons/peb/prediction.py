"""Predict a subject's covariate from their parameters, with a group model fitted to everyone else."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax, stdtr

from bayesmodels.comparisons.figures.effects import plot_predictions
from bayesmodels.comparisons.peb.algebra import Hierarchy, best_log_precisions, given
from bayesmodels.samplers.base import Array
from bayesmodels.samplers.base.result import Parts
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place
from bayesmodels.samplers.results import TAILS

GRID = np.linspace(-1, 1, 81)
REACH, ZOOMS = 8.0, 4  # the grid spans this many SDs, and is redrawn so often around the posterior


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LeaveOneOut(Plotted):
    """Out-of-sample predictions of a covariate.

    Its ``plot`` shows predicted against actual values.

    Attributes
    ----------
    table
        For each subject: the ``actual`` value, and the mean (``predicted``), ``sd`` and 95% interval of its
        posterior.
    correlation, p_value
        Pearson's, of predicted with actual, and its one-sided p. The p is approximate: the folds share data.
    coverage
        The share of the intervals that hold the actual value.
    """

    covariate: str
    table: pd.DataFrame
    correlation: float
    p_value: float
    coverage: float
    warnings: tuple[str, ...] = ()

    def _parts(self) -> Parts:
        return [
            f"Leave-one-out prediction of {self.covariate} in {len(self.table)} subjects: r = {self.correlation:.3f} "
            f"(one-sided p = {self.p_value:.2g}); the 95% intervals cover {self.coverage:.0%}"
        ]

    def _draw(self, ax: Place) -> Drawn:
        return plot_predictions(ax, self.table, self.covariate, self.correlation)


class Prediction(NamedTuple):
    predicted: float
    sd: float
    lower: float
    upper: float


def held_out(h: Hierarchy, subject: int, column: int, start: Array, width: float) -> Prediction:
    """The posterior mean, SD and 95% interval of one entry of the design."""
    others = h.rows(np.arange(len(h.design)) != subject)
    centre, unit = others.design.mean(axis=0), others.design.std(axis=0)
    centre[0], unit[unit < 1e-9] = 0, 1
    others = replace(others, design=(others.design - centre) / unit)
    fit, loadings = given(others, best_log_precisions(others, start)), h.loadings[subject]
    covariates, size = h.design.shape[1], len(h.components)
    effects = fit.mean.reshape(covariates, size)
    uncertainty = fit.covariance.reshape((covariates, size) * 2)

    # The prediction is linear in the unknown entry, and its covariance quadratic.
    basis = np.array([(h.design[subject] - centre) / unit, np.eye(covariates)[column]])
    basis[0, column] = 0
    means = basis @ effects @ loadings.T
    spreads = loadings @ np.einsum("ac,cpdq,bd->abpq", basis, uncertainty, basis, optimize=True) @ loadings.T
    spreads[0, 0] += np.eye(size) + loadings * fit.variances @ loadings.T

    def log_likelihood(values: Array) -> Array:
        powers = np.column_stack([np.ones(len(values)), values])
        covariance = np.tensordot(powers[:, :, None] * powers[:, None], spreads, 2)
        errors = h.readings[subject] - powers @ means
        distance = np.vecdot(errors, np.linalg.solve(covariance, errors[..., None])[..., 0])
        return -(distance + np.linalg.slogdet(covariance)[1]) / 2

    levels = np.unique(h.design[:, column])
    if len(levels) == 2:  # two groups, taken as equally probable so that leaving one out does not tip the odds
        values = (levels - centre[column]) / unit[column]
        weights = softmax(log_likelihood(values))
        lower, upper = values[np.searchsorted(np.cumsum(weights), TAILS)]
    else:  # the prior has the others' mean, and `width` times their SD
        values = REACH * width * GRID
        for zoom in range(ZOOMS):
            weights = softmax(log_likelihood(values) - (values / width) ** 2 / 2)
            spread = np.sqrt(weights @ (values - weights @ values) ** 2)
            if spread > 3 * (values[1] - values[0]) or zoom == ZOOMS - 1:
                break
            values = weights @ values + REACH * max(spread, (values[1] - values[0]) / 2) * GRID
        lower, upper = np.interp(TAILS, np.cumsum(weights) - weights / 2, values)
    mean = weights @ values
    mean, lower, upper, sd = unit[column] * np.array([mean, lower, upper, np.sqrt(weights @ (values - mean) ** 2)])
    return Prediction(centre[column] + mean, sd, centre[column] + lower, centre[column] + upper)


def leave_one_out(h: Hierarchy, actual: pd.Series, column: int, width: float) -> LeaveOneOut:
    start = best_log_precisions(h)
    rows = np.array([held_out(h, subject, column, start, width) for subject in range(len(actual))])
    rows = rows * actual.std(ddof=0) + actual.mean() * np.array([1, 0, 1, 1])
    table = pd.DataFrame(rows, actual.index, list(Prediction._fields))
    table.insert(0, "actual", actual)
    correlation, freedom = float(actual.corr(table["predicted"])), len(actual) - 2
    slack = 1e-9 * actual.std()  # with two groups, an interval ends at the actual value, but for rounding
    return LeaveOneOut(
        covariate=str(actual.name),
        table=table,
        correlation=correlation,
        p_value=float(stdtr(freedom, -correlation * np.sqrt(freedom / max(1 - correlation**2, 1e-300)))),
        coverage=float(actual.between(table["lower"] - slack, table["upper"] + slack).mean()),
    )
