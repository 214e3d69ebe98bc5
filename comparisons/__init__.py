"""Results in, verdicts out: posteriors, models, studies, groups, reduction and averaging.

Each subpackage has one job, and ``pyproject.toml`` gives the order in which they may import each other. PyMC and
Matplotlib take seconds to load, so the analyses of tables import them inside the functions that need them.
"""
