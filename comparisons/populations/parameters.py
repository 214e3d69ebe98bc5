"""Which of a model's parameters a population describes, and the units in which it sees them."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from bayesmodels.comparisons.populations.units import prior_units
from bayesmodels.comparisons.studies.fits import ELEMENTWISE
from bayesmodels.comparisons.studies.subject_fit import flatten
from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.ascent import robust_spread
from bayesmodels.samplers.recognition.hazards import angles, refuse_hazards, suspects
from bayesmodels.samplers.starts import scattered_points

MAX_PARAMETERS = 40  # of one subject, over all sessions. Importance sampling fails in many more
PROBES = np.array([0.0, -2.1, -0.7, 0.9, 2.3])  # scales from the centre, at which subjects' priors are compared
LEAVE_OUT = "To let it keep its own prior, name the others in parameters=."


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """A model's continuous coordinates. The methods see each as its distance from ``centre``, in units of ``scale``."""

    labels: tuple[str, ...]
    elements: tuple[str, ...]
    """The labels on their own scales. A simplex's coordinates mean the same only if these are in the same order."""
    centre: Array
    scale: Array
    shared: tuple[str, ...]
    """The variables that have a population. The others keep their own priors."""
    is_shared: Array
    log_priors: tuple[float, ...] = ()
    """Those variables' own log prior at the ``PROBES``, less that at the first."""

    @property
    def names(self) -> list[str]:
        """Of the coordinates that have a population. One that stands for an element alone has that element's name."""
        return [ELEMENTWISE.sub("", label) for label, keep in zip(self.labels, self.is_shared, strict=True) if keep]

    def points(self, density: Density, z: Array) -> Array:
        """The density's own coordinates. Discrete ones are left at zero."""
        if not density.discrete:
            return self.centre + self.scale * z
        points = np.zeros((len(z), density.size))
        points[:, density.is_continuous] = self.centre + self.scale * z
        return points

    def probes(self, density: Density) -> Array:
        return self.points(density, np.outer(PROBES, 1 + np.sin(np.arange(len(self.labels))) / 4))


def continuous_labels(density: Density) -> tuple[str, ...]:
    return tuple(label for label, keep in zip(density.labels, density.is_continuous, strict=True) if keep)


def continuous_elements(density: Density) -> tuple[str, ...]:
    values = density.constrain(np.zeros((1, density.size))) if density.size else {}
    values = {name: x for name, x in values.items() if name not in density.discrete}
    return flatten(values, density.model)[0] if values else ()


def parameters_of(density: Density, chosen: Collection[str] | None) -> Parameters:
    """From one subject's model. A prior that a population cannot replace is refused by name."""
    continuous = [name for name in density.names if name not in density.discrete]
    shared = tuple(name for name in continuous if chosen is None or name in chosen)
    if (size := density.is_continuous.sum()) > MAX_PARAMETERS:
        raise ModelError(f"A subject has {size} parameters, and the limit is {MAX_PARAMETERS}. Use bm.peb.")
    require_replaceable(density, shared)
    centre, scale = np.zeros(density.size), np.ones(density.size)
    if len(shared) < len(continuous):  # their units only steer the first draws
        draws = scattered_points(density, 1024, np.random.default_rng(0))
        centre, scale = np.median(draws, axis=0), robust_spread(draws)
    for name in shared:
        centre[density.columns(name)], scale[density.columns(name)] = prior_units(density, name)
    keep, is_shared = density.is_continuous, np.isin(np.arange(density.size), density.columns(*shared))
    labels = continuous_labels(density)
    found = Parameters(
        labels=labels,
        elements=continuous_elements(density),
        centre=centre[keep],
        scale=scale[keep],
        shared=shared,
        is_shared=is_shared[keep],
    )
    return replace(found, log_priors=tuple(log_priors(density, found).tolist()))


def require_replaceable(density: Density, shared: tuple[str, ...]) -> None:
    refuse_hazards(density)
    for name in density.prior[len(density.names) :]:
        raise ModelError(f"The Potential {name!r} shapes the prior, which a population replaces. Reparameterise.")
    for name in shared:
        if parents := sorted(density.parents[name] - {name}):
            raise ModelError(
                f"The prior of {name!r} depends on {parents[0]!r}, and a population's would not. " + LEAVE_OUT
            )
        if name in angles(density):
            raise ModelError(f"{name!r} is an angle, which no normal population describes. Use a vector.")
    if len(shared) < len(density.names):
        for name in sorted({*suspects(density), *angles(density)} - set(shared)):
            raise ModelError(f"{name!r} keeps its own prior, whose mass may not be 1. Give it an ordinary one.")


def log_priors(density: Density, parameters: Parameters) -> Array:
    if not parameters.shared:
        return np.zeros(len(PROBES))
    total = density.only(parameters.shared).terms(parameters.probes(density)).log_prior
    return total - total[0]
