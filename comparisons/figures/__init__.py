"""The figures of the comparisons. They take tables and fits, never the results that call them.

The palette and the helpers that all figures share are in ``samplers.figures``.
"""
