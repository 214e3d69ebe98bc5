"""The hierarchical model of a group, from the functions that describe one subject.

``population`` is the function and its result, and ``inference`` the method. ``normal`` and ``custom`` are the two kinds
of population, and ``likelihoods`` and ``cohort`` run the subjects' own models.
"""
