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
THOROUGH = 16  # times as many from the prior
DATA_POWER = 100  # of the likelihood, under which the prior hardly counts
NOTABLE_NATS = 8  # below the heaviest mode, which allows for the sketches' error in a mass


def missed_modes(
    target: Integrand,
    known: Array,
    log_q: Callable[[Array], Array],
    log_z: float,
    is_peaked: bool,
    rng: np.random.Generator,
) -> list[Mound]:
    """Those that a distribution with this log density lacks, which has the ``known`` draws and found ``log_z``.

    If the subjects have several peaks (``is_peaked``) other modes are to be expected, and many more climbs are made.
    """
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
    summits = climb(
        np.vstack(
            [known[:: -(-len(known) // FROM_KNOWN)], scattered[: FROM_PRIOR * (THOROUGH if is_peaked else 1)], by_data]
        ),
        1,
    )
    mounds = search.missed_peaks(target.heights, summits, log_q(summits.points), log_z)
    heaviest = max([log_z, *[each.log_mass for each in mounds]])
    return [each for each in mounds if each.log_mass > heaviest - NOTABLE_NATS]


def with_other_modes(
    target: Integrand, points: Array, others: Array, is_peaked: bool, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Rough draws of the posterior, and ``others`` that cover every mode if it has several, with any that are new."""

    def is_among(mound: Mound, draws: Array) -> bool:
        return bool((mound.distance(draws) < search.FAR * target.size).any())

    bell = Bell.fit(points, np.full(len(points), 1 / len(points)))
    log_z = float(np.median(target.heights(points) - bell.log_density(points)))
    mounds = missed_modes(
        target, np.vstack([points, others]), lambda x: np.full(len(x), -np.inf), log_z, is_peaked, rng
    )
    for mound in mounds:
        draws = mound.centre + rng.standard_normal(points.shape) @ mound.cholesky.T
        draws = np.where(np.isfinite(target.heights(draws))[:, None], draws, mound.centre)
        if mound.log_mass > log_z + NOTABLE_NATS and not is_among(mound, points):
            points, log_z = draws, mound.log_mass
        is_apart = not is_among(mound, points) or any(not is_among(mound, each.centre[None]) for each in mounds)
        if is_apart and not is_among(mound, others):
            others = np.vstack([others, draws[::2]])
    return points, others
