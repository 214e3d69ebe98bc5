"""Follow a curved ridge or a funnel, by Laplace's approximation in one slice after another (Tierney and Kadane, 1986).

Draws seldom find the far end of a thin ridge, so nothing fitted to them does. But with one coordinate held, the
*parent*, the rest are often close to Gaussian, and their peak can be tracked as the parent moves.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import interpolate, special

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.numerics.ascent import Heights, Mound, mound_at

PROBES = 16  # points for each coordinate, which show how Gaussian the rest are when it is held
FADED = 9  # nats below the heaviest slice
MAX_SLICES = 24  # on each side
STRAY = 2  # standard deviations by which a slice's peak should differ from where the last two pointed
CLOSER, MUCH_CLOSER = 0.95, 0.6  # the share of the departure from a Gaussian that may remain
FAR = 1e6  # a normal score that no draw reaches
STEEPEST = 3  # nats from one slice to the next
NECK = 5  # the log of a ratio of widths
CELLS = 512


@dataclass(frozen=True)
class Ridge:
    """A change of variables that carries a standard normal onto the slices. Past the last, it goes straight on."""

    parent: int
    places: Array
    slices: tuple[Mound, ...]

    @cached_property
    def _cells(self) -> tuple[Array, Array]:
        """The edges of small cells along the parent, and the normal score of each."""
        edges = np.interp(np.linspace(0, len(self.places) - 1, CELLS + 1), np.arange(len(self.places)), self.places)
        log_masses = interpolate.pchip_interpolate(self.places, [each.log_mass for each in self.slices], edges)
        masses = np.gradient(edges) * np.exp(np.maximum(log_masses - log_masses.max(), -20))
        scores = special.ndtri((masses.cumsum() - masses / 2) / masses.sum())
        far = FAR * np.array([-1, 1])
        ends = edges[[0, -1]] + far * np.ptp(edges) / np.ptp(scores)
        return np.insert(edges, [0, len(edges)], ends), np.insert(scores, [0, len(scores)], far)

    @property
    def has_open_neck(self) -> bool:
        """Whether an outermost slice is far narrower than the widest, and still about as heavy as any."""
        masses = np.array([each.log_mass for each in self.slices])
        volumes = masses - [each.log_height for each in self.slices]
        is_open = (masses > masses.max() - STEEPEST) & (volumes < volumes.max() - NECK * len(self.slices[0].centre))
        return bool(is_open[0] or is_open[-1])

    @cached_property
    def _splines(self) -> tuple[interpolate.PPoly, interpolate.PPoly]:
        centres = interpolate.CubicSpline(self.places, [each.centre for each in self.slices])
        return centres, interpolate.PchipInterpolator(self.places, [each.cholesky for each in self.slices])

    def _shape(self, parent: Array) -> tuple[Array, Array]:
        parent = np.clip(parent, self.places[0], self.places[-1])
        centres, choleskys = self._splines
        return centres(parent), choleskys(parent)

    def forward(self, z: Array) -> Array:
        edges, scores = self._cells
        parent = np.interp(z[:, 0], scores, edges)
        centres, choleskys = self._shape(parent)
        return np.insert(centres + np.einsum("nij,nj->ni", choleskys, z[:, 1:]), self.parent, parent, axis=1)

    def inverse(self, x: Array) -> tuple[Array, Array]:
        """The straightened points, and the log of the Jacobian determinant of ``forward``."""
        edges, scores = self._cells
        parent = x[:, self.parent]
        centres, choleskys = self._shape(parent)
        z = np.delete(x, self.parent, axis=1) - centres
        for i in range(z.shape[1]):
            z[:, i] = (z[:, i] - np.einsum("nj,nj->n", choleskys[:, i, :i], z[:, :i])) / choleskys[:, i, i]
        slopes = (np.diff(edges) / np.diff(scores))[np.searchsorted(edges[1:-1], parent)]
        log_volume = np.log(slopes) + np.log(choleskys.diagonal(0, 1, 2)).sum(1)
        return np.column_stack([np.interp(parent, edges, scores), z]), log_volume


def likely_parents(
    heights: Heights, centre: Array, covariance: Array, rng: np.random.Generator, is_strict: bool
) -> Array:
    """Coordinates that, when held, leave the rest closer to Gaussian. The best comes first.

    A straight line runs off a curved ridge on both sides, which shows as a fourth difference of the log density.
    """
    offsets = 2 * rng.standard_normal((PROBES, len(centre))) @ np.linalg.cholesky(covariance).T
    held = offsets - offsets.T[..., None] * (covariance / covariance.diagonal()).T[:, None]
    steps = np.array([1, -1, 0.5, -0.5])[:, None, None, None] * np.vstack([held, offsets[None]])
    values = heights((centre + steps).reshape(-1, len(centre))).reshape(steps.shape[:3]) - heights(centre[None])
    departures = np.log1p(np.fmin(np.abs(values[:2].sum(0) - 4 * values[2:].sum(0)), 1e3)).mean(1)
    order = np.argsort(departures[:-1])
    return order[departures[order] < (MUCH_CLOSER if is_strict else CLOSER) * departures[-1]]


def calls_to_follow(size: int) -> int:
    """What one ridge usually takes."""
    return 15 * (size**2 + 4) + 4 * PROBES * size


def follow(heights: Heights, centre: Array, covariance: Array, parent: int) -> Ridge | None:
    """Walk both ways from the centre until the slices fade, or have no peak."""
    others = np.arange(len(centre)) != parent
    slope = covariance[others, parent] / covariance[parent, parent]

    def slice_at(place: float, guess: Array, covariance: Array) -> Mound | None:
        return mound_at(lambda x: heights(np.insert(x, parent, place, axis=1)), guess, covariance)

    given = covariance[np.ix_(others, others)] - np.outer(slope, covariance[others, parent])
    if (first := slice_at(centre[parent], centre[others], given)) is None:
        return None
    slices = {centre[parent]: first}
    for sign in (1, -1):
        place, last, heading, step = centre[parent], first, slope, sign * covariance[parent, parent] ** 0.5 / 1.5
        failures = 0
        for _ in range(MAX_SLICES):
            guess = last.centre + step * heading
            if (found := slice_at(place + step, guess, last.cholesky @ last.cholesky.T)) is None:
                step, failures = step / 3, failures + 1
                if failures > 2:
                    break
                continue
            place += step
            change = abs(found.log_mass - last.log_mass)
            slices[place], heading, last = found, (found.centre - last.centre) / step, found
            if found.log_mass < max(each.log_mass for each in slices.values()) - FADED:
                break
            step *= np.clip(
                min(np.sqrt(STRAY / (found.distance(guess[None])[0] ** 0.5 + 1e-9)), STEEPEST / (change + 1e-9)),
                0.7,
                1.6,
            )
    places = sorted(slices)
    return Ridge(parent, np.array(places), tuple(slices[place] for place in places)) if len(places) > 3 else None
