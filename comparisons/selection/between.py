"""Do models differ between groups of subjects, or between conditions?

Both tests follow Rigoux et al. (2014), on the true posterior rather than a variational one.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from bayesmodels.comparisons.comparable import least_sure
from bayesmodels.comparisons.figures.effects import plot_effects
from bayesmodels.comparisons.selection.evidences import MAX_LEVELS, MAX_MODELS, EvidenceTable, Source, as_evidences
from bayesmodels.comparisons.selection.random_effects import GroupSelection, Method, Prior, select
from bayesmodels.comparisons.tables.columns import find_column
from bayesmodels.comparisons.tables.families import Families, membership
from bayesmodels.comparisons.tables.subjects import Facts, for_subjects, paired_rows, require_complete
from bayesmodels.samplers.base import Array, Positive, Seed, Whole, checked, generator, listed
from bayesmodels.samplers.base.result import Parts, warned, without_tiny_errors
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place


@dataclass(frozen=True, kw_only=True, repr=False)
class GroupDifference(Plotted):
    """The result of :func:`between_groups`.

    Its ``plot`` shows each group's frequencies with their intervals.

    Attributes
    ----------
    log_bayes_factor, mcse
        For each group having its own frequencies, over all groups sharing them.
    probability_same
        That they share them, at even prior odds.
    table
        Each group's frequencies and exceedances.
    groups, pooled
        The selection in each group, and in all subjects together.
    """

    log_bayes_factor: float
    mcse: float
    probability_same: float
    table: pd.DataFrame
    groups: dict[Hashable, GroupSelection]
    pooled: GroupSelection
    warnings: tuple[str, ...] = ()

    NUMBER_FORMAT = "{:.3f}"

    def _parts(self) -> Parts:
        sizes = ", ".join(f"{name} ({len(group.log_z)} subjects)" for name, group in self.groups.items())
        return [
            f"Model frequencies in groups {sizes}",
            self.pooled.describe_prior(),
            without_tiny_errors(self.table),
            f"Log Bayes factor for a difference {self.log_bayes_factor:.2f} ± {self.mcse:.2f}; "
            f"probability of the same frequencies {self.probability_same:.3g}",
            self.pooled._remark(),
        ]

    def _draw(self, ax: Place) -> Drawn:
        frequencies = self.table.rename(columns={"frequency": "mean"})
        return plot_effects(ax, frequencies, "frequency and 95% interval (line: all equal)", 1 / len(self.pooled.table))


@checked
def between_groups(
    evidences: Source | Mapping[Any, Source],
    groups: Facts | None = None,
    *,
    method: Method = "auto",
    prior: Prior = 1.0,
    families: Families | None = None,
    random_seed: Seed = None,
) -> GroupDifference:
    """Test whether groups of subjects have different model frequencies.

    Parameters
    ----------
    evidences
        A study or a table of log evidences. Or, with no ``groups``, a dict of one for each group.
    groups
        Each subject's group: a column of the study's trials, or a Series or dict by subject. A list serves
        where the subjects have no names.
    method, prior
        As for :func:`group_bms`.
    families
        They set a fair prior and give each group a table of families. The test is still of the models.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.

    Returns
    -------
    GroupDifference
        The Bayes factor for a difference, and the selection in each group.

    References
    ----------
    Rigoux, Stephan, Friston and Daunizeau (2014). Bayesian model selection for group studies - revisited. NeuroImage
    84, 971-985.

    Examples
    --------
    >>> import bayesmodels as bm
    >>> log_z = pd.DataFrame({"a": [0.0] * 4 + [-50] * 2, "b": [-50.0] * 4 + [0] * 2})
    >>> round(bm.between_groups(log_z, ["young"] * 4 + ["old"] * 2).probability_same, 3)
    0.125
    """
    if groups is None:
        if not isinstance(evidences, Mapping):
            raise ValueError("Give each subject's group, or a dict with a table of log evidences for each group.")
        parts = _in_one_order(evidences, "group")
        log_z = pd.concat({name: part.log_z for name, part in parts.items()}, names=["group"])
        data = _combined(parts, "group", log_z, np.vstack([part.mcse for part in parts.values()]))
        labels = log_z.index.get_level_values(0)
    else:
        data = as_evidences(evidences)
        labels = _group_of_each(groups, data)
    codes, names = pd.factorize(labels, sort=groups is not None)
    if not 2 <= len(names) <= MAX_LEVELS:
        raise ValueError(f"There must be 2 to {MAX_LEVELS} groups, not {len(names)}. See also model_regression.")

    select_in = partial(select, method=method, prior=prior, families=families, rng=generator(random_seed))
    pooled = select_in(data)
    each = {name: select_in(data.rows(codes == k)) for k, name in enumerate(names.tolist())}
    log_factor = sum(group.evidence.log_z for group in each.values()) - pooled.evidence.log_z
    # The subjects' errors are common to both hypotheses, and cancel as far as their attributions agree.
    shifts = pd.concat([group.attributions for group in each.values()]).loc[data.log_z.index] - pooled.attributions
    sampling = [group.evidence.diagnostics["sampling_error"] for group in (pooled, *each.values())]
    result = GroupDifference(
        log_bayes_factor=log_factor,
        mcse=float(np.hypot(np.linalg.norm(sampling), np.linalg.norm(shifts * data.mcse))),
        probability_same=float(expit(-log_factor)),
        table=pd.concat({name: group.table for name, group in each.items()}, names=["group"]),
        groups=each,
        pooled=pooled,
        warnings=tuple(dict.fromkeys(doubt for group in (pooled, *each.values()) for doubt in group.warnings)),
    )
    return warned(result)


@checked
def between_conditions(
    conditions: Mapping[Any, Source],
    *,
    factor: Whole | None = None,
    method: Method = "auto",
    prior: Positive = 1.0,
    families: Families | None = None,
    random_seed: Seed = None,
) -> GroupSelection:
    """Test whether subjects keep their model from one condition to another.

    Every combination of a model for each condition counts as one model. The combinations form two
    families, ``"same"`` and ``"different"``, so the answer is the result's ``families`` table.

    Parameters
    ----------
    conditions
        A study or a table of log evidences for each condition, all of the same subjects and models.
    factor
        In a factorial design, name the conditions by tuples such as ``("drug", "morning")``, and give
        the position of the factor to test. The others may change the model freely.
    method, prior
        As for :func:`group_bms`. VBA's prior is 0.5.
    families
        Count a change only if it is to another family of models.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.

    Returns
    -------
    GroupSelection
        Of the combinations of models, with the answer in ``families``.

    References
    ----------
    Rigoux, Stephan, Friston and Daunizeau (2014). Bayesian model selection for group studies - revisited. NeuroImage
    84, 971-985.
    """
    parts = _in_one_order(conditions, "condition")
    subjects, models = next(iter(parts.values())).log_z.axes
    for name, part in parts.items():
        parts[name] = part.rows(paired_rows(subjects, part.log_z.index, f"condition {name}"))
    if len(models) ** len(parts) > MAX_MODELS:
        raise ValueError(f"{len(models)} models in {len(parts)} conditions make over {MAX_MODELS:,} combinations.")
    if factor is not None and not all(isinstance(name, tuple) and 0 <= factor < len(name) for name in parts):
        raise ValueError(f"With factor={factor}, each condition's name must be a tuple with a level at that position.")

    combinations = np.array(list(product(range(len(models)), repeat=len(parts))))
    kinds = combinations if families is None else membership(families, models).to_numpy().argmax(axis=1)[combinations]
    others = [() if factor is None else name[:factor] + name[factor + 1 :] for name in parts]
    same = (kinds == kinds[:, [others.index(levels) for levels in others]]).all(axis=1)
    if same.all():
        raise ValueError(f"No two conditions differ in factor {factor} alone.")
    chosen = list(zip(parts.values(), combinations.T, strict=True))
    names = pd.Index([" → ".join(map(str, models[row])) for row in combinations], name="model")
    log_z = pd.DataFrame(sum(part.log_z.to_numpy()[:, k] for part, k in chosen), subjects, names)
    data = _combined(parts, "condition", log_z, np.sqrt(sum(part.mcse[:, k] ** 2 for part, k in chosen)))
    split = {"same": names[same], "different": names[~same]}
    return warned(select(data, method, prior, split, generator(random_seed)))


def _group_of_each(groups: Facts, data: EvidenceTable) -> pd.Series:
    table = for_subjects(groups, data.log_z.index, data.subjects, "groups")
    column = table.columns[0] if table.shape[1] == 1 else find_column(table, "group")
    if column is None:
        raise ValueError(f"groups must be one column, or have one named 'group'. It has: {listed(table) or 'none'}.")
    require_complete(table[[column]])
    return table[column]


def _in_one_order(tables: Mapping[Any, Source], what: str) -> dict[Any, EvidenceTable]:
    """Several tables of evidences with their models in one order."""
    if not isinstance(tables, Mapping) or len(tables) < 2:
        raise ValueError(f"Give a dict with a study or table of log evidences for each {what}, at least two.")
    parts = {name: as_evidences(table) for name, table in tables.items()}
    models = next(iter(parts.values())).log_z.columns
    for name, part in parts.items():
        if odd := set(models) ^ set(part.log_z.columns):
            raise ValueError(f"The {what} {name} does not have the same models as the first: see {listed(odd)}.")
        order = part.log_z.columns.get_indexer(models)
        parts[name] = replace(part, log_z=part.log_z.iloc[:, order], mcse=part.mcse[:, order])
    return parts


def _combined(parts: Mapping[Any, EvidenceTable], what: str, log_z: pd.DataFrame, mcse: Array) -> EvidenceTable:
    """A table that was made of the parts, with all their doubts."""
    doubts = tuple(f"In {what} {name}: {doubt}" for name, part in parts.items() for doubt in part.warnings)
    return EvidenceTable(log_z=log_z, mcse=mcse, kind=least_sure(part.kind for part in parts.values()), warnings=doubts)
