"""Order constraints in a Potential, as a change of variables.

Ten values are in order on one part in 3,628,800 of their prior, and the density drops to zero all round it. Written
as their mean and the logs of their gaps, they have no such edges.
"""

from itertools import permutations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_tree, connected_components

from bayesmodels.samplers.base import Array, Terms, TermsAndGradient
from bayesmodels.samplers.integration.integrand import Integrand

MAX_CONSTRAINED = 64  # coordinates, of which every pair is tried
MOSTLY_ZERO = 0.6  # the share of the prior that must be ruled out, for a change of variables to be worth it
TRIALS, PROBES = 1024, 4  # points
HAIR = 1e-7


class Ordered(Integrand):
    """The new coordinates are ``gaps @ x``, or its log where that ``is_gap`` and so must be positive."""

    def __init__(self, plain: Integrand, gaps: Array, is_gap: Array, possible: Array):
        super().__init__(plain.density, plain.budget)
        self._gaps, self._is_gap, self._sums, self._possible = gaps, is_gap, np.linalg.inv(gaps), possible

    def _as_gaps(self, points: Array) -> Array:
        gaps = points @ self._gaps.T
        return np.where(self._is_gap, np.log(np.abs(gaps) + HAIR), gaps)

    def starts(self, count: int, rng: np.random.Generator) -> Array:
        return self._as_gaps(super().starts(count, rng))

    def possible_points(self, count: int, rng: np.random.Generator) -> Array:
        return self._as_gaps(rng.choice(self._possible, count))

    def prior_draws(self, count: int, rng: np.random.Generator) -> None:
        """Nearly all of them would be out of order."""

    def _embed(self, points: Array, price: float) -> Array:
        return super()._embed(np.where(self._is_gap, np.exp(points), points) @ self._sums.T, price)

    def terms(self, points: Array) -> Terms:
        log_prior, log_likelihood = super().terms(points)
        return Terms(log_prior + points[:, self._is_gap].sum(1), log_likelihood)

    def gradient(self, points: Array, beta: float) -> TermsAndGradient:
        log_prior, log_likelihood, gradient = super().gradient(points, beta)
        gradient = gradient @ self._sums
        gradient = np.where(self._is_gap, gradient * np.exp(points) + 1, gradient)
        return TermsAndGradient(log_prior + points[:, self._is_gap].sum(1), log_likelihood, gradient)


def without_order_constraints(integrand: Integrand, rng: np.random.Generator) -> Integrand:
    """The same integral over gaps, if the density is zero whenever certain coordinates are out of order."""
    density = integrand.density
    potentials = [each.name for each in density.model.potentials if each.name in density.prior + density.likelihood]
    columns = density.columns(*[name for name in density.names if any(name in density.parents[x] for x in potentials)])
    if not 1 < len(columns) <= MAX_CONSTRAINED or integrand.size != density.size or density.runs_users_python:
        return integrand
    scattered = rng.permuted(integrand.starts(TRIALS, rng), axis=0)
    is_possible = np.isfinite(integrand.heights(scattered))
    if is_possible.mean() > 1 - MOSTLY_ZERO:
        return integrand
    possible = np.vstack([scattered[is_possible], integrand.possible_points(TRIALS // 4, rng)])
    pairs = _edges(integrand, columns, possible)
    if not len(pairs):
        return integrand
    # A constraint such as "rising or falling" has the same edges, so look for any other order that it allows.
    tied, others = np.unique(pairs), possible[: TRIALS // 4].repeat(4, 0)
    others[:, tied] = rng.permuted(others[:, tied], axis=1)
    others[::4, tied] = -possible[: TRIALS // 4, tied] + 2 * possible[: TRIALS // 4, tied].mean(1, keepdims=True)
    is_disordered = (others[:, pairs[:, 0]] > others[:, pairs[:, 1]]).any(1)
    if np.isfinite(integrand.heights(others[is_disordered])).any():
        return integrand
    return Ordered(integrand, *_gaps(pairs, integrand.size), possible)


def _edges(integrand: Integrand, columns: Array, possible: Array) -> Array:
    """The pairs of a lower and a higher coordinate, such that the density ends just where they meet."""
    pairs = np.array(
        [pair for pair in permutations(columns, 2) if (possible[:, pair[0]] <= possible[:, pair[1]]).all()]
    )
    if not len(pairs):
        return pairs
    points = np.tile(possible[:PROBES], (2, len(pairs), 1, 1))
    for side, offset in zip(points, (HAIR, -HAIR), strict=True):
        for own, (low, high) in zip(side, pairs, strict=True):
            own[:, high] = own[:, low] + offset * (1 + np.abs(own[:, low]))
    inside, outside = (
        np.isfinite(integrand.heights(points.reshape(-1, integrand.size))).reshape(points.shape[:3]).any(2)
    )
    return pairs[inside & ~outside]


def _gaps(pairs: Array, size: int) -> tuple[Array, Array]:
    """Tied coordinates become their mean and their gaps. A pair that would close a loop stays an edge."""
    signs = sparse.csr_array((np.ones(len(pairs)), pairs.T), (size, size))
    signs = signs - signs.T
    gaps, is_gap = np.eye(size), np.zeros(size, bool)
    chains = connected_components(signs, directed=False)[1]
    for root in np.unique(chains, return_index=True)[1]:
        gaps[root] = (chains == chains[root]) / np.sum(chains == chains[root])
        for parent, child in zip(*breadth_first_tree(signs, root).nonzero(), strict=True):
            gaps[child, [child, parent]], is_gap[child] = signs[parent, child] * np.array([1, -1]), True
    return gaps, is_gap
