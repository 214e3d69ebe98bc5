"""Find each variable's conjugate family, from the density alone.

A variable is conjugate when, given all the others, the log joint is linear in some family's sufficient
statistics. Each family is tried in turn: its parameters are read off a few gradients, and the result
must then reproduce the log joint to rounding error, near the peak and far into the tails. So spelling
does not matter, and a model that is only nearly conjugate is refused.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Protocol

import numpy as np

from bayesmodels.samplers.base import Array, ModelError, TermsAndGradient
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.exponential_families import Continuous, Dirichlet, Gamma, Normal, Reader
from bayesmodels.samplers.starts import near_initial_point, scattered_points, where_positive

ROUNDING = 1e-9
TINY = np.log(np.finfo(float).tiny)
MAX_JOINT = 3000  # elements of a multivariate normal
LOGIT = np.array([[1.0, 0.0]])


class Joint(Protocol):
    def log_joint(self, points: Array) -> Array: ...

    def gradient(self, points: Array) -> TermsAndGradient: ...


@dataclass(frozen=True, eq=False)
class Block[Family: Continuous]:
    """Coordinates that are updated together, and how to read their family's parameters."""

    name: str
    columns: Array
    read: Reader[Family]

    def placed(self, points: Array, probes: Array) -> Array:
        """Each probe in each of the points, as one batch."""
        batch = np.tile(points, (len(probes), 1, 1))
        batch[..., self.columns] = probes
        return batch.reshape(-1, points.shape[1])

    def given(self, joint: Joint, points: Array) -> Family:
        """The distribution of these coordinates given the others, for each point."""

        def gradients(probes: Array) -> Array:
            return joint.gradient(self.placed(points, probes)).gradient[:, self.columns].reshape(probes.shape)

        return self.read(gradients, points[:, self.columns])

    def holds(self, joint: Joint, points: Array, rng: np.random.Generator) -> bool:
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            found = self.given(joint, points)
            if not np.isfinite(found.log_density(points[:, self.columns])).all():
                return False
            if isinstance(found, Normal):  # read again at the peak, where rounding matters least
                found = self.given(joint, self.placed(points, found.mean[None]))
            draws = np.array([found.draw(len(points), rng) for _ in range(16)])
            probes = far_and_near(draws, is_normal := isinstance(found, Normal))
            log_joint = joint.log_joint(self.placed(points, probes)).reshape(len(probes), -1)
            return matches(log_joint, found.log_density, probes, is_normal)
        return False


def far_and_near(draws: Array, is_normal: Array | bool) -> Array:
    """Draws, and the same flung up to 1000 times as far. On a log or logit scale, a double reaches only so far."""
    centre = np.median(draws, axis=0)
    flung = (draws - centre) * np.geomspace(2, 1000, len(draws)).reshape(-1, *[1] * centre.ndim)
    reach = np.where(is_normal, np.inf, 8)
    return np.clip(centre, -10 * reach, 10 * reach) + np.clip(np.concatenate([draws - centre, flung]), -reach, reach)


def matches(log_joint: Array, log_density: Callable[[Array], Array], probes: Array, is_normal: Array | bool) -> bool:
    """Whether two log densities differ by a constant along the first axis of the probes, but for rounding."""
    with np.errstate(all="ignore"):
        claimed = log_density(probes)
        # A mean of many digits, such as a date, is known only to its last few bits.
        grain = np.abs(log_density(probes * (1 + 1e-15 * is_normal)) - claimed)
        slack = ROUNDING * (50 + np.abs(log_joint)) + grain
        gaps = log_joint - claimed
        # Some of PyMC's tails, such as a censored Exponential's, underflow where a double could not hold them.
        underflows = np.isneginf(log_joint).any(0) & ~np.all(is_normal)
        is_lost = underflows & (np.maximum(log_joint - log_joint[0], claimed - claimed[0]) < TINY)
        return bool(((np.abs(gaps - gaps[0]) < slack + slack[0]) | is_lost).all())


def conjugate_blocks(density: Density, method: str, rng: np.random.Generator) -> list[Block]:
    """A block for each continuous variable, or a ``ModelError`` naming the first that has no family."""
    points = near_initial_point(density, 3, rng)
    if density.discrete:
        points[1:, ~density.is_continuous] = scattered_points(density, 2, rng)[:, ~density.is_continuous]
        points = where_positive(density, points)
    blocks = []
    for name in density.names:
        if name not in density.discrete:
            columns = density.columns(name)
            candidates = (Block(name, columns, read) for read in _readers(density.shapes[name]))
            if (block := next((each for each in candidates if each.holds(density, points, rng)), None)) is None:
                raise _not_conjugate(density, name, method)
            blocks.append(block)
    return blocks


def confirm(density: Density, blocks: Sequence[Block], points: Array, method: str, rng: np.random.Generator) -> None:
    """Test again where the posterior turned out to be."""
    for block in blocks:
        if not block.holds(density, points, rng):
            raise _not_conjugate(density, block.name, method)


def normal_readers(size: int) -> list[Reader[Normal]]:
    return [partial(Normal.read, joint=joint) for joint in (False, True) if not joint or 1 < size <= MAX_JOINT]


def _readers(shape: tuple[int, ...]) -> list[Reader]:
    independent, *joint = normal_readers(prod(shape))
    gammas = [partial(Gamma.read, power=power) for power in (1, -1, -2, 2)]
    readers: list[Reader] = [independent, *gammas, partial(Dirichlet.read, link=LOGIT)]
    if shape and shape[-1] <= MAX_JOINT:  # PyMC's simplex has logits that sum to zero
        readers.append(partial(Dirichlet.read, link=np.hstack([np.eye(shape[-1]), -np.ones((shape[-1], 1))])))
    return readers + joint


def _not_conjugate(density: Density, name: str, method: str) -> ModelError:
    others = "'smc'" if density.discrete else "'nuts', 'laplace' or 'mean_field'"
    return ModelError(
        f"{method} needs conjugate variables, but given the others {name!r} is not a proper Normal, Gamma, "
        f"inverse Gamma, Beta or Dirichlet. Use {others}."
    )
