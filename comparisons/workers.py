"""Run a study's fits in this process, on all cores, or on a Dask cluster."""

from __future__ import annotations

import os
import sys
import sysconfig
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any

import cloudpickle

from bayesmodels.comparisons.subject_fit import Outcome, Plan, Task, fit_subject

IDLE_SECONDS = 120  # workers stay this long, so that the next study does not wait for PyMC to load
BATCH_SECONDS = 0.25
QUEUED = 2  # batches sent ahead for each worker: enough to keep it busy, few enough to bound the memory
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

type Promise = Future[list[tuple[Outcome, float]]]  # each task's outcome and seconds
type Submit = Callable[[list[Task]], Promise]
type Outcomes = Generator[tuple[Task, Outcome]]

_pools: dict[Any, Any] = {}


def run(plan: Plan, tasks: Iterator[Task], total: int, cores: int | None, scheduler: Any) -> Outcomes:
    """Each task with its outcome, in the order in which they end."""
    from joblib import cpu_count

    cores = min(cores or cpu_count(), total)
    if scheduler is None and cores == 1:
        yield from ((task, fit_subject(plan, task)) for task in tasks)
        return
    modules = _own_modules(plan)
    packed = _pack(plan, modules)
    workers = _processes(packed, cores, modules) if scheduler is None else _cluster(packed, scheduler)
    latest = dict.fromkeys(plan.functions, BATCH_SECONDS)

    def batches() -> Iterator[list[Task]]:
        """Quick fits travel together, or sending them would cost a tenth as much as running them."""
        while batch := list(islice(tasks, int(BATCH_SECONDS / max(*latest.values(), 0.01)) or 1)):
            yield batch

    with workers as (submit, count):
        lost = []
        for batch, future in _as_completed(submit, batches(), QUEUED * count):
            if future.cancelled() or future.exception():
                lost += batch
                continue
            for task, (outcome, seconds) in zip(batch, future.result(), strict=True):
                latest[task.model] = seconds if outcome.fit else latest[task.model]
                yield task, outcome
        # A worker that dies takes innocent tasks with it. Run alone, only the guilty one fails again.
        for (task,), future in _as_completed(submit, ([task] for task in lost), 1):
            cause = "cancelled" if future.cancelled() else future.exception()
            error = f"its worker died or was lost: {' '.join(str(cause).split())[:300]}"
            yield task, Outcome(error=error) if cause else future.result()[0][0]


def _as_completed(submit: Submit, batches: Iterator[list[Task]], window: int) -> Iterator[tuple[list[Task], Promise]]:
    running: dict[Promise, list[Task]] = {}
    ended: SimpleQueue[Promise] = SimpleQueue()
    while True:
        for batch in islice(batches, window - len(running)):
            future = submit(batch)
            running[future] = batch
            future.add_done_callback(ended.put)
        if not running:
            return
        future = ended.get()
        yield running.pop(future), future


@contextmanager
def _processes(packed: bytes, cores: int, modules: Iterable[ModuleType]) -> Iterator[tuple[Submit, int]]:
    # Loky's workers do not run the user's script again, so it needs no `if __name__` guard.
    from joblib.externals.loky import ProcessPoolExecutor

    files = sorted(Path(str(module.__file__)) for module in modules)
    edits = tuple(file.stat().st_mtime_ns for file in files if file.exists())
    setting = (cores, os.getcwd(), tuple(sys.path), edits)

    def stop() -> None:
        while _pools:
            _pools.popitem()[1].shutdown(kill_workers=True)

    def submit(batch: list[Task]) -> Promise:
        if setting in _pools:
            try:
                return _pools[setting].submit(_fit_packed, packed, batch)
            except BrokenExecutor:
                pass
        stop()
        _pools[setting] = ProcessPoolExecutor(cores, timeout=IDLE_SECONDS, env=ONE_THREAD)
        return _pools[setting].submit(_fit_packed, packed, batch)

    try:
        yield submit, cores
    except BaseException:
        stop()
        raise


@contextmanager
def _cluster(packed: bytes, scheduler: Any) -> Iterator[tuple[Submit, int]]:
    try:
        from distributed import Client
    except ImportError as error:
        raise ImportError("Running on Dask needs `pip install bayesmodels[dask]`.") from error
    with ExitStack() as stack:
        client = scheduler
        if not isinstance(scheduler, Client):
            client = stack.enter_context(Client(scheduler, set_as_default=False))
        executor = client.get_executor(pure=False)
        stack.callback(executor.shutdown, wait=False)  # which cancels whatever is left

        def submit(batch: list[Task]) -> Promise:
            return executor.submit(_fit_packed, packed, batch)

        yield submit, 2 * max(sum(client.nthreads().values()), 4)  # the cluster may still be growing


def _own_modules(plan: Plan) -> list[ModuleType]:
    """The user's own modules: those beside the model functions or under the working directory."""
    functions = [getattr(function, "func", function) for function in plan.functions.values()]
    sources = [function.__code__.co_filename for function in functions if hasattr(function, "__code__")]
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


def _pack(plan: Plan, modules: list[ModuleType]) -> bytes:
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


def _fit_packed(packed: bytes, batch: list[Task]) -> list[tuple[Outcome, float]]:
    try:
        plan = _unpack(packed)
    except Exception as error:
        return [(Outcome(error=f"a worker could not load the model functions: {error!r}"), 0.0)] * len(batch)
    results = []
    for task in batch:
        started = time.perf_counter()
        results.append((fit_subject(plan, task), time.perf_counter() - started))
    return results
