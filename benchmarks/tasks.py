"""Studies of four tasks at their defaults, beside importance sampling of a likelihood written by hand in Numba.

    python -m benchmarks.tasks [--seeds 5] [NAME ...] [--release NAME ...]

It needs ``../shared``. Times are CPU seconds on one core, after a first fit of each kind. The first release gets
one seed of the tasks named after ``--release``, by default the HGF alone.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import bayesmodels as bm
from benchmarks.common import SHARED, in_the_release, timed, use_shared


def compare(task, exact, seeds, subjects):
    from tasks import by_hand

    trials, exact = task.trials(), exact.iloc[:subjects]
    trials = trials[trials.subject.isin(exact.index)]
    groups = [rows for _, rows in trials.groupby("subject")]
    options = {"by": "subject", "cores": 1, "progressbar": False}
    by_hand(task, groups[0], 1000, 1000)
    bm.study({"model": task.model}, groups[0].iloc[:30], random_seed=0, **options)
    ours = [timed(bm.study, {"model": task.model}, trials, random_seed=seed, **options) for seed in range(1, seeds + 1)]
    theirs, seconds = timed(lambda: [by_hand(task, rows)[0] for rows in groups])
    errors = np.array([study.log_z["model"] - exact.log_z for study, _ in ours])
    z = errors / np.hypot([study.mcse["model"] for study, _ in ours], exact.error.to_numpy())
    return {
        "subjects": len(groups),
        "seconds": np.mean([each for _, each in ours]),
        "by hand": seconds,
        "rms": np.sqrt(np.mean(errors**2)),
        "rms by hand": np.sqrt(np.mean((theirs - exact.log_z) ** 2)),
        "worst": np.abs(errors).max(),
        "z mean": z.mean(),
        "z sd": z.std(),
        "warnings": sum(len(study.warnings) for study, _ in ours),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--subjects", type=int)
    parser.add_argument("--release", nargs="*", default=["hgf"])
    parser.add_argument("--report", help=argparse.SUPPRESS)
    args = parser.parse_args()
    use_shared("study")
    from tasks import TASKS

    exact = pd.read_csv(SHARED / "study/tasks_exact.csv", index_col=["task", "subject"])
    for name in args.names or TASKS:
        found = compare(TASKS[name], exact.loc[name], args.seeds, args.subjects)
        print(name, {key: float(f"{value:.3g}") for key, value in found.items()}, flush=True)
        if args.report:
            Path(args.report).write_text(str(found["seconds"]))
        elif name in args.release:
            print("The release:", end=" ", flush=True)
            some = ["--subjects", args.subjects] if args.subjects else []
            seconds = in_the_release(__spec__.name, name, "--seeds", 1, *some)
            print(f"Ours took {found['seconds'] / seconds:.3f} of the release's CPU", flush=True)
