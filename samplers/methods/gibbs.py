"""The Gibbs sampler (Geman and Geman, 1984): draw each variable in turn, given all the others.

Every draw is accepted and there is nothing to tune, but each move is along one variable alone, so
the chain crawls when variables are strongly correlated. The conditionals come from ``conjugacy.py`` and,
for discrete variables, ``factor_graph.py``.
"""

from collections.abc import Callable

import numpy as np

from bayesmodels.samplers.base import Array, Count, ModelError, Whole
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.convergence import diagnose
from bayesmodels.samplers.recognition.conjugacy import Block, confirm, conjugate_blocks
from bayesmodels.samplers.recognition.factor_graph import MAX_NUMBERS, Colour, FactorGraph
from bayesmodels.samplers.results import Solution
from bayesmodels.samplers.starts import near_initial_point, scattered_points, where_positive

WATCHED_LABELS = 200


def gibbs(
    density: Density, rng: np.random.Generator, *, draws: Count = 1000, tune: Whole = 200, chains: Count = 4
) -> Solution:
    """Sample a conjugate model by drawing each variable from its full conditional.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        Sweeps kept from each chain. A sweep updates every variable once.
    tune
        Sweeps discarded first. Nothing is adapted.
    chains
        Independent chains, which R-hat compares.

    Returns
    -------
    Solution
        Draws, with R-hat and effective sample sizes.

    Raises
    ------
    ModelError
        If a variable is neither conjugate nor discrete and finite.

    References
    ----------
    Geman and Geman (1984). Stochastic relaxation, Gibbs distributions, and the Bayesian restoration of images. IEEE
    Transactions on Pattern Analysis and Machine Intelligence 6, 721-741.
    """
    if chains * draws * density.size > 4 * MAX_NUMBERS:
        raise ModelError(
            f"The draws of {density.size} elements would not fit in memory. Take fewer, or use 'coordinate_ascent'."
        )
    blocks = conjugate_blocks(density, "gibbs", rng)
    colours = FactorGraph(density, "gibbs").colours if density.discrete else []
    parts: list[Colour | Block] = [*colours, *blocks]

    def sweep(points: Array) -> Array:
        for part in parts:
            points[:, part.columns] = part.given(density, points).draw(len(points), rng)
        return points

    points = near_initial_point(density, chains, rng)
    kept = np.empty((chains, draws, density.size))
    for step in range(-tune, draws):
        kept[:, max(step, 0)] = sweep(points)
    confirm(density, blocks, points, "gibbs", rng)
    watched = np.flatnonzero(density.is_continuous) if blocks else np.arange(density.size)[:WATCHED_LABELS]
    diagnostics, doubts = diagnose(kept[..., watched], tuple(density.labels[i] for i in watched))
    doubts = _locked(density, colours, kept, sweep, rng) or doubts
    return Solution(points=kept, diagnostics=diagnostics, warnings=doubts)


def _locked(
    density: Density, colours: list[Colour], kept: Array, sweep: Callable[[Array], Array], rng: np.random.Generator
) -> tuple[str, ...]:
    """Probabilities of zero, as in a logical OR, can part the states into sets that no single change connects.

    If the others leave an element no choice, and it never moved, then start elsewhere and see if it comes back.
    """
    last = kept[:1, -1]
    is_held = np.zeros(density.size, bool)
    for colour in colours:
        is_held[colour.columns] = np.isfinite(colour.given(density, last).log_p[0]).sum(-1) == 1
    held = np.flatnonzero(is_held & (np.ptp(kept, axis=(0, 1)) == 0))
    if not held.size:
        return ()
    scouts = np.where(density.is_continuous, last, scattered_points(density, 256, rng))
    scouts = where_positive(density, scouts[(scouts != last)[:, held].any(1)])[:4]
    is_away = (scouts != last)[:, held]
    for _ in range(kept.shape[1]):
        if is_away.any():
            is_away &= (sweep(scouts) != last)[:, held]
    if not is_away.any():
        return ()
    return (
        f"The chains cannot change {density.labels[held[is_away.any(0)][0]]}, because the other variables determine "
        "it, so they miss part of the posterior. Make it a Deterministic, or use 'smc' or 'belief_propagation'.",
    )
