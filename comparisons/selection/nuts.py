"""Random-effects model selection as a PyMC model, sampled with NUTS.

Each draw of the frequencies is followed by a draw of the subjects' assignments. Their counts give
one Dirichlet, which is summarised exactly, so the draws are worth several times their number.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.special import gammaln

from bayesmodels.comparisons.selection import exact as group_exact
from bayesmodels.comparisons.selection.dirichlet import DirichletMixture, GroupSolution, blocks
from bayesmodels.comparisons.selection.vb import variational
from bayesmodels.samplers.base import Array
from bayesmodels.samplers.base.runtime import one_thread
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.expressions import evaluate
from bayesmodels.samplers.fit import solve
from bayesmodels.samplers.integration.plain_bridge import bridge_from_chains
from bayesmodels.samplers.results import Solution

CHAINS = 4
FREE_EXACT = 0.01  # of the exact method's limit: quicker than a bridge
WORK = 2e8  # draws per chain times cells of the table, within the limits below
MIN_DRAWS, USUAL_DRAWS = 750, 2500
MAX_VALUES = 10_000_000  # in all draws together
BATCHES = 10  # of each chain, for the Monte Carlo error


def group_model(log_z: pd.DataFrame, prior: Array) -> pm.Model:
    """The model as it is usually written."""
    with pm.Model(coords={"subject": list(log_z.index), "model": list(log_z.columns)}, model=None) as model:
        log_evidence = pm.Data("log_z", log_z.to_numpy(), dims=("subject", "model"))
        frequency = pm.Dirichlet("frequency", prior, dims="model")
        pm.Potential("subjects", pt.logsumexp(log_evidence + pt.log(frequency), axis=1), dims="subject")
    return model


def sampling_model(likelihood: Array, prior: Array) -> pm.Model:
    """The same posterior and evidence, in coordinates where NUTS takes few steps and does not diverge.

    Frequencies are Gamma variables over their sum. That sum is free to have any Gamma distribution,
    and is made as certain as the frequencies are, so that the posterior is round. Each Gamma variable
    is about the square of its coordinate, which steadies its spread; near zero it is stretched until
    even a tiny prior count leaves a gentle tail.
    """
    subjects, models = likelihood.shape
    rough = variational(likelihood, prior + 1)
    mean = rough.posterior.means()[0]
    informative = min(((rough.attributions - mean) ** 2 / mean).sum() / (models - 1), subjects)
    shape = prior.sum() + informative
    with pm.Model(model=None) as model:
        counts = pm.Data("prior", prior)
        stretch = pm.Data("stretch", np.maximum(1 / prior - 2, 0))
        centre = pm.Data("centre", np.sqrt(mean * shape))
        x = centre + pm.Flat("x", shape=counts.shape)
        log_gamma = 2 * pt.log(pt.softplus(x)) - stretch * pt.softplus(-x)
        log_slope = pt.log(2 * pt.sigmoid(x) / pt.softplus(x) + stretch * pt.sigmoid(-x))
        log_total = pt.logsumexp(log_gamma)
        frequency = pm.Deterministic("frequency", pt.exp(log_gamma - log_total))
        constant = pm.Data("constant", gammaln(prior.sum()) - gammaln(prior).sum() - gammaln(shape))
        total = pm.Data("informative", informative) * log_total - pt.exp(log_total)
        pm.Potential("dirichlet", constant + (counts * log_gamma + log_slope).sum() + total)
        pm.Potential("subjects", pt.log(pm.Data("likelihood", likelihood) @ frequency).sum())
    return model


def sample(likelihood: Array, prior: Array, draws: int | None, rng: np.random.Generator) -> GroupSolution:
    """Sample the frequencies, then the counts, and estimate the group model's evidence."""
    density = Density(sampling_model(likelihood, prior))
    with one_thread():
        chains = _run_chains(density, draws, int(WORK / likelihood.size), rng)
        (frequencies,) = evaluate(density, [density.model["frequency"]], chains.points.reshape(-1, len(prior)))
        inverse_totals = (1 / (frequencies[rows] @ likelihood.T) for rows in _batches(frequencies, likelihood))
        expected = frequencies * np.vstack([each @ likelihood for each in inverse_totals])
        counts = _draw_counts(frequencies, likelihood, rng)

        # Both average to zero over the posterior, so their sample means reveal the sampling error.
        controls = [counts - expected, prior + expected - frequencies * (prior.sum() + len(likelihood))]
        weights, sampling_error = _control_variates(np.hstack(controls))
        attributions = likelihood * sum(
            (weights[rows, None] / (frequencies[rows] @ likelihood.T)).T @ frequencies[rows]
            for rows in _batches(frequencies, likelihood)
        )
        if group_exact.cost(*likelihood.shape) < FREE_EXACT:
            log_z, log_z_error = group_exact.exact(likelihood, prior).log_z, 0.0
        else:
            log_z, log_z_error = bridge_from_chains(density, chains.points, CHAINS * BATCHES // 2, rng)
    return GroupSolution(
        posterior=DirichletMixture(prior=prior, counts=counts, weights=weights),
        attributions=attributions,
        log_z=log_z,
        log_z_error=log_z_error,
        sampling_error=sampling_error,
        diagnostics={"draws": len(counts), **chains.diagnostics},
        warnings=chains.warnings,
    )


def _run_chains(density: Density, draws: int | None, affordable: int, rng: np.random.Generator) -> Solution:
    """Left to choose, it runs again for longer if the chains mixed slowly, as under tiny prior counts."""
    count = draws or int(np.clip(affordable, MIN_DRAWS, USUAL_DRAWS))
    tune = min(count // 2 + 50, 400)
    chains = solve(density, rng, "nuts", draws=count, tune=tune, chains=CHAINS, target_accept=0.8)
    longer = min(affordable, 5 * count, MAX_VALUES // (CHAINS * density.size))
    if draws is None and longer > count and (chains.warnings or chains.diagnostics["ess_bulk"] < count):
        accept = 0.95 if chains.diagnostics["divergences"] else 0.85
        return solve(density, rng, "nuts", draws=longer, tune=1000, chains=CHAINS, target_accept=accept)
    return chains


def _batches(frequencies: Array, likelihood: Array) -> list[slice]:
    return blocks(len(frequencies), len(likelihood) // 64)


def _draw_counts(frequencies: Array, likelihood: Array, rng: np.random.Generator) -> Array:
    """For each draw, assign every subject to a model by inverting their distribution function, and count."""
    subjects, models = likelihood.shape
    columns = np.ascontiguousarray(likelihood.T)
    beyond = np.zeros((len(frequencies), models + 1), np.int32)  # subjects assigned to model k or later
    beyond[:, 0] = subjects
    for rows in blocks(len(frequencies), subjects):
        remainder = frequencies[rows] @ columns
        remainder *= rng.random(remainder.shape)
        for k in range(models - 1):
            remainder -= frequencies[rows, k, None] * columns[k]
            beyond[rows, k + 1] = (remainder >= 0).sum(axis=1)
    return -np.diff(beyond, axis=1)


def _control_variates(controls: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Weights under which the controls' means are zero, and the standard error of a mean under them."""
    count = len(controls)
    # Regressing on many controls with few draws would add more noise than it removes.
    controls = controls[:, controls.std(axis=0) > 1e-6] if count > 30 * controls.shape[1] else controls[:, :0]
    design = np.column_stack([np.ones(count), controls / controls.std(axis=0)])
    regress = np.linalg.pinv(design.T @ design, rcond=1e-10, hermitian=True) @ design.T
    weights = np.maximum(regress[0], 0)  # the intercept of a regression is a weighted mean

    def sampling_error(values: Array) -> Array:
        residuals = values - design @ (regress @ values)
        means = np.array([batch.mean(axis=0) for batch in np.array_split(residuals, CHAINS * BATCHES)])
        return means.std(axis=0, ddof=1) / np.sqrt(len(means))

    return weights / weights.sum(), sampling_error
