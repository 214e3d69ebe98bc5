"""DCM against SPM on the 60 subjects of its tutorial, and at larger sizes.

Run with ``python benchmarks/dcm.py FOLDER``. The folder holds ``GCM_unestimated.mat``, ``design.csv``, and
SPM's recorded results and times: ``fits.json`` and ``group.json``. SPM ran under Octave, not MATLAB.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import bayesmodels as bm


def timed(function, *args, **options):
    start = time.process_time()
    return function(*args, **options), time.process_time() - start


def fit(spec, like=None, **options):
    return bm.fit(bm.dcm.model(spec, like=like), "variational_laplace", random_seed=0, **options)


def against(fits, spm):
    gaps = np.array([f.evidence.log_z for f in fits]) - spm["F"]
    sds = np.sqrt(np.diagonal(spm["Cp"], axis1=1, axis2=2))
    shifts = np.abs((np.array([f.gaussian.mean[:30] for f in fits]) - spm["Ep"]) / sds).max(axis=1)
    print(f"  free energy less SPM's: {gaps.min():.3f} to {gaps.max():.3f}, median {np.median(gaps):.3f}")
    print(f"  largest shift of a mean, in SDs: median {np.median(shifts):.3f}, most {shifts.max():.3f}")
    outside = {k + 1: round(float(gap), 2) for k, gap in enumerate(gaps) if abs(gap) > 0.5}
    print(f"  {len(outside)} differ by over 0.5 nats:", outside if len(outside) < 9 else "")


def group_analysis(fits, design, templates, like):
    group = bm.peb(fits, design, "B", like=like)
    laterality, best = group.search().parameters.loc["LI"], group.compare(templates).marginal("LI")
    check = group.leave_one_out("LI", "B[Words: rdF -> rdF]")
    effect = group.effects.loc["LI", "B[Words: rdF -> rdF]"]
    error = ((check.table["predicted"] - check.table["actual"]) ** 2).mean() / check.table["actual"].var()
    print(f"  PEB like={like}: LI acts on {list(laterality.index[laterality['probability'] > 0.95])}", end=", ")
    print(f"by {effect['mean']:.2f} ± {effect['sd']:.2f}; template {best.idxmax()} ({best.max():.2f})")
    print(f"    {check}; squared error {error:.1f} of LI's variance")


def tutorial(folder):
    recorded, group = (json.loads((folder / name).read_text()) for name in ("fits.json", "group.json"))
    specs, reading = timed(lambda: [row[0] for row in bm.dcm.read(folder / "GCM_unestimated.mat")])
    design, labels = pd.read_csv(folder / "design.csv"), specs[0].parameters.index[12:20]
    templates = pd.DataFrame(group["peb_bmc_templates"]["B_tutorial"]["K"], range(1, 29), labels)
    spm_seconds = recorded["summary"]["stock_cpu_s_min_median_max"][1]
    for like, options in (("spm", {}), (None, {}), ("spm", {"converge": True})):
        fit(specs[0], like)
        fits, seconds = zip(*(timed(fit, spec, like, **options) for spec in specs), strict=True)
        median = np.median(seconds)
        print(f"like={like} {options}: median {median:.3f} s, most {max(seconds):.3f}; {spm_seconds / median:.0f}x SPM")
        if like:
            against(fits, group["first_level"])
        if options:
            continue
        for second in ("spm", None):
            _, analysis = timed(group_analysis, fits, design, templates, second)
        print(f"  from file to leave-one-out: {reading + sum(seconds) + analysis:.1f} s, of which group {analysis:.2f}")


def network(regions, scans=300, amplitudes=False):
    """A ring of regions, driven at two points, with every forward connection modulated."""
    rng, names = np.random.default_rng(0), [f"R{k}" for k in range(regions)]
    onsets = np.arange(10, 2 * scans - 20, 30.0)
    events = pd.DataFrame({"onset": onsets, "duration": 15.0, "trial_type": rng.choice(["a", "b"], len(onsets))})
    ring = list(zip(names, np.roll(names, -1), strict=True))
    spec = bm.dcm.specify(
        names,
        events.assign(modulation=rng.uniform(0.5, 1.5, len(onsets))) if amplitudes else events,
        scans=scans,
        repetition_time=2.0,
        echo_time=0.03,
        inputs={"task": ["a", "b"]},
        drives=[f"task -> {name}" for name in names[::4]],
        connections=[f"{a} <-> {b}" for a, b in ring],
        modulations={"b": [f"{a} -> {b}" for a, b in ring]},
    )
    truth = {f"A[{a} -> {b}]": 0.25 for a, b in ring} | {f"B[b: {a} -> {b}]": 0.1 for a, b in ring}
    truth |= {f"C[task -> {name}]": 0.8 for name in names[::4]}
    return spec.with_bold(bm.dcm.simulate(spec, truth, noise=0.2, random_seed=0))


def sizes():
    for regions, scans, amplitudes in (
        (4, 300, False),
        (4, 3000, False),
        (4, 3000, True),
        (8, 300, False),
        (16, 300, False),
    ):
        spec = network(regions, scans, amplitudes)
        times = []
        for like in (None, "spm") if regions <= 8 else (None,):
            fit(spec, like)
            times.append(f"like={like} {timed(fit, spec, like)[1]:.2f} s")
        heights = ", each event of its own height" * amplitudes
        print(f"{regions} regions, {scans} scans, {len(spec.parameters)} parameters{heights}:", *times)


def command(folder):
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"NUMBA_CACHE_DIR": f"{scratch}/cache"}
        files = [folder / "GCM_unestimated.mat", folder / "design.csv"]
        arguments = [
            Path(sys.executable).with_name("bayesmodels"),
            "dcm",
            *files,
            "--like",
            "spm",
            "--out",
            f"{scratch}/out",
        ]
        for state in ("cold", "warm"):
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run(arguments, env=environment, check=True, capture_output=True)
            print(f"bayesmodels dcm, {state}: {sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before:.1f} s")


if __name__ == "__main__":
    print("All times are CPU seconds.")
    tutorial(Path(sys.argv[1]))
    sizes()
    command(Path(sys.argv[1]))
