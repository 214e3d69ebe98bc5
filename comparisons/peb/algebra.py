"""The algebra of parametric empirical Bayes (Friston et al., 2016, NeuroImage 128:413).

A subject's likelihood, posterior / prior, is that of *readings* ``z = W theta + unit noise``. Between
subjects, ``theta_i ~ N(x_i effects, diag(variances))``. So ``z_i ~ N(W_i x_i effects, I + W_i diag(variances)
W_i')``: a linear model, in which only the variances must be searched for.

Parameters are measured from the first level's prior mean, in its prior SDs, and covariates in their own SDs.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.results import Gaussian

if TYPE_CHECKING:
    import pymc as pm

type Variances = Literal["each", "variable", "single"]

# As in SPM, subjects are expected to differ by a quarter of the prior SD, and never by more than 14 of them.
BETWEEN_PRECISION, FLOOR = 16.0, float(np.exp(-8))
SPM_SD, WIDE_SD = 0.25, 3.0  # the prior SD of the log of the factor by which that precision is off
ROUGH_SLOPE = 3e-3  # nats per unit of a log precision, which is then within 0.01 SD of its peak
MIN_INFORMATION = 1e-8  # of the prior's precision, so that a direction that the data leave alone has a reading too


@dataclass(frozen=True, kw_only=True, eq=False)
class Hierarchy:
    """The second level's data and priors."""

    readings: Array
    loadings: Array
    offsets: Array
    """What turns the readings' log density into a log Bayes factor against the first-level prior."""
    design: Array
    correlation: Array
    """Of the parameters, in the first level's prior and in the prior of each covariate's effects."""
    components: Array
    """Which of the log precisions each parameter has."""
    spm: bool
    first_prior: Gaussian
    """The subjects' average prior, which sets the units."""
    widening: Array
    """The largest ratio of each subject's posterior variance to their prior's."""

    def rows(self, chosen: Array) -> Hierarchy:
        theirs = replace(self, readings=self.readings[chosen], loadings=self.loadings[chosen])
        return replace(theirs, offsets=self.offsets[chosen], design=self.design[chosen])

    @property
    def log_precision_sd(self) -> float:
        return SPM_SD if self.spm else WIDE_SD


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The effects, covariate by covariate, at given log precisions."""

    mean: Array
    covariance: Array
    variances: Array
    expected: Array
    """What the effects predict of each subject's parameters."""
    uncertainty: Array
    """That prediction's covariance."""
    pulls: Array
    """The gradient, by that prediction, of each subject's log evidence."""
    weights: Array
    """Its curvature."""
    log_joint: float
    """Of the readings and log precisions, with the effects integrated out."""
    objective: float
    gradient: Array


class Subject(NamedTuple):
    """One row of a ``Hierarchy``."""

    readings: Array
    loadings: Array
    offset: float
    widening: float


def readings_of(prior: Gaussian, posterior: Gaussian, centre: Array, unit: Array) -> Subject:
    cholesky = np.linalg.cholesky(prior.covariance)
    whiten = np.linalg.inv(cholesky)
    shrinkage, axes = np.linalg.eigh(whiten @ posterior.covariance @ whiten.T)
    information = np.maximum(1 / shrinkage - 1, MIN_INFORMATION)
    shift = axes.T @ whiten @ (posterior.mean - prior.mean)
    loadings = np.sqrt(information)[:, None] * axes.T @ whiten
    surprise = shift * (1 + information) / np.sqrt(information)
    offset = (surprise**2 / (1 + information) + np.log(2 * np.pi * (1 + information))).sum() / 2
    return Subject(surprise + loadings @ (prior.mean - centre), loadings * unit, offset, shrinkage.max())


def units_of(design: pd.DataFrame) -> Array:
    return np.append(1.0, design.iloc[:, 1:].std(ddof=0))


def hierarchy(
    first_level: list[tuple[Gaussian, Gaussian]],
    design: pd.DataFrame,
    variances: Variances,
    like: str | None,
    pooled: Collection[str] = (),
) -> Hierarchy:
    """The second level in standard units. Each parameter that is only ``pooled`` has a variance of its own."""
    priors, labels = [prior for prior, _ in first_level], first_level[0][0].labels
    centre = np.mean([p.mean for p in priors], axis=0)
    covariance = np.mean([p.covariance for p in priors], axis=0)
    sd, rows = np.sqrt(np.diag(covariance)), []
    for prior, posterior in first_level:
        if like == "spm":  # SPM adds a sixteenth of the prior's precision to each posterior
            precision = np.linalg.inv(posterior.covariance) + np.linalg.inv(covariance) / 16
            posterior = replace(posterior, covariance=np.linalg.inv(precision))
        rows.append(readings_of(prior, posterior, centre, sd))
    readings, loadings, offsets, widening = map(np.array, zip(*rows, strict=True))
    groups = {"each": labels, "variable": [label.split("[")[0] for label in labels], "single": [""] * len(labels)}
    names = [label if label in pooled else f" {name}" for label, name in zip(labels, groups[variances], strict=True)]
    matrix = (design - design.mean()).to_numpy() / units_of(design) + np.eye(design.shape[1])[0]
    return Hierarchy(
        readings=readings,
        loadings=loadings,
        offsets=offsets,
        design=matrix,
        correlation=covariance / np.outer(sd, sd),
        components=pd.factorize(np.array(names))[0],
        spm=like == "spm",
        first_prior=Gaussian(mean=centre, covariance=covariance, labels=labels),
        widening=widening,
    )


def updated(posterior: Gaussian, new: Gaussian) -> Gaussian:
    """A subject's posterior when that of some parameters becomes ``new``. The others follow by their regression."""
    where = [posterior.labels.index(label) for label in new.labels]
    old = posterior.take(where)
    regression = np.linalg.solve(old.covariance, posterior.covariance[where]).T
    return Gaussian(
        mean=posterior.mean + regression @ (new.mean - old.mean),
        covariance=posterior.covariance + regression @ (new.covariance - old.covariance) @ regression.T,
        labels=posterior.labels,
    )


def variances_of(log_precisions: Array) -> Array:
    return 1 / (BETWEEN_PRECISION * (FLOOR + np.exp(log_precisions)))


def given(h: Hierarchy, log_precisions: Array) -> Estimate:
    (subjects, covariates), size = h.design.shape, len(h.components)
    growth = np.exp(log_precisions[h.components])
    variances = variances_of(log_precisions[h.components])
    cholesky = np.linalg.cholesky(np.eye(size) + h.loadings * variances @ h.loadings.mT)
    whitened = np.linalg.solve(cholesky, np.concatenate([h.loadings, h.readings[..., None]], axis=-1))
    loadings, readings = whitened[..., :-1], whitened[..., -1]
    weights, pairs = loadings.mT @ loadings, h.design[:, :, None] * h.design[:, None]

    prior_precision = np.kron(np.eye(covariates), np.linalg.inv(h.correlation))
    precision = prior_precision + np.tensordot(pairs, weights, (0, 0)).swapaxes(1, 2).reshape(prior_precision.shape)
    covariance = np.linalg.inv(precision)
    mean = covariance @ (h.design.T @ np.vecmat(readings, loadings)).ravel()
    expected = h.design @ mean.reshape(covariates, size)
    uncertainty = np.tensordot(pairs, covariance.reshape(covariates, size, covariates, size), ((1, 2), (0, 2)))
    errors = readings - np.matvec(loadings, expected)
    pulls = np.vecmat(errors, loadings)

    scores = log_precisions / h.log_precision_sd
    peak = h.offsets.sum() - np.log(np.linalg.diagonal(cholesky)).sum() - subjects * size * np.log(2 * np.pi) / 2
    peak -= ((errors**2).sum() + mean @ prior_precision @ mean + scores @ scores) / 2
    occam = (np.linalg.slogdet(prior_precision)[1] - np.linalg.slogdet(precision)[1]) / 2
    by_variance = (pulls**2 - np.linalg.diagonal(weights)).sum(axis=0) / 2
    if not h.spm:  # SPM finds the joint peak, which takes the effects as known and so underestimates the variances
        by_variance += (weights @ uncertainty * weights).sum(axis=(0, 2)) / 2
    gradient = np.bincount(h.components, -by_variance * variances * growth / (FLOOR + growth))
    return Estimate(
        mean=mean,
        covariance=covariance,
        variances=variances,
        expected=expected,
        uncertainty=uncertainty,
        pulls=pulls,
        weights=weights,
        log_joint=peak + occam,
        objective=peak if h.spm else peak + occam,
        gradient=gradient - scores / h.log_precision_sd,
    )


def best_log_precisions(
    h: Hierarchy, start: Array | None = None, *, reach: float = 30, is_rough: bool = False
) -> Array:
    def loss(log_precisions: Array) -> tuple[float, Array]:
        estimate = given(h, log_precisions)
        return -estimate.objective, -estimate.gradient

    start = np.zeros(h.components.max() + 1) if start is None else start
    options = {"ftol": 1e-14, "gtol": ROUGH_SLOPE if is_rough else 1e-6}
    return minimize(
        loss, start, jac=True, method="L-BFGS-B", bounds=np.c_[start - reach, start + reach], options=options
    ).x


def free_energy(h: Hierarchy, log_precisions: Array) -> float:
    """The log Bayes factor against the first-level priors, by Laplace's method over the log precisions."""
    at_peak, nudge = given(h, log_precisions), 1e-4
    gradients = [given(h, log_precisions + step).gradient for step in nudge * np.eye(len(log_precisions))]
    curvature = (at_peak.gradient - np.array(gradients)) / nudge * h.log_precision_sd**2
    return float(at_peak.log_joint - np.linalg.slogdet(curvature)[1] / 2)


def as_model(h: Hierarchy, design: pd.DataFrame) -> pm.Model:
    """The same model in PyMC, with the effects in the parameters' and covariates' own units."""
    import pymc as pm
    import pytensor.tensor as pt

    prior, covariates, units = h.first_prior, design.columns, units_of(design)
    size, sd = len(h.components), prior.sd
    centre = np.outer(np.arange(len(covariates)) == 0, prior.mean)
    with pm.Model(coords={"covariate": list(covariates), "parameter": list(prior.labels)}, model=None) as model:
        dims = ("covariate", "parameter")
        if np.allclose(h.correlation, np.eye(size)):
            effects = pm.Normal("effects", centre, sd / units[:, None], dims=dims)
        else:
            effects = pm.MvNormal("effects", centre, prior.covariance / units[:, None, None] ** 2, dims=dims)
        log_precision = pm.Normal("log_precision", 0, h.log_precision_sd, shape=int(h.components.max()) + 1)
        variances = 1 / (BETWEEN_PRECISION * (FLOOR + pt.exp(log_precision[h.components])))
        pm.Deterministic("between_sd", pt.sqrt(variances) * sd, dims="parameter")
        expected = pt.dot(h.design * units, (effects - centre) / sd)
        covariance = np.eye(size) + (h.loadings * variances) @ h.loadings.mT
        pm.MvNormal("readings", (h.loadings * expected[:, None]).sum(axis=-1), covariance, observed=h.readings)
    return model
