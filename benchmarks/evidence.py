"""Accuracy, error bars and CPU time of ``bm.evidence``, beside ``pm.sample_smc`` and R's bridgesampling.

    python -m benchmarks.evidence [--set problems|unseen|large|hazards] [--seeds 10] [--peers] [NAME ...]

The peers need ``../shared`` and Debian's r-cran-bridgesampling. R gets the draws of ``pm.sample`` and the
better of its two methods. Times are warm: ours follow a first call, and the peer's are the median over seeds.
"""

import argparse
import resource

import numpy as np
import pandas as pd

import bayesmodels as bm
from benchmarks import problems, unseen
from benchmarks.common import timed, use_shared
from tests import hazard_cases

SETS = {
    "problems": problems.PROBLEMS,
    "unseen": unseen.PROBLEMS,
    "large": {"2,000 groups": lambda: unseen.random_intercepts(2000, 3)},
    "hazards": hazard_cases.CASES,
}


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def ours(model, exact, seeds):
    if seeds > 1:
        bm.evidence(model, tolerance=1, budget=0.1, random_seed=seeds)
    runs = [timed(bm.evidence, model, random_seed=seed) for seed in range(seeds)]
    errors, mcse = np.transpose([(found.log_z - exact, found.mcse) for found, _ in runs])
    return {
        "rms": rms(errors),
        "mcse": rms(mcse),
        "within_3_mcse": np.mean(np.abs(errors) <= 3 * mcse + 1e-12),
        "doubted": sum(bool(found.warnings) for found, _ in runs),
        "seconds": np.mean([seconds for _, seconds in runs]),
    }


def theirs(model, exact, seeds):
    import peers

    smc, seconds = np.transpose([peers.timed(peers.smc, model, seed) for seed in range(seeds)])
    draws = [peers.nuts(model, seed) for seed in range(seeds)]
    bridges = [rms([peers.r_bridge(model, x, method) - exact for x in draws]) for method in ("normal", "warp3")]
    return {"smc_rms": rms(smc - exact), "smc_seconds": np.median(seconds), "r_rms": min(bridges)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--set", choices=SETS, default="problems")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--peers", action="store_true")
    args = parser.parse_args()
    use_shared("evidence")
    rows = {}
    for name in args.names or SETS[args.set]:
        model, exact = SETS[args.set][name]()
        try:
            rows[name] = ours(model, np.nan if exact == "refuse" else exact, args.seeds)
        except bm.ModelError as error:
            print(name, "refused:", error, flush=True)
            continue
        rows[name] |= theirs(model, exact, args.seeds) if args.peers else {}
        print(name, {key: float(f"{value:.3g}") for key, value in rows[name].items()}, flush=True)
    table = pd.DataFrame(rows).T
    scales = table.drop(columns=["within_3_mcse", "doubted"])
    summary = {"geometric mean": np.exp(np.log(scales + 1e-15).mean()), "worst": scales.max()}
    print(pd.concat([table, pd.DataFrame(summary).T]).to_string(float_format="{:.3g}".format, na_rep=""))
    print(f"{table.within_3_mcse.mean():.1%} of errors within 3 mcse")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")
