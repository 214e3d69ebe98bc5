"""``fit``: run a method on a model, and label what it returns."""

import time
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import pymc as pm
from arviz_base import dict_to_dataset
from pymc.backends.arviz import find_constants
from xarray import Dataset, DataTree

from bayesmodels.samplers.base import Array, ModelError, Seed, check_options, checked, generator
from bayesmodels.samplers.base.result import warned
from bayesmodels.samplers.base.runtime import one_thread
from bayesmodels.samplers.density import Density, Roles
from bayesmodels.samplers.engine.expressions import deterministics
from bayesmodels.samplers.engine.labelled_draws import coords_and_dims
from bayesmodels.samplers.engine.snapshot import model_and_setting, snapshot
from bayesmodels.samplers.integration.prior_mass import normalise, prior_mass
from bayesmodels.samplers.methods.belief_propagation import belief_propagation
from bayesmodels.samplers.methods.coordinate_ascent import coordinate_ascent
from bayesmodels.samplers.methods.em import em
from bayesmodels.samplers.methods.exact import exact
from bayesmodels.samplers.methods.expectation_propagation import expectation_propagation
from bayesmodels.samplers.methods.full_rank import full_rank
from bayesmodels.samplers.methods.gibbs import gibbs
from bayesmodels.samplers.methods.grid import grid
from bayesmodels.samplers.methods.laplace import laplace
from bayesmodels.samplers.methods.mean_field import mean_field
from bayesmodels.samplers.methods.metropolis import metropolis
from bayesmodels.samplers.methods.nuts import nuts
from bayesmodels.samplers.methods.posterior_mode import posterior_mode
from bayesmodels.samplers.methods.rejection import rejection
from bayesmodels.samplers.methods.smc import smc
from bayesmodels.samplers.methods.variational_laplace import variational_laplace
from bayesmodels.samplers.posterior import Fit
from bayesmodels.samplers.results import Findings, Solution, doubted

METHODS: dict[str, Callable[..., Solution]] = {
    "nuts": nuts,
    "smc": smc,
    "metropolis": metropolis,
    "gibbs": gibbs,
    "rejection": rejection,
    "exact": exact,
    "grid": grid,
    "map": posterior_mode,
    "em": em,
    "laplace": laplace,
    "variational_laplace": variational_laplace,
    "mean_field": mean_field,
    "full_rank": full_rank,
    "coordinate_ascent": coordinate_ascent,
    "expectation_propagation": expectation_propagation,
    "belief_propagation": belief_propagation,
}
MAX_NUMBERS = 2**29  # in all the draws of a fit, which is 4 GB


@checked
def fit(
    model: pm.Model | str | None = None,
    method: str | None = None,
    *,
    potentials: Roles = None,
    random_seed: Seed = None,
    **options: Any,
) -> Fit:
    """Find a model's posterior.

    Parameters
    ----------
    model
        Any PyMC or Bambi model. Inside a ``with`` block it may be left out. It is not changed.
    method
        A sampler (``"nuts"``, the default, ``"smc"``,
        ``"metropolis"``, ``"gibbs"``, ``"rejection"``), an exact
        route (``"exact"``, ``"grid"``, ``"belief_propagation"``), a point estimate (``"map"``, ``"em"``)
        or an approximation (``"laplace"``, ``"variational_laplace"``, ``"mean_field"``,
        ``"full_rank"``, ``"coordinate_ascent"``, ``"expectation_propagation"``).
    potentials
        ``"prior"`` or ``"likelihood"``, for all Potentials or by name. The posterior is the same either way.
    random_seed
        One seed gives one result.
    **options
        The method's own, such as ``draws``. Each is described under its method, in ``bayesmodels.samplers.methods``.

    Returns
    -------
    Fit
        The posterior's draws, with whatever else the method finds, such as an evidence or closed forms.

    Raises
    ------
    ModelError
        If the method cannot serve this model.

    Examples
    --------
    >>> import bayesmodels as bm, pymc as pm
    >>> with pm.Model() as model:
    ...     _ = pm.Binomial("heads", 10, pm.Beta("rate", 1, 1), observed=7)
    >>> round(bm.fit(model, "grid").evidence.log_z, 4)  # log(1 / 11)
    -2.3979
    """
    return warned(quiet_fit(*model_and_setting(model, method, "nuts"), potentials, generator(random_seed), options))


def quiet_fit(
    model: pm.Model, method: str, potentials: Roles, rng: np.random.Generator, options: Mapping[str, Any]
) -> Fit:
    """:func:`fit`, raising no warning itself."""
    started = time.perf_counter()
    model = snapshot(model)
    density, refusal = Density(model, potentials), ""
    with one_thread():
        solution = solve(density, rng, method, **options)
        if solution.evidence is not None:
            try:
                solution = normalise(solution, density, prior_mass(density, rng), rng)
            except ModelError as error:  # the posterior stands where only the evidence is undefined
                solution, refusal = normalise(solution, density, None, rng), str(error)
        idata = _label(density, solution)
    findings = {field.name: getattr(solution, field.name) for field in fields(Findings)}
    seconds = time.perf_counter() - started
    return Fit(method=method, idata=idata, seconds=seconds, refusal=refusal, model=model, **findings)


def solve(density: Density, rng: np.random.Generator, method: str, **options: Any) -> Solution:
    """Run a method by name. Its evidence is the integral of the density as written, before ``normalise``."""
    function = checked_method(method, options)
    if not density.names:
        raise ModelError("The model has no free variable, so it has no posterior. bm.evidence gives its evidence.")
    settings = (function.__kwdefaults__ or {}) | options
    if (kept := (settings.get("draws") or 1) * settings.get("chains", 1) * density.size) > MAX_NUMBERS:
        raise ModelError(f"The draws of {density.size:,} parameters would take {8 * kept / 1e9:.0f} GB. Ask for fewer.")
    return doubted(function(density, rng, **options), density.doubts)


def checked_method(method: str, options: Mapping[str, Any]) -> Callable[..., Solution]:
    """A method's function, once its name and options are found to be valid."""
    if method not in METHODS:
        raise ValueError(f"Unknown method {method!r}. The methods are {', '.join(METHODS)}.")
    check_options(METHODS[method], method, options)
    return METHODS[method]


def _label(density: Density, solution: Solution) -> DataTree:
    model = density.model
    layout, points = solution.points.shape[:2], solution.points.reshape(-1, density.size)
    values = density.constrain(points) | deterministics(density, model.deterministics, points)
    coords, dims = coords_and_dims(model)

    def dataset(arrays: dict[str, Array], sample_dims: list[str]) -> Dataset:
        return dict_to_dataset(arrays, coords=coords, dims=dims, sample_dims=sample_dims, check_conventions=False)

    groups = {
        "posterior": dataset({name: x.reshape(*layout, *x.shape[1:]) for name, x in values.items()}, ["chain", "draw"]),
        "sample_stats": dataset(solution.stats, ["chain", "draw"]),
        "observed_data": dataset(density.observations, []),
        "constant_data": dataset(find_constants(model), []),
    }
    return DataTree.from_dict({name: group for name, group in groups.items() if group.data_vars})
