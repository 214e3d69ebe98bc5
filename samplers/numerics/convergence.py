"""Whether Markov chains can be trusted: R-hat and effective sample size (Vehtari et al., 2021)."""

import numpy as np
from arviz_stats.base import array_stats

from bayesmodels.samplers.base import Array

HIGHEST_R_HAT = 1.01  # as that paper recommends
LOWEST_ESS = 400  # below this, R-hat and the ESS itself are too noisy to rely on


def diagnose(points: Array, labels: tuple[str, ...]) -> tuple[dict[str, float], tuple[str, ...]]:
    """The worst R-hat and ESS of draws shaped ``(chain, draw, coordinate)``, and what they say against them."""
    if points.shape[1] < 8:
        return {}, ("There are too few draws to tell whether the chains converged.",)
    moving = np.flatnonzero(points.std((0, 1)) > 0)
    if not moving.size:
        return {}, ("The chains never moved.",)
    draws = points[..., moving]
    halves = draws if len(draws) > 1 else draws[:, : draws.shape[1] // 2 * 2].reshape(2, -1, moving.size)
    with np.errstate(all="ignore"):  # a variable with two values has no spread about its median
        r_hat = np.nan_to_num(array_stats.rhat(halves, chain_axis=0, draw_axis=1), nan=1.0, posinf=np.inf)
        bulk = array_stats.ess(draws, chain_axis=0, draw_axis=1)
        tail = array_stats.ess(draws, chain_axis=0, draw_axis=1, method="tail", prob=(0.05, 0.95))
    ess, doubts = np.fmin(bulk, tail), []
    # Of many coordinates, one exceeds 1.01 by chance: R-hat - 1 is about a chi-square over twice the ESS.
    chance = (2 * len(halves) + 3 * np.log(moving.size)) / max(np.nanmedian(ess), LOWEST_ESS)
    if r_hat.max() > max(HIGHEST_R_HAT, 1 + chance):
        worst = labels[moving[r_hat.argmax()]]
        doubts.append(
            f"The chains disagree on {worst} (R-hat {r_hat.max():.3f}). Draw more, "
            "or use 'smc' if it has several modes."
        )
    if np.nanmin(ess) < LOWEST_ESS:
        worst = labels[moving[np.nanargmin(ess)]]
        doubts.append(f"The draws of {worst} are worth only {np.nanmin(ess):.0f} independent ones. Draw more.")
    diagnostics = {"r_hat": r_hat.max(), "ess_bulk": np.nanmin(bulk), "ess_tail": np.nanmin(tail)}
    return {name: float(value) for name, value in diagnostics.items()}, tuple(doubts)
