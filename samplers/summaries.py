"""A fit in numbers and words."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy

if TYPE_CHECKING:
    from bayesmodels.samplers.results import Array, Fit

POOR_PARETO_K = 0.7  # above this, importance weights cannot repair an approximation (Yao et al., 2018)
EVEN_WEIGHTS = 0.5  # the effective share of the draws


class Probability(float):
    """A probability estimated from draws, with its Monte Carlo error in ``mcse``."""

    mcse: float


def scalars(fit: Fit, names: list[str] | None = None) -> dict[str, tuple[str, tuple[int, ...]]]:
    """A label for each scalar in the posterior, such as ``effect[north]``, with its variable and index."""
    posterior, found = fit.idata.posterior, {}
    for name in map(str, posterior.data_vars if names is None else names):
        if name not in posterior.data_vars:
            raise KeyError(f"The posterior has no variable {name!r}. It has {list(posterior.data_vars)}.")
        variable = posterior[name]
        coordinates = product(*[variable[dim].values for dim in variable.dims[2:]])
        for index, labels in zip(np.ndindex(variable.shape[2:]), coordinates, strict=True):
            found[f"{name}[{', '.join(map(str, labels))}]" if index else name] = (name, index)
    return found


def draws_of(fit: Fit, name: str) -> Array:
    """A variable's draws, chains one after another."""
    values = fit.idata.posterior[name].values
    return values.reshape(-1, *values.shape[2:]) if values.size else values[0]


def table(fit: Fit, level: float, names: list[str] | None = None) -> pd.DataFrame:
    if not 0 < level < 1:
        raise ValueError(f"level is a probability, such as 0.95, not {level}.")
    tails = [(1 - level) / 2, (1 + level) / 2]
    labels, blocks = scalars(fit, names), []
    for name in dict.fromkeys(name for name, _ in labels.values()):
        draws = draws_of(fit, name).astype(float)
        exact = fit.closed_forms[name].distribution if name in fit.closed_forms else None
        if isinstance(getattr(exact, "dist", None), scipy.stats.rv_continuous | scipy.stats.rv_discrete) and exact:
            columns = [exact.mean(), exact.std(), *map(exact.ppf, tails)]
        else:
            columns = [draws.mean(0), (draws - draws[0]).std(0), *np.quantile(draws, tails, axis=0)]
        blocks.append(np.column_stack([np.broadcast_to(column, draws.shape[1:]).ravel() for column in columns]))
    headings = ["mean", "sd", *[f"{100 * tail:g}%" for tail in tails]]
    return pd.DataFrame(np.vstack(blocks) if blocks else None, index=list(labels), columns=headings)


def probability(fit: Fit, statement: Callable[..., Any]) -> Probability:
    from arviz_stats.base import array_stats

    parameters = inspect.signature(statement).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    scalars(fit, names)  # which names any variable that is missing
    arrays = [draws_of(fit, name) for name in names]
    holds = np.array([statement(*draw) for draw in zip(*arrays, strict=True)])
    if holds.ndim != 1 or holds.dtype != bool:
        raise ValueError("The statement must give one True or False for each draw. Index a vector, or use .all().")
    result = Probability(holds.mean())
    chains = holds.reshape(fit.idata.posterior.sizes["chain"], -1).astype(float)
    effective = array_stats.ess(chains, method="mean") if holds.std() else holds.size
    result.mcse = float(np.sqrt(max(holds.var(), 1 / holds.size) / effective))
    return result


def misses_tails(diagnostics: dict[str, float]) -> bool:
    """Whether an approximation's importance weights are heavy-tailed. Where they are nearly even, k means nothing."""
    return diagnostics.get("pareto_k", 0) > POOR_PARETO_K and diagnostics.get("efficiency", 0) < EVEN_WEIGHTS


def describe(fit: Fit) -> str:
    sizes = fit.idata.posterior.sizes
    lines = [f"{fit.method}: {sizes.get('chain', 0) * sizes.get('draw', 0)} draws in {fit.seconds:.2g} s"]
    lines.append(table(fit, 0.95).to_string(float_format="{:.4g}".format, max_rows=24))
    if fit.evidence:
        lines.append(repr(fit.evidence).splitlines()[0])
    if fit.refusal:
        lines.append(f"No evidence: {fit.refusal}")
    if fit.diagnostics:
        lines.append(", ".join(f"{name} {value:.4g}" for name, value in fit.diagnostics.items()))
    if misses_tails(fit.diagnostics):
        lines.append(f"Pareto k is above {POOR_PARETO_K}: the posterior reaches where this approximation does not.")
    return "\n".join(lines)
