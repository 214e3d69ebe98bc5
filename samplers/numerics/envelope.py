"""Cholesky factors of sparse matrices, stored by their envelope (George and Liu, 1981).

Row ``i`` of the lower triangle is kept from column ``first[i]`` to the diagonal, and its factor fits in the same
place. That one scheme serves independent blocks, bands, a few full rows below either, and dense matrices.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from bayesmodels.samplers.base import Array

CROWDED = 4  # times the median number of entries, above which a row goes last


@dataclass(frozen=True)
class Envelope:
    """Where a symmetric matrix may be non-zero, and how to find it from few products with vectors."""

    first: Array
    rows: Array
    columns: Array
    """The entries of the lower triangle that are not known to be zero."""
    colours: Array
    """Columns of one colour can be nudged together, and still be told apart (Curtis, Powell and Reid, 1974)."""

    @cached_property
    def diagonal(self) -> Array:
        """Where each row ends."""
        return (np.arange(len(self.first)) - self.first + 1).cumsum() - 1

    @property
    def length(self) -> int:
        return int(self.diagonal[-1]) + 1

    @property
    def work(self) -> float:
        """Operations in one factorisation."""
        widths = np.diff(self.diagonal, prepend=-1)
        before = np.r_[0, widths.cumsum()]
        return float(np.minimum(widths**2 / 2, before[1:] - before[self.first]).sum() / 3 + 15 * self.length)

    def matrices(self, products: Array) -> Array:
        """Matrices by envelope, from their products with each colour's indicator: by matrix, colour and row."""
        values = np.zeros((len(products), self.length))
        values[:, self.diagonal[self.rows] - self.rows + self.columns] = products[
            :, self.colours[self.rows], self.columns
        ]
        return values


def envelope_of(pattern: sparse.csr_array, groups: Array) -> tuple[Array, Envelope]:
    """An order of the rows, group by group, that keeps a symmetric pattern's envelope small; and that envelope."""
    size, counts = len(groups), np.diff(pattern.indptr)
    is_crowded = counts > min(CROWDED * np.median(counts), size / 2)
    others = np.flatnonzero(~is_crowded)
    banded = others[reverse_cuthill_mckee(pattern[others][:, others], symmetric_mode=True)] if len(others) else others
    order = np.r_[banded, np.flatnonzero(is_crowded)]
    order = order[np.argsort(groups[order], kind="stable")]
    pattern, is_crowded = pattern[order][:, order], is_crowded[order]
    thin, colours = pattern[~is_crowded][:, ~is_crowded], np.empty(size, int)
    colours[~is_crowded] = greedy_colours(thin @ thin)
    colours[is_crowded] = colours[~is_crowded].max(initial=-1) + 1 + np.arange(is_crowded.sum())
    rows, columns = sparse.tril(pattern).nonzero()
    first = np.arange(size)
    np.minimum.at(first, rows, columns)
    return order, Envelope(first, rows, columns, colours)


def greedy_colours(neighbours: sparse.csr_array) -> Array:
    """For each node of a graph, the lowest number that none of its earlier neighbours has."""
    colours = np.zeros(neighbours.shape[0], int)
    for i in np.flatnonzero(np.diff(neighbours.indptr) > 1):
        others = neighbours.indices[neighbours.indptr[i] : neighbours.indptr[i + 1]]
        taken = set(colours[others[others < i]].tolist())
        colours[i] = min(set(range(len(taken) + 1)) - taken)
    return colours


# These three are compiled by Numba. Each works in place, on a stack of matrices.


def factorise(matrices: Array, first: Array, diagonal: Array, is_definite: Array) -> None:
    """A row whose pivot is not positive is marked. An infinite one in its place spares the rows below."""
    for m in range(len(matrices)):
        a = matrices[m]
        for i in range(len(first)):
            for j in range(first[i], i + 1):
                start = max(first[i], first[j])
                own, other = a[diagonal[i] - i + start : diagonal[i] - i + j], a[diagonal[j] - j + start : diagonal[j]]
                total = a[diagonal[i] - i + j]
                for k in range(len(own)):
                    total -= own[k] * other[k]
                if j < i:
                    a[diagonal[i] - i + j] = total / a[diagonal[j]]
                else:
                    is_definite[m, i] = total > 0
                    a[diagonal[i]] = np.sqrt(total) if total > 0 else np.inf


def solve_lower(factors: Array, first: Array, diagonal: Array, b: Array) -> None:
    """``b`` has one vector for each factor L, and becomes the solution of L x = b."""
    for m in range(len(factors)):
        for i in range(len(first)):
            total = b[m, i]
            for j in range(first[i], i):
                total -= factors[m, diagonal[i] - i + j] * b[m, j]
            b[m, i] = total / factors[m, diagonal[i]]


def solve_upper(factors: Array, first: Array, diagonal: Array, b: Array) -> None:
    """``b`` has several vectors for each factor, by row, factor and vector. They become the solutions of Lᵀ x = b."""
    for m in range(len(factors)):
        for i in range(len(first) - 1, -1, -1):
            solved, pivot = b[i, m], factors[m, diagonal[i]]
            for k in range(len(solved)):
                solved[k] /= pivot
            for j in range(first[i], i):
                target, entry = b[j, m], factors[m, diagonal[i] - i + j]
                for k in range(len(solved)):
                    target[k] -= entry * solved[k]
