"""A layer read from the model itself: a hierarchical variable as ``location + scale * z``.

As the scale goes to zero, the variable must sit ever more exactly on its location. No fitted layer
can follow that beyond the draws it has seen, and this one does so by construction.
"""

from dataclasses import dataclass

import numpy as np

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.flows.layers import Pullback
from bayesmodels.samplers.integration.integrand import Integrand
from bayesmodels.samplers.recognition.hazards import location_scale_names

NECK = 0.25  # the posterior SD of a log scale, above which there is a funnel


@dataclass(frozen=True)
class Noncentring:
    integrand: Integrand
    name: str

    @property
    def work(self) -> float:
        return 20 * self.integrand.size

    def placement(self, points: Array) -> list[Array]:
        """The location and log scale of the variable's prior, given the other coordinates."""
        density = self.integrand.density
        return [x.reshape(len(points), -1) for x in density.call(density.blueprint.placement(self.name), points)]

    def forward(self, z: Array) -> tuple[Array, Array, Pullback]:
        density = self.integrand.density
        own = density.slices[self.name]
        shape = (len(z), *density.shapes[self.name])
        x = z.copy(order="K")
        location, log_scale = self.placement(z)
        scale = np.exp(log_scale)
        x[:, own] = location + scale * z[:, own]

        def pull(gradient: Array) -> Array:
            weights = (
                gradient[:, own].reshape(shape),
                (gradient[:, own] * scale * z[:, own] + 1).reshape(shape),
            )
            gradients = density.call(density.blueprint.placement_gradient(self.name), z, *weights)
            gradient = gradient + density.join(gradients, density.names, len(z))
            gradient[:, own] *= scale
            return gradient

        return x, log_scale.sum(1), pull

    def inverse(self, x: Array) -> tuple[Array, Array]:
        own, z = self.integrand.density.slices[self.name], x.copy(order="K")
        location, log_scale = self.placement(x)
        z[:, own] = (x[:, own] - location) * np.exp(-log_scale)
        return z, log_scale.sum(1)


def noncentrings(integrand: Integrand, x: Array) -> list[Noncentring]:
    """A layer for each variable whose prior scale varies widely over these draws, children before their parents."""
    density = integrand.density
    if integrand.size != density.size:
        return []
    names = location_scale_names(density)
    layers = [Noncentring(integrand, name) for name in reversed(names) if len(density.parents[name]) > 1]
    return [layer for layer in layers if layer.placement(x[:: -(-len(x) // 256)])[1].std(0).max() > NECK]
