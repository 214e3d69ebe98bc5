"""Marginal posteriors as curves: from their density where it is known, and otherwise smoothed from draws."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # which loads scipy.ndimage on first use

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.figures.style import Drawn, Panel, Place, canvas, line_style, literal, panel, tidy

POINTS = 400
MAX_PANELS = 12


@dataclass(frozen=True)
class Marginal:
    """One scalar's posterior by one method."""

    method: str
    draws: Array
    density: Callable[[Array], Array] | None = None

    def at(self, x: Array) -> Array:
        return smoothed(self.draws, x) if self.density is None else self.density(x)

    @property
    def is_point(self) -> bool:
        return bool((self.draws == self.draws[0]).all())


def span(samples: Sequence[Array]) -> Array:
    """Values that cover the bulk of every sample, without letting one that has run away flatten the first."""
    ends = np.array([np.quantile(sample.astype(float), [0.002, 0.998]) for sample in samples])
    width = np.ptp(ends[0]) or np.ptp(ends) or 1.0
    low, high = max(ends.min(), ends[0, 0] - width), min(ends.max(), ends[0, 1] + width)
    if samples[0].dtype.kind in "ib":
        return np.arange(int(low), int(np.ceil(high)) + 1)
    everything = np.concatenate(samples)
    low, high = max(low - width / 10, everything.min()), min(high + width / 10, everything.max())
    return low + (high - low) * (np.arange(POINTS) + 0.5) / POINTS  # not the ends, where a density may be infinite


def smoothed(draws: Array, x: Array) -> Array:
    """A kernel density on evenly spaced ``x``. It reflects at the ends, which may be the support's."""
    if x.dtype.kind == "i":
        return (draws == x[:, None]).mean(1)
    step = x[1] - x[0]
    heights = np.histogram(draws, np.linspace(x[0] - step / 2, x[-1] + step / 2, len(x) + 1))[0] / len(draws) / step
    # The shortest range that holds a quarter of the draws measures a hump's width, however many humps there are.
    ordered, quarter = np.sort(draws), max(len(draws) // 4, 1)
    width = 2.2 * (ordered[quarter:] - ordered[:-quarter]).min() * len(draws) ** -0.2
    return scipy.ndimage.gaussian_filter1d(heights, np.clip(width / step, 1, len(x) / 10))


def draw_marginals(fits: Mapping[str, Mapping[str, Marginal]], ax: Place, axes: Sequence[Panel] | None = None) -> Drawn:
    """Overlay ``fits[name][label]``, in a panel for each label: on ``axes``, or in the place of ``ax``."""
    labels = list(next(iter(fits.values())))
    if not labels:
        raise ValueError("The posterior has no variable to draw.")
    if axes is None:
        columns = len(labels) if len(labels) <= 4 else 4 if len(labels) > 6 else 3
        rows = -(-len(labels) // columns)
        figure = canvas(ax, (max(3.3 * columns, 6), 2.5 * rows + 0.8))
        panels = [figure.add_subplot(rows, columns, i + 1) for i in range(len(labels))]
    else:
        panels = [panel(each) for each in np.ravel(np.array(axes, object))]
    for each, label in zip(panels, labels, strict=False):
        _overlay(each, label, {name: marginals[label] for name, marginals in fits.items()})
    entries = panels[0].get_legend_handles_labels()
    if axes is None:
        figure.legend(*entries, frameon=False, loc="outside upper center", ncols=4 if ax is None else 2)
    else:
        panels[0].legend(*entries, frameon=False)
    return panels[0]


def _overlay(ax: Panel, label: str, marginals: Mapping[str, Marginal]) -> None:
    """The first is shaded, as the reference."""
    x = span([marginal.draws for marginal in marginals.values()])
    is_discrete = x.dtype.kind == "i"
    for i, (name, marginal) in enumerate(marginals.items()):
        style = line_style(marginal.method, max(i - 1, 0))
        style["label"] = literal(name)
        if marginal.is_point:
            ax.axvline(marginal.draws[0], **style)
        elif i:
            ax.plot(x, marginal.at(x), marker="o" if is_discrete else None, **style)
        elif is_discrete:
            ax.stairs(marginal.at(x), np.append(x, x[-1] + 1) - 0.5, fill=True, alpha=0.3, **style)
        else:
            ax.fill_between(x, marginal.at(x), alpha=0.3, linewidth=0, **style)
    ax.locator_params("x", nbins=5, integer=is_discrete, steps=[1, 2, 5, 10])
    tidy(ax, xlabel=literal(label), yticks=[], ylim=(0, None)).spines["left"].set_visible(False)
