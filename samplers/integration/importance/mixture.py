"""The proposals of importance sampling: mixtures of heavy-tailed bells, fitted to weighted draws by EM."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.numerics.ascent import Heights, Summits, mound_at
from bayesmodels.samplers.numerics.gaussians import heavy_draws, heavy_log_density
from bayesmodels.samplers.numerics.ridges import Ridge
from bayesmodels.samplers.weights import largest_power, log_mean_exp, normalised, resample

HEAVIEST = 0.8  # tails like those of a t with 4 degrees of freedom. Over many coordinates that would waste most draws
MAX_FITTED = 3000  # draws
EM_STEPS = 10
PER_BELL, MAX_BELLS = 15, 12  # effective draws for each coordinate of each bell


class Sample(NamedTuple):
    x: Array
    weights: Array

    @classmethod
    def of(cls, x: Array, log_weights: Array, rng: np.random.Generator) -> "Sample":
        """Few enough draws to fit quickly, with weights that are flattened until they can bear a covariance."""
        log_weights = np.fmax(log_weights, -np.inf)
        rows, repeats = np.unique(
            resample(flattening(log_weights, x) * log_weights, MAX_FITTED, rng), return_counts=True
        )
        return cls(x[rows], repeats / MAX_FITTED)


def flattening(log_weights: Array, x: Array) -> float:
    """The largest power of the weights that leaves enough draws for a covariance."""
    return largest_power(log_weights, 12 + 6 * x.shape[1])


@dataclass(frozen=True)
class Bell:
    """Independent heavy-tailed variables, and then a linear map."""

    centre: Array
    cholesky: Array

    @classmethod
    def fit(cls, x: Array, weights: Array) -> "Bell":
        centre = weights @ x
        covariance = ((x - centre).T * weights) @ (x - centre)
        return cls(centre, np.linalg.cholesky(covariance + np.diag(1e-10 * covariance.diagonal() + 1e-300)))

    @classmethod
    def at_highest(cls, summits: Summits, heights: Heights) -> "Bell | None":
        """Laplace's approximation where the best climb ended, if that is a peak."""
        mound = mound_at(heights, summits.points[0], summits.covariances[0]) if len(summits.points) else None
        return None if mound is None else cls(mound.centre, mound.cholesky)

    @property
    def _heaviness(self) -> float:
        return HEAVIEST * min(1, (3 / len(self.centre)) ** 0.5)

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.inv(self.cholesky)

    def draw(self, cube: Array) -> Array:
        return (self.cholesky @ heavy_draws(special.ndtri(cube.T), self._heaviness)).T + self.centre

    def standardised(self, x: Array) -> Array:
        """Coordinates by points."""
        return self._inverse @ (x - self.centre).T

    def log_density(self, x: Array) -> Array:
        return heavy_log_density(self.standardised(x), self._heaviness).sum(0) - np.log(self.cholesky.diagonal()).sum()


@dataclass(frozen=True)
class Part:
    """Some bells, with their shares of all the draws. Given a ridge, they lie in the coordinates that straighten it."""

    bells: tuple[Bell, ...]
    shares: Array
    ridge: Ridge | None = None

    @classmethod
    def of(cls, bell: Bell, share: float = 1.0, ridge: Ridge | None = None) -> "Part":
        return cls((bell,), np.array([share]), ridge)

    def times(self, share: float) -> "Part":
        return replace(self, shares=share * self.shares)

    def draw(self, cube: Array, picks: Array) -> Array:
        x = np.empty(cube.shape, order="F")
        for k, bell in enumerate(self.bells):
            x[picks == k] = bell.draw(cube[picks == k])
        return self.ridge.forward(x) if self.ridge else x

    def log_densities(self, x: Array) -> list[Array]:
        x, log_volume = self.ridge.inverse(x) if self.ridge else (x, np.zeros(1))
        pairs = zip(self.bells, self.shares, strict=True)
        return [bell.log_density(x) + (np.log(share) - log_volume) for bell, share in pairs]


@dataclass(frozen=True)
class Mixture:
    """The parts, and a share for a broad distribution such as the prior, which keeps every weight bounded."""

    parts: tuple[Part, ...] = ()
    broad: float = 0.0

    @classmethod
    def of(cls, bell: Bell) -> "Mixture":
        return cls((Part.of(bell),))

    def draw(self, cube: Array) -> tuple[Array, Array]:
        """Points, and the rows that are left for the broad distribution. The cube's last column picks the bell."""
        edges = np.concatenate([part.shares for part in self.parts]).cumsum()
        if len(edges) == 1 and not self.broad:
            return self.parts[0].bells[0].draw(cube[:, :-1]), np.empty(0, int)
        x = np.empty((len(cube), cube.shape[1] - 1), order="F")
        picks = np.searchsorted(edges if self.broad else edges[:-1], cube[:, -1])
        for part in self.parts:
            rows = np.flatnonzero((picks >= 0) & (picks < len(part.bells)))
            x[rows] = part.draw(cube[rows, :-1], picks[rows])
            picks -= len(part.bells)
        return x, np.flatnonzero(picks == 0)

    def log_density(self, x: Array, log_broad: Array | float = -np.inf) -> Array:
        terms = [term for part in self.parts for term in part.log_densities(x)]
        if self.broad:
            terms.append(np.broadcast_to(log_broad + np.log(self.broad), len(x)))
        return terms[0] if len(terms) == 1 else log_mean_exp(np.fmax(terms, -np.inf), axis=0) + np.log(len(terms))


def fit_bells(sample: Sample, rng: np.random.Generator, ridge: Ridge | None = None, most: int = MAX_BELLS) -> Part:
    """As many bells as the draws can bear. Each covariance is shrunk to their average, since some rest on few."""
    x, weights = ridge.inverse(sample.x)[0] if ridge else sample.x, sample.weights
    whole, size, effective = Bell.fit(x, weights), x.shape[1], 1 / (weights @ weights)
    if (count := int(min(effective / (PER_BELL * size), most))) < 2:
        return Part.of(whole, ridge=ridge)
    z = whole.standardised(x)
    responsibilities = _nearest_seed(z.T, weights, count, rng)
    for _ in range(EM_STEPS):
        own = responsibilities * weights
        own = own[own.sum(1) > 1 / MAX_FITTED]
        shares = own.sum(1)
        centres = own @ z.T / shares[:, None]
        offsets = z - centres[..., None]
        scatters = (offsets * own[:, None]) @ offsets.mT
        counts = (shares**2 / (own * own).sum(1))[:, None, None]  # of effective draws
        covariances = (counts * scatters / shares[:, None, None] + (size + 2) * scatters.sum(0)) / (counts + size + 2)
        # A few far draws stand for a whole tail. A narrow bell on them would only hide it.
        covariances += centres[:, :, None] * centres[:, None] / (1 + counts) ** 2
        choleskys = np.linalg.cholesky(covariances + 1e-10 * np.eye(size))
        distances = ((np.linalg.inv(choleskys) @ offsets) ** 2).sum(1)
        log_volumes = np.log(choleskys.diagonal(0, 1, 2)).sum(1)
        responsibilities = normalised(((np.log(shares) - log_volumes)[:, None] - distances / 2).T).T
    pairs = zip(centres, choleskys, strict=True)
    bells = tuple(Bell(whole.centre + whole.cholesky @ centre, whole.cholesky @ cholesky) for centre, cholesky in pairs)
    return Part(bells, shares / shares.sum(), ridge)


def _nearest_seed(z: Array, weights: Array, count: int, rng: np.random.Generator) -> Array:
    """A first sorting of the draws. Each seed is drawn far from those before it, as in k-means++."""
    distances = [(z**2).sum(1)]
    for _ in range(count - 1):
        chances = weights * np.min(distances, axis=0) ** 2
        distances.append(((z - z[rng.choice(len(z), p=chances / chances.sum())]) ** 2).sum(1))
    return np.argmin(distances, axis=0) == np.arange(count)[:, None]
