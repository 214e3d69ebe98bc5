"""``bayesmodels demo``: one posterior by several routes, then a simulated group and its population."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt

import bayesmodels as bm

MEASUREMENTS = [4.1, 5.3, 3.8, 6.0, 4.9, 5.5]
SUBJECTS, TRIALS, STICKY_SHARE = 40, 160, 0.75


def run(out: Path) -> None:
    """Print both results, and save their figures in ``out``."""
    plt.switch_backend("agg")
    out.mkdir(parents=True, exist_ok=True)

    print(f"1. The mean and precision of {len(MEASUREMENTS)} measurements: analytic, MCMC and variational\n")
    model = bm.models.normal_gamma(MEASUREMENTS, prior_mean=5, kappa=0.1)
    posteriors = bm.compare_posteriors(model, ["exact", "nuts", "laplace", "mean_field"], random_seed=1)
    print(posteriors)
    posteriors.plot().savefig(out / "posteriors.png", dpi=150)

    print(f"\n2. The population of {SUBJECTS} learners, of whom {STICKY_SHARE:.0%} are sticky\n")
    trials = bm.models.simulate_bandit(SUBJECTS, TRIALS, sticky_share=STICKY_SHARE, random_seed=1)
    rivals: dict[str, Callable] = {
        "learner": bm.models.rescorla_wagner,
        "sticky learner": partial(bm.models.rescorla_wagner, sticky=True),
        "win-stay, lose-shift": bm.models.win_stay_lose_shift,
    }
    people = bm.population(rivals, trials, by="subject", cores=1, random_seed=1)  # a worker would only delay it
    print(people)
    people.plot().savefig(out / "group.png", dpi=150)
    print(f"\nThe figures are {out / 'posteriors.png'} and {out / 'group.png'}.")
