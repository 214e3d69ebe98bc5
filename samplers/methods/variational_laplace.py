"""Variational Laplace: the scheme of SPM and VBA (Friston et al., 2007, NeuroImage 34:220).

The model is ``y = g(theta) + noise(lambda)``, with a Gaussian prior on theta. The posterior is taken to be
``q(theta) q(lambda)``, each factor Gaussian, and ``g`` to be linear around the current mean, with Jacobian K.
Two updates alternate:

* ``q(lambda)`` moves to the peak of the log joint *averaged over* ``q(theta)``, so that the noise is not
  underestimated for having fitted theta.
* ``q(theta)`` takes a damped Gauss-Newton step. Its precision is the prior's plus ``K' Precision K``.

The free energy, ``log p(y, means) + log det(2 pi covariance) / 2``, approximates the log evidence. It is
exact for a linear model with known noise, and otherwise not even a bound.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular

from bayesmodels.samplers.base import Array, Count
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.recognition.gaussian_noise import NoisyPrediction
from bayesmodels.samplers.results import Evidence, Gaussian, Solution, doubted
from bayesmodels.samplers.starts import nowhere_positive, scattered_points

NUDGE = 1e-4  # of a posterior SD: the step of a finite difference
TOLERANCE = 1e-5  # nats left to gain, which puts the mean within 0.005 SD of the peak
UNFINISHED = 0.01  # nats left to gain, from which the mean may be over 0.14 SD from the peak
NOISE_UPDATES = 16
DAMPINGS = np.array([1 / 16, 1 / 4, 1, 4])  # tried together, as multiples of the last that was best
MOMENTUM = 0.4  # each is also tried with this much of the last step, which helps along curved ridges
LOG_2PI = np.log(2 * np.pi)


@dataclass(frozen=True)
class Route:
    """A model's own way to its means, for reproducing another program. It is kept as ``model.route``."""

    names: tuple[str, ...]
    """The model's variables. If more are added, the route is ignored."""
    follow: Callable[[], tuple[Array, list[float]]]
    """Returns the point at its end, and the free energy after each iteration."""


@dataclass
class Estimate:
    """The two Gaussians. Theta's precision and gradient are on the scale where its prior is standard normal."""

    point: Array
    nudges: Array
    precision: Array
    gradient: Array
    scales: list[Array]
    noise_precision: Array
    free_energy: float = -np.inf
    gain: float = np.inf
    """What one more Newton step of both factors promises, in nats."""


def standardised(model: NoisyPrediction, points: Array) -> Array:
    shifts = (points - model.centre)[..., model.signal]
    return solve_triangular(model.cholesky, shifts.T, lower=True, check_finite=False).T


def energies(model: NoisyPrediction, points: Array, scales: list[Array]) -> Array:
    """The log joint as a function of theta alone, less a constant."""
    with np.errstate(all="ignore"):
        errors = model.whiten(model.residuals(points), scales)
        values = -((errors**2).sum(axis=0) + (standardised(model, points) ** 2).sum(axis=1)) / 2
    return np.where(np.isfinite(values), values, -np.inf)


def nudged(point: Array, where: Array, nudges: Array) -> Array:
    """The point, and then the point with each of some coordinates moved."""
    points = np.tile(point, (len(where) + 1, 1))
    points[1:, where] += np.diag(nudges[where])
    return points


def linearise(model: NoisyPrediction, state: Estimate) -> tuple[list[Array], list[Array]]:
    """The residuals, and their Jacobian with respect to the standardised theta."""
    nudges = np.maximum(state.nudges, 1e-9 * np.abs(state.point))
    residuals = model.residuals(nudged(state.point, model.signal, nudges))
    with np.errstate(all="ignore"):  # a nudge over the edge of the model's domain counts as no change
        changes = [np.nan_to_num(x[..., 1:] - x[..., :1], posinf=0, neginf=0) for x in residuals]
    return [x[..., :1] for x in residuals], [x @ (model.cholesky / nudges[model.signal, None]) for x in changes]


def step_noise(model: NoisyPrediction, state: Estimate, columns: list[Array]) -> tuple[float, float]:
    """One Newton step of lambda, if needed. Returns the energy before it and the gain promised."""
    values, gradients = model.noise_energy(columns, nudged(state.point, model.noise, state.nudges))
    if not np.isfinite(gradients).all():
        return values[0], np.nan
    curvature = (gradients[0] - gradients[1:]) / state.nudges[model.noise, None]
    sizes, axes = np.linalg.eigh((curvature + curvature.T) / 2)
    state.noise_precision = (axes * np.maximum(np.abs(sizes), 1e-12)) @ axes.T  # uphill even where convex
    step = np.linalg.solve(state.noise_precision, gradients[0])
    gain = step @ gradients[0] / 2
    if gain > TOLERANCE / 10:
        lengths = np.ones(1)
        if gain > 1:  # too far to trust a parabola
            lengths = np.append(2.0 ** np.arange(2, -4, -1), 1 / np.abs(step).max())
        trials = np.tile(state.point, (len(lengths), 1))
        trials[:, model.noise] += lengths[:, None] * step
        best = np.argmax(np.nan_to_num(model.noise_energy(columns, trials)[0], nan=-np.inf)) if gain > 1 else 0
        state.point = trials[best]
    state.nudges[model.noise] = NUDGE * np.minimum(np.diag(state.noise_precision) ** -0.5, 1)
    return values[0], gain


def update(model: NoisyPrediction, state: Estimate) -> None:
    """At the current theta, bring lambda and both covariances into agreement, and find the free energy."""
    residuals, jacobians = linearise(model, state)
    theta = standardised(model, state.point)
    for _ in range(NOISE_UPDATES):
        state.scales = model.scales(state.point)
        errors = model.whiten(residuals, state.scales)[:, 0]
        jacobian = model.whiten(jacobians, state.scales)
        state.precision = np.eye(len(theta)) + jacobian.T @ jacobian
        state.gradient = -theta - jacobian.T @ errors
        spread = inverse_root(state.precision)
        columns = [np.concatenate([e, k @ spread], axis=-1) for e, k in zip(residuals, jacobians, strict=True)]
        energy, noise_gain = step_noise(model, state, columns)
        state.gain = ((state.gradient @ spread) ** 2).sum() / 2
        if not noise_gain > max(TOLERANCE / 10, min(state.gain / 10, 1)):
            break
    state.gain += noise_gain
    # The expected log joint plus the entropy, which is the module's formula rearranged.
    complexity = (theta @ theta + (spread**2).sum() - len(theta)) / 2 - np.log(np.diag(spread)).sum()
    noise_entropy = (len(model.noise) * LOG_2PI - np.linalg.slogdet(state.noise_precision)[1]) / 2
    state.free_energy = energy - len(errors) * LOG_2PI / 2 - complexity + noise_entropy
    unstandardise = np.linalg.inv(model.cholesky)
    state.nudges[model.signal] = NUDGE * (unstandardise * (state.precision @ unstandardise)).sum(axis=0) ** -0.5


def inverse_root(precision: Array) -> Array:
    """A triangular ``R`` such that ``R R'`` is the covariance."""
    jitter = 1e-14 * np.diag(np.diag(precision))  # or rounding can hide a vague prior behind collinear data
    return np.linalg.inv(np.linalg.cholesky(precision + jitter)).T


def step_signal(model: NoisyPrediction, state: Estimate, damping: float, previous: Array) -> tuple[float, Array] | None:
    """Take the best of a few Levenberg-Marquardt steps. Returns its damping and itself, if any gains."""
    identity = np.eye(len(state.gradient))
    for _ in range(12):
        dampings = damping * DAMPINGS
        dampings[0] *= state.gain > 1  # near the peak try none, which is exact for a linear model
        matrices = state.precision * (1 + 1e-14 * identity) + dampings[:, None, None] * identity
        steps = np.linalg.solve(matrices, state.gradient[:, None])[..., 0]
        steps = np.vstack([0 * previous, steps, steps + MOMENTUM * previous])
        trials = np.tile(state.point, (len(steps), 1))
        trials[:, model.signal] += steps @ model.cholesky.T
        if best := np.argmax(energies(model, trials, state.scales)):
            state.point = trials[best]
            return max(dampings[(best - 1) % len(dampings)], 1e-3), steps[best]
        damping *= 100
    return None


def escape(model: NoisyPrediction, state: Estimate) -> bool:
    """Move to a higher point nearby, if there is one. Gauss-Newton cannot tell a saddle from a peak."""
    steps = np.random.default_rng(0).standard_normal((8, len(model.signal))) @ inverse_root(state.precision).T
    trials = np.tile(state.point, (1 + 3 * len(steps), 1))
    trials[1:, model.signal] += np.vstack([steps, steps / 5, steps / 25]) @ model.cholesky.T
    values = energies(model, trials, state.scales)
    if found := values.max() > values[0] + 1000 * TOLERANCE:
        state.point = trials[values.argmax()]
    return bool(found)


def ascend(model: NoisyPrediction, start: Array, iterations: int) -> tuple[Estimate, list[float]]:
    """Climb from one starting point. Returns the last state, and the free energy at each iteration."""
    nudges = np.full(len(start), NUDGE / 10)
    nudges[model.signal] *= np.minimum(np.linalg.norm(model.cholesky, axis=1), 1)
    nothing = np.empty(0)
    state = Estimate(start, nudges, precision=nothing, gradient=nothing, scales=[], noise_precision=nothing)
    path: list[float] = []
    damping = np.nan
    previous = np.zeros(len(model.signal))
    while True:
        gain_before = state.gain
        update(model, state)
        path.append(state.free_energy)
        if len(path) == iterations or np.isnan(state.gain):
            return state, path
        if len(path) == 1:
            damping = np.exp(np.log(np.diag(state.precision)).sum() / max(len(previous), 1))
        if state.gain > TOLERANCE or len(path) == 1:
            taken = step_signal(model, state, damping, previous)
            if taken:
                damping, previous = taken
            if taken or len(path) == 1 or state.gain < 0.99 * gain_before:
                continue
        if not escape(model, state):
            return state, path


def best_climb(
    model: NoisyPrediction, points: Array, rng: np.random.Generator, *, starts: int, iterations: int
) -> tuple[Estimate, list[float]]:
    """The highest of ``starts`` climbs, from those of the points and then prior draws that have a density."""
    density = model.density
    if starts > 1 or not np.isfinite(density.log_joint(points)).all():
        points = np.vstack([points, scattered_points(density, 16 * starts, rng)])
        points = points[np.isfinite(density.log_joint(points))][:starts]
    climbs = [ascend(model, point, iterations) for point in points]
    if not (climbs := [climb for climb in climbs if np.isfinite(climb[0].free_energy + climb[0].gain)]):
        raise nowhere_positive(density)
    return max(climbs, key=lambda climb: climb[0].free_energy)


def variational_laplace(
    density: Density,
    rng: np.random.Generator,
    *,
    draws: Count = 4000,
    starts: Count = 1,
    iterations: Count = 512,
    converge: bool = False,
) -> Solution:
    """Fit Gaussians to a prediction's parameters and to its noise's, by Gauss-Newton steps.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        Draws of the Gaussian to return.
    starts
        Climbs to make, of which the highest is kept. The first starts in the middle of the prior, or at the model's
        ``initval``, and the others at draws from the prior.
    iterations
        The most that one climb may take.
    converge
        Climb to the peak even for a model that says where to stop, as ``bm.dcm.model(spec, like="spm")`` does.

    Returns
    -------
    Solution
        The Gaussian, its prior, its draws and the free energy.

    Raises
    ------
    ModelError
        If the priors or the noise are not Gaussian.

    References
    ----------
    Friston, Mattout, Trujillo-Barreto, Ashburner and Penny (2007). Variational free energy and the Laplace
    approximation. NeuroImage 34, 220-234.
    """
    model = NoisyPrediction(density)
    route = getattr(density.model, "route", None)
    doubts: tuple[str, ...] = ()
    if isinstance(route, Route) and route.names == tuple(density.model.named_vars) and not converge and starts == 1:
        end, steps = route.follow()
        state, path = best_climb(model, end[None], rng, starts=1, iterations=1)
        path = steps[:-1] + path
    else:
        chosen = any(value is not None for value in density.model.rvs_to_initial_values.values())
        first = density.initial_point if chosen else model.centre
        state, path = best_climb(model, first[None], rng, starts=starts, iterations=iterations)
        if state.gain >= UNFINISHED:
            doubts = (
                f"variational_laplace stopped after {len(path)} iterations with {state.gain:.2g} nats still to gain: "
                "the prediction is not smooth there, or needs more iterations. Check it with 'nuts'.",
            )

    scale = np.zeros((density.size, density.size))
    scale[np.ix_(model.signal, model.signal)] = model.cholesky @ inverse_root(state.precision)
    scale[np.ix_(model.noise, model.noise)] = inverse_root(state.noise_precision)
    solution = Solution(
        points=state.point + rng.standard_normal((1, draws, density.size)) @ scale.T,
        gaussian=Gaussian(mean=state.point, covariance=scale @ scale.T, labels=density.labels),
        prior=model.prior,
        path=pd.DataFrame({"free_energy": path}).rename_axis("iteration"),
        evidence=Evidence(log_z=float(state.free_energy), mcse=0.0, method="variational_laplace", kind="approximation"),
        diagnostics={"iterations": len(path), "nats_below_peak": float(state.gain)},
    )
    return doubted(solution, doubts)
