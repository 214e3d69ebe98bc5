"""Pictures of a fitted DCM."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch

from bayesmodels.comparisons.nested.reduction import Reduction
from bayesmodels.comparisons.peb.analysis import PEB
from bayesmodels.comparisons.studies.fits import OneFit, as_fitted
from bayesmodels.dcm.generative import predict
from bayesmodels.samplers.base import Array, require_among
from bayesmodels.samplers.figures.style import BLUE, GREY, PALE, RED, Place, canvas, finished, literal, tidy
from bayesmodels.samplers.posterior import Fit

if TYPE_CHECKING:
    import pymc as pm

RADIUS, BEND = 0.2, 0.13
ARROW = r"^(?P<field>[ABCD])\[(?:(?P<modulator>.*): )?(?P<source>.*) -> (?P<target>.*)\]$"


def plot_bold(fit: Fit, model: pm.Model | None = None, *, ax: Place = None) -> Figure:
    """Predicted against observed BOLD in each region, with the confounds removed.

    Parameters
    ----------
    fit
        Of a model from :func:`model`.
    model
        That model, if the fit was loaded from a file.
    ax
        Matplotlib axes to draw on. By default there is a new figure.

    Returns
    -------
    Figure
        The whole figure that was drawn on.
    """
    predicted, observed = predict(fit, model)
    n = predicted.shape[1]
    figure = canvas(ax, (9, 0.8 + 1.4 * n))
    axes = figure.subplots(n, sharex=True, squeeze=False)
    for ax, region in zip(axes[:, 0], predicted, strict=True):
        ax.plot(observed[region], color=PALE, linewidth=0.8, label="observed")
        ax.plot(predicted[region], color=BLUE, label="predicted")
        explained = 1 - (observed[region] - predicted[region]).var() / observed[region].var()
        tidy(ax).set_title(f"{literal(region)}: {explained:.0%} of the variance explained", loc="left", fontsize=10)
    axes[-1, 0].set_xlabel("scan")
    figure.supylabel("BOLD (%)", fontsize=10)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    return finished(figure, fit.warnings)


def strengths(result: OneFit | PEB | Reduction, covariate: str) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """A row for each parameter, and the doubts about them."""
    if isinstance(result, PEB | Reduction):
        table = result.effects if isinstance(result, PEB) else result.parameters
        doubts = result.warnings
    else:
        fit = as_fitted(result)
        table, doubts = fit.posterior.table, fit.warnings
    covariates = list(table.index.unique(0)) if table.index.nlevels > 1 else ["mean"]
    require_among(covariate, covariates, "covariate")
    return table.loc[covariate] if table.index.nlevels > 1 else table, doubts


def draw_arrow(ax: Axes, start: Array, end: Array, bend: float, row: pd.Series, largest: float) -> dict[str, Any]:
    """An arrow, solid if its interval excludes zero. Returns the style for its number."""
    clear = row["lower"] > 0 or row["upper"] < 0
    colour = (RED if row["mean"] > 0 else BLUE) if clear else PALE
    arrow = FancyArrowPatch(
        tuple(start), tuple(end), connectionstyle=f"arc3,rad={bend}", arrowstyle="-|>", mutation_scale=12,
        color=colour, linewidth=0.7 + 2.3 * abs(row["mean"]) / largest, shrinkA=0, shrinkB=0,
    )  # fmt: skip
    ax.add_patch(arrow)
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0.8}
    return {"color": colour if clear else GREY, "ha": "center", "va": "center", "fontsize": 8, "bbox": box}


def plot_network(result: OneFit | PEB | Reduction, covariate: str = "mean", *, ax: Place = None) -> Figure:
    """The network with its strengths: a panel for the connections and drives, and one for each modulator.

    An arrow is red (positive) or blue (negative) where its 95% interval excludes zero, and grey elsewhere.
    A region's loop is the log of a factor on its self-inhibition. For a PEB, the effects of ``covariate`` are
    drawn.

    Parameters
    ----------
    result
        A fit of a DCM, a PEB of such fits, or a reduction of either.
    covariate
        Of a PEB's design.
    ax
        Matplotlib axes to draw on. By default there is a new figure.

    Returns
    -------
    Figure
        The whole figure that was drawn on.
    """
    table, doubts = strengths(result, covariate)
    links = table.index.to_series().astype(str).str.extract(ARROW).join(table).dropna(subset="field")
    if links.empty:
        raise ValueError("This result has no connections of a DCM.")
    panels = links.groupby(("change with " + links["modulator"]).fillna("connections"), sort=False)
    from_regions = links.assign(source=links["source"].mask(links["field"] == "C"))  # a drive's source is an input
    regions = from_regions[["source", "target"]].stack().dropna().unique()
    turn = np.exp(1j * np.pi * (0.75 - 2 * np.arange(len(regions)) / len(regions)))
    place, ring = dict(zip(regions, turn, strict=True)), max(1.0, len(regions) / 5)

    def xy(z: complex) -> Array:
        return np.array([z.real, z.imag])

    columns = min(len(panels), 3)
    rows, side = -(-len(panels) // columns), 2.1 * (ring + 1)
    figure = canvas(ax, (side * columns, side * rows))
    axes = figure.subplots(rows, columns, squeeze=False)
    for ax in axes.flat:
        ax.set(xlim=(-ring - 0.9, ring + 0.9), ylim=(-ring - 0.9, ring + 0.9), aspect=1)
        ax.set_axis_off()
    for ax, (title, arrows) in zip(axes.flat, panels, strict=False):
        ax.set_title(literal(title))
        for region, z in place.items():
            ax.add_patch(Circle(tuple(xy(ring * z)), RADIUS, facecolor="#f2f5f8", edgecolor="#55616e"))
            ax.text(*xy(ring * z), literal(region), ha="center", va="center", fontsize=9)
        largest = arrows["mean"].abs().max() or 1.0
        drives = dict.fromkeys(regions, 0)
        for _, row in arrows.iterrows():
            field, source, target = row[["field", "source", "target"]]
            out, text = place[target], f"{row['mean']:.2g}"
            if field == "C":  # from outside the ring, fanning away from the loop
                drives[target] += 1
                ray = out * np.exp(1j * (-1) ** drives[target] * (0.85 + 0.35 * ((drives[target] + 1) // 2)))
                start, end, bend = ring * out + 0.55 * ray, ring * out + RADIUS * ray, 0.0
                spot, text = ring * out + 0.72 * ray, f"{literal(source)}\n{text}"
            elif source == target:
                start, end = (out * (ring + RADIUS * np.exp(1j * angle)) for angle in (-0.6, 0.6))
                bend, spot = 2.0, out * (ring + 0.56)
            else:
                along = (out - place[source]) / abs(out - place[source])
                start = ring * place[source] + RADIUS * along * np.exp(-0.4j)
                end, bend = ring * out - RADIUS * along * np.exp(0.4j), BEND
                spot = start + (end - start) * (0.35 - 0.46j * BEND)
            ax.text(*xy(spot), text, **draw_arrow(ax, xy(start), xy(end), bend, row, largest))
    return finished(figure, doubts)
