"""The two ways in which a result is withheld or doubted."""

import inspect
import warnings
from collections.abc import Iterable


class ModelError(ValueError):
    """The model has no evidence, or a method cannot serve it. The message names the cause and the cure."""


class TrustWarning(UserWarning):
    """A result that should not be taken at face value. The same text stays in its ``warnings``."""


def warn(doubts: Iterable[str]) -> None:
    """Raise each doubt as a warning, at the user's line that led to it."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("bayesmodels."):
        frame, level = frame.f_back, level + 1
    for doubt in doubts:
        warnings.warn(doubt, TrustWarning, stacklevel=level)
