"""The PyMC model that a user means, and a copy of it that later changes cannot reach."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, cast

import pymc as pm
from pymc.logprob.transforms import Transform
from pymc.model.core import MODEL_MANAGER
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable, clone_get_equiv
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import graph_inputs

from bayesmodels.samplers.engine.description import Indescribable, describe
from bayesmodels.samplers.engine.structure import detached


def as_pymc(model: Any, refusal: str = "Expected a pm.Model, not {}.") -> pm.Model:
    """A PyMC model as it is, or the one that a Bambi model builds."""
    if "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model):
        if not model.built:
            model.build()
        return model.backend.model
    if not isinstance(model, pm.model.core.BaseModel):
        raise TypeError(refusal.format(type(model).__name__))
    return model


def given_or_open(model: Any) -> pm.Model:
    """For an argument that the user may leave out. Elsewhere None is a slip, such as a function with no ``return``."""
    model = pm.Model.get_context(error_if_none=False) if model is None else model
    return as_pymc(model, "Expected a pm.Model or an open `with` block, not {}.")


@contextmanager
def outside_any_block() -> Iterator[None]:
    """Hide the user's open ``with`` blocks, or a model that their function builds would add its variables to them."""
    blocks, MODEL_MANAGER.active_contexts = MODEL_MANAGER.active_contexts, []
    try:
        yield
    finally:
        MODEL_MANAGER.active_contexts = blocks


def model_and_setting[T](model: Any, setting: T | None, default: T) -> tuple[pm.Model, T]:
    """The first two arguments of a call such as ``fit(model, "smc")``, which in a ``with`` block is ``fit("smc")``."""
    if setting is None and isinstance(model, str | list | tuple):
        model, setting = None, cast(T, model)
    return given_or_open(model), default if setting is None else setting


def snapshot(model: pm.Model) -> pm.Model:
    """A copy with data of its own. PyMC's ``clone_model`` shares arrays, and refuses a model with an ``initval``."""
    held = [*model.named_vars.values(), *model.rvs_to_values.values(), *model.rvs_to_initial_values.values()]
    variables = [x for x in [*held, *model.dim_lengths.values()] if isinstance(x, Variable)]
    roots = {root: detached(root) for root in graph_inputs(variables)}
    shared = {root: copy for root, copy in roots.items() if isinstance(root, SharedVariable)}
    copies = clone_get_equiv(list(roots), variables, copy_inputs=False, copy_orphans=False, memo=roots)
    twin = object.__new__(type(model))

    def copy_of(part: Any) -> Any:
        match part:
            case Variable():
                return copies.get(part, part)
            case dict():
                return type(part)({copy_of(key): copy_of(value) for key, value in part.items()})
            case list():
                return type(part)([*map(copy_of, part)])
            case MethodType() if part.__self__ is model:
                return MethodType(part.__func__, twin)
        return part

    vars(twin).update({name: copy_of(part) for name, part in vars(model).items() if name != "_cache"})
    for rv in model.free_RVs:
        if _holds_data(transform := model.rvs_to_transforms[rv], rv, model.rvs_to_values[rv]):
            twin.rvs_to_transforms[copies[rv]] = _OnCopies(transform, shared)
    return twin


def _holds_data(transform: Any, rv: Variable, value: Variable) -> bool:
    """Whether a transform reads a ``pm.Data`` that it is not handed, as a Wishart's does for its size."""
    try:
        describe(transform)
    except Indescribable:
        graph = transform.backward(value, *[x.type() for x in rv.owner.inputs])
        return any(isinstance(x, SharedVariable) for x in graph_inputs([graph]))
    return False


class _OnCopies(Transform):
    def __init__(self, transform: Transform, copies: dict[Variable, Variable]):
        self.transform, self.copies = transform, copies
        self.name, self.ndim_supp = transform.name, transform.ndim_supp

    def forward(self, *inputs: Variable) -> Variable:
        return graph_replace(self.transform.forward(*inputs), self.copies, strict=False)

    def backward(self, *inputs: Variable) -> Variable:
        return graph_replace(self.transform.backward(*inputs), self.copies, strict=False)

    def log_jac_det(self, *inputs: Variable) -> Variable:
        return graph_replace(self.transform.log_jac_det(*inputs), self.copies, strict=False)
