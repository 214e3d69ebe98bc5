"""What a worker does for a population: it turns a subject's models into a likelihood, and runs a job on that.

Building a model takes longer than evaluating it at thousands of points. So each is built once, and is afterwards known
by its ``Binding``: the numbers that fill the slots of any model of the same structure.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from bayesmodels.comparisons.populations.parameters import (
    Parameters,
    continuous_elements,
    continuous_labels,
    log_priors,
    require_replaceable,
)
from bayesmodels.comparisons.studies.subject_fit import (
    Builder,
    Outcome,
    Task,
    alone,
    build,
    describe_error,
    small_deterministics,
)
from bayesmodels.samplers.base import Array, ModelError, listed
from bayesmodels.samplers.density import Density, Roles
from bayesmodels.samplers.engine.description import digest
from bayesmodels.samplers.engine.structure import structure_of
from bayesmodels.samplers.integration.effects.covering import LogLikelihood
from bayesmodels.samplers.numerics.gaussians import standard_normal_log_density
from bayesmodels.samplers.recognition.fingerprint import fingerprint
from bayesmodels.samplers.recognition.observations import observed_by, observed_values
from bayesmodels.samplers.recognition.summing_out import SummedOut
from bayesmodels.samplers.results import Observed

SAME_PRIOR = 1e-4  # nats, which allows for constants in single precision

_DENSITIES: LRUCache[str, Density] = LRUCache(512)


class Binding(NamedTuple):
    """One model of one session of one subject."""

    key: str
    numbers: list[Array]
    fingerprint: str
    observed: Observed
    values: Array | None
    meanings: dict[str, str]
    """For each variable, a digest of how it follows from the coordinates. Subjects' bounds may differ."""
    has_the_prior: bool
    doubts: tuple[str, ...]


class Order(NamedTuple):
    """A task's data. A session that the subject missed is None, and without a job the models are only bound."""

    sessions: tuple[Any, ...]
    bindings: tuple[Binding | None, ...] = ()
    job: Callable[[LogLikelihood, np.random.Generator], Any] | None = None
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class Likelihoods:
    """The ``Work`` of a population."""

    functions: Mapping[Hashable, Builder]
    parameters: Mapping[Hashable, Parameters]
    potentials: Roles

    def perform(self, task: Task) -> Outcome:
        order: Order = task.data
        try:
            with alone(), np.errstate(all="ignore"):
                if order.job is None:
                    return Outcome(result=tuple(x if x is None else self._bind(task.model, x) for x in order.sessions))
                found = order.job(self._log_likelihood(task.model, order), np.random.default_rng(order.seed))
                # In a checkpoint's memory order, so that a resumed run rounds its sums the same way.
                return Outcome(result=tuple(np.ascontiguousarray(x) if np.ndim(x) else x for x in found))
        except Exception as error:  # whatever the user's function does, it is reported with its subject
            return Outcome(error=describe_error(error, self.functions[task.model]))

    def density(self, model: Hashable, rows: Any, binding: Binding) -> Density:
        if binding.key not in _DENSITIES:
            density = Density(build(self.functions[model], rows), self.potentials)
            if _key(density, fingerprint(density)) != binding.key:  # as when only one process has checked it
                return density
            _DENSITIES[binding.key] = density
        known = _DENSITIES[binding.key]
        return known.with_numbers(binding.numbers) if _is_shared(known) else known

    def _bind(self, model: Hashable, rows: Any) -> Binding:
        density, parameters = Density(build(self.functions[model], rows), self.potentials), self.parameters[model]
        if (labels := continuous_elements(density)) != parameters.elements or continuous_labels(
            density
        ) != parameters.labels:
            raise ModelError(
                f"its parameters are {listed(labels, 12) or 'none'}, and the first subject's are "
                f"{listed(parameters.elements, 12) or 'none'}. Everyone needs the same ones, in one order"
            )
        require_replaceable(density, parameters.shared)
        values = density.constrain(parameters.probes(density)) if density.size else {}
        meanings = {name: digest([x.astype(np.float32)]) for name, x in values.items()}
        for derived in small_deterministics(density.model):
            ticks = [density.model.coords.get(dim) for dim in density.model.named_vars_to_dims.get(derived.name, ())]
            meanings[derived.name] = f"{structure_of(density.model.free_RVs, [derived]).fingerprint} {ticks}"
        own = fingerprint(density)
        _DENSITIES[key := _key(density, own)] = density
        has_the_prior = np.allclose(log_priors(density, parameters), parameters.log_priors, SAME_PRIOR, SAME_PRIOR)
        observed = observed_by(density), observed_values(density)
        return Binding(key, density.numbers, own, *observed, meanings, has_the_prior, density.doubts)

    def _log_likelihood(self, model: Hashable, order: Order) -> LogLikelihood:
        """Of the standard coordinates of all sessions, side by side."""
        parameters, size = self.parameters[model], len(self.parameters[model].labels)
        parts = {
            session: _one_session(self.density(model, rows, binding), parameters)
            for session, (rows, binding) in enumerate(zip(order.sessions, order.bindings, strict=True))
            if binding is not None
        }
        return lambda z: np.sum([part(z[:, k * size : (k + 1) * size]) for k, part in parts.items()], axis=0)


def _one_session(density: Density, parameters: Parameters) -> LogLikelihood:
    """A coordinate that keeps its own prior has a standard normal in the population, which is divided out here."""
    kept = ~parameters.is_shared
    own = density.only(tuple(name for name in density.prior if name not in parameters.shared), density.likelihood)
    terms = SummedOut(own).terms if density.discrete else own.terms_or_nan

    def log_likelihood(z: Array) -> Array:
        found = terms(parameters.points(density, z)).log_joint
        found = found + np.log(parameters.scale[kept]).sum() - standard_normal_log_density(z[:, kept])
        return np.where(found == np.inf, np.nan, found)

    return log_likelihood


def _is_shared(density: Density) -> bool:
    """A discrete variable's values are read from its own model."""
    return bool(density.blueprint.key) and not density.discrete


def _key(density: Density, own: str) -> str:
    return digest([density.blueprint.key, density.shapes, density.prior]) if _is_shared(density) else own
