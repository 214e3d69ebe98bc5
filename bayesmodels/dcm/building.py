"""``specify``: a Specification from a user's time series, events and arrows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesmodels.comparisons.tables.reading import read_table
from bayesmodels.comparisons.tables.values import refuse_mixed
from bayesmodels.dcm.events import sample_events, tidy_events
from bayesmodels.dcm.specification import Specification, default_priors
from bayesmodels.samplers.base import Array, Count, Positive, checked

BINS_PER_SCAN = 16
MAX_REGIONS, MAX_SCANS = 64, 125_000  # beyond these, the table is surely transposed or holds voxels
MAX_REPETITION = 60  # seconds; more than this was given in milliseconds

type Table = pd.DataFrame | str | PathLike[str]
type Arrows = Sequence[str] | ArrayLike


def is_named(arrows: Iterable[object]) -> bool:
    return all(isinstance(arrow, str) for arrow in arrows)


def ends(arrow: str) -> tuple[str, str, bool]:
    """The source and target of ``"a -> b"`` or ``"a <-> b"``, and whether it runs both ways."""
    parts = [part.strip() for part in re.split("(<?->)", arrow)]
    if len(parts) != 3:
        raise ValueError(f"Write {arrow!r} as 'source -> target' or 'one <-> other'.")
    return parts[0], parts[2], parts[1] == "<->"


def mask(arrows: Any, sources: list[str], regions: list[str]) -> Array:
    """Targets by sources, from arrows or from such a matrix."""
    arrows = [arrows] if isinstance(arrows, str) else arrows
    if not is_named(arrows):
        if np.shape(arrows) != (len(regions), len(sources)):
            raise ValueError(f"A mask of shape {np.shape(arrows)} should be {regions} by {sources}.")
        return np.asarray(arrows) != 0
    present = np.zeros((len(regions), len(sources)), bool)
    for arrow in arrows:
        one, other, both = ends(arrow)
        for source, target in [(one, other), (other, one)][: 1 + both]:
            for name, known in ((source, sources), (target, regions)):
                if name not in known:
                    raise ValueError(f"In {arrow!r}, {name!r} should be one of: {', '.join(known)}.")
            present[regions.index(target), sources.index(source)] = True
    return present


def table(source: Table | ArrayLike, prefix: str) -> pd.DataFrame:
    """A DataFrame with text labels, from a file, a DataFrame or an array."""
    if isinstance(source, str | PathLike):
        return without_row_numbers(read_table(source, text=["trial_type"])).rename(index=lambda row: row - 1)
    if not isinstance(source, pd.DataFrame):
        source = pd.DataFrame(source).rename(columns=lambda k: f"{prefix}{k + 1}" if isinstance(k, int) else k)
    return without_row_numbers(source.rename(columns=str)).reset_index(drop=True)


def without_row_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    """R and pandas write row names as a first column with no name, which must not pass for a region or a confound."""
    is_unnamed = [bool(re.fullmatch(r"column \d+|Unnamed: 0", name)) for name in frame.columns]
    return frame.iloc[:, 1:] if is_unnamed[:2] == [True, False] else frame


def numeric(frame: pd.DataFrame, what: str) -> pd.DataFrame:
    if text := [name for name, kind in frame.dtypes.items() if not pd.api.types.is_numeric_dtype(kind)]:
        refuse_mixed(frame[text[0]])
        raise ValueError(f"The column {text[0]!r} of {what} is not numeric.")
    return frame.astype(float)


def time_series(bold: Table | ArrayLike | Sequence[str], scans: int | None) -> pd.DataFrame:
    """Scans by regions. They are zeros if only the regions' names are given."""
    if isinstance(bold, list | tuple) and is_named(bold):
        if scans is None:
            raise ValueError("With the regions' names in place of their time series, give the number of scans.")
        bold = pd.DataFrame(0.0, index=range(scans), columns=list(bold))
    series = numeric(table(bold, "R"), "bold")
    if not 0 < series.shape[1] <= MAX_REGIONS or not 1 < len(series) <= MAX_SCANS:
        raise ValueError(
            f"bold has {len(series)} scans (rows) of {series.shape[1]} regions (columns). "
            f"The limits are 2 to {MAX_SCANS} scans and 1 to {MAX_REGIONS} regions."
        )
    if scans not in (None, len(series)):
        raise ValueError(f"scans is {scans}, but bold has {len(series)} rows. Leave scans out.")
    return series


def wiring(regions: list[str], inputs: list[str], a: Arrows, c: Arrows, bd: Mapping[str, Arrows]) -> dict[str, Array]:
    """Which entries of A, B, C and D exist, from the connections, drives and modulations."""
    for name in bd:
        if (name in regions) == (name in inputs):
            raise ValueError(f"The modulator {name!r} must be either an input {inputs} or a region {regions}.")
    masks = {"A": mask(a, regions, regions) | np.eye(len(regions), dtype=bool), "C": mask(c, inputs, regions)}
    if not masks["C"].any():
        raise ValueError("No input drives the network, so it stays at rest. Add one, as in drives=['task -> V1'].")
    for field, modulators in (("B", inputs), ("D", regions)):
        masks[field] = np.stack([mask(bd.get(name, ()), regions, regions) for name in modulators], axis=-1)
    return masks


def with_constant(confounds: Table | ArrayLike) -> Array:
    given = numeric(table(confounds, "X"), "confounds").to_numpy()
    has_constant = ((given == given[:1]) & (given != 0)).all(axis=0).any()
    return given if has_constant else np.column_stack([np.ones(len(given)), given])


@checked
def specify(
    bold: Table | ArrayLike | Sequence[str],
    events: Table | ArrayLike,
    *,
    repetition_time: Positive,
    echo_time: Positive,
    drives: Arrows,
    connections: Arrows = (),
    modulations: Mapping[str, Arrows] | None = None,
    inputs: Mapping[str, str | Sequence[str]] | None = None,
    confounds: Table | ArrayLike | None = None,
    delays: float | Sequence[float] | None = None,
    centre: bool = False,
    two_state: bool = False,
    scans: Count | None = None,
    dt: Positive | None = None,
) -> Specification:
    """Specify a dynamic causal model for fMRI.

    Parameters
    ----------
    bold
        One column for each region, in percent signal change. To simulate, give the regions' names and
        ``scans``.
    events
        A BIDS table: ``onset`` and ``duration`` in seconds, ``trial_type``, and optionally ``modulation``.
        With ``dt``, it holds the inputs themselves instead: one column each, and a row every ``dt`` seconds.
    repetition_time, echo_time
        In seconds.
    drives
        Where inputs enter (C), as in ``["photic -> V1"]``, or a mask of regions by inputs.
    connections
        As in ``["V1 <-> V5", "V5 -> PPC"]``, or a mask of targets by sources (A). Each region also inhibits
        itself.
    modulations
        The connections that each input (B) or region (D) changes, as in ``{"motion": ["V1 -> V5"]}``.
    inputs
        Inputs that join trial types, as in ``{"photic": ["still", "moving"]}``. A trial type is an input as
        it is.
    confounds
        Nuisance regressors, scans by columns. A constant is always among them.
    delays
        When each region is read within a scan, in seconds. The default is halfway.
    centre
        Subtract each input's mean, so that A is the average connectivity and not that at rest.
    two_state
        Give each region an excitatory and an inhibitory population.
    scans
        How many there are, where ``bold`` has only the regions' names.
    dt
        The seconds between the rows of inputs that are already sampled.

    Returns
    -------
    Specification
        For :func:`model` and :func:`simulate`.

    References
    ----------
    Friston, Harrison and Penny (2003). Dynamic causal modelling. NeuroImage 19, 1273-1302.

    Examples
    --------
    >>> events = pd.DataFrame({"onset": [0, 40], "duration": 20, "trial_type": "light"})
    >>> wiring = {"drives": ["light -> V1"], "connections": ["V1 -> V5"]}
    >>> spec = specify(["V1", "V5"], events, repetition_time=2, echo_time=0.03, scans=40, **wiring)
    >>> list(spec.entries("A"))
    ['V1 -> V1', 'V1 -> V5', 'V5 -> V5']
    """
    for name, value in (("modulations", modulations), ("inputs", inputs)):
        if value is not None and not isinstance(value, Mapping):
            raise ValueError(f"{name} must be a dict by the name of an input, not {value!r}.")
    if repetition_time >= MAX_REPETITION:
        raise ValueError(f"repetition_time is {repetition_time:g}. Give it in seconds, such as 2.0.")
    series, timing = time_series(bold, scans), table(events, "U")
    modulations = modulations or {}
    driving = [ends(arrow)[0] for arrow in np.ravel(drives).tolist() if isinstance(arrow, str)]
    used = [*driving, *(name for name in modulations if name not in series)]
    if dt is None:
        dt = repetition_time / BINS_PER_SCAN
        named = dict(inputs or {}) | {name: name for name in used if name not in (inputs or {})}
        timing = sample_events(tidy_events(timing), named, dt, len(series) * BINS_PER_SCAN)
        timing = timing.drop(columns=[name for name in timing if driving and name not in used])
    elif inputs:
        raise ValueError("`inputs` joins trial types, but with dt the table holds the inputs themselves. Leave it out.")
    elif driving:  # a column that nothing uses may hold notes or gaps
        complete = timing.select_dtypes(["number", "bool"]).dropna(axis=1)
        timing = timing[[name for name in timing if name in used or name in complete]]
    timing = numeric(timing, "the inputs")
    masks = wiring(list(series), list(timing), connections, drives, modulations)
    if two_state and any((masks[field].any(axis=-1) & ~masks["A"]).any() for field in "BD"):
        raise ValueError("A two-state model scales its connections, so each modulated one must be in connections.")
    delay = np.asarray(repetition_time / 2 if delays is None else delays, float)
    mean, variance = default_priors(masks, two_state)
    return Specification(
        bold=series,
        inputs=timing - timing.mean() if centre else timing,
        dt=dt,
        repetition_time=repetition_time,
        echo_time=echo_time,
        delays=delay if delay.ndim else np.full(series.shape[1], delay),
        confounds=np.ones((len(series), 1)) if confounds is None else with_constant(confounds),
        two_state=two_state,
        prior_mean=mean,
        prior_variance=variance,
    )
