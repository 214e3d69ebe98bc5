"""Refuse an evidence that rests on where a double gives out, and not on the model.

A density that overflows or rounds to zero looks like one that ends, and cancellation between huge terms
can raise a false peak. Each check looks at the posterior draws, or just beyond them.
"""

import numpy as np

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.recognition.hazards import solver_inputs
from bayesmodels.samplers.starts import scattered_points

NEGLIGIBLE = 0.002  # a share of the prior or posterior that can be lost without moving the evidence
MAX_UNSURE = 0.02  # a share that is added to the error. Any more is refused
SATURATING = 12  # no log or logit below this is near the limits of a double
OVERFLOWING = 450  # a log that, taken STRETCH times as far, overflows a double
STRETCH = 1.6
SCREENING_WORK = 1e7  # operations, or some milliseconds, spent on a first look for an undefined likelihood
FEWEST_CALLS = 32
BISECTIONS = 30
CURE = "Give it a less extreme prior, or write that step on the log or logit scale."


def share_near_limits(density: Density, points: Array) -> float:
    """The share of the posterior just short of where a probability rounds to 1 or a scale to 0."""
    far = points[(np.abs(points) > SATURATING).any(1)]
    if not len(far):
        return 0.0
    _refuse_noise(density, far[:128], points.std(0), len(far) / len(points))
    with np.errstate(invalid="ignore"):
        is_exact = np.isclose(density.unconstrain(density.constrain(far)), far, rtol=1e-7, atol=1e-5)
    total = 0.0
    for name, own in density.slices.items():
        beyond = far[(~is_exact | (np.abs(far) > OVERFLOWING))[:, own].any(1)]
        if len(beyond) and density.model.rvs_to_transforms[density.model[name]]:
            beyond[:, own] *= STRETCH
            total += np.isinf(density.log_joint(beyond)).sum() / len(points)
            if total > MAX_UNSURE:
                raise ModelError(
                    f"Part of the posterior of {name!r} lies closer to its bound than a double can tell. {CURE}"
                )
    return total


def _refuse_noise(density: Density, points: Array, spread: Array, share: float) -> None:
    # Many steps of a double, but no more than a sliver of the posterior, which is narrow beside a date's size.
    step = (np.minimum(1e-11 * np.abs(points), 1e-2 * spread) + 1e-6 * spread) * density.is_continuous
    with np.errstate(invalid="ignore"):
        bends = np.diff(density.log_joint(np.vstack([points - step, points, points + step])).reshape(3, -1), 2, axis=0)
    if share * np.minimum(np.abs(np.nan_to_num(bends, posinf=0, neginf=0)), 1).mean() > 2 * NEGLIGIBLE:
        label = density.labels[np.abs(points).mean(0).argmax()]
        raise ModelError(
            f"At extreme values of {label} the density is rounding noise, which draws the posterior in. {CURE}"
        )


def refuse_undefined_likelihood(density: Density, points: Array, rng: np.random.Generator, fewest: int) -> None:
    """A NaN without any overflow means that the prior allows values for which there is no model.

    A NaN from an overflow is harmless if the posterior has faded before it. At least ``fewest`` points are tried.
    """
    affordable = SCREENING_WORK / density.cost(points[0]).work
    most = max(density.meter.spare_calls, FEWEST_CALLS) if density.runs_users_python else np.inf
    starts = scattered_points(density, int(min(np.clip(affordable, fewest, 2000), most)), rng)
    if not np.isnan(density.terms_or_nan(starts).log_likelihood).any():
        return
    count = int(min(np.clip(100 * affordable, 250, 4000), most))
    starts = starts if count <= len(starts) else scattered_points(density, count, rng)
    count = len(starts)
    for name in density.likelihood:
        undefined = starts[np.isnan(density.factors(starts, (name,))[name]).reshape(count, -1).any(1)]
        term, some = (
            density.bound(density.blueprint.factors((name,))),
            undefined[: int(np.clip(most / BISECTIONS, 1, 32))],
        )
        overflows = np.array([term.overflows(*density.split(point[None])) for point in some], bool)
        if solved := solver_inputs(density):  # a solver's error, such as a count just below zero, is as harmless
            mixed = np.tile(points[0], (len(some), 1))
            mixed[:, density.columns(*solved)] = some[:, density.columns(*solved)]
            overflows |= np.isnan(density.terms_or_nan(mixed).log_likelihood) if len(some) else False
        parents = ", ".join(repr(parent) for parent in density.names if parent in density.parents[name])
        share = len(undefined) / count * (~overflows).sum() / max(len(some), 1)
        if share > NEGLIGIBLE:
            raise ModelError(f"{undefined_on(name, share)} They depend on {parents}.")
        if overflows.any() and _edge(density, points[:1], some[overflows]) > np.quantile(
            density.log_joint(points[: int(min(most, len(points)))]), NEGLIGIBLE
        ):
            raise ModelError(
                f"The likelihood of {name!r} overflows to NaN at values of {parents} that the posterior reaches. "
                "Write it in a stable form, with logit_p=, softmax or logsumexp."
            )


def _edge(density: Density, inside: Array, outside: Array) -> float:
    """The highest log joint at the brink of the undefined region, by bisection."""
    outside = np.where(density.is_continuous, outside, inside)
    for _ in range(BISECTIONS):
        middle = (inside + outside) / 2
        is_inside = np.isfinite(density.log_joint(middle))[:, None]
        inside, outside = np.where(is_inside, middle, inside), np.where(is_inside, outside, middle)
    return float(np.where(np.isfinite(density.log_joint(outside)), -np.inf, density.log_joint(inside)).max())


def undefined_on(name: str, share: float) -> str:
    return (
        f"On {share:.1%} of the prior, {name!r} has invalid parameters, such as a negative scale, so there is no "
        "model. Give them priors with the right support, such as HalfNormal for a scale."
    )
