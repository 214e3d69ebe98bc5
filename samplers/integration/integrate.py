"""Choose a route to an integral, look for what it may have missed, and say how far it can be trusted.

With few parameters, importance sampling comes first. Otherwise, or if it cannot vouch for itself:

1. SMC from the prior explores. It finds the modes, and gives a rough estimate that owes nothing to a fit.
2. A proposal is fitted to the draws, and a bridge between the two is refined.
3. If there are several modes, fresh runs of SMC search until one finds nothing that the proposal lacks.
4. If no proposal comes close, SMC from the best one closes the gap.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from bayesmodels.samplers.base import Array, Count, ModelError, Positive
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.integration.budget import SECONDS_PER_OPERATION, Budget
from bayesmodels.samplers.integration.exploration import ISLANDS, Explorer
from bayesmodels.samplers.integration.given_draws import given_draws
from bayesmodels.samplers.integration.hamiltonian import Particles, move
from bayesmodels.samplers.integration.importance import CannotVouch, importance
from bayesmodels.samplers.integration.integrand import Integrand, Target
from bayesmodels.samplers.integration.necks import mass_beyond_the_draws
from bayesmodels.samplers.integration.refiner import MIN_OVERLAPPING, Refiner
from bayesmodels.samplers.integration.tempering import Run, temper
from bayesmodels.samplers.numerics.sobol import REPLICATES
from bayesmodels.samplers.results import Evidence, Solution, doubted
from bayesmodels.samplers.starts import nowhere_positive
from bayesmodels.samplers.weights import disagreement, effective_size, pooled, resample

MIN_AGREEING = 6  # runs of SMC that carry the estimate. The spread of fewer is no error bar
QUICK_SWEEP = 384  # draws of the prior with which a study's fit is first tried
IMPRECISE = 0.1  # an error that is reported even if no tolerance was asked for

type Start = Literal["prior", "reference"]


def within_budget(
    density: Density,
    rng: np.random.Generator,
    method: str,
    usual_tolerance: float,
    quick: bool = False,
    progressbar: bool = False,
    *,
    idata: object = None,
    tolerance: Positive | None = None,
    budget: Positive | None = None,
    start: Start = "reference",
    draws: Count = 1000,
) -> Solution:
    """A density's integral, under the user's options. It is doubted if it is less precise than they asked."""
    with Budget.for_model(density.size, budget, progressbar) as allowed:
        integrand = Integrand(density, allowed)
        given = None if idata is None or not integrand.size else given_draws(integrand, idata)
        aim = tolerance or usual_tolerance
        solution = integrate(integrand, rng, method, aim, given=given, start=start, draws=draws, quick=quick)
    found, limit = solution.evidence, tolerance or IMPRECISE
    if found is None or found.warnings or found.mcse <= limit:
        return solution
    doubt = f"The budget ran out at an error of {found.mcse:.2g}, above {limit:g}. Give a larger budget=."
    return doubted(solution, (doubt,))


@np.errstate(all="ignore")  # far out in a proposal's tails, overflow is ordinary and means zero weight
def integrate(
    integrand: Integrand,
    rng: np.random.Generator,
    method: str,
    tolerance: float,
    *,
    given: Array | None = None,
    start: Start = "reference",
    draws: int = 1000,
    quick: bool = False,
) -> Solution:
    """The log integral and posterior points. ``given`` holds the user's draws, by chain, draw and coordinate."""
    solution = None if integrand.size else _by_enumeration(integrand, draws)
    if solution is None and method in ("auto", "importance") and given is None:
        try:
            solution = _by_importance(integrand, rng, tolerance, draws, quick)
        except CannotVouch as cause:
            if method == "importance":
                raise ModelError(f"Importance sampling cannot vouch for its answer: {cause}. Use 'auto'.") from None
    solution = solution or _by_bridge(integrand, rng, method, tolerance, given, start, draws, quick)
    return replace(solution, points=integrand.complete(solution.points[0], rng)[None])


def _by_enumeration(integrand: Integrand, draws: int) -> Solution:
    log_z = float(integrand.terms(np.empty((1, 0))).log_joint[0])
    if log_z == -np.inf:
        raise nowhere_positive(integrand.density)
    evidence = Evidence(log_z=log_z, mcse=0.0, method="enumeration", kind="exact")
    return Solution(points=np.empty((1, draws, 0)), evidence=evidence)


def _by_importance(
    integrand: Integrand, rng: np.random.Generator, tolerance: float, draws: int, quick: bool
) -> Solution:
    if quick:
        with suppress(CannotVouch):
            return importance(integrand, rng, tolerance, QUICK_SWEEP, draws)
    return importance(integrand, rng, tolerance, int(np.clip(1e8 / integrand.work, 1024, 2**15)), draws)


def _by_bridge(
    integrand: Integrand,
    rng: np.random.Generator,
    method: str,
    tolerance: float,
    given: Array | None,
    start: str,
    draws: int,
    quick: bool,
) -> Solution:
    budget = integrand.budget
    explorer = Explorer(integrand, rng, careful=start == "prior", quick=quick)
    refiner = Refiner(integrand, explorer.chains() if given is None else given, rng)
    budget.spent = min(budget.spent, budget.seconds / 3)  # however long that took, the estimate gets its share
    refiner.reach(max(10 * tolerance, 0.02), reserve=budget.left / 2)
    missing = explorer.complete(refiner, has_seen_search=given is None)

    is_out_of_reach = method == "auto" and refiner.cost_to_reach(tolerance) > 100 * max(budget.left, 1)
    refiner.reach(tolerance, reserve=0.7 * budget.left if method == "smc" or is_out_of_reach else 0)
    evidence, points = _bridge_evidence(refiner), refiner.bridge.draws().reshape(-1, integrand.size)
    pilot = explorer.runs[-1]
    if method == "smc" or (method == "auto" and (evidence.warnings or (is_out_of_reach and evidence.mcse > tolerance))):
        target = explorer.origin if start == "prior" else refiner.bridge.warped
        pilot = pilot if start == "prior" else temper(target, ISLANDS, explorer.each, rng, fit_metric=False)
        other, particles = _anneal(target, pilot, integrand, tolerance, draws, rng)
        if method == "smc" or evidence.warnings or (not other.warnings and other.mcse < evidence.mcse):
            evidence, other, points = other, evidence, particles
        evidence = _cross_checked(evidence, other)

    from_prior, error = explorer.estimate
    if missing:
        doubt = "The posterior may have more modes than were found. Raise the budget, or order exchangeable parameters."
        evidence = _doubted(evidence, doubt, max(3 * missing, from_prior - evidence.log_z))
    elif explorer.excess(evidence.log_z, evidence.mcse) > 1:
        doubt = (
            f"SMC from the prior gave {from_prior:.2f} ± {error:.2g}, so part of the posterior may be missing. "
            "Raise the budget."
        )
        evidence = _doubted(evidence, doubt, from_prior - evidence.log_z)
    share, scale = mass_beyond_the_draws(integrand, points[:: -(-len(points) // 2000)], evidence.log_z)
    if share:
        doubt = f"The draws stop short in a funnel along {scale}. Write its terms as mean + scale * z, or bound it."
        evidence = _doubted(evidence, doubt, np.log1p(share))
    found = {
        "modes": refiner.bridge.warped.proposal.modes,
        "from_prior": from_prior,
        "from_prior_mcse": error,
    }
    rows = rng.permutation(max(len(points), draws))[:draws] % len(points)
    return Solution(
        points=points[rows][None],
        evidence=replace(evidence, diagnostics=evidence.diagnostics | found),
        path=pd.DataFrame([(stage.beta, len(stage.tunings)) for stage in pilot.schedule], columns=["beta", "moves"]),
        warnings=evidence.warnings,
    )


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
