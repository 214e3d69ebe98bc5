"""``prior_sensitivity``: how a Bayes factor changes with the width of a prior.

A posterior soon forgets a wide prior. The evidence never does: doubling the width of a prior that is
already wide halves it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesmodels.comparisons.figures import posteriors as plots
from bayesmodels.comparisons.one_dataset.models import compare, grade
from bayesmodels.samplers.base.errors import warn
from bayesmodels.samplers.base.options import checked
from bayesmodels.samplers.base.seeds import Seed, generator
from bayesmodels.samplers.evidence import check_estimate
from bayesmodels.samplers.figures.style import with_doubts
from bayesmodels.samplers.results import with_warnings


@dataclass(frozen=True, kw_only=True, repr=False)
class Sensitivity:
    """The result of :func:`prior_sensitivity`. ``table`` has a row per width."""

    table: pd.DataFrame
    names: tuple[str, ...]
    warnings: tuple[str, ...] = ()

    def plot(self, ax: Axes | None = None) -> Figure:
        """The log Bayes factor against the width."""
        return with_doubts(plots.sensitivity(self.table, self.names, ax=ax), self.warnings)

    def __repr__(self) -> str:
        title = f"Log Bayes factor of {self.names[1]} over {self.names[0]}"
        return with_warnings(f"{title}\n{self.table.to_string(float_format='{:.4f}'.format)}", self.warnings)


@checked
def prior_sensitivity(
    models: Mapping[str, Any],
    widths: Sequence[float],
    *,
    same_data: bool = True,
    random_seed: Seed = None,
    **options: Any,
) -> Sensitivity:
    """The Bayes factor of the second model over the first, at each width.

    Parameters
    ----------
    models
        Two by name. Each is a ``pm.Model``, or a function from a width to one.
    **options
        As for :func:`evidence`.
    """
    if not isinstance(models, Mapping):
        raise TypeError("Give two models by name, as in {'null': model, 'effect': function_of_the_width}.")
    if np.ndim(widths) != 1 or np.asarray(widths).dtype.kind not in "iuf" or not np.isfinite(widths).all():
        raise ValueError(f"widths must be a list of finite numbers, not {widths!r}.")
    varying = [name for name, given in models.items() if callable(given) and not isinstance(given, pm.Model)]
    if len(models) != 2 or not varying or not len(widths):
        raise ValueError("Give two models, at least one of them as a function of the width, and some widths.")
    rng, current, rows, doubts = generator(random_seed), dict(models), [], []
    method, potentials = options.pop("method", "auto"), options.pop("potentials", None)
    check_estimate(method, options | {"potentials": potentials})
    for width in widths:
        current |= {name: models[name](width) for name in varying}
        result = compare(current, method, None, False, False, same_data, potentials, rng, options)
        current = dict(result.evidences)  # so a fixed model is estimated once
        first, second = result.evidences.values()
        factor = second.log_z - first.log_z
        rows.append((factor, np.hypot(first.mcse, second.mcse), list(models)[int(factor > 0)], grade(factor)))
        doubts += [f"At width {width:g}, {doubt}" for doubt in result.warnings]
    warn(doubts)
    table = pd.DataFrame(rows, pd.Index(widths, name="width"), ["log_bayes_factor", "mcse", "favours", "grade"])
    return Sensitivity(table=table, names=tuple(models), warnings=tuple(doubts))
