"""A group's log evidences, from whatever holds them, checked once for every group analysis."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.storage import load
from bayesmodels.comparisons.tables import listed, read_evidence_tables
from bayesmodels.samplers.results import Array

MAX_MODELS, MAX_CELLS = 2_000, 20_000_000
MAX_LEVELS = 20  # beyond this, a grouping is surely a measurement or a label

type Families = Mapping[Any, Iterable[Hashable]] | Sequence[Hashable] | pd.Series


@dataclass(frozen=True, kw_only=True)
class Evidences:
    """Log evidences and their Monte Carlo errors, subjects by models, with any doubts about them."""

    log_z: pd.DataFrame
    mcse: Array
    warnings: tuple[str, ...] = ()
    subjects: pd.DataFrame = field(default_factory=pd.DataFrame)
    """From a study, the columns of its trials that have one value for each subject."""

    def likelihood(self) -> Array:
        """Each subject's evidences over their largest, which is safe however negative the logs are."""
        log_z = self.log_z.to_numpy()
        return np.exp(log_z - log_z.max(axis=1, keepdims=True))

    def rows(self, which: Array) -> Evidences:
        return replace(self, log_z=self.log_z.iloc[which], mcse=self.mcse[which])


def as_evidences(source: Any, mcse: Any = None, **reading: Any) -> Evidences:
    """Take a study, a table or array of subjects by models, or the path of a table or a saved study."""
    doubts, known = tuple[str, ...](), pd.DataFrame()
    if isinstance(source, str | os.PathLike):
        source = load(source) if Path(source).suffix.lower() == ".nc" else _read(source, reading)
    if isinstance(source, Evidences) and mcse is None:
        return source
    if isinstance(getattr(source, "log_z", None), pd.DataFrame) and not isinstance(source, pd.DataFrame):
        if len(getattr(source, "failures", ())):
            raise ValueError(
                f"Some fits failed: {describe_failures(source.failures)}. Mend them and run the study again, "
                "or leave their subjects out with study.without_failures() (in a command, --drop-failed)."
            )
        mcse = getattr(source, "mcse", None) if mcse is None else mcse
        source, doubts, known = source.log_z, source.warnings, getattr(source, "subjects", known)
    if not isinstance(source, pd.DataFrame):
        if not isinstance(source, Mapping) and np.ndim(source) != 2:
            raise ValueError("Log evidences must be a study, or a table of subjects by models.")
        source = pd.DataFrame(source)

    subjects, models = source.shape
    if subjects < 1 or models < 2:
        raise ValueError(f"Selection needs a subject and two models, but the table is {subjects} by {models}.")
    if models > MAX_MODELS or source.size > MAX_CELLS:
        raise ValueError(
            f"The table is {subjects} subjects by {models} models. "
            f"The limits are {MAX_MODELS:,} models and {MAX_CELLS:,} cells."
        )
    for labels, kind in ((source.index, "Subject"), (source.columns, "Model")):
        if labels.has_duplicates:
            raise ValueError(f"{kind} {labels[labels.duplicated()][0]} appears twice in the log evidences.")
    for name in source.columns:
        if str(name).lower() in ("subject", "participant", "id") or str(name).startswith("Unnamed: "):
            raise ValueError(f"The column {name!r} is not a model. Make it the index: .set_index({name!r}).")

    values = _numbers(source, "log evidence")
    for row in np.flatnonzero(np.isneginf(values).all(axis=1))[:1]:
        raise ValueError(f"Every model has zero evidence for subject {source.index[row]}.")
    errors = np.zeros(source.shape)
    if isinstance(mcse, pd.DataFrame):
        errors = _numbers(mcse.reindex_like(source), "Monte Carlo error")
    elif mcse is not None:
        errors = _numbers(pd.DataFrame(errors + mcse, source.index, source.columns), "Monte Carlo error")
    log_z = pd.DataFrame(values, _named(source.index, "subject"), _named(source.columns, "model"))
    return Evidences(log_z=log_z, mcse=np.abs(errors), warnings=doubts, subjects=known)


def _read(path: str | os.PathLike[str], reading: dict[str, Any]) -> Evidences:
    tables = read_evidence_tables(path, **reading)
    cells = tables["warnings"].stack().items() if "warnings" in tables else ()
    doubts = summarise_doubts((subject, model, text) for (subject, model), text in cells if text)
    return replace(as_evidences(tables["log_z"], tables.get("mcse")), warnings=doubts)


def _named(labels: pd.Index, name: str) -> pd.Index:
    return labels.rename(name) if labels.names == [None] else labels


def _numbers(table: pd.DataFrame, what: str) -> Array:
    try:
        values = table.to_numpy(float, copy=True)
    except (TypeError, ValueError):
        values = table.apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
    for row, column in np.argwhere(~(values < np.inf))[:1]:
        cell = table.iat[row, column]
        raise ValueError(
            f"The {what} of subject {table.index[row]} (row {row + 1}) in column {table.columns[column]!r} "
            + ("is missing." if pd.isna(cell) else f"is '{cell}', not a finite number.")
        )
    return np.ascontiguousarray(values)


def describe_failures(failures: pd.DataFrame) -> str:
    alike = failures.groupby(["model", "error"], sort=False)["subject"]
    lines = (f"subject {listed(subjects)} under {model} ({why})" for (model, why), subjects in alike)
    return listed(lines, 3, "; ")


def summarise_doubts(doubts: Iterable[tuple[Hashable, Hashable, str]]) -> tuple[str, ...]:
    """One line for each model, from its fits' ``(subject, model, doubt)``."""
    by_model: dict[Hashable, dict[Hashable, str]] = {}
    for subject, model, doubt in doubts:
        by_model.setdefault(model, {})[subject] = doubt
    return tuple(
        f"The evidence of {model} is in doubt for subject {listed(texts)}. "
        f"Subject {next(iter(texts))}: {next(iter(texts.values()))}"
        for model, texts in by_model.items()
    )


def membership(families: Families, models: pd.Index) -> pd.DataFrame:
    """A Boolean table of models by families, from ``{family: models}`` or each model's family."""
    if isinstance(families, pd.Series):
        families = families.to_dict()
    if not isinstance(families, Mapping):
        if len(families) != len(models):
            raise ValueError(f"`families` has {len(families)} labels for {len(models)} models.")
        pairs = list(zip(models, families, strict=True))
    elif set(families) <= set(models) and all(np.isscalar(family) for family in families.values()):
        pairs = list(families.items())
    else:
        pairs = [
            (model, family)
            for family, members in families.items()
            for model in ([members] if isinstance(members, str) else members)
        ]
    family_of: dict[Hashable, Hashable] = {}
    for model, family in pairs:
        if model not in models:
            raise ValueError(f"Family {family} names {model!r}, which is not one of: {listed(models, 20)}.")
        if family_of.setdefault(model, family) != family:
            raise ValueError(f"Model {model} is in two families, {family_of[model]} and {family}.")
    if len(family_of) < len(models):
        raise ValueError(f"Every model needs a family: {listed(m for m in models if m not in family_of)} has none.")
    names = pd.Index(list(dict.fromkeys(family_of.values())), name="family")
    if len(names) < 2:
        raise ValueError("Comparing families needs at least two of them.")
    return pd.DataFrame([[family_of[model] == name for name in names] for model in models], models, names)


def for_subjects(values: Any, data: Evidences) -> pd.DataFrame:
    """Facts about subjects, in the order of the log evidences.

    ``values`` is labelled by subject, or is a plain list in the table's order, or names columns of a
    study's trials.
    """
    subjects, known = data.log_z.index, data.subjects
    names = [values] if isinstance(values, str) else values
    if isinstance(values, str) or (isinstance(values, list) and len(known) and len(values) != len(subjects)):
        for name in names:
            if name not in known:
                raise ValueError(f"{name!r} is not a column of a study's trials with one value for each subject.")
        values = known[names]
    elif isinstance(values, Mapping):
        values = pd.Series(values)
    if not isinstance(values, pd.Series | pd.DataFrame):
        if len(values) != len(subjects):
            raise ValueError(f"There are {len(values)} values for {len(subjects)} subjects.")
        values = pd.DataFrame(values, subjects)
    table = pd.DataFrame(values)
    if subjects.name in table.columns:
        table = table.set_index(subjects.name)
    table = table.set_axis([str(label) for label in table.index])
    if table.index.has_duplicates:
        raise ValueError(f"Subject {table.index[table.index.duplicated()][0]} is described twice.")
    table = table.reindex([str(label) for label in subjects]).set_axis(subjects)
    for row, column in np.argwhere(table.isna().to_numpy())[:1]:
        name = table.columns[column]
        raise ValueError(f"Subject {subjects[row]} has no value{f' of {name!r}' if name else ''}.")
    return table


def with_subjects(table: pd.DataFrame, subjects: pd.DataFrame) -> pd.DataFrame:
    """Add what is known of each subject to a table that has a column ``subject``."""
    clashes = {name: f"{name}_of_subject" for name in table.columns}
    return table.join(subjects.rename(columns=clashes), on="subject")
