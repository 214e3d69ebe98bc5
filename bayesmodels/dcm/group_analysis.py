"""From a GCM file and a design table to the group's result and its report."""

import re
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt

from bayesmodels.comparisons.comparable import naming
from bayesmodels.comparisons.figures.effects import CONVINCING
from bayesmodels.comparisons.nested.gaussians import choose
from bayesmodels.comparisons.nested.reduction import Reduction
from bayesmodels.comparisons.peb.analysis import PEB, peb
from bayesmodels.comparisons.reports.folder import Section, write_report
from bayesmodels.comparisons.tables.columns import SUBJECT_NAMES, counting_order, find_column, require_column
from bayesmodels.comparisons.tables.design import design_matrix
from bayesmodels.comparisons.tables.reading import read_table
from bayesmodels.comparisons.tables.subjects import in_order
from bayesmodels.comparisons.tables.values import refuse_mixed
from bayesmodels.dcm.generative import Like, model, predict
from bayesmodels.dcm.matlab import read
from bayesmodels.dcm.plots import plot_bold, plot_network
from bayesmodels.dcm.specification import Specification
from bayesmodels.samplers.base import TrustWarning, listed
from bayesmodels.samplers.base.progress import progress
from bayesmodels.samplers.posterior import Fit
from bayesmodels.samplers.results import Evidence, Findings


def read_design(path: Path | None, covariates: Sequence[str], count: int) -> pd.DataFrame:
    if path is None:
        if covariates:
            raise ValueError("--covariate needs a DESIGN table.")
        return pd.DataFrame(index=pd.RangeIndex(1, count + 1, name="subject"))
    table = read_table(path, labels=SUBJECT_NAMES)
    for name in covariates or table.columns:  # a word among numbers would make each number a group of its own
        refuse_mixed(table[require_column(table, name, str(path))])
    numbers = [name for name in table if re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?", name)]
    if numbers and not covariates:  # which would have to be among the names
        raise ValueError(f"{path} has a column named {numbers[0]}. Give it a first row that names the covariates.")
    if find_column(table, *SUBJECT_NAMES) is None:
        table = table.set_axis(pd.RangeIndex(1, len(table) + 1))
        if "column 1" in table and table.columns[-1] != f"column {table.shape[1]}":  # the row names of R or pandas
            table = table.rename(columns={"column 1": "subject"})
    table = in_order(table, count, "design")
    return table[[require_column(table, name, str(path)) for name in covariates]] if covariates else table


def require_sorted(subjects: pd.Index) -> None:
    """A GCM does not name its subjects, so a table that was sorted by some column would pair them wrongly."""
    names = [str(name) for name in subjects]
    if names not in (sorted(names), sorted(names, key=counting_order)):
        raise ValueError(
            f"The design's rows ({listed(names)}) are not sorted by subject, and are paired with the GCM's "
            "in order. Sort them as the GCM is, or pass --in-order if they already are."
        )


def labelled(spec: Specification, patterns: Sequence[str]) -> list[str]:
    """The labels that patterns choose, which may be SPM's names."""
    table = spec.parameters
    by_spm = dict(zip(table["spm"], table.index, strict=True))
    patterns = [by_spm.get(pattern.replace(" ", "").upper(), pattern) for pattern in patterns]
    return list(table.index[choose(list(table.index), patterns)])


def templates_of(row: list[Specification], labels: list[str]) -> dict[int, list[str]]:
    """What each column of a GCM leaves out of the first. Repeats are dropped."""
    templates: dict[tuple[str, ...], int] = {}
    for number, spec in enumerate(row, 1):
        own = spec.parameters.index
        if len(extra := own.difference(row[0].parameters.index)):
            raise ValueError(
                f"Model {number} of the GCM has {extra[0]}, and model 1 has not. Put the full model first."
            )
        templates.setdefault(tuple(label for label in labels if label not in own), number)
    return {number: list(off) for off, number in templates.items()}


def analyse(
    gcm: Path,
    design: Path | None,
    out: Path,
    *,
    parameters: Sequence[str],
    covariates: Sequence[str],
    like: Like,
    in_order: bool,
    target: str | None,
    predict_from: Sequence[str],
) -> str:
    """Run the analysis, write its report, and return a summary to print."""
    specs = read(gcm)
    if isinstance(specs, Specification):
        raise ValueError(f"{gcm} holds one DCM. Give a GCM: a cell array of subjects by models.")
    # All that can be wrong with the arguments comes to light before any fitting.
    first, table = specs[0][0], read_design(design, covariates, len(specs))
    if not in_order:
        require_sorted(table.index)
    matrix = design_matrix(table)
    free = [set(spec.parameters.index) for spec in specs[0]]
    usual = [label for label in free[0] if label[0] in "BD" or not all(label in own for own in free)]
    labels = labelled(first, parameters or usual or ["A"])
    templates, predictors = templates_of(specs[0], labels), labelled(first, predict_from) or labels
    choose(labels, predictors)
    if target is not None:
        target = require_column(matrix, target, "The design")
    elif 1 < matrix.shape[1] <= len(matrix) - 2:
        target = matrix.columns[1]

    with warnings.catch_warnings(action="ignore", category=TrustWarning):  # the report gathers them
        fits = _fit_each(dict(zip(table.index, specs, strict=True)), like)
        group = peb(fits, table, labels, like=like)
        search = group.search()
        results: dict[str, object] = {"fits": _without_draws(fits), "peb": group, "search": search}
        effects = search.parameters.assign(spm=np.tile(first.parameters.loc[labels, "spm"], matrix.shape[1]))
        sections = _effect_sections(search, effects, labels)
        found = effects[effects["probability"] > CONVINCING].drop(columns="kept")
        lines = [f"{len(fits)} subjects, {len(labels)} parameters. Effects with a probability above {CONVINCING}:"]
        lines.append(found.to_string(float_format="{:.3g}".format) if len(found) else "none")
        if len(templates) > 1:
            results["templates"] = compared = group.compare(templates)
            best = {name: compared.marginal(name) for name in compared.table.index.names}
            lines += [f"Best template for {name}: {p.idxmax()} (probability {p.max():.2f})" for name, p in best.items()]
            tables = {"templates": pd.DataFrame(best).rename_axis("template"), "template_pairs": compared.table}
            sections.append(Section(title="Templates", tables=tables, figures={"templates": compared.plot_models()}))
        if target is not None:
            results["leave_one_out"] = check = group.leave_one_out(target, predictors)
            lines.append(repr(check).splitlines()[0])
            tables, figures = {"leave_one_out": check.table}, {"leave_one_out": check.plot()}
            sections.append(Section(title="Prediction", text=lines[-1], tables=tables, figures=figures))
        sections.append(_subject_section(fits, group))
    page = write_report(out, f"Dynamic causal models: {gcm.name}", sections, warnings=search.warnings, results=results)
    for section in sections:
        for figure in section.figures.values():
            plt.close(figure)
    return "\n".join([*lines, *(f"Warning: {doubt}" for doubt in search.warnings), f"Report: {page}"])


def _fit_each(specs: dict[Hashable, list[Specification]], like: Like) -> dict[Hashable, Fit]:
    """Each subject's first model."""
    from bayesmodels.samplers.fit import fit  # a slip in the arguments does not wait for PyMC

    fits = {}
    with progress("Fitting", len(specs)) as advance:
        for name, (full, *_) in specs.items():
            with naming(f"Subject {name}"):
                fits[name] = fit(model(full, like), "variational_laplace", draws=100, random_seed=0)
            advance()
    return fits


def _without_draws(fits: dict[Hashable, Fit]) -> dict[Hashable, Findings]:
    return {name: Findings(**{f.name: vars(fit)[f.name] for f in fields(Findings)}) for name, fit in fits.items()}


def _effect_sections(search: Reduction, effects: pd.DataFrame, labels: list[str]) -> list[Section]:
    text = "Averaged over the models that switch effects on and off. Covariates are centred."
    figures = {"effects": search.plot(), "search": search.plot_models()}
    sections = [Section(title="Group effects", text=text, tables={"effects": effects}, figures=figures)]
    if any(label[0] in "ABCD" for label in labels):
        sections.append(Section(title="The group's mean network", figures={"network": plot_network(search)}))
    return sections


def _subject_section(fits: dict[Hashable, Fit], group: PEB) -> Section:
    rows = {}
    for name, fit in fits.items():
        predicted, observed = predict(fit)
        rows[name] = cast(Evidence, fit.evidence).log_z, 1 - (observed - predicted).var().sum() / observed.var().sum()
    quality = pd.DataFrame.from_dict(rows, orient="index", columns=["free_energy", "explained"]).rename_axis("subject")
    typical = quality["explained"].sort_values().index[len(quality) // 2]
    text = f"Means are under the group's prior. The figure shows the median fit: subject {typical}."
    tables = {"subjects": quality, "subject_means": group.subject_means, "full_model_effects": group.effects}
    return Section(title="Subjects", text=text, tables=tables, figures={"bold": plot_bold(fits[typical])})
