"""Parameters on their own scales: each subject's posterior, and the population's mean and spread."""

from collections.abc import Hashable, Iterator, Mapping

import numpy as np
import pandas as pd
from pytensor.graph.traversal import ancestors

from bayesmodels.comparisons.intervals import weighted_columns
from bayesmodels.comparisons.populations.cohort import Cohort
from bayesmodels.comparisons.populations.family import Row, Weighed
from bayesmodels.comparisons.populations.normal import NormalFamily
from bayesmodels.comparisons.studies.subject_fit import flatten, small_deterministics
from bayesmodels.samplers.base import Array
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.expressions import deterministics

NEW_SUBJECTS = 512  # that are drawn from each population, for its moments on the parameters' own scales
UNLIKELY = 0.001  # a probability of a model, below which the draws say little of a subject's parameters under it


class OwnScale:
    """One model's variables, and those of its small Deterministics that mean the same in everyone."""

    def __init__(self, cohort: Cohort, model: int, example: Density):
        self._cohort, self._model, self._example, self._own = cohort, model, example, cohort.parameters[model]
        meanings = [binding.meanings for *_, binding in cohort.bound(model)]
        self._common = {name for name, first in meanings[0].items() if all(x.get(name) == first for x in meanings)}

    def _values(self, z: Array, among: list[str]) -> dict[str, Array]:
        example, model = self._example, self._example.model
        points = self._own.points(example, z)
        others = {rv for rv in model.basic_RVs if rv.name not in among or rv.name not in self._common}
        derived = [x for x in small_deterministics(model) if x.name in self._common]
        derived = [x for x in derived if others.isdisjoint(ancestors([x]))]
        values = example.constrain(points)
        return {name: values[name] for name in among} | deterministics(example, derived, points)

    def of_new_subjects(self, z: Array) -> tuple[tuple[str, ...], Array]:
        """Labels, and a column for each, of what follows from the population alone."""
        values = self._values(z, [name for name in self._own.shared if name in self._common]) if z.size else {}
        return flatten(values, self._example.model) if values else ((), np.empty((len(z), 0)))

    def of_subjects(self, picks: Array) -> tuple[tuple[str, ...], Array]:
        """Labels, and values by cell, draw and label."""
        cohort, example, (subjects, count, _) = self._cohort, self._example, picks.shape
        cells = [(subject, session) for subject, session, _ in cohort.bound(self._model)]
        z = picks.reshape(subjects, count, cohort.sessions, -1).swapaxes(1, 2)[*np.transpose(cells)]
        continuous = [name for name in example.names if name not in example.discrete]
        values = self._values(z.reshape(len(cells) * count, -1), continuous)
        if differing := [name for name in continuous if name not in self._common]:
            densities = (cohort.density(self._model, *cell) for cell in cells)
            each = [own.constrain(self._own.points(own, x)) for own, x in zip(densities, z, strict=True)]
            values |= {name: np.concatenate([x[name] for x in each]) for name in differing}
        labels, flat = flatten(values, example.model)
        return labels, flat.reshape(len(cells), count, -1)


class Subjects:
    """The subjects' draws, one for each component and each draw of the population."""

    def __init__(
        self, cohort: Cohort, examples: Mapping[Hashable, Density], models: list[int], weighed: Weighed, cells: pd.Index
    ):
        self.scales = [OwnScale(cohort, model, examples[name]) for model, name in enumerate(cohort.models)]
        self._cells, self._owners = cells, [subject for subject, *_ in cohort.bound(0)]
        self._found = {}
        for model, name in enumerate(cohort.models):
            if cohort.parameters[model].labels:
                own = np.flatnonzero(np.equal(models, model))
                labels, values = self.scales[model].of_subjects(np.hstack([weighed.averages[k].picks for k in own]))
                self._found[name] = own, labels, values

    def estimates(self, joint: Array) -> pd.DataFrame:
        """A row for each cell, model and parameter. ``joint`` weights the components, subjects and draws."""
        tables = []
        for name, (own, labels, values) in self._found.items():
            weights = np.hstack(list(joint[own]))[self._owners, None]
            probability = weights.sum(2)
            columns = weighted_columns(values.mT, weights / probability[..., None])
            table = self._cells.repeat(len(labels)).to_frame(index=False)
            table = table.assign(model=[name] * len(table), parameter=np.tile(labels, len(values)))
            table = table.assign(**{key: x.ravel() for key, x in columns.items()})
            tables.append(table.assign(probability=probability.repeat(len(labels))).query(f"probability > {UNLIKELY}"))
        nothing = pd.DataFrame(columns=[*self._cells.names, "model", "parameter", "mean", "sd", "lower", "upper"])
        return pd.concat(tables, ignore_index=True) if tables else nothing.assign(probability=[])

    def draws(self, rows: Array, assigned: Array) -> Iterator[tuple[Hashable, str, Array]]:
        """By model and parameter, at some draws of the population: each cell's value, or NaN under another model."""
        for name, (own, labels, values) in self._found.items():
            place = assigned[self._owners][:, rows] - own[0]
            is_own = (place >= 0) & (place < len(own))
            picked = np.take_along_axis(values, (place * is_own * assigned.shape[1] + rows)[..., None], 1)
            picked[~is_own] = np.nan
            yield from ((name, label, x) for label, x in zip(labels, picked.T, strict=True))


def population_moments(
    family: NormalFamily, scales: list[OwnScale], points: Array, rng: np.random.Generator
) -> Iterator[tuple[Row, Array]]:
    """Draws of each parameter's median, mean and SD over the population."""
    names, has_subgroups = list(family.hierarchy.parameters), family.hierarchy.anchors is not None
    for k, (model, z) in enumerate(zip(family.models, family.typical(points, NEW_SUBJECTS, rng), strict=True)):
        labels, values = scales[model].of_new_subjects(z.reshape(len(points) * NEW_SUBJECTS, z.shape[2]))
        values = np.ascontiguousarray(values.T).reshape(len(labels), len(points), NEW_SUBJECTS)
        for term, moments in (("median", np.median(values, 2)), ("mean", values.mean(2)), ("spread", values.std(2))):
            term += f" of subgroup {k + 1}" * has_subgroups
            yield from (((names[model], term, label), x) for label, x in zip(labels, moments, strict=True))
