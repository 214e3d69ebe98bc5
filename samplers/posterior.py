"""``Fit``: a labelled posterior, in numbers and words."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy

from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.base.options import Share, checked
from bayesmodels.samplers.results import Evidence, Findings, Probability, with_warnings
from bayesmodels.samplers.weights import POOR_PARETO_K, misses_tails

if TYPE_CHECKING:
    import pymc as pm
    from xarray import DataTree


@dataclass(frozen=True, kw_only=True, repr=False)
class Fit(Findings):
    """A posterior, by one method.

    Attributes
    ----------
    idata
        Its draws, as a DataTree that ArviZ and PyMC take as it is.
    evidence
        The evidence or free energy, where the method gives one.
    warnings
        Why it should not be trusted. Empty when nothing was found.
    """

    method: str
    idata: DataTree
    seconds: float
    refusal: str = ""
    """Why the model has no evidence, where the method would have given one."""
    model: pm.Model | None = field(default=None, compare=False, metadata={"saved": False})

    @checked
    def summary(self, level: Share = 0.95) -> pd.DataFrame:
        """The mean, SD and central credible interval of each scalar in the posterior."""
        return table(self, level)

    def probability(self, statement: Callable[..., Any]) -> Probability:
        """The posterior probability of a statement, such as ``lambda a, b: b - a > 3``.

        Its arguments are named after the model's variables, and each is given one draw at a time.
        The result is a float with its Monte Carlo error in ``.mcse``.
        """
        return probability(self, statement)

    def log_predictive(self, model: pm.Model) -> Evidence:
        """``log p(new data | data)``, where ``model`` has the same free variables and observes the new data.

        It is in closed form after ``exact``, and otherwise an average over the draws.
        """
        from bayesmodels.samplers.predictive import log_predictive  # a loaded fit need not wait for PyMC

        closed_form = self.model if self.method == "exact" else None
        return log_predictive(self.idata.children["posterior"].to_dataset(), model, closed_form, self.warnings)

    def __repr__(self) -> str:
        return with_warnings(describe(self), self.warnings)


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
