"""How far the Monte Carlo errors of the subjects' evidences move the group's result."""

from dataclasses import replace

import numpy as np

from bayesmodels.comparisons.selection.dirichlet import DirichletMixture
from bayesmodels.comparisons.selection.evidences import EvidenceTable
from bayesmodels.comparisons.selection.vb import variational
from bayesmodels.samplers.base import Array

REPEATS = 32  # gives each standard error to about an eighth of itself
WORK = 5e8  # cells of the table times draws


def inherited_errors(posterior: DirichletMixture, members: Array | None, data: EvidenceTable, method: str) -> Array:
    """Standard errors of the frequencies (row 0) and exceedances (row 1), of models or of families.

    The table is perturbed by its errors, many times. The variational scheme is simply run again. The
    true posterior need not be: to first order, an expectation moves by its posterior covariance with
    the change in the log likelihood.
    """
    if not data.mcse.any():
        return np.zeros((2, 1))
    rng = np.random.default_rng(0)  # an exact result should not depend on a seed
    members = np.eye(len(posterior.prior), dtype=bool) if members is None else members
    noises = (data.mcse * rng.normal(size=data.mcse.shape) for _ in range(REPEATS))

    if method == "vb":
        tables = (replace(data, log_z=data.log_z + noise).likelihood() for noise in noises)
        reruns = [variational(table, posterior.prior).posterior.merge(members) for table in tables]
        return np.std([[rerun.means()[0], rerun.exceedances()[0]] for rerun in reruns], axis=0, ddof=1)

    likelihood = data.likelihood()
    frequencies = posterior.draws(int(np.clip(WORK / likelihood.size / 8, 200, 4000)), rng)
    merged = frequencies @ members
    outcomes = np.array([merged, merged == merged.max(axis=1, keepdims=True)])
    outcomes -= outcomes.mean(axis=1, keepdims=True)
    inverse_totals = 1 / (frequencies @ likelihood.T)
    changes = [((inverse_totals @ (likelihood * noise)) * frequencies).sum(axis=1) for noise in noises]
    return np.sqrt(np.mean((np.array(changes) @ outcomes / len(frequencies)) ** 2, axis=1))
