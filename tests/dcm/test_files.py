"""SPM's files, written here in both of MATLAB's formats, and the command that analyses them."""

import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import io, sparse

import bayesmodels as bm
from bayesmodels.dcm.command import dcm as command

INPUTS = np.repeat([[0, 0], [1, 0], [0, 0], [1, 1]] * 3, 80, axis=0).astype(float)
SPEC = bm.dcm.specify(
    ["V1", "V2"],
    pd.DataFrame(INPUTS, columns=["task", "cue"]),
    scans=60,
    dt=0.125,
    repetition_time=2.0,
    echo_time=0.03,
    drives=["task -> V1"],
    connections=["V1 -> V2"],
    modulations={"cue": ["V1 -> V2", "V2 -> V2"]},
)


def cell(rows):
    array = np.empty((len(rows), len(rows[0])), object)
    for index in np.ndindex(array.shape):
        array[index] = rows[index[0]][index[1]]
    return array


def struct(seed=0, strength=0.4, **changes):
    truth = {"C[task -> V1]": 1.0, "A[V1 -> V2]": 0.2, "B[cue: V1 -> V2]": strength}
    bold = bm.dcm.simulate(SPEC, truth, noise=0.1, random_seed=seed).to_numpy()
    return {
        **{field.lower(): (SPEC.prior_variance[field] > 0) * 1.0 for field in "ABC"},
        "d": np.zeros((2, 2, 0)),
        "U": {"u": sparse.csc_array(INPUTS), "dt": 0.125, "name": cell([["task", "cue"]])},
        "Y": {"y": bold, "dt": 2.0, "name": cell([["V1", "V2"]])},
        "delays": np.ones((2, 1)),
        "TE": 0.03,
        "options": {"centre": 0.0, "stochastic": 0.0},
    } | changes


def put(group, name, value):
    """Write one value as MATLAB's version 7.3 does."""
    kind = "double"
    if isinstance(value, dict):
        node, kind = group.create_group(name), "struct"
        for key, item in value.items():
            put(node, key, item)
    elif sparse.issparse(value):
        node = group.create_group(name)
        node.update(data=value.data, ir=value.indices.astype("uint64"), jc=value.indptr.astype("uint64"))
        node.attrs["MATLAB_sparse"] = value.shape[0]
    elif isinstance(value, str):
        node, kind = group.create_dataset(name, data=np.array([[ord(c)] for c in value], "uint16")), "char"
    elif np.size(value) == 0:
        node = group.create_dataset(name, data=np.array(value.shape, "uint64"))
        node.attrs["MATLAB_empty"] = 1
    elif np.asarray(value).dtype == object:
        refs = group.file.require_group("#refs#")
        node, kind = group.create_dataset(name, value.T.shape, h5py.ref_dtype), "cell"
        for index in np.ndindex(value.T.shape):
            node[index] = put(refs, str(len(refs)), value.T[index]).ref
    else:
        node = group.create_dataset(name, data=np.atleast_2d(value).T)
    node.attrs["MATLAB_class"] = np.bytes_(kind)
    return node


def save(path, version="7", **variables):
    if version == "7":
        io.savemat(path, variables)
        return path
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            put(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


@pytest.fixture(params=["7", "7.3"])
def version(request):
    return request.param


def test_dcm_file_gives_the_same_specification(tmp_path, version):
    spec = bm.dcm.read(save(tmp_path / "DCM.mat", version, DCM=struct()))
    pd.testing.assert_frame_equal(spec.parameters, SPEC.parameters)
    pd.testing.assert_frame_equal(spec.inputs, SPEC.inputs)
    np.testing.assert_array_equal(spec.bold, struct()["Y"]["y"])
    assert (spec.echo_time, spec.delays.tolist(), spec.confounds.shape) == (0.03, [1, 1], (60, 1))


def test_one_input_with_its_unit_dimensions_dropped_and_a_gate(tmp_path, version):
    gate = np.zeros((2, 2, 2))
    gate[1, 0, 1] = 1
    inputs = {"u": INPUTS[:, :1], "dt": 0.125, "name": cell([["task"]])}
    dcm = struct(b=np.array([[0.0, 1], [0, 0]]), c=np.array([[1.0], [0]]), d=gate, U=inputs)
    labels = bm.dcm.read(save(tmp_path / "DCM.mat", version, DCM=dcm)).parameters.index
    assert list(labels[3:6]) == ["B[task: V2 -> V1]", "C[task -> V1]", "D[V2: V1 -> V2]"]


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (1, 3), (3, 2)])
def test_gcm_keeps_subjects_and_models_apart(tmp_path, version, shape):
    gcm = cell([[struct(TE=0.01 * (i + 1) + 0.001 * k) for k in range(shape[1])] for i in range(shape[0])])
    specs = bm.dcm.read(save(tmp_path / "GCM.mat", version, GCM=gcm))
    assert [[spec.echo_time for spec in row] for row in specs] == [[dcm["TE"] for dcm in row] for row in gcm]


def test_gcm_of_file_names_from_another_machine(tmp_path, version):
    for k in (1, 2):
        (tmp_path / f"sub-{k}").mkdir()
        save(tmp_path / f"sub-{k}" / "DCM.mat", DCM=struct(TE=k / 100))
    path = save(tmp_path / "GCM.mat", version, GCM=cell([[rf"D:\study\sub-{k}\DCM.mat"] for k in (1, 2)]))
    assert [row[0].echo_time for row in bm.dcm.read(path)] == [0.01, 0.02]
    (tmp_path / "sub-2" / "DCM.mat").rename(tmp_path / "DCM.mat")  # whose it is can no longer be told
    with pytest.raises(FileNotFoundError, match="sub-2"):
        bm.dcm.read(path)


def test_priors_in_the_file_override_the_masks(tmp_path):
    variances = {
        field: SPEC.prior_variance[field] * (field != "B") / 4 for field in SPEC.prior_variance if field != "D"
    }
    spec = bm.dcm.read(save(tmp_path / "DCM.mat", DCM=struct(options={"pC": variances, "hE": 4.0})))
    expected = SPEC.parameters["prior_sd"].drop(["B[cue: V1 -> V2]", "B[cue: V2 -> V2]"]) / 2
    pd.testing.assert_series_equal(spec.parameters["prior_sd"], expected)
    assert spec.spm_noise[0] == 4


def test_second_session_with_a_parametric_modulator(tmp_path):
    padded = np.vstack([np.ones((32, 2)), INPUTS])
    sessions = np.empty((1, 2), [("U", object)])
    sessions[0, 0] = ({"u": padded[:, :1], "dt": 0.125, "name": cell([["other"]])},)
    sessions[0, 1] = ({"u": sparse.csc_array(padded), "dt": 0.125, "name": cell([["task", "cue"]])},)
    design = save(tmp_path / "SPM.mat", SPM={"xY": {"RT": 2.0}, "Sess": sessions})
    vois = [save(tmp_path / f"{r}.mat", xY={"u": np.arange(60.0)[:, None], "name": r, "Sess": 2}) for r in SPEC.regions]
    spec = bm.dcm.read_session(design, vois, echo_time=0.03, drives=["task -> V1"])
    pd.testing.assert_frame_equal(spec.inputs, SPEC.inputs)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (lambda: {"DCM": struct(options={"stochastic": 1})}, "stochastic DCM"),
        (lambda: {"DCM": struct(options={"induced": 1})}, "spectral"),
        (lambda: {"DCM": struct(options={"analysis": "CSD"})}, "spectral"),
        (lambda: {"DCM": {"xU": {"X": 1}, "A": 1}}, "EEG"),
        (lambda: {"DCM": {"a": np.eye(2)}}, "no field 'Y'"),
        (lambda: {"DCM": struct(c=np.ones((3, 2)))}, r"shape \(3, 2\)"),
        (lambda: {"GCM": cell([[struct()], [np.zeros((0, 0))]])}, r"GCM\{2,1\} .* holds no DCM"),
        (lambda: {"SPM": {"a": 1}}, "read_session"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, variables, message):
    with pytest.raises(ValueError, match=message):
        bm.dcm.read(save(tmp_path / "file.mat", **variables()))


def test_a_cut_off_file_is_named(tmp_path):
    path = save(tmp_path / "DCM.mat", DCM=struct())
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match="cannot be read as a MATLAB file"):
        bm.dcm.read(path)


def test_command_goes_from_gcm_and_design_to_a_report(tmp_path):
    dose, forward_only = np.linspace(-1, 1, 10), SPEC.prior_variance["B"] * [[[1]], [[1]]] * [[1], [0]]
    rows = [[struct(k, 0.4 + 0.25 * x), struct(b=forward_only), struct(b=0 * forward_only)] for k, x in enumerate(dose)]
    gcm = save(tmp_path / "GCM.mat", GCM=cell(rows))
    pd.DataFrame({"ID": [f"s{k}" for k in range(10)], "<b>dose": dose}).to_csv(tmp_path / "design.csv", index=False)
    arguments = [str(gcm), str(tmp_path / "design.csv"), "--out", str(tmp_path / "out")]
    result = CliRunner().invoke(
        command,
        [*arguments, "--predict-from", "B(2,1,2)", "--predict-from", "B[*V2 -> V2]"],
        catch_exceptions=False,
    )
    assert "Best template for <b>dose: 2" in result.output
    effect = pd.read_csv(tmp_path / "out" / "effects.csv", index_col=[0, 1]).loc["<b>dose", "B[cue: V1 -> V2]"]
    assert abs(effect["mean"] - 0.25) < 4 * effect["sd"] < 0.2
    assert bm.load(tmp_path / "out" / "leave_one_out.nc").correlation > 0.9
    assert "<b>dose" not in (tmp_path / "out" / "report.html").read_text()
    for wrong, message in (["--predict", "age"], "no column 'age'"), (["-p", "B(1,1,1)"], "not a parameter"):
        assert message in str(CliRunner().invoke(command, arguments + wrong).exception)
    (tmp_path / "slip.csv").write_text("ID,age\n1,30\n2,4o\n")
    assert "'4o' is not a number" in str(CliRunner().invoke(command, [str(gcm), str(tmp_path / "slip.csv")]).exception)
    pd.read_csv(tmp_path / "design.csv")[::-1].to_csv(tmp_path / "design.csv", index=False)
    assert "not sorted by subject" in str(CliRunner().invoke(command, arguments).exception)


def test_importing_the_command_loads_no_numerics():
    code = "import sys, bayesmodels.dcm.command; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_delays_are_those_that_spm_would_use(tmp_path):
    def delays(dcm):
        return bm.dcm.read(save(tmp_path / "DCM.mat", DCM=dcm)).delays.tolist()

    assert delays({name: value for name, value in struct().items() if name != "delays"}) == [1, 1]
    assert delays(struct(M={"delays": np.array([0.5, 1.5])})) == [0.5, 1.5]


def from_events(tmp_path, rows, drive="cue", **options):
    (path := tmp_path / "events.tsv").write_text("onset\tduration\ttrial_type\tcorrect\n" + rows.replace(" ", "\t"))
    options = {"bold": ["V1"], "scans": 40, "repetition_time": 2, "echo_time": 0.03} | options
    return bm.dcm.specify(events=path, drives=[f"{drive} -> V1"], **options)


@pytest.mark.parametrize(
    ("rows", "drive", "area"),
    [
        ("10 2 cue 1\n30 2 cue 0\n50 2 cue -\n", "cue", 6),
        ("10 2 cue 1\nlate n/a press 0\n", "cue", 2),
        ("10 2 cue 1\n30 3 null 0\n", "null", 3),
        ("10 0 cue 1\n79.99 0 cue 0\n", "cue", 2),
        ("10 0 cue 1\n30 2 cue 0\n", "cue", 2.125),
        ("-1 3 cue 1\n", "cue", 2),
    ],
)
def test_the_area_of_events(tmp_path, rows, drive, area):
    spec = from_events(tmp_path, rows, drive)
    assert spec.inputs[drive].sum() * spec.dt == pytest.approx(area)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("10 0 cue 1\n-2 0 cue 0\n", {}, "row 3 is over by the first scan"),
        ("10 0 cue 1\nlate 0 cue 0\n", {}, "row 3 has the onset 'late'"),
        ("10 0 cue 1\n", {"centre": "no"}, "centre must be"),
        ("10 0 cue 1\n", {"bold": np.ones((50, 1))}, "scans is 40"),
    ],
)
def test_events_and_options_are_not_dropped(tmp_path, rows, options, message):
    with pytest.raises(ValueError, match=message):
        from_events(tmp_path, rows, **options)


def test_row_numbers_are_not_a_region(tmp_path):
    pd.DataFrame({"V1": np.sin(np.arange(40))}).to_csv(path := tmp_path / "bold.csv")
    assert from_events(tmp_path, "10 2 cue 1\n", bold=path).regions == ["V1"]
