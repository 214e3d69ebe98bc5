"""The values that a discrete variable can take, from its distribution and the ranges of its parameters.

A range may hold values of probability zero, which cost only time. It never leaves out one that is possible, however
rare: the data may make that the one that matters.
"""

from collections.abc import Callable
from itertools import product
from math import prod

import numpy as np
import pytensor.scalar as ps
from pymc.distributions import transforms
from pymc.distributions.continuous import TruncatedNormalRV
from pymc.distributions.discrete import DiscreteUniformRV, DiscreteWeibullRV
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV, _HurdleRV
from pymc.distributions.multivariate import DirichletMultinomialRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import basic, math, subtensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random import basic as random
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.xtensor.indexing import Index
from pytensor.xtensor.reduction import XReduce
from pytensor.xtensor.shape import Transpose

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.description import scalar_part
from bayesmodels.samplers.engine.distributions import definition, family, ingredients, is_custom, parameters, positional
from bayesmodels.samplers.engine.expressions import evaluate
from bayesmodels.samplers.recognition.transforms import default_transform

MAX_SUPPORT = 2**14
SCANNING_WORK = 2e8  # operations, about a tenth of a second, spent on trying the values of a custom distribution
MIN_SCANNED = 32

type Range = tuple[float, float]
ANYTHING = (-np.inf, np.inf)

# Operations that pass on elements of their first input, and those that are monotone in each input.
SELECTING = (
    DimShuffle, Transpose, TypeCastingOp, Index, basic.Alloc, math.Max, math.Min, Reshape, SpecifyShape,
    subtensor.Subtensor, subtensor.AdvancedSubtensor,
)  # fmt: skip
MONOTONE: dict[type, Callable[..., float]] = {
    ps.Add: lambda *terms: sum(terms),
    ps.Sub: lambda a, b: a - b,
    ps.Mul: lambda *factors: np.prod(factors) if all(factors) else 0,
    ps.Neg: np.negative,
    ps.Maximum: max,
    ps.Minimum: min,
    ps.Clip: np.clip,
    ps.Floor: np.floor,
    ps.Ceil: np.ceil,
    ps.RoundHalfToEven: np.round,
    ps.Exp: np.exp,
    ps.Identity: float,
}


def support(density: Density, name: str, starts: Array) -> Array | None:
    """The whole numbers from the least to the greatest that a variable can take, or None if they are too many."""
    rv = density.model[name]
    low, high = range_of(density, rv, starts[0])
    if high - low < MAX_SUPPORT:
        values = np.arange(np.ceil(low), np.floor(high) + 1, dtype=int)
        is_alone = density.parents[name] == {name} and getattr(family(rv), "ndim_supp", 0) == 0
        return _possible(density, name, values, starts[:1]) if is_alone and len(values) > 2 else values
    if any(map(is_custom, ingredients(rv, density.model.basic_RVs))):
        return _scanned(density, name, starts)
    return None


def range_of(density: Density, variable: Variable, point: Array) -> Range:
    """Bounds on all the elements of any variable in the model's graph. Any point serves, as it gives only shapes."""
    with np.errstate(invalid="ignore", over="ignore"):
        return _Ranges(density, point[None]).of(variable)


def _scanned(density: Density, name: str, starts: Array) -> Array | None:
    """A custom density says nothing of its support, so try every value within reach.

    The evidence rests on the result only if the probabilities found sum to 1, which ``prior_mass.py`` checks.
    """
    drawn, trials = starts[:, density.slices[name]], starts[:4]
    work = density.only((name,)).cost(starts[0]).work * len(trials)
    reach = int(np.clip(SCANNING_WORK / work / 2, MIN_SCANNED, MAX_SUPPORT))
    if np.ptp(drawn) >= MAX_SUPPORT:
        return None
    tried = np.arange(drawn.min() - reach, drawn.max() + reach + 1, dtype=int)
    found = np.r_[_possible(density, name, tried, trials), drawn.min(), drawn.max()]
    return None if np.isin(tried[[0, -1]], found).any() else np.arange(found.min(), found.max() + 1, dtype=int)


def _possible(density: Density, name: str, values: Array, starts: Array) -> Array:
    """Cut from both ends the values that no element of the variable can take at any of these points."""
    is_possible = np.zeros(len(values), bool)
    for start, rows in product(starts, np.array_split(np.arange(len(values)), len(values) * density.size // 2**20 + 1)):
        points = np.tile(start, (len(rows), 1))
        points[:, density.slices[name]] = values[rows, None]
        if len(rows):
            is_possible[rows] |= np.isfinite(density.factors(points, (name,))[name]).reshape(len(rows), -1).any(1)
    found = np.flatnonzero(is_possible)
    return values[found[0] : found[-1] + 1] if len(found) else values[:0]


class _Ranges:
    """Interval arithmetic on a model's graph: the least and greatest value of any element of a variable."""

    def __init__(self, density: Density, point: Array):
        self.density, self.point, self.known = density, point, dict[Variable, Range]()

    def of(self, variable: Variable) -> Range:
        if variable not in self.known:
            low, high = self._find(variable)
            self.known[variable] = (-np.inf if np.isnan(low) else low, np.inf if np.isnan(high) else high)
        return self.known[variable]

    def _value(self, variable: Variable) -> Array:
        if isinstance(variable, Constant):
            return np.asarray(variable.data)
        return evaluate(self.density, [variable], self.point)[0][0]

    def _union(self, variables: list[Variable]) -> Range:
        lows, highs = zip(*map(self.of, variables), strict=True)
        return min(lows), max(highs)

    def _find(self, variable: Variable) -> Range:
        model = self.density.model
        if variable in model.observed_RVs:
            return self.of(model.rvs_to_values[variable])
        if not any(isinstance(node.op, RNGConsumerOp) for node in toposort([variable], model.observed_RVs)):
            values = self._value(variable).astype(float)
            return values.min(initial=np.inf), values.max(initial=-np.inf)
        if variable.dtype == "bool":
            return 0, 1
        if (defined := definition(variable)) is not None:
            return self.of(defined)
        return self._of_draw(variable) if isinstance(variable.owner.op, RNGConsumerOp) else self._of_step(variable)

    def _of_draw(self, rv: Variable) -> Range:
        op, given = family(rv), parameters(rv)
        match op:
            case random.BernoulliRV() | random.BetaRV():
                return 0, 1
            case random.CategoricalRV():
                core_dims = getattr(rv.owner.op, "core_dims", None)
                p = given[0].transpose(..., *core_dims[0][0]) if core_dims else given[0]
                return 0, self._value(positional(p)).shape[-1] - 1
            case random.BinomialRV() | random.BetaBinomialRV() | random.MultinomialRV():
                return 0, self.of(given[0])[1]
            case DirichletMultinomialRV():
                return 0, self.of(given[-2])[1]
            case random.HyperGeometricRV():
                return 0, min(self.of(given[0])[1], self.of(given[2])[1])
            case random.PoissonRV() | random.NegBinomialRV() | DiscreteWeibullRV():
                return 0, np.inf
            case random.GeometricRV():
                return 1, np.inf
            case DiscreteUniformRV() | random.UniformRV() | TruncatedNormalRV():
                return self.of(given[-2])[0], self.of(given[-1])[1]
            case DiracDeltaRV():
                return self.of(given[-1])
            case MixtureRV() | _HurdleRV():
                return self._union(given[1:])
            case TruncatedRV():
                low, high = self.of(op.base_rv_op.make_node(*rv.owner.inputs[:-2]).default_output())
                return max(low, self.of(given[-2])[0]), min(high, self.of(given[-1])[1])
        return (0, np.inf) if default_transform(rv) is transforms.log else ANYTHING

    def _of_step(self, variable: Variable) -> Range:
        op, inputs = variable.owner.op, variable.owner.inputs
        scalar_op = scalar_part(op)
        if isinstance(op, SELECTING):
            return self.of(inputs[0])
        if isinstance(op, basic.Join | basic.MakeVector):
            return self._union(inputs)
        if isinstance(op, math.Sum) or (isinstance(op, XReduce) and isinstance(op.binary_op, ps.Add)):
            count = self._value(inputs[0]).size / self._value(variable).size
            return count * self.of(inputs[0])[0], count * self.of(inputs[0])[1]
        if isinstance(op, math.CAReduce):
            return self._by_enumeration(variable)
        if isinstance(scalar_op, ps.Switch):
            return self._union(inputs[1:])
        if isinstance(scalar_op, ps.Cast):
            low, high = self.of(inputs[0])
            return (low, high) if variable.dtype.startswith("float") else (np.trunc(low), np.trunc(high))
        if type(scalar_op) in MONOTONE:  # so its extremes lie at corners
            corners = [MONOTONE[type(scalar_op)](*corner) for corner in product(*map(self.of, inputs))]
            return np.min(corners), np.max(corners)
        return self._by_enumeration(variable)

    def _by_enumeration(self, variable: Variable) -> Range:
        """Any function of a few discrete variables takes its extremes at one of their joint states."""
        density = self.density
        above = set(ancestors([variable], density.model.basic_RVs))
        parents = [rv for rv in density.model.free_RVs if rv in above]
        ranges = {i: self.of(rv) for rv in parents for i in range(density.size)[density.slices[rv.name]]}
        is_discrete = all(rv.name in density.discrete for rv in parents)
        if not (is_discrete and prod(high - low + 1.0 for low, high in ranges.values()) <= MAX_SUPPORT):
            return ANYTHING
        states = list(product(*[range(int(low), int(high) + 1) for low, high in ranges.values()]))
        points = np.tile(self.point, (len(states), 1))
        points[:, list(ranges)] = states
        values = evaluate(density, [variable], points)[0].astype(float)
        return np.nanmin(values), np.nanmax(values)
