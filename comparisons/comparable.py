"""Which evidences can be compared.

A density changes with the unit of measurement and a probability does not. So two models must not only explain the
same values: they must give a density to as many of them, or the unit would choose the winner.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from bayesmodels.samplers.base.errors import ModelError
from bayesmodels.samplers.results import Evidence, Observed


@contextmanager
def naming(whose: str) -> Iterator[None]:
    """Say which of many models or subjects a refusal is about."""
    try:
        yield
    except (ModelError, TypeError) as error:
        raise (ModelError if isinstance(error, ModelError) else TypeError)(f"{whose}: {error}") from error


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
