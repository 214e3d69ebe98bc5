"""CPU seconds of the general functions and the commands: first call and repeat, on a small and a large model.

    python -m benchmarks.speed

Every first call is in a new process with an empty compile cache, after the imports. "Next process" repeats it
with the cache that it left.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import timed, use_shared

CASES = ["evidence", "pm.sample_smc", "nuts", "pm.sample", "smc", "laplace", "map", "mean_field", "full_rank"]
CASES += ["expectation_propagation", "metropolis", "compare_models", "compare_posteriors"]
CONJUGATE = ["exact", "gibbs", "coordinate_ascent", "em"]
SIZES = {"small": (50, 4), "large": (2000, 40)}


def regression(case, rows, columns):
    """A Poisson regression, or a linear one for the conjugate methods."""
    import numpy as np
    import pymc as pm

    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, columns)) / np.sqrt(columns)
    y = rng.poisson(np.exp(x @ rng.normal(size=columns)))
    with pm.Model() as model:
        if case in CONJUGATE:
            precision = pm.Gamma("precision", 2, 2)
            pm.Normal("y", x @ pm.Normal("beta", 0, tau=precision, shape=columns), tau=precision, observed=y)
        else:
            pm.Poisson("y", pm.math.exp(x @ pm.Normal("beta", shape=columns)), observed=y)
    return model


def measure(case, size):
    import pymc as pm

    import bayesmodels as bm

    use_shared()
    model, quiet = (
        regression(case, *SIZES[size]),
        {"cores": 1, "progressbar": False, "compute_convergence_checks": False},
    )
    fit, evidence, models, posteriors = bm.fit, bm.evidence, bm.compare_models, bm.compare_posteriors
    call = {
        "evidence": lambda: evidence(model),
        "pm.sample_smc": lambda: pm.sample_smc(model=model, **quiet),
        "pm.sample": lambda: pm.sample(model=model, chains=4, **quiet),
        "compare_models": lambda: models({"one": model, "other": model}),
        "compare_posteriors": lambda: posteriors(model),
    }.get(case, lambda: fit(model, case))
    print(json.dumps([timed(call)[1], timed(call)[1]]))


def run(command, cache):
    """A process's output and CPU seconds."""
    flags = {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache, "OPENBLAS_NUM_THREADS": "1"}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output = subprocess.run(command, env=os.environ | flags, capture_output=True, text=True, check=True).stdout
    return output, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main():
    print("| Call | Small: first | repeat | next process | Large: first | repeat |")
    for case in CASES + CONJUGATE:
        cells = []
        for size in SIZES:
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, "-m", "benchmarks.speed", case, size]
                cells += json.loads(run(command, cache)[0].splitlines()[-1])
                cells += json.loads(run(command, cache)[0].splitlines()[-1])[:1] if size == "small" else []
        print(f"| `{case}` |", " | ".join(f"{cell:.2g}" for cell in cells), "|", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        table = Path(cache, "table.csv")
        table.write_text("subject,a,b,c\n" + "".join(f"{i},{-100 - i % 3},{-100 - i % 4},-102\n" for i in range(30)))
        for words in (["--help"], ["bms", table, "--out", Path(cache, "bms")], ["demo", "--out", Path(cache, "demo")]):
            command = [Path(sys.executable).with_name("bayesmodels"), *words]
            print(f"| `bayesmodels {words[0]}` | {run(command, cache)[1]:.2g} | {run(command, cache)[1]:.2g} |")


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
