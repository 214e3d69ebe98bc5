"""A fit as two Gaussians, prior and posterior, over the same parameters; and how far to trust that."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.tables import listed
from bayesmodels.samplers.errors import ModelError
from bayesmodels.samplers.results import Array, Evidence, Gaussian

if TYPE_CHECKING:
    import pymc as pm

type Patterns = str | Iterable[str]

Z95 = 1.959964
MAX_SKEW, MAX_KURTOSIS = 0.5, 0.8  # beyond these, the density two SDs out is wrong by about half a nat
FACTORISED = ("mean_field", "coordinate_ascent")


@dataclass(frozen=True)
class Beliefs:
    """The parameters whose prior is Gaussian, before and after the data."""

    prior: Gaussian
    posterior: Gaussian
    evidence: Evidence | None
    draws: Array | None
    """The draws, if the posterior was estimated from them."""
    warnings: tuple[str, ...]


def part(gaussian: Gaussian, where: Sequence[int] | Array) -> Gaussian:
    """The marginal of some coordinates."""
    labels = tuple(gaussian.labels[k] for k in where)
    return Gaussian(mean=gaussian.mean[where], covariance=gaussian.covariance[np.ix_(where, where)], labels=labels)


def summary(gaussian: Gaussian) -> pd.DataFrame:
    """Each mean, SD and 95% interval."""
    mean, sd = gaussian.mean, np.sqrt(np.maximum(np.diag(gaussian.covariance), 0))
    columns = {"mean": mean, "sd": sd, "lower": mean - Z95 * sd, "upper": mean + Z95 * sd}
    return pd.DataFrame(columns, pd.Index(gaussian.labels, name="parameter"))


def choose(labels: Sequence[str], patterns: Patterns, *, transformed: bool = False) -> list[int]:
    """The positions of the labels that match: a whole label, a variable's name, or a pattern with ``*``.

    With ``transformed``, ``rate`` also matches ``rate_log__``.
    """
    chosen = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        name = ".*".join(map(re.escape, str(pattern).split("*"))) + ("(_[a-z]+__)?" if transformed else "")
        found = [k for k, label in enumerate(labels) if label == pattern]
        found = found or [k for k, label in enumerate(labels) if re.fullmatch(rf"{name}(\[.*\])?", label)]
        found = found or [
            k for k, label in enumerate(labels) if label.replace(" ", "") == str(pattern).replace(" ", "")
        ]
        if not found:
            raise ModelError(
                f"{pattern!r} is not a parameter with a Gaussian prior. Those are: {listed(labels, 40, '; ')}."
            )
        chosen.update(found)
    return sorted(chosen)


def beliefs_of(fit: Any, model: pm.Model | None = None) -> Beliefs:
    """From a Fit, a subject's fit in a study, a PEB, or anything else with ``gaussian`` and ``prior``."""
    if not hasattr(fit, "gaussian"):
        raise TypeError(f"Expected a fit, not {type(fit).__name__}.")
    prior, posterior, draws = fit.prior, fit.gaussian, None
    if prior is None or posterior is None:
        from bayesmodels.samplers.density import Density
        from bayesmodels.samplers.gaussian_prior import gaussian_prior

        if (model := model or getattr(fit, "model", None)) is None:
            raise ModelError(
                "This fit does not hold its prior and posterior as Gaussians. Give its pm.Model as model=."
            )
        density = Density(model)
        if model.potentials and prior is None:
            raise ModelError(
                f"The Potential {model.potentials[0].name!r} may be part of the prior, which must be Gaussian."
            )
        prior = prior or gaussian_prior(density)[1]
        if posterior is None:
            values = {name: np.concatenate(fit.idata["posterior"][name].values) for name in density.names}
            draws = density.unconstrain(values)
            if len(draws) < 10 * density.size:
                raise ModelError(f"{len(draws)} draws are too few to estimate the posterior's covariance. Draw more.")
            covariance = np.atleast_2d(np.cov(draws.T))
            posterior = Gaussian(mean=draws.mean(axis=0), covariance=covariance, labels=density.labels)
    if not prior.labels:
        raise ModelError("No variable of this model has a Gaussian prior. Give those of interest a Normal one.")
    where = [posterior.labels.index(label) for label in prior.labels]
    doubts = tuple(getattr(fit, "warnings", ()))
    if getattr(fit, "method", None) in FACTORISED:
        doubts += (f"{fit.method} ignores posterior correlations, on which reduction relies. Use 'laplace' or 'nuts'.",)
    return Beliefs(prior, part(posterior, where), fit.evidence, None if draws is None else draws[:, where], doubts)


def shape_doubts(beliefs: Beliefs, where: Sequence[int] | Array) -> tuple[str, ...]:
    """Whether the draws of some parameters are plainly not Gaussian."""
    if beliefs.draws is None:
        return ()
    draws = beliefs.draws[:, where]
    scores = (draws - draws.mean(axis=0)) / draws.std(axis=0)
    odd = np.zeros(len(where), bool)
    for excess, limit in ((scores**3 - 3 * scores, MAX_SKEW), (scores**4 - 6 * scores**2 + 3, MAX_KURTOSIS)):
        batches = np.array([batch.mean(axis=0) for batch in np.array_split(excess, 10)])
        odd |= np.abs(batches.mean(axis=0)) > np.maximum(limit, 2 * batches.std(axis=0, ddof=1) / 10**0.5)
    if not odd.any():
        return ()
    names = listed([beliefs.prior.labels[k] for k in np.asarray(where)[odd]], separator="; ")
    return (
        f"The posterior of {names} is skewed, heavy-tailed or has several modes, "
        "but is taken to be Gaussian. "
        "Refit the models that matter, and compare them with bm.evidence.",
    )
