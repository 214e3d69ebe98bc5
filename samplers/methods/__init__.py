"""One file for each method of ``bm.fit``. Each takes a ``Density`` and returns a ``Solution``.

A file begins with the method's idea, and then gives its textbook step. What several methods share lies below.
"""
