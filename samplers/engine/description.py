"""Put into text everything that decides what an operation or a transform computes.

Two objects with one description may stand in for each other. So nothing is taken on trust, not even an Op's own
``__props__``: every attribute is read, and whatever cannot be read in full is ``Indescribable``.
"""

import dis
import hashlib
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from pytensor.compile.builders import SymbolicOp
from pytensor.compile.executor import Function
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.fg import AbstractFunctionGraph
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from scipy import sparse

LIBRARIES = sys.stdlib_module_names | {"bayesmodels", "numba", "numpy", "pandas", "pymc", "pytensor", "scipy", "xarray"}
PLAIN = frozenset({type(None), type(...), bool, int, float, complex, str, bytes, slice, range})
MAX_OBJECTS = 100_000  # beyond this, the user's code has reached into some large package

# What the libraries' Ops work out from their other attributes when they are first run or differentiated.
CACHES = frozenset({
    "_apply_nodes", "_augmented_func", "_connection_pattern", "_fn", "_fn_wrapped", "_frozen_lop", "_frozen_rop",
    "_inner_shape_frozen", "_inner_shape_template", "_lop_op_cache", "_output_sensitivities", "_rop_op_cache", "nfunc",
    "prepare_node_called", "t_call", "t_fn", "ufunc",
})  # fmt: skip
BUILT_PER_CALL = frozenset({"fgraph", "input_types", "output_types"})  # by a SymbolicOp, from the rest of its state
CLASS_BOOKKEEPING = frozenset({"__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl"})
READS_ANYTHING = frozenset({"eval", "exec", "globals", "__import__", "import_module"})


class Indescribable(Exception):
    """Part of an object's state is out of sight."""


def digest(parts: Iterable[Any]) -> str:
    """A short name for a sequence of texts and arrays that is the same in every process."""
    total = hashlib.blake2b(digest_size=16)
    for part in parts:
        if sparse.issparse(part):
            part = digest([part.format, part.shape, *sparse.find(part)])
        if isinstance(part, np.ndarray | np.generic):
            total.update(f"{part.dtype}{part.shape}".encode() + part.tobytes())
        else:
            total.update(f"{part};".encode())
    return total.hexdigest()


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES


def is_library_class(kind: type) -> bool:
    """False for the user's classes, and for those made on the fly, as a CustomDist's is."""
    return is_library(kind.__module__) and getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind


def scalar_part(op: Op) -> Op | None:
    """What an elementwise operation or a reduction does to single numbers. They have no base class in common."""
    return getattr(op, "scalar_op", None)


def is_literal(variable: Variable, number: float) -> bool:
    """Whether a variable is a constant that holds this one number."""
    return isinstance(variable, Constant) and np.ravel(variable.data).tolist() == [number]


def numpy_name(scalar_op: Op | None) -> str:
    """The NumPy or SciPy function that PyTensor declares a scalar operation to be, if any."""
    return (getattr(scalar_op, "nfunc_spec", None) or [""])[0]


def describe(value: Any) -> str:
    """Describe what is made of the libraries' code and of plain values, and so cannot change later."""
    return _Reader(reads_users_code=False).read(value)


def describe_as_it_stands(value: Any) -> str:
    """Describe the user's code too, with all the data that it can reach at this moment."""
    try:
        return _Reader(reads_users_code=True).read(value)
    except RecursionError as error:
        raise Indescribable from error


class _Reader:
    def __init__(self, reads_users_code: bool):
        self.reads_users_code = reads_users_code
        self.seen: dict[int, tuple[int, Any]] = {}  # holding each object, so that its id is not used again

    def read(self, value: Any) -> str:
        if type(value) in PLAIN or isinstance(value, np.generic | np.dtype):
            return repr(value)
        if type(value) in (tuple, list):
            return f"[{', '.join(map(self.read, value))}]"
        if self.reads_users_code:  # which may refer to itself
            if id(value) in self.seen:
                return f"object {self.seen[id(value)][0]}"
            if len(self.seen) > MAX_OBJECTS:
                raise Indescribable
            self.seen[id(value)] = len(self.seen), value
        return f"{type(value).__name__}({self._contents(value)})"

    def _contents(self, value: Any) -> str:
        match value:
            case type() if is_library_class(value) or value.__module__ == "builtins":
                return f"{value.__module__}.{value.__qualname__}"
            case Op():
                return self._operation(value)
            case dict() if type(value) is dict:
                return self.read(list(value.items()))
            case set() | frozenset():
                return str(sorted(map(self.read, value)))
            case AbstractFunctionGraph():
                return digest(self._graph(value))
            case Constant():
                data = value.data
                is_numeric = isinstance(data, np.ndarray) or sparse.issparse(data)
                return self.read(value.type) + (digest([data]) if is_numeric else self.read(data))
            case FunctionType():
                return self._function(value)
            case MethodType():
                return self.read([value.__func__, value.__self__])
            case BuiltinFunctionType() if not isinstance(value.__self__, ModuleType | None):
                return self.read([value.__name__, value.__self__])
            case np.ufunc() if not value.types[0].startswith("O"):  # one on objects wraps a Python function
                return value.__name__
            case np.ndarray() if value.ndim == 0 and value.dtype != object:
                return digest([value])
            case ModuleType() if is_library(value.__name__):
                return value.__name__
            case Function():  # compiled by PyTensor
                raise Indescribable
            case type() | ModuleType() | CodeType() | np.ndarray() | Variable() | property():
                return self._changeable(value)
            case _ if "numba" in sys.modules and sys.modules["numba"].extending.is_jitted(value):
                return self.read([value.py_func, value.targetoptions])
            case staticmethod() | classmethod():
                return self.read(value.__func__)
        return self._instance(value)

    def _changeable(self, value: Any) -> str:
        if not self.reads_users_code:
            raise Indescribable
        match value:
            case type():
                members = {name: x for name, x in vars(value).items() if name not in CLASS_BOOKKEEPING}
                return self.read([value.__name__, value.__bases__, members])
            case ModuleType():
                return self.read({name: x for name, x in vars(value).items() if not name.startswith("__")})
            case CodeType():
                return self.read([value.co_code, value.co_consts, value.co_names, value.co_varnames])
            case property():
                return self.read([value.fget, value.fset])
            case np.ndarray() if type(value) is np.ndarray:
                return self.read(value.tolist()) if value.dtype.hasobject else digest([value])
        return self._instance(value)

    def _operation(self, op: Op) -> str:
        ignored = CACHES if is_library_class(type(op)) else frozenset()
        ignored |= BUILT_PER_CALL if isinstance(op, SymbolicOp) else frozenset()
        state = object.__getstate__(op) or {}
        if isinstance(state, dict):  # it is a pair where there are __slots__
            state = [item for item in state.items() if item[0] not in ignored]
        return self.read([type(op), state])

    def _graph(self, graph: AbstractFunctionGraph) -> Iterator[Any]:
        names = {variable: i for i, variable in enumerate(graph.inputs)}
        yield self.read([variable.type for variable in graph.inputs])

        def name(variable: Variable) -> int | str:
            return names[variable] if variable in names else self.read(variable)

        for node in toposort(graph.outputs):
            yield self.read(node.op), [*map(name, node.inputs)]
            names |= {variable: len(names) + i for i, variable in enumerate(node.outputs)}
        yield [*map(name, graph.outputs)]

    def _function(self, function: FunctionType) -> str:
        try:
            closure = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError as error:  # a variable that has no value yet
            raise Indescribable from error
        code, module = function.__code__, function.__globals__.get("__name__", "")
        held = [closure, function.__defaults__, function.__kwdefaults__]
        if is_library(module):
            is_declared = getattr(sys.modules[module], code.co_qualname, None) is function
            return self.read([module, code.co_qualname, code.co_firstlineno, None if is_declared else held])
        if not self.reads_users_code:
            raise Indescribable
        used = {name: function.__globals__[name] for name in _names_in(code) if name in function.__globals__}
        return self.read([code, held, used, vars(function)])

    def _instance(self, value: Any) -> str:
        """Any other object is what it would be pickled as."""
        try:
            recipe = value.__reduce_ex__(4)
        except Exception as error:  # objects refuse to be pickled in all manner of ways
            raise Indescribable from error
        if not isinstance(recipe, str):
            return self.read([list(part) if isinstance(part, Iterator) else part for part in recipe])
        module = getattr(value, "__module__", None)
        if is_library(module):
            return f"{module}.{recipe}"
        if hasattr(value, "__wrapped__"):  # as by functools.cache
            return self.read(value.__wrapped__)
        raise Indescribable


def _names_in(code: CodeType) -> list[str]:
    """The global names that some code, or code inside it, may read."""
    imported = [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    if not all(map(is_library, imported)) or READS_ANYTHING & set(code.co_names):
        raise Indescribable
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in _names_in(part)]
    return [*code.co_names, *inner]
