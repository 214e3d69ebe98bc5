"""From a BIDS events table to inputs on a fine grid of time."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from bayesmodels.comparisons.tables.columns import find_column
from bayesmodels.samplers.base import as_list

NEEDED = ("onset", "duration", "trial_type")


def numbers(events: pd.DataFrame, column: str) -> pd.Series:
    values = pd.to_numeric(events[column], errors="coerce").astype(float)
    if not np.isfinite(values).all():
        row = int(np.argmin(np.isfinite(values)))
        raise ValueError(
            f"The {events['trial_type'].iloc[row]!r} event in row {events.index[row] + 1} has the {column} "
            f"{str(events[column].iloc[row])!r}. Give a number, or remove the event."
        )
    return values


def sample_events(
    events: pd.DataFrame, inputs: Mapping[str, str | Sequence[str]], dt: float, bins: int
) -> pd.DataFrame:
    """One column for each input, which is on during the events of its trial types.

    An event's height is its ``modulation``, or 1. One shorter than a bin keeps its area. As in SPM, one of no
    duration has the area of an event of one second if all of its trial type are such, and otherwise lasts one bin.
    """
    columns = {}
    for name, types in inputs.items():
        if unknown := [kind for kind in as_list(types) if kind not in set(events["trial_type"])]:
            raise ValueError(
                f"{unknown[0]!r} is neither a region nor a trial_type. "
                f"The events have: {', '.join(events['trial_type'].unique())}."
            )
        chosen = events[events["trial_type"].isin(as_list(types))]
        onsets, durations = numbers(chosen, "onset"), numbers(chosen, "duration")
        heights = numbers(chosen, "modulation") if "modulation" in chosen else np.ones(len(chosen))
        if (durations < 0).any():
            raise ValueError(f"An event of {name!r} has the negative duration {durations.min():g}.")
        if onsets.max() >= bins * dt:
            raise ValueError(
                f"An event of {name!r} starts at {onsets.max():g}, but the scans end at {bins * dt:g} s. "
                "Onsets and repetition_time are in seconds; remove any events that follow the last scan."
            )
        are_impulses = (durations == 0).groupby(chosen["trial_type"]).transform("all")
        durations = durations.mask(durations == 0, np.where(are_impulses, 0.0, dt))
        columns[name] = np.zeros(bins)
        for row, onset, duration, height in zip(chosen.index, onsets, durations, heights, strict=True):
            start, stop = np.floor(np.array([onset, onset + duration]) / dt + 0.5).astype(int)
            start = min(start, bins - 1)  # an onset in the last half bin rounds to beyond the end
            if duration < dt:
                stop, height = start + 1, height * (duration or 1.0) / dt
            if stop <= 0:
                raise ValueError(
                    f"The event of {name!r} in row {row + 1} is over by the first scan (its onset is {onset:g} s), "
                    "but the model starts at rest then. Remove the event, or keep the scans from before it."
                )
            columns[name][max(start, 0) : stop] += height
    return pd.DataFrame(columns, index=range(bins))


def tidy_events(events: pd.DataFrame) -> pd.DataFrame:
    """The columns that are used, under BIDS's names, without the rows that have no trial type."""
    found = {name: find_column(events, name) for name in (*NEEDED, "modulation")}
    events = pd.DataFrame({name: events[column] for name, column in found.items() if column is not None})
    if missing := [name for name in NEEDED if name not in events]:
        raise ValueError(
            f"The events have no column {missing[0]!r}: they need onset, duration and trial_type. "
            "For inputs that are already sampled, one column each, pass dt."
        )
    events = events.dropna(subset="trial_type")
    return events.assign(trial_type=events["trial_type"].astype(str).str.strip())
