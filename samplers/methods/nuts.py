"""The No-U-Turn sampler (Hoffman and Gelman, 2014), run by nutpie.

NUTS rolls a ball over the negative log density until it starts to come back. It needs no tuning
by hand, but it stays in the mode where it starts, and a *divergence* means that it met curvature
it could not follow, such as the neck of a funnel.
"""

import threading
from functools import partial
from typing import Any, Literal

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
CAREFUL = {"tune": 600, "target_accept": 0.85, "adaptation": "diag"}
QUICK = {"tune": 200, "target_accept": 0.8, "adaptation": "low_rank"}
MAX_QUICK = 20  # parameters. Larger models tend to have hierarchies, whose necks a pilot is too short to find
PILOT = 150  # draws, after as many to tune
REPAYS_PILOT = 2000  # draws in all chains
NEARLY_INDEPENDENT = 0.5  # the correlation of each draw with the next, at which three are worth one
COMPILED_TOLERANCE = 1e-4  # relative. Numba keeps single precision where the graph has it, and we do not


def nuts(
    density: Density,
    rng: np.random.Generator,
    *,
    draws: Count = 1000,
    tune: Count | None = None,
    chains: Count = 4,
    cores: Count | None = None,
    target_accept: Share | None = None,
    max_treedepth: Count = 10,
    adaptation: Literal["diag", "draw_diag", "low_rank"] | None = None,
    progressbar: bool = False,
) -> Solution:
    """Sample the posterior with the No-U-Turn sampler.

    The defaults are ``tune=600``, ``target_accept=0.85`` and ``adaptation="diag"``. If none of the three is given,
    a model of up to 20 parameters first tries a short pilot chain with quicker ones: 200, 0.8 and ``"low_rank"``.
    They are kept if the pilot's draws are nearly independent, and neither it nor the real chains ever diverge.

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
    density.require_continuous("nuts")
    near_initial_point(density, 1, rng)  # which raises here, and not in one of nutpie's threads
    given = {"tune": tune, "target_accept": target_accept, "adaptation": adaptation}
    given = {name: value for name, value in given.items() if value is not None}
    settings = CAREFUL | given
    run = partial(_run_chains, density, rng, cores=cores, maxdepth=max_treedepth)
    whole = partial(run, draws=draws, chains=chains, progress_bar=progressbar)
    may_hurry = not given and density.size <= MAX_QUICK and chains * draws >= REPAYS_PILOT
    is_quick = may_hurry and _went_smoothly(*run(**QUICK | {"tune": PILOT}, draws=PILOT, chains=1, progress_bar=False))
    points, stats = whole(**QUICK if is_quick else settings)
    if is_quick and stats["diverging"].any():
        points, stats = whole(**settings)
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


def _run_chains(density: Density, rng: np.random.Generator, **settings: Any) -> tuple[Array, dict[str, Array]]:
    """The draws and their statistics, by chain. The settings are nutpie's."""
    import nutpie  # with Numba, half a second that no other method waits for

    from bayesmodels.samplers.engine.numba_density import for_nutpie, kept_draws

    one_at_a_time = threading.Lock()

    def start(seed: int) -> Array:
        with one_at_a_time:
            return near_initial_point(density, 1, np.random.default_rng(seed))[0]

    try:
        compiled = for_nutpie(density, density.blueprint, density.numbers, start)
        # Left to wait for itself, nutpie would answer Ctrl-C with the draws so far.
        sampler = nutpie.sample(
            compiled, seed=int(rng.integers(2**63)), return_raw_trace=True, blocking=False, **settings
        )
        try:
            trace = sampler.wait()
        except KeyboardInterrupt:
            sampler.cancel()
            raise
    except RuntimeError as error:
        raise ModelError(f"NUTS could not sample {', '.join(density.names)}: {error}. Try 'smc'.") from error
    points, stats = kept_draws(trace, settings["tune"], STATS)
    return points, {STATS[name]: values for name, values in stats.items()}


def _went_smoothly(points: Array, stats: dict[str, Array]) -> bool:
    """Whether one chain met nothing that calls for care. A funnel's scale, or a curved ridge, makes its draws stick."""
    offsets = points[0] - points[0].mean(0)
    is_mixing = (offsets[1:] * offsets[:-1]).sum(0) < NEARLY_INDEPENDENT * (offsets**2).sum(0)
    return bool(is_mixing.all() and not (stats["diverging"] | stats["reached_max_treedepth"]).any())


def _require_same_density(density: Density, points: Array, sampled: Array) -> None:
    """The compiled density must be the one that was checked against PyMC's."""
    size = sum(np.abs(term).reshape(len(points), -1).sum(1) for term in density.factors(points).values())
    if not (np.abs(density.log_joint(points) - sampled) <= COMPILED_TOLERANCE * (10 + size)).all():
        raise ModelError(
            "Compiled for NUTS, this model's density is not the one that PyMC gives it. Use 'smc' or pm.sample, and "
            "please report the model."
        )
