"""Run this file to write the example of each result for a new format version."""

import dataclasses
import datetime
import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import bayesmodels as bm
from bayesmodels.comparisons.files.storage import FORMAT_VERSION
from bayesmodels.comparisons.files.tags import CLASSES, class_of, tag_of
from bayesmodels.comparisons.studies.checkpoint import Checkpoint
from tests.comparisons.examples import line, make_results

EXAMPLES = Path(__file__).parents[1] / "saved"


def assert_same(loaded, original):
    if dataclasses.is_dataclass(original):
        assert type(loaded) is type(original)
        for field in dataclasses.fields(original):
            if field.metadata.get("saved", True):
                assert_same(getattr(loaded, field.name), getattr(original, field.name))
    elif isinstance(original, dict):
        assert list(loaded) == list(original)
        assert_same(list(loaded.values()), list(original.values()))
    elif isinstance(original, list | tuple):
        assert type(loaded) is type(original)
        for pair in zip(loaded, original, strict=True):
            assert_same(*pair)
    elif isinstance(original, pd.DataFrame | pd.Series):
        pd.testing.assert_frame_equal(pd.DataFrame(loaded), pd.DataFrame(original), check_exact=True)
    elif isinstance(original, xr.DataTree):
        xr.testing.assert_identical(loaded, original)
    else:
        np.testing.assert_array_equal(loaded, original, strict=True)


def test_every_result_loads_whole(tmp_path):
    results = make_results()
    loaded = bm.load(bm.save(results, tmp_path / "results.nc"))
    assert_same(loaded, results)
    assert repr(loaded) == repr(results)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_files_of_every_format_version_still_load(version):
    results = bm.load(EXAMPLES / f"format_{version}.nc")
    assert all(repr(result) for result in results.values())
    assert results["study"].log_z.index[0] == "007"
    assert results["fit"].idata.posterior["term"].values.tolist() == ["shift", "slope"]
    assert results["map"].probability.shape == (3, 4)
    assert (results["segmentation"].labels == np.arange(20) % 2).all()
    assert 0 < results["classifier"].predict(pd.DataFrame({"x": [0.0], "y": 0.0}))[0] < 1
    again = bm.group_bms(results["study"], "exact")
    np.testing.assert_allclose(again.table["exceedance"], results["group"].table["exceedance"])


def test_the_other_results_of_format_1_load_whole():
    results = bm.load(EXAMPLES / "format_1_more.nc")
    assert all(repr(result) for result in results.values())
    assert results["exact"].closed_forms["mean"].distribution.mean() == pytest.approx(1 / 5)
    assert results["empirical_bayes"].values["spread"] == pytest.approx(np.sqrt(84.75 / 5 - 1), rel=0.02)
    assert results["findings"].gaussian.covariance.tolist() == [[0.25]]
    assert bm.dcm.simulate(results["specification"], {"C[cue -> V1]": 1}).shape == (12, 1)


def test_a_checkpoint_of_format_1_opens_whole_and_takes_new_fits(tmp_path):
    def normal_mean(rows):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("mean"), 1, observed=rows["y"])
        return model

    path = Path(shutil.copy(EXAMPLES / "format_1.jsonl", tmp_path))
    trials = pd.DataFrame({"subject": ["007", "007", "b", "b"], "y": [0.5, 1.5, -1, 0]})
    runs = [bm.study({"m": normal_mean}, trials, checkpoint=path, cores=1, random_seed=1) for _ in range(2)]
    assert [run.reused for run in runs] == [0, 2]
    with closing(Checkpoint(path)) as saved:
        for subject, y in trials.groupby("subject")["y"]:
            old, new = (saved.read(subject, "m", key) for key in saved.keys(subject, "m"))
            assert old.evidence.log_z == pytest.approx(stats.multivariate_normal.logpdf(y, cov=np.eye(2) + 1), abs=0.01)
            assert (old.parameters, old.draws.shape) == (new.parameters, new.draws.shape)


def test_every_tag_names_its_class():
    assert all(tag_of(object.__new__(class_of(tag))) == tag for tag in CLASSES)


def test_awkward_tables_and_arrays(tmp_path):
    table = pd.DataFrame(
        {
            "a/b": ["007", None],
            3: pd.Categorical(["x", "y"], ordered=True),
            "when": pd.to_datetime(["2020-01-02", None]),
            "maybe": pd.array([1, None], "Int64"),
            "mixed": [1, "é"],
            "flag": [True, False],
            "band": pd.cut([20, 40], [0, 30, 99]),
            "span": pd.interval_range(0, 2),
            "month": pd.period_range("2020-01", periods=2, freq="M"),
            "zoned": pd.to_datetime(["2020-01-02", "2020-07-02"]).tz_localize("Europe/Zurich"),
            "took": pd.to_timedelta([1.5, None], "s"),
            "day": [datetime.date(2024, 1, 2), datetime.time(9, 30)],
        },
        pd.MultiIndex.from_tuples([(1, "a"), (2, "b")], names=["n", None]),
    )
    values = [
        table,
        table.iloc[:0, :1],
        table[[]],
        np.array(["a", "bc"]),
        np.empty((0, 3)),
        np.array(2),
        {(1, 2): -np.inf},
    ]
    assert_same(bm.load(bm.save(values, tmp_path / "values.nc")), values)


def test_a_probability_keeps_its_error(tmp_path):
    rows = pd.DataFrame({"x": [0.0, 1], "y": 0.5})
    found = bm.fit(line(rows), "exact", draws=50, random_seed=1).probability(lambda effect: effect[0] > 0)
    loaded = bm.load(bm.save(found, tmp_path / "probability.nc"))
    assert (loaded, loaded.mcse) == (found, found.mcse)


@pytest.mark.parametrize(
    "labels", [pd.interval_range(0, 2), pd.Index([1, "a"]), pd.Index([datetime.date(2024, 1, k) for k in (1, 2)])]
)
def test_draws_keep_labels_that_netcdf_has_no_type_for(tmp_path, labels):
    draws = xr.DataTree.from_dict({"posterior": xr.Dataset({"effect": ("level", [1.0, 2])}, {"level": labels})})
    assert_same(bm.load(bm.save(draws, tmp_path / "draws.nc")), draws)


@pytest.mark.parametrize("name", ["result.mat", "result.CSV", "result.pkl", "result.json"])
def test_a_name_may_not_promise_another_format(tmp_path, name):
    with pytest.raises(ValueError, match=r"writes NetCDF.*result\.nc"):
        bm.save([1], tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_gives_one_error_and_leaves_the_old_file(tmp_path):
    pytest.importorskip("resource")
    path = bm.save([1], tmp_path / "result.nc")
    code = f"""
import resource, numpy, bayesmodels as bm
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    bm.save(numpy.ones(100_000), {str(path)!r}, overwrite=True)
except OSError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-Bc", code], capture_output=True, text=True, check=True)
    assert f"Cannot write {path}" in done.stdout
    assert not done.stderr
    assert bm.load(path) == [1]
    assert list(tmp_path.iterdir()) == [path]


def test_nothing_is_overwritten_by_accident(tmp_path):
    path = bm.save([1], tmp_path / "result.nc")
    with pytest.raises(FileExistsError):
        bm.save([2], path)
    with pytest.raises(TypeError, match="Cannot save"):
        bm.save([print], path, overwrite=True)
    assert bm.load(path) == [1]
    assert bm.load(bm.save([2], path, overwrite=True)) == [2]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("outline", json.dumps({"result": ["pathlib", "Path", {}]}), "not a result of bayesmodels"),
        (
            "outline",
            json.dumps({"result": ["bayesmodels.comparisons.storage", "Path", {}]}),
            "not a result of",
        ),
        ("bayesmodels_format", FORMAT_VERSION + 1, "Upgrade"),
    ],
)
def test_only_our_own_results_load(tmp_path, attribute, value, message):
    with h5py.File(path := bm.save([1], tmp_path / "result.nc"), "a") as file:
        file.attrs[attribute] = value
    with pytest.raises(ValueError, match=message):
        bm.load(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        bm.load(path)


if __name__ == "__main__":
    bm.save(make_results(), EXAMPLES / f"format_{FORMAT_VERSION}.nc", overwrite=True)
