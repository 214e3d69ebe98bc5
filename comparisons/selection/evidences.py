"""A group's log evidences, from whatever holds them, checked once for every group analysis."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesmodels.comparisons.comparable import least_sure
from bayesmodels.comparisons.files.storage import load
from bayesmodels.comparisons.studies.failures import require_no_failures
from bayesmodels.comparisons.studies.study import Study
from bayesmodels.comparisons.tables.columns import MODEL_NAMES, SUBJECT_NAMES
from bayesmodels.comparisons.tables.evidence_checks import declared
from bayesmodels.comparisons.tables.evidence_reading import (
    as_frame,
    as_numbers,
    checked_log_evidences,
    finite_values,
    read_log_evidences,
)
from bayesmodels.comparisons.tables.reading import File
from bayesmodels.comparisons.tables.subjects import for_subjects, require_numbered
from bayesmodels.samplers.base import Array
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.results import Kind

type Source = Study | RestsOnEvidences | EvidenceTable | pd.DataFrame | Mapping[Any, ArrayLike] | ArrayLike | File
type Errors = ArrayLike | Mapping[Any, float] | pd.Series | pd.DataFrame

MAX_MODELS = 2_000  # the sampler and the table of pairs grow with its square
MAX_CELLS = 20_000_000  # 160 MB, of which an analysis holds several copies
MAX_LEVELS = 20  # beyond this, a grouping is surely a measurement or a label


class RestsOnEvidences(Plotted):
    """A result that keeps the table that it came from, and so can stand for it in another analysis."""

    log_z: pd.DataFrame


@dataclass(frozen=True, kw_only=True)
class EvidenceTable:
    """Log evidences and their Monte Carlo errors, subjects by models, with any doubts about them."""

    log_z: pd.DataFrame
    mcse: Array
    kind: Kind = "exact"
    """The least sure kind among them."""
    warnings: tuple[str, ...] = ()
    subjects: pd.DataFrame = field(default_factory=pd.DataFrame)
    """From a study, the columns of its trials that have one value for each subject."""

    def likelihood(self) -> Array:
        """Each subject's evidences over their largest, which is safe however negative the logs are."""
        log_z = self.log_z.to_numpy()
        return np.exp(log_z - log_z.max(axis=1, keepdims=True))

    def rows(self, which: Array) -> EvidenceTable:
        return replace(self, log_z=self.log_z.iloc[which], mcse=self.mcse[which])


def as_evidences(source: Source, mcse: Errors | None = None, **reading: Any) -> EvidenceTable:
    """Take a study, a table or array of subjects by models, or the path of a table or a saved study.

    ``mcse`` replaces the source's own errors. ``reading`` holds the options of ``read_evidences``, for a path.
    """
    data = _read(source, reading)
    _check_size(data.log_z)
    if mcse is not None:
        data = replace(data, mcse=_checked_errors(_matched_errors(mcse, data.log_z), data.log_z))
    return replace(data, kind=least_sure([data.kind, "estimate" if data.mcse.any() else "exact"]))


def _read(source: Source, reading: Mapping[str, Any]) -> EvidenceTable:
    match source:
        case EvidenceTable():
            return source
        case str() | os.PathLike() if Path(source).suffix.lower() == ".nc":
            return _read(load(source), reading)
        case str() | os.PathLike():
            return _of_table(*read_log_evidences(source, **reading))
        case Study():
            require_no_failures(source.failures)
            data = _of_table(declared(as_numbers(source.log_z), source.warnings), source.mcse)
            kind = least_sure(fit.evidence.kind for fits in source.fits.values() for fit in fits.values())
            return replace(data, kind=kind, subjects=source.subjects)
        case RestsOnEvidences():
            return _of_table(declared(source.log_z, source.warnings))
    table = as_frame(source)
    _check_size(table)  # before the slower checks of its values
    _check_labels(table)
    return _of_table(checked_log_evidences(table))


def _of_table(log_z: pd.DataFrame, mcse: pd.DataFrame | None = None) -> EvidenceTable:
    errors = np.zeros(log_z.shape) if mcse is None else _checked_errors(mcse, log_z)
    return EvidenceTable(log_z=log_z, mcse=errors, warnings=tuple(log_z.attrs["warnings"]))


def _check_labels(table: pd.DataFrame) -> None:
    for name in table.columns:
        if str(name).lower() in ("subject", "participant", "id") or str(name).startswith("Unnamed: "):
            raise ValueError(
                f"The column {name!r} is not a model. Make it the index with .set_index({name!r}), "
                "or pass the table through bm.read_evidences."
            )
    if str(table.index.name).lower() in MODEL_NAMES or str(table.columns.name).lower() in SUBJECT_NAMES:
        raise ValueError("The table's labels say that it is models by subjects. Transpose it with .T.")


def _check_size(table: pd.DataFrame) -> None:
    subjects, models = table.shape
    if subjects < 1 or models < 2:
        raise ValueError(f"Selection needs a subject and two models, but the table is {subjects} by {models}.")
    if models > MAX_MODELS or table.size > MAX_CELLS:
        raise ValueError(
            f"The table is {subjects} subjects by {models} models. "
            f"The limits are {MAX_MODELS:,} models and {MAX_CELLS:,} cells."
        )


def _matched_errors(mcse: Errors, log_z: pd.DataFrame) -> pd.DataFrame:
    """A user's errors, matched to the subjects and models by name."""
    subjects, models = log_z.axes
    if isinstance(mcse, pd.DataFrame):
        return for_subjects(mcse, subjects, pd.DataFrame(), "mcse")
    if isinstance(mcse, Mapping | pd.Series):
        if set(mcse.keys()) != set(models):
            raise ValueError("As a dict or a Series, mcse has one error for each model. Otherwise give a table.")
        return pd.DataFrame(dict(mcse), subjects)
    for labels, kind, size in zip((models, subjects), ("model", "subject"), np.shape(mcse)[::-1], strict=False):
        if size > 1:
            require_numbered(labels, "mcse", kind)
    try:
        return pd.DataFrame(np.broadcast_to(mcse, log_z.shape), subjects, models)
    except ValueError:
        raise ValueError(f"mcse has shape {np.shape(mcse)}, but the log evidences have {log_z.shape}.") from None


def _checked_errors(mcse: pd.DataFrame, log_z: pd.DataFrame) -> Array:
    errors = finite_values(mcse.reindex_like(log_z), "Monte Carlo error")
    if (errors < 0).any():
        raise ValueError(f"A Monte Carlo error cannot be negative, but mcse holds {errors.min():g}.")
    return errors
