"""``bm.population`` against exact answers and NUTS, beside nutpie, and on simulated studies.

    python -m benchmarks.population answers|tasks|speed|growth|calibration|nested [RUNS]

It needs ``../shared``. Each command starts from an empty cache and uses one core. ``population_truths.py`` has the
answers that ``../shared`` lacks.
"""

import json
import os
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.common import SHARED, timed, use_shared

PEER_ESS = 400
TRIES, SCALE = 12, 1.5  # of a simulated subject in the calibration, and the SD of their prior log odds


def fit(*arguments, **options):
    import bayesmodels as bm

    return timed(bm.population, *arguments, cores=1, progressbar=False, **options)


def choices():
    import pandas as pd

    return pd.read_csv(SHARED / "data/reversal_learning.csv")


def published():
    return json.loads((SHARED / "population/reversal_population.json").read_text())


def own_truths():
    return json.loads(Path(__file__).with_name("population_truths.json").read_text())


def against(truth, people):
    """The worst error of a mean, in posterior SDs, and of an SD; and the evidence's."""
    import numpy as np

    errors = {}
    for key in [key for key in truth if "/" in key]:
        model, term, *parameter = key.split("/")
        if term == "frequency":
            draws = people.idata.posterior["frequency"].sel(model=model)
            mean, sd = people.selection.table.loc[model, "frequency"], float(draws.std())
        else:
            mean, sd = people.table.loc[(model, term.replace("effect", "inattentive"), *parameter), ["mean", "sd"]]
        errors[key] = (mean - truth[key][0]) / truth[key][1], sd / truth[key][1] - 1
    (of_means, of_sds), evidence = np.abs(list(errors.values())).max(0), people.evidence
    text = f"means within {of_means:.3f} SD, SDs within {of_sds:.1%}, log_z {evidence.log_z:.2f} ± {evidence.mcse:.3f}"
    if "log_z" in truth:
        text += f", off by {evidence.log_z - truth['log_z']:+.3f}"
    return text + "".join(f"\n  doubted: {doubt}" for doubt in people.warnings)


def answers(runs=1):
    import reversal

    for name, truth in published().items():
        names, _, covariate = name.partition(" by ")
        models = {each: reversal.MODELS[each] for each in names.split(" or ")}
        for seed in range(1, runs + 1):
            people, seconds = fit(models, choices(), covariates=covariate or None, random_seed=seed)
            print(f"{name}, {seconds:.1f} s: {against(truth, people)}", flush=True)
            if name == "rescorla_wagner or sticky":
                print(f"  against the longer quadrature: {against(own_truths()['nested'], people)}")


def tasks(runs=1):
    import tasks as source

    cases = {
        "two_step": (source.two_step, source.two_step_trials(), None),
        "gonogo": (source.gonogo, source.TASKS["gonogo"].trials(), None),
        "retest": (source.gonogo, source.gonogo_trials(), "session"),
    }
    for name, (model, trials, sessions) in cases.items():
        for seed in range(1, runs + 1):
            people, seconds = fit(model, trials, sessions=sessions, random_seed=seed)
            print(f"{name}, {seconds:.1f} s: {against(own_truths()[name], people)}", flush=True)


def peak_memory():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB"


def speed(peer=1):
    """Both times begin once PyMC is imported. Ours includes the rest of our imports, and nutpie's its compilation."""
    import joint
    import reversal

    trials, imported = choices(), time.process_time()
    people = fit(reversal.sticky, trials, random_seed=1)[0]
    ours = time.process_time() - imported
    print(f"bayesmodels: {ours:.1f} CPU s after {imported:.1f} s for importing PyMC, {peak_memory()}")
    print(f"  {against(published()['sticky'], people)}")
    print(f"  least ESS {((people.table['sd'] / people.table['mcse']) ** 2).min():.0f}", flush=True)
    if not peer:
        return
    import arviz as az
    import nutpie

    compiled, compiling = timed(nutpie.compile_pymc_model, joint.sticky_population(trials))
    # Two chains, which warm up for half as long as the usual four.
    run = partial(nutpie.sample, compiled, chains=2, cores=1, seed=1, progress_bar=False)
    idata, sampling = timed(run)
    ess = min(float(x.min()) for x in az.ess(idata, var_names=["mean", "spread"]).data_vars.values())
    warming, drawing = (int(idata[group]["n_steps"].sum()) for group in ("warmup_sample_stats", "sample_stats"))
    theirs = compiling + sampling * (warming + drawing * PEER_ESS / ess) / (warming + drawing)
    print(f"nutpie: {compiling:.0f} s to compile and {sampling:.0f} s for an ESS of {ess:.0f}, with no evidence")
    print(f"  {theirs:.0f} s for an ESS of {PEER_ESS}, which is {theirs / ours:.1f} times ours")


def growth():
    import pandas as pd
    import reversal

    trials = choices()
    fit(reversal.sticky, trials[trials["subject"] < 20], random_seed=0)
    for copies in (1, 10):
        many = pd.concat(trials.assign(subject=trials["subject"] + 1000 * k) for k in range(copies))
        people, seconds = fit(reversal.sticky, many, random_seed=1)
        print(f"{many['subject'].nunique()} subjects: {seconds:.1f} CPU s, {peak_memory()}, {people.evidence}")


def skilled(rows):
    import pymc as pm

    with pm.Model() as model:
        pm.Binomial("hits", TRIES, logit_p=pm.Normal("skill", 0, SCALE), observed=rows["hits"].to_numpy())
    return model


def guessing(rows):
    import pymc as pm

    with pm.Model() as model:
        pm.Binomial("hits", TRIES, 0.25, observed=rows["hits"].to_numpy())
    return model


def from_the_prior(rng, subjects=24):
    """A study of two models and a covariate, and the values that it came from."""
    import numpy as np
    import pandas as pd
    from scipy import special, stats

    (mean, spread, age), frequency = rng.normal(0, [SCALE, SCALE, SCALE / 2]), rng.random()
    ages = stats.zscore(rng.normal(size=subjects))
    chances = special.expit(rng.normal(mean + age * ages, abs(spread)))
    hits = rng.binomial(TRIES, np.where(rng.random(subjects) < frequency, chances, 0.25))
    trials = pd.DataFrame({"subject": range(subjects), "hits": hits, "age": ages})
    people = fit([skilled, guessing], trials, covariates="age", draws=1000, random_seed=rng)[0]
    truths = {"skilled mean": mean, "skilled spread": abs(spread), "skilled age": age, "frequency": frequency}
    return people, truths


def from_a_corner(mean, spread, rng, subjects=24):
    """A study of a population that the prior seldom gives.

    Ranks are uniform for any draw of the true posterior, which a value from the prior is. Here a grid gives one.
    """
    import numpy as np
    import pandas as pd
    from scipy import special, stats

    hits = rng.binomial(TRIES, special.expit(rng.normal(mean, spread, subjects)))
    step, nodes = 0.04, stats.norm.ppf((np.arange(200) + 0.5) / 200)
    means, spreads = (x.ravel() for x in np.meshgrid(np.arange(-4, 10, step), np.arange(step / 2, 6, step)))
    chances = special.expit(means[:, None] + spreads[:, None] * nodes)
    log_posterior = stats.norm.logpdf([means, spreads], 0, SCALE).sum(0)
    for value, count in zip(*np.unique(hits, return_counts=True), strict=True):
        log_posterior += count * np.log((chances**value * (1 - chances) ** (TRIES - value)).mean(1))
    cell, within = rng.choice(len(means), p=special.softmax(log_posterior)), step * (rng.random(2) - 0.5)
    people = fit(skilled, pd.DataFrame({"subject": range(subjects), "hits": hits}), draws=1000, random_seed=rng)[0]
    return people, {"mean": means[cell] + within[0], "spread": spreads[cell] + within[1]}


def calibration(runs=100):
    """Simulation-based calibration: the true value's rank among the draws is uniform."""
    import numpy as np
    import pandas as pd
    from scipy import stats

    designs = {
        "from the prior": from_the_prior,
        "no spread": partial(from_a_corner, 0.5, 0.0),
        "three prior SDs away": partial(from_a_corner, 3 * SCALE, 0.7),
    }
    for name, design in designs.items():
        ranks, doubted = [], 0
        for rng in np.random.default_rng(2027).spawn(runs):
            people, truths = design(rng)
            ranks.append(
                {key: (people.idata.posterior[key].to_numpy()[..., 0] < x).mean() for key, x in truths.items()}
            )
            doubted += bool(people.warnings)
        print(f"{name}: {runs} studies, {doubted} doubted")
        for key, own in pd.DataFrame(ranks).items():
            p, covered = stats.kstest(own, "uniform").pvalue, (np.abs(own - 0.5) < 0.45).mean()
            print(f"  {key}: Kolmogorov-Smirnov p {p:.2f}, 90% intervals cover {covered:.0%}", flush=True)


def nested(runs=30, share=0.75):
    import numpy as np
    import pandas as pd

    import bayesmodels as bm

    models = {"plain": bm.models.rescorla_wagner, "sticky": partial(bm.models.rescorla_wagner, sticky=True)}
    rows = []
    for seed in range(100, 100 + runs):
        sticky = np.random.default_rng(seed).binomial(40, share)
        trials = bm.models.simulate_bandit(40, 160, sticky_share=sticky / 40, random_seed=seed)
        study = bm.study(models, trials, cores=1, progressbar=False, random_seed=seed)
        people = fit(study, random_seed=seed)[0]
        for name, group in {"population": people.selection, "group_bms": bm.group_bms(study, "exact")}.items():
            mean, lower, upper = group.table.loc["sticky", ["frequency", "lower", "upper"]]
            rows.append((name, lower < share < upper, mean, upper - lower, bool(group.warnings)))
    table = pd.DataFrame(rows, columns=["method", "covered", "frequency", "width", "doubted"])
    print(f"Means over {runs} studies of 40 subjects and 160 trials\n{table.groupby('method').mean().round(3)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(PYTENSOR_FLAGS=f"base_compiledir={cache}", NUMBA_CACHE_DIR=cache, OPENBLAS_NUM_THREADS="1")
        use_shared("study", "population")
        commands = {each.__name__: each for each in (answers, tasks, speed, growth, calibration, nested)}
        commands[sys.argv[1]](*map(int, sys.argv[2:]))
