"""``study``: fit every subject under every model."""

from __future__ import annotations

import inspect
import os
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.comparable import require_comparable
from bayesmodels.comparisons.figures.groups import bayes_factors
from bayesmodels.comparisons.studies.checkpoint import Checkpoint
from bayesmodels.comparisons.studies.failures import describe_failures
from bayesmodels.comparisons.studies.subject_fit import Builder, Outcome, Plan, SubjectFit, Task, build, rebuild
from bayesmodels.comparisons.studies.trials import Trials, by_subject, check_builds, doubt_of, named
from bayesmodels.comparisons.studies.workers import check_scheduler, run
from bayesmodels.comparisons.tables.evidence_checks import declared
from bayesmodels.comparisons.tables.evidence_reading import summarise_doubts
from bayesmodels.comparisons.tables.reading import File
from bayesmodels.comparisons.tables.subjects import with_subjects
from bayesmodels.samplers.base import (
    Count,
    ModelError,
    Seed,
    check_options,
    checked,
    generator,
    listed,
    require_among,
    warn,
)
from bayesmodels.samplers.base.progress import progress
from bayesmodels.samplers.base.result import Parts, warned
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place, panel

if TYPE_CHECKING:
    import pymc as pm

    from bayesmodels.samplers.density import Roles

type Pair = tuple[Hashable, Hashable]  # a subject and a model


@dataclass(frozen=True, kw_only=True, repr=False)
class Study(Plotted):
    """The result of :func:`study`.

    Its ``plot`` shows log Bayes factors by subject.

    Attributes
    ----------
    log_z, mcse
        Log evidences and their Monte Carlo errors, subjects by models. NaN where a fit failed.
    fits
        ``fits[model][subject]``: its evidence, posterior moments and a few hundred draws.
    failures
        The subject, model and cause of each failed fit.
    subjects
        The columns of the trials that have one value for each subject.
    reused
        How many fits came from the checkpoint.
    """

    log_z: pd.DataFrame
    mcse: pd.DataFrame
    fits: dict[Hashable, dict[Hashable, SubjectFit]]
    failures: pd.DataFrame
    subjects: pd.DataFrame
    method: str
    reused: int
    seconds: float
    notes: tuple[str, ...] = ()
    """Doubts about the study as a whole."""
    potentials: Roles = None
    """What the models' Potentials were declared to be."""
    functions: Mapping[Hashable, Builder] | None = field(default=None, compare=False, metadata={"saved": False})
    data: Mapping[Hashable, Any] | None = field(default=None, compare=False, metadata={"saved": False})

    MAX_ROWS = 24
    NUMBER_FORMAT = "{:.3f}"

    def __post_init__(self) -> None:
        # So that a selection from the table, as of some of its models, keeps the doubts.
        object.__setattr__(self, "log_z", declared(self.log_z, self.warnings))

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """Every doubt about the study or any of its fits."""
        texts = ((subject, model, " ".join(fit.warnings)) for subject, model, fit in self._each_fit() if fit.warnings)
        failed = f"{len(self.failures)} of {self.log_z.size} fits failed: {describe_failures(self.failures)}."
        return (*([failed] if len(self.failures) else []), *self.notes, *summarise_doubts(texts))

    def evidences(self) -> pd.DataFrame:
        """A row per fit that ended: its log evidence and error, how it was found, and any doubts.

        Returns
        -------
        DataFrame
            With the columns ``subject``, ``model``, ``log_z``, ``mcse``, ``method``, ``kind`` and ``warnings``.
        """
        warn(self.warnings)
        rows = [
            (subject, model, it.log_z, it.mcse, it.method, it.kind, " ".join(it.warnings))
            for subject, model, fit in self._each_fit()
            for it in [fit.evidence]
        ]
        return pd.DataFrame(rows, columns=["subject", "model", "log_z", "mcse", "method", "kind", "warnings"])

    def estimates(self, model: Hashable | None = None) -> pd.DataFrame:
        """A row per subject, model and parameter: the posterior mean and SD, and the subject's columns.

        Parameters
        ----------
        model
            Keep only this model.

        Returns
        -------
        DataFrame
            With the columns ``subject``, ``model``, ``parameter``, ``mean`` and ``sd``, then those of ``subjects``.
        """
        if model is not None:
            require_among(model, self.fits, "model", "The study")
        rows = [
            (subject, name, *estimate)
            for subject, name, fit in self._each_fit()
            if model in (None, name)
            for estimate in zip(fit.parameters, fit.mean, fit.sd, strict=True)
        ]
        warn(self.warnings)
        table = pd.DataFrame(rows, columns=["subject", "model", "parameter", "mean", "sd"])
        return with_subjects(table, self.subjects)

    def model(self, name: Hashable, subject: Hashable) -> pm.Model:
        """Build one subject's model again, to look at it more closely with :func:`fit`.

        Parameters
        ----------
        name, subject
            The labels of the model and the subject.

        Returns
        -------
        pm.Model
            Of that subject's data.
        """
        if self.functions is None or self.data is None:
            raise ValueError(
                "A study loaded from a file has no model functions. Run bm.study again: with its "
                "checkpoint, nothing is refitted."
            )
        require_among(name, self.functions, "model", "The study")
        require_among(subject, self.data, "subject", "The study")
        return build(self.functions[name], self.data[subject])

    def without_failures(self) -> Study:
        """The study without the subjects for whom a fit failed. Results built on it say who was left out.

        Returns
        -------
        Study
            This same one, if nothing failed.
        """
        failed = self.log_z.isna().any(axis=1)
        if not failed.any():
            return self
        if failed.all():
            raise ValueError(f"Every subject has a failed fit: {describe_failures(self.failures)}.")
        kept = self.log_z.index[~failed]
        return replace(
            self,
            log_z=self.log_z[~failed],
            mcse=self.mcse[~failed],
            subjects=self.subjects[~failed],
            fits={model: {subject: fits[subject] for subject in kept} for model, fits in self.fits.items()},
            failures=self.failures.iloc[:0],
            notes=(*self.notes, f"Left out because a fit failed: subject {listed(failed.index[failed], 50)}."),
        )

    def _each_fit(self) -> Iterator[tuple[Hashable, Hashable, SubjectFit]]:
        for subject in self.log_z.index:
            yield from ((subject, model, fits[subject]) for model, fits in self.fits.items() if subject in fits)

    @property
    def table(self) -> pd.DataFrame:
        """The log evidences, ``log_z``."""
        return self.log_z

    def _parts(self) -> Parts:
        subjects, models = self.log_z.shape
        reused = f", {self.reused} fits reused" if self.reused else ""
        return [
            f"Study of {subjects} subjects and {models} models ({self.seconds:.1f} s{reused})",
            self.log_z,
            f"Log evidences, with Monte Carlo errors up to {self.mcse.max().max():.2g}",
        ]

    def _draw(self, ax: Place) -> Drawn:
        return bayes_factors(panel(ax, (7, 4)), self.log_z)


@checked
def study(
    models: Mapping[Any, Builder] | Sequence[Builder],
    trials: pd.DataFrame | File | Mapping[Any, Any],
    by: str = "subject",
    *,
    method: str = "auto",
    cores: Count | None = None,
    scheduler: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    same_data: bool = True,
    allow_missing: bool = False,
    progressbar: bool = True,
    random_seed: Seed = None,
    **options: Any,
) -> Study:
    """Estimate every subject's evidence and posterior under every model.

    Parameters
    ----------
    models
        Functions by name. Each takes one subject's rows and returns a ``pm.Model``.
    trials
        A table with a row per trial, or its path, or a dict from each subject to data of any kind.
    by
        The column that names the subject.
    method
        As for :func:`evidence`, or any method of :func:`fit` that gives an evidence.
    cores
        How many processes to use: all cores by default. With 1, the fits run in this process.
    scheduler
        A Dask client, cluster or scheduler address to run on instead.
    checkpoint
        A file in which each fit is saved as it ends. Running again then fits only what is new or changed.
    same_data
        Refuse models that explain different observations, whose evidences cannot be compared.
    allow_missing
        Say that the model functions deal with missing values. Otherwise a fit that meets one is doubted.
    progressbar
        Show progress in a terminal or a notebook.
    random_seed
        A fit's numbers depend on this and on the names of its subject and model, and on nothing else.
    **options
        As for :func:`evidence`, or any method of :func:`fit` that gives an evidence. Without a ``tolerance``, a fit
        aims for an error of 0.0025 nats where that is cheap, and stops at 0.015 where it is not.

    Returns
    -------
    Study
        A fit that fails is listed in ``failures``, and the others go on.

    Examples
    --------
    >>> import bayesmodels as bm
    >>> trials = pd.DataFrame({"subject": ["ann", "ann", "bob", "bob"], "y": [0.2, 0.5, 2.1, 1.7]})
    >>> models = {"mean": lambda rows: bm.models.normal_normal(rows["y"])}
    >>> bm.study(models, trials, method="exact", cores=1).log_z["mean"].round(2).to_dict()
    {'ann': -2.45, 'bob': -3.63}
    """
    started = time.perf_counter()
    check_study({"method": method, "cores": cores, "scheduler": scheduler, "checkpoint": checkpoint, **options})
    functions, data = named(models), by_subject(trials, by)
    check_builds(functions, data)
    gaps = data.gaps(functions) if isinstance(data, Trials) and not allow_missing else {}
    seed = int(random_seed.integers(2**63)) if isinstance(random_seed, np.random.Generator) else random_seed
    entropy = int(generator(seed).integers(2**63))
    plan = Plan(functions=functions, method=method, options=options, seed=seed, entropy=entropy)

    fits: dict[Pair, SubjectFit] = {}
    errors: dict[Pair, str] = {}
    reused, total = 0, len(data) * len(functions)

    def keep(task: Task, outcome: Outcome) -> None:
        nonlocal reused
        pair, fit = (task.subject, task.model), outcome.result
        if saved and fit:
            saved.write(*pair, outcome.key, fit)
        elif saved and outcome.key:
            fit, reused = saved.read(*pair, outcome.key), reused + 1
        if fit is None:
            errors[pair] = f"{gaps[pair]}; {outcome.error}" if pair in gaps else outcome.error
        else:
            fits[pair] = _doubted(fit, gaps[pair]) if pair in gaps else fit
            rivals = {model: fits[task.subject, model].evidence for model in functions if (task.subject, model) in fits}
            require_comparable(rivals, same_data, f" for subject {task.subject}")
        advance()

    with ExitStack() as stack:
        saved = None if checkpoint is None else stack.enter_context(closing(Checkpoint(checkpoint)))
        advance = stack.enter_context(progress("Fitting", total, progressbar))
        run(plan, _tasks(data, functions, saved), total, cores, scheduler, keep)

    return warned(_assemble(plan, data, fits, errors, reused, time.perf_counter() - started))


def check_study(options: Mapping[str, Any]) -> None:
    """Refuse keyword arguments that :func:`study` or its fits would, before any work is done."""
    from bayesmodels.samplers.evidence import check_estimate

    own = {name: value for name, value in options.items() if name in (inspect.unwrap(study).__kwdefaults__ or {})}
    check_options(study, "study", own)
    check_estimate(own.get("method", "auto"), {name: value for name, value in options.items() if name not in own})
    check_running(own.get("cores"), own.get("scheduler"), own.get("checkpoint"))


def check_running(cores: int | None, scheduler: Any, checkpoint: Any) -> None:
    if scheduler is not None and cores not in (None, 1):
        raise ValueError("cores has no effect beside scheduler, whose workers run the fits. Give one of them.")
    if scheduler is not None:
        check_scheduler(scheduler)
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be the path of a file, not {checkpoint!r}.")


def _tasks(data: Mapping[Hashable, Any], models: Iterable[Hashable], saved: Checkpoint | None) -> Iterator[Task]:
    for subject, rows in data.items():
        yield from (Task(subject, model, rows, saved.keys(subject, model) if saved else ()) for model in models)


def _doubted(fit: SubjectFit, gap: str) -> SubjectFit:
    return replace(fit, evidence=replace(fit.evidence, warnings=(*fit.evidence.warnings, doubt_of(gap))))


def _assemble(
    plan: Plan,
    data: Mapping[Hashable, Any],
    fits: dict[Pair, SubjectFit],
    errors: dict[Pair, str],
    reused: int,
    seconds: float,
) -> Study:
    subjects = pd.Index(list(data), name="subject", tupleize_cols=False)
    models = pd.Index(list(plan.functions), name="model", tupleize_cols=False)
    pairs = list(product(data, plan.functions))
    failures = pd.DataFrame(
        [(*pair, errors[pair]) for pair in pairs if pair in errors], columns=["subject", "model", "error"]
    )
    if not fits:
        raise ModelError(f"Every fit failed: {describe_failures(failures.iloc[:1])}.")

    found = [(fits[pair].evidence.log_z, fits[pair].evidence.mcse) if pair in fits else (np.nan,) * 2 for pair in pairs]
    log_z, mcse = np.array(found, float).T.reshape(2, len(subjects), -1)

    def with_model(subject: Hashable, model: Hashable) -> SubjectFit:
        fit, potentials = fits[subject, model], plan.options.get("potentials")
        density = partial(rebuild, plan.functions[model], data, subject, potentials, fit.evidence.data)
        return replace(fit, rebuild=density)

    return Study(
        log_z=pd.DataFrame(log_z, subjects, models),
        mcse=pd.DataFrame(mcse, subjects, models),
        fits={model: {who: with_model(who, model) for who in data if (who, model) in fits} for model in plan.functions},
        failures=failures,
        subjects=data.constants().set_axis(subjects) if isinstance(data, Trials) else pd.DataFrame(index=subjects),
        method=plan.method,
        reused=reused,
        seconds=seconds,
        potentials=plan.options.get("potentials"),
        functions=plan.functions,
        data=data,
    )
