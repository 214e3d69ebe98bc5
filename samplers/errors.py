"""The two ways in which a result is withheld or doubted."""

import warnings
from collections.abc import Iterable


class ModelError(ValueError):
    """The model has no evidence, or a method cannot serve it. The message names the cause and the cure."""


class TrustWarning(UserWarning):
    """A result that should not be taken at face value. The same text stays in its ``warnings``."""


def warn(doubts: Iterable[str]) -> None:
    """Raise each doubt as a warning, at the line that called the public function."""
    for doubt in doubts:
        warnings.warn(doubt, TrustWarning, stacklevel=3)
