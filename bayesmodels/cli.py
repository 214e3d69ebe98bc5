"""The ``bayesmodels`` command. Libraries are imported only when a command runs, so that help is instant."""

from __future__ import annotations

import _thread
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import bayesmodels as bm
from bayesmodels.dcm.command import FILE, dcm

if TYPE_CHECKING:
    from bayesmodels.comparisons.selection.evidences import EvidenceTable

type Verdicts = tuple[bm.GroupSelection, bm.FixedEffects | None]

TABLE = click.Path(exists=True, path_type=Path)  # or a folder of them
FOLDER = click.Path(file_okay=False, writable=True, path_type=Path)
COUNT = click.FloatRange(0, 1e6, min_open=True, max_open=True)

INTERRUPTED = 130  # the shell's status for Ctrl-C
RETRY_SECONDS = 0.05


class Commands(click.Group):
    """Turns bad input, a full disk or Ctrl-C into one message."""

    def invoke(self, ctx: click.Context) -> Any:
        hook, sys.unraisablehook = sys.unraisablehook, _interrupt_again
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on it
        except (Exception, KeyboardInterrupt) as error:
            kept = ctx.meta.get("kept", "")
            if _is_interruption(error):
                click.echo(f"\nInterrupted. {kept or 'No earlier result was replaced.'}", err=True)
                ctx.exit(INTERRUPTED)
            if isinstance(error, OSError) and error.strerror:
                where = f"{error.filename}: " if error.filename else ""
                raise click.ClickException(f"{where}{error.strerror.rstrip('.')}. {kept}".strip()) from error
            if isinstance(error, ValueError | OSError | ImportError):
                raise click.ClickException(str(error)) from error
            raise
        finally:
            sys.unraisablehook = hook


def _is_interruption(error: BaseException | None) -> bool:
    """Compilers and imports wrap Ctrl-C in errors of their own."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_interruption(error.__context__))


def _interrupt_again(unraisable: sys.UnraisableHookArgs) -> None:
    """Python drops a Ctrl-C that lands in a destructor or a callback from C, of which a compiler has many."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        threading.Timer(RETRY_SECONDS, _thread.interrupt_main).start()
    else:
        sys.__unraisablehook__(unraisable)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="bayesmodels")
def main() -> None:
    """Posteriors, model evidence and group model selection for PyMC models."""


main.add_command(dcm)


def _families(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, list[str]] | None:
    families: dict[str, list[str]] = {}
    for text in texts:
        name, _, models = text.partition("=")
        if not models:
            raise click.BadParameter(f"write it as NAME=MODEL,MODEL, not {text!r}.")
        families.setdefault(name.strip(), []).extend(model.strip() for model in models.split(","))
    return families or None


def _roles(ctx: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> str | dict[str, str] | None:
    roles = {name: role for text in texts for name, _, role in [text.rpartition("=")]}
    if not set(roles.values()) <= {"prior", "likelihood"} or ("" in roles and len(texts) > 1):
        raise click.BadParameter("write prior or likelihood for all, or NAME=prior or NAME=likelihood for each.")
    return roles.get("") or roles or None


def group_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options that ``study`` and ``bms`` share."""
    options = [
        click.option(
            "--out",
            type=FOLDER,
            help="Folder for the results; earlier ones are kept.  [default: named after the table]",
        ),
        click.option(
            "--method",
            type=click.Choice(["auto", "nuts", "exact", "vb"]),
            default="auto",
            help="Of the group selection. auto is the true posterior: exact if quick, else nuts.",
        ),
        click.option(
            "--prior", type=COUNT, default=1.0, show_default=True, help="Dirichlet count of each model, or family."
        ),
        click.option(
            "--family",
            "families",
            multiple=True,
            callback=_families,
            metavar="NAME=MODEL,MODEL",
            help="Repeat it for each family.",
        ),
        click.option(
            "--model", "chosen", multiple=True, metavar="NAME", help="Use only this model. Repeat it for each."
        ),
        click.option("--sheet", help="The worksheet or MATLAB variable."),
        click.option("--drop-failed", is_flag=True, help="Leave out subjects for whom a fit failed."),
        click.option("--seed", type=click.IntRange(0), default=0, show_default=True),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@main.command()
@click.argument("models", type=FILE)
@click.argument("data", type=TABLE)
@click.option("--by", default="subject", show_default=True, help="The column that names the subject.")
@click.option("--evidence", "route", default="auto", metavar="METHOD", help="How to estimate each evidence.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0, min_open=True),
    metavar="NATS",
    help="The Monte Carlo error to aim for in each log evidence. By default a fit aims for 0.0025 nats where that is "
    "cheap, and stops at 0.015 where it is not.",
)
@click.option("--cores", type=click.IntRange(1), help="Processes to use.  [default: all cores]")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler.")
@click.option("--text", multiple=True, metavar="COLUMN", help="Keep this column as text.")
@click.option("--allow-missing", is_flag=True, help="The model functions deal with missing values.")
@click.option("--allow-different-data", is_flag=True, help="Compare models whose observed values differ.")
@click.option(
    "--potentials",
    multiple=True,
    callback=_roles,
    metavar="[NAME=]ROLE",
    help="Whether Potentials beside observed data are prior or likelihood. Repeat it with names if they differ.",
)
@click.option(
    "--population",
    is_flag=True,
    help="Also fit the subjects and their population together. Each of the next five options implies it.",
)
@click.option("--covariate", "covariates", multiple=True, metavar="COLUMN", help="Test its effects. Repeat it.")
@click.option("--parameter", "parameters", multiple=True, metavar="NAME", help="Only these have a population.")
@click.option("--correlations", is_flag=True, help="Let the parameters be correlated over subjects.")
@click.option("--subgroups", type=click.IntRange(2), metavar="N", help="Compare from one up to N subgroups.")
@click.option("--sessions", metavar="COLUMN", help="Give each session its own parameters, and fit only the population.")
@group_options
def study(models: Path, data: Path, out: Path | None, chosen: tuple[str, ...], **options: Any) -> None:
    """Fit every subject under every model, then compare the models.

    MODELS is a Python file of functions that take one subject's rows and return a pm.Model. It may
    list them in a dict named MODELS. DATA is a CSV, TSV, Excel, MATLAB or Parquet table with a row
    per trial, or a folder with such a file for each subject.

    Each fit is saved as it ends. Run the command again to resume, or after adding subjects or models.
    """
    import pandas as pd

    from bayesmodels.comparisons.populations.plan import planned
    from bayesmodels.comparisons.studies.failures import describe_failures
    from bayesmodels.comparisons.studies.study import check_study
    from bayesmodels.comparisons.studies.trials import by_subject
    from bayesmodels.comparisons.tables.families import membership
    from bayesmodels.model_files import load_models

    if options["sessions"]:
        _refuse_beside_sessions()
    fitting = {"method": options["route"]} | _given(options, "potentials", "tolerance")
    try:
        check_study(fitting)
    except TypeError as error:  # an option that this method does not take
        raise click.UsageError(str(error)) from error
    warnings.simplefilter("ignore", bm.TrustWarning)  # results print their own
    out = out or Path(f"{data.absolute().stem}-study")
    functions = load_models(models, chosen)
    trials = bm.read_trials(data, options["by"], text=options["text"], sheet=options["sheet"])
    # A slip should not wait for the fits.
    if options["families"]:
        membership(options["families"], pd.Index(functions))
    design = _given(options, "covariates", "parameters", "correlations", "sessions", "subgroups")
    if (design or options["population"]) and not options["drop_failed"]:
        planned(
            functions, by_subject(trials, options["by"]), **design, **_given(options, "allow_missing", "potentials")
        )
    kept = f"The fits saved so far are in {out}. Run the same command to go on."
    click.get_current_context().meta["kept"] = kept
    running = {name: options[name] for name in ("by", "cores", "scheduler", "allow_missing")}
    running |= {"same_data": not options["allow_different_data"], "random_seed": options["seed"]}

    def population(source: Any, rows: Any = None) -> bm.Population:
        saved = out / "population.jsonl"
        people = bm.population(source, rows, checkpoint=saved, potentials=options["potentials"], **running, **design)
        click.echo(f"{people}\n")
        return people

    if options["sessions"]:
        return _report(out, people=population(functions, trials))
    fitted = bm.study(functions, trials, checkpoint=out / "fits.jsonl", **running, **fitting)
    click.echo(f"{fitted}\n")
    anyone_left = len(fitted.log_z.dropna()) > 0
    if len(fitted.failures) and not (options["drop_failed"] and anyone_left):
        _report(out, fitted)
        way_out = "leave those subjects out with --drop-failed" if anyone_left else "choose other models with --model"
        raise click.ClickException(
            f"There is no group result, because of {describe_failures(fitted.failures)}. "
            f"The other fits are saved. Mend that and run this again, or {way_out}."
        )
    people = population(fitted.without_failures()) if design or options["population"] else None
    _report(out, fitted, _compare(fitted, options) if len(functions) > 1 else None, people)


def _given(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if options[name]}


def _refuse_beside_sessions() -> None:
    """A function then describes one session, so no subject is fitted alone."""
    ctx = click.get_current_context()
    for option in ctx.command.params:
        is_given = ctx.get_parameter_source(str(option.name)) != click.core.ParameterSource.DEFAULT
        if is_given and option.name in ("route", "tolerance", "method", "prior", "families", "drop_failed"):
            raise click.UsageError(f"With --sessions only the population is fitted, so {option.opts[0]} has no effect.")


@main.command()
@click.argument("table", type=TABLE)
@click.option("--subject", metavar="COLUMN", help="The column that names the subject, if its name does not show it.")
@click.option(
    "--holds",
    type=click.Choice(["log_evidence", "bic", "aic", "deviance"], case_sensitive=False),
    help="What the numbers are. Criteria are converted; log_evidence vouches for positive values and zeros.",
)
@group_options
def bms(table: Path, out: Path | None, chosen: tuple[str, ...], **options: Any) -> None:
    """Compare models in a group, from a table of log evidences.

    TABLE is a CSV, TSV, Excel, MATLAB or Parquet file, wide (a row per subject, a column per model)
    or long (columns subject, model, log_evidence and optionally mcse); a folder with such a file for
    each subject; or a saved study (.nc).
    """
    from bayesmodels.comparisons.selection.evidences import as_evidences

    warnings.simplefilter("ignore", bm.TrustWarning)  # results print their own
    out = out or Path(f"{table.absolute().stem}-bms")
    reading = {name: options[name] for name in ("holds", "subject", "sheet")}
    if table.suffix.lower() != ".nc":
        if options["drop_failed"]:
            raise click.UsageError("--drop-failed needs a saved study (.nc). From a table, delete those subjects.")
        return _report(out, verdicts=_compare(as_evidences(table, models=chosen, **reading), options))
    if given := [name for name, value in reading.items() if value is not None]:
        raise click.UsageError(f"--{given[0]} describes a table, and cannot be used with a saved study.")
    saved = bm.load(table)
    if not isinstance(saved, bm.Study):
        raise ValueError(f"{table} holds a {type(saved).__name__}, not a study.")
    if chosen:
        raise click.UsageError("--model cannot be used with a saved study. Use it with the study's evidences.csv.")
    _report(out, saved, _compare(saved, options))


@main.command()
@click.option("--out", type=FOLDER, default="bayesmodels-demo", show_default=True, help="Folder for the figures.")
def demo(out: Path) -> None:
    """Compare posteriors of one model, then fit a simulated group."""
    click.get_current_context().meta["kept"] = "Run it again for its figures."
    from bayesmodels.demo import run

    run(out)


def _compare(evidences: bm.Study | EvidenceTable, options: dict[str, Any]) -> Verdicts:
    """Select among the models, by random effects and, where one model can explain everyone, by fixed effects."""
    if isinstance(evidences, bm.Study) and options["drop_failed"]:
        evidences = evidences.without_failures()
    method, prior, families = options["method"], options["prior"], options["families"]
    group = bm.group_bms(evidences, method, prior=prior, families=families, random_seed=options["seed"])
    click.echo(group)
    one_fits_all = group.log_z.sum().max() > -float("inf")
    return group, bm.fixed_effects(evidences, families=families) if one_fits_all else None


def _report(
    out: Path, fitted: bm.Study | None = None, verdicts: Verdicts | None = None, people: bm.Population | None = None
) -> None:
    from bayesmodels.comparisons.reports.folder import write_report
    from bayesmodels.comparisons.reports.sections import report_sections

    group, fixed = verdicts or (None, None)
    found = {"population": people, "group": group, "study": fitted}
    results = {name: result for name, result in found.items() if result is not None}
    title = "Population" if people else "Bayesian model selection" if group else "Study"
    doubts = [doubt for result in (people, group or fitted) if result for doubt in result.warnings]
    page = write_report(out, title, report_sections(fitted, group, fixed, people), warnings=doubts, results=results)
    earlier = out / "earlier"
    click.echo(f"Wrote {page}" + (f". Earlier results are in {earlier}" if earlier.is_dir() else ""))


if __name__ == "__main__":
    main()
