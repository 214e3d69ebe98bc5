"""Find a table's columns by name, however a user spells them."""

import re
from collections.abc import Collection
from typing import Any

from bayesmodels.samplers.base import listed

SUBJECT_NAMES = ("subject", "subjects", "subject_id", "subj", "sub", "participant", "participant_id", "id")
MODEL_NAMES = ("model", "models", "model_name")
# A file's columns that have no name, or share one, are told apart by their places.
UNNAMED = re.compile(r"column \d+")
REPEATED = re.compile(r"(.+) \(column \d+\)")


def plain(name: object) -> str:
    """A name without its letter case and spacing."""
    return re.sub(r"[\s_-]", "", str(name)).casefold()


def words(name: object) -> list[str]:
    """The words of a name, in lower case: ``meanBIC_2`` has ``mean`` and ``bic``."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).casefold())


def counting_order(name: str) -> str:
    """A key that sorts ``s2`` before ``s10``."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def find_column(columns: Collection[Any], *names: str) -> str | None:
    """The first of ``names`` among a table's columns, whatever its letter case and spacing."""
    for name in names:
        if name in columns:
            return name
        found = [column for column in columns if plain(REPEATED.sub(r"\1", str(column))) == plain(name)]
        if len(found) > 1:
            raise ValueError(f"{found[0]!r} and {found[1]!r}: two columns are named {name!r}. Rename one.")
        if found:
            return found[0]
    return None


def require_column(columns: Collection[Any], name: str, owner: object) -> str:
    """Like :func:`find_column`, but a missing column is an error."""
    if (found := find_column(columns, name)) is None:
        raise ValueError(f"{owner} has no column {name!r}. Its columns are: {listed(columns, 20)}.")
    return found
