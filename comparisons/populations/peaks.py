"""Narrow peaks in the subjects' likelihoods, which their first draws may have missed.

A search costs several times as much as a subject's draws. But a second peak belongs to a model more than to a subject,
so a few subjects are searched first, and the rest only if those give cause.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration import search
from bayesmodels.samplers.integration.effects.covering import LogLikelihood, Reference, drawn, proposal
from bayesmodels.samplers.integration.effects.plate import Draws
from bayesmodels.samplers.integration.importance.mixture import Mixture
from bayesmodels.samplers.numerics.ascent import Mound, Summits, ascend, by_differences
from bayesmodels.samplers.numerics.sobol import power_of_two
from bayesmodels.samplers.weights import log_mean_exp

FIRST, FURTHER = 2, 16  # subjects who are always searched, and those who are if a climb ends on a second summit
SWEEP, CLIMBS = 2048, 24  # draws, and climbs from the best of them
RUGGED = 4  # summits, from which there are surely more
NOTABLE_NATS = 2  # below the evidence. Lighter peaks are left to the draws, among whose noise they count
MAX_SEARCHES, MAX_SWEEP = 4, 2**18  # of a rugged likelihood
SLOPES, HITS = 10, 30  # the width of a peak's slopes in its own SDs, and the draws of a sweep that should land on them


class Searched(NamedTuple):
    """One subject's. The ``peaks`` are as ``cover`` takes them, and are kept only if it needs them."""

    peaks: Array
    summits: int
    was_missed: bool
    is_open: bool
    """Whether even the last search found something new, or the peaks are too narrow for any sweep."""


def in_rounds(subjects: Array, run: Callable[[list[int]], list[Searched]]) -> dict[int, Searched]:
    """Search as many of one model's subjects as the results call for."""
    found = dict[int, Searched]()
    for end in (FIRST, FIRST + FURTHER, len(subjects)):
        chosen = subjects[len(found) : end].tolist()
        found |= zip(chosen, run(chosen), strict=True)
        fewest = 2 if end == FIRST else RUGGED
        is_usual = np.mean([len(each.peaks) > 1 for each in found.values()]) > 1 / 2
        if not is_usual and not any(each.was_missed or each.summits >= fewest for each in found.values()):
            break
    return found


def searched(
    log_likelihood: LogLikelihood, rng: np.random.Generator, *, reference: Reference, draws: Draws
) -> Searched:
    def heights(x: Array) -> Array:
        return np.fmax(log_likelihood(x) + reference.log_density(x), -np.inf)

    size, log_weights = len(reference.mean), reference.log_weights(draws)
    log_z, known = float(log_mean_exp(log_weights)), draws.values[[log_weights.argmax()]]
    q, mounds = proposal(draws, reference, rng), list[Mound]()
    wanted = SWEEP
    for _ in range(MAX_SEARCHES):
        sweep = drawn(log_likelihood, Mixture.of(reference.bell), min(wanted, MAX_SWEEP), rng)
        best = np.argsort(-reference.log_weights(sweep))[:CLIMBS]
        starts = np.vstack([known, sweep.values[best], sweep.values[:CLIMBS:3]])
        summits = ascend(heights, by_differences(heights), starts, np.linalg.norm(reference.cholesky, axis=1))
        count, old = len(search.separate_places(summits, summits.has_arrived)), mounds
        mounds = search.missed_peaks(heights, summits, np.full(len(summits.points), -np.inf), log_z)
        log_z = max([log_z, *[each.log_mass for each in mounds]])
        notable = [each for each in mounds if each.log_mass > log_z - NOTABLE_NATS]
        is_open = any(all(x.distance(each.centre[None])[0] > search.FAR * size for x in old) for each in notable)
        needed = _sweep_for(summits, reference)
        if count < RUGGED or (not is_open and len(sweep.values) >= min(needed, MAX_SWEEP)):
            break
        known, wanted = np.vstack([known, *[each.centre for each in mounds]]), 2 * power_of_two(max(needed, wanted))
    excesses = [each.log_height - log_z - q.log_density(each.centre[None])[0] for each in notable]
    was_missed = max(excesses, default=0) > search.UNDERDRAWN
    is_open = count >= RUGGED and bool(is_open or needed > MAX_SWEEP)
    peaks = [np.vstack([each.centre, each.cholesky]) for each in mounds if was_missed or len(mounds) > 1]
    return Searched(np.reshape(peaks, (-1, size + 1, size)), count, bool(was_missed), is_open)


def _sweep_for(summits: Summits, reference: Reference) -> float:
    """The draws that would surely land on another peak, as narrow as the narrower of these."""
    whiten = np.linalg.inv(reference.cholesky)
    widths = np.sqrt(np.abs(np.linalg.eigvalsh(whiten @ summits.covariances @ whiten.T)))
    return float(HITS / np.quantile(np.clip(SLOPES * widths, 1e-9, 1).prod(1), 0.25))
