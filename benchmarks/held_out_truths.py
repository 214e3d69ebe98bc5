"""Find the log evidences of `held_out.py` with NumPy and SciPy alone, and print its table.

Latent variables are integrated first. The few parameters that remain are integrated by importance sampling, with
scrambled Sobol points from a Student t, in coordinates where their prior is standard normal. Where a grid or a sum is
cut short, the change under a finer and wider one is added to the standard error.

Name problems to run only those. With `--check`, compare each joint density with PyMC's instead.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import linalg, stats
from scipy.special import betaln, expit, gammaln, logsumexp, ndtr, softmax

from benchmarks.common import SHARED

RNG = np.random.default_rng(0)
CASES = {}


@dataclass
class Case:
    priors: dict  # A distribution, or a list of them, for each parameter that is sampled.
    integrated: Callable  # The log likelihood of those parameters.
    joint: Callable | None = None  # The log density of data and latent variables, given those parameters.
    refined: Callable | None = None  # `integrated` on a finer and wider grid.
    log_prior_mass: float = 0.0  # Of the region that a constraint allows.
    draws: int = 2048  # In each of eight replicates.
    widen: float = 1.0  # Multiplies the covariance of the proposal, for a skewed posterior.


def case(function):
    CASES[function.__name__] = function
    return function


def read(name):
    return pd.read_csv(SHARED / "data" / f"{name}.csv")


def normal(x, mean=0.0, sd=1.0):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd) - 0.5 * np.log(2 * np.pi)


def log_choose(n, k):
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def binomial(k, n, p):
    return log_choose(n, k) + k * np.log(p) + (n - k) * np.log1p(-p)


def normal_grid(limit, step):
    """Nodes and log weights of the trapezoid rule for a standard normal."""
    z = np.arange(-limit, limit + step / 2, step)
    return z, normal(z) + np.log(step)


def lognormal(mean, sd):
    return stats.lognorm(sd, scale=np.exp(mean))


@case
def gonogo_crossed():
    """Given the three SDs, importance sampling of the 86 coefficients from their Laplace approximation."""
    d = read("tasks/gonogo_retest").query("session == 1")
    keys = np.c_[d.subject, d.stimulus, d.win == d.go_correct]
    cells, index = np.unique(keys, axis=0, return_inverse=True)
    n, k = np.bincount(index), np.bincount(index, d.choice == d.go_correct)
    who, congruent = np.eye(30)[cells[:, 0]], cells[:, 2:] - 0.5
    x = np.c_[np.ones(len(n)), congruent, who, who * congruent, np.eye(24)[cells[:, 1]]]
    constant, start = log_choose(n, k).sum(), np.zeros(86)

    def scales(p):
        return np.repeat([1.5, *p["sd"]], [2, 30, 30, 24])

    def fit(u):
        eta = u @ x.T
        return constant + eta @ k - np.log1p(np.exp(eta)) @ n

    def newton(u, sd, steps):
        for _ in range(steps):
            rate = expit(x @ u)
            root = linalg.cholesky((x.T * (n * rate * (1 - rate))) @ x + np.diag(sd**-2.0))
            u = u + linalg.cho_solve((root, False), x.T @ (k - n * rate) - u / sd**2)
        return u, root

    start, _ = newton(start, np.full(86, 0.5), 10)

    def integrated(p):
        mode, root = newton(start, scales(p), 3)
        z = RNG.standard_normal((32, 86))
        z = np.r_[z, -z]
        u = mode + linalg.solve_triangular(root, z.T).T
        weights = fit(u) + (normal(u, 0, scales(p)) - normal(z)).sum(1) - np.log(np.diag(root)).sum()
        return logsumexp(weights) - np.log(len(z))

    def joint(p):
        z = np.r_[p["z_subject"], p["z_slope"], p["z_stimulus"]]
        return fit(np.r_[p["b"], z * scales(p)[2:]]) + normal(z).sum() + normal(p["b"], 0, 1.5).sum()

    return Case({"sd": [stats.halfnorm()] * 3}, integrated, joint, draws=512)


@case
def reversal_learners():
    """Each subject's learning rate and inverse temperature on a grid."""
    d = read("reversal_learning")
    subjects = [d[d.subject == s].sort_values("trial")[["choice", "reward"]].values for s in range(30)]

    def fit(trials, logit_rate, log_beta):
        q, rate, beta, total = np.full((3, len(logit_rate)), 0.5), expit(logit_rate), np.exp(log_beta), 0
        for choice, reward in trials:
            gaps = np.delete(q, choice, 0) - q[choice]
            total = total - np.log1p(np.exp(gaps[..., None] * beta).sum(0))
            q[choice] += rate * (reward - q[choice])
        return total

    def on_grid(a, b):
        table = np.array([fit(trials, a, b) for trials in subjects])
        peaks = table.max((1, 2))
        table = np.exp(np.maximum(table - peaks[:, None, None], -200)) * (a[1] - a[0]) * (b[1] - b[0])

        def integrated(p):
            wa, wb = (
                np.exp(np.maximum(normal(g, m, s), -200)) for g, m, s in zip([a, b], p["mean"], p["sd"], strict=True)
            )
            # A normal narrower than the grid's step must not gain mass by landing on a node.
            wa, wb = (w / max(1, w.sum() * (g[1] - g[0])) for w, g in [(wa, a), (wb, b)])
            return (np.log(table @ wb @ wa) + peaks).sum()

        return integrated

    def joint(p):
        a, b = p["mean"][:, None] + p["sd"][:, None] * p["z"]
        return sum(fit(t, a[[s]], b[[s]]).item() for s, t in enumerate(subjects)) + normal(p["z"]).sum()

    priors = {"mean": [stats.norm(0, 1), stats.norm(1, 1)], "sd": [stats.halfnorm()] * 2}
    coarse = on_grid(np.linspace(-9, 11, 161), np.linspace(-3, 5, 121))
    return Case(priors, coarse, joint, on_grid(np.linspace(-11, 14, 281), np.linspace(-4, 6, 221)))


@case
def seeds_beta_binomial():
    """The plates' rates in closed form."""
    k, n, x1, x2 = read("real/seeds").values.T

    def shapes(p):
        eta = p["b"] @ np.array([np.ones(21), x1, x2, x1 * x2])
        return p["kappa"] * expit(eta), p["kappa"] * expit(-eta)

    def integrated(p):
        a, b = shapes(p)
        return (log_choose(n, k) + betaln(a + k, b + n - k) - betaln(a, b)).sum()

    def joint(p):
        return (stats.beta.logpdf(p["rate"], *shapes(p)) + binomial(k, n, p["rate"])).sum()

    return Case({"b": [stats.norm(0, 1.5)] * 4, "kappa": stats.pareto(1.5, scale=2)}, integrated, joint, draws=4096)


@case
def nile_robust_level():
    """The levels by a filter on a grid."""
    y = read("real/nile").flow.values / 100

    def on_grid(x):
        def integrated(p):
            move = linalg.toeplitz(stats.t.pdf(x - x[0], 3, scale=p["step"])) * (x[1] - x[0])
            move /= max(1, move[len(x) // 2].sum())  # Steps narrower than the grid's must not gain mass.
            belief, total = np.exp(normal(x, 10, 2)) * (x[1] - x[0]), 0
            for seen in np.exp(normal(y[:, None], x, p["noise"])):
                belief = belief * seen
                total += np.log(belief.sum())
                belief = move @ (belief / belief.sum())
            return total

        return integrated

    def joint(p):
        x = p["level"]
        return normal(x[0], 10, 2) + stats.t.logpdf(np.diff(x), 3, 0, p["step"]).sum() + normal(y, x, p["noise"]).sum()

    priors = {"step": lognormal(np.log(0.3), 0.5), "noise": stats.halfnorm(scale=2)}
    return Case(priors, on_grid(np.linspace(3, 16, 401)), joint, on_grid(np.linspace(1, 18, 801)), draws=512)


@case
def sids_spatial_lag():
    """Nothing is latent. The determinant is found directly."""
    (deaths, births, nonwhite), edges = read("real/sids").values.T, read("real/sids_edges").values
    w = np.zeros((100, 100))
    w[*edges.T] = 1
    w = np.maximum(w, w.T)
    w /= w.sum(1)[:, None]
    y = np.sqrt(1000 / births) * (np.sqrt(deaths) + np.sqrt(deaths + 1))

    def integrated(p):
        a = np.eye(100) - p["rho"] * w
        return np.linalg.slogdet(a)[1] + normal(a @ y, p["b"][0] + p["b"][1] * nonwhite / births, p["sigma"]).sum()

    return Case({"rho": stats.uniform(-1, 2), "b": [stats.norm(0, 3)] * 2, "sigma": stats.halfcauchy()}, integrated)


def reversal_hits(first, count):
    """Whether the best arm was chosen, by subject, block and trial within the block."""
    d = read("reversal_learning").sort_values(["subject", "trial"])
    return (d.choice == d.best_arm).values.reshape(-1, 6, 15)[first : first + count]


@case
def reversal_psychometric():
    """Each subject's threshold on a grid."""
    k = reversal_hits(100, 25)[:, 1:].sum(1)
    constant = log_choose(5, k).sum()

    def curve(p, threshold):
        seen = ndtr((np.arange(15) - threshold[:, None]) / p["width"])
        return p["guess"] + (1 - p["guess"]) * (1 - p["lapse"]) * seen

    def on_grid(z, weights):
        def integrated(p):
            rate = curve(p, p["mean"] + p["sd"] * z).T
            return constant + logsumexp(k @ np.log(rate) + (5 - k) @ np.log1p(-rate) + weights, axis=1).sum()

        return integrated

    def joint(p):
        return binomial(k, 5, curve(p, p["threshold"])).sum() + normal(p["threshold"], p["mean"], p["sd"]).sum()

    priors = {"mean": stats.norm(4, 3), "sd": stats.gamma(2), "width": lognormal(1, 0.5)}
    priors |= {"guess": stats.beta(2, 8), "lapse": stats.beta(1.5, 8)}
    return Case(priors, on_grid(*normal_grid(7, 0.08)), joint, on_grid(*normal_grid(9, 0.03)))


@case
def reversal_guessers():
    """Each subject's class by a sum, and skill on a grid."""
    k = reversal_hits(200, 40).sum((1, 2))
    guessing = binomial(k, 90, 1 / 3)

    def on_grid(z, weights):
        def integrated(p):
            skilled = np.exp(binomial(k[:, None], 90, expit(p["mean"] + p["sd"] * z))) @ np.exp(weights)
            return np.log(p["share"] * skilled + (1 - p["share"]) * np.exp(guessing)).sum()

        return integrated

    def joint(p):
        skilled = np.log(p["share"]) + binomial(k, 90, expit(p["skill"]))
        either = np.where(p["skilled"], skilled, np.log1p(-p["share"]) + guessing)
        return (either + normal(p["skill"], p["mean"], p["sd"])).sum()

    priors = {"share": stats.beta(2, 2), "mean": stats.norm(0.5, 0.5), "sd": stats.halfnorm(scale=0.5)}
    return Case(priors, on_grid(*normal_grid(7, 0.1)), joint, on_grid(*normal_grid(9, 0.03)))


@case
def teeth_ordered():
    """Nothing is latent. Of the 720 equally likely orders of six means, five increase along both sides of the table."""
    d = read("real/toothgrowth")
    y = np.array([d.len[(d.supp == supp) & (d.dose == dose)] for supp in ["VC", "OJ"] for dose in [0.5, 1, 2]])

    def integrated(p):
        mu = p["mu"].reshape(2, 3)
        obeyed = (np.diff(mu, axis=0) > 0).all() and (np.diff(mu, axis=1) > 0).all()
        return normal(y, mu.reshape(6, 1), p["sigma"]).sum() if obeyed else -np.inf

    priors = {"mu": [stats.norm(20, 10)] * 6, "sigma": stats.halfnorm(scale=10)}
    return Case(priors, integrated, log_prior_mass=np.log(5 / 720), draws=16384)


@case
def sp500_jumps():
    """Each day's jumps by a sum."""
    y = read("real/sp500").r.values[:150]

    def days(p, jumps):
        count = jumps * np.log(p["intensity"]) - p["intensity"] - gammaln(jumps + 1)
        sd = np.sqrt(p["sigma"] ** 2 + jumps * p["jump_sd"] ** 2)
        return count + normal(y, p["drift"] + jumps * p["jump_mean"], sd)

    def up_to(most):
        return lambda p: np.log(np.exp(days(p, np.arange(most + 1)[:, None])).sum(0)).sum()

    priors = {"intensity": stats.gamma(2, scale=1 / 4), "drift": stats.norm(0, 0.5), "jump_mean": stats.norm()}
    priors |= {"sigma": lognormal(-0.5, 0.5), "jump_sd": lognormal(0, 0.5)}
    return Case(priors, up_to(20), lambda p: days(p, p["jumps"]).sum(), up_to(60), draws=65536, widen=2)


@case
def cavanagh_diffusion():
    """Nothing is latent. The first-passage density is found by the method of images alone."""
    d = read("tasks/cavanagh_theta").query("participant_id == 1")
    rt, sign, pair = d.rt.values, d.response.values, d.stim.map({"LL": 0, "WL": 1, "WW": 2}).values

    def with_images(count):
        def integrated(p):
            t, toward = np.maximum(rt - p["delay"], 1e-12), sign * p["drift"][pair]
            distance = p["boundary"] * np.where(sign > 0, 1 - p["bias"], p["bias"])
            images = distance + 2 * p["boundary"] * np.arange(-count, count + 1)[:, None]
            terms = images * np.exp(toward * distance - toward**2 * t / 2 - images**2 / (2 * t))
            return np.log(0.95 * np.maximum(terms.sum(0), 0) / np.sqrt(2 * np.pi * t**3) + 0.005).sum()

        return integrated

    priors = {"drift": [stats.norm(0, 2)] * 3, "boundary": stats.gamma(4, scale=0.375)}
    priors |= {"bias": stats.beta(5, 5), "delay": stats.uniform()}
    return Case(priors, with_images(10), refined=with_images(40))


def listed(prior):
    return prior if isinstance(prior, list) else [prior]


def parameters(priors, scores):
    """Turn rows of normal scores into dictionaries of parameters."""
    columns, values = iter(np.clip(scores.T, -8, 8)), {}
    for name, prior in priors.items():
        block = np.array([each.ppf(ndtr(next(columns))) for each in listed(prior)]).T
        values[name] = block if isinstance(prior, list) else block[:, 0]
    return [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=False)]


def weigh(problem, mean, cov, count):
    """Scores from a Student t with 5 degrees of freedom, and their log importance weights."""
    u = stats.qmc.Sobol(len(mean) + 1, seed=RNG).random(count) + 2.0**-31
    z = stats.norm.ppf(u[:, 1:]) / np.sqrt(stats.chi2.ppf(u[:, :1], 5) / 5)
    scores = mean + z @ linalg.cholesky(cov)
    weights = np.full(count, -np.inf)
    inside = np.abs(scores).max(1) < 8  # The prior's mass beyond is about 1e-15.
    weights[inside] = [problem.integrated(p) for p in parameters(problem.priors, scores[inside])]
    weights[np.isnan(weights)] = -np.inf  # A likelihood that underflows, far from the posterior.
    return scores, weights + normal(scores).sum(1) - stats.multivariate_t(mean, cov, df=5).logpdf(scores)


def solve(problem):
    """The log evidence, its standard error, the change under a finer grid and the effective share of the draws."""
    size = sum(len(listed(prior)) for prior in problem.priors.values())
    mean, cov, settled = np.zeros(size), np.eye(size), 0
    while settled < 2:
        # Walk from the prior to the posterior, flattening the weights while few draws carry them.
        scores, weights = weigh(problem, mean, cov, problem.draws // 2)
        power = 1.0
        while 1 / (softmax(power * weights) ** 2).sum() < 0.15 * np.isfinite(weights).sum():
            power *= 0.8
        share = softmax(power * weights)
        mean, cov, settled = share @ scores, np.cov(scores.T, aweights=share), settled + (power == 1)
    scores, weights = map(
        np.array, zip(*(weigh(problem, mean, problem.widen * cov, problem.draws) for _ in range(8)), strict=True)
    )
    value = logsumexp(weights) - np.log(weights.size)
    error = np.exp(weights - value).mean(1).std(ddof=1) / np.sqrt(8)
    share, bias = softmax(weights.ravel()), 0.0
    if problem.refined:
        posterior = parameters(problem.priors, RNG.choice(scores.reshape(-1, size), 200, p=share))
        bias = np.log(np.mean([np.exp(problem.refined(p) - problem.integrated(p)) for p in posterior]))
    return value - problem.log_prior_mass, error + abs(bias), bias, 1 / (share**2).sum() / share.size


def check(name, problem):
    """The largest difference from PyMC's log density at five points."""
    from benchmarks.held_out import PROBLEMS

    model = PROBLEMS[name]()[0]
    names = [v.name for v in model.free_RVs]
    outputs = [model.logp(jacobian=False), *model.replace_rvs_by_values(model.free_RVs)]
    evaluate = model.compile_fn(outputs, inputs=model.value_vars, mode="FAST_COMPILE")
    start, gaps = model.initial_point(), []
    for _ in range(5):
        point = {k: v + RNG.normal(0, 0.4, v.shape) for k, v in start.items()}
        point |= {v.name: RNG.integers(0, 2, start[v.name].shape) for v in model.discrete_value_vars}
        theirs, *values = evaluate(point)
        p = dict(zip(names, values, strict=True))
        prior = sum(
            f.logpdf(x) for k, fs in problem.priors.items() for f, x in zip(listed(fs), np.ravel(p[k]), strict=True)
        )
        gaps.append(abs(prior + (problem.joint or problem.integrated)(p) - theirs))
    return np.max(gaps)


def main(arguments):
    names = [a for a in arguments if a != "--check"] or CASES
    if "--check" in arguments:
        for name in names:
            print(f"{name}: {check(name, CASES[name]()):.1e}", flush=True)
        return
    print("TRUTHS = {")
    for name in names:
        with np.errstate(all="ignore"):
            value, error, bias, share = solve(CASES[name]())
        print(f'    "{name}": ({value:.4f}, {max(error, 1e-4):.4f}),  # grid {bias:.0e}, ESS {share:.0%}', flush=True)
    print("}")


if __name__ == "__main__":
    main(sys.argv[1:])
