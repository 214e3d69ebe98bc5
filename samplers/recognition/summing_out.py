"""Sum the discrete variables out of a density.

Given the continuous variables, the discrete ones fall into groups that share no term: one label per
observation, say, or a pair of change points. The sum over all their values is then a product of
small sums, and one evaluation of the model tries a state of every group at once.

A group may also hold one *count*, a variable with too many values to list. All its states are then tried at each
node of the count's window, which ``windows.py`` finds.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np
from pymc.distributions.mixture import MixtureRV
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayesmodels.samplers.base import Array, ModelError, Terms, TermsAndGradient
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.distributions import family, ingredients, parameters
from bayesmodels.samplers.engine.expressions import simulate
from bayesmodels.samplers.engine.function import Cost
from bayesmodels.samplers.recognition.dependence import scopes
from bayesmodels.samplers.recognition.factor_graph import flat_factors
from bayesmodels.samplers.recognition.supports import MAX_SUPPORT, Range, range_of, support
from bayesmodels.samplers.recognition.windows import BATCH, NODES, Windows, find_windows, shortfall
from bayesmodels.samplers.starts import scattered_points
from bayesmodels.samplers.weights import log_mean_exp

MAX_ELEMENTS = 20_000
MAX_NUMBERS = 2**24  # elements of terms in one sum, if there is only that one to do
MAX_LOSS = 3e-4  # nats by which the windows may be out, on average over the posterior
CHECKED_POINTS = 4  # of the posterior, at which the windows' sums are compared with plain ones
CURE = "Bound it with pm.Truncated, sum it out in the model, or make it continuous."


class SummedOut:
    """A density whose values ignore the discrete coordinates of the points it is given."""

    def __init__(self, density: Density):
        rng = np.random.default_rng(0)
        starts, self._whole = scattered_points(density, 64, rng), density
        self._unseen, supports, ranges = _classify(density, starts)
        self._supports = {i: values for name, values in supports.items() for i in density.columns(name)}
        bounds = {i: ends for name, ends in ranges.items() for i in density.columns(name)}
        self._counts, (self._low, self._high) = list(bounds), np.reshape([*bounds.values()], (-1, 2)).T
        self.density = density.only(
            tuple(name for name in density.prior if name not in self._unseen), density.likelihood
        )
        self._coordinates = [*self._supports, *self._counts]
        self._starts, self._possible = starts, starts[0, self._coordinates]
        self._shapes = {name: term.shape[1:] for name, term in self.density.factors(starts[:1]).items()}
        self._in_prior = np.repeat(
            [name in density.prior for name in self._shapes], [*map(prod, self._shapes.values())]
        )

        size = len(self._coordinates)
        if size:
            self._group(scopes(self.density, [*supports, *ranges], starts[0]))
        if not size or not self._groups.any() or not self._adds_up(starts, rng):
            self._arrange(np.zeros(size, int), np.zeros(len(self._in_prior), int))
        # The windows follow the joint density, and may leave out most of the prior. So that is summed apart.
        needs_prior = self._counts and density.likelihood and density.is_continuous.any()
        self._prior_alone = SummedOut(density.only(density.prior)) if needs_prior else None

    def _group(self, touches: sparse.csr_array) -> None:
        groups = connected_components(touches.T @ touches, directed=False)[1]
        # A term that touches no discrete variable joins a last group, which has one state.
        first = touches.indices[np.minimum(touches.indptr[:-1], touches.nnz - 1)]
        self._arrange(groups, np.where(np.diff(touches.indptr) > 0, groups[first], groups.max() + 1))

    def _arrange(self, groups: Array, group_of_term: Array) -> None:
        """Lay out a table whose row m puts every group in its m-th state."""
        members = [np.flatnonzero(groups == group) for group in range(groups.max(initial=0) + 2)]
        listed = [group[group < len(self._supports)] for group in members]
        values = [[self._supports[self._coordinates[i]] for i in group] for group in listed]
        sizes = [prod(map(len, group)) for group in values]
        for group, own, size in zip(members, listed, sizes, strict=True):
            if len(group) > len(own) + 1:
                name = self._name(self._coordinates[group[-1]])
                raise ModelError(f"{name!r} takes too many values to sum over jointly with another count. {CURE}")
            if size > MAX_SUPPORT:
                raise ModelError(
                    f"{self._name(self._coordinates[group[0]])!r} and the discrete variables tied to it have more than "
                    f"{MAX_SUPPORT} joint values, too many to sum over. Sum them out in the model, as a Mixture or a "
                    "forward recursion does."
                )
        self._states = np.zeros((max(sizes), len(self._supports)))
        for group, choices, size in zip(listed, values, sizes, strict=True):
            for i, grid in zip(group, np.meshgrid(*choices, indexing="ij"), strict=True):
                self._states[:, i] = grid.ravel()[np.arange(max(sizes)) % size]
        self._groups, self._group_of_term, self._sizes = groups, group_of_term, np.array(sizes)
        self._listed_groups, self._count_groups = np.split(groups, [len(self._supports)])
        self._repeats = np.where(np.arange(max(sizes))[:, None] < self._sizes, 0, -np.inf)
        terms = np.arange(len(group_of_term))
        self._all = sparse.csr_array((np.ones(len(terms)), (terms, group_of_term)), (len(terms), len(sizes)))
        self._prior = self._all[self._in_prior]

    def _adds_up(self, starts: Array, rng: np.random.Generator) -> bool:
        """Whether the groups' tables give the density at random joint states, as they must if nothing was missed."""
        for start in starts[: 64 if len(self._states) < 64 else 8]:
            table = self._tables(self._expand(start[None]))[1][0]
            chosen = rng.integers(self._sizes, size=(4, len(self._sizes)))
            direct = self.density.log_joint(self._set(np.tile(start, (4, 1)), chosen))
            if not np.allclose(np.take_along_axis(table, chosen, 0).sum(1), direct, rtol=1e-9):
                return False
        return True

    @cached_property
    def states(self) -> int:
        """How many evaluations of the model one sum takes. With counts it varies, and this is typical."""
        if not self._counts:
            return len(self._states)
        windows = self._windows(self._distinct(self._starts[:16])[0])
        return len(self._states) * int(np.median(windows.tried + windows.nodes))

    def branches(self, points: Array, states: Array) -> Array:
        """The points with every group in one of its states. Counts take values that fit some draw of the prior."""
        draws, listed = np.divmod(states, len(self._states))
        points = self._set(points.copy(), np.repeat(listed[:, None], len(self._sizes), 1))
        if self._counts:
            points[:, self._counts] = self._scattered_counts[draws % len(self._starts)]
        return points

    @cached_property
    def _scattered_counts(self) -> Array:
        return self._drawn(self._starts, np.random.default_rng(0), is_checked=False)[:, self._counts]

    def terms(self, points: Array) -> Terms:
        prior, joint = sums = np.empty((2, len(points)))
        for rows, part, log_weights in self._parts(points, self._windows(points)):
            sums[:, rows] = [*map(_log_sum, self._tables(part, log_weights))]
        prior = self._prior_alone.terms(points).log_prior if self._prior_alone else prior
        return Terms(prior, _ratio(joint, prior))

    def gradient(self, points: Array, beta: float) -> TermsAndGradient:
        """The gradient of a log sum is the gradient of its terms, averaged over their probabilities."""
        prior, joint = sums = np.empty((2, len(points)))
        gradient, prior_weight = np.empty(points.shape), 0 if self._prior_alone else 1 - beta
        for rows, part, log_weights in self._parts(points, self._windows(points)):
            tables = self._tables(part, log_weights)
            of_prior, of_joint = (_shares(table).reshape(len(part), -1)[:, self._group_of_term] for table in tables)
            flat = beta * of_joint + prior_weight * self._in_prior * of_prior
            pieces = np.split(flat, np.cumsum([*map(prod, self._shapes.values())])[:-1], axis=1)
            weights = {
                name: x.reshape(len(part), *shape)
                for (name, shape), x in zip(self._shapes.items(), pieces, strict=True)
            }
            each = np.nan_to_num(self.density.weighted_gradient(part, weights), nan=0, posinf=0, neginf=0)
            gradient[rows] = each.reshape(len(rows), -1, points.shape[1]).sum(1)
            sums[:, rows] = [*map(_log_sum, tables)]
        if self._prior_alone:
            prior, _, slope = self._prior_alone.gradient(points, 0)
            gradient += (1 - beta) * slope
        return TermsAndGradient(prior, _ratio(joint, prior), gradient)

    def complete(self, points: Array, rng: np.random.Generator) -> Array:
        """Draw the discrete variables given the continuous ones, which are taken to follow the posterior.

        That is where the sums over counts must be right, so the model is refused here if they are not.
        """
        points = self._drawn(points, rng, is_checked=bool(self._counts))
        if self._unseen:
            for name, draws in simulate(self._whole, self._whole.constrain(points), rng, self._unseen).items():
                points[:, self._whole.slices[name]] = draws.reshape(len(points), -1)
        return points

    def cost(self, point: Array) -> Cost:
        cost = self.density.cost(self._expand(point[None])[0])
        return replace(cost, work=self.states * (cost.work + 40 * len(self._in_prior) + 10 * len(point)))

    def _distinct(self, points: Array) -> tuple[Array, Array]:
        """The points that differ in a continuous coordinate, and which of those each point is."""
        keys = np.where(self.density.is_continuous, points, 0)
        _, first, owners = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        return points[first], owners

    def _drawn(self, points: Array, rng: np.random.Generator, *, is_checked: bool) -> Array:
        distinct, owners = self._distinct(points)
        windows, chosen = self._windows(distinct), np.empty((len(points), len(self._sizes)), int)
        if is_checked:
            self._check(distinct, owners, windows)
        for rows, part, log_weights in self._parts(distinct, windows):
            is_here = np.isin(owners, rows)
            chosen[is_here] = _choose(self._tables(part, log_weights)[1], np.searchsorted(rows, owners[is_here]), rng)
        nodes, states = np.divmod(chosen, len(self._states))
        points, step = self._set(points.copy(), states), windows.step[owners]
        offsets = np.round((nodes[:, self._count_groups] + rng.random(step.shape) - 0.5) * step)  # round the node
        points[:, self._counts] = np.clip(windows.first[owners] + offsets, self._low, windows.last[owners])
        return points

    def _windows(self, points: Array) -> Windows:
        if not self._counts:
            return Windows.of_no_count(len(points))
        alone = MAX_NUMBERS // (len(self._states) * len(self._in_prior))
        most = MAX_SUPPORT if self.density.is_continuous.any() else max(alone, MAX_SUPPORT)
        parts = [points[rows] for rows in self._batches(np.arange(len(points)), NODES)]
        return Windows.joined([find_windows(self._log_terms, part, self._low, self._high, most) for part in parts])

    def _log_terms(self, points: Array, values: Array) -> Array:
        """The log joint of each count's group, by point, node, state and count."""
        flat, owners = values.reshape(-1, len(self._counts)), np.arange(len(points)).repeat(values.shape[1])
        terms = np.empty((len(flat), self._sizes[self._count_groups].max(), len(self._counts)))
        for rows in self._batches(np.arange(len(flat)), 1):
            joint = self._tables(self._expand(points[owners[rows]], flat[rows, None]))[1]
            terms[rows] = joint[:, : terms.shape[1], self._count_groups]
        return terms.reshape(*values.shape[:2], *terms.shape[1:])

    def _check(self, points: Array, owners: Array, windows: Windows) -> None:
        """Ask the windows for their own errors at all the draws, and compare a few with plain sums."""
        errors = windows.error[owners].mean(0)
        if errors.sum() <= MAX_LOSS:
            rows = np.unique(owners[np.linspace(0, len(owners) - 1, CHECKED_POINTS).astype(int)])
            errors = np.mean([shortfall(self._log_terms, points, windows, i, self._low, self._high) for i in rows], 0)
        if errors.sum() > MAX_LOSS:
            raise ModelError(
                f"The posterior of {self._name(self._counts[errors.argmax()])!r} is too wide, too far out or too "
                f"jagged to sum over a window of its values. {CURE}"
            )

    def _name(self, coordinate: int) -> str:
        return next(name for name, part in self.density.slices.items() if part.start <= coordinate < part.stop)

    def _set(self, points: Array, states: Array) -> Array:
        points[:, list(self._supports)] = self._states[states[:, self._listed_groups], np.arange(len(self._supports))]
        return points

    def _expand(self, points: Array, values: Array | None = None) -> Array:
        """A row for each point, each node of its counts' ``values``, and each state."""
        values = points[:, None, self._counts] if values is None else values
        expanded = np.tile(points[:, None, None], (1, values.shape[1], len(self._states), 1))
        expanded[..., list(self._supports)], expanded[..., self._counts] = self._states, values[:, :, None]
        return expanded.reshape(-1, points.shape[1])

    def _batches(self, rows: Array, nodes: int) -> Iterator[Array]:
        length = max(BATCH // (nodes * len(self._states) * len(self._in_prior)), 1)
        return (rows[first : first + length] for first in range(0, len(rows), length))

    def _parts(self, points: Array, windows: Windows) -> Iterator[tuple[Array, Array, Array]]:
        """Batches of points: their rows, their expansion, and the log weights by point, node and group."""
        for nodes in np.unique(windows.nodes):
            for rows in self._batches(np.flatnonzero(windows.nodes == nodes), nodes):
                log_weights = np.full((len(rows), nodes, len(self._sizes)), -np.inf)
                log_weights[:, 0] = 0  # a group with no count is counted once
                values, log_weights[..., self._count_groups] = windows.grid(rows)
                yield rows, self._expand(points[rows], values), log_weights

    def _factors(self, expanded: Array) -> Array:
        """Every element of every term, whatever the other groups' states are.

        PyMC checks a term's parameters all at once, so one group in an impossible state can make it NaN for all.
        Such groups are moved to a possible state, in place, and the others are evaluated again.
        """
        flat = latest = flat_factors(self.density, expanded, undefined=np.nan)
        rows, is_moved = np.arange(len(flat)), np.zeros((len(flat), len(self._sizes)), bool)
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

    def _tables(self, expanded: Array, log_weights: Array | None = None) -> tuple[Array, Array]:
        """The log prior and log joint by point, state and group. Given ``log_weights``, each node has its states."""
        flat, shape = self._factors(expanded), (-1, *self._repeats.shape)
        offsets = self._repeats
        if log_weights is not None:
            offsets = (log_weights[:, :, None] + self._repeats).reshape(len(log_weights), -1, len(self._sizes))
            shape = offsets.shape
        prior, joint = flat[:, self._in_prior] @ self._prior, flat @ self._all
        return prior.reshape(shape) + offsets, joint.reshape(shape) + offsets


def _classify(density: Density, starts: Array) -> tuple[tuple[str, ...], dict[str, Array], dict[str, Range]]:
    """The counts that nothing depends on, which sum to 1; the values that can be listed; and the other counts' ends."""
    unseen, supports, ranges = list[str](), {}, {}
    for name in reversed(density.discrete):  # children come before their parents
        if prod(density.shapes[name]) > MAX_ELEMENTS:
            raise ModelError(f"{name!r} has over {MAX_ELEMENTS} discrete elements. Sum them out with a Mixture.")
        others = {*density.prior, *density.likelihood} - {name, *unseen}
        if (values := support(density, name, starts)) is not None:
            supports[name] = values
        elif not any(name in density.parents[term] for term in others):
            unseen.append(name)
        elif _mixes_peaks(density, name, starts[0]):
            raise ModelError(
                f"{name!r} is a mixture of counts, and a search among its many values could miss a component. "
                "Choose the component with a Categorical of its own, or bound each with pm.Truncated."
            )
        elif np.isfinite((ends := range_of(density, density.model[name], starts[0]))[0]):
            ranges[name] = np.ceil(ends[0]), np.floor(ends[1])
        else:
            raise ModelError(f"{name!r} takes too many values to sum over, and has no known least one. {CURE}")
    return tuple(unseen), dict(reversed(supports.items())), ranges


def _mixes_peaks(density: Density, name: str, point: Array) -> bool:
    """Whether a count's prior is a mixture, other than of one distribution and zero, which every search tries."""
    rv = density.model[name]
    mixtures = sum(isinstance(op, MixtureRV) for op in ingredients(rv, density.model.basic_RVs))
    components = parameters(rv)[1:] if isinstance(family(rv), MixtureRV) else []
    is_zero_inflated = len(components) == 2 and any(range_of(density, x, point) == (0, 0) for x in components)
    return mixtures > is_zero_inflated


def _log_sum(table: Array) -> Array:
    return (log_mean_exp(table, axis=1) + np.log(table.shape[1])).sum(1)


def _shares(table: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(np.exp(table - log_mean_exp(table, axis=1)[:, None]) / table.shape[1])


def _choose(table: Array, rows: Array, rng: np.random.Generator) -> Array:
    """A state of each group for each of ``rows``. One search serves all, as group k's chances run from k to k + 1."""
    points, states, groups = table.shape
    places = np.arange(points * groups).reshape(points, groups)
    chances = np.minimum(_shares(table).cumsum(1), 1).transpose(0, 2, 1) + places[..., None]
    found = np.searchsorted(chances.ravel(), places[rows] + rng.random((len(rows), groups)), side="right")
    return np.minimum(found - states * places[rows], states - 1)


def _ratio(joint: Array, prior: Array) -> Array:
    return joint - np.where(np.isfinite(prior), prior, 0)
