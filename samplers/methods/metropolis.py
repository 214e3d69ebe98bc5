"""The random-walk Metropolis sampler (Metropolis et al., 1953).

Propose a step in a random direction. Take it if the density rises, and otherwise with a chance equal
to the ratio of the densities. It needs no gradient and serves discrete variables too, but it moves by
diffusion: the steps needed for one independent draw grow in proportion to the number of parameters.
"""

import numpy as np

from bayesmodels.samplers.base import Array, Count, ModelError, Positive, Whole
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.convergence import diagnose
from bayesmodels.samplers.recognition.supports import support
from bayesmodels.samplers.results import Solution
from bayesmodels.samplers.starts import near_initial_point, scattered_points

MAX_PARAMETERS = 300


def metropolis(
    density: Density,
    rng: np.random.Generator,
    *,
    draws: Count = 1000,
    tune: Whole = 1000,
    chains: Count = 8,
    thin: Count | None = None,
    step: Positive | None = None,
) -> Solution:
    """Sample the posterior by a random walk.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        Draws kept from each chain.
    tune
        Draws discarded first, while the proposal learns the posterior's shape.
    chains
        Independent chains, which R-hat compares.
    thin
        One step in this many is kept. The default is the number of parameters.
    step
        A fixed SD for the proposal on the unconstrained scale, to show what one too short or too long does.

    Returns
    -------
    Solution
        Draws, with R-hat, effective sample sizes and the acceptance rate.

    Raises
    ------
    ModelError
        If the model has over 300 parameters.

    References
    ----------
    Metropolis, Rosenbluth, Rosenbluth, Teller and Teller (1953). Equation of state calculations by fast computing
    machines. Journal of Chemical Physics 21, 1087-1092.
    """
    if density.size > MAX_PARAMETERS:
        largest = max(density.names, key=lambda name: np.prod(density.shapes[name]))
        raise ModelError(
            f"A random walk is too slow for over {MAX_PARAMETERS} parameters, as with {largest!r}. Use 'nuts' or 'smc'."
        )
    thin = thin or density.size
    moving = np.flatnonzero(density.is_continuous)
    points = near_initial_point(density, chains, rng)
    log_joint = density.log_joint(points)
    bounds = _bounds(density, rng)
    cholesky = np.eye(len(moving))
    scale = step or 0.5
    best_rate = 0.234 + 0.2 / max(len(moving), 1)  # Gelman, Roberts and Gilks (1996)

    def try_to_move(proposed: Array) -> Array:
        offered = density.log_joint(proposed)
        accepted = offered - log_joint > -rng.exponential(size=chains)
        points[accepted], log_joint[accepted] = proposed[accepted], offered[accepted]
        return accepted

    visited = np.empty((tune + draws, chains, density.size))
    rates = np.zeros((tune + draws, chains))
    for i in range(tune + draws):
        for _ in range(thin):
            if len(moving):
                proposed = points.copy()
                proposed[:, moving] += scale * rng.normal(size=(chains, len(moving))) @ cholesky.T
                rates[i] += try_to_move(proposed) / thin
            if bounds:
                rates[i] += try_to_move(_hop(points, bounds, rng)) / thin * (not len(moving))
        visited[i] = points
        if i < tune and step is None and len(moving):
            scale *= np.exp((rates[i].mean() - best_rate) * (0.5 if i < 0.8 * tune else 0.05))
            if i % 50 == 49 and i < 0.8 * tune:
                recent = visited[i // 2 : i + 1][..., moving]
                covariance = np.atleast_2d(np.cov((recent - recent.mean(0)).reshape(-1, len(moving)).T))
                cholesky = np.linalg.cholesky(covariance + np.diag(1e-9 * covariance.diagonal() + 1e-30))
                scale = 2.38 / np.sqrt(len(moving))

    kept = visited[tune:].swapaxes(0, 1)
    diagnostics, doubts = diagnose(kept, density.labels)
    diagnostics["acceptance"] = float(rates[tune:].mean())
    return Solution(points=kept, stats={"acceptance_rate": rates[tune:].T}, diagnostics=diagnostics, warnings=doubts)


def _bounds(density: Density, rng: np.random.Generator) -> list[tuple[int, float, float]]:
    """Each discrete coordinate, with its least and greatest value."""
    bounds = []
    for name in density.discrete:
        values = support(density, name, scattered_points(density, 16, rng))
        low, high = (-np.inf, np.inf) if values is None else (values[0], values[-1])
        bounds += [(column, low, high) for column in density.columns(name)]
    return bounds


def _hop(points: Array, bounds: list[tuple[int, float, float]], rng: np.random.Generator) -> Array:
    """Change one discrete coordinate of each chain: mostly to a neighbouring value, at times to a far one."""
    column, low, high = np.array(bounds)[rng.integers(len(bounds), size=len(points))].T
    cells = np.arange(len(points)), column.astype(int)
    distance = np.floor(np.minimum(high - low + 1, 64) ** rng.random(len(points)) ** 2)
    value = points[cells] + rng.choice([-1, 1], len(points)) * distance
    proposed = points.copy()
    proposed[cells] = np.where((low <= value) & (value <= high), value, points[cells])
    return proposed
