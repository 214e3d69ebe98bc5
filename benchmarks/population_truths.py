"""Answers for ``benchmarks.population`` that do not rest on ``bm.population``.

    python -m benchmarks.population_truths [two_step|gonogo|retest|nested]

The first three are long runs of nutpie on a joint model of all subjects. Their likelihoods are loops with gradients
written by hand, and are checked against those of ``../shared``. The last is the quadrature of ``../shared`` for two
nested learners, whose published answer rests on 334 effective draws, with enough draws to be a standard.
Each is written to ``population_truths.json``.
"""

import json
import sys
from pathlib import Path

import arviz as az
import numba
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Apply, Op
from scipy import cluster, special, stats

from benchmarks.common import SHARED, use_shared

FILE = Path(__file__).with_suffix(".json")
TWO_STEP = ["alpha1", "alpha2", "lambda", "beta1", "w", "stick", "beta2"]
GONOGO = ["logit_rate", "beta", "go", "pav"]


@numba.njit
def chosen(logit, choice):
    """A choice's log probability, and its slope in the logit."""
    small, sign = np.exp(-abs(logit)), 2 * choice - 1
    is_likely = logit * sign > 0
    return min(logit * sign, 0) - np.log1p(small), sign * (small if is_likely else 1) / (1 + small)


@numba.njit
def two_step(x, slope, c1, s, c2, r, common, last):
    """Each value is followed by its derivatives in the two rates and the trace."""
    a1, a2, lam, _, w, _, _ = 1 / (1 + np.exp(-x))
    b1, b2, q1, q2, total = np.exp(x[3]), np.exp(x[6]), np.zeros((2, 4)), np.zeros((2, 2, 4)), 0.0
    for t in range(len(r)):
        i, j, here = int(q2[1, 1, 0] > q2[1, 0, 0]), int(q2[0, 1, 0] > q2[0, 0, 0]), s[t]
        belief = 2 * common[t] - 1
        mb, mf, second = belief * (q2[1, i, 0] - q2[0, j, 0]), q1[1, 0] - q1[0, 0], q2[here, 1, 0] - q2[here, 0, 0]
        first = w * mb + (1 - w) * mf
        (log_p1, g1), (log_p2, g2) = chosen(b1 * first + x[5] * last[t], c1[t]), chosen(b2 * second, c2[t])
        total += log_p1 + log_p2
        slope[3] += g1 * b1 * first
        slope[4] += g1 * b1 * (mb - mf) * w * (1 - w)
        slope[5] += g1 * last[t]
        slope[6] += g2 * b2 * second
        d1, d2 = q2[here, c2[t], 0] - q1[c1[t], 0], r[t] - q2[here, c2[t], 0]
        for k in range(1, 4):
            change = w * belief * (q2[1, i, k] - q2[0, j, k]) + (1 - w) * (q1[1, k] - q1[0, k])
            slope[k - 1] += g1 * b1 * change + g2 * b2 * (q2[here, 1, k] - q2[here, 0, k])
            q1[c1[t], k] += a1 * ((1 - lam) * q2[here, c2[t], k] - q1[c1[t], k])
            q2[here, c2[t], k] *= 1 - a2
        q1[c1[t], 0] += a1 * (d1 + lam * d2)
        q1[c1[t], 1] += a1 * (1 - a1) * (d1 + lam * d2)
        q1[c1[t], 3] += a1 * lam * (1 - lam) * d2
        q2[here, c2[t], 0] += a2 * d2
        q2[here, c2[t], 2] += a2 * (1 - a2) * d2
    return total


@numba.njit
def gonogo(x, slope, stimulus, choice, better, win):
    rate, beta, total = 1 / (1 + np.exp(-x[0])), np.exp(x[1]), 0.0
    q, by_rate = np.full((24, 2), 0.5), np.zeros((24, 2))
    for t in range(len(choice)):
        s, a, valence = stimulus[t], choice[t], 2 * win[t] - 1
        log_p, g = chosen(beta * (q[s, 1] - q[s, 0]) + x[2] + x[3] * valence, a)
        total += log_p
        slope[0] += g * beta * (by_rate[s, 1] - by_rate[s, 0])
        slope[1] += g * beta * (q[s, 1] - q[s, 0])
        slope[2] += g
        slope[3] += g * valence
        by_rate[s, a] = (1 - rate) * (by_rate[s, a] + rate * (better[t] - q[s, a]))
        q[s, a] += rate * (better[t] - q[s, a])
    return total


class Likelihood(Op):
    """The log likelihood of a row of parameters for each subject or session, and its gradient."""

    def __init__(self, loop, cells):
        self.loop, self.cells = loop, cells

    def make_node(self, x):
        return Apply(self, [x], [pt.dscalar(), x.type()])

    def perform(self, node, inputs, outputs):
        x, slopes = np.ascontiguousarray(inputs[0]), np.zeros(inputs[0].shape)
        total = sum(self.loop(row, slope, *cell) for row, slope, cell in zip(x, slopes, self.cells, strict=True))
        outputs[0][0], outputs[1][0] = np.array(total), slopes

    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] * outputs[1]]


def by_nuts(name):
    import tasks

    task, is_retest = tasks.TASKS["two_step" if name == "two_step" else "gonogo"], name == "retest"
    trials = tasks.gonogo_trials() if is_retest else task.trials()
    groups = [rows for _, rows in trials.groupby(["subject", *["session"] * is_retest])]
    if name == "two_step":
        labels, likelihood = TWO_STEP, Likelihood(two_step, list(map(tasks.two_step_arrays, groups)))
    else:
        cells = [tasks.columns(rows, "stimulus", "choice", "better", "win") for rows in groups]
        labels, likelihood = GONOGO, Likelihood(gonogo, cells)
    x, slope = np.random.default_rng(0).normal(size=len(labels)), np.zeros(len(labels))
    theirs = task.log_likelihood(x + 1e-6 * np.eye(len(x) + 1, len(x), -1), groups[0])
    assert np.isclose(likelihood.loop(x, slope, *likelihood.cells[0]), theirs[0])
    assert np.allclose(slope, (theirs[1:] - theirs[0]) / 1e-6, atol=1e-2)

    centre, scale = np.array(task.prior_mean, float), np.array(task.prior_sd, float)
    with pm.Model() as model:
        mean, spread = pm.Normal("mean", centre, scale), pm.HalfNormal("spread", scale)
        z = pm.Normal("z", shape=(len(groups), len(labels)))
        if is_retest:
            reliability = pm.Uniform("reliability", 0, 1, shape=len(labels))
            z = pt.stack([z[::2], reliability * z[::2] + pt.sqrt(1 - reliability**2) * z[1::2]], 1).reshape(z.shape)
        pm.Potential("choices", likelihood(mean + spread * z)[0])
    settings = {"draws": 12000, "tune": 800, "chains": 2, "cores": 1, "adaptation": "low_rank", "progress_bar": False}
    idata = nutpie.sample(nutpie.compile_pymc_model(model), seed=1, **settings)
    terms = ["mean", "spread", *["reliability"] * is_retest]
    ess, r_hat, posterior = az.ess(idata, var_names=terms), az.rhat(idata, var_names=terms), idata.posterior
    found = {
        "ess": min(float(ess[term].min()) for term in terms),
        "r_hat": max(float(r_hat[term].max()) for term in terms),
        "divergences": int(idata.sample_stats.diverging.sum()),
        "gradients": int(idata.sample_stats.n_steps.sum()),
    }
    model_name = task.model.__name__
    for term in terms:
        for label, draws in zip(labels, posterior[term].to_numpy().reshape(-1, len(labels)).T, strict=True):
            found[f"{model_name}/{term}/{label}"] = [draws.mean(), draws.std()]
    return found


def nested(count=8192, bells=8):
    """Importance sampling of the quadrature. The posterior has a second mode and long tails, which one bell misses.

    So the proposal is a mixture, fitted to draws of ``bm.population``. A proposal sets the noise, and not the answer.
    The rarer model's log spreads are skewed, so those are drawn as square roots.
    """
    import quadrature
    import reversal

    import bayesmodels as bm

    trials, names = pd.read_csv(SHARED / "data/reversal_learning.csv"), ("rescorla_wagner", "sticky")
    tables = [quadrature.Tables(name, trials) for name in names]
    log_joint, labels, _, frequencies = quadrature.population(tables)
    models, rng = {name: reversal.MODELS[name] for name in names}, np.random.default_rng(0)
    rough = bm.population(models, trials, cores=1, draws=2000, tolerance=0.3, random_seed=0).idata.posterior
    columns = [rough[f"{model} {term}"].sel({f"{model} parameter": name}) for model, term, name in labels]
    columns.append(rough["frequency"][..., 0] / rough["frequency"][..., 1])
    is_root = np.array([*[term == "spread" for _, term, _ in labels], True])
    draws = np.column_stack([np.ravel(each) for each in columns])
    draws[:, is_root] **= 0.5

    def log_density(y):
        """The last coordinate is the root of the rarer model's odds."""
        x = np.where(is_root, 2 * np.log(np.abs(y)), y) * np.append(np.ones(len(labels)), -1)
        total = np.concatenate([log_joint(part) for part in np.array_split(x, len(x) // 256)])
        total += np.log(2 / np.abs(y[:, is_root])).sum(1)
        return x, np.where((y[:, is_root] > 0).all(1), total, -np.inf)

    places = cluster.vq.kmeans2(stats.zscore(draws) * (1 + 2 * is_root), bells, minit="++", rng=rng)[1]
    groups = [draws, *[own for k in range(bells) if len(own := draws[places == k]) > 3 * len(is_root)]]
    proposals = [stats.multivariate_t(each.mean(0), np.cov(each.T), 12, seed=rng) for each in groups]
    y = np.vstack([q.rvs(count // len(proposals)) for q in proposals])
    x, heights = log_density(y)
    log_w = heights - special.logsumexp([q.logpdf(y) for q in proposals], 0, 1 / len(proposals))
    w = special.softmax(log_w)
    found = {"log_z": special.logsumexp(log_w, b=1 / len(w)), "mcse": np.sqrt(w @ w - 1 / len(w)), "ess": 1 / (w @ w)}
    columns = {"/".join(label): np.exp(c) if label[1] == "spread" else c for label, c in zip(labels, x.T, strict=False)}
    columns |= {f"{table.name}/frequency": c for table, c in zip(tables, frequencies(x).T, strict=True)}
    return found | {key: [w @ c, float(np.cov(c, aweights=w)) ** 0.5] for key, c in columns.items()}


if __name__ == "__main__":
    use_shared("study", "population")
    for name in sys.argv[1:] or ["two_step", "gonogo", "retest", "nested"]:
        found = {key: np.round(x, 4).tolist() for key, x in (nested() if name == "nested" else by_nuts(name)).items()}
        print(name, found, flush=True)
        stored = (json.loads(FILE.read_text()) if FILE.exists() else {}) | {name: found}
        FILE.write_text("{\n" + ",\n".join(f'"{key}": {json.dumps(x)}' for key, x in stored.items()) + "\n}\n")
