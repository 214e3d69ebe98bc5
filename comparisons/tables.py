"""Read tables as users keep them, and write tables that are safe to open in a spreadsheet."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.cells import NUMBER, read_cells

type File = str | os.PathLike[str]

SUBJECT_NAMES = ("subject", "subjects", "subject_id", "subj", "sub", "participant", "participant_id", "id")
MODEL_NAMES = ("model", "models", "model_name")
EVIDENCE_NAMES = (
    "log_z",
    "log_evidence",
    "log_model_evidence",
    "lme",
    "free_energy",
    "f",
    "evidence",
    "value",
)
MISSING = {"", "na", "n/a", "nan", "#n/a", "null", "none", "."}
SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
# What a person would take for a number: grouped digits, brackets, a trailing sign.
NUMBER_LIKE = re.compile(rf"\(?(?:{NUMBER}|[-+−]?\d{{1,3}}(?:[,.'\s]\d{{3}})+(?:[.,]\d+)?)[-)]?")
UNNAMED = re.compile(r"column \d+")
FORMULA = re.compile(r"[=+\-@\t\r]")


def read_table(
    path: File, *, labels: Iterable[str] = (), text: Iterable[str] = (), sheet: str | None = None
) -> pd.DataFrame:
    """Read any table, indexed by the file's own row numbers.

    Columns of numbers become numbers, with NaN where one is missing. Those named in ``labels``
    (any that exist) stay as typed and may have no gaps; those in ``text`` stay as text.
    """
    cells = read_cells(Path(path), sheet)
    decimal_comma = _has_decimal_commas(cells)
    as_labels, as_text = {_plain(name) for name in labels}, {_plain(name) for name in text}
    columns = {}
    for name, column in cells.items():
        if _plain(name) in as_labels:
            columns[name] = _labels(column, path)
        elif _plain(name) not in as_text and _is_numeric(column):
            columns[name] = _numbers(column, path, decimal_comma)
        elif set(map(str.lower, column.unique())) <= {"true", "false"}:
            columns[name] = column.str.lower() == "true"
        else:
            columns[name] = column.mask(column.isin(MISSING - {"none", "."} | {"NA", "N/A"})).infer_objects()
    return pd.DataFrame(columns)


def read_trials(path: File, by: str = "subject", *, text: Iterable[str] = (), sheet: str | None = None) -> pd.DataFrame:
    """Read a table with one row per trial from a CSV, TSV, Excel or MATLAB file.

    Parameters
    ----------
    by
        The column that names the subject, in any letter case. A label such as 007 stays as typed.
    text
        Columns to keep as text. Otherwise a word in a column of numbers is an error.
    sheet
        The worksheet or MATLAB variable, where the file has several.

    Returns
    -------
    DataFrame
        Indexed by the row numbers of the file, so that later messages can point to a row.
    """
    table = read_table(path, labels=[by], text=text, sheet=sheet)
    return table.rename(columns={require_column(table, by, str(path)): by})


def read_evidences(
    path: File, *, subject: str | None = None, models: Sequence[str] | None = None, sheet: str | None = None
) -> pd.DataFrame:
    """Read log evidences from a CSV, TSV, Excel or MATLAB file, as a table of subjects by models.

    The file is wide (a row per subject, a column per model) or long (columns ``subject``,
    ``model`` and ``log_evidence``). A bare matrix is taken as subjects by models, as in SPM.

    Parameters
    ----------
    subject
        The column that names the subject, if its name does not show it.
    models
        The models to keep, where the file has other columns of numbers too.
    sheet
        The worksheet or MATLAB variable, where the file has several.
    """
    return read_evidence_tables(path, subject=subject, models=models, sheet=sheet)["log_z"]


def read_evidence_tables(
    path: File, *, subject: str | None = None, models: Sequence[str] | None = None, sheet: str | None = None
) -> dict[str, pd.DataFrame]:
    """``log_z`` and, where a long file has them, ``mcse`` and ``warnings``: each subjects by models."""
    cells = read_cells(Path(path), sheet)
    subject = require_column(cells, subject, str(path)) if subject else find_column(cells, *SUBJECT_NAMES)
    model = find_column(cells, *MODEL_NAMES)
    if model is not None and subject is not None:
        tables = _from_long(cells, subject, model, path)
    elif model is not None:
        tables = {"log_z": _from_wide(cells, model, None, path).T}
    else:
        tables = {"log_z": _from_wide(cells, subject, models, path)}
    if models:
        chosen = [require_column(tables["log_z"], name, str(path)) for name in models]
        tables = {name: table[chosen] for name, table in tables.items()}
    return {name: table.rename_axis(index="subject", columns="model") for name, table in tables.items()}


def _from_wide(cells: pd.DataFrame, key: str | None, models: Sequence[str] | None, path: File) -> pd.DataFrame:
    def whole(name: str) -> bool:
        return all(cell.isdigit() for cell in cells[name].to_numpy())

    first = cells.columns[0]
    is_index = whole(first) and cells[first].is_unique and not whole(cells.columns[-1])
    if key is None and (not _is_numeric(cells[first]) or (UNNAMED.fullmatch(first) and is_index)):
        key = first
    if key is None:
        index = pd.RangeIndex(1, len(cells) + 1)
    else:
        index = pd.Index(_labels(cells[key], path))
        _refuse_repeats(cells[[key]], path)
    if models:
        names = [require_column(cells, name, str(path)) for name in models]
    else:
        names = [name for name in cells if name != key and not _is_note(cells[name])]
        counts = [name for name in names if whole(name)]
        if counts and len(counts) < len(names):
            raise ValueError(
                f"{path}: column {counts[0]!r} holds whole numbers, unlike a log evidence. "
                "Name it with `subject` if it labels the subjects, or list the models with `models`."
            )
    if not names:
        raise ValueError(f"{path} has no column of log evidences. Its columns are: {', '.join(cells)}.")
    decimal_comma = _has_decimal_commas(cells[names])
    values = np.column_stack([_evidences(cells[name], path, decimal_comma) for name in names])
    if all(map(UNNAMED.fullmatch, names)):
        names = [f"m{k + 1}" for k in range(len(names))]
    return pd.DataFrame(values, index, [_unescaped(name) for name in names])


def _from_long(cells: pd.DataFrame, subject: str, model: str, path: File) -> dict[str, pd.DataFrame]:
    error, doubts = find_column(cells, "mcse"), find_column(cells, "warnings")
    others = [name for name in cells if name not in (subject, model, error) and _is_numeric(cells[name])]
    value = find_column(cells, *EVIDENCE_NAMES) or (others[0] if len(others) == 1 else None)
    if value is None:
        raise ValueError(f"{path} has a column {model!r}, so it needs one named 'log_evidence' too.")
    _refuse_repeats(cells[[subject, model]], path)
    keys = [_labels(cells[subject], path), _labels(cells[model], path).astype(str)]
    decimal_comma = _has_decimal_commas(cells[[value]])
    columns = {"log_z": _evidences(cells[value], path, decimal_comma)}
    if error:
        columns["mcse"] = _evidences(cells[error], path, decimal_comma)
    if doubts:
        columns["warnings"] = cells[doubts]
    tables = {
        name: column.set_axis(pd.MultiIndex.from_arrays(keys)).unstack().loc[keys[0].unique(), keys[1].unique()]
        for name, column in columns.items()
    }
    for row, column in np.argwhere(tables["log_z"].isna().to_numpy())[:1]:
        who, which = tables["log_z"].index[row], tables["log_z"].columns[column]
        raise ValueError(f"{path} has no row for subject {who} and model {which}.")
    return tables


def find_column(table: pd.DataFrame, *names: str) -> str | None:
    """The first of ``names`` that is a column, whatever its letter case and spacing."""
    spelled = {_plain(column): column for column in table.columns}
    for name in names:
        if name in table.columns or _plain(name) in spelled:
            return name if name in table.columns else spelled[_plain(name)]
    return None


def require_column(table: pd.DataFrame, name: str, owner: str) -> str:
    """Like :func:`find_column`, but a missing column is an error."""
    found = find_column(table, name)
    if found is None:
        raise ValueError(f"{owner} has no column {name!r}. Its columns are: {listed(table.columns, 20)}.")
    return found


def listed(items: Iterable[Any], limit: int = 5, separator: str = ", ") -> str:
    """The first few items, for a message."""
    names = [str(item) for item in items]
    return separator.join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def printed(table: pd.DataFrame) -> str:
    """A table to three decimals, with errors too small to show left out."""
    hidden = [name for name in table if str(name).endswith("mcse") and not (table[name] >= 5e-4).any()]
    shown = table.drop(columns=hidden).rename_axis(columns=None)
    return shown.to_string(float_format="{:.3f}".format, max_rows=120, index_names=False)


def with_labels(table: pd.DataFrame) -> pd.DataFrame:
    """The table with its row labels, if it has any, as leading columns, and one line of column names."""
    is_positional = table.index.names == [None] and isinstance(table.index, pd.RangeIndex)
    flat = table.reset_index(drop=is_positional, allow_duplicates=True)
    names = [" ".join(map(str, name)).strip() if isinstance(name, tuple) else name for name in flat.columns]
    return flat.set_axis(names, axis=1)


def write_csv(table: pd.DataFrame, path: File) -> None:
    """Write a table in which no text can run as a spreadsheet formula."""

    def inert(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and FORMULA.match(cell) and not re.fullmatch(NUMBER, cell)
        return f"'{cell}" if is_formula else cell

    flat = with_labels(table)
    columns = [column if column.dtype.kind in "biuf" else column.map(inert) for _, column in flat.items()]
    pd.concat(columns, axis=1).to_csv(path, index=False, header=[inert(name) for name in flat.columns])


def _unescaped(label: str) -> str:
    return label[1:] if label.startswith("'") and FORMULA.match(label, 1) else label


def _plain(name: Any) -> str:
    return re.sub(r"[\s_-]", "", str(name)).casefold()


def _missing(column: pd.Series) -> pd.Series:
    return column.isin([cell for cell in column.unique() if cell.lower() in MISSING])


def _is_numeric(column: pd.Series) -> bool:
    sample = [cell for cell in column.iloc[:: len(column) // 1000 + 1] if cell.lower() not in MISSING]
    sample = sample or list(column[~_missing(column)])
    return 2 * sum(bool(NUMBER_LIKE.fullmatch(cell)) for cell in sample) > len(sample)


def _is_note(column: pd.Series) -> bool:
    """Whether a column is text, such as a group or a date, rather than a model whose values are all bad."""
    bad_value = re.compile(rf"#.*|[-+]?inf\w*|{NUMBER_LIKE.pattern}", re.IGNORECASE)
    return not any(map(bad_value.fullmatch, column.to_numpy())) and not _missing(column).all()


def _has_decimal_commas(cells: pd.DataFrame) -> bool:
    """Whether some comma cannot be a thousands separator, as in 12,5."""
    commas = (cell for cell in cells.to_numpy().ravel() if "," in cell and re.fullmatch(NUMBER, cell))
    return any(not re.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}", cell) for cell in commas)


def _at(path: File, column: pd.Series, row: int) -> str:
    return f"{path}, row {row}, column {column.name!r}"


def _labels(column: pd.Series, path: File) -> pd.Series:
    distinct = column.unique()
    for label in distinct:
        if label.lower() in SUMMARIES or label.lower() in ("", "nan", "n/a", "#n/a"):
            problem = f"{label!r} is a summary row. Delete it" if label.lower() in SUMMARIES else "no label"
            raise ValueError(f"{_at(path, column, (column == label).idxmax())}: {problem}.")
    if all(re.fullmatch(r"0|[1-9][0-9]{0,17}", label) for label in distinct):
        return column.astype("int64")  # they print exactly as typed
    return column.map({label: _unescaped(label) for label in distinct})


def _numbers(column: pd.Series, path: File, decimal_comma: bool) -> pd.Series:
    def number(cell: str) -> float:
        try:
            if not (decimal_comma and "." in cell.strip(".")) and "_" not in cell:
                return float((cell.replace(",", ".") if decimal_comma else cell).replace("−", "-"))
        except ValueError:
            if cell.lower() in MISSING:
                return np.nan
        cure = " Write it plainly, with no thousands separator and one kind of decimal mark."
        where = _at(path, column, (column == cell).idxmax())
        raise ValueError(f"{where}: {cell!r} is not a number.{cure if NUMBER_LIKE.fullmatch(cell) else ''}")

    codes, distinct = pd.factorize(column.to_numpy())
    values = np.array([number(cell) for cell in distinct])
    if np.all(np.abs(values) < 2**53) and np.all(values == np.round(values)):
        values = values.astype("int64")
    return pd.Series(values[codes], column.index, name=column.name)


def _evidences(column: pd.Series, path: File, decimal_comma: bool) -> pd.Series:
    values = _numbers(column, path, decimal_comma).astype(float)
    for row in values.index[values.isna() | (values == np.inf)][:1]:
        problem = "the value is missing" if np.isnan(values[row]) else "a log evidence cannot be infinite"
        raise ValueError(f"{_at(path, column, row)}: {problem}.")
    return values


def _refuse_repeats(keys: pd.DataFrame, path: File) -> None:
    for row in keys.index[keys.duplicated()][:1]:
        first = (keys == keys.loc[row]).all(axis=1).idxmax()
        what = " and ".join(f"{name} {value}" for name, value in keys.loc[row].items())
        raise ValueError(f"{path}, rows {first} and {row}: {what} appears twice.")
