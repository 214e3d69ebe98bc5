"""Simulation-based calibration of posterior model probabilities on a non-conjugate pair.

    python -m benchmarks.calibration [SIMULATIONS]

Draw a model, its parameters and data; compute the probability of the second model. If it is right, then
of the times it says p, the second model is the true one in a share p (Modrák, Stroppel and Bürkner, 2025).
"""

import sys

import numpy as np
import pymc as pm
from scipy import optimize, special

import bayesmodels as bm

DOSE = np.linspace(-1.5, 1.5, 24)


def rivals(y):
    with pm.Model() as flat:
        pm.Bernoulli("y", logit_p=pm.Normal("base", 0, 1), observed=y)
    with pm.Model() as rising:
        pm.Bernoulli("y", logit_p=pm.Normal("base", 0, 1) + pm.HalfNormal("slope", 1.5) * DOSE, observed=y)
    return {"flat": flat, "rising": rising}


def simulate(count, seed=0):
    """Whether the second model was true, and the log Bayes factor for it, in each simulation."""
    rng, rows = np.random.default_rng(seed), []
    for is_rising in rng.random(count) < 0.5:
        y = rng.random(len(DOSE)) < special.expit(rng.normal() + is_rising * abs(rng.normal(0, 1.5)) * DOSE)
        log_z = bm.compare_models(rivals(y.astype(int)), random_seed=rng).table.log_z
        rows.append((is_rising, log_z["rising"] - log_z["flat"]))
    return np.transpose(rows)


def z_scores(truth, log_factor):
    """A logistic regression of the truth on the log Bayes factor has intercept 0 and slope 1. How far off is each?"""
    design = np.column_stack([np.ones(len(truth)), log_factor])
    fitted = optimize.minimize(lambda b: -special.log_expit((2 * truth - 1) * (design @ b)).sum(), [0, 1]).x
    p = special.expit(design @ fitted)
    return (fitted - [0, 1]) / np.sqrt(np.linalg.inv((design.T * p * (1 - p)) @ design).diagonal())


if __name__ == "__main__":
    truth, log_factor = simulate(int(sys.argv[1]) if sys.argv[1:] else 2000)
    p = special.expit(log_factor)
    for low in np.arange(0, 1, 0.2):
        chosen = (low <= p) & (p <= low + 0.2)
        error = np.sqrt((p * (1 - p))[chosen].sum()) / chosen.sum()
        print(
            f"said {p[chosen].mean():.3f}, true {truth[chosen].mean():.3f} ± {error:.3f} in {chosen.sum()} simulations"
        )
    print("z scores of the calibration line's intercept and slope:", z_scores(truth, log_factor).round(2))
