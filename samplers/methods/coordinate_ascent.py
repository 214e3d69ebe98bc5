"""Mean-field variational Bayes by coordinate ascent, with its updates derived from the model.

Take q to be a product of one factor for each variable. Given all the others, the best factor is

    log q(x) = E[log p(y, x, others)] + constant,

which for a conjugate variable lies in its own family. Each update can only raise the free energy, so
cycling through them climbs to a peak (Blei, Kucukelbir and McAuliffe, 2017). Unlike ``mean_field``
it needs no Gaussian form and no random draws, and a normal vector keeps its correlations.

The expectation is taken in ``Factorised.update``, in ``approximation/factorised.py``.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesmodels.samplers.approximation.factorised import Factorised
from bayesmodels.samplers.base import Array, Count, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.recognition.closed_forms import category_probabilities, closed_form, scale_of
from bayesmodels.samplers.recognition.conjugacy import Block, confirm, conjugate_blocks
from bayesmodels.samplers.recognition.factor_graph import FactorGraph
from bayesmodels.samplers.results import Evidence, Solution
from bayesmodels.samplers.starts import scattered_points, where_positive

SETTLED = 1e-7  # nats that further sweeps are expected to gain, and more for a very large free energy
MAX_SWEEPS = 5000
TRIAL_SWEEPS = 15
MAX_KEPT = 2**23  # numbers in the draws


class Ascent:
    """One climb of the free energy. The blocks in ``point_scales`` stay point masses, which is the EM algorithm."""

    def __init__(self, q: Factorised, uncertain: Sequence[Block], point_scales: dict[Block, str]):
        self.q, self.uncertain, self.point_scales = q, uncertain, point_scales
        self.accuracies, self.complexities = list[float](), list[float]()

    def sweep(self) -> None:
        """Replace each factor of q in turn by the best one, given the others."""
        for colour in self.q.labels:
            self.q.update(colour)
        for block in self.uncertain:
            self.q.update(block)
        for block, scale in self.point_scales.items():
            self.q.update(block)
            self.q.nodes[block] = self.q.families[block].peak(of_log=scale == "exp")

    def run(self, sweeps: int, rng: np.random.Generator) -> bool:
        """Sweep until the free energy settles, and say whether it did."""
        for _ in range(sweeps):
            self.sweep()
            accuracy, complexity = self.q.accuracy_and_complexity(self.uncertain)
            self.accuracies.append(accuracy)
            self.complexities.append(complexity + self._log_jacobian(rng))
            if _has_settled(np.subtract(self.accuracies[-3:], self.complexities[-3:])):
                return True
        return False

    @property
    def free_energy(self) -> float:
        return self.accuracies[-1] - self.complexities[-1]

    def _log_jacobian(self, rng: np.random.Generator) -> float:
        """Of the point masses, which are scored on their own scale and so without it."""
        if not self.point_scales:
            return 0.0
        priors = self.q.density.only(tuple(block.name for block in self.point_scales))
        point = self.q.draw(1, self.uncertain, rng)
        return float(priors.gradient(point).log_prior[0] - priors.gradient(point, jacobian=False).log_prior[0])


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
    bound, doubts = solution.diagnostics["free_energy"], solution.warnings
    evidence = Evidence(log_z=bound, mcse=0.0, method="coordinate_ascent", kind="lower bound", warnings=doubts)
    return replace(solution, evidence=evidence)


def ascend(
    density: Density,
    blocks: Sequence[Block],
    uncertain: Sequence[Block],
    method: str,
    draws: int | None,
    starts: int | None,
    rng: np.random.Generator,
) -> Solution:
    """The best of several climbs. Blocks that are not ``uncertain`` stay point masses."""
    graph = FactorGraph(density, method) if density.discrete else None
    count = starts or (4 if graph else 1)
    initial = where_positive(density, density.initial_point[None])
    points = np.vstack([initial, scattered_points(density, count, rng)])[:count]
    scales = {block: _point_scale(density, block, points[-1], method) for block in blocks if block not in uncertain}

    with np.errstate(all="ignore"):
        trials = [Ascent(Factorised(density, blocks, graph, point), uncertain, scales) for point in points]
        for trial in trials:
            trial.run(TRIAL_SWEEPS, rng)
        best = max(trials, key=lambda trial: np.nan_to_num(trial.free_energy, nan=-np.inf))
        converged = best.run(MAX_SWEEPS, rng)
    if not np.isfinite(best.free_energy):
        raise ModelError(
            f"{method} found no finite free energy for {', '.join(map(repr, density.names[:8]))}: a value of one rules "
            "out values of another, or a prior is too vague for an empty component. Use 'smc'."
        )

    q = best.q
    drawn = q.draw(draws or int(np.clip(MAX_KEPT // density.size, 20, 4000)), uncertain, rng)
    confirm(density, uncertain, drawn[:2], method, rng)
    forms = category_probabilities(density, q.labels)
    for block in uncertain:
        forms |= closed_form(density, block.name, q.families[block], drawn[0])
    path = pd.DataFrame({"accuracy": best.accuracies, "complexity": best.complexities})
    path["free_energy"] = path.accuracy - path.complexity
    return Solution(
        points=drawn[None],
        closed_forms=forms,
        path=path,
        diagnostics={name: float(path[name].iloc[-1]) for name in ("free_energy", "accuracy", "complexity")},
        warnings=() if converged else (f"{method} did not converge in {MAX_SWEEPS} sweeps. Use 'nuts' or 'smc'.",),
    )


def _point_scale(density: Density, block: Block, point: Array, method: str) -> str:
    if not (scale := scale_of(density, block.name, point + 0.5 * density.is_continuous)):
        raise ModelError(
            f"{method} cannot find the peak of {block.name!r} under its transform. Use 'coordinate_ascent'."
        )
    return scale


def _has_settled(energies: Array) -> bool:
    """The gains shrink geometrically, so their ratio says how much is left."""
    if len(energies) < 3:
        return False
    before, last = np.diff(energies)
    rounding = 1e-13 * abs(energies[-1])
    if not last > rounding:
        return True
    remainder = last**2 / (before - last) if last < before else np.inf  # the sum of the gains to come
    return bool(remainder < SETTLED + 1e4 * rounding)
