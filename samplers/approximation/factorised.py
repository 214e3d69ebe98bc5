"""A distribution q under which a conjugate model's variables are independent, and its exact expectations.

The log joint is linear in each variable's sufficient statistics. So its expectation under q is its
average over all combinations of the variables' ``nodes``, taken term by term so that there are few.
Discrete elements take each of their values, and every factor is weighted by the probability of its own.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
from scipy import special

from bayesmodels.samplers.base import Array, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.exponential_families import Categorical, Continuous
from bayesmodels.samplers.recognition.conjugacy import Block
from bayesmodels.samplers.recognition.factor_graph import MAX_NUMBERS, Colour, FactorGraph, joint_states


class Factorised:
    """It starts as a point mass. ``update`` gives one block or colour its best distribution, given the rest."""

    def __init__(self, density: Density, blocks: Sequence[Block], graph: FactorGraph | None, start: Array):
        self.density, self.graph, self._start = density, graph, start
        self.nodes = {block: start[None, block.columns] for block in blocks}
        self.families: dict[Block, Continuous] = {}
        self.labels = {
            colour: Categorical(np.where(start[None, colour.columns, None] == colour.values, 0, -np.inf), colour.values)
            for colour in (graph.colours if graph else [])
        }
        self._shapes = {term: factor.shape[1:] for term, factor in density.factors(start[None]).items()}
        self._colours = {term: graph.in_term(term) if graph else [] for term in self._shapes}

    def update(self, part: Block | Colour) -> None:
        """log q(x) = E[log p(y, x, rest)] + constant, with the expectation over the rest."""
        terms = [term for term in self._shapes if part.name in self.density.parents[term]]
        if isinstance(part, Block):
            found = part.read(partial(self._gradients, terms, part), self.nodes[part].mean(0, keepdims=True))
            self.families[part], self.nodes[part] = found, found.nodes()
            return
        assert self.graph is not None
        log_p = np.zeros((len(part.values), len(part.columns)))
        for term in terms:
            if part in self._colours[term]:
                points, weights, states = self._grid(term, part)
                values = self._weighted(term, points, weights)
                by_value = [values[states[:, self._colours[term].index(part)] == k].sum(0) for k in range(len(log_p))]
                log_p += np.array(by_value) @ part.touches[self.graph.rows[term]]
        self.labels[part] = Categorical(special.log_softmax(log_p, axis=0).T[None], part.values)

    def accuracy_and_complexity(self, random: Sequence[Block]) -> tuple[float, float]:
        """E[log likelihood] and KL(q || prior). Only the blocks in ``random`` have an entropy."""
        means = {term: self._weighted(term, *self._grid(term)[:2]).sum() for term in self._shapes}
        entropy = sum(label.entropy() for label in self.labels.values())
        entropy -= sum(self.families[block].log_density(self.nodes[block]).mean() for block in random)
        accuracy = sum(means[term] for term in self.density.likelihood)
        return accuracy, -entropy - sum(means[term] for term in self.density.prior)

    def draw(self, count: int, random: Sequence[Block], rng: np.random.Generator) -> Array:
        points = np.empty((count, self.density.size))
        for block, nodes in self.nodes.items():
            points[:, block.columns] = self.families[block].draw(count, rng) if block in random else nodes
        for colour, label in self.labels.items():
            points[:, colour.columns] = [label.draw(1, rng)[0] for _ in range(count)]
        return points

    def _grid(self, term: str, apart: Block | Colour | None = None) -> tuple[Array, Array, Array]:
        """Points that cover q for one term, their weights for each of its factors, and their discrete states."""
        colours = self._colours[term]
        count = int(np.prod(self._shapes[term]))
        points, states = joint_states(self._start, colours)
        weights = np.ones((len(points), count))
        for colour, state in zip(colours, states.T, strict=True):
            assert self.graph is not None
            if colour is not apart:
                touches = colour.touches[self.graph.rows[term]]
                p = touches @ np.exp(self.labels[colour].log_p[0]) + (1 - touches.sum(1))[:, None] / len(colour.values)
                weights *= p.T[state]
        blocks = [block for block in self.nodes if block.name in self.density.parents[term] and block is not apart]
        counts = [len(self.nodes[block]) for block in blocks]
        if np.prod(counts, dtype=float) * points.size > MAX_NUMBERS:
            raise ModelError(
                f"{term!r} depends on too many variables to average over. Join them in one vector, or use 'mean_field'."
            )
        choices = np.array(list(product(*map(range, counts))), int).repeat(len(points), axis=0)
        copies = len(choices) // len(points)
        points, weights, states = (np.tile(x, (copies, 1)) for x in (points, weights / copies, states))
        for block, choice in zip(blocks, choices.T, strict=True):
            points[:, block.columns] = self.nodes[block][choice]
        return points, weights, states

    def _weighted(self, term: str, points: Array, weights: Array) -> Array:
        factors = self.density.factors(points, (term,))[term].reshape(weights.shape)
        return np.where(weights > 0, np.where(np.isnan(factors), -np.inf, factors), 0) * weights

    def _gradients(self, terms: Sequence[str], block: Block, probes: Array) -> Array:
        """Of the terms' expectation over the rest, at each probe of the block."""
        total = np.zeros(())
        for term in terms:
            points, weights, _ = self._grid(term, block)
            weights = np.tile(weights, (len(probes), 1)).reshape(-1, *self._shapes[term])
            gradients = self.density.weighted_gradient(block.placed(points, probes), {term: weights})[:, block.columns]
            total = total + gradients.reshape(len(probes), len(points), -1).sum(1, keepdims=True)
        return total
