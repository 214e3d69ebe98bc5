"""How a study's time and memory grow with its subjects and fall with its workers.

python benchmarks/group_scaling.py path/to/reversal.py path/to/reversal_learning.csv
"""

import resource
import runpy
import subprocess
import sys
import tempfile
import time

import pandas as pd

import bayesmodels as bm


def size(models: dict, trials: pd.DataFrame, copies: int) -> None:
    """One process, with a checkpoint, on the real subjects repeated under new names."""
    step = trials["subject"].max() + 1
    trials = pd.concat([trials.assign(subject=trials["subject"] + copy * step) for copy in range(copies)])
    with tempfile.TemporaryDirectory() as folder:
        study = bm.study(models, trials, cores=1, checkpoint=folder, random_seed=1)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{len(study.log_z)} subjects: {time.process_time():.1f} CPU s, {megabytes:.0f} MB at most")


def workers(models: dict, trials: pd.DataFrame) -> None:
    """Wall-clock time, so run it on an idle machine."""
    with tempfile.TemporaryDirectory() as folder:
        bm.study(models, trials[trials["subject"] < 4], cores=1)
        one = bm.study(models, trials, cores=1, checkpoint=folder, random_seed=1)
        resumed = bm.study(models, trials, cores=1, checkpoint=folder, random_seed=1)
    print(f"One process: {one.seconds:.1f} s; again from its checkpoint: {resumed.seconds:.1f} s")
    for state in ("new", "running"):
        two = bm.study(models, trials, cores=2, random_seed=1)
        same = two.log_z.equals(one.log_z)
        print(f"Two {state} workers: {two.seconds:.1f} s, {one.seconds / two.seconds:.2f}x, equal: {same}")


if __name__ == "__main__":
    functions, table = runpy.run_path(sys.argv[1])["MODELS"], pd.read_csv(sys.argv[2])
    if len(sys.argv) == 3:
        for part in ("workers", "1", "10"):  # a new process for each, so that its peak memory is its own
            subprocess.run([sys.executable, *sys.argv, part], check=True)
    elif sys.argv[3] == "workers":
        workers(functions, table)
    else:
        size(functions, table, int(sys.argv[3]))
