"""Every subject under every model, and rounds of jobs on their likelihoods: here, on all cores or on a cluster."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.comparable import naming, require_comparable
from bayesmodels.comparisons.populations.likelihoods import Binding, Likelihoods, Order
from bayesmodels.comparisons.populations.parameters import MAX_PARAMETERS, Parameters
from bayesmodels.comparisons.studies.checkpoint import Checkpoint
from bayesmodels.comparisons.studies.failures import describe_failures
from bayesmodels.comparisons.studies.subject_fit import Builder, Outcome, Task, build, describe_error
from bayesmodels.comparisons.studies.workers import run
from bayesmodels.samplers.base import ModelError, listed
from bayesmodels.samplers.base.progress import progress
from bayesmodels.samplers.density import Density, Roles
from bayesmodels.samplers.engine.description import digest
from bayesmodels.samplers.recognition.observations import data_digest
from bayesmodels.samplers.results import Observed

type Pair = tuple[int, int]  # the numbers of a model and a subject
type Sessions = Mapping[Hashable, tuple[Any, ...]]
"""Each subject's data, session by session, with None for one that was missed."""


@dataclass(frozen=True, kw_only=True)
class Setting:
    """Where the jobs run, and what is kept of them."""

    cores: int | None = 1
    scheduler: Any = None
    checkpoint: Checkpoint | None = None
    progressbar: bool = False
    potentials: Roles = None
    same_data: bool = True


class Cohort:
    """Making one builds every model, and refuses those that cannot be compared."""

    def __init__(
        self,
        functions: Mapping[Hashable, Builder],
        data: Sessions,
        setting: Setting,
        parameters: Mapping[Hashable, Parameters],
        rng: np.random.Generator,
    ):
        self.models, self.subjects, self.data, self.setting = list(functions), list(data), list(data.values()), setting
        self.sessions, self.rng = len(self.data[0]), rng
        self.size = self.sessions * max(len(each.labels) for each in parameters.values())
        if self.size > MAX_PARAMETERS:
            raise ModelError(f"A subject's sessions have {self.size} parameters, and the limit is {MAX_PARAMETERS}.")
        self.parameters = [parameters[name] for name in functions]
        self._work = Likelihoods(functions=functions, parameters=parameters, potentials=setting.potentials)
        self.pairs = list(product(range(len(functions)), range(len(data))))
        orders = {pair: Order(self.data[pair[1]]) for pair in self.pairs}
        self.bindings: dict[Pair, tuple[Binding | None, ...]] = self._perform("Building models", orders, {})
        self.reused = 0
        for subject, session in product(range(len(data)), range(self.sessions)):
            rivals = {name: x.observed for k, name in enumerate(functions) if (x := self.bindings[k, subject][session])}
            require_comparable(rivals, setting.same_data, f" for subject {self.subjects[subject]}")

    def bound(self, model: int) -> Iterator[tuple[int, int, Binding]]:
        """The subject, session and binding of each of a model's sessions."""
        for subject in range(len(self.subjects)):
            yield from ((subject, k, each) for k, each in enumerate(self.bindings[model, subject]) if each)

    def density(self, model: int, subject: int, session: int) -> Density:
        binding = self.bindings[model, subject][session]
        assert binding is not None
        return self._work.density(self.models[model], self.data[subject][session], binding)

    def require_one_prior(self) -> None:
        for model, name in enumerate(self.models):
            if others := [self.subjects[i] for i, _, binding in self.bound(model) if not binding.has_the_prior]:
                raise ModelError(
                    f"Under model {name!r}, subject {listed(others)} has another prior than the rest, so the "
                    "population has no one centre and scale. Use a prior that does not depend on the subject's data."
                )

    def observed(self) -> Observed:
        """What the whole evidence explains."""
        values, scored = zip(*[(each.values, each.observed.scored) for *_, each in self.bound(0)], strict=True)
        whole = None if any(each is None for each in values) else np.concatenate(values)
        if any(each is None for each in scored):
            return Observed(data_digest(whole), None)
        probabilities, densities = np.sum(scored, axis=0).tolist()
        return Observed(data_digest(whole), (probabilities, densities))

    def doubts(self) -> tuple[str, ...]:
        bindings = (each for model in range(len(self.models)) for *_, each in self.bound(model))
        return tuple(dict.fromkeys(doubt for each in bindings for doubt in each.doubts))

    def run(self, title: str, jobs: Mapping[Pair, partial]) -> dict[Pair, tuple]:
        """Each job's result. One that the checkpoint holds for the same model, data and seed is not run again."""
        orders, keys, found, saved = {}, {}, {}, self.setting.checkpoint
        for (model, subject), job in jobs.items():
            pair, names = (model, subject), (self.subjects[subject], self.models[model])
            seed = int(self.rng.integers(2**63))
            if saved:
                own = [x and x.fingerprint for x in self.bindings[pair]], list(vars(self.parameters[model]).values())
                keys[pair] = digest(_leaves([own, job.func.__name__, list(job.keywords.items()), seed]))
            if saved and keys[pair] in saved.keys(*names):
                found[pair] = saved.read(*names, keys[pair])
            else:
                orders[pair] = Order(self.data[subject], self.bindings[pair], job, seed)
        self.reused += len(found)
        found |= self._perform(title, orders, keys) if orders else {}
        return {pair: found[pair] for pair in jobs}

    def _perform(self, title: str, orders: Mapping[Pair, Order], keys: Mapping[Pair, str]) -> dict[Pair, Any]:
        pairs = {(self.subjects[subject], self.models[model]): (model, subject) for model, subject in orders}
        found, errors, setting = {}, {}, self.setting

        def keep(task: Task, outcome: Outcome) -> None:
            pair = pairs[task.subject, task.model]
            if outcome.error:
                errors[pair] = (task.subject, task.model, outcome.error)
            else:
                found[pair] = outcome.result
                if setting.checkpoint and pair in keys:
                    setting.checkpoint.write(task.subject, task.model, keys[pair], outcome.result)
            advance()

        with progress(title, len(orders), setting.progressbar) as advance:
            tasks = (Task(*names, orders[pair]) for names, pair in pairs.items())
            run(self._work, tasks, len(self.pairs), setting.cores, setting.scheduler, keep)
        if errors:
            failures = pd.DataFrame([errors[pair] for pair in sorted(errors)], columns=["subject", "model", "error"])
            raise ModelError(f"There is no population, because of {describe_failures(failures)}.")
        return found


def examples(functions: Mapping[Hashable, Builder], data: Sessions, potentials: Roles) -> dict[Hashable, Density]:
    """The first subject's density under each model."""
    found, (subject, sessions) = {}, next(iter(data.items()))
    for name, function in functions.items():
        with naming(f"Model {name!r}, subject {subject}"):
            try:
                model = build(function, sessions[0])
            except Exception as error:
                raise ModelError(describe_error(error, function)) from error
            found[name] = Density(model, potentials)
    return found


def _leaves(nested: Any) -> list[Any]:
    return [leaf for part in nested for leaf in _leaves(part)] if isinstance(nested, tuple | list) else [nested]
