"""The integrator as a PyTensor Op. The experiment's arrays are its inputs, so subjects share one graph."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_default_op_cache_key

from bayesmodels.dcm import equations, integrator, switched
from bayesmodels.dcm.integrator import Experiment, experiment, gradient, prediction
from bayesmodels.samplers.base import Array
from bayesmodels.samplers.batching import Kernel, batch_size, rule, same_for_all


def cost(e: Experiment) -> float:
    """About how many nanoseconds one prediction takes."""
    n, bilinear = len(e.samples), e.settings[2]
    size = n * (3 + 2 * bilinear + e.settings[3]) + 1
    per_step = size**2 / 4 * (8 if len(e.gates) else 1) + (0 if bilinear else 40 * n)
    return float(len(e.patterns) * size**3 + len(e.steps) * per_step)


class Bold(Op):
    """``Bold()(values, *experiment)`` is ``integrator.prediction``."""

    __props__ = ()

    def make_node(self, *inputs: Any) -> Apply:
        variables = [pt.as_tensor_variable(x) for x in inputs]
        samples = variables[1 + Experiment._fields.index("samples")]
        return Apply(self, variables, [pt.tensor(dtype="float64", shape=samples.type.shape)])

    def perform(self, node: Apply, inputs: Sequence[Array], outputs: list[list[Any]]) -> None:
        outputs[0][0] = prediction(np.array(inputs[0], float), experiment(inputs[1:]))

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[k == 0] for k in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        return [BoldGradient()(inputs[0], cotangents[0], *inputs[1:]), *(DisconnectedType()() for _ in inputs[1:])]

    def work(self, *inputs: Array) -> float:
        return cost(Experiment(*map(same_for_all, inputs[1:])))


class BoldGradient(Op):
    """``BoldGradient()(values, cotangent, *experiment)`` is ``integrator.gradient``."""

    __props__ = ()

    def make_node(self, *inputs: Any) -> Apply:
        variables = [pt.as_tensor_variable(x) for x in inputs]
        return Apply(self, variables, [variables[0].type()])

    def perform(self, node: Apply, inputs: Sequence[Array], outputs: list[list[Any]]) -> None:
        values, cotangent = (np.array(x, float, order="C") for x in inputs[:2])
        outputs[0][0] = gradient(values, cotangent, experiment(inputs[2:]))

    def work(self, *inputs: Array) -> float:
        return 3 * cost(Experiment(*map(same_for_all, inputs[2:])))


def for_each_point(kernel: Kernel, varying: Sequence[Array], arrays: Sequence[Array]) -> Array:
    e, count = experiment([same_for_all(array) for array in arrays]), batch_size(varying)
    rows = [np.array(np.moveaxis(np.broadcast_to(x, (*x.shape[:-1], count)), -1, 0), order="C") for x in varying]
    return np.moveaxis(np.array([kernel(*point, e) for point in zip(*rows, strict=True)]), 0, -1)


@rule.register
def batch_bold(op: Bold, node: Apply) -> Kernel:
    return lambda *inputs: for_each_point(prediction, inputs[:1], inputs[1:])


@rule.register
def batch_gradient(op: BoldGradient, node: Apply) -> Kernel:
    return lambda *inputs: for_each_point(gradient, inputs[:2], inputs[2:])


def version() -> int:
    """PyTensor's cache keeps a copy of the kernels, which must not outlive their source."""
    source = b"".join(Path(str(module.__file__)).read_bytes() for module in (equations, integrator, switched))
    return int.from_bytes(hashlib.sha256(source + Path(__file__).read_bytes()).digest()[:7])


@numba_njit
def copied(a: tuple) -> Experiment:
    """``experiment``, inside compiled code."""
    return Experiment(
        a[0].copy(), a[1].copy(), a[2].copy(), a[3].copy(), a[4].copy(), a[5].copy(), a[6].copy(), a[7].copy()
    )


@register_funcify_default_op_cache_key(Bold)
def compile_bold(op: Bold, **_: Any) -> tuple[Callable[..., Array], int]:
    @numba_njit
    def bold(values: Array, *arrays: Array) -> Array:
        return prediction(values.copy(), copied(arrays))

    return bold, version()


@register_funcify_default_op_cache_key(BoldGradient)
def compile_gradient(op: BoldGradient, **_: Any) -> tuple[Callable[..., Array], int]:
    @numba_njit
    def bold_gradient(values: Array, cotangent: Array, *arrays: Array) -> Array:
        return gradient(values.copy(), cotangent.copy(), copied(arrays))

    return bold_gradient, version()
