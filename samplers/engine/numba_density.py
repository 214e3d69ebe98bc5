"""The density as machine code for one point at a time, in the form that nutpie calls.

It reaches into nutpie and into PyTensor's Numba backend. The code is
compiled once per structure and kept on disk; a model's numbers reach it through a pointer.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
import pyarrow
import pytensor
import pytensor.tensor as pt
from cachetools import LRUCache
from numba.extending import intrinsic
from nutpie.compile_pymc import CompiledPyMCModel
from pytensor.graph import rewrite_graph
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import toposort
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS, compile_numba_function_src
from pytensor.tensor.rewriting.subtensor import bool_idx_to_nonzero
from pytensor.tensor.type import TensorType

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.engine.blueprint import Blueprint, per_structure
from bayesmodels.samplers.engine.compiling import forgiving_cache
from bayesmodels.samplers.engine.description import digest
from bayesmodels.samplers.engine.function import Function, derivatives
from bayesmodels.samplers.engine.layout import Layout
from bayesmodels.samplers.engine.rewrites import economise, stabilise
from bayesmodels.samplers.engine.structure import structure_of

_COMPILED: LRUCache[tuple[str, int], tuple[Any, Function]] = LRUCache(64)
_DOUBLES = numba.types.CPointer(numba.float64)

# `table` lists the address and the shape of each array. A positive status is a divergence to nutpie.
_SOURCE = """
def logp(size, point, gradient, value, user_data):
    table = carray(user_data, {entries}, np.int64)
    x = carray(point, size)
    arguments = ({arguments},)
    try:
        result = function(*arguments)
    except Exception:
        return 1
    value[0], i = result[0].item(), 0
{outputs}
    for i in range(size):
        if not np.isfinite(gradient[i]):
            return 3
    return 0 if np.isfinite(value[0]) else 4
"""
_OUTPUT = """
    for slope in result[{}].flat:
        gradient[i] = slope
        i += 1
"""


def for_nutpie(
    layout: Layout, blueprint: Blueprint, data: list[Array], start: Callable[[int], Array]
) -> CompiledPyMCModel:
    """A model for ``nutpie.sample`` whose one variable, ``x``, is the flat vector."""
    (logp, prepare), numbers = _machine_code(blueprint)
    prepared = prepare.bind(*data, *numbers)()
    arrays = [np.array(x[0], dtype, order="C") for x, dtype in zip(prepared, logp.dtypes, strict=True)]
    entries = [n for name in layout.names for n in (layout.slices[name].start, *layout.shapes[name])]
    table = np.array(entries + [n for x in arrays for n in (x.ctypes.data, *x.shape)], np.int64)
    return CompiledPyMCModel(
        compiled_logp_func=logp,
        compiled_expand_func=_expander(),
        initial_point_func=start,
        user_data=table,
        shared_data=dict(enumerate(arrays)),  # which keeps them alive
        shared_var_keys={},
        n_expanded=layout.size,
        shape_info=(["x"], [slice(0, layout.size)], [(layout.size,)]),
        logp_func=None,
        expand_func=None,
        dims={},
        _n_dim=layout.size,
        _shapes={"x": (layout.size,)},
        _coords={},
    )


def kept_draws(trace: Any, tune: int, statistics: Iterable[str]) -> tuple[Array, dict[str, Array]]:
    """The points and some statistics in nutpie's raw trace, by chain and draw. Its own labelling takes far longer."""
    points, stats = trace.get_arrow_trace()

    def kept(chains: Sequence[Any], name: str) -> Array:
        columns = [pyarrow.array(chain.column(name)).slice(tune) for chain in chains]
        if name == "x":
            return np.array([column.flatten().to_numpy().reshape(len(column), -1) for column in columns])
        return np.array([column.to_numpy(zero_copy_only=False) for column in columns])

    return kept(points, "x"), {name: kept(stats, name) for name in statistics}


@per_structure
def _machine_code(blueprint: Blueprint) -> tuple[tuple[Any, Function], list[Array]]:
    structure = structure_of([*blueprint.values, *blueprint.slots], [blueprint.total(blueprint.names)])
    count = len(blueprint.values)
    compiled = {} if structure.opaque or blueprint.is_sure else _COMPILED
    if (structure.digest, count) not in compiled:
        sources, slots, (log_joint,) = structure.rebuild()
        fixed = [*sources[count:], *slots]
        compiled[structure.digest, count] = _compile(sources[:count], fixed, log_joint, blueprint.is_sure)
    return compiled[structure.digest, count], structure.numbers


def _compile(values: list[Variable], slots: list[Variable], log_joint: Variable, sure: bool) -> tuple[Any, Function]:
    (log_joint,) = stabilise([log_joint])
    outputs = economise(stabilise([log_joint, *derivatives(log_joint, values)]))
    # Numba would find a mask's indices anew at every point.
    outputs = rewrite_graph(outputs, include=(), custom_rewrite=in2out(bool_idx_to_nonzero), clone=False)
    data = _from_data_alone(values, outputs)
    stand_ins = [pt.tensor(dtype=x.type.dtype, shape=getattr(x.type, "shape", ())) for x in data]
    as_typed = [
        s if isinstance(x.type, TensorType) else pt.scalar_from_tensor(s) for x, s in zip(data, stand_ins, strict=True)
    ]
    outputs = graph_replace(outputs, dict(zip(data, as_typed, strict=True)), strict=False)
    # Arithmetic in place is miscompiled once it is inlined in our wrapper, where it gave an ARMA model a NaN slope.
    mode = pytensor.compile.get_mode("NUMBA").including("local_check_parameter_to_ninf_switch")
    mode = mode.excluding("inplace_elemwise")

    arguments, entry = [], 0
    for variable in [*values, *stand_ins]:
        shape = "(" + "".join(f"table[{entry + 1 + axis}], " for axis in range(variable.ndim)) + ")"
        if variable not in values:
            arguments.append(f"carray(pointer(table[{entry}]), {shape}, np.{np.dtype(variable.dtype).name})")
        else:
            array = f"carray(pointer(x.ctypes.data + 8 * table[{entry}]), {shape}, np.float64)"
            arguments.append(array if variable.dtype == "float64" else f"{array}.astype(np.{variable.dtype})")
        entry += 1 + variable.ndim
    copies = "".join(_OUTPUT.format(i + 1) for i in range(len(values)))
    source = _SOURCE.format(
        entries=entry, arguments=", ".join(arguments).replace("np.bool", "np.bool_"), outputs=copies
    )

    # The warning is that a user's Op cannot be cached.
    with forgiving_cache(), warnings.catch_warnings(action="ignore", category=numba.NumbaWarning):
        function = pytensor.function([*values, *stand_ins], outputs, mode=mode, on_unused_input="ignore").vm.jit_fn
        known_as = CACHED_SRC_FUNCTIONS.get(function.py_func)
        scope = {
            "function": function,
            "carray": numba.carray,
            "pointer": _pointer,
            "np": np,
            "__name__": __name__,
        }
        logp = compile_numba_function_src(source, "logp", scope, cache_key=known_as and digest([known_as, source]))
        signature = numba.int64(numba.uint64, _DOUBLES, _DOUBLES, _DOUBLES, numba.types.voidptr)
        logp = numba.cfunc(signature, cache=bool(known_as))(logp)
    logp.dtypes = [variable.dtype for variable in stand_ins]
    return logp, Function([], data, slots, random=True, sure=sure)


def _from_data_alone(values: Sequence[Variable], outputs: Sequence[Variable]) -> list[Variable]:
    """The last results that need no parameter, such as the log factorials of counts. They are computed once."""
    varies, found = set(values), dict[Variable, None]()
    for node in toposort(outputs):
        if not varies.isdisjoint(node.inputs):
            varies.update(node.outputs)
            found.update({x: None for x in node.inputs if x not in varies})
    found.update({x: None for x in outputs if x not in varies})
    return [x for x in found if not isinstance(x, Constant) and hasattr(x.type, "dtype")]


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.int64), generate


@cache
def _expander() -> Any:
    """What nutpie stores of each draw: the point itself."""
    signature = numba.int64(numba.uint64, numba.uint64, _DOUBLES, _DOUBLES, numba.types.voidptr)
    with forgiving_cache():
        return numba.cfunc(signature, cache=True)(_copy_point)


def _copy_point(size: Any, _size: Any, point: Any, out: Any, _user_data: Any) -> int:
    for i in range(size):
        out[i] = point[i]
    return 0
