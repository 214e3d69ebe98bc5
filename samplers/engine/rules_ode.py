"""PyMC's differential equations, by PyMC's own solver and tolerances, with the right-hand side as machine code.

Four fifths of that Op's time go into calling a PyTensor function from Python, a thousand times for each solution. A
solver of our own would be quicker still, but its errors would not be PyMC's, and so could not be checked against them.
"""

import warnings
import weakref
from collections.abc import Callable

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.ode import DifferentialEquation
from pytensor.graph.basic import Apply
from pytensor.graph.replace import graph_replace
from scipy.integrate import odeint

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.batching import Kernel, at_point, batch_size, rule
from bayesmodels.samplers.engine.compiling import forgiving_cache, looped

type System = Callable[[Array, float, Array], Array]
"""The rates of the states and of their sensitivities, given those, the time, and the first states and parameters."""

TRIALS, TOLERANCE = 8, 1e-10

_SYSTEMS: dict[int, System | None] = {}  # by each Op's identity, since two that compare equal can differ


@rule.register
def _solved(op: DifferentialEquation, node: Apply) -> Kernel:
    if id(op) not in _SYSTEMS:
        _SYSTEMS[id(op)] = _checked_system(op) if type(op) is DifferentialEquation else None
        weakref.finalize(op, _SYSTEMS.pop, id(op)).atexit = False
    if (system := _SYSTEMS[id(op)]) is None:
        return looped(op, node)

    def solve(first: Array, theta: Array) -> Array:
        given = np.concatenate([first, theta], dtype=float)
        return odeint(system, np.concatenate([first, op._sens_ic]), op._augmented_times, args=(given,))[1:]

    def kernel(*inputs: Array) -> list[Array]:
        paths = np.stack([solve(*[at_point(x, i) for x in inputs]) for i in range(batch_size(inputs))], axis=-1)
        return [paths[:, : op.n_states], paths[:, op.n_states :].reshape(op.n_times, op.n_states, op.n_p, -1)]

    return kernel


def _checked_system(op: DifferentialEquation) -> System | None:
    """None unless it is the system that PyMC compiled. The user's function may have changed its mind since then."""
    rng = np.random.default_rng(0)
    sizes = op.n_states * (1 + op.n_p), op.n_p
    times = rng.uniform(op._augmented_times.min(), op._augmented_times.max(), TRIALS)
    trials = [(rng.lognormal(size=sizes[0]), float(t), rng.lognormal(size=sizes[1])) for t in times]
    try:
        with forgiving_cache(), warnings.catch_warnings(action="ignore"):
            system = _compiled(op)
            ours, theirs = ([rates(*trial) for trial in trials] for rates in (system, op._system))
    except Exception:  # the user's function may fail in any way, and PyMC's route does not need it
        return None
    is_same = np.isfinite(theirs).any() and np.allclose(ours, theirs, TOLERANCE, TOLERANCE, equal_nan=True)
    return system if is_same else None


def _compiled(op: DifferentialEquation) -> System:
    import numba

    count = op.n_states
    y, t, given = pt.vector(dtype="float64", shape=(count,)), pt.dscalar(), pt.vector(dtype="float64", shape=(op.n_p,))
    whole = pt.vector(dtype="float64", shape=(count * (1 + op.n_p),))
    rates = op.func(y, t, given[count:])
    rates = pt.stack(rates) if isinstance(rates, list | tuple) else pt.atleast_1d(rates)
    # By the chain rule, a sensitivity changes through the states and directly.
    sensitivities = whole[count:].reshape((count, op.n_p))
    slopes = [pt.grad(rates[i], [y, given], disconnected_inputs="ignore") for i in range(count)]
    changes = [(by_state[:, None] * sensitivities).sum(0) + directly for by_state, directly in slopes]
    outputs = graph_replace(pt.concatenate([rates, *changes]), {y: whole[:count]}, strict=False)
    function = pytensor.function([whole, t, given], outputs, mode="NUMBA", on_unused_input="ignore").vm.jit_fn
    return numba.njit(lambda whole, t, given: function(whole, np.asarray(t), given)[0])
