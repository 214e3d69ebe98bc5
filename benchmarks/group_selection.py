"""Random-effects selection beside groupBMC and SPM's recorded Gibbs sampler.

pip install --no-deps --target peers groupBMC
PYTHONPATH=peers python -m benchmarks.group_selection
"""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from groupBMC.groupBMC import GroupBMC
from threadpoolctl import threadpool_limits

import bayesmodels as bm
from benchmarks.common import SHARED

SEEDS = 10


def timed(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The median CPU time of a call, and its result."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = function()
        seconds.append(time.process_time() - start)
    return float(np.median(seconds)), result


def peer(log_z: np.ndarray, ones: bool = True) -> Any:
    return GroupBMC(log_z.T, np.ones(log_z.shape[1]) if ones else None).get_result()


def variational(cases: dict[str, Any]) -> None:
    rows = {}
    for name, case in cases.items():
        log_z, spm = np.array(case["log_evidence"]), case["spm_BMS"]
        ours, group = timed(partial(bm.group_bms, log_z, "vb"), 21)
        theirs = min(timed(partial(peer, log_z, ones), 7)[0] for ones in (True, False))
        rows[name] = {
            "ms": 1000 * ours,
            "groupBMC ms": 1000 * theirs,
            "ratio": theirs / ours,
            "alpha - SPM": np.abs(group.table["alpha"] - spm["alpha"]).max(),
            "protected - SPM": np.abs(group.table["protected_exceedance"] - spm["pxp"]).max(),
            "risk - SPM": abs(group.omnibus_risk - spm["bor"]),
        }
    show("vb", rows)


def default(cases: dict[str, Any]) -> None:
    """Errors are root mean squares over models, from the exact posterior or else a run 20 times as long."""
    print(f"First call, with imports and compiling: {timed(lambda: bm.group_bms(np.eye(2)))[0]:.1f} s")
    rows = {}
    for name, case in cases.items():
        log_z, spm = np.array(case["log_evidence"]), case["spm_BMS_gibbs"]
        method = "exact" if log_z.shape[1] < 8 else "nuts"
        truth = bm.group_bms(log_z, method, draws=50_000, random_seed=SEEDS).table
        runs = [timed(partial(bm.group_bms, log_z, random_seed=seed)) for seed in range(SEEDS)]
        ours = np.median([seconds for seconds, _ in runs])
        rows[name] = {"s": ours, "SPM s": spm["cpu_s"], "ratio": spm["cpu_s"] / ours}
        for column, key in (("frequency", "exp_r"), ("exceedance", "xp")):
            errors = np.array([group.table[column] - truth[column] for _, group in runs])
            rows[name][column] = np.sqrt(np.mean(errors**2))
            rows[name][f"SPM {column}"] = np.sqrt(np.mean((spm[key] - truth[column]) ** 2))
        rows[name]["worst exceedance"] = np.abs(errors).max()
    show("nuts", rows)


def simulate(subjects: int, frequencies: np.ndarray, clarity: float) -> np.ndarray:
    """Log likelihood ratios of a signal that is ``clarity`` SDs above the noise under the true model."""
    rng = np.random.default_rng(0)
    signals = rng.normal(size=(subjects, len(frequencies)))
    signals[np.arange(subjects), rng.choice(len(frequencies), subjects, p=frequencies)] += clarity
    return clarity * signals


def large() -> None:
    log_z = simulate(1100, np.array([0.2, 0.5, 0.3]), 3)
    print("\n1,100 subjects, true frequencies 0.2, 0.5, 0.3. Exceedance:")
    for method in ("nuts", "exact", "vb"):
        seconds, group = timed(partial(bm.group_bms, log_z, method, random_seed=1))
        print(f"  {method:9}{group.table['exceedance'].round(3).tolist()}  {seconds:.3f} s")
    print(f"  groupBMC {peer(log_z).exceedance_probability.round(3).tolist()}")

    rows, frequencies = {}, np.random.default_rng(1).dirichlet(np.ones(100))
    for clarity in (3, 1, 0.2):
        log_z = simulate(10_000, frequencies, clarity)
        seconds, group = timed(partial(bm.group_bms, log_z, mcse=0.003, random_seed=1))
        rows[f"clarity {clarity}"] = {
            "nuts s": seconds,
            "vb s": timed(partial(bm.group_bms, log_z, "vb"))[0],
            "95% intervals that cover": pd.Series(frequencies)
            .between(group.table["lower"], group.table["upper"])
            .mean(),
        }
    show("10,000 subjects by 100 models", rows)


def show(title: str, rows: dict[str, Any]) -> None:
    print(f"\n{title}\n{pd.DataFrame(rows).T.to_string(float_format='{:.3g}'.format)}", flush=True)


if __name__ == "__main__":
    recorded = json.loads((SHARED / "spm" / "group.json").read_text())["bms"]
    with threadpool_limits(1):
        default(recorded)
        variational(recorded)
        large()
