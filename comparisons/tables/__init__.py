"""Users' tables, read as they are kept and refused where they could be misread.

A file becomes a grid of text (``grids``), then named columns (``cells``), then typed ones (``values``). The
``evidence_*`` modules arrange and check log evidences, and ``subjects`` matches a table's rows to subjects.
"""
