"""How much work an evidence may take, and a progress bar for when it takes long."""

import time
from types import TracebackType

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

SECONDS_PER_OPERATION = 0.45e-9
QUIET_SECONDS = 2


class Budget:
    """Work in nominal seconds. They are counted from operations, not the clock, so that a seed fixes the result."""

    def __init__(self, seconds: float, progressbar: bool = False):
        self.seconds, self.spent, self.activity = seconds, 0.0, ""
        self._show_at = time.monotonic() + QUIET_SECONDS if progressbar else float("inf")
        self._bar: Progress | None = None

    @classmethod
    def for_model(cls, size: int, seconds: float | None, progressbar: bool) -> "Budget":
        if seconds is not None and not 0 < seconds < float("inf"):
            raise ValueError(f"budget must be a positive number of seconds, not {seconds!r}.")
        return cls(max(30, size / 10) if seconds is None else seconds, progressbar)

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    def charge(self, operations: float) -> None:
        self.spent += operations * SECONDS_PER_OPERATION
        if self._bar is None and time.monotonic() > self._show_at:
            columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
            console = Console(stderr=True)
            is_watched = console.is_terminal or console.is_jupyter
            self._bar = Progress(*columns, console=console, transient=True, disable=not is_watched)
            self._bar.add_task("", total=self.seconds)
            self._bar.start()
        if self._bar is not None:
            done = min(self.spent, 0.99 * self.seconds)
            self._bar.update(self._bar.task_ids[0], description=self.activity, completed=done)

    def __enter__(self) -> "Budget":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._bar is not None and not self._bar.disable:
            self._bar.stop()
