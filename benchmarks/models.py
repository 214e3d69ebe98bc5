"""The ready-made models at full size, and their agreement with NUTS.

    python -m benchmarks.models [map|classifier|pima|segment]

Each part runs in a process of its own, so that its peak memory is its own. Pima needs ``../shared``.
"""

import os
import resource
import subprocess
import sys

import numpy as np
import pandas as pd
from scipy import special

import bayesmodels as bm
from benchmarks.common import SHARED, timed

NUTS = {"draws": 5000, "cores": 1, "random_seed": 1}


def report(what, seconds):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{what}: {seconds:.1f} CPU s, peak memory {peak:.2f} GB", flush=True)


def probability_map(shape=(50, 50, 40), count=200, sampled=20):
    """Two tasks and seven drifts; a tenth of the voxels respond, and each has its own noise."""
    rng, t = np.random.default_rng(1), np.arange(count)
    drifts = {f"drift {k}": np.cos(np.pi * k * (t + 0.5) / count) for k in range(1, 8)}
    design = pd.DataFrame({"faces": t // 8 % 3 == 0, "houses": t // 8 % 3 == 1} | drifts, dtype=float)
    weights = rng.normal(0, 0.3, (*shape, 9))
    weights[..., :2] = rng.normal([1.5, 0.3], 0.5, (*shape, 2)) * (rng.random((*shape, 1)) < 0.1)
    scans = rng.normal(size=(*shape, count)) * rng.lognormal(0, 0.3, (*shape, 1))
    autoregression = rng.uniform(0, 0.6, shape)
    for k in t[1:]:
        scans[..., k] += autoregression * scans[..., k - 1]
    scans += weights @ design.to_numpy().T + rng.normal(1000, 100, (*shape, 1))
    make = bm.models.probability_map
    found, seconds = timed(make, scans, design, {"faces": 1, "houses": -1}, threshold=0.2)
    report(f"Map of {found.mask.sum()} voxels by {count} scans, {found.weights.shape[-1]} regressors", seconds)

    # Voxels from across the range of probabilities: most others are near 0, where any method agrees.
    voxels = [np.unravel_index(np.abs(found.probability - p).argmin(), shape) for p in np.linspace(0.02, 0.98, sampled)]
    rows = []
    for voxel in voxels:
        fit, seconds = timed(bm.fit, found.model(*voxel), **NUTS)
        draws = fit.idata.posterior["effect"].values
        mean, sd = (found.effect[voxel] - draws.mean()) / draws.std(), found.effect_sd[voxel] / draws.std() - 1
        rows.append((found.probability[voxel] - (draws > 0.2).mean(), mean, sd, seconds))
    errors = pd.DataFrame(rows, columns=["probability", "mean, in SDs", "SD, relative", "NUTS CPU s"])
    print(f"Against NUTS on {sampled} voxels:\n{errors.abs().agg(['median', 'max']).round(3)}")


def classifier(count=100_000, features=50):
    rng = np.random.default_rng(1)
    x, weights = rng.normal(size=(count, features)), rng.normal(size=features) * (rng.random(features) < 0.3)
    y, train = x @ weights + rng.normal(size=count) > 0, bm.models.train_classifier
    for prior in ("gaussian", "heavy_tailed"):
        trained, seconds = timed(train, x, y, prior=prior)
        report(f"Bayes point machine, {prior}, {count} cases by {features} features", seconds)
        print(f"  mean error in probability {np.abs(trained.predict(x) - special.ndtr(x @ weights)).mean():.4f}")


def pima():
    x = pd.read_csv(SHARED / "data/pima.csv")
    y, train = x.pop("diabetes"), bm.models.train_classifier
    for prior in ("gaussian", "heavy_tailed"):
        trained, ours = timed(train, x[:200], y[:200], prior=prior)
        fit, theirs = timed(bm.fit, bm.models.bayes_point_machine(x[:200], y[:200], prior=prior), **NUTS)
        draws = fit.idata.posterior["weights"].values.reshape(-1, len(trained.mean))
        errors = np.abs(trained.predict(x[200:]) - special.ndtr(trained.basis(x[200:]) @ draws.T).mean(1))
        print(f"Pima, {prior}, {len(errors)} held-out cases: {ours:.2f} CPU s against {theirs:.1f} for NUTS")
        print(f"  predictions differ by {errors.mean():.4f} on average and {errors.max():.4f} at most")


def segment():
    truth, make = np.digitize(np.hypot(*np.indices((256, 256)) - 128), [40, 100]), bm.models.segment
    found, seconds = timed(make, np.random.default_rng(1).normal(40 * truth, 12), 3, random_seed=1)
    report(f"Segmenting 256 by 256 pixels, {(found.labels == truth).mean():.1%} right", seconds)


PARTS = {"map": probability_map, "classifier": classifier, "pima": pima, "segment": segment}

if __name__ == "__main__":
    if sys.argv[1:]:
        PARTS[sys.argv[1]]()
    else:
        for part in PARTS:
            command = [sys.executable, "-m", "benchmarks.models", part]
            subprocess.run(command, check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
