"""The evidence on real and hard models, beside the first release and a peer.

    python -m benchmarks.real_models real|hard|calls|joint|held_out [--who ours release peer] [--seeds 5] [NAME ...]

It needs ``../shared``, and git for the release. The peer is nautilus for ``hard`` and ``calls`` (pip install
nautilus-sampler), with 500 live points and one network, which take far fewer calls than its defaults. It is
otherwise ``pm.sample_smc``. The release and the peer get one seed. All run on one core, and are
stopped at a cap on their CPU time. The first seed's time includes preparing the model.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import SHARED, timed, use_shared

RELEASE = "3e94f02"
CALLS_TOLERANCE = 0.02


class Capped(BaseException):
    pass


def problems(name):
    """Functions that give a model, its log evidence and perhaps that value's error; and each model's options."""
    use_shared("evidence", "population")
    if name == "joint":
        from joint import sticky_population

        trials = pd.read_csv(SHARED / "data/reversal_learning.csv")
        return {"joint": lambda: (sticky_population(trials), -22120.6135, 0.0009)}, {}
    if name == "held_out":
        from benchmarks import held_out

        return held_out.PROBLEMS, held_out.OPTIONS
    if name == "real":
        import real

        return real.PROBLEMS, real.OPTIONS
    import hard

    chosen = {key: build for key, build in hard.PROBLEMS.items() if name == "hard" or key.startswith("black_box")}
    return chosen, dict.fromkeys(chosen, {"tolerance": CALLS_TOLERANCE} if name == "calls" else {})


def estimate(who, group, name, model, truth, options, seed, cap):
    if who != "peer":
        import bayesmodels as bm

        found = bm.evidence(
            model, random_seed=seed, progressbar=False, **options, **{"cores": 1} if who == "ours" else {}
        )
        return found.log_z, found.mcse, found.diagnostics.get("calls", np.nan), bool(found.warnings)
    if group in ("hard", "calls"):
        from nautilus_peer import run_nautilus

        found = run_nautilus(name, seed, cap, n_live=500, n_networks=1, n_eff=CALLS_TOLERANCE**-2)
        if found["capped"]:
            raise Capped
        return truth + found["error"], found["mcse"], found["calls"], False
    import peers

    return peers.smc(model, seed), np.nan, np.nan, False


def run(who, args):
    def stop(*_):
        raise Capped

    signal.signal(signal.SIGPROF, stop)
    builders, options = problems(args.set)
    rows = []
    for name in args.names or builders:
        model, truth, error = (*builders[name](), 0.0)[:3]
        runs, failure = [], ""
        for seed in range(1, 1 + (args.seeds if who == "ours" else 1)):
            signal.setitimer(signal.ITIMER_PROF, args.cap)
            before = os.times().user + os.times().system
            try:
                found, seconds = timed(
                    estimate, who, args.set, name, model, truth, options.get(name, {}), seed, args.cap
                )
            except (Capped, Exception) as cause:
                found, seconds = (np.nan, np.nan, np.nan, False), os.times().user + os.times().system - before
                failure = "unfinished" if seconds >= args.cap - 1 else f"{type(cause).__name__}: {str(cause)[:60]}"
            signal.setitimer(signal.ITIMER_PROF, 0)
            runs.append((*found, seconds))
        own = pd.DataFrame(runs, columns=["log_z", "mcse", "calls", "doubted", "seconds"])
        own["error"] = own.log_z - (own.log_z.mean() if truth is None else truth)
        own["z"] = own.error / np.hypot(own.mcse, error or 0)
        rows.append(own.assign(name=name, has_truth=truth is not None))
        print(
            f"{who:8}{name:28} log_z {own.log_z.mean():11.4f} rms {np.sqrt((own.error**2).mean()):7.2g}",
            f"mcse {own.mcse.max():7.2g} worst z {own.z.abs().max():4.1f} calls {own.calls.max():7.0f}",
            f"doubted {own.doubted.sum()} seconds {own.seconds.mean():5.1f} at most {own.seconds.max():5.1f} {failure}",
            flush=True,
        )
    known = pd.concat(rows).query("has_truth")
    total = known.groupby("name").seconds.mean().sum()
    print(f"{who}: the models with a truth took {total:.0f} CPU s a seed", end="; ")
    print(f"{known.z.count()} errors of {known.z.mean():.2f} ± {known.z.std():.2f} standard errors")


def in_the_release(args):
    root = Path(__file__).resolve().parents[1]
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(
            ["git", "archive", RELEASE, "bayesmodels", "samplers", "comparisons"], cwd=root
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        command = [sys.executable, "-P", "-m", __spec__.name, args.set, *args.names, "--cap", str(args.cap)]
        paths = os.pathsep.join([folder, str(root)])
        subprocess.run([*command, "--who", "inside"], env=os.environ | {"PYTHONPATH": paths}, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=["real", "hard", "calls", "joint", "held_out"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--who", nargs="+", default=["ours", "release", "peer"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cap", type=float, default=240, help="CPU seconds for one run")
    args = parser.parse_args()
    for who in args.who:
        if who == "release":
            in_the_release(args)
        else:
            run("release" if who == "inside" else who, args)
