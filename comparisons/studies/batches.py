"""What travels between a study and its workers: the plan once, then batches of tasks and their outcomes."""

from __future__ import annotations

import os
import sys
import sysconfig
import time
from collections.abc import Mapping
from concurrent.futures import Future
from functools import lru_cache
from types import ModuleType
from typing import Protocol

import cloudpickle

from bayesmodels.comparisons.studies.subject_fit import Outcome, Plan, Task, fit_subject, source_file

GRACE_SECONDS = 2.0  # how long an interrupted study waits for the fits that its workers still hold

type Batch = list[Task]
type Results = dict[int, tuple[Outcome, float]]
"""The outcome and seconds of each task that ended, by its place in the batch."""
type Promise = Future[Results]


class Workers(Protocol):
    """Processes on this machine, or a cluster."""

    count: int

    def submit(self, batch: Batch) -> Promise: ...

    def trouble(self) -> str:
        """Why no more fits can be expected, or nothing."""

    def salvage(self, running: Mapping[Promise, Batch]) -> Mapping[Promise, Results]:
        """After an interrupt, the fits that have ended in batches that have not."""


def own_modules(plan: Plan) -> list[ModuleType]:
    """The user's own modules: those beside the model functions or under the working directory."""
    sources = filter(None, map(source_file, plan.functions.values()))
    folders = (os.getcwd(), *(os.path.dirname(os.path.abspath(source)) for source in sources))
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and name == module.__name__
        and name.partition(".")[0] not in ("bayesmodels", "__main__")
        and (file := vars(module).get("__file__") or "").endswith(".py")
        and file.startswith(folders)
        and not file.startswith(sysconfig.get_path("stdlib"))
        and "-packages" + os.sep not in file
    ]


def pack(plan: Plan, modules: list[ModuleType]) -> bytes:
    """Send the user's code itself: a worker may not have the file, or may have an older copy."""
    added = [module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(plan)
    except Exception as error:
        raise ValueError(f"The model functions cannot be sent to other processes ({error}). Use cores=1.") from error
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


_unpack = lru_cache(2)(cloudpickle.loads)


def fit_packed(packed: bytes, task: Task) -> tuple[Outcome, float]:
    """In a worker: a task's outcome, and its seconds."""
    try:
        plan = _unpack(packed)
    except Exception as error:  # loading runs the user's code
        return Outcome(error=f"a worker could not load the model functions: {error!r}"), 0.0
    started = time.perf_counter()
    return fit_subject(plan, task), time.perf_counter() - started
