"""The parameters that were not chosen.

One that keeps its own prior is shrunk the same way in everyone, and a chosen one may make up for that: if a connection
is stronger than its prior allows, its modulation looks positive. So those that a model lists as its ``traits`` are
*pooled*: they get a group model too. Any other may be a latent state of one session, so its pull is only checked.
"""

import numpy as np
import pandas as pd

from bayesmodels.comparisons.peb import algebra
from bayesmodels.comparisons.peb.algebra import Variances
from bayesmodels.comparisons.studies.fits import Fitted
from bayesmodels.samplers.base import Array, listed
from bayesmodels.samplers.results import Gaussian

UNCORRELATED = 1e-9  # a prior correlation that is only rounding
MAX_CHECKED = 64  # parameters, up to which the pull of those left out is quick to check
MAX_PULL = 1.0  # SDs by which they may move an effect


def independent(normals: list[Gaussian], labels: list[str]) -> list[str]:
    """The parameters beside ``labels`` that every subject has, with a Gaussian prior of their own."""
    shared = set(normals[0].labels) - set(labels)
    for normal in normals:
        links = (np.abs(normal.covariance) > UNCORRELATED * np.outer(normal.sd, normal.sd)).sum(1)
        shared &= {label for label, count in zip(normal.labels, links, strict=True) if count == 1}
    return [label for label in normals[0].labels if label in shared]


def traits_among(fit: Fitted, others: list[str]) -> list[str]:
    traits = getattr(fit.density().model, "traits", ()) if fit.density and others else ()
    return [label for label in others if label.split("[")[0] in traits]


def pull_doubts(
    first_level: list[tuple[Gaussian, Gaussian]],
    labels: list[str],
    others: list[str],
    matrix: pd.DataFrame,
    variances: Variances,
) -> tuple[str, ...]:
    """A doubt if the effects on ``labels`` would move, were the ``others`` pooled."""
    if not others or len(labels) + len(others) > MAX_CHECKED:
        return ()

    def effects(pooled: list[str]) -> Array:
        pairs = [(x.marginal(labels + pooled), y.marginal(labels + pooled)) for x, y in first_level]
        h = algebra.hierarchy(pairs, matrix, variances, None, pooled)
        estimate = algebra.given(h, algebra.best_log_precisions(h, is_rough=True))
        moments = np.array([estimate.mean, np.sqrt(estimate.covariance.diagonal())])
        return moments.reshape(2, matrix.shape[1], -1)[..., : len(labels)]

    (alone, _), (together, sd) = effects([]), effects(others)
    pulls = (np.abs(together - alone) / sd).max(0)
    if pulls.max() <= MAX_PULL:
        return ()
    return (
        f"An effect on {labels[pulls.argmax()]} moves by {pulls.max():.1f} SDs if {listed(others, separator='; ')} "
        "have a group model too, and so rests on their own priors. Name them in parameters= as well.",
    )
