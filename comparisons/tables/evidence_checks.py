"""Refuse numbers that may not be log evidences, whether they came in a file, a DataFrame or an array.

No check here changes what is read. Each finds a sign of something else, and asks the user to say what the table holds.
"""

import json
import re
from collections.abc import Callable, Hashable
from typing import Literal

import numpy as np
import pandas as pd

from bayesmodels.comparisons.tables.columns import plain, words
from bayesmodels.comparisons.tables.values import summary_label
from bayesmodels.samplers.base import Array

type Holds = Literal["log_evidence", "bic", "aic", "deviance"]

MISSING_CODES = [-999, -9999, -99999, -999999]
FAR = 10.0  # nats. A lead this large decides a subject, so a stray number that has it decides the group
SMALL = 5.0  # below the criterion of any real fit: a single choice between two options has a deviance of 1.4
TINY = 1e-3  # values that are all below it are evidences whose logs were never taken
ROUNDED_SUM = 0.01  # how far probabilities that were written with two decimals may be from summing to 1
HALVED = 2  # no rival divides a criterion by this for every subject, unless the other model is hopeless
NEARER_ZERO = 10  # nor is a log evidence this many times nearer to zero than two others, for every subject
OUTSIDE = 2  # times the rows' range. No subject lies that far from their mean, though a sum or an SD does
FEW_CELLS = 12  # simulated values about zero are all positive in 1 of 4,000 tables of this size
LAST_ROWS = 8  # as many summaries as pandas' describe gives
SCREENED = 8  # columns that are tried first, for speed alone
MIN_SUMMARISED = 3  # with fewer, a subject is the mean of the others too easily
FINE = 0.005  # rounding, in SDs of the differences between models, at which no subject equals a summary by chance

OTHER_MEASURES = re.compile(
    r"\b(bic|aicc?|dic|waic|looic|deviance|n?ll|nlog ?l|nloglik\w*|(neg\w*)?log ?l(ik\w*)?|negll|"
    r"(?<!marginal )likelihood|neg\w* log|rmse|mse|sse|rss)\b"
)
COVARIATES = {"age", "sex", "gender", "iq", "education", "score", "accuracy", "trials", "ntrials", "n", "session"}
# These are also people's names and initials, so they count only if the numbers agree.
SHORT_SUMMARY_WORDS = {"sd", "std", "se", "sem", "var", "min", "max", "m", "all", "count"}
SUMMARIES: dict[str, Callable[[Array], Array]] = {
    "sum": lambda rows: rows.sum(0),
    "mean": lambda rows: rows.mean(0),
    "median": lambda rows: np.median(rows, 0),
    "SD": lambda rows: rows.std(0, ddof=1),
    "population SD": lambda rows: rows.std(0),
    "standard error": lambda rows: rows.std(0, ddof=1) / len(rows) ** 0.5,
    "variance": lambda rows: rows.var(0, ddof=1),
    "minimum": lambda rows: rows.min(0),
    "maximum": lambda rows: rows.max(0),
}
SAY_SO = 'read it with bm.read_evidences(table, holds="log_evidence") (in a command, --holds log_evidence)'
OR_CRITERION = 'For BIC, AIC or deviance, give holds="bic", "aic" or "deviance", and they are converted'
LIST_MODELS = "list the models with bm.read_evidences(table, models=[...]) (in a command, --model)"


def check_name(name: Hashable, holds: Holds | None, source: object = "The table") -> None:
    """Refuse a column whose name says that it holds something else."""
    found = OTHER_MEASURES.search(" ".join(words(name)))
    if found is None or holds == "log_evidence" or found[0].removesuffix("c") == str(holds).removesuffix("c"):
        return
    if holds is not None:
        raise ValueError(f"{source}: the column {name!r} is not named as {holds}. Rename it, or {LIST_MODELS}.")
    raise ValueError(
        f"{source}: the column {name!r} is named as a measure of fit, and not as a log evidence. {OR_CRITERION}. "
        f"A maximised likelihood pays nothing for complexity: make a BIC of it. If it holds log evidences, {SAY_SO}."
    )


def check_values(table: pd.DataFrame, holds: Holds | None, *, are_models: bool, sign_is_known: bool = False) -> None:
    """Check a table of subjects by models, as it was given, before any criterion is converted.

    ``are_models`` says that each column is known to be a model, and ``sign_is_known`` that larger is better.
    """
    check_rows(table, by_numbers=holds != "log_evidence")
    if not are_models:
        _check_columns(table, holds)
    if holds is None and not sign_is_known:
        _check_sign(table)
    if holds != "log_evidence":
        _check_zeros(table)
        _check_codes(table)


def _is_whole(values: Array) -> bool:
    return bool((values == np.round(values)).all())


def _is_named(table: pd.DataFrame) -> bool:
    """Simulations and examples come as bare arrays, and often put a model at zero, or far from the rest."""
    return any(isinstance(name, str) for name in table.columns)


def _check_sign(table: pd.DataFrame) -> None:
    values = table.to_numpy()[np.isfinite(table.to_numpy())]
    if not values.any() or values.min() < 0:
        return
    if np.allclose(table.sum(axis=1), 1, atol=ROUNDED_SUM) and not _is_whole(values) and len(table) > 1:
        raise ValueError(f"Each row sums to 1, as probabilities do. Take their logs. If they are logs, {SAY_SO}.")
    if values.min() == 0:  # relative to the worst model, or a criterion relative to the best
        is_example = values.max() < SMALL or _is_whole(values) or not _is_named(table)
    else:
        is_example = TINY < values.max() < SMALL and values.size <= FEW_CELLS
    if not is_example:
        raise ValueError(
            f"No value in the table is negative, and nothing says whether larger is better. {OR_CRITERION}. "
            f"If they are log evidences or free energies, {SAY_SO}."
        )


def _check_codes(table: pd.DataFrame) -> None:
    """Among numbers with decimals, a whole -999 is a code for a missing value."""
    values = table.to_numpy()
    is_code = np.isin(values, MISSING_CODES)
    others = values[~is_code & np.isfinite(values)]
    if is_code.any() and not _is_whole(others) and not (others.min() <= values[is_code].max() <= others.max()):
        row, column = np.argwhere(is_code)[0]
        raise ValueError(
            f"Subject {table.index[row]} has exactly {values[row, column]:g} under {table.columns[column]}, as if its "
            f"fit had failed. Fit it again, or leave the subject out. If that is its log evidence, {SAY_SO}."
        )


def _check_zeros(table: pd.DataFrame) -> None:
    """Values relative to a baseline or to the best have a zero in each row. Elsewhere zeros lie among small values."""
    values = table.to_numpy()
    is_zero = values == 0
    others = np.abs(values[~is_zero & np.isfinite(values)])
    if not is_zero.any() or not others.size:
        return
    is_measured = not _is_whole(others)
    nearest = np.where(is_zero, np.inf, np.abs(values)).min(axis=1)
    if is_zero.any(axis=1).all():
        # A model that failed for everyone cannot be told from a baseline that is far from all the others.
        is_stray = is_zero.all(axis=0) & bool(is_measured and _is_named(table) and nearest.min() >= FAR)
        is_stray = np.broadcast_to(is_stray, values.shape)
    else:
        usual = np.median(others) if is_measured else others.min()  # whole numbers near zero may as well be zero
        is_apart = ((nearest >= FAR) & (usual >= FAR)) | (is_measured and others.min() > 1)
        is_stray = is_zero & (is_apart & (_is_named(table) | ~is_zero.all(axis=1)))[:, None]
    if is_stray.any():
        row, column = np.argwhere(is_stray)[0]
        raise ValueError(
            f"Subject {table.index[row]} has exactly 0 under {table.columns[column]}, far from the other values, as if "
            f"its fit had failed. Fit it again, or leave the subject out. If 0 is its log evidence, {SAY_SO}; "
            "convert a criterion first, by multiplying it by -0.5."
        )


def _check_columns(table: pd.DataFrame, holds: Holds | None) -> None:
    """Refuse a column that holds something else than the others, such as ages."""
    for name in table.columns:
        check_name(name, holds)
    values = table.to_numpy()
    is_never_negative = (values >= 0).all(axis=0) & values.any(axis=0)
    is_count = is_never_negative & (values == np.round(values)).all(axis=0)
    is_covariate = np.array([plain(name) in COVARIATES for name in table.columns])
    signs = {
        "holds whole numbers": is_count & (_is_named(table) and not _is_whole(values) and len(table) > 1),
        "is named as a fact about the subjects": is_covariate & (values > 0).any(axis=0),
        "is far better than the others, for every subject, on another scale": _is_off_scale(table, holds),
    }
    for sign, is_odd in signs.items():
        if is_odd.any():
            raise ValueError(
                f"The column {table.columns[is_odd.argmax()]!r} {sign}, unlike a model's. Drop it, or name it with "
                f"`subject` if it labels the subjects, or {LIST_MODELS}."
            )
    if _is_named(table) and (found := _summary_among(table.T, fewest=2)):
        raise ValueError(f"The column {found[0]!r} is the {found[1]} of the others. Drop it, or {LIST_MODELS}.")


def _is_off_scale(table: pd.DataFrame, holds: Holds | None) -> Array:
    """The columns that beat the rest for everyone by lying at zero or beyond it, as a covariate would."""
    values, none = table.to_numpy(), np.zeros(table.shape[1], bool)
    if holds == "log_evidence" or (values == 0).any(axis=1).all() or len(table) == 1:
        return none
    if holds is not None:
        next_best = np.sort(values, axis=1)[:, 1:2]
        if not next_best.size or next_best.min() <= 0:  # criteria of densities have no natural zero
            return none
        return (values < np.minimum(next_best / HALVED, next_best - FAR)).all(axis=0)
    is_negative = (values < 0).all(axis=0)
    is_positive = (values >= 0).all(axis=0)
    is_real = (values > -np.inf).any(axis=0)
    if not (is_negative & is_real).any():
        return none
    leads = np.median(values - values[:, is_negative].max(axis=1, keepdims=True).clip(min=-1e300), axis=0) > FAR
    # Simulated models about zero beside a hopeless one have both signs, so those count only beside two others.
    is_suspect = is_positive if (is_positive | is_negative).all() else none
    if _is_named(table) and is_negative.sum() > 1:
        is_suspect = ~is_negative
    is_odd = is_suspect & leads
    if _is_named(table) and is_negative.sum() > 1 and len(table) > 2:
        next_best = np.sort(values, axis=1)[:, -2:-1]
        is_near_zero = (values > np.maximum(next_best / NEARER_ZERO, next_best + FAR)).all(axis=0)
        is_odd |= is_positive | (is_near_zero & (is_real.sum() > 2))
    is_example = _is_whole(values) and len(np.unique(values)) <= table.shape[1] + 2
    return none if is_example else is_odd


def check_rows(table: pd.DataFrame, *, by_numbers: bool) -> None:
    """Refuse a row that summarises the subjects. Without ``by_numbers``, its label must suggest that too."""
    if table.index.dtype.kind == "O" and (label := summary_label(table.index, alone=False)) is not None:
        raise ValueError(f"{label!r} is a summary row, and not a subject. Delete it.")
    if found := _summary_among(table, MIN_SUMMARISED, by_numbers=by_numbers):
        raise ValueError(f"{found[0]!r} is a summary row: it holds the {found[1]} of the other rows. Delete it.")


def _summary_among(table: pd.DataFrame, fewest: int, *, by_numbers: bool = True) -> tuple[Hashable, str] | None:
    """The first row, or one of the last, that is a summary of those on its other side, and which summary."""
    values, count = table.to_numpy(), len(table)
    if count <= fewest or not np.isfinite(values).all() or values.shape[1] < 2:
        return None
    candidates = [(place, values[:place]) for place in range(max(count - LAST_ROWS, fewest), count)]
    for place, rows in [*candidates, (0, values[1:])]:
        label = table.index[place]
        is_labelled = _may_name_a_summary(label, table.index[place - 1 if place else 1])
        if not (is_labelled or by_numbers):
            continue
        is_likely = _which_summary(values[place, :SCREENED], rows[:, :SCREENED], is_labelled)
        if is_likely and (name := _which_summary(values[place], rows, is_labelled)):
            return (label.item() if isinstance(label, np.generic) else label), name
    return None


def _may_name_a_summary(label: Hashable, neighbour: Hashable) -> bool:
    """As ``SD`` may, or a word among codes. A code such as ``M01`` and initials such as ``M.K.`` do not."""
    text = str(label).partition("(")[0]
    is_among_codes = bool(re.search(r"\d", str(neighbour)))
    return not re.search(r"\d", text) and (is_among_codes or set(words(text)) <= SHORT_SUMMARY_WORDS)


def _rounding(values: Array) -> float:
    decimals = next((k for k in range(10) if np.allclose(values, values.round(k), rtol=0, atol=1e-11)), 10)
    return 0.51 * 10.0**-decimals


def _which_summary(row: Array, rows: Array, is_labelled: bool) -> str | None:
    # Examples repeat their rows or count up in steps, so in them a row equals a summary by chance.
    is_example = (rows == row).all(axis=1).any() or len(np.unique(np.diff(rows, axis=0))) < 3
    if not np.ptp(rows, axis=0).any() or (is_example and not is_labelled):
        return None
    rounding = _rounding(row) + (_rounding(rows) if is_labelled else 0)  # it may have been taken before theirs
    is_precise = rounding <= FINE * np.diff(rows, axis=1).std(axis=0).max()
    is_outside = np.abs(row - rows.mean(axis=0)) > np.maximum(OUTSIDE * np.ptp(rows, axis=0), FAR)
    if not (is_labelled or is_precise or is_outside.all()):
        return None
    for name, summarise in SUMMARIES.items():
        summary, allowed = summarise(rows), np.full(len(row), rounding)
        if name == "sum":  # which gathers the rounding of its terms
            allowed = np.maximum(allowed, np.minimum(rounding * len(rows), np.abs(summary) / 1000))
        if (np.abs(row - summary) <= allowed + 1e-9 * np.abs(summary)).all():
            return name
    return None


def declared(log_z: pd.DataFrame, warnings: tuple[str, ...] = ()) -> pd.DataFrame:
    """The table, marked as holding log evidences, so that no analysis questions it or a selection from it.

    pandas copies ``attrs`` to whatever is computed from a table. So the mark records each model's range, and does not
    cover a column that is added later, or values that are negated or filled in.
    """
    values = log_z.to_numpy()
    finite = np.isfinite(values)
    lows = values.min(0, where=finite, initial=np.inf)
    highs = values.max(0, where=finite, initial=-np.inf)
    ranges = dict(zip(map(str, log_z.columns), zip(lows, highs, strict=True), strict=True))
    marked = log_z.copy(deep=False)
    # As text, which pandas copies for free.
    marked.attrs = {"log_evidence": json.dumps(ranges), "subjects": len(log_z), "warnings": list(warnings)}
    return marked


def is_declared(table: pd.DataFrame) -> bool:
    ranges = json.loads(table.attrs.get("log_evidence", "{}"))
    if not all(str(name) in ranges for name in table.columns):
        return False
    low, high = np.array([ranges[str(name)] for name in table.columns]).T
    values = table.to_numpy()
    return bool((((low <= values) & (values <= high)) | np.isneginf(values)).all())
