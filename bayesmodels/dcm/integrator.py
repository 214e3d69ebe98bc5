"""From parameters to BOLD and back: the experiment as arrays, the prediction, and its exact gradient."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesmodels.dcm import equations, switched
from bayesmodels.dcm.switched import kernel
from bayesmodels.samplers.base import Array

MAX_BOLD = 1e6  # percent; beyond it the system has diverged


class Experiment(NamedTuple):
    """All that a prediction needs besides the free parameters."""

    theta: Array
    """The whole parameter vector (see ``equations.unpack``)."""
    free: Array
    """Where the free parameters go in it."""
    gates: Array
    """For each entry of D: its row and column in the system, the gating state, and whether it is a log."""
    patterns: Array
    """The distinct values of the input vector."""
    steps: Array
    """The pattern and level of each step."""
    samples: Array
    """After how many steps each region is read in each scan: regions by scans."""
    mirrors: Array
    """Unit vectors. The time series are reflected in each, which sets the confounds apart."""
    settings: Array
    """The tick and echo time in seconds; whether the model is bilinear; whether it has two states."""


def experiment(arrays: Iterable[ArrayLike]) -> Experiment:
    """Of writable C arrays, so that Numba compiles each kernel for one signature."""
    return Experiment(*(np.array(array, order="C") for array in arrays))


@kernel
def settings_of(e: Experiment) -> tuple[float, float, bool, bool]:
    return e.settings[0], e.settings[1], e.settings[2] > 0, e.settings[3] > 0


def schedule(inputs: Array, dt: float, read_at: Array, longest: float) -> tuple[Array, Array, Array, float]:
    """Cut the session into steps of at most ``longest`` seconds that end at each change of input and reading.

    ``read_at`` holds bins. Returns the patterns, steps and samples of an Experiment, and the tick.
    """
    split = 2 ** max(0, math.ceil(math.log2(dt / longest)))
    top = max(0, math.floor(math.log2(longest * split / dt)))
    changes = np.append(0, 1 + np.flatnonzero((inputs[1:] != inputs[:-1]).any(axis=1)))
    patterns, pattern_after = np.unique(inputs[changes], axis=0, return_inverse=True)
    events = np.union1d(changes[changes <= read_at.max()], read_at)
    ticks = np.diff(events) * split
    # Whole steps of the top level, and one for each binary digit of the rest. The short ones come first,
    # where a change of input has just stirred the system.
    counts = np.column_stack([*((ticks >> level) & 1 for level in range(top)), ticks >> top])
    pattern = pattern_after.ravel()[np.searchsorted(changes, events[:-1], side="right") - 1]
    kinds = np.stack(np.broadcast_arrays(pattern[:, None], np.arange(top + 1)), axis=-1)
    steps = np.repeat(kinds.reshape(-1, 2), counts.ravel(), axis=0)
    samples = np.append(0, np.cumsum(counts.sum(axis=1)))[np.searchsorted(events, read_at)]
    return patterns, steps, samples, dt / split


@kernel
def reflect(series: Array, mirrors: Array, direction: int) -> None:
    """Reflect each row of ``series`` in each mirror, in place. Direction -1 undoes direction 1."""
    for turn in range(len(mirrors)):
        k = turn if direction > 0 else len(mirrors) - 1 - turn
        for r in range(len(series)):
            along = 0.0
            for t in range(series.shape[1]):
                along += mirrors[k, t] * series[r, t]
            for t in range(series.shape[1]):
                series[r, t] -= 2 * along * mirrors[k, t]


@kernel
def forward(values: Array, e: Experiment) -> tuple:
    """BOLD (regions by scans), whether it stayed finite, and the workings that the gradient needs."""
    tick, echo_time, bilinear, two_state = settings_of(e)
    n, scans = e.samples.shape
    theta = e.theta.copy()
    for k in range(len(e.free)):
        theta[e.free[k]] = values[k]
    parameters = equations.unpack(theta, n, e.patterns.shape[1])
    matrices = equations.system(parameters, e.patterns, bilinear, two_state)
    linear = switched.solve(matrices, e.gates, parameters.gains, e.steps, tick)
    vessels = equations.balloon(linear.states, e.steps[: 0 if bilinear else len(e.steps)], tick, parameters.transit)
    states, stages, ratio = linear.states, vessels.stages, math.exp(theta[-1])
    bold, slopes, finite = np.empty((n, scans)), np.empty((n, scans, 3)), True
    for r in range(n):
        for scan in range(scans):
            t = e.samples[r, scan]
            if bilinear:
                v, q = math.exp(states[t, 3 * n + r]), math.exp(states[t, 4 * n + r])
            else:
                v, q = stages[4 * t, r, 0], stages[4 * t, r, 1]
            bold[r, scan], by_v, by_q, slopes[r, scan, 2] = equations.signal(v, q, ratio, echo_time)
            slopes[r, scan, 0], slopes[r, scan, 1] = (by_v * v, by_q * q) if bilinear else (by_v, by_q)
            finite &= abs(bold[r, scan]) < MAX_BOLD
    return bold, finite, (parameters, matrices, linear, vessels, slopes)


@kernel
def prediction(values: Array, e: Experiment) -> Array:
    """Reflected BOLD, regions by scans.

    Where the equations have no solution (activity explodes, or blood flow falls to zero) it is infinite,
    so that any data have zero likelihood.
    """
    bold, finite, _ = forward(values, e)
    reflect(bold, e.mirrors, 1)
    if not finite:
        bold.fill(math.inf)
    return bold


@kernel
def gradient(values: Array, d_reflected: Array, e: Experiment) -> Array:
    """The gradient of ``sum(d_reflected * prediction)`` by the values, or zero where it diverges."""
    tick, _, bilinear, two_state = settings_of(e)
    n, scans = e.samples.shape
    _, finite, (parameters, matrices, linear, vessels, slopes) = forward(values, e)
    d_values, d_theta, d_bold = np.zeros(len(values)), np.zeros(len(e.theta)), d_reflected.copy()
    if not finite:
        return d_values
    reflect(d_bold, e.mirrors, -1)
    d_parameters = equations.unpack(d_theta, n, e.patterns.shape[1])
    d_states, d_ends = np.zeros(linear.states.shape), np.zeros((0 if bilinear else len(e.steps) + 1, n, 2))
    for r in range(n):
        for scan in range(scans):
            t = e.samples[r, scan]
            d_theta[-1] += d_bold[r, scan] * slopes[r, scan, 2]
            for k in range(2):
                if bilinear:
                    d_states[t, (3 + k) * n + r] += d_bold[r, scan] * slopes[r, scan, k]
                else:
                    d_ends[t, r, k] += d_bold[r, scan] * slopes[r, scan, k]
    if not bilinear:
        equations.balloon_pullback(e.steps, tick, parameters.transit, vessels, d_ends, d_states, d_parameters.transit)
    d_matrices = switched.solve_pullback(
        matrices, e.gates, parameters.gains, e.steps, tick, linear, d_states, d_parameters.gains
    )
    equations.system_pullback(parameters, e.patterns, bilinear, two_state, matrices, d_matrices, d_parameters)
    for k in range(len(e.free)):
        d_values[k] = d_theta[e.free[k]]
    return d_values
