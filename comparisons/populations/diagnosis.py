"""New subjects under a population that has already been fitted."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import pandas as pd

from bayesmodels.comparisons.populations import subjects
from bayesmodels.comparisons.populations.cohort import Cohort
from bayesmodels.comparisons.populations.inference import Inference
from bayesmodels.comparisons.populations.normal import NormalFamily
from bayesmodels.samplers.base import Array, listed
from bayesmodels.samplers.base.result import Parts, Result
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.weights import normalised

TOLERANCE = 0.005  # nats, for each subject
TRIED = 64  # populations, under which the subjects' draws are checked
MIN_WORTH = 50  # of the population's draws, once a new subject has weighted them


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Diagnosis(Result):
    """The result of :meth:`Population.diagnose`.

    Attributes
    ----------
    table
        The probability that each subject follows each model or subgroup.
    estimates
        Each subject's parameters, as in :class:`Population`.
    """

    table: pd.DataFrame
    estimates: pd.DataFrame
    warnings: tuple[str, ...] = ()

    NUMBER_FORMAT = "{:.3f}"

    def _parts(self) -> Parts:
        return [f"Diagnosis of {len(self.table)} new subjects", self.table, self.estimates]


def diagnosed(
    family: NormalFamily,
    cohort: Cohort,
    examples: Mapping[Hashable, Density],
    points: Array,
    cells: pd.Index,
) -> Diagnosis:
    """Each subject is taken alone. Their likelihood weights the population's draws, as a refit with them would."""
    inference = Inference(family, cohort)
    inference.follow(points)
    inference.draw_for(points[:: -(-len(points) // TRIED)], TOLERANCE * len(cohort.subjects) ** 0.5)
    weighed, index = inference.weigh(points)[1], cells.unique(0)
    weights, doubts = normalised(weighed.log_likelihoods), inference.doubts_of_draws()
    if (is_unusual := (weights**2).sum(1) > 1 / MIN_WORTH).any():
        doubts += (f"Subject {listed(index[is_unusual])} is unlike the population. Fit it again with them.",)
    joint = weights * weighed.attributions
    return Diagnosis(
        table=pd.DataFrame(joint.sum(2).T, index, family.hierarchy.components),
        estimates=subjects.Subjects(cohort, examples, family.models, weighed, cells).estimates(joint),
        warnings=doubts,
    )
