"""Fixed-effects model comparison: every subject uses the same model, so log evidences add up."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import logsumexp, softmax

from bayesmodels.comparisons.comparable import remark_on
from bayesmodels.comparisons.figures.bayes_factors import by_model
from bayesmodels.comparisons.selection.evidences import Errors, Source, as_evidences
from bayesmodels.comparisons.tables.families import Families, family_sizes, membership
from bayesmodels.samplers.base import Array, listed
from bayesmodels.samplers.base.result import Parts, warned, without_tiny_errors
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place
from bayesmodels.samplers.results import Kind

POSITIVE = np.log(3)  # the least log Bayes factor that Kass and Raftery call positive evidence


@dataclass(frozen=True, kw_only=True, repr=False)
class FixedEffects(Plotted):
    """The result of :func:`fixed_effects`.

    Its ``plot`` shows the group Bayes factors.

    Attributes
    ----------
    table
        A row per model: the summed ``log_z``; against the best model, the log of the group Bayes
        factor with its ``mcse``, and the average (geometric mean) Bayes factor per subject; the
        posterior ``probability``; and the number of subjects for whom it is best.
    families
        Each family's log evidence and probability, if families were given.
    influence
        A row per subject: their log Bayes factor for the winner over the runner-up, and the model
        that wins without them.
    kind
        The least sure kind among the subjects' evidences.
    """

    table: pd.DataFrame
    influence: pd.DataFrame
    families: pd.DataFrame | None = None
    membership: pd.DataFrame | None = None
    warnings: tuple[str, ...] = ()
    kind: Kind = "estimate"

    NUMBER_FORMAT = "{:.3f}"

    def _parts(self) -> Parts:
        heading = f"Fixed-effects model comparison, {len(self.influence)} subjects"
        families = [] if self.families is None else [self.families]
        return [heading, without_tiny_errors(self.table), remark_on(self.kind), *families]

    def _draw(self, ax: Place) -> Drawn:
        return by_model(ax, self.table, self.table["log_group_bayes_factor"], self.table["mcse"])


def fixed_effects(evidences: Source, *, families: Families | None = None, mcse: Errors | None = None) -> FixedEffects:
    """Compare models on the assumption that all subjects use the same one.

    One extreme subject can outvote all the others, and the result warns when that happens.
    Where subjects may differ, use :func:`group_bms`.

    Parameters
    ----------
    evidences
        A study, a table of log evidences (subjects by models), or the path of either.
    families
        ``{family: [model, ...]}``. Families are then equally probable a priori, whatever their sizes.
    mcse
        Monte Carlo errors of the log evidences: one number, or a table like theirs. A study brings its own.

    Returns
    -------
    FixedEffects
        The summed log evidences, and each subject's influence on the winner.

    References
    ----------
    Stephan, Penny, Daunizeau, Moran and Friston (2009). Bayesian model selection for group studies. NeuroImage 46,
    1004-1017.

    Examples
    --------
    >>> log_z = pd.DataFrame({"a": [-10.0, -12, -11], "b": [-12.0, -13, -14]})
    >>> fixed_effects(log_z).table["log_group_bayes_factor"].tolist()
    [0.0, -6.0]
    """
    data = as_evidences(evidences, mcse)
    log_z = data.log_z.to_numpy()
    subjects, models = data.log_z.axes
    members = None if families is None else membership(families, models)
    log_prior = 0.0 if members is None else -np.log(family_sizes(members))
    totals, variances = log_z.sum(axis=0), (data.mcse**2).sum(axis=0)
    if np.isneginf(totals).all():
        raise ValueError("Each model has zero evidence for some subject, so no one model fits them all.")
    scores = totals + log_prior
    best, second = np.argsort(-scores, kind="stable")[:2]
    columns = {
        "log_z": totals,
        "log_group_bayes_factor": totals - totals[best],
        "mcse": np.sqrt(variances + variances[best]) * (np.arange(len(models)) != best),
        "average_bayes_factor": np.exp((totals - totals[best]) / len(subjects)),
        "probability": softmax(scores),
        "subjects_best": np.bincount(log_z.argmax(axis=1), minlength=len(models)),
    }
    table = pd.DataFrame(columns, models)

    winners = (_totals_without_each(log_z) + log_prior).argmax(axis=1) if len(subjects) > 1 else np.array([best])
    lead = log_z[:, best] - log_z[:, second]
    influence = pd.DataFrame({"log_bayes_factor": lead, "winner_without": models[winners]}, subjects)
    doubts = data.warnings
    if (winners != best).any() and scores[best] - scores[second] > POSITIVE:
        outliers = listed(subjects[winners != best], 5, " or ")
        rivals = listed(models[winners[winners != best]].unique(), 5, " or ")
        doubts += (
            f"One outlier drives the fixed-effects result: without subject {outliers}, "
            f"{rivals} wins instead of {models[best]}. Prefer random effects.",
        )

    family_table = None
    if members is not None:
        family_log_z = np.array([logsumexp(scores[members[family].to_numpy()]) for family in members])
        family_table = pd.DataFrame({"log_z": family_log_z, "probability": softmax(family_log_z)}, members.columns)
    result = FixedEffects(
        table=table, influence=influence, families=family_table, membership=members, warnings=doubts, kind=data.kind
    )
    return warned(result)


def _totals_without_each(log_z: Array) -> Array:
    """The sums before and after each subject, since subtracting from the total fails on -inf."""
    ends = np.zeros((1, log_z.shape[1]))
    return np.vstack([ends, log_z.cumsum(axis=0)[:-1]]) + np.vstack([log_z[::-1].cumsum(axis=0)[-2::-1], ends])
