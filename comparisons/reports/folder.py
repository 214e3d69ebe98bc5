"""Write an analysis to a folder: its tables, figures and results, and one self-contained HTML page."""

import base64
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from bayesmodels.comparisons.files.storage import save
from bayesmodels.comparisons.files.writing import drafting, uninterrupted
from bayesmodels.comparisons.tables.reading import with_labels, write_csv

SHOWN_ROWS, SHOWN_COLUMNS = 500, 40  # the page shows this much of a table; its CSV file has it all
MANIFEST = ".written.json"


@dataclass(frozen=True, kw_only=True)
class Section:
    """A heading, a paragraph of plain text, and tables and figures by file name (without suffix)."""

    title: str
    text: str = ""
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    figures: Mapping[str, Figure] = field(default_factory=dict)


def write_report(
    out: str | os.PathLike[str],
    title: str,
    sections: Sequence[Section],
    *,
    warnings: Iterable[str] = (),
    results: Mapping[str, Any] | None = None,
) -> Path:
    """Write ``report.html``, each table as CSV, each figure as PNG and SVG, and each result as NetCDF.

    Nothing is overwritten: the files of an earlier report move to ``earlier/1``, ``earlier/2``, ...
    Returns the path of the page.
    """
    out = Path(out)
    with drafting(out, out) as draft:
        for name, result in (results or {}).items():
            save(result, draft / f"{name}.nc")
        parts = [_write_section(section, draft) for section in sections]
        template = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
        context = {"title": title, "sections": parts, "warnings": list(dict.fromkeys(warnings))}
        page = jinja2.Template(template, autoescape=True).render(context, version=version("bayesmodels"))
        (draft / "report.html").write_text(page, encoding="utf-8")
        names = sorted(file.name for file in draft.iterdir())
        (draft / MANIFEST).write_text(json.dumps(names))
        with uninterrupted():  # half of one report beside half of another would pass for a whole
            _set_aside(out, names)
            for name in [*names, MANIFEST]:
                (draft / name).replace(out / name)
    return out / "report.html"


def _write_section(section: Section, folder: Path) -> dict[str, Any]:
    tables, figures = [], []
    for name, table in section.tables.items():
        write_csv(table, folder / f"{name}.csv")
        shown = table.iloc[:SHOWN_ROWS, :SHOWN_COLUMNS]
        html = with_labels(shown).to_html(index=False, float_format=readable, na_rep="", border=0, escape=True)
        tables.append({"name": name, "html": html, "rows": len(table), "is_cut": shown.shape != table.shape})
    for name, figure in section.figures.items():
        figure.savefig(folder / f"{name}.png", dpi=150)
        figure.set_layout_engine("none")  # laying it out again would double the time
        figure.savefig(folder / f"{name}.svg")
        figures.append({"name": name, "png": base64.b64encode((folder / f"{name}.png").read_bytes()).decode()})
    return {"title": section.title, "text": section.text, "tables": tables, "figures": figures}


def readable(number: float) -> str:
    """Three decimals, or an exponent for what those would show badly."""
    return f"{number:.3f}" if abs(number) < 1e9 else f"{number:.2e}"


def _set_aside(out: Path, names: list[str]) -> None:
    try:
        earlier = json.loads((out / MANIFEST).read_text())
    except (FileNotFoundError, ValueError):  # there was no report, or its list was cut short
        earlier = []
    existing = [file for file in out.iterdir() if file.name in {*names, *earlier}]
    if existing:
        folders = (out / "earlier" / str(number) for number in itertools.count(1))
        archive = next(folder for folder in folders if not folder.exists())
        archive.mkdir(parents=True)
        for file in existing:
            file.replace(archive / file.name)
