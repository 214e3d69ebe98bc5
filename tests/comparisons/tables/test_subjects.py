"""Each subject's fact is ten times their name, so a wrong pairing shows."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import bayesmodels as bm
from bayesmodels.comparisons.tables.subjects import for_subjects

NAMES = [3, 1, 2, 4]
TABLE = pd.DataFrame({"subject": [1, 2, 3, 4], "x": [10, 20, 30, 40]})
LONGER = pd.DataFrame({"subject": [1, 2, 3, 4, 5], "x": [10, 20, 30, 40, 50]})


def matched(facts, names=NAMES):
    return for_subjects(facts, pd.Index(names, name="subject"), pd.DataFrame(), "design")


@pytest.mark.parametrize("names", [NAMES, ["3", "1", "2", "4"], ["03", "01", "02", "04"], [3.0, 1.0, 2.0, 4.0]])
@pytest.mark.parametrize(
    "facts",
    [
        TABLE,
        TABLE.iloc[::-1],
        TABLE.rename(columns={"subject": "Participant ID"}),
        TABLE.rename(columns={"subject": "subjID"}),
        TABLE.astype({"subject": float}),
        TABLE.assign(subject=["001", "002", " 3", "4.0"]),
        TABLE.set_index("subject", drop=False),
        TABLE.assign(site="a").set_index(["site", "subject"]),
        TABLE.set_index("subject").rename_axis(None),
        LONGER,
        LONGER.set_index("subject")["x"].rename_axis("who"),
        pd.concat([LONGER, LONGER.tail(1).assign(x=np.nan)]),
        {4: 40, "3": 30, 2.0: 20, "01": 10, 9: 90},
    ],
)
def test_rows_are_matched_by_name(facts, names):
    assert matched(facts, names).to_numpy().tolist() == [[30], [10], [20], [40]]


@pytest.mark.parametrize(
    ("facts", "names", "message"),
    [
        (LONGER[["x"]], NAMES, "do not say whose"),  # its row numbers hold every name
        (LONGER["x"], NAMES, "do not say whose"),
        (TABLE[["x"]], ["a", "b", "c", "d"], "do not say whose"),
        (TABLE[["x"]], [3, 1, 2, 0], "do not say whose"),
        (TABLE[["x"]], [0, 1, 2], "do not say whose"),
        (TABLE[["x"]].iloc[[1, 0, 3, 2]], [0, 1, 2, 3], "do not say whose"),
        (LONGER[["x"]].iloc[1:], [1, 2, 3], "do not say whose"),
        (LONGER.rename(columns={"subject": "rank"}), NAMES, "do not say whose"),
        ([30, 10, 20, 40], NAMES, "never paired by position"),
        (np.array([30, 10, 20, 40]), NAMES, "never paired by position"),
        (TABLE.iloc[1:], NAMES, "no row for subject 1 "),
        (pd.concat([TABLE, TABLE.head(1).assign(subject="01")]), NAMES, "Subject 1 is in design twice"),
        (pd.DataFrame({"code": [7, 9], "twin": [9, 7]}), [7, 9], "'code' and 'twin' both hold"),
        (TABLE, ["1", "01"], "no row for subject 01 "),
        ("age", NAMES, "'age' is not a column"),
    ],
)
def test_what_could_pair_wrongly_is_refused(facts, names, message):
    with pytest.raises(ValueError, match=message):
        matched(facts, names)


def test_a_covariate_that_looks_like_the_names_stays_one_beside_them():
    assert matched(TABLE.assign(rank=[4, 3, 2, 1]))["rank"].tolist() == [2, 4, 3, 1]


def test_names_that_are_words_are_known_under_any_heading():
    table = pd.DataFrame({"x": [10, 20, 30], "code": ["a", "b", "c"]})
    assert matched(table, ["c", "a"]).to_dict("list") == {"x": [30, 10]}


@pytest.mark.parametrize("facts", [[0, 10, 20], pd.Series([0, 10, 20]), pd.DataFrame({"x": [0, 10, 20]})])
def test_positions_serve_where_they_are_the_names(facts):
    assert matched(facts, [0, 1, 2]).iloc[:, 0].tolist() == [0, 10, 20]


def known(mean):
    prior, posterior = (
        bm.Gaussian(mean=np.array([m]), covariance=np.array([[v]]), labels=("b",)) for m, v in ((0, 1.0), (mean, 0.01))
    )
    return bm.Findings(prior=prior, gaussian=posterior)


def test_a_dropped_subject_does_not_shift_the_design():
    design = pd.DataFrame({"patient": np.tile([0.0, 1], 8)})
    fits = {k + 1: known(design["patient"][k]) for k in range(15)}
    with pytest.raises(ValueError, match="do not say whose"):
        bm.peb(fits, design)
    effect = bm.peb(fits, design.assign(subject=range(1, 17))).effects.loc["patient", "b"]
    assert effect["mean"] == pytest.approx(1 / 0.99, abs=0.1 * effect["sd"])  # the prior had shrunk it by 1%


def test_a_subject_column_of_another_name_is_no_covariate():
    ages = dict(zip(range(101, 113), np.random.default_rng(0).permutation(np.linspace(20, 70, 12)), strict=True))
    design = pd.DataFrame({"subjID": list(ages), "age": list(ages.values())}).iloc[::-1].reset_index(drop=True)
    group = bm.peb({name: known(0.02 * (age - 45)) for name, age in ages.items()}, design)
    assert list(group.design) == ["mean", "age"]
    effect = group.effects.loc["age", "b"]
    assert effect["mean"] == pytest.approx(0.02 / 0.99, abs=0.1 * effect["sd"])


def test_a_list_of_fits_refuses_a_design_that_was_reordered():
    design = pd.DataFrame({"age": [50, 20, 40, 30]})
    with pytest.raises(ValueError, match="reordered"):
        bm.peb([known(age / 100) for age in design["age"]], design.sort_values("age"))


SURE = pd.DataFrame(-60.0 * np.eye(2)[[1, 1, 0, 0]] - 10, pd.Index(NAMES, name="subject"), ["a", "b"])


def test_groups_ignore_the_columns_that_they_do_not_use():
    table = pd.DataFrame({"notes": np.nan, "ID": [1, 2, 3, 4], "Group": list("xyxy")})
    expected = 2 * special.betaln(3, 1) - special.betaln(3, 3)
    assert bm.between_groups(SURE, table).log_bayes_factor == pytest.approx(expected)
    with pytest.raises(ValueError, match="one column"):
        bm.between_groups(SURE, table.rename(columns={"Group": "arm"}))


def test_conditions_are_matched_by_name():
    later = SURE.iloc[::-1].rename(index="{:02}".format)
    result = bm.between_conditions({"first": SURE, "later": later})
    assert result.families.at["same", "frequency"] == pytest.approx(5 / 6)
    with pytest.raises(ValueError, match="Only one of condition later and the first names"):
        bm.between_conditions({"first": SURE.set_axis([3, 1, 2, 0]), "later": SURE.reset_index(drop=True)})


def test_a_dcms_noise_is_matched_to_its_regions_by_name():
    events = pd.DataFrame({"onset": [10], "duration": 10, "trial_type": ["task"]})
    spec = bm.dcm.specify(["V1", "V2"], events, scans=30, repetition_time=2, echo_time=0.03, drives=["task -> V1"])
    bold = bm.dcm.simulate(spec, {}, noise=pd.Series({"V2": 1.0, "V1": 0.0}), random_seed=1)
    assert (bold.std() > 0.1).to_dict() == {"V1": False, "V2": True}
    for noise in (-1, [1, 1, 1], {"V1": 1}):
        with pytest.raises(ValueError, match="one for each of V1, V2"):
            bm.dcm.simulate(spec, {}, noise=noise)


@pytest.mark.parametrize("start", [0, 1])
def test_a_rank_is_not_taken_for_the_subjects_names(start):
    subjects, ranks = pd.Index(range(start, start + 3), name="subject"), np.array([2, 0, 1]) + start
    with pytest.raises(ValueError, match="Give it a column 'subject'"):
        for_subjects(pd.DataFrame({"rank": ranks, "age": [20, 30, 40]}), subjects, pd.DataFrame(), "design")
    design = pd.DataFrame({"subject": ranks, "rank": ranks})
    assert for_subjects(design, subjects, pd.DataFrame(), "design")["rank"].tolist() == list(subjects)
