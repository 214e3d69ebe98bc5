"""The first level's prior of the parameters that PEB takes to the group, where it is not Gaussian."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from bayesmodels.comparisons.nested.gaussians import log_normal
from bayesmodels.comparisons.studies.fits import Fitted
from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.recognition.hazards import angles
from bayesmodels.samplers.results import Gaussian

PRIOR_DRAWS = 20_000  # which give its median and width to 1% of that width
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
    bounded = next(label for normal in normals for label in labels if label not in normal.labels)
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
    rest = np.flatnonzero(~is_normal)
    for k, (lower, median, upper) in zip(rest, _quantiles(density, where[rest]), strict=True):
        mean[k], covariance[k, k] = median, ((upper - lower) / 2) ** 2
    reference = Gaussian(mean=mean, covariance=covariance, labels=tuple(labels))
    return FirstPrior(density=density, where=where, normal=normal, others=others, reference=reference)


def _quantiles(density: Density, where: Array) -> list[Array]:
    """The prior's median of some coordinates, between its quantiles at one SD of a Gaussian."""
    if not len(where):
        return []
    draws = density.prior_draws(PRIOR_DRAWS, np.random.default_rng(0))
    if not len(draws):
        raise _refusal(density.labels[where[0]], "is in a model whose prior has no draws to give its width")
    quantiles = []
    for k in where:
        finite = draws[np.isfinite(draws[:, k]), k]
        if len(finite) < (1 - MAX_LOST) * PRIOR_DRAWS:
            reason = "has a prior that is cut off by its transform, or too vague to have a width"
            raise _refusal(density.labels[k], reason)
        quantiles.append(np.quantile(finite, special.ndtr([-1, 0, 1])))
    return quantiles


def _on_own_scale(density: Density, name: str) -> Array:
    """What two unconstrained values stand for, which fixes both bounds."""
    return density.constrain(np.outer([0.0, 1.0], np.ones(density.size)))[name]


def _refusal(name: str, reason: str) -> ModelError:
    return ModelError(f"PEB cannot cover {name!r}: it {reason}. To leave it out, name the others in parameters=.")
