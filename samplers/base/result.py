"""What every result has: a table, warnings, and a form for the terminal and for a notebook."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, ClassVar

import pandas as pd

from bayesmodels.samplers.base.errors import warn

type Parts = Sequence[str | pd.DataFrame]

WARNING_STYLE = "border-left: 4px solid #e69f00; padding-left: 0.6em"
VISIBLE_ERROR = 5e-4  # the least that shows in three decimals


class Result:
    """The base of all results. Each is a frozen dataclass with ``repr=False``, and has a tag for ``bm.save``.

    Attributes
    ----------
    table : pandas.DataFrame
        The main findings.
    warnings : tuple of str
        Why they should not be trusted. Empty when nothing was found.
    """

    NUMBER_FORMAT: ClassVar[str] = "{:.4g}"
    MAX_ROWS: ClassVar[int] = 120

    if TYPE_CHECKING:  # a subclass makes each a field or a property

        @property
        def table(self) -> pd.DataFrame: ...

        @property
        def warnings(self) -> tuple[str, ...]: ...

    def _parts(self) -> Parts:
        """The lines and tables to show, in order, starting with a heading. Empty lines are left out."""
        return [type(self).__name__, self.table]

    def __repr__(self) -> str:
        shown = [part if isinstance(part, str) else part.to_string(**self._style) for part in self._parts()]
        return "\n".join([*filter(None, shown), *[f"Warning: {warning}" for warning in self.warnings]])

    def _repr_html_(self) -> str:
        heading, *parts = self._parts()
        shown = [f"<p><strong>{escape(str(heading))}</strong></p>"]
        shown += [f"<p>{escape(x)}</p>" if isinstance(x, str) else x.to_html(**self._style) for x in parts if len(x)]
        shown += [f'<p role="alert" style="{WARNING_STYLE}">Warning: {escape(x)}</p>' for x in self.warnings]
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(shown)}</div>'  # a label's $ stays text

    @property
    def _style(self) -> dict[str, object]:
        return {"float_format": self.NUMBER_FORMAT.format, "na_rep": "", "max_rows": self.MAX_ROWS}


def warned[R: Result](result: R) -> R:
    """The result, after raising each of its warnings. A public function ends with this."""
    warn(result.warnings)
    return result


def without_tiny_errors(table: pd.DataFrame) -> pd.DataFrame:
    """A table to show, without its columns of Monte Carlo errors that would read 0.000."""
    tiny = [name for name in table if str(name).endswith("mcse") and not (table[name] >= VISIBLE_ERROR).any()]
    return table.drop(columns=tiny)
