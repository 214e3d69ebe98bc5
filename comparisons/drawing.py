"""What all figures share."""

from typing import Any

BLUE, ORANGE, GREY = "#2b6ca3", "#e08a1e", "#6b7480"
COLOURS = (BLUE, ORANGE, "#2e9c6a", "#c2415d", "#7d5bb0", "#20242a")


def literal(label: Any) -> str:
    """A user's label, short enough to fit and never read as mathematics."""
    text = str(label)
    return (text if len(text) <= 32 else f"{text[:18]}…{text[-13:]}").replace("$", r"\$")
