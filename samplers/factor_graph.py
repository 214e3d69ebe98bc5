"""Which values each discrete variable can take, and which terms of the density it touches.

Both are found by evaluating the density, so they do not depend on how the model is spelt.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from scipy import sparse

from bayesmodels.samplers.density import Density
from bayesmodels.samplers.errors import ModelError
from bayesmodels.samplers.results import Array

WIDEST_SUPPORT = 2**14
MOST_TANGLED = 10_000
MOST_NUMBERS = 2**26


@dataclass(frozen=True, eq=False)
class Colour:
    """Elements of one variable that share no factor, and so are independent given everything else."""

    name: str
    columns: Array
    values: Array
    touches: sparse.csr_array
    """Factors by elements."""


def support(density: Density, name: str, starts: Array) -> Array | None:
    """The whole numbers from the least to the greatest that a variable can take, or None if there is no end to them."""
    columns, ends = density.slices[name], []

    def is_possible(value: int) -> bool:
        points = starts.copy()
        points[:, columns] = value
        return bool(np.isfinite(density.factors(points, (name,))[name]).any())

    for value, direction in ((int(starts[:, columns].min()), -1), (int(starts[:, columns].max()), 1)):
        if is_possible(value + direction * WIDEST_SUPPORT):
            return None
        # A support can have gaps, where a category has probability zero.
        last = probe = value
        while abs(probe - last) < 16:
            probe += direction
            last = probe if is_possible(probe) else last
        ends.append(last)
    return np.arange(ends[0], ends[1] + 1)


def flat_factors(density: Density, points: Array) -> Array:
    """Every element of every term, one row per point. Where it is undefined it is ``-inf``."""
    flat = np.hstack([term.reshape(len(points), -1) for term in density.factors(points).values()])
    return np.where(flat < np.inf, flat, -np.inf)


def scopes(density: Density, supports: dict[str, Array], starts: Array, rng: np.random.Generator) -> sparse.csr_array:
    """Whether each element of ``flat_factors`` (rows) changes with each element of these variables (columns)."""
    shapes = {name: term.shape[1:] for name, term in density.factors(starts[:1]).items()}
    before, blocks = flat_factors(density, starts), []

    def changes(start: int, name: str, chosen: Array) -> Array:
        """Which factors change when each row of ``chosen`` elements takes its least, greatest or a random value."""
        changed, values, own = np.zeros((), bool), supports[name], density.slices[name]
        for new in (values[0], values[-1], rng.choice(values, chosen.shape)):
            points = np.tile(starts[start], (len(chosen), 1))
            points[:, own] = np.where(chosen, new, points[:, own])
            changed = changed | ~np.isclose(flat_factors(density, points), before[start], rtol=1e-12, atol=1e-12)
        return changed

    for name in supports:
        size, parents = prod(density.shapes[name]), density.blueprint.parents
        # Usually a term's i-th element sees only the variable's i-th, and a few probes of random halves confirm that.
        guess = sparse.vstack(
            [
                sparse.eye_array(prod(shape), size, dtype=bool) * bool(name in parents[term] and prod(shape) == size)
                for term, shape in shapes.items()
            ],
            format="csr",
        )
        guess.eliminate_zeros()
        halves = rng.random((6, size)) < 0.5 if size > 1 else np.ones((1, 1), bool)
        probes = ((start, rng.permuted(halves, axis=1)) for start in range(min(len(starts), 4 if size > 1 else 8)))
        if not any((changes(start, name, half) & ~(guess @ half.T).T).any() for start, half in probes):
            blocks.append(guess)
            continue
        if size > MOST_TANGLED:
            raise ModelError(
                f"{name!r} has over {MOST_TANGLED} discrete elements that interact. Sum them out in the model."
            )
        rows = []
        for first in range(0, size, 256):
            each = np.arange(first, min(first + 256, size))[:, None] == np.arange(size)
            seen = [changes(start, name, each) for start in range(min(len(starts), 8 if size < 500 else 2))]
            rows.append(sparse.csr_array(np.any(seen, axis=0)))
        blocks.append(sparse.vstack(rows).T + guess * (size == 1))
    return sparse.hstack(blocks, format="csr", dtype=bool)


class FactorGraph:
    """A density's discrete coordinates, coloured so that no factor touches two of one colour.

    Setting each colour to one value at a time then fills in every factor's table at once.
    Given ``names``, the other discrete variables are held fixed, as the continuous ones are.
    """

    def __init__(self, density: Density, method: str, names: Sequence[str] = ()):
        rng = np.random.default_rng(0)
        self.density, self.starts = density, density.starts(16, rng)
        supports = {}
        for name in names or density.discrete:
            if (values := support(density, name, self.starts)) is None:
                raise ModelError(
                    f"{method} needs a finite set of values for {name!r}. Truncate it, or use 'metropolis'."
                )
            supports[name] = values
        touches = scopes(density, supports, self.starts, rng)
        neighbours = (touches.T @ touches).tocsr()
        coordinates, self.colours = np.r_[tuple(density.slices[name] for name in supports)], list[Colour]()
        first = 0
        for name, values in supports.items():
            own = slice(first, first := first + prod(density.shapes[name]))
            colours = _greedy_colours(neighbours[own, own])
            for number in range(colours.max() + 1):
                members = own.start + np.flatnonzero(colours == number)
                self.colours.append(Colour(name, coordinates[members], values, touches[:, members].astype(float)))
        ends = np.cumsum([0, *[term[0].size for term in density.factors(self.starts[:1]).values()]])
        self.rows = {name: slice(*ends[i : i + 2]) for i, name in enumerate(density.prior + density.likelihood)}

        # If a dependence was missed, changing some elements of a colour shows in a factor not thought to touch them.
        for colour in self.colours:
            points = self.starts.copy()
            chosen = rng.random((len(points), len(colour.columns))) < 0.5
            points[:, colour.columns] = np.where(
                chosen, rng.choice(colour.values, chosen.shape), points[:, colour.columns]
            )
            same = np.isclose(flat_factors(density, points), flat_factors(density, self.starts), rtol=1e-12, atol=1e-12)
            if not (same | (colour.touches @ chosen.T).T.astype(bool)).all():
                raise ModelError(
                    f"{method} could not work out which terms depend on {colour.name!r}. Use 'metropolis'."
                )

    def states(self, point: Array, colours: Sequence[Colour]) -> tuple[Array, Array]:
        """Copies of a point with these colours in every joint state, and each state's value indices."""
        if prod(len(colour.values) for colour in colours) * len(point) > MOST_NUMBERS:
            raise ModelError(
                f"{colours[0].name!r} shares a term with too many other discrete values. Use 'metropolis'."
            )
        indices = np.array(list(np.ndindex(*[len(colour.values) for colour in colours])), int)
        points = np.tile(point, (len(indices), 1))
        for colour, index in zip(colours, indices.T, strict=True):
            points[:, colour.columns] = colour.values[index, None]
        return points, indices

    def in_term(self, term: str) -> list[Colour]:
        return [colour for colour in self.colours if colour.touches[self.rows[term]].nnz]


def _greedy_colours(neighbours: sparse.csr_array) -> Array:
    colours = np.zeros(neighbours.shape[0], int)
    for i in np.flatnonzero(np.diff(neighbours.indptr) > 1):
        others = neighbours.indices[neighbours.indptr[i] : neighbours.indptr[i + 1]]
        taken = set(colours[others[others < i]].tolist())
        colours[i] = min(set(range(len(taken) + 1)) - taken)
    return colours
