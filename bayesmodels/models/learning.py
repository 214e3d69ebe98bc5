"""How people learn which arm of a bandit pays. Each model takes one subject's rows, as ``bm.study`` gives them."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy import special

from bayesmodels.models.bandit import Arms, read_bandit, rescaled
from bayesmodels.models.inputs import Fraction, Tensor
from bayesmodels.samplers.base import Count, Finite, Seed, checked, generator


@checked
def rescorla_wagner(
    trials: pd.DataFrame,
    *,
    dual_rates: bool = False,
    sticky: bool = False,
    forgetting: bool = False,
    arms: Arms = None,
    initial_value: Finite = 0.5,
    reward_range: tuple[float, float] | None = None,
) -> pm.Model:
    """Move the chosen arm's value by ``learning_rate`` times the prediction error, and choose by softmax.

    Parameters
    ----------
    trials
        Rows in order of time, with the columns ``choice`` and ``reward``.
        A row without a choice is a missed trial, and is left out.
    dual_rates
        Learn from good and bad surprises at ``gain_rate`` and ``loss_rate``.
    sticky
        Add ``stickiness`` to the log odds of repeating the last choice.
    forgetting
        Let the other arms' values return to ``initial_value`` at ``forgetting_rate``.
    arms
        The arms' labels, or their number if they count from 0. By default they are a categorical column's
        categories, or else are read from the choices: give them if a subject may have left an arm untried.
    initial_value
        Each arm's value before the first trial, on the scale from 0 to 1.
    reward_range
        The worst and the best reward, which become 0 and 1, as the priors expect. Rewards of another size than
        that are refused without it.

    Returns
    -------
    pm.Model
        It observes ``choice``.

    References
    ----------
    Rescorla and Wagner (1972). A theory of Pavlovian conditioning: variations in the effectiveness of reinforcement and
    nonreinforcement. In Classical Conditioning II, 64-99. Appleton-Century-Crofts.

    Wilson and Collins (2019). Ten simple rules for the computational modeling of behavioral data. eLife 8, e49547.
    """
    choice, reward, count = read_bandit(trials, arms)
    reward = rescaled(reward, reward_range)
    chosen = np.eye(count)[choice]
    with pm.Model(model=None) as model:
        rates = [pm.Beta(name, 1, 1) for name in (["gain_rate", "loss_rate"] if dual_rates else ["learning_rate"])]
        inverse_temperature = pm.Gamma("inverse_temperature", 2, 0.4)
        decay = pm.Beta("forgetting_rate", 1, 1) if forgetting else pt.zeros(())

        def learn(chosen: Tensor, reward: Tensor, values: Tensor, decay: Tensor, *rates: Tensor) -> Tensor:
            errors = reward - values
            rate = pt.switch(errors > 0, *rates) if dual_rates else rates[0]
            learnt = values + chosen * rate * errors
            return learnt + (1 - chosen) * decay * (initial_value - values) if forgetting else learnt

        start = pt.as_tensor(np.full(count, initial_value, float))
        sequences = [pt.as_tensor(chosen), pt.as_tensor(reward)]
        after = pytensor.scan(learn, sequences, [start], [decay, *rates], return_updates=False)
        logits = inverse_temperature * pt.concatenate([start[None], after[:-1]])
        if sticky:
            logits += pm.Normal("stickiness", 0, 1) * np.vstack([np.zeros(count), chosen[:-1]])
        pm.Categorical("choice", logit_p=logits, observed=choice)
    return model


def win_stay_lose_shift(trials: pd.DataFrame, *, arms: Arms = None) -> pm.Model:
    """Repeat a rewarded choice with probability ``win_stay``, and leave any other with probability ``lose_shift``.

    A reward above 0 is a win. The first choice, and the arm shifted to, are at random.

    Parameters
    ----------
    trials, arms
        As for :func:`rescorla_wagner`, which explains the same data.

    Returns
    -------
    pm.Model
        It observes ``choice``.

    References
    ----------
    Wilson and Collins (2019). Ten simple rules for the computational modeling of behavioral data. eLife 8, e49547.
    """
    choice, reward, count = read_bandit(trials, arms)
    if reward.min() > 0 and np.ptp(reward):
        raise ValueError(
            f"The rewards run from {reward.min():g} to {reward.max():g}, so every trial would be a win. "
            "Code a loss as 0 or less."
        )
    last = np.eye(count)[choice[:-1]]
    with pm.Model(model=None) as model:
        stay = pt.switch(reward[:-1, None] > 0, pm.Beta("win_stay", 1, 1), 1 - pm.Beta("lose_shift", 1, 1))
        later = last * stay + (1 - last) * (1 - stay) / (count - 1)
        pm.Categorical("choice", pt.concatenate([np.full((1, count), 1 / count), later]), observed=choice)
    return model


@checked
def simulate_bandit(
    subjects: Count,
    trials: Count,
    *,
    sticky_share: Fraction = 0.5,
    arms: Count = 2,
    reversal: Count = 20,
    random_seed: Seed = None,
) -> pd.DataFrame:
    """Rescorla-Wagner learners, of whom ``sticky_share`` also tend to repeat themselves.

    The best arm pays on 80% of choices and the others on 20%, and it moves on every ``reversal`` trials.

    Parameters
    ----------
    subjects, trials
        How many learners, and how many trials each has.
    sticky_share
        From 0 to 1.
    arms
        At least 2.
    reversal
        The trials between changes of the best arm.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.

    Returns
    -------
    DataFrame
        A row for each trial: ``subject``, ``trial``, ``choice``, ``reward``, ``best_arm``, and the subject's
        ``true_learning_rate``, ``true_inverse_temperature`` and ``true_stickiness``.
    """
    if arms < 2:
        raise ValueError("A bandit needs at least 2 arms.")
    rng = generator(random_seed)
    rate, inverse_temperature = rng.beta(3, 4, subjects), rng.gamma(8, 0.5, subjects)
    stickiness = rng.normal(1.2, 0.2, subjects) * (rng.permutation(subjects) < round(sticky_share * subjects))
    best = (np.arange(trials) // reversal + rng.integers(arms, size=(subjects, 1))) % arms
    choice, reward = np.zeros((2, subjects, trials), int)
    values, chosen = np.full((subjects, arms), 0.5), np.zeros((subjects, arms))
    for t in range(trials):
        logits = inverse_temperature[:, None] * values + stickiness[:, None] * chosen
        chosen[:] = rng.multinomial(1, special.softmax(logits, axis=1))
        choice[:, t] = chosen.argmax(1)
        reward[:, t] = rng.random(subjects) < np.where(choice[:, t] == best[:, t], 0.8, 0.2)
        values += chosen * rate[:, None] * (reward[:, t, None] - values)
    subject, trial = np.indices(choice.shape).reshape(2, -1)
    return pd.DataFrame(
        {
            "subject": subject,
            "trial": trial,
            "choice": choice.ravel(),
            "reward": reward.ravel(),
            "best_arm": best.ravel(),
            "true_learning_rate": rate[subject],
            "true_inverse_temperature": inverse_temperature[subject],
            "true_stickiness": stickiness[subject],
        }
    )
