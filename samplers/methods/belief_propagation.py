"""Belief propagation on a discrete network: the sum-product algorithm (Pearl, 1988).

Each factor tells each of its variables what it would believe, given what the factor's other variables
have heard from elsewhere. A variable's belief is the product of all it hears. On a chain or a tree that
is exact, and on a chain it is the forward-backward algorithm. Round a loop a variable hears its own
echo, so the beliefs are approximate, and so is the Bethe free energy that stands for the evidence
(Yedidia, Freeman and Weiss, 2005).

The two message rules are ``Stack.incoming`` and ``Stack.outgoing`` in ``recognition/sum_product.py``, which also
serves to sum out discrete variables.
"""

from collections import defaultdict, deque

import numpy as np
import pandas as pd

from bayesmodels.samplers.base import Array, Count, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.exponential_families import Categorical
from bayesmodels.samplers.recognition.closed_forms import category_probabilities
from bayesmodels.samplers.recognition.factor_graph import FactorGraph
from bayesmodels.samplers.recognition.sum_product import Beliefs, propagate
from bayesmodels.samplers.results import Evidence, Kind, Solution, doubted
from bayesmodels.samplers.starts import nowhere_positive

STILL_MOVING = 1e-6  # a change of probability in the last round. Messages that swing change by far more


def belief_propagation(density: Density, rng: np.random.Generator, *, draws: Count = 4000) -> Solution:
    """Find the marginals of a discrete network by passing messages.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        Joint draws to return.

    Returns
    -------
    Solution
        Draws, each variable's marginal, and the evidence. All are exact on a tree.

    Raises
    ------
    ModelError
        If a variable is continuous, or has no end to its values.

    References
    ----------
    Pearl (1988). Probabilistic Reasoning in Intelligent Systems. Morgan Kaufmann.

    Yedidia, Freeman and Weiss (2005). Constructing free-energy approximations and generalized belief propagation
    algorithms. IEEE Transactions on Information Theory 51, 2282-2312.
    """
    for name in density.names:
        if name not in density.discrete:
            raise ModelError(
                f"belief_propagation needs discrete variables, but {name!r} is continuous. Use 'gibbs' or 'smc'."
            )
    graph = FactorGraph(density, "belief_propagation")
    beliefs = propagate(graph, graph.starts[0])  # any point will do, since no variable is continuous
    if beliefs.log_z == -np.inf:
        raise nowhere_positive(density)
    points = _draw(beliefs, draws, rng)
    for colour in graph.colours:
        points[:, colour.columns] += colour.values[0]
    marginals = {
        c: Categorical(beliefs.of_variables[None, c.columns, : len(c.values)], c.values) for c in graph.colours
    }
    kind: Kind = "exact" if beliefs.is_tree else "approximation"
    solution = Solution(
        points=points[None],
        closed_forms=category_probabilities(density, marginals),
        evidence=Evidence(log_z=beliefs.log_z, mcse=0.0, method="belief_propagation", kind=kind),
        path=pd.DataFrame({"change": beliefs.changes}),
    )
    unsettled = "The messages did not settle round the loops. Use 'gibbs'."
    return doubted(solution, () if beliefs.changes[-1] < STILL_MOVING else (unsettled,))


def _draw(beliefs: Beliefs, count: int, rng: np.random.Generator) -> Array:
    """Value indices. Spreading out from a root, each factor draws its new variables given those already drawn.

    The largest of log probabilities plus Gumbel noise is a draw from them (the Gumbel-max trick).
    """
    size, width = beliefs.of_variables.shape
    touching = defaultdict(list)
    for scope in beliefs.of_factors:
        for i in scope:
            touching[i].append(scope)
    drawn = np.full((size, count), -1)
    for root in range(size):
        if drawn[root, 0] >= 0:
            continue
        drawn[root] = (beliefs.of_variables[root] + rng.gumbel(size=(count, width))).argmax(1)
        pending = deque(touching[root])
        while pending:
            scope = pending.popleft()
            known = [axis for axis, i in enumerate(scope) if drawn[i, 0] >= 0]
            if new := [i for i in scope if drawn[i, 0] < 0]:
                given = tuple(drawn[scope[axis]] for axis in known)
                table = np.moveaxis(beliefs.of_factors[scope], known, range(len(known)))[given]
                chosen = (table + rng.gumbel(size=table.shape)).reshape(count, -1).argmax(1)
                drawn[new] = np.unravel_index(chosen, table.shape[1:])
                pending.extend(other for i in new for other in touching[i])
    return drawn.T.astype(float)
