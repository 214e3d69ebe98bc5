"""The sum-product algorithm on a factor graph of discrete variables."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components

from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.recognition.factor_graph import FactorGraph

IMPOSSIBLE = -1e5  # stands for log 0, so that a message can be subtracted again
SETTLED = 1e-10
DAMPING = 0.5
LOOPY_ROUNDS = 2000
type Tables = dict[tuple[int, ...], Array]
"""Log factors by the coordinates that they touch, with one axis for each."""


@dataclass(frozen=True)
class Beliefs:
    of_variables: Array
    """Log probabilities by coordinate and value."""
    of_factors: Tables
    log_z: float
    is_tree: bool
    changes: list[float]


def propagate(graph: FactorGraph, point: Array) -> Beliefs:
    """Pass all messages at once until none changes. Continuous variables are held at ``point``."""
    tables, offset = _tables(graph, point)
    size, width = graph.density.size, max(len(colour.values) for colour in graph.colours)
    edges = np.array([(i, size + k) for k, scope in enumerate(tables) for i in scope]).reshape(-1, 2)
    nodes = size + len(tables)
    parts = connected_components(
        sparse.coo_array((np.ones(len(edges)), tuple(edges.T)), (nodes, nodes)), directed=False
    )[0]
    is_tree = len(edges) + parts == nodes

    # Factors of one shape are stacked, with their messages by factor, variable and value.
    by_shape = defaultdict(list)
    for scope, table in tables.items():
        by_shape[table.shape].append(scope)
    groups = [(np.array(scopes), np.array([tables[scope] for scope in scopes])) for scopes in by_shape.values()]
    messages = [np.zeros((*scopes.shape, width)) for scopes, _ in groups]
    blank = np.full((size, width), -np.inf)
    for colour in graph.colours:
        blank[colour.columns, : len(colour.values)] = 0

    changes: list[float] = []
    for _ in range(nodes + 1 if is_tree else LOOPY_ROUNDS):
        heard, joints, change = blank.copy(), [], 0.0
        for (scopes, _), sent in zip(groups, messages, strict=True):
            np.add.at(heard, scopes, sent)
        for (scopes, stacked), sent in zip(groups, messages, strict=True):
            axes, incoming = range(1, stacked.ndim), heard[scopes] - sent
            others = [tuple(set(axes) - {axis}) for axis in axes]
            spread = [np.expand_dims(incoming[:, k, :n], others[k]) for k, n in enumerate(stacked.shape[1:])]
            joints.append(stacked + sum(spread))
            for k, n in enumerate(stacked.shape[1:]):
                new = special.logsumexp(stacked + sum(spread[:k] + spread[k + 1 :]), axis=others[k])
                new = np.maximum(special.log_softmax(new, axis=1), IMPOSSIBLE) - sent[:, k, :n]
                sent[:, k, :n] += new if is_tree else (1 - DAMPING) * new
                change = max(change, np.abs(new if is_tree else new * np.exp(sent[:, k, :n])).max())
        changes.append(change)
        if change < SETTLED:
            break

    # Bethe: each factor's expected log value and entropy, less the entropy that shared variables count twice.
    of_variables = special.log_softmax(np.where(blank.max(1, keepdims=True) == 0, heard, 0), axis=1)
    of_factors: Tables = {}
    degrees = np.bincount(edges[:, 0], minlength=size)
    log_z = offset - ((degrees - 1) * (blank.max(1) == 0)) @ special.entr(np.exp(of_variables)).sum(1)
    for (scopes, stacked), joint in zip(groups, joints, strict=True):
        log_p = special.log_softmax(joint, axis=tuple(range(1, joint.ndim)))
        log_z += (np.exp(log_p) * (stacked - log_p)).sum()
        log_z += -np.inf if np.exp(log_p)[stacked == IMPOSSIBLE].sum() > 0.01 else 0
        of_factors |= dict(zip(map(tuple, scopes.tolist()), log_p, strict=True))
    return Beliefs(of_variables, of_factors, float(log_z), is_tree, changes or [0.0])


def _tables(graph: FactorGraph, point: Array) -> tuple[Tables, float]:
    """Every factor's table, and the sum of those that touch nothing discrete."""
    found, offset = defaultdict[tuple[int, ...], Array](lambda: np.zeros(())), 0.0
    for term, rows in graph.rows.items():
        colours = sorted(graph.in_term(term), key=lambda colour: colour.columns[0])
        values = graph.density.factors(graph.states(point, colours)[0], (term,))[term]
        values = np.fmax(values, IMPOSSIBLE).reshape(*[len(colour.values) for colour in colours], -1)
        members = np.array([colour.touches[rows] @ (colour.columns + 1) - 1 for colour in colours], int)
        for k, scope in enumerate(members.reshape(len(colours), values.shape[-1]).T):
            table, scope = values[(*[slice(None) if i >= 0 else 0 for i in scope], k)], scope[scope >= 0]
            if len(scope):
                found[tuple(sorted(scope.tolist()))] = found[tuple(sorted(scope.tolist()))] + table.transpose(
                    scope.argsort()
                )
            else:
                offset += float(table) if table > IMPOSSIBLE else -np.inf

    # A factor whose variables all lie in another's joins it. Left apart, the two would make a false loop.
    tables, touching = dict[tuple[int, ...], Array](), defaultdict[int, list[tuple[int, ...]]](list)
    for own in sorted(found, key=len, reverse=True):
        host = next((other for other in touching[own[0]] if set(own) <= set(other)), own)
        table = np.expand_dims(found[own], tuple(axis for axis, i in enumerate(host) if i not in own))
        tables[host] = np.maximum(tables.get(host, 0) + table, IMPOSSIBLE)
        for i in own if host is own else ():
            touching[i].append(own)
    return tables, offset
