"""Empirical Bayes: set hyperparameters h to the values that maximise the evidence.

Draws of the other parameters at one value h0 give the evidence at every nearby value,

    Z(h) / Z(h0) = E[p(y, x | h) / p(y, x | h0)],

as a smooth function that an optimiser can climb (Geyer and Thompson, 1992). It is penalised where
the weights grow uneven, and the draws are renewed at its peak until that no longer moves. Such steps
are short, so they start from the peak of Laplace's approximation to the evidence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pandas as pd
import pymc as pm
from scipy import optimize

from bayesmodels.samplers.base import Array, ModelError, Seed, as_list, checked, element_labels, generator
from bayesmodels.samplers.base.result import Parts, Result, warned
from bayesmodels.samplers.base.runtime import one_thread
from bayesmodels.samplers.density import Density, Roles
from bayesmodels.samplers.engine.snapshot import model_and_setting, snapshot
from bayesmodels.samplers.evidence import quiet_evidence
from bayesmodels.samplers.integration.budget import Aim, Budget
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.integration.integrate import integrate
from bayesmodels.samplers.numerics.optimise import climb, holding
from bayesmodels.samplers.results import Evidence
from bayesmodels.samplers.weights import log_mean_exp, normalised

PENALTY = 0.1  # nats for each factor of e lost in effective sample size; 0.5 would make this the EM algorithm
SETTLED = 0.001  # nats gained by a round, for each hyperparameter
MAX_ROUNDS = 50
MAX_APPROXIMATED = 1000  # other parameters, beyond which Laplace's approximation costs more than it saves


@dataclass(frozen=True, kw_only=True, repr=False)
class EmpiricalBayes(Result):
    """The result of :func:`empirical_bayes`.

    Attributes
    ----------
    values
        The best value of each hyperparameter.
    evidence
        The evidence there. It is labelled an approximation, because it pays no price for the tuning.
    model
        A copy of the model with the hyperparameters fixed, ready for ``fit``.
    """

    values: dict[str, Array]
    evidence: Evidence
    path: pd.DataFrame
    warnings: tuple[str, ...] = ()
    model: pm.Model | None = field(default=None, compare=False, metadata={"saved": False})

    @property
    def table(self) -> pd.DataFrame:
        """The best value of each scalar hyperparameter."""
        names = (element_labels(name, [*map(range, np.shape(value))]) for name, value in self.values.items())
        return pd.DataFrame({"value": np.concatenate([*map(np.ravel, self.values.values())])}, [*chain(*names)])

    def _parts(self) -> Parts:
        return ["Empirical Bayes", self.table, *self.evidence._parts()]


@checked
def empirical_bayes(
    model: pm.Model | str | Sequence[str] | None = None,
    hyperparameters: str | Sequence[str] | None = None,
    *,
    potentials: Roles = None,
    random_seed: Seed = None,
) -> EmpiricalBayes:
    """Choose some free variables by maximising the evidence.

    Parameters
    ----------
    model
        Any PyMC or Bambi model. Inside a ``with`` block it may be left out.
    hyperparameters
        The free variables to choose. Their priors only set their range and starting point, so ``pm.HalfFlat`` will
        do for a scale.
    potentials
        ``"prior"`` or ``"likelihood"``, for all Potentials or by name.
    random_seed
        One seed gives one result.

    Returns
    -------
    EmpiricalBayes
        The best values, the evidence there, and the model with them fixed.

    References
    ----------
    Geyer and Thompson (1992). Constrained Monte Carlo maximum likelihood for dependent data. Journal of the Royal
    Statistical Society B 54, 657-699.

    Examples
    --------
    >>> import bayesmodels as bm, pymc as pm
    >>> with pm.Model():
    ...     effects = pm.Normal("effects", 0, pm.HalfFlat("spread"), shape=4)
    ...     _ = pm.Normal("y", effects, 3, observed=[5, -5, 5, -5])
    ...     best = bm.empirical_bayes("spread", random_seed=1)
    >>> round(float(best.values["spread"]))  # the square root of 5² - 3²
    4
    """
    model, hyperparameters = model_and_setting(model, hyperparameters, ())
    names = as_list(hyperparameters)
    model = snapshot(model)
    density, rng = Density(model, potentials), generator(random_seed)
    density.require_continuous("empirical_bayes")
    for name in names or ("",):
        if name not in density.names:
            raise ModelError(
                f"{name!r} is not one of the free variables, {', '.join(density.names)}. To choose a constant, "
                "make it a pm.Flat or pm.HalfFlat variable."
            )
    given = density.only(tuple(name for name in density.prior if name not in names), density.likelihood)
    columns = density.columns(*names)
    others = np.setdiff1d(np.arange(density.size), columns)
    point, steps = density.initial_point.copy(), []

    def values_at(point: Array) -> dict[str, Array]:
        return {name: value[0] for name, value in density.constrain(point[None]).items() if name in names}

    def posterior_at(point: Array) -> tuple[float, Array]:
        """The log evidence at these hyperparameters, and whole points with the others drawn given them."""
        if not others.size:
            return given.log_joint(point[None])[0], point[None].copy()
        inner = Density(pm.do(model, values_at(point)), potentials)
        solution = integrate(Integrand(inner, Budget(10)), rng, "auto", Aim(0.02), draws=4000)
        assert solution.evidence is not None
        draws = np.tile(point, (solution.points.shape[1], 1))
        draws[:, density.columns(*inner.names)] = solution.points[0]
        return solution.evidence.log_z, draws

    doubts: tuple[str, ...] = (f"The evidence was still rising after {MAX_ROUNDS} rounds.",)
    with one_thread():
        if 0 < others.size <= MAX_APPROXIMATED:
            point = _laplace_peak(given, point, columns, others)
        for _ in range(MAX_ROUNDS):
            log_z, draws = posterior_at(point)
            steps.append([log_z, *point[columns]])
            point[columns], gain = _climb(given, draws, columns)
            if gain < SETTLED * len(columns):
                doubts = ()
                break
        fixed = pm.do(model, values := values_at(point))
        found = quiet_evidence(Density(fixed, potentials), rng, "auto", {})
    doubts += density.doubts + found.warnings
    path = pd.DataFrame(steps, columns=["log_z", *[density.labels[i] for i in columns]])
    found = replace(found, method="empirical_bayes", kind="approximation", warnings=doubts)
    return warned(EmpiricalBayes(values=values, evidence=found, path=path, warnings=doubts, model=fixed))


def _laplace_peak(density: Density, start: Array, columns: Array, others: Array) -> Array:
    """The point where Laplace's evidence is highest, found by line searches that are indifferent to units."""
    best, highest = start.copy(), -np.inf

    def loss(values: Array) -> float:
        nonlocal highest
        point = best.copy()
        point[columns] = values
        peak = climb(holding(density.gradient, point, others), best[others], approach=False)
        log_z = peak.log_mass
        if not (peak.converged and np.isfinite(log_z)):
            return 1e100
        if log_z > highest:
            highest, best[columns], best[others] = log_z, values, peak.point
        return -log_z

    with np.errstate(all="ignore"):
        optimize.minimize(loss, start[columns], method="Powell", options={"xtol": 1e-3, "ftol": 1e-5, "maxfev": 300})
    return best


def _climb(density: Density, draws: Array, columns: Array) -> tuple[Array, float]:
    """The best hyperparameters that these draws can vouch for, and the gain in log evidence."""
    log_prior, log_likelihood, gradient = density.gradient(draws)
    start, before = draws[0, columns].copy(), log_prior + log_likelihood
    scale = 1 / np.maximum(np.sqrt((gradient[:, columns] ** 2).mean(0)), 1e-6)

    def loss(shift: Array) -> tuple[float, Array]:
        draws[:, columns] = start + scale * shift
        log_prior, log_likelihood, gradient = density.gradient(draws)
        change = log_prior + log_likelihood - before
        if not np.isfinite(change).any():
            return 1e100, np.zeros_like(shift)
        value = (1 + 2 * PENALTY) * log_mean_exp(change) - PENALTY * log_mean_exp(2 * change)
        weights = (1 + 2 * PENALTY) * normalised(change) - 2 * PENALTY * normalised(2 * change)
        return -float(value), -scale * (weights @ np.nan_to_num(gradient[:, columns]))

    best = optimize.minimize(loss, np.zeros(len(columns)), jac=True, method="L-BFGS-B")
    return start + scale * best.x, -best.fun
