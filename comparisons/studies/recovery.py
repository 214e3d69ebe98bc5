"""Can the experiment tell the models apart? Simulate subjects from each model, and fit them all."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from bayesmodels.comparisons.figures.groups import recovery
from bayesmodels.comparisons.studies.study import Study, check_study, study
from bayesmodels.comparisons.studies.subject_fit import Builder, build, flatten
from bayesmodels.comparisons.studies.trials import Trials, by_subject, check_builds, named
from bayesmodels.comparisons.tables.reading import File
from bayesmodels.samplers.base import Array, Count, ModelError, Seed, checked, generator
from bayesmodels.samplers.base.progress import progress
from bayesmodels.samplers.base.result import Parts
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.description import digest
from bayesmodels.samplers.engine.expressions import simulate
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place

type Respond = Callable[[pd.DataFrame, np.random.Generator], pd.DataFrame]

PROBES = 32  # prior draws at which two models are compared


@dataclass(frozen=True, kw_only=True, repr=False)
class Recovery(Plotted):
    """The result of :func:`recover`.

    Its ``plot`` shows the confusion matrix, and the estimates against the true values.

    Attributes
    ----------
    confusion
        For each model that made the data (rows), how often each model had the highest evidence.
    parameters
        For each parameter, under the model that made the data: the correlation of estimate and
        truth, the bias, the root mean square error, and how often the 90% interval held the truth.
    estimates
        The true value and the estimate in each simulation.
    study
        The fits. Its subjects are named ``"model/number"``.
    """

    confusion: pd.DataFrame
    parameters: pd.DataFrame
    estimates: pd.DataFrame
    study: Study
    warnings: tuple[str, ...] = ()

    NUMBER_FORMAT = "{:.3f}"

    @property
    def table(self) -> pd.DataFrame:
        """The ``confusion`` matrix."""
        return self.confusion

    def _parts(self) -> Parts:
        heading = "How often each model (column) wins on data from each model (row)"
        return [heading, self.confusion, "Parameters", self.parameters]

    def _draw(self, ax: Place) -> Drawn:
        return recovery(ax, self.confusion, self.estimates)


@checked
def recover(
    models: Mapping[Any, Builder] | Sequence[Builder],
    trials: pd.DataFrame | File,
    by: str = "subject",
    *,
    simulations: Count = 50,
    respond: Respond | None = None,
    random_seed: Seed = None,
    **options: Any,
) -> Recovery:
    """Simulate subjects from each model's prior, fit every model to them, and count the confusions.

    Parameters
    ----------
    models, trials, by
        As for :func:`study`. The subjects lend their designs in turn; the observed columns are replaced.
    simulations
        Subjects to simulate from each model.
    respond
        Needed when a model reads earlier responses, as a learner does. ``respond(rows, rng)`` plays
        the experiment: it returns the rows with everything that follows from the responses, such as
        the rewards, filled in again. It must draw its random numbers alike whatever the responses.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.
    **options
        Passed to :func:`study`.

    Returns
    -------
    Recovery
        The confusion matrix, and how well each parameter was recovered.

    Raises
    ------
    ModelError
        If a model cannot simulate its own data. The message says why.

    References
    ----------
    Wilson and Collins (2019). Ten simple rules for the computational modeling of behavioral data. eLife 8, e49547.
    """
    check_study(options)
    if respond is not None and not callable(respond):
        raise TypeError(f"respond must be a function of the rows and a random generator, not {respond!r}.")
    functions, designs = named(models), by_subject(trials, by)
    if not isinstance(designs, Trials):
        raise TypeError("Recovery needs a table of trials, so that simulated responses can be written into it.")
    if simulations < 2:
        raise ValueError(f"simulations must be at least 2, not {simulations}.")
    check_builds(functions, designs)
    entropy, lenders = int(generator(random_seed).integers(2**63)), list(designs)
    data, truths = {}, {}
    with progress("Simulating", simulations * len(functions), options.get("progressbar", True)) as advance:
        for number, (name, function) in product(range(simulations), functions.items()):
            rows = designs[lenders[number % len(lenders)]]
            seed = [entropy, int(digest([name]), 16), number]
            data[f"{name}/{number}"], truths[name, number] = _simulate_subject(name, function, rows, respond, seed)
            advance()
    fitted = study(functions, data, random_seed=random_seed, **options)
    winners = fitted.without_failures().log_z.idxmax(axis=1)
    confusion = pd.DataFrame(0.0, fitted.log_z.columns.rename("simulated"), fitted.log_z.columns.rename("best"))
    records = []
    for name, number in product(functions, range(simulations)):
        if (subject := f"{name}/{number}") in winners:
            confusion.at[name, winners[subject]] += 1
            fit = fitted.fits[name][subject]
            for k, true in enumerate(truths[name, number].values()):
                rank = (fit.draws[:, k] < true).mean() + (fit.draws[:, k] == true).mean() / 2
                records.append((name, fit.parameters[k], number, true, fit.mean[k], fit.sd[k], 0.05 <= rank <= 0.95))
    estimates = pd.DataFrame(records, columns=["model", "parameter", "simulation", "true", "mean", "sd", "covered"])
    return Recovery(
        confusion=confusion.div(confusion.sum(axis=1), axis=0),
        parameters=estimates.groupby(["model", "parameter"], sort=False)[["true", "mean", "covered"]].apply(_accuracy),
        estimates=estimates,
        study=fitted,
        warnings=fitted.warnings,
    )


def _simulate_subject(
    name: Hashable, function: Builder, rows: pd.DataFrame, respond: Respond | None, seed: list[int]
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Draw parameters from the prior, and rows from the model under them.

    A model function sees all the responses at once, and may use earlier ones to predict later ones.
    So we simulate, rebuild the model on the result, and simulate again with the same random numbers.
    Each pass settles at least one more trial, and rows that no longer change are exactly those of a
    trial-by-trial simulation.
    """

    def refuse(reason: str) -> ModelError:
        return ModelError(f"Model {name!r} cannot simulate its own data: {reason}")

    def stream(purpose: int) -> np.random.Generator:
        return np.random.default_rng([*seed, purpose])

    density = first = Density(build(function, rows))
    if density.model.potentials or not density.model.observed_RVs:
        raise refuse("a Potential has no random draws. Write the likelihood as an observed variable.")
    columns = {variable: _column_of(variable, values, rows) for variable, values in density.observations.items()}
    if unmatched := [variable for variable, column in columns.items() if column is None]:
        raise refuse(f"the observed values of {unmatched[0]!r} are not one whole column of the trials, named alike.")
    try:
        probes = density.prior_draws(PROBES, stream(0))
        values = density.constrain(probes[np.isfinite(probes).all(axis=1)]) if density.size else {}
        truth = {variable: draws[:1] for variable, draws in values.items()}
        on_real_rows = simulate(density, values, stream(3))
    except Exception as error:
        raise refuse(f"one of its distributions has no random draws ({error}).") from error

    def play(responses: Mapping[str, Array]) -> tuple[pd.DataFrame, Density]:
        played = rows.copy()
        for variable, column in columns.items():
            played[column] = responses[variable].ravel()
        played = played if respond is None else respond(played, stream(2))
        if not isinstance(played, pd.DataFrame):
            raise TypeError(f"respond must return the rows, not {type(played).__name__}.")
        return played, Density(build(function, played))

    responses = simulate(density, truth, stream(1))
    played, density = play(responses)
    if not _same_prior(first, density, probes):
        raise refuse("its prior depends on the responses, so it has no parameters before there are data.")
    if respond is None and not _same_draws(on_real_rows, simulate(density, values, stream(3))):
        raise refuse(
            "its predictions depend on the responses themselves, so rewards and the like may too. "
            "Pass respond=, a function that fills those in from the simulated responses."
        )
    # Changing the responses from the middle trial on must leave the predictions up to it alone.
    middle = len(rows) // 2
    real = first.observations
    mixed = {each: np.r_[real[each].ravel()[:middle], responses[each].ravel()[middle:]] for each in columns}
    replayed = (simulate(play(each)[1], values, stream(3)) for each in (real, mixed))
    is_causal = respond is None or _same_draws(*replayed, trials=middle + 1)
    for _ in range(len(rows) + 1 if is_causal else 0):
        responses, previous = simulate(density, truth, stream(1)), responses
        if _same_draws(responses, previous):
            labels, true_values = flatten(truth, density.model) if truth else ((), np.empty((1, 0)))
            return played, dict(zip(labels, true_values[0], strict=True))
        played, density = play(responses)
    raise refuse("a trial's prediction depends on its own or later responses.")


def _column_of(variable: str, observed: Array, rows: pd.DataFrame) -> Hashable | None:
    """The column that a variable observes: the one of its name, or else the only one with its values."""
    numbers = rows.select_dtypes(["number", "bool"], exclude="timedelta")
    matches = [name for name, column in numbers.items() if np.array_equal(column.to_numpy(), observed.ravel())]
    return variable if variable in matches else matches[0] if len(matches) == 1 else None


def _same_prior(one: Density, other: Density, probes: Array) -> bool:
    if one.labels != other.labels or not one.size:
        return one.labels == other.labels
    return np.allclose(one.only(one.prior).log_joint(probes), other.only(other.prior).log_joint(probes))


def _same_draws(one: Mapping[str, Array], other: Mapping[str, Array], *, trials: int | None = None) -> bool:
    return all(np.array_equal(one[name][:, :trials], other[name][:, :trials], equal_nan=True) for name in one)


def _accuracy(table: pd.DataFrame) -> pd.Series:
    errors = table["mean"] - table["true"]
    accuracy = {"correlation": table["mean"].corr(table["true"]), "bias": errors.mean()}
    return pd.Series(accuracy | {"rmse": np.sqrt((errors**2).mean()), "coverage_90": table["covered"].mean()})
