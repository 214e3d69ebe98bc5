"""Order constraints in a Potential, as a change of variables.

Ten values are in order on one part in 3,628,800 of their prior, and the density drops to zero all round it. Written
as their mean and the logs of their gaps, they have no such edges.
"""

from collections.abc import Callable
from itertools import permutations

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_tree, connected_components

from bayesmodels.samplers.base import Array, ModelError, Terms, TermsAndGradient
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.recognition.constraints import are_convex

MAX_CONSTRAINED = 64  # coordinates, of which every pair is tried
MOSTLY_ZERO = 0.6  # the share of the prior that must be ruled out, for a change of variables to be worth it
SEARCHABLE = 0.02  # the share of the prior in which its draws find every allowed order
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
    potentials = [each for each in density.model.potentials if each.name in density.prior + density.likelihood]
    parents = set().union(*[density.parents[each.name] for each in potentials])
    columns = density.columns(*[name for name in density.names if name in parents])
    if not 1 < len(columns) <= MAX_CONSTRAINED or integrand.size != density.size or density.runs_users_python:
        return integrand

    def allows(name: str, points: Array) -> Array:
        return np.isfinite(density.factors(points, (name,))[name]).reshape(len(points), -1).all(1)

    scattered = rng.permuted(integrand.starts(TRIALS, rng), axis=0)
    allowed = {each.name: allows(each.name, scattered) for each in potentials}
    is_possible = np.all([*allowed.values()], axis=0)
    if is_possible.mean() > 1 - MOSTLY_ZERO:
        return integrand
    constraints = [each for each in potentials if not allowed[each.name].all()]
    possible = np.vstack([scattered[is_possible], integrand.possible_points(TRIALS // 4, rng)])

    def is_allowed(points: Array) -> Array:
        return np.all([allows(each.name, points) for each in constraints], axis=0)

    pairs = _edges(is_allowed, columns, possible)
    if len(pairs) and are_convex(density.model, constraints):  # so it lies wholly on one side of each edge
        return Ordered(integrand, *_gaps(pairs, integrand.size), possible)
    if is_possible.mean() < SEARCHABLE and len(_edges(is_allowed, columns, possible[:1])):
        raise ModelError(
            f"{', '.join(repr(each.name) for each in constraints)} may allow several orders, and too little of the "
            "prior to find them all. Write each order as a model of its own, with comparisons joined by & or all()."
        )
    return integrand


def _edges(allows: Callable[[Array], Array], columns: Array, possible: Array) -> Array:
    """The pairs of a lower and a higher coordinate, such that the region ends just where they meet."""
    pairs = np.array([(i, j) for i, j in permutations(columns, 2) if (possible[:, i] <= possible[:, j]).all()])
    if not len(pairs):
        return pairs
    points = np.tile(possible[:PROBES], (2, len(pairs), 1, 1))
    for side, offset in zip(points, (HAIR, -HAIR), strict=True):
        for own, (low, high) in zip(side, pairs, strict=True):
            own[:, high] = own[:, low] + offset * (1 + np.abs(own[:, low]))
    inside, outside = allows(points.reshape(-1, points.shape[-1])).reshape(points.shape[:3]).any(2)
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
