"""The two parts of a log density at a batch of points."""

from typing import NamedTuple

from bayesmodels.samplers.base.arrays import Array


class Terms(NamedTuple):
    """On a path that starts from a proposal, the "prior" is that proposal and the "likelihood" is the rest."""

    log_prior: Array
    log_likelihood: Array

    @property
    def log_joint(self) -> Array:
        return self.log_prior + self.log_likelihood


class TermsAndGradient(NamedTuple):
    log_prior: Array
    log_likelihood: Array
    gradient: Array
    """Of ``log_prior + beta * log_likelihood``, with a row for each point."""

    @property
    def log_joint(self) -> Array:
        return self.log_prior + self.log_likelihood
