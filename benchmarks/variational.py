"""Our variational fits beside ADVI, DADVI, Pathfinder and Laplace.

    python -m benchmarks.variational PYTHON

``PYTHON`` is an interpreter with pymc-extras, which cannot share an environment with PyMC 6.5. It needs
``../shared``. Each family's optimum is found apart from our optimiser, by L-BFGS on 2**15 fixed draws.
"""

import ast
import json
import subprocess
import sys
from itertools import chain

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

import bayesmodels as bm
from bayesmodels.samplers.density import Density
from benchmarks import problems
from benchmarks.common import SHARED, timed, use_shared

FAMILIES = {
    "mean_field": ["advi", "advi_100k", "dadvi"],
    "full_rank": ["fullrank", "fullrank_100k", "laplace", "pathfinder"],
}
SEEDS = 3


def logistic():
    """The peers' own logistic problem. Their module cannot be imported here, so only this function is run."""
    tree = ast.parse((SHARED / "evidence/vi_peers.py").read_text())
    source = next(ast.unparse(node) for node in tree.body if getattr(node, "name", "") == "logistic")
    scope = {"np": np, "pm": problems.pm, "special": special, "stats": stats, "problems": problems}
    exec(source, scope)
    return scope["logistic"]()


def optimum(model, family):
    density = Density(model)
    size = density.size
    z = special.ndtri(stats.qmc.Sobol(size, rng=0).random(2**15) + 2**-32)
    free = np.tril_indices(size) if family == "full_rank" else np.diag_indices(size)

    def loss(parameters):
        root = np.zeros((size, size))
        root[free] = parameters[size:]
        log_prior, log_likelihood, slope = density.gradient(parameters[:size] + z @ root.T)
        value = (
            (log_prior + log_likelihood).mean()
            + np.log(np.abs(root.diagonal())).sum()
            + size / 2 * np.log(2 * np.pi * np.e)
        )
        return -value, -np.r_[slope.mean(0), (slope.T @ z / len(z) + np.diag(1 / root.diagonal()))[free]]

    return -optimize.minimize(loss, np.r_[np.zeros(size), 0.1 * np.eye(size)[free]], jac=True, method="L-BFGS-B").fun


if __name__ == "__main__":
    use_shared()
    rows = []
    for name, build in {"regression_10": None, "eight_schools": None, "logistic": logistic}.items():
        model, exact = (build or problems.PROBLEMS[name])()
        command = [
            sys.argv[1],
            "vi_peers.py",
            name,
            "--seeds",
            str(SEEDS),
            "--methods",
            *chain(*FAMILIES.values()),
        ]
        output = subprocess.run(command, cwd=SHARED / "evidence", capture_output=True, text=True, check=True).stdout
        theirs = pd.DataFrame([json.loads(line) for line in output.splitlines() if line.startswith("{")])
        for family, rivals in FAMILIES.items():
            best = optimum(model, family)
            bm.fit(model, family, random_seed=SEEDS)
            runs = [timed(bm.fit, model, family, random_seed=seed) for seed in range(SEEDS)]
            short, seconds = np.median([(best - fit.evidence.log_z, cpu) for fit, cpu in runs], axis=0)
            rows.append((name, family, "bayesmodels", short, seconds))
            for rival in rivals:
                own = theirs[theirs.method == rival]
                rows.append((name, family, rival, own.gap.median() - (exact - best), own.cpu.iloc[1:].median()))
    table = pd.DataFrame(rows, columns=["problem", "family", "tool", "nats short", "CPU s"])
    print(table.to_string(index=False, float_format="{:.3f}".format))
