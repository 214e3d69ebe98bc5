"""The subjects' data session by session, and their covariates."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.populations.cohort import Sessions
from bayesmodels.comparisons.studies.subject_fit import Builder
from bayesmodels.comparisons.studies.trials import Trials, check_builds, doubt_of
from bayesmodels.comparisons.tables.columns import require_column
from bayesmodels.comparisons.tables.design import design_matrix
from bayesmodels.comparisons.tables.subjects import Facts, for_subjects
from bayesmodels.samplers.base import Array, as_list, listed

RESERVED = ("spread", "reliability", "correlation", "frequency")  # the table's other terms


@dataclass(frozen=True, kw_only=True)
class Arranged:
    data: Sessions
    cells: pd.Index
    """The subject of each row of ``known``, and the session if there are any. A subject's rows are together."""
    known: pd.DataFrame
    """The columns of the trials that have one value in each cell."""
    doubts: tuple[str, ...]

    @property
    def is_present(self) -> Array:
        """By subject and session."""
        return np.array([[rows is not None for rows in sessions] for sessions in self.data.values()])

    def covariates(self, facts: Facts | None) -> pd.DataFrame:
        """A row for each cell. Columns of the trials may change from one session to the next."""
        subjects = pd.Index(list(self.data), name="subject", tupleize_cols=False)
        if facts is None or not len(facts):
            return pd.DataFrame(index=self.cells)
        is_table = isinstance(facts, pd.DataFrame | pd.Series | Mapping)
        if not is_table and all(isinstance(name, str) for name in as_list(facts)):
            return for_subjects(facts, self.cells, self.known, "covariates")
        table = for_subjects(facts, subjects, pd.DataFrame(), "covariates")
        return table.take(np.nonzero(self.is_present)[0]).set_axis(self.cells)

    def design(self, covariates: pd.DataFrame, fitted: pd.DataFrame) -> tuple[Array, dict[str, float]]:
        """By subject, session and term: ones, then each covariate in the ``fitted`` ones' SDs. Also those SDs."""
        matrix = own = design_matrix(fitted)
        if clashes := [name for name in matrix if name in RESERVED]:
            raise ValueError(f"A covariate cannot be named {clashes[0]!r}, which is a term of the table. Rename it.")
        if covariates is not fitted:  # together, so that text is coded as it was
            both = pd.concat([fitted, covariates.set_axis(fitted.columns, axis=1)])
            for name, old in fitted.select_dtypes("category").items():
                both[name] = pd.Categorical(
                    both[name], list(dict.fromkeys([*old.cat.categories, *both[name].dropna()]))
                )
            own = design_matrix(both)[len(fitted) :]
            if list(own) != list(matrix):
                raise ValueError(f"A covariate has a level that the population has not seen. It has: {listed(matrix)}.")
        units = matrix.iloc[:, 1:].std(ddof=0)
        design = np.ones((*self.is_present.shape, matrix.shape[1]))
        design[self.is_present, 1:] = ((own - matrix.mean())[units.index] / units).to_numpy()
        return design, {str(name): float(unit) for name, unit in units.items()}


def arranged(
    functions: Mapping[Hashable, Builder],
    data: Mapping[Hashable, Any],
    sessions: str | None,
    allow_missing: bool,
    fewest_sessions: int = 1,
) -> Arranged:
    """Sessions are exchangeable, so a subject's are simply numbered, whatever their labels."""
    index = pd.Index(list(data), name="subject", tupleize_cols=False)
    if sessions is not None:
        index, data = _by_session(data, sessions)
    check_builds(functions, data)
    gaps = data.gaps(functions) if isinstance(data, Trials) and not allow_missing else {}
    grouped: dict[Hashable, list[Any]] = {}
    for subject, rows in zip(index.get_level_values(0).tolist(), data.values(), strict=True):
        grouped.setdefault(subject, []).append(rows)
    most = max(fewest_sessions, *map(len, grouped.values()))
    return Arranged(
        data={subject: (*own, *[None] * (most - len(own))) for subject, own in grouped.items()},
        cells=index,
        known=data.constants().set_axis(index) if isinstance(data, Trials) else pd.DataFrame(index=index),
        doubts=tuple(map(doubt_of, list(gaps.values())[:1])),
    )


def _by_session(data: Mapping[Hashable, Any], sessions: str) -> tuple[pd.Index, Trials]:
    if not isinstance(data, Trials):
        raise TypeError("sessions names a column, so the trials must be a table.")
    table, column = data.table, require_column(data.table, sessions, "The table of trials")
    if table[column].isna().any():
        raise ValueError(f"Row {table.index[table[column].isna()][0]} has no value in column {column!r}.")
    table = table.take(np.argsort(pd.factorize(table[data.by])[0], kind="stable"))
    cells = pd.MultiIndex.from_frame(table[[data.by, column]].drop_duplicates(), names=["subject", "session"])
    name = f"{data.by} and {column}"
    labels = table[data.by].astype(str) + f", {column} " + table[column].astype(str)
    return cells, Trials(table.assign(**{name: labels.to_numpy()}), name)
