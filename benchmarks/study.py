"""A whole group study on one core from an empty cache, beside ``pm.sample_smc`` on a few of its subjects.

    python -m benchmarks.study [reversal|bandit]

It needs ``../shared``, which holds the data, the models and every exact log evidence. Our time includes
imports, compilation and the group's verdict. The peer's is that of its later subjects, once its cache is warm.
"""

import os
import resource
import sys
import tempfile
import time

from benchmarks.common import SHARED, timed, use_shared

PEER_SUBJECTS = 3


def main(name):
    use_shared("study", "evidence")
    import numpy as np
    import pandas as pd

    import bayesmodels as bm

    source = __import__(name)
    exact = pd.read_csv(SHARED / "study" / f"{name}_exact.csv", index_col="subject")[list(source.MODELS)]
    trials = pd.read_csv(SHARED / "data/reversal_learning.csv") if name == "reversal" else source.simulate(len(exact))
    run = bm.study  # which imports it
    study, seconds_fitting = timed(run, source.MODELS, trials, by="subject", cores=1, random_seed=1, progressbar=False)
    fitted = time.process_time()
    group = bm.group_bms(study, random_seed=1)
    ours = time.process_time()
    errors = study.log_z.to_numpy() - exact.to_numpy()
    print(group)
    print(f"bayesmodels: {len(exact)} subjects, {ours:.1f} CPU s, of which the group's verdict {ours - fitted:.1f} s")
    print(f"  RMS error {np.sqrt((errors**2).mean()):.4f}, worst {np.abs(errors).max():.4f}")
    print(
        f"  {(np.abs(errors) < 3 * study.mcse.to_numpy() + 1e-4).mean():.1%} within 3 mcse, "
        f"{len(study.warnings)} warnings"
    )
    print(f"  peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB", flush=True)

    import peers

    def peer(subject):
        return [peers.smc(build(trials[trials.subject == subject]), 1) for build in source.MODELS.values()]

    peer(0)
    found, seconds = timed(lambda: [peer(subject) for subject in range(1, PEER_SUBJECTS + 1)])
    theirs, errors = seconds / PEER_SUBJECTS * len(exact), found - exact.to_numpy()[1 : PEER_SUBJECTS + 1]
    print(f"pm.sample_smc: {seconds / PEER_SUBJECTS:.1f} CPU s a subject, {theirs:.0f} s in all")
    print(f"  RMS error {np.sqrt((errors**2).mean()):.4f}")
    print(f"{theirs / ours:.0f} times less CPU in all, and {theirs / seconds_fitting:.0f} times for bm.study alone")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(PYTENSOR_FLAGS=f"base_compiledir={cache}", NUMBA_CACHE_DIR=cache, OPENBLAS_NUM_THREADS="1")
        main(sys.argv[1] if sys.argv[1:] else "reversal")
