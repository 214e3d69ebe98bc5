"""What all figures share, and the figure of marginal posteriors.

``style`` has the palette, and ``plotted`` gives a result its ``plot``. Matplotlib loads only when something is drawn.
"""
