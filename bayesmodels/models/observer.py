"""A predictive-coding observer, and the mismatch response that it gives to a rare stimulus.

The observer tracks a drifting cause with a Kalman filter. Each belief moves by the prediction error,
weighted by the precision of the senses relative to that of the prediction. A second level learns how
fast the cause drifts from the first level's own errors: the volatile Kalman filter (Piray and Daw, 2020).
A repeated stimulus is soon predicted and its error fades, so a deviant stands out.
"""

from typing import Literal

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from bayesmodels.models.inputs import Fraction, Tensor, numbers, scale
from bayesmodels.samplers.base import Array, Count, Finite, Positive, Seed, checked, generator
from bayesmodels.samplers.engine.function import Function

UNLIKE = 10  # a ratio of scales at which the default noise was surely not meant for these stimuli


@checked
def predictive_coding(
    stimuli: ArrayLike, responses: ArrayLike, *, levels: Literal[1, 2] = 1, sensory_sigma: Positive | None = None
) -> pm.Model:
    """Responses, such as evoked amplitudes, that follow the size of the observer's ``weighted_errors``.

    ``response = baseline + gain * |weighted error| + noise``. The observer expects the cause to drift with
    variance ``volatility``, in units of the sensory variance. With ``levels=2`` that is only its first guess,
    which it revises at ``volatility_rate``. ``sensory_sigma`` then matters: it is 1 by default, and must be given
    for stimuli on another scale.

    Parameters
    ----------
    stimuli, responses
        A number for each trial.
    levels
        1 for a fixed volatility, or 2 for one that is learnt.
    sensory_sigma
        The SD of the sensory noise, in the stimuli's units.

    Returns
    -------
    pm.Model
        It observes ``response``.

    References
    ----------
    Piray and Daw (2020). A simple model for learning in volatile environments. PLoS Computational Biology 16, e1007963.
    """
    stimuli, responses = numbers(stimuli, "stimuli"), numbers(responses, "responses")
    if sensory_sigma is None:
        sensory_sigma, size = 1.0, scale(stimuli, "stimuli")
        if levels == 2 and not 1 / UNLIKE < size < UNLIKE:
            raise ValueError(
                f"The stimuli have an SD of {size:.3g}, and the second level weighs them against sensory noise with "
                "an SD of 1. Give sensory_sigma, in the stimuli's units."
            )
    if len(stimuli) != len(responses):
        raise ValueError(f"There are {len(stimuli)} stimuli for {len(responses)} responses.")
    unit = scale(responses, "responses")
    with pm.Model(model=None) as model:
        volatility = pm.LogNormal("volatility", -2, 1.5)
        rate = pm.Beta("volatility_rate", 1, 3) if levels == 2 else 0.0
        errors = _filter(stimuli, volatility, rate, sensory_sigma)["weighted_error"]
        errors = pm.Deterministic("weighted_errors", errors)
        gain = pm.Normal("gain", 0, 10 * unit / scale(stimuli, "stimuli"))
        expected = pm.Normal("baseline", responses.mean(), 2.5 * unit) + gain * abs(errors)
        pm.Normal("response", expected, pm.HalfNormal("noise", unit), observed=responses)
    return model


@checked
def prediction_errors(
    stimuli: ArrayLike, *, volatility: Positive = 0.1, volatility_rate: Fraction = 0.0, sensory_sigma: Positive = 1.0
) -> pd.DataFrame:
    """What the observer of :func:`predictive_coding` computes on each trial, at these parameters.

    Parameters
    ----------
    stimuli
        A number for each trial.
    volatility, volatility_rate, sensory_sigma
        As in :func:`predictive_coding`. With a rate of 0 there is one level.

    Returns
    -------
    DataFrame
        The columns are ``stimulus``, ``prediction``, ``error``, its precision ``weight``, ``weighted_error``, and the
        ``volatility`` believed afterwards.

    References
    ----------
    Piray and Daw (2020). A simple model for learning in volatile environments. PLoS Computational Biology 16, e1007963.
    """
    stimuli = numbers(stimuli, "stimuli")
    columns = _filter(stimuli, volatility, volatility_rate, sensory_sigma)
    values = Function([], list(columns.values())).bind()()
    return pd.DataFrame({"stimulus": stimuli} | {name: x[0] for name, x in zip(columns, values, strict=True)})


@checked
def oddball(trials: Count, deviant_share: Finite = 0.15, *, random_seed: Seed = None) -> Array:
    """Standards (0) and deviants (1), with at least two standards before each deviant.

    Parameters
    ----------
    trials
        How many.
    deviant_share
        From 0 to 1/3.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.

    Returns
    -------
    ndarray
        A 0 or a 1 for each trial.
    """
    if not 0 <= deviant_share <= 1 / 3:
        raise ValueError(f"deviant_share must lie from 0 to 1/3, not {deviant_share!r}.")
    deviants = min(round(trials * deviant_share), trials // 3)
    places = np.sort(generator(random_seed).choice(trials - 2 * deviants, deviants, replace=False))
    return np.isin(np.arange(trials), places + 2 * np.arange(1, deviants + 1)).astype(int)


def _filter(stimuli: Array, volatility: Tensor, rate: Tensor, sensory_sigma: float) -> dict[str, Tensor]:
    """Variances are in units of the sensory variance. The first prediction is the first stimulus."""

    def perceive(stimulus: Tensor, mean: Tensor, variance: Tensor, volatility: Tensor, rate: Tensor) -> list[Tensor]:
        weight = (variance + volatility) / (variance + volatility + 1)  # which is also the new variance
        step = weight * (stimulus - mean)
        squared_drift = (step / sensory_sigma) ** 2 + variance + weight - 2 * (1 - weight) * variance
        return [mean + step, weight, volatility + rate * (squared_drift - volatility)]

    *start, rate = (pt.as_tensor(x, dtype="float64") for x in (stimuli[0], 1.0, volatility, rate))
    means, weights, volatilities = pytensor.scan(perceive, [pt.as_tensor(stimuli)], start, [rate], return_updates=False)
    predictions = pt.concatenate([stimuli[:1], means[:-1]])
    return {
        "prediction": predictions,
        "error": stimuli - predictions,
        "weight": weights,
        "weighted_error": means - predictions,
        "volatility": volatilities,
    }
