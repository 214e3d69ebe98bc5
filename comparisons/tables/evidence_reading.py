"""The one way from a file, a DataFrame or an array to a checked table of log evidences."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.tables.cells import as_cells, as_text, read_cells
from bayesmodels.comparisons.tables.columns import MODEL_NAMES, SUBJECT_NAMES, find_column, require_column
from bayesmodels.comparisons.tables.evidence_checks import Holds, check_rows, check_values, declared, is_declared
from bayesmodels.comparisons.tables.evidence_layouts import Arranged, arrange
from bayesmodels.comparisons.tables.values import Column
from bayesmodels.samplers.base import Array, listed

CRITERION = -0.5  # BIC, AIC and deviance are on the scale of -2 log p


def read_log_evidences(
    source: Any,
    *,
    holds: Holds | None = None,
    subject: str | None = None,
    models: Sequence[str] = (),
    sheet: str | None = None,
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The log evidences, with any doubts in their ``attrs``, and the Monte Carlo errors that a long table has."""
    if len(set(models)) < len(models):
        raise ValueError(f"`models` names a model twice: {listed(models, 20)}.")
    if isinstance(source, str | os.PathLike):
        if Path(source).suffix.lower() == ".nc":
            raise ValueError(f"{source} is a saved result. Give it to the analysis itself, or read it with bm.load.")
        cells = read_cells(Path(source), sheet, [subject] if subject else SUBJECT_NAMES, MODEL_NAMES)
        layout = arrange(as_text(cells), source, subject, models, holds)
    elif sheet is not None:
        raise ValueError("`sheet` chooses among a file's sheets, and a table in memory has none. Leave it out.")
    else:
        layout = _arranged(as_frame(source), subject, models, holds)
    are_models = layout.is_long or bool(models)
    log_z = checked_log_evidences(layout.values, holds, are_models=are_models, sign_is_known=layout.named_log_evidence)
    if layout.warnings is not None:
        texts = layout.warnings.stack().items()
        log_z = declared(log_z, summarise_doubts((who, model, text) for (who, model), text in texts if text))
    return log_z, None if layout.mcse is None else layout.mcse * abs(_factor(holds))


def _factor(holds: Holds | None) -> float:
    return 1.0 if holds in (None, "log_evidence") else CRITERION


def _arranged(table: pd.DataFrame, subject: str | None, models: Sequence[str], holds: Holds | None) -> Arranged:
    """A table that is subjects by models keeps its labels as they are. Any other is read as its CSV file would be."""
    has_keys = find_column(table, *SUBJECT_NAMES, *MODEL_NAMES, "Unnamed: 0") or set(MODEL_NAMES) & {*table.index.names}
    others = table.select_dtypes(exclude="number").astype(str).fillna("")
    notes = [name for name, column in others.items() if Column(column, "The table").is_note]
    starts_with_labels = table.index.equals(pd.RangeIndex(len(table))) and table.columns[:1].isin(notes).any()
    if subject or has_keys or starts_with_labels:
        return arrange(as_text(as_cells(table)), "The table", subject, models, holds)
    chosen = [require_column(table, name, "The table") for name in models]
    return Arranged(values=table[chosen] if chosen else table.drop(columns=notes))


def as_frame(source: Any) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return source
    if not isinstance(source, Mapping) and np.ndim(source) != 2:
        raise ValueError("Log evidences must be a study, or a table of subjects by models.")
    return pd.DataFrame(source)


def checked_log_evidences(
    table: pd.DataFrame, holds: Holds | None = None, *, are_models: bool = False, sign_is_known: bool = False
) -> pd.DataFrame:
    """A table of subjects by models as declared log evidences, or a refusal."""
    factor = _factor(holds)
    log_z = as_numbers(table, factor)
    log_z.attrs = table.attrs
    if is_declared(log_z / factor):
        if factor != 1:
            raise ValueError(f"The table holds log evidences already, so `holds` cannot be {holds!r}.")
        # A mean that was added later lies within the declared range.
        check_rows(log_z, by_numbers=len(log_z) > table.attrs["subjects"])
    else:
        check_values(log_z / factor, holds, are_models=are_models, sign_is_known=sign_is_known)
    return declared(log_z, tuple(table.attrs.get("warnings", ())))


def as_numbers(table: pd.DataFrame, factor: float = 1.0) -> pd.DataFrame:
    """Floats, times ``factor``, with distinct labels and some evidence for each subject."""
    for labels, kind in ((table.index, "Subject"), (table.columns, "Model")):
        if labels.has_duplicates:
            raise ValueError(f"{kind} {labels[labels.duplicated()][0]} appears twice in the log evidences.")
    values = finite_values(table, "log evidence", factor)
    impossible = table.index[np.isneginf(values).all(axis=1)]
    if len(impossible):
        raise ValueError(f"Every model has zero evidence for subject {impossible[0]}.")
    return pd.DataFrame(values, _named(table.index, "subject"), _named(table.columns, "model"))


def finite_values(table: pd.DataFrame, what: str, factor: float = 1.0) -> Array:
    """The values times ``factor``, of which none may be missing or plus infinity."""
    try:
        values = factor * table.to_numpy(float)
    except (TypeError, ValueError):
        values = factor * table.astype(str).apply(pd.to_numeric, errors="coerce").to_numpy(float, na_value=np.nan)
    if len(bad := np.argwhere(~(values < np.inf))):
        row, column = bad[0]
        cell = table.iat[row, column]
        raise ValueError(
            f"The {what} of subject {table.index[row]} (row {row + 1}) in column {table.columns[column]!r} "
            + ("is missing." if pd.isna(cell) else f"is '{cell}', not a finite number.")
        )
    return np.ascontiguousarray(values)


def _named(labels: pd.Index, name: str) -> pd.Index:
    return labels.rename(name) if labels.names == [None] else labels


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
