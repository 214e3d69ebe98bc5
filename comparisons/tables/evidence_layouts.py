"""From cells that are wide, long or transposed to tables of subjects by models."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bayesmodels.comparisons.tables.columns import (
    MODEL_NAMES,
    REPEATED,
    SUBJECT_NAMES,
    UNNAMED,
    find_column,
    require_column,
)
from bayesmodels.comparisons.tables.evidence_checks import Holds, check_name
from bayesmodels.comparisons.tables.values import Column, place, unescaped
from bayesmodels.samplers.base import listed

EVIDENCE_NAMES = ("log_z", "log_evidence", "log_model_evidence", "log_marginal_likelihood", "lme", "free_energy", "f")
# A negative or decimal number, before any other digit and not inside a word. Dates and codes such as s-01 are neither.
MARKED_NUMBER = re.compile(r"\D*?(?<![A-Za-z])(?:[-−]\d|\d+[.,]\d+(?![.,]?\d))")
VAGUE_NAMES = ("evidence", "value")  # these point to the column, but do not say what is in it


@dataclass(frozen=True, kw_only=True)
class Arranged:
    """What a table holds, each part subjects by models."""

    values: pd.DataFrame
    mcse: pd.DataFrame | None = None
    warnings: pd.DataFrame | None = None
    is_long: bool = False
    named_log_evidence: bool = False


def arrange(
    cells: pd.DataFrame, source: object, subject: str | None, models: Sequence[str] | None, holds: Holds | None
) -> Arranged:
    """``source`` names the table in messages."""
    columns = {name: Column(column, source) for name, column in cells.items()}
    subject = require_column(cells, subject, source) if subject else find_column(cells, *SUBJECT_NAMES)
    model = find_column(cells, *MODEL_NAMES)
    key = subject or model or _unnamed_key(columns)
    first = cells.columns[0]
    if key not in (None, first) and _is_row_numbers(columns[first]):
        del columns[first]

    if model is not None and subject is not None:
        if models:
            cells = cells[cells[model].isin(_spelled(cells[model].unique(), models, source))]
            columns = {name: Column(cells[name], source) for name in columns}
        layout = _long(cells, columns, subject, model, holds)
    elif model is not None:
        turned = _wide(columns, model, None, of_subjects=False).T
        layout = Arranged(values=turned.rename_axis(index="subject", columns="model"))
    else:
        return Arranged(values=_wide(columns, key, _spelled(cells.columns, models or (), source)))
    return replace(layout, values=layout.values[_spelled(layout.values.columns, models, source)]) if models else layout


def _spelled(names: Sequence[str], wanted: Sequence[str], source: object) -> list[str]:
    return [require_column(list(names), str(name), source) for name in wanted]


def _is_row_numbers(column: Column) -> bool:
    """R and pandas write them in a first column with no name, which R calls X when it reads them back."""
    name = str(column.cells.name)
    return bool(UNNAMED.fullmatch(name) or name in ("X", "index")) and bool(column.distinct.str.isdigit().all())


def _unnamed_key(columns: dict[str, Column]) -> str | None:
    """The column of subjects, where none is named so: a first one that holds labels."""
    first, *others = columns.values()
    if not others:
        return None
    if _is_row_numbers(first) and not others[0].has_numbers and others[0].cells.is_unique:
        return str(others[0].cells.name)
    has_header = not all(UNNAMED.fullmatch(name) for name in columns)
    is_index = _is_row_numbers(first) and (has_header or not others[-1].distinct.str.isdigit().all())
    return str(first.cells.name) if (is_index and first.cells.is_unique) or not first.has_numbers else None


def _wide(
    columns: dict[str, Column], key: str | None, chosen: list[str] | None, *, of_subjects: bool = True
) -> pd.DataFrame:
    first = next(iter(columns.values()))
    if key is None:
        index = pd.RangeIndex(1, len(first.cells) + 1)
    else:
        index = pd.Index(columns[key].labels(of_subjects=of_subjects))
        _refuse_repeats(columns[key].cells.to_frame(), first.source)
    names = chosen or [name for name, column in columns.items() if name != key and not _is_text(column)]
    if not names:
        raise ValueError(f"{first.source} has no column of log evidences. Its columns are: {listed(columns, 20)}.")
    for name in names:
        if repeated := REPEATED.fullmatch(name):
            raise ValueError(f"{first.source}: two columns are named {repeated[1]!r}. Rename one.")
    values = np.column_stack(_numbers([columns[name] for name in names]))
    if all(map(UNNAMED.fullmatch, names)):
        names = [f"m{k + 1}" for k in range(len(names))]
    return pd.DataFrame(values, index, [unescaped(name) for name in names]).rename_axis("subject")


def _is_text(column: Column) -> bool:
    """Whether a column may be passed over. Numbers with a star, a bracket or an error attached are not text."""
    if not column.is_note:
        return False
    filled = [cell for cell in column.distinct if cell]
    return 2 * sum(bool(MARKED_NUMBER.match(cell)) for cell in filled) <= len(filled)


def _long(cells: pd.DataFrame, columns: dict[str, Column], subject: str, model: str, holds: Holds | None) -> Arranged:
    source = columns[subject].source
    error, doubts = find_column(cells, "mcse"), find_column(cells, "warnings")
    value = find_column(cells, *(EVIDENCE_NAMES if holds in (None, "log_evidence") else [holds]), *VAGUE_NAMES)
    if value is None:
        others = [name for name in columns if name not in (subject, model, error) and columns[name].has_numbers]
        if len(others) != 1:
            raise ValueError(
                f"{source} has a column {model!r}, so it needs one named 'log_evidence' too. "
                "For a column named BIC, AIC or deviance, say so with `holds`."
            )
        (value,) = others
    named_log_evidence = value == find_column(cells, *EVIDENCE_NAMES)
    if named_log_evidence and holds not in (None, "log_evidence"):
        raise ValueError(f"{source}: the column {value!r} is named as log evidences, but `holds` is {holds!r}.")
    check_name(value, holds, source)
    keys = [columns[subject].labels(), columns[model].labels(of_subjects=False).astype(str)]
    _refuse_repeats(cells[[subject, model]], source)

    pairs = pd.MultiIndex.from_arrays(keys, names=["subject", "model"])

    def spread(column: np.ndarray) -> pd.DataFrame:
        return pd.Series(column, pairs).unstack().loc[keys[0].unique(), keys[1].unique()]

    values, *errors = map(spread, _numbers([columns[name] for name in (value, error) if name]))
    if len(gaps := np.argwhere(values.isna().to_numpy())):
        row, column = gaps[0]
        raise ValueError(f"{source} has no row for subject {values.index[row]} and model {values.columns[column]}.")
    return Arranged(
        values=values,
        mcse=errors[0] if errors else None,
        warnings=spread(columns[doubts].text().fillna("").to_numpy()) if doubts else None,
        is_long=True,
        named_log_evidence=named_log_evidence,
    )


def _numbers(columns: list[Column]) -> list[np.ndarray]:
    plain = [column.plain_numbers for column in columns if column.plain_numbers is not None]
    if len(plain) == len(columns):
        return plain
    marks = set[str]().union(*(column.marks() for column in columns))
    parsed = [column.numbers(marks).to_numpy(float) for column in columns]
    for column, is_gap in zip(columns, np.isnan(parsed), strict=True):
        if is_gap.any():
            cure = " If the column is no model, list the models with `models`." if is_gap.all() else ""
            raise ValueError(f"{column.place_of(column.cells.iloc[is_gap.argmax()])}: the value is missing.{cure}")
    return parsed


def _refuse_repeats(keys: pd.DataFrame, source: object) -> None:
    is_repeat = keys.duplicated()
    if is_repeat.any():
        row = is_repeat.idxmax()
        first = (keys == keys.loc[row]).all(axis=1).idxmax()
        what = " and ".join(f"{name} {value}" for name, value in keys.loc[row].items())
        rows = place(source, row) if isinstance(row, tuple) else f"{source}, rows {first} and {row}"
        raise ValueError(f"{rows}: {what} appears twice.")
