"""Plots of reduced models and group effects."""

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from bayesmodels.samplers.figures.style import literal

STRONG, WEAK = "#0b5c9c", "#9aa5b1"
CONVINCING = 0.95
MAX_ROWS, MAX_PANELS, MAX_MODELS = 60, 12, 30


def plain(label: object) -> str:
    return literal(", ".join(map(str, label)) if isinstance(label, tuple) else label)


def plot_effects(table: pd.DataFrame) -> Figure:
    """Means and 95% intervals, each with its probability. A PEB's covariates get a panel each."""
    by_covariate = table.index.nlevels > 1
    panels = (
        [(name, rows.droplevel(0)) for name, rows in table.groupby(level=0, sort=False)]
        if by_covariate
        else [("", table)]
    )
    labels = pd.Index(list(dict.fromkeys(label for _, rows in panels for label in rows.index)))
    cut = len(labels) > MAX_ROWS or len(panels) > MAX_PANELS
    strongest = table["probability"].groupby(level=-1).max().reindex(labels).fillna(1).nlargest(MAX_ROWS)
    labels, panels = labels[labels.isin(strongest.index)], panels[:MAX_PANELS]
    size = (0.08 * max(map(len, labels)) + 2.3 * max(len(panels), 2), 1.3 + 0.28 * len(labels))
    figure, axes = plt.subplots(1, len(panels), figsize=size, sharey=True, squeeze=False, layout="constrained")
    for ax, (name, rows) in zip(axes[0], panels, strict=True):
        rows, y = rows.reindex(labels), np.arange(len(labels))
        colours = np.where(rows["probability"] < CONVINCING, WEAK, STRONG)
        ax.axvline(0, color="black", linewidth=0.6)
        ax.hlines(y, rows["lower"], rows["upper"], colors=colours, linewidth=2)
        ax.scatter(rows["mean"], y, c=colours, zorder=3)
        for row, probability in zip(y, rows["probability"], strict=True):
            text = "" if np.isnan(probability) else f"{probability:.2f}"
            ax.text(
                1.02,
                row,
                text,
                transform=ax.get_yaxis_transform(),
                va="center",
                fontsize=8,
                color=colours[row],
            )
        ax.set(title=plain(name), yticks=y, yticklabels=list(map(plain, labels)), ylim=(len(y) - 0.5, -0.5))
        ax.locator_params(axis="x", nbins=3)
        ax.spines[["top", "right"]].set_visible(False)
    figure.set_layout_engine("constrained", wspace=0.08)
    shown = " (shown in part)" if cut else ""
    figure.supxlabel(f"mean and 95% interval, with the probability of being present{shown}", fontsize=10)
    return figure


def plot_model_space(switches: pd.DataFrame, probability: pd.Series) -> Figure:
    """The most probable models: which parameters each has, and its probability."""
    top = probability.nlargest(MAX_MODELS)
    on = switches.loc[top.index]
    on = on[on.mean().nlargest(MAX_ROWS).index] if on.shape[1] > MAX_ROWS else on
    longest, y = max(map(len, on.columns)), np.arange(len(top))
    width = max(0.22 * on.shape[1], 1.5)
    figure, (grid, bars) = plt.subplots(
        1, 2, figsize=(width + 4.5, 1.4 + 0.22 * len(top) + 0.065 * longest),
        width_ratios=[width, 2.5], sharey=True, layout="constrained",
    )  # fmt: skip
    grid.pcolormesh(np.arange(on.shape[1]), y, on, cmap="Blues", vmin=0, vmax=1.2, edgecolors="white", linewidth=1)
    grid.set_xticks(range(on.shape[1]), list(map(plain, on.columns)), rotation=90, fontsize=8)
    grid.set_yticks(y, list(map(plain, top.index)), fontsize=8)
    grid.set(title="dark: present", ylabel=plain(tuple(top.index.names)), ylim=(len(y) - 0.5, -0.5))
    bars.barh(y, top, color=STRONG)
    bars.set_title(f"probability (best {len(top)} of {len(probability)})")
    bars.spines[["top", "right"]].set_visible(False)
    return figure


def plot_predictions(table: pd.DataFrame, covariate: str, correlation: float) -> Figure:
    figure, ax = plt.subplots(figsize=(5, 4.5), layout="constrained")
    ax.vlines(table["actual"], table["lower"], table["upper"], colors=WEAK, linewidth=0.7)
    ax.scatter(table["actual"], table["predicted"], color=STRONG, zorder=3)
    ax.axline((table["actual"].mean(),) * 2, slope=1, color="black", linewidth=0.6)
    ax.set(xlabel=f"actual {plain(covariate)}", ylabel="predicted, with 95% interval")
    ax.set_title(f"Leave-one-out: r = {correlation:.2f}")
    ax.spines[["top", "right"]].set_visible(False)
    return figure
