"""Where a population runs, what it takes, and what it refuses."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special

import bayesmodels as bm
from tests.comparisons.populations.test_answers import assert_evidence, fit, level, nothing, one_level, readings

TRIALS = readings(np.linspace(-0.5, 2, 10), 0.4).assign(age=np.arange(10) % 4, sex=list("fm") * 5)


@pytest.fixture(scope="module")
def people():
    return fit(level, TRIALS)


def assert_same(one, other):
    assert one.evidence.log_z == other.evidence.log_z
    assert one.table.equals(other.table)
    assert one.estimates.equals(other.estimates)


@pytest.mark.slow
def test_a_study_a_file_a_dict_and_two_cores_give_the_same_numbers(people, tmp_path):
    assert_same(fit(bm.study(level, TRIALS, cores=1)), people)
    TRIALS.to_parquet(tmp_path / "trials.parquet")
    assert_same(fit(level, tmp_path / "trials.parquet"), people)
    assert_same(fit(level, dict(list(TRIALS.groupby("subject")))), people)
    assert_same(fit(level, TRIALS, cores=2), people)


@pytest.mark.slow
def test_dask_gives_the_same_numbers(people):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, dashboard_address=None) as cluster:
        assert_same(fit(level, TRIALS, scheduler=cluster), people)


def test_a_run_resumes_and_never_reuses_draws_of_other_data(people, tmp_path):
    path = tmp_path / "draws.jsonl"
    assert_same(fit(level, TRIALS, checkpoint=path), people)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    resumed = fit(level, TRIALS, checkpoint=path)
    assert_same(resumed, people)
    assert resumed.evidence.diagnostics["reused"] > 10
    changed = TRIALS.assign(y=TRIALS["y"] + 3 * (TRIALS["subject"] == 4))
    assert_same(fit(level, changed, checkpoint=path), fit(level, changed))


def test_evidences_of_populations_are_compared_only_on_the_same_data(people):
    null = fit(nothing, TRIALS).evidence
    table = bm.compare_models({"level": people.evidence, "nothing": null}).table
    assert table["log_z"].idxmax() == "level"
    with pytest.raises(bm.ModelError, match="different data"):
        bm.compare_models({"all": people.evidence, "some": fit(nothing, TRIALS[1:]).evidence})


def test_arviz_reads_the_draws(people):
    row, summary = people.table.loc["level", "mean", "x"], az.summary(people.idata, round_to="none")
    assert summary.loc["mean[x]", "mean"] == pytest.approx(row["mean"], abs=4 * row["mcse"])
    assert (summary["r_hat"] < 1.02).all()
    own = people.idata["subjects"]["x"].mean(["chain", "draw"]).to_numpy()
    assert (np.abs(own - people.estimates["mean"]) < 0.1 * people.estimates["sd"]).all()


def test_a_loaded_population_diagnoses_with_its_covariates(tmp_path):
    found = fit(
        level, TRIALS.assign(sex=pd.Categorical(TRIALS["sex"], ["m", "f"])), covariates=["age", "sex"], draws=512
    )
    loaded, new = bm.load(bm.save(found, tmp_path / "people.nc")), TRIALS[1:2].assign(subject="new")
    expected = found.diagnose(new, random_seed=1).estimates
    assert loaded.diagnose(new, models=level, random_seed=1).estimates.equals(expected)
    for arguments, message in [
        ({"trials": new}, "no model functions"),
        ({"trials": new, "models": nothing}, "population's own"),
        ({"trials": new.assign(sex="x"), "models": level}, "has not seen"),
        ({"trials": new.drop(columns="age"), "models": level}, "'age'"),
    ]:
        with pytest.raises(ValueError, match=message):
            loaded.diagnose(**arguments)


def test_bounds_that_differ_between_subjects():
    """As when a delay must be below each subject's quickest response."""

    def delay(rows):
        with pm.Model() as model:
            top = float(rows["top"].iloc[0])
            pm.Normal("y", pm.math.logit(pm.Uniform("t0", 0, top) / top), 0.4, observed=rows["y"].to_numpy())
        return model

    trials, scale = TRIALS.assign(top=1 + TRIALS["subject"]), special.logit(special.ndtr(1))
    found = fit(delay, trials)
    assert_evidence(
        found.evidence, one_level(trials.assign(y=trials["y"] / scale, noise=0.4 / scale)).log_z - 10 * np.log(scale)
    )
    shares = found.estimates["mean"] / trials["top"]
    assert np.corrcoef(shares, trials["y"])[0, 1] > 0.95
    assert found.own_scale.empty


def test_a_likelihood_that_is_undefined_where_the_population_reaches_is_doubted():
    def root(rows):
        with pm.Model() as model:
            pm.Normal("y", pm.math.sqrt(pm.Normal("x", 1, 1)), 0.4, observed=rows["y"].to_numpy())
        return model

    with pytest.warns(bm.TrustWarning, match="undefined"):
        assert fit(root, TRIALS, draws=256).evidence.mcse >= 1


def with_prior(prior):
    def build(rows):
        with pm.Model() as model:
            pm.Normal("y", pm.math.sum(prior(rows)), 1, observed=rows["y"].to_numpy())
        return model

    return build


def failing(rows):
    return level(rows) if rows["subject"].iloc[0] != 3 else rows["reaction_time"]


def reordered(rows):
    with pm.Model(coords={"option": ["left", "mid", "right"][:: 1 if rows["age"].iloc[0] else -1]}) as model:
        pm.Categorical("choice", pm.Dirichlet("p", np.ones(3), dims="option"), observed=[0])
    return model


def rigid(rows):
    with pm.Model() as model:
        pm.Uniform("y", -1, 1, observed=rows["y"].to_numpy())
    return model


def tied(subjects):
    with pm.Model() as model:
        pm.GaussianRandomWalk("x", pm.Normal("drift"), 1, init_dist=pm.Normal.dist(), shape=len(subjects))
    return model


def unshaped(subjects):
    with pm.Model() as model:
        pm.Normal("x", pm.Normal("mean"))
    return model


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        (reordered, {}, r"p\[left\].* in one order"),
        ([level, rigid], {}, "under rigid .*likelihood is zero"),
        (failing, {}, "subject 3 .*reaction_time"),
        (with_prior(lambda rows: pm.Flat("x")), {}, "'x'"),
        (with_prior(lambda rows: pm.VonMises("x", 0, 1)), {}, "angle"),
        (with_prior(lambda rows: pm.HalfNormal("x", default_transform=None)), {}, "ends at a bound"),
        (with_prior(lambda rows: pm.Normal("x", rows["y"].mean())), {}, "another prior"),
        (with_prior(lambda rows: pm.Normal("x", shape=1 + int(rows["age"].iloc[0]))), {}, "the same ones"),
        (with_prior(lambda rows: pm.Normal("x", shape=41)), {}, "limit is 40"),
        ({"a": level, "b": lambda rows: level(rows.assign(y=-rows["y"]))}, {}, "different data"),
        (level, {"parameters": "z"}, "No model has a continuous variable 'z'"),
        (level, {"covariates": "height"}, "'height' is not a column"),
        (level, {"covariates": "noise"}, "noise"),
        (level, {"covariates": {k: np.nan if k == 2 else k for k in range(10)}}, "2"),
        (level, {"covariates": pd.DataFrame({"subject": range(10), "spread": range(10)})}, "named 'spread'"),
        (level, {"sessions": "sex"}, "no repeated sessions"),
        (level, {"subgroups": 6}, "from 1 to 5"),
        ([level, nothing], {"subgroups": 2}, "one model"),
        (nothing, {"covariates": "age"}, "No model has a parameter"),
        (level, {"prior": tied}, "ties them together"),
        (level, {"prior": unshaped}, r"shape=\(10,\)"),
        (level, {"prior": tied, "covariates": "age"}, "covariates= has no place"),
        (level, {"draws": 10**6}, "at most"),
    ],
)
def test_refusals_name_their_cause(models, options, message):
    with pytest.raises(ValueError, match=message):
        fit(models, TRIALS, **options)


def test_one_subject_or_no_trials_is_refused():
    with pytest.raises(ValueError, match="at least two subjects"):
        fit(level, TRIALS[:1])
    with pytest.raises(TypeError, match="needs the trials"):
        fit(level)


def test_an_open_model_is_left_alone():
    with pm.Model() as model:
        fit(level, TRIALS, draws=256)
    assert not model.named_vars
