"""The base of results that have something to see."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bayesmodels.samplers.base.result import Result
from bayesmodels.samplers.figures.style import Drawn, Place, finished

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Plotted(Result):
    """A result with a figure. A subclass writes ``_draw``, and says in its docstring what that shows."""

    def plot(self, ax: Place = None) -> Figure:
        """Draw the result.

        Parameters
        ----------
        ax
            Matplotlib axes to draw on. Several panels share the room that they took up. By default there is a new
            figure.

        Returns
        -------
        Figure
            It says so in a corner if the result has warnings.
        """
        return finished(self._draw(ax), self.warnings)

    def _draw(self, ax: Place) -> Drawn:
        raise NotImplementedError
