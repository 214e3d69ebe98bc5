"""Look for peaks that an estimate has missed.

A sampler finds what has volume. A narrow peak has next to none, however much mass it holds, but a slope may lead
to it. So climb: from the prior, from the posterior, from deep inside it where draws never go, and within each branch
of the discrete variables. A summit where the proposal hardly draws is then measured by Laplace's approximation.
"""

from collections.abc import Callable

import numpy as np

from bayesmodels.samplers.base import Array, Terms
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.numerics.ascent import ARRIVED, Heights, Mound, Summits, ascend, mound_at

MAX_PARAMETERS = 150  # beyond which measuring one peak would cost as much as the evidence
MIN_CLIMBS, MAX_CLIMBS = 16, 128  # from scattered points, in one search
FLOORS, KEPT = 10, 0.1  # how often the likelihood's floor is raised, and the share of the draws that stay above it
UNDERDRAWN = 4  # nats by which the posterior exceeds the proposal at a summit that it has missed
NEGLIGIBLE_NATS = 9  # below the evidence: a ten-thousandth of it
ROUGHNESS = 2  # nats for each parameter by which a climb's own idea of a peak's mass may be off
SAME_HEIGHT, MANY_SUMMITS = 0.05, 0.25  # nats, and a share of the climbs
FAR = 9  # squared standard deviations, for each parameter
BETWEEN = np.array([0.1, 0.3, 0.5, 0.7, 0.9, 0.97])  # of the way from one summit to a lower one
MAX_MEASURED = 6  # summits
NOTABLE_NATS = 4  # below the evidence, for a summit that is no peak. The neck of a funnel holds less
NARROWINGS = 3.0 ** -np.arange(5)
MAX_NUMBERS = 2**22  # in the matrices of the climbs through the branches


def from_within(terms: Callable[[Array], Terms], draws: Array, calls: float, rng: np.random.Generator) -> Array:
    """Starts for climbs: some posterior draws, and the likeliest point at each of several depths past their bulk.

    As in nested sampling (Skilling, 2006), each round draws from where the last one's best points lie. A hidden
    peak's share of that region falls quickly with the dimension, so few parameters need few ``calls``.
    """
    size = draws.shape[1]
    each = int(max(min(calls, 2.0 ** (size + 5)) / FLOORS, 4 / KEPT))
    centre, scale = draws.mean(0), draws.std(0) + 1e-300
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(((draws - centre) / scale).T)))
    root, starts = scale[:, None] * axes * np.sqrt(np.abs(variances)), list(draws[:4])
    for _ in range(FLOORS):
        z = rng.standard_normal((size, each))
        x = (root @ z).T + centre
        log_prior, log_likelihood = terms(x)
        order = np.argsort(-np.where(np.isfinite(log_prior), log_likelihood, -np.inf))
        above = z[:, order[: int(KEPT * each)]]
        centre, root = centre + root @ above.mean(1), root * above.std(1)
        starts.append(x[order[0]])
    return np.array(starts)


def in_each_branch(integrand: Integrand, point: Array, scale: Array, rng: np.random.Generator) -> Array:
    """Starts for climbs: the peaks of the heaviest branches. In their sum, the others hide a narrow one's slopes."""
    if integrand.states == 1:
        return np.empty((0, len(point)))
    states = rng.permutation(integrand.states)[: max(MAX_NUMBERS // len(point) ** 2, 1)]

    def heights(x: Array) -> Array:
        return integrand.in_branches(x[:, 1:], x[:, 0].astype(int)).log_joint

    def slopes(x: Array, *_: Array) -> Array:
        return np.insert(integrand.in_branches(x[:, 1:], x[:, 0].astype(int)).gradient, 0, 0, axis=1)

    # The state rides along as a first coordinate, which cannot move.
    summits = ascend(heights, slopes, np.insert(np.tile(point, (len(states), 1)), 0, states, axis=1), np.r_[0, scale])
    masses = summits.log_density + np.linalg.slogdet(summits.covariances[:, 1:, 1:])[1] / 2
    return summits.points[np.argsort(-masses)[: 2 * MAX_MEASURED], 1:]


def has_several_peaks(heights: Heights, summits: Summits) -> bool:
    """Whether a climb has ended far from the highest, at a height that could matter, and across a valley.

    On a thin ridge, climbs stall at different places on one peak, and each takes it for narrower than it is.
    """
    size, offsets = summits.points.shape[1], summits.points - summits.points[:1]
    is_far = (offsets**2 / summits.covariances[:1].diagonal(0, 1, 2)).sum(1) > FAR * size
    is_other = is_far & (summits.log_density > summits.log_density[:1] - NEGLIGIBLE_NATS - size)
    return any(
        not (heights(summits.points[0] + np.outer(BETWEEN, offset)) > level - ARRIVED).all()
        for offset, level in zip(offsets[is_other], summits.log_density[is_other], strict=True)
    )


def separate_places(summits: Summits, among: Array) -> list[Array]:
    """The highest of each cluster of summits, among those that the mask chooses."""
    size, places = summits.points.shape[1], list[Array]()
    for point, covariance in zip(summits.points[among], summits.covariances[among], strict=True):
        if all(((point - place) ** 2 / covariance.diagonal()).sum() > FAR * size for place in places):
            places.append(point)
    return places


def recombined(summits: Summits, count: int, rng: np.random.Generator) -> Array:
    """Starts that take each coordinate from any of the peaks. Two that can switch alone may switch together."""
    size = summits.points.shape[1]
    is_open = summits.has_arrived & (summits.log_density > summits.log_density[:1] - NEGLIGIBLE_NATS - size)
    peaks = separate_places(summits, is_open)
    if len(peaks) < 2 or size == 1:
        return np.empty((0, size))
    mixed = np.array(peaks)[rng.integers(len(peaks), size=(4 * count, size)), np.arange(size)]
    cells = np.round((mixed - peaks[0]) / np.sqrt(FAR * summits.covariances[0].diagonal()))
    return mixed[np.sort(np.unique(cells, axis=0, return_index=True)[1])[:count]]


def is_rugged(summits: Summits) -> bool:
    """Whether so many climbs ended each at a height of its own that more would find more."""
    return bool((np.diff(summits.log_density) < -SAME_HEIGHT).sum() > MANY_SUMMITS * len(summits.points))


def missed_peaks(heights: Heights, summits: Summits, log_q: Array, log_z: float) -> list[Mound]:
    """The summits that hold a notable mass, where the proposal's log density is too low to have counted it."""
    size, masses = summits.points.shape[1], summits.log_masses
    is_open = (summits.log_density - log_q - log_z > UNDERDRAWN) & (masses + ROUGHNESS * size > log_z - NEGLIGIBLE_NATS)
    found = []
    for _ in range(MAX_MEASURED):
        if not is_open.any():
            break
        row = np.where(is_open, masses, -np.inf).argmax()
        is_open &= np.abs(summits.points - summits.points[row]).max(1) > 1e-3 * np.ptp(summits.points, axis=0).max()
        point, covariance = summits.points[row], summits.covariances[row]
        if mound := mound_at(heights, point, covariance) or _surely_there(heights, point, covariance, log_z):
            is_open &= mound.distance(summits.points) > 1
            found.append(mound)
    heaviest = max([log_z, *[mound.log_mass for mound in found]])
    return [mound for mound in found if mound.log_mass > heaviest - NEGLIGIBLE_NATS]


def _surely_there(heights: Heights, point: Array, covariance: Array, log_z: float) -> Mound | None:
    """A Gaussian under a summit that Laplace cannot measure, as on a curved ridge, if even that holds much.

    Its mean log density plus its entropy is a lower bound on the mass there, whatever the shape.
    """
    size = len(point)
    try:
        roots = NARROWINGS[:, None, None] * np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        return None
    around = point + size**0.5 * np.concatenate([roots.mT, -roots.mT], axis=1)  # with the Gaussian's moments
    means = np.fmax(heights(around.reshape(-1, size)), -np.inf).reshape(len(roots), -1).mean(1)
    mounds = [Mound(point, root, mean + size / 2) for root, mean in zip(roots, means, strict=True)]
    best = max(mounds, key=lambda mound: mound.log_mass)
    return best if best.log_mass > log_z - NOTABLE_NATS else None
