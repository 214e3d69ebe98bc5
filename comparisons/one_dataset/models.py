"""``compare_models``: Bayes factors and posterior probabilities of rival models of the same data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from arviz_stats.base import array_stats
from scipy.special import logsumexp, softmax

from bayesmodels.comparisons.comparable import naming, require_comparable
from bayesmodels.comparisons.figures.bayes_factors import by_model
from bayesmodels.samplers.base import Array, ModelError, Seed, checked, generator
from bayesmodels.samplers.base.result import Parts, warned
from bayesmodels.samplers.base.runtime import one_thread
from bayesmodels.samplers.density import Density, Roles
from bayesmodels.samplers.evidence import check_estimate, estimate, quiet_evidence
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place
from bayesmodels.samplers.posterior import Fit
from bayesmodels.samplers.recognition.observations import observed_by
from bayesmodels.samplers.results import Evidence
from bayesmodels.samplers.weights import POOR_PARETO_K

type Rival = pm.Model | Evidence | Fit

# Kass and Raftery (1995), by the Bayes factor at which each grade begins.
GRADES = {1: "not worth more than a bare mention", 3: "positive", 20: "strong", 150: "very strong"}
APPROXIMATIONS = ("laplace", "bic", "aic")
LOO_DRAWS = 4000


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelComparison(Plotted):
    """The result of :func:`compare_models`.

    Its ``plot`` shows the log Bayes factors with their errors, over Kass and Raftery's grades.

    Attributes
    ----------
    table
        A row per model, in the order given: its evidence, its log Bayes factor against the model with
        the most evidence, its posterior probability, their Monte Carlo errors, and the grade of the
        evidence against it.
    """

    table: pd.DataFrame
    evidences: dict[str, Evidence]
    warnings: tuple[str, ...] = ()

    NUMBER_FORMAT = "{:.4f}"

    def _parts(self) -> Parts:
        shown = self.table.drop(columns=["log_bayes_factor_mcse", "probability_mcse"])
        note = "laplace, bic and aic are approximations on the scale of log_z: -BIC / 2 and -AIC / 2."
        return ["Model comparison, with the evidence against each model graded", shown, note if "bic" in shown else ""]

    def _draw(self, ax: Place) -> Drawn:
        return by_model(ax, self.table, self.table["log_bayes_factor"], self.table["log_bayes_factor_mcse"])


@checked
def compare_models(
    models: Mapping[str, Rival],
    method: str = "auto",
    *,
    prior: Mapping[str, float] | None = None,
    approximations: bool = False,
    loo: bool = False,
    same_data: bool = True,
    potentials: Roles = None,
    random_seed: Seed = None,
    **options: Any,
) -> ModelComparison:
    """Compare models of the same data by their evidence.

    Parameters
    ----------
    models
        By name: a PyMC or Bambi model, or an :class:`Evidence` or :class:`Fit` that is already at hand.
    method
        As for :func:`evidence`.
    prior
        Each model's prior probability, or a weight in proportion to it. They are equal by default.
    approximations
        Add the Laplace approximation, BIC and AIC, all on the scale of the log evidence.
    loo
        Add the expected log predictive density by PSIS-LOO, which asks which model predicts best.
    same_data
        Refuse models that explain different observations, whose evidences cannot be compared.
    potentials
        As for :func:`evidence`.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.
    **options
        As for :func:`evidence`.

    Returns
    -------
    ModelComparison
        Evidences, Bayes factors and posterior probabilities, with their Monte Carlo errors.

    Raises
    ------
    ModelError
        If a model has no evidence, or the models explain different data.

    References
    ----------
    Kass and Raftery (1995). Bayes factors. Journal of the American Statistical Association 90, 773-795.

    Vehtari, Gelman and Gabry (2017). Practical Bayesian model evaluation using leave-one-out cross-validation and WAIC.
    Statistics and Computing 27, 1413-1432.

    Examples
    --------
    >>> import bayesmodels as bm
    >>> coins = {"fair": bm.models.beta_binomial(9, 10, alpha=50, beta=50), "any": bm.models.beta_binomial(9, 10)}
    >>> bm.compare_models(coins, "exact").table["grade"].tolist()
    ['positive', '']
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ValueError("Give at least two models by name, as in {'null': model, 'effect': other_model}.")
    check_estimate(method, options)
    weights = _prior_weights(prior, list(models))
    sources = comparable_sources(models, potentials, same_data)

    evidences, rows, remarks = {}, {}, list[str]()
    for (name, source), rng in zip(sources.items(), generator(random_seed).spawn(len(sources)), strict=True):
        evidences[name] = evidence_of(name, source, rng, method, options)
        rows[name] = dict.fromkeys(APPROXIMATIONS if approximations else (), np.nan)
        with one_thread():
            if approximations and isinstance(source, Density):
                rows[name] |= _approximations(name, source, rng, remarks)
            if loo and isinstance(source, Density):
                rows[name] |= _leave_one_out(name, source, rng, remarks)
    table = _table(evidences, weights).join(pd.DataFrame.from_dict(rows, orient="index"))
    if doubts := doubts_by_model(evidences):
        table["doubted"] = [bool(found.warnings) for found in evidences.values()]
    return warned(ModelComparison(table=table, evidences=evidences, warnings=(*doubts, *remarks)))


def comparable_sources(
    models: Mapping[str, Rival], potentials: Roles, same_data: bool
) -> dict[str, Evidence | Density]:
    """Each model's evidence, or else its density. Those that cannot be compared are refused before any is estimated."""
    sources = {}
    for name, given in models.items():
        if isinstance(given, Fit) and (given.evidence or given.model is not None):
            given = given.evidence or given.model
        with naming(f"Model {name!r}"):
            sources[name] = given if isinstance(given, Evidence) else Density(given, potentials)
    observed = {name: it if isinstance(it, Evidence) else observed_by(it) for name, it in sources.items()}
    require_comparable(observed, same_data)
    return sources


def evidence_of(
    name: str, source: Evidence | Density, rng: np.random.Generator, method: str, options: dict
) -> Evidence:
    with one_thread(), naming(f"Model {name!r}"):
        return source if isinstance(source, Evidence) else quiet_evidence(source, rng, method, options)


def doubts_by_model(evidences: Mapping[str, Evidence]) -> list[str]:
    return [f"{name}: {doubt}" for name, found in evidences.items() for doubt in found.warnings]


def grade(log_bayes_factor: float) -> str:
    return [label for start, label in GRADES.items() if abs(log_bayes_factor) >= np.log(start)][-1]


def _prior_weights(prior: Mapping[str, float] | None, names: list[str]) -> Array:
    weights = np.array([1.0 if prior is None else prior.get(name, np.nan) for name in names])
    has_others = prior is not None and len(prior) != len(names)
    if has_others or not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise ValueError(f"prior needs a probability for each of {', '.join(map(repr, names))}, and for no other.")
    return weights


def _approximations(name: str, density: Density, rng: np.random.Generator, remarks: list[str]) -> dict[str, float]:
    """Those that the model has. Doubts and refusals are added to ``remarks``."""
    row = {}
    for method in APPROXIMATIONS:
        try:
            found = quiet_evidence(density, rng, method, {})
            row[method] = found.log_z
            remarks += [f"{name}, {method}: {doubt}" for doubt in found.warnings]
        except ModelError as error:
            remarks.append(f"{name}, {method}: {error}")
    return row


def _table(evidences: dict[str, Evidence], weights: Array) -> pd.DataFrame:
    log_z, mcse = np.transpose([(found.log_z, found.mcse) for found in evidences.values()])
    is_best = np.arange(len(log_z)) == log_z.argmax()
    with np.errstate(divide="ignore"):
        probability = softmax(log_z + np.log(weights))
    jacobian = np.diag(probability) - np.outer(probability, probability)
    columns = {
        "log_z": log_z,
        "mcse": mcse,
        "log_bayes_factor": log_z - log_z.max(),
        "log_bayes_factor_mcse": np.hypot(mcse, mcse[is_best]) * ~is_best,
        "probability": probability,
        "probability_mcse": np.sqrt(jacobian**2 @ mcse**2),
        "grade": np.where(is_best, "", [grade(x) for x in log_z - log_z.max()]),
        "kind": [found.kind for found in evidences.values()],
    }
    return pd.DataFrame(columns, pd.Index(list(evidences), name="model"))


def _leave_one_out(name: str, density: Density, rng: np.random.Generator, remarks: list[str]) -> dict[str, float]:
    """Weights of 1 / p(y_i | x) remove observation i from the posterior (Vehtari, Gelman and Gabry, 2017)."""
    points = estimate(density, rng, tolerance=0.05, draws=LOO_DRAWS).points[0]
    terms = np.hstack([x.reshape(len(points), -1) for x in density.factors(points, density.likelihood).values()]).T
    if len(terms) < 2:
        raise ModelError(
            f"Model {name!r}: LOO needs a term for each observation, and {density.likelihood[0]!r} is a single one."
        )
    varies = np.ptp(terms, axis=1) > 1e-9
    each, shapes = terms[:, 0].copy(), np.zeros(1)
    if varies.any():
        log_weights, shapes = array_stats.psislw(terms[varies])
        each[varies] = logsumexp(log_weights + terms[varies], axis=1) - logsumexp(log_weights, axis=1)
    if (shape := np.nanmax(shapes)) > POOR_PARETO_K:
        remarks.append(f"{name}: LOO is unreliable, as one observation sways the posterior (Pareto k {shape:.2f}).")
    return {"elpd_loo": each.sum(), "elpd_loo_se": np.sqrt(len(each) * each.var()), "loo_pareto_k": shape}
