"""``reduce``: Bayesian model reduction of any fit, or of a PEB's effects."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesmodels.comparisons.nested import reduction
from bayesmodels.comparisons.nested.gaussians import Patterns, choose, gaussian_fit, normal_prior
from bayesmodels.comparisons.nested.reduction import NewPriors, Reduction, Templates
from bayesmodels.comparisons.peb.analysis import PEB
from bayesmodels.comparisons.studies.fits import OneFit, as_fitted
from bayesmodels.samplers.base import Seed, checked, generator
from bayesmodels.samplers.base.result import warned
from bayesmodels.samplers.results import Gaussian

if TYPE_CHECKING:
    import pymc as pm

    from bayesmodels.samplers.density import Density

PROBED = 32  # models whose means are checked against the true density
DECISIVE = 5.0  # nats, or odds of 150 to 1: a model that is this far behind has no weight
HARMLESS = 1.0  # nats, or odds of 3 to 1: an error that moves a Bayes factor by less than one grade


@checked
def reduce(
    fit: OneFit | PEB,
    off: Patterns | None = None,
    *,
    priors: NewPriors | None = None,
    templates: Templates | None = None,
    search: Patterns | None = None,
    model: pm.Model | None = None,
    random_seed: Seed = 0,
) -> Reduction:
    """The evidence and posterior of models that differ from a fitted one in their prior alone.

    Give one of ``off``, ``priors``, ``templates`` and ``search``. A parameter is named by its label
    (``"beta[age]"``), its variable (``"beta"``), or a pattern (``"B[Words*"``).

    Parameters
    ----------
    fit
        By any method, or one of a study's ``fits``, or a PEB. The parameters to be reduced need a Gaussian prior.
    off
        Parameters to fix at zero. The models are ``"full"`` and ``"reduced"``.
    priors
        Likewise, with a new ``(mean, sd)`` or a fixed value for each parameter.
    templates
        Several models by name, each given like ``off`` or ``priors``; or a table of models by parameters,
        with 1 for on and 0 for off.
    search
        Parameters of which to weigh every on/off pattern. Above 12 of them, the patterns are sampled.
    model
        The fit's model, if the fit was loaded from a file.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.

    Returns
    -------
    Reduction
        Each model's Bayes factor against the full one, and the average of their posteriors.

    Warns
    -----
    TrustWarning
        If the posterior is not close to the Gaussian that reduction takes it to be.

    References
    ----------
    Friston and Penny (2011). Post hoc Bayesian model selection. NeuroImage 56, 2089-2099.

    Friston, Litvak, Oswal, Razi, Stephan, van Wijk, Ziegler and Zeidman (2016). Bayesian model reduction and empirical
    Bayes for group (DCM) studies. NeuroImage 128, 413-431.

    Examples
    --------
    >>> import bayesmodels as bm
    >>> fit = bm.fit(bm.models.normal_normal([0.1, -0.2, 0.1]), "exact")
    >>> bm.reduce(fit, "mean").table["probability"].round(3).to_dict()
    {'full': 0.333, 'reduced': 0.667}
    """
    if sum(x is not None for x in (off, priors, templates, search)) != 1:
        raise ValueError("Give one of off, priors, templates and search.")
    if priors is not None and not isinstance(priors, Mapping):
        raise TypeError(f"priors maps each parameter to a value or (mean, sd), not {priors!r}.")
    fitted = as_fitted(fit.findings if isinstance(fit, PEB) else fit, model)
    full = gaussian_fit(fitted, normal_prior(fitted))
    if search is not None:
        result = reduction.search_among(full, choose(full.prior.labels, search), generator(random_seed))
    else:
        pair: Any = {"full": (), "reduced": priors if off is None else off}
        result = reduction.score(full, *reduction.template_priors(full.prior, pair if templates is None else templates))
    if fitted.density is not None and fit.gaussian is not None:
        result = replace(result, warnings=result.warnings + density_doubts(result, fitted.posterior, fitted.density()))
    return warned(result)


def density_doubts(result: Reduction, whole: Gaussian, density: Density) -> tuple[str, ...]:
    """Compare the Gaussian with the true log joint at the reduced models' means, where it is relied on."""
    if density.discrete or density.labels != whole.labels:  # there is no smooth density over these parameters
        return ()
    names = result.table["log_bayes_factor"].nlargest(PROBED).index
    where = [whole.labels.index(label) for label in result.full_prior.labels]
    shifts = np.array([result.posterior(name).mean for name in names]) - whole.mean[where]
    gradients = np.linalg.solve(result.full_posterior.covariance, shifts.T).T
    log_joint = density.log_joint(whole.mean + np.vstack([0 * whole.mean, gradients @ whole.covariance[where]]))
    errors = log_joint[1:] - log_joint[0] + (gradients * shifts).sum(axis=1) / 2
    # An error does no harm if the model is decisively beaten with it or without.
    behind = result.table["log_bayes_factor"].max() - result.table.loc[names, "log_bayes_factor"].to_numpy()
    errors = np.where(np.minimum(behind, behind - errors) < DECISIVE, np.abs(errors), 0)
    if errors.max() < HARMLESS:
        return ()
    return (
        f"The posterior is poorly described by a Gaussian: at the mean of model {names[errors.argmax()]!s}, its log "
        f"density is off by {errors.max():.3g} nats, and the Bayes factor may be too. Refit the models that matter.",
    )
