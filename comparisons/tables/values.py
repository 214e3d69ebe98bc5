"""From a column of text to numbers, truth values or labels. A column takes a type only if all its cells have it."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesmodels.comparisons.tables.columns import words

NUMBER = r"[-+−]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+−]?[0-9]+)?"
INFINITY = r"[-+−]?(?i:inf|infinity)"
GROUPED = r"[-+−]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # its mark may be a decimal one or a thousands separator
UNCALCULATED = "#UNCALCULATED!"
# What a person would take for a number: grouped digits, brackets, a trailing sign, a spreadsheet's error.
NUMBER_LIKE = (
    rf"\(?(?:{NUMBER}|[-+−]?[0-9]{{1,3}}(?:[,.' \xa0{chr(0x202F)}][0-9]{{3}})+(?:[.,][0-9]+)?)[-)]?|#[A-Z/0]+[!?]"
)
MISSING_TEXT = ["", "NA", "N/A", "n/a", "NaN", "nan", "NAN", "#N/A", "<NA>"]
MISSING_NUMBER = ["", "na", "n/a", "nan", "#n/a", "<na>", "null", "none", "."]  # in any letter case
SUMMARY_WORDS = {"total", "totals", "subtotal", "sum", "mean", "means", "average", "avg", "median", "overall"}
SUMMARY_WORDS |= {"stdev", "stddev", "variance", "deviation", "minimum", "maximum"}
FORMULA = re.compile(r"[=+\-@\t\r]")


def _among_text(operation: Callable[[str, str], Any]) -> Callable[[Mixed, Any], Any]:
    def method(cell: Mixed, other: Any) -> Any:
        if isinstance(other, int | float | np.number | np.bool_):
            raise ValueError(cell.problem)
        return operation(cell, other)

    return method


class Mixed(str):
    """A cell of a column that holds both numbers and words. It serves as text, and refuses to pass for a number.

    So the column troubles nobody until it is used, and then ``column == 1`` fails, where plain text would be
    false throughout. A cell that is plainly a number can still be converted to one.
    """

    problem: str
    is_plain_number: bool

    @classmethod
    def of(cls, text: str, problem: str, is_plain_number: bool) -> Mixed:
        cell = cls(text)
        cell.problem, cell.is_plain_number = problem, is_plain_number
        return cell

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(self.problem)

    def __float__(self) -> float:
        return float(str(self)) if self.is_plain_number else self._refuse()

    __eq__, __ne__, __add__ = _among_text(str.__eq__), _among_text(str.__ne__), _among_text(str.__add__)
    __lt__, __le__ = _among_text(str.__lt__), _among_text(str.__le__)
    __gt__, __ge__ = _among_text(str.__gt__), _among_text(str.__ge__)
    __hash__ = str.__hash__
    __bool__ = __neg__ = __abs__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __pow__ = _refuse


def mixed_problem(column: pd.Series) -> str:
    """Which cell keeps a mixed column from being numbers. It is empty for any other column."""
    cells = column if column.dtype == object else ()
    return next((cell.problem for cell in cells if isinstance(cell, Mixed)), "")


def refuse_mixed(column: pd.Series) -> None:
    """For a reader that needs numbers, or labels of one kind."""
    if problem := mixed_problem(column):
        raise ValueError(problem)


class Column:
    """A column of text, with each distinct cell looked at once. ``source`` names its file in messages."""

    def __init__(self, cells: pd.Series, source: object):
        self.cells, self.source = cells, source

    @cached_property
    def _factors(self) -> tuple[np.ndarray, pd.Index]:
        return pd.factorize(self.cells)

    @cached_property
    def distinct(self) -> pd.Series:
        return pd.Series(self._factors[1])

    @cached_property
    def is_missing(self) -> pd.Series:
        return self.distinct.str.lower().isin(MISSING_NUMBER)

    @cached_property
    def is_number(self) -> pd.Series:
        return self.distinct.str.fullmatch(f"{NUMBER}|{INFINITY}")

    @cached_property
    def plain_numbers(self) -> np.ndarray | None:
        """The values, if all are written as a program writes them. This is far quicker than :meth:`numbers`."""
        if self.may_group_thousands:
            return None
        try:
            values = pa.array(self.cells.array).cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            return None
        return None if np.isnan(values).any() else values

    @property
    def may_group_thousands(self) -> bool:
        """Between semicolons, 1.050 beside 964 is what a spreadsheet with decimal commas writes for 1050."""
        return self.cells.attrs.get("separator") == ";" and bool(self.distinct.str.fullmatch("[-+−]?[0-9]{3}").any())

    @property
    def has_numbers(self) -> bool:
        return bool(self.is_number.any() or self.distinct.str.fullmatch(NUMBER_LIKE).any())

    @property
    def is_note(self) -> bool:
        """Whether it is text alone. An empty column may be a model whose fits all failed."""
        return self.plain_numbers is None and not (self.has_numbers or self.is_missing.all())

    def marks(self) -> set[str]:
        """The decimal marks that a column of numbers shows beyond doubt, as 12,5 does and 1,250 does not."""
        if not (self.is_number | self.is_missing).all():
            return set()
        plain = self.distinct[self.is_number & ~self.distinct.str.fullmatch(GROUPED)]
        return {mark for mark in ".," if plain.str.contains(mark, regex=False).any()}

    def numbers(self, marks: set[str]) -> pd.Series:
        """Numbers, with NaN where one is missing. ``marks`` are the decimal marks that the table shows."""
        shown = self.marks() or marks
        decimal, other = (",", ".") if shown == {","} and "," in marks else (".", ",")
        marks_refused = "[.,]" if not shown and self.may_group_thousands else f"[{other}]"
        is_bad = ~self.is_missing & (~self.is_number | self.distinct.str.contains(marks_refused))
        if is_bad.any():
            self._refuse_number(is_bad & ~self.is_number if (is_bad & ~self.is_number).any() else is_bad)
        text = self.distinct.mask(self.is_missing).str.replace(decimal, ".").str.replace("−", "-")
        if text.str.fullmatch("-?[0-9]{1,18}").all():  # a float would round long codes and time stamps
            return self._spread(text.astype("int64"))
        values = text.astype(float)
        return self._spread(values.astype("int64") if ((values.abs() < 2**53) & (values % 1 == 0)).all() else values)

    def _refuse_number(self, is_bad: pd.Series) -> NoReturn:
        cell = self.distinct[is_bad.idxmax()]
        if cell == UNCALCULATED:
            problem = "its formula has no stored value. Open the workbook in a spreadsheet program and save it"
        elif re.fullmatch(NUMBER_LIKE, cell) and not cell.startswith("#"):
            cure = "Write it plainly, with no thousands separator and one kind of decimal mark"
            problem = f"{cell!r} is not a number. {cure}"
        else:
            problem = f"{cell!r} is not a number. Correct it"
        raise ValueError(f"{self.place_of(cell)}: {problem}.")

    def typed(self, marks: set[str], *, may_be_pairs: bool) -> pd.Series:
        """Numbers, truth values (as 1, 0 and NaN if some are missing), text, or else :class:`Mixed` cells."""
        truth = self.distinct.str.lower().map({"true": 1.0, "false": 0.0})
        if truth.notna().any() and (truth.notna() | self.is_missing).all():
            return self._spread(truth.astype(bool) if truth.notna().all() else truth)
        if not self.has_numbers and truth.isna().all():
            return self.text()
        try:
            numbers = self.numbers(marks)
            if may_be_pairs and self.distinct.str.contains(",", regex=False).any():
                self._refuse_pairs(numbers)
        except ValueError as error:
            return self._mixed(f"{error} If the column holds text, name it with `text`.", marks)
        return numbers

    def _refuse_pairs(self, numbers: pd.Series) -> None:
        """3,1 and 3,10 are two pairs, and would be one number."""
        merged = numbers[~self.cells.duplicated()].dropna().duplicated()
        if merged.any():
            cell = self.cells[merged.idxmax()]
            raise ValueError(f"{self.place_of(cell)}: {cell!r} may be a pair or a number. Write numbers with points.")

    def text(self) -> pd.Series:
        return self.cells.mask(self.cells.isin(MISSING_TEXT))

    def _mixed(self, problem: str, marks: set[str]) -> pd.Series:
        is_plain = self.is_number & ~self.distinct.str.contains("[,.−]" if "," in marks else "[,−]")
        cells = [Mixed.of(cell, problem, plain) for cell, plain in zip(self.distinct, is_plain, strict=True)]
        return self._spread(pd.Series(cells, dtype=object).mask(self.distinct.isin(MISSING_TEXT)))

    def labels(self, *, of_subjects: bool = True) -> pd.Series:
        """Labels as typed, which may have no gaps. They are integers if those print the same."""
        is_gap = self.distinct.str.lower().isin(["", "nan", "n/a", "#n/a", UNCALCULATED.lower()])
        if is_gap.any():
            cell = self.distinct[is_gap.idxmax()]
            if cell == UNCALCULATED:
                self._refuse_number(is_gap)
            raise ValueError(f"{self.place_of(cell)}: no label. If cells are merged, repeat it in each row.")
        if self.distinct.str.fullmatch("0|[1-9][0-9]{0,17}").all():
            return self._spread(self.distinct.astype("int64"))
        if of_subjects and (label := summary_label(self.distinct, alone=True)) is not None:
            raise ValueError(f"{self.place_of(label)}: {label!r} is a summary row. Delete it.")
        return self._spread(self.distinct.map(unescaped))

    def place_of(self, cell: Hashable) -> str:
        return f"{place(self.source, (self.cells == cell).idxmax())}, column {self.cells.name!r}"

    def _spread(self, values: pd.Series) -> pd.Series:
        return values.take(self._factors[0]).set_axis(self.cells.index).rename(self.cells.name)


def place(source: object, row: Any) -> str:
    """A row of a file, or of one of a folder's files."""
    return f"{source}/{row[0]}, row {row[1]}" if isinstance(row, tuple) else f"{source}, row {row}"


def summary_label(labels: pd.Series | pd.Index, *, alone: bool) -> str | None:
    """The first label that names a summary, such as ``Total:`` or ``Mean (n=12)``, among others that do not.

    With ``alone``, one that says more, such as ``high variance``, does not count. Nor ever does a code like ``sum01``.
    """

    def is_summary(label: str) -> bool:
        label = label.partition("(")[0]
        said = set(words(label)) - {"grand", "standard"}
        return bool(said & SUMMARY_WORDS) and not re.search(r"\d", label) and (said <= SUMMARY_WORDS or not alone)

    found = [label for label in labels if isinstance(label, str) and is_summary(label)]
    return found[0] if 0 < len(found) < len(labels) else None


def unescaped(label: str) -> str:
    """A label without the apostrophe that kept a spreadsheet from running it."""
    return label[1:] if label.startswith("'") and FORMULA.match(label, 1) else label
