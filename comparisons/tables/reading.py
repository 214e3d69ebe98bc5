"""Read tables as users keep them, and write tables that are safe to open in a spreadsheet."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from numpy.typing import ArrayLike

from bayesmodels.comparisons.tables.cells import as_text, read_cells
from bayesmodels.comparisons.tables.columns import find_column, plain, require_column
from bayesmodels.comparisons.tables.evidence_checks import Holds
from bayesmodels.comparisons.tables.evidence_reading import read_log_evidences
from bayesmodels.comparisons.tables.values import FORMULA, NUMBER, Column, mixed_problem
from bayesmodels.samplers.base import Rule, as_list, checked, listed

type File = str | os.PathLike[str]
type Name = Annotated[str, Rule("a name", lambda value: isinstance(value, str))]
type Names = Annotated[Iterable[str], Rule("a name or a list of names", lambda value: isinstance(value, Iterable))]


def read_table(
    path: File, *, labels: Sequence[str] = (), text: Iterable[str] = (), sheet: str | None = None
) -> pd.DataFrame:
    """Read any table, indexed by the file's own row numbers.

    Columns of numbers become numbers, with NaN where one is missing. The first of ``labels`` that is a column
    stays as typed and may have no gaps; those in ``text`` stay as text. A column that mixes numbers and words
    is refused only when it is used as numbers.
    """
    text = list(text)
    cells = read_cells(Path(path), sheet, labels, text)
    key, is_text = find_column(cells, *labels), {plain(name) for name in text}
    typed = {} if key is None else {key: Column(as_text(cells[[key]])[key], path).labels()}
    if not cells.attrs.get("typed"):
        columns = {name: Column(column, path) for name, column in cells.items() if name != key}
        typed |= {name: columns.pop(name).text() for name in list(columns) if plain(name) in is_text}
        marks = set[str]().union(*(column.marks() for column in columns.values()))
        # Semicolons are there to leave commas to the numbers. Elsewhere "1,2" may as well be a pair.
        may_be_pairs = cells.attrs.get("separator") != ";"
        if may_be_pairs and "." in marks:
            marks = {"."}
        typed |= {name: column.typed(marks, may_be_pairs=may_be_pairs) for name, column in columns.items()}
    return pd.DataFrame({name: typed.get(name, column) for name, column in cells.items()})


@checked
def read_trials(path: File, by: Name = "subject", *, text: Names = (), sheet: Name | None = None) -> pd.DataFrame:
    """Read a table with one row per trial from a CSV, TSV, Excel, MATLAB or Parquet file, or a folder of them.

    Parameters
    ----------
    path
        The file, or a folder with a file for each subject. A file without the column ``by`` holds the subject
        that it is named for.
    by
        The column that names the subject, in any letter case. A label such as 007 stays as typed.
    text
        Columns to keep as plain text. Otherwise a column of numbers with a word in it raises a warning that
        names the cell, and cannot be used as numbers.
    sheet
        The worksheet or MATLAB variable, where the file has several.

    Returns
    -------
    DataFrame
        Indexed by the row numbers of the file, so that later messages can point to a row.
    """
    text = as_list(text)
    table = read_table(path, labels=[by], text=text, sheet=sheet)
    table = table.rename(columns={require_column(table, by, path): by})
    for name in text:
        require_column(table, name, path)
    problems = [problem for _, column in table.items() if (problem := mixed_problem(column))]
    if problems and table.shape[1] == 2:  # the only data are sure to be used
        raise ValueError(problems[0])
    if problems:
        notice = "Some columns cannot be used as numbers, which matters only if a model does so."
        warnings.warn(f"{notice} {listed(problems, 3, ' ')}", stacklevel=3)
    return table


@checked
def read_evidences(
    path: File | pd.DataFrame | Mapping[Any, ArrayLike] | ArrayLike,
    *,
    holds: Holds | None = None,
    subject: Name | None = None,
    models: Names | None = None,
    sheet: Name | None = None,
) -> pd.DataFrame:
    """Read log evidences, as a table of subjects by models that every group analysis takes without question.

    The table is wide (a row per subject, a column per model) or long (columns ``subject``,
    ``model`` and ``log_evidence``). A bare matrix is taken as subjects by models, as in SPM.

    Parameters
    ----------
    path
        A CSV, TSV, Excel, MATLAB or Parquet file, a folder with a file for each subject, a DataFrame or an array.
    holds
        What the numbers are. ``"bic"``, ``"aic"`` and ``"deviance"`` are multiplied by -1/2. ``"log_evidence"``
        vouches for values that would be refused, such as positive ones. By default they are taken for log
        evidences unless something suggests otherwise.
    subject
        The column that names the subject, if its name does not show it.
    models
        The models to keep, where the table has other columns of numbers too.
    sheet
        The worksheet or MATLAB variable, where the file has several.

    Returns
    -------
    DataFrame
        Log evidences, subjects by models.

    Raises
    ------
    ValueError
        If the table could be misread, or seems to hold something else. The message says how to settle it.

    Examples
    --------
    >>> bic = pd.DataFrame({"simple": [210.5, 188.0], "full": [204.5, 191.0]})
    >>> read_evidences(bic, holds="bic")["full"].tolist()
    [-102.25, -95.5]
    """
    chosen = as_list(() if models is None else models)
    return read_log_evidences(path, holds=holds, subject=subject, models=chosen, sheet=sheet)[0]


def with_labels(table: pd.DataFrame) -> pd.DataFrame:
    """The table with its row labels, if it has any, as leading columns, and one line of column names."""
    is_positional = table.index.names == [None] and isinstance(table.index, pd.RangeIndex)
    flat = table.reset_index(drop=is_positional, allow_duplicates=True)
    names = [" ".join(map(str, name)).strip() if isinstance(name, tuple) else name for name in flat.columns]
    return flat.set_axis(names, axis=1)


def write_csv(table: pd.DataFrame, path: File) -> None:
    """Write a table in which no text can run as a spreadsheet formula."""

    def inert(cell: object) -> object:
        is_formula = isinstance(cell, str) and FORMULA.match(cell) and not re.fullmatch(NUMBER, cell)
        return f"'{cell}" if is_formula else cell

    flat = with_labels(table)
    columns = [column if column.dtype.kind in "biuf" else column.map(inert) for _, column in flat.items()]
    pd.concat(columns, axis=1).to_csv(path, index=False, header=[inert(name) for name in flat.columns])
