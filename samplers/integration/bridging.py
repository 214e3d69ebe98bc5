"""The route for any posterior: explore it by SMC, fit a proposal to the draws, and refine a bridge between the two.

1. SMC from the prior finds the modes, and gives a rough estimate that owes nothing to a fit.
2. A proposal is fitted to the draws, and a bridge is brought to a rough precision.
3. Climbs and fresh runs of SMC search until they find nothing that the proposal lacks.
4. The bridge is refined. If no proposal comes close, SMC from the best one closes the gap.
"""

from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.integration.budget import SECONDS_PER_OPERATION, Aim
from bayesmodels.samplers.integration.exploration import ISLANDS, Explorer
from bayesmodels.samplers.integration.hamiltonian import Particles, move
from bayesmodels.samplers.integration.integrand import Integrand, Target
from bayesmodels.samplers.integration.necks import mass_beyond_the_draws
from bayesmodels.samplers.integration.refiner import MIN_OVERLAPPING, Refiner
from bayesmodels.samplers.integration.tempering import Run, temper
from bayesmodels.samplers.numerics.sobol import REPLICATES
from bayesmodels.samplers.results import Evidence, Solution
from bayesmodels.samplers.weights import disagreement, effective_size, pooled, resample

type Start = Literal["prior", "reference"]

ROUGH = 0.02  # nats of error at which the search begins
CHECKED_DRAWS = 2000  # from which a neck is looked for
MIN_FOR_SMC = 1.5  # times what a search took
MIN_AGREEING = 6  # runs of SMC that carry the estimate. The spread of fewer is no error bar


def by_bridge(
    integrand: Integrand,
    rng: np.random.Generator,
    method: str,
    aim: Aim,
    given: Array | None,
    start: Start,
    draws: int,
    near: Array | None = None,
) -> Solution:
    """``given`` holds draws of the posterior. Points ``near`` it take the prior's place, where that is too far away."""
    budget = integrand.budget
    explorer = Explorer(integrand, rng, aim, careful=start == "prior", near=near)
    refiner = Refiner(integrand, explorer.chains() if given is None else given, rng)
    rough = max(10 * aim.tolerance, ROUGH)
    refiner.reach(rough, reserve=0.93 * budget.left)  # briefly, as a peak that is half missed can cost much
    if mounds := explorer.missed_peaks(refiner):
        refiner.add_peaks(mounds)
    explorer.search_one_alias(refiner, mounds)
    refiner.reach(rough, reserve=budget.left / 2)
    missing = explorer.complete(refiner, has_seen_search=given is None)
    tolerance = aim.likely(refiner.solved.mcse, budget.spent)
    needs_smc = method == "smc" or (method == "auto" and refiner.solved.overlap < MIN_OVERLAPPING)
    refiner.reach(tolerance, reserve=0.7 * budget.left * needs_smc)

    evidence, points = _bridge_evidence(refiner), refiner.bridge.draws().reshape(-1, integrand.size)
    if explorer.was_rushed and evidence.warnings:  # so nothing says how far off it is
        mass_beyond_the_draws(integrand, _thinned(points), evidence.log_z)  # it may know why
        raise ModelError("The budget ran out before the chains had reached the posterior. Give a larger budget=.")
    pilot = explorer.runs[-1]
    if method == "smc" or (method == "auto" and evidence.warnings and budget.left > MIN_FOR_SMC * explorer.cost):
        target = explorer.origin if start == "prior" else refiner.bridge.warped
        if start == "reference":
            pilot = temper(target, ISLANDS, explorer.each, rng, fit_metric=False, spare=budget.spare(0.25))
        by_smc, particles = _anneal(target, pilot, integrand, tolerance, draws, rng)
        if start == "reference" and not evidence.warnings:  # what the proposal misses, SMC from it may miss too
            by_smc = replace(by_smc, mcse=float(np.hypot(by_smc.mcse, refiner.solved.unmeasured)))
        # Both estimators err by missing mass, so of two that disagree, the higher is the better.
        is_lower = by_smc.log_z < evidence.log_z and disagreement(by_smc.log_z - evidence.log_z, by_smc.mcse, 0)
        if method == "auto" and is_lower and refiner.solved.overlap > MIN_OVERLAPPING:
            evidence = _cross_checked(evidence, by_smc)
        else:
            evidence, points = _cross_checked(by_smc, evidence), particles

    evidence = _with_doubts_of_search(evidence, explorer, missing, _thinned(points))
    from_prior, error = explorer.estimate
    found = {"modes": refiner.bridge.warped.proposal.modes, "from_prior": from_prior, "from_prior_mcse": error}
    rows = rng.permutation(max(len(points), draws))[:draws] % len(points)
    return Solution(
        points=points[rows][None],
        evidence=replace(evidence, diagnostics=evidence.diagnostics | found),
        path=pd.DataFrame([(stage.beta, len(stage.tunings)) for stage in pilot.schedule], columns=["beta", "moves"]),
        warnings=evidence.warnings,
    )


def _with_doubts_of_search(evidence: Evidence, explorer: Explorer, missing: float, points: Array) -> Evidence:
    """``missing`` is the share of the posterior in modes that were found too rarely to be all that there are."""
    integrand, (from_prior, error) = explorer.integrand, explorer.estimate
    if missing:
        # No evidence exceeds the highest likelihood. A mode that was never found may be as much higher again.
        headroom = integrand.terms(points).log_likelihood.max() - evidence.log_z
        doubt = "The posterior may have more modes than were found. Raise the budget, or order exchangeable parameters."
        evidence = _doubted(evidence, doubt, max(missing * max(headroom, 3), from_prior - evidence.log_z))
    elif explorer.excess(evidence.log_z, evidence.mcse) > 1:
        doubt = (
            f"SMC from the prior gave {from_prior:.2f} ± {error:.2g}, so part of the posterior may be missing. "
            "Raise the budget."
        )
        evidence = _doubted(evidence, doubt, from_prior - evidence.log_z)
    share, scale = mass_beyond_the_draws(integrand, points, evidence.log_z)
    if share:
        doubt = f"The draws stop short in a funnel along {scale}. Write its terms as mean + scale * z, or bound it."
        evidence = _doubted(evidence, doubt, np.log1p(share))
    return evidence


def _thinned(points: Array) -> Array:
    return points[:: -(-len(points) // CHECKED_DRAWS)]


def _bridge_evidence(refiner: Refiner) -> Evidence:
    solved = refiner.solved
    diagnostics = {"overlap": solved.overlap}
    evidence = Evidence(log_z=solved.log_z, mcse=solved.mcse, method="bridge", kind="estimate", diagnostics=diagnostics)
    if solved.overlap < MIN_OVERLAPPING:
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
    leapfrog_steps = sum(2 + tuning.duration / tuning.step for stage in schedule[:-1] for tuning in stage.tunings)
    affordable = max(budget.left, 0) / 4 / ((1 + 4 * leapfrog_steps) * 2 * integrand.work * SECONDS_PER_OPERATION)
    each = int(np.clip(min(affordable, 2**20 / target.size) / REPLICATES, 16, 1024))
    quick = (*schedule[:-1], replace(schedule[-1], tunings=()))  # the last moves do nothing for the estimate
    log_z = np.empty(0)
    while not log_z.size or (budget.left > 0 and pooled(log_z)[1] > tolerance):
        last = temper(target, REPLICATES, each, rng, schedule=quick)
        log_z = np.append(log_z, last.log_z)
        budget.activity = f"SMC, error {pooled(log_z)[1]:.2g}"

    particles = Particles.at(target, last.points[resample(last.log_z.repeat(each), draws, rng)], 1.0)
    for tuning in schedule[-1].tunings * 2:
        particles = move(target, particles, 1.0, tuning, rng)[0]
    value, error = pooled(log_z)
    evidence = Evidence(log_z=value, mcse=error, method="smc", kind="estimate", diagnostics={"stages": len(schedule)})
    if effective_size(log_z) < MIN_AGREEING:
        doubt = "Independent runs of SMC disagree widely. Raise the budget, or reparameterise."
        evidence = _doubted(evidence, doubt, max(log_z[np.isfinite(log_z)].var() / 2, 1))
    return evidence, target.to_model(particles.points)


def _cross_checked(evidence: Evidence, other: Evidence) -> Evidence:
    if gap := disagreement(evidence.log_z - other.log_z, evidence.mcse, other.mcse):
        doubt = (
            f"{evidence.method} and {other.method} ({other.log_z:.3f} ± {other.mcse:.2g}) disagree. Raise the budget."
        )
        return _doubted(evidence, doubt, gap)
    return replace(evidence, diagnostics=evidence.diagnostics | {other.method: other.log_z})


def _doubted(evidence: Evidence, doubt: str, error: float) -> Evidence:
    """Widen the error bar to what the doubt allows, so that nobody is misled by the number alone."""
    return replace(evidence, mcse=float(max(evidence.mcse, error)), warnings=(*evidence.warnings, doubt))
