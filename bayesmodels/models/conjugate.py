"""The conjugate pairs. ``bm.fit(model, "exact")`` gives each one's posterior and evidence in closed form."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from bayesmodels.models.inputs import codes, numbers, require_finite, require_length, require_positive, whole_numbers
from bayesmodels.samplers.base import NonNegative, checked


def beta_binomial(successes: ArrayLike, trials: ArrayLike = 1, *, alpha: float = 1, beta: float = 1) -> pm.Model:
    """One ``rate`` of success with a Beta prior, for counts out of ``trials`` or for zeros and ones.

    Parameters
    ----------
    successes, trials
        Counts, and how many trials each is out of.
    alpha, beta
        The prior's counts of successes and failures.

    Returns
    -------
    pm.Model
        It observes ``successes``.

    References
    ----------
    Gelman, Carlin, Stern, Dunson, Vehtari and Rubin (2013). Bayesian Data Analysis, third edition. CRC Press.

    Examples
    --------
    >>> import bayesmodels as bm
    >>> bm.fit(beta_binomial(7, 10), "exact").closed_forms["rate"]
    beta(a=8, b=4)
    """
    successes, trials = whole_numbers(successes, "successes"), whole_numbers(trials, "trials")
    require_positive(alpha=alpha, beta=beta)
    require_length(len(successes), "counts", trials=trials)
    if (successes > trials).any():
        raise ValueError("There are more successes than trials.")
    with pm.Model(model=None) as model:
        pm.Binomial("successes", trials, pm.Beta("rate", alpha, beta), observed=successes)
    return model


def gamma_poisson(counts: ArrayLike, exposure: ArrayLike = 1, *, shape: float = 1, rate: float = 1) -> pm.Model:
    """An ``intensity`` of events for each unit of ``exposure``, with the prior Gamma(shape, rate).

    Parameters
    ----------
    counts, exposure
        Numbers of events, and the time or size that each was counted over.
    shape, rate
        The prior is worth ``shape`` events in an exposure of ``rate``.

    Returns
    -------
    pm.Model
        It observes ``counts``.

    References
    ----------
    Gelman, Carlin, Stern, Dunson, Vehtari and Rubin (2013). Bayesian Data Analysis, third edition. CRC Press.
    """
    counts, exposure = whole_numbers(counts, "counts"), numbers(exposure, "exposure")
    require_positive(exposure=exposure, shape=shape, rate=rate)
    require_length(len(counts), "counts", exposure=exposure)
    with pm.Model(model=None) as model:
        pm.Poisson("counts", pm.Gamma("intensity", shape, rate) * exposure, observed=counts)
    return model


def dirichlet_multinomial(counts: ArrayLike, *, concentration: ArrayLike = 1) -> pm.Model:
    """The ``probabilities`` of some categories, from a count of each, with a Dirichlet prior.

    Parameters
    ----------
    counts
        One for each category.
    concentration
        The prior's count, for all categories or for each.

    Returns
    -------
    pm.Model
        It observes ``counts``.

    References
    ----------
    Gelman, Carlin, Stern, Dunson, Vehtari and Rubin (2013). Bayesian Data Analysis, third edition. CRC Press.
    """
    counts = whole_numbers(counts, "counts")
    require_positive(concentration=concentration)
    require_length(len(counts), "categories", concentration=concentration)
    with pm.Model(model=None) as model:
        probabilities = pm.Dirichlet("probabilities", np.full(len(counts), concentration, float))
        pm.Multinomial("counts", counts.sum(), probabilities, observed=counts)
    return model


def normal_normal(y: ArrayLike, sigma: ArrayLike = 1, *, prior_mean: float = 0, prior_sigma: float = 1) -> pm.Model:
    """A ``mean`` with a normal prior, seen through noise of known SD. Precisions add.

    Parameters
    ----------
    y, sigma
        The observations, and the SD of their noise: one for all, or one for each.
    prior_mean, prior_sigma
        The prior's mean and SD.

    Returns
    -------
    pm.Model
        It observes ``y``.

    References
    ----------
    Gelman, Carlin, Stern, Dunson, Vehtari and Rubin (2013). Bayesian Data Analysis, third edition. CRC Press.
    """
    y = numbers(y, "y")
    require_positive(sigma=sigma, prior_sigma=prior_sigma)
    require_finite(prior_mean=prior_mean)
    require_length(len(y), "observations", sigma=sigma)
    with pm.Model(model=None) as model:
        pm.Normal("y", pm.Normal("mean", prior_mean, prior_sigma), np.asarray(sigma), observed=y)
    return model


@checked
def normal_gamma(
    y: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    prior_mean: float = 0,
    kappa: NonNegative = 1,
    shape: NonNegative = 1,
    rate: NonNegative = 1,
) -> pm.Model:
    """A normal distribution of unknown ``mean`` and ``precision``, or one for each group.

    Parameters
    ----------
    y, groups
        The observations, and a label for each. Groups are sorted, along the dimension ``group``.
    prior_mean, kappa
        The mean's prior is normal, with precision ``kappa * precision``: it is worth ``kappa`` observations.
    shape, rate
        The precision's prior is Gamma. With ``kappa = shape = rate = 0`` the prior is the uninformative
        limit: each mean is then Student t with n degrees of freedom, and there is no evidence.

    Returns
    -------
    pm.Model
        It observes ``y``.

    References
    ----------
    Gelman, Carlin, Stern, Dunson, Vehtari and Rubin (2013). Bayesian Data Analysis, third edition. CRC Press.
    """
    y = numbers(y, "y")
    require_finite(prior_mean=prior_mean)
    group, labels = (..., None) if groups is None else codes(groups, "groups")
    if groups is not None and np.size(groups) != len(y):
        raise ValueError(f"There are {np.size(groups)} group labels for {len(y)} observations.")
    dims = None if labels is None else "group"
    with pm.Model(coords={"group": labels} if dims else None, model=None) as model:
        # In the limit a density loses its constant, and keeps its dependence on the precision.
        if shape and rate:
            precision = pm.Gamma("precision", shape, rate, dims=dims)
        else:
            precision = pm.HalfFlat("precision", dims=dims)
            pm.Potential("precision_limit", (shape - 1) * pt.log(precision) - rate * precision)
        if kappa:
            mean = pm.Normal("mean", prior_mean, tau=kappa * precision, dims=dims)
        else:
            mean = pm.Flat("mean", dims=dims)
            pm.Potential("mean_limit", pt.log(precision) / 2)
        pm.Normal("y", mean[group], tau=precision[group], observed=y)
    return model
