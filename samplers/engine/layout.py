"""Where each of a model's free variables lies in one flat vector."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from math import prod

import numpy as np
import pymc as pm
from pytensor.graph.basic import Variable

from bayesmodels.samplers.base import Array, ModelError, element_labels
from bayesmodels.samplers.engine.blueprint import Names

MAX_ELEMENTS = 10_000_000  # beyond which a handful of points fill the memory


class Layout:
    """Points have one row each, and one column per unconstrained coordinate. Discrete variables take whole numbers."""

    is_sure = False
    """Whether the model's functions are left to PyTensor."""

    def __init__(self, model: pm.Model, shapes: Sequence[tuple[int, ...]]):
        self.model = model
        self.names: Names = tuple(rv.name for rv in model.free_RVs)
        self.discrete: Names = tuple(rv.name for rv in model.free_RVs if not rv.dtype.startswith("float"))
        self.order = [name for name in self.names if name not in self.discrete] + list(self.discrete)
        self.shapes = dict(zip(self.names, shapes, strict=True))
        ends = [0, *accumulate(map(prod, shapes))]
        self.slices = {name: slice(ends[i], ends[i + 1]) for i, name in enumerate(self.names)}
        self.size = ends[-1]
        if self.size > MAX_ELEMENTS:
            raise ModelError(f"The model has {self.size:,} parameters, and the limit is {MAX_ELEMENTS:,}.")

    def columns(self, *names: str) -> Array:
        """The coordinates of some variables."""
        return np.concatenate([np.empty(0, int), *[np.r_[self.slices[name]] for name in names]])

    def split(self, points: Array) -> list[Array]:
        """The arguments of the blueprint's functions."""
        return [points[:, self.slices[name]].reshape(len(points), *self.shapes[name]) for name in self.order]

    def join(self, arrays: Sequence[Array], names: Sequence[str], count: int) -> Array:
        """The reverse of ``split``. Variables that are left out get zeros."""
        points = np.zeros((count, self.size))
        for name, array in zip(names, arrays, strict=False):
            points[:, self.slices[name]] = array.reshape(count, -1)
        return points

    @cached_property
    def is_continuous(self) -> Array:
        kinds = np.array([name not in self.discrete for name in self.names], bool)
        return kinds.repeat([prod(shape) for shape in self.shapes.values()] or 0)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """A name for each coordinate, such as ``sigma_log__``, ``beta[2]`` or, with dims, ``beta[age]``."""
        model, labels = self.model, []
        for name, shape in self.shapes.items():
            named = [model.coords.get(dim) for dim in model.named_vars_to_dims.get(name, ())] or [None] * len(shape)
            axes = [ticks if ticks and len(ticks) == n else range(n) for ticks, n in zip(named, shape, strict=False)]
            stem = model.rvs_to_values[model[name]].name
            labels += element_labels(stem, axes)
        return tuple(labels)

    def require_continuous(self, method: str, names: Sequence[str] | None = None) -> None:
        if discrete := [name for name in self.discrete if names is None or name in names]:
            raise ModelError(
                f"{method} needs continuous variables, but {discrete[0]!r} is discrete. "
                "Use 'smc', which sums it out, or 'metropolis'."
            )

    @property
    def value_vars(self) -> list[Variable]:
        return [self.model.rvs_to_values[self.model[name]] for name in self.order]
