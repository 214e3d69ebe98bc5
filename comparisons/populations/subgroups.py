"""Subgroups of one model's population, and the evidence for their number."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import softmax

from bayesmodels.comparisons.populations.draws import Posterior
from bayesmodels.comparisons.populations.inference import Inference
from bayesmodels.comparisons.populations.normal import NormalFamily
from bayesmodels.samplers.base import Array

MAX_SUBGROUPS = 5  # whose labellings number 120


def most_probable(
    single: Inference, found: Posterior, numbers: Sequence[int], tolerance: float, draws: int
) -> tuple[Inference, Posterior, pd.DataFrame]:
    """The fit with the most probable of these numbers of subgroups, and a table of them all."""
    family, fits = single.family, dict[int, tuple[Inference, Posterior]]()
    assert isinstance(family, NormalFamily)
    for number in numbers:
        if number == 1:
            fits[number] = single, found
        else:
            hierarchy = replace(family.hierarchy, anchors=_anchors(family, found, number))
            inference = Inference(NormalFamily(hierarchy, family.design), single.cohort, single)
            fits[number] = inference, inference.solve(tolerance, draws)
    rows = [(each.log_z, each.mcse, bool(each.doubts)) for _, each in fits.values()]
    table = pd.DataFrame(rows, pd.Index(numbers, name="subgroups"), ["log_z", "mcse", "doubted"])
    table.insert(2, "probability", softmax(table["log_z"].to_numpy()))
    inference, best = fits[table["log_z"].idxmax()]
    doubts = [f"With {number} subgroups: {doubt}" for number, (_, each) in fits.items() for doubt in each.doubts]
    return inference, replace(best, doubts=tuple(doubts)), table if doubts else table.drop(columns="doubted")


def _anchors(family: NormalFamily, found: Posterior, number: int) -> Array:
    """Split the subjects, again and again, across the direction in which a cluster varies most."""
    (own,) = family.hierarchy.parameters.values()
    picks = found.weighed.averages[0].picks[..., : len(own.labels)][..., own.is_shared]
    spread = picks.std(0).mean(0)
    clusters = [(picks.mean(1) - picks.mean((0, 1))) / spread]
    while len(clusters) < number:
        z = clusters.pop(np.argmax([len(each) * each.var(0).sum() for each in clusters]))
        offsets = z - z.mean(0)
        is_above = offsets @ np.linalg.svd(offsets, full_matrices=False)[2][0] > 0
        clusters += [z[is_above], z[~is_above]] if 0 < is_above.sum() < len(z) else [z, z]
    centres = np.array([each.mean(0) for each in clusters])
    return centres[np.argsort(centres[:, centres.var(0).argmax()])] / spread
