"""Solve ``dx/dt = M x``, where the matrix switches among a few values as the inputs change.

While it stays the same, ``x(t + h) = expm(M h) x(t)`` exactly, however stiff the system. Every step lasts
``tick * 2**level``, so one ladder of repeated squares holds all the exponentials that a matrix needs.
The last state is the constant 1, which lets the last column of ``M`` carry the driving input.

A *gate* lets one state change one entry of ``M``. Gates make the system nonlinear, and are integrated by
Runge-Kutta steps around the exact linear flow (Lawson's method).

Each ``*_pullback`` runs its function backwards: from the gradient of a scalar with respect to the output
(``d_x`` for ``x``), it adds up the gradients with respect to the inputs.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.engine.compiling import forgiving_cache


class Trajectory(NamedTuple):
    """The state at rest and after each step, with the ``ladders`` that led there."""

    states: Array
    rungs: Array
    first: Array


def kernel(function: Callable[..., Any]) -> Any:
    """Compile it. Sums may be reordered, but infinities and NaN keep their meaning: they show divergence."""
    with forgiving_cache():
        fastmath = {"contract", "reassoc", "arcp", "nsz"}
        return numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=fastmath)(function)


# A Taylor series of this order is good to 1e-11 on a matrix of this norm.
ORDER, SMALL_NORM = 8, 0.25
MAX_HALVINGS = 40


@kernel
def exponentials(matrix: Array, tick: float, top: int) -> tuple[Array, float]:
    """Every stage of scaling and squaring, and the scaled time. The last is ``expm(matrix tick 2**top)``."""
    size, norm = len(matrix), 0.0
    for i in range(size):
        total = 0.0
        for j in range(size):
            total += abs(matrix[i, j])
        norm = max(norm, total)
    halvings = 0
    while norm * tick > SMALL_NORM and halvings < MAX_HALVINGS:
        tick, halvings = tick / 2, halvings + 1
    stages = np.empty((ORDER + halvings + top, size, size))
    for k in range(ORDER):  # Horner's rule
        if k:
            np.dot(matrix, stages[k - 1], stages[k])
        weight = tick / (ORDER - k)
        source = (stages[k] if k else matrix).ravel()
        target = stages[k].ravel()
        for i in range(size * size):
            target[i] = weight * source[i]
        for i in range(size):
            stages[k, i, i] += 1.0
    for k in range(ORDER, len(stages)):
        np.dot(stages[k - 1], stages[k - 1], stages[k])
    return stages, tick


@kernel
def add(target: Array, weight: float, source: Array) -> None:
    """``target += weight * source``, without a temporary array."""
    into, out_of = target.ravel(), source.ravel()
    for i in range(len(into)):
        into[i] += weight * out_of[i]


@kernel
def exponentials_pullback(matrix: Array, tick: float, d_rungs: Array, d_matrix: Array) -> None:
    stages, scaled = exponentials(matrix, tick, len(d_rungs) - 1)
    d_stage, left, right = np.zeros(matrix.shape), np.empty(matrix.shape), np.empty(matrix.shape)
    for k in range(len(stages) - 1, 0, -1):
        level = k - len(stages) + len(d_rungs)
        if level >= 0:
            add(d_stage, 1.0, d_rungs[level])
        np.dot(d_stage, stages[k - 1].T, left)
        np.dot((stages[k - 1] if k >= ORDER else matrix).T, d_stage, right)
        weight = 1.0 if k >= ORDER else scaled / (ORDER - k)
        d_stage.fill(0.0)
        add(d_stage, weight, right)
        add(d_stage if k >= ORDER else d_matrix, weight, left)
    add(d_matrix, scaled / ORDER, d_stage)


@kernel
def ladders(matrices: Array, steps: Array, tick: float) -> tuple[Array, Array]:
    """The exponentials needed. That of matrix ``p`` at ``level`` is ``rungs[first[p] + level]``."""
    first = np.zeros(len(matrices) + 1, np.int64)
    for t in range(len(steps)):
        first[steps[t, 0] + 1] = max(first[steps[t, 0] + 1], steps[t, 1] + 1)
    for p in range(len(matrices)):
        first[p + 1] += first[p]
    rungs = np.zeros((first[-1], matrices.shape[1], matrices.shape[1]))
    for p in range(len(matrices)):
        count = first[p + 1] - first[p]
        if count > 0:
            stages, _ = exponentials(matrices[p], tick, count - 1)
            add(rungs[first[p] : first[p + 1]], 1.0, stages[-count:])
    return rungs, first


@kernel
def advance(rungs: Array, rung: int, x: Array, source: int, target: int) -> None:
    """``x[target] = rungs[rung] @ x[source]``."""
    for i in range(x.shape[1]):
        total = 0.0
        for j in range(x.shape[1]):
            total += rungs[rung, i, j] * x[source, j]
        x[target, i] = total


@kernel
def advance_pullback(rungs: Array, rung: int, x: Array, source: int, target: int, d_x: Array, d_rungs: Array) -> None:
    for j in range(x.shape[1]):
        total, value = 0.0, x[source, j]
        for i in range(x.shape[1]):
            total += rungs[rung, i, j] * d_x[target, i]
            d_rungs[rung, i, j] += d_x[target, i] * value
        d_x[source, j] += total


@kernel
def gating(matrix: Array, gates: Array, gains: Array, x: Array, source: int, target: int) -> None:
    """What the gates add to the rate of change. A gate on an entry that is a log scales it instead."""
    for g in range(len(gates)):
        i, j, drive = gates[g, 0], gates[g, 1], gains[g] * x[source, gates[g, 2]]
        x[target, i] += (matrix[i, j] * math.expm1(drive) if gates[g, 3] else drive) * x[source, j]


@kernel
def gating_pullback(
    matrix: Array, gates: Array, gains: Array, x: Array, source: int, target: int,
    d_x: Array, d_matrix: Array, d_gains: Array,
) -> None:  # fmt: skip
    for g in range(len(gates)):
        i, j, k = gates[g, 0], gates[g, 1], gates[g, 2]
        change, d_drive = gains[g] * x[source, k], d_x[target, i] * x[source, j]
        if gates[g, 3]:
            growth = math.expm1(change)
            d_matrix[i, j] += d_drive * growth
            change, d_drive = matrix[i, j] * growth, d_drive * matrix[i, j] * (growth + 1)
        d_x[source, j] += d_x[target, i] * change
        d_x[source, k] += d_drive * gains[g]
        d_gains[g] += d_drive * x[source, k]


# Lawson's step as a program on numbered vectors, so that running it backwards gives its gradient.
# FLOW follows the linear system for half a step, GATE takes the gates' rate, and ADD accumulates.
FLOW, GATE, ADD = 0, 1, 2
X, MID, K1, K1_MID, X2, K2, X3, K3, X4_MID, X4, K4, SUM_MID, END = range(13)
LAWSON = np.array(
    [  # operation, source, target, and the weight of an ADD in sixths of the step (0 for a plain sum)
        (FLOW, X, MID, 0), (GATE, X, K1, 0), (FLOW, K1, K1_MID, 0),
        (ADD, MID, X2, 0), (ADD, K1_MID, X2, 3), (GATE, X2, K2, 0),
        (ADD, MID, X3, 0), (ADD, K2, X3, 3), (GATE, X3, K3, 0),
        (ADD, MID, X4_MID, 0), (ADD, K3, X4_MID, 6), (FLOW, X4_MID, X4, 0), (GATE, X4, K4, 0),
        (ADD, MID, SUM_MID, 0), (ADD, K1_MID, SUM_MID, 1), (ADD, K2, SUM_MID, 2), (ADD, K3, SUM_MID, 2),
        (FLOW, SUM_MID, END, 0), (ADD, K4, END, 1),
    ]
)  # fmt: skip


@kernel
def lawson(
    matrix: Array, gates: Array, gains: Array, rungs: Array, rung: int, h: float, start: Array, x: Array
) -> None:
    """Fill the vectors ``x`` of one step of length ``h``."""
    x.fill(0.0)
    add(x[X], 1.0, start)
    for line in range(len(LAWSON)):
        operation, source, target, sixths = LAWSON[line, 0], LAWSON[line, 1], LAWSON[line, 2], LAWSON[line, 3]
        if operation == FLOW:
            advance(rungs, rung, x, source, target)
        elif operation == GATE:
            gating(matrix, gates, gains, x, source, target)
        else:
            for i in range(x.shape[1]):
                x[target, i] += (h * sixths / 6 if sixths else 1.0) * x[source, i]


@kernel
def solve(matrices: Array, gates: Array, gains: Array, steps: Array, tick: float) -> Trajectory:
    """Start at rest and take the ``steps``, which are rows of matrix and level."""
    rungs, first = ladders(matrices, steps, tick / 2 if len(gates) else tick)
    states = np.zeros((len(steps) + 1, matrices.shape[1]))
    x = np.empty((END + 1, matrices.shape[1]))
    states[0, -1] = 1.0
    if len(gates) == 0:
        for t in range(len(steps)):
            advance(rungs, first[steps[t, 0]] + steps[t, 1], states, t, t + 1)
    else:
        for t in range(len(steps)):
            p, level = steps[t, 0], steps[t, 1]
            lawson(matrices[p], gates, gains, rungs, first[p] + level, tick * (1 << level), states[t], x)
            add(states[t + 1], 1.0, x[END])
    return Trajectory(states, rungs, first)


@kernel
def solve_pullback(
    matrices: Array, gates: Array, gains: Array, steps: Array, tick: float,
    solution: Trajectory, d_states: Array, d_gains: Array,
) -> Array:  # fmt: skip
    states, rungs, first = solution
    d_matrices, d_rungs = np.zeros(matrices.shape), np.zeros(rungs.shape)
    x, d_x = np.empty((END + 1, states.shape[1])), np.empty((END + 1, states.shape[1]))
    if len(gates) == 0:
        for t in range(len(steps) - 1, -1, -1):
            advance_pullback(rungs, first[steps[t, 0]] + steps[t, 1], states, t, t + 1, d_states, d_rungs)
    else:
        for t in range(len(steps) - 1, -1, -1):
            p, h = steps[t, 0], tick * (1 << steps[t, 1])
            matrix, d_matrix, rung = matrices[p], d_matrices[p], first[p] + steps[t, 1]
            lawson(matrix, gates, gains, rungs, rung, h, states[t], x)
            d_x.fill(0.0)
            add(d_x[END], 1.0, d_states[t + 1])
            for line in range(len(LAWSON) - 1, -1, -1):
                source, target, sixths = LAWSON[line, 1], LAWSON[line, 2], LAWSON[line, 3]
                if LAWSON[line, 0] == FLOW:
                    advance_pullback(rungs, rung, x, source, target, d_x, d_rungs)
                elif LAWSON[line, 0] == GATE:
                    gating_pullback(matrix, gates, gains, x, source, target, d_x, d_matrix, d_gains)
                else:
                    for i in range(x.shape[1]):
                        d_x[source, i] += (h * sixths / 6 if sixths else 1.0) * d_x[target, i]
            add(d_states[t], 1.0, d_x[X])
        tick /= 2
    for p in range(len(matrices)):
        if first[p + 1] > first[p]:
            exponentials_pullback(matrices[p], tick, d_rungs[first[p] : first[p + 1]], d_matrices[p])
    return d_matrices
