"""Check at run time that our density is PyMC's.

We interpret graphs ourselves and share that work between models, so every model has a second meaning that could
drift from the first. Each new structure, and a sample of the models that reuse one, is therefore evaluated by PyMC
too. Where the two differ, ``Density`` leaves the model to PyTensor.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
from cachetools import LRUCache
from pytensor.graph.basic import Variable

from bayesmodels.samplers.base import AmbiguousSum, Array, cannot_evaluate
from bayesmodels.samplers.engine.reference import AS_PYMC_RUNS_IT, AS_WRITTEN, STABILISED, Evaluator

# Differences allowed, as a share of the sizes of what is added up. They are far above rounding, and far below an mcse.
TOLERANCE = {"float64": 1e-7, "float32": 1e-4}
SAMPLING = 8  # after the second model of a structure, those checked are the 8th, 64th, 512th and so on
STEP, SLOPE_TOLERANCE, MAX_DIRECTIONS = 1e-4, 1e-3, 8
SLOW_ROUTE = "Our evaluation of this model differs from PyMC's, so PyMC's is used. It is slow: please report the model."


@dataclass
class Record:
    """What is known of one structure."""

    uses: int = 0
    has_failed: bool = False
    true_gradients: dict[Hashable, bool] = field(default_factory=dict)
    """For each choice of terms, whether their gradient is their slope."""

    @property
    def is_due(self) -> bool:
        return self.uses == 2 or self.uses == SAMPLING ** round(np.log(self.uses) / np.log(SAMPLING))

    @property
    def doubts(self) -> tuple[str, ...]:
        """What to say if this use fails its check. It matters only if some before it went unchecked."""
        doubt = (
            "Our density for this model was not PyMC's, so PyMC's was used. Earlier results for models of the same "
            "structure may be wrong: fit them again in this process, and please report the model."
        )
        return (doubt,) if self.uses > 2 else ()


_RECORDS: LRUCache[Hashable, Record] = LRUCache(4096)


def next_use(structure: Hashable, numbers: Sequence[Array]) -> Record:
    """Count a use. Arrays that are empty or could broadcast, where others were not, make a structure new."""
    pattern = tuple(min(length, 2) for number in numbers for length in number.shape)
    record = _RECORDS.setdefault((structure, pattern), Record())
    record.uses += 1
    return record


def agrees_with_pytensor(
    ours: Callable[[Array], Sequence[Array]],
    points: Array,
    arguments: Callable[[Array], Sequence[Array]],
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    sums: Sequence[Sequence[Variable]] = (),
) -> bool:
    """Whether ``ours`` gives the totals of ``sums`` and then the ``outputs``, at each point alone and in one batch.

    ``arguments`` turns points into values of the ``inputs``. If PyTensor can evaluate no point, the model is refused.
    """
    graphs = [*[term for terms in sums for term in terms], *outputs]
    tolerance = TOLERANCE["float32" if any(x.dtype == "float32" for x in [*inputs, *graphs]) else "float64"]
    alone = [_attempt(ours, point[None]) for point in points]
    usable = [i for i, found in enumerate(alone) if not isinstance(found, Exception)]
    together = _attempt(ours, points[usable]) if usable else []

    def agrees_at(i: int, theirs: Sequence[Array] | Exception) -> bool:
        if isinstance(theirs, Exception) or i not in usable:
            return isinstance(theirs, Exception) and not isinstance(theirs, AmbiguousSum) and i not in usable
        if isinstance(together, Exception):
            return False
        expected = _expected(theirs, [len(terms) for terms in sums])
        ours_here = [[x[0] for x in alone[i]], [x[usable.index(i)] for x in together]]  # type: ignore[union-attr]
        return all(_close(x, *y, tolerance) for found in ours_here for x, y in zip(found, expected, strict=True))

    errors: list[Exception] = []
    for mode in (AS_WRITTEN, STABILISED, AS_PYMC_RUNS_IT):
        evaluate = _attempt(Evaluator, inputs, graphs, mode)
        rows = [[x[0] for x in arguments(point[None])] for point in points]
        found = [evaluate if isinstance(evaluate, Exception) else _attempt(evaluate, *row) for row in rows]
        errors += [theirs for theirs in found if isinstance(theirs, Exception)]
        agrees = all(agrees_at(i, theirs) for i, theirs in enumerate(found))
        if (agrees or mode is AS_PYMC_RUNS_IT) and all(isinstance(theirs, Exception) for theirs in found):
            raise cannot_evaluate(errors[0]) from errors[0]
        if agrees:
            return True
    warnings.warn(SLOW_ROUTE, RuntimeWarning, stacklevel=1)
    return False


def is_the_slope(gradient: Array, log_joint: Callable[[Array], Array], points: Array, blocks: Sequence[slice]) -> bool:
    """False if differences along a random direction within some block of coordinates plainly give another slope.

    They are plain if two lengths of step agree, as they do not at a kink or in rounding noise.
    """
    rng = np.random.default_rng(0)
    directions = np.zeros((min(len(blocks), MAX_DIRECTIONS), *points.shape))
    for i, block in enumerate(blocks):
        directions[i % MAX_DIRECTIONS, :, block] = rng.normal(size=points[:, block].shape)
    if not len(directions):
        return True
    steps = np.array([1, -1, 1 / 8, -1 / 8])[:, None, None] * STEP
    log_joints = log_joint((points + steps[..., None] * directions).reshape(-1, points.shape[1]))
    log_joints = log_joints.reshape(len(steps), *directions.shape[:2])
    with np.errstate(invalid="ignore", over="ignore"):
        coarse, fine = (log_joints[::2] - log_joints[1::2]) / (2 * steps[::2])
        noise = np.abs(coarse - fine) + 1e-13 * np.abs(log_joints[0]) / STEP
        claimed = np.where(directions != 0, gradient * directions, 0).sum(-1)
        is_close = np.abs(claimed - fine) <= 100 * noise + SLOPE_TOLERANCE * (1 + np.abs(fine))
    return bool((is_close | ~np.isfinite(noise)).all())


def _attempt[T](function: Callable[..., T], *arguments: object) -> T | Exception:
    """To raise is a result like any other, on which the two routes must agree."""
    try:
        return function(*arguments)
    except Exception as error:
        return error


def _expected(results: Sequence[Array], counts: Sequence[int]) -> list[tuple[Array, Array]]:
    """Each total and output, with the size against which its rounding is judged."""
    pending, expected = [np.asarray(x, float) for x in results], []
    for count in counts:
        terms = np.concatenate([np.zeros(0), *[x.ravel() for x in pending[:count]]])
        pending = pending[count:]
        with np.errstate(invalid="ignore", over="ignore"):
            expected.append((np.nan_to_num(terms.sum(), nan=-np.inf, posinf=-np.inf, neginf=-np.inf), abs(terms).sum()))
    return expected + [(x, np.abs(x)) for x in pending]


def _close(ours: Array, theirs: Array, size: Array, tolerance: float) -> bool:
    if ours.shape != theirs.shape:
        return False
    with np.errstate(invalid="ignore"):
        is_near = np.isfinite(theirs) & (np.abs(ours - theirs) <= tolerance * (10 + size))
    return bool((is_near | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))).all())
