import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import bayesmodels as bm
from bayesmodels.comparisons.tables import write_csv

WIDE = "subject,a,b\n007,-1.5,-2.25\n7,-3.5,-1000.125\n"
EXPECTED = pd.DataFrame({"a": [-1.5, -3.5], "b": [-2.25, -1000.125]}, ["007", "7"])


@pytest.fixture
def file(tmp_path):
    def write(text):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8")
        return tmp_path / "table.csv"

    return write


def assert_expected(table):
    pd.testing.assert_frame_equal(table, EXPECTED, check_names=False)


@pytest.mark.parametrize(
    "text",
    [
        WIDE,
        "\ufeff" + WIDE.replace("\n", "\r\n"),
        WIDE.replace(",", "\t"),
        WIDE.replace(",", "  "),
        WIDE.replace(",", ";").replace(".", ","),
        WIDE.replace("-", "−").replace("subject", "Participant ID"),
        "Results, by us\nExported today\n\n" + WIDE.replace("\n", ",\n\n") + ",,,\n",
        WIDE.replace("subject", ""),
        WIDE.replace("subject,", ""),
        "a,note,b,Subject\n-1.5,ok,-2.25,007\n-3.5,,-1000.125,7\n",
        "model,007,7\na,-1.5,-3.5\nb,-2.25,-1000.125\n",
        "Model,Subject,F\na,007,-1.5\na,7,-3.5\nb,7,-1000.125\nb,007,-2.25\n",
    ],
)
def test_one_table_however_it_is_saved(file, text):
    assert_expected(bm.read_evidences(file(text)))


def test_a_bare_matrix_keeps_its_first_row(file):
    table = bm.read_evidences(file("-1.5,-2.25\n-3.5,-1000.125\n"))
    assert table.to_dict() == {"m1": {1: -1.5, 2: -3.5}, "m2": {1: -2.25, 2: -1000.125}}


def test_excel(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "table.XLSX", engine="openpyxl") as book:
        pd.DataFrame({"Read me": ["Notes"]}).to_excel(book, sheet_name="notes", index=False)
        EXPECTED.to_excel(book, sheet_name="one", startrow=2, startcol=1)
    assert_expected(bm.read_evidences(path))
    with pd.ExcelWriter(path, engine="openpyxl", mode="a") as book:
        (EXPECTED * 2).to_excel(book, sheet_name="two")
    with pytest.raises(ValueError, match=r"more than one sheet \(one, two\)"):
        bm.read_evidences(path)
    assert_expected(bm.read_evidences(path, sheet="two") / 2)


def test_matlab(tmp_path):
    path, names = (
        tmp_path / "table.mat",
        {"models": np.array(["a", "b"], object), "subjects": np.array(["007", "7"], object)},
    )
    savemat(path, {"lme": EXPECTED.to_numpy(), **names})
    assert_expected(bm.read_evidences(path))
    savemat(path, {"F": [[-1.0, -2], [-3, np.nan]], "other": np.eye(3)})
    with pytest.raises(ValueError, match="more than one matrix"):
        bm.read_evidences(path)
    with pytest.raises(ValueError, match="row 2, column 'column 2': the value is missing"):
        bm.read_evidences(path, sheet="F")
    savemat(path, {"data": {"subject": [1.0, 1, 2], "choice": [0.0, 1, 1]}})
    assert bm.read_trials(path).to_dict("list") == {"subject": [1, 1, 2], "choice": [0, 1, 1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WIDE.replace("-3.5", ""), "row 3, column 'a': the value is missing"),
        ("Title\n\n" + WIDE.replace("-3.5", "oops"), "row 5, column 'a': 'oops' is not a number"),
        (WIDE.replace("007", "7"), "rows 2 and 3: subject 7 appears twice"),
        (WIDE + "Total,-5,-1002\n", "row 4.*summary row"),
        (WIDE.replace("-1000.125", '"-1,000"'), "thousands separator"),
        (WIDE + "8,-1.5,-2.5,-3.5\n", "row 4 has 4 cells"),
        (WIDE.replace(",b", ",a"), "two columns are named 'a'"),
        ("subject,a,b\n1,-1.5,#REF!\n2,-2.5,#REF!\n", "row 2, column 'b'"),
        ("code,a,b\n1,-1.5,-2.5\n2,-1.5,-2.5\n", "'code' holds whole numbers"),
        ("subject,model,lme\n1,a,-1.5\n1,b,-2.5\n2,a,-1.5\n", "no row for subject 2 and model b"),
        ("subject,a,b\n", "no rows"),
        ("", "empty"),
    ],
)
def test_a_bad_table_is_refused_with_the_place(file, text, message):
    with pytest.raises(ValueError, match=message):
        bm.read_evidences(file(text))


def test_trials(file):
    path = file("ID;choice;rt;key\n007;1;0,5;left\n007;0;n/a;None\n7;1;1,25;left\n")
    expected = {
        "id": ["007", "007", "7"],
        "choice": [1, 0, 1],
        "rt": [0.5, np.nan, 1.25],
        "key": ["left", "None", "left"],
    }
    pd.testing.assert_frame_equal(bm.read_trials(path, "id"), pd.DataFrame(expected, pd.Index([2, 3, 4], name="row")))
    path = file("subject,key\n1,1\n1,space\n1,2\n")
    with pytest.raises(ValueError, match="row 3, column 'key': 'space' is not a number"):
        bm.read_trials(path)
    assert bm.read_trials(path, text=["key"])["key"].tolist() == ["1", "space", "2"]


def test_written_labels_are_not_formulas_and_read_back(tmp_path):
    table = pd.DataFrame({"=1+1": [-1 / 3, -2.5], "b": [-1e6 / 7, -3.0]}, pd.Index(["@x", "-1"], name="subject"))
    write_csv(table, path := tmp_path / "table.csv")
    assert [line.split(",")[0] for line in path.read_text().splitlines()] == ["subject", "'@x", "-1"]
    assert ",'=1+1," in path.read_text()
    pd.testing.assert_frame_equal(bm.read_evidences(path), table, check_names=False, check_exact=True)


def test_matlab_structs_with_the_same_fields_are_not_confused(tmp_path):
    labels = {"models": np.array(["a", "b"], object), "subjects": np.array(["007", "7"], object)}
    other = {"F": -np.eye(2), "models": labels["models"][::-1]}
    savemat(path := tmp_path / "two.mat", {"drug": other, "placebo": {"F": EXPECTED.to_numpy(), **labels}})
    with pytest.raises(ValueError, match=r"more than one matrix \(drug.F, placebo.F\)"):
        bm.read_evidences(path)
    for sheet in ("placebo", "placebo.F"):
        assert_expected(bm.read_evidences(path, sheet=sheet))
