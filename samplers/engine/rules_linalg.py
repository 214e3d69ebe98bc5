"""How matrix operations act on arrays whose last axis is the batch."""

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.tensor import math
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from scipy import linalg

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.batching import Kernel, batch_size, rule
from bayesmodels.samplers.engine.looping import looped

SMALL = 32  # rows, up to which a loop over them keeps up with LAPACK, and waits for no compiler


@rule.register
def _dot(op: math.Dot, node: Apply) -> Kernel:
    def kernel(a: Array, b: Array) -> Array:
        if a.shape[-1] == 1:
            return (a[..., 0] @ b.reshape(len(b), b.shape[1] * b.shape[2])).reshape(len(a), *b.shape[1:])
        if b.shape[-1] == 1:
            return b[..., 0].T @ a
        if min(*a.shape[:2], b.shape[1]) < 8:  # too thin for BLAS to repay the copies
            return np.einsum("ikn,kjn->ijn", a, b)
        a, b = (np.ascontiguousarray(x.transpose(2, 0, 1)) for x in (a, b))
        return np.ascontiguousarray((a @ b).transpose(1, 2, 0))

    return kernel


@rule.register
def _cholesky(op: Cholesky, node: Apply) -> Kernel:
    in_general = looped(op, node)

    def kernel(a: Array) -> Array:
        if len(a) > SMALL:
            return in_general(a)
        a, cholesky = a if op.lower else a.swapaxes(0, 1), np.zeros(a.shape)
        for j in range(len(a)):
            column = a[j:, j] - np.einsum("ikn,kn->in", cholesky[j:, :j], cholesky[j, :j])
            cholesky[j:, j] = column / np.sqrt(column[0])
        return cholesky if op.lower else cholesky.swapaxes(0, 1)

    return kernel


@rule.register
def _solve_triangular(op: SolveTriangular, node: Apply) -> Kernel:
    in_general = looped(op, node)

    def kernel(a: Array, b: Array) -> Array:
        if a.shape[-1] == 1 and np.diagonal(a).all():
            options = {"lower": op.lower, "unit_diagonal": op.unit_diagonal, "check_finite": False}
            return linalg.solve_triangular(a[..., 0], b.reshape(len(b), -1), **options).reshape(b.shape)
        if len(a) > SMALL:
            return in_general(a, b)
        x = np.empty((*b.shape[:-1], batch_size([a, b])))
        for i in range(len(a)) if op.lower else reversed(range(len(a))):
            known = slice(i) if op.lower else slice(i + 1, None)
            x[i] = (b[i] - np.einsum("kn,k...n->...n", a[i, known], x[known])) / (1 if op.unit_diagonal else a[i, i])
        return x

    return kernel
