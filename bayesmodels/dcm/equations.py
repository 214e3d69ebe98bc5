"""The equations of DCM for fMRI, and their pullbacks (see ``switched``).

With ``G = A + sum_k u_k B_k + sum_j z_j D_j``, in each region::

    one state     dz_i/dt = -exp(G_ii) z_i / 2 + sum_j G_ij z_j + (C u)_i / 16
    two states    dz_i/dt = -z_i / 2 - W_ii w_i + sum_j W_ij z_j + (C u)_i / 16,  W = exp(G) / 8
                  dw_i/dt = z_i - w_i
    flow          ds/dt = z - kappa s - gamma (f - 1),  df/dt = s
    balloon       tau dV/dt = f - V^(1/alpha),  tau dq/dt = f E(f) / E0 - V^(1/alpha) q / V

All but the balloon and the gates ``D`` is linear while the inputs stay the same. SPM's *bilinear* model
expands everything about rest, so there the balloon is linear too, in ``ln f``, ``ln V`` and ``ln q``.

The states come in blocks of one per region: z, s, f - 1, then ln V and ln q if bilinear, then w if there are
two states, and last the constant 1.
"""

import math
from typing import NamedTuple

import numpy as np

from bayesmodels.dcm.switched import kernel
from bayesmodels.samplers.base import Array

SIGNAL_DECAY = 0.64  # kappa, Hz
AUTOREGULATION = 0.32  # gamma
TRANSIT_TIME = 2.0  # tau, s
STIFFNESS = 0.32  # alpha; `emptying` relies on this value
EXTRACTION = 0.4  # E0, the share of oxygen extracted at rest
RESTING_VOLUME = 4.0  # percent
FREQUENCY_OFFSET, RELAXATION_SLOPE = 40.3, 25.0  # Hz
INPUT_GAIN = 1 / 16

LOG_UNEXTRACTED = math.log(1 - EXTRACTION)
DELIVERY_SLOPE = 1 + (1 - EXTRACTION) * LOG_UNEXTRACTED / EXTRACTION


class Parameters(NamedTuple):
    """Views of the parameter vector. ``gains`` has the entries of D that exist."""

    a: Array
    b: Array
    c: Array
    gains: Array
    transit: Array
    decay: Array
    epsilon: Array


class Vessels(NamedTuple):
    stages: Array
    """Volume, deoxyhaemoglobin and the rate of emptying at each Runge-Kutta stage. Step ``t`` starts at row ``4 t``."""
    flow: Array
    """At each half step, like ``left``, the share of oxygen that is left in the blood."""
    left: Array


@kernel
def unpack(theta: Array, n: int, m: int) -> Parameters:
    """For ``n`` regions and ``m`` inputs."""
    b, c, d, end = n * n, n * n * (m + 1), n * n * (m + 1) + n * m, len(theta)
    matrices = theta[:b].reshape((n, n)), theta[b:c].reshape((n, n, m)), theta[c:d].reshape((n, m))
    gains, transit = theta[d : end - n - 2], theta[end - n - 2 : end - 2]
    return Parameters(*matrices, gains, transit, theta[end - 2 : end - 1], theta[end - 1 :])


@kernel
def connection(
    parameters: Parameters, inputs: Array, z: int, j: int, bilinear: bool, two_state: bool
) -> tuple[float, float, float]:
    """The connection to region ``z`` from ``j`` in Hz, and its derivatives with respect to A and the modulation."""
    a, own, modulation = parameters.a[z, j], z == j, 0.0
    for k in range(len(inputs)):
        modulation += inputs[k] * parameters.b[z, j, k]
    if not (own or two_state):
        return a + modulation, 1.0, 1.0
    resting = (-1.0 if own else 1.0) * math.exp(a) / (8 if two_state else 2)
    rate = resting * (1 + modulation if bilinear else math.exp(modulation))
    return rate, rate, resting if bilinear else rate


@kernel
def system(parameters: Parameters, patterns: Array, bilinear: bool, two_state: bool) -> Array:
    """The matrix of the linear part, for each pattern of inputs."""
    c, transit, decay = parameters.c, parameters.transit, parameters.decay
    n, m = c.shape
    inhibitory = n * (5 if bilinear else 3)
    size = inhibitory + n * two_state + 1
    matrices = np.zeros((len(patterns), size, size))
    for p in range(len(patterns)):
        rates = matrices[p]
        for z in range(n):
            s, f, v, q, w = n + z, 2 * n + z, 3 * n + z, 4 * n + z, inhibitory + z
            for j in range(n):
                source = w if two_state and j == z else j
                rates[z, source] = connection(parameters, patterns[p], z, j, bilinear, two_state)[0]
            for k in range(m):
                rates[z, -1] += INPUT_GAIN * c[z, k] * patterns[p, k]
            if two_state:
                rates[z, z], rates[w, z], rates[w, w] = -0.5, 1.0, -1.0
            rates[s, z], rates[s, s], rates[s, f] = 1.0, -SIGNAL_DECAY * math.exp(decay[0]), -AUTOREGULATION
            rates[f, s] = 1.0
            if bilinear:
                speed = math.exp(-transit[z]) / TRANSIT_TIME
                rates[v, f], rates[v, v] = speed, -speed / STIFFNESS
                rates[q, f] = speed * DELIVERY_SLOPE
                rates[q, v], rates[q, q] = speed * (1 - 1 / STIFFNESS), -speed
    return matrices


@kernel
def system_pullback(
    parameters: Parameters, patterns: Array, bilinear: bool, two_state: bool,
    matrices: Array, d_matrices: Array, d_parameters: Parameters,
) -> None:  # fmt: skip
    d_a, d_b, d_c, _, d_transit, d_decay, _ = d_parameters
    n, m = d_c.shape
    for p in range(len(patterns)):
        rates, d_rates = matrices[p], d_matrices[p]
        for z in range(n):
            for j in range(n):
                d_rate = d_rates[z, len(rates) - 1 - n + z if two_state and j == z else j]
                _, by_a, by_modulation = connection(parameters, patterns[p], z, j, bilinear, two_state)
                d_a[z, j] += d_rate * by_a
                for k in range(m):
                    d_b[z, j, k] += d_rate * by_modulation * patterns[p, k]
            for k in range(m):
                d_c[z, k] += d_rates[z, -1] * INPUT_GAIN * patterns[p, k]
            d_decay[0] += d_rates[n + z, n + z] * rates[n + z, n + z]
            if bilinear:
                for row in (3 * n + z, 4 * n + z):
                    for j in range(2 * n + z, 5 * n, n):
                        d_transit[z] -= d_rates[row, j] * rates[row, j]


@kernel
def emptying(volume: float) -> float:
    """Outflow per unit of volume, ``V^(1/alpha - 1) = V^2.125``. Square roots are quicker than a power."""
    return volume * volume * math.sqrt(math.sqrt(math.sqrt(volume)))


# Runge-Kutta's four stages: which of the step's three flows each uses, its weight, and where the next lies.
FLOW_AT, WEIGHT, REACH = (0, 1, 1, 2), (1 / 6, 1 / 3, 1 / 3, 1 / 6), (0.5, 0.5, 1.0, 0.0)


@kernel
def balloon(states: Array, steps: Array, tick: float, transit: Array) -> Vessels:
    """Volume and deoxyhaemoglobin, driven by the flow in ``states``."""
    n = len(transit)
    flow, left = np.empty((2 * len(steps) + 1, n)), np.empty((2 * len(steps) + 1, n))
    for t in range(len(steps) + 1):
        for r in range(n):
            flow[2 * t, r] = 1 + states[t, 2 * n + r]
            if t:  # the cubic through both ends, whose slopes are the signal s
                bend = tick * (1 << steps[t - 1, 1]) * (states[t - 1, n + r] - states[t, n + r]) / 8
                flow[2 * t - 1, r] = (flow[2 * t - 2, r] + flow[2 * t, r]) / 2 + bend
    for t in range(len(flow)):
        for r in range(n):
            left[t, r] = math.exp(LOG_UNEXTRACTED / flow[t, r]) if flow[t, r] > 0 else math.nan
    stages, speed = np.empty((4 * len(steps) + 1, n, 3)), np.empty(n)
    for r in range(n):
        stages[0, r, 0], stages[0, r, 1], speed[r] = 1.0, 1.0, tick * math.exp(-transit[r]) / TRANSIT_TIME
    for t in range(len(steps)):
        for r in range(n):
            h = speed[r] * (1 << steps[t, 1])
            v = v_start = v_end = stages[4 * t, r, 0]
            q = q_start = q_end = stages[4 * t, r, 1]
            for k in range(4):
                out = emptying(v)
                f = flow[2 * t + FLOW_AT[k], r]
                unused = left[2 * t + FLOW_AT[k], r]
                stages[4 * t + k, r, 0], stages[4 * t + k, r, 1], stages[4 * t + k, r, 2] = v, q, out
                v_change, q_change = h * (f - out * v), h * (f * (1 - unused) / EXTRACTION - out * q)
                v_end, q_end = v_end + WEIGHT[k] * v_change, q_end + WEIGHT[k] * q_change
                v, q = v_start + REACH[k] * v_change, q_start + REACH[k] * q_change
            stages[4 * t + 4, r, 0], stages[4 * t + 4, r, 1] = v_end, q_end
    return Vessels(stages, flow, left)


@kernel
def balloon_pullback(
    steps: Array, tick: float, transit: Array, solution: Vessels, d_ends: Array, d_states: Array, d_transit: Array
) -> None:
    """``d_ends[t, r]`` is the gradient with respect to V and q after ``t`` steps."""
    stages, flow, left = solution
    n, d_flow, speed = len(transit), np.zeros(flow.shape), np.empty(len(transit))
    for r in range(n):
        speed[r] = tick * math.exp(-transit[r]) / TRANSIT_TIME
    for t in range(len(steps) - 1, -1, -1):
        for r in range(n):
            h = speed[r] * (1 << steps[t, 1])
            d_v_start = d_v_end = d_ends[t + 1, r, 0]
            d_q_start = d_q_end = d_ends[t + 1, r, 1]
            d_v = d_q = d_log_h = 0.0
            for k in range(3, -1, -1):
                v, q, out = stages[4 * t + k, r, 0], stages[4 * t + k, r, 1], stages[4 * t + k, r, 2]
                f, unused = flow[2 * t + FLOW_AT[k], r], left[2 * t + FLOW_AT[k], r]
                d_v_rate = h * (WEIGHT[k] * d_v_end + REACH[k] * d_v)
                d_q_rate = h * (WEIGHT[k] * d_q_end + REACH[k] * d_q)
                d_log_h += d_v_rate * (f - out * v) + d_q_rate * (f * (1 - unused) / EXTRACTION - out * q)
                slope = (1 - unused + unused * LOG_UNEXTRACTED / f) / EXTRACTION
                d_flow[2 * t + FLOW_AT[k], r] += d_v_rate + d_q_rate * slope
                d_v = -out * (d_v_rate / STIFFNESS + d_q_rate * ((1 / STIFFNESS - 1) * q / v))
                d_q = -out * d_q_rate
                d_v_start, d_q_start = d_v_start + d_v, d_q_start + d_q
            d_transit[r] -= d_log_h
            d_ends[t, r, 0] += d_v_start
            d_ends[t, r, 1] += d_q_start
            d_middle = d_flow[2 * t + 1, r]
            d_flow[2 * t, r] += d_middle / 2
            d_states[t + 1, 2 * n + r] += d_flow[2 * t + 2, r] + d_middle / 2
            d_states[t, n + r] += d_middle * tick * (1 << steps[t, 1]) / 8
            d_states[t + 1, n + r] -= d_middle * tick * (1 << steps[t, 1]) / 8


@kernel
def signal(v: float, q: float, ratio: float, echo_time: float) -> tuple[float, float, float, float]:
    """BOLD in percent, and its derivatives by V, q and the log of the intra- to extravascular ``ratio``."""
    k1 = RESTING_VOLUME * 4.3 * FREQUENCY_OFFSET * EXTRACTION * echo_time
    k2 = RESTING_VOLUME * ratio * RELAXATION_SLOPE * EXTRACTION * echo_time
    k3 = RESTING_VOLUME * (1 - ratio)
    by_log_ratio = k2 * (1 - q / v) - RESTING_VOLUME * ratio * (1 - v)
    return k1 * (1 - q) + k2 * (1 - q / v) + k3 * (1 - v), k2 * q / v**2 - k3, -k1 - k2 / v, by_log_ratio
