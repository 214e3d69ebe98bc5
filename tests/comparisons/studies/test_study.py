import functools
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import bayesmodels as bm
from bayesmodels.samplers.base.progress import progress


def null(rows):
    with pm.Model() as model:
        pm.Normal("y", 0, 1, observed=rows["y"])
    return model


def shifted(rows, width=1.0):
    with pm.Model() as model:
        shift = pm.Normal("shift", 0, width)
        pm.Deterministic("doubled", 2 * shift)
        pm.Normal("y", shift, 1, observed=rows["y"])
    return model


def sloped(rows):
    with pm.Model() as model:
        pm.Normal(
            "y",
            pm.Normal("shift", 0, 1) + pm.Normal("slope", 0, 1) * rows["x"].to_numpy(),
            1,
            observed=rows["y"],
        )
    return model


MODELS = {"null": null, "shifted": shifted, "sloped": sloped}


def make_trials(subjects=5):
    tables = []
    for subject in range(subjects):
        rng = np.random.default_rng(subject)
        x = rng.normal(size=10 + subject)
        y = rng.normal(0.4 + 0.3 * x * (subject % 2))
        tables.append(pd.DataFrame({"subject": f"{subject:03}", "x": x, "y": y, "patient": subject % 2}))
    return pd.concat(tables, ignore_index=True)


def regression(rows, columns):
    """The closed form: log evidence, posterior mean and covariance."""
    design, y = np.column_stack([np.ones(len(rows)), rows["x"]])[:, :columns], rows["y"].to_numpy()
    covariance = np.linalg.inv(np.eye(columns) + design.T @ design)
    log_z = stats.multivariate_normal(cov=np.eye(len(y)) + design @ design.T).logpdf(y)
    return log_z, covariance @ design.T @ y, covariance


run = functools.partial(bm.study, cores=1, random_seed=1)
TRIALS = make_trials()


@pytest.fixture(scope="module")
def study():
    return run(MODELS, TRIALS)


def test_evidences_and_estimates_match_the_closed_form(study):
    estimates = study.estimates("sloped").set_index(["subject", "parameter"])
    for subject, rows in TRIALS.groupby("subject"):
        exact = [regression(rows, columns) for columns in range(3)]
        assert (
            np.abs(study.log_z.loc[subject] - [each[0] for each in exact]) < 5 * study.mcse.loc[subject] + 1e-6
        ).all()
        sd = np.sqrt(exact[2][2].diagonal())
        assert (np.abs(estimates.loc[subject, "mean"] - exact[2][1]) < 0.15 * sd).all()
        np.testing.assert_allclose(estimates.loc[subject, "sd"], sd, rtol=0.12)
        np.testing.assert_allclose(study.fits["sloped"][subject].prior.covariance, np.eye(2), atol=1e-9)
    assert list(study.subjects) == ["patient"]
    assert study.fits["shifted"]["000"].parameters == ("shift", "doubled")


def test_priors_and_structure_may_depend_on_the_data():
    def adaptive(rows):
        return sloped(rows) if rows["patient"].iloc[0] else shifted(rows, width=len(rows) / 10)

    result = run([adaptive], TRIALS)
    for subject, rows in TRIALS.groupby("subject"):
        wide = stats.multivariate_normal(cov=np.eye(len(rows)) + (len(rows) / 10) ** 2).logpdf(rows["y"])
        expected = regression(rows, 2)[0] if rows["patient"].iloc[0] else wide
        assert result.log_z.at[subject, "adaptive"] == pytest.approx(
            expected, abs=5 * result.mcse.at[subject, "adaptive"] + 1e-6
        )
    assert result.fits["adaptive"]["004"].prior.covariance.item() == pytest.approx(1.4**2)


def test_numbers_do_not_depend_on_order_or_company(study):
    some = run({"sloped": sloped, "null": null}, {s: TRIALS[TRIALS.subject == s] for s in ("003", "001")})
    assert some.log_z.equals(study.log_z.loc[["003", "001"], ["sloped", "null"]])


def test_a_checkpoint_refits_only_what_is_new_or_changed(tmp_path, study):
    again = functools.partial(run, checkpoint=tmp_path / "fits.jsonl")
    assert again([null, shifted], make_trials(3)).reused == 0
    grown = again(MODELS, TRIALS)
    assert grown.reused == 6
    assert grown.estimates().equals(study.estimates())

    edited = TRIALS.copy()
    edited.loc[0, "x"] += 1e-9  # only one model reads it
    assert again(MODELS, edited).reused == 14
    assert again(MODELS | {"shifted": functools.partial(shifted, width=1.1)}, TRIALS).reused == 10
    for setting in ({"random_seed": 2}, {"tolerance": 0.01}, {"method": "laplace"}):
        assert again([sloped], make_trials(1), **setting).reused == 0
    assert again(MODELS, TRIALS).log_z.equals(study.log_z)


def test_a_study_resumes_after_a_kill(tmp_path, study):
    def interrupted(rows):
        if rows["subject"].iloc[0] == "003":
            raise KeyboardInterrupt
        return sloped(rows)

    path = tmp_path / "fits.jsonl"
    with pytest.raises(KeyboardInterrupt):
        run(MODELS | {"sloped": interrupted}, TRIALS, checkpoint=path)
    path.write_bytes(path.read_bytes()[:-30])  # killed while writing the eleventh fit
    resumed = run(MODELS, TRIALS, checkpoint=path)
    assert (resumed.reused, run(MODELS, TRIALS, checkpoint=path).reused) == (10, 15)
    assert resumed.log_z.equals(study.log_z)


def test_another_file_is_not_taken_for_a_checkpoint(tmp_path):
    (path := tmp_path / "data.csv").write_text("precious")
    with pytest.raises(FileExistsError):
        run(MODELS, TRIALS, checkpoint=path)
    assert path.read_text() == "precious"


def test_a_failed_fit_is_named_and_never_silently_dropped(study):
    def fragile(rows):
        return sloped(rows) if rows["subject"].iloc[0] != "000" else 1 / 0

    with pytest.warns(bm.TrustWarning, match="subject 000 under sloped .ZeroDivisionError.*line"):
        result = run(MODELS | {"sloped": fragile}, TRIALS)
    assert result.log_z.iloc[1:].equals(study.log_z.iloc[1:])
    for analysis in (bm.group_bms, bm.fixed_effects, bm.average_models):
        with pytest.raises(ValueError, match="subject 000 under sloped"):
            analysis(result)
    with pytest.warns(bm.TrustWarning, match="Left out because a fit failed: subject 000"):
        assert len(bm.group_bms(result.without_failures(), "exact").attributions) == 4


def test_a_missing_value_casts_a_doubt_on_everything_built_on_it():
    def masked(rows):
        return sloped(rows.fillna({"x": 0}))

    trials = TRIALS.assign(unused=np.nan)
    trials.loc[12, "x"] = np.nan
    with pytest.warns(bm.TrustWarning, match="masked is in doubt for subject 001.*row 12 has no value in column 'x'"):
        result = run([null, masked], trials)
    assert len(result.warnings) == 1
    for analysis in (
        lambda: bm.group_bms(result, "vb"),
        lambda: bm.fixed_effects(result),
        lambda: bm.average_models(result),
        lambda: bm.average_parameters(result, "masked"),
        lambda: bm.between_groups(result, "patient"),
        lambda: bm.between_conditions({"a": result, "b": result}),
    ):
        with pytest.warns(bm.TrustWarning):
            assert "row 12" in repr(analysis())
    assert not run([null, masked], trials, allow_missing=True).warnings


def test_a_gap_does_not_turn_other_subjects_choices_into_floats():
    def indexed(rows):
        return sloped(rows.assign(x=np.array([-1.0, 1.0])[rows["arm"].to_numpy()]))

    trials = TRIALS.assign(arm=(TRIALS["x"] > 0).astype(int).mask(TRIALS.index == 3))
    with pytest.warns(bm.TrustWarning, match="1 of 5 fits failed: subject 000 .*row 3 has no value in column 'arm'"):
        run([indexed], trials)


def test_models_of_different_data_are_refused():
    models = {"all": shifted, "but_first": lambda rows: shifted(rows.iloc[1:])}
    with pytest.raises(bm.ModelError, match="'all' and 'but_first' explain different data for subject 000"):
        run(models, TRIALS)
    assert run(models, TRIALS, same_data=False).log_z.notna().all(axis=None)


def test_a_function_cannot_change_what_the_others_see(study):
    def meddling(rows):
        rows["x"] = 0.0
        return null(rows)

    assert (
        run({"null": meddling, "sloped": sloped}, TRIALS.rename(columns=str.upper))
        .log_z["sloped"]
        .equals(study.log_z["sloped"])
    )


@pytest.mark.parametrize(
    ("models", "trials", "options", "message"),
    [
        (MODELS, TRIALS, {"by": "person"}, "no column 'person'"),
        (MODELS, TRIALS.drop(columns="x"), {}, "'sloped' cannot be built.*no column 'x'"),
        (MODELS, TRIALS.iloc[:0], {}, "no subjects"),
        ({"forgot": lambda rows: None}, TRIALS, {}, "'forgot'.*not a pm.Model"),
        (MODELS, TRIALS, {"method": "nuts"}, "gives no evidence"),
        (MODELS, TRIALS, {"cores": 0}, "cores must be"),
    ],
)
def test_bad_input_is_named(models, trials, options, message):
    with pytest.raises(ValueError, match=message):
        run(models, trials, **options)


def test_model_averages_match_the_closed_form(study):
    rows = TRIALS[TRIALS.subject == "001"]
    log_z, means, covariances = zip(*(regression(rows, columns) for columns in range(3)), strict=True)
    weights = special.softmax(log_z)
    shifts, variances = (
        np.array([0, means[1][0], means[2][0]]),
        np.array([0, covariances[1][0, 0], covariances[2][0, 0]]),
    )

    def shift(*args, **options):
        return (
            bm.average_models(study, *args, **options).estimates.set_index(["subject", "parameter"]).loc["001", "shift"]
        )

    error = 0.15 * np.sqrt(variances[2])
    with_zero = shift(absent=0)
    assert with_zero["mean"] == pytest.approx(weights @ shifts, abs=error)
    assert with_zero["sd"] == pytest.approx(
        np.sqrt(weights @ (variances + shifts**2) - (weights @ shifts) ** 2), abs=error
    )
    assert with_zero["present"] == pytest.approx(1 - weights[0], abs=0.005)
    assert shift()["mean"] == pytest.approx(weights[1:] @ shifts[1:] / weights[1:].sum(), abs=error)
    assert shift(window=1, absent=0)["mean"] == pytest.approx(shifts[weights.argmax()], abs=error)

    group = bm.group_bms(study, "exact", families={"flat": ["null", "shifted"], "tilted": ["sloped"]})
    np.testing.assert_allclose(bm.average_models(study, group).weights, group.attributions)
    assert shift(group, family="tilted")["mean"] == study.fits["sloped"]["001"].mean[0]


def test_the_groups_average_has_the_right_spread(study):
    exact = [regression(rows, 2) for _, rows in TRIALS.groupby("subject")]
    mean, sd = np.mean([each[1][1] for each in exact]), np.sqrt(sum(each[2][1, 1] for each in exact)) / 5
    row = bm.average_models(study, models=["sloped"], random_seed=1).table.loc["slope"]
    np.testing.assert_allclose(
        row[["mean", "sd", "lower", "upper"]], [mean, sd, mean - 1.96 * sd, mean + 1.96 * sd], atol=0.3 * sd
    )


def test_parameter_averaging_equals_one_fit_to_all_the_data(study):
    _, mean, covariance = regression(TRIALS, 2)
    as_gaussians = list(run([sloped], TRIALS, method="laplace").fits["sloped"].values())
    for pooled in (bm.average_parameters(study, "sloped"), bm.average_parameters(as_gaussians)):
        np.testing.assert_allclose(pooled.table["mean"], mean, atol=1e-4)
        np.testing.assert_allclose(pooled.gaussian.covariance, covariance, atol=1e-5)


def coin(rows):
    with pm.Model() as model:
        pm.Bernoulli("choice", pm.Beta("bias", 3, 3), observed=rows["choice"])
    return model


def repeater(rows):
    """Repeats a rewarded choice with probability `stay`."""
    choice, reward = rows["choice"].to_numpy(), rows["reward"].to_numpy()
    with pm.Model() as model:
        pull = np.r_[0, (2 * choice[:-1] - 1) * reward[:-1]]
        pm.Bernoulli("choice", 0.5 + pull * (pm.Beta("stay", 8, 2) - 0.5), observed=choice)
    return model


def pay(rows, rng):
    return rows.assign(reward=(rng.random(len(rows)) < np.where(rows["choice"], 0.9, 0.5)).astype(int))


CHOICES = pd.DataFrame(
    {"subject": np.repeat([1, 2, 3], 60), "choice": np.arange(180) % 3 // 2, "reward": np.arange(180) % 2}
)


def test_parameter_averaging_counts_any_prior_once():
    row = bm.average_parameters(run([coin], CHOICES)).table.loc["bias"]
    exact = stats.beta(3 + 60, 3 + 120)
    np.testing.assert_allclose(row[["mean", "sd"]], [exact.mean(), exact.std()], atol=0.03 * exact.std())


def test_recovery_of_a_model_that_reads_its_own_responses():
    result = bm.recover([coin, repeater], CHOICES, simulations=30, respond=pay, cores=1, random_seed=1)
    assert (np.diag(result.confusion) > 0.7).all()
    assert (result.parameters["correlation"] > 0.6).all()
    # Only data that truly come from the model give calibrated posteriors.
    scores = (result.estimates["mean"] - result.estimates["true"]) / result.estimates["sd"]
    assert abs(scores.mean()) < 4 / np.sqrt(60)
    assert abs(scores.std() - 1) < 4 / np.sqrt(120)
    assert len(result.plot().axes) == 3


def by_potential(rows):
    with pm.Model() as model:
        pm.Potential("y", -((rows["y"].to_numpy() - pm.Normal("shift")) ** 2))
    return model


@pytest.mark.parametrize(
    ("model", "trials", "message"),
    [
        (repeater, CHOICES, "Pass respond="),
        (by_potential, TRIALS, "Potential has no random draws"),
        (lambda rows: shifted(rows.assign(y=np.exp(rows["y"]))), TRIALS, "not one whole column"),
        (lambda rows: shifted(rows, rows["y"].std()), TRIALS, "prior depends on the responses"),
    ],
)
def test_recovery_refuses_what_cannot_simulate_itself(model, trials, message):
    with pytest.raises(bm.ModelError, match=message):
        bm.recover({"it": model}, trials, cores=1, random_seed=1)


def test_recovery_refuses_a_model_that_reads_later_responses():
    def clairvoyant(rows):
        with pm.Model() as model:
            pm.Bernoulli("choice", pm.Beta("bias", 3, 3) * rows["choice"].mean(), observed=rows["choice"])
        return model

    with pytest.raises(bm.ModelError, match="its own or later responses"):
        bm.recover([clairvoyant], CHOICES, respond=pay, cores=1, random_seed=1)


SCRIPT = """
import os
import bayesmodels as bm, pandas as pd, pymc as pm

def sloped(rows):
    if rows["subject"].iloc[0] == "002":
        os._exit(1)
    with pm.Model() as model:
        line = pm.Normal("shift", 0, 1) + pm.Normal("slope", 0, 1) * rows["x"].to_numpy()
        pm.Normal("y", line, 1, observed=rows["y"])
    return model

bm.save(bm.study([sloped], "trials.csv", cores=2, random_seed=1), "study.nc")
"""


def test_a_script_with_no_guard_runs_on_two_cores_and_survives_a_crash(tmp_path, study):
    (tmp_path / "script.py").write_text(SCRIPT)
    TRIALS.to_csv(tmp_path / "trials.csv", index=False)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True, capture_output=True, timeout=300)
    result = bm.load(tmp_path / "study.nc")
    assert result.failures["subject"].tolist() == ["002"]
    assert "worker died" in result.failures["error"][0]
    assert result.log_z["sloped"].drop("002").equals(study.log_z["sloped"].drop("002"))


@pytest.mark.slow
def test_dask_gives_the_same_numbers_with_a_worker_killed_midway(tmp_path, study):
    distributed = pytest.importorskip("distributed")
    marker, parent = tmp_path / "killed", os.getpid()

    def fatal_once(rows):
        if rows["subject"].iloc[0] == "002" and os.getpid() != parent and not marker.exists():
            marker.touch()
            os._exit(1)
        return sloped(rows)

    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        result = run(MODELS | {"sloped": fatal_once}, TRIALS, scheduler=cluster.scheduler_address)
        with distributed.Client(cluster) as client:
            assert run([null], TRIALS, scheduler=client).log_z["null"].equals(study.log_z["null"])
            assert client.status == "running"
    assert marker.exists()
    assert result.log_z.equals(study.log_z)
    assert result.estimates().equals(study.estimates())


def test_a_mostly_absent_parameter_is_seldom_positive():
    study = bm.study({"null": null, "shifted": shifted}, {1: {"y": np.zeros(400)}}, cores=1, random_seed=1)
    expected = 0.5 / (1 + np.sqrt(401))  # half of the probability of the model that has it
    for seed in range(8):
        table = bm.average_models(study, absent=0, random_seed=seed).table
        assert table.at["shift", "probability_positive"] == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("columns", [["x", "Y"], ["X", "Y"]])
def test_a_list_of_columns_is_matched_in_any_case_or_named(columns):
    def both(rows):
        return null({"y": rows[columns].to_numpy()[:, 1]})

    trials = make_trials(1)
    study = bm.study([both], trials, cores=1)
    assert study.log_z.iat[0, 0] == pytest.approx(stats.norm.logpdf(trials["y"]).sum())
    with pytest.raises(ValueError, match="no column 'Y', only"):
        bm.study([both], trials.drop(columns="y"), cores=1)


def test_slips_in_naming_subjects_are_explained():
    with pytest.raises(TypeError, match="one column"):
        bm.study([null], make_trials(2), by=["subject", "patient"])
    with pytest.raises(ValueError, match=r"no subject 1\. It has: '000', '001'"):
        bm.study([null], make_trials(2), cores=1).model("null", 1)


def test_pooling_matches_parameters_by_name():
    def levels(rows):
        index, names = pd.factorize(rows["level"])
        with pm.Model(coords={"level": list(names)}) as model:
            pm.Normal("y", pm.Normal("mu", dims="level")[index], observed=rows["y"])
        return model

    trials = pd.DataFrame({"subject": [1, 1, 1, 2, 2, 2], "level": list("abcbca"), "y": [0.0, 3, 6, 3, 6, 0]})
    fits = [bm.fit(levels(rows), "exact", random_seed=1) for _, rows in trials.groupby("subject")]
    for source in (fits, run([levels], trials)):
        np.testing.assert_allclose(bm.average_parameters(source).table["mean"], [0, 2, 4], atol=1e-4)


def test_simplexes_in_different_orders_are_never_pooled_by_position():
    def shares(rows):
        index, names = pd.factorize(rows["kind"])
        with pm.Model(coords={"kind": list(names)}) as model:
            pm.Categorical("y", pm.Dirichlet("p", np.ones(3), dims="kind"), observed=index)
        return model

    def pooled(second):
        trials = pd.DataFrame({"subject": np.repeat([1, 2], 33), "kind": [*"abc", *"a" * 30, *second, *"a" * 30]})
        return bm.average_parameters(run([shares], trials)).table["mean"]

    np.testing.assert_allclose(pooled("abc"), np.array([63, 3, 3]) / 69, atol=0.02)
    with pytest.raises(bm.ModelError, match=r"p\[a\], p\[b\], p\[c\] and another p\[b\]"):
        pooled("bac")


def test_peb_never_takes_a_zero_sum_coordinate_for_an_element():
    def contrasts(order):
        with pm.Model(coords={"kind": list(order)}) as model:
            pm.Normal("y", pm.ZeroSumNormal("z", dims="kind"), observed=[0.0, 1.5, -1.5])
        return bm.fit(model, "laplace", random_seed=1)

    with pytest.raises(bm.ModelError, match=r"'z\[0\]' is not a parameter"):
        bm.peb([contrasts("abc")] * 3, parameters="z[0]")
    with pytest.raises(bm.ModelError, match="same order"):
        bm.peb([contrasts(order) for order in ("abc", "abc", "cba")], parameters="z")


@pytest.mark.parametrize(("role", "precision"), [("prior", 1 + 4 + 3), ("likelihood", 1 + 3 * 4 + 3)])
def test_pooling_counts_a_potential_as_it_was_declared(role, precision):
    def tilted(y):
        with pm.Model() as model:
            mean = pm.Normal("mean")
            pm.Potential("tilt", -2 * mean**2)
            pm.Normal("y", mean, observed=y)
        return model

    fitted = bm.study([tilted], {"a": 1.0, "b": 2.0, "c": 3.0}, cores=1, potentials=role, random_seed=1)
    assert bm.average_parameters(fitted).gaussian.mean == pytest.approx([6 / precision], rel=1e-4)


def test_the_path_of_a_study_brings_its_subjects_columns(tmp_path):
    trials = make_trials(4)
    fitted = bm.study([null, shifted], trials.assign(arm=pd.factorize(trials["subject"])[0] % 2), cores=1)
    from_file = bm.between_groups(bm.save(fitted, tmp_path / "study.nc"), "arm")
    assert from_file.log_bayes_factor == bm.between_groups(fitted, [0, 1, 0, 1]).log_bayes_factor


@pytest.mark.filterwarnings("error")
def test_a_notebook_without_widgets_gets_no_warning(monkeypatch):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with progress("Fitting", 1, True) as advance:
        advance()
