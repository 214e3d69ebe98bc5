"""A distribution q that is close to the posterior, can be drawn from, and has a known density.

It is a mixture over modes, and each component carries a standard normal through fitted layers. A layer
stays only if it raises the density of draws that were held out from its fit.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from bayesmodels.samplers.base import Array, Terms, TermsAndGradient
from bayesmodels.samplers.flows.coupling import Coupling, fit_coupling
from bayesmodels.samplers.flows.layers import (
    Layer,
    Linear,
    Pullback,
    fit_linear,
    fit_margins,
    fit_scales,
    heavy_tails,
    principal_axes,
)
from bayesmodels.samplers.flows.modes import separate
from bayesmodels.samplers.integration.integrand import GRADIENT, Integrand
from bayesmodels.samplers.integration.noncentring import noncentrings
from bayesmodels.samplers.numerics.ascent import Mound
from bayesmodels.samplers.numerics.gaussians import standard_normal_log_density
from bayesmodels.samplers.weights import log_mean_exp

MIN_FOR_SHAPE = 400  # draws, below which a mode gets a plain Gaussian


@dataclass(frozen=True)
class Flow:
    layers: tuple[Layer, ...]
    """From the model's side to the normal's."""

    def forward(self, z: Array) -> tuple[Array, Array, Pullback]:
        """Points, their log density, and the way back for a gradient."""
        log_q, pulls = standard_normal_log_density(z), []
        for layer in reversed(self.layers):
            z, log_volume, pull = layer.forward(z)
            log_q = log_q - log_volume
            pulls.append(pull)

        def pull_all(gradient: Array) -> Array:
            for pull in reversed(pulls):
                gradient = pull(gradient)
            return gradient

        return z, log_q, pull_all

    def inverse(self, x: Array) -> tuple[Array, Array]:
        log_volume: Array | float = 0.0
        for layer in self.layers:
            x, change = layer.inverse(x)
            log_volume = log_volume + change
        return x, np.fmax(standard_normal_log_density(x) - log_volume, -1e300)


@dataclass(frozen=True)
class Proposal:
    flows: tuple[Flow, ...]
    weights: Array
    modes: int = 1
    """How many the draws showed, whether or not each has a component."""

    def joint(self, x: Array) -> Array:
        """The log density of each point together with each component, components by points."""
        return np.array([flow.inverse(x)[1] for flow in self.flows]) + np.log(self.weights)[:, None]

    def log_density(self, x: Array) -> Array:
        return log_mean_exp(self.joint(x), axis=0) + np.log(len(self.flows))


def fit_proposal(x: Array, integrand: Integrand, mounds: Sequence[Mound] = ()) -> Proposal:
    """Fit draws of the posterior and the gradients at them. Neighbouring rows should come from one chain.

    Each of the ``mounds`` is a mode, even if it lies within another and no valley parts their draws.
    """
    found = integrand.gradient(x, 1.0)
    gradient, owners = found.gradient, np.zeros(len(x), int)
    for i, mound in enumerate(mounds):
        owners[mound.log_height - mound.distance(x) / 2 > found.log_joint - 2 - x.shape[1] ** 0.5] = i + 1
    x, gradient = np.asfortranarray(x), np.asfortranarray(np.nan_to_num(gradient, posinf=0, neginf=0))
    integrand.budget.charge(x.size * (2000 + x.shape[1] / 2))
    whole = Proposal((_fit_flow(x, gradient, integrand),), np.ones(1))
    owned = [rows for owner in np.unique(owners) if len(rows := np.flatnonzero(owners == owner)) > 1]
    modes = [rows[mode] for rows in owned for mode in separate(x[rows], gradient[rows])]
    if len(modes) == 1:
        return whole
    integrand.budget.charge(x.size * 3000 + len(modes) * 2e7)
    weights = np.array([len(rows) for rows in modes]) ** 0.9  # a light mode may be heavier than it has seemed so far
    flows = tuple(_fit_flow(x[rows], gradient[rows], integrand) for rows in modes)
    mixture = Proposal(flows, weights / weights.sum(), len(modes))
    # Where each coordinate has two humps of its own, one flow is the better description.
    some = x[:: -(-len(x) // 2000)]
    gain = np.clip(mixture.log_density(some) - whole.log_density(some), -30, 30).mean()
    return mixture if gain > len(modes) * x.shape[1] * 4 / len(x) else replace(whole, modes=len(modes))


def broad_proposal(x: Array) -> Proposal:
    """Independent margins through scattered points, to stand in for a prior that cannot be drawn from."""
    scales = fit_scales(x, np.zeros_like(x))
    return Proposal((Flow((scales, fit_margins(scales.inverse(x)[0]))),), np.ones(1))


def _fit_flow(x: Array, gradient: Array, integrand: Integrand) -> Flow:
    if len(x) < MIN_FOR_SHAPE:
        return Flow((fit_linear(x, gradient),))
    held_out, is_global = x[: len(x) // 5], integrand.is_global
    flow = _grow(x, gradient, [], is_global)
    # Each rival starts differently, and must gain this much. Non-centring wins a tie: it is right beyond the draws.
    rivals: list[tuple[Sequence[Layer], float]] = []
    if x.shape[1] > 3 and any(
        isinstance(layer, Linear) and layer.mix is not None and np.linalg.cond(layer.mix) > 3 for layer in flow.layers
    ):
        rivals.append(([principal_axes(fit_linear(x[len(held_out) :], gradient[len(held_out) :]), ~is_global)], 0))
    if noncentred := noncentrings(integrand, x):
        rivals.append((noncentred, -0.1))
    for first, margin in rivals:
        other = _grow(x, gradient, first, is_global)
        if np.clip(other.inverse(held_out)[1] - flow.inverse(held_out)[1], -30, 30).mean() > margin:
            flow = other
    integrand.budget.charge(len(rivals) * x.size * (2000 + x.shape[1] / 2))
    return flow


def _grow(x: Array, gradient: Array, first: Sequence[Layer], is_global: Array) -> Flow:
    """Add layers to the ``first`` ones, each fitted to what those before it leave."""
    layers: list[Layer] = []
    fitting, held_out = slice(len(x) // 5, None), slice(len(x) // 5)

    def score(z: Array, log_volume: Array | float = 0.0) -> Array:
        """The log density of the held-out draws, once the margins have done what they can."""
        return Flow((fit_margins(z[fitting]),)).inverse(z[held_out])[1] - log_volume

    def add(layer: Layer) -> None:
        nonlocal x, gradient
        layers.append(layer)
        x = layer.inverse(x)[0]
        gradient = np.nan_to_num(layer.forward(x)[2](gradient), posinf=0, neginf=0)

    def add_best(*fits: Callable[[Array, Array], Layer | None]) -> bool:
        candidates: list[Layer] = []
        with suppress(np.linalg.LinAlgError):  # stray draws can make a regression singular, and no layer is essential
            candidates = [layer for fit in fits if (layer := fit(x[fitting], gradient[fitting])) is not None]
        if not candidates:
            return False
        scores = [score(layer.inverse(x)[0], layer.inverse(x[held_out])[1]) for layer in candidates]
        gains = np.clip(np.array(scores) - score(x), -50 - x.shape[1], 50 + x.shape[1]).mean(1)
        if gains.max() > 0.002:
            add(candidates[gains.argmax()])
        return bool(gains.max() > 0.002)

    for layer in first:
        add(layer)
    add(fit_scales(x, gradient))
    for is_first in (True, False):  # a curved ridge may show only once the straight correlations are gone
        couplings = 0
        while couplings < 2 and x.shape[1] > 1 and add_best(lambda x, g: fit_coupling(x, g, is_global)):
            couplings += 1
        is_round = x.shape[1] > 500 and np.median(np.abs(x + gradient)) < 0.1  # so a large matrix is not worth trying
        if (
            is_round
            or not (is_first or couplings)
            or not add_best(fit_linear, lambda x, g: fit_linear(x, g, use_gradient=False))
        ):
            break
    # A chain is slow to reach the tails of a scale or a parent, so that is where a fit is most likely to fall short.
    margins = fit_margins(x)
    parents = [layer.parents for layer in layers if isinstance(layer, Coupling)]
    governing = np.unique(np.concatenate([margins.columns[is_global[margins.columns]], *parents]))
    return Flow((*layers, margins, *([heavy_tails(governing)] if len(governing) else [])))


class Warped:
    """The ``Target`` that starts from a proposal, seen from its normal side, where the posterior is nearly round.

    A point is a standard normal vector, followed by the number of its component.
    """

    def __init__(self, integrand: Integrand, proposal: Proposal):
        self.integrand, self.proposal, self.size = integrand, proposal, integrand.size
        works = [sum(layer.work for layer in flow.layers) for flow in proposal.flows]
        self._work = float(proposal.weights @ works) + 30 * self.size
        self._mixture_work = sum(works) + 20 * self.size * len(works) if len(works) > 1 else 0.0
        self._overhead = 50_000 * sum(len(flow.layers) for flow in proposal.flows)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        return self._label(rng.standard_normal((self.size + 1, count)).T, rng.random(count))

    def from_uniform(self, cube: Array) -> Array:
        return self._label(special.ndtri(cube), cube[:, -1])

    def _label(self, points: Array, uniform: Array) -> Array:
        points[:, -1] = np.searchsorted(self.proposal.weights.cumsum()[:-1], uniform)
        return points

    def from_model(self, x: Array, rng: np.random.Generator) -> Array:
        joint = self.proposal.joint(x)
        points = np.empty((len(x), self.size + 1), order="F")
        points[:, -1] = (joint + rng.gumbel(size=joint.shape)).argmax(0)
        for flow, rows in self._by_component(points):
            points[rows, :-1] = flow.inverse(x[rows])[0]
        return points

    def to_model(self, points: Array) -> Array:
        return self._forward(points, 1)[0]

    def log_density(self, x: Array) -> Array:
        """The proposal's, on the model's scale."""
        self.integrand.budget.charge(len(x) * max(self._work, self._mixture_work) + self._overhead)
        return self.proposal.log_density(x)

    def terms(self, points: Array) -> Terms:
        x, log_q, _ = self._forward(points, 1)
        return Terms(standard_normal_log_density(points[:, :-1]), self._log_ratio(x, log_q, *self.integrand.terms(x)))

    def gradient(self, points: Array, beta: float, with_terms: bool = True) -> TermsAndGradient:
        """The gradient ignores the other components, which is allowed: the acceptance test does not."""
        x, log_q, pull = self._forward(points, GRADIENT)
        log_prior, log_likelihood, gradient = self.integrand.gradient(x, 1.0)
        pulled = beta * pull(np.asfortranarray(gradient)) - (1 - beta) * points[:, :-1]
        log_ratio = self._log_ratio(x, log_q, log_prior, log_likelihood) if with_terms else log_q
        return TermsAndGradient(standard_normal_log_density(points[:, :-1]), log_ratio, pulled)

    def steering(self, points: Array, beta: float) -> Array:
        return self.gradient(points, beta, with_terms=False).gradient

    def _log_ratio(self, x: Array, log_q: Array, log_prior: Array, log_likelihood: Array) -> Array:
        if len(self.proposal.flows) > 1:
            self.integrand.budget.charge(len(x) * self._mixture_work + self._overhead)
            # Far out, rounding can hide a point from the very component that drew it.
            log_q = np.fmax(self.proposal.log_density(x), log_q + np.log(self.proposal.weights.min()))
        log_ratio = log_prior + log_likelihood - log_q
        return np.where(log_ratio < 1e290, log_ratio, -np.inf)

    def _by_component(self, points: Array) -> list[tuple[Flow, Array]]:
        chosen = [(flow, np.flatnonzero(points[:, -1] == k)) for k, flow in enumerate(self.proposal.flows)]
        return [(flow, rows) for flow, rows in chosen if len(rows)]

    def _forward(self, points: Array, price: float) -> tuple[Array, Array, Pullback]:
        self.integrand.budget.charge(price * (len(points) * self._work + self._overhead))
        if len(self.proposal.flows) == 1:
            return self.proposal.flows[0].forward(points[:, :-1])
        x, log_q, pulls = np.empty((len(points), self.size), order="F"), np.empty(len(points)), []
        for flow, rows in self._by_component(points):
            x[rows], log_q[rows], pull = flow.forward(points[rows, :-1])
            pulls.append((rows, pull))

        def pull_all(gradient: Array) -> Array:
            for rows, pull in pulls:
                gradient[rows] = pull(gradient[rows])
            return gradient

        return x, log_q, pull_all
