"""Settings of the whole process that hold while we work, and are then put back."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import pytensor
from threadpoolctl import ThreadpoolController

YOUNG_OBJECTS = 100_000  # more than a model's graph holds


def one_thread() -> AbstractContextManager[Any]:
    """Our matrices are too small to repay BLAS's threads, and a result must not depend on their number."""
    return _thread_pools().limit(limits=1, user_api="blas")


@contextmanager
def short_lived_graphs() -> Iterator[None]:
    """Spare graphs that are built and soon dropped a traceback on each variable, and visits by the garbage collector.

    The two take a tenth of a study's time.
    """
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and YOUNG_OBJECTS, *thresholds[1:])
    try:
        with pytensor.config.change_flags(traceback__limit=0):
            yield
    finally:
        gc.set_threshold(*thresholds)


_thread_pools = cache(ThreadpoolController)
