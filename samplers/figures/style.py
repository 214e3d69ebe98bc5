"""The palette, and what all figures share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOTICE = "In doubt: see the result's warnings"


def with_doubts(figure: Figure, doubts: Sequence[str]) -> Figure:
    """The figure, marked in a corner if there are doubts."""
    if doubts and not any(text.get_text() == NOTICE for text in figure.texts):
        figure.text(0.005, 0.005, NOTICE, color="#c2415d", fontsize=8, ha="left", va="bottom")
    return figure


BLUE, ORANGE, GREY = "#2b6ca3", "#e08a1e", "#6b7480"
COLOURS = (BLUE, ORANGE, "#2e9c6a", "#c2415d", "#7d5bb0", "#20242a")


def literal(label: Any) -> str:
    """A user's label, short enough to fit and never read as mathematics."""
    text = str(label)
    return (text if len(text) <= 32 else f"{text[:18]}…{text[-13:]}").replace("$", r"\$")
