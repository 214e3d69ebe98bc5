"""The No-U-Turn sampler (Hoffman and Gelman, 2014), run by nutpie.

NUTS rolls a ball over the negative log density until it starts to come back. It needs no tuning
by hand, but it stays in the mode where it starts, and a *divergence* means that it met curvature
it could not follow, such as the neck of a funnel.
"""

import threading
from typing import Literal

import numpy as np

from bayesmodels.samplers.base import Array, Count, ModelError, Share
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.convergence import diagnose
from bayesmodels.samplers.results import Solution
from bayesmodels.samplers.starts import near_initial_point

STATS = {  # nutpie's names, and those that ArviZ looks for
    "diverging": "diverging",
    "energy": "energy",
    "logp": "lp",
    "depth": "tree_depth",
    "maxdepth_reached": "reached_max_treedepth",
    "n_steps": "n_steps",
    "step_size": "step_size",
    "mean_tree_accept": "acceptance_rate",
}
OFTEN_CUT_SHORT = 0.05  # the share of paths at which PyMC warns too
COMPILED_TOLERANCE = 1e-4  # relative. Numba keeps single precision where the graph has it, and we do not


def nuts(
    density: Density,
    rng: np.random.Generator,
    *,
    draws: Count = 1000,
    tune: Count = 600,
    chains: Count = 4,
    cores: Count | None = None,
    target_accept: Share = 0.85,
    max_treedepth: Count = 10,
    adaptation: Literal["diag", "draw_diag", "low_rank"] = "diag",
    progressbar: bool = False,
) -> Solution:
    """Sample the posterior with the No-U-Turn sampler.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        Draws kept from each chain.
    tune
        Draws discarded first, while the step size and the scales are learnt.
    chains
        Independent chains, which R-hat compares.
    cores
        How many chains run at once. The default is all that the machine allows.
    target_accept
        The acceptance rate to tune for. A higher one takes shorter steps, and diverges less.
    max_treedepth
        A path stops after ``2 ** max_treedepth`` leapfrog steps, even without a U-turn.
    adaptation
        ``"low_rank"`` also learns strong correlations, and ``"draw_diag"`` learns scales from the draws alone.
    progressbar
        Whether to show the chains' progress.

    Returns
    -------
    Solution
        Draws, with R-hat, effective sample sizes and divergences.

    Raises
    ------
    ModelError
        If a variable is discrete, or the model has no gradient.

    References
    ----------
    Hoffman and Gelman (2014). The No-U-Turn sampler. Journal of Machine Learning Research 15, 1593-1623.
    """
    import nutpie  # with Numba, half a second that no other method waits for

    from bayesmodels.samplers.engine.numba_density import for_nutpie

    density.require_continuous("nuts")
    near_initial_point(density, 1, rng)  # which raises here, and not in one of nutpie's threads
    one_at_a_time = threading.Lock()

    def start(seed: int) -> Array:
        with one_at_a_time:
            return near_initial_point(density, 1, np.random.default_rng(seed))[0]

    try:
        # Left to wait for itself, nutpie would answer Ctrl-C with the draws so far.
        sampler = nutpie.sample(
            for_nutpie(density, density.blueprint, density.numbers, start),
            draws=draws,
            tune=tune,
            chains=chains,
            cores=cores,
            seed=int(rng.integers(2**63)),
            target_accept=target_accept,
            maxdepth=max_treedepth,
            adaptation=adaptation,
            progress_bar=progressbar,
            save_warmup=False,
            blocking=False,
        )
        try:
            trace = sampler.wait()
        except KeyboardInterrupt:
            sampler.cancel()
            raise
    except RuntimeError as error:
        raise ModelError(f"NUTS could not sample {', '.join(density.names)}: {error}. Try 'smc'.") from error
    points = trace.posterior["x"].values
    stats = {ours: trace.sample_stats[theirs].values for theirs, ours in STATS.items()}
    _require_same_density(density, points[:, -1], stats["lp"][:, -1])

    diagnostics, doubts = diagnose(points, density.labels)
    divergences, cut_short = int(stats["diverging"].sum()), int(stats["reached_max_treedepth"].sum())
    if divergences:
        doubts += (
            f"{divergences} of {chains * draws} transitions diverged, so part of the posterior may be missing. "
            "Raise target_accept, write hierarchical terms as mean + scale * z, or use 'smc'.",
        )
    if cut_short > OFTEN_CUT_SHORT * chains * draws:
        doubts += (
            f"{cut_short} of {chains * draws} paths were cut short at a tree depth of {max_treedepth}, so the chains "
            "move slowly. Raise max_treedepth, or use adaptation='low_rank'.",
        )
    diagnostics |= {"divergences": divergences, "reached_max_treedepth": cut_short}
    return Solution(points=points, stats=stats, diagnostics=diagnostics, warnings=doubts)


def _require_same_density(density: Density, points: Array, sampled: Array) -> None:
    """The compiled density must be the one that was checked against PyMC's."""
    size = sum(np.abs(term).reshape(len(points), -1).sum(1) for term in density.factors(points).values())
    if not (np.abs(density.log_joint(points) - sampled) <= COMPILED_TOLERANCE * (10 + size)).all():
        raise ModelError(
            "Compiled for NUTS, this model's density is not the one that PyMC gives it. Use 'smc' or pm.sample, and "
            "please report the model."
        )
