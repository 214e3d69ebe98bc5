"""Numbers that are not log evidences are refused or converted, in whatever form they come."""

import numpy as np
import pandas as pd
import pytest

import bayesmodels as bm
from bayesmodels.comparisons.selection.evidences import as_evidences

RNG = np.random.default_rng(0)
GOOD = RNG.normal(200, 15, 12).round(2)
BIC = pd.DataFrame({"good": GOOD, "poor": GOOD + RNG.normal(30, 4, 12).round(2)}, pd.RangeIndex(1, 13, name="subject"))
LOG_Z = -BIC / 2
AGES = RNG.uniform(19, 61, 12)


@pytest.fixture(params=["frame", "csv", "parquet"])
def given(request, tmp_path):
    def form(table):
        path = tmp_path / f"table.{request.param}"
        if request.param == "frame":
            return table
        table.to_csv(path) if request.param == "csv" else table.rename(index=str).to_parquet(path)
        return path

    return form


def with_row(label, values):
    return pd.concat([LOG_Z, values.to_frame(label).T]).rename_axis("subject")


def with_zero(table):
    return table.mask((table.index == 3)[:, None] & (table.columns == "poor"), 0.0)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (BIC, "larger is better"),
        (BIC.sub(BIC.min(axis=1), axis=0), "larger is better"),
        (BIC.div(BIC.sum(axis=1), axis=0), "sums to 1"),
        (LOG_Z.add_prefix("BIC_"), "'BIC_good' is named as a measure of fit"),
        (LOG_Z.add_suffix(" logLik"), "named as a measure of fit"),
        (LOG_Z.assign(age=AGES), "'age' is named as a fact"),
        (LOG_Z.assign(x=AGES), "'x' is far better"),
        (LOG_Z.assign(x=(AGES - 40) / 12), "'x' is far better"),
        (LOG_Z.assign(x=-AGES / 50), "'x' is far better"),
        ((LOG_Z / 20).assign(x=AGES / 100), "'x' is far better"),
        (LOG_Z.assign(x=[0, 1] * 6), "'x' holds whole numbers"),
        (LOG_Z.assign(x=LOG_Z.mean(axis=1)), "'x' is the mean of the others"),
        (with_zero(LOG_Z), "Subject 3 has exactly 0 under poor"),
        (with_zero(LOG_Z / 30), "exactly 0"),
        (LOG_Z.assign(poor=0.0), "exactly 0 under poor"),
        (with_row("Total:", LOG_Z.sum()), "'Total:' is a summary row"),
        (with_row("Mean (controls)", LOG_Z.head(6).mean()), "summary row"),
        (with_row("Gesamt", LOG_Z.sum().round(1)), "sum of the other rows"),
        (with_row("Moyenne", LOG_Z.mean().round(2)), "mean of the other rows"),
        (with_row("Moyenne", LOG_Z.mean()).round(), "mean of the other rows"),
        (with_row("SD", LOG_Z.std().round(1)), "SD of the other rows"),
        (with_row(13, LOG_Z.median()), "median of the other rows"),
    ],
)
def test_other_numbers_are_refused_in_every_form(given, table, message):
    with pytest.raises(ValueError, match=message):
        bm.group_bms(given(table), "exact")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (BIC, "larger is better"),
        (LOG_Z.assign(x=AGES), "far better"),
        (with_zero(LOG_Z), "exactly 0"),
        (with_row("", LOG_Z.sum()), "summary row"),
    ],
)
def test_bare_arrays_are_checked_too(table, message):
    with pytest.raises(ValueError, match=message):
        bm.fixed_effects(table.to_numpy())


@pytest.mark.parametrize("holds", ["bic", "aic", "deviance"])
def test_criteria_are_converted(given, holds):
    long = BIC.stack().rename_axis(["subject", "model"]).to_frame(holds.upper())
    with pytest.raises(ValueError, match="named as a measure of fit"):
        bm.read_evidences(given(long.reset_index("model")))
    for table in BIC, long.assign(rank=1.5).reset_index("model"):
        log_z = bm.read_evidences(given(table), holds=holds)
        np.testing.assert_array_equal(log_z, LOG_Z)
    assert bm.group_bms(log_z, "exact").table["exceedance"].idxmax() == "good"


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (with_zero(BIC), {"holds": "bic"}, "exactly 0"),
        (BIC.assign(x=AGES), {"holds": "bic"}, "'x' is far better"),
        (BIC.add_prefix("AIC "), {"holds": "bic"}, "not named as bic"),
        (bm.read_evidences(LOG_Z), {"holds": "bic"}, "log evidences already"),
        (BIC, {"holds": "BIC"}, "holds must be"),
        (LOG_Z, {"sheet": "one"}, "has none"),
        (LOG_Z, {"models": ["good", "good"]}, "twice"),
        (LOG_Z, {"subject": 1}, "subject must be"),
    ],
)
def test_a_declaration_is_checked(table, options, message):
    with pytest.raises(ValueError, match=message):
        bm.read_evidences(table, **options)


def test_what_is_declared_is_accepted_by_every_analysis_and_after_saving(given, tmp_path):
    log_z = bm.read_evidences(given((LOG_Z + 500).assign(age=AGES)), holds="log_evidence", models=["good", "poor"])
    expected = bm.group_bms(LOG_Z, "exact").table["frequency"]
    group = bm.group_bms(bm.load(bm.save(log_z, tmp_path / "table.nc")), "exact")
    np.testing.assert_allclose(group.table["frequency"], expected)
    assert bm.fixed_effects(group.log_z.iloc[:5, ::-1]).table["probability"].idxmax() == "good"
    assert bm.between_groups({"a": log_z[:6], "b": log_z[6:]}).log_bayes_factor == pytest.approx(
        bm.between_groups({"a": LOG_Z[:6], "b": LOG_Z[6:]}).log_bayes_factor
    )


def test_a_declaration_does_not_cover_what_is_done_to_the_table_later():
    log_z = bm.read_evidences(LOG_Z)
    with_mean = log_z.copy()
    with_mean.loc[99] = log_z.mean()
    for changed, message in [
        (-2 * log_z, "larger is better"),
        (log_z.assign(x=AGES), "far better"),
        (with_zero(log_z), "exactly 0"),
        (with_mean, "summary row"),
    ]:
        with pytest.raises(ValueError, match=message):
            bm.group_bms(changed, "exact")


def test_a_long_table_names_its_log_evidences_and_keeps_its_doubts(tmp_path):
    long = (LOG_Z + 500).stack().rename_axis(["subject", "model"]).to_frame("log_evidence").assign(warnings="")
    long.loc[(2, "poor"), "warnings"] = "shaky"
    long.to_csv(path := tmp_path / "long.csv")
    for source in path, bm.read_evidences(path), bm.read_evidences(long):
        with pytest.warns(bm.TrustWarning, match="poor is in doubt for subject 2.*shaky"):
            assert bm.group_bms(source, "exact").table["exceedance"].idxmax() == "good"


def test_simulated_and_relative_values_pass():
    rng = np.random.default_rng(1)
    tables = [[[0, -3], [-2, 0]], np.zeros((5, 3)), 8 * np.eye(3), [[1, 2]], np.tile([0.05, 0], (20, 1))]
    tables += [LOG_Z.sub(LOG_Z.max(axis=1), axis=0) / 4, LOG_Z.set_axis(["Max", "SD", *"abcdefghij"])]
    for subjects in (8, 20):
        for _ in range(15):
            noise = rng.normal(size=(subjects, 3))
            tables += [noise, noise.round(1), noise + np.array([20, 0, 0]), noise - [0, 0, 50], 5 * noise - 100]
            tables += [30 * (noise - noise[:, :1]), 30 * (noise - noise.max(1, keepdims=True))]
    for table in tables:
        np.testing.assert_array_equal(as_evidences(table).log_z, table)


@pytest.mark.parametrize(
    ("subjects", "models"),
    [
        ([f"M{k:02}" for k in range(8)], ["m1", "m2", "m3"]),
        (["pilot", *[f"s{k}" for k in range(7)]], ["random", "rw2", "hgf"]),
        ([*"abcde", "Max", "SD", "M.K."], ["min", "all", "max"]),
    ],
)
def test_subjects_and_models_that_are_merely_near_a_summary_pass(subjects, models):
    rng = np.random.default_rng(2)
    for _ in range(30):
        values = rng.normal(-100, 20, (8, 1)) + rng.normal(size=(8, 3)) - [150, 0, 0]
        np.testing.assert_array_equal(as_evidences(pd.DataFrame(values, subjects, models)).log_z, values)


def test_negative_criteria_and_marginal_likelihoods_are_read():
    np.testing.assert_allclose(bm.read_evidences(BIC - 1000, holds="bic"), LOG_Z + 500)
    long = LOG_Z.stack().rename_axis(["subject", "model"]).rename("log_marginal_likelihood").reset_index()
    np.testing.assert_array_equal(bm.read_evidences(long), LOG_Z)


def test_a_transposed_table_is_refused():
    with pytest.raises(ValueError, match="models by subjects"):
        bm.fixed_effects(LOG_Z.T)


@pytest.mark.parametrize(("mcse", "message"), [(-0.1, "negative"), ([0.1] * 3, "shape"), (np.nan, "missing")])
def test_errors_are_checked(mcse, message):
    with pytest.raises(ValueError, match=message):
        bm.fixed_effects(LOG_Z.to_numpy(), mcse=mcse)
