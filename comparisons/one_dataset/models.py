"""``compare_models``: Bayes factors and posterior probabilities of rival models of the same data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from arviz_stats.base import array_stats
from scipy.special import logsumexp, softmax

from bayesmodels.comparisons.comparable import require_comparable
from bayesmodels.comparisons.figures.bayes_factors import by_model
from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.base.errors import ModelError, warn
from bayesmodels.samplers.base.options import checked
from bayesmodels.samplers.base.result import Parts
from bayesmodels.samplers.base.runtime import one_thread
from bayesmodels.samplers.base.seeds import Seed, generator
from bayesmodels.samplers.density import Density, Roles
from bayesmodels.samplers.evidence import check_estimate, estimate, quiet_evidence
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place
from bayesmodels.samplers.posterior import Fit
from bayesmodels.samplers.recognition.observations import observed_by
from bayesmodels.samplers.results import Evidence
from bayesmodels.samplers.weights import POOR_PARETO_K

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
        return [
            "Model comparison, with the evidence against each model graded",
            self.table.drop(columns=["log_bayes_factor_mcse", "probability_mcse"]),
            "laplace, bic and aic are approximations on the scale of log_z: -BIC / 2 and -AIC / 2."
            * ("bic" in self.table),
        ]

    def _draw(self, ax: Place) -> Drawn:
        return by_model(ax, self.table, self.table["log_bayes_factor"], self.table["log_bayes_factor_mcse"])


@checked
def compare_models(
    models: Mapping[str, Any],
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
    result = compare(models, method, prior, approximations, loo, same_data, potentials, generator(random_seed), options)
    warn(result.warnings)
    return result


def compare(
    models: Mapping[str, Any],
    method: str,
    prior: Mapping[str, float] | None,
    approximations: bool,
    loo: bool,
    same_data: bool,
    potentials: Roles,
    rng: np.random.Generator,
    options: dict[str, Any],
) -> ModelComparison:
    """:func:`compare_models`, raising no warning itself."""
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ValueError("Give at least two models by name, as in {'null': model, 'effect': other_model}.")
    check_estimate(method, options)
    weights = np.array([1.0 if prior is None else prior.get(name, np.nan) for name in models])
    has_others = prior is not None and len(prior) != len(models)
    if has_others or not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise ValueError(f"prior needs a probability for each of {', '.join(map(repr, models))}, and for no other.")
    sources = {name: _source(name, given, potentials) for name, given in models.items()}
    require_comparable(
        {name: it if isinstance(it, Evidence) else observed_by(it) for name, it in sources.items()}, same_data
    )

    evidences, extras, doubts, remarks = {}, {}, [], []
    for (name, source), stream in zip(sources.items(), rng.spawn(len(sources)), strict=True):
        extras[name] = extra = dict.fromkeys(APPROXIMATIONS if approximations else (), np.nan)
        if isinstance(source, Evidence):
            evidences[name] = source
            continue
        with one_thread():
            try:
                evidences[name] = quiet_evidence(source, stream, method, options)
            except ModelError as error:
                raise ModelError(f"Model {name!r}: {error}") from error
            for approximation in APPROXIMATIONS if approximations else ():
                try:
                    found = quiet_evidence(source, stream, approximation, {})
                    extra[approximation] = found.log_z
                    remarks += [f"{name}, {approximation}: {doubt}" for doubt in found.warnings]
                except ModelError as error:  # its cell stays empty
                    remarks.append(f"{name}, {approximation}: {error}")
            extra |= _leave_one_out(name, source, stream) if loo else {}
        if extra.get("loo_pareto_k", 0) > POOR_PARETO_K:
            shape = extra["loo_pareto_k"]
            doubts.append(f"{name}: LOO is unreliable, as one observation sways the posterior (Pareto k {shape:.2f}).")

    doubts = [f"{name}: {doubt}" for name, found in evidences.items() for doubt in found.warnings] + doubts
    table = _table(evidences, weights).join(pd.DataFrame.from_dict(extras, orient="index"))
    if any(found.warnings for found in evidences.values()):
        table["doubted"] = [bool(found.warnings) for found in evidences.values()]
    return ModelComparison(table=table, evidences=evidences, warnings=tuple(doubts + remarks))


def grade(log_bayes_factor: float) -> str:
    return [label for start, label in GRADES.items() if abs(log_bayes_factor) >= np.log(start)][-1]


def _source(name: str, given: Any, potentials: Roles) -> Evidence | Density:
    if isinstance(given, Fit) and (given.evidence or given.model is not None):
        given = given.evidence or given.model
    try:
        return given if isinstance(given, Evidence) else Density(given, potentials)
    except (ModelError, TypeError) as error:
        raise type(error)(f"Model {name!r}: {error}") from error


def _table(evidences: dict[str, Evidence], weights: Array) -> pd.DataFrame:
    log_z, mcse = np.transpose([(found.log_z, found.mcse) for found in evidences.values()])
    is_best = np.arange(len(log_z)) == log_z.argmax()
    with np.errstate(divide="ignore"):
        probability = softmax(log_z + np.log(weights))
    slopes = np.diag(probability) - np.outer(probability, probability)
    columns = {
        "log_z": log_z,
        "mcse": mcse,
        "log_bayes_factor": log_z - log_z.max(),
        "log_bayes_factor_mcse": np.hypot(mcse, mcse[is_best]) * ~is_best,
        "probability": probability,
        "probability_mcse": np.sqrt(slopes**2 @ mcse**2),
        "grade": np.where(is_best, "", [grade(x) for x in log_z - log_z.max()]),
        "kind": [found.kind for found in evidences.values()],
    }
    return pd.DataFrame(columns, pd.Index(list(evidences), name="model"))


def _leave_one_out(name: str, density: Density, rng: np.random.Generator) -> dict[str, float]:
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
    return {
        "elpd_loo": each.sum(),
        "elpd_loo_se": np.sqrt(len(each) * each.var()),
        "loo_pareto_k": np.nanmax(shapes),
    }
