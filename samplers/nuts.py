"""The No-U-Turn sampler (Hoffman and Gelman, 2014), run by nutpie.

NUTS rolls a ball over the negative log density until it starts to come back. It needs no tuning
by hand, but it stays in the mode where it starts, and a *divergence* means that it met curvature
it could not follow, such as the neck of a funnel.
"""

from typing import Literal

import numpy as np
import nutpie

from bayesmodels.samplers.chains import diagnose
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.errors import ModelError
from bayesmodels.samplers.options import Count, Share
from bayesmodels.samplers.pointwise import for_nutpie
from bayesmodels.samplers.results import Solution

STATS = {  # nutpie's names, and those that ArviZ looks for
    "diverging": "diverging",
    "energy": "energy",
    "logp": "lp",
    "depth": "tree_depth",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "mean_tree_accept": "acceptance_rate",
}


def nuts(
    density: Density,
    rng: np.random.Generator,
    *,
    draws: Count = 1000,
    tune: Count = 600,
    chains: Count = 4,
    cores: Count | None = None,
    target_accept: Share = 0.85,
    adaptation: Literal["diag", "draw_diag", "low_rank"] = "diag",
    progressbar: bool = False,
) -> Solution:
    """Take ``draws`` from each chain. ``adaptation="low_rank"`` also learns strong correlations."""
    density.require_continuous("nuts")
    starts = density.near_initial_point(64, rng)
    model = for_nutpie(density, lambda seed: starts[seed % len(starts)].copy())
    try:
        trace = nutpie.sample(
            model,
            draws=draws,
            tune=tune,
            chains=chains,
            cores=cores,
            seed=int(rng.integers(2**63)),
            target_accept=target_accept,
            adaptation=adaptation,
            progress_bar=progressbar,
            save_warmup=False,
        )
    except RuntimeError as error:
        raise ModelError(f"NUTS could not sample {', '.join(density.names)}: {error}. Try 'smc'.") from error
    points = trace.posterior["x"].values
    stats = {ours: trace.sample_stats[theirs].values for theirs, ours in STATS.items()}
    diagnostics, doubts = diagnose(points, density.labels)
    divergences = int(stats["diverging"].sum())
    if divergences:
        doubts += (
            f"{divergences} of {chains * draws} transitions diverged, so part of the posterior may be missing. "
            "Raise target_accept, write hierarchical terms as mean + scale * z, or use 'smc'.",
        )
    return Solution(points=points, stats=stats, diagnostics=diagnostics | {"divergences": divergences}, warnings=doubts)
