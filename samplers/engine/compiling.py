"""Numba keeps machine code on disk. A cache that is damaged, full or read-only should cost time, and nothing else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pickle import UnpicklingError
from typing import Any


@contextmanager
def forgiving_cache() -> Iterator[None]:
    """Functions given to Numba in this block are compiled afresh whenever their cache fails. Others are left alone."""
    from numba.core import caching, ccallback, dispatcher  # most models never wait for this import

    class ForgivingCache(caching.FunctionCache):
        def load_overload(self, *arguments: Any) -> Any:
            try:
                return super().load_overload(*arguments)
            except Exception:  # unpickling a damaged file can raise anything
                with suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, *arguments: Any) -> None:
            with suppress(OSError, EOFError, UnpicklingError):  # it reads the index too
                super().save_overload(*arguments)

    def cache_for(function: Callable[..., Any]) -> Any:
        try:
            return ForgivingCache(function)
        except RuntimeError:  # no folder can be written to
            return caching.NullCache()

    before = dispatcher.FunctionCache, ccallback.FunctionCache
    dispatcher.FunctionCache = ccallback.FunctionCache = cache_for
    try:
        yield
    finally:
        dispatcher.FunctionCache, ccallback.FunctionCache = before
