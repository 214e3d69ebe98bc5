"""What a DCM is made of: time series, inputs, and a prior that says which connections exist."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.base.result import Parts, Result

FIELDS = ("A", "B", "C", "D", "transit", "decay", "epsilon")
ABSENT = -32.0  # the log strength of a missing connection in a two-state model
MAX_ECHO = 0.2  # seconds; more than this was given in milliseconds


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Specification(Result):
    """The data and wiring of one dynamic causal model. Make one with ``specify`` or ``read``.

    Attributes
    ----------
    bold
        Scans by regions, in percent signal change.
    inputs, dt
        Time bins by inputs, as they enter the equations, and the length of a bin in seconds.
    delays
        When each region is read within a scan, in seconds.
    confounds
        Scans by nuisance regressors.
    prior_mean, prior_variance
        Arrays in SPM's layout: ``A[to, from]``, ``B[to, from, input]``, ``C[region, input]``,
        ``D[to, from, gate]``, ``transit``, ``decay`` and ``epsilon``. A variance of 0 fixes an entry.
    spm_noise, spm_max_regions
        Used by ``like="spm"`` alone: the prior mean and variance of the noise's log precision, and the
        number of regions above which SPM constrains A.
    """

    bold: pd.DataFrame
    inputs: pd.DataFrame
    dt: float
    repetition_time: float
    echo_time: float
    delays: Array
    confounds: Array
    two_state: bool
    prior_mean: dict[str, Array]
    prior_variance: dict[str, Array]
    spm_noise: tuple[ArrayLike, ArrayLike] = (6.0, 1 / 128)
    spm_max_regions: int = 8

    warnings = ()  # whatever is wrong with one is refused

    def __post_init__(self) -> None:
        scans, n = self.bold.shape
        for names in (self.regions, list(self.inputs)):
            if bad := [name for name in names if names.count(name) > 1 or re.search("->|: ", name)]:
                raise ValueError(f"The name {bad[0]!r} is used twice, or contains '->' or ': '. Rename it.")
        for what in ("bold", "inputs", "confounds", "delays"):
            if len(holes := np.argwhere(~np.isfinite(np.asarray(vars(self)[what], float)))):
                raise ValueError(f"{what} has a missing or infinite value in row {holes[0, 0] + 1}.")
        if not 0 < self.echo_time < MAX_ECHO:
            raise ValueError(f"echo_time is {self.echo_time:g}. Give it in seconds, such as 0.03.")
        if len(self.confounds) != scans or self.confounds.shape[1] >= scans:
            raise ValueError(f"confounds has shape {self.confounds.shape}: it needs {scans} rows and fewer columns.")
        if abs(len(self.inputs) * self.dt - scans * self.repetition_time) > self.repetition_time / 2:
            raise ValueError(
                f"The inputs last {len(self.inputs) * self.dt:g} s, but the {scans} scans last "
                f"{scans * self.repetition_time:g} s. They must cover the same time."
            )
        if self.delays.shape != (n,) or not all(0 <= d <= self.repetition_time + self.dt for d in self.delays):
            raise ValueError(
                f"delays needs one time for each region, from 0 to {self.repetition_time:g} s, not {self.delays}."
            )

    @property
    def regions(self) -> list[str]:
        return list(self.bold.columns)

    def entries(self, field: str) -> dict[str, tuple[int, ...]]:
        """The name and array index of each free entry of a field, in SPM's order.

        Parameters
        ----------
        field
            ``"A"``, ``"B"``, ``"C"``, ``"D"``, ``"transit"``, ``"decay"`` or ``"epsilon"``.

        Returns
        -------
        dict
            From a name such as ``"V1 -> V5"`` to an index.
        """
        regions, inputs = self.regions, list(self.inputs)

        def name(index: tuple[int, ...]) -> str:
            if field in ("transit", "decay", "epsilon"):
                return regions[index[0]] if index else ""
            arrow = f"{(inputs if field == 'C' else regions)[index[1]]} -> {regions[index[0]]}"
            return f"{(inputs if field == 'B' else regions)[index[2]]}: {arrow}" if field in "BD" else arrow

        indices = [tuple(index[::-1].tolist()) for index in np.argwhere(self.prior_variance[field].T > 0)]
        return {name(index): index for index in indices}

    @property
    def parameters(self) -> pd.DataFrame:
        """The free parameters: each one's label here, its name in SPM, and its prior."""
        rows = {
            f"{field}[{name}]" if index else field: (
                f"{field}({','.join(str(i + 1) for i in index)})" if index else field,
                float(self.prior_mean[field][index]),
                float(self.prior_variance[field][index]) ** 0.5,
            )
            for field in FIELDS
            for name, index in self.entries(field).items()
        }
        return pd.DataFrame.from_dict(rows, orient="index", columns=["spm", "prior_mean", "prior_sd"])

    def with_bold(self, bold: pd.DataFrame) -> Specification:
        """The same model of other time series, such as simulated ones.

        Parameters
        ----------
        bold
            As many scans as before, with a column for each region.

        Returns
        -------
        Specification
            A copy.
        """
        return replace(self, bold=bold[self.regions].astype(float))

    @property
    def table(self) -> pd.DataFrame:
        """The free ``parameters``."""
        return self.parameters

    def _parts(self) -> Parts:
        scans = f"{len(self.bold)} scans of {self.repetition_time:g} s"
        return [f"DCM of {', '.join(self.regions)}; inputs {', '.join(self.inputs)}; {scans}", self.parameters]


def default_priors(masks: Mapping[str, Array], two_state: bool) -> tuple[dict[str, Array], dict[str, Array]]:
    """SPM's prior means and variances, given which entries of A, B, C and D exist."""
    spreads = (1 / 16, 1 / 4, 4.0, 1 / 4) if two_state else (1 / 64, 1.0, 1.0, 1.0)
    variance = {field: (masks[field] != 0) * spread for field, spread in zip("ABCD", spreads, strict=True)}
    variance["transit"] = np.full(len(masks["A"]), 1 / 256)
    variance["decay"], variance["epsilon"] = np.array(1 / 256), np.array(1 / 256)
    mean = {field: np.zeros(np.shape(values)) for field, values in variance.items()}
    mean["A"] = np.where(masks["A"], 0.0, ABSENT) if two_state else np.where(masks["A"], 1 / 128, 0.0)
    return mean, variance
