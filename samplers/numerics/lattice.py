"""Randomly shifted lattices, for integrals in a few dimensions (Sloan and Joe, 1994).

Under a heavy-tailed proposal, an importance weight fades at every face of the cube, and so is smooth and periodic.
A lattice integrates such a function as the trapezoidal rule does, far more exactly than Sobol points.
"""

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.numerics.sobol import BITS, REPLICATES, Sobol

# Each was chosen in turn, from random odd numbers, to keep the error criterion P2 low from 2^3 to 2^13 points.
GENERATORS = np.array([1, 28251, 39985, 44001])


class Lattice(Sobol):
    def take(self, count: int) -> Array:
        numbers = np.arange(self.used, self.used + count)
        self.used += count
        mirrored = sum((numbers >> bit & 1) << (BITS - 1 - bit) for bit in range(self.used.bit_length()))
        digits = (GENERATORS[: self.size, None, None] * mirrored + self._shifts) % (1 << BITS)
        return ((digits + 0.5) / (1 << BITS)).reshape(self.size, -1).T


def even_points(size: int, rng: np.random.Generator, copies: int = REPLICATES) -> Sobol:
    """The better of the two kinds for so many dimensions."""
    return (Lattice if size <= len(GENERATORS) else Sobol)(size, rng, copies)
