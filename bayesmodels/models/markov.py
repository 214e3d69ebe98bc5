"""Hidden states that change over time: one Markov chain, or a network of them."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from numpy.typing import ArrayLike

from bayesmodels.models.inputs import Tensor, numbers, require_length, require_positive, table
from bayesmodels.models.mixture import Classes, class_means, class_precisions
from bayesmodels.samplers.base import Array, as_list, checked, require_among


@checked
def hidden_markov(
    y: ArrayLike,
    states: Classes = 2,
    *,
    transition: ArrayLike | None = None,
    means: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    summed: bool = False,
) -> pm.Model:
    """A Markov chain of ``states``, each seen through normal noise about its own mean.

    Parameters
    ----------
    y, states
        The series, and the number of states.
    transition, means, sigma
        Those that are given are fixed, and the rest are learnt as ``transition``, ``means`` and ``precisions``
        by ``gibbs``, ``em`` or ``coordinate_ascent``. With all fixed, ``belief_propagation`` is exact.
        ``transition[i, j]`` is the probability of going from state i to state j.
    initial
        The probabilities of the first state. By default they are equal.
    summed
        Sum the states out by the forward recursion, for ``nuts`` and ``bm.evidence``. Their probabilities
        given the series so far are then in ``filtered``.

    Returns
    -------
    pm.Model
        It observes ``y``.

    References
    ----------
    Rabiner (1989). A tutorial on hidden Markov models and selected applications in speech recognition. Proceedings of
    the IEEE 77, 257-286.
    """
    y = numbers(y, "y")
    initial = _probabilities(np.full(states, 1 / states) if initial is None else initial, "initial", (states,))
    with pm.Model(model=None) as model:
        moves = _transition("transition", transition, (states, states))
        levels, precisions = _emissions(y, states, means, sigma)
        if summed:
            log_likelihoods = pt.log(precisions) / 2 - precisions * (y[:, None] - levels) ** 2 / 2
            predicted, filtered = _forward(log_likelihoods, initial, moves)
            pm.Deterministic("filtered", filtered)
            pm.NormalMixture("y", predicted, levels, tau=precisions, observed=y)
        else:
            path = _chain("states", initial, pt.broadcast_to(moves, (len(y) - 1, states, states)))
            pm.Normal("y", levels[path], tau=precisions[path], observed=y)
    return model


@checked
def dynamic_network(
    series: ArrayLike,
    parents: Mapping[Any, Sequence[Any]],
    states: Classes = 2,
    *,
    transitions: Mapping[Any, ArrayLike] | None = None,
    means: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
) -> pm.Model:
    """A dynamic Bayesian network: a hidden chain behind each series, driven by its parents' previous states.

    Parameters
    ----------
    series
        A table with a column for each chain. A column ``a`` gives the variables ``a_states``, ``a_transition``,
        ``a_means`` and ``a_precisions``.
    parents
        For each column, the columns that drive it. They must form no cycle.
    states
        As for :func:`hidden_markov`, for every chain.
    transitions
        Fixed tables by column, with an axis for each parent's previous state, then the chain's own, then its next.
    means, sigma
        As for :func:`hidden_markov`, for every chain.

    Returns
    -------
    pm.Model
        It observes a variable named after each column.

    References
    ----------
    Murphy (2002). Dynamic Bayesian Networks: Representation, Inference and Learning. PhD thesis, University of
    California, Berkeley.
    """
    (y, names), transitions = table(series, "series"), transitions or {}
    for what, value in (("parents", parents), ("transitions", transitions)):
        if not isinstance(value, Mapping):
            raise ValueError(f"{what} must be a dict by the name of a column, not {value!r}.")
    drivers = {name: as_list(some) for name, some in parents.items()}
    for name in {*drivers, *transitions}.union(*drivers.values()):
        require_among(name, names, "chain")
    try:
        order = list(TopologicalSorter({name: drivers.get(name, []) for name in names}).static_order())
    except CycleError as error:
        raise ValueError(f"The parents form the cycle {error.args[1]}. Join those chains into one.") from None
    paths: dict[Any, Tensor] = {}
    with pm.Model(model=None) as model:
        for name in order:
            own = y[:, names.index(name)]
            previous = tuple(paths[parent][:-1] for parent in drivers.get(name, []))
            transition = _transition(f"{name}_transition", transitions.get(name), (states,) * (len(previous) + 2))
            steps = pt.broadcast_to(transition[previous], (len(y) - 1, states, states))
            path = paths[name] = _chain(f"{name}_states", np.full(states, 1 / states), steps)
            levels, precisions = _emissions(own, states, means, sigma, f"{name}_")
            pm.Normal(str(name), levels[path], tau=precisions[path], observed=own)
    return model


def _chain(name: str, initial: Array, steps: Tensor) -> Tensor:
    """All of a chain's states as one vector. Element t of its log density is log p(state t | state t - 1)."""
    tables = pt.concatenate([np.tile(initial, (1, len(initial), 1)), steps])
    return pm.CustomDist(name, tables, logp=_chain_logp, random=_chain_draw, signature="(k,k)->()", dtype="int64")


def _chain_logp(path: Tensor, tables: Tensor) -> Tensor:
    state = pt.clip(path, 0, tables.shape[-1] - 1)
    previous = pt.concatenate([state[:1], state[:-1]])
    return pt.switch(pt.eq(path, state), pt.log(tables[pt.arange(path.shape[0]), previous, state]), -np.inf)


def _chain_draw(tables: Array, rng: np.random.Generator, size: Any = None) -> Array:
    successors = (tables.cumsum(-1)[..., :-1] <= rng.random((len(tables), 1, 1))).sum(-1).tolist()
    state = 0
    return np.array([state := successor[state] for successor in successors])


def _forward(log_likelihoods: Tensor, initial: Array, transition: Tensor) -> tuple[Tensor, Tensor]:
    """The probabilities of each state before and after its observation."""

    def step(likelihood: Tensor, predicted: Tensor, transition: Tensor) -> tuple[Tensor, Tensor]:
        joint = (predicted + 1e-150) * likelihood  # never all zero, even if the likeliest state is ruled out
        filtered = joint / joint.sum()
        return (filtered[:, None] * transition).sum(0), filtered

    start, likelihoods = pt.as_tensor(initial), pt.special.softmax(log_likelihoods, axis=1)
    ahead, filtered = pytensor.scan(step, [likelihoods], [start, None], [transition], return_updates=False)
    return pt.concatenate([start[None], ahead[:-1]]), filtered


def _transition(name: str, given: ArrayLike | None, shape: tuple[int, ...]) -> Tensor:
    return pm.Dirichlet(name, np.ones(shape)) if given is None else pt.as_tensor(_probabilities(given, name, shape))


def _emissions(y: Array, states: int, means: Any, sigma: Any, prefix: str = "") -> tuple[Tensor, Tensor]:
    if means is not None and np.shape(means) != (states,):
        raise ValueError(f"means must have one value for each of the {states} states.")
    means = class_means(y, states, f"{prefix}means") if means is None else pt.as_tensor(numbers(means, "means"))
    if sigma is None:
        return means, class_precisions(y, states, f"{prefix}precisions")
    require_positive(sigma=sigma)
    require_length(states, "states", sigma=sigma)
    return means, pt.as_tensor(np.ones(states) / np.square(sigma))


def _probabilities(values: ArrayLike, name: str, shape: tuple[int, ...]) -> Array:
    array = np.asarray(values, float)
    if array.shape != shape or (array < 0).any() or not np.allclose(array.sum(-1), 1):
        raise ValueError(f"{name} must be probabilities of shape {shape}, which sum to 1 along the last axis.")
    return array / array.sum(-1, keepdims=True)
