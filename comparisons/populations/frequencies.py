"""How frequent each model or subgroup is, in the form that ``group_bms`` gives."""

import numpy as np
import pandas as pd

from bayesmodels.comparisons.populations.draws import Posterior
from bayesmodels.comparisons.selection.dirichlet import DirichletMixture, GroupSolution
from bayesmodels.comparisons.selection.evidences import EvidenceTable
from bayesmodels.comparisons.selection.random_effects import GroupSelection, frequency_table
from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration.effects.plate import pick
from bayesmodels.samplers.results import Evidence
from bayesmodels.samplers.weights import log_mean_exp


def assignments(found: Posterior, rng: np.random.Generator) -> Array:
    """A draw of each subject's component at each point."""
    shares = np.moveaxis(found.weighed.attributions, 0, -1)
    return pick(shares, rng.random((*shares.shape[:2], 1)))


def selection(
    found: Posterior, assigned: Array, subjects: pd.Index, components: pd.Index, evidence: Evidence
) -> GroupSelection:
    """Given the assignments the frequencies are Dirichlet, whatever the populations, and so are summarised exactly.

    The omnibus risk follows from their density at equal frequencies (Savage and Dickey).
    """
    size, weights = len(components), found.weights
    counts = np.column_stack([(assigned == k).sum(0) for k in range(size)]).astype(np.int32)
    posterior = DirichletMixture(prior=np.ones(size), counts=counts, weights=weights)
    ratios = posterior.density_ratios(np.full(size, 1 / size))
    odds, attributions = weights @ ratios, (found.weighed.attributions @ weights).T
    risk = float(odds / (1 + odds))
    log_z = log_mean_exp(found.weighed.log_integrals + np.log(len(weights) * weights)).T
    data = EvidenceTable(log_z=pd.DataFrame(log_z, subjects, components), mcse=np.zeros_like(log_z))
    solution = GroupSolution(posterior=posterior, attributions=attributions, log_z=0.0, sampling_error=found.mcse_of)
    return GroupSelection(
        method="population",
        table=frequency_table(solution, None, data, "population", risk).set_axis(components),
        omnibus_risk=risk,
        omnibus_risk_mcse=float(found.mcse_of(ratios[:, None])[0] / (1 + odds) ** 2),
        attributions=pd.DataFrame(attributions, subjects, components),
        evidence=evidence,
        prior=pd.Series(1.0, components, name="prior"),
        log_z=data.log_z,
        posterior=posterior,
        warnings=evidence.warnings,
    )
