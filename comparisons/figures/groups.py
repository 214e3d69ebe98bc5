"""Figures of a group's results. Each function draws on the axes that it is given."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from bayesmodels.samplers.figures.style import BLUE, GREY, ORANGE, Drawn, Panel, Place, canvas, literal, tidy

MAX_LABELS = 30
MAX_RIVALS = 5
MAX_PARAMETERS = 24
BESIDE: dict = {"frameon": False, "fontsize": "small", "loc": "upper left", "bbox_to_anchor": (1, 1)}  # for legends


def overview(ax: Place, log_z: pd.DataFrame, shares: pd.DataFrame, table: pd.DataFrame) -> Drawn:
    """The subjects' Bayes factors and attributions, above the frequencies and exceedances in ``table``."""
    figure = canvas(ax, (12, 7.5))
    grid = figure.add_gridspec(2, 2)
    panels = [figure.add_subfigure(grid[place]).subplots() for place in range(4)]
    bayes_factors(panels[0], log_z)
    attributions(panels[1], shares)
    frequencies(panels[2], table)
    exceedance(panels[3], table)
    return figure


def bayes_factors(axes: Panel, log_z: pd.DataFrame) -> Panel:
    """Each subject's log Bayes factors for the model that wins most often, over its nearest rivals."""
    log_z = log_z.dropna()
    shares = np.exp(log_z.sub(log_z.max(axis=1), axis=0))
    best, *rivals = shares.div(shares.sum(axis=1), axis=0).sum().nlargest(MAX_RIVALS + 1).index
    if not rivals:
        raise ValueError("Bayes factors need at least two models.")
    factors = log_z[rivals].rsub(log_z[best], axis=0).sort_values(rivals[0])
    size = float(np.clip(60 / np.sqrt(len(factors)), 1.5, 6))
    lines = [
        axes.plot(factors[rival].to_numpy(), marker, markersize=size, zorder=9 - k, rasterized=size < 2)[0]
        for k, (rival, marker) in enumerate(zip(rivals, "os^Dv", strict=False))
    ]
    axes.axhspan(-3, 3, color=GREY, alpha=0.12, linewidth=0)
    axes.axhline(0, color=GREY, linewidth=0.8)
    if np.abs(factors.to_numpy()).max() > 60:  # a few huge values would flatten the rest
        axes.set_yscale("symlog", linthresh=10)
        axes.yaxis.set_major_formatter("{x:g}")
    names = [f"over {literal(rival)}" for rival in rivals]
    axes.legend(lines, names, markerscale=6 / size, **BESIDE | {"frameon": True})  # or it looks like data
    _label_subjects(axes, factors.index)
    return tidy(axes, title=f"Evidence for {literal(best)}", ylabel="log Bayes factor (grey: less than strong)")


def frequencies(axes: Panel, table: pd.DataFrame) -> None:
    shown = _leaders(axes, table)
    axes.barh(np.arange(len(shown)), shown["frequency"], color=BLUE)
    axes.hlines(np.arange(len(shown)), shown["lower"], shown["upper"], color="black")
    axes.axvline(1 / len(table), color=GREY, linestyle=":")
    axes.set(title="Frequency in the population", xlabel="mean and 95% interval (dotted: all equal)", xlim=(0, None))


def exceedance(axes: Panel, table: pd.DataFrame) -> None:
    shown = _leaders(axes, table)
    places = np.arange(len(shown))
    axes.barh(places - 0.2, shown["exceedance"], 0.4, color=BLUE, label="exceedance")
    axes.barh(places + 0.2, shown["protected_exceedance"], 0.4, color=ORANGE, label="protected")
    axes.legend(**BESIDE)
    axes.set(title="Probability of being the most frequent", xlabel="probability", xlim=(0, 1))


def attributions(axes: Panel, table: pd.DataFrame) -> None:
    values = table.to_numpy()
    ordered = table.iloc[np.lexsort([-values.max(axis=1), values.argmax(axis=1)])]
    ordered = ordered.loc[:, ordered.columns.isin(ordered.sum().nlargest(MAX_LABELS).index)]
    image = axes.imshow(ordered.T, aspect="auto", cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    axes.figure.colorbar(image, ax=axes, label="probability")
    _label_models(axes, ordered.columns, table.shape[1])
    _label_subjects(axes, ordered.index)
    axes.set_title("Each subject's model")


def recovery(ax: Place, confusion: pd.DataFrame, estimates: pd.DataFrame) -> Drawn:
    """The confusion matrix, then each parameter's estimates against its true values."""
    parameters = list(estimates.groupby(["model", "parameter"], sort=False))[:MAX_PARAMETERS]
    rows = -(-len(parameters) // 4)
    figure = canvas(ax, (11, 4 + 2.5 * rows))
    grid = figure.add_gridspec(2, 1, height_ratios=[4, 2.5 * rows + 0.01])
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    axes = top.subplots()
    axes.imshow(confusion, cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(confusion.to_numpy()):
        axes.text(column, row, f"{share:.2f}", ha="center", va="center", color="white" if share > 0.6 else "black")
    axes.set_xticks(range(confusion.shape[1]), map(literal, confusion.columns), rotation=30, ha="right")
    axes.set_yticks(range(len(confusion)), map(literal, confusion.index))
    axes.set(xlabel="model with the highest evidence", ylabel="model that made the data")
    for place, ((model, parameter), table) in enumerate(parameters, start=1):
        axes = bottom.add_subplot(rows, 4, place)
        axes.plot(table["true"], table["mean"], "o", color=BLUE, markersize=3)
        axes.axline((table["true"].mean(),) * 2, slope=1, color=GREY, linewidth=0.8)
        axes.set_title(f"{literal(model)}\n{literal(parameter)}", fontsize="medium")
        axes.set(xlabel="true", ylabel="estimate")
    return figure


def _leaders(axes: Panel, table: pd.DataFrame) -> pd.DataFrame:
    """The rows that fit on the axes, which are labelled with them."""
    shown = table[table.index.isin(table["frequency"].nlargest(MAX_LABELS).index)]
    _label_models(axes, shown.index, len(table))
    tidy(axes, ylim=(len(shown) - 0.4, -0.6))
    return shown


def _label_models(axes: Panel, names: Sequence[Hashable], total: int) -> None:
    axes.set_yticks(range(len(names)), map(literal, names), fontsize=10 if len(names) <= 16 else 7)
    if len(names) < total:
        axes.set_ylabel(f"the {len(names)} most frequent of {total}")


def _label_subjects(axes: Panel, labels: Sequence[Hashable]) -> None:
    if len(labels) <= MAX_LABELS:
        axes.set_xticks(range(len(labels)), map(literal, labels), rotation=90, fontsize=8)
    axes.set_xlabel("subject" if len(labels) <= MAX_LABELS else "subjects, sorted")
