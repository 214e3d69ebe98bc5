"""The tools on bare arrays, against dense algebra and closed forms."""

import numpy as np
import pytest
from scipy import sparse, special, stats

from bayesmodels.samplers.numerics import envelope
from bayesmodels.samplers.numerics.ascent import ascend, by_differences, mound_at
from bayesmodels.samplers.numerics.gaussians import heavy_draws, heavy_log_density
from bayesmodels.samplers.numerics.lattice import even_points
from bayesmodels.samplers.numerics.ridges import follow, likely_parents

SIZE = 30
INDEX = np.arange(SIZE)
PATTERNS = {
    "blocks": (INDEX[:, None] % 10 == INDEX % 10, 3),
    "band": (np.abs(INDEX[:, None] - INDEX) < 2, 3),
    "arrow": (np.eye(SIZE, dtype=bool) | (INDEX == 4) | (INDEX[:, None] == 4), 2),
    "dense": (np.ones((SIZE, SIZE), bool), SIZE),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_sparse_matrix_is_recovered_from_few_products_and_factorised(name):
    pattern, colours = PATTERNS[name]
    rng = np.random.default_rng(1)
    matrix = pattern * rng.normal(size=pattern.shape)
    order, shape = envelope.envelope_of(sparse.csr_array(pattern), np.zeros(SIZE, int))
    matrix = (matrix + matrix.T + SIZE * np.eye(SIZE))[np.ix_(order, order)]
    assert shape.colours.max() + 1 == colours
    assert shape.length == np.tril(pattern).sum()  # so the order adds no fill

    factors = shape.matrices(((shape.colours == np.arange(colours)[:, None]) @ matrix)[None])
    is_definite, b = np.empty((1, SIZE), bool), rng.normal(size=(1, SIZE))
    expected = np.linalg.solve(matrix, b[0])
    envelope.factorise(factors, shape.first, shape.diagonal, is_definite)
    envelope.solve_lower(factors, shape.first, shape.diagonal, b)
    envelope.solve_upper(factors, shape.first, shape.diagonal, b.T[..., None])
    assert is_definite.all()
    assert b[0] == pytest.approx(expected)


def test_heavy_draws_follow_their_density():
    z = np.linspace(-4, 4, 4001)
    x = heavy_draws(z, 0.7)
    slopes = np.gradient(special.ndtr(z), x)
    assert np.exp(heavy_log_density(x, 0.7))[1:-1] == pytest.approx(slopes[1:-1], rel=1e-3)


@pytest.mark.parametrize("size", [1, 4, 7])
def test_even_points_can_be_taken_in_turns(size):
    whole = even_points(size, np.random.default_rng(1)).take(64).reshape(16, 64, size)
    points = even_points(size, np.random.default_rng(1))
    assert np.hstack([points.take(32).reshape(16, 32, size) for _ in range(2)]) == pytest.approx(whole)
    assert (np.sort((64 * whole).astype(int), axis=1) == np.arange(64)[:, None]).all()


def test_climbs_find_and_weigh_a_thin_gaussian():
    covariance = np.array([[4, 1.998e-3], [1.998e-3, 1e-6]])
    heights = lambda x: np.atleast_1d(stats.multivariate_normal.logpdf(x, [3, -1], covariance)) - 7  # noqa: E731
    summits = ascend(heights, by_differences(heights), np.random.default_rng(1).normal(size=(4, 2)), np.ones(2))
    mound = mound_at(heights, summits.points[0], summits.covariances[0])
    assert mound.log_mass == pytest.approx(-7)
    assert mound.cholesky @ mound.cholesky.T == pytest.approx(covariance, rel=1e-4)


def test_a_saddle_is_no_mound():
    assert mound_at(lambda x: x[:, 0] ** 2 - x[:, 1] ** 2, np.zeros(2), np.eye(2)) is None


def test_a_ridge_straightens_a_curved_funnel():
    def heights(x):
        return stats.norm.logpdf(x[:, 1]) + stats.norm.logpdf(x[:, ::2].T, x[:, 1] ** 2, np.exp(x[:, 1] / 3)).sum(0)

    rng = np.random.default_rng(1)
    assert likely_parents(heights, np.zeros(3), np.eye(3), rng, is_strict=True)[0] == 1
    ridge, z = follow(heights, np.zeros(3), np.eye(3), parent=1), rng.uniform(-2, 2, (200, 3))
    back, log_volume = ridge.inverse(ridge.forward(z))
    assert back == pytest.approx(z)
    assert heights(ridge.forward(z)) + log_volume == pytest.approx(stats.norm.logpdf(z).sum(1), abs=0.15)
