"""What a population will be. Every slip in its options is refused here, before any subject is drawn."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pymc as pm

from bayesmodels.comparisons.comparable import naming
from bayesmodels.comparisons.populations.cohort import examples
from bayesmodels.comparisons.populations.custom import described
from bayesmodels.comparisons.populations.design import Arranged, arranged
from bayesmodels.comparisons.populations.hierarchy import Hierarchy
from bayesmodels.comparisons.populations.normal import NormalFamily
from bayesmodels.comparisons.populations.parameters import Parameters, parameters_of
from bayesmodels.comparisons.populations.subgroups import MAX_SUBGROUPS
from bayesmodels.comparisons.studies.subject_fit import Builder, build
from bayesmodels.comparisons.tables.subjects import Facts
from bayesmodels.samplers.base import ModelError, as_list, listed
from bayesmodels.samplers.density import Density, Roles

MAX_CELLS, MAX_HYPERPARAMETERS = 40_000, 400  # the cells are subjects times models or subgroups


@dataclass(frozen=True, kw_only=True)
class Plan:
    group: Arranged
    covariates: pd.DataFrame
    examples: dict[Hashable, Density]
    parameters: dict[Hashable, Parameters]
    family: NormalFamily | Density
    """The default population, or the whole of one that the user wrote."""
    subgroups: list[int]


def planned(
    functions: Mapping[Hashable, Builder],
    data: Mapping[Hashable, Any],
    *,
    covariates: Facts | None = None,
    parameters: str | Sequence[str] | None = None,
    correlations: bool = False,
    sessions: str | None = None,
    subgroups: int | Sequence[int] | None = None,
    prior: Callable[[pd.DataFrame], pm.Model] | None = None,
    allow_missing: bool = False,
    potentials: Roles = None,
) -> Plan:
    numbers = _numbers_of_subgroups(subgroups, len(functions))
    if len(data) < 2:
        raise ValueError("A population needs at least two subjects. For one, use bm.fit or bm.evidence.")
    if (cells := len(data) * len(functions) * max(numbers, default=1)) > MAX_CELLS:
        raise ValueError(f"Subjects times models is {cells:,}, and the limit is {MAX_CELLS:,}.")
    extras = {"covariates": covariates, "parameters": parameters, "sessions": sessions, "subgroups": subgroups}
    if prior and (given := [*[name for name, x in extras.items() if x is not None], *["correlations"] * correlations]):
        raise ValueError(f"prior= is the whole population, so {given[0]}= has no place beside it. Write it into yours.")
    if prior and len(functions) > 1:
        raise ValueError("prior= is the population of one model. Fit each alone, and compare their evidences.")
    group = arranged(functions, data, sessions, allow_missing)
    if sessions is not None and group.is_present.shape[1] < 2:
        raise ValueError(f"No subject has more than one value of {sessions!r}, so there are no repeated sessions.")
    values = group.covariates(covariates)
    design, units = group.design(values, values)
    first = examples(functions, group.data, potentials)
    written = Density(build(prior, group.known)) if prior else None
    own = _parameters(first, described(written, *first.values()) if written else parameters)
    hierarchy = Hierarchy(parameters=own, units=units, sessions=design.shape[1], correlations=correlations)
    family = written or _checked(NormalFamily(hierarchy, design), numbers)
    return Plan(group=group, covariates=values, examples=first, parameters=own, family=family, subgroups=numbers)


def _numbers_of_subgroups(subgroups: int | Sequence[int] | None, models: int) -> list[int]:
    if subgroups is None:
        return []
    numbers = sorted(set(subgroups)) if isinstance(subgroups, Sequence) else [1, subgroups]
    if not numbers or not set(numbers) <= set(range(1, MAX_SUBGROUPS + 1)):
        raise ValueError(f"subgroups must be whole numbers from 1 to {MAX_SUBGROUPS}, not {subgroups!r}.")
    if models > 1:
        raise ValueError("Subgroups are found among the parameters of one model. Give that model alone.")
    return list(map(int, numbers if isinstance(subgroups, Sequence) else range(1, subgroups + 1)))


def _checked(family: NormalFamily, subgroups: list[int]) -> NormalFamily:
    if (size := family.density.size) > MAX_HYPERPARAMETERS:
        raise ModelError(f"The population has {size} parameters of its own, and the limit is {MAX_HYPERPARAMETERS}.")
    if (subgroups or family.hierarchy.units) and not any(x.shared for x in family.hierarchy.parameters.values()):
        raise ModelError("No model has a parameter that covariates or subgroups could act on.")
    return family


def _parameters(first: Mapping[Hashable, Density], chosen: str | Sequence[str] | None) -> dict[Hashable, Parameters]:
    chosen = None if chosen is None else as_list(chosen)
    known = dict.fromkeys(name for each in first.values() for name in each.names if name not in each.discrete)
    if unknown := [name for name in chosen or () if name not in known]:
        raise ValueError(f"No model has a continuous variable {unknown[0]!r}. They have: {listed(known, 20)}.")
    found = {}
    for name, density in first.items():
        with naming(f"Model {name!r}"):
            found[name] = parameters_of(density, chosen)
    return found
