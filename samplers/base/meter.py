"""Count a model's evaluations, and stop a run that would pass its limit on time or on calls."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.base.crew import Crew
from bayesmodels.samplers.base.errors import ModelError

CHECK_EVERY = 0.05  # seconds of the user's Python between two looks at the clock


class OutOfBudget(BaseException):
    """A limit was reached. Like an interrupt, it passes through code that forgives a model's errors."""


@contextmanager
def refusing_overruns() -> Iterator[None]:
    try:
        yield
    except OutOfBudget as limit:
        raise ModelError(str(limit)) from None


@dataclass
class Meter:
    """The limits are on CPU seconds since it was made, and on points at which the likelihood is evaluated."""

    max_seconds: float = np.inf
    max_calls: float = np.inf
    calls: int = 0
    python_seconds: float = 0.0
    """What those calls took, where they ran the user's Python."""
    crew: Crew | None = None
    started: float = field(default_factory=lambda: time.thread_time())

    @property
    def seconds(self) -> float:
        return time.thread_time() - self.started

    @property
    def spare_calls(self) -> float:
        """How many calls one last check may make: few beside those made so far, and well within the limits."""
        by_time = (self.max_seconds - self.seconds) * self.calls / max(self.python_seconds, 1e-9)
        made = np.inf if np.isinf([self.max_seconds, self.max_calls]).all() else self.calls
        return min(made, by_time, self.max_calls - self.calls) / 8

    def admit(self, count: int) -> None:
        """Count some calls before they are made."""
        if self.calls + count > self.max_calls:
            raise OutOfBudget(f"{self.max_calls:,} calls of the likelihood gave no estimate. Raise max_calls=.")
        if self.seconds + count * self.python_seconds / max(self.calls, 1) > self.max_seconds:
            raise OutOfBudget(f"{self.seconds:.0f} CPU seconds gave no estimate. Give a larger budget=.")
        self.calls += count

    @contextmanager
    def calling_python(self, count: int) -> Iterator[None]:
        """Its time is that of the wall clock, as it may wait for another program."""
        self.admit(count)
        started, idle = self.started, time.perf_counter() - time.thread_time()
        yield
        self.started = started - (time.perf_counter() - time.thread_time() - idle)

    def in_python(self, evaluate: Callable[[slice], list[Array]], count: int) -> list[Array]:
        """Evaluate ``count`` rows, a few at a time, since the user's Python may take any time over each."""
        parts, done = list[list[Array]](), 0
        while done < count or not parts:
            affordable = CHECK_EVERY * self.calls / self.python_seconds if self.python_seconds else 1
            rows = slice(done, done := min(done + max(int(affordable), self.crew.cores if self.crew else 1), count))
            before = self.seconds
            with self.calling_python(rows.stop - rows.start):
                parts.append(evaluate(rows))
            self.python_seconds += self.seconds - before
        return joined(parts)


def joined(parts: list[list[Array]]) -> list[Array]:
    return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]
