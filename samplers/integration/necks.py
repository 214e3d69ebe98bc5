"""Follow a funnel's neck beyond the draws, to see how much mass it holds.

As a scale goes to zero, what it governs is pinned ever more tightly and the density rises. Samplers turn back long
before the neck ends, and all at the same place, so they agree. Laplace's approximation does not mind how narrow it
is: holding the scale at one value after another, it integrates the rest. If that never fades, as when a normal
model can fit its data exactly, the evidence is infinite.
"""

from functools import partial

import numpy as np

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.numerics.optimise import climb, holding

MAX_PARAMETERS = 60  # beyond which the curvatures would cost more than the evidence
OUTERMOST = 0.02  # the share of the draws that shows whether the density rises towards one end
HIGH = 0.9  # a quantile of the log density. In an ordinary tail, the outermost draws lie far below it
FADED = 1e-4  # a share of the evidence
NOTABLE = 0.02  # a share of the evidence, of which a thousand draws would have had twenty
NARROWED = 15  # the log of the factor by which a neck's volume has shrunk, if a double gave out and not the model
MAX_STEPS = 40


def mass_beyond_the_draws(integrand: Integrand, draws: Array, log_z: float) -> tuple[float, str]:
    """The largest notable mass in any neck, as a share of ``log_z``, with the label of its scale. Or else zero."""
    found = (0.0, "")
    if not 1 < integrand.size <= MAX_PARAMETERS:
        return found
    log_joints, count = integrand.terms(draws).log_joint, max(int(OUTERMOST * len(draws)), 5)
    for axis in range(integrand.size):
        for sign in (-1, 1):
            outermost = np.argsort(-sign * draws[:, axis])[:count]
            if np.median(log_joints[outermost]) > np.quantile(log_joints, HIGH):
                label = integrand.density.labels[integrand.moving[axis]]
                step = sign * draws[:, axis].std() / 2
                if not (share := _follow(integrand, draws[outermost[0]], axis, step, log_z, label)):
                    # The draws may have run on to where a double gives out. From further back, that is seen.
                    _follow(integrand, draws[np.argsort(sign * draws[:, axis])[count]], axis, step, log_z, label, True)
                found = max(found, (share, label)) if share > NOTABLE else found
    return found


def _follow(
    integrand: Integrand, start: Array, axis: int, step: float, log_z: float, label: str, must_narrow: bool = False
) -> float:
    point, others, share = start.copy(), np.arange(integrand.size) != axis, 0.0

    volumes = []
    for _ in range(MAX_STEPS):
        point[axis] += step / 2
        peak = climb(holding(partial(integrand.gradient, beta=1.0), point, others), point[others], approach=False)
        if not peak.converged:
            break
        slice_share = np.exp(peak.log_mass - log_z) * abs(step)
        share += slice_share
        volumes.append(peak.log_mass - peak.log_density)
        if slice_share < FADED:
            return share
        point[others] = peak.point
        point[axis] += step / 2
    if share > NOTABLE and slice_share > NOTABLE and not (must_narrow and volumes[0] - volumes[-1] < NARROWED):
        raise ModelError(
            f"The posterior does not fade as {label} goes to {'-' if step < 0 else '+'}infinity, so the evidence is "
            "infinite or beyond a double's reach. The model may fit the data exactly: give its noise a floor. "
            "If that is the spread of a hierarchy, write its terms as mean + spread * z."
        )
    return share
