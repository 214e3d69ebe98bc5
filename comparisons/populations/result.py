"""The result of ``population``."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesmodels.comparisons.figures.populations import plot_population
from bayesmodels.comparisons.populations.cohort import Cohort, Setting, examples
from bayesmodels.comparisons.populations.design import arranged
from bayesmodels.comparisons.populations.diagnosis import Diagnosis, diagnosed
from bayesmodels.comparisons.populations.hierarchy import Hierarchy
from bayesmodels.comparisons.populations.normal import NormalFamily
from bayesmodels.comparisons.selection.random_effects import GroupSelection
from bayesmodels.comparisons.studies.subject_fit import Builder
from bayesmodels.comparisons.studies.trials import by_subject, named
from bayesmodels.comparisons.tables.reading import File
from bayesmodels.comparisons.tables.subjects import Facts
from bayesmodels.samplers.base import Array, Seed, checked, generator, listed
from bayesmodels.samplers.base.result import Parts, warned
from bayesmodels.samplers.base.runtime import one_thread
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place
from bayesmodels.samplers.results import Evidence


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Population(Plotted):
    """The result of :func:`population`.

    Its ``plot`` shows the subjects within their population, any effects, and any frequencies.

    Attributes
    ----------
    table
        A row for each model, term and parameter, on the unconstrained scale: the posterior ``mean``, ``sd`` and 95%
        interval, and the mean's ``mcse``. The terms are ``mean``, ``spread``, and any covariate, ``reliability`` or
        ``correlation``. A covariate's effect is per unit, and has a ``log_bayes_factor`` in its favour.
    own_scale
        The population's ``median``, ``mean`` and ``spread`` on each parameter's own scale, at the covariates' means.
    estimates
        Each subject's posterior on that scale, given the model, with the ``probability`` that they follow it.
    evidence
        Of all the subjects' data.
    selection
        With several models or subgroups: their frequencies, exceedance and omnibus risk, and the attributions.
    subgroups
        The evidence and probability of each number of subgroups, if they were asked for.
    idata
        For ArviZ: draws of the table's rows and the frequencies in ``posterior``, and of each subject in ``subjects``.
    covariates
        Their values, as they were given.
    """

    table: pd.DataFrame
    own_scale: pd.DataFrame
    estimates: pd.DataFrame
    evidence: Evidence
    selection: GroupSelection | None
    subgroups: pd.DataFrame | None
    idata: xr.DataTree
    covariates: pd.DataFrame
    hierarchy: Hierarchy | None
    """The default population's settings. None for one that the user wrote."""
    points: Array
    """Draws of its hyperparameters, on the scale on which they were sampled."""
    options: dict[str, Any]
    """How the trials were read: ``by``, ``sessions``, ``potentials`` and ``same_data``."""
    seconds: float
    warnings: tuple[str, ...] = ()
    functions: Mapping[Hashable, Builder] | None = field(default=None, metadata={"saved": False})

    NUMBER_FORMAT = "{:.3f}"

    @checked
    def diagnose(
        self,
        trials: pd.DataFrame | File | Mapping[Any, Any],
        *,
        models: Any = None,
        covariates: Facts | None = None,
        allow_missing: bool = False,
        random_seed: Seed = None,
    ) -> Diagnosis:
        """New subjects' probability of each model or subgroup, and their parameters, with no refit.

        Parameters
        ----------
        trials
            Of subjects who were not in the population, in the same form.
        models
            The same model functions, which a population loaded from a file needs again.
        covariates
            A table by subject, if the trials do not hold the population's covariates.
        allow_missing
            As for :func:`study`.
        random_seed
            A whole number or a NumPy Generator, which makes the result repeatable.

        Returns
        -------
        Diagnosis
            Each subject is judged alone, and with the population's own uncertainty.
        """
        if self.hierarchy is None:
            raise ValueError("Only the default population can diagnose. Fit yours again with the new subjects.")
        if not (models := models or self.functions):
            raise ValueError("A population loaded from a file has no model functions. Give them again, as models=.")
        given, parameters, options = named(models), self.hierarchy.parameters, self.options
        if set(given) != set(parameters):
            raise ValueError(f"The models must be the population's own: {listed(parameters, 20)}.")
        functions, fewest = {name: given[name] for name in parameters}, min(self.hierarchy.sessions, 2)
        new = arranged(functions, by_subject(trials, options["by"]), options["sessions"], allow_missing, fewest)
        values = new.covariates(list(self.covariates) if covariates is None else covariates)
        if missing := [name for name in self.covariates if str(name).lower() not in map(str.lower, map(str, values))]:
            raise ValueError(f"The new subjects need the covariate {missing[0]!r}.")
        values = values.rename(columns=lambda name: str(name).lower())[[str(name).lower() for name in self.covariates]]
        design = new.design(values, self.covariates)[0]
        with one_thread(), np.errstate(all="ignore"):
            setting = Setting(potentials=options["potentials"], same_data=options["same_data"])
            cohort = Cohort(functions, new.data, setting, parameters, generator(random_seed))
            cohort.require_one_prior()
            family = NormalFamily(replace(self.hierarchy, sessions=cohort.sessions), design)
            first = examples(functions, new.data, setting.potentials)
            found = diagnosed(family, cohort, first, self.points, new.cells)
        return warned(replace(found, warnings=(*self.warnings, *new.doubts, *cohort.doubts(), *found.warnings)))

    def _parts(self) -> Parts:
        subjects = self.covariates.index.get_level_values(0).nunique()
        shown = self.table.drop(columns=[name for name in self.table if name.endswith("mcse")])
        parts = [f"Population of {subjects} subjects ({self.seconds:.1f} s)", shown if len(shown) else ""]
        if self.subgroups is not None:
            parts.append(self.subgroups)
        if self.selection is not None:
            parts += self.selection._parts()[2:]
        return [*parts, *self.evidence._parts()]

    def _draw(self, ax: Place) -> Drawn:
        frequencies = None if self.selection is None else self.selection.table
        return plot_population(ax, self.table, self.own_scale, self.estimates, frequencies)
