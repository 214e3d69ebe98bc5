"""One subject's choices and rewards, as the learners need them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.tables.columns import plain
from bayesmodels.models.inputs import codes, numbers
from bayesmodels.samplers.base import Array, listed

type Arms = int | Sequence[Any] | None

MAX_ARMS = 1000  # more labels than this are a measurement, and not choices
LOWEST_KEY_CODE = 10  # numbers from here up name keys, and do not count arms
USUAL_REWARDS = (0.1, 2.0)  # the sizes of the largest reward that the prior on the inverse temperature can follow
NO_CHOICE = {"", ".", "?", "na", "nan", "none", "null", "miss", "missed", "missing", "timeout", "noresponse", "noresp"}


def read_bandit(trials: pd.DataFrame, arms: Arms) -> tuple[Array, Array, int]:
    """The choices counted from 0, the rewards, and the number of arms."""
    choice, reward = trials["choice"], trials["reward"]
    made = choice.notna().to_numpy()
    choice, reward = choice[made], numbers(reward[made], "reward")
    if arms is None:
        arms = _arms_of(choice, trials.attrs.get("choices_by_subject", ()))
    if isinstance(arms, bool | str) or not (isinstance(arms, int | np.integer) or np.iterable(arms)):
        raise ValueError(f"arms must be their number or a list of their labels, not {arms!r}.")
    labels = pd.Index(range(arms) if isinstance(arms, int | np.integer) else arms)
    if labels.has_duplicates:
        raise ValueError(f"arms names {labels[labels.duplicated()][0]} twice.")
    places = labels.get_indexer(choice.astype(int) if choice.dtype == bool and labels.dtype != bool else choice)
    if (places < 0).any() or not 2 <= len(labels) <= MAX_ARMS:
        raise ValueError(
            f"The choices {choice.unique().tolist()[:6]} must be among 2 to {MAX_ARMS} arms, but these are "
            f"{labels.tolist()[:6]}. Give their labels as arms=."
        )
    return places, reward, len(labels)


def _arms_of(choice: pd.Series, in_study: Sequence[Sequence[Any]]) -> Sequence[Any]:
    """The arms that the choices show. ``in_study`` has each set of labels that some subject of the study chose.

    A label that only others have may be an arm left untried, an arm not on offer, or a code that the model function
    removes. Nothing tells these apart.
    """
    own, arms = set(choice), _shown_by(choice)
    if isinstance(choice.dtype, pd.CategoricalDtype):
        return arms
    wider = set[Any]()
    for other in in_study:
        if own < set(other):
            with suppress(ValueError):  # labels that are no arms are refused in their own subject, unless removed
                wider.update(_shown_by(pd.Series(other)))
    if len(own) == 1 and len(wider) == 2:  # a bandit has no fewer
        return sorted(wider)
    if untried := wider - set(arms):
        raise _unclear(arms, f"lack {listed(sorted(untried))}, which others in the study chose")
    return arms


def _shown_by(choice: pd.Series) -> Sequence[Any]:
    labels = codes(choice, "choice")[1]
    if isinstance(choice.dtype, pd.CategoricalDtype):
        return labels
    if pd.api.types.is_bool_dtype(choice):
        return range(2)
    if not pd.api.types.is_numeric_dtype(choice):
        if any(plain(label) in NO_CHOICE for label in labels):
            raise _unclear(labels, "include one that stands for no choice")
        return labels
    if labels == [-1, 1] or labels[0] >= LOWEST_KEY_CODE or any(label % 1 for label in labels):
        return labels
    first = 0 if labels == [1] else int(labels[0])  # whoever only ever took arm 1 may have had an arm 0
    counted = range(first, max(int(labels[-1]) + 1, 2))
    # Counting from 0 shows one untried arm. A wider gap is more likely a code, such as 99.
    untried = len(counted) - len(labels)
    if first not in (0, 1) or untried > (first == 0):
        raise _unclear(labels, "do not count the arms from 0 or 1")
    return counted


def _unclear(labels: Sequence[Any], problem: str) -> ValueError:
    return ValueError(
        f"The choices {listed(labels, 8)} {problem}. Make the choice of a missed trial NaN, "
        "and give the labels of all the arms, tried or not, as arms=."
    )


def rescaled(reward: Array, reward_range: tuple[float, float] | None) -> Array:
    """The rewards on the scale from 0 to 1, for which the priors are made."""
    if reward_range is None:
        size = np.abs(reward).max()
        if size and not USUAL_REWARDS[0] <= size <= USUAL_REWARDS[1]:
            raise ValueError(
                f"The rewards run from {reward.min():g} to {reward.max():g}, but the priors suit rewards from 0 to 1. "
                "Give the task's worst and best reward as reward_range=(worst, best)."
            )
        return reward
    ends = numbers(reward_range, "reward_range")
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError(f"reward_range must be the worst reward and then the best, not {reward_range!r}.")
    return (reward - ends[0]) / (ends[1] - ends[0])
