"""The densities that the plots of posteriors draw."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, stats

from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.posterior import Fit, draws_of, scalars
from bayesmodels.samplers.starts import scattered_points

POINTS = 400


def one_scalar(fit: Fit, label: str) -> Array:
    """The draws of a scalar such as ``beta[age]``."""
    known = scalars(fit, [label.partition("[")[0]])
    if label not in known:
        raise KeyError(f"{label!r} is not one scalar. Name one, such as {next(iter(known))!r}.")
    name, index = known[label]
    return draws_of(fit, name).T[index[::-1]]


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


def marginal(fit: Fit, label: str, x: Array) -> Array:
    """A scalar's density: in closed form if the fit has one, and otherwise smoothed from its draws."""
    name, index = scalars(fit, [label.partition("[")[0]])[label]
    exact = fit.closed_forms[name].distribution if name in fit.closed_forms else None
    if exact is not None and isinstance(getattr(exact, "dist", None), stats.rv_continuous):
        shape = fit.idata.posterior[name].shape[2:]
        return np.broadcast_to(exact.pdf(x.reshape(-1, *[1] * len(shape))), (len(x), *shape)).T[index[::-1]]
    return smoothed(one_scalar(fit, label), x)


def smoothed(draws: Array, x: Array) -> Array:
    """A kernel density on evenly spaced ``x``. It reflects at the ends, which may be the support's."""
    if x.dtype.kind == "i":
        return (draws == x[:, None]).mean(1)
    step = x[1] - x[0]
    heights = np.histogram(draws, np.linspace(x[0] - step / 2, x[-1] + step / 2, len(x) + 1))[0] / len(draws) / step
    # The shortest range that holds a quarter of the draws measures a hump's width, however many humps there are.
    ordered, quarter = np.sort(draws), max(len(draws) // 4, 1)
    width = 2.2 * (ordered[quarter:] - ordered[:-quarter]).min() * len(draws) ** -0.2
    return ndimage.gaussian_filter1d(heights, np.clip(width / step, 1, len(x) / 10))


def bayes_rule_curves(fit: Fit, density: Density, label: str) -> tuple[Array, Array, Array, Array]:
    """Values of a scalar, and its prior, likelihood and posterior there. Other parameters are integrated out."""
    name, index = scalars(fit, [label.partition("[")[0]])[label]
    if name not in density.names:
        raise ValueError(f"{name!r} is not a free variable. They are {', '.join(density.names)}.")
    draws = one_scalar(fit, label)
    scattered = density.constrain(scattered_points(density, 20_000, np.random.default_rng(0)))[name]
    from_prior = scattered.T[index[::-1]]
    bulk = np.clip(from_prior, draws.mean() - 12 * draws.std(), draws.mean() + 12 * draws.std())
    x = span([np.r_[draws, bulk[: len(draws)]].astype(draws.dtype)])
    if from_prior.size < scattered.size or name in density.discrete or len(density.blueprint.parents[name]) > 1:
        prior, posterior = smoothed(from_prior, x), marginal(fit, label, x)
        is_known = prior * np.gradient(x) * len(from_prior) > 2
        return x, prior, np.where(is_known, posterior / np.where(is_known, prior, 1), np.nan), posterior
    values = {other: draws_of(fit, other)[:1].repeat(len(x), 0) for other in density.names}
    points = density.unconstrain(values | {name: x.reshape(-1, *density.shapes[name])})
    own = density.only((name,)) if density.size > 1 else density
    log_prior, log_likelihood, _ = own.gradient(points, jacobian=False)
    prior = np.exp(log_prior)
    if density.size > 1:  # the likelihood is then known only as posterior over prior
        posterior = marginal(fit, label, x)
        return x, prior, posterior / np.where(prior > 0, prior, np.nan), posterior
    likelihood = np.exp(log_likelihood - log_likelihood.max())
    return x, prior, likelihood, prior * likelihood / (prior @ likelihood * (x[1] - x[0]))
