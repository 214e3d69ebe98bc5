"""What a group analysis takes beside its evidences, each matched to the subjects and models by name."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.files.storage import load
from bayesmodels.comparisons.selection.evidences import Evidences, Families, as_evidences, membership
from bayesmodels.comparisons.studies.study import Study
from bayesmodels.comparisons.tables.subjects import for_subjects, require_numbered
from bayesmodels.samplers.results import Kind

SUREST_FIRST: tuple[Kind, ...] = ("exact", "estimate", "lower bound", "approximation")


def evidences_of(source: Any, mcse: Any = None) -> tuple[Evidences, Kind]:
    """Checked evidences with their errors, and the least sure kind among them. A table's are taken as they are."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".nc":
        source = load(source)
    data = as_evidences(source)
    if mcse is not None:
        data = as_evidences(data, _matched_errors(mcse, data.log_z))
    kinds: list[Kind] = ["estimate" if data.mcse.any() else "exact"]
    if isinstance(source, Study):
        kinds += [fit.evidence.kind for fits in source.fits.values() for fit in fits.values()]
    return data, least_sure(kinds)


def least_sure(kinds: Iterable[Kind]) -> Kind:
    """The kind of a result that rests on all of these. A group's evidence on lower bounds is one too."""
    return max(kinds, key=SUREST_FIRST.index)


def remark_on(kind: Kind) -> str:
    """A line for a printed result, if its Monte Carlo errors are not all of its error."""
    return "" if kind in ("exact", "estimate") else f"It rests on evidences that are only {kind}s."


def families_of(families: Families, models: pd.Index) -> pd.DataFrame:
    """A Boolean table of models by families."""
    if isinstance(families, str) or not isinstance(families, Iterable):
        raise TypeError(f"families must be a dict such as {{'family': ['model', ...]}}, not {families!r}.")
    if not isinstance(families, Mapping | pd.Series):
        require_numbered(models, "families", "model")
    return membership(families, models)


def _matched_errors(mcse: Any, log_z: pd.DataFrame) -> Any:
    subjects, models = log_z.axes
    if isinstance(mcse, pd.DataFrame):
        return for_subjects(mcse, subjects, pd.DataFrame(), "mcse")
    if isinstance(mcse, Mapping | pd.Series):
        if set(mcse.keys()) != set(models):
            raise ValueError("As a dict or a Series, mcse has one error for each model. Otherwise give a table.")
        return np.array([mcse[model] for model in models])
    for labels, kind, size in zip((models, subjects), ("model", "subject"), np.shape(mcse)[::-1], strict=False):
        if size > 1:
            require_numbered(labels, "mcse", kind)
    return mcse
