"""A layer in which the location and scale of some coordinates depend on a few others.

This is what straightens a funnel or a curved ridge:

    x_child = line(parents) + exp(s(parents)) * (m(parents) + z_child)

The curved part of the location, m, is in units of the scale, so its errors shrink as a funnel narrows.
With r the standardised residual and g its gradient, a standard normal has r + g = 0 and r² = g² at
every single draw. Departures from these two identities reveal which coordinates are parents, and
regressing them away fits m and s with far less noise than the draws alone would give.
"""

from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np
from scipy import sparse, special

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.flows.layers import Pullback

MAX_PARENTS = 3
SIGNIFICANT = 45  # draws times explained variance; chance gives about 5
QUANTILES = [0.02, 0.2, 0.5, 0.8, 0.98]
SINGLES, CROSSES = len(QUANTILES) + 1, len(QUANTILES) - 2
MAX_LOG_SCALE = 40


@dataclass(frozen=True)
class Basis:
    """Smooth features that end as straight lines: hinges in each parent, and one parent times a step in another."""

    knots: Array
    widths: Array
    pairs: Array

    def __call__(self, parents: Array) -> tuple[Array, Pullback]:
        """Features by points, from parents by points, and the chain rule back."""
        offsets = (parents[:, None] - self.knots[..., None]) / self.widths[..., None]
        hinges = np.abs(offsets) + np.log1p(np.exp(-2 * np.abs(offsets)))  # log 2 cosh, whose slope is tanh
        steps, (first, second) = np.tanh(offsets), self.pairs.T
        singles = np.concatenate([parents[:, None], hinges], axis=1)
        crosses = parents[first, None] * steps[second, 1:-1]
        count = parents.shape[1]

        def pull(weights: Array) -> Array:
            of_singles = weights[1 : 1 + singles.size // count].reshape(singles.shape)
            of_crosses = weights[1 + singles.size // count :].reshape(crosses.shape)
            slopes = of_singles[:, 0] + (of_singles[:, 1:] * steps / self.widths[..., None]).sum(1)
            bends = (1 - steps[second, 1:-1] ** 2) / self.widths[second, 1:-1, None]
            spread = np.arange(len(parents))[:, None]
            slopes += (spread == first) @ (of_crosses * steps[second, 1:-1]).sum(1)
            return slopes + (spread == second) @ (parents[first] * (of_crosses * bends).sum(1))

        return np.vstack([np.ones(count), singles.reshape(-1, count), crosses.reshape(-1, count)]), pull


@dataclass(frozen=True)
class Coupling:
    parents: Array
    children: Array
    basis: Basis
    weights: Any
    """From the features to three blocks of rows: each child's line, its m and its s."""

    @property
    def work(self) -> float:
        return 25 * (len(self.children) + self.weights.shape[1]) + self.weights.size / 4

    def _shape(self, points: Array) -> tuple[Array, Array, Array, Pullback]:
        features, pull = self.basis(points.T[self.parents])
        line, shift, log_scale = np.split(self.weights @ features, 3)
        return line.T, shift.T, np.clip(log_scale.T, -MAX_LOG_SCALE, MAX_LOG_SCALE), pull

    def forward(self, z: Array) -> tuple[Array, Array, Pullback]:
        line, shift, log_scale, pull_features = self._shape(z)
        scale, x = np.exp(log_scale), z.copy(order="K")
        offset = scale * (shift + z[:, self.children])
        x[:, self.children] = line + offset

        def pull(gradient: Array) -> Array:
            own, gradient = gradient[:, self.children], gradient.copy(order="K")
            gradient[:, self.children] = scaled = own * scale
            gradient[:, self.parents] += pull_features(
                self.weights.T @ np.vstack([own.T, scaled.T, (own * offset + 1).T])
            ).T
            return gradient

        return x, log_scale.sum(1), pull

    def inverse(self, x: Array) -> tuple[Array, Array]:
        line, shift, log_scale, _ = self._shape(x)
        z = x.copy(order="K")
        z[:, self.children] = (x[:, self.children] - line) * np.exp(-log_scale) - shift
        return z, log_scale.sum(1)


def fit_coupling(x: Array, gradient: Array, is_global: Array) -> Coupling | None:
    """Give each coordinate up to three parents, one at a time. ``x`` must be roughly standardised."""
    knots = np.quantile(x, QUANTILES, axis=0).T
    widths = np.maximum(np.gradient(knots, axis=1), 1e-6)
    families: dict[int, tuple[int, ...]] = {}
    fitted: dict[int, Array] = {}
    residual, slope, secured = x.copy(), gradient.copy(), np.zeros(x.shape[1])
    rows = slice(None, None, -(-len(x) * x.shape[1] ** 2 // (4 * 10**9)))
    scores = _normal_scores(x[rows])
    for _ in range(MAX_PARENTS):
        new = _elect(_gains(residual[rows], slope[rows], scores, is_global), families, secured)
        changed: dict[tuple[int, ...], list[int]] = {}
        for child, parent in new.items():
            families[child] = tuple(sorted([*families.get(child, ()), parent]))
            changed.setdefault(families[child], []).append(child)
        for parent in set(new.values()):
            families.pop(parent, None)
        for parents, children in changed.items():
            own = list(parents)
            pairs = np.array(list(permutations(range(len(own)), 2)), int).reshape(-1, 2)
            features = Basis(knots[own], widths[own], pairs)(x.T[own])[0].T
            weights, residual[:, children], slope[:, children] = _regress(
                features, len(own), x[:, children], gradient[:, children]
            )
            fitted |= dict(zip(children, weights, strict=True))
        if not new:
            break
    return _assemble(families, fitted, knots, widths) if families else None


def _normal_scores(x: Array) -> list[Array]:
    """The first two Hermite polynomials of each coordinate's rank, which are orthonormal whatever its distribution."""
    u = np.empty(x.shape, np.float32)
    np.put_along_axis(u, x.argsort(0), special.ndtri((np.arange(len(x)) + 0.5) / len(x))[:, None], 0)
    return [u, (u**2 - 1) / np.float32(np.sqrt(2))]


def _gains(residual: Array, slope: Array, scores: list[Array], is_global: Array) -> Array:
    """Roughly the nats gained if each row took each column as a parent. Zero where chance could explain it."""
    count, gains = len(residual), np.zeros((residual.shape[1],) * 2, np.float32)
    squares = residual**2, slope**2
    signals = (
        np.clip(residual + slope, -5, 5),
        1.4 * (squares[0] - squares[1]) / (squares[0] + squares[1] + 2),
    )
    for is_scale, signal in enumerate(signals):
        signal = (signal - signal.mean(0)).astype(np.float32)
        linear, curved = ((signal.T @ score / count) ** 2 for score in scores)
        if not is_scale:  # a straight line is the linear layer's job, unless it may bend with another parent
            linear *= np.outer(~is_global, is_global)
        else:  # the squares of two linearly correlated coordinates are correlated too
            curved = np.maximum(curved - 2 * signal.var(0)[:, None] * (scores[0].T @ scores[0] / count) ** 4, 0)
        explained = linear + curved
        gains += np.where(count * explained > SIGNIFICANT * signal.var(0)[:, None] + 0.1, explained, 0)
    np.fill_diagonal(gains, 0)
    return gains


def _elect(gains: Array, families: dict[int, tuple[int, ...]], secured: Array) -> dict[int, int]:
    """A further parent for each coordinate that gains by one. No coordinate is both parent and child."""
    is_parent, best, choice = np.zeros(len(gains), bool), np.zeros(len(gains)), np.zeros(len(gains), int)
    for child, parents in families.items():
        is_parent[list(parents)], gains[child, list(parents)] = True, 0
    gains[is_parent] = 0
    offers = sparse.csc_array(gains)
    while True:
        surplus = offers.copy()
        surplus.data = np.maximum(offers.data - best[offers.indices], 0) * ~is_parent[offers.indices]
        worth = surplus.sum(0) - (secured + best) * ~is_parent  # a new parent gives up what it gained as a child
        parent = worth.argmax()
        if worth[parent] < 0.003:
            break
        is_parent[parent], best[parent] = True, 0
        takers = (gains[:, parent] > best) & ~is_parent
        best[takers], choice[takers] = gains[takers, parent], parent
    secured += best
    return {int(child): int(choice[child]) for child in np.flatnonzero(best)}


def _regress(features: Array, parents: int, x: Array, gradient: Array) -> tuple[Array, Array, Array]:
    """Weights by child, block and feature; and the standardised residuals with their gradients."""
    count, size = features.shape
    straight = [0, *range(1, SINGLES * parents, SINGLES)]
    lines = features[:, straight]
    project = np.linalg.solve(features.T @ features + 1e-6 * count * np.eye(size), features.T)
    location = features @ (project @ np.clip(x, -30, 30))
    log_scale = project @ np.log((np.abs(x - location) + 1e-3) / (np.abs(gradient) + 1e-3)) / 2
    ridge = np.diag([1e-10] * len(straight) + [1e-7] * size) * count

    def gram(weights: Array, left: Array, right: Array) -> Array:
        """Each child's weighted products of columns, in whichever order is less work."""
        if x.shape[1] < min(left.shape[1], right.shape[1]):
            return (left.T * weights.T[:, None]) @ right
        return (weights.T @ (left[:, :, None] * right[:, None]).reshape(count, -1)).reshape(
            x.shape[1], left.shape[1], -1
        )

    for round_ in range(5):
        scale = np.exp(np.clip(features @ log_scale, -20, 20))
        if round_:
            squares = ((x - location) / scale) ** 2, (gradient * scale) ** 2
            log_scale += 1.2 * project @ ((squares[0] - squares[1]) / (squares[0] + squares[1] + 2))
            scale = np.exp(np.clip(features @ log_scale, -20, 20))
        slope = gradient * scale
        weights = 1 / (1 + ((x - location) / scale + slope) ** 2 / 16)  # robust to a stray draw
        target, cross = weights * (x / scale + slope), gram(weights / scale, lines, features)
        normal = np.block(
            [[gram(weights / scale**2, lines, lines), cross], [cross.mT, gram(weights, features, features)]]
        )
        fitted = np.linalg.solve(
            normal + ridge, np.hstack([(target / scale).T @ lines, target.T @ features])[..., None]
        )
        line, shift = np.split(fitted[..., 0], [len(straight)], axis=1)
        location = lines @ line.T + scale * (features @ shift.T)
    return (
        np.stack([line @ np.eye(size)[straight], shift, log_scale.T], axis=1),
        (x - location) / scale,
        slope,
    )


def _assemble(families: dict[int, tuple[int, ...]], fitted: dict[int, Array], knots: Array, widths: Array) -> Coupling:
    """Put all the regressions on one basis, so that a feature is computed once however many children use it."""
    parents = sorted({parent for family in families.values() for parent in family})
    place = {parent: i for i, parent in enumerate(parents)}
    pairs = sorted({pair for family in families.values() for pair in permutations(map(place.get, family), 2)})
    after = 1 + SINGLES * len(parents)
    start = {pair: after + CROSSES * i for i, pair in enumerate(pairs)}
    weights = np.zeros((3, len(families), after + CROSSES * len(pairs)))
    for row, (child, family) in enumerate(families.items()):
        own = [place[parent] for parent in family]
        columns = [0, *[1 + SINGLES * i + k for i in own for k in range(SINGLES)]]
        weights[:, row, columns + [start[pair] + k for pair in permutations(own, 2) for k in range(CROSSES)]] = fitted[
            child
        ]
    matrix = weights.reshape(3 * len(families), -1)
    basis = Basis(knots[parents], widths[parents], np.array(pairs, int).reshape(-1, 2))
    is_sparse = np.count_nonzero(matrix) < 0.05 * matrix.size
    return Coupling(
        np.array(parents), np.array(list(families)), basis, sparse.csr_array(matrix) if is_sparse else matrix
    )
