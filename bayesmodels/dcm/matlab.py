"""Read SPM's files: DCM, GCM, and SPM.mat with its volumes of interest."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayesmodels.comparisons.tables.grids import mat_reader
from bayesmodels.comparisons.tables.reading import File
from bayesmodels.dcm.building import specify
from bayesmodels.dcm.specification import FIELDS, Specification, default_priors
from bayesmodels.samplers.base import Array, Positive, checked
from bayesmodels.samplers.results import Evidence, Findings, Gaussian

SPM_ECHO_TIME = 0.04
SPM_DELAY = 1.0  # seconds, for a file that gives none
LEAD_IN = 32  # bins that SPM's regressors have before the first scan

type Struct = dict[str, Any]


def load(path: File, *names: str) -> Struct:
    """The named variables of a .mat file of any version, or all of them."""
    reader = mat_reader()
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        return reader.read_mat(Path(path), variable_names=names or None)
    except Exception as error:  # a damaged file fails in many ways, from zlib's to h5py's
        raise ValueError(f"{path} cannot be read as a MATLAB file: {error}") from error


def dense(value: Any) -> Array:
    return np.asarray(value.toarray() if sparse.issparse(value) else value, float)


def shaped(value: Any, *shape: int) -> Array:
    """An array with the unit dimensions that MATLAB and the reader drop. An empty one is all zeros."""
    array = dense(value)
    if array.size and [k for k in array.shape if k != 1] != [k for k in shape if k != 1]:
        raise ValueError(f"an array has shape {array.shape} where {shape} is needed")
    return array.reshape(shape) if array.size else np.zeros(shape)


def option(struct: Any, name: str, default: Any) -> Any:
    """A field, unless it is absent or empty."""
    value = struct.get(name) if isinstance(struct, dict) else None
    empty = value is None or (isinstance(value, np.ndarray | list) and not len(np.atleast_1d(value)))
    return default if empty else value


def is_on(options: Struct, name: str) -> bool:
    return bool(dense(option(options, name, 0)).any())


def cell_list(value: Any) -> list[Any]:
    """A cell array as a list: the reader unwraps one that has a single element."""
    return value if isinstance(value, list) else [value]


def names(value: Any, count: int, prefix: str) -> list[str]:
    found = [str(cell_list(name)[0]).strip() for name in cell_list(value)]
    return found if len(found) == count else [f"{prefix}{k + 1}" for k in range(count)]


def vector(struct: Struct) -> Array:
    """A struct of parameters in SPM's order."""
    return np.concatenate([dense(option(struct, field, [])).ravel(order="F") for field in FIELDS])


def fields(values: Array, like: dict[str, Array]) -> dict[str, Array]:
    """The reverse of ``vector``. A bilinear model's vector has no D."""
    sizes = [like[field].size for field in FIELDS]
    if len(values) == sum(sizes) - like["D"].size:
        sizes[FIELDS.index("D")] = 0
    if len(values) != sum(sizes):
        raise ValueError(f"its prior has {len(values)} parameters, which does not fit its a, b, c and d")
    parts = dict(zip(FIELDS, np.split(values, np.cumsum(sizes)[:-1]), strict=True))
    return {f: part.reshape(like[f].shape, order="F") if part.size else 0 * like[f] for f, part in parts.items()}


def variances(covariance: Any) -> Array:
    """The diagonal of a covariance that SPM stores as a struct, a vector or a matrix."""
    matrix = vector(covariance) if isinstance(covariance, dict) else np.squeeze(dense(covariance))
    if matrix.ndim < 2:
        return matrix
    if np.count_nonzero(matrix) > np.count_nonzero(np.diag(matrix)):
        raise ValueError("its prior makes parameters correlated, as SPM's does above 8 regions, which is not modelled")
    return np.diag(matrix)


def specification(dcm: Struct) -> Specification:
    options, fitted = option(dcm, "options", {}), option(dcm, "M", {})
    spectral = str(option(options, "analysis", "")).upper() == "CSD" or "csd" in str(option(fitted, "IS", ""))
    if "xU" in dcm and "a" not in dcm:
        raise ValueError("it is a DCM for EEG or MEG, and only DCM for fMRI is modelled")
    if spectral or is_on(options, "induced"):
        raise ValueError("it is a spectral (cross-spectral density) DCM, which is not modelled")
    if is_on(options, "stochastic"):
        raise ValueError("it is a stochastic DCM, which is not modelled")
    if is_on(options, "hidden"):
        raise ValueError("it has hidden regions, which are not modelled")
    n = round(dense(dcm["a"]).size ** 0.5)
    bold, inputs = dense(dcm["Y"]["y"]), dense(dcm["U"]["u"])
    bold, inputs = shaped(bold, len(bold), n), inputs.reshape(len(inputs), -1)
    m, two_state = inputs.shape[1], is_on(options, "two_state")
    input_names = names(option(dcm["U"], "name", []), m, "U")
    shapes = {"A": (n, n), "B": (n, n, m), "C": (n, m), "D": (n, n, n)}
    mean, variance = default_priors({f: shaped(dcm.get(f.lower(), []), *shapes[f]) for f in shapes}, two_state)
    if (given := option(fitted, "pE", option(options, "pE", None))) is not None:
        mean = fields(vector(given), mean)
    if (given := option(fitted, "pC", option(options, "pC", None))) is not None:
        variance = fields(variances(given), variance)
    regions = option(dcm["Y"], "name", option(dcm.get("xY"), "name", []))
    return Specification(
        # An estimated DCM holds its data scaled.
        bold=pd.DataFrame(bold / dense(option(dcm["Y"], "scale", 1)).item(), columns=names(regions, n, "R")),
        inputs=pd.DataFrame(inputs - inputs.mean(axis=0) * is_on(options, "centre"), columns=input_names),
        dt=dense(dcm["U"]["dt"]).item(),
        repetition_time=dense(dcm["Y"]["dt"]).item(),
        echo_time=dense(option(dcm, "TE", SPM_ECHO_TIME)).item(),
        delays=shaped(option(fitted, "delays", option(dcm, "delays", np.full(n, SPM_DELAY))), n),
        confounds=dense(option(dcm["Y"], "X0", np.ones(len(bold)))).reshape(len(bold), -1),
        two_state=two_state,
        prior_mean=mean,
        prior_variance=variance,
        spm_noise=(np.squeeze(dense(option(options, "hE", 6))), variances(option(options, "hC", 1 / 128))),
        spm_max_regions=int(dense(option(options, "maxnodes", option(options, "nmax", 8))).item()),
    )


def estimate(dcm: Struct) -> Findings:
    if "Ep" not in dcm:
        raise ValueError("it has not been estimated")
    table = specification(dcm).parameters
    free = np.flatnonzero(variances(dcm["M"]["pC"]))
    labels, covariance = tuple(table.index), dense(dcm["Cp"])[np.ix_(free, free)]
    return Findings(
        gaussian=Gaussian(mean=vector(dcm["Ep"])[free], covariance=covariance, labels=labels),
        prior=Gaussian(mean=table.prior_mean.to_numpy(), covariance=np.diag(table.prior_sd**2), labels=labels),
        evidence=Evidence(log_z=dense(dcm["F"]).item(), mcse=0.0, method="SPM", kind="approximation"),
    )


def locate(files: list[str], folder: Path) -> dict[str, str]:
    """Where a GCM's files are: as written or, if the study has moved, under the GCM's folder.

    The same leading folders are dropped from all, and only while they stay distinct, so subjects are never
    mixed up.
    """
    parts = {file: PureWindowsPath(file.strip()).parts for file in files}
    layouts = [
        {file: folder.joinpath(*part[drop:]) for file, part in parts.items()}
        for drop in range(max(map(len, parts.values()), default=1))
    ]
    layouts = [layout for layout in layouts if len(set(layout.values())) == len(set(parts.values()))]
    layouts.insert(0, {file: folder / file.strip() for file in files})
    best = max(layouts, key=lambda layout: sum(path.is_file() for path in layout.values()))
    if missing := [file for file, path in best.items() if not path.is_file()]:
        raise FileNotFoundError(f"The GCM names {missing[0]}, which is neither there nor under {folder.resolve()}.")
    return {file: str(path) for file, path in best.items()}


def convert[T](cell: Any, where: str, make: Callable[[Struct], T]) -> T:
    """One DCM, held in the cell or in the file that it names."""
    if isinstance(cell, str):
        cell = load(cell, "DCM").get("DCM")
    if not isinstance(cell, dict):
        raise ValueError(f"{where} holds no DCM.")
    try:
        return make(cell)
    except KeyError as error:
        raise ValueError(f"Cannot use {where}: it has no field {error}.") from error
    except ValueError as error:
        raise ValueError(f"Cannot use {where}: {str(error).rstrip('.')}.") from error


def gather[T](file: File, make: Callable[[Struct], T]) -> T | list[list[T]]:
    path = Path(file)
    content = load(path, "DCM", "GCM")
    if "GCM" not in content:
        if "DCM" not in content:
            raise ValueError(f"{path} holds no variable DCM or GCM. For an SPM.mat, use bm.dcm.read_session.")
        return convert(content["DCM"], str(path), make)

    # The reader drops the cell array's shape, and flattens it by columns in version 7.3 alone.
    subjects, models = next(shape for name, shape, _ in mat_reader().whosmat(path) if name == "GCM")[:2]
    cells = cell_list(content["GCM"])
    if cells and isinstance(cells[0], list):
        cells = [row[k] for k in range(models) for row in cells]
    if not cells or len(cells) != subjects * models:
        raise ValueError(f"The GCM in {path} should be a cell array of subjects by models.")
    files = locate([cell for cell in cells if isinstance(cell, str)], path.parent)
    cells = [files[cell] if isinstance(cell, str) else cell for cell in cells]
    return [
        [convert(cells[i + subjects * k], f"GCM{{{i + 1},{k + 1}}} of {path}", make) for k in range(models)]
        for i in range(subjects)
    ]


def read(path: File) -> Specification | list[list[Specification]]:
    """Read the model and data in one of SPM's DCM or GCM files, estimated or not, of version 7 or 7.3.

    Parameters
    ----------
    path
        A ``.mat`` file with the variable ``DCM`` or ``GCM``.

    Returns
    -------
    Specification, or list of lists of them
        A GCM gives ``specs[subject][model]``. It may hold DCMs or the names of their files.

    Raises
    ------
    ValueError
        For a kind of DCM that is not modelled: stochastic, spectral, or for EEG.
    """
    return gather(path, specification)


def read_estimates(path: File) -> Findings | list[list[Findings]]:
    """Read the posterior, prior and free energy that SPM found, for ``bm.reduce`` and ``bm.peb``.

    Parameters
    ----------
    path
        A DCM or GCM file that SPM has estimated.

    Returns
    -------
    Findings, or list of lists of them
        A GCM gives ``fits[subject][model]``.
    """
    return gather(path, estimate)


@checked
def read_session(spm: File, vois: Sequence[File], *, echo_time: Positive, **wiring: Any) -> Specification:
    """Specify a DCM from a first-level ``SPM.mat`` and one ``VOI_*.mat`` for each region.

    Parameters
    ----------
    spm
        The path of ``SPM.mat``.
    vois
        The paths of the regions' files, all from one session.
    echo_time
        In seconds.
    **wiring
        Arguments of :func:`specify`: ``drives``, ``connections``, ``modulations``, ``delays``, ``centre`` and
        ``two_state``.

    Returns
    -------
    Specification
        Its inputs are the session's conditions, and its confounds are the first region's.
    """
    vois = [vois] if isinstance(vois, str | PathLike) else vois
    try:
        design, regions = load(spm, "SPM")["SPM"], [load(voi, "xY")["xY"] for voi in vois]
        sessions = {int(dense(option(region, "Sess", 1)).item()) for region in regions}
        if len(sessions) != 1 or len({np.size(region["u"]) for region in regions}) != 1:
            raise ValueError("Give one VOI file for each region, all from the same session.")
        by_session = cell_list(design["Sess"]["U"])
        if not 1 <= (session := sessions.pop()) <= len(by_session):
            raise ValueError(f"The VOIs are from session {session}, but {spm} has {len(by_session)}.")
        conditions = by_session[session - 1]
        columns = [dense(u).reshape(np.shape(u)[0], -1)[LEAD_IN:] for u in cell_list(conditions["u"])]
        labels = [name for cell in cell_list(conditions["name"]) for name in cell_list(cell)]
        spec = specify(
            pd.DataFrame(np.column_stack([dense(r["u"]) for r in regions]), columns=[r["name"] for r in regions]),
            pd.DataFrame(np.hstack(columns), columns=labels),
            dt=dense(cell_list(conditions["dt"])[0]).item(),
            repetition_time=dense(design["xY"]["RT"]).item(),
            echo_time=echo_time,
            **wiring,
        )
        if "confounds" in wiring:
            return spec
        # SPM's own constant is whitened, so specify would not know it for one, and would add another.
        return replace(spec, confounds=dense(option(regions[0], "X0", spec.confounds)).reshape(len(spec.bold), -1))
    except KeyError as error:
        raise ValueError(f"{spm} or one of the VOI files has no {error}. Are they SPM's first-level files?") from error
