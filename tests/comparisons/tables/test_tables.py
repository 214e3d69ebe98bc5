import numpy as np
import openpyxl
import pandas as pd
import pymc as pm
import pytest
from scipy.io import savemat

import bayesmodels as bm
from bayesmodels.comparisons.tables.reading import write_csv

pytestmark = pytest.mark.filterwarnings("ignore:Some columns cannot be used as numbers")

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
        "| subject | a | b |\n|:--|--:|--:|\n| 007 | -1.5 | -2.25 |\n| 7 | -3.5 | -1000.125 |\n",
        WIDE.replace(",", ";").replace(".", ","),
        WIDE.replace("-", "−").replace("subject", "Participant ID"),
        "Results, by us\nExported today\n\n" + WIDE.replace("\n", ",\n\n") + ",,,\n",
        WIDE.replace("subject", ""),
        WIDE.replace("subject,", ""),
        "a,note,b,Subject\n-1.5,ok,-2.25,007\n-3.5,,-1000.125,7\n",
        "model,007,7\na,-1.5,-3.5\nb,-2.25,-1000.125\n",
        "Model,Subject,F\na,007,-1.5\na,7,-3.5\nb,7,-1000.125\nb,007,-2.25\n",
        ",subject,a,b\n0,007,-1.5,-2.25\n1,7,-3.5,-1000.125\n",
        '"","subject","a","b"\n"1","007",-1.5,-2.25\n"2","7",-3.5,-1000.125\n',
        '"subject" "a" "b"\n"1" "007" -1.5 -2.25\n"2" "7" -3.5 -1000.125\n',
        ",model,007,7\n0,a,-1.5,-3.5\n1,b,-2.25,-1000.125\n",
        ",subject,model,x\n0,007,a,-1.5\n1,7,a,-3.5\n2,7,b,-1000.125\n3,007,b,-2.25\n",
        "subject,a,b,note,note\n007,-1.5,-2.25,x,y\n7,-3.5,-1000.125,x,y\n",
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
    savemat(path, {"lme": [[-1.5, -3.5, -2.5], [-2.25, -4.5, -7.5]], "models": names["models"]})
    assert bm.read_evidences(path)["a"].tolist() == [-1.5, -3.5, -2.5]  # models by subjects
    savemat(path, {"lme": -np.ones((3, 3)), **names})
    with pytest.raises(ValueError, match=r"do not fit its matrix of shape \(3, 3\)"):
        bm.read_evidences(path)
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
        ("subject a b\n1 -1.5 -2.5\n2 -2.5\n3 -1.5 -2.5\n", "row 3 has 2 cells"),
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


def test_models_may_be_named_like_summaries_or_numbers(file):
    long = "subject,model,log_z\n1,mean,-1.5\n1,slope,-2.5\n2,mean,-3.5\n2,slope,-2.25\n"
    assert bm.read_evidences(file(long)).to_dict("list") == {"mean": [-1.5, -3.5], "slope": [-2.5, -2.25]}
    assert bm.read_evidences(file(WIDE.replace("a,b", "0.1,0.5"))).columns.tolist() == ["0.1", "0.5"]


def test_a_frame_is_read_like_its_file():
    assert_expected(bm.read_evidences(EXPECTED.rename_axis("Participant").assign(site="x").reset_index()))
    assert bm.read_evidences(EXPECTED.reset_index(drop=True).assign(site="x")).index.tolist() == [0, 1]
    assert bm.read_evidences(EXPECTED.set_axis(["x", "y"]).reset_index()).index.tolist() == ["x", "y"]
    assert_expected(bm.read_evidences(EXPECTED.T.rename_axis("model")))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("names", [["José", "Zoë"], ["Søren", "ñ€"]])
def test_encodings(tmp_path, encoding, names):
    (path := tmp_path / "trials.txt").write_text("subject\trt\n{}\t0.5\n{}\t0.6\n".format(*names), encoding)
    assert bm.read_trials(path).to_dict("list") == {"subject": names, "rt": [0.5, 0.6]}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["TRUE", "FALSE", "NA"], [1, 0, np.nan]),
        (["True", "false", "TRUE"], [True, False, True]),
        (["left", "NaN", "#N/A"], ["left", np.nan, np.nan]),
        (["null", "na", "None"], ["null", "na", "None"]),
        (["1", "null", "."], [1, np.nan, np.nan]),
        (['"1,2"', '"3,10"', '"3,1"'], ["1,2", "3,10", "3,1"]),
        (['"0,5"', '"1,25"', "2"], [0.5, 1.25, 2]),
        (["9007199254740993", "1", "2"], [9007199254740993, 1, 2]),
        (['"a\nb, c"', '5" screen', "x"], ["a\nb, c", '5" screen', "x"]),
        (['"' + "[1, 2], " * 20_000 + '"', "x", "y"], [("[1, 2], " * 20_000).strip(), "x", "y"]),
    ],
)
def test_cells(file, cells, expected):
    trials = bm.read_trials(file("subject,trial,x\n" + "".join(f"1,{k},{cell}\n" for k, cell in enumerate(cells))))
    assert list(map(repr, trials["x"])) == list(map(repr, pd.Series(expected)))


@pytest.mark.parametrize("later", ["here", 'here"', 'here\n2\t0.34\tnow"'])
def test_a_stray_quote_does_not_swallow_rows(file, later):
    with pytest.raises(ValueError, match="opens a cell in row 3"):
        bm.read_trials(file(f'subject\trt\tword\n1\t0.31\tHe\n1\t0.32\t"Come\n1\t0.33\t{later}\n2\t0.35\tsaid\n'))


MESSY = "subject,y,key,note,note,\n1,0.5,1,a,b,\n1,0.7,space,a,b,why\n2,0.1,2,a,b,\n"


@pytest.mark.parametrize(
    "use",
    [lambda key: key == 1, lambda key: key.to_numpy(float), lambda key: 2 * key, lambda key: key > 0, any],
)
def test_a_mixed_column_is_refused_when_it_is_used_as_numbers(file, tmp_path, use):
    key = bm.load(bm.save(bm.read_trials(file(MESSY)), tmp_path / "trials.nc"))["key"]
    assert (key == "space").tolist() == [False, True, False]
    np.testing.assert_array_equal(pd.to_numeric(key, errors="coerce"), [1, np.nan, 2])
    assert key.sort_values().tolist() == ["1", "2", "space"]
    with pytest.raises(ValueError, match="row 3, column 'key': 'space' is not a number"):
        use(key)


def test_a_study_is_troubled_only_by_the_columns_that_it_uses(file):
    def observing(name):
        def build(rows):
            with pm.Model() as model:
                pm.Normal("y", pm.Normal("mean"), observed=rows[name])
            return model

        return {"m": build}

    options = {"method": "exact", "cores": 1, "progressbar": False}
    log_z = bm.study(observing("y"), file(MESSY), **options).log_z
    assert log_z.loc[2, "m"] == pytest.approx(-np.log(4 * np.pi) / 2 - 0.1**2 / 4)
    with pytest.raises(ValueError, match="cannot be built"), pytest.warns(UserWarning, match="'space' is not a"):
        bm.study(observing("key"), file(MESSY), **options)
    with pytest.raises(ValueError, match="two columns are named 'note'"):
        bm.study(observing("note"), file(MESSY), **options)


def test_a_formula_with_no_stored_value_is_not_a_gap(tmp_path):
    book = openpyxl.Workbook()
    for row in ["subject", "a", "b"], [1, -1.5, "=B2*2"], [2, -2.5, -3.5]:
        book.active.append(row)
    book.save(path := tmp_path / "table.xlsx")
    for read in bm.read_evidences, lambda path: bm.read_trials(path)["b"].to_numpy(float):
        with pytest.raises(ValueError, match="row 2, column 'b': its formula has no stored value"):
            read(path)
    assert bm.read_trials(path)["a"].tolist() == [-1.5, -2.5]


def test_parquet_keeps_its_types(tmp_path):
    trials = pd.DataFrame({"subject": ["007", "7"], "code": ["01", "02"], "gaze": [[1.0], [2.0]], "rt": [0.1, None]})
    trials.to_parquet(path := tmp_path / "table.parquet")
    pd.testing.assert_frame_equal(bm.read_trials(path).reset_index(drop=True), pd.read_parquet(path))
    EXPECTED.to_parquet(path)
    assert_expected(bm.read_evidences(path))


def test_a_folder_has_a_file_for_each_subject(tmp_path):
    (tmp_path / "s10.csv").write_text("rt,choice\n0.5,1\n0.25,0\n")
    (tmp_path / "s2.tsv").write_text("Choice\tRT\textra\n1\t0.75\tx\n")
    (tmp_path / "x.csv").write_text("Subject,rt,choice\n007,1.5,0\n")
    (tmp_path / "notes.md").write_text("Not a table")
    trials = bm.read_trials(tmp_path)
    assert trials["subject"].tolist() == ["s2", "s10", "s10", "007"]
    assert trials["RT"].tolist() == [0.75, 0.5, 0.25, 1.5]
    (tmp_path / "y.csv").write_text("subject,rt,choice\n007,1.5,0\n")
    with pytest.raises(ValueError, match=r"Subject 007 is in both x.csv and y.csv"):
        bm.read_trials(tmp_path)
    (tmp_path / "y.csv").write_text("subject,age\n8,30\n")
    with pytest.raises(ValueError, match=r"y.csv shares no column"):
        bm.read_trials(tmp_path)


def test_unquoted_decimal_commas_are_not_taken_for_row_names(file):
    with pytest.raises(ValueError, match="row 2 has 3 cells"):
        bm.read_trials(file("subject,rt\n1,0,5\n1,0,75\n"))


def test_a_folder_of_evidences(tmp_path):
    for subject, row in EXPECTED.iterrows():
        row.rename("log_z").rename_axis("model").to_csv(tmp_path / f"{subject}.csv")
    assert_expected(bm.read_evidences(tmp_path).sort_index())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"text": "keys"}, "no column 'keys'"), ({"sheet": "a"}, "no sheets"), ({"by": ["a"]}, "by must be")],
)
def test_options_are_checked(file, options, message):
    with pytest.raises(ValueError, match=message):
        bm.read_trials(file(MESSY), **options)


def test_points_that_may_group_thousands_are_not_taken_for_decimal(tmp_path):
    (path := tmp_path / "table.csv").write_text("subject;a;b\n1;-1.050;-1.070\n2;-964;-942\n")
    with pytest.raises(ValueError, match="thousands separator"):
        bm.read_evidences(path)
    with pytest.warns(UserWarning, match="thousands separator"):
        bm.read_trials(path)
    path.write_text("subject;a;b\n1;-101.050;-101.5\n2;-964;-942\n")
    assert bm.read_evidences(path)["a"].tolist() == [-101.05, -964]


def test_a_first_subject_with_whole_values_is_not_taken_for_the_header(tmp_path):
    (path := tmp_path / "table.csv").write_text("s1,210,204\ns2,188.5,191.2\n")
    with pytest.raises(ValueError, match="row 1 may be a header or data"):
        bm.read_evidences(path, holds="bic")


@pytest.mark.parametrize("top", [["placebo", "drug"], ["BIC"]])
def test_a_header_in_two_rows_is_not_taken_for_titles(tmp_path, top):
    columns = pd.MultiIndex.from_product([top, ["a", "b"]])
    values = np.random.default_rng(1).normal(-100, 3, (5, len(columns)))
    pd.DataFrame(values, pd.Index([3, 4, 7, 9, 12], name="subject"), columns).to_excel(tmp_path / "two.xlsx")
    with pytest.raises(ValueError, match="row 2 may name the columns"):
        bm.read_evidences(tmp_path / "two.xlsx")


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_the_header_that_numpy_writes(tmp_path, delimiter):
    values = np.array([[-1.5, -2.5], [-3.5, -2.25]])
    np.savetxt(tmp_path / "table.txt", values, delimiter=delimiter, header=f"Fits\nrw{delimiter}wsls")
    assert bm.read_evidences(tmp_path / "table.txt").to_dict("list") == {"rw": [-1.5, -3.5], "wsls": [-2.5, -2.25]}


def test_a_code_for_a_failed_fit_is_no_evidence(file):
    with pytest.raises(ValueError, match="Subject 2 has exactly -999 under b"):
        bm.read_evidences(file("subject,a,b\n1,-10.5,-12.25\n2,-11.5,-999\n"))


@pytest.mark.parametrize("other", ["pat ", "Pat"])
def test_two_spellings_of_a_group_are_not_two_groups(other):
    with pytest.raises(ValueError, match=f"both 'pat' and '{other}'"):
        bm.between_groups(-np.arange(12.0).reshape(6, 2), ["ctl"] * 3 + ["pat", "pat", other])


@pytest.mark.parametrize("mark", ["{}*", "**{}**", "{} ± 0.1", "{} (0.1)", "[{}]", "{} nats", "F = {}", "${}$"])
def test_a_model_whose_numbers_are_all_marked_is_not_dropped(file, mark):
    rows = "".join(f"{k},-40.{k},{mark.format(-34.25 - k)},-45.{k},2024-01-0{k},0{k}.02.2024,s-0{k}\n" for k in (1, 2))
    path = file("subject,a,b,c,date,day,code\n" + rows)
    with pytest.raises(ValueError, match="column 'b'"):
        bm.read_evidences(path)
    assert bm.read_evidences(
        file(path.read_text().replace(mark.format(-35.25), "-1").replace(mark.format(-36.25), "-2"))
    ).shape == (2, 3)
