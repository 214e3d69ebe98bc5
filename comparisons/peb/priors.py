"""The first level's prior of the parameters that PEB takes to the group, and a Gaussian like it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesmodels.comparisons.nested.gaussians import log_normal
from bayesmodels.comparisons.populations.units import prior_units
from bayesmodels.comparisons.studies.fits import Fitted
from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.recognition.hazards import angles
from bayesmodels.samplers.results import Gaussian

PRIOR_DRAWS = 2000  # to see whether a transform cuts the prior off
MAX_LOST = 0.01  # the share of a prior's draws that may round to a bound, and so have no unconstrained value


@dataclass(frozen=True, kw_only=True, eq=False)
class FirstPrior:
    """One subject's prior of the chosen parameters.

    Attributes
    ----------
    where
        Their places among the density's coordinates.
    normal, others
        The Gaussian part, and for each other variable the elements of its log density that are chosen.
    reference
        ``normal``, and for the others a Gaussian with their prior's median and its quantiles' width at ±1 SD.
    """

    density: Density
    where: Array
    normal: Gaussian
    others: dict[str, Array | slice]
    reference: Gaussian

    def log_density(self, points: Array) -> Array:
        total = np.zeros(len(points))
        if self.normal.labels:
            columns = [self.density.labels.index(label) for label in self.normal.labels]
            total += log_normal(points[:, columns], self.normal)
        if self.others:
            for name, terms in self.density.factors(points, tuple(self.others)).items():
                total += terms.reshape(len(points), -1)[:, self.others[name]].sum(axis=1)
        return total


def first_priors(
    names: Sequence[Hashable], fits: Sequence[Fitted], normals: Sequence[Gaussian], labels: Sequence[str]
) -> list[FirstPrior]:
    """Each subject's prior of ``labels``, given its Gaussian part. One that cannot be replaced is refused by name."""
    bounded = next((label for normal in normals for label in labels if label not in normal.labels), labels[0])
    priors = []
    for fit, normal in zip(fits, normals, strict=True):
        if fit.density is None:
            raise _refusal(
                bounded,
                "has no Gaussian prior among these fits, so it needs their models, which a file does not hold. "
                "Run bm.study again: with its checkpoint, nothing is refitted",
            )
        density = fit.density()
        if density.discrete:
            raise _refusal(bounded, f"has no Gaussian prior, and the model has a discrete {density.discrete[0]!r}")
        priors.append(_first_prior(density, normal, labels))
    for name, prior in zip(names, priors, strict=True):
        for variable in prior.others:
            if not np.allclose(_on_own_scale(prior.density, variable), _on_own_scale(priors[0].density, variable)):
                raise _refusal(
                    variable,
                    f"has other bounds for subject {name} than for {names[0]}, so their unconstrained scales differ. "
                    "Give everyone the same bounds",
                )
    return priors


def _first_prior(density: Density, normal: Gaussian, labels: Sequence[str]) -> FirstPrior:
    where = np.array([density.labels.index(label) for label in labels])
    is_normal = np.isin(labels, normal.labels)
    normal = normal.marginal([label for label in labels if label in normal.labels])
    others: dict[str, Array | slice] = {}
    for name in density.names:
        chosen = np.isin(density.columns(name), where[~is_normal])
        if not chosen.any():
            continue
        if parents := sorted(density.parents[name] - {name}):
            raise _refusal(name, f"has a prior that depends on {parents[0]!r}, which the group's would replace")
        if name in angles(density):
            raise _refusal(name, "is an angle, which a Gaussian group does not describe")
        if not chosen.all() and density.factors(np.zeros((1, density.size)), (name,))[name].size != len(chosen):
            raise _refusal(name, "has one prior for several elements, so it is taken whole or not at all")
        others[name] = slice(None) if chosen.all() else chosen

    mean, covariance = np.zeros(len(labels)), np.zeros((len(labels),) * 2)
    mean[is_normal], covariance[np.ix_(is_normal, is_normal)] = normal.mean, normal.covariance
    for name in others:
        for column, centre, scale in zip(density.columns(name), *_units(density, name), strict=True):
            k = np.flatnonzero((where == column) & ~is_normal)
            mean[k], covariance[k, k] = centre, scale**2
    reference = Gaussian(mean=mean, covariance=covariance, labels=tuple(labels))
    return FirstPrior(density=density, where=where, normal=normal, others=others, reference=reference)


def _units(density: Density, name: str) -> tuple[Array, Array]:
    draws = density.prior_draws(PRIOR_DRAWS, np.random.default_rng(0))[:, density.columns(name)]
    if (~np.isfinite(draws).all(1)).sum() > MAX_LOST * PRIOR_DRAWS:
        raise _refusal(name, "has a prior that is cut off by its transform, or too vague to have a width")
    return prior_units(density, name)


def _on_own_scale(density: Density, name: str) -> Array:
    """What two unconstrained values stand for, which fixes both bounds."""
    return density.constrain(np.outer([0.0, 1.0], np.ones(density.size)))[name]


def _refusal(name: str, reason: str) -> ModelError:
    return ModelError(f"PEB cannot cover {name!r}: it {reason}. To leave it out, name the others in parameters=.")
