"""Match a table to subjects: by name, and never by position where the subjects have names.

A table names its rows by a column or by its index. An index of whole numbers that has no name may be only the
row numbers that pandas gave it, so it counts as names only where it could not pair anyone wrongly.
"""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.tables.columns import SUBJECT_NAMES, find_column, plain
from bayesmodels.comparisons.tables.values import refuse_mixed
from bayesmodels.samplers.base import Array, as_list, listed

type Facts = str | Sequence[Any] | Array | Mapping[Any, Any] | pd.Series | pd.DataFrame

WHOLE_NUMBER = re.compile(r"([+-]?\d+)(\.0*)?")
SUBJECT_CODE = re.compile(r"(sub|subj|subject|participant)\.?(id|no|nr|num|number|code)")
NO_HEADING = re.compile(r"column \d+|Unnamed: \d+")
NAME_THE_ROWS = (
    "Give it a column 'subject' with their names or, if its index holds them, say so with .rename_axis('subject')."
)


def for_subjects(facts: Facts, subjects: pd.Index, known: pd.DataFrame, what: str) -> pd.DataFrame:
    """A row of ``facts`` for each of the named ``subjects``, in their order. Other rows are ignored.

    ``facts`` is a table, Series or dict by subject, or names columns of ``known``, which a study has. ``what``
    is the argument's name, for messages.
    """
    if isinstance(facts, pd.DataFrame):
        return _by_name(facts, subjects, what, [column for _, column in facts.items()])
    if isinstance(facts, pd.Series | Mapping):
        return _by_name(_one_column(facts, what), subjects, what, [])
    if not isinstance(facts, Iterable):
        raise TypeError(f"{what} must be a table, Series or dict by subject, or name a study's columns, not {facts!r}.")
    items = as_list(facts)
    if all(isinstance(item, str) for item in items):
        unknown = [item for item in items if find_column(known, item) is None]
        if not unknown:
            return known[list(dict.fromkeys(find_column(known, item) for item in items))].set_axis(subjects)
        if isinstance(facts, str) or (len(known) and len(items) != len(subjects)):
            raise ValueError(
                f"{unknown[0]!r} is not a column of a study's trials with one value for each subject. "
                f"Those are: {listed(known.columns, 20) or 'none'}."
            )
    require_numbered(subjects, what, "subject")
    if len(items) != len(subjects):
        raise ValueError(f"There are {len(items)} values for {len(subjects)} subjects.")
    return pd.DataFrame(items, subjects)


def in_order(table: pd.DataFrame, count: int, what: str) -> pd.DataFrame:
    """A row for each of ``count`` subjects who have no names. They take the table's, if it has any."""
    if (column := find_column(table, *SUBJECT_NAMES)) is not None:
        table = table.set_index(column)
    elif _may_be_row_numbers(table.index) and not table.index.is_monotonic_increasing:
        raise ValueError(
            f"The rows of {what} have been reordered, and the fits have no names to match them by. Pass the fits "
            "as a dict by subject or, if the rows are now in their order, use .reset_index(drop=True)."
        )
    if table.index.has_duplicates:
        raise ValueError(f"Subject {table.index[table.index.duplicated()][0]} is in {what} twice.")
    if len(table) != count:
        raise ValueError(f"The {what} has {len(table)} rows, but there are {count} subjects.")
    return table.set_axis(table.index.to_flat_index().rename("subject"))


def rows_of(subjects: pd.Index, labels: Iterable[Hashable], what: str) -> Array:
    """Where each subject is among ``labels``, or -1. ``1``, ``1.0``, ``"1"`` and ``"01"`` are one name."""
    wanted, found = _keys(subjects, labels)
    repeated = found[found.duplicated() & found.isin(wanted)]
    if len(repeated):
        raise ValueError(f"Subject {repeated[0]} is in {what} twice.")
    places = {key: row for row, key in enumerate(found)}
    return np.array([places.get(key, -1) for key in wanted], int)


def paired_rows(subjects: pd.Index, own: pd.Index, what: str) -> Array:
    """Where each of a first table's subjects is in another, which must have just the same ones."""
    rows = rows_of(subjects, own, what)
    if odd := [*subjects[rows < 0], *own.delete(rows[rows >= 0])]:
        raise ValueError(f"The {what} does not have the same subjects as the first: see {listed(odd)}.")
    are_row_numbers = all(isinstance(labels, pd.RangeIndex) for labels in (subjects, own))
    if (has_no_names(subjects) or has_no_names(own)) and not are_row_numbers and not is_numbered(rows):
        raise ValueError(
            f"Only one of {what} and the first names its subjects, and they are never paired by position. "
            "Give both tables the names as their index."
        )
    return rows


def require_numbered(labels: pd.Index, what: str, kind: str) -> None:
    """Refuse values without names, unless each label is its own position, so that both pairings agree."""
    if not is_numbered(labels):
        raise ValueError(
            f"{what} has no names, but the {kind}s do ({listed(labels)}), and they are never paired by position. "
            f"Give a dict, a Series or a table by {kind}."
        )


def require_complete(table: pd.DataFrame) -> None:
    """Refuse a missing or infinite value in a table of subjects."""
    for _, column in table.items():
        refuse_mixed(column)  # each of its numbers would be a group of its own
    if len(gaps := np.argwhere(table.isna() | table.isin([np.inf, -np.inf]))):
        subject, name = table.index[gaps[0, 0]], table.columns[gaps[0, 1]]
        raise ValueError(f"Subject {subject} has no value{f' for {name!r}' if name else ''}.")
    for name, column in table.items():
        spellings: dict[str, str] = {}
        for label in (label for label in column if isinstance(label, str)):
            if (first := spellings.setdefault(label.strip().casefold(), label)) != label:
                raise ValueError(f"{name!r} has both {first!r} and {label!r}. Spell them alike, or more differently.")


def design_columns(covariate: pd.Series, separator: str) -> pd.DataFrame:
    """Numbers as they are, or else an indicator for each level but the first, named as in ``site=b``."""
    if covariate.nunique() < 2:
        raise ValueError(f"The covariate {covariate.name!r} is the same for every subject. Remove it.")
    if covariate.dtype.kind in "iuf":
        return covariate.to_frame()
    levels = covariate.astype("category").cat.remove_unused_categories()  # such as those of subjects left out
    return pd.get_dummies(levels, prefix=str(covariate.name), prefix_sep=separator, drop_first=True, dtype=float)


def is_numbered(labels: Iterable[Hashable]) -> bool:
    """Whether the labels are 0, 1, 2 and so on, in order."""
    return all(_plain(label) == str(place) for place, label in enumerate(labels))


def has_no_names(subjects: pd.Index) -> bool:
    """Whether these are the rows of an array, or of a table that was given no index."""
    return isinstance(subjects, pd.RangeIndex) and is_numbered(subjects)


def _one_column(facts: pd.Series | Mapping[Any, Any], what: str) -> pd.DataFrame:
    if isinstance(facts, pd.Series):
        return facts.to_frame()
    if not all(pd.api.types.is_scalar(value) for value in facts.values()):
        raise TypeError(f"As a dict, {what} has one value for each subject. For several, give a DataFrame.")
    return pd.DataFrame(list(facts.values()), pd.Index(list(facts), name="subject", tupleize_cols=False))


def _by_name(table: pd.DataFrame, subjects: pd.Index, what: str, columns: list[pd.Series]) -> pd.DataFrame:
    """The table's rows for the subjects, whose names are in its index or in one of these ``columns``."""
    if table.columns.has_duplicates:
        raise ValueError(f"There are two columns named {table.columns[table.columns.duplicated()][0]!r} in {what}.")
    rows = rows_of(subjects, _names_of_rows(table.index, columns, subjects, what), what)
    # A column that repeats the names is no fact about the subjects.
    repeats = [
        column.name
        for column in columns
        if _keys(subjects, column.iloc[rows])[1].equals(_keys(subjects, [])[0])
        and (_declares_names(column, subjects) or not _may_be_ranks(subjects) or NO_HEADING.fullmatch(str(column.name)))
    ]
    return table.drop(columns=repeats).iloc[rows].set_axis(subjects)


def _names_of_rows(index: pd.Index, columns: list[pd.Series], subjects: pd.Index, what: str) -> pd.Index:
    """The labels that hold every subject's name: those that say so, or else those that hold nothing else."""
    declared = [pd.Index(column) for column in columns if _declares_names(column, subjects)]
    if not _may_be_row_numbers(index):
        levels = [index.get_level_values(k) for k in range(index.nlevels)] if index.nlevels > 1 else []
        declared += [index.to_flat_index(), *levels]
    alike = [pd.Index(column) for column in columns if _holds_exactly(subjects, column)]
    if declared:
        candidates = [labels for labels in declared if not _absent(subjects, labels)]
        if not candidates:
            nearest = min(declared, key=lambda labels: len(_absent(subjects, labels)))
            raise ValueError(
                f"There is no row for subject {listed(_absent(subjects, nearest))} in {what}, "
                f"which has: {listed(nearest)}."
            )
        candidates = [labels for labels in candidates if str(labels.name).lower() == "subject"] or candidates + alike
    else:
        candidates = [] if _may_be_ranks(subjects) else alike
        if _numbers_are_names(index, subjects):
            candidates = [index, *alike]
        if not candidates:
            absent = _absent(subjects, index)
            lack = f" Subject {listed(absent)} has no value under its index." if absent else ""
            raise ValueError(
                f"The rows of {what} do not say whose they are, and are never paired with the subjects "
                f"({listed(subjects)}) by position.{lack} {NAME_THE_ROWS}"
            )
    first, *others = candidates
    for other in others:
        if not np.array_equal(rows_of(subjects, first, what), rows_of(subjects, other, what)):
            one, another = ("the index" if each.name is None else repr(each.name) for each in (first, other))
            raise ValueError(
                f"In {what}, {one} and {another} both hold the subjects' names, and differ. {NAME_THE_ROWS}"
            )
    return first


def _declares_names(column: pd.Series, subjects: pd.Index) -> bool:
    """By its heading, or by holding names that are not numbers, which no measurement does by chance."""
    headings = [*SUBJECT_NAMES, *([subjects.name] if isinstance(subjects.name, str) else [])]
    if find_column([column.name], *headings) is not None:
        return True
    are_words = not all(WHOLE_NUMBER.fullmatch(str(subject).strip()) for subject in subjects)
    is_headed = SUBJECT_CODE.fullmatch(plain(column.name)) is not None
    return (are_words or is_headed) and not _absent(subjects, column)


def _may_be_ranks(subjects: pd.Index) -> bool:
    """Whether the names count from 0 or 1, so that a covariate such as an order of testing may hold them too."""
    names = set(map(_plain, subjects))
    return any(names == set(map(str, range(start, start + len(subjects)))) for start in (0, 1))


def _may_be_row_numbers(index: pd.Index) -> bool:
    return index.names == [None] and pd.api.types.is_integer_dtype(index)


def _numbers_are_names(index: pd.Index, subjects: pd.Index) -> bool:
    """Row numbers that hold extra rows may be shifted, and those of a whole table may be in any order."""
    if not _holds_exactly(subjects, index):
        return False
    if has_no_names(subjects) or not is_numbered(index.sort_values()):
        return True
    return is_numbered(rows_of(subjects, index, "the table"))  # so that names and positions agree


def _holds_exactly(subjects: pd.Index, labels: pd.Index | pd.Series) -> bool:
    return len(labels) == len(subjects) and not _absent(subjects, labels)


def _absent(subjects: pd.Index, labels: Iterable[Hashable]) -> list[Hashable]:
    wanted, found = _keys(subjects, labels)
    return list(subjects[~wanted.isin(found)])


def _keys(subjects: pd.Index, labels: Iterable[Hashable]) -> tuple[pd.Index, pd.Index]:
    """Both as text that ignores how a number is spelt, unless that is all that tells two subjects apart."""
    spell = _plain if len(set(map(_plain, subjects))) == len(subjects) else str
    return pd.Index(map(spell, subjects), dtype=object), pd.Index(map(spell, labels), dtype=object)


def _plain(label: object) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(_plain, label))
    text = str(label).strip()
    number = WHOLE_NUMBER.fullmatch(text)
    return str(int(number[1])) if number else text


def with_subjects(table: pd.DataFrame, subjects: pd.DataFrame) -> pd.DataFrame:
    """Add what is known of each subject to a table that has a column ``subject``."""
    clashes = {name: f"{name}_of_subject" for name in table.columns}
    return table.join(subjects.rename(columns=clashes), on="subject")
