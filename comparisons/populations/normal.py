"""A population that is normal, or a mixture of normals, on the unconstrained scale."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import ndtri

from bayesmodels.comparisons.populations.cohort import Cohort
from bayesmodels.comparisons.populations.family import Plates, References, Row, mixed
from bayesmodels.comparisons.populations.hierarchy import Hierarchy, built
from bayesmodels.samplers.base import Array
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.expressions import evaluate, with_pullback
from bayesmodels.samplers.integration.effects.covering import Reference, one_by_one, site
from bayesmodels.samplers.integration.effects.plate import COPIES, Averages, Normals, averages, stacked
from bayesmodels.samplers.integration.effects.sketch import Sketch
from bayesmodels.samplers.numerics.sobol import power_of_two, shifted_copies

WIDE = 0.85  # the quantile of a spread's posterior that the reference reaches
MAX_VARIANCE = 1e8  # in standard units, where the prior has long ended
ROUNDING = 1e-12  # of a variance, which keeps a covariance positive definite
FEWEST, MOST = 32, 128  # effective draws, below which a population gets its own. In between, a quarter of the subjects
FAINT = 1e-3  # the other copies' share of the weight, below which one copy has all of it
OWN_DRAWS = 4  # times as many


class NormalFamily:
    """A ``Family``. The ``design`` is by subject, session and term, and begins with a column of ones."""

    names: tuple[str, ...] = ()
    is_normal, work = True, 6.0

    def __init__(self, hierarchy: Hierarchy, design: Array):
        self.hierarchy, self.design, self._built = hierarchy, design, built(hierarchy)
        self.density = Density(self._built.model, "likelihood")
        components = self._built.components
        self.models = [each.model for each in components]
        self.effects = {row: self.density.columns(name)[k] for row, (name, k) in self._built.effects.items()}
        self._outputs = [self._built.log_frequencies, *[x for each in components for x in each[1:]]]
        self._forward, self._backward = with_pullback(self.density, self._outputs)

    def _means(self, coefficients: Array) -> Array:
        """By subject, coordinate and point."""
        (subjects, sessions, terms), (total, _, size) = self.design.shape, coefficients.shape
        flat = self.design.reshape(-1, terms) @ coefficients.transpose(1, 2, 0).reshape(terms, size * total)
        return flat.reshape(subjects, sessions * size, total)

    def _normals(self, points: Array) -> tuple[Array, list[tuple[Array, Array]]]:
        """Log frequencies, and each component's coefficients and covariances. Where a spread overflows, it is NaN."""
        log_frequencies, *outputs = self._forward(points)
        normals, is_sound = [], np.ones(len(points), bool)
        for coefficients, covariances in zip(outputs[::2], outputs[1::2], strict=True):
            is_sound &= (np.abs(covariances) < MAX_VARIANCE).all((1, 2))
            identity = np.eye(covariances.shape[1])
            covariances = covariances * (1 + ROUNDING * identity) + ROUNDING**2 * identity
            normals.append((coefficients, np.where(is_sound[:, None, None], covariances, identity)))
        return np.where(is_sound, log_frequencies.T, np.nan), normals

    def log_frequencies(self, points: Array) -> Array:
        return self._normals(points)[0]

    def references(self, points: Array, rng: np.random.Generator) -> References:
        log_frequencies, normals = self._normals(points)
        found = []
        for model in dict.fromkeys(self.models):
            own = np.flatnonzero(np.equal(self.models, model))
            weights = mixed(log_frequencies[own])[1].ravel() / len(points)
            coefficients, covariances = map(np.concatenate, zip(*[normals[k] for k in own], strict=True))
            means = self._means(coefficients)
            centres = means @ weights
            offsets = means - centres[..., None]
            uncertainty = ((offsets * weights) @ offsets.mT).mean(0)
            covariance = np.tensordot(weights, covariances, 1) + uncertainty
            wide = np.quantile(covariances.diagonal(0, 1, 2), WIDE, axis=0) + uncertainty.diagonal()
            cholesky = np.sqrt(np.maximum(wide / covariance.diagonal(), 1))[:, None] * np.linalg.cholesky(covariance)
            found.append([Reference(centre, cholesky) for centre in centres])
        return found

    def on_sketches(self, points: Array, sketches: list[Sketch]) -> tuple[Array, Callable[[Array], Array]]:
        log_frequencies, normals = self._normals(points)
        pairs = zip(self.models, normals, strict=True)
        found = [sketches[model].log_integrals(self._means(beta), covariances) for model, (beta, covariances) in pairs]

        def pullback(shares: Array) -> Array:
            weights, rows = [shares.sum(1).T], self.design.reshape(-1, self.design.shape[2])
            for (_, pull), own in zip(found, shares, strict=True):
                by_means, by_covariances = pull(own)
                by_terms = rows.T @ by_means.reshape(len(rows), -1)
                weights += [by_terms.reshape(len(by_terms), -1, len(points)).transpose(2, 0, 1), by_covariances]
            return self._backward(points, weights)

        return np.array([log_integrals for log_integrals, _ in found]) + log_frequencies[:, None], pullback

    def averages(
        self, points: Array, plates: Plates, references: References, shares: Array, cohort: Cohort
    ) -> list[Averages]:
        normals, rng = self._normals(points)[1], cohort.rng
        found, by_subject = [], []
        for model, (coefficients, covariances) in zip(self.models, normals, strict=True):
            common = Normals.of(np.empty(0), np.linalg.cholesky(covariances))
            by_subject.append([common._replace(means=means.T) for means in self._means(coefficients)])
            pairs = zip(plates[model], by_subject[-1], strict=True)
            found.append(stacked(averages(draws, own, rng, np.float32) for draws, own in pairs))
        needed = np.clip(len(self.design) / 4, FEWEST, MOST)
        for model, own, each, share in zip(self.models, by_subject, found, shares, strict=True):
            is_thin = _is_thin(each, needed * share**2) & bool(each.picks.shape[2])
            jobs = {
                (model, subject): partial(
                    one_by_one,
                    site=site(plates[model][subject], references[model][subject]),
                    normals=own[subject].take(is_thin[subject].any(1)),
                    count=power_of_two(OWN_DRAWS * needed),
                )
                for subject in np.flatnonzero(is_thin.any((1, 2))).tolist()
            }
            for (_, subject), fresh in cohort.run("Drawing for narrow populations", jobs).items():
                _mend(Averages(*[x[subject] for x in each]), is_thin[subject], *fresh)
        return found

    def quantities(self, points: Array) -> dict[Row, Array]:
        rows = self._built.quantities
        return dict(zip(rows, evaluate(self.density, list(rows.values()), points), strict=True)) if rows else {}

    def typical(self, points: Array, count: int, rng: np.random.Generator) -> list[Array]:
        """For each component, ``count`` new subjects under each population: one session, at the covariates' means."""
        found = []
        for coefficients, covariances in self._normals(points)[1]:
            size = coefficients.shape[2]
            z = ndtri(shifted_copies(np.arange(size + 1), len(points), count, rng))[:size].swapaxes(0, 1)
            found.append(coefficients[:, :1] + (np.linalg.cholesky(covariances[:, :size, :size]) @ z).mT)
        return found


def _is_thin(found: Averages, needed: Array) -> Array:
    """For each copy, whether the others have too few draws under a population. To ask itself would bias it."""
    sums = (COPIES - found.copies) / COPIES
    squares = found.squares.sum(-1, keepdims=True) - found.squares
    is_covered = (sums > FAINT) & (sums**2 * COPIES / (COPIES - 1) > needed[..., None] * squares)
    return ~is_covered & (needed[..., None] > 1 / FEWEST)


def _mend(found: Averages, is_thin: Array, log_integrals: Array, picks: Array) -> None:
    """Put the estimates from a population's own draws in place of the thin copies.

    Their noise differs from one population to the next, and so shows in the weights and not among the copies.
    """
    rows = is_thin.any(1)
    is_thin, top = is_thin[rows], np.maximum(found.log_integrals[rows], log_integrals)
    is_fresh = is_thin.all(1)
    top[is_fresh] = log_integrals[is_fresh]
    old = found.copies[rows] * np.exp(np.minimum(found.log_integrals[rows] - top, 0))[:, None]
    copies = np.where(is_thin, np.exp(log_integrals - top)[:, None], old)
    found.log_integrals[rows] = top + np.log(copies.mean(1))
    found.copies[rows], found.picks[rows] = copies / copies.mean(1, keepdims=True), picks
