"""Likelihoods beside hand-written Numba, and warm NUTS beside nutpie.

    python -m benchmarks.loops [likelihoods|prices|nuts [NAME ...]]

It needs ``../shared``, which holds the models, their data and the Numba loops.
"""

import os
import sys

from benchmarks.common import SHARED, timed, use_shared

BATCHES = (256, 2048, 16384)
REPEATS = 7
SEEDS = range(1, 6)
SAMPLED = (
    *("sleep_effect", "turtles_null", "ar5", "lung_potential", "mite_dirichlet_multinomial", "gauss_mix_ordered"),
    *("wells", "articles_hurdle", "arma11", "sleepstudy_lkj", "radon_dims"),
)


def least(*calls):
    """The least CPU seconds of each call. They take turns, so that a busy machine slows them alike."""
    rounds = [[timed(*call)[1] for call in calls] for _ in range(REPEATS + 1)]
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def near_start(density, count):
    import numpy as np

    from bayesmodels.samplers.starts import near_initial_point

    return near_initial_point(density, 16, np.random.default_rng(1))[np.arange(count) % 16]


def likelihoods():
    import joint
    import numpy as np
    import pandas as pd
    import tasks

    from bayesmodels.samplers.density import Density

    print("Microseconds a point: ours, by hand, their ratio, and ours with the gradient")
    for name, task in tasks.TASKS.items():
        _, rows = next(iter(task.trials().groupby("subject")))
        density = Density(task.model(rows))
        for count in BATCHES:
            x = np.random.default_rng(1).normal(task.prior_mean, np.divide(task.prior_sd, 4), (count, density.size))
            seconds = least((density.terms, x), (task.log_likelihood, x, rows), (density.gradient, x))
            ours, theirs, slope = np.multiply(seconds, 1e6 / count)
            print(f"{name:10}{count:7}{ours:8.1f}{theirs:8.1f}{ours / theirs:8.2f}{slope:8.1f}", flush=True)
    density = Density(joint.sticky_population(pd.read_csv(SHARED / "data/reversal_learning.csv")))
    for count in (4, 32, 256):
        x = near_start(density, count)
        ours, slope = np.multiply(least((density.terms, x), (density.gradient, x)), 1e6 / count)
        print(f"{'joint':10}{count:7}{ours:8.0f}{slope:24.0f}", flush=True)


def prices():
    import hard
    import numpy as np
    import real
    import tasks

    from bayesmodels.samplers.density import Density
    from bayesmodels.samplers.integration.budget import SECONDS_PER_OPERATION

    models = {name: build()[0] for name, build in (real.PROBLEMS | hard.PROBLEMS).items()}
    models |= {name: task.model(next(iter(task.trials().groupby("subject")))[1]) for name, task in tasks.TASKS.items()}
    ratios = {}
    for name, model in models.items():
        density = Density(model)
        if density.runs_users_python:  # which no count can price
            continue
        cost = density.cost(near_start(density, 1)[0])
        count = int(np.clip(2e7 / cost.work, 128, 8192))  # some milliseconds
        (seconds,) = least((density.terms, near_start(density, count)))
        ratios[name] = seconds / ((count * cost.work + cost.overhead) * SECONDS_PER_OPERATION)
        print(f"{name:28}{1e6 * seconds / count:8.2f} microseconds a point, {ratios[name]:.2f} of the count's")
    print(f"{len(ratios)} models. Least, median and most: {np.quantile([*ratios.values()], [0, 0.5, 1]).round(2)}")


def nuts():
    import arviz as az
    import numpy as np
    import nutpie
    import real

    import bayesmodels as bm
    from bayesmodels.samplers.density import Density

    def checked(idata, model):
        """The least bulk ESS, by way of the checks that ``bm.fit`` makes on every run."""
        free = idata.posterior.to_dataset()[[rv.name for rv in model.free_RVs]]
        az.rhat(free), az.ess(free, method="tail")
        return min(float(ess.min()) for ess in az.ess(free).data_vars.values())

    print("Least bulk ESS a CPU second: ours, nutpie's, their ratio, that if nutpie's draws are checked too,")
    print("and the ratio, with and without those checks, when ours is given nutpie's settings")
    for name in [name for name in SAMPLED if name in sys.argv] or SAMPLED:
        model = real.PROBLEMS[name]()[0]
        compiled = nutpie.compile_pymc_model(model)
        totals = np.zeros((3, 4))
        for seed in (0, 0, *SEEDS):  # the first two runs compile, and compare our density with PyMC's
            fit, ours = timed(bm.fit, model, "nuts", cores=1, random_seed=seed)
            peer, theirs = timed(nutpie.sample, compiled, chains=4, cores=1, seed=seed, progress_bar=False)
            alike, same = timed(bm.fit, model, "nuts", cores=1, random_seed=seed, tune=400, target_accept=0.8)
            for total, idata, seconds in zip(totals, (fit.idata, peer, alike.idata), (ours, theirs, same), strict=True):
                if seed in SEEDS:
                    total += [*timed(checked, idata, model), seconds, int(idata.sample_stats.diverging.sum())]
        ess, checking, seconds, divergences = totals.T
        (ours, theirs, same), with_checks = ess / seconds, ess[1] / (seconds[1] + checking[1])
        print(
            f"{name:28}{ours:8.0f}{theirs:8.0f}{ours / theirs:7.2f}{ours / with_checks:7.2f}",
            f"{same / with_checks:7.2f}{same / theirs:7.2f}",
            f" {Density(model).size} parameters, {divergences[0]:.0f} and {divergences[1]:.0f} divergences",
            flush=True,
        )


if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    use_shared("study", "evidence", "population")
    for part in (likelihoods, prices, nuts):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
