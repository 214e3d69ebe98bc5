"""Which evidences can be compared, and how sure a result is that rests on them.

A density changes with the unit of measurement and a probability does not. So two models must not only explain the
same values: they must give a density to as many of them, or the unit would choose the winner.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from bayesmodels.samplers.base import ModelError
from bayesmodels.samplers.results import Evidence, Kind, Observed

SUREST_FIRST: tuple[Kind, ...] = ("exact", "estimate", "lower bound", "approximation")


@contextmanager
def naming(whose: str) -> Iterator[None]:
    """Say which of many models or subjects a refusal is about."""
    try:
        yield
    except (ValueError, TypeError) as error:
        kind = next(kind for kind in (ModelError, ValueError, TypeError) if isinstance(error, kind))
        raise kind(f"{whose}: {error}") from error


def require_comparable(evidences: Mapping[Any, Evidence | Observed], same_data: bool, whose: str = "") -> None:
    """Refuse evidences of different data, unless ``same_data`` is off, and a probability set against a density."""
    digests = {found.data: name for name, found in evidences.items() if found.data}
    if same_data and len(digests) > 1:
        (one, first), (other, second), *_ = digests.items()
        raise ModelError(
            f"Models {first!r} and {second!r} explain different data{whose} ({one}; against {other}), so their "
            "evidences cannot be compared. Give both the same observed values (for log y, a LogNormal on y), or pass "
            "same_data=False (in a command, --allow-different-data) if they differ only in coding."
        )
    counts = sorted(((found.scored, name) for name, found in evidences.items() if found.scored), key=lambda x: x[0][1])
    if counts:
        (fewest, first), (most, second) = counts[0], counts[-1]
        if fewest[1] < most[1] and (sum(fewest) == sum(most) or not fewest[1]):
            raise ModelError(
                f"Model {first!r} gives a probability to values{whose} to which {second!r} gives a density (densities "
                f"for {fewest[1]} values against {most[1]}), so the winner would depend on the unit of measurement. "
                "Use discrete distributions in both, or censor both at the same bounds."
            )


def least_sure(kinds: Iterable[Kind]) -> Kind:
    """The kind of a result that rests on all of these. A group's evidence on lower bounds is one too."""
    return max(kinds, key=SUREST_FIRST.index)


def remark_on(kind: Kind) -> str:
    """A line for a printed result, if its Monte Carlo errors are not all of its error."""
    return "" if kind in ("exact", "estimate") else f"It rests on evidences that are only {kind}s."
