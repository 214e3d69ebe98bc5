"""The sections of the report on a study, its group selection and its population."""

from __future__ import annotations

from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesmodels.comparisons.figures import groups as plots
from bayesmodels.comparisons.reports.folder import Section
from bayesmodels.comparisons.selection.fixed_effects import FixedEffects
from bayesmodels.comparisons.selection.random_effects import GroupSelection
from bayesmodels.comparisons.studies.fits import own_name
from bayesmodels.comparisons.studies.study import Study

if TYPE_CHECKING:  # a table of evidences is analysed without PyMC
    from bayesmodels.comparisons.populations.result import Population

INFERENCE = {
    "nuts": "The posterior was sampled with the No-U-Turn sampler, with the subjects' assignments summed out",
    "exact": "The posterior was computed exactly, as a finite mixture of Dirichlet distributions",
    "vb": "The posterior was approximated by variational Bayes, as in SPM",
}


def report_sections(
    study: Study | None, group: GroupSelection | None, fixed: FixedEffects | None, people: Population | None
) -> list[Section]:
    """Of whichever of these results there are."""
    sections, methods = [], []
    if people is not None:
        sections += _population(people)
    if group is not None:
        sections += _group(group, fixed, "Models under fixed priors" if people else "Models")
    elif study is not None:
        sections.append(Section(title="Log evidences", tables={"log_z": study.log_z}))
    if study is not None:
        sections.append(_fits(study))
    if group is not None:
        sections.append(_diagnostics(group))
        methods += _selection_methods(group, study)
    if people is not None:
        methods += _population_methods(people)
    if methods:
        text = " ".join([*methods, f"The analysis used bayesmodels {version('bayesmodels')}."])
        sections.append(Section(title="Methods", text=text))
    return sections


def _population(people: Population) -> list[Section]:
    from matplotlib import pyplot

    figure, evidence = people.plot(), people.evidence
    pyplot.close(figure)
    text = (
        "All subjects were fitted together, with priors learnt from the group. The log evidence of all their data is "
        f"{evidence.log_z:.2f}, with a Monte Carlo error of {evidence.mcse:.2g}. The first table is on each "
        "parameter's unconstrained scale, and a covariate's effect is per unit."
    )
    tables = {
        "population": people.table,
        "population_own_scale": people.own_scale,
        "subgroup_numbers": people.subgroups,
        "population_estimates": people.estimates,
    }
    shown = {name: table for name, table in tables.items() if table is not None and len(table)}
    sections = [Section(title="Population", text=text, tables=shown, figures={"population": figure})]
    if (selection := people.selection) is not None:
        name = "models" if people.subgroups is None else "subgroups"
        text = _verdict_text(name, selection.table, selection.omnibus_risk)
        shown = {f"population_{name}": selection.table, "population_attributions": selection.attributions}
        sections.append(Section(title=f"{name.capitalize()} in the population", text=text, tables=shown))
    return sections


def _group(group: GroupSelection, fixed: FixedEffects | None, title: str) -> list[Section]:
    sections = [_verdict(title, "models", "", group.table, group.omnibus_risk)]
    if group.families is not None and group.family_omnibus_risk is not None:
        sections.append(_verdict("Families", "families", "family_", group.families, group.family_omnibus_risk))
    text = "Each subject's log evidences, and their model probabilities given the whole group."
    tables = {"log_z": group.log_z, "attributions": group.attributions}
    figures = {
        "log_bayes_factors": _figure(plots.bayes_factors, group.log_z),
        "attributions": _figure(plots.attributions, group.attributions),
    }
    sections.append(Section(title="Subjects", text=text, tables=tables, figures=figures))
    if fixed is not None:
        tables = {"fixed_effects": fixed.table, "fixed_effects_families": fixed.families, "influence": fixed.influence}
        tables = {name: table for name, table in tables.items() if table is not None}
        own_doubts = [doubt for doubt in fixed.warnings if doubt not in group.warnings]
        text = " ".join(["This holds only if every subject uses the same model.", *own_doubts])
        sections.append(Section(title="Fixed effects", text=text, tables=tables))
    return sections


def _verdict(title: str, name: str, prefix: str, table: pd.DataFrame, risk: float) -> Section:
    figures = {
        f"{prefix}frequencies": _figure(plots.frequencies, table),
        f"{prefix}exceedance": _figure(plots.exceedance, table),
    }
    return Section(title=title, text=_verdict_text(name, table, risk), tables={name: table}, figures=figures)


def _verdict_text(name: str, table: pd.DataFrame, risk: float) -> str:
    best = table["frequency"].idxmax()
    row = table.loc[best]
    verdict = "is the most frequent" if row["protected_exceedance"] >= 0.95 else "leads, but not conclusively"
    return (
        f"{best} {verdict}: its expected frequency is {row['frequency']:.1%} "
        f"(95% interval {row['lower']:.1%} to {row['upper']:.1%}), its exceedance probability "
        f"{row['exceedance']:.3f}, and its protected exceedance probability "
        f"{row['protected_exceedance']:.3f}. The omnibus risk, that the {name} do not differ in "
        f"frequency, is {risk:.3g}."
    )


def _fits(study: Study) -> Section:
    evidences = study.evidences()
    summary = evidences.groupby("model", sort=False).agg(
        fits=("log_z", "size"),
        doubted=("warnings", lambda texts: (texts != "").sum()),
        median_mcse=("mcse", "median"),
        largest_mcse=("mcse", "max"),
    )
    tables = {"fit_summary": summary, "evidences": evidences, "mcse": study.mcse, "estimates": study.estimates()}
    if len(study.failures):
        tables = {"failures": study.failures} | tables
    text = "Every fit's evidence with its Monte Carlo error, and its posterior means and standard deviations."
    return Section(title="Fits", text=text, tables=tables)


def _diagnostics(group: GroupSelection) -> Section:
    checks = {
        "log evidence of the group model": group.evidence.log_z,
        "its Monte Carlo error": group.evidence.mcse,
        "Monte Carlo error of the omnibus risk": group.omnibus_risk_mcse,
        "largest Monte Carlo error of an exceedance": group.table["exceedance_mcse"].max(),
        **group.diagnostics,
    }
    values = [f"{value:.0f}" if value == round(value) else f"{value:.4f}" for value in checks.values()]
    diagnostics = pd.DataFrame({"value": values}, pd.Index(checks, name="quantity"))
    text = (
        "See the warnings at the top of this page." if group.warnings else "No check of this selection raised a doubt."
    )
    return Section(title="Diagnostics", text=text, tables={"diagnostics": diagnostics})


def _selection_methods(group: GroupSelection, study: Study | None) -> list[str]:
    """Sentences for a paper."""
    subjects, models = group.log_z.shape
    sentences = []
    if study is not None:
        fits = study.evidences()
        ways = " or ".join(f"{method} ({kind})" for method, kind in fits[["method", "kind"]].drop_duplicates().values)
        sentences.append(
            f"Each model was written in PyMC {version('pymc')} and fitted to each subject separately. "
            f"Log evidences were computed with the method {ways}, "
            f"with Monte Carlo errors of at most {fits['mcse'].max():.2g} nats."
        )
    return [
        *sentences,
        f"We compared {models} models in {subjects} subjects by random-effects Bayesian model selection "
        f"(Stephan et al., 2009), under a {group.describe_prior()}.",
        f"{INFERENCE[group.method]}.",
        "We report expected frequencies with 95% equal-tailed intervals, exceedance probabilities, and "
        "protected exceedance probabilities (Rigoux et al., 2014). The omnibus risk was computed from "
        + ("the variational free energy" if group.method == "vb" else "the evidence")
        + " of the group model, against equal frequencies at even prior odds.",
    ]


def _population_methods(people: Population) -> list[str]:
    hierarchy = people.hierarchy
    assert hierarchy is not None
    pairs = (pair for own in hierarchy.parameters.values() for pair in zip(own.labels, own.is_shared, strict=True))
    kept = list(dict.fromkeys(own_name(label) for label, is_shared in pairs if not is_shared))
    sentences = {
        f"We fitted a hierarchical model to all subjects together, from models written in PyMC {version('pymc')}. Each "
        "parameter was normal over subjects on its unconstrained scale. With the centre c and scale s of the "
        "parameter's own prior there, the population's mean was Normal(c, s) and its SD HalfNormal(s).": True,
        f"These kept their own priors instead: {', '.join(kept)}.": kept,
        "Covariates were centred, and each effect was Normal(0, s/2) per SD of its covariate.": hierarchy.units,
        "The parameters' correlations were LKJ(2).": hierarchy.correlations,
        "Each session had its own parameters. The share of a parameter's variance that lasted over a subject's "
        "sessions, its reliability, was Uniform(0, 1).": hierarchy.sessions > 1,
        "Subgroups differed in their means, and their numbers were equally probable.": people.subgroups is not None,
        "Each subject followed one model or subgroup, whose frequencies were Dirichlet(1).": people.selection,
        "The subjects' parameters were integrated out by importance sampling, the population's were drawn by "
        "Hamiltonian Monte Carlo, and the evidence was found by bridge sampling.": True,
    }
    return [sentence for sentence, applies in sentences.items() if applies]


def _figure(draw: Callable[[Axes, pd.DataFrame], object], table: pd.DataFrame) -> Figure:
    """One panel, outside pyplot: it is only for saving, and needs no closing."""
    figure = Figure((7, 4), layout="constrained")
    draw(figure.subplots(), table)
    return figure
