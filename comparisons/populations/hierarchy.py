"""The default population, as a PyMC model of its hyperparameters. Each parameter is in units of its own prior::

    mean ~ Normal(0, 1)      spread ~ HalfNormal(1)      effect ~ Normal(0, 1/2), per SD of the covariate
    a subject's value ~ Normal(mean + effects · covariates, spread)

Rival models have a population each, and subgroups a mean each. Their frequencies are Dirichlet(1). Correlations are
LKJ(2). Over sessions, a share of each parameter's variance is the subject's lasting trait. That share is its
reliability, and is Uniform(0, 1).
"""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from bayesmodels.comparisons.populations.family import Row
from bayesmodels.comparisons.populations.parameters import Parameters
from bayesmodels.samplers.base import Array

EFFECT_SD, LKJ_SHAPE = 0.5, 2
SHARPNESS = 4  # of the preference for one labelling of the subgroups


@dataclass(frozen=True, kw_only=True)
class Hierarchy:
    """All that the model of the hyperparameters depends on."""

    parameters: dict[Hashable, Parameters]
    units: dict[str, float]
    """The SD of each covariate."""
    sessions: int = 1
    correlations: bool = False
    anchors: Array | None = None
    """For subgroups: directions in which their means are expected to lie, which only decide their labels."""
    without: Row | None = None
    """An effect that is held at zero."""

    @property
    def components(self) -> pd.Index:
        if self.anchors is None:
            return pd.Index(list(self.parameters), name="model", tupleize_cols=False)
        return pd.Index([f"subgroup {k + 1}" for k in range(len(self.anchors))], name="subgroup")


class Component(NamedTuple):
    """A normal distribution of all sessions' coordinates. A row of the design times ``coefficients`` is a mean."""

    model: int
    coefficients: TensorVariable
    covariance: TensorVariable


class Built(NamedTuple):
    model: pm.Model
    components: list[Component]
    log_frequencies: TensorVariable
    quantities: dict[Row, TensorVariable]
    """In the parameters' and covariates' own units."""
    effects: dict[Row, tuple[str, int]]
    """The variable that holds each effect, and its place there."""


def built(hierarchy: Hierarchy) -> Built:
    groups = 1 if hierarchy.anchors is None else len(hierarchy.anchors)
    count = groups * len(hierarchy.parameters)
    with pm.Model(model=None) as model:
        log_frequencies = pt.log(pm.Dirichlet("frequency", np.ones(count))) if count > 1 else pt.zeros(1, "float64")
        found = Built(model, [], log_frequencies, {}, {})
        for number, (name, parameters) in enumerate(hierarchy.parameters.items()):
            _add_model(found, hierarchy, number, name, parameters, groups)
    return found


def _add_model(found: Built, hierarchy: Hierarchy, number: int, name: Hashable, own: Parameters, groups: int) -> None:
    size, terms = len(own.names), len(hierarchy.units)
    place, kept = np.eye(len(own.labels))[own.is_shared], np.diag(~own.is_shared).astype(float)
    sessions, together = np.eye(hierarchy.sessions), np.ones((hierarchy.sessions,) * 2)
    if not size:
        nothing = pt.as_tensor(np.zeros((1 + terms, len(own.labels))))
        found.components.append(Component(number, nothing, pt.as_tensor(np.kron(sessions, kept))))
        return
    centre, scale = own.centre[own.is_shared], own.scale[own.is_shared]

    def show(term: str, values: TensorVariable) -> None:
        found.quantities.update({(name, term, label): values[k] for k, label in enumerate(own.names)})

    means = pm.Normal(f"mean_{number}", 0.0, 1.0, shape=(groups, size))
    for group in range(groups):
        show("mean" if groups == 1 else f"mean of subgroup {group + 1}", centre + scale * means[group])
    if hierarchy.anchors is not None:
        pm.Potential("labels", _one_labelling(means, hierarchy.anchors))
    spread = pm.HalfNormal(f"spread_{number}", 1.0, shape=size)
    show("spread", scale * spread)

    effects = pm.Normal(f"effect_{number}", 0.0, EFFECT_SD, shape=(terms, size)) if terms else pt.zeros((0, size))
    is_free = [[(name, term, label) != hierarchy.without for label in own.names] for term in hierarchy.units]
    effects *= np.reshape(is_free, (terms, size))
    for k, (term, unit) in enumerate(hierarchy.units.items()):
        show(term, scale * effects[k] / unit)
        found.effects.update({(name, term, x): (f"effect_{number}", k * size + j) for j, x in enumerate(own.names)})

    correlation = pt.as_tensor(np.eye(size))
    if hierarchy.correlations and size > 1:
        root = pm.LKJCorr(f"correlation_{number}", n=size, eta=LKJ_SHAPE)
        correlation = root @ root.T
        for (i, first), (j, second) in combinations(enumerate(own.names), 2):
            found.quantities[name, "correlation", f"{first}, {second}"] = correlation[i, j]

    def over_sessions(pattern: Array, sds: TensorVariable) -> TensorVariable:
        """The Kronecker product of a pattern of sessions and the parameters' covariance."""
        repeated = np.tile(place, hierarchy.sessions)
        return np.kron(pattern, np.ones_like(kept)) * (repeated.T @ (sds[:, None] * correlation * sds) @ repeated)

    covariance = over_sessions(sessions, spread)
    if hierarchy.sessions > 1:
        reliability = pm.Uniform(f"reliability_{number}", 0.0, 1.0, shape=size)
        show("reliability", reliability)
        lasting, passing = spread * pt.sqrt(reliability), spread * pt.sqrt(1 - reliability)
        covariance = over_sessions(together, lasting) + over_sessions(sessions, passing)
    for group in range(groups):
        coefficients = pt.concatenate([means[group][None], effects]) @ place
        found.components.append(Component(number, coefficients, covariance + np.kron(sessions, kept)))


def _one_labelling(means: TensorVariable, anchors: Array) -> TensorVariable:
    """Every relabelling of the subgroups fits as well. This factor keeps one of those equal modes, and all their mass.

    It is a labelling's share among all labellings, times their number. Those shares sum to one wherever the means are.
    """
    scores = pt.stack([SHARPNESS * (means * anchors[list(order)]).sum() for order in permutations(range(len(anchors)))])
    return scores[0] - pt.logsumexp(scores) + np.log(float(scores.type.shape[0]))
