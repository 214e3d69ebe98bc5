"""Randomised Sobol points, whose independent copies give an estimate its error."""

from functools import lru_cache

import numpy as np
from scipy.stats import qmc

from bayesmodels.samplers.base import Array, ModelError

REPLICATES = 16  # independent copies of a quasi-random estimate, whose spread is its error
BITS = 30


class Sobol:
    """``REPLICATES`` randomised copies of a Sobol sequence, which fills the unit cube more evenly than chance."""

    def __init__(self, size: int, rng: np.random.Generator, copies: int = REPLICATES):
        if size > qmc.Sobol.MAXDIM:
            raise ModelError(
                f"This method serves up to {qmc.Sobol.MAXDIM} parameters, and the model has {size}. Use 'nuts'."
            )
        self.size, self.used = size, 0
        self._shifts = rng.integers(1 << BITS, size=(size, copies, 1), dtype=np.int32)

    def take(self, count: int) -> Array:
        """The next ``count`` points of every copy, copy by copy. None lies on the cube's surface."""
        digits = _digits(self.size, self.used, count)[:, None] ^ self._shifts
        self.used += count
        return ((digits + 0.5) / (1 << BITS)).reshape(self.size, -1).T


def power_of_two(limit: float) -> int:
    """The largest up to ``limit``, or zero. Sobol points are evenly spread only in such numbers."""
    return 2 ** int(np.log2(limit)) if limit >= 1 else 0


def shifted_copies(dimensions: Array, copies: int, count: int, rng: np.random.Generator) -> Array:
    """The first points along some dimensions of the sequence, by dimension, copy and point. All are shifted afresh."""
    shifts = rng.integers(1 << BITS, size=(len(dimensions), copies, 1), dtype=np.int32)
    return ((_digits(int(dimensions.max()) + 1, 0, count)[dimensions, None] ^ shifts) + 0.5) / (1 << BITS)


@lru_cache(16)
def _engine(size: int) -> qmc.Sobol:
    return qmc.Sobol(size, bits=BITS, rng=0)


@lru_cache(64)
def _digits(size: int, start: int, count: int) -> Array:
    engine = _engine(size)
    if engine.num_generated != start:
        engine.reset()
        engine.fast_forward(start) if start else None
    return np.ascontiguousarray((engine.random(count) * (1 << BITS)).T, np.int32)
