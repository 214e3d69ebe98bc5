"""A study's data, subject by subject, and the checks that can be made before any fit."""

import os
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.studies.subject_fit import Builder, build, describe_error
from bayesmodels.comparisons.tables.columns import find_column, require_column
from bayesmodels.comparisons.tables.reading import File, read_trials
from bayesmodels.comparisons.tables.values import mixed_problem
from bayesmodels.samplers.base import listed

MAX_CHOICES = 20  # a column with more is a measurement


class Trials(Mapping[Hashable, pd.DataFrame]):
    """Each subject's rows of one table, cut out when they are asked for."""

    def __init__(self, table: pd.DataFrame, by: str):
        if by in table.index.names and by not in table.columns:
            table = table.reset_index(by)
        self.by = require_column(table, by, "The table of trials")
        self.table = table.copy(deep=False)
        codes, labels = pd.factorize(table[self.by])
        if (codes < 0).any():
            raise ValueError(f"Row {table.index[codes.argmin()]} has no value in column {self.by!r}.")
        rows = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
        self._rows = dict(zip(labels.tolist(), rows, strict=False))
        self._survey()

    def _survey(self) -> None:
        """Note what one subject's rows cannot show."""
        # The learners check their arms against others', as a subject may never have tried one.
        if "choice" in self.table and pd.api.types.is_hashable(self.table["choice"].iloc[0] if self else None):
            made = self.table[[self.by, "choice"]].dropna().drop_duplicates()
            if made["choice"].nunique() <= MAX_CHOICES:
                sets = {frozenset(labels.tolist()) for _, labels in made.groupby(self.by, sort=False)["choice"]}
                self.table.attrs["choices_by_subject"] = [list(labels) for labels in sets]
        self._gappy = [name for name, column in self.table.items() if column.isna().any()]
        # One gap turns a whole column of choices into floats, which cannot index anything.
        floats = [name for name in self._gappy if self.table[name].dtype == float]
        self._whole = [name for name in floats if (self.table[name].dropna() % 1 == 0).all()]

    def supply(self, name: str, column: str) -> None:
        """Offer a column under a second name."""
        self.table[name] = self.table[column]
        self._survey()

    def __getitem__(self, subject: Hashable) -> pd.DataFrame:
        rows = self.table.take(self._rows[subject])
        for name in self._whole:
            if not np.isnan(values := rows[name].to_numpy()).any():
                rows[name] = values.astype("int64")
        return rows

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def constants(self) -> pd.DataFrame:
        """The columns that have one value for each subject, such as a group or an age."""

        def is_constant(name: Hashable) -> bool:
            try:
                return self.table[name].groupby(self.table[self.by], sort=False).nunique(dropna=False).max() == 1
            except TypeError:  # lists or arrays in the cells
                return False

        first_rows = self.table.groupby(self.table[self.by], sort=False).head(1)
        known = first_rows[[name for name in self.table.columns if name != self.by and is_constant(name)]]
        known.attrs = {}
        return known.infer_objects().assign(**{name: column for name, column in known.items() if mixed_problem(column)})

    def gaps(self, models: Mapping[Hashable, Builder]) -> dict[tuple[Hashable, Hashable], str]:
        """For each subject and model, the first missing value in a column that the model needs."""
        found: dict[tuple[Hashable, Hashable], str] = {}
        for name in self._gappy:
            empty = self.table.loc[self.table[name].isna(), self.by].drop_duplicates()
            affected = set(empty)
            sample = self[next((subject for subject in self if subject not in affected), empty.iloc[0])]
            for model, function in models.items():
                try:
                    build(function, sample.drop(columns=name))
                except Exception:
                    for row, subject in empty.items():
                        found.setdefault((subject, model), f"row {row} has no value in column {name!r}")
        return found


def doubt_of(gap: str) -> str:
    return f"In the trials, {gap}. If the model function deals with that, pass allow_missing=True (--allow-missing)."


def by_subject(trials: pd.DataFrame | File | Mapping[Any, Any], by: str) -> Mapping[Hashable, Any]:
    """Take a table, the path of one, or a mapping from each subject to data of any kind."""
    if not isinstance(by, Hashable):
        raise TypeError(f"by must name one column, not {by!r}. To split by several, join them into a new column.")
    if isinstance(trials, str | os.PathLike):
        trials = read_trials(trials, by)
    if not isinstance(trials, pd.DataFrame | Mapping):
        raise TypeError(f"The trials must be a DataFrame, a path, or a dict by subject, not {type(trials).__name__}.")
    data = Trials(trials, by) if isinstance(trials, pd.DataFrame) else trials
    if not len(data):
        raise ValueError("There are no subjects: the table of trials is empty.")
    labels = pd.Index([str(subject) for subject in data])
    if labels.has_duplicates:
        raise ValueError(f"Subject {labels[labels.duplicated()][0]} is labelled both as text and as a number.")
    return data


def named(models: Mapping[Any, Builder] | Iterable[Builder] | Builder) -> dict[Hashable, Builder]:
    """Model functions by name, from a mapping or from a list of named functions."""
    if not isinstance(models, Mapping):
        functions = [models] if callable(models) else list(models)
        models = {getattr(function, "__name__", str(function)): function for function in functions}
        if len(models) < len(functions):
            raise ValueError("Two model functions have the same name. Pass a dict of them by name.")
    if not models:
        raise ValueError("There are no models.")
    for name, function in models.items():
        if not callable(function):
            raise TypeError(f"Model {name!r} must be a function that takes a subject's rows and returns a pm.Model.")
    return dict(models)


def check_builds(models: Mapping[Hashable, Builder], data: Mapping[Hashable, Any]) -> None:
    """Refuse a function that works for no subject. A column that it spells in another case is supplied."""
    for name, function in models.items():
        first = None
        for subject in data:
            problem = _problem(function, data, subject)
            if not problem:
                break
            first = first or f"For subject {subject}: {problem}"
        else:
            raise ValueError(f"Model {name!r} cannot be built for any subject. {first}")


def _problem(function: Builder, data: Mapping[Hashable, Any], subject: Hashable) -> str:
    try:
        build(function, data[subject])
    except Exception as error:
        message = describe_error(error, function)
        wanted = _wanted_column(error)
        if isinstance(data, Trials) and isinstance(wanted, str) and wanted not in data.table:
            if (spelled := find_column(data.table, wanted)) is None:
                return f"{message}. The data have no column {wanted!r}, only: {listed(data.table.columns, 20)}."
            data.supply(wanted, spelled)
            return _problem(function, data, subject)
        return message
    return ""


def _wanted_column(error: Exception) -> object:
    """The name that ``rows.a``, ``rows["a"]`` or ``rows[["a", "b"]]`` did not find."""
    if isinstance(error, AttributeError) and isinstance(error.obj, pd.DataFrame):
        return error.name
    if not (isinstance(error, KeyError) and error.args):
        return None
    # Of a list of columns, pandas names the missing ones only in its message.
    several = re.match(r"(?:None of \[Index\()?\['([^']*)'", str(error.args[0]))
    return several[1] if several else error.args[0]
