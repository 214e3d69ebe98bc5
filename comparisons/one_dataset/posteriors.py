"""``compare_posteriors``: several methods on one model, each set against the best of them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pymc as pm
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesmodels.comparisons.figures.posteriors import overlay
from bayesmodels.samplers.base import ModelError, Seed, checked, generator, warn
from bayesmodels.samplers.base.result import Parts, Result
from bayesmodels.samplers.density import Density, Roles
from bayesmodels.samplers.engine.snapshot import given_or_open
from bayesmodels.samplers.evidence import quiet_evidence
from bayesmodels.samplers.figures.style import Place, finished
from bayesmodels.samplers.fit import checked_method, quiet_fit
from bayesmodels.samplers.posterior import Fit
from bayesmodels.samplers.posterior import table as summary
from bayesmodels.samplers.results import Evidence

type Methods = Sequence[str] | Mapping[str, Mapping[str, object]]

USUAL_METHODS = ("nuts", "laplace", "mean_field", "full_rank")
REFERENCES = ("exact", "grid", "rejection", "nuts", "gibbs", "smc", "metropolis")  # best first
CHAINS = ("nuts", "gibbs", "metropolis")


@dataclass(frozen=True, kw_only=True, repr=False)
class PosteriorComparison(Result):
    """The result of :func:`compare_posteriors`.

    Attributes
    ----------
    table
        A row per method. ``mean_error`` is the worst parameter's, in the reference's SDs, and ``sd_low``
        and ``sd_high`` span the ratios of SDs. ``log_z`` is the method's own figure for the evidence.
        ``free_energy`` is ``accuracy - complexity``, and its ``gap`` to the evidence is KL(q || posterior).
    fits
        Each method's :class:`Fit`, the reference included.
    evidence
        The best evidence there is, or None if the model has none.
    """

    table: pd.DataFrame
    fits: dict[str, Fit]
    reference: str
    evidence: Evidence | None
    variables: tuple[str, ...]
    warnings: tuple[str, ...] = ()

    NUMBER_FORMAT = "{:.3f}"

    def plot(
        self, var_names: Sequence[str] | None = None, axes: Sequence[Axes] | None = None, *, ax: Place = None
    ) -> Figure:
        """Overlay the marginals, with the reference shaded.

        Parameters
        ----------
        var_names
            Variables, or scalars such as ``"beta[age]"``. By default, the free variables.
        axes
            Matplotlib axes, one for each scalar.
        ax
            Or one that they share. By default there is a new figure.

        Returns
        -------
        Figure
            The whole figure that was drawn on.
        """
        fits = {self.reference: self.fits[self.reference]} | self.fits
        return finished(overlay(fits, var_names or self.variables, ax, axes), self.warnings)

    def _parts(self) -> Parts:
        shown = self.table.drop(columns=["accuracy", "complexity"]).dropna(axis=1, how="all")
        evidence = self.evidence._parts() if self.evidence else ["No evidence"]
        return [f"Posteriors against {self.reference}", shown, *evidence]


@checked
def compare_posteriors(
    model: pm.Model | Methods | None = None,
    methods: Methods | None = None,
    *,
    potentials: Roles = None,
    random_seed: Seed = None,
) -> PosteriorComparison:
    """Fit a model by several methods, and measure how far each is from the best.

    Parameters
    ----------
    model
        A PyMC or Bambi model. It may be left out inside its ``with`` block.
    methods
        Names of methods of :func:`fit`, or a dict from each to its options. By default they are ``nuts``,
        ``laplace``, ``mean_field`` and ``full_rank``. The reference is the most exact one that raised no doubt. If
        there is none, SMC is run to provide it.
    potentials
        As for :func:`fit`.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.

    Returns
    -------
    PosteriorComparison
        Each method's errors against the reference, and its fit.

    Examples
    --------
    >>> import bayesmodels as bm
    >>> bm.compare_posteriors(bm.models.beta_binomial(12, 30), ["exact", "laplace"], random_seed=1).reference
    'exact'
    """
    if methods is None and isinstance(model, Sequence | Mapping):
        model, methods = None, model
    chosen = _options_by_method(USUAL_METHODS if methods is None else methods)
    pymc_model, rng = given_or_open(model), generator(random_seed)
    fits = {name: quiet_fit(pymc_model, name, potentials, rng.spawn(1)[0], options) for name, options in chosen.items()}
    trusted = [name for name in REFERENCES if name in fits and not fits[name].warnings]
    if not trusted and "smc" not in fits:
        fits["smc"] = quiet_fit(pymc_model, "smc", potentials, rng, {})
    reference = (trusted or ["smc"])[0]

    evidence = next((fit.evidence for fit in fits.values() if fit.evidence and fit.evidence.kind == "exact"), None)
    doubts = [f"{method}: {doubt}" for method, fit in fits.items() for doubt in fit.warnings]
    if evidence is None:
        with suppress(ModelError):  # the posteriors stand without it
            evidence = found = quiet_evidence(Density(pymc_model, potentials), rng, "auto", {})
            doubts += [f"evidence: {doubt}" for doubt in found.warnings]
            if found.diagnostics.get("modes", 1) > 1 and reference in CHAINS:
                reference = "smc"  # chains cannot weigh separate modes, even when they seem to agree
                fits["smc"] = fits.get("smc") or quiet_fit(pymc_model, "smc", potentials, rng, {})

    names = [rv.name for rv in pymc_model.free_RVs]
    truth = summary(fits[reference], 0.95, names)
    rows = {method: _row(fit, summary(fit, 0.95, names), truth, evidence) for method, fit in fits.items()}
    warn(doubts)
    return PosteriorComparison(
        table=pd.DataFrame.from_dict(rows, orient="index", dtype=float).rename_axis("method"),
        fits=fits,
        reference=reference,
        evidence=evidence,
        variables=tuple(names),
        warnings=tuple(doubts),
    )


def _options_by_method(methods: Methods) -> Mapping[str, Mapping[str, object]]:
    chosen = methods if isinstance(methods, Mapping) else {name: {} for name in np.atleast_1d(methods).tolist()}
    if not chosen:
        raise ValueError("Name at least one method.")
    for method, options in chosen.items():
        if not isinstance(options, Mapping):
            raise TypeError(f"The options of {method!r} must be a dict, such as {{'draws': 500}}, not {options!r}.")
        checked_method(method, options)
    return chosen


def _row(fit: Fit, own: pd.DataFrame, truth: pd.DataFrame, evidence: Evidence | None) -> dict[str, float]:
    spread = truth["sd"].where(truth["sd"] > 0)
    ratios = own["sd"] / spread
    found = fit.diagnostics
    bound = fit.evidence if fit.evidence and fit.evidence.kind == "lower bound" else None
    free_energy = found.get("free_energy", bound.log_z if bound else np.nan)
    error = found.get("free_energy_mcse", bound.mcse if bound else np.nan)
    return {
        "mean_error": ((own["mean"] - truth["mean"]).abs() / spread).max(),
        "sd_low": ratios.min(),
        "sd_high": ratios.max(),
        "log_z": fit.evidence.log_z if fit.evidence else np.nan,
        "accuracy": found.get("accuracy", np.nan),
        "complexity": found.get("complexity", np.nan),
        "free_energy": free_energy,
        "gap": evidence.log_z - free_energy if evidence else np.nan,
        "gap_mcse": np.hypot(evidence.mcse, error) if evidence else np.nan,
        "pareto_k": found.get("pareto_k", np.nan),
        "seconds": fit.seconds,
    }
