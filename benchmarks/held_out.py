"""Ten real models on real data, written without sight of the estimator.

`PROBLEMS[name]()` returns the model, its log evidence and that value's standard error. The values come from
`held_out_truths.py`, which finds them with NumPy and SciPy alone. `OPTIONS` holds what the estimator must be told.
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.ops import wrap_py

from benchmarks.common import SHARED

PROBLEMS = {}
OPTIONS = {"sids_spatial_lag": {"potentials": "likelihood"}, "teeth_ordered": {"potentials": "prior"}}
TRUTHS = {
    "gonogo_crossed": (-1836.7029, 0.0010),
    "reversal_learners": (-1601.4092, 0.0020),
    "seeds_beta_binomial": (-65.7908, 0.0010),
    "nile_robust_level": (-181.1061, 0.0010),
    "sids_spatial_lag": (-127.1254, 0.0007),
    "reversal_psychometric": (-541.5318, 0.0022),
    "reversal_guessers": (-157.7054, 0.0002),
    "teeth_ordered": (-172.4157, 0.0006),
    "sp500_jumps": (-192.7085, 0.0022),
    "cavanagh_diffusion": (-407.2275, 0.0008),
}


def read(name):
    return pd.read_csv(SHARED / "data" / f"{name}.csv")


def problem(body):
    """Register a function that fills the current model."""

    def build():
        with pm.Model() as model:
            body()
        return model, *TRUTHS[body.__name__]

    PROBLEMS[body.__name__] = build
    return build


@problem
def gonogo_crossed():
    """Accuracy with random slopes, and subjects crossed with stimuli, in the Niv Lab's RobotFactory go/no-go data."""
    d = read("tasks/gonogo_retest").query("session == 1")
    d = d.assign(correct=d.choice == d.go_correct, congruent=(d.win == d.go_correct) - 0.5)
    d = d.groupby(["subject", "stimulus", "congruent"]).correct.agg(["sum", "count"]).reset_index()
    who, what = d.subject.values, d.stimulus.values
    b = pm.Normal("b", 0, 1.5, shape=2)
    sd = pm.HalfNormal("sd", 1, shape=3)
    intercept = b[0] + sd[0] * pm.Normal("z_subject", shape=30)
    slope = b[1] + sd[1] * pm.Normal("z_slope", shape=30)
    stimulus = sd[2] * pm.Normal("z_stimulus", shape=24)
    eta = intercept[who] + slope[who] * d.congruent.values + stimulus[what]
    pm.Binomial("y", n=d["count"].values, logit_p=eta, observed=d["sum"].values)


@problem
def reversal_learners():
    """Hierarchical Rescorla-Wagner learning by 30 subjects of Zorowitz et al. (2023), in one scan over trials."""
    d = read("reversal_learning").query("subject < 30")
    choice, reward = (d.pivot(index="trial", columns="subject", values=v).values for v in ["choice", "reward"])
    mean, sd = pm.Normal("mean", [0, 1], 1), pm.HalfNormal("sd", 1, shape=2)
    z = pm.Normal("z", shape=(2, 30))
    rate = pm.Deterministic("rate", pm.math.sigmoid(mean[0] + sd[0] * z[0]))
    beta = pm.Deterministic("beta", pm.math.exp(mean[1] + sd[1] * z[1]))

    def learn(chosen, paid, q, rate):
        return q + rate[:, None] * chosen * (paid[:, None] - q)

    start = pt.full((30, 3), 0.5, dtype="float64")
    trials = [pt.as_tensor(np.eye(3)[choice[:-1]]), pt.as_tensor(reward[:-1].astype(float))]
    later = pytensor.scan(learn, sequences=trials, outputs_info=[start], non_sequences=[rate], return_updates=False)
    q = pt.concatenate([start[None], later])
    pm.Categorical("y", logit_p=beta[:, None] * q, observed=choice)


@problem
def seeds_beta_binomial():
    """Crowder's (1978) germination on 21 plates, from posteriordb: a rate for each, and a Pareto concentration."""
    d = read("real/seeds")
    x = np.c_[np.ones(21), d.x1, d.x2, d.x1 * d.x2]
    mean = pm.math.invlogit(x @ pm.Normal("b", 0, 1.5, shape=4))
    kappa = pm.Pareto("kappa", alpha=1.5, m=2)
    rate = pm.Beta("rate", mean * kappa, (1 - mean) * kappa, shape=21)
    pm.Binomial("y", n=d.N.values, p=rate, observed=d.n.values)


@problem
def nile_robust_level():
    """A local level with Student t steps, which lets the Nile (R datasets) drop suddenly in 1899."""
    steps = pm.StudentT.dist(nu=3, mu=0, sigma=pm.LogNormal("step", np.log(0.3), 0.5))
    level = pm.RandomWalk("level", init_dist=pm.Normal.dist(10, 2), innovation_dist=steps, steps=99)
    pm.Normal("y", level, pm.HalfNormal("noise", 2), observed=read("real/nile").flow.values / 100)


@problem
def sids_spatial_lag():
    """A spatial lag regression of Freeman-Tukey death rates in North Carolina (spData), with its log determinant."""
    d, edges, w = read("real/sids"), read("real/sids_edges"), np.zeros((100, 100))
    w[edges.i, edges.j] = w[edges.j, edges.i] = 1
    w /= w.sum(1, keepdims=True)
    y = (np.sqrt(1000 * d.SID74 / d.BIR74) + np.sqrt(1000 * (d.SID74 + 1) / d.BIR74)).values
    rho, b = pm.Uniform("rho", -1, 1), pm.Normal("b", 0, 3, shape=2)
    mu = rho * (w @ y) + b[0] + b[1] * (d.NWBIR74 / d.BIR74).values
    pm.Normal("y", mu, pm.HalfCauchy("sigma", 1), observed=y)
    pm.Potential("log_determinant", pm.math.log(1 - rho * np.linalg.eigvals(w).real).sum())


@problem
def reversal_psychometric():
    """Recovery after a reversal as a probit curve with guesses and lapses: 25 subjects of Zorowitz et al. (2023)."""
    d = read("reversal_learning").query("100 <= subject < 125 and trial >= 15")
    d = d.assign(lag=d.trial % 15, hit=d.choice == d.best_arm)
    d = d.groupby(["subject", "lag"]).hit.agg(["sum", "count"]).reset_index()
    threshold = pm.Normal("threshold", pm.Normal("mean", 4, 3), pm.Gamma("sd", 2, 1), shape=25)
    seen = pm.math.invprobit((d.lag.values - threshold[d.subject.values - 100]) / pm.LogNormal("width", 1, 0.5))
    guess, lapse = pm.Beta("guess", 2, 8), pm.Beta("lapse", 1.5, 8)
    pm.Binomial("y", d["count"].values, guess + (1 - guess) * (1 - lapse) * seen, observed=d["sum"].values)


@problem
def reversal_guessers():
    """A latent class for each of 40 subjects of Zorowitz et al. (2023): guessing, or skilled to a personal degree."""
    d = read("reversal_learning").query("200 <= subject < 240")
    hits = (d.choice == d.best_arm).groupby(d.subject).sum().values
    skilled = pm.Bernoulli("skilled", pm.Beta("share", 2, 2), shape=40)
    skill = pm.Normal("skill", pm.Normal("mean", 0.5, 0.5), pm.HalfNormal("sd", 0.5), shape=40)
    pm.Binomial("y", 90, pm.math.switch(skilled, pm.math.invlogit(skill), 1 / 3), observed=hits)


@problem
def teeth_ordered():
    """Teeth (R datasets) grow with dose, and more on orange juice at each dose: an order that 5 in 720 draws obey."""
    d = read("real/toothgrowth")
    mu = pm.Normal("mu", 20, 10, shape=(2, 3), initval=np.array([[8.0, 16, 24], [12, 20, 28]]))
    obeyed = pt.all(mu[:, 1:] > mu[:, :-1]) & pt.all(mu[1] > mu[0])
    pm.Potential("order", pm.math.switch(obeyed, 0, -np.inf))
    juice, dose = (d.supp == "OJ").values.astype(int), pd.factorize(d.dose, sort=True)[0]
    pm.Normal("y", mu[juice, dose], pm.HalfNormal("sigma", 10), observed=d.len.values)


@problem
def sp500_jumps():
    """Merton's jump diffusion for 150 days of the S&P 500 (R MASS), with an unbounded number of jumps on each day."""
    jumps = pm.Poisson("jumps", pm.Gamma("intensity", 2, 4), shape=150)
    mu = pm.Normal("drift", 0, 0.5) + jumps * pm.Normal("jump_mean", 0, 1)
    variance = pm.LogNormal("sigma", -0.5, 0.5) ** 2 + jumps * pm.LogNormal("jump_sd", 0, 0.5) ** 2
    pm.Normal("y", mu, pm.math.sqrt(variance), observed=read("real/sp500").r.values[:150])


def wiener_density(time, upper, drift, boundary, bias):
    """The density of a first passage, by the two series of Navarro and Fuss (2009)."""
    drift, bias = np.where(upper, -drift, drift), np.where(upper, 1 - bias, bias)
    started = time > 1e-9
    time = np.where(started, time, 1)
    u = time / boundary**2
    images, k = bias + 2 * np.arange(-3, 4)[:, None], np.arange(1, 7)[:, None]
    short = (images * np.exp(-(images**2) / (2 * u))).sum(0) / np.sqrt(2 * np.pi * u**3)
    long = np.pi * (k * np.exp(-((k * np.pi) ** 2) * u / 2) * np.sin(k * np.pi * bias)).sum(0)
    tilt = np.exp(-drift * boundary * bias - drift**2 * time / 2)
    return started * np.where(u < 0.5, short, long) * tilt / boundary**2


@problem
def cavanagh_diffusion():
    """Drift diffusion with 5% outliers, in plain NumPy, for one patient of Cavanagh et al. (2011), from HSSM."""
    d = read("tasks/cavanagh_theta").query("participant_id == 1")
    rt, upper, pair = d.rt.values, d.response.values > 0, pd.factorize(d.stim, sort=True)[0]

    @wrap_py(itypes=[pt.dvector, pt.dscalar, pt.dscalar, pt.dscalar], otypes=[pt.dscalar])
    def log_likelihood(drift, boundary, bias, delay):
        density = wiener_density(rt - delay, upper, drift[pair], boundary, bias)
        # An outlier is either response, at any time up to 5 seconds.
        return np.asarray(np.log(0.95 * density + 0.05 / 10).sum())

    drift, boundary = pm.Normal("drift", 0, 2, shape=3), pm.Gamma("boundary", mu=1.5, sigma=0.75)
    pm.Potential("y", log_likelihood(drift, boundary, pm.Beta("bias", 5, 5), pm.Uniform("delay", 0, 1)))
