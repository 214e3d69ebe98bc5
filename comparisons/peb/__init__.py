"""Parametric empirical Bayes: a linear model of the subjects' parameters.

``analysis`` is the function and its result, and ``algebra`` the Gaussian second level. ``priors``, ``tilted`` and
``bounded`` make a Gaussian likelihood for parameters whose prior is not Gaussian.
"""
