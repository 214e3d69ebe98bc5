"""How much work an evidence may take, and a progress bar for when it takes long."""

import time
from collections.abc import Callable
from contextlib import ExitStack

from bayesmodels.samplers.base.progress import progress

SECONDS_PER_OPERATION = 0.45e-9
QUIET_SECONDS = 2


class Budget(ExitStack):
    """Work in nominal seconds. They are counted from operations, not the clock, so that a seed fixes the result."""

    def __init__(self, seconds: float, progressbar: bool = False):
        super().__init__()
        self.seconds, self.spent, self.activity = seconds, 0.0, ""
        self._show_at = time.monotonic() + QUIET_SECONDS if progressbar else float("inf")
        self._advance: Callable[..., None] | None = None

    @classmethod
    def for_model(cls, size: int, seconds: float | None, progressbar: bool) -> "Budget":
        return cls(max(30, size / 10) if seconds is None else seconds, progressbar)

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def charge(self, operations: float) -> None:
        seconds = operations * SECONDS_PER_OPERATION
        self.spent += seconds
        if self._advance is not None:
            self._advance(seconds, self.activity)
        elif time.monotonic() > self._show_at:
            self._advance = self.enter_context(progress(self.activity, max(self.left, self.seconds / 2)))
