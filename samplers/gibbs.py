"""The Gibbs sampler (Geman and Geman, 1984): draw each variable in turn, given all the others.

Every draw is accepted and there is nothing to tune, but each move is along one variable alone, so
the chain crawls when variables are strongly correlated. The conditionals come from ``conjugacy.py``.
"""

import numpy as np

from bayesmodels.samplers.chains import diagnose
from bayesmodels.samplers.conjugacy import categorical_given, confirm, conjugate_blocks
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.errors import ModelError
from bayesmodels.samplers.factor_graph import MOST_NUMBERS, FactorGraph
from bayesmodels.samplers.results import Solution

WATCHED_LABELS = 200


def gibbs(
    density: Density, rng: np.random.Generator, *, draws: int = 1000, tune: int = 200, chains: int = 4
) -> Solution:
    """Take ``draws`` sweeps of each chain, after discarding ``tune``."""
    if chains * draws * density.size > 4 * MOST_NUMBERS:
        raise ModelError(
            f"The draws of {density.size} elements would not fit in memory. Take fewer, or use 'coordinate_ascent'."
        )
    blocks = conjugate_blocks(density, "gibbs", rng)
    colours = FactorGraph(density, "gibbs").colours if density.discrete else []
    points, kept = density.near_initial_point(chains, rng), np.empty((chains, draws, density.size))
    for sweep in range(-tune, draws):
        for colour in colours:
            points[:, colour.columns] = categorical_given(density, colour, points).draw(chains, rng)
        for block in blocks:
            points[:, block.columns] = block.given(density, points).draw(chains, rng)
        if sweep >= 0:
            kept[:, sweep] = points
    confirm(density, blocks, points, "gibbs", rng)
    watched = np.flatnonzero(density.is_continuous) if blocks else np.arange(density.size)[:WATCHED_LABELS]
    diagnostics, doubts = diagnose(kept[..., watched], tuple(density.labels[i] for i in watched))
    return Solution(points=kept, diagnostics=diagnostics, warnings=doubts)
