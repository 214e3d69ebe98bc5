"""Variational Bayes with a Gaussian q: raise the free energy until it stops rising.

Write a draw of q as x = mean + scale z, with z standard normal. With the z held fixed, the free
energy is an ordinary function of the mean and the scale, so convergence can be tested (Giordano,
Ingram and Broderick, 2024). Each step is a natural gradient, Newton's method with the curvature
averaged over q, and there is no learning rate. Fixed draws can be overfitted, so their number
grows until more would not help, and the reported free energy comes from fresh ones.
"""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
from scipy import special

from bayesmodels.samplers.approximation.free_energy import free_energy
from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.gaussians import gaussian_draws
from bayesmodels.samplers.numerics.optimise import MAX_MATRIX
from bayesmodels.samplers.numerics.sobol import REPLICATES, Sobol
from bayesmodels.samplers.results import Evidence, Gaussian, Solution, doubted
from bayesmodels.samplers.starts import near_initial_point, scattered_points

CLOSE_ENOUGH = 0.02  # nats that four times the draws may still gain; about a third of this then remains
MAX_STEPS = 2000
MAX_NUMBERS = 2**25  # in one set of fixed draws
MAX_CURVATURE = 1000  # parameters, beyond which mean field steps without their correlations


@dataclass(frozen=True)
class State:
    mean: Array
    scale: Array
    """A square root of the covariance, or under mean field the standard deviations."""
    accuracy: float
    complexity: float
    gradients: Array
    """The gradient of the log joint with respect to each z."""

    @property
    def free_energy(self) -> float:
        return self.accuracy - self.complexity if np.isfinite(self.gradients).all() else -np.inf


@np.errstate(over="ignore")  # a q that runs away is reported as not converging
def variational(density: Density, rng: np.random.Generator, method: str, draws: int) -> Solution:
    density.require_continuous(method)
    size = density.size
    count = 2 * size + 64 if method == "full_rank" or size <= MAX_CURVATURE else 64
    z = _balanced_draws(count, size, rng)
    state = _start(density, z, method, rng)
    path: list[tuple[float, float, int]] = []
    while True:
        before = state.free_energy
        state, converged = _ascend(density, state, z, path)
        is_settled = converged and len(z) > 2 * count and state.free_energy - before < CLOSE_ENOUGH
        if is_settled or not converged or 4 * z.size > MAX_NUMBERS or len(z) > 2**16:
            break
        z = _balanced_draws(4 * len(z), size, rng)
        state = _evaluate(density, state.mean, state.scale, z)
        if not np.isfinite(state.free_energy):
            raise _no_bound(density, state, z, method)

    found = free_energy(density, state.mean, state.scale, rng)
    if not np.isfinite(found.free_energy):
        raise _no_bound(density, state, 2 * z, method)
    doubts = () if is_settled else (f"{method} did not converge: its free energy was still rising. Use 'nuts'.",)
    points, _ = gaussian_draws(state.mean, state.scale, rng.normal(size=(draws, size)))
    gaussian = None
    if size <= MAX_MATRIX:
        covariance = state.scale @ state.scale.T if state.scale.ndim == 2 else np.diag(state.scale**2)
        gaussian = Gaussian(mean=state.mean, covariance=covariance, labels=density.labels)
    steps = pd.DataFrame(path, columns=["accuracy", "complexity", "draws"])
    steps["free_energy"] = steps.accuracy - steps.complexity
    evidence = Evidence(log_z=found.free_energy, mcse=found.free_energy_mcse, method=method, kind="lower bound")
    fit = Solution(points=points[None], gaussian=gaussian, evidence=evidence, path=steps, diagnostics=asdict(found))
    return doubted(fit, doubts)


def _ascend(density: Density, state: State, z: Array, path: list[tuple[float, float, int]]) -> tuple[State, bool]:
    """Take natural-gradient steps, each as long as still raises the free energy."""
    rate = 1.0
    for _ in range(MAX_STEPS):
        path.append((state.accuracy, state.complexity, len(z)))
        # Stein's lemma turns gradients into the average curvature. At the optimum it is the identity.
        mean_gradient = state.gradients.mean(0)
        diagonal = -(state.gradients * z).mean(0)
        if len(z) > 2 * z.shape[1] and (state.scale.ndim == 2 or z.shape[1] <= MAX_CURVATURE):
            curvature = -state.gradients.T @ z / len(z)
            values, vectors = np.linalg.eigh(curvature + curvature.T)
            values /= 2
            shift = vectors @ (vectors.T @ mean_gradient / np.maximum(np.abs(values), 1e-9))
        else:
            shift = mean_gradient / np.maximum(np.abs(diagonal), 0.1)
        widths = values if state.scale.ndim == 2 else diagonal
        stretch = -0.5 * np.log(np.maximum(widths, 0.05))
        gain = (shift @ mean_gradient + stretch @ (1 - widths)) / 2
        if gain < 1e-4:
            return state, True
        while True:
            if state.scale.ndim == 2:
                mean = state.mean + rate * state.scale @ shift
                scale = state.scale @ (vectors * np.exp(rate * stretch)) @ vectors.T
            else:
                mean = state.mean + rate * state.scale * shift
                scale = state.scale * np.exp(rate * stretch)
            tried = _evaluate(density, mean, scale, z)
            if tried.free_energy > state.free_energy + 0.1 * rate * min(gain, 1):
                state = tried
                rate = min(1.0, 2 * rate)
                break
            rate /= 2
            if rate < 1e-12:  # a kink, or the limit of the arithmetic
                return state, gain < CLOSE_ENOUGH
    return state, False


def _evaluate(density: Density, mean: Array, scale: Array, z: Array) -> State:
    with np.errstate(all="ignore"):
        points, log_q = gaussian_draws(mean, scale, z)
        log_prior, log_likelihood, gradient = density.gradient(points)
        gradients = gradient @ scale if scale.ndim == 2 else gradient * scale
        return State(mean, scale, log_likelihood.mean(), (log_q - log_prior).mean(), gradients)


def _balanced_draws(count: int, size: int, rng: np.random.Generator) -> Array:
    """Standard normal draws whose mean and covariance are exact, so that a Gaussian posterior is found exactly."""
    half = special.ndtri(Sobol(size, rng).take(2 ** int(np.ceil(np.log2(count / 2 / REPLICATES)))))
    if len(half) > size and size <= MAX_MATRIX:
        values, vectors = np.linalg.eigh(half.T @ half / len(half))
        half = half @ (vectors / np.sqrt(values)) @ vectors.T
    else:
        half /= np.sqrt((half**2).mean(0))
    return np.vstack([half, -half])


def _start(density: Density, z: Array, method: str, rng: np.random.Generator) -> State:
    """A narrow q near the middle of the prior, but not on it, where a symmetric model has a saddle."""
    candidates = scattered_points(density, 64, rng)
    low, middle, high = np.percentile(candidates, [25, 50, 75], axis=0)
    spread = np.clip(high - low, 1e-6, 1)
    for attempt in range(6):
        if attempt < 2:
            mean = middle + 0.3 * spread * rng.normal(size=len(spread))
        else:
            mean = near_initial_point(density, 1, rng)[0]
        scale = 0.3 * spread / 10.0**attempt
        state = _evaluate(density, mean, np.diag(scale) if method == "full_rank" else scale, z)
        if np.isfinite(state.free_energy):
            # The middle of a very vague prior, such as Gamma(0.01, 1), can lie dozens of powers of ten from the data.
            usual = _evaluate(density, near_initial_point(density, 1, rng.spawn(1)[0])[0], state.scale, z)
            return usual if usual.free_energy - state.free_energy > 10 * abs(usual.free_energy) else state
    raise _no_bound(density, state, z, method)


def _no_bound(density: Density, state: State, z: Array, method: str) -> ModelError:
    factors = density.factors(gaussian_draws(state.mean, state.scale, z)[0])
    names = ", ".join(repr(name) for name, term in factors.items() if not np.isfinite(term).all()) or "the model"
    return ModelError(
        f"{method} fits a Gaussian, which reaches where the density of {names} is zero, so its free energy is -inf. "
        "Give bounded variables their default transform, or use 'smc'."
    )
