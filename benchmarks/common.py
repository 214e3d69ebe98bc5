"""What the benchmarks share."""

import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
RELEASE = "3e94f02"


def use_shared(*folders):
    """Make the modules in these folders of ``../shared`` importable, and silence the peers."""
    sys.path[:0] = [str(SHARED / folder) for folder in folders]
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def timed(function, *args, **options):
    """A call's result and its CPU seconds."""
    start = time.process_time()
    return function(*args, **options), time.process_time() - start


def in_the_release(module, *arguments):
    """Run a benchmark on the first release, and return the number that it writes to the file named by ``--report``."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", RELEASE, "bayesmodels", "samplers", "comparisons"], cwd=ROOT
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        report, paths = Path(folder) / "report", os.pathsep.join([folder, str(ROOT)])
        command = [sys.executable, "-P", "-m", module, *map(str, arguments), "--report", report]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
        return float(report.read_text())
