"""The evidence is the integral of prior times likelihood, divided by the mass of the prior.

That mass is 1 for ordinary priors. For the suspects of ``hazards.py`` it is known, or else measured by the
same machinery as the evidence itself. A mass that depends on another variable cannot be divided out,
because normalising for each of its values and normalising overall are two different models.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.integration.budget import Aim, Budget
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.integration.integrate import integrate
from bayesmodels.samplers.integration.overflow import (
    NEGLIGIBLE,
    refuse_undefined_likelihood,
    share_near_limits,
    undefined_on,
)
from bayesmodels.samplers.recognition.factor_graph import FactorGraph
from bayesmodels.samplers.recognition.hazards import (
    atom_refusal,
    can_be_invalid,
    is_custom_within,
    is_simplex,
    refuse_hazards,
    suspects,
)
from bayesmodels.samplers.recognition.known_masses import known_log_mass
from bayesmodels.samplers.recognition.observations import observed_by
from bayesmodels.samplers.recognition.sum_product import propagate
from bayesmodels.samplers.recognition.supports import support
from bayesmodels.samplers.results import Solution
from bayesmodels.samplers.starts import scattered_points
from bayesmodels.samplers.weights import STANDARD_ERRORS

type Mass = tuple[float, float]
"""A log mass and its standard error."""

DRAWS = 4000
MAX_SECONDS = 10  # for measuring one mass
ROUGHEST_MASS = 0.05  # nats of error, beyond which a mass is not taken as measured
HUGE, TINY = 1e30, 1e-100  # no parameter that means anything is of such a size
# Draws of the prior at which a costly likelihood is tried. What these can miss is small beside the method's own error.
SCREENED = {"exact": 250, "estimate": 1000, "lower bound": 64, "approximation": 64}
ROUNDING = 1e-6  # by which probabilities typed in single precision may miss a sum of 1
MAX_AXES = 16


def prior_mass(density: Density, rng: np.random.Generator, tolerance: float = 0.002) -> Mass:
    """The prior's log mass, or a ``ModelError`` that says why the model has no evidence."""
    refuse_hazards(density)
    if can_be_invalid(density):
        _refuse_undefined_prior(density, rng)
    shaped = set().union(*[density.parents[name] for name in density.prior if name not in density.names])
    masses = [_mass_of(density, name, rng, tolerance) for name in suspects(density) if name not in shaped]
    if density.prior != density.names:
        names = ", ".join(repr(name) for name in density.prior if name not in density.names)
        masses = [_measure(Integrand(density.only(density.prior), _budget(density)), names, rng, tolerance)]
    return sum(mass for mass, _ in masses), float(np.hypot.reduce([0, *[error for _, error in masses]]))


def normalise(solution: Solution, density: Density, mass: Mass | None, rng: np.random.Generator) -> Solution:
    """Divide a solution's evidence by the prior's mass. Without a mass, withhold all that depends on it."""
    shifts = {"free_energy": -1, "complexity": 1}
    if mass is None or solution.evidence is None:
        diagnostics = {name: x for name, x in solution.diagnostics.items() if not name.startswith(tuple(shifts))}
        return replace(solution, evidence=None, diagnostics=diagnostics)
    if density.size and not solution.is_defined_on_prior:
        refuse_undefined_likelihood(density, solution.points[0], rng, SCREENED[solution.evidence.kind])
    is_sampled = solution.evidence.kind == "estimate" or solution.evidence.method == "grid"
    unsure = share_near_limits(density, solution.points[0]) if is_sampled else 0.0
    (log_mass, error), evidence, path = mass, solution.evidence, solution.path
    error = float(np.hypot(error, unsure))
    evidence = replace(evidence, **observed_by(density)._asdict())
    if not (error or log_mass):
        return replace(solution, evidence=evidence)
    evidence = replace(
        evidence,
        log_z=evidence.log_z - log_mass,
        mcse=float(np.hypot(evidence.mcse, error)),
        kind="estimate" if evidence.kind == "exact" and error else evidence.kind,
        diagnostics=evidence.diagnostics | {"log_prior_mass": log_mass},
    )
    diagnostics = {name: x + shifts.get(name, 0) * log_mass for name, x in solution.diagnostics.items()}
    if path is not None:
        path = path.assign(**{name: path[name] + sign * log_mass for name, sign in shifts.items() if name in path})
    return replace(solution, evidence=evidence, diagnostics=diagnostics, path=path)


def _budget(density: Density) -> Budget:
    return Budget(min(MAX_SECONDS, density.meter.max_seconds / 6))  # so that most is left for the evidence


def _mass_of(density: Density, name: str, rng: np.random.Generator, tolerance: float) -> Mass:
    """One variable's mass, at several values of whatever its prior depends on."""
    if (log_mass := known_log_mass(density, name)) is not None:
        return log_mass, 0.0
    if name in density.discrete:
        # PyMC's own counts, such as the zero-inflated, are suspects only for atoms that a sum does not miss.
        if is_custom_within(density, name) or support(density, name, scattered_points(density, 1, rng)) is not None:
            _require_unit_sum(density, name, rng, tolerance)
        return 0.0, 0.0
    if is_custom_within(density, name):
        _refuse_atoms(density, name, rng)
    parents = [other for other in density.names if other != name and other in density.parents[name]]
    starts = scattered_points(density, 64, rng)
    rows = [0]
    for parent in parents:  # a low and a high value of each
        rows += list(starts[:, density.slices[parent]].sum(1).argsort()[[6, -7]])
    alone = density.only((name,))
    masses, errors = np.transpose(
        [
            _measure(Integrand(alone, _budget(density), (name,), starts[row]), repr(name), rng, tolerance)
            for row in dict.fromkeys(rows)
        ]
    )
    if (np.abs(masses - masses.mean()) > STANDARD_ERRORS * errors.max() + NEGLIGIBLE).any():
        raise ModelError(
            f"The prior of {name!r} has a mass that changes with {', '.join(map(repr, parents))}, "
            "so the model does not "
            "determine its evidence. Write a normalised prior: for ordered values, a first one plus positive gaps."
        )
    return float(masses.mean()), float(max(np.hypot.reduce(errors) / len(errors), 1e-12))


def _require_unit_sum(density: Density, name: str, rng: np.random.Generator, tolerance: float) -> None:
    """Sum a chain or tree of discrete variables by belief propagation, and anything else by enumeration."""
    graph = FactorGraph(density.only((name,)), "The evidence", (name,))
    sums = [propagate(graph, point) for point in graph.starts[:3]]
    log_mass, error = max(abs(each.log_z) for each in sums), 0.0
    if not sums[0].is_tree:
        log_mass, error = _measure(Integrand(density.only(density.names), _budget(density)), repr(name), rng, tolerance)
    if abs(log_mass) > STANDARD_ERRORS * error + ROUNDING:
        raise ModelError(f"The probabilities of {name!r} do not sum to 1. Normalise its logp, or use a Categorical.")


def _measure(integrand: Integrand, names: str, rng: np.random.Generator, tolerance: float) -> Mass:
    with suppress(ModelError, np.linalg.LinAlgError), np.errstate(all="ignore"):
        if not _runs_on_for_ever(integrand, rng):
            solution = integrate(integrand, rng, "auto", Aim(tolerance))
            assert solution.evidence is not None
            is_extreme = _is_extreme(integrand.density, solution.points[0])
            if not solution.warnings and solution.evidence.mcse < ROUGHEST_MASS and is_extreme.mean() < NEGLIGIBLE / 2:
                return solution.evidence.log_z, solution.evidence.mcse
    raise ModelError(
        f"The prior set by {names} is improper, or its mass could not be measured. Give it a proper prior."
    )


def _is_extreme(density: Density, points: Array) -> Array:
    """An improper prior runs on to the limits of a double, where it only seems to end."""
    sizes = np.abs(np.hstack([x.reshape(len(points), -1) for x in density.constrain(points).values()]))
    return (sizes > HUGE) | ((sizes < TINY) & (sizes > 0))


def _runs_on_for_ever(integrand: Integrand, rng: np.random.Generator) -> bool:
    """Whether, along some axis, each doubling of the distance still adds mass at those limits. That is quick to see."""
    start, distances = integrand.starts(1, rng), 2.0 ** np.r_[0:10, 16:400:16]
    whole = scattered_points(integrand.density, 1, rng).repeat(len(distances), 0)
    for axis, sign in product(rng.permutation(integrand.size)[:MAX_AXES], (1, -1)):
        whole[:, integrand.moving] = points = start + np.outer(sign * distances, np.arange(integrand.size) == axis)
        log_mass = integrand.terms(points).log_joint + np.log(distances)
        is_far = np.logical_or.accumulate(_is_extreme(integrand.density, whole).any(1))
        if not is_far[0] and (log_mass[is_far] > log_mass[~is_far].max() + np.log(NEGLIGIBLE)).any():
            return True
    return False


def _refuse_atoms(density: Density, name: str, rng: np.random.Generator) -> None:
    """Those that the graph does not show, as in a custom ``random``. A log density alone has no atoms."""
    ordered = np.sort(density.prior_draws(DRAWS, rng)[:, density.slices[name]], axis=0)
    if ((ordered[1:] == ordered[:-1]) & np.isfinite(ordered[1:])).sum(0).max() > NEGLIGIBLE * DRAWS:
        raise ModelError(atom_refusal(name))


def _refuse_undefined_prior(density: Density, rng: np.random.Generator) -> None:
    """A draw that is NaN though all before it are finite came from invalid parameters, not from an overflow."""
    draws = density.prior_draws(DRAWS // 4, rng)
    is_finite, doubtful = np.ones(len(draws), bool), suspects(density)
    for rv in density.model.free_RVs:
        own = draws[:, density.slices[rv.name]]
        can_underflow = is_simplex(density, rv.name)
        is_undefined = np.isnan(own).any(1) & ~np.isinf(own).any(1)
        if rv.name in doubtful and len(draws):  # its transform may have cut the draw off, so ask its density
            moved = draws.copy()
            moved[:, density.slices[rv.name]] = density.initial_point[density.slices[rv.name]]
            term = density.factors(np.nan_to_num(moved), (rv.name,))[rv.name]
            is_undefined = np.isnan(term).reshape(len(draws), -1).any(1)
        share = (is_finite & is_undefined).sum() / (DRAWS // 4)
        if share > 2 * NEGLIGIBLE and not can_underflow:
            raise ModelError(undefined_on(rv.name, share))
        is_finite &= (np.abs(own) < 500).all(1) if density.model.rvs_to_transforms[rv] else np.isfinite(own).all(1)
