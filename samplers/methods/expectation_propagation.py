"""Expectation propagation (Minka, 2001), for a Gaussian prior and terms that each see one linear projection.

Each term is stood in for by a *site*, a Gaussian bump along its projection. To improve a site, take it
out of q, put the true term in its place, and choose the site that gives q the same mean and variance
as that *tilted* distribution. The integrals are one-dimensional, so a grid does them for any term.

Variational Bayes keeps q out of places where the posterior is not. Matching moments makes q cover the
places where it is, and for probit and logistic regression the result is hard to tell from MCMC.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesmodels.samplers.approximation.free_energy import free_energy
from bayesmodels.samplers.approximation.peaks import surface_of
from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.base.errors import ModelError
from bayesmodels.samplers.base.options import Count
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.exponential_families import Normal
from bayesmodels.samplers.numerics.optimise import climb
from bayesmodels.samplers.recognition.conjugacy import LARGEST_JOINT, Block, normal_readers
from bayesmodels.samplers.recognition.gaussian_prior import LINES, gaussian_names, quadratic_terms
from bayesmodels.samplers.recognition.projections import Projected, projected
from bayesmodels.samplers.results import Evidence, Gaussian, Solution
from bayesmodels.samplers.starts import near_initial_point, scattered_points
from bayesmodels.samplers.weights import log_mean_exp

SETTLED = 1e-5  # the change in a projection's mean, in its SDs, or in its log variance
MOST_ROUNDS = 500
PATIENCE = 8  # rounds, after which sites that still swing start again from the peak
FEW_TERMS = 200
REACH = 3.0  # the grid ends at 2 sinh(3) = 20 standard deviations


@dataclass(frozen=True)
class Approximation:
    """The Gaussian part of the model times the sites, exp(pull t - precision t² / 2) for each projection t."""

    sites: Array
    normal: Normal
    means: Array
    variances: Array


def expectation_propagation(density: Density, rng: np.random.Generator, *, draws: Count = 4000) -> Solution:
    """Fit a Gaussian by matching moments, one likelihood term at a time.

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
    gaussian_part, base = _gaussian_part(density, rng)
    terms = []
    for name in (name for name in density.prior + density.likelihood if name not in gaussian_part.prior):
        if (term := projected(density, name, rng)) is None:
            raise ModelError(
                f"expectation_propagation needs each element of {name!r} to see one linear function of the "
                "parameters, as in a probit regression. Use 'full_rank' or 'laplace'."
            )
        terms.append(term)
    design = np.vstack([np.empty((0, density.size)), *[term.design for term in terms]])
    offset = np.concatenate([np.empty(0), *[term.offset for term in terms]])
    base_precision = base.root[0] @ base.root[0].T

    def with_sites(sites: Array) -> Approximation:
        pull, precision = sites
        total = base_precision + (design.T * precision) @ design
        root = np.linalg.cholesky(total)
        mean = np.linalg.solve(total, base_precision @ base.mean[0] + design.T @ (pull - precision * offset))
        variances = np.maximum(((design @ np.linalg.inv(root).T) ** 2).sum(1), 1e-200)
        return Approximation(sites, Normal(mean[None], root[None]), design @ mean + offset, variances)

    q, rate, path = with_sites(np.zeros((2, len(design)))), 0.8, list[tuple[float, float]]()
    for _ in range(MOST_ROUNDS):
        log_masses, shift, spread = _tilted(terms, q)
        # The Gaussian part times the sites has an integral that any one point gives. Each term then corrects its site.
        at_mean = gaussian_part.log_joint(q.normal.mean)[0] + q.sites[0] @ q.means - q.sites[1] @ q.means**2 / 2
        change = float(max(np.abs(shift).max(initial=0), np.abs(np.log(spread)).max(initial=0)))
        path.append((at_mean - q.normal.log_density(q.normal.mean)[0] + log_masses.sum(), change))
        if change < SETTLED:
            break
        if len(path) == PATIENCE and change > 0.1:
            sites = _sites_at_peak(density, terms, design, offset, base.mean[0])
            if sites is not None:
                q, rate = with_sites(sites), 0.8
                continue
        rate = max(0.7 * rate, 0.1) if len(path) > 3 and change > path[-2][1] else min(1.05 * rate, 0.9)
        precision = (1 / spread - 1) / q.variances
        step = np.array([precision * q.means + shift / (spread * np.sqrt(q.variances)), precision])
        for shrink in 0.5 ** np.arange(40):  # a term with two humps can ask for a negative precision
            try:
                tried = with_sites(q.sites + rate * shrink * step)
            except np.linalg.LinAlgError:
                continue
            if (tried.sites[1] * tried.variances < 1).all():  # so that q is proper without any one site
                q = tried
                break

    doubts = (
        () if change < SETTLED else ("The sites did not settle, as when the posterior has several modes. Use 'smc'.",)
    )
    root = np.linalg.inv(q.normal.root[0]).T
    return Solution(
        points=q.normal.draw(draws, rng)[None],
        gaussian=Gaussian(mean=q.normal.mean[0], covariance=root @ root.T, labels=density.labels),
        evidence=Evidence(
            log_z=float(path[-1][0]), mcse=0.0, method="expectation_propagation", kind="approximation", warnings=doubts
        ),
        path=pd.DataFrame(path, columns=["log_z", "change"]),
        diagnostics=free_energy(density, q.normal.mean[0], root, rng) if len(design) * density.size < 1e6 else {},
        warnings=doubts,
    )


def _sites_at_peak(
    density: Density, terms: list[Projected], design: Array, offset: Array, start: Array
) -> Array | None:
    """Parabolas through each term at the posterior's peak. From a vague prior, many sites can overshoot together."""
    with np.errstate(all="ignore"):
        peak = climb(surface_of(density), start, approach=False)
        if not peak.converged:
            return None
        t = design @ peak.point + offset
        step = np.maximum(np.sqrt((design @ np.linalg.inv(peak.precision) * design).sum(1)), 1e-100)
        below, here, above = _log_terms(terms, t + np.outer([-1, 0, 1], step))
        bend = 2 * here - below - above
        precision = np.maximum(bend, 0) / step**2
        sites = np.array([(above - below) / (2 * step) + precision * t, precision])
    # Terms that curve upwards can make several peaks, and a few of them are better met from the prior.
    is_safe = len(design) > FEW_TERMS or (bend > -1e-9).all()
    return sites if is_safe and np.isfinite(sites).all() else None


def _log_terms(terms: list[Projected], t: Array) -> Array:
    parts = np.split(t, np.cumsum([len(term.offset) for term in terms])[:-1], axis=1)
    return np.hstack([term.log_terms(part) for term, part in zip(terms, parts, strict=True)])


def _tilted(terms: list[Projected], q: Approximation) -> tuple[Array, Array, Array]:
    """Each tilted distribution's log mass, and its mean and variance in the units of q's."""
    if not terms:
        return np.zeros(0), np.zeros(0), np.ones(0)
    count = int(np.clip(4e6 / len(q.means), 40, 400))
    u = REACH * (2 * (np.arange(count) + 0.5) / count - 1)
    z = 2 * np.sinh(u)
    t = q.means + np.outer(z, np.sqrt(q.variances))
    log_weights = np.fmax(_log_terms(terms, t), -1e300)
    log_weights += (np.log(4 * REACH * np.cosh(u) / np.sqrt(2 * np.pi)) - z**2 / 2)[:, None]
    log_weights -= t * (q.sites[0] - q.sites[1] * t / 2)
    log_masses = log_mean_exp(log_weights, axis=0)
    weights = np.exp(log_weights - log_masses) / count
    shift = z @ weights
    return log_masses, shift, np.maximum(z**2 @ weights - shift**2, 0.01)  # a narrower one is reached by stages


def _gaussian_part(density: Density, rng: np.random.Generator) -> tuple[Density, Normal]:
    """The prior, with any other terms that keep it Gaussian. These need no sites."""
    if density.size > LARGEST_JOINT:
        raise ModelError(f"expectation_propagation serves up to {LARGEST_JOINT} parameters. Use 'nuts'.")
    block = Block("", np.arange(density.size), normal_readers(density.size)[-1])
    point, names = near_initial_point(density, 1, rng), density.names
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
    assert isinstance(found, Normal)
    return part, Normal(found.mean, found.root.reshape(1, density.size, density.size))
