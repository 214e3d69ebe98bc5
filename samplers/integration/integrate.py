"""Choose a route to an integral, from the most particular to the most general. Each checks its own answer.

1. If many parameters are effects under a few hyperparameters, ``effects`` integrates them out.
2. If there are few parameters, or gradients are dear, ``importance`` samples them.
3. Otherwise, or where those cannot vouch for their answer, ``bridging`` explores the whole posterior.
"""

from dataclasses import dataclass, replace

import numpy as np

from bayesmodels.samplers.base import Array, Count, ModelError, Positive
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.integration.bridging import Start, by_bridge
from bayesmodels.samplers.integration.budget import Aim, Budget, default_seconds
from bayesmodels.samplers.integration.effects.nesting import nested
from bayesmodels.samplers.integration.given_draws import given_draws
from bayesmodels.samplers.integration.importance.lookout import searched, with_doubts
from bayesmodels.samplers.integration.importance.pool import Estimate
from bayesmodels.samplers.integration.importance.sampler import FEW_PARAMETERS, MAX_PARAMETERS, CannotVouch, Sampler
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.integration.necks import mass_beyond_the_draws
from bayesmodels.samplers.integration.ordering import without_order_constraints
from bayesmodels.samplers.recognition.effects import find_effects
from bayesmodels.samplers.results import Evidence, Solution, doubted
from bayesmodels.samplers.starts import nowhere_positive
from bayesmodels.samplers.weights import disagreement

IMPRECISE = 0.1  # an error that is reported even if no tolerance was asked for


@dataclass(frozen=True)
class GivenUp:
    """Why a route gave up, a log evidence that it found to be surely there, and points for the next to start from."""

    cause: str = ""
    at_least: float = -np.inf
    near: Array | None = None

    def checking(self, solution: Solution) -> Solution:
        found = solution.evidence
        assert found is not None
        if found.log_z > self.at_least or not (gap := disagreement(self.at_least - found.log_z, found.mcse, 0)):
            return solution
        doubt = f"Importance sampling found at least {self.at_least:.2f}, so part of the posterior is missing."
        return doubted(replace(solution, evidence=replace(found, mcse=2 * gap)), (doubt,))


def within_budget(
    density: Density,
    rng: np.random.Generator,
    method: str,
    usual: Aim,
    progressbar: bool = False,
    *,
    idata: object = None,
    tolerance: Positive | None = None,
    budget: Positive | None = None,
    max_calls: Count | None = None,
    start: Start = "reference",
    draws: Count = 1000,
) -> Solution:
    """A density's integral, under the user's options. It is doubted if it is less precise than they asked."""
    with Budget(budget or default_seconds(density.size), progressbar, density.meter) as allowed:
        integrand = Integrand(density, allowed)
        given = None if idata is None or not integrand.size else given_draws(integrand, idata)
        aim = replace(usual, tolerance=tolerance, enough=0.0) if tolerance else usual
        solution = integrate(integrand, rng, method, aim, given=given, start=start, draws=draws)
    found, limit = solution.evidence, tolerance or IMPRECISE
    if found is None or found.warnings or found.mcse <= limit:
        return solution
    cure = "Raise max_calls=" if max_calls else "Give a larger budget="
    return doubted(solution, (f"The budget ran out at an error of {found.mcse:.2g}, above {limit:g}. {cure}.",))


@np.errstate(all="ignore")  # far out in a proposal's tails, overflow is ordinary and means zero weight
def integrate(
    integrand: Integrand,
    rng: np.random.Generator,
    method: str,
    aim: Aim,
    *,
    given: Array | None = None,
    start: Start = "reference",
    draws: int = 1000,
) -> Solution:
    """The log integral and posterior points. ``given`` holds the user's draws, by chain, draw and coordinate."""
    if not integrand.size:
        solution = _by_enumeration(integrand, draws)
    else:
        is_free = given is None and method == "auto"
        plain, integrand = integrand, without_order_constraints(integrand, rng) if given is None else integrand
        found = _by_effects(integrand, rng, aim, draws) if is_free and integrand is plain else GivenUp()
        if isinstance(found, GivenUp) and (method == "importance" or (is_free and _suits_importance(integrand))):
            found = _by_importance(integrand, rng, aim, draws)
        if isinstance(found, Solution):
            solution = found
        elif method == "importance":
            raise ModelError(f"Importance sampling cannot vouch for its answer: {found.cause}. Use 'auto'.")
        else:
            solution = found.checking(by_bridge(integrand, rng, method, aim, given, start, draws, found.near))
    return replace(solution, points=integrand.complete(solution.points[0], rng)[None])


def _suits_importance(integrand: Integrand) -> bool:
    return integrand.size <= (MAX_PARAMETERS if integrand.is_slow_to_bridge else FEW_PARAMETERS)


def _by_enumeration(integrand: Integrand, draws: int) -> Solution:
    log_z = float(integrand.terms(np.empty((1, 0))).log_joint[0])
    if log_z == -np.inf:
        raise nowhere_positive(integrand.density)
    evidence = Evidence(log_z=log_z, mcse=0.0, method="enumeration", kind="exact")
    return Solution(points=np.empty((1, draws, 0)), evidence=evidence)


def _by_effects(integrand: Integrand, rng: np.random.Generator, aim: Aim, draws: int) -> Solution | GivenUp:
    if not (FEW_PARAMETERS < integrand.size == integrand.density.size and (effects := find_effects(integrand.density))):
        return GivenUp()
    try:
        found, points = nested(integrand, effects, aim, draws, rng)
    except (CannotVouch, np.linalg.LinAlgError) as cause:
        return GivenUp(str(cause), near=cause.near if isinstance(cause, CannotVouch) else None)
    return _solution(found, points, effects=len(effects.columns))


def _by_importance(integrand: Integrand, rng: np.random.Generator, aim: Aim, draws: int) -> Solution | GivenUp:
    sampler = None
    try:
        sampler = Sampler(integrand, aim, rng)
        searched(sampler)
        found = with_doubts(sampler.refine(aim), sampler)
        if len(sampler.stage.q.parts[0].bells) > 1 and not integrand.is_costly:  # so one bell did not fit
            share, scale = mass_beyond_the_draws(integrand, sampler.draws(2000), found.log_z)
            if share:
                raise CannotVouch(f"the draws stop short in a funnel along {scale}")
    except (CannotVouch, np.linalg.LinAlgError) as cause:
        return GivenUp(str(cause), sampler.pool.at_least() if sampler else -np.inf)
    # A sum over discrete variables can hide a NaN.
    is_defined = bool(np.isfinite(sampler.sweep.log_joint).all()) and not integrand.density.discrete
    return replace(_solution(found, sampler.draws(draws)), is_defined_on_prior=is_defined)


def _solution(found: Estimate, points: Array, **diagnostics: float) -> Solution:
    diagnostics = {"ess": found.effective, **diagnostics}
    evidence = Evidence(
        log_z=found.log_z, mcse=found.mcse, method="importance", kind="estimate", diagnostics=diagnostics
    )
    return doubted(Solution(points=points[None], evidence=evidence), found.doubts)
