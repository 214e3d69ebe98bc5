"""A specification as a PyMC model, and what it predicts."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesmodels.dcm.integrator import Experiment, experiment, prediction, reflect, schedule
from bayesmodels.dcm.matlab import SPM_ECHO_TIME
from bayesmodels.dcm.specification import FIELDS, Specification
from bayesmodels.dcm.spm_route import Priors, spm_route
from bayesmodels.samplers.base import Array, ModelError, Seed, checked, generator, warn
from bayesmodels.samplers.posterior import Fit
from bayesmodels.samplers.results import Findings

if TYPE_CHECKING:
    import pymc as pm

type Like = Literal["spm"] | None

# The noise's log precision: an SD of 0.4% is typical, and 0.01% to 20% are within two prior SDs.
NOISE_MEAN, NOISE_VARIANCE = 2.0, 16.0
CONFOUND_VARIANCE = 1e8
SPM_RANGE = 4.0
MAX_SD = 10.0  # percent; the balloon model saturates below this
MIN_SD = 0.02  # percent; as a fraction it is 2%, which few regions exceed
MAX_STEP, MAX_GATED_STEP = 0.46, 0.26  # seconds; each keeps the error in BOLD near 1e-4


def arrange(spec: Specification, values: Mapping[str, Array], spm: bool, mirrors: Array) -> Experiment:
    """The specification as the integrator's arrays, with its parameters at ``values``."""
    scans, n = spec.bold.shape
    gated = (spec.prior_variance["D"] > 0) | (values["D"] != 0)
    gates = np.argwhere(gated)
    own = gates[:, 0] == gates[:, 1]
    gates[:, 1] += own * spec.two_state * n * (5 if spm else 3)  # self-inhibition acts through w
    theta, free = np.empty(0), []
    for field in FIELDS:
        kept = gated if field == "D" else np.ones(values[field].shape, bool)
        position = len(theta) + np.cumsum(kept).reshape(kept.shape) - 1
        free += [position[index] for index in spec.entries(field).values()]
        theta = np.append(theta, values[field][kept])
    slices = np.maximum(np.floor(spec.delays / spec.dt + 0.5), 1).astype(int) - 1
    read_at = slices[:, None] - (-np.arange(scans) * len(spec.inputs) // scans)
    longest = MAX_GATED_STEP if len(gates) else spec.repetition_time * 1.01 if spm else MAX_STEP
    patterns, steps, samples, tick = schedule(spec.inputs.to_numpy(float), spec.dt, read_at, longest)
    settings = np.array([tick, SPM_ECHO_TIME if spm else spec.echo_time, spm, spec.two_state], float)
    gates = np.column_stack([gates, own | spec.two_state])
    return experiment([theta, np.array(free, int), gates, patterns, steps, samples, mirrors, settings])


def confound_mirrors(confounds: Array) -> tuple[Array, Array]:
    """Householder reflections that turn the confounds' principal axes into the first few coordinates.

    Also returns the prior variance that the confounds add to each coordinate.
    """
    axes, lengths, _ = np.linalg.svd(confounds, full_matrices=False)
    rank = int(np.sum(lengths > 1e-12 * lengths.max(initial=0)))
    packed, _ = np.linalg.qr(axes[:, :rank], mode="raw")
    mirrors = np.triu(packed, 1) + np.eye(*packed.shape)
    variance = np.append(CONFOUND_VARIANCE * lengths[:rank] ** 2, np.zeros(len(confounds) - rank))
    return np.ascontiguousarray(mirrors / np.linalg.norm(mirrors, axis=1, keepdims=True)), variance


def prepared(spec: Specification, spm: bool) -> Array:
    """The time series that the model explains, regions by scans."""
    bold = np.array((spec.bold - spec.bold.mean()).to_numpy(float).T, order="C")
    if flat := [region for region, series in zip(spec.regions, bold, strict=True) if np.ptp(series) == 0]:
        raise ModelError(f"The time series of {flat[0]!r} is constant. Give data, as in spec.with_bold(simulated).")
    return bold * SPM_RANGE / max(np.ptp(bold), SPM_RANGE) if spm else bold


@checked
def model(spec: Specification, like: Like = None) -> pm.Model:
    """A dynamic causal model for fMRI, as a PyMC model.

    Parameters
    ----------
    spec
        From ``specify`` or ``read``.
    like
        By default, the published equations with the specification's echo time and a wide prior on the noise.
        ``"spm"`` gives SPM's model: its bilinear expansion, echo time of 0.04 s, scaled data and noise prior.
        ``variational_laplace`` then also stops where SPM does, unless it is given ``converge=True``.

    Returns
    -------
    pm.Model
        For any method of :func:`fit`. ``variational_laplace`` is the usual one.

    Raises
    ------
    ModelError
        If the time series are constant, or plainly not in percent signal change.

    Notes
    -----
    The variables are ``A``, ``B``, ``C`` and ``D`` (their free entries, named by arrows), ``transit``,
    ``decay``, ``epsilon`` and the noise's ``log_precision``.

    The confounds' coefficients are integrated out exactly. To that end the observed ``bold`` is the time
    series in a rotated basis, whose first coordinates span the confounds and have their variance added.
    ``predict`` turns it back into scans.

    References
    ----------
    Friston, Harrison and Penny (2003). Dynamic causal modelling. NeuroImage 19, 1273-1302.

    Stephan, Weiskopf, Drysdale, Robinson and Friston (2007). Comparing hemodynamic models with DCM. NeuroImage 38,
    387-401.

    Stephan, Kasper, Harrison, Daunizeau, den Ouden, Breakspear and Friston (2008). Nonlinear dynamic causal models for
    fMRI. NeuroImage 42, 649-662.

    Marreiros, Kiebel and Friston (2008). Dynamic causal modelling for fMRI: a two-state model. NeuroImage 39, 269-278.
    """
    import pymc as pm
    import pytensor.tensor as pt

    from bayesmodels.dcm.op import Bold
    from bayesmodels.samplers.methods.variational_laplace import Route

    if not isinstance(spec, Specification):
        raise TypeError("model takes one Specification. From a GCM, choose one: specs[subject][model].")
    spm = like == "spm"
    if spm and len(spec.regions) > spec.spm_max_regions:
        raise ModelError(
            f"Above {spec.spm_max_regions} regions SPM confines A to the data's leading modes, which is not "
            "modelled. Use the default model, or match SPM's options.maxnodes with "
            f"dataclasses.replace(spec, spm_max_regions={len(spec.regions)})."
        )
    series = prepared(spec, spm)
    mirrors, confound_variance = confound_mirrors(spec.confounds)
    arrays = arrange(spec, spec.prior_mean, spm, mirrors)
    bold = series.copy()
    reflect(bold, mirrors, 1)
    if (spread := bold[:, len(mirrors) :].std(axis=1)).max() > MAX_SD:
        raise ModelError(
            f"The time series of {spec.regions[spread.argmax()]!r} has an SD of {spread.max():.3g}, which no BOLD "
            "response reaches. Give it in percent signal change: 100 * (y / y.mean() - 1)."
        )
    if spread.max() < MIN_SD and not spm:
        raise ModelError(
            f"No time series has an SD above {spread.max():.2g}, which is less than any scanner's noise. "
            "Give them in percent signal change, not as fractions: 100 * (y / y.mean() - 1)."
        )
    noise_prior = spec.spm_noise if spm else (NOISE_MEAN, NOISE_VARIANCE)
    noise_mean, noise_variance = (np.full(len(bold), value, float) for value in noise_prior)
    with pm.Model(coords={"region": spec.regions, "component": range(bold.shape[1])}, model=None) as dcm:
        values = []
        for field in FIELDS:
            if entries := spec.entries(field):
                index, dims = tuple(np.array(list(entries.values()), int).T), None
                if index:
                    dcm.add_coord(dims := f"{field}_entry", list(entries))
                mean, sd = spec.prior_mean[field][index], np.sqrt(spec.prior_variance[field][index])
                values.append(pt.atleast_1d(pm.Normal(field, mean, sd, dims=dims)))
        log_precision = pm.Normal("log_precision", noise_mean, np.sqrt(noise_variance), dims="region")
        predicted = Bold()(pt.concatenate(values), *arrays)
        sigma = pt.sqrt(pt.exp(-log_precision)[:, None] + confound_variance)
        pm.Normal("bold", predicted, sigma, observed=bold, dims=("region", "component"))
    dcm.traits = tuple(rv.name for rv in dcm.free_RVs)  # all describe the person, so PEB pools them
    if spm:
        priors = Priors(spec.parameters["prior_sd"].to_numpy() ** 2, CONFOUND_VARIANCE, noise_mean, noise_variance)
        route = partial(spm_route, arrays._replace(mirrors=mirrors[:0]), series, spec.confounds, priors)
        dcm.route = Route(tuple(dcm.named_vars), route)
    return dcm


@checked
def simulate(
    spec: Specification,
    parameters: Mapping[str, ArrayLike],
    like: Like = None,
    *,
    noise: float | ArrayLike | Mapping[str, float] = 0.0,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """Simulate BOLD, in percent signal change.

    Parameters
    ----------
    spec
        From ``specify`` or ``read``.
    parameters
        Values by label, as in ``{"A[V1 -> V5]": 0.4}``, or whole arrays in SPM's layout, as in ``{"A":
        matrix}``. The rest stay at their prior means.
    like
        As for :func:`model`.
    noise
        The SD of white noise to add, for all regions or for each: by name, or in the specification's order.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.

    Returns
    -------
    DataFrame
        Scans by regions.

    Raises
    ------
    ModelError
        If the equations have no solution at these parameters.

    References
    ----------
    Friston, Harrison and Penny (2003). Dynamic causal modelling. NeuroImage 19, 1273-1302.
    """
    if not isinstance(spec, Specification) or not isinstance(parameters, Mapping | pd.Series):
        raise TypeError("simulate takes one Specification, and a dict of its parameters' values.")
    sds = _noise_by_region(noise, spec)
    values = {field: np.array(mean, float) for field, mean in spec.prior_mean.items()}
    for label, value in parameters.items():
        field, _, name = label.removesuffix("]").partition("[")
        if field not in FIELDS or (name and name not in spec.entries(field)):
            raise ValueError(f"There is no parameter {label!r}. There are: {', '.join(spec.parameters.index)}.")
        if name:
            values[field][spec.entries(field)[name]] = value
        elif np.size(value):  # SPM leaves D empty in a bilinear model
            if np.squeeze(value).shape != np.squeeze(values[field]).shape:
                raise ValueError(f"{field} needs the shape {values[field].shape}, not {np.shape(value)}.")
            values[field] = np.reshape(value, values[field].shape).astype(float)
    arrays = arrange(spec, values, like == "spm", np.empty((0, len(spec.bold))))
    bold = prediction(arrays.theta[arrays.free], arrays).T
    if not np.isfinite(bold).all():
        raise ModelError(
            "The equations have no solution at these parameters: activity explodes, or blood flow falls to zero. "
            "Weaken the connections or the drive."
        )
    bold = bold + sds * generator(random_seed).standard_normal(bold.shape)
    return pd.DataFrame(bold, columns=spec.regions)


def _noise_by_region(noise: float | ArrayLike | Mapping[str, float], spec: Specification) -> Array:
    sds = np.asarray(noise)
    if isinstance(noise, Mapping | pd.Series):
        sds = np.array([noise[region] for region in spec.regions] if set(noise.keys()) == set(spec.regions) else [])
    is_numbers = sds.dtype.kind in "iuf" and sds.shape in ((), (len(spec.regions),))
    if not is_numbers or not np.all((sds >= 0) & (sds < np.inf)):
        raise ValueError(f"noise must be an SD from 0 up, or one for each of {', '.join(spec.regions)}, not {noise!r}.")
    return sds


def predict(fit: Fit, model: pm.Model | None = None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The prediction at the posterior mean, and the data less the fitted confounds.

    Parameters
    ----------
    fit
        Of a model from :func:`model`.
    model
        That model, if the fit was loaded from a file.

    Returns
    -------
    predicted, observed : DataFrame
        Each is scans by regions.
    """
    from bayesmodels.dcm.op import Bold

    if model is None and isinstance(fit, Fit):
        model = fit.model
    if not isinstance(fit, Findings) or model is None or "bold" not in model.named_vars:
        raise ValueError("Give the fit of a DCM and, if it was loaded from a file, model=bm.dcm.model(spec).")
    node = next(x.owner for x in model["bold"].owner.inputs if x.owner and isinstance(x.owner.op, Bold))
    arrays = experiment([x.data for x in node.inputs[1:]])
    if fit.gaussian is not None:
        mean = fit.gaussian.mean
    else:
        posterior = fit.idata["posterior"]
        mean = np.hstack([posterior[f].mean(("chain", "draw")) for f in FIELDS if f in posterior])
    predicted = prediction(np.array(mean[: len(arrays.free)]), arrays)
    observed = np.array(model.rvs_to_values[model["bold"]].data, order="C")
    observed[:, : len(arrays.mirrors)] = predicted[:, : len(arrays.mirrors)]
    for series in (predicted, observed):
        reflect(series, arrays.mirrors, -1)
    warn(fit.warnings)
    regions = list(model.coords["region"])
    return pd.DataFrame(predicted.T, columns=regions), pd.DataFrame(observed.T, columns=regions)
