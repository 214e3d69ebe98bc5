"""The ``bayesmodels dcm`` command. Importing it loads nothing but click."""

from pathlib import Path
from typing import Any

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(short_help="Fit a group's dynamic causal models, and test effects on them.")
@click.argument("gcm", type=FILE)
@click.argument("design", type=FILE, required=False)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="dcm-results",
    show_default=True,
    help="The folder for the report. An earlier report there is kept.",
)
@click.option(
    "--parameters",
    "-p",
    multiple=True,
    help="What to take to the group level: a field (B), SPM's name (B(4,4,3)), a label or a pattern with *. "
    "Repeat for more. [default: B, D and whatever the templates differ in; or else A]",
)
@click.option(
    "--covariate", "-c", "covariates", multiple=True, help="A column of DESIGN to use. Repeat for more. [default: all]"
)
@click.option("--in-order", is_flag=True, help="DESIGN is in the GCM's order, though not sorted by subject.")
@click.option("--like", type=click.Choice(["spm"], case_sensitive=False), help="Use SPM's model at both levels.")
@click.option("--predict", "target", help="The covariate to predict by leave-one-out. [default: the first]")
@click.option("--predict-from", multiple=True, help="The parameters to predict it from. [default: all chosen]")
def dcm(gcm: Path, design: Path | None, out: Path, **options: Any) -> None:
    """Fit the DCMs of an SPM GCM file, and explain their connections by a table of covariates.

    DESIGN has a row for each subject, in the order of the GCM's rows. The GCM's first column is fitted, and
    any further columns are compared as templates.
    """
    from bayesmodels.dcm.group_analysis import analyse

    click.echo(analyse(gcm, design, out, **options))
