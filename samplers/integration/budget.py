"""How much work an evidence may take, and a progress bar for when it takes long."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import pymc as pm

from bayesmodels.samplers.base.crew import Crew, Evaluator
from bayesmodels.samplers.base.meter import Meter, refusing_overruns
from bayesmodels.samplers.base.progress import progress
from bayesmodels.samplers.density import Density

SECONDS_PER_OPERATION = 0.45e-9
QUIET_SECONDS = 2
MIN_TIMED = 2  # seconds that any budget is allowed for a first estimate. Preparing a model can take that long
WIND_UP, STOP = 1.4, 1.9  # times the budget, on the clock: when no more work is begun, and when a run is broken off
TRUSTED = 0.02  # of the limit on the clock: the weight of the count beside the pace that a run has shown
CHECKING_CALLS = 150  # of a limit on calls, which are kept for the checks before and after the estimate
TOLERANCE = 0.002  # nats
CHEAP_SECONDS = 0.15  # up to which a study's fit goes on to its finer tolerance


@dataclass(frozen=True)
class Aim:
    """The error to reach: ``tolerance`` where that is cheap, and otherwise ``enough``."""

    tolerance: float
    enough: float = 0.0
    quick: bool = False
    """For the many small fits of a study, which search less widely."""

    @property
    def effort(self) -> float:
        """How much of the usual searching and sampling to begin with."""
        return 0.0 if self.quick else min(1.0, TOLERANCE / self.tolerance)

    def likely(self, mcse: float, spent: float) -> float:
        """The error at which a run will stop, if ``spent`` seconds have brought it to ``mcse``."""
        return max(self.tolerance, self.enough * (spent * mcse / self.tolerance > CHEAP_SECONDS))

    def is_met(self, mcse: float, spent: float) -> bool:
        return mcse <= self.likely(mcse, spent)


def default_seconds(size: int) -> float:
    return max(30, size / 10)


def longest_run(seconds: float | None, calls: int | None, size: int = 0) -> float:
    """The limit on the clock. A limit on calls alone leaves the clock out of it."""
    return np.inf if calls and not seconds else STOP * max(seconds or default_seconds(size), MIN_TIMED)


@contextmanager
def limited(density: Density, seconds: float | None, calls: int | None, cores: int | None = 1) -> Iterator[None]:
    """Refuse a run that passes the user's limits.

    The user's own Python may keep state, so it runs in other processes only if they give ``cores``.
    """
    meter = density.meter
    if np.isinf(meter.max_seconds):  # and so the clock was not started for this run
        meter.started = Meter().started
    meter.max_seconds = longest_run(seconds, calls, density.size)
    meter.max_calls = calls or np.inf
    meter.crew = Crew(cores or (1 if density.runs_users_python else None), partial(_evaluator, density.model))
    try:
        with refusing_overruns(), meter.crew:
            yield
    finally:
        meter.max_seconds = meter.max_calls = np.inf
        meter.crew = None


def _evaluator(model: pm.Model) -> Evaluator:
    return Density(model).evaluate


class Budget(ExitStack):
    """Work in nominal seconds. They are counted from operations, so that a seed fixes the result.

    The ``meter``'s clock overrules that count only where it has proved far too low.
    """

    def __init__(self, seconds: float, progressbar: bool = False, meter: Meter | None = None):
        super().__init__()
        self.seconds, self.spent, self.activity = seconds, 0.0, ""
        self.meter = meter or Meter()
        self._preparing = self.meter.seconds
        self._show_at = time.monotonic() + QUIET_SECONDS if progressbar else float("inf")
        self._advance: Callable[..., None] | None = None

    @property
    def seconds_per_call(self) -> float:
        """The price at which a limit on calls would just use up the budget."""
        return self.seconds / max(self.meter.max_calls - CHECKING_CALLS, 1)

    @property
    def left(self) -> float:
        left, elapsed = self.seconds - self.spent, self.meter.seconds
        if elapsed < self.meter.max_seconds / 4:
            return left
        # Preparing the model took time from the run, but says nothing of its pace. Nor do its first moments.
        trusted = TRUSTED * self.meter.max_seconds
        pace = (self.spent + trusted) / (elapsed - self._preparing + trusted)
        return min(left, (self.meter.max_seconds * WIND_UP / STOP - elapsed) * pace)

    def spare(self, share: float) -> Callable[[], float]:
        """A function that gives what remains, at any later time, of this share of what is left now."""
        reserve = self.left - share * max(self.left, MIN_TIMED - self.spent)
        return lambda: self.left - reserve

    def charge(self, operations: float, calls: float = 0) -> None:
        """Under a limit on calls, nothing else has a price."""
        is_limited = np.isfinite(self.meter.max_calls)
        seconds = calls * self.seconds_per_call if is_limited else operations * SECONDS_PER_OPERATION
        self.spent += seconds
        self.meter.admit(0)
        if self._advance is not None:
            self._advance(seconds, self.activity)
        elif time.monotonic() > self._show_at:
            self._advance = self.enter_context(progress(self.activity, max(self.left, self.seconds / 2)))
