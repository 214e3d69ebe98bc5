"""``Fit``: a labelled posterior, in numbers and words."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import scipy

from bayesmodels.samplers.base import Array, Share, as_list, checked, element_labels
from bayesmodels.samplers.base.result import Parts
from bayesmodels.samplers.figures.marginals import MAX_PANELS, Marginal, draw_marginals
from bayesmodels.samplers.figures.style import Place, finished
from bayesmodels.samplers.results import Evidence, Findings, Probability
from bayesmodels.samplers.weights import POOR_PARETO_K, misses_tails

if TYPE_CHECKING:
    import pymc as pm
    from matplotlib.figure import Figure
    from xarray import DataTree

type Interval = Literal["eti", "hdi"]

LOWER_TAILS = 501  # that are tried for a closed form's shortest interval, which finds its ends to about 0.001 SD
SCORES = np.linspace(-6, 6, 2401)  # at which a Gaussian is carried through a transform


@dataclass(frozen=True, kw_only=True, repr=False)
class Fit(Findings):
    """A posterior, by one method.

    Attributes
    ----------
    table
        The default :meth:`summary`.
    idata
        Its draws, as a DataTree that ArviZ and PyMC take as it is.
    evidence
        The evidence or free energy, where the method gives one.
    closed_forms
        Each variable's marginal distribution by name, where the method gives it in closed form.
    gaussian
        The mean and covariance on the unconstrained scale, where the method takes the posterior to be normal.
    path
        One row for each iteration of an iterative method.
    diagnostics
        The method's own measures, such as R-hat or the parts of the free energy.
    warnings
        Why it should not be trusted. Empty when nothing was found.
    """

    method: str
    idata: DataTree
    seconds: float
    refusal: str = ""
    """Why the model has no evidence, where the method would have given one."""
    model: pm.Model | None = field(default=None, compare=False, metadata={"saved": False})

    MAX_ROWS = 24

    @property
    def table(self) -> pd.DataFrame:
        """The default :meth:`summary`."""
        return self.summary()

    @checked
    def summary(self, level: Share = 0.95, *, interval: Interval = "eti") -> pd.DataFrame:
        """The mean, SD and credible interval of each scalar in the posterior.

        They are exact where the method gives a closed form, and otherwise come from the draws.

        Parameters
        ----------
        level
            The probability that the interval holds.
        interval
            ``"eti"`` leaves equal tails on both sides. ``"hdi"``, the highest-density interval, is the shortest
            single one, which differs where the posterior is skewed.

        Returns
        -------
        DataFrame
            A row for each scalar. The ends are named ``2.5%`` and ``97.5%``, or ``hdi_lower`` and ``hdi_upper``.

        Examples
        --------
        >>> import bayesmodels as bm
        >>> fit = bm.fit(bm.models.beta_binomial(0, 9), "exact")
        >>> fit.summary(interval="hdi").round(3)
               mean     sd  hdi_lower  hdi_upper
        rate  0.091  0.083        0.0      0.259
        """
        return table(self, level, interval=interval)

    def plot(self, var_names: Sequence[str] | None = None, *, ax: Place = None) -> Figure:
        """Draw the marginal posteriors: from their density if they are Gaussian or in closed form.

        Parameters
        ----------
        var_names
            Variables, or scalars such as ``"beta[age]"``. The first 12 scalars are drawn.
        ax
            Matplotlib axes, whose room the panels share. By default there is a new figure.

        Returns
        -------
        Figure
            It says so in a corner if the fit has warnings.
        """
        marginals = marginals_of(self, labels_of(self, var_names)[:MAX_PANELS])
        return finished(draw_marginals({self.method: marginals}, ax), self.warnings)

    def probability(self, statement: Callable[..., Any]) -> Probability:
        """The posterior probability of a statement, such as ``lambda a, b: b - a > 3``.

        Parameters
        ----------
        statement
            Its arguments are named after the model's variables, and each is given one draw at a time.

        Returns
        -------
        float
            With its Monte Carlo error in ``.mcse``.
        """
        from arviz_stats.base import array_stats

        parameters = inspect.signature(statement).parameters.values()
        names = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        scalars(self, names)  # which names any variable that is missing
        arrays = [draws_of(self, name) for name in names]
        holds = np.array([statement(*draw) for draw in zip(*arrays, strict=True)])
        if holds.ndim != 1 or holds.dtype != bool:
            raise ValueError("The statement must give one True or False for each draw. Index a vector, or use .all().")
        chains = holds.reshape(self.idata.posterior.sizes["chain"], -1).astype(float)
        effective = array_stats.ess(chains, method="mean") if holds.std() else holds.size
        return Probability.of(holds.mean(), float(np.sqrt(max(holds.var(), 1 / holds.size) / effective)))

    def log_predictive(self, model: pm.Model | None = None) -> Evidence:
        """``log p(new data | data)``, the evidence for new data after seeing the old.

        It is in closed form after ``exact``, and otherwise an average over the draws.

        Parameters
        ----------
        model
            It has the fit's free variables and observes the new data. It may be left out inside its ``with`` block.

        Returns
        -------
        Evidence
            Of the new data.
        """
        from bayesmodels.samplers.engine.snapshot import given_or_open
        from bayesmodels.samplers.predictive import log_predictive  # a loaded fit need not wait for PyMC

        closed_form = self.model if self.method == "exact" else None
        posterior = self.idata.children["posterior"].to_dataset()
        return log_predictive(posterior, given_or_open(model), closed_form, self.warnings)

    def _parts(self) -> Parts:
        sizes = self.idata.posterior.sizes
        poor_fit = f"Pareto k is above {POOR_PARETO_K}: the posterior reaches where this approximation does not."
        return [
            f"{self.method}: {sizes.get('chain', 0) * sizes.get('draw', 0)} draws in {self.seconds:.2g} s",
            self.table,
            *(self.evidence._parts() if self.evidence else []),
            f"No evidence: {self.refusal}" if self.refusal else "",
            ", ".join(f"{name} {value:.4g}" for name, value in self.diagnostics.items()),
            poor_fit if misses_tails(self.diagnostics) else "",
        ]


def scalars(fit: Fit, names: list[str] | None = None) -> dict[str, tuple[str, tuple[int, ...]]]:
    """A label for each scalar in the posterior, such as ``effect[north]``, with its variable and index."""
    posterior = fit.idata.posterior
    found: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name in map(str, posterior.data_vars if names is None else names):
        if name not in posterior.data_vars:
            raise KeyError(f"The posterior has no variable {name!r}. It has {list(posterior.data_vars)}.")
        variable = posterior[name]
        labels = element_labels(name, [variable[dim].values for dim in variable.dims[2:]])
        found |= {label: (name, index) for label, index in zip(labels, np.ndindex(variable.shape[2:]), strict=True)}
    return found


def draws_of(fit: Fit, name: str) -> Array:
    """A variable's draws, chains one after another."""
    values = fit.idata.posterior[name].values
    return values.reshape(-1, *values.shape[2:]) if values.size else values[0]


def labels_of(fit: Fit, var_names: Sequence[str] | None) -> list[str]:
    """The scalars that a user names, by their labels or their variables. By default, all."""
    known = scalars(fit)
    wanted = as_list(var_names or known)
    return [label for name in wanted for label in ([name] if name in known else scalars(fit, [name]))]


def locate(fit: Fit, label: str) -> tuple[str, tuple[int, ...]]:
    """The variable and index of a scalar such as ``beta[age]``."""
    stems = [str(name) for name in fit.idata.posterior.data_vars if label == name or label.startswith(f"{name}[")]
    known = scalars(fit, stems or [label])
    if label not in known:
        raise KeyError(f"{label!r} is not one scalar. Name one, such as {next(iter(known))!r}.")
    return known[label]


def marginals_of(fit: Fit, labels: Sequence[str]) -> dict[str, Marginal]:
    """Each scalar's draws, with its density where the method knows it."""
    marginals = {}
    for label in labels:
        name, index = locate(fit, label)
        density = _closed_density(fit, name, index) or _gaussian_density(fit, label)
        marginals[label] = Marginal(fit.method, draws_of(fit, name).T[index[::-1]], density)
    return marginals


def _elementwise(fit: Fit, name: str) -> Any:
    """The frozen SciPy distribution of each of a variable's elements, or None if it has no closed form."""
    form = fit.closed_forms.get(name)
    is_scalar = form and isinstance(vars(scipy.stats)[form.family], scipy.stats.rv_continuous | scipy.stats.rv_discrete)
    if form and form.family == "dirichlet":
        alpha = form.parameters["alpha"]
        return scipy.stats.beta(alpha, alpha.sum(axis=-1, keepdims=True) - alpha)
    return form.distribution if form and is_scalar else None


def _closed_density(fit: Fit, name: str, index: tuple[int, ...]) -> Callable[[Array], Array] | None:
    if (exact := _elementwise(fit, name)) is None:
        return None
    shape = fit.idata.posterior[name].shape[2:]
    density = exact.pdf if isinstance(exact.dist, scipy.stats.rv_continuous) else exact.pmf
    return lambda x: np.broadcast_to(density(x.reshape(-1, *[1] * len(shape))), (len(x), *shape)).T[index[::-1]]


def _gaussian_density(fit: Fit, label: str) -> Callable[[Array], Array] | None:
    """The fit's Gaussian along one scalar, carried through its transform if that acts on this scalar alone."""
    if fit.gaussian is None:
        return None
    mean, sd = fit.gaussian.mean, fit.gaussian.sd
    if label in fit.gaussian.labels:
        k = fit.gaussian.labels.index(label)
        return scipy.stats.norm(mean[k], sd[k]).pdf
    if fit.model is None:  # a file does not hold the transforms
        return None
    from bayesmodels.samplers.density import Density

    density, (name, index) = Density(fit.model), locate(fit, label)
    if density.labels != fit.gaussian.labels or density.shapes.get(name) != draws_of(fit, name).shape[1:]:
        return None
    k = density.columns(name).reshape(density.shapes[name])[index]

    def constrained(others: Array) -> Array:
        points = np.tile(others, (len(SCORES), 1))
        points[:, k] = mean[k] + sd[k] * SCORES
        return density.constrain(points)[name].T[index[::-1]]

    values = constrained(mean)
    steps = np.diff(values)
    if not np.array_equal(values, constrained(mean + sd)) or not ((steps > 0).all() or (steps < 0).all()):
        return None
    order = values.argsort()
    heights = scipy.stats.norm.pdf(SCORES) / np.abs(np.gradient(values, SCORES))
    return lambda x: np.interp(x, values[order], heights[order], left=0, right=0)


def table(fit: Fit, level: float, names: list[str] | None = None, interval: Interval = "eti") -> pd.DataFrame:
    tails = [(1 - level) / 2, (1 + level) / 2]
    labels, blocks = scalars(fit, names), []
    for name in dict.fromkeys(name for name, _ in labels.values()):
        draws, exact = draws_of(fit, name).astype(float), _elementwise(fit, name)
        if exact is None:
            moments = draws.mean(0), (draws - draws[0]).std(0)
            ends = np.quantile(draws, tails, axis=0) if interval == "eti" else _hdi_of_draws(draws, level)
        else:
            moments = exact.mean(), exact.std()
            ends = np.array([*map(exact.ppf, tails)]) if interval == "eti" else _hdi_of_closed_form(exact, level)
        blocks.append(np.column_stack([np.broadcast_to(x, draws.shape[1:]).ravel() for x in (*moments, *ends)]))
    headings = [f"{100 * tail:g}%" for tail in tails] if interval == "eti" else ["hdi_lower", "hdi_upper"]
    return pd.DataFrame(np.vstack(blocks) if blocks else None, index=list(labels), columns=["mean", "sd", *headings])


def _hdi_of_draws(draws: Array, level: float) -> Array:
    from arviz_stats.base import array_stats

    return np.moveaxis(array_stats.hdi(draws, level, axis=0), -1, 0)


def _hdi_of_closed_form(exact: Any, level: float) -> Array:
    # At 0 a discrete quantile lies below the support, and very near 0 SciPy's of a Student t has the wrong sign.
    below = np.linspace(1e-12, 1 - level, LOWER_TAILS).reshape(-1, *[1] * np.ndim(exact.mean()))
    ends = np.array([exact.ppf(below), exact.ppf(np.minimum(below + level, 1))])
    shortest = np.nanargmin(np.diff(ends, axis=0), axis=1, keepdims=True)
    return np.take_along_axis(ends, shortest, axis=1)[:, 0]
