"""The sum-product algorithm on a factor graph of discrete variables."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special
from scipy.sparse.csgraph import connected_components

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.recognition.factor_graph import FactorGraph, joint_states

IMPOSSIBLE = -1e5  # stands for log 0, so that a message can be subtracted again
SETTLED = 1e-10
DAMPING = 0.5
LOOPY_ROUNDS = 2000
CONTRADICTION = 0.01  # belief in impossible states. It is nearly 0 unless every state is impossible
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


@dataclass(frozen=True)
class Stack:
    """Factors of one shape, which are updated together."""

    scopes: Array
    """The coordinates that each factor touches."""
    log_tables: Array
    messages: Array
    """Logs of what each factor last told its variables, by factor, variable and value."""

    def incoming(self, heard: Array) -> list[Array]:
        """Variable to factor: all that a variable has heard, less what this factor told it. Shaped like the tables."""
        from_others = heard[self.scopes] - self.messages
        sizes = self.log_tables.shape[1:]
        return [np.expand_dims(from_others[:, k, :size], self.other_axes(k)) for k, size in enumerate(sizes)]

    def outgoing(self, incoming: list[Array], k: int) -> Array:
        """Factor to its k-th variable: the product of the table and the others' messages, summed over the others."""
        log_product = self.log_tables + sum(incoming[:k] + incoming[k + 1 :])
        log_sum = special.logsumexp(log_product, axis=self.other_axes(k))
        return np.maximum(special.log_softmax(log_sum, axis=1), IMPOSSIBLE)

    def other_axes(self, k: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(1, self.log_tables.ndim) if axis != k + 1)


def propagate(graph: FactorGraph, point: Array) -> Beliefs:
    """Pass all messages at once until none changes. Continuous variables are held at ``point``."""
    tables, offset = _tables(graph, point)
    silence = _silence(graph)
    stacks = _stacks(tables, width=silence.shape[1])
    is_tree = _is_tree(tables, len(silence))

    changes: list[float] = []
    for _ in range(len(silence) + len(tables) + 1 if is_tree else LOOPY_ROUNDS):
        heard = silence.copy()
        for stack in stacks:
            np.add.at(heard, stack.scopes, stack.messages)
        incoming = [stack.incoming(heard) for stack in stacks]
        changes.append(max((_send(*pair, is_tree) for pair in zip(stacks, incoming, strict=True)), default=0.0))
        if changes[-1] < SETTLED:
            break

    # Bethe: each factor's expected log value and entropy, less the entropy that shared variables count twice.
    is_discrete = silence.max(1) == 0
    of_variables = special.log_softmax(np.where(is_discrete[:, None], heard, 0), axis=1)
    degrees = np.bincount([i for scope in tables for i in scope], minlength=len(silence))
    log_z = offset - ((degrees - 1) * is_discrete) @ special.entr(np.exp(of_variables)).sum(1)
    of_factors: Tables = {}
    for stack, messages in zip(stacks, incoming, strict=True):
        log_p = special.log_softmax(stack.log_tables + sum(messages), axis=tuple(range(1, stack.log_tables.ndim)))
        log_z += (np.exp(log_p) * (stack.log_tables - log_p)).sum()
        if np.exp(log_p)[stack.log_tables == IMPOSSIBLE].sum() > CONTRADICTION:
            log_z = -np.inf
        of_factors |= dict(zip(map(tuple, stack.scopes.tolist()), log_p, strict=True))
    return Beliefs(of_variables, of_factors, float(log_z), is_tree, changes)


def _send(stack: Stack, incoming: list[Array], is_tree: bool) -> float:
    """Update the messages, and give the largest change. Round loops they are damped, and judged as probabilities."""
    change = 0.0
    for k, size in enumerate(stack.log_tables.shape[1:]):
        messages = stack.messages[:, k, :size]
        step = stack.outgoing(incoming, k) - messages
        messages += step if is_tree else (1 - DAMPING) * step
        change = max(change, np.abs(step if is_tree else step * np.exp(messages)).max())
    return change


def _silence(graph: FactorGraph) -> Array:
    """What each coordinate believes before any message: 0 for each value that it has, and -inf for the padding."""
    silence = np.full((graph.density.size, max(len(colour.values) for colour in graph.colours)), -np.inf)
    for colour in graph.colours:
        silence[colour.columns, : len(colour.values)] = 0
    return silence


def _stacks(tables: Tables, width: int) -> list[Stack]:
    by_shape = defaultdict(list)
    for scope, table in tables.items():
        by_shape[table.shape].append(scope)
    return [
        Stack(np.array(scopes), np.array([tables[s] for s in scopes]), np.zeros((len(scopes), len(shape), width)))
        for shape, scopes in by_shape.items()
    ]


def _is_tree(tables: Tables, variables: int) -> bool:
    """Or a forest: a graph has no loop when each connected part has one edge fewer than it has nodes."""
    edges = np.array([(i, variables + k) for k, scope in enumerate(tables) for i in scope]).reshape(-1, 2)
    nodes = variables + len(tables)
    adjacency = sparse.coo_array((np.ones(len(edges)), tuple(edges.T)), (nodes, nodes))
    return bool(len(edges) + connected_components(adjacency, directed=False)[0] == nodes)


def _tables(graph: FactorGraph, point: Array) -> tuple[Tables, float]:
    """Every factor's table, and the sum of those that touch nothing discrete."""
    found, offset = defaultdict[tuple[int, ...], Array](lambda: np.zeros(())), 0.0
    for term, rows in graph.rows.items():
        colours = sorted(graph.in_term(term), key=lambda colour: colour.columns[0])
        values = graph.density.factors(joint_states(point, colours)[0], (term,))[term]
        values = np.fmax(values, IMPOSSIBLE).reshape(*[len(colour.values) for colour in colours], -1)
        members = np.array([colour.touches[rows] @ (colour.columns + 1) - 1 for colour in colours], int)
        for k, scope in enumerate(members.reshape(len(colours), values.shape[-1]).T):
            table, scope = values[(*[slice(None) if i >= 0 else 0 for i in scope], k)], scope[scope >= 0]
            if len(scope):
                ordered = tuple(sorted(scope.tolist()))
                found[ordered] = found[ordered] + table.transpose(scope.argsort())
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
