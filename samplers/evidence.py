"""``evidence``: the probability of the data under a model, with an error bar, or the reason why there is none."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm

from bayesmodels.samplers.base import Count, ModelError, Positive, Seed, check_options, checked, generator, warn
from bayesmodels.samplers.base.meter import Meter, refusing_overruns
from bayesmodels.samplers.base.runtime import one_thread
from bayesmodels.samplers.density import Density, Roles, check_roles
from bayesmodels.samplers.engine.snapshot import model_and_setting
from bayesmodels.samplers.fit import METHODS, checked_method, solve
from bayesmodels.samplers.integration.budget import TOLERANCE, Aim, limited, longest_run
from bayesmodels.samplers.integration.integrand import require_integrable
from bayesmodels.samplers.integration.integrate import within_budget
from bayesmodels.samplers.integration.prior_mass import normalise, prior_mass
from bayesmodels.samplers.methods.criteria import criterion
from bayesmodels.samplers.results import Evidence, Solution, doubted

ESTIMATORS = ("auto", "importance", "bridge", "smc")
CRITERIA = ("bic", "aic")
WITHOUT_EVIDENCE = ("nuts", "metropolis", "gibbs", "map", "em")
STUDY_AIM = Aim(0.0025, enough=0.015, quick=True)


@checked
def evidence(
    model: pm.Model | str | None = None,
    method: str | None = None,
    *,
    idata: Any = None,
    tolerance: Positive | None = None,
    budget: Positive | None = None,
    max_calls: Count | None = None,
    cores: Count | None = None,
    potentials: Roles = None,
    progressbar: bool = True,
    random_seed: Seed = None,
    **options: Any,
) -> Evidence:
    """Estimate ``log p(data | model)``, the integral of the likelihood over the prior.

    Parameters
    ----------
    model
        Any PyMC or Bambi model with proper priors. Inside a ``with`` block it may be left out. It is not changed.
    method
        ``"auto"``, the default, chooses among the estimators ``"importance"``, ``"bridge"`` and ``"smc"`` (which
        takes ``start="prior"`` or ``"reference"``). ``"bic"``, ``"aic"`` and any method of ``fit`` that
        has an evidence, such as ``"laplace"`` or ``"exact"``, are labelled by ``kind``.
    idata
        Posterior draws from any sampler, to which the bridge's first proposal is fitted.
    tolerance
        The Monte Carlo error to aim for, in nats. The default is 0.002.
    budget
        About how many CPU seconds to allow. The default is 30, or a tenth of the number of parameters
        if that is more. No run takes over twice as long.
    max_calls
        How often the likelihood may be evaluated. Without ``budget``, it is the only limit, and makes a run
        of your own Python function repeatable. ``diagnostics["calls"]`` counts the calls of such a function.
    cores
        How many processes share a long run. The default is all that the machine allows, or one for your own
        Python function. The result does not depend on it, unless the clock ends the run.
    potentials
        ``"prior"`` or ``"likelihood"``, for all Potentials or by name. A model with no observed
        variable needs none: its Potentials are its likelihood.
    progressbar
        Whether a run that lasts over two seconds shows its progress.
    random_seed
        One seed gives one result, unless the clock ends the run.
    **options
        The method's own.

    Returns
    -------
    Evidence
        The log evidence in nats, with its Monte Carlo error.

    Raises
    ------
    ModelError
        If the model has no evidence or does not determine it, if the draws are not its own,
        or if the budget ends before there is any estimate.

    Warns
    -----
    TrustWarning
        If the checks leave a doubt about the number. Its error bar is then widened.

    References
    ----------
    Meng and Wong (1996). Simulating ratios of normalizing constants via a simple identity. Statistica Sinica 6,
    831-860.

    Del Moral, Doucet and Jasra (2006). Sequential Monte Carlo samplers. Journal of the Royal Statistical Society B
    68, 411-436.

    Examples
    --------
    >>> import bayesmodels as bm, pymc as pm
    >>> with pm.Model() as model:
    ...     _ = pm.Binomial("heads", 10, pm.Beta("rate", 1, 1), observed=7)
    >>> round(bm.evidence(model, random_seed=1).log_z, 2)  # log(1 / 11)
    -2.4
    """
    model, method = model_and_setting(model, method, "auto")
    given = {"idata": idata, "tolerance": tolerance, "budget": budget, "max_calls": max_calls}
    options |= {name: value for name, value in given.items() if value is not None}
    check_estimate(method, options)
    options |= {"progressbar": progressbar, "cores": cores}
    meter = Meter(longest_run(budget, max_calls), max_calls or np.inf)
    with refusing_overruns():
        density = Density(model, potentials, meter if method in ESTIMATORS else None)
    result = quiet_evidence(density, generator(random_seed), method, options)
    warn(result.warnings)
    return result


def quiet_evidence(density: Density, rng: np.random.Generator, method: str, options: dict[str, Any]) -> Evidence:
    """:func:`evidence`, raising no warning itself."""
    with one_thread():
        result = estimate(density, rng, method, **options).evidence
    assert result is not None
    return result


def estimate(
    density: Density,
    rng: np.random.Generator,
    method: str = "auto",
    *,
    quick: bool = False,
    progressbar: bool = True,
    cores: int | None = 1,
    **options: Any,
) -> Solution:
    """The evidence, with posterior points. ``quick`` is for the many small fits of a study."""
    check_estimate(method, options)
    if method in CRITERIA:  # which owe nothing to the prior
        return normalise(doubted(criterion(density, rng, method), density.doubts), density, (0.0, 0.0), rng)
    if method in ESTIMATORS:
        require_integrable(density)
        with limited(density, options.get("budget"), options.get("max_calls"), 1 if quick else cores):
            mass = prior_mass(density, rng)
            usual = STUDY_AIM if quick else Aim(TOLERANCE)
            solution = within_budget(density, rng, method, usual, progressbar and not quick, **options)
            return _with_calls(normalise(doubted(solution, density.doubts), density, mass, rng), density.meter.calls)
    mass = prior_mass(density, rng)
    if not density.size:
        solution = within_budget(density, rng, "auto", Aim(TOLERANCE))
    else:
        solution = solve(density, rng, method, **options)
    if solution.evidence is None:
        raise ModelError(f"{method} gave no evidence for {', '.join(map(repr, density.names))}. Use 'auto'.")
    return normalise(solution, density, mass, rng)


def _with_calls(solution: Solution, calls: int) -> Solution:
    found = solution.evidence
    if not (calls and found):
        return solution
    return replace(solution, evidence=replace(found, diagnostics=found.diagnostics | {"calls": calls}))


def check_estimate(method: str, options: Mapping[str, Any]) -> None:
    """Refuse a method that gives no evidence, and options that are invalid or that it would ignore."""
    known = (*ESTIMATORS, *CRITERIA, *[name for name in METHODS if name not in (*WITHOUT_EVIDENCE, "smc")])
    if method not in known:
        raise ValueError(f"{method!r} gives no evidence. The methods that do are {', '.join(known)}.")
    check_roles(options.get("potentials"))
    own = {name: value for name, value in options.items() if name not in ("potentials", "progressbar")}
    if method not in ESTIMATORS + CRITERIA:
        checked_method(method, own)
        return
    check_options(within_budget if method in ESTIMATORS else criterion, method, own)
    if method == "importance" and (unused := sorted(own.keys() & {"idata", "start"})):
        raise TypeError(f"importance draws from a proposal of its own, and takes no {unused[0]}=. Use 'auto'.")
