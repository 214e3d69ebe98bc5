"""A CSV, TSV, Excel or MATLAB file as a grid of text, with its rows numbered as the user sees them."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

MAX_BYTES = 200_000_000
SAMPLE_ROWS = 200  # enough to tell the separator and the width of the table
NUMBER = r"[-+−]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"

type Rows = list[tuple[int, list[str]]]


def read_cells(path: Path, sheet: str | None) -> pd.DataFrame:
    """The cells below the header, stripped. ``sheet`` names a worksheet or a MATLAB variable."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES // 10**6} MB. Read it yourself and pass the DataFrame.")
    readers = {".xlsx": _excel_rows, ".xlsm": _excel_rows, ".mat": _matlab_rows}
    try:
        if path.suffix.lower() in (".xls", ".ods"):
            raise ValueError("this spreadsheet format is not read. Save it as .xlsx or CSV.")
        rows = readers[path.suffix.lower()](path, sheet) if path.suffix.lower() in readers else _text_rows(path)
        return _below_header([(number, row) for number, row in rows if any(row)])
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except Exception as error:  # each library has its own errors for a damaged file
        raise ValueError(f"Cannot read {path}: {error}") from error


def _text_rows(path: Path) -> Rows:
    text = path.read_text(encoding="utf-8-sig")
    sample = [line for line in text[:1_000_000].split("\n") if line.strip()][:SAMPLE_ROWS]

    def regularity(separator: str) -> int:
        widths = Counter(len(row) for row in csv.reader(sample, delimiter=separator, skipinitialspace=True))
        return max((count for width, count in widths.items() if width > 1), default=0)

    # Ties go to the first, because commas also appear inside numbers.
    separator = max("\t;|,", key=regularity)
    if 2 * regularity(separator) < min(regularity(" "), len(sample)):
        separator = " "
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(number, row) for number, row in rows if not (row and row[0].startswith("```"))]


def _excel_rows(path: Path, sheet: str | None) -> Rows:
    import openpyxl

    def text(cell: Any) -> str:
        if isinstance(cell.value, int) and re.fullmatch("00+", cell.number_format):
            return str(cell.value).zfill(len(cell.number_format))  # 7, shown as 007
        return "" if cell.value is None else str(cell.value).strip()

    sheets = {}
    with path.open("rb") as file:
        for page in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            if page.title == sheet or (sheet is None and page.sheet_state == "visible"):
                page.reset_dimensions()  # some programs record a wrong size
                rows = [[text(cell) for cell in row] for row in page.iter_rows()]
                if any(re.fullmatch(NUMBER, cell) for row in rows for cell in row[1:]):  # not a page of notes
                    sheets[page.title] = rows
    if not sheets and sheet is None:
        raise ValueError("no sheet has a table of numbers.")
    return list(enumerate(_only(sheets, sheet, "sheet"), start=1))


def _matlab_rows(path: Path, variable: str | None) -> Rows:
    """A matrix, named by any lists of text that fit it; or vectors of one length, as columns."""
    from scipy.io.matlab import MatlabOpaque, loadmat

    try:
        contents = loadmat(path, simplify_cells=True)
    except NotImplementedError:  # version 7.3
        try:
            from pymatreader import read_mat
        except ImportError as error:
            raise ValueError("a MATLAB 7.3 file needs `pip install bayesmodels[matlab]`.") from error
        contents = read_mat(path)

    def leaves(struct: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str, np.ndarray]]:
        """The name, dotted path and contents of each array. SciPy cannot decode objects such as tables."""
        for name, value in struct.items():
            if isinstance(value, dict):
                yield from leaves(value, f"{prefix}{name}.")
            elif not name.startswith("__") and isinstance(value, np.ndarray | list) and type(value) is not MatlabOpaque:
                yield name, prefix + name, np.array(value, dtype=object)

    found = list(leaves(contents))
    if inside := [leaf for leaf in found if leaf[1].startswith(f"{variable}.")]:
        found, variable = inside, None
    elif variable and "." in variable:  # a matrix takes its labels from its own struct
        struct, _, variable = variable.rpartition(".")
        found = [leaf for leaf in found if leaf[1] == f"{struct}.{leaf[0]}"]
    uses = Counter(name for name, _, _ in found)
    arrays = {name if uses[name] == 1 else dotted: array for name, dotted, array in found}
    matrices = {name: array for name, array in arrays.items() if array.ndim == 2}
    vectors = {name: array for name, array in arrays.items() if array.ndim == 1}
    if matrices or variable:
        body = _only(matrices, variable, "matrix")
        texts = {name: list(array) for name, array in vectors.items() if all(type(x) is str for x in array)}
        models = [texts[name] for name in texts if "model" in name.lower() or "name" in name.lower()]
        subjects = [list(vectors[name]) for name in vectors if name.lower().startswith(("sub", "partic"))]
        models = [names for names in models if names not in subjects]
        if models and len(models[0]) == body.shape[0] != body.shape[1]:
            body = body.T
        table = [names for names in models if len(names) == body.shape[1]][:1] + body.tolist()
        if subjects and len(subjects[0]) == len(body):
            if len(table) == len(body):
                table.insert(0, [f"m{k + 1}" for k in range(body.shape[1])])
            table = [[label, *row] for label, row in zip(["subject", *subjects[0]], table, strict=True)]
    elif len({len(vector) for vector in vectors.values()}) == 1 and len(vectors) > 1:
        table = [list(vectors), *zip(*vectors.values(), strict=True)]
    else:
        raise ValueError("it holds no matrix, nor vectors of one length. Export a table with writetable.")
    first = 1 - (len(table) > len(body)) if matrices else 0  # names are not a row in MATLAB

    def text(cell: Any) -> str:
        return repr(float(cell)).removesuffix(".0") if isinstance(cell, float) else str(cell).strip()

    return [(number, [text(cell) for cell in row]) for number, row in enumerate(table, start=first)]


def _only(choices: dict[str, Any], chosen: str | None, what: str) -> Any:
    if chosen in choices:
        return choices[chosen]
    if chosen is not None:
        raise ValueError(f"it has no {what} {chosen!r} with data.")
    if len(choices) > 1:
        raise ValueError(f"it has more than one {what} ({', '.join(choices)}). Choose one with `sheet`.")
    return next(iter(choices.values()), [])


def _below_header(rows: Rows) -> pd.DataFrame:
    """Skip titles, take the column names, and drop columns that have neither name nor values."""
    if not rows:
        raise ValueError("it is empty.")

    def filled(row: list[str]) -> int:
        return sum(map(bool, row))

    def is_header(place: int) -> bool:
        row = rows[place][1]
        unnamed_index = not row[0] or len(row) == len(rows[-1][1]) - 1  # as pandas and R write it
        is_title = place + 1 < len(rows) and is_names(rows[place + 1][1]) and filled(row) < usual
        return filled(row) + unnamed_index >= usual and not is_title

    def is_names(row: list[str]) -> bool:
        return filled(row) >= usual and not any(re.fullmatch(NUMBER, cell) for cell in row)

    def is_data(place: int) -> bool:
        """Columns may be named by numbers too: 1, 2, 3, or subjects' codes above rows of decimals."""
        row, below = rows[place][1], rows[min(place + 1, len(rows) - 1)][1]
        numbers = [cell for cell in row if re.fullmatch(NUMBER, cell)]
        is_counting = numbers in [[str(k + start) for k in range(len(numbers))] for start in (0, 1)]
        are_codes = row[0] not in numbers and all(map(str.isdigit, numbers)) and not any(map(str.isdigit, below))
        return len(numbers) >= max(filled(row) - 1, 1) and not is_counting and not are_codes

    counts = Counter(filled(row) for _, row in rows[:SAMPLE_ROWS])
    usual = max(counts, key=lambda count: (counts[count] * count, count))
    start = next((place for place in range(len(rows)) if is_header(place)), 0)
    for place, (number, row) in enumerate(rows[:start]):
        if filled(row) > 1 and is_data(place) and any("." in cell for cell in row[1:]):
            raise ValueError(f"row {number} has numbers, but fewer than the rows below it.")
    header = [] if is_data(start) else rows[start][1]
    body = rows[start + bool(header) :]
    if not body:
        raise ValueError("it has a header but no rows of data.")
    if header and header[0] and all(len(row) == len(header) + 1 and row[-1] for _, row in body):
        header = ["", *header]
    for number, row in body:
        if header and any(row[len(header) :]):
            raise ValueError(f"row {number} has {len(row)} cells, but the header has {len(header)}.")

    index = pd.Index([number for number, _ in body], name="row")
    cells = pd.DataFrame([row for _, row in body], index, dtype=object).fillna("")
    cells = cells.reindex(columns=range(max(len(header), cells.shape[1])), fill_value="")
    names = header + [""] * (cells.shape[1] - len(header))
    kept = [place for place, name in enumerate(names) if name or any(cells[place].to_numpy())]
    cells = cells[kept].set_axis([names[place] or f"column {place + 1}" for place in kept], axis=1)
    if cells.columns.has_duplicates:
        raise ValueError(f"two columns are named {cells.columns[cells.columns.duplicated()][0]!r}.")
    return cells
