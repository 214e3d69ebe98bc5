"""NUTS and the evidence on subject 37 of SPM's tutorial, beside the free energy.

Run with ``python benchmarks/dcm_sampling.py FOLDER``, where the folder holds ``DCM_sub-37.mat``.
"""

import sys
import time
from pathlib import Path

import numpy as np

import bayesmodels as bm


def timed(function, *args, **options):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function(*args, **options)
    return result, f"{time.process_time() - cpu:.0f} CPU s, {time.perf_counter() - wall:.0f} s on the clock"


def main(folder, likes):
    spec = bm.dcm.read(folder / "DCM_sub-37.mat")
    for like in likes:
        model = bm.dcm.model(spec, like=None if like == "default" else like)
        laplace = bm.fit(model, "variational_laplace")
        print(f"{like} model: free energy {laplace.evidence.log_z:.2f}", flush=True)
        nuts, cost = timed(bm.fit, model, "nuts", random_seed=1)
        print(f"  NUTS, {cost}: {nuts.diagnostics}", flush=True)
        draws = np.hstack([nuts.idata.posterior[rv.name].values.reshape(-1, rv.size.eval()) for rv in model.free_RVs])
        shifts = np.abs(laplace.gaussian.mean - draws.mean(axis=0)) / draws.std(axis=0)
        ratios = np.sqrt(np.diag(laplace.gaussian.covariance)) / draws.std(axis=0)
        print(f"  variational Laplace's means are up to {shifts.max():.2f} SD off, and its SDs", end=" ")
        print(f"{ratios.min():.2f} to {ratios.max():.2f} of NUTS's")
        evidence, cost = timed(bm.evidence, model, idata=nuts.idata, random_seed=1)
        print(f"  with those draws, {cost}: {evidence}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["spm", "default"])
