"""A study's fits on a Dask cluster.

When a worker dies, Dask runs its tasks again elsewhere, until four workers have died of one. So each fit leaves
its mark on the scheduler before it starts, and a batch that is run again skips the fit that it was in.
"""

import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from distributed import Client, Worker, WorkerPlugin, get_client, get_worker

from bayesmodels.comparisons.studies.batches import GRACE_SECONDS, Batch, Promise, Results, fit_packed

PATIENCE_SECONDS = 30.0  # without a worker. A nanny restarts one in a few
CHECK_SECONDS = 1.0
MIN_THREADS = 4  # that a cluster is taken to have, as it may still be growing


class StudyPlugin(WorkerPlugin):
    """A study's plan, which the scheduler hands once to each worker, including those that join later."""

    def __init__(self, packed: bytes):
        self.packed = packed
        self.unsent: dict[int, Results] = {}


class Cluster:
    """One study's use of a client."""

    def __init__(self, client: Client):
        self.client, self.executor = client, client.get_executor(pure=False)
        self.name = f"bayesmodels-{uuid.uuid4().hex}"
        self.count = 2 * max(sum(client.nthreads().values()), MIN_THREADS)
        self._numbers: dict[int, int] = {}  # of batches, by their promise's id: holding it would hold its fits
        self._submitted = 0
        self._checked = self._last_present = self._last_running = time.monotonic()
        self._trouble = ""

    def submit(self, batch: Batch) -> Promise:
        self._submitted += 1
        promise = self.executor.submit(_fit_batch, self.name, self._submitted, batch)
        self._numbers[id(promise)] = self._submitted
        return promise

    def trouble(self) -> str:
        if self.client.status != "running":
            self._trouble = "the connection to the Dask scheduler was lost. Start it, and run the study again"
        if not self._trouble and time.monotonic() > self._checked + CHECK_SECONDS:
            self._check_workers()
        return self._trouble

    def _check_workers(self) -> None:
        workers = self.client.scheduler_info(n_workers=-1).get("workers", {}).values()
        now = self._checked = time.monotonic()
        if workers:
            self._last_present = now
        if any(worker["status"] == "running" for worker in workers):
            self._last_running = now
        if now - self._last_present > PATIENCE_SECONDS:
            self._trouble = (
                f"the Dask cluster has had no worker for {PATIENCE_SECONDS:g} s. Start some, wait for them with "
                "client.wait_for_workers(1), and run the study again"
            )
        elif workers and now - self._last_running > PATIENCE_SECONDS:
            self._last_running = float("inf")  # said once; a worker resumes when its memory is freed
            warnings.warn("The study is waiting: Dask has paused every worker. Give them more memory.", stacklevel=2)

    def salvage(self, running: Mapping[Promise, Batch]) -> Mapping[Promise, Results]:
        unsent: dict[int, Results] = {}

        def collect() -> None:
            for batches in self.client.run(_unsent, self.name, on_error="ignore").values():
                unsent.update(batches)

        _briefly(collect)
        return {promise: unsent.get(self._numbers[id(promise)], {}) for promise in running}

    def leave(self) -> None:
        """Cancel what is left. A batch that is running stops after its present fit."""
        if self.client.status == "running":
            self.executor.shutdown(wait=False)
            self.client.set_metadata([self.name], {})
            self.client.unregister_worker_plugin(self.name)


@contextmanager
def cluster(packed: bytes, scheduler: Any) -> Iterator[Cluster]:
    """Use a client, or a cluster or an address, for one study."""
    with ExitStack() as stack:
        client = scheduler
        if not isinstance(scheduler, Client):
            client = stack.enter_context(Client(scheduler, set_as_default=False))
        workers = Cluster(client)
        client.register_plugin(StudyPlugin(packed), name=workers.name)
        stack.callback(_briefly, workers.leave)
        yield workers


def _briefly(request: Callable[[], None]) -> None:
    """Do not wait long for an answer, which a worker that is busy in compiled code cannot give."""

    def ask() -> None:
        with suppress(OSError):  # from a worker or scheduler that has gone
            request()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(GRACE_SECONDS)


def _fit_batch(name: str, number: int, batch: Batch) -> Results:
    plugins, client, key = get_worker().plugins, get_client(), [name, str(number)]
    plugin, suspects = cast(StudyPlugin, plugins[name]), list(client.get_metadata(key, []))
    results = plugin.unsent[number] = {}
    for place, task in enumerate(batch):
        if place not in suspects and name in plugins:
            client.set_metadata(key, [*suspects, place])
            results[place] = fit_packed(plugin.packed, task)
    client.set_metadata(key, suspects)
    return plugin.unsent.pop(number)


def _unsent(name: str, dask_worker: Worker) -> dict[int, Results]:
    plugin = cast(StudyPlugin, dask_worker.plugins[name])
    return {number: dict(results) for number, results in list(plugin.unsent.items())}
