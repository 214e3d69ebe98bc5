"""Expectation maximisation (Dempster, Laird and Rubin, 1977).

The E step finds the distribution of the latent variables given the parameters, and the M step moves
the parameters to the peak of the log joint averaged over it. That is coordinate ascent on a free energy
with the parameters held to a point (Neal and Hinton, 1998), so it shares that method's loop.

The free energy climbs to log p(y, parameters), with the latent variables summed out. If these depend on
one another given the parameters, as in a Markov chain, the E step is mean field and it stays below.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayesmodels.samplers.base import Count, ModelError, as_list
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.methods.coordinate_ascent import ascend
from bayesmodels.samplers.recognition.conjugacy import conjugate_blocks
from bayesmodels.samplers.results import Solution


def em(
    density: Density,
    rng: np.random.Generator,
    *,
    latent: str | Sequence[str] | None = None,
    draws: Count | None = None,
    starts: Count | None = None,
) -> Solution:
    """Find point estimates of the parameters, with the latent variables integrated out.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    latent
        The latent variables, besides the discrete ones. Without any of those, the default is the variables whose
        prior depends on another.
    draws
        Draws of the latent variables. The default is 4,000, or fewer for a large model.
    starts
        Climbs to begin, of which the best goes on. The default is 4 with discrete variables, and otherwise 1.

    Returns
    -------
    Solution
        The parameters' values, and draws of the latent variables given them.

    Raises
    ------
    ModelError
        If a variable is neither conjugate nor discrete and finite.

    References
    ----------
    Dempster, Laird and Rubin (1977). Maximum likelihood from incomplete data via the EM algorithm. Journal of the
    Royal Statistical Society B 39, 1-38.
    """
    if latent is None:
        latent = [name for name in density.names if len(density.parents[name]) > 1 and not density.discrete]
    names = as_list(latent)
    for name in names:
        if name not in density.names:
            raise ModelError(
                f"latent names {name!r}, which is not one of the free variables, {', '.join(density.names)}."
            )
    blocks = conjugate_blocks(density, "em", rng)
    random = [block for block in blocks if block.name in names]
    solution = ascend(density, blocks, random, "em", draws, starts, rng)
    return replace(solution, diagnostics={"log_joint": solution.diagnostics["free_energy"]})  # no bound on the evidence
