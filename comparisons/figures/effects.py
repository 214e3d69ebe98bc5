"""Figures of effects with their intervals, of reduced models, and of predictions."""

import numpy as np
import pandas as pd

from bayesmodels.samplers.figures.style import BLUE, PALE, Drawn, Panel, Place, canvas, literal, panel, tidy

CONVINCING = 0.95  # odds of about 20 to 1, where Kass and Raftery's strong evidence begins
MAX_ROWS, MAX_PANELS, MAX_MODELS = 60, 12, 30


def plot_effects(ax: Place, table: pd.DataFrame, xlabel: str = "mean and 95% interval", baseline: float = 0) -> Drawn:
    """Each ``mean`` from ``lower`` to ``upper``, with any ``probability``. An outer index makes several panels."""
    panels = {"": table}
    if table.index.nlevels > 1:
        panels = {name: rows.droplevel(0) for name, rows in table.groupby(level=0, sort=False)}
    if "probability" in table:
        xlabel += ", with the probability of being present"
    probability = table.reindex(columns=["probability"])["probability"].groupby(level=-1, sort=False).max().fillna(1)
    labels = probability.index[probability.index.isin(probability.nlargest(MAX_ROWS).index)]
    if len(probability) > MAX_ROWS or len(panels) > MAX_PANELS:
        xlabel += " (shown in part)"
    count, longest = min(len(panels), MAX_PANELS), max(len(literal(label)) for label in labels)
    figure = canvas(ax, (0.08 * longest + 2.3 * max(count, 2) + 0.5, 1.3 + 0.28 * len(labels)))
    axes = figure.subplots(1, count, sharey=True, squeeze=False, gridspec_kw={"wspace": 0.08})[0]
    for each, (name, rows) in zip(axes, panels.items(), strict=False):
        each.axvline(baseline, color="black", linewidth=0.6)
        _intervals(each, rows.reindex(labels, columns=["mean", "lower", "upper", "probability"]))
        each.set_title(literal(name))
    figure.supxlabel(xlabel, fontsize=10)
    return figure


def _intervals(ax: Panel, rows: pd.DataFrame) -> None:
    y, colours = np.arange(len(rows)), np.where(rows["probability"] < CONVINCING, PALE, BLUE)
    ax.hlines(y, rows["lower"], rows["upper"], colors=list(colours), linewidth=2)
    ax.scatter(rows["mean"], y, c=colours, zorder=3)
    for row, probability in enumerate(rows["probability"]):
        text = "" if np.isnan(probability) else f"{probability:.2f}"
        ax.text(1.02, row, text, transform=ax.get_yaxis_transform(), va="center", fontsize=8, color=colours[row])
    ax.locator_params(axis="x", nbins=3)
    tidy(ax, yticks=y, yticklabels=list(map(literal, rows.index)), ylim=(len(y) - 0.5, -0.5))


def plot_model_space(ax: Place, switches: pd.DataFrame, probability: pd.Series) -> Drawn:
    """The most probable models: which parameters each has, and its probability."""
    top = probability.nlargest(MAX_MODELS)
    on = switches.loc[top.index]
    on = on[on.mean().nlargest(MAX_ROWS).index] if on.shape[1] > MAX_ROWS else on
    longest, y = max(map(len, on.columns)), np.arange(len(top))
    width = max(0.22 * on.shape[1], 1.5)
    figure = canvas(ax, (width + 4.5, 1.4 + 0.22 * len(top) + 0.065 * longest))
    grid, bars = figure.subplots(1, 2, width_ratios=[width, 2.5], sharey=True)
    edges = [np.arange(size + 1) - 0.5 for size in on.shape[::-1]]  # from its centre alone, one column has no width
    grid.pcolormesh(*edges, on, cmap="Blues", vmin=0, vmax=1.2, edgecolors="white", linewidth=1)
    grid.set_xticks(range(on.shape[1]), list(map(literal, on.columns)), rotation=90, fontsize=8)
    grid.set_yticks(y, list(map(literal, top.index)), fontsize=8)
    grid.set(title="dark: present", ylabel=literal(tuple(top.index.names)), ylim=(len(y) - 0.5, -0.5))
    bars.barh(y, top, color=BLUE)
    tidy(bars, title=f"probability (best {len(top)} of {len(probability)})")
    return figure


def plot_predictions(ax: Place, table: pd.DataFrame, covariate: str, correlation: float) -> Drawn:
    """Each subject's predicted value, with its interval, against the actual one."""
    ax = panel(ax, (5, 4.5))
    ax.vlines(table["actual"], table["lower"], table["upper"], colors=PALE, linewidth=0.7)
    ax.scatter(table["actual"], table["predicted"], color=BLUE, zorder=3)
    ax.axline((table["actual"].mean(),) * 2, slope=1, color="black", linewidth=0.6)
    ax.set(xlabel=f"actual {literal(covariate)}", ylabel="predicted, with 95% interval")
    return tidy(ax, title=f"Leave-one-out: r = {correlation:.2f}")
