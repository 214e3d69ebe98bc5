"""How a study's time and memory grow with its subjects and fall with its workers.

python -m benchmarks.group_scaling [workers | COPIES]
"""

import resource
import runpy
import subprocess
import sys
import tempfile
import time

import pandas as pd
import psutil

import bayesmodels as bm
from benchmarks.common import SHARED


def size(models: dict, trials: pd.DataFrame, copies: int) -> None:
    """One process, with a checkpoint, on the real subjects repeated under new names."""
    step = trials["subject"].max() + 1
    trials = pd.concat([trials.assign(subject=trials["subject"] + copy * step) for copy in range(copies)])
    with tempfile.TemporaryDirectory() as folder:
        study = bm.study(models, trials, cores=1, checkpoint=folder, random_seed=1)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{len(study.log_z)} subjects: {time.process_time():.1f} CPU s, {megabytes:.0f} MB at most")


def cpu_seconds() -> float:
    """Of this process and its workers."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (own, *own.children(recursive=True)))


def workers(models: dict, trials: pd.DataFrame) -> None:
    """The speed-up on the clock needs two idle cores. The CPU times show the most that it can be."""

    def run(title: str, **options: object) -> bm.Study:
        before = cpu_seconds()
        study = bm.study(models, trials, random_seed=1, **options)
        print(f"{title}: {study.seconds:.1f} s on the clock, {cpu_seconds() - before:.1f} CPU s", flush=True)
        return study

    bm.study(models, trials[trials["subject"] < 4], cores=1)
    with tempfile.TemporaryDirectory() as folder:
        one = run("One process", cores=1, checkpoint=folder)
        run("Again from its checkpoint", cores=1, checkpoint=folder)
    for state in ("new", "running"):
        with tempfile.TemporaryDirectory() as folder:
            two = run(f"Two {state} workers", cores=2, checkpoint=folder)
        print(f"  {one.seconds / two.seconds:.2f} times as fast; the same numbers: {two.log_z.equals(one.log_z)}")


if __name__ == "__main__":
    functions = runpy.run_path(str(SHARED / "study" / "reversal.py"))["MODELS"]
    table = pd.read_csv(SHARED / "data" / "reversal_learning.csv")
    if len(sys.argv) == 1:
        for part in ("workers", "1", "10"):  # a new process for each, so that its peak memory is its own
            subprocess.run([sys.executable, "-m", "benchmarks.group_scaling", part], check=True)
    elif sys.argv[1] == "workers":
        workers(functions, table)
    else:
        size(functions, table, int(sys.argv[1]))
