"""The figure of a population: its subjects, its effects and its frequencies."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from bayesmodels.comparisons.figures.groups import frequencies
from bayesmodels.samplers.figures.style import BLUE, GREY, PALE, Drawn, Panel, Place, canvas, literal, tidy

COLUMNS, MAX_PANELS = 4, 24
FOLLOWS = 0.5  # the probability from which a subject is drawn under a model


def plot_population(
    ax: Place, table: pd.DataFrame, own_scale: pd.DataFrame, estimates: pd.DataFrame, shares: pd.DataFrame | None
) -> Drawn:
    """A panel for any frequencies, for each covariate's effects, and for each parameter."""
    has_rivals = shares is not None and shares.index.name == "model"
    panels: list[Callable[[Panel], object]] = [] if shares is None else [partial(frequencies, table=shares)]
    if "log_bayes_factor" in table:
        for (model, term), rows in table.dropna().groupby(level=["model", "term"], sort=False):
            title = f"{literal(model)}:\n" * has_rivals + f"effect of {literal(term)}"
            panels.append(partial(_effects, rows=rows, title=title))
    medians: dict[tuple, list[float]] = {}
    for (model, term, name), mean in zip(own_scale.index, own_scale["mean"], strict=True):
        medians.setdefault((model, name), []).extend([mean] * term.startswith("median"))
    followers = estimates[estimates["probability"] > FOLLOWS]
    for (model, name), rows in followers.groupby(["model", "parameter"], sort=False):
        title = f"{literal(model)}:\n" * has_rivals + literal(name)
        panels.append(partial(_subjects, rows=rows, medians=medians.get((model, name), []), title=title))
    count = max(min(len(panels), MAX_PANELS), 1)
    columns = min(count, COLUMNS)
    lines = -(-count // columns)
    figure = canvas(ax, (3.4 * columns, 2.8 * lines))
    for place, draw in enumerate(panels[:count] or [lambda axes: tidy(axes, title="The model has no parameters")]):
        draw(figure.add_subplot(lines, columns, place + 1))
    if len(panels) > count:
        figure.supxlabel(f"The first {count} panels of {len(panels)}", fontsize=10)
    return figure


def _subjects(ax: Panel, rows: pd.DataFrame, medians: list[float], title: str) -> None:
    rows, x = rows.sort_values("mean"), np.arange(1, len(rows) + 1)
    ax.vlines(x, rows["lower"], rows["upper"], colors=PALE, linewidth=min(120 / len(x), 1.5))
    ax.scatter(x, rows["mean"], s=min(600 / len(x), 14), color=BLUE, zorder=3)
    for median in medians:
        ax.axhline(median, color="black", linewidth=0.8, linestyle="--")
    ax.locator_params(axis="x", integer=True)
    xlabel = "subjects in order" + " (dashed: median)" * bool(len(medians))
    tidy(ax, title=title, xlabel=xlabel, ylabel="mean and 95% interval")


def _effects(ax: Panel, rows: pd.DataFrame, title: str) -> None:
    y, names = np.arange(len(rows)), rows.index.get_level_values("parameter")
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.hlines(y, rows["lower"], rows["upper"], colors=BLUE, linewidth=2)
    ax.scatter(rows["mean"], y, color=BLUE, zorder=3)
    labels = [f"{literal(name)}\nlog BF {x:.1f}" for name, x in zip(names, rows["log_bayes_factor"], strict=True)]
    ax.set_yticks(y, labels, fontsize=8)
    tidy(ax, title=title, xlabel="per unit, unconstrained", ylim=(len(y) - 0.5, -0.5))
