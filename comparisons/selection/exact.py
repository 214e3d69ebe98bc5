"""Random-effects model selection, exactly.

With the frequencies integrated out, subjects draw their models from a Pólya urn: after ``i``
subjects with counts ``n``, the next takes model ``k`` with probability
``(prior[k] + n[k]) / (sum(prior) + i)``. So the counts are a hidden Markov chain. A forward pass
gives the evidence and the weight of every final count; a backward pass gives the attributions.
"""

from math import comb, isqrt

import numpy as np

from bayesmodels.comparisons.selection.dirichlet import DirichletMixture, GroupSolution
from bayesmodels.samplers.base import Array

MAX_STEPS = 7e8  # about half a minute
MAX_CELLS = 1e8  # about 3 GB
NEGLIGIBLE = 1e-7  # bounds the total weight of the components that are left out of the result


def cost(subjects: int, models: int) -> float:
    """The work of the exact method, as a share of the most that it will take on."""
    if min(subjects, models) > 30:
        return np.inf
    steps, cells = models * comb(subjects + models, models), models * comb(subjects + models - 1, subjects)
    return max(steps / MAX_STEPS, cells / MAX_CELLS)


def exact(likelihood: Array, prior: Array) -> GroupSolution:
    """Sum over every way to count the subjects into models."""
    subjects, models = likelihood.shape
    if cost(subjects, models) > 1:
        raise ValueError(
            f"{subjects} subjects and {models} models are too many for method='exact'. "
            "Use method='nuts', which samples the same posterior."
        )
    counts, successors = _lattice(subjects, models)
    sizes = [comb(i + models - 1, i) for i in range(subjects + 1)]
    # In a table sorted by model, counts that matter in the end could underflow on the way.
    order = np.random.default_rng(0).permutation(subjects)

    def chances(i: int, k: int) -> Array:
        """For each count before subject ``i``: the urn's chance of model ``k``, times its likelihood."""
        taken = counts[k, : sizes[i]] + (prior[k] + (i - subjects if k == models - 1 else 0))
        taken *= likelihood[order[i], k] / (prior.sum() + i)
        return taken

    def advance(weights: Array, i: int) -> tuple[Array, float]:
        after = np.zeros(sizes[i + 1])
        for k in range(models):
            np.add.at(after, successors[k, : sizes[i]], weights * chances(i, k))
        total = after.sum()
        return after / total, total

    # Keeping every step's weights would fill the memory: keep a few, and redo those in between.
    stride = isqrt(subjects)
    weights, log_z, kept = np.ones(1), 0.0, {}
    for i in range(subjects):
        if i % stride == 0:
            kept[i] = weights
        weights, total = advance(weights, i)
        log_z += np.log(total)

    attributions, ahead = np.empty_like(likelihood), np.ones(sizes[-1])
    for i in reversed(range(subjects)):
        for j in range(max(kept), i):
            kept[j + 1] = advance(kept[j], j)[0]
        before, behind = kept.pop(i), np.zeros(sizes[i])
        for k in range(models):
            through = chances(i, k) * ahead.take(successors[k, : sizes[i]])
            attributions[order[i], k] = before @ through
            behind += through
        ahead = behind / behind.max()

    matter = weights > NEGLIGIBLE / len(weights)
    posterior = DirichletMixture(prior=prior, counts=counts.T[matter], weights=weights[matter] / weights[matter].sum())
    return GroupSolution(
        posterior=posterior,
        attributions=attributions / attributions.sum(axis=1, keepdims=True),
        log_z=float(log_z),
        diagnostics={"terms": sizes[-1]},
    )


def _lattice(subjects: int, models: int) -> tuple[Array, Array]:
    """Every final count (a column each), and the column reached by one more subject of each model.

    Columns are in order of the total of all models but the last. So the counts possible after
    fewer subjects are the leading columns, with fewer in the last model, and one table serves all steps.
    """
    counts = np.zeros((0, 1), np.int16)
    for known in range(models - 1):
        totals = counts.sum(axis=0, dtype=np.int16)
        ends = [comb(total + known, known) for total in range(subjects + 1)]
        counts = np.hstack([np.vstack([counts[:, :end], total - totals[:end]]) for total, end in enumerate(ends)])
    running = counts.cumsum(axis=0, dtype=np.int16)
    successors = np.empty((models, counts.shape[1]), np.int32)
    successors[-1] = np.arange(counts.shape[1])
    for k in reversed(range(models - 1)):
        jumps = np.array([comb(total + k, k) for total in range(subjects + 1)], np.int32)
        successors[k] = successors[k + 1] + jumps[running[k]]
    return np.vstack([counts, subjects - running[-1]]), successors
