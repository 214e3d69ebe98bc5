"""The discrete variables of a density and the terms that they touch, arranged so that many can be tried at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np
from scipy import sparse, special

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.envelope import greedy_colours
from bayesmodels.samplers.numerics.exponential_families import Categorical
from bayesmodels.samplers.recognition.dependence import scopes
from bayesmodels.samplers.recognition.supports import support
from bayesmodels.samplers.starts import scattered_points

MAX_NUMBERS = 2**26
FEW_ELEMENTS = 1000


@dataclass(frozen=True, eq=False)
class Colour:
    """Elements of one variable that share no factor, and so are independent given everything else."""

    name: str
    columns: Array
    values: Array
    touches: sparse.csr_array
    """Factors by elements."""

    def given(self, density: Density, points: Array) -> Categorical:
        """The distribution of these elements given everything else, for each point."""
        batch = np.tile(points, (len(self.values), 1, 1))
        batch[..., self.columns] = self.values[:, None, None]
        log_p = flat_factors(density, batch.reshape(-1, density.size)) @ self.touches
        log_p = special.log_softmax(log_p.reshape(len(self.values), len(points), -1), axis=0)
        return Categorical(log_p.transpose(1, 2, 0), self.values)


def flat_factors(density: Density, points: Array, undefined: float = -np.inf) -> Array:
    """Every element of every term, one row per point."""
    flat = np.hstack([term.reshape(len(points), -1) for term in density.factors(points).values()])
    return np.where(flat < np.inf, flat, undefined)


def joint_states(point: Array, colours: Sequence[Colour]) -> tuple[Array, Array]:
    """Copies of a point with these colours in every joint state, and each state's value indices."""
    sizes = [len(colour.values) for colour in colours]
    if prod(sizes) * len(point) > MAX_NUMBERS:
        raise ModelError(f"{colours[0].name!r} shares a term with too many other discrete values. Use 'metropolis'.")
    indices = np.array(list(np.ndindex(*sizes)), int)
    points = np.tile(point, (len(indices), 1))
    for colour, index in zip(colours, indices.T, strict=True):
        points[:, colour.columns] = colour.values[index, None]
    return points, indices


class FactorGraph:
    """A density's discrete coordinates, coloured so that no factor touches two of one colour.

    Setting each colour to one value at a time then fills in every factor's table at once.
    Given ``names``, the other discrete variables are held fixed, as the continuous ones are.
    """

    def __init__(self, density: Density, method: str, names: Sequence[str] = ()):
        rng = np.random.default_rng(0)
        self.density, self.starts = density, scattered_points(density, 16, rng)
        supports = {}
        for name in names or density.discrete:
            if (values := support(density, name, self.starts)) is None:
                raise ModelError(
                    f"{method} needs a finite set of values for {name!r}. Truncate it, or use 'metropolis'."
                )
            supports[name] = values
        ends = np.cumsum([0, *[term[0].size for term in density.factors(self.starts[:1]).values()]])
        self.rows = {name: slice(*ends[i : i + 2]) for i, name in enumerate(density.prior + density.likelihood)}
        self._colour(supports, scopes(density, list(supports), self.starts[0]))
        if any(map(self._meets_nan, self.rows)):
            self._colour(supports, scopes(density, list(supports), self.starts[0], with_checks=True))
        self._check(method, rng)

    def _colour(self, supports: dict[str, Array], touches: sparse.csr_array) -> None:
        density = self.density
        neighbours = (touches.T @ touches).tocsr()
        coordinates, self.colours = np.r_[tuple(density.slices[name] for name in supports)], list[Colour]()
        first = 0
        for name, values in supports.items():
            own = slice(first, first := first + prod(density.shapes[name]))
            colours = greedy_colours(neighbours[own, own])
            for number in range(colours.max() + 1):
                members = own.start + np.flatnonzero(colours == number)
                self.colours.append(Colour(name, coordinates[members], values, touches[:, members].astype(float)))

    def _meets_nan(self, term: str) -> bool:
        """Whether a term is undefined in some joint state of its colours or, if those are many, of any one."""
        parents = self.density.parents[term]
        colours = [colour for colour in self.colours if colour.name in parents]
        is_small = prod(len(colour.values) for colour in colours) * self.density.size < MAX_NUMBERS / 16
        tries_all = self.density.is_continuous.any() and self.density.size < FEW_ELEMENTS
        pairs = product(self.starts if tries_all else self.starts[:1], [colours] if is_small else zip(colours))
        tried = (joint_states(start, some)[0] for start, some in pairs)
        return any(np.isnan(self.density.factors(points, (term,))[term]).any() for points in tried)

    def _check(self, method: str, rng: np.random.Generator) -> None:
        """If a dependence was missed, changing some of a colour shows in a factor not thought to touch them."""
        density = self.density
        for colour in self.colours:
            points = self.starts.copy()
            chosen = rng.random((len(points), len(colour.columns))) < 0.5
            others = rng.choice(colour.values, chosen.shape)
            points[:, colour.columns] = np.where(chosen, others, points[:, colour.columns])
            same = np.isclose(flat_factors(density, points), flat_factors(density, self.starts), rtol=1e-12, atol=1e-12)
            if not (same | (colour.touches @ chosen.T).T.astype(bool)).all():
                raise ModelError(
                    f"{method} could not work out which terms depend on {colour.name!r}. Use 'metropolis'."
                )

    def in_term(self, term: str) -> list[Colour]:
        return [colour for colour in self.colours if colour.touches[self.rows[term]].nnz]
