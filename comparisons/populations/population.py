"""``population``: the hierarchical model of a group, from the functions that describe one subject."""

import os
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from bayesmodels.comparisons.populations import frequencies, summary
from bayesmodels.comparisons.populations.bayes_factors import log_bayes_factors
from bayesmodels.comparisons.populations.cohort import Cohort, Setting
from bayesmodels.comparisons.populations.custom import CustomFamily
from bayesmodels.comparisons.populations.draws import Posterior
from bayesmodels.comparisons.populations.family import Row
from bayesmodels.comparisons.populations.inference import Inference
from bayesmodels.comparisons.populations.normal import NormalFamily
from bayesmodels.comparisons.populations.plan import Plan, planned
from bayesmodels.comparisons.populations.result import Population
from bayesmodels.comparisons.populations.subgroups import most_probable
from bayesmodels.comparisons.populations.subjects import Subjects, population_moments
from bayesmodels.comparisons.studies.checkpoint import Checkpoint
from bayesmodels.comparisons.studies.study import Study, check_running
from bayesmodels.comparisons.studies.subject_fit import Builder
from bayesmodels.comparisons.studies.trials import Trials, by_subject, named
from bayesmodels.comparisons.tables.reading import File
from bayesmodels.comparisons.tables.subjects import Facts
from bayesmodels.samplers.base import Array, Count, Positive, Seed, checked, generator
from bayesmodels.samplers.base.result import warned
from bayesmodels.samplers.base.runtime import one_thread
from bayesmodels.samplers.density import Density, Roles
from bayesmodels.samplers.results import Evidence
from bayesmodels.samplers.weights import resample

TOLERANCE, PER_ROOT_SUBJECT = 0.1, 0.005  # nats. The second keeps the cost in proportion to the subjects
MAX_DRAWS = 20_000
MOMENT_DRAWS = 512  # of the population, for the table on the parameters' own scales


@checked
def population(
    models: Study | Mapping[Any, Builder] | Sequence[Builder] | Builder,
    trials: pd.DataFrame | File | Mapping[Any, Any] | None = None,
    by: str = "subject",
    *,
    covariates: Facts | None = None,
    parameters: str | Sequence[str] | None = None,
    correlations: bool = False,
    sessions: str | None = None,
    subgroups: Count | Sequence[int] | None = None,
    prior: Callable[[pd.DataFrame], pm.Model] | None = None,
    tolerance: Positive | None = None,
    draws: Count = 1000,
    cores: Count | None = None,
    scheduler: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    same_data: bool = True,
    allow_missing: bool = False,
    potentials: Roles = None,
    progressbar: bool = True,
    random_seed: Seed = None,
) -> Population:
    """Fit all subjects and their population together, and give the evidence of the whole.

    On its unconstrained scale, each parameter is normal over subjects. With the centre and scale of its own prior, the
    population's mean is Normal(centre, scale), its spread HalfNormal(scale), and an effect Normal(0, scale / 2) per SD
    of the covariate. With several models, each has its own population and each subject follows one of them.

    Parameters
    ----------
    models, trials, by
        As for :func:`study`. A finished study stands for all three, and for ``potentials``.
    covariates
        Columns of the trials with one value for each subject or session, or a table by subject. They are centred, and
        text becomes indicators.
    parameters
        The variables that have a population: all by default. The others keep their own priors.
    correlations
        Let a model's parameters be correlated over subjects.
    sessions
        A column that splits a subject's trials. Each session has its own parameters, and each parameter a reliability.
    subgroups
        Compare from one up to this many subgroups of one model, or these numbers, and describe the most probable.
    prior
        Another population for one model. It takes a table with a row for each subject, and returns a ``pm.Model`` in
        which each parameter has its name and a first axis of subjects.
    tolerance
        The evidence's Monte Carlo error to aim for, in nats: 0.1, or 0.005 times the root of the number of subjects if
        that is more.
    draws
        Of the population's posterior, at least.
    cores, scheduler, checkpoint, same_data, allow_missing, potentials, progressbar
        As for :func:`study`.
    random_seed
        One seed gives one result, on any number of cores. With a checkpoint the default is 0, so that a run can resume.

    Returns
    -------
    Population
        The population's parameters, each subject's, the models' frequencies and the evidence.

    Raises
    ------
    ModelError
        If a subject's model fails, or has a prior that a population cannot replace.

    Warns
    -----
    TrustWarning
        If the checks leave a doubt. The evidence's error bar is then widened.

    Examples
    --------
    >>> import bayesmodels as bm
    >>> trials = pd.DataFrame({"subject": np.repeat(range(8), 20), "y": np.repeat(np.linspace(0, 2, 8), 20)})
    >>> people = bm.population({"level": lambda rows: bm.models.normal_normal(rows["y"])}, trials, cores=1)
    >>> people.table.index.get_level_values("term").tolist()
    ['mean', 'spread']
    """
    started = time.perf_counter()
    check_running(cores, scheduler, checkpoint)
    if isinstance(models, Study):
        potentials = potentials or models.potentials
    functions, data = _functions_and_data(models, trials, by)
    if draws > MAX_DRAWS:
        raise ValueError(f"draws must be at most {MAX_DRAWS:,}, not {draws:,}.")
    rng = generator(0 if checkpoint is not None and random_seed is None else random_seed)
    tolerance = tolerance or max(TOLERANCE, PER_ROOT_SUBJECT * len(data) ** 0.5)

    with ExitStack() as stack, one_thread(), np.errstate(all="ignore"):
        plan = planned(
            functions,
            data,
            covariates=covariates,
            parameters=parameters,
            correlations=correlations,
            sessions=sessions,
            subgroups=subgroups,
            prior=prior,
            allow_missing=allow_missing,
            potentials=potentials,
        )
        setting = Setting(
            cores=cores,
            scheduler=scheduler,
            checkpoint=None if checkpoint is None else stack.enter_context(closing(Checkpoint(checkpoint))),
            progressbar=progressbar,
            potentials=potentials,
            same_data=same_data,
        )
        cohort = Cohort(functions, plan.group.data, setting, plan.parameters, rng)
        if isinstance(plan.family, Density):
            inference = Inference(CustomFamily(plan.family, cohort, *plan.examples.values()), cohort)
        else:
            cohort.require_one_prior()
            inference = Inference(plan.family, cohort)
        found, by_number = inference.solve(tolerance, draws), None
        if plan.subgroups:
            inference, found, by_number = most_probable(inference, found, plan.subgroups, tolerance, draws)
        notes = models.notes if isinstance(models, Study) else ()
        if found.mcse > 2 * tolerance and not found.doubts:
            notes += (f"The evidence's error is {found.mcse:.2g}, and more draws could not make it {tolerance:.2g}.",)
        found = replace(found, doubts=(*notes, *plan.group.doubts, *cohort.doubts(), *found.doubts))
        fields = _described(inference, found, plan, tolerance)
    by = data.by if isinstance(data, Trials) else by
    options = {"by": by, "sessions": sessions, "potentials": potentials, "same_data": same_data}
    seconds = time.perf_counter() - started
    return warned(Population(**fields, functions=functions, subgroups=by_number, options=options, seconds=seconds))


def _functions_and_data(models: Any, trials: Any, by: str) -> tuple[dict[Hashable, Builder], Mapping[Hashable, Any]]:
    if not isinstance(models, Study):
        if trials is None:
            raise TypeError("population needs the trials, or a finished study in place of the models.")
        return named(models), by_subject(trials, by)
    if trials is not None:
        raise TypeError("A study brings its own trials. Give the study alone, or the model functions and the trials.")
    functions, data = models.functions, models.data
    if functions is None or data is None:
        raise ValueError("A study loaded from a file has no model functions. Give them, and the trials, to population.")
    kept = models.log_z.index
    if isinstance(data, Trials):
        return dict(functions), Trials(data.table[data.table[data.by].isin(kept)], data.by)
    return dict(functions), {subject: data[subject] for subject in kept}


def _described(inference: Inference, found: Posterior, plan: Plan, tolerance: float) -> dict[str, Any]:
    """The fields of the result that come from the draws."""
    family, cohort, rng, group = inference.family, inference.cohort, inference.rng, plan.group
    observed = cohort.observed()
    evidence = Evidence(
        log_z=float(found.log_z),
        mcse=found.mcse,
        method="population",
        kind="estimate" if found.mcse else "exact",
        warnings=found.doubts,
        diagnostics={"ess": float(1 / (found.weights**2).sum()), "reused": cohort.reused},
        data=observed.data,
        scored=observed.scored,
    )
    rows = resample(np.log(found.weights), len(found.points), rng)
    quantities, assigned = family.quantities(found.points), frequencies.assignments(found, rng)
    subjects = Subjects(cohort, plan.examples, family.models, found.weighed, group.cells)
    hierarchy, selection, shares, moments = None, None, None, dict[Row, Array]()
    some = found.points[rows[:: -(-len(rows) // MOMENT_DRAWS)]]
    if isinstance(family, NormalFamily):
        hierarchy, moments = family.hierarchy, dict(population_moments(family, subjects.scales, some, rng))
        if len(components := hierarchy.components) > 1:
            selection = frequencies.selection(found, assigned, group.cells.unique(0), components, evidence)
            shares = pd.DataFrame(np.exp(family.log_frequencies(found.points[rows])).T, columns=components)
    drawn = {row: values[rows] for row, values in quantities.items()}
    factors, doubts = log_bayes_factors(inference, found, tolerance)
    return {
        "table": summary.main_table(quantities, found, factors),
        "covariates": plan.covariates,
        "own_scale": summary.rows_table(moments, np.full(len(some), 1 / len(some))),
        "estimates": subjects.estimates(found.weights * found.weighed.attributions),
        "evidence": evidence,
        "selection": selection,
        "idata": summary.as_idata(drawn, shares, subjects.draws(rows, assigned), group.cells, cohort.models),
        "hierarchy": hierarchy,
        "points": found.points[rows],
        "warnings": found.doubts + doubts,
    }
