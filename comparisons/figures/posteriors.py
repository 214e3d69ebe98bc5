"""Pictures of posteriors. Each draws on the given axes, or on new ones, and returns the figure."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy import ndimage

from bayesmodels.samplers.base import Array, Seed, checked, generator
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.expressions import simulate
from bayesmodels.samplers.engine.snapshot import given_or_open
from bayesmodels.samplers.figures.marginals import MAX_PANELS, draw_marginals, smoothed, span
from bayesmodels.samplers.figures.style import BLUE, GREY, Drawn, Place, finished, line_style, literal, panel, tidy
from bayesmodels.samplers.posterior import Fit, draws_of, labels_of, locate, marginals_of, scalars
from bayesmodels.samplers.results import Evidence
from bayesmodels.samplers.starts import scattered_points

type Fits = Fit | Sequence[Fit] | Mapping[str, Fit]

MAX_DOTS = 4000
OUTSIDE = (0.1, 0.5)  # the shares of a posterior that lie outside its contours


class Curves(NamedTuple):
    """Bayes' rule at some values ``x`` of one scalar."""

    x: Array
    prior: Array
    likelihood: Array
    posterior: Array


def marginals(fits: Fits, var_names: Sequence[str] | None = None, *, axes: Sequence[Axes] | None = None) -> Figure:
    """Overlay each scalar's marginal, up to 12 of them. The first fit is shaded, as the reference.

    A Gaussian or closed-form posterior is drawn from its density, and any other is smoothed from its draws.

    Parameters
    ----------
    fits
        Results of :func:`fit`: one, a list, or a dict from labels to them.
    var_names
        Variables, or scalars such as ``"beta[age]"``. By default, all.
    axes
        Matplotlib axes, one for each scalar. By default there is a new figure.

    Returns
    -------
    Figure
        The whole figure that was drawn on.
    """
    named = _named(fits)
    return _figure(overlay(named, var_names, None, axes), *named.values())


def overlay(fits: Mapping[str, Fit], var_names: Sequence[str] | None, ax: Place, axes: Sequence[Axes] | None) -> Drawn:
    most = MAX_PANELS if axes is None else np.array(axes, object).size
    labels = labels_of(next(iter(fits.values())), var_names)[:most]
    return draw_marginals({name: marginals_of(fit, labels) for name, fit in fits.items()}, ax, axes)


def pair(fits: Fits, x: str, y: str, *, ax: Place = None) -> Figure:
    """The first fit's draws of two scalars, under contours that hold 50% and 90% of each other fit.

    Parameters
    ----------
    fits
        Results of :func:`fit`: one, a list, or a dict from labels to them.
    x, y
        Two scalars, such as ``"beta[age]"``.
    ax
        Matplotlib axes to draw on. By default there is a new figure.

    Returns
    -------
    Figure
        The whole figure that was drawn on.
    """
    named, ax = _named(fits), panel(ax)
    first, *others = named.values()
    draws = [[_draws(fit, x), _draws(fit, y)] for fit in named.values()]
    across, up = zip(*draws, strict=True)
    colour = line_style(first.method, 0)["color"]
    handles: list[Artist] = [ax.scatter(across[0][:MAX_DOTS], up[0][:MAX_DOTS], 5, colour, alpha=0.3, linewidths=0)]
    for i, (fit, own) in enumerate(zip(others, draws[1:], strict=True)):
        style = line_style(fit.method, i)
        handles.append(Line2D([], [], **style))
        if (own[0] == own[0][0]).all():
            ax.plot(own[0][0], own[1][0], "X", color=style["color"], markersize=9)
        else:
            _contours(ax, fit, (x, y), np.array(own), style)
    ax.legend(handles, map(literal, named), frameon=False, markerscale=3)
    tidy(ax, xlabel=literal(x), ylabel=literal(y), xlim=span(across)[[0, -1]], ylim=span(up)[[0, -1]])
    return _figure(ax, *named.values())


def _contours(ax: Axes, fit: Fit, labels: tuple[str, str], draws: Array, style: Mapping[str, str]) -> None:
    """The grid is whitened, so that a narrow ridge is as wide in it as it is long."""
    edges = np.linspace(-5, 5, 101)
    grid = np.array(np.meshgrid(*[(edges[1:] + edges[:-1]) / 2] * 2, indexing="ij"))
    if fit.gaussian is not None and len(set(labels) & set(fit.gaussian.labels)) == 2:
        both = fit.gaussian.marginal(labels)
        mean, cholesky = both.mean, np.linalg.cholesky(both.covariance)
        density = np.exp(-(grid**2).sum(axis=0) / 2)
        levels = np.array(OUTSIDE)  # in two dimensions, a contour's share of the peak is the share that lies outside it
    else:
        mean = draws.mean(axis=1)
        cholesky = np.linalg.cholesky(np.cov(draws) + 1e-12 * np.diag(draws.var(axis=1)))
        u, v = np.linalg.solve(cholesky, draws - mean[:, None])
        density = ndimage.gaussian_filter(np.histogram2d(u, v, edges)[0], 3)
        levels = np.quantile(ndimage.map_coordinates(density, [10 * u + 49.5, 10 * v + 49.5], order=1), OUTSIDE)
    x, y = np.tensordot(cholesky, grid, 1) + mean[:, None, None]
    ax.contour(x, y, density, levels, colors=style["color"], linestyles=style["linestyle"])


def bayes_rule(fit: Fit, name: str | None = None, *, ax: Place = None) -> Figure:
    """The prior, likelihood and posterior of one scalar. The likelihood is scaled to the posterior's height.

    Parameters
    ----------
    fit
        A result of :func:`fit`, with its model.
    name
        A scalar of a free variable. By default, the first.
    ax
        Matplotlib axes to draw on. By default there is a new figure.

    Returns
    -------
    Figure
        The whole figure that was drawn on.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"This plot takes one result of bm.fit, not a {type(fit).__name__}.")
    ax, label = panel(ax), name or next(iter(scalars(fit)))
    x, prior, likelihood, posterior = _bayes_rule_curves(fit, _density(fit), label)
    ax.fill_between(x, posterior, alpha=0.35, linewidth=0, label="posterior", **line_style(fit.method, 0))
    ax.plot(x, prior, color=GREY, label="prior")
    if np.isfinite(likelihood).any():  # a very vague prior may have no draws here to divide by
        ax.plot(x, likelihood * posterior.max() / np.nanmax(likelihood), "--", color="black", label="likelihood")
    ax.legend(frameon=False)
    top = 1.1 * max(posterior.max(), np.quantile(prior, 0.98))
    return _figure(tidy(ax, xlabel=literal(label), ylabel="density", ylim=(0, top)), fit)


def free_energy(fits: Fits, evidence: Evidence | None = None, *, ax: Place = None) -> Figure:
    """Each fit's free energy by iteration, climbing under the log evidence.

    Parameters
    ----------
    fits
        Results of :func:`fit`: one, a list, or a dict from labels to them.
    evidence
        A result of :func:`evidence`, drawn as the ceiling.
    ax
        Matplotlib axes to draw on. By default there is a new figure.

    Returns
    -------
    Figure
        The whole figure that was drawn on.
    """
    if not isinstance(evidence, Evidence | None):
        raise TypeError(f"evidence must be a result of bm.evidence, not {evidence!r}.")
    named, ax, ends = _named(fits), panel(ax), []
    for i, (name, fit) in enumerate(named.items()):
        if fit.path is None or "free_energy" not in fit.path:
            raise ValueError(f"{name} keeps no free energy by iteration. The variational methods and em do.")
        ax.plot(fit.path["free_energy"].to_numpy(), marker=".", label=literal(name), **line_style(fit.method, i))
        ends.append(fit.path["free_energy"].iloc[-1])
    top = max(ends) if evidence is None else evidence.log_z
    if evidence is not None:
        ax.axhline(top, color=GREY, label="log evidence")
    # The first steps can be thousands of nats below.
    depth = min(max(4 * (top - min(ends)), 5), top - ax.dataLim.y0 + 0.1)
    ax.legend(frameon=False, loc="lower right")
    ax.locator_params("x", integer=True)
    tidy(ax, xlabel="iteration", ylabel="free energy (nats)", ylim=(top - 1.05 * depth, top + 0.08 * depth))
    return _figure(ax, *named.values(), *([evidence] if evidence else []))


@checked
def predictive(
    source: Fit | pm.Model | None = None,
    name: str | None = None,
    *,
    prior: bool = False,
    ax: Place = None,
    random_seed: Seed = None,
) -> Figure:
    """The observed data's distribution function over those of simulated data sets.

    Parameters
    ----------
    source
        A :class:`Fit`, to simulate from its posterior, or a PyMC or Bambi model, to simulate from its prior. A model
        may be left out inside its ``with`` block.
    name
        An observed variable. By default, the first.
    prior
        Simulate from the prior of a fit's model.
    ax
        Matplotlib axes to draw on. By default there is a new figure.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.

    Returns
    -------
    Figure
        The whole figure that was drawn on.

    References
    ----------
    Gabry, Simpson, Vehtari, Betancourt and Gelman (2019). Visualization in Bayesian workflow. Journal of the Royal
    Statistical Society A 182, 389-402.
    """
    ax, rng = panel(ax), generator(random_seed)
    density = _density(source) if isinstance(source, Fit) else Density(given_or_open(source))
    name = name or next(iter(density.observations), "")
    if name not in density.observations:
        known = ", ".join(density.observations) or "nothing"
        raise ValueError(f"{name!r} is not observed. The model observes: {known}.")
    observed = density.observations[name].ravel()
    count = 60 if observed.size > 1 else 2000
    fit = source if isinstance(source, Fit) and not prior else None
    if fit is None:
        values = density.constrain(density.prior_draws(count, rng))
    else:
        rows = rng.integers(len(draws_of(fit, density.names[0])), size=count)
        values = {variable: draws_of(fit, variable)[rows] for variable in density.names}
    simulated = simulate(density, values, rng)[name].reshape(count, -1)
    simulated = simulated[np.isfinite(simulated).all(1)]
    if not len(simulated):
        raise ValueError(f"Every simulation of {name!r} overflowed. Use less vague priors.")
    label = f"simulated from the {'posterior' if fit else 'prior'}"
    if observed.size == 1:
        x = span([simulated.ravel(), observed])
        bins: Any = np.append(x, x[-1] + 1) - 0.5 if x.dtype.kind == "i" else x[::10]
        ax.hist(simulated.ravel(), bins, density=True, color=BLUE, alpha=0.4, label=label)
        ax.axvline(observed[0], color="black", label="observed")
    else:
        for i, row in enumerate(simulated):
            ax.ecdf(row, color=BLUE, alpha=0.25, linewidth=0.8, label=None if i else label)
        ax.ecdf(observed, color="black", linewidth=2, label="observed")
        margins = np.array([-0.1, 0.1]) * observed.std()
        ax.set(ylabel="share at or below", xlim=span([simulated.ravel(), observed])[[0, -1]] + margins)
    ax.legend(frameon=False)
    return _figure(tidy(ax, xlabel=literal(name)), *([fit] if fit else []))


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


def _figure(drawn: Drawn, *shown: Fit | Evidence) -> Figure:
    return finished(drawn, [doubt for each in shown for doubt in each.warnings])


def _draws(fit: Fit, label: str) -> Array:
    name, index = locate(fit, label)
    return draws_of(fit, name).T[index[::-1]]


def _bayes_rule_curves(fit: Fit, density: Density, label: str) -> Curves:
    """The other parameters are integrated out."""
    name, index = locate(fit, label)
    if name not in density.names:
        raise ValueError(f"{name!r} is not a free variable. They are {', '.join(density.names)}.")
    marginal = marginals_of(fit, [label])[label]
    draws = marginal.draws
    scattered = density.constrain(scattered_points(density, 20_000, np.random.default_rng(0)))[name]
    from_prior = scattered.T[index[::-1]]
    bulk = np.clip(from_prior, draws.mean() - 12 * draws.std(), draws.mean() + 12 * draws.std())
    x = span([np.r_[draws, bulk[: len(draws)]].astype(draws.dtype)])
    if from_prior.size < scattered.size or name in density.discrete or len(density.blueprint.parents[name]) > 1:
        prior, posterior = smoothed(from_prior, x), marginal.at(x)
        is_known = prior * np.gradient(x) * len(from_prior) > 2
        return Curves(x, prior, posterior / np.where(is_known, prior, np.nan), posterior)
    values = {other: draws_of(fit, other)[:1].repeat(len(x), 0) for other in density.names}
    points = density.unconstrain(values | {name: x.reshape(-1, *density.shapes[name])})
    own = density.only((name,)) if density.size > 1 else density
    log_prior, log_likelihood, _ = own.gradient(points, jacobian=False)
    prior = np.exp(log_prior)
    if density.size > 1:  # the likelihood is then known only as posterior over prior
        posterior = marginal.at(x)
        return Curves(x, prior, posterior / np.where(prior > 0, prior, np.nan), posterior)
    likelihood = np.exp(log_likelihood - log_likelihood.max())
    return Curves(x, prior, likelihood, prior * likelihood / (prior @ likelihood * (x[1] - x[0])))
