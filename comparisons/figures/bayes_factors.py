"""Figures of Bayes factors, over the grades of Kass and Raftery (1995)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bayesmodels.samplers.figures.style import BLUE, GREY, Drawn, Place, literal, panel, tidy


def by_model(ax: Place, table: pd.DataFrame, factors: pd.Series, errors: pd.Series) -> Drawn:
    """Log Bayes factors against the best model, with two standard errors and the ``table``'s probabilities."""
    ax, rows = panel(ax, (6.5, 1.3 + 0.45 * len(table))), np.arange(len(table))
    for factor in (3, 20, 150):
        ax.axvspan(-np.log(factor), 0, color=GREY, alpha=0.1, linewidth=0)
    ax.errorbar(factors, rows, xerr=2 * errors, fmt="o", color=BLUE)
    labels = zip(table.index, table["probability"], table.get("doubted", [False] * len(table)), strict=True)
    ax.set_yticks(rows, [f"{literal(name)} ({p:.1%}{', doubted' * bool(doubt)})" for name, p, doubt in labels])
    xlabel = "log Bayes factor against the best\n(shading ends at 3, 20 and 150 to 1)"
    return tidy(ax, xlabel=xlabel, ylim=(len(table) - 0.5, -0.5))


def by_width(ax: Place, table: pd.DataFrame, names: Sequence[str]) -> Drawn:
    """The log Bayes factor of the second model over the first, against the width of a prior."""
    ax, table = panel(ax), table.sort_index()
    ax.axhspan(-np.log(3), np.log(3), color=GREY, alpha=0.12, linewidth=0)
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.errorbar(table.index, table["log_bayes_factor"], 2 * table["mcse"], marker="o", color=BLUE)
    ylabel = f"log Bayes factor, {literal(names[1])} over {literal(names[0])}"
    return tidy(ax, xlabel="width of the prior", ylabel=ylabel, xscale="log" if table.index[0] > 0 else "linear")
