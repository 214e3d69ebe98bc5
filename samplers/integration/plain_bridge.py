"""One bridge and no more, for a posterior that is known to have one mode and has already been sampled."""

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.flows.layers import fit_linear, fit_margins, fit_scales
from bayesmodels.samplers.integration.bridge import solve_bridge
from bayesmodels.samplers.integration.proposal import Flow

MIN_OVERLAP = 10  # draws, below which a bridge cannot tell its own error


def bridge_from_chains(density: Density, points: Array, groups: int, rng: np.random.Generator) -> tuple[float, float]:
    """The log integral and its error. A proposal is fitted to half of the chains, and bridged to the other half."""
    fitting, held_out = points.reshape(2, -1, density.size)
    gradient, layers = density.gradient(fitting).gradient, []
    for fit in (fit_scales, lambda x, _: fit_margins(x), fit_linear):
        layers.append(layer := fit(fitting, gradient))
        fitting = layer.inverse(fitting)[0]
        _, _, pullback = layer.forward(fitting)
        gradient = pullback(gradient)
    proposal = Flow(tuple(layers))
    held_out = held_out[: len(held_out) // groups * groups]
    proposed, log_q, _ = proposal.forward(rng.normal(size=(2 * len(held_out), density.size)))
    at_posterior = density.log_joint(held_out) - proposal.inverse(held_out)[1]
    at_proposal = density.log_joint(proposed) - log_q
    solved = solve_bridge(at_posterior.reshape(groups, -1), at_proposal.reshape(groups, -1))
    return solved.log_z, solved.mcse if solved.overlap > MIN_OVERLAP else np.inf
