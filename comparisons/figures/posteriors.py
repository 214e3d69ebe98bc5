"""Pictures of posteriors and evidences. Each draws on the given axes, or on new ones, and returns the figure."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from scipy import ndimage

from bayesmodels.comparisons.figures.curves import bayes_rule_curves, marginal, one_scalar, span
from bayesmodels.samplers.base.options import checked
from bayesmodels.samplers.base.seeds import Seed, generator
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.expressions import simulate
from bayesmodels.samplers.figures.style import COLOURS, GREY, literal, with_doubts
from bayesmodels.samplers.posterior import Fit, draws_of, scalars
from bayesmodels.samplers.results import Evidence

type Fits = Fit | Sequence[Fit] | Mapping[str, Fit]

MOST_PANELS = 12
DASHES = ("-", "--", "-.", ":")


def marginals(fits: Fits, var_names: Sequence[str] | None = None, *, axes: Any = None) -> Figure:
    """Overlay each scalar's marginal, up to 12 of them. The first fit is shaded, as the reference."""
    named = _named(fits)
    first = next(iter(named.values()))
    wanted = [var_names] if isinstance(var_names, str) else var_names
    known = scalars(first)
    labels = [x for name in wanted or known for x in ([name] if name in known else scalars(first, [name]))]
    labels = labels[: MOST_PANELS if axes is None else np.size(axes)]
    if axes is None:
        columns = len(labels) if len(labels) <= 4 else 4 if len(labels) > 6 else 3
        rows = -(-len(labels) // columns)
        figure = plt.figure(figsize=(max(3.3 * columns, 6), 2.5 * rows + 0.8), layout="constrained")
        axes = [figure.add_subplot(rows, columns, i + 1) for i in range(len(labels))]
        place: Any = figure
    else:
        axes = [_axes(ax) for ax in np.ravel(axes)]
        place = axes[0]
    for ax, label in zip(np.ravel(axes), labels, strict=False):
        x = span([one_scalar(fit, label) for fit in named.values()])
        for i, (name, fit) in enumerate(named.items()):
            draws, style = one_scalar(fit, label), _style(i - 1) | {"label": literal(name)}
            if (draws == draws[0]).all():
                ax.axvline(draws[0], **style)
            elif i:
                ax.plot(x, marginal(fit, label, x), marker="o" if x.dtype.kind == "i" else None, **style)
            else:
                step = "mid" if x.dtype.kind == "i" else None
                ax.fill_between(
                    x,
                    marginal(fit, label, x),
                    step=step,
                    color=GREY,
                    alpha=0.3,
                    linewidth=0,
                    label=style["label"],
                )
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=x.dtype.kind == "i", steps=[1, 2, 5, 10]))
        _tidy(ax, xlabel=literal(label), yticks=[], ylim=(0, None)).spines["left"].set_visible(False)
    where = {"loc": "outside upper center", "ncols": min(len(named), 5)} if isinstance(place, Figure) else {}
    place.legend(*np.ravel(axes)[0].get_legend_handles_labels(), frameon=False, **where)
    return _figure(np.ravel(axes)[0], *named.values())


def pair(fits: Fits, x: str, y: str, *, ax: Axes | None = None) -> Figure:
    """The first fit's draws of two scalars, under contours that hold 50% and 90% of each other fit."""
    named, ax = _named(fits), _axes(ax)
    (name, first), *others = named.items()
    handles: list[Any] = [
        ax.scatter(one_scalar(first, x)[:4000], one_scalar(first, y)[:4000], 5, GREY, alpha=0.3, linewidths=0)
    ]
    for i, (_, fit) in enumerate(others):
        draws, style = [one_scalar(fit, label) for label in (x, y)], _style(i)
        handles.append(Line2D([], [], **style))
        if (draws[0] == draws[0][0]).all():
            ax.plot(draws[0][0], draws[1][0], "X", color=style["color"], markersize=9)
            continue
        # Smooth in the draws' own whitened frame, where a narrow ridge is as wide as it is long.
        centre, root = (
            np.mean(draws, axis=1),
            np.linalg.cholesky(np.cov(draws) + 1e-12 * np.diag(np.var(draws, axis=1))),
        )
        u, v = np.linalg.solve(root, draws - centre[:, None])
        counts, edges, _ = np.histogram2d(u, v, bins=100, range=[(-5, 5), (-5, 5)])
        heights = ndimage.gaussian_filter(counts, 3)
        at_draws = ndimage.map_coordinates(heights, [10 * u + 49.5, 10 * v + 49.5], order=1)
        mesh = (
            np.tensordot(root, np.meshgrid(edges[1:] - 0.05, edges[1:] - 0.05, indexing="ij"), 1)
            + centre[:, None, None]
        )
        ax.contour(
            *mesh,
            heights,
            np.quantile(at_draws, [0.1, 0.5]),
            colors=style["color"],
            linestyles=style["linestyle"],
        )
    limits = [span([one_scalar(fit, label) for fit in [first, *dict(others).values()]])[[0, -1]] for label in (x, y)]
    ax.legend(handles, map(literal, [name, *dict(others)]), frameon=False, markerscale=3)
    return _figure(_tidy(ax, xlabel=literal(x), ylabel=literal(y), xlim=limits[0], ylim=limits[1]), *named.values())


def bayes_rule(fit: Fit, name: str | None = None, *, ax: Axes | None = None) -> Figure:
    """The prior, likelihood and posterior of one scalar. The likelihood is scaled to the posterior's height."""
    if not isinstance(fit, Fit):
        raise TypeError(f"This plot takes one result of bm.fit, not a {type(fit).__name__}.")
    ax, label = _axes(ax), name or next(iter(scalars(fit)))
    x, prior, likelihood, posterior = bayes_rule_curves(fit, _density(fit), label)
    ax.fill_between(x, posterior, color=COLOURS[0], alpha=0.35, linewidth=0, label="posterior")
    ax.plot(x, prior, color=GREY, label="prior")
    if np.isfinite(likelihood).any():  # a very vague prior may have no draws here to divide by
        ax.plot(x, likelihood * posterior.max() / np.nanmax(likelihood), "--", color=COLOURS[1], label="likelihood")
    ax.legend(frameon=False)
    top = 1.1 * max(posterior.max(), np.quantile(prior, 0.98))
    return _figure(_tidy(ax, xlabel=literal(label), ylabel="density", ylim=(0, top)), fit)


def free_energy(fits: Fits, evidence: Evidence | None = None, *, ax: Axes | None = None) -> Figure:
    """Each fit's free energy by iteration, climbing under the log evidence."""
    if not isinstance(evidence, Evidence | None):
        raise TypeError(f"evidence must be a result of bm.evidence, not {evidence!r}.")
    named, ax, ends = _named(fits), _axes(ax), []
    for i, (name, fit) in enumerate(named.items()):
        if fit.path is None or "free_energy" not in fit.path:
            raise ValueError(f"{name} keeps no free energy by iteration. The variational methods and em do.")
        ax.plot(fit.path["free_energy"].to_numpy(), marker=".", label=literal(name), **_style(i))
        ends.append(fit.path["free_energy"].iloc[-1])
    top = max(ends) if evidence is None else evidence.log_z
    if evidence is not None:
        ax.axhline(top, color=GREY, label="log evidence")
    depth = min(
        max(4 * (top - min(ends)), 5), top - ax.dataLim.y0 + 0.1
    )  # the first steps can be thousands of nats below
    ax.legend(frameon=False, loc="lower right")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _figure(
        _tidy(ax, xlabel="iteration", ylabel="free energy (nats)", ylim=(top - 1.05 * depth, top + 0.08 * depth)),
        *named.values(),
        *([evidence] if evidence else []),
    )


@checked
def predictive(
    source: Any,
    name: str | None = None,
    *,
    prior: bool = False,
    ax: Axes | None = None,
    random_seed: Seed = None,
) -> Figure:
    """The observed data's distribution function over those of simulated data sets.

    They come from the posterior of a :class:`Fit`, or from the prior if ``source`` is a model or ``prior`` is set.
    """
    ax, rng, is_prior = _axes(ax), generator(random_seed), prior or not isinstance(source, Fit)
    density = _density(source) if isinstance(source, Fit) else Density(source)
    name = name or next(iter(density.observations), "")
    if name not in density.observations:
        raise ValueError(
            f"{name!r} is not observed. The model observes: {', '.join(density.observations) or 'nothing'}."
        )
    observed = density.observations[name].ravel()
    count = 60 if observed.size > 1 else 2000
    if is_prior:
        values = density.constrain(density.prior_draws(count, rng))
    else:
        rows = rng.integers(len(draws_of(source, density.names[0])), size=count)
        values = {variable: draws_of(source, variable)[rows] for variable in density.names}
    simulated = simulate(density, values, rng)[name].reshape(count, -1)
    simulated = simulated[np.isfinite(simulated).all(1)]
    if not len(simulated):
        raise ValueError(f"Every simulation of {name!r} overflowed. Use less vague priors.")
    label = f"simulated from the {'prior' if is_prior else 'posterior'}"
    if observed.size == 1:
        x = span([simulated.ravel(), observed])
        bins: Any = np.append(x, x[-1] + 1) - 0.5 if x.dtype.kind == "i" else x[::10]
        ax.hist(simulated.ravel(), bins, density=True, color=COLOURS[0], alpha=0.4, label=label)
        ax.axvline(observed[0], color="black", label="observed")
    else:
        for i, row in enumerate(simulated):
            ax.ecdf(row, color=COLOURS[0], alpha=0.25, linewidth=0.8, label=None if i else label)
        ax.ecdf(observed, color="black", linewidth=2, label="observed")
        ax.set(
            ylabel="share at or below",
            xlim=span([simulated.ravel(), observed])[[0, -1]] + np.array([-0.1, 0.1]) * observed.std(),
        )
    ax.legend(frameon=False)
    return _figure(_tidy(ax, xlabel=literal(name)), *([] if is_prior else [source]))


def bayes_factors(table: pd.DataFrame, *, ax: Axes | None = None) -> Figure:
    ax = _axes(ax, height=1.3 + 0.45 * len(table))
    rows, factors = np.arange(len(table)), table["log_bayes_factor"]
    for factor in (3, 20, 150):
        ax.axvspan(-np.log(factor), 0, color=GREY, alpha=0.1, linewidth=0)
    ax.errorbar(factors, rows, xerr=2 * table["log_bayes_factor_mcse"], fmt="o", color=COLOURS[0])
    doubted = table.get("doubted", [False] * len(table))
    labels = zip(table.index, table["probability"], doubted, strict=True)
    ax.set_yticks(rows, [f"{literal(name)} ({p:.1%}{', doubted' * bool(doubt)})" for name, p, doubt in labels])
    return _figure(
        _tidy(
            ax,
            xlabel="log Bayes factor against the best\n(shading ends at 3, 20 and 150 to 1)",
            ylim=(len(table) - 0.5, -0.5),
        )
    )


def sensitivity(table: pd.DataFrame, names: Sequence[str], *, ax: Axes | None = None) -> Figure:
    ax, table = _axes(ax), table.sort_index()
    ax.axhspan(-np.log(3), np.log(3), color=GREY, alpha=0.12, linewidth=0)
    ax.axhline(0, color=GREY, linewidth=0.8)
    ax.errorbar(table.index, table["log_bayes_factor"], 2 * table["mcse"], marker="o", color=COLOURS[0])
    ylabel = f"log Bayes factor, {literal(names[1])} over {literal(names[0])}"
    return _figure(
        _tidy(ax, xlabel="width of the prior", ylabel=ylabel, xscale="log" if table.index[0] > 0 else "linear")
    )


def _named(fits: Fits) -> dict[str, Fit]:
    listed = list(fits.values()) if isinstance(fits, Mapping) else fits if isinstance(fits, Sequence) else [fits]
    if not listed or not all(isinstance(fit, Fit) for fit in listed):
        raise TypeError("This plot takes results of bm.fit: one, a list, or a dict from labels to them.")
    if isinstance(fits, Mapping):
        return dict(fits)
    methods = [fit.method for fit in listed]
    return {fit.method + f" {i + 1}" * (methods.count(fit.method) > 1): fit for i, fit in enumerate(listed)}


def _density(fit: Fit) -> Density:
    if fit.model is None:
        raise ValueError("This plot needs the model, which a fit loaded from a file does not have.")
    return Density(fit.model)


def _style(i: int) -> dict[str, Any]:
    return {"color": COLOURS[i % len(COLOURS)], "linestyle": DASHES[i % len(DASHES)]}


def _axes(ax: Axes | None, height: float = 4) -> Axes:
    if not isinstance(ax, Axes | None):
        raise TypeError(f"ax must be one of Matplotlib's axes, not a {type(ax).__name__}.")
    return plt.subplots(figsize=(6.5, height), layout="constrained")[1] if ax is None else ax


def _tidy(ax: Axes, **settings: Any) -> Axes:
    ax.set(**settings)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _figure(ax: Axes, *shown: Fit | Evidence) -> Figure:
    return with_doubts(cast(Figure, ax.get_figure(root=True)), [doubt for each in shown for doubt in each.warnings])
