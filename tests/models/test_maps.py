"""Posterior probability maps."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import bayesmodels as bm

DESIGN = pd.DataFrame({"task": np.arange(120) // 10 % 2, "drift": np.linspace(-1, 1, 120)})


@pytest.fixture(scope="module")
def brain():
    rng = np.random.default_rng(1)
    effect, autoregression = rng.normal(0, 0.5, (20, 20, 5)), rng.normal(0, 0.2, 2000)
    noise = [signal.lfilter([1], [1, -a], rng.normal(0, rng.lognormal(0, 0.3), 120)) for a in autoregression]
    scans = 1e4 + effect[..., None] * DESIGN.task.to_numpy() + np.reshape(noise, (20, 20, 5, 120))
    return scans, effect, bm.models.probability_map(scans, DESIGN, "task", threshold=0.3)


def test_priors_are_recovered_and_probabilities_are_calibrated(brain):
    _, effect, found = brain
    assert found.priors.weight_sigma[0] == pytest.approx(0.5, abs=0.04)
    assert found.priors.weight_sigma[1] < 0.06  # nothing drifts
    assert found.priors.autoregression_sigma[0] == pytest.approx(0.2, abs=0.02)
    assert stats.kstest(((effect - found.effect) / found.effect_sd).ravel(), "norm").pvalue > 1e-3
    p = found.probability
    assert abs((effect > 0.3).sum() - p.sum()) < 4 * np.sqrt((p * (1 - p)).sum())


@pytest.mark.parametrize("order", [0, 2])
def test_each_voxel_is_coordinate_ascent_on_its_own_model(brain, order):
    found = bm.models.probability_map(brain[0], DESIGN, [1, -1], order=order)
    forms = bm.fit(found.model(3, 7, 2), "coordinate_ascent", random_seed=1).closed_forms
    weights = forms["weights"].distribution
    assert np.abs((found.weights[3, 7, 2] - weights.mean()) / weights.std()).max() < 0.01
    assert found.noise_sd[3, 7, 2] == pytest.approx(forms["precision"].distribution.mean() ** -0.5, rel=1e-3)


def test_pure_noise_shows_nothing():
    scans = np.random.default_rng(1).normal(size=(3000, 120))
    assert bm.models.probability_map(scans, DESIGN, "task").probability.max() < 0.95


def test_files(brain, tmp_path):
    nibabel, affine = pytest.importorskip("nibabel"), np.diag([2.0, 2, 3, 1])
    scans, mask = brain[0].copy(), np.indices((20, 20, 5))[0] > 4
    scans[10, 0, 0, 3] = np.nan
    nibabel.Nifti1Image(scans, affine).to_filename(tmp_path / "scans.nii")
    with pytest.warns(bm.TrustWarning, match="1 voxels"):
        found = bm.models.probability_map(tmp_path / "scans.nii", DESIGN, {"task": 1}, mask=mask, threshold=0.3)
    assert np.isnan(found.probability).sum() == 501
    assert np.nanmax(np.abs(found.probability - brain[2].probability)) < 0.03
    bm.load(bm.save(found, tmp_path / "map.nc")).to_nifti(tmp_path / "map.nii.gz")
    written = nibabel.load(tmp_path / "map.nii.gz")
    np.testing.assert_allclose(written.get_fdata(), found.probability, atol=1e-6)
    np.testing.assert_array_equal(written.affine, affine)
    with pytest.raises(FileExistsError):
        found.to_nifti(tmp_path / "map.nii.gz")
    with pytest.raises(ValueError, match="another space"):
        bm.models.probability_map(
            tmp_path / "scans.nii", DESIGN, "task", mask=nibabel.Nifti1Image(1.0 * mask, np.eye(4))
        )
    shown = found.plot(section=2).axes[0].images[1].get_array()
    assert shown.count() == (found.probability[..., 2] >= 0.95).sum() > 0


@pytest.mark.parametrize(
    ("design", "contrast", "message"),
    [(DESIGN, "tsak", "'task'"), (DESIGN, [1], "2 regressors"), (DESIGN[1:], "task", "119 rows"),
     (DESIGN.assign(again=DESIGN.task), "task", "rank 2")],
)  # fmt: skip
def test_bad_designs_are_named(brain, design, contrast, message):
    with pytest.raises(ValueError, match=message):
        bm.models.probability_map(brain[0], design, contrast)


def test_a_written_map_keeps_the_space_and_its_units(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    scans = nibabel.Nifti1Image(np.random.default_rng(1).normal(size=(3, 3, 2, 20)), None)
    scans.set_qform(np.diag([2.0, 2, 3, 1]), "scanner")
    scans.set_sform(np.diag([-2.0, 2, 3, 1]), "mni")
    scans.header.set_xyzt_units("mm", "sec")
    found = bm.models.probability_map(scans, np.arange(20) % 2, [1])
    bm.load(bm.save(found, tmp_path / "map.nc")).to_nifti(tmp_path / "map.nii.gz")
    written = nibabel.load(tmp_path / "map.nii.gz")
    np.testing.assert_equal(written.get_qform(coded=True), scans.get_qform(coded=True))
    np.testing.assert_equal(written.get_sform(coded=True), scans.get_sform(coded=True))
    assert written.header.get_xyzt_units() == ("mm", "unknown")
    np.testing.assert_allclose(written.get_fdata(), found.probability, rtol=1e-6)
