"""R-hat and the effective sample sizes, against ArviZ's."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import signal

from bayesmodels.samplers.numerics.convergence import TAILS, statistics


@pytest.mark.parametrize(("chains", "length"), [(4, 1000), (2, 101), (1, 400), (3, 9)])
def test_the_statistics_are_arviz_s(chains, length):
    noise = np.random.default_rng(1).standard_normal((chains, length))
    draws = [signal.lfilter([1], [1, -memory], noise) for memory in (-0.7, 0, 0.6, 0.999)]
    apart = np.arange(chains)[:, None]
    draws = np.array([*draws, draws[2].round(), draws[2] > 0.5, noise + apart, noise * (1 + apart), 1 / noise])
    axes, halves = {"chain_axis": 1, "draw_axis": 2}, draws if chains > 1 else draws.reshape(len(draws), 2, -1)
    with np.errstate(all="ignore"):
        r_hat, bulk = array_stats.rhat(halves, **axes), array_stats.ess(draws, **axes)
        tail = array_stats.ess(draws, method="tail", prob=TAILS, **axes)
    np.testing.assert_allclose(statistics(draws), [r_hat, bulk, tail], rtol=1e-9)
