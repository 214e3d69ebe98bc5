"""Evaluate any expression in a model's variables: its Deterministics, its simulated data, its initial point."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from pymc.initial_point import make_initial_point_expression
from pymc.pytensorf import replace_vars_in_graphs
from pytensor.graph.basic import Variable

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.engine.blueprint import Names
from bayesmodels.samplers.engine.description import digest
from bayesmodels.samplers.engine.distributions import is_random, positional
from bayesmodels.samplers.engine.function import Function
from bayesmodels.samplers.engine.layout import Layout
from bayesmodels.samplers.engine.verification import agrees_with_pytensor, next_use


def evaluate(layout: Layout, expressions: Sequence[Variable], points: Array) -> list[Array]:
    """Any expressions in the model's variables, such as its Deterministics. A random one is drawn at each point."""
    graphs = [*map(positional, layout.model.replace_rvs_by_values(list(expressions)))]
    is_drawn = is_random(graphs)
    rng = np.random.default_rng(int(digest([points]), 16)) if is_drawn else None

    def by(function: Function) -> Callable[[Array], list[Array]]:
        return lambda points: function.bind()(*layout.split(points), count=len(points), rng=rng)

    ours = Function(layout.value_vars, graphs, random=is_drawn)
    record = next_use(ours.digest, ours.numbers)
    if record.is_due and not (record.has_failed or is_drawn):
        record.has_failed = not agrees_with_pytensor(by(ours), points[:3], layout.split, layout.value_vars, graphs)
    return by(Function(layout.value_vars, graphs, sure=True) if record.has_failed else ours)(points)


def with_pullback(layout: Layout, expressions: Sequence[Variable]) -> tuple[Callable, Callable]:
    """Two functions of points: the expressions, and the gradient of their sum under weights of the same shapes."""
    graphs = [*map(positional, layout.model.replace_rvs_by_values(list(expressions)))]
    weights = [graph.type() for graph in graphs]
    total = sum((weight * graph).sum() for weight, graph in zip(weights, graphs, strict=True))
    forward = Function(layout.value_vars, graphs).bind()
    backward = Function([*layout.value_vars, *weights], [total], gradient=len(layout.value_vars)).bind()
    return (
        lambda points: forward(*layout.split(points), count=len(points)),
        lambda points, weights: layout.join(backward(*layout.split(points), *weights), layout.order, len(points)),
    )


def deterministics(layout: Layout, variables: Sequence[Variable], points: Array) -> dict[str, Array]:
    """Deterministics by name. One that is the same all along a named dimension is repeated along it."""
    values = (
        dict(zip([x.name for x in variables], evaluate(layout, variables, points), strict=True)) if variables else {}
    )
    for name, x in values.items():
        dims = layout.model.named_vars_to_dims.get(name) or [None] * (x.ndim - 1)
        lengths = [len(layout.model.coords.get(dim) or ()) or 1 for dim in dims]
        shape = [full if n == 1 else n for n, full in zip(x.shape[1:], lengths, strict=True)]
        values[name] = np.broadcast_to(x, (len(x), *shape)).copy() if tuple(shape) != x.shape[1:] else x
    return values


def simulate(
    layout: Layout, values: Mapping[str, Array], rng: np.random.Generator, names: Names = ()
) -> dict[str, Array]:
    """One draw of the observed variables, or of ``names``, for each row of the free variables' values."""
    wanted = [layout.model[name] for name in names] or layout.model.observed_RVs
    given = {rv: rv.type() for rv in layout.model.free_RVs if rv not in wanted}
    function = Function(list(given.values()), replace_vars_in_graphs(wanted, given), random=True, sure=layout.is_sure)
    count = len(next(iter(values.values()), [None]))
    draws = function.bind()(*[np.asarray(values[rv.name]) for rv in given], count=count, rng=rng)
    return {rv.name: draw for rv, draw in zip(wanted, draws, strict=True)}


def initial_point(layout: Layout) -> Array:
    """PyMC's starting point, which follows ``initval``."""
    model = layout.model
    values = make_initial_point_expression(
        free_rvs=model.free_RVs,
        rvs_to_transforms=model.rvs_to_transforms,
        initval_strategies=model.rvs_to_initial_values,
        return_transformed=True,
    )
    draws = Function([], values, random=True, sure=layout.is_sure).bind()(rng=np.random.default_rng(0))
    return layout.join(draws, layout.names, 1)[0]
