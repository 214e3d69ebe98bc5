"""The probability of new data: p(new | data) = E_posterior[p(new | x)] = Z(data and new) / Z(data)."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
from arviz_stats.base import array_stats
from xarray import Dataset

from bayesmodels.samplers.base import Array, ModelError, TermsAndGradient, generator, warn
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.labelled_draws import draws_for
from bayesmodels.samplers.methods.exact import solve_exactly
from bayesmodels.samplers.results import Evidence
from bayesmodels.samplers.weights import effective_size, log_mean_exp

MIN_EFFECTIVE = 50  # draws that carry the average. With fewer, its error bar is too small


@dataclass(frozen=True)
class Product:
    old: Density
    new: Density

    def log_joint(self, points: Array) -> Array:
        return self.old.log_joint(points) + self.new.log_joint(points)

    def gradient(self, points: Array) -> TermsAndGradient:
        return TermsAndGradient(*map(np.add, self.old.gradient(points), self.new.gradient(points)))


def log_predictive(
    posterior: Dataset, model: pm.Model, conjugate: pm.Model | None, doubts: tuple[str, ...]
) -> Evidence:
    """In closed form if the fitted model was ``conjugate`` and is given, and otherwise from the draws."""
    new = Density(model)
    for name in new.names:
        if name not in posterior:
            raise ModelError(f"The new model has a free variable, {name!r}, that the fit lacks.")
    draws = draws_for(model, posterior, new.names)
    is_as_fitted = all(np.array_equal(draws[name], np.concatenate(posterior[name].values)) for name in new.names)
    likelihood = new.only((), tuple(rv.name for rv in model.observed_RVs) or new.likelihood)
    if conjugate is not None:
        old, rng = Density(conjugate), generator(0)
        # The user's own Python may since have been given other data, which no copy of the model can prevent.
        if is_as_fitted and old.labels == new.labels and not old.discrete and not old.runs_users_python:
            log_z = solve_exactly(old, Product(old, likelihood), rng)[1] - solve_exactly(old, old, rng)[1]
            return Evidence(log_z=log_z, mcse=0.0, method="predictive", kind="exact")
    values = likelihood.log_joint(new.unconstrain(draws))
    log_z = float(log_mean_exp(values))
    ratios = np.exp(values - log_z).reshape(posterior.sizes["chain"], -1)
    mcse = float(ratios.std() / np.sqrt(array_stats.ess(ratios, method="mean"))) if ratios.std() else 0.0
    if not effective_size(values) > MIN_EFFECTIVE:
        doubts += ("Few draws predict the new data. Subtract the evidence of the old data from that of all the data.",)
    warn(doubts)
    return Evidence(log_z=log_z, mcse=mcse, method="predictive", kind="estimate", warnings=doubts)
