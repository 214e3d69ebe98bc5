"""A figure travels without its result's warnings, so it says that there are some."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOTICE = "In doubt: see the result's warnings"


def with_doubts(figure: Figure, doubts: Sequence[str]) -> Figure:
    """The figure, marked in a corner if there are doubts."""
    if doubts and not any(text.get_text() == NOTICE for text in figure.texts):
        figure.text(0.005, 0.005, NOTICE, color="#c2415d", fontsize=8, ha="left", va="bottom")
    return figure
