"""What travels between a study and its workers: the plan once, then batches of tasks and their outcomes."""

import time
from collections.abc import Mapping
from concurrent.futures import Future
from functools import lru_cache
from typing import Protocol

import cloudpickle

from bayesmodels.comparisons.studies.subject_fit import Outcome, Task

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


_unpack = lru_cache(2)(cloudpickle.loads)


def fit_packed(packed: bytes, task: Task) -> tuple[Outcome, float]:
    """In a worker: a task's outcome, and its seconds."""
    try:
        plan = _unpack(packed)
    except Exception as error:  # loading runs the user's code
        return Outcome(error=f"a worker could not load the model functions: {error!r}"), 0.0
    started = time.perf_counter()
    return plan.perform(task), time.perf_counter() - started
