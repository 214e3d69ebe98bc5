"""One subject under one model: the unit of work of a study, and what is kept of it."""

from __future__ import annotations

import copy
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from math import prod
from pathlib import Path
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pandas as pd
from cachetools import LRUCache

from bayesmodels.comparisons.studies.normality import moments
from bayesmodels.samplers.base import Array, ModelError, element_labels
from bayesmodels.samplers.base.result import Parts, Result
from bayesmodels.samplers.results import Evidence, Gaussian, Solution

if TYPE_CHECKING:
    import pymc as pm
    from pytensor.tensor import TensorVariable

    from bayesmodels.samplers.density import Density, Roles

type Builder = Callable[[Any], pm.Model]

VERSION = version("bayesmodels")
KEPT_DRAWS = 200  # enough for an interval, and few enough for thousands of subjects
MAX_DERIVED = 16  # a Deterministic with more elements is taken for a per-trial quantity
MAX_COVARIANCE = 500  # parameters, at which one fit's covariance takes 2 MB

_PRIORS: LRUCache[tuple, Gaussian | None] = LRUCache(128)
_ONE_AT_A_TIME = threading.Lock()  # PyTensor's graphs and our caches are not made for threads


@dataclass(frozen=True, kw_only=True, repr=False)
class SubjectFit(Result):
    """What a study keeps of one fit.

    Attributes
    ----------
    parameters, mean, sd, draws
        A label, posterior mean and SD for each scalar on its own scale, and a few hundred draws (rows).
        They cover the free variables and any small Deterministics.
    gaussian
        The posterior's mean and covariance on the unconstrained scale.
    prior
        The part of the prior that is normal on that scale, if any.
    skewed
        The labels of ``gaussian`` whose posterior is plainly not Gaussian. None in older files.
    rebuild
        Makes the fit's density again. A file does not hold it.
    """

    evidence: Evidence
    parameters: tuple[str, ...]
    mean: Array
    sd: Array
    draws: Array
    gaussian: Gaussian | None = None
    prior: Gaussian | None = None
    skewed: tuple[str, ...] | None = None
    rebuild: Callable[[], Density] | None = field(default=None, compare=False, metadata={"saved": False})

    @property
    def table(self) -> pd.DataFrame:
        """Each parameter's posterior mean and SD."""
        return pd.DataFrame({"mean": self.mean, "sd": self.sd}, pd.Index(self.parameters, name="parameter"))

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why the fit should not be trusted."""
        return self.evidence.warnings

    def _parts(self) -> Parts:
        return [*self.evidence._parts(), self.table]


class Work(Protocol):
    """What a worker is sent once, and then does for each task."""

    @property
    def functions(self) -> Mapping[Hashable, Builder]: ...

    def perform(self, task: Task) -> Outcome: ...


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What all the fits of a study share."""

    functions: Mapping[Hashable, Builder]
    method: str
    options: dict[str, Any]
    seed: int | None
    entropy: int
    """The seed, or a fresh one where the user gave none."""

    def perform(self, task: Task) -> Outcome:
        return fit_subject(self, task)


@dataclass(frozen=True)
class Task:
    subject: Hashable
    model: Hashable
    data: Any
    saved: tuple[str, ...] = ()
    """The keys of the fits that a checkpoint holds for this subject and model."""


@dataclass(frozen=True)
class Outcome:
    """A new result, such as a fit, or the key of a saved one that still holds, or the reason that there is neither."""

    key: str = ""
    result: Any = None
    error: str = ""


def fit_subject(plan: Plan, task: Task) -> Outcome:
    """Build the subject's model and estimate its evidence, unless that very fit has been saved."""
    from bayesmodels.samplers.density import Density
    from bayesmodels.samplers.engine.description import digest
    from bayesmodels.samplers.engine.structure import structure_of
    from bayesmodels.samplers.evidence import estimate
    from bayesmodels.samplers.recognition.fingerprint import fingerprint

    options: dict[str, Any] = {"quick": True, **plan.options}
    try:
        with alone():
            model = build(plan.functions[task.model], task.data)
            density = Density(model, options.pop("potentials", None))
            derived = small_deterministics(model)
            names = [str(task.subject), str(task.model)]
            parts = [VERSION, fingerprint(density), plan.method, plan.seed, *names, *_flat(plan.options)]
            parts += [*_flat(model.named_vars_to_dims), *_flat(model.coords)]
            if derived:
                parts += [[variable.name for variable in derived], structure_of(model.free_RVs, derived).fingerprint]
            key = digest(parts)
            if key in task.saved:
                return Outcome(key)
            rng = np.random.default_rng([plan.entropy, int(digest(names), 16)])
            solution = estimate(density, rng, plan.method, **options)
            return Outcome(key, _summarise(solution, density, derived, rng))
    except Exception as error:  # whatever the user's function does, the other fits go on
        return Outcome(error=describe_error(error, plan.functions[task.model]))


@contextmanager
def alone() -> Iterator[None]:
    """The settings under which a task runs."""
    from bayesmodels.samplers.base.runtime import one_thread, short_lived_graphs

    with _ONE_AT_A_TIME, one_thread(), short_lived_graphs():
        yield


def build(function: Builder, data: Any) -> pm.Model:
    """Call a model function on a copy of the data, so that it cannot change what the others see."""
    from bayesmodels.samplers.engine.snapshot import as_pymc, outside_any_block

    with outside_any_block():
        return as_pymc(function(copy.copy(data)), "the function returned {}, not a pm.Model")


def rebuild(
    function: Builder, data: Mapping[Hashable, Any], subject: Hashable, potentials: Roles, observed: str
) -> Density:
    """The density of a finished fit, whose observations had the digest ``observed``."""
    from bayesmodels.samplers.density import Density
    from bayesmodels.samplers.recognition.observations import observed_by

    model = build(function, data[subject])
    if not isinstance(potentials, str):  # the fit took those that were not declared for the likelihood
        potentials = {potential.name: "likelihood" for potential in model.potentials} | dict(potentials or {})
    density = Density(model, potentials)
    if observed_by(density).data != observed:
        raise ModelError(f"The data of subject {subject} have changed since the study. Run it again.")
    return density


def source_file(function: Builder) -> str | None:
    """The file in which a model function was written, unless it is some other kind of callable."""
    function = function.func if isinstance(function, partial) else function
    return function.__code__.co_filename if isinstance(function, FunctionType | MethodType) else None


def describe_error(error: BaseException, function: Builder) -> str:
    """The error on one line, with the line of the user's file that it came through."""
    source = source_file(function)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source]
    place = f" [{Path(source).name}, line {lines[-1]}]" if source and lines else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}{place}"


def flatten(values: Mapping[str, Array], model: pm.Model) -> tuple[tuple[str, ...], Array]:
    """A label such as ``effect[north]`` and a column for each scalar in some named draws."""
    labels = []
    for name, draws in values.items():
        dims = model.named_vars_to_dims.get(name) or [None] * (draws.ndim - 1)
        axes = [model.coords.get(dim) or range(size) for dim, size in zip(dims, draws.shape[1:], strict=True)]
        labels += element_labels(name, axes)
    return tuple(labels), np.hstack([draws.reshape(len(draws), -1) for draws in values.values()], dtype=float)


def _summarise(
    solution: Solution, density: Density, derived: list[TensorVariable], rng: np.random.Generator
) -> SubjectFit:
    from bayesmodels.samplers.engine.expressions import deterministics

    evidence = solution.evidence
    if evidence is None or not evidence.log_z < np.inf:
        raise ValueError("the method gave no evidence")
    doubts = tuple(dict.fromkeys(evidence.warnings + solution.warnings))
    evidence = replace(evidence, warnings=doubts)
    if not density.size:
        nothing = np.empty((KEPT_DRAWS, 0))
        return SubjectFit(evidence=evidence, parameters=(), mean=nothing[0], sd=nothing[0], draws=nothing)

    points = solution.points.reshape(-1, density.size)
    values = density.constrain(points) | deterministics(density, derived, points)
    parameters, draws = flatten(values, density.model)
    gaussian, skewed = solution.gaussian, tuple[str, ...]()
    if gaussian is None and density.size <= MAX_COVARIANCE:
        gaussian, skewed = moments(points, density.labels)
    columns = np.ascontiguousarray(draws.T)
    mean, sd = columns.mean(axis=1), columns.std(axis=1)
    kept = draws[rng.choice(len(draws), KEPT_DRAWS, replace=len(draws) < KEPT_DRAWS)]
    # The draws are most of a study's memory. Single precision halves it, and here errs by under 1e-4 SD.
    is_roomy = (np.abs(mean) <= 1000 * sd) & (sd > 1e-30) & (sd < 1e30)
    return SubjectFit(
        evidence=evidence,
        parameters=parameters,
        mean=mean,
        sd=sd,
        draws=kept.astype(np.float32) if is_roomy.all() else kept,
        gaussian=gaussian,
        prior=solution.prior or (_normal_prior(density) if gaussian else None),
        skewed=skewed,
    )


def _normal_prior(density: Density) -> Gaussian | None:
    """Most subjects share a prior, and a prior is known by its values at a few arbitrary points."""
    from bayesmodels.samplers.recognition.gaussian_prior import gaussian_prior

    probes = np.sin(np.arange(1, 2 * density.size + 1)).reshape(2, -1)
    log_prior = density.only(density.prior).log_joint(probes)
    key = (density.labels, *log_prior)
    if key not in _PRIORS or not np.isfinite(log_prior).all():
        try:
            names, prior, _ = gaussian_prior(density)
        except (ModelError, NotImplementedError):  # it has none, or no gradient to find it by
            return None
        _PRIORS[key] = prior if names and len(density.prior) == len(density.names) else None
    return _PRIORS[key]


def small_deterministics(model: pm.Model) -> list[TensorVariable]:
    return [variable for variable in model.deterministics if _is_small(variable, model)]


def _is_small(variable: TensorVariable, model: pm.Model) -> bool:
    dims = model.named_vars_to_dims.get(variable.name) or [None] * variable.ndim
    shape = [size or len(model.coords.get(dim) or ()) for size, dim in zip(variable.type.shape, dims, strict=True)]
    return 0 < prod(shape) <= MAX_DERIVED


def _flat(setting: Any) -> list[Any]:
    """The parts of a setting, for a digest: printed whole, a long array would be cut short."""
    if isinstance(setting, Mapping):
        return [part for name in sorted(setting, key=str) for part in (name, *_flat(setting[name]))]
    return [part for item in setting for part in _flat(item)] if isinstance(setting, list) else [setting]
