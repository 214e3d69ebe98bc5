"""A group's log evidences, from whatever holds them, checked once for every group analysis."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.files.storage import load
from bayesmodels.comparisons.studies.failures import describe_failures
from bayesmodels.comparisons.tables.columns import MODEL_NAMES, SUBJECT_NAMES
from bayesmodels.comparisons.tables.evidence_checks import declared
from bayesmodels.comparisons.tables.evidence_reading import (
    as_frame,
    as_numbers,
    checked_log_evidences,
    finite_values,
    read_log_evidences,
)
from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.base.text import listed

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
    """Take a study, a table or array of subjects by models, or the path of a table or a saved study.

    ``reading`` holds the options of ``read_evidences``, for the path of a table.
    """
    is_path = isinstance(source, str | os.PathLike)
    if is_path and Path(source).suffix.lower() == ".nc":
        source, is_path = load(source), False
    if isinstance(source, Evidences) and mcse is None:
        return source
    if isinstance(getattr(source, "log_z", None), pd.DataFrame) and not isinstance(source, pd.DataFrame):
        return _of_result(source, mcse)
    if not is_path:
        source = as_frame(source)
        _check_size(source)
        for name in source.columns:
            if str(name).lower() in ("subject", "participant", "id") or str(name).startswith("Unnamed: "):
                raise ValueError(
                    f"The column {name!r} is not a model. Make it the index with .set_index({name!r}), "
                    "or pass the table through bm.read_evidences."
                )
        if str(source.index.name).lower() in MODEL_NAMES or str(source.columns.name).lower() in SUBJECT_NAMES:
            raise ValueError("The table's labels say that it is models by subjects. Transpose it with .T.")
        log_z, own_mcse = checked_log_evidences(source), None
    else:
        log_z, own_mcse = read_log_evidences(source, **reading)
        _check_size(log_z)
    errors = _errors(own_mcse if mcse is None else mcse, log_z)
    return Evidences(log_z=log_z, mcse=errors, warnings=tuple(log_z.attrs["warnings"]))


def _of_result(result: Any, mcse: Any) -> Evidences:
    """The log evidences of a study or another of our results, which need no questioning."""
    if len(getattr(result, "failures", ())):
        raise ValueError(
            f"Some fits failed: {describe_failures(result.failures)}. Mend them and run the study again, "
            "or leave their subjects out with study.without_failures() (in a command, --drop-failed)."
        )
    _check_size(result.log_z)
    log_z = declared(as_numbers(result.log_z), result.warnings)
    errors = _errors(getattr(result, "mcse", None) if mcse is None else mcse, log_z)
    known = getattr(result, "subjects", pd.DataFrame())
    return Evidences(log_z=log_z, mcse=errors, warnings=result.warnings, subjects=known)


def _check_size(table: pd.DataFrame) -> None:
    subjects, models = table.shape
    if subjects < 1 or models < 2:
        raise ValueError(f"Selection needs a subject and two models, but the table is {subjects} by {models}.")
    if models > MAX_MODELS or table.size > MAX_CELLS:
        raise ValueError(
            f"The table is {subjects} subjects by {models} models. "
            f"The limits are {MAX_MODELS:,} models and {MAX_CELLS:,} cells."
        )


def _errors(mcse: Any, log_z: pd.DataFrame) -> Array:
    if mcse is None:
        return np.zeros(log_z.shape)
    if isinstance(mcse, pd.Series):
        mcse = mcse.reindex(log_z.columns).to_numpy()
    if not isinstance(mcse, pd.DataFrame):
        try:
            mcse = pd.DataFrame(np.broadcast_to(mcse, log_z.shape), log_z.index, log_z.columns)
        except ValueError:
            raise ValueError(f"mcse has shape {np.shape(mcse)}, but the log evidences have {log_z.shape}.") from None
    errors = finite_values(mcse.reindex_like(log_z), "Monte Carlo error")
    if (errors < 0).any():
        raise ValueError(f"A Monte Carlo error cannot be negative, but mcse holds {errors.min():g}.")
    return errors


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
