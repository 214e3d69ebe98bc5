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
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import SHARED, in_the_release, timed, use_shared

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


def run(who, args, cap):
    def stop(*_):
        raise Capped

    signal.signal(signal.SIGPROF, stop)
    builders, options = problems(args.set)
    rows = []
    for name in args.names or builders:
        model, truth, error = (*builders[name](), 0.0)[:3]
        if truth is None and who != "ours":  # there is nothing to judge them by
            continue
        runs, failure = [], ""
        for seed in range(1, 1 + (args.seeds if who == "ours" else 1)):
            signal.setitimer(signal.ITIMER_PROF, cap)
            before = os.times().user + os.times().system
            try:
                found, seconds = timed(estimate, who, args.set, name, model, truth, options.get(name, {}), seed, cap)
            except (Capped, Exception) as cause:
                found, seconds = (np.nan, np.nan, np.nan, False), os.times().user + os.times().system - before
                failure = "unfinished" if seconds >= cap - 1 else f"{type(cause).__name__}: {str(cause)[:60]}"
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
    if not rows:
        return np.nan
    known = pd.concat(rows).query("has_truth")
    total = known.groupby("name").seconds.mean().sum()
    print(f"{who}: the models with a truth took {total:.0f} CPU s a seed", end="; ")
    print(f"{known.z.count()} errors of {known.z.mean():.2f} ± {known.z.std():.2f} standard errors")
    return total


def compare(args):
    seconds = {}
    for who in args.who:
        if who == "release":
            seconds[who] = in_the_release(__spec__.name, args.set, *args.names, "--cap", args.release_cap)
        else:
            seconds[who] = run(who, args, args.peer_cap if who == "peer" else args.cap)
    for who in [who for who in seconds if who != "ours" and "ours" in seconds]:
        print(f"Ours took {seconds['ours'] / seconds[who]:.2f} of the {who}'s CPU, its unfinished runs at their cap")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=["real", "hard", "calls", "joint", "held_out"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--who", nargs="+", default=["ours", "release", "peer"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cap", type=float, default=240, help="CPU seconds for one run")
    parser.add_argument("--release-cap", type=float, default=100)
    parser.add_argument("--peer-cap", type=float, default=100)
    parser.add_argument("--report", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.report:
        Path(args.report).write_text(str(run("release", args, args.cap)))
    else:
        compare(args)
