"""Labels and lists, as messages and tables show them."""

from collections.abc import Collection, Iterable, Sequence
from itertools import product
from typing import Any


def element_labels(name: str, axes: Sequence[Iterable[object]]) -> list[str]:
    """A label for each element of a variable, such as ``effect[north, 2]``, given the labels along each axis."""
    return [f"{name}[{', '.join(map(str, index))}]" if index else name for index in product(*axes)]


def listed(items: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    """The first few items, for a message."""
    names = [str(item) for item in items]
    return separator.join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def as_list(names: Iterable[Any]) -> list[Any]:
    """Names as a list, where a user may give one alone."""
    return [names] if isinstance(names, str) else list(names)


def require_among(name: object, known: Collection[object], kind: str, owner: str = "") -> None:
    """Refuse an unknown name, and list the known ones."""
    if name not in known:
        lacks, has = (f"{owner} has no", "It has") if owner else ("There is no", "There are")
        raise ValueError(f"{lacks} {kind} {name!r}. {has}: {listed(map(repr, known), 20)}.")
