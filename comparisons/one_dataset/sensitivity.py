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

from bayesmodels.comparisons.figures.bayes_factors import by_width
from bayesmodels.comparisons.one_dataset.models import comparable_sources, doubts_by_model, evidence_of, grade
from bayesmodels.samplers.base import Seed, checked, generator
from bayesmodels.samplers.base.result import Parts, warned
from bayesmodels.samplers.engine.snapshot import outside_any_block
from bayesmodels.samplers.evidence import check_estimate
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place


@dataclass(frozen=True, kw_only=True, repr=False)
class Sensitivity(Plotted):
    """The result of :func:`prior_sensitivity`.

    Its ``plot`` shows the log Bayes factor against the width.

    Attributes
    ----------
    table
        A row per width: the ``log_bayes_factor`` with its ``mcse``, the model that it ``favours``, and its ``grade``.
    names
        The two models. The Bayes factor is of the second over the first.
    """

    table: pd.DataFrame
    names: tuple[str, ...]
    warnings: tuple[str, ...] = ()

    NUMBER_FORMAT = "{:.4f}"

    def _parts(self) -> Parts:
        return [f"Log Bayes factor of {self.names[1]} over {self.names[0]}", self.table]

    def _draw(self, ax: Place) -> Drawn:
        return by_width(ax, self.table, self.names)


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
    widths
        The widths to try, such as prior SDs.
    same_data
        As for :func:`compare_models`.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.
    **options
        As for :func:`evidence`.

    Returns
    -------
    Sensitivity
        A row for each width.

    References
    ----------
    Lindley (1957). A statistical paradox. Biometrika 44, 187-192.

    Kass and Raftery (1995). Bayes factors. Journal of the American Statistical Association 90, 773-795.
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
        with outside_any_block():
            current |= {name: models[name](width) for name in varying}
        sources = comparable_sources(current, potentials, same_data)
        evidences = {name: evidence_of(name, it, rng.spawn(1)[0], method, options) for name, it in sources.items()}
        current = dict(evidences)  # so a fixed model is estimated once
        first, second = evidences.values()
        factor = second.log_z - first.log_z
        rows.append((factor, np.hypot(first.mcse, second.mcse), list(models)[int(factor > 0)], grade(factor)))
        doubts += [f"At width {width:g}, {doubt}" for doubt in doubts_by_model(evidences)]
    table = pd.DataFrame(rows, pd.Index(widths, name="width"), ["log_bayes_factor", "mcse", "favours", "grade"])
    return warned(Sensitivity(table=table, names=tuple(models), warnings=tuple(doubts)))
