"""Importance sampling cannot see what its proposal misses. So search, before its estimate is made precise."""

from dataclasses import replace

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.integration import search
from bayesmodels.samplers.integration.importance.pool import Estimate
from bayesmodels.samplers.integration.importance.sampler import BRUTE_FORCE, POOR, CannotVouch, Sampler
from bayesmodels.samplers.integration.integrand import SLOW_TO_BRIDGE, Integrand
from bayesmodels.samplers.integration.search import MAX_CLIMBS, MIN_CLIMBS
from bayesmodels.samplers.numerics.ascent import Mound, robust_spread
from bayesmodels.samplers.weights import effective_size

ROUGH = 0.05  # nats of error at which the search begins
OF_DRAWS = 0.2  # what the search may take, as a share of the draws that the tolerance calls for
OF_BUDGET = 0.08
SURVEY = 4096  # draws for each parameter, at first
SURPRISE = 1.5  # the factor by which a survey raises the error, if it finds something
SEVERAL_PEAKS = "the posterior has several separate peaks"
MAX_SEARCHES = 3
WELL_SWEPT = 50  # effective points of the sweep on the peak's slopes. A far lighter peak would then have had some
BARELY_SWEPT = 3
MIN_PATHS, MAX_PATHS = 8, 256
VALLEY_NATS, VALLEY_SHARE = 2, 0.2  # a dip on the way to the peak: in nats, plus a share of the depth there


def searched(sampler: Sampler) -> Estimate:
    """A rough estimate, which has every peak that could be found.

    A cheap model with several is left to the bridge, which searches more widely.
    """
    aim = sampler.aim
    for _ in range(MAX_SEARCHES):
        found = sampler.refine(replace(aim, tolerance=max(aim.tolerance, ROUGH)), is_patient=False)
        peak = sampler.pool.x[sampler.pool.log_joint.argmax()]
        if not (missed := look_out(sampler, peak, sampler.draws(1000), found.log_z)):
            return found
        if not (aim.quick or sampler.target.is_costly):
            break
        sampler.add_peaks(missed)
    raise CannotVouch(SEVERAL_PEAKS)


def with_doubts(found: Estimate, sampler: Sampler) -> Estimate:
    if not sampler.is_unsearched:
        return found
    doubt = "The posterior may have several peaks, and the budget allowed no search for them. Raise it."
    # As for a bridge, a peak that was never found may be higher by the whole of this one's Occam factor.
    headroom = np.nanmax(np.fmax(sampler.pool.log_joint - sampler.pool.log_broad, -np.inf)) - found.log_z
    return replace(found, mcse=float(max(found.mcse, headroom)), doubts=(*found.doubts, doubt))


def look_out(sampler: Sampler, peak: Array, draws: Array, log_z: float) -> list[Mound]:
    """What a posterior lacks that has this highest point, these draws and this evidence."""
    target, aim = sampler.target, sampler.aim
    has_valleys = _has_valleys(sampler, peak) or (sampler.has_met_peaks and isinstance(target, Integrand))
    # In few dimensions, many draws are the surer search, and the only one where the density is too rough to climb.
    draws_first = isinstance(target, Integrand) and target.size <= BRUTE_FORCE and target.work > SLOW_TO_BRIDGE
    if has_valleys and draws_first and _survey(sampler, fewest=2):
        return []
    calls = sampler.free_calls
    if target.is_costly and not aim.quick:
        calls = min(OF_DRAWS / aim.tolerance**2, OF_BUDGET * sampler.calls_left, 5 * len(sampler.pool.x))
    climbs = int(np.clip(calls / sampler.calls_per_climb, MIN_CLIMBS * has_valleys, MAX_CLIMBS))
    affordable = int(sampler.calls_left / 5 / sampler.calls_per_climb)
    lacking = has_valleys * (MIN_CLIMBS - sampler.climbs)
    if affordable < lacking <= sampler.calls_left / 2 / sampler.calls_per_climb:
        affordable = max(lacking, 2)  # without them the result is doubted, however precise
    climbs = min(climbs, affordable)
    sampler.is_unsearched = has_valleys and sampler.climbs + climbs < MIN_CLIMBS
    starts = [sampler.sweep.starts(climbs)] if climbs > 1 else []
    if isinstance(target, Integrand) and target.states > 1:
        starts.append(search.in_each_branch(target, peak, robust_spread(sampler.sweep.x), sampler.rng))
    if not starts:
        return []
    if calls > search.FLOORS * sampler.calls_per_climb:
        starts.append(search.from_within(target.terms, draws, calls, sampler.rng))
    summits = sampler.climb(np.vstack(starts))
    has_several = search.has_several_peaks(target.heights, summits)  # so there may well be more
    if has_several and isinstance(target, Integrand) and not target.is_slow_to_bridge:
        raise CannotVouch(SEVERAL_PEAKS)
    if has_several and climbs < min(MAX_CLIMBS, affordable):
        summits = sampler.climb(np.vstack([summits.points, sampler.sweep.x[-min(MAX_CLIMBS, affordable) :]]))
    if has_valleys and search.is_rugged(summits):
        raise CannotVouch("the posterior is rugged, and may have narrow peaks elsewhere")
    missed = search.missed_peaks(target.heights, summits, sampler.stage.q.log_density(summits.points), log_z)
    if has_valleys and not missed and isinstance(target, Integrand) and not draws_first:
        _survey(sampler, fewest=1)
    return missed


def _survey(sampler: Sampler, fewest: int) -> bool:
    """A rough patch, as where a filter turns chaotic, can hold much mass and have no peak to climb to.

    So draw widely, and ever more, until that shows nothing that the proposal lacks. Return whether it lacked any.
    """
    aim, has_found = sampler.aim, False
    for done in range(MAX_SEARCHES):
        before = sampler.pool.estimate().mcse
        sampler.survey(min(SURVEY * sampler.target.size * 4**done, OF_BUDGET * sampler.calls_left))
        if sampler.pool.estimate().mcse > max(SURPRISE * before, aim.tolerance):
            has_found = True
            sampler.refine(replace(aim, tolerance=max(aim.tolerance, ROUGH / 2)), is_patient=False)
        elif done + 1 >= fewest:
            break
    return has_found or sampler.pool.estimate().efficiency < POOR


def _has_valleys(sampler: Sampler, peak: Array) -> bool:
    """Whether a second peak as wide as the one found could have slipped between the sweep's points.

    It could not if many of them fell on this one's slopes, or if the density rises towards it from everywhere.
    """
    sweep = sampler.sweep
    if (effective := effective_size(sweep.log_weights / 4)) > WELL_SWEPT and not sampler.stage.q.broad:  # one bell fits
        return False
    count = np.clip(min(OF_BUDGET * sampler.calls_left / 20, len(sweep.x) / 8), MIN_PATHS, MAX_PATHS)
    best = np.argsort(-sweep.log_joint)[: int(count)]
    if sampler.target.size <= BRUTE_FORCE and effective < BARELY_SWEPT:  # the best points then say little
        best = np.r_[best, : len(best)]
    # On a path from afar, what other coordinates gain can hide a dip in one. So some paths change that one alone.
    ends = [np.where(np.eye(len(peak), dtype=bool), end, peak) for end in (sweep.x.min(0), sweep.x.max(0))]
    starts = np.vstack([np.median(sweep.x, axis=0), sweep.x[best], *ends])
    steps = np.array([0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9])[:, None, None]
    paths = (starts + steps * (peak - starts)).reshape(-1, starts.shape[1])
    heights = sampler.target.terms(paths).log_joint.reshape(len(steps), -1)
    depths = np.nanmax(heights) - heights
    return bool((np.diff(depths, axis=0) > VALLEY_NATS + VALLEY_SHARE * depths[:-1]).any())
