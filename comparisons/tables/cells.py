"""A file or a folder of files as one table of named columns, indexed by the rows' own numbers."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from bayesmodels.comparisons.tables.columns import counting_order, find_column, plain
from bayesmodels.comparisons.tables.grids import SAMPLE_ROWS, excel_grid, matlab_grid, text_grid
from bayesmodels.comparisons.tables.values import NUMBER

MAX_BYTES = 200_000_000  # a file is held several times over as text, and a larger one could fill the memory
WITH_SHEETS = {".xlsx": excel_grid, ".xlsm": excel_grid, ".mat": matlab_grid}
PARQUET = (".parquet", ".pq")
OTHER_SPREADSHEETS = (".xls", ".ods")
TABLES = (".csv", ".tsv", ".txt", ".dat", *WITH_SHEETS, *PARQUET, *OTHER_SPREADSHEETS)


def read_cells(path: Path, sheet: str | None, subjects: Collection[str], known: Collection[str] = ()) -> pd.DataFrame:
    """The cells below the header, as stripped text. Parquet's columns keep their types, and ``attrs`` says so.

    ``sheet`` names a worksheet or a MATLAB variable. ``subjects`` are the names that the subjects' column may have,
    and ``known`` those of other columns that the reader looks for.
    """
    names = {plain(name) for name in (*subjects, *known)}
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    if not path.is_dir():
        return _read_file(path, sheet, names)
    if not subjects:
        raise IsADirectoryError(f"{path} is a folder. Give one of its files.")
    return _read_folder(path, sheet, subjects, names)


def as_cells(table: pd.DataFrame) -> pd.DataFrame:
    """A table that has types, with its labels as columns, and its rows numbered from 1."""
    labels = [name for name in table.index.names if name is not None and name not in table.columns]
    table = table.reset_index(labels) if labels else table
    if not labels and table.index.names == [None] and not isinstance(table.index, pd.RangeIndex):
        table = table.rename_axis("").reset_index()
    cells = table.set_axis(_distinct([str(name).strip() for name in table.columns]), axis=1)
    cells.index = pd.RangeIndex(1, len(cells) + 1, name="row")
    cells.attrs = {"typed": True}
    return cells


def as_text(cells: pd.DataFrame) -> pd.DataFrame:
    """The cells as a CSV file would hold them."""
    if not cells.attrs.get("typed"):
        return cells
    text = cells.astype(str).fillna("")
    for name in cells.select_dtypes("floating"):
        text[name] = text[name].str.removesuffix(".0")
    text.attrs = {}
    return text


def _read_file(path: Path, sheet: str | None, known: set[str]) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES // 10**6} MB. Read it yourself and pass the DataFrame.")
    if suffix in OTHER_SPREADSHEETS:
        raise ValueError(f"Cannot read {path}: this spreadsheet format is not read. Save it as .xlsx or CSV.")
    if sheet is not None and suffix not in WITH_SHEETS:
        raise ValueError(f"{path} has no sheets, so `sheet` cannot be {sheet!r}. Leave it out.")
    try:
        if suffix in PARQUET:
            return as_cells(pd.read_parquet(path))
        return _below_header(WITH_SHEETS[suffix](path, sheet) if suffix in WITH_SHEETS else text_grid(path), known)
    except Exception as error:  # each library has its own errors for a damaged file
        raise ValueError(f"Cannot read {path}: {error}") from error


def _read_folder(folder: Path, sheet: str | None, subjects: Collection[str], known: set[str]) -> pd.DataFrame:
    """The files' tables, one below another. A file that names no subject holds the one it is named for."""
    is_hidden = re.compile(r"\.|~\$").match  # the second is Excel's lock file
    files = [file for file in folder.iterdir() if file.suffix.lower() in TABLES and not is_hidden(file.name)]
    files.sort(key=lambda file: counting_order(file.name))
    if not files:
        raise ValueError(f"The folder {folder} holds no table. It needs a file for each subject, such as s01.csv.")
    parts = {file: _read_file(file, sheet, known) for file in files}
    if not all(part.attrs.get("typed") for part in parts.values()):
        parts = {file: as_text(part) for file, part in parts.items()}
    first, key = parts[files[0]], next(iter(subjects))
    owners: dict[str, Path] = {}
    for file, part in parts.items():
        spelled = {name: find_column(first, name) for name in part.columns}
        own_key = find_column(part, *subjects)
        if not any(same for name, same in spelled.items() if name != own_key):
            raise ValueError(f"{file} shares no column with {files[0].name}. Keep only subjects' tables in the folder.")
        part = part.rename(columns={name: same for name, same in spelled.items() if same} | {own_key: key})
        if own_key is None:
            part.insert(0, key, file.stem)
        for subject in map(str, part[key].unique()):
            if subject and owners.setdefault(subject, file) != file:
                raise ValueError(
                    f"Subject {subject} is in both {owners[subject].name} and {file.name} of {folder}. "
                    "Keep one file for each subject."
                )
        parts[file] = part
    cells = pd.concat({file.name: part for file, part in parts.items()}, names=["file", "row"])
    return cells if cells.attrs.get("typed") else cells.fillna("")


def _below_header(grid: pd.DataFrame, known: set[str]) -> pd.DataFrame:
    """Skip titles, take the column names, and drop columns that have neither name nor values."""
    separator, widths = grid.attrs.pop("separator", None), grid.attrs.pop("widths", {})
    is_filled = grid != ""
    grid, is_filled = grid[is_filled.any(axis=1)], is_filled[is_filled.any(axis=1)]
    if grid.empty:
        raise ValueError("it is empty.")
    rows = [_trimmed(row) for row in grid.head(SAMPLE_ROWS).to_numpy().tolist()]
    start = _first_row(rows, known)
    for number, row in zip(grid.index, rows[:start], strict=False):
        if len(row) > 1 and _is_data(row, rows[start]) and any("." in cell for cell in row[1:]):
            raise ValueError(f"row {number} has numbers, but fewer than the rows below it.")
    below = rows[min(start + 1, len(rows) - 1)]
    header = rows[start] if _has_any(rows[start], known) or not _is_data(rows[start], below) else []
    labelled = [number for number, row in zip(grid.index, rows[:start], strict=False) if _labels_columns(row)]
    if labelled and not header:
        raise ValueError(f"row {labelled[-1]} may name the columns. Put the names in one row, just above the numbers.")
    if header and _may_be_data(header, below, known):
        raise ValueError(f"row {grid.index[start]} may be a header or data. Give the first column the name 'subject'.")
    body, is_filled = grid.iloc[start + bool(header) :], is_filled.iloc[start + bool(header) :]
    if body.empty:
        raise ValueError("it has a header but no rows of data.")
    if header and separator:
        if separator != " ":
            header = header + [""] * (widths.get(grid.index[start], 0) - len(header))
        if header[0] and len(header) < grid.shape[1] and is_filled[len(header)].all() and body[0].is_unique:
            header = ["", *header]  # R's write.table names every column but its row names
        _check_widths(is_filled, header, separator)

    names = header + [""] * (grid.shape[1] - len(header))
    kept = [place for place, name in enumerate(names) if name or is_filled[place].any()]
    names = _distinct(names)
    cells = body[kept].set_axis([names[place] for place in kept], axis=1).rename_axis("row")
    cells.attrs = {"separator": separator}
    return cells


def _check_widths(is_filled: pd.DataFrame, header: list[str], separator: str) -> None:
    """A cell too many, or one too few where spaces cannot mark an empty one, puts the rest in wrong columns."""
    is_odd = is_filled.iloc[:, len(header) :].any(axis=1)
    if separator == " ":
        is_odd |= ~is_filled[len(header) - 1]
    if is_odd.any():
        width = is_filled.loc[is_odd.idxmax()].to_numpy().nonzero()[0][-1] + 1
        raise ValueError(f"row {is_odd.idxmax()} has {width} cells, but the header has {len(header)}.")


def _first_row(rows: list[list[str]], known: set[str]) -> int:
    """The place of the table's first row, below any titles, which are narrower."""
    filled = [sum(map(bool, row)) for row in rows]
    counts = Counter(filled)
    usual = max(counts, key=lambda count: (counts[count] * count, count))

    def is_names(place: int) -> bool:
        return place < len(rows) and filled[place] >= usual and not any(map(_is_number, rows[place]))

    def starts_table(place: int) -> bool:
        # pandas and R leave their row names without a name.
        lacks_one_name = not rows[place][0] or len(rows[place]) == usual - 1
        is_above_data = place + 1 < len(rows) and filled[place + 1] >= usual - 1 and not is_names(place + 1)
        return filled[place] >= usual or (filled[place] == usual - 1 and lacks_one_name and is_above_data)

    start = next((place for place in range(len(rows)) if starts_table(place)), 0)
    # A row that names a column which the reader looks for is the header, even if it leaves others unnamed.
    named = [place for place in range(start + 1) if filled[place] > 1 and _has_any(rows[place], known)]
    return named[-1] if named and not is_names(start) else start


def _is_data(row: list[str], below: list[str]) -> bool:
    """Columns may be named by numbers too: 1, 2, 3, or subjects' codes above rows of other numbers."""
    numbers = [cell for cell in row if _is_number(cell)]
    is_counting = numbers in [[str(k + start) for k in range(len(numbers))] for start in (0, 1)]
    are_codes = row[0] not in numbers and all(map(str.isdigit, numbers))
    are_names = is_counting or (are_codes and not all(map(str.isdigit, below[1:])))
    return len(numbers) >= max(sum(map(bool, row)) - 1, 1) and not are_names


def _labels_columns(row: list[str]) -> bool:
    """Whether a row has words above the columns of values, as a title in the first column has not."""
    return any(cell and not _is_number(cell) for cell in row[1:]) and (not row[0] or len(row) > 2)


def _may_be_data(header: list[str], below: list[str], known: set[str]) -> bool:
    """A label and whole numbers above other positive numbers may be a subject whose values happen to be whole."""
    is_alike = _is_data(header, header) and not any(cell.startswith(("-", "−")) for cell in below)
    return is_alike and bool(header[0]) and not _has_any(header, known)


def _has_any(row: list[str], known: set[str]) -> bool:
    return any(plain(cell) in known for cell in row)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(NUMBER, cell))


def _trimmed(row: list[str]) -> list[str]:
    return row[: max(place for place, cell in enumerate(row) if cell) + 1]


def _distinct(names: list[str]) -> list[str]:
    """Columns with no name or a shared one are named by their places, so that neither passes for the other."""
    # These are what pandas, R and readr call a column without a name when they read one.
    names = ["" if re.fullmatch(r"Unnamed: \d+|\.\.\.\d+", name) else name for name in names]
    uses = Counter(names)
    return [
        f"column {place}" if not name else name if uses[name] == 1 else f"{name} (column {place})"
        for place, name in enumerate(names, start=1)
    ]
