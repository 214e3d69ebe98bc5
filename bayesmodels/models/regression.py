"""Linear models: with priors that shrink the weights, and with noise that is correlated in time."""

from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from bayesmodels.models.inputs import numbers, require_length, require_positive, scale, spread, table
from bayesmodels.samplers.base import Array, Whole, checked


@checked
def linear_regression(
    x: ArrayLike, y: ArrayLike, *, prior: Literal["ridge", "ard", "lasso", "horseshoe"] = "ridge"
) -> pm.Model:
    """``y = intercept + x @ weights + noise``, with the amount of shrinkage learnt from the data.

    The prior is on ``effects``, the weights in SDs of ``y`` for each SD of a predictor, so units do not matter.

    Parameters
    ----------
    x, y
        A table of predictors with no constant column, and the outcome.
    prior
        ``"ridge"`` gives all effects one unknown precision, and ``"ard"`` (automatic relevance determination)
        gives each its own. Both are conjugate, so ``gibbs`` and ``coordinate_ascent`` serve them. ``"lasso"``
        is a Laplace prior. ``"horseshoe"`` leaves large effects alone and pulls the rest hard to zero; it is
        the regularised form of Piironen and Vehtari (2017).

    Returns
    -------
    pm.Model
        It observes ``y``.

    References
    ----------
    Bishop (2006). Pattern Recognition and Machine Learning. Springer.

    Park and Casella (2008). The Bayesian lasso. Journal of the American Statistical Association 103, 681-686.

    Piironen and Vehtari (2017). Sparsity information and regularization in the horseshoe and other shrinkage priors.
    Electronic Journal of Statistics 11, 5018-5051.
    """
    y = numbers(y, "y")
    x, predictors = table(x, "x", len(y))
    unit, standardised = scale(y, "y"), (x - x.mean(0)) / spread(x)
    with pm.Model(coords={"predictor": predictors}, model=None) as model:
        if prior in ("ridge", "ard"):
            shrinkage = pm.Gamma("shrinkage", 1, 0.01, dims="predictor" if prior == "ard" else None)
            effects = pm.Normal("effects", 0, tau=shrinkage, dims="predictor")
        elif prior == "lasso":
            effects = pm.Laplace("effects", 0, 1 / pm.Gamma("shrinkage", 1, 0.1), dims="predictor")
        else:
            width = pm.HalfCauchy("global_width", len(y) ** -0.5) * pm.HalfCauchy("local_width", 1, dims="predictor")
            capped = width / pt.sqrt(1 + width**2)
            effects = pm.Deterministic("effects", capped * pm.Normal("unscaled", dims="predictor"), dims="predictor")
        level = pm.Normal("level", y.mean(), 2.5 * unit)
        precision = pm.Gamma("precision", 0.5, 1e-4 * unit**2, initval=unit**-2)
        weights = pm.Deterministic("weights", effects * unit / spread(x), dims="predictor")
        pm.Deterministic("intercept", level - x.mean(0) @ weights)
        pm.Normal("y", level + unit * standardised @ effects, tau=precision, observed=y)
    return model


@checked
def autoregressive_glm(
    y: ArrayLike,
    design: ArrayLike,
    *,
    order: Whole = 1,
    weight_sigma: ArrayLike | None = None,
    autoregression_sigma: ArrayLike = 0.5,
    noise_prior: tuple[float, float] | None = None,
) -> pm.Model:
    """``y = design @ weights + noise``, where the noise follows its own last ``order`` values.

    The model is that of Penny, Kiebel and Friston (2003). It is conjugate, and it takes the first ``order``
    observations as given, so evidences of different orders explain different data.

    Parameters
    ----------
    y, design
        A time series, and its regressors as columns, among them any constant.
    order
        The number of lags in the noise.
    weight_sigma, autoregression_sigma
        The SDs of the zero-mean priors on ``weights`` and ``autoregression``. By default a weight's is ten
        times what would let its regressor match the size of ``y``.
    noise_prior
        The shape and rate of the Gamma prior on the innovations' ``precision``. By default it is vague.

    Returns
    -------
    pm.Model
        It observes ``y``.

    References
    ----------
    Penny, Kiebel and Friston (2003). Variational Bayesian inference for fMRI time series. NeuroImage 19, 727-741.
    """
    y = numbers(y, "y")
    design, regressors = table(design, "design", len(y))
    require_order(order, len(y))
    require_nonzero(design, regressors)
    if weight_sigma is None:
        weight_sigma = 10 * np.linalg.norm(y) / np.linalg.norm(design, axis=0)
    if noise_prior is not None and np.shape(noise_prior) != (2,):
        raise ValueError(f"noise_prior must be a pair, the shape and the rate, not {noise_prior!r}.")
    shape, rate = (0.5, 1e-4 * scale(y, "y") ** 2) if noise_prior is None else noise_prior
    require_length(len(regressors), "regressors", weight_sigma=weight_sigma)
    require_length(order, "lags", autoregression_sigma=autoregression_sigma)
    require_positive(weight_sigma=weight_sigma, autoregression_sigma=autoregression_sigma, noise_prior=(shape, rate))
    with pm.Model(coords={"regressor": regressors, "lag": range(1, order + 1)}, model=None) as model:
        start = np.linalg.lstsq(design, y)[0]
        fitted = design @ pm.Normal("weights", 0, weight_sigma, dims="regressor", initval=start)
        expected = fitted[order:]
        if order:
            earlier = pt.stack([(y - fitted)[order - lag : -lag] for lag in range(1, order + 1)], axis=1)
            expected += earlier @ pm.Normal("autoregression", 0, autoregression_sigma, dims="lag")
        pm.Normal("y", expected, tau=pm.Gamma("precision", shape, rate), observed=y[order:])
    return model


def require_nonzero(design: Array, regressors: list[Any]) -> None:
    if not design.any(0).all():
        raise ValueError(f"The regressor {regressors[design.any(0).argmin()]!r} is zero throughout.")


def require_order(order: int, scans: int) -> None:
    if order > min(scans // 4, 16):
        raise ValueError(f"order must be a whole number from 0 to {min(scans // 4, 16)}, not {order!r}.")
