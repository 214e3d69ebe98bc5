"""Which values each discrete variable can take, and which terms of the density it touches.

Both are found by evaluating the density, so they do not depend on how the model is spelt.
"""

import numpy as np
from scipy import sparse

from bayesmodels.samplers.density import Density
from bayesmodels.samplers.results import Array

WIDEST_SUPPORT = 2**14


def support(density: Density, name: str, starts: Array) -> Array | None:
    """The whole numbers from the least to the greatest that a variable can take, or None if there is no end to them."""
    columns, ends = density.slices[name], []

    def is_possible(value: int) -> bool:
        points = starts.copy()
        points[:, columns] = value
        return bool(np.isfinite(density.factors(points, (name,))[name]).any())

    for value, direction in ((int(starts[:, columns].min()), -1), (int(starts[:, columns].max()), 1)):
        if is_possible(value + direction * WIDEST_SUPPORT):
            return None
        # A support can have gaps, where a category has probability zero.
        last = probe = value
        while abs(probe - last) < 16:
            probe += direction
            last = probe if is_possible(probe) else last
        ends.append(last)
    return np.arange(ends[0], ends[1] + 1)


def flat_factors(density: Density, points: Array) -> Array:
    """Every element of every term, one row per point. Where it is undefined it is ``-inf``."""
    flat = np.hstack([term.reshape(len(points), -1) for term in density.factors(points).values()])
    return np.where(flat < np.inf, flat, -np.inf)


def scopes(density: Density, supports: dict[int, Array], starts: Array, rng: np.random.Generator) -> sparse.csr_array:
    """Whether each element of ``flat_factors`` (rows) was seen to change with each coordinate in ``supports``."""
    coordinates, blocks = list(supports), []
    for first in range(0, len(coordinates), 256):
        block = coordinates[first : first + 256]
        changed = np.zeros((), bool)
        for start in starts:
            before = flat_factors(density, start[None])
            for choose in (np.min, np.max, rng.choice):
                points = np.tile(start, (len(block), 1))
                points[np.arange(len(block)), block] = [choose(supports[i]) for i in block]
                changed = changed | ~np.isclose(flat_factors(density, points), before, rtol=1e-12, atol=1e-12)
        blocks.append(sparse.csr_array(changed.T))
    return sparse.hstack(blocks, format="csr")
