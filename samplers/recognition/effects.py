"""Find a model's effects: the many variables that are easy to integrate, once a few hyperparameters are given.

They are of three kinds, whether written centred or not:

- jointly Gaussian given the rest, as in a linear mixed model;
- in many small groups that share no term, such as one for each subject;
- a field with a Gaussian prior under another likelihood, such as a random walk, a map or crossed factors.

Which terms belong to which group is read from the graph, since the estimate rests on it. What is Gaussian and where
the curvature is zero are found by trying points. They only shape a proposal, so a mistake there costs time alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import prod

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.blueprint import Names
from bayesmodels.samplers.numerics.envelope import Envelope, envelope_of
from bayesmodels.samplers.recognition.dependence import Links, scopes
from bayesmodels.samplers.recognition.gaussian_prior import quadratic_terms
from bayesmodels.samplers.recognition.hazards import angles
from bayesmodels.samplers.starts import near_initial_point

FEW_HYPERPARAMETERS, MAX_HYPERPARAMETERS = 12, 24
MAX_GROUP = 12  # coordinates
MAX_ENTRIES = 2**21  # of the effects' precision matrix
LINES = 4


@dataclass(frozen=True)
class Effects:
    names: Names
    columns: Array
    """Their coordinates, group by group, in the order of the ``envelope`` of their precision matrix."""
    groups: Array
    envelope: Envelope
    is_gaussian: bool
    terms: sparse.csr_array | None
    """If there are several groups, the terms of each. A last row has those of none."""


def find_effects(density: Density) -> Effects | None:
    if density.discrete or angles(density) or density.runs_users_python or not density.has_gradient:
        return None
    points = probes(density)
    by_size = sorted(density.names, key=lambda name: -prod(density.shapes[name]))
    gaussian: Names = ()
    for name in by_size:
        if is_quadratic(density, (*gaussian, name), density.prior + density.likelihood, points):
            gaussian += (name,)
    if by_size[0] in gaussian and _rest(density, gaussian) <= min(FEW_HYPERPARAMETERS, density.size / 3):
        return _arranged(density, gaussian, points[0], touches=None)
    links = cache(lambda names: scopes(density, names, points[0]))
    try:
        names = _groups_or_field(density, by_size, points, links)
        if names and _rest(density, names) <= min(MAX_HYPERPARAMETERS, density.size / 3):
            return _arranged(density, names, points[0], links(names))
    except ModelError:  # too many elements interact
        pass
    return None


def probes(density: Density) -> Array:
    return near_initial_point(density, 2 * LINES, np.random.default_rng(0))


def _rest(density: Density, names: Names) -> int:
    return density.size - len(density.columns(*names))


def is_quadratic(density: Density, names: Names, terms: Names, points: Array) -> bool:
    """Whether these terms are quadratic in these variables, with the others held."""
    ends = np.tile(points[:LINES], (2, 1))
    ends[:, density.columns(*names)] = points[:, density.columns(*names)]
    return len(quadratic_terms(density, terms, ends)) == len(terms)


def _groups_or_field(density: Density, by_size: list[str], points: Array, links: Callable[[Names], Links]) -> Names:
    """The largest variable, with those that fall into its groups. Others join only if too many would be left."""
    names: Names = (by_size[0],)
    groups = _components(links(names))
    if _are_small(groups):
        for name in by_size[1:]:
            is_large = prod(density.shapes[name]) > groups.max()
            if is_large and _are_small(_components(links((*names, name)))):
                names += (name,)
        if _rest(density, names) <= MAX_HYPERPARAMETERS:
            return names
    names = ()
    for name in by_size:
        if _rest(density, names) > FEW_HYPERPARAMETERS or not names:
            more = (*names, name)
            names = more if is_quadratic(density, more, more, points) else names
    return names if by_size[0] in names else ()


def _components(touches: Links) -> Array:
    """The group of each coordinate."""
    graph = sparse.block_array([[None, touches.T], [touches, None]])
    return np.unique(connected_components(graph, directed=False)[1][: touches.shape[1]], return_inverse=True)[1]


def _are_small(groups: Array) -> bool:
    return bool(groups.max() and np.bincount(groups).max() <= MAX_GROUP)


def _arranged(density: Density, names: Names, point: Array, touches: Links | None) -> Effects | None:
    """Gaussian effects need no groups, and so no ``touches``."""
    is_gaussian = touches is None
    kept = slice(0 if _rest(density, names) else 1, None)  # so that there is always something left to integrate
    columns = density.columns(*names)[kept]
    touches = None if touches is None else touches[:, kept]
    groups = np.zeros(len(columns), int) if touches is None else _components(touches)
    members = sparse.csr_array((np.ones(len(groups), bool), (np.arange(len(groups)), groups)))
    pattern = members @ members.T if _are_small(groups) else _curvature_pattern(density, columns, point)
    if pattern is None:
        return None
    order, envelope = envelope_of(pattern, groups)
    terms = None
    if touches is not None and groups.max():
        own = (touches @ members).T
        terms = sparse.vstack([own, sparse.csr_array(own.sum(0)[None] == 0)], format="csr", dtype=float)
    return (
        Effects(names, columns[order], groups[order], envelope, is_gaussian, terms)
        if envelope.length < MAX_ENTRIES
        else None
    )


def _curvature_pattern(density: Density, columns: Array, point: Array) -> sparse.csr_array | None:
    """Which gradients change when each coordinate is nudged."""
    rows = []
    for some in np.array_split(columns, -(-len(columns) * density.size // 2**20)):
        points = np.tile(point, (len(some) + 1, 1))
        points[np.arange(len(some)), some] += 1e-2
        gradients = density.gradient(points).gradient[:, columns]
        rows.append(sparse.csr_array(~np.isclose(gradients[:-1], gradients[-1], rtol=1e-11, atol=0)))
        if sum(row.nnz for row in rows) > MAX_ENTRIES:
            return None
    pattern = sparse.vstack(rows)
    return sparse.csr_array(pattern + pattern.T + sparse.eye_array(len(columns), dtype=bool))
