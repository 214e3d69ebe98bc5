"""Sort draws into separate modes, by cutting at empty valleys until none is left."""

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.flows.layers import fit_linear

MAX_MODES = 256
WINDOW = 12  # draws whose spread measures the density along a line
DEEP = 25  # how many times denser both sides must be than a valley; chance gives up to about 10


def separate(x: Array, gradient: Array) -> list[Array]:
    """The rows of each mode."""
    pending, modes = [np.arange(len(x))], list[Array]()
    while pending:
        rows = pending.pop(0)
        side = _cut(x[rows], gradient[rows]) if len(pending) + len(modes) + 1 < MAX_MODES else None
        if side is None:
            modes.append(rows)
        else:
            pending += [rows[side], rows[~side]]
    return modes


def _cut(x: Array, gradient: Array) -> Array | None:
    distinct = np.unique(x[:, 0], return_index=True)[1]  # a rejected move repeats a draw
    if len(distinct) < 4 * WINDOW:
        return None
    rows = distinct[:: -(-len(distinct) // 4096)]
    lines = x
    if 1 < x.shape[1] <= 500:
        # Along a line between modes, the draws spread far wider than their gradients imply.
        whitened = fit_linear(x[rows], gradient[rows]).inverse(x)[0]
        widest = np.linalg.eigh(np.cov(np.clip(whitened[rows], -1e3, 1e3).T))[1][:, -4:]
        lines = np.hstack([x, whitened @ widest])
    ordered = np.sort(lines[rows].T, axis=1)
    spans = ordered[:, WINDOW:] - ordered[:, :-WINDOW] + 1e-300
    left = np.minimum.accumulate(spans, axis=1)[:, : -2 * WINDOW]
    right = np.minimum.accumulate(spans[:, ::-1], axis=1)[:, ::-1][:, 2 * WINDOW :]
    depth = spans[:, WINDOW:-WINDOW] / np.maximum(left, right)
    line, first = np.unravel_index(depth.argmax(), depth.shape)
    if depth[line, first] < DEEP:
        return None
    valley = ordered[line, first + WINDOW : first + 2 * WINDOW + 1]
    gap = np.diff(valley).argmax()
    return lines[:, line] < valley[gap : gap + 2].mean()
