"""From a user's seed to a stream of random numbers."""

import numpy as np

from bayesmodels.samplers.base.options import Whole

type Seed = Whole | np.random.Generator | None


def generator(seed: Seed) -> np.random.Generator:
    """A stream of our own. Data simulated with the same seed would otherwise reappear among the prior draws."""
    if seed is None or isinstance(seed, np.random.Generator):
        return np.random.default_rng(seed)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=tuple(b"bayes")))
