import errno
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import special

import bayesmodels as bm
from bayesmodels.cli import main
from bayesmodels.comparisons.reports.folder import Section, write_report

MODELS = """
import pymc as pm

def _coin(rows, count):
    if rows["subject"].iloc[0] == "odd":
        raise RuntimeError("no such luck")
    with pm.Model() as model:
        pm.Bernoulli("heads", pm.Beta("rate", count, count), observed=rows["heads"])
    return model

def loose(rows):
    return _coin(rows, 1)

def tight(rows):
    return _coin(rows, 20)
"""
TRIALS = "subject,heads\n007,1\n007,1\n007,0\n7,0\n7,0\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("models.py").write_text(MODELS)
    Path("trials.csv").write_text(TRIALS)
    return lambda line: CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_a_tolerance_reaches_the_fits_and_their_checkpoint(run):
    command = "study models.py trials.csv --model loose --out out --cores 1"
    assert run(command).exit_code == 0
    assert "reused" not in run(f"{command} --tolerance 1e-5").output
    assert (bm.load("out/study.nc").mcse <= 1e-5).all(axis=None)
    assert "2 fits reused" in run(f"{command} --tolerance 1e-5").output
    assert run(f"{command} --tolerance 0").exit_code == 2
    assert "no option 'tolerance'" in run(f"{command} --evidence laplace --tolerance 0.1").stderr


def test_a_study_goes_from_files_to_a_report_and_grows(run):
    command = "study models.py trials.csv --by subject --out out --cores 1"
    assert run(command).exit_code == 0
    log_z = bm.read_evidences("out/log_z.csv")
    assert log_z.loc["007", "loose"] == pytest.approx(special.betaln(3, 2), abs=0.015)
    assert bm.load("out/group.nc").log_z.equals(bm.load("out/study.nc").log_z)
    page = Path("out/report.html").read_text()
    assert page.count("data:image/png") == 4
    assert "://" not in page
    assert "We compared 2 models in 2 subjects" in page

    Path("trials.csv").write_text(TRIALS + "odd,1\n")
    failed = run(command)
    assert failed.exit_code == 1
    assert "4 fits reused" in failed.output
    assert "subject odd under loose (RuntimeError: no such luck [models.py, line 6])" in failed.stderr
    assert not Path("out/models.csv").exists()  # the old verdict does not pass for the new one
    assert Path("out/earlier/1/report.html").read_text() == page
    assert "Left out because a fit failed: subject odd" in run("bms out/study.nc --drop-failed").output


def test_a_population_joins_the_report_and_resumes(run):
    rows = [f"s{k},{k % 2},{visit},{int(t < 2 + k)}" for k in range(6) for visit in (1, 2) for t in range(10)]
    Path("trials.csv").write_text("\n".join(["subject,<b>ill,visit,heads", *rows]))
    command = "study models.py trials.csv --out out --cores 1 --model loose"
    assert "'visit' is not a column" in run(f"{command} --covariate visit").stderr
    assert "variable 'rat'" in run(f"{command} --parameter rat").stderr
    assert not Path("out").exists()

    assert run(f"{command} --model tight --covariate <B>ill").exit_code == 0
    people, page = bm.load("out/population.nc"), Path("out/report.html").read_text()
    written = pd.read_csv("out/population.csv", index_col=[0, 1, 2])
    assert written.loc[("loose", "<b>ill", "rate"), "mean"] == pytest.approx(people.table["mean"].iloc[2])
    assert pd.read_csv("out/population_models.csv")["frequency"].sum() == pytest.approx(1)
    assert "<b>" not in page
    assert "Models under fixed priors" in page
    assert "each effect was Normal" in page
    assert "LKJ(2)" not in page

    assert "--family has no effect" in run(f"{command} --sessions visit --family a=loose").stderr
    first, again = (run(f"{command} --sessions visit") and bm.load("out/population.nc") for _ in range(2))
    assert ("loose", "reliability", "rate") in first.table.index
    assert not Path("out/study.nc").exists()
    assert again.table.equals(first.table)
    assert again.evidence.diagnostics["reused"] > first.evidence.diagnostics["reused"]


def test_bms_keeps_labels_as_text_and_passes_on_doubts(run):
    rows = [
        "s1,=evil(),-1,0.01,",
        "s1,<b>$\\x$,-3,0.01,shaky",
        "s2,=evil(),-2,0.01,",
        "s2,<b>$\\x$,-2.5,0.01,",
    ]
    Path("table.csv").write_text("\n".join(["subject,model,log_z,mcse,warnings", *rows]))
    result = run("bms table.csv --family one==evil() --family two=<b>$\\x$")
    page = Path("table-bms/report.html").read_text()
    assert "shaky" in result.output
    assert "shaky" in page
    assert "<b>" not in page
    assert pd.read_csv("table-bms/models.csv")["model"][0] == "'=evil()"
    assert pd.read_csv("table-bms/families.csv")["exceedance_mcse"].min() > 0


@pytest.mark.parametrize(
    ("line", "models", "message"),
    [
        ("study models.py trials.csv --by person", MODELS, "trials.csv has no column 'person'"),
        ("study models.py trials.csv", MODELS.replace('rows["heads"]', 'rows["tails"]'), "no column 'tails'"),
        ("study models.py trials.csv", "def broken(:", "Cannot load models.py: SyntaxError"),
        ("study models.py trials.csv", "x = 1", "defines no model"),
        ("study models.py trials.csv", "def a(rows): raise OSError('boom')", "Model 'a' cannot be built"),
        ("study models.py trials.csv --family x=loose --family y=tihgt", MODELS, "'tihgt'"),
        ("study trials.csv models.py", MODELS, "The order is"),
        ("bms trials.csv", MODELS, "subject 007 appears twice"),
        ("bms trials.csv --drop-failed", MODELS, "needs a saved study"),
        ("bms nothing.csv", MODELS, "does not exist"),
    ],
)
def test_a_mistake_gets_one_message(run, line, models, message):
    Path("models.py").write_text(models)
    result = run(line)
    assert result.exit_code != 0
    assert message in result.stderr


def test_help_imports_no_heavy_library():
    code = "import sys; from bayesmodels.cli import main; main(['--help'], standalone_mode=False)"
    code += "; print(*sys.modules)"
    words = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"bms", "dcm", "demo", "study"} <= set(words)
    assert not {"numpy", "pandas", "pymc"} & set(words)


@pytest.mark.parametrize("role", ["prior", "tilt=prior"])
def test_potentials_are_declared_on_the_command_line(run, role):
    tilted = """
def tilted(rows):
    with loose(rows) as model:
        pm.Potential("tilt", pm.math.log(model["rate"]))
    return model
"""
    Path("models.py").write_text(MODELS + tilted)
    command = "study models.py trials.csv --out out --cores 1"
    refused = run(command)
    assert "subject 007, 7 under tilted" in refused.stderr
    assert "--drop-failed" not in refused.stderr  # it would leave nobody
    assert run(f"{command} --potentials piror").exit_code == 2
    assert run(f"{command} --potentials {role}").exit_code == 0
    exact = special.betaln(4, 2) - special.betaln(2, 1)
    assert bm.read_evidences("out/log_z.csv").loc["007", "tilted"] == pytest.approx(exact, abs=0.015)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_criteria_are_declared_and_a_full_disk_spares_the_last_report(run, monkeypatch):
    def no_room(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("bic.csv").write_text("subject,good,poor\n1,180.5,211\n2,190.25,230.5\n")
    assert "--holds" in run("bms bic.csv").stderr
    assert run("bms bic.csv --holds BIC --out out").exit_code == 0
    assert bm.read_evidences("out/log_z.csv")["good"].tolist() == [-90.25, -95.125]
    before = files("out")
    monkeypatch.setattr(pd.DataFrame, "to_csv", no_room)
    result = run("bms bic.csv --holds bic --out out")
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: Cannot write out: No space left on device. Nothing was replaced.")
    assert files("out") == before


@pytest.mark.parametrize(
    "interrupt",
    [
        "signal.raise_signal(signal.SIGINT)",
        "type('Dying', (), {'__del__': lambda _: signal.raise_signal(signal.SIGINT)})(); time.sleep(1)",
    ],
)
def test_ctrl_c_gives_one_message(run, interrupt):
    Path("models.py").write_text(f"import signal, time\ndef slow(rows):\n    {interrupt}\n")
    result = run("study models.py trials.csv --cores 1 --out out")
    assert result.exit_code == 130
    assert result.stderr.strip().startswith("Interrupted. The fits saved so far are in")


def test_ctrl_c_never_leaves_half_a_report(tmp_path, monkeypatch):
    def write(value):
        write_report(tmp_path, "", [Section(title="", tables=dict.fromkeys("ab", pd.DataFrame({"x": [value]})))])

    def interrupted(file, target, replace=Path.replace):
        signal.raise_signal(signal.SIGINT)
        return replace(file, target)

    write(1)
    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(2)
    found = [pd.read_csv(tmp_path / f"{name}.csv")["x"].item() for name in ("a", "b", "earlier/1/a", "earlier/1/b")]
    assert found == [2, 2, 1, 1]
