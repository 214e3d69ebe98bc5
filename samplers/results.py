"""What the methods return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import scipy  # which loads scipy.stats on first use
from numpy.typing import NDArray

from bayesmodels.samplers import summaries
from bayesmodels.samplers.options import Seed, Share, checked

if TYPE_CHECKING:
    import pymc as pm
    from xarray import DataTree

type Array = NDArray[Any]
type Kind = Literal["exact", "estimate", "lower bound", "approximation"]


def generator(seed: Seed) -> np.random.Generator:
    """A stream of our own. Data simulated with the same seed would otherwise reappear among the prior draws."""
    if seed is None or isinstance(seed, np.random.Generator):
        return np.random.default_rng(seed)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=tuple(b"bayes")))


def with_warnings(text: str, doubts: tuple[str, ...]) -> str:
    """A printed result, followed by its doubts."""
    return "\n".join([text, *(f"Warning: {doubt}" for doubt in doubts)])


class Observed(NamedTuple):
    """The fields of an ``Evidence`` that say what it explains."""

    data: str
    scored: tuple[int, int] | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Evidence:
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

    def __repr__(self) -> str:
        error = f" ± {self.mcse:.2g}" if self.mcse else ""
        source = ", ".join(dict.fromkeys((self.kind, self.method)))
        return with_warnings(f"log evidence {self.log_z:.4f}{error} ({source})", self.warnings)


@dataclass(frozen=True, kw_only=True)
class Gaussian:
    """A normal distribution over the unconstrained parameters, with one label for each."""

    mean: Array
    covariance: Array
    labels: tuple[str, ...]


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


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What a method knows besides its draws."""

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


@dataclass(frozen=True, kw_only=True, repr=False)
class Fit(Findings):
    """A posterior, by one method.

    Attributes
    ----------
    idata
        Its draws, as a DataTree that ArviZ and PyMC take as it is.
    evidence
        The evidence or free energy, where the method gives one.
    warnings
        Why it should not be trusted. Empty when nothing was found.
    """

    method: str
    idata: DataTree
    seconds: float
    refusal: str = ""
    """Why the model has no evidence, where the method would have given one."""
    model: pm.Model | None = field(default=None, compare=False, metadata={"saved": False})

    @checked
    def summary(self, level: Share = 0.95) -> pd.DataFrame:
        """The mean, SD and central credible interval of each scalar in the posterior."""
        return summaries.table(self, level)

    def probability(self, statement: Callable[..., Any]) -> summaries.Probability:
        """The posterior probability of a statement, such as ``lambda a, b: b - a > 3``.

        Its arguments are named after the model's variables, and each is given one draw at a time.
        The result is a float with its Monte Carlo error in ``.mcse``.
        """
        return summaries.probability(self, statement)

    def log_predictive(self, model: pm.Model) -> Evidence:
        """``log p(new data | data)``, where ``model`` has the same free variables and observes the new data.

        It is in closed form after ``exact``, and otherwise an average over the draws.
        """
        from bayesmodels.samplers.predictive import log_predictive

        return log_predictive(self, model)

    def __repr__(self) -> str:
        return with_warnings(summaries.describe(self), self.warnings)
