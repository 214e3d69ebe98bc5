"""What the methods return."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import scipy  # which loads scipy.stats on first use

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.base.result import Parts, Result
from bayesmodels.samplers.base.text import as_list, require_among

type Kind = Literal["exact", "estimate", "lower bound", "approximation"]

TAILS = (0.025, 0.975)  # of the 95% interval in a table


class Observed(NamedTuple):
    """The fields of an ``Evidence`` that say what it explains."""

    data: str
    scored: tuple[int, int] | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Evidence(Result):
    """A log evidence, ``log p(data | model)``, in nats.

    Attributes
    ----------
    log_z, mcse
        The value and its Monte Carlo standard error. The error of a bound or an approximation
        describes its sampling noise alone, not its distance from the true evidence.
    method, kind
        How it was found, and whether it is exact, an estimate, a lower bound or an approximation.
    warnings
        Why it should not be trusted. Empty when nothing was found.
    """

    log_z: float
    mcse: float
    method: str
    kind: Kind
    warnings: tuple[str, ...] = ()
    diagnostics: dict[str, float] = field(default_factory=dict)
    data: str = ""
    """A digest of the observations, to tell whether two evidences explain the same data."""
    scored: tuple[int, int] | None = None
    """How many observations are given a probability and how many a density, where the model shows it."""

    @property
    def table(self) -> pd.DataFrame:
        """One row, with the value, its error, its kind and its method."""
        return pd.DataFrame([{"log_z": self.log_z, "mcse": self.mcse, "kind": self.kind, "method": self.method}])

    def _parts(self) -> list[str]:
        error = f" ± {self.mcse:.2g}" if self.mcse else ""
        return [f"log evidence {self.log_z:.4f}{error} ({', '.join(dict.fromkeys((self.kind, self.method)))})"]


@dataclass(frozen=True, kw_only=True)
class Gaussian:
    """A normal distribution over the unconstrained parameters, with one label for each."""

    mean: Array
    covariance: Array
    labels: tuple[str, ...]

    @property
    def sd(self) -> Array:
        """Each parameter's standard deviation."""
        return np.sqrt(np.maximum(self.covariance.diagonal(), 0))

    @property
    def table(self) -> pd.DataFrame:
        """Each parameter's mean, SD and 95% interval."""
        lower, upper = self.mean + np.outer(scipy.special.ndtri(TAILS), self.sd)
        index = pd.Index(self.labels, name="parameter")
        return pd.DataFrame({"mean": self.mean, "sd": self.sd, "lower": lower, "upper": upper}, index)

    def marginal(self, labels: Iterable[str]) -> Gaussian:
        """The distribution of some parameters, by name.

        Parameters
        ----------
        labels
            Some of its ``labels``, in any order.

        Returns
        -------
        Gaussian
            Over those parameters, in that order.
        """
        labels = as_list(labels)
        for label in labels:
            require_among(label, self.labels, "parameter")
        return self.take([self.labels.index(label) for label in labels])

    def take(self, where: Sequence[int] | Array) -> Gaussian:
        """The distribution of some parameters, by position.

        Parameters
        ----------
        where
            Their positions, in any order.

        Returns
        -------
        Gaussian
            Over those parameters, in that order.
        """
        where = list(where)
        labels = tuple(self.labels[k] for k in where)
        return Gaussian(mean=self.mean[where], covariance=self.covariance[np.ix_(where, where)], labels=labels)


NOTHING = Gaussian(mean=np.empty(0), covariance=np.empty((0, 0)), labels=())


@dataclass(frozen=True, kw_only=True, repr=False)
class ClosedForm:
    """A distribution by name: ``family`` is its name in ``scipy.stats``."""

    family: str
    parameters: dict[str, Array]

    @property
    def distribution(self) -> Any:
        """The frozen SciPy distribution."""
        return getattr(scipy.stats, self.family)(**self.parameters)

    def __repr__(self) -> str:
        show = partial(np.array2string, formatter={"float": "{:.4g}".format}, separator=", ", threshold=12)
        return f"{self.family}({', '.join(f'{name}={show(np.asarray(x))}' for name, x in self.parameters.items())})"


@dataclass(frozen=True, kw_only=True, repr=False)
class Findings(Result):
    """A fit without its draws, such as one that ``bm.dcm.read_estimates`` reads."""

    evidence: Evidence | None = None
    gaussian: Gaussian | None = None
    """The posterior, where the method takes it to be normal on the unconstrained scale."""
    prior: Gaussian | None = None
    """The prior, where the method has found it to be normal on that scale."""
    closed_forms: dict[str, ClosedForm] = field(default_factory=dict)
    """Each variable's marginal, where the method gives it in closed form."""
    path: pd.DataFrame | None = None
    """One row for each iteration of an iterative method."""
    diagnostics: dict[str, float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @property
    def table(self) -> pd.DataFrame:
        """Each parameter's mean, SD and 95% interval under ``gaussian``. Without one, it has no rows."""
        return (self.gaussian or NOTHING).table

    def _parts(self) -> Parts:
        return ["Gaussian posterior", self.table, *(self.evidence._parts() if self.evidence else [])]


@dataclass(frozen=True, kw_only=True)
class Solution(Findings):
    """A method's answer, before ``fit`` labels it. Draws have leading axes ``(chain, draw)``."""

    points: Array
    """Draws on the flat unconstrained scale."""
    stats: dict[str, Array] = field(default_factory=dict)
    is_defined_on_prior: bool = False
    """Whether the method has itself found a likelihood at each of many draws of the prior."""


def doubted(solution: Solution, doubts: tuple[str, ...]) -> Solution:
    """A solution with further doubts, which its evidence carries too."""
    found = solution.evidence and replace(solution.evidence, warnings=solution.evidence.warnings + doubts)
    return replace(solution, evidence=found, warnings=solution.warnings + doubts)


class Probability(float):
    """A probability estimated from draws, with its Monte Carlo error in ``mcse``."""

    mcse: float

    @classmethod
    def of(cls, value: float, mcse: float) -> Probability:
        probability = cls(value)
        probability.mcse = mcse
        return probability
