"""Random-effects Bayesian model selection: how common is each model in the population?

Frequencies ``r ~ Dirichlet(prior)``; each subject uses one model, drawn from ``r``, and the
likelihood of that choice is the subject's evidence for it (Stephan et al., 2009). The omnibus risk
is the probability that all frequencies are equal instead (Rigoux et al., 2014).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from bayesmodels.comparisons.comparable import least_sure, remark_on
from bayesmodels.comparisons.figures.groups import overview
from bayesmodels.comparisons.selection import exact as group_exact
from bayesmodels.comparisons.selection.dirichlet import DirichletMixture, GroupSolution
from bayesmodels.comparisons.selection.error_propagation import inherited_errors
from bayesmodels.comparisons.selection.evidences import Errors, EvidenceTable, RestsOnEvidences, Source, as_evidences
from bayesmodels.comparisons.selection.vb import variational
from bayesmodels.comparisons.tables.evidence_checks import declared
from bayesmodels.comparisons.tables.evidence_reading import as_numbers
from bayesmodels.comparisons.tables.families import Families, family_sizes, membership
from bayesmodels.comparisons.tables.subjects import require_numbered
from bayesmodels.samplers.base import Array, Count, Seed, checked, generator, listed, warn
from bayesmodels.samplers.base.result import VISIBLE_ERROR, Parts, warned, without_tiny_errors
from bayesmodels.samplers.figures.style import Drawn, Place
from bayesmodels.samplers.results import Evidence, Kind

if TYPE_CHECKING:
    import pymc as pm

KINDS: dict[str, Kind] = {"nuts": "estimate", "exact": "exact", "vb": "lower bound", "population": "estimate"}
QUICK_EXACT = 0.05  # of the exact method's limit: about a second
MIN_DRAWS = 100  # of a chain; fewer cannot tell their own error
MAX_COUNT = 1e6  # of the prior. Beyond it, the difference of two log-gamma functions loses its digits
NOISY = 0.05  # a standard error of a probability that could change a conclusion

type Method = Literal["nuts", "exact", "vb", "auto"]
type Prior = float | Sequence[float] | Mapping[Any, float] | pd.Series


@dataclass(frozen=True, kw_only=True, repr=False)
class GroupSelection(RestsOnEvidences):
    """The result of :func:`group_bms`, by any of its methods.

    Its ``plot`` shows log Bayes factors by subject, attributions, frequencies and exceedances.

    Attributes
    ----------
    table
        A row per model: the expected ``frequency`` with its 95% interval (``lower``, ``upper``),
        the probability of being the most frequent (``exceedance``), the same allowing for the
        omnibus risk (``protected_exceedance``), and Monte Carlo errors, the subjects' included.
        With ``method="vb"``, ``alpha`` holds the posterior Dirichlet's counts.
    families, family_omnibus_risk
        The same for families, if any were given.
    attributions
        The probability that each subject uses each model.
    omnibus_risk
        The probability that the models are all equally frequent.
    evidence
        The evidence of the group model, for all subjects' data.
    prior
        Each model's count in the Dirichlet prior.
    """

    method: str
    table: pd.DataFrame
    omnibus_risk: float
    omnibus_risk_mcse: float
    attributions: pd.DataFrame
    evidence: Evidence
    prior: pd.Series
    log_z: pd.DataFrame
    posterior: DirichletMixture
    families: pd.DataFrame | None = None
    family_omnibus_risk: float | None = None
    membership: pd.DataFrame | None = None
    diagnostics: dict[str, float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    NUMBER_FORMAT = "{:.3f}"

    @cached_property
    def model(self) -> pm.Model:
        """The hierarchical model in PyMC, with the subjects' assignments summed out."""
        from bayesmodels.comparisons.selection.nuts import group_model

        return group_model(self.log_z, self.prior.to_numpy())

    @checked
    def draws(self, count: Count = 4000, random_seed: Seed = None) -> pd.DataFrame:
        """Independent draws of the frequencies.

        Parameters
        ----------
        count
            How many.
        random_seed
            A whole number or a NumPy Generator, which makes the result repeatable.

        Returns
        -------
        DataFrame
            A row for each draw and a column for each model.
        """
        return pd.DataFrame(self.posterior.draws(count, generator(random_seed)), columns=self.table.index)

    def pairwise(self) -> pd.DataFrame:
        """The probability that the row's model is more frequent than the column's.

        Returns
        -------
        DataFrame
            Models by models, with NaN on the diagonal.
        """
        return pd.DataFrame(self.posterior.pairwise(), self.table.index, self.table.index)

    def diagnose(self, evidences: Source) -> pd.DataFrame:
        """New subjects' model probabilities, with the group's frequencies as their prior.

        Parameters
        ----------
        evidences
            A study or table of subjects who were not in the group, or one subject's log evidences by model.

        Returns
        -------
        DataFrame
            Subjects by models.
        """
        if isinstance(evidences, Mapping | pd.Series):
            evidences = as_numbers(pd.DataFrame([evidences]))
            if (self.log_z >= 0).any(axis=None):  # the group shows that such values are log evidences here
                evidences = declared(evidences)
        new = as_evidences(evidences)
        if set(new.log_z.columns) != set(self.table.index):
            raise ValueError(f"The evidences must be of the group's models: {list(self.table.index)}.")
        warn(self.warnings + new.warnings)
        log_joint = new.log_z[self.table.index] + np.log(self.table["frequency"])
        return pd.DataFrame(softmax(log_joint.to_numpy(), axis=1), log_joint.index, log_joint.columns)

    def describe_prior(self) -> str:
        """The prior in words, as for a paper's methods.

        Returns
        -------
        str
            A phrase that gives the Dirichlet counts.
        """
        if self.prior.nunique() == 1:
            return f"Dirichlet prior with a count of {self.prior.iloc[0]:.3g} for each model"
        if self.membership is not None and np.ptp(totals := self.prior @ self.membership) < 1e-9:
            return f"Dirichlet prior with a count of {totals.iloc[0]:.3g} for each family, shared by its models"
        return f"Dirichlet prior with counts {', '.join(f'{count:.3g}' for count in self.prior)}"

    def _remark(self) -> str:
        return "" if self.evidence.kind == KINDS[self.method] else remark_on(self.evidence.kind)

    def _parts(self) -> Parts:
        error = f" ± {self.omnibus_risk_mcse:.1g}" if self.omnibus_risk_mcse >= VISIBLE_ERROR else ""
        parts = [
            f"Random-effects model selection ({self.method}), {len(self.log_z)} subjects",
            self.describe_prior(),
            without_tiny_errors(self.table),
            f"Omnibus risk {self.omnibus_risk:.3g}{error}",
            self._remark(),
        ]
        if self.families is not None:
            parts += [without_tiny_errors(self.families), f"Omnibus risk of families {self.family_omnibus_risk:.3g}"]
        return parts

    def _draw(self, ax: Place) -> Drawn:
        return overview(ax, self.log_z, self.attributions, self.table if self.families is None else self.families)


@checked
def group_bms(
    evidences: Source,
    method: Method = "nuts",
    *,
    prior: Prior = 1.0,
    families: Families | None = None,
    mcse: Errors | None = None,
    draws: Count | None = None,
    random_seed: Seed = None,
) -> GroupSelection:
    """Infer how frequent each model is in the population, when subjects may differ.

    Parameters
    ----------
    evidences
        A study, a table of log evidences (subjects by models), or the path of either.
    method
        ``"nuts"`` samples the true posterior. ``"exact"`` sums it, where the table is small enough.
        ``"auto"`` is exact when that is quick, and otherwise samples. ``"vb"`` is SPM's variational
        scheme, which is overconfident when subjects are not decisive.
    prior
        The Dirichlet count of each model (SPM uses 1, VBA one over their number), or a dict of counts
        by model. With families, a single number is each family's count, shared among its models.
    families
        ``{family: [model, ...]}``, or ``{model: family}``.
    mcse
        Monte Carlo errors of the log evidences: one number, or a table like theirs. A study brings its own.
    draws
        Draws per chain for ``"nuts"``. The default falls from 2,500 as the table grows.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.

    Returns
    -------
    GroupSelection
        Each model's frequency and exceedance probability, and each subject's model.

    References
    ----------
    Stephan, Penny, Daunizeau, Moran and Friston (2009). Bayesian model selection for group studies. NeuroImage 46,
    1004-1017.

    Rigoux, Stephan, Friston and Daunizeau (2014). Bayesian model selection for group studies - revisited. NeuroImage
    84, 971-985.

    Penny, Stephan, Daunizeau, Rosa, Friston, Schofield and Leff (2010). Comparing families of dynamic causal models.
    PLoS Computational Biology 6, e1000709.

    Examples
    --------
    >>> log_z = pd.DataFrame({"a": [0.0] * 4 + [-50] * 2, "b": [-50.0] * 4 + [0] * 2})
    >>> group_bms(log_z, "exact").table["exceedance"].round(3).tolist()
    [0.773, 0.227]
    """
    if draws is not None and method in ("exact", "vb"):
        raise ValueError(f"The method {method!r} takes no draws. Leave them out, or use 'nuts'.")
    if draws is not None and draws < MIN_DRAWS:
        raise ValueError(f"draws must be at least {MIN_DRAWS}, not {draws}.")
    return warned(select(as_evidences(evidences, mcse), method, prior, families, generator(random_seed), draws))


def select(
    data: EvidenceTable,
    method: Method,
    prior: Prior,
    families: Families | None,
    rng: np.random.Generator,
    draws: int | None = None,
) -> GroupSelection:
    """:func:`group_bms` on checked evidences, raising no warning itself."""
    subjects, models = data.log_z.axes
    members = None if families is None else membership(families, models)
    counts = prior_counts(prior, models, members)
    if method == "auto":
        method = "exact" if group_exact.cost(*data.log_z.shape) < QUICK_EXACT else "nuts"
    solution = _solve(method, data.likelihood(), counts, draws, rng)

    risk, risk_error = _omnibus_risk(solution, data, np.full(len(models), 1 / len(models)))
    table = frequency_table(solution, None, data, method, risk).set_axis(models)
    family_table = family_risk = None
    if members is not None:
        family_risk = _family_risk(solution, data, members, method)
        family_table = frequency_table(solution, members.to_numpy(), data, method, family_risk)
        family_table = family_table.set_axis(members.columns)

    doubts = data.warnings + solution.warnings
    worst = max(risk_error, *(each["exceedance_mcse"].max() for each in (table, family_table) if each is not None))
    if worst > NOISY:
        doubts += (
            f"Monte Carlo error leaves the exceedance or omnibus risk uncertain by {worst:.2f}. "
            "Estimate the subjects' evidences more precisely, or raise `draws`.",
        )
    return GroupSelection(
        method=method,
        table=table,
        omnibus_risk=risk,
        omnibus_risk_mcse=risk_error,
        attributions=pd.DataFrame(solution.attributions, subjects, models),
        evidence=Evidence(
            log_z=float(solution.log_z + data.log_z.to_numpy().max(axis=1).sum()),
            mcse=float(np.hypot(solution.log_z_error, np.linalg.norm(solution.attributions * data.mcse))),
            method=method,
            kind=least_sure([data.kind, KINDS[method]]),
            warnings=doubts,
            diagnostics={"sampling_error": solution.log_z_error},
        ),
        prior=pd.Series(counts, models, name="prior"),
        log_z=data.log_z,
        posterior=solution.posterior,
        families=family_table,
        family_omnibus_risk=family_risk,
        membership=members,
        diagnostics=solution.diagnostics,
        warnings=doubts,
    )


def _omnibus_risk(solution: GroupSolution, data: EvidenceTable, null: Array) -> tuple[float, float]:
    """The probability, at even prior odds, that the frequencies are ``null``; and its standard error."""
    likelihood = data.likelihood()
    log_odds = np.log(likelihood @ null).sum() - solution.log_z
    # An error in one log evidence moves a group's evidence by that subject's attribution.
    shifts = (solution.attributions - likelihood * null / (likelihood @ null)[:, None]) * data.mcse
    error = np.hypot(solution.log_z_error, np.linalg.norm(shifts))
    return float(expit(log_odds)), float(expit(log_odds + error) - expit(log_odds - error)) / 2


def _family_risk(solution: GroupSolution, data: EvidenceTable, members: pd.DataFrame, method: str) -> float:
    if method == "vb":  # VBA's null also makes the models within a family equally frequent
        return _omnibus_risk(solution, data, 1 / family_sizes(members) / members.shape[1])[0]
    merged = solution.posterior.merge(members.to_numpy())
    odds = merged.weights @ merged.density_ratios(np.full(members.shape[1], 1 / members.shape[1]))
    return float(odds / (1 + odds))


def _solve(method: str, likelihood: Array, prior: Array, draws: int | None, rng: np.random.Generator) -> GroupSolution:
    if method == "nuts":
        from bayesmodels.comparisons.selection.nuts import sample  # only this method pays for importing PyMC

        return sample(likelihood, prior, draws, rng)
    return group_exact.exact(likelihood, prior) if method == "exact" else variational(likelihood, prior)


def prior_counts(prior: Prior, models: pd.Index, members: pd.DataFrame | None) -> Array:
    if isinstance(prior, Mapping | pd.Series):
        prior = pd.Series(prior).reindex(models).to_numpy() if len(prior) == len(models) else []
    elif np.ndim(prior):
        require_numbered(models, "prior", "model")
    counts = np.asarray(prior)
    is_numbers = counts.dtype.kind in "iuf" and counts.shape in ((), (len(models),))
    if not is_numbers or not np.all((counts > 0) & (counts < MAX_COUNT)):
        raise ValueError(
            f"The prior must be one positive count below {MAX_COUNT:g}, or one for each of: {listed(models, 20)}."
        )
    counts = counts.astype(float)
    if counts.ndim == 0 and members is not None:
        return counts / family_sizes(members)
    return np.broadcast_to(counts, len(models)).copy()


def frequency_table(
    solution: GroupSolution, members: Array | None, data: EvidenceTable, method: str, risk: float
) -> pd.DataFrame:
    posterior = solution.posterior if members is None else solution.posterior.merge(members)
    means, exceedances = posterior.means(), posterior.exceedances()
    inherited = inherited_errors(solution.posterior, members, data, method)
    exceedance = posterior.weights @ exceedances
    columns = {
        "frequency": posterior.weights @ means,
        "lower": posterior.quantile(0.025),
        "upper": posterior.quantile(0.975),
        "exceedance": exceedance,
        "protected_exceedance": (1 - risk) * exceedance + risk / len(exceedance),
        "frequency_mcse": np.hypot(solution.sampling_error(means), inherited[0]),
        "exceedance_mcse": np.hypot(solution.sampling_error(exceedances), inherited[1]),
    }
    if method == "vb":
        columns["alpha"] = posterior.prior + posterior.counts[0]
    return pd.DataFrame(columns)
