"""The palette, and how every figure begins and ends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

type Panel = Axes
type Place = Axes | None
"""Where a user wants a plot: on these axes, or in a new figure."""
type Drawn = Axes | Figure | SubFigure

BLUE, ORANGE, RED, GREY, PALE = "#2b6ca3", "#e08a1e", "#c2415d", "#6b7480", "#9aa5b1"
# Those that are most often seen together are furthest apart.
METHOD_COLOURS = {
    "exact": GREY,
    "grid": "#20242a",
    "belief_propagation": "#4f6d7a",
    "nuts": BLUE,
    "smc": "#17a2b8",
    "gibbs": "#1b2f7a",
    "metropolis": "#7fb2e5",
    "rejection": "#8c6d31",
    "map": "#7f1d1d",
    "em": "#b5651d",
    "laplace": ORANGE,
    "variational_laplace": "#b8a600",
    "mean_field": RED,
    "full_rank": "#2e9c6a",
    "coordinate_ascent": "#e377c2",
    "expectation_propagation": "#7d5bb0",
}
DASHES = ("-", "--", "-.", ":")
NOTICE = "In doubt: see the result's warnings"


def line_style(method: str, place: int) -> dict[str, Any]:
    """A method's colour, with dashes by its place in the plot, which tell two fits by one method apart."""
    return {"color": METHOD_COLOURS.get(method, PALE), "linestyle": DASHES[place % len(DASHES)]}


def literal(label: object) -> str:
    """A user's label, short enough to fit and never read as mathematics."""
    text = ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return (text if len(text) <= 32 else f"{text[:18]}…{text[-13:]}").replace("$", r"\$")


def canvas(ax: Place, size: tuple[float, float]) -> Figure | SubFigure:
    """Room for several panels: a new figure, or the part of a figure that ``ax`` took up."""
    if ax is None:
        from matplotlib import pyplot

        return pyplot.figure(figsize=size, layout="constrained")
    figure, cell = panel(ax).figure, ax.get_subplotspec()
    if cell is None:
        raise ValueError("This plot has several panels, so ax must be a subplot, as from plt.subplots.")
    ax.remove()
    return figure.add_subfigure(cell)


def panel(ax: Place, size: tuple[float, float] = (6.5, 4)) -> Axes:
    """The axes that were given, or those of a new figure."""
    from matplotlib.axes import Axes

    if not isinstance(ax, Axes | None):
        raise TypeError(f"ax must be one of Matplotlib's axes, not a {type(ax).__name__}.")
    return ax or canvas(None, size).add_subplot()


def tidy(ax: Axes, **settings: object) -> Axes:
    """Apply the settings, and take away the top and right of the frame."""
    ax.set(**settings)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def finished(drawn: Drawn, warnings: Sequence[str]) -> Figure:
    """The whole figure. It travels without its result's warnings, so a corner says if there are any."""
    figure = cast("Figure", drawn.get_figure(root=True))
    if warnings and not any(text.get_text() == NOTICE for text in figure.texts):
        figure.text(0.005, 0.005, NOTICE, color=RED, fontsize=8, ha="left", va="bottom")
    return figure
