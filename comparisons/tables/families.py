"""Match families to models by name."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.tables.subjects import require_numbered
from bayesmodels.samplers.base import Array, as_list, listed

type Families = Mapping[Any, Iterable[Hashable]] | Sequence[Hashable] | pd.Series


def membership(families: Families, models: pd.Index) -> pd.DataFrame:
    """A Boolean table of models by families, from ``{family: models}`` or each model's family."""
    if isinstance(families, str) or not isinstance(families, Collection):
        raise TypeError(f"families must be a dict such as {{'family': ['model', ...]}}, not {families!r}.")
    if isinstance(families, pd.Series):
        families = families.to_dict()
    if not isinstance(families, Mapping):
        require_numbered(models, "families", "model")
        if len(families) != len(models):
            raise ValueError(f"`families` has {len(families)} labels for {len(models)} models.")
        pairs = list(zip(models, families, strict=True))
    elif set(families) <= set(models) and all(np.isscalar(family) for family in families.values()):
        pairs = list(families.items())
    else:
        pairs = [(model, family) for family, members in families.items() for model in as_list(members)]
    family_of: dict[Hashable, Hashable] = {}
    for model, family in pairs:
        if model not in models:
            raise ValueError(f"Family {family} names {model!r}, which is not one of: {listed(models, 20)}.")
        if family_of.setdefault(model, family) != family:
            raise ValueError(f"Model {model} is in two families, {family_of[model]} and {family}.")
    if orphans := [model for model in models if model not in family_of]:
        raise ValueError(f"Each model is in one family, but {listed(orphans)} has none.")
    names = pd.Index(list(dict.fromkeys(family_of.values())), name="family")
    if len(names) < 2:
        raise ValueError("Comparing families needs at least two of them.")
    return pd.DataFrame([[family_of[model] == name for name in names] for model in models], models, names)


def family_sizes(members: pd.DataFrame) -> Array:
    """For each model, how many models its family has."""
    return (members @ members.sum()).to_numpy(float)
