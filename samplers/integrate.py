"""Choose a route to an integral, look for what it may have missed, and say how far it can be trusted.

With few parameters, importance sampling comes first. Otherwise, or if it cannot vouch for itself:

1. SMC from the prior explores. It finds the modes, and gives a rough estimate that owes nothing to a fit.
2. A proposal is fitted to the draws, and a bridge between the two is refined.
3. If there are several modes, fresh runs of SMC search until one finds nothing that the proposal lacks.
4. If no proposal comes close, SMC from the best one closes the gap.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from bayesmodels.samplers.budget import SECONDS_PER_OPERATION
from bayesmodels.samplers.errors import ModelError
from bayesmodels.samplers.hamiltonian import Particles, move, settle
from bayesmodels.samplers.importance import MOST_PARAMETERS, importance
from bayesmodels.samplers.integrand import Integrand, Target
from bayesmodels.samplers.proposal import Warped, broad_proposal
from bayesmodels.samplers.refine import FEWEST_OVERLAPPING, Refiner, fitting_draws
from bayesmodels.samplers.results import Array, Evidence, Solution
from bayesmodels.samplers.tempering import Run, temper
from bayesmodels.samplers.weights import REPLICATES, effective_size, normalised, pooled, resample

ISLANDS = 8
CLEAR = 4  # standard errors at which two estimates disagree


def integrate(
    integrand: Integrand,
    rng: np.random.Generator,
    method: str,
    tolerance: float,
    *,
    given: Array | None = None,
    start: str = "reference",
    draws: int = 1000,
    quick: bool = False,
) -> Solution:
    """The log integral and posterior points. ``given`` holds the user's draws, by chain, draw and coordinate."""
    if not tolerance > 0:
        raise ValueError(f"tolerance must be a positive number of nats, not {tolerance!r}.")
    if start not in ("prior", "reference"):
        raise ValueError(f"start must be 'prior' or 'reference', not {start!r}.")
    with np.errstate(all="ignore"):  # far out in a proposal's tails, overflow is ordinary and means zero weight
        if not integrand.size:
            log_z = float(np.add(*integrand.terms(np.empty((1, 0))))[0])
            if log_z == -np.inf:
                raise integrand.density.nowhere_positive()
            evidence = Evidence(log_z=log_z, mcse=0.0, method="enumeration", kind="exact")
            solution = Solution(points=np.empty((1, draws, 0)), evidence=evidence)
        else:
            found: Solution | str = "it serves up to 8 parameters"
            if method in ("auto", "importance") and given is None and integrand.size <= MOST_PARAMETERS:
                integrand.terms(integrand.starts(1, rng)) if not quick else None
                sweep = 384 if quick else int(np.clip(1e8 / integrand.work, 1024, 2**15))
                found = importance(integrand, rng, tolerance, sweep, draws)
            if isinstance(found, str) and method == "importance":
                raise ModelError(f"Importance sampling cannot vouch for its answer: {found}. Use 'auto'.")
            solution = _by_bridge(integrand, rng, method, tolerance, given, start, draws) if isinstance(found, str) else found
        assert solution.points is not None
        return replace(solution, points=integrand.complete(solution.points[0], rng)[None])


def _by_bridge(
    integrand: Integrand, rng: np.random.Generator, method: str, tolerance: float, given: Array | None, start: str, draws: int
) -> Solution:
    budget = integrand.budget
    origin = _origin(integrand, rng)
    each, is_dear = _particles_per_island(integrand)
    hasty = is_dear and start != "prior"
    surplus = int(np.clip(min(2**21 / integrand.size, 2e9 / integrand.work) / (ISLANDS * each), 1, 64)) if start != "prior" else 1
    budget.activity = "Exploring from the prior"
    before = budget.spent
    runs = [temper(origin, ISLANDS, each, rng, hasty=hasty, surplus=surplus)]
    run_cost = budget.spent - before
    refiner = Refiner(integrand, _continue_chains(origin, runs[0], integrand, rng) if given is None else given, rng)
    budget.spent = min(budget.spent, budget.seconds / 3)  # however long that took, the estimate gets its share
    refiner.reach(max(10 * tolerance, 0.02), reserve=budget.left / 2)

    # Search until a run whose particles the proposal has not seen finds nothing new.
    missed, is_checked = 0.0, False
    for search in range(8):
        is_suspect = len(refiner.bridge.warped.proposal.flows) > 1 or _exceeds(runs, refiner) or missed > 0
        if given is None or search:
            if not is_suspect or (is_checked and not missed) or (search and budget.left < 2 * run_cost):
                break
            budget.activity = "Searching for more modes"
            if search and budget.left > 8 * run_cost:
                each, run_cost = 2 * each, 2 * run_cost
            runs.append(temper(origin, ISLANDS, each, rng, hasty=hasty, surplus=surplus))
        missed, is_checked = _missed_share(origin, runs[-1], refiner), len(runs) > 1
        if missed:
            known, found = refiner.bridge.draws(), _continue_chains(origin, runs[-1], integrand, rng)
            length = min(known.shape[1], found.shape[1])
            refiner.refit(np.vstack([known[:, -length:], found[:, -length:]]))
            refiner.reach(max(10 * tolerance, 0.02), reserve=budget.left * 0.7)
        missed = missed or _rarely_found_share(origin, runs, refiner)

    is_out_of_reach = method == "auto" and refiner.cost_to_reach(tolerance) > 20 * max(budget.left, 1)
    refiner.reach(tolerance, reserve=budget.left * 0.7 if method == "smc" or is_out_of_reach else 0)
    evidence, points = _bridge_evidence(refiner), refiner.bridge.draws().reshape(-1, integrand.size)
    schedule = runs[0].schedule
    if method == "smc" or (method == "auto" and (evidence.warnings or (is_out_of_reach and evidence.mcse > tolerance))):
        target = origin if start == "prior" else refiner.bridge.warped
        pilot = runs[-1] if start == "prior" else temper(target, ISLANDS, each, rng, fit_metric=False)
        annealed, particles = _anneal(target, pilot, integrand, tolerance, draws, rng)
        if method == "smc" or evidence.warnings or (not annealed.warnings and annealed.mcse < evidence.mcse):
            evidence, annealed, points, schedule = annealed, evidence, particles, pilot.schedule
        evidence = _cross_checked(evidence, annealed)

    from_prior, from_prior_error = pooled(np.concatenate([run.log_z for run in runs]))
    if missed:
        doubt = "Each search found modes that the last had missed, so there may be more. Raise the budget, or order exchangeable parameters."
        evidence = _doubted(evidence, doubt, max(3 * missed, from_prior - evidence.log_z))
    elif from_prior - evidence.log_z > _allowance(from_prior_error, evidence.mcse):
        doubt = f"SMC from the prior gave {from_prior:.2f} ± {from_prior_error:.2g}, so part of the posterior may be missing. Raise the budget."
        evidence = _doubted(evidence, doubt, from_prior - evidence.log_z)
    diagnostics = {"modes": len(refiner.bridge.warped.proposal.flows), "from_prior": from_prior, "from_prior_mcse": from_prior_error}
    evidence = replace(evidence, diagnostics=evidence.diagnostics | diagnostics)
    path = pd.DataFrame({"beta": [stage.beta for stage in schedule], "moves": [len(stage.kernels) for stage in schedule]})
    rows = rng.permutation(max(len(points), draws))[:draws] % len(points)
    return Solution(points=points[rows][None], evidence=evidence, path=path, warnings=evidence.warnings)


def _origin(integrand: Integrand, rng: np.random.Generator) -> Target:
    """The path from the prior if PyMC's draws follow it, and otherwise from something as broad."""
    points = integrand.prior_draws(2048, rng)
    starts = integrand.starts(2048, rng) if points is None else points
    if not np.isfinite(np.add(*integrand.terms(starts[:256]))).any():
        starts, points = integrand.density.near_initial_point(2048, rng)[:, integrand.moving], None
    return Warped(integrand, broad_proposal(starts)) if points is None else integrand


def _particles_per_island(integrand: Integrand) -> tuple[int, bool]:
    """As many as a tenth of the budget buys, but enough to learn correlations; and whether that is far more."""
    cost = (3 + 3 * integrand.size**0.5) * 50 * (integrand.work + 40 * integrand.size) * SECONDS_PER_OPERATION
    fewest = max(128, 3.2 * integrand.size if integrand.size <= 300 else 0)
    affordable = 0.1 * integrand.budget.seconds / cost
    return int(np.ceil(np.clip(affordable, fewest, 2048) / 32)) * 32 // ISLANDS, 3 * affordable < fewest


def _continue_chains(origin: Target, run: Run, integrand: Integrand, rng: np.random.Generator) -> Array:
    """Posterior draws by chain, from the last particles of a run."""
    particles = Particles.at(origin, run.points, 1.0)
    # An island that ended somewhere else, with far less mass, holds nothing of the posterior.
    heights = np.median((particles.log_start + particles.log_ratio).reshape(len(run.log_z), -1), axis=1)
    is_elsewhere = np.abs(heights - heights[run.log_z.argmax()]) > 5 + 2 * integrand.size**0.5
    is_lost = is_elsewhere & (run.log_z < 2 * np.quantile(run.log_z, 0.7, method="higher") - run.log_z.max() - 7)
    if is_lost.any():
        rows = resample(np.where(is_lost, -np.inf, 0).repeat(len(run.points) // len(run.log_z)), len(run.points), rng)
        particles = Particles.at(origin, run.points[rows], 1.0)
    particles, kernel = settle(origin, particles, run.schedule[-1].kernels[-1], integrand.is_global, rng)
    visited = []
    for _ in range(max(-(-fitting_draws(integrand) // len(run.points)), 4)):
        particles, kernel, _ = move(origin, particles, 1.0, kernel, rng)
        visited.append(origin.to_model(particles.points))
    return np.stack(visited, axis=1)


def _missed_share(origin: Target, run: Run, refiner: Refiner) -> float:
    """The share of a run's posterior that lies where the proposal hardly ever draws."""
    x, bridge = origin.to_model(run.points), refiner.bridge
    log_ratio = np.add(*refiner.integrand.terms(x)) - bridge.warped.proposal.log_density(x)
    is_missed = log_ratio > max(np.quantile(bridge.at_posterior, 0.999) + 3, refiner.solved.log_z + 7)
    share = float(normalised(run.log_z) @ is_missed.reshape(len(run.log_z), -1).mean(1))
    return share if share > 0.002 else 0.0


def _rarely_found_share(origin: Target, runs: list[Run], refiner: Refiner) -> float:
    """The weight of the modes that few islands reached. It estimates that of those which none did (Good, 1953)."""
    proposal = refiner.bridge.warped.proposal
    if len(proposal.flows) == 1:
        return 0.0
    islands = [x for run in runs for x in np.split(proposal.joint(origin.to_model(run.points)).argmax(0), ISLANDS)]
    visits = np.bincount(np.concatenate([np.unique(x) for x in islands]), minlength=len(proposal.flows))
    share = float(np.isin(refiner.bridge.chains.points[:, -1], np.flatnonzero(visits < 3)).mean())
    return share if share > 0.01 else 0.0


def _allowance(error: float, other_error: float) -> float:
    """How far a rough SMC estimate may exceed the truth. It is unbiased, so by a factor c with a chance below 1 / c."""
    return CLEAR * np.hypot(error, other_error) + 0.02 + (4 if error > 0.5 else 0)


def _exceeds(runs: list[Run], refiner: Refiner) -> bool:
    log_z, error = pooled(np.concatenate([run.log_z for run in runs]))
    return bool(log_z - refiner.solved.log_z > 0.6 * _allowance(error, refiner.solved.mcse))


def _bridge_evidence(refiner: Refiner) -> Evidence:
    solved = refiner.solved
    diagnostics = {"overlap": solved.overlap}
    evidence = Evidence(log_z=solved.log_z, mcse=solved.mcse, method="bridge", kind="estimate", diagnostics=diagnostics)
    if solved.overlap < FEWEST_OVERLAPPING:
        doubt = "No proposal came close enough to the posterior for a bridge. Raise the budget, or reparameterise."
        return _doubted(evidence, doubt, refiner.bridge.at_posterior.mean() - solved.log_z)
    if refiner.discord:
        return _doubted(evidence, "The chains had not settled on the posterior. Raise the budget.", refiner.discord)
    return evidence


def _anneal(
    target: Target, pilot: Run, integrand: Integrand, tolerance: float, draws: int, rng: np.random.Generator
) -> tuple[Evidence, Array]:
    """Repeat a pilot's schedule, on equal islands, until their mean is precise enough."""
    budget, schedule = integrand.budget, pilot.schedule
    leaps = sum(2 + kernel.duration / kernel.step for stage in schedule[:-1] for kernel in stage.kernels)
    affordable = max(budget.left, 0) / 4 / ((1 + 4 * leaps) * 2 * integrand.work * SECONDS_PER_OPERATION)
    each = int(np.clip(min(affordable, 2**20 / target.size) / REPLICATES, 16, 1024))
    runs = list[Run]()
    while not runs or (budget.left > 0 and pooled(log_z)[1] > tolerance):  # noqa: F821
        # The last moves serve the draws alone, so only the first run makes them.
        runs.append(temper(target, REPLICATES, each, rng, schedule=(*schedule[:-1], replace(schedule[-1], kernels=()))))
        log_z = np.concatenate([run.log_z for run in runs])
        runs[:-1] = [replace(run, points=run.points[:0]) for run in runs[:-1]]
        budget.activity = f"SMC, error {pooled(log_z)[1]:.2g}"

    last = runs[-1]
    particles = Particles.at(target, last.points[resample(last.log_z.repeat(each), draws, rng)], 1.0)
    for kernel in schedule[-1].kernels * 2:
        particles = move(target, particles, 1.0, kernel, rng)[0]
    value, error = pooled(log_z)
    evidence = Evidence(log_z=value, mcse=error, method="smc", kind="estimate", diagnostics={"stages": len(schedule)})
    if effective_size(log_z) < 6:
        doubt = "Independent runs of SMC disagree widely. Raise the budget, or reparameterise."
        evidence = _doubted(evidence, doubt, max(log_z[np.isfinite(log_z)].var() / 2, 1))
    return evidence, target.to_model(particles.points)


def _cross_checked(evidence: Evidence, other: Evidence) -> Evidence:
    gap = abs(evidence.log_z - other.log_z)
    if gap > CLEAR * np.hypot(evidence.mcse, other.mcse) + 1e-3:
        doubt = f"{evidence.method} and {other.method} ({other.log_z:.3f} ± {other.mcse:.2g}) disagree. Raise the budget."
        return _doubted(evidence, doubt, gap)
    return replace(evidence, diagnostics=evidence.diagnostics | {other.method: other.log_z})


def _doubted(evidence: Evidence, doubt: str, error: float) -> Evidence:
    """Widen the error bar to what the doubt allows, so that nobody is misled by the number alone."""
    return replace(evidence, mcse=float(max(evidence.mcse, error)), warnings=(*evidence.warnings, doubt))
