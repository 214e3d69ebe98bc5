"""The ways in which a result is withheld or doubted."""

import inspect
import warnings
from collections.abc import Iterable


class ModelError(ValueError):
    """The model has no evidence, or a method cannot serve it. The message names the cause and the cure."""


class AmbiguousSum(ValueError):
    """PyTensor has no one answer for ``True + True``."""

    CAUSE = (
        "It adds Booleans that are both true, which PyTensor makes 1 or 2 as its rewrites fall out. "
        "Write a.astype(int) + b for a count, or a | b."
    )


class TrustWarning(UserWarning):
    """A result that should not be taken at face value. The same text stays in its ``warnings``."""


def cannot_evaluate(error: Exception) -> ModelError:
    # PyTensor adds the graph, and advice on debugging it.
    cause = str(error).partition("\nApply node")[0].partition("HINT:")[0]
    return ModelError(f"The model cannot be evaluated for all that its prior allows: {' '.join(cause.split())}")


def warn(doubts: Iterable[str]) -> None:
    """Raise each doubt as a warning, at the user's line that led to it."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("bayesmodels."):
        frame, level = frame.f_back, level + 1
    for doubt in doubts:
        warnings.warn(doubt, TrustWarning, stacklevel=level)
