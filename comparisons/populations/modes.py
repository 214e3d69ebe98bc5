"""Other modes of a population's posterior.

Subjects far from the prior can be a narrow population out there, or a wide one near it. And a likelihood that cannot
tell a parameter's sign gives a mode for each. Climbs find both kinds.
"""

from collections.abc import Callable

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration import search
from bayesmodels.samplers.integration.importance.mixture import Bell
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.numerics.ascent import Mound, Summits, ascend, robust_spread

FROM_KNOWN, FROM_PRIOR, FROM_DATA = 6, 12, 4  # climbs
DATA_POWER = 100  # of the likelihood, under which the prior hardly counts
NOTABLE_NATS = 6  # below the heaviest mode


def missed_modes(
    target: Integrand, known: Array, log_q: Callable[[Array], Array], log_z: float, rng: np.random.Generator
) -> list[Mound]:
    """Those that a distribution with this log density lacks, which has the ``known`` draws and found ``log_z``."""
    if target.size > search.MAX_PARAMETERS:
        return []
    scattered = target.starts(256, rng)

    def climb(starts: Array, power: float) -> Summits:
        def heights(x: Array) -> Array:
            log_prior, log_likelihood = target.terms(x)
            return np.fmax(log_prior / power + log_likelihood, -np.inf)

        return ascend(
            heights, lambda x, *_: target.gradient(x, power).gradient / power, starts, robust_spread(scattered)
        )

    by_data = climb(scattered[-FROM_DATA:], DATA_POWER).points
    summits = climb(np.vstack([known[:: -(-len(known) // FROM_KNOWN)], scattered[:FROM_PRIOR], by_data]), 1)
    mounds = search.missed_peaks(target.heights, summits, log_q(summits.points), log_z)
    heaviest = max([log_z, *[each.log_mass for each in mounds]])
    return [each for each in mounds if each.log_mass > heaviest - NOTABLE_NATS]


def with_other_modes(target: Integrand, points: Array, others: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Rough draws of the main mode and of the ``others``, with any that are new. One far heavier becomes the main."""
    bell, known = Bell.fit(points, np.full(len(points), 1 / len(points))), np.vstack([points, others])
    log_z = float(np.median(target.heights(points) - bell.log_density(points)))
    for mound in missed_modes(target, known, bell.log_density, log_z, rng):
        draws = mound.centre + rng.standard_normal(points.shape) @ mound.cholesky.T
        draws = np.where(np.isfinite(target.heights(draws))[:, None], draws, mound.centre)
        if mound.log_mass > log_z + NOTABLE_NATS:
            points, log_z = draws, mound.log_mass
        elif mound.distance(known).min() > search.FAR * target.size:
            others = np.vstack([others, draws[::2]])
    return points, others
