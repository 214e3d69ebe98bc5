"""Run a study's fits in this process, on all cores, or on a Dask cluster."""

from __future__ import annotations

import os
import signal
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, wait
from contextlib import AbstractContextManager, suppress
from itertools import chain, islice
from pathlib import Path
from queue import Empty, SimpleQueue
from types import ModuleType
from typing import Any

import cloudpickle

from bayesmodels.comparisons.studies.batches import GRACE_SECONDS, Batch, Promise, Results, Workers, fit_packed
from bayesmodels.comparisons.studies.subject_fit import Outcome, Task, Work, source_file
from bayesmodels.samplers.base.crew import ONE_THREAD

IDLE_SECONDS = 120  # workers stay this long, so that the next study does not wait for PyMC to load
BATCH_SECONDS = 0.25
QUICKEST_SECONDS = 0.01  # no fit is taken to be quicker, which bounds a batch's length
POLL_SECONDS = 1.0  # how often a study that is waiting asks whether it still has workers
QUEUED = 2  # batches sent ahead for each worker: enough to keep it busy, few enough to bound the memory

type Receiver = Callable[[Task, Outcome], None]

# Not loky's reusable executor: there is one of those to a process, and the user's joblib.Parallel fails on ours.
_pools: dict[Hashable, Any] = {}


def run(plan: Work, tasks: Iterator[Task], total: int, cores: int | None, scheduler: Any, keep: Receiver) -> None:
    """Give ``keep`` each task with its outcome as it ends. After an interrupt it may get one twice."""

    from joblib import cpu_count  # which a group analysis of a table need not wait for

    cores = min(cores or cpu_count(), total)
    if scheduler is None and cores == 1:
        for task in tasks:
            keep(task, plan.perform(task))
        return
    seconds = dict.fromkeys(plan.functions, BATCH_SECONDS)

    def batches() -> Iterator[Batch]:
        """Quick fits travel together, or sending them would cost a tenth as much as running them."""
        while batch := list(islice(tasks, int(BATCH_SECONDS / max(*seconds.values(), QUICKEST_SECONDS)) or 1)):
            yield batch

    def receive(batch: Batch, results: Results) -> None:
        for place, (outcome, taken) in results.items():
            if outcome.result:
                seconds[batch[place].model] = taken
            keep(batch[place], outcome)

    with _workers(plan, cores, scheduler) as workers:
        lost = _work_through(workers, batches(), QUEUED * workers.count, receive)
        # A worker that dies takes innocent tasks with it. Run alone, only the guilty one fails again.
        for task, cause in _work_through(workers, ([task] for task, _ in lost), 1, receive):
            keep(task, Outcome(error=cause))


def check_scheduler(scheduler: object) -> None:
    try:
        from distributed import Client
        from distributed.deploy import Cluster
    except ImportError as error:
        raise ImportError("Running on Dask needs `pip install bayesmodels[dask]`.") from error
    if not isinstance(scheduler, Client | Cluster | str):
        raise TypeError(f"scheduler must be a Dask client, cluster or address, not {scheduler!r}.")


def _workers(plan: Work, cores: int, scheduler: Any) -> AbstractContextManager[Workers]:
    modules = _own_modules(plan)
    if scheduler is None:
        return Processes(_pack(plan, modules), cores, modules)
    from bayesmodels.comparisons.studies.cluster import cluster  # which needs Dask

    return cluster(_pack(plan, modules), scheduler)


def _own_modules(plan: Work) -> list[ModuleType]:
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


def _pack(plan: Work, modules: list[ModuleType]) -> bytes:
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


def _work_through(
    workers: Workers, batches: Iterator[Batch], window: int, receive: Callable[[Batch, Results], None]
) -> list[tuple[Task, str]]:
    """Keep ``window`` batches running until none is left. Returns the tasks that did not end, and why."""
    running: dict[Promise, Batch] = {}
    ended: SimpleQueue[Promise] = SimpleQueue()
    lost: list[tuple[Task, str]] = []
    try:
        while not (trouble := workers.trouble()):
            for batch in islice(batches, window - len(running)):
                promise = workers.submit(batch)
                running[promise] = batch
                promise.add_done_callback(ended.put)
            if not running:
                return lost
            try:
                promise = ended.get(timeout=POLL_SECONDS)
            except Empty:
                continue
            results = _results(promise)
            receive(running[promise], results)  # before it is forgotten, in case of an interrupt
            batch = running.pop(promise)
            lost += [(task, _cause(promise)) for place, task in enumerate(batch) if place not in results]
    except KeyboardInterrupt:
        partial = workers.salvage(running)
        for promise, batch in running.items():
            receive(batch, _results(promise) or partial.get(promise, {}))
        raise
    return lost + [(task, trouble) for batch in chain(running.values(), batches) for task in batch]


def _results(promise: Promise) -> Results:
    return promise.result() if promise.done() and not promise.cancelled() and not promise.exception() else {}


def _cause(promise: Promise) -> str:
    error = "cancelled" if promise.cancelled() else promise.exception() or "it did not return from this fit"
    return f"its worker died or was lost: {' '.join(str(error).split())[:300]}"


class Processes:
    """Loky's workers do not run the user's script again, so it needs no ``if __name__`` guard."""

    def __init__(self, packed: bytes, count: int, modules: Iterable[ModuleType]):
        files = sorted(Path(str(module.__file__)) for module in modules)
        edits = tuple(file.stat().st_mtime_ns for file in files if file.exists())
        self.packed, self.count = packed, count
        self.setting = (count, os.getcwd(), tuple(sys.path), edits)

    def __enter__(self) -> Processes:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            _stop_pools()

    def submit(self, batch: Batch) -> Promise:
        from joblib.externals.loky import ProcessPoolExecutor

        if self.setting in _pools:
            with suppress(BrokenExecutor):
                return _pools[self.setting].submit(_fit_until_interrupted, self.packed, batch)
        _stop_pools()
        # A terminal sends Ctrl-C to every process. An idle worker would die of it, noisily, and break the pool.
        deaf = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
        _pools[self.setting] = ProcessPoolExecutor(self.count, timeout=IDLE_SECONDS, env=ONE_THREAD, **deaf)
        return _pools[self.setting].submit(_fit_until_interrupted, self.packed, batch)

    def trouble(self) -> str:
        return ""  # a pool that breaks is replaced

    def salvage(self, running: Mapping[Promise, Batch]) -> Mapping[Promise, Results]:
        """An interrupted worker returns its batch early, so the promises themselves hold the fits."""
        if self.setting in _pools and any(len(batch) > 1 for batch in running.values()):
            for process in list(_pools[self.setting]._processes):
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGINT)
            wait(running, GRACE_SECONDS)
        return {}


def _stop_pools() -> None:
    while _pools:
        _pools.popitem()[1].shutdown(kill_workers=True)


def _fit_until_interrupted(packed: bytes, batch: Batch) -> Results:
    def interrupt_once(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise KeyboardInterrupt

    results: Results = {}
    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGINT, interrupt_once)
        for place, task in enumerate(batch):
            results[place] = fit_packed(packed, task)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    return results
