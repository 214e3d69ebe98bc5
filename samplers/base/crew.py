"""Other processes that take a share of each large batch of points, once a run has proved long."""

import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import Any

from bayesmodels.samplers.base.arrays import Array

type Piece = Sequence[Array]
type Evaluator = Callable[[Any, Piece], list[Array]]
"""Applies a task to one piece of a batch."""

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
WORTH_STARTING = 3  # seconds of work that could have been shared. A process takes as long to import PyMC

_evaluators: list[Evaluator] = []


class Crew(ExitStack):
    """``build`` makes the evaluator in each process. Until they are ready, or if that fails, this one works alone."""

    def __init__(self, cores: int | None, build: Callable[[], Evaluator]):
        from joblib import cpu_count

        super().__init__()
        self.cores, self._build = cores or cpu_count(), build
        self._alone, self._ready = 0.0, list[Future[None]]()

    def map(self, here: Evaluator, task: Any, pieces: Sequence[Piece]) -> list[list[Array]]:
        """The pieces are the same whoever takes them, so the result does not depend on the cores."""
        hands = 1 + sum(future.done() and not future.exception() for future in self._ready)
        if hands == 1:
            before = time.perf_counter()
            results = [here(task, piece) for piece in pieces]
            self._alone += time.perf_counter() - before
            if self._alone > WORTH_STARTING and self.cores > 1 and not self._ready:
                self._start()
            return results
        ends = [-(-len(pieces) * i // hands) for i in range(hands + 1)]
        own, *others = (pieces[first:last] for first, last in pairwise(ends) if last > first)
        try:
            futures = [self._pool.submit(_work, task, share) for share in others]
            results = [here(task, piece) for piece in own]
            results += [found for future in futures for found in future.result()]
        except BrokenExecutor:
            self.cores, self._ready = 1, []
            return self.map(here, task, pieces)
        return results

    def _start(self) -> None:
        import cloudpickle
        from joblib.externals.loky import ProcessPoolExecutor

        others, self.cores = self.cores - 1, 1
        with suppress(TypeError, AttributeError, cloudpickle.pickle.PicklingError):
            packed = cloudpickle.dumps(self._build)
            self._pool = ProcessPoolExecutor(others, env=ONE_THREAD, initializer=_keep, initargs=(packed,))
            self.callback(self._pool.shutdown, kill_workers=True)
            self._ready = [self._pool.submit(_prepare) for _ in range(others)]
            self.cores += others


_packed = b""


def _keep(packed: bytes) -> None:
    """A terminal sends Ctrl-C to every process, and it is the first that should answer."""
    global _packed
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _packed = packed


def _prepare() -> None:
    import cloudpickle

    if not _evaluators:
        _evaluators.append(cloudpickle.loads(_packed)())


def _work(task: Any, pieces: Sequence[Piece]) -> list[list[Array]]:
    _prepare()
    return [_evaluators[0](task, piece) for piece in pieces]
