"""What a model observes, and whether it gives each value a probability or a density."""

from enum import IntFlag
from functools import reduce

import numpy as np
import pymc as pm
import pytensor.scalar as ps
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV, _HurdleRV
from pymc.distributions.multivariate import StickBreakingWeightsRV, ZeroSumNormalRV
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.tensor.random.basic import DirichletRV
from pytensor.tensor.random.op import RNGConsumerOp

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.description import digest, scalar_part
from bayesmodels.samplers.engine.distributions import (
    ATOMS,
    ROUNDING,
    aligned,
    bare,
    definition,
    family,
    ingredients,
    is_custom,
    parameters,
    truncates_a_count,
)
from bayesmodels.samplers.engine.expressions import evaluate
from bayesmodels.samplers.results import Observed
from bayesmodels.samplers.starts import scattered_points

POINTS = 8
ON_A_SURFACE = (DirichletRV, StickBreakingWeightsRV, ZeroSumNormalRV)  # their last value follows from the others


class Score(IntFlag):
    """What a distribution gives to one value."""

    NOTHING = 0
    PROBABILITY = 1
    DENSITY = 2
    UNKNOWN = 4


def observed_by(density: Density) -> Observed:
    return Observed(data_digest(observed_values(density)), _scored(density))


def observed_values(density: Density) -> Array | None:
    """All of them in a row. None if a Potential hides them."""
    if _has_hidden_data(density):
        return None
    return np.concatenate([x.ravel() for x in density.observations.values()]).astype(np.float32)


def data_digest(values: Array | None) -> str:
    """The same for the same values in any order."""
    if values is None:
        return ""
    values = np.sort(values) + 0
    return f"{values.size} values, {digest([values])[:12]}"


def _scored(density: Density) -> tuple[int, int] | None:
    """How many observed values are given a probability, and how many a density. None if the model does not show it."""
    scores = [score_of(density, rv) for rv in density.model.observed_RVs]
    if _has_hidden_data(density) or any((score & Score.UNKNOWN).any() for score in scores):
        return None
    densities = sum(int((score == Score.DENSITY).sum()) for score in scores)
    return sum(score.size for score in scores) - densities, densities


def _has_hidden_data(density: Density) -> bool:
    return len(density.likelihood) > len(density.model.observed_RVs) or not density.likelihood


def score_of(density: Density, rv: Variable) -> Array:
    """A ``Score`` for each of an observed variable's values. A mixture can give one value several."""
    data, model = density.observations[rv.name], density.model
    if not rv.dtype.startswith("float"):
        return np.full(data.shape, Score.PROBABILITY)

    def value_of(x: Variable) -> Array:
        """At a few points of the prior."""
        return evaluate(density, [aligned(x, rv)], scattered_points(density, POINTS, np.random.default_rng(0)))[0]

    def score(draw: Variable, values: Variable) -> Array | Score:
        op, nested = family(draw), ingredients(draw, model.basic_RVs)
        scalar_op = scalar_part(op)
        if not draw.dtype.startswith("float") or isinstance(op, DiracDeltaRV) or isinstance(scalar_op, ROUNDING):
            return Score.PROBABILITY
        if (defined := definition(bare(draw))) is not None:
            return score(defined, values)
        if isinstance(op, _HurdleRV):
            return np.where(value_of(values)[0] == 0, Score.PROBABILITY, score(parameters(draw)[-1], values))
        if isinstance(scalar_op, ps.Clip):
            inner, *bounds = bare(draw).owner.inputs
            are_at_bound = [value_of(values)[0] == value_of(bound)[0] for bound in bounds if bound is not inner]
            return np.where(sum(are_at_bound), Score.PROBABILITY, score(inner, values))
        if isinstance(op, MixtureRV) and len(parts := parameters(draw)[1:]) > 1 and _has_atoms(nested):
            return reduce(np.bitwise_or, [score(part, values) * is_possible(part, values) for part in parts])
        if _has_atoms(nested):
            return Score.UNKNOWN
        if any(map(truncates_a_count, nested)):
            return Score.PROBABILITY
        if any(map(is_custom, nested)) or not isinstance(op, RNGConsumerOp):
            return _score_of_custom(nested)
        return _off_the_surface(value_of(values)[0], op.ndim_supp) if isinstance(op, ON_A_SURFACE) else Score.DENSITY

    def is_possible(component: Variable, values: Variable) -> Array:
        return np.isfinite(value_of(pm.logp(component, values, warn_rvs=False))).any(0)

    scores = np.asarray(score(rv, model.rvs_to_values[rv]))
    return scores if scores.size == data.size else np.broadcast_to(scores, data.shape)


def _has_atoms(nested: list[Op]) -> bool:
    return any(isinstance(op, ATOMS) for op in nested)


def _score_of_custom(nested: list[Op]) -> Score:
    """A function of continuous draws has a density. A log density of the user's own is often of choices, as floats."""
    draws = [op for op in nested if not getattr(op, "inline_logprob", False)]
    is_known = not any(is_custom(op) or "int" in str(getattr(op, "dtype", "")) for op in draws)
    return Score.DENSITY if is_known else Score.UNKNOWN


def _off_the_surface(values: Array, ndim: int) -> Array:
    scores = np.full(values.shape, Score.PROBABILITY)
    scores[(slice(None),) * (values.ndim - ndim) + (slice(-1),) * ndim] = Score.DENSITY
    return scores
