"""Expectation propagation (Minka, 2001), for a Gaussian prior and terms that each see one linear projection.

Each term is stood in for by a *site*, a Gaussian bump along its projection. To improve a site:

1. take it out of q, which leaves the *cavity* distribution;
2. multiply the cavity by the true term, which gives the *tilted* distribution;
3. choose the site that gives q the tilted distribution's mean and variance.

The integrals are one-dimensional, so a grid does them for any term. All sites are updated at once, with damping.

Variational Bayes keeps q out of places where the posterior is not. Matching moments makes q cover the
places where it is, and for probit and logistic regression the result is hard to tell from MCMC.
"""

from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayesmodels.samplers.approximation.free_energy import free_energy
from bayesmodels.samplers.base import Array, Count, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.exponential_families import Normal
from bayesmodels.samplers.numerics.optimise import climb
from bayesmodels.samplers.recognition.conjugacy import MAX_JOINT, Block, normal_readers
from bayesmodels.samplers.recognition.gaussian_prior import LINES, gaussian_names, quadratic_terms
from bayesmodels.samplers.recognition.projections import Projected, projected
from bayesmodels.samplers.results import Evidence, Gaussian, Solution, doubted
from bayesmodels.samplers.starts import near_initial_point, scattered_points
from bayesmodels.samplers.weights import log_mean_exp

SETTLED = 1e-5  # the change in a projection's mean, in its SDs, or in its log variance
MAX_ROUNDS = 500
PATIENCE = 8  # rounds, after which sites that still swing start again from the peak
SWINGING = 0.1  # a change, as for SETTLED
FEW_TERMS = 200
FIRST_RATE, MIN_RATE, MAX_RATE = 0.8, 0.1, 0.9  # the share of each update that is taken
REACH = 3.0  # the grid ends at 2 sinh(3) = 20 standard deviations
MAX_CHECKED = 1e6  # terms times parameters, up to which the free energy is cheap to estimate too


@dataclass(frozen=True)
class Approximation:
    """q: the Gaussian part of the model times a site exp(pull t - precision t² / 2) for each projection t."""

    sites: Array
    """The natural parameters: the pulls (precision times mean), and the precisions."""
    normal: Normal
    means: Array
    variances: Array
    """Of the projections, like ``means``."""

    def log_sites(self, t: Array) -> Array:
        pull, precision = self.sites
        return t * (pull - precision * t / 2)


class Tilted(NamedTuple):
    """Each tilted distribution's log mass, and its mean and variance in the units of q's."""

    log_mass: Array
    mean: Array
    variance: Array


class Factors:
    """The model as a Gaussian part times terms that each see one element of t = design @ x + offset."""

    def __init__(self, density: Density, rng: np.random.Generator):
        self.density = density
        self.gaussian_part, self.gaussian = _gaussian_part(density, rng)
        others = [name for name in density.prior + density.likelihood if name not in self.gaussian_part.prior]
        self.terms = [_projected_term(density, name, rng) for name in others]
        self.design = np.vstack([np.empty((0, density.size)), *[term.design for term in self.terms]])
        self.offset = np.concatenate([np.empty(0), *[term.offset for term in self.terms]])
        self.precision = self.gaussian.cholesky[0] @ self.gaussian.cholesky[0].T

    def log_terms(self, t: Array) -> Array:
        parts = np.split(t, np.cumsum([len(term.offset) for term in self.terms])[:-1], axis=1)
        return np.hstack([term.log_terms(part) for term, part in zip(self.terms, parts, strict=True)])

    def with_sites(self, sites: Array) -> Approximation:
        pull, precision = sites
        total_precision = self.precision + (self.design.T * precision) @ self.design
        total_pull = self.precision @ self.gaussian.mean[0] + self.design.T @ (pull - precision * self.offset)
        cholesky = np.linalg.cholesky(total_precision)
        mean = np.linalg.solve(total_precision, total_pull)
        variances = np.maximum(((self.design @ np.linalg.inv(cholesky).T) ** 2).sum(1), 1e-200)
        return Approximation(sites, Normal(mean[None], cholesky[None]), self.design @ mean + self.offset, variances)


def tilted_moments(factors: Factors, q: Approximation) -> Tilted:
    """Steps 1 and 2, on a grid that is dense at q's mean and reaches far into its tails."""
    if not factors.terms:
        return Tilted(np.zeros(0), np.zeros(0), np.ones(0))
    nodes = int(np.clip(4e6 / len(q.means), 40, 400))
    u = REACH * (2 * (np.arange(nodes) + 0.5) / nodes - 1)
    z = 2 * np.sinh(u)
    t = q.means + np.outer(z, np.sqrt(q.variances))
    log_q = np.log(4 * REACH * np.cosh(u) / np.sqrt(2 * np.pi)) - z**2 / 2  # N(z), times dz/du and the range of u

    log_cavity = log_q[:, None] - q.log_sites(t)
    log_tilted = log_cavity + np.fmax(factors.log_terms(t), -1e300)

    log_mass = log_mean_exp(log_tilted, axis=0)
    weights = np.exp(log_tilted - log_mass) / nodes
    mean = z @ weights
    return Tilted(log_mass, mean, np.maximum(z**2 @ weights - mean**2, 0.01))  # a narrower one is reached by stages


def site_update(q: Approximation, tilted: Tilted) -> Array:
    """Step 3: the tilted distribution's natural parameters, less q's."""
    # With q's mean m and variance v, the tilted ones are m + sqrt(v) * tilted.mean and v * tilted.variance.
    precision = (1 / tilted.variance - 1) / q.variances
    pull = precision * q.means + tilted.mean / (tilted.variance * np.sqrt(q.variances))
    return np.array([pull, precision])


def log_evidence(factors: Factors, q: Approximation, tilted: Tilted) -> float:
    """Any one point gives the integral of the Gaussian part times the sites. Each term then corrects its site."""
    at_mean = factors.gaussian_part.log_joint(q.normal.mean)[0] + q.log_sites(q.means).sum()
    return float(at_mean - q.normal.log_density(q.normal.mean)[0] + tilted.log_mass.sum())


def expectation_propagation(density: Density, rng: np.random.Generator, *, draws: Count = 4000) -> Solution:
    """Fit a Gaussian by matching moments, with a site for each likelihood term.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        Draws of the Gaussian to return.

    Returns
    -------
    Solution
        The Gaussian, its draws and its approximation to the evidence.

    Raises
    ------
    ModelError
        If the prior is not Gaussian, or a term sees more than one linear function of the parameters.

    References
    ----------
    Minka (2001). Expectation propagation for approximate Bayesian inference. Uncertainty in Artificial Intelligence
    17, 362-369.
    """
    density.require_continuous("expectation_propagation")
    factors = Factors(density, rng)
    q, path = _iterate(factors)
    log_z, change = path.iloc[-1]
    mean = q.normal.mean[0]
    scale = np.linalg.inv(q.normal.cholesky[0]).T
    solution = Solution(
        points=q.normal.draw(draws, rng)[None],
        gaussian=Gaussian(mean=mean, covariance=scale @ scale.T, labels=density.labels),
        evidence=Evidence(log_z=float(log_z), mcse=0.0, method="expectation_propagation", kind="approximation"),
        path=path,
        diagnostics=asdict(free_energy(density, mean, scale, rng)) if factors.design.size < MAX_CHECKED else {},
    )
    unsettled = "The sites did not settle, as when the posterior has several modes. Use 'smc'."
    return doubted(solution, () if change < SETTLED else (unsettled,))


def _iterate(factors: Factors) -> tuple[Approximation, pd.DataFrame]:
    """Update from flat sites until they settle, more gently whenever the changes grow."""
    q = factors.with_sites(np.zeros((2, len(factors.design))))
    rate = FIRST_RATE
    log_zs, changes = list[float](), list[float]()
    while len(changes) < MAX_ROUNDS:
        tilted = tilted_moments(factors, q)
        log_zs.append(log_evidence(factors, q, tilted))
        changes.append(float(np.abs([tilted.mean, np.log(tilted.variance)]).max(initial=0)))
        if changes[-1] < SETTLED:
            break
        if len(changes) == PATIENCE and changes[-1] > SWINGING and (sites := _sites_at_peak(factors)) is not None:
            q = factors.with_sites(sites)
            rate = FIRST_RATE
            continue
        has_grown = len(changes) > 3 and changes[-1] > changes[-2]
        rate = max(0.7 * rate, MIN_RATE) if has_grown else min(1.05 * rate, MAX_RATE)
        q = _proper_step(factors, q, rate * site_update(q, tilted))
    return q, pd.DataFrame({"log_z": log_zs, "change": changes})


def _proper_step(factors: Factors, q: Approximation, step: Array) -> Approximation:
    """Halve the step until q and every cavity are proper. A term with two humps can ask for a negative precision."""
    for share in 0.5 ** np.arange(40):
        try:
            tried = factors.with_sites(q.sites + share * step)
        except np.linalg.LinAlgError:
            continue
        if (tried.sites[1] * tried.variances < 1).all():  # a cavity's precision is 1 / variance less the site's
            return tried
    return q


def _sites_at_peak(factors: Factors) -> Array | None:
    """Parabolas through each term at the posterior's peak. From a vague prior, many sites can overshoot together."""
    design = factors.design
    with np.errstate(all="ignore"):
        peak = climb(factors.density.gradient, factors.gaussian.mean[0], approach=False)
        if not peak.converged:
            return None
        t = design @ peak.point + factors.offset
        step = np.maximum(np.sqrt((design @ np.linalg.inv(peak.precision) * design).sum(1)), 1e-100)
        below, here, above = factors.log_terms(t + np.outer([-1, 0, 1], step))
        curvature = 2 * here - below - above
        precision = np.maximum(curvature, 0) / step**2
        sites = np.array([(above - below) / (2 * step) + precision * t, precision])
    # Terms that curve upwards can make several peaks, and a few of them are better met from the prior.
    is_safe = len(design) > FEW_TERMS or (curvature > -1e-9).all()
    return sites if is_safe and np.isfinite(sites).all() else None


def _projected_term(density: Density, name: str, rng: np.random.Generator) -> Projected:
    if (term := projected(density, name, rng)) is None:
        raise ModelError(
            f"expectation_propagation needs each element of {name!r} to see one linear function of the "
            "parameters, as in a probit regression. Use 'full_rank' or 'laplace'."
        )
    return term


def _gaussian_part(density: Density, rng: np.random.Generator) -> tuple[Density, Normal]:
    """The prior, with any other terms that keep it Gaussian. These need no sites."""
    if density.size > MAX_JOINT:
        raise ModelError(f"expectation_propagation serves up to {MAX_JOINT} parameters. Use 'nuts'.")
    block = Block("", np.arange(density.size), normal_readers(density.size)[-1])
    names = density.names
    point = near_initial_point(density, 1, rng)
    scattered = scattered_points(density, 2 * LINES, rng)
    if not block.holds(density.only(names), point, rng):
        gaussian = gaussian_names(density, scattered)
        culprit = next((name for name in names if name not in gaussian), names[0])
        raise ModelError(
            f"expectation_propagation needs a proper Gaussian prior, which {culprit!r} lacks. Use 'full_rank'."
        )
    for name in quadratic_terms(density, density.blueprint.names[len(names) :], scattered):
        if block.holds(density.only((*names, name)), point, rng):
            names = (*names, name)
    part = density.only(names)
    found = block.given(part, point)
    return part, Normal(found.mean, found.cholesky.reshape(1, density.size, density.size))
