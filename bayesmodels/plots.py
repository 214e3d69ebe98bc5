"""Plots of posteriors, on Matplotlib axes that you may pass."""

from bayesmodels.comparisons.figures.posteriors import bayes_rule, free_energy, marginals, pair, predictive

__all__ = ["bayes_rule", "free_energy", "marginals", "pair", "predictive"]
