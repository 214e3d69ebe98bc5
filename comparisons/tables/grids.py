"""A text, Excel or MATLAB file as a grid of text, with its rows numbered as the user sees them."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from types import ModuleType
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd
import scipy  # which loads scipy.io on first use

from bayesmodels.comparisons.tables.values import NUMBER_LIKE, UNCALCULATED

ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # the last fits nearly any bytes, so it yields to the others
SEPARATORS = "\t;|,"  # ties go to the first, because commas also appear inside numbers
COMMENTED_HEADER = r"\A(?:#.*\n)*# (?=[^\W\d].*\n[-+\d])"  # as np.savetxt writes it, just above the numbers
MARKDOWN = r"(?m)^(?:```\w*|(?=.*--)(?=.*\|)[-:| ]+)$"  # a fence, or the rule under a table's header
SAMPLE_ROWS = 200  # enough to tell the separator and the width of the table


def text_grid(path: Path) -> pd.DataFrame:
    """The grid's ``attrs`` keep what padding it has lost: its separator, and the widths of its first rows."""
    readings = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=ENCODINGS, threshold=np.inf, preemptive_behaviour=False
    )
    text = str(min(readings, key=lambda reading: ENCODINGS.index(reading.encoding), default="\0"))
    if "\0" in text:
        raise ValueError("it holds NUL characters, or is not UTF-8, UTF-16 or Windows-1252. Save it as 'CSV UTF-8'.")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "```" in text or "|" in text:
        text = re.sub(MARKDOWN, "", text)
    text = re.sub(COMMENTED_HEADER, lambda comments: "\n" * comments[0].count("\n"), text)
    separator = _separator(text)
    widths = [1 + line.count(separator) for line in _without_quoted(text, separator).split("\n")]
    try:
        grid = pd.read_csv(
            io.StringIO(text + "\n"),
            sep=separator,
            names=range(max(widths)),
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        if opened := re.search(r"inside string starting at row (\d+)", str(error)):
            raise ValueError(_open_quote(int(opened[1]) + 1)) from error
        raise
    grid.index += 1
    if '"' in text:
        _refuse_swallowed_rows(grid, separator)
    if re.search(r"[^\S\n\t]" if separator == "\t" else r"[^\S\n]", text) or '"' in text:
        grid = grid.apply(lambda column: column.str.strip())
    grid.attrs = {"separator": separator, "widths": dict(enumerate(widths[:SAMPLE_ROWS], start=1))}
    return grid


def _without_quoted(text: str, separators: str) -> str:
    """The text with each quoted cell emptied. As in pandas, a quote counts only at the start of a cell."""
    quoted = rf'(?<![^{separators}\n]) *"[^"]*(?:""[^"]*)*"'
    return re.sub(quoted, '""', text) if '"' in text else text


def _separator(text: str) -> str:
    """The one that cuts most lines into equally many cells. A wrong one leaves no column that a reader asks for."""
    lines = _without_quoted(text[:1_000_000], SEPARATORS + " ").split("\n")
    sample = [re.sub(" +", " ", line.strip(" ")) for line in lines if line.strip()][:SAMPLE_ROWS]

    def regularity(separator: str) -> int:
        widths = Counter(line.count(separator) for line in sample if separator in line)
        return max(widths.values(), default=0)

    separator = max(SEPARATORS, key=regularity)
    return " " if 2 * regularity(separator) < regularity(" ") else separator


def _refuse_swallowed_rows(grid: pd.DataFrame, separator: str) -> None:
    """Two stray quotes make one cell of all that lies between them, which shows in the separators that it holds."""
    separators_in_row = (grid.head(SAMPLE_ROWS) != "").any().to_numpy().nonzero()[0].max(initial=0)
    for place, column in enumerate(grid):
        for row, cell in grid.loc[grid[column].str.contains("\n", regex=False), column].items():
            counts = [line.count(separator) for line in cell.split("\n")[:-1]]
            # Its first line would be the rest of a row, and those before its last would be whole rows.
            of_rows = [separators_in_row - place] + [separators_in_row] * (len(counts) - 1)
            if counts == of_rows and cell.count(separator) >= separators_in_row > 0:
                raise ValueError(_open_quote(row))


def _open_quote(row: int) -> str:
    return f'a quote (") opens a cell in row {row} and takes in the rows after it. Remove or close the quote.'


def excel_grid(path: Path, sheet: str | None) -> pd.DataFrame:
    import openpyxl

    def pages(file: io.BytesIO, *, data_only: bool) -> Iterator[tuple[str, list[Any]]]:
        for page in openpyxl.load_workbook(file, read_only=True, data_only=data_only).worksheets:
            if page.title == sheet or (sheet is None and page.sheet_state == "visible"):
                page.reset_dimensions()  # some programs record a wrong size
                yield page.title, list(page.iter_rows())

    contents = io.BytesIO(path.read_bytes())
    typed = dict(pages(contents, data_only=False))
    has_formulas = any(cell.data_type == "f" for rows in typed.values() for row in rows for cell in row)
    stored = dict(pages(contents, data_only=True)) if has_formulas else typed
    sheets = {}
    for title, page in typed.items():
        rows = [list(map(_excel_text, *pair)) for pair in zip(page, stored[title], strict=True)]
        cells = (cell for row in rows for cell in row[1:])
        if len(typed) == 1 or any(re.fullmatch(NUMBER_LIKE, cell) for cell in cells):  # not a page of notes
            sheets[title] = rows
    if not sheets and sheet is None:
        raise ValueError("no sheet has a table of numbers. Name the one to read with `sheet`.")
    return _grid(_only(sheets, sheet, "sheet"), first=1)


def _excel_text(typed: Any, stored: Any) -> str:
    if stored.value is None:
        # A formula that gave "" is stored as text.
        return UNCALCULATED if typed.data_type == "f" and stored.data_type == "n" else ""
    if isinstance(stored.value, int) and re.fullmatch("00+", stored.number_format):
        return str(stored.value).zfill(len(stored.number_format))  # 7, shown as 007
    return str(stored.value).strip()


def matlab_grid(path: Path, variable: str | None) -> pd.DataFrame:
    """A matrix, named by any lists of text that fit it; or vectors of one length, as columns."""
    arrays, variable = _in_scope(list(_leaves(_matlab_contents(path))), variable)
    matrices = {name: array for name, array in arrays.items() if array.ndim == 2}
    vectors = {name: array for name, array in arrays.items() if array.ndim == 1}
    if matrices or variable:
        header, rows = _labelled(_only(matrices, variable, "matrix"), vectors)
    else:
        header, rows = _as_columns(vectors)

    def text(cell: Any) -> str:
        return repr(float(cell)).removesuffix(".0") if isinstance(cell, float) else str(cell).strip()

    table = [header, *rows] if header else rows
    return _grid(([text(cell) for cell in row] for row in table), first=0 if header else 1)  # names are no row there


def mat_reader() -> ModuleType:
    """pymatreader, which SPM's files and any of version 7.3 need."""
    try:
        return import_module("pymatreader")
    except ImportError as error:
        raise ImportError("Reading this MATLAB file needs: pip install 'bayesmodels[matlab]'") from error


def _matlab_contents(path: Path) -> dict[str, Any]:
    try:
        return scipy.io.loadmat(path, simplify_cells=True)
    except NotImplementedError:  # version 7.3
        return mat_reader().read_mat(path)


def _leaves(struct: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str, np.ndarray]]:
    """The name, dotted path and contents of each array. SciPy cannot decode objects such as tables."""
    opaque = scipy.io.matlab.MatlabOpaque

    for name, value in struct.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        elif not name.startswith("__") and isinstance(value, np.ndarray | list) and type(value) is not opaque:
            yield name, prefix + name, np.array(value, dtype=object)


def _in_scope(
    leaves: list[tuple[str, str, np.ndarray]], variable: str | None
) -> tuple[dict[str, np.ndarray], str | None]:
    """The arrays of the struct that ``variable`` names or lies in, and what is left of it to choose."""
    if inside := [leaf for leaf in leaves if leaf[1].startswith(f"{variable}.")]:
        leaves, variable = inside, None
    elif variable and "." in variable:  # a matrix takes its labels from its own struct
        struct, _, variable = variable.rpartition(".")
        leaves = [leaf for leaf in leaves if leaf[1] == f"{struct}.{leaf[0]}"]
    uses = Counter(name for name, _, _ in leaves)
    return {name if uses[name] == 1 else dotted: array for name, dotted, array in leaves}, variable


def _labelled(matrix: np.ndarray, vectors: dict[str, np.ndarray]) -> tuple[list[Any], list[Any]]:
    """The header, which is empty if nothing names the rows or columns, and the rows."""
    subjects = [list(array) for name, array in vectors.items() if name.lower().startswith(("sub", "partic"))]
    texts = {name: list(array) for name, array in vectors.items() if all(type(item) is str for item in array)}
    models = [texts[name] for name in texts if re.search("model|name", name.lower()) and texts[name] not in subjects]
    for turned in (matrix, matrix.T):
        header = next((names for names in models if len(names) == turned.shape[1]), [])
        if (header or not models) and (not subjects or len(subjects[0]) == len(turned)):
            break
    else:
        raise ValueError(f"its lists of subjects or models do not fit its matrix of shape {matrix.shape}.")
    if not subjects:
        return header, turned.tolist()
    names = header or [f"m{k + 1}" for k in range(turned.shape[1])]
    return ["subject", *names], [[label, *row] for label, row in zip(subjects[0], turned, strict=True)]


def _as_columns(vectors: dict[str, np.ndarray]) -> tuple[list[Any], list[Any]]:
    if len({len(vector) for vector in vectors.values()}) != 1 or len(vectors) < 2:
        raise ValueError("it holds no matrix, nor vectors of one length. Export a table with writetable.")
    return list(vectors), list(zip(*vectors.values(), strict=True))


def _only(choices: dict[str, Any], chosen: str | None, what: str) -> Any:
    if chosen in choices:
        return choices[chosen]
    if chosen is not None:
        raise ValueError(f"it has no {what} {chosen!r} with data.")
    if len(choices) > 1:
        raise ValueError(f"it has more than one {what} ({', '.join(choices)}). Choose one with `sheet`.")
    return next(iter(choices.values()))


def _grid(rows: Iterable[Sequence[str]], first: int) -> pd.DataFrame:
    grid = pd.DataFrame(dict(enumerate(zip_longest(*rows, fillvalue=""))), dtype=str)
    return grid.set_axis(grid.index + first)
