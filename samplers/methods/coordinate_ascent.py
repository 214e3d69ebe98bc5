"""Mean-field variational Bayes by coordinate ascent, with its updates derived from the model.

Take q to be a product of one factor for each variable. Given all the others, the best factor is

    log q(x) = E[log p(y, x, others)] + constant,

which for a conjugate variable lies in its own family. Each update can only raise the free energy, so
cycling through them climbs to a peak (Blei, Kucukelbir and McAuliffe, 2017). Unlike ``mean_field``
it needs no Gaussian form and no random draws, and a normal vector keeps its correlations.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesmodels.samplers.approximation.factorised import Factorised
from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.base.errors import ModelError
from bayesmodels.samplers.base.options import Count
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.recognition.conjugacy import (
    Block,
    category_probabilities,
    closed_form,
    confirm,
    conjugate_blocks,
    scale_of,
)
from bayesmodels.samplers.recognition.factor_graph import Colour, FactorGraph
from bayesmodels.samplers.results import Evidence, Solution
from bayesmodels.samplers.starts import scattered_points, where_positive

SETTLED = 1e-7  # nats that further sweeps are expected to gain, and more for a very large free energy
MOST_SWEEPS = 5000
TRIAL_SWEEPS = 15
MOST_KEPT = 2**23  # numbers in the draws


def coordinate_ascent(
    density: Density, rng: np.random.Generator, *, draws: Count | None = None, starts: Count | None = None
) -> Solution:
    """Fit a conjugate model by variational Bayes, one variable's distribution at a time.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        Draws to return. The default is 4,000, or fewer for a large model.
    starts
        Climbs to begin, of which the best goes on. The default is 4 with discrete variables, and otherwise 1.

    Returns
    -------
    Solution
        Each variable's distribution by name, draws, and the free energy, which is a lower bound on the log evidence.

    Raises
    ------
    ModelError
        If a variable is neither conjugate nor discrete and finite.

    References
    ----------
    Blei, Kucukelbir and McAuliffe (2017). Variational inference: a review for statisticians. Journal of the American
    Statistical Association 112, 859-877.
    """
    blocks = conjugate_blocks(density, "coordinate_ascent", rng)
    solution = ascend(density, blocks, blocks, "coordinate_ascent", draws, starts, rng)
    found = solution.diagnostics["free_energy"]
    evidence = Evidence(
        log_z=float(found), mcse=0.0, method="coordinate_ascent", kind="lower bound", warnings=solution.warnings
    )
    return replace(solution, evidence=evidence)


def ascend(
    density: Density,
    blocks: Sequence[Block],
    random: Sequence[Block],
    method: str,
    draws: int | None,
    starts: int | None,
    rng: np.random.Generator,
) -> Solution:
    """Blocks that are not ``random`` stay point masses, at the peak of their distribution. That is the EM algorithm."""
    graph = FactorGraph(density, method) if density.discrete else None
    count = starts or (4 if graph else 1)
    points = np.vstack([where_positive(density, density.initial_point[None]), scattered_points(density, count, rng)])[
        :count
    ]
    fixed = {
        block: scale_of(density, block.name, points[-1] + 0.5 * density.is_continuous)
        for block in blocks
        if block not in random
    }
    for block, scale in fixed.items():
        if not scale:
            raise ModelError(
                f"{method} cannot find the peak of {block.name!r} under its transform. Use 'coordinate_ascent'."
            )
    own_terms = density.only(tuple(block.name for block in fixed))

    def sweep(q: Factorised, path: list[tuple[float, float]]) -> bool:
        parts: list[Block | Colour] = [*q.labels, *random, *fixed]
        for part in parts:
            q.update(part)
            if isinstance(part, Block) and part in fixed:
                q.nodes[part] = q.families[part].peak(of_log=fixed[part] == "exp")
        accuracy, complexity = q.accuracy_and_complexity(random)
        if fixed:  # a point estimate is scored on its own scale, with no Jacobian
            point = q.draw(1, random, rng)
            complexity += own_terms.gradient(point)[0][0] - own_terms.gradient(point, jacobian=False)[0][0]
        path.append((accuracy, complexity))
        return _has_settled(-np.diff(path[-3:], axis=1)[:, 0])

    with np.errstate(all="ignore"):
        trials = [(Factorised(density, blocks, graph, point), list[tuple[float, float]]()) for point in points]
        for q, path in trials:
            any(sweep(q, path) for _ in range(TRIAL_SWEEPS))
        q, path = max(trials, key=lambda trial: np.nan_to_num(trial[1][-1][0] - trial[1][-1][1], nan=-np.inf))
        converged = any(sweep(q, path) for _ in range(MOST_SWEEPS))
    accuracy, complexity = path[-1]
    if not np.isfinite(accuracy - complexity):
        raise ModelError(
            f"{method} found no finite free energy for {', '.join(map(repr, density.names[:8]))}: a value of one rules "
            "out values of another, or a prior is too vague for an empty component. Use 'smc'."
        )

    drawn = q.draw(draws or int(np.clip(MOST_KEPT // density.size, 20, 4000)), random, rng)
    confirm(density, random, drawn[:2], method, rng)
    forms = category_probabilities(density, list(q.labels), [label.log_p[0] for label in q.labels.values()])
    for block in random:
        forms |= closed_form(density, block.name, q.families[block], drawn[0])
    steps = pd.DataFrame(path, columns=["accuracy", "complexity"])
    return Solution(
        points=drawn[None],
        closed_forms=forms,
        path=steps.assign(free_energy=steps.accuracy - steps.complexity),
        diagnostics={"free_energy": accuracy - complexity, "accuracy": accuracy, "complexity": complexity},
        warnings=() if converged else (f"{method} did not converge in {MOST_SWEEPS} sweeps. Use 'nuts' or 'smc'.",),
    )


def _has_settled(energies: Array) -> bool:
    """The gains shrink geometrically, so their ratio says how much is left."""
    if len(energies) < 3:
        return False
    before, last = np.diff(energies)
    rounding = 1e-13 * abs(energies[-1])
    return bool(not last > rounding or (last < before and last**2 / (before - last) < SETTLED + 1e4 * rounding))
