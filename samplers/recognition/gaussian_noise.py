"""Read a model as ``data = prediction(parameters) + noise``, where the noise has parameters too."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.multivariate import MvNormal
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import walk
from pytensor.tensor.random.basic import NormalRV

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.blueprint import Blueprint, Names, per_structure
from bayesmodels.samplers.engine.distributions import aligned, aligned_parameters, family, values_used
from bayesmodels.samplers.engine.function import Function
from bayesmodels.samplers.recognition.gaussian_prior import gaussian_prior


def refusal(cause: str) -> ModelError:
    return ModelError(
        f"variational_laplace needs Gaussian priors and Gaussian noise around a prediction, but {cause}. "
        "Use 'laplace' or 'nuts', which take any continuous model."
    )


@dataclass(frozen=True)
class Graphs:
    """What models of one structure share. A *scale* is an SD, or a covariance's Cholesky factor."""

    noise_names: Names
    correlated: tuple[bool, ...]
    residuals: Function
    scales: Function
    noise_energy: Function


@per_structure
def graphs_of(blueprint: Blueprint) -> Graphs:
    free, observed = blueprint.names[: len(blueprint.free)], blueprint.names[len(blueprint.free) :]
    residuals, scales, scatters, correlated = [], [], [], []
    energy = pt.zeros((), "float64")
    for name, rv, data in zip(observed, blueprint.observed, blueprint.observations, strict=True):
        if not isinstance(family(rv), NormalRV | MvNormal):
            raise refusal(f"the observed {name!r} is neither Normal nor MvNormal")
        mean, spread = blueprint.at_values(aligned_parameters(rv))
        data = aligned(data, rv)
        residuals.append(data - mean)
        correlated.append(not isinstance(family(rv), NormalRV))
        # The expected log likelihood, given the expected square (or outer product) of the residual.
        if correlated[-1]:
            scales.append(scale := pt.linalg.cholesky(spread))
            scatters.append(pt.tensor(dtype="float64", shape=(None,) * (data.ndim + 1)))
            inverse = pt.linalg.solve_triangular(scale, pt.eye(scale.shape[-1]), lower=True)
            squares = ((inverse @ scatters[-1]) * inverse).sum(axis=-1)
            energy -= (squares / 2 + pt.log(pt.diagonal(scale, axis1=-2, axis2=-1))).sum()
        else:
            scales.append(spread)
            scatters.append(pt.tensor(dtype="float64", shape=(None,) * data.ndim))
            energy -= (scatters[-1] / spread**2 / 2 + pt.log(spread)).sum()

    def reached(graphs: list[Variable]) -> set[str]:
        above = set(walk(graphs, values_used))
        return {name for name, value in zip(free, blueprint.values, strict=True) if value in above}

    noise = reached(scales)
    for name in reversed(free):  # parents are declared before their children
        noise |= blueprint.parents[name] if name in noise else set()
    if both := noise & reached(residuals):
        raise refusal(f"{min(both)!r} changes both the prediction and the size of the noise")
    for name in free:
        if name not in noise and (scaling := blueprint.parents[name] & noise):
            raise refusal(f"the prior of {name!r} depends on the noise's {min(scaling)!r}")
    names = tuple(name for name in free if name in noise)
    energy += blueprint.total(names)
    arguments, slots = blueprint.arguments, blueprint.slots
    return Graphs(
        noise_names=names,
        correlated=tuple(correlated),
        residuals=blueprint.make(arguments, residuals),
        scales=blueprint.make(arguments, scales),
        noise_energy=Function(
            arguments, [energy, energy], [*scatters, *slots], gradient=len(arguments), sure=blueprint.is_sure
        ),
    )


class NoisyPrediction:
    """A model's residuals and noise as functions of points.

    Attributes
    ----------
    signal, noise
        The coordinates of the prediction's parameters, and of the noise's.
    prior
        The Gaussian part of the prior, which includes all of ``signal``.
    centre, cholesky
        The middle of the prior, and the Cholesky factor of the covariance of ``signal``.
    """

    def __init__(self, density: Density):
        density.require_continuous("variational_laplace")
        if density.model.potentials:
            raise refusal(f"the Potential {density.model.potentials[0].name!r} could be anything")
        if not density.model.observed_RVs:
            raise refusal("no variable is observed")
        self.density, self.graphs = density, graphs_of(density.blueprint)
        gaussian, self.prior, self.centre = gaussian_prior(density)
        names = [name for name in density.names if name not in self.graphs.noise_names]
        if others := [name for name in names if name not in gaussian]:
            raise refusal(f"the prior of {others[0]!r} is not a Gaussian of fixed size")
        self.signal, self.noise = density.columns(*names), density.columns(*self.graphs.noise_names)
        within = np.searchsorted(density.columns(*gaussian), self.signal)
        self.cholesky = np.linalg.cholesky(self.prior.covariance[np.ix_(within, within)])
        self._residuals = self.graphs.residuals.bind(*density.numbers)
        self._scales = self.graphs.scales.bind(*density.numbers)

    def residuals(self, points: Array) -> list[Array]:
        """Data less prediction for each observed variable, with the points along the last axis."""
        return [np.moveaxis(x, 0, -1) for x in self._residuals(*self.density.split(points))]

    def scales(self, point: Array) -> list[Array]:
        return [scale[0] for scale in self._scales(*self.density.split(point[None]))]

    def whiten(self, residuals: list[Array], scales: list[Array]) -> Array:
        """Residuals in units of the noise, with one row for each observation."""
        parts = [
            np.linalg.solve(scale, x) if correlated else x / scale[..., None]
            for x, scale, correlated in zip(residuals, scales, self.graphs.correlated, strict=True)
        ]
        return np.concatenate([x.reshape(np.prod(x.shape[:-1], dtype=int), x.shape[-1]) for x in parts])

    def noise_energy(self, columns: list[Array], points: Array) -> tuple[Array, Array]:
        """The noise's log prior plus the expected log likelihood (less a constant), and its gradient.

        The residuals' second moment is the sum of the outer products of ``columns``.
        """
        scatters = [
            x @ x.swapaxes(-1, -2) if correlated else np.einsum("...k,...k", x, x)
            for x, correlated in zip(columns, self.graphs.correlated, strict=True)
        ]
        function = self.graphs.noise_energy.bind(*scatters, *self.density.numbers)
        energy, *gradients = function(*self.density.split(points))
        return energy, np.hstack([gradient.reshape(len(points), -1) for gradient in gradients])[:, self.noise]
