"""Whether a saved fit is of the same model."""

from typing import Any

import numpy as np

from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.description import digest
from bayesmodels.samplers.engine.structure import structure_of
from bayesmodels.samplers.starts import scattered_points


def fingerprint(density: Density) -> str:
    """The same, in any process, only for models that are known to have one density."""
    blueprint = density.blueprint
    if blueprint.key:
        return digest([blueprint.key, density.prior, *density.numbers])
    structure = structure_of(blueprint.values, [*blueprint.terms.values(), *blueprint.at_values(blueprint.free)])
    parts: list[Any] = [structure.fingerprint, blueprint.names, density.prior]
    if structure.opaque:  # the user's code may read a file, which shows only in what it returns
        parts += density.terms(scattered_points(density, 8, np.random.default_rng(0)))
    return digest(parts)
