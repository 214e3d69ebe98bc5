"""Invertible maps that are fitted to draws, to carry a standard normal onto a posterior.

``forward`` goes from the normal's side to the model's. It returns the points, the log of the
Jacobian determinant, and a function that carries the gradient of a log density back again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

import numpy as np
from scipy import special

from bayesmodels.samplers.base import Array

type Pullback = Callable[[Array], Array]


class Layer(Protocol):
    @property
    def work(self) -> float: ...

    def forward(self, z: Array) -> tuple[Array, Array | float, Pullback]: ...

    def inverse(self, x: Array) -> tuple[Array, Array | float]: ...


@dataclass(frozen=True)
class Linear:
    """``x = centre + scale * (mix @ z)``."""

    centre: Array
    scale: Array
    mix: Array | None = None
    unmix: Array | None = None
    log_mix: float = 0.0

    @property
    def work(self) -> float:
        return len(self.scale) * (6 + (0 if self.mix is None else len(self.scale) / 14))

    def stretch(self, z: Array) -> Array:
        return self.scale * (z if self.mix is None else (self.mix @ z.T).T)

    def pull(self, gradient: Array) -> Array:
        return self.scale * gradient if self.mix is None else (self.mix.T @ (self.scale * gradient).T).T

    def forward(self, z: Array) -> tuple[Array, float, Pullback]:
        return self.centre + self.stretch(z), np.log(self.scale).sum() + self.log_mix, self.pull

    def inverse(self, x: Array) -> tuple[Array, float]:
        z = (x - self.centre) / self.scale
        return z if self.unmix is None else (self.unmix @ z.T).T, np.log(self.scale).sum() + self.log_mix


def fit_scales(x: Array, gradient: Array) -> Linear:
    """Each coordinate's width: the geometric mean of what the draws and what the gradients say."""
    centre = np.median(x, axis=0)
    spread, slope = (np.quantile(np.abs(values), 0.8, axis=0) / 1.28 for values in (x - centre, gradient))
    spread = np.maximum(spread, 1e-12 * np.abs(centre) + 1e-100)
    return Linear(centre, np.sqrt(spread / np.maximum(slope, 0.5 / spread)))  # between walls there may be no slope


def fit_linear(x: Array, gradient: Array, use_gradient: bool = True, widest: float = np.inf) -> Linear:
    """The covariance Σ that solves Σ Cov(gradient) Σ = Cov(x).

    For a Gaussian this is exact however few the draws, since their errors cancel. The symmetric
    square root is taken, so that each z stays close to its own x.
    """
    scales = fit_scales(x, gradient)
    count, size = x.shape
    if count < 1.5 * size:
        return scales
    x, gradient = (np.clip(np.nan_to_num(each), -1e50, 1e50) for each in (scales.inverse(x)[0], scales.pull(gradient)))
    length = (x**2).sum(1) + (gradient**2).sum(1)
    weights = np.minimum(1, 10 * np.median(length) / (length + 1e-300))  # so that one far draw cannot decide the fit
    weights /= weights.sum()
    mean, slope = weights @ x, weights @ gradient
    x, gradient = np.sqrt(weights[:, None]) * (x - mean), np.sqrt(weights[:, None]) * (gradient - slope)
    covariance = x.T @ x + 1e-12 * np.eye(size)
    if use_gradient:
        values, vectors = np.linalg.eigh(covariance)
        root = vectors * np.sqrt(np.maximum(values, 1e-12))
        whitened = gradient @ root
        values, vectors = np.linalg.eigh(whitened.T @ whitened)
        lowest = 0.5 * (1 - np.sqrt(size / count)) ** 4  # what chance allows; a lower one comes from a wall
        values = np.maximum(values, lowest)
        # Across separate modes the draws' spread means nothing, and the gradients alone give the width.
        root = root @ vectors * np.minimum(values**-0.25, widest * values**-0.5)
        covariance = root @ root.T
        shift = covariance @ slope
        mean = mean + shift * min(1, (size + 9) / count * 4 / (slope @ shift + 1e-300)) ** 0.5
    values, vectors = np.linalg.eigh(covariance)
    values = np.sqrt(np.maximum(values, 1e-14 * values.max()))
    mix, unmix = (vectors * values) @ vectors.T, (vectors / values) @ vectors.T
    return Linear(scales.centre + scales.scale * mean, scales.scale, mix, unmix, np.log(values).sum())


def principal_axes(linear: Linear, is_local: Array) -> Linear:
    """The same Gaussian, with the local coordinates turned to its principal axes.

    In a time series or a spatial field, these are what the hyperparameters stretch one by one.
    """
    if linear.mix is None or linear.unmix is None or not is_local.any():
        return linear
    block, turn = np.ix_(is_local, is_local), np.eye(len(is_local))
    turn[block] = np.linalg.eigh(linear.mix[block])[1]
    return replace(linear, mix=linear.mix @ turn, unmix=turn.T @ linear.unmix)


STEP = 0.125  # between knots, on the normal's scale
KNOTS = np.arange(-7, 7 + STEP, STEP)
CORRELATED = 2.0  # MCMC draws that are worth one independent draw


@dataclass(frozen=True)
class Margins:
    """A rising, piecewise linear map of each of ``columns``. It gives skew, heavy tails and two humps."""

    columns: Array
    knot_values: Array
    """At each knot."""
    log_slopes: Array
    """Between each knot and the next."""

    @property
    def work(self) -> float:
        return 50 * len(self.columns)

    def _cells(self, pieces: Array) -> Array:
        return pieces + len(KNOTS) * np.arange(len(self.columns))

    def forward(self, z: Array) -> tuple[Array, Array, Pullback]:
        own = z[:, self.columns]
        pieces = np.fmin(np.fmax((own - KNOTS[0]) / STEP, 0), len(KNOTS) - 2).astype(int)
        cells = self._cells(pieces)
        log_slopes = self.log_slopes.take(cells)
        slopes, x = np.exp(log_slopes), z.copy(order="K")
        x[:, self.columns] = self.knot_values.take(cells) + slopes * (own - KNOTS[0] - STEP * pieces)

        def pull(gradient: Array) -> Array:
            # The log slope is a staircase. A sampler is steered by the ramp that runs through it.
            ramp = np.gradient(self.log_slopes, STEP, axis=1).take(cells)
            gradient = gradient.copy(order="K")
            gradient[:, self.columns] = gradient[:, self.columns] * slopes + ramp
            return gradient

        return x, log_slopes.sum(1), pull

    def inverse(self, x: Array) -> tuple[Array, Array]:
        own = x[:, self.columns]
        pieces = np.empty(own.shape, int)
        for i, knot_values in enumerate(self.knot_values):
            pieces[:, i] = np.searchsorted(knot_values[1:-1], own[:, i])
        cells = self._cells(pieces)
        log_slopes, z = self.log_slopes.take(cells), x.copy(order="K")
        z[:, self.columns] = KNOTS[0] + STEP * pieces + (own - self.knot_values.take(cells)) * np.exp(-log_slopes)
        return z, log_slopes.sum(1)


def fit_margins(x: Array) -> Margins:
    """The spacing of a coordinate's quantiles is the map's slope. Smooth it as far as the noise calls for."""
    count = len(x)
    reach = int(np.clip(-special.ndtri(min(10 / count, 0.2)) / STEP, 4, 32))
    middle = len(KNOTS) // 2
    knots = KNOTS[middle - reach : middle + reach + 1]
    ranks = np.round(special.ndtr(knots) * (count - 1)).astype(int)
    quantiles = np.sort(x.T, axis=1)[:, ranks]
    counts = np.maximum(np.diff(ranks), 1)
    spacings = np.diff(quantiles, axis=1)
    spacings = np.maximum(spacings, 0.02 * np.median(spacings, axis=1, keepdims=True) + 1e-12)
    expected = np.maximum(np.diff(special.ndtri((ranks + 0.5) / count)), STEP / 4)
    observed = np.log(spacings / expected) + np.log(counts) - special.digamma(counts)

    # Mallows' Cp chooses each coordinate's smoother. The first, which is zero, leaves it alone.
    smoothers = _smoothers(tuple(counts))
    fits = observed @ smoothers.transpose(0, 2, 1)
    cost = (fits - observed) ** 2 @ counts + 2 * CORRELATED * np.trace(smoothers, axis1=1, axis2=2)[:, None]
    share = np.r_[counts, counts[-1]] / (count + counts[-1])
    cost[0] += count * ((quantiles - knots) @ share) ** 2 - 4 * CORRELATED
    choice = cost.argmin(0)
    columns = np.flatnonzero(choice)
    inner, quantiles = fits[choice[columns], columns], quantiles[columns]

    # Beyond the draws, a tail that was growing heavier goes on doing so.
    span, beyond = min(reach, 8), np.arange(1, middle - reach + 2)
    low, high = (
        end.mean(1, keepdims=True) + np.clip((end - within).mean(1, keepdims=True) / span, 0, STEP) * (beyond + 1)
        for end, within in (
            (inner[:, :3], inner[:, span : span + 3]),
            (inner[:, -3:], inner[:, -3 - span : -span]),
        )
    )
    log_slopes = np.hstack([low[:, -2::-1], inner, high])
    knot_values = STEP * (np.exp(log_slopes).cumsum(1) - np.exp(log_slopes))
    fitted = slice(middle - reach, middle + reach + 1)
    weights = share * np.exp(-2 * log_slopes[:, fitted])
    knot_values += ((quantiles - knot_values[:, fitted]) * weights).sum(1, keepdims=True) / weights.sum(
        1, keepdims=True
    )
    return Margins(columns, knot_values, log_slopes)


def heavy_tails(columns: Array) -> Margins:
    """Fling about one draw in twenty far out along one of these columns, to where the chains may never have been."""
    onset = -special.ndtri(0.025 / len(columns))
    log_slopes = 1.5 * np.maximum(np.abs(KNOTS + STEP / 2) - onset, 0)
    knot_values = STEP * (np.exp(log_slopes).cumsum() - np.exp(log_slopes))
    return Margins(
        columns, *(np.tile(x, (len(columns), 1)) for x in (knot_values - knot_values[len(KNOTS) // 2], log_slopes))
    )


@lru_cache(64)
def _smoothers(counts: tuple[int, ...]) -> Array:
    """Linear smoothers of the log slopes, from none at all, through a constant and a line, to the rough data."""
    weights, size = np.diag(np.array(counts, float)), len(counts)
    bends = np.diff(np.eye(size), 2, axis=0)
    stiffness = sum(counts) * 10.0 ** np.array([5, 1, 0, -1, -2, -3, -4])
    splines = [np.linalg.solve(weights + each * bends.T @ bends, weights) for each in stiffness]
    return np.array([np.zeros((size, size)), np.tile(counts, (size, 1)) / sum(counts), *splines, np.eye(size)])
