"""Which models do a group's subjects use? Everything here starts from a table of log evidences.

``random_effects``, ``fixed_effects``, ``between`` and ``regression`` are the analyses. ``exact``, ``nuts`` and ``vb``
each find the posterior of the model frequencies, as the mixture in ``dirichlet``.
"""
