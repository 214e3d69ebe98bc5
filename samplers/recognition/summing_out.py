"""Sum the discrete variables out of a density.

Given the continuous variables, the discrete ones fall into groups that share no term: one label per
observation, say, or a pair of change points. The sum over all their values is then a product of
small sums, and one evaluation of the model tries a state of every group at once.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayesmodels.samplers.base import Array, ModelError, Terms, TermsAndGradient
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.expressions import simulate
from bayesmodels.samplers.engine.function import Cost
from bayesmodels.samplers.recognition.dependence import scopes
from bayesmodels.samplers.recognition.factor_graph import flat_factors
from bayesmodels.samplers.recognition.supports import MAX_SUPPORT, support
from bayesmodels.samplers.starts import scattered_points
from bayesmodels.samplers.weights import log_mean_exp

MAX_ELEMENTS = 20_000


class SummedOut:
    """A density whose values ignore the discrete coordinates of the points it is given."""

    def __init__(self, density: Density):
        rng = np.random.default_rng(0)
        starts, self._whole = scattered_points(density, 64, rng), density
        self._unseen, supports = _finite_supports(density, starts)
        self._supports = {i: values for name, values in supports.items() for i in density.columns(name)}
        self.density = density.only(
            tuple(name for name in density.prior if name not in self._unseen), density.likelihood
        )
        self._coordinates = list(self._supports)
        self._possible = starts[0, self._coordinates]
        self._shapes = {name: term.shape[1:] for name, term in self.density.factors(starts[:1]).items()}
        self._in_prior = np.repeat(
            [name in density.prior for name in self._shapes], [*map(prod, self._shapes.values())]
        )

        count = len(self._coordinates)
        if count:
            self._group(scopes(self.density, list(supports), starts[0]))
        if not count or not self._groups.any() or not self._adds_up(starts, rng):
            self._arrange(np.zeros(count, int), np.zeros(len(self._in_prior), int))

    def _group(self, touches: sparse.csr_array) -> None:
        groups = connected_components(touches.T @ touches, directed=False)[1]
        # A term that touches no discrete variable joins a last group, which has one state.
        first = touches.indices[np.minimum(touches.indptr[:-1], touches.nnz - 1)]
        self._arrange(groups, np.where(np.diff(touches.indptr) > 0, groups[first], groups.max() + 1))

    def _arrange(self, groups: Array, group_of_term: Array) -> None:
        """Lay out a table whose row m puts every group in its m-th state."""
        members = [np.flatnonzero(groups == group) for group in range(groups.max(initial=0) + 2)]
        values = [[self._supports[self._coordinates[i]] for i in group] for group in members]
        counts = [prod(map(len, group)) for group in values]
        if max(counts) > MAX_SUPPORT:
            coordinate = self._coordinates[members[counts.index(max(counts))][0]]
            name = next(name for name, part in self.density.slices.items() if part.start <= coordinate < part.stop)
            raise ModelError(
                f"{name!r} and the discrete variables tied to it have more than {MAX_SUPPORT} joint "
                "values, too many "
                "to sum over. Sum them out in the model, as a Mixture or a forward recursion does."
            )
        self._states = np.zeros((max(counts), len(groups)))
        for group, choices, count in zip(members, values, counts, strict=True):
            for i, grid in zip(group, np.meshgrid(*choices, indexing="ij"), strict=True):
                self._states[:, i] = grid.ravel()[np.arange(max(counts)) % count]
        self._groups, self._group_of_term, self._counts = groups, group_of_term, np.array(counts)
        self._repeats = np.where(np.arange(max(counts))[:, None] < self._counts, 0, -np.inf)
        terms = np.arange(len(group_of_term))
        self._all = sparse.csr_array((np.ones(len(terms)), (terms, group_of_term)), (len(terms), len(counts)))
        self._prior = self._all[self._in_prior]

    def _adds_up(self, starts: Array, rng: np.random.Generator) -> bool:
        """Whether the groups' tables give the density at random joint states, as they must if nothing was missed."""
        for start in starts[: 64 if len(self._states) < 64 else 8]:
            table = self._tables(self._expand(start[None]))[1][0]
            chosen = rng.integers(self._counts, size=(4, len(self._counts)))
            direct = self.density.log_joint(self._set(np.tile(start, (4, 1)), chosen))
            if not np.allclose(np.take_along_axis(table, chosen, 0).sum(1), direct, rtol=1e-9):
                return False
        return True

    def terms(self, points: Array) -> Terms:
        prior, joint = np.hstack([[*map(_log_sum, self._tables(part))] for part in self._parts(points)])
        return Terms(prior, _ratio(joint, prior))

    def gradient(self, points: Array, beta: float) -> TermsAndGradient:
        """The gradient of a log sum is the gradient of its terms, averaged over their probabilities."""
        sums, gradients = [], []
        for part in self._parts(points):
            prior, joint = self._tables(part)
            of_prior, of_joint = (
                _shares(table).reshape(len(part), -1)[:, self._group_of_term] for table in (prior, joint)
            )
            flat = beta * of_joint + (1 - beta) * self._in_prior * of_prior
            pieces = np.split(flat, np.cumsum([*map(prod, self._shapes.values())])[:-1], axis=1)
            weights = {
                name: x.reshape(len(part), *shape)
                for (name, shape), x in zip(self._shapes.items(), pieces, strict=True)
            }
            each = np.nan_to_num(self.density.weighted_gradient(part, weights), nan=0, posinf=0, neginf=0)
            gradients.append(each.reshape(len(prior), len(self._states), -1).sum(1))
            sums.append([_log_sum(prior), _log_sum(joint)])
        prior, joint = np.hstack(sums)
        return TermsAndGradient(prior, _ratio(joint, prior), np.vstack(gradients))

    def complete(self, points: Array, rng: np.random.Generator) -> Array:
        """Draw the discrete variables given the continuous ones."""
        tables = (self._tables(part)[1] for part in self._parts(points))
        points = self._set(points.copy(), np.vstack([(t + rng.gumbel(size=t.shape)).argmax(1) for t in tables]))
        if self._unseen:
            for name, draws in simulate(self._whole, self._whole.constrain(points), rng, self._unseen).items():
                points[:, self._whole.slices[name]] = draws.reshape(len(points), -1)
        return points

    def cost(self, point: Array) -> Cost:
        cost = self.density.cost(self._expand(point[None])[0])
        return replace(cost, work=len(self._states) * (cost.work + 40 * len(self._in_prior) + 10 * len(point)))

    def _set(self, points: Array, states: Array) -> Array:
        points[:, self._coordinates] = self._states[states[:, self._groups], np.arange(len(self._groups))]
        return points

    def _expand(self, points: Array) -> Array:
        expanded = points[:, None].repeat(len(self._states), 1)
        expanded[:, :, self._coordinates] = self._states
        return expanded.reshape(-1, points.shape[1])

    def _parts(self, points: Array) -> Iterator[Array]:
        rows = max(2**19 // (len(self._states) * len(self._in_prior)), 1)
        return (self._expand(points[first : first + rows]) for first in range(0, len(points), rows))

    def _factors(self, expanded: Array) -> Array:
        """Every element of every term, whatever the other groups' states are.

        PyMC checks a term's parameters all at once, so one group in an impossible state can make it NaN for all.
        Such groups are moved to a possible state, in place, and the others are evaluated again.
        """
        flat = latest = flat_factors(self.density, expanded, undefined=np.nan)
        rows, is_moved = np.arange(len(flat)), np.zeros((len(flat), len(self._counts)), bool)
        while self._groups.any() and np.isnan(latest).any():
            is_impossible = (np.isneginf(latest) @ self._all > 0) & ~is_moved[rows]
            is_impossible[:, -1] = False  # the group of no variable
            is_wanted = np.isnan(latest).any(1) & is_impossible.any(1)
            if not is_wanted.any():
                break
            rows = rows[is_wanted]
            is_moved[rows] |= is_impossible[is_wanted]
            cells = np.ix_(rows, self._coordinates)
            expanded[cells] = np.where(is_moved[np.ix_(rows, self._groups)], self._possible, expanded[cells])
            latest = flat_factors(self.density, expanded[rows], undefined=np.nan)
            flat[rows] = np.where(is_moved[np.ix_(rows, self._group_of_term)], flat[rows], latest)
        return np.where(np.isnan(flat), -np.inf, flat)

    def _tables(self, expanded: Array) -> tuple[Array, Array]:
        """The log prior and log joint by point, state and group."""
        flat, shape = self._factors(expanded), (-1, *self._repeats.shape)
        prior, joint = flat[:, self._in_prior] @ self._prior, flat @ self._all
        return prior.reshape(shape) + self._repeats, joint.reshape(shape) + self._repeats


def _finite_supports(density: Density, starts: Array) -> tuple[tuple[str, ...], dict[str, Array]]:
    """The unbounded variables that nothing depends on, which sum to 1, and the values of each of the others."""
    unseen, supports = [], {}
    for name in density.discrete:
        if prod(density.shapes[name]) > MAX_ELEMENTS:
            raise ModelError(f"{name!r} has over {MAX_ELEMENTS} discrete elements. Sum them out with a Mixture.")
        if (values := support(density, name, starts)) is not None:
            supports[name] = values
        elif any(name in parents for term, parents in density.parents.items() if term != name):
            raise ModelError(f"{name!r} takes too many values to sum over. Bound it with pm.Truncated, or sum it out.")
        else:
            unseen.append(name)
    return tuple(unseen), supports


def _log_sum(table: Array) -> Array:
    return (log_mean_exp(table, axis=1) + np.log(table.shape[1])).sum(1)


def _shares(table: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.exp(table - log_mean_exp(table, axis=1)[:, None]) / table.shape[1])


def _ratio(joint: Array, prior: Array) -> Array:
    return joint - np.where(np.isfinite(prior), prior, 0)
