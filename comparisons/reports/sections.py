"""The sections of the report on a study and its group selection."""

from collections.abc import Callable
from importlib.metadata import version

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesmodels.comparisons.figures import groups as plots
from bayesmodels.comparisons.reports.folder import Section
from bayesmodels.comparisons.selection.fixed_effects import FixedEffects
from bayesmodels.comparisons.selection.random_effects import GroupSelection
from bayesmodels.comparisons.studies.study import Study

INFERENCE = {
    "nuts": "The posterior was sampled with the No-U-Turn sampler, with the subjects' assignments summed out",
    "exact": "The posterior was computed exactly, as a finite mixture of Dirichlet distributions",
    "vb": "The posterior was approximated by variational Bayes, as in SPM",
}


def group_sections(group: GroupSelection, fixed: FixedEffects | None) -> list[Section]:
    sections = [_verdict("Models", "models", "", group.table, group.omnibus_risk)]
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
    best = table["frequency"].idxmax()
    row = table.loc[best]
    verdict = "is the most frequent" if row["protected_exceedance"] >= 0.95 else "leads, but not conclusively"
    text = (
        f"{best} {verdict}: its expected frequency is {row['frequency']:.1%} "
        f"(95% interval {row['lower']:.1%} to {row['upper']:.1%}), its exceedance probability "
        f"{row['exceedance']:.3f}, and its protected exceedance probability "
        f"{row['protected_exceedance']:.3f}. The omnibus risk, that the {name} do not differ in "
        f"frequency, is {risk:.3g}."
    )
    figures = {
        f"{prefix}frequencies": _figure(plots.frequencies, table),
        f"{prefix}exceedance": _figure(plots.exceedance, table),
    }
    return Section(title=title, text=text, tables={name: table}, figures=figures)


def study_sections(study: Study) -> list[Section]:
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
    return [Section(title="Fits", text=text, tables=tables)]


def closing_sections(group: GroupSelection, study: Study | None) -> list[Section]:
    """The diagnostics, and a paragraph for a paper's methods."""
    checks = {
        "log evidence of the group model": group.evidence.log_z,
        "its Monte Carlo error": group.evidence.mcse,
        "Monte Carlo error of the omnibus risk": group.omnibus_risk_mcse,
        "largest Monte Carlo error of an exceedance": group.table["exceedance_mcse"].max(),
        **group.diagnostics,
    }
    values = [f"{value:.0f}" if value == round(value) else f"{value:.4f}" for value in checks.values()]
    diagnostics = pd.DataFrame({"value": values}, pd.Index(checks, name="quantity"))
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
    sentences += [
        f"We compared {models} models in {subjects} subjects by random-effects Bayesian model selection "
        f"(Stephan et al., 2009), under a {group.describe_prior()}.",
        f"{INFERENCE[group.method]}.",
        "We report expected frequencies with 95% equal-tailed intervals, exceedance probabilities, and "
        "protected exceedance probabilities (Rigoux et al., 2014). The omnibus risk was computed from "
        + ("the variational free energy" if group.method == "vb" else "the evidence")
        + " of the group model, against equal frequencies at even prior odds.",
        f"The analysis used bayesmodels {version('bayesmodels')}.",
    ]
    text = "See the warnings at the top of this page." if group.warnings else "No check raised a doubt."
    return [
        Section(title="Diagnostics", text=text, tables={"diagnostics": diagnostics}),
        Section(title="Methods", text=" ".join(sentences)),
    ]


def _figure(draw: Callable[[Axes, pd.DataFrame], object], table: pd.DataFrame) -> Figure:
    """One panel, outside pyplot: it is only for saving, and needs no closing."""
    figure = Figure((7, 4), layout="constrained")
    draw(figure.subplots(), table)
    return figure
