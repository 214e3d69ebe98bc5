"""Failures, doubts and approximations reach every result that is built on them, and every option is checked."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib import pyplot as plt
from scipy import integrate, special, stats

import bayesmodels as bm
from bayesmodels.samplers.figures.style import NOTICE

run = partial(bm.study, cores=1, progressbar=False, random_seed=1)
quietly = partial(warnings.catch_warnings, action="ignore", category=bm.TrustWarning)
TRIALS = pd.DataFrame({"subject": np.repeat(range(1, 7), 8), "y": np.random.default_rng(0).normal(0.5, 1, 48)})
TRIALS["arm"] = TRIALS["subject"] % 2
DOUBT = "A mode may be missing."
FAMILIES = {"all": [], "none": "a"}


def wide(rows, width=1.0):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0, width), 1, observed=rows["y"])
    return model


def fragile(rows):
    return wide(rows) if rows["subject"].iloc[0] != 6 else 1 / 0


MODELS = {"wide": wide, "narrow": partial(wide, width=0.3)}


@pytest.fixture(scope="module")
def sound():
    return run(MODELS, TRIALS)


@pytest.fixture(scope="module")
def failed():
    with quietly():
        return run(MODELS | {"wide": fragile}, TRIALS)


@pytest.fixture(scope="module")
def doubted(sound):
    fit = sound.fits["wide"][2]
    fit = replace(fit, evidence=replace(fit.evidence, warnings=(DOUBT,)))
    return replace(sound, fits=sound.fits | {"wide": sound.fits["wide"] | {2: fit}})


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def quiet_peb(study):
    with quietly():
        return bm.peb(study, "arm", model="wide")


OF_A_STUDY = {
    "group_bms": lambda study: bm.group_bms(study, "exact"),
    "fixed_effects": bm.fixed_effects,
    "between_groups": lambda study: bm.between_groups(study, "arm"),
    "between_studies": lambda study: bm.between_groups({"a": study, "b": study}),
    "between_conditions": lambda study: bm.between_conditions({"a": study, "b": study}),
    "model_regression": lambda study: bm.model_regression(study, "arm", random_seed=1),
    "average_models": bm.average_models,
    "average_parameters": lambda study: bm.average_parameters(study, "wide"),
    "peb": lambda study: bm.peb(study, model="wide"),
    "search": lambda study: quiet_peb(study).search(),
    "compare": lambda study: quiet_peb(study).compare(FAMILIES),
    "leave_one_out": lambda study: quiet_peb(study).leave_one_out("arm"),
    "reduce_a_peb": lambda study: bm.reduce(quiet_peb(study), "arm on a"),
}
OF_ITS_FITS = {
    "peb_by_name": lambda study: bm.peb(study.fits["wide"]),
    "pooled_list": lambda study: bm.average_parameters(list(study.fits["wide"].values())),
    "reduce": lambda study: bm.reduce(study.fits["wide"][2], "a"),
}


def assert_says(analysis, study, text):
    with pytest.warns(bm.TrustWarning) as caught:
        result = analysis(study)
    for said in ([str(each.message) for each in caught], result.warnings, [repr(result)]):
        assert text in " ".join(said)
    return result


@pytest.mark.parametrize("name", OF_A_STUDY)
def test_a_failure_is_refused_and_leaving_it_out_is_said(name, failed):
    with pytest.raises(ValueError, match=r"subject 6 under wide \(ZeroDivisionError"):
        OF_A_STUDY[name](failed)
    assert_says(OF_A_STUDY[name], failed.without_failures(), "Left out because a fit failed: subject 6")


@pytest.mark.parametrize("name", OF_A_STUDY | OF_ITS_FITS)
def test_a_doubt_is_said_and_drawn(name, doubted):
    result = assert_says((OF_A_STUDY | OF_ITS_FITS)[name], doubted, DOUBT)
    if hasattr(result, "plot"):
        assert NOTICE in [text.get_text() for text in result.plot().texts]


def test_a_studys_own_tables_and_figure_say_so(sound, failed, doubted):
    group = bm.group_bms(sound, "exact")
    for study, text in ((failed, "fits failed"), (doubted, DOUBT)):
        for table in (study.estimates, study.evidences):
            with pytest.warns(bm.TrustWarning, match=text):
                table()
        assert [each.get_text() for each in study.plot().texts] == [NOTICE]
    with pytest.warns(bm.TrustWarning, match=DOUBT):
        group.diagnose(doubted)
    assert not sound.plot().texts


def test_a_selection_from_a_studys_table_keeps_its_doubts(failed, doubted):
    for study, text in ((failed, "fits failed"), (doubted, DOUBT)):
        assert_says(lambda study: bm.group_bms(study.log_z[["narrow", "wide"]].dropna(), "exact"), study, text)


def test_peb_of_a_model_whose_fits_all_ended_has_every_subject(sound, failed):
    assert bm.peb(failed, model="narrow").effects.equals(bm.peb(sound, model="narrow").effects)


@pytest.mark.parametrize(
    "analysis",
    [
        lambda _: bm.prior_sensitivity(
            {"a": partial(wide, TRIALS), "b": wide(TRIALS)}, [1], tolerance=1e-12, budget=0.01
        ),
        lambda _: bm.compare_posteriors(wide(TRIALS), {"exact": {}, "smc": {"tolerance": 1e-12, "budget": 0.01}}),
        lambda _: bm.recover([wide], TRIALS, simulations=2, cores=1, tolerance=1e-12, budget=0.01),
    ],
)
def test_analyses_that_fit_for_themselves_keep_the_doubts(analysis):
    assert NOTICE in [text.get_text() for text in assert_says(analysis, None, "budget ran out").plot().texts]


def test_pictures_of_a_doubted_fit_say_so():
    fit = bm.fit(wide(TRIALS), "exact", random_seed=1)
    for plot in (bm.plots.marginals, bm.plots.bayes_rule, bm.plots.predictive):
        assert [text.get_text() for text in plot(replace(fit, warnings=(DOUBT,))).texts] == [NOTICE]
        assert not plot(fit).texts


@pytest.mark.parametrize(
    ("method", "kind"), [("laplace", "approximation"), ("mean_field", "lower bound"), ("exact", "exact")]
)
def test_an_approximation_does_not_become_exact(method, kind, tmp_path):
    study = run(MODELS, TRIALS[TRIALS["subject"] < 3], method=method)
    results = [
        bm.group_bms(bm.save(study, tmp_path / "study.nc"), "exact"),
        bm.between_groups(study, "arm").pooled,
        bm.between_conditions({"a": study, "b": study}),
    ]
    assert [result.evidence.kind for result in results] == [kind] * 3
    with quietly():
        results.append(bm.fixed_effects(study))
    assert [f"only {kind}s" in repr(result) for result in results] == [kind != "exact"] * 4
    if method == "mean_field":
        with pytest.warns(bm.TrustWarning, match="ignores posterior correlations"):
            bm.peb(study, model="wide")


@pytest.mark.parametrize(
    ("method", "is_saved", "message"),
    [("auto", False, "skewed"), ("auto", True, "skewed"), ("laplace", False, "poorly described")],
)
def test_a_skewed_fit_from_a_study_is_doubted_where_reduction_is_wrong(method, is_saved, message, tmp_path):
    def logistic(x):
        with pm.Model() as model:
            pm.Bernoulli("choice", logit_p=pm.Normal("b", 0, 5) * x, observed=1 * (x > 0))
        return model

    with quietly():
        study = run({"m": logistic}, {"s": np.tile([-1.0, 1.0], 8)}, method=method)
    study = bm.load(bm.save(study, tmp_path / "study.nc")) if is_saved else study
    result = assert_says(lambda fit: bm.reduce(fit, "b"), study.fits["m"]["s"], message)
    evidence = integrate.quad(lambda b: stats.norm.pdf(b, 0, 5) * special.expit(b) ** 16, -10, 40)[0]
    assert abs(result.table.at["reduced", "log_bayes_factor"] - np.log(0.5**16 / evidence)) > 1


def test_a_gaussian_fit_from_a_study_is_reduced_without_doubt(sound):
    y = TRIALS.query("subject == 2")["y"]
    truth = stats.norm.logpdf(y).sum() - stats.multivariate_normal(cov=np.eye(8) + 1).logpdf(y)
    for fit in (sound.fits["wide"][2], replace(sound.fits["wide"][2], skewed=None, rebuild=None)):  # as in older files
        # From 1,000 draws, the variance has an error of 4.5%, and the mean of 0.03 SD.
        assert bm.reduce(fit, "a").table.at["reduced", "log_bayes_factor"] == pytest.approx(truth, abs=0.2)


def test_errors_priors_and_families_are_matched_by_name(sound):
    errors = sound.log_z * 0 + np.arange(12).reshape(6, 2) / 1000
    named = {"mcse": errors.iloc[::-1, ::-1].rename(index=str), "prior": pd.Series({"narrow": 1, "wide": 3})}
    bare = bm.group_bms(sound.log_z.to_numpy(), "exact", mcse=errors.to_numpy(), prior=[3, 1])
    np.testing.assert_allclose(bm.group_bms(sound, "exact", **named).table, bare.table)
    for option in (
        {"mcse": errors.to_numpy()},
        {"mcse": errors.reset_index(drop=True)},
        {"prior": [3, 1]},
        {"families": ["x", "y"]},
    ):
        with pytest.raises(ValueError, match="by position"):
            bm.group_bms(sound, "exact", **option)


def test_averaging_does_not_take_a_namesakes_attribution(sound):
    group = bm.group_bms(sound.log_z.reset_index(drop=True), "exact")  # whose subject 1 is the study's 2
    expected = special.softmax(sound.log_z + np.log(group.table["frequency"]), axis=1)
    np.testing.assert_allclose(bm.average_models(sound, group).weights, expected)


def test_averaging_knows_a_subject_by_relative_evidences(sound):
    group = bm.group_bms(sound.log_z.sub(sound.log_z.max(axis=1), axis=0), "exact")
    np.testing.assert_allclose(bm.average_models(sound, group).weights, group.attributions)


def never(rows):
    pytest.fail("The work began before the options were checked.")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: run([never], TRIALS, method="lapalce"), "'lapalce' gives no evidence"),
        (lambda _: run([never], TRIALS, tolerence=0.1), "no option 'tolerence'"),
        (lambda _: run([never], TRIALS, tolerance=-1), "tolerance must be"),
        (lambda _: run([never], TRIALS, method="laplace", tolerance=0.1), "no option 'tolerance'"),
        (lambda _: run([never], TRIALS, potentials="priors"), "priors"),
        (lambda _: run([never], TRIALS, same_data="no"), "same_data must be"),
        (lambda _: run([never], TRIALS, random_seed=1.5), "random_seed must be"),
        (lambda _: run([never], TRIALS, checkpoint=True), "checkpoint must be"),
        (lambda _: run([never], TRIALS, cores=2, scheduler=object()), "cores has no effect"),
        (lambda _: run([never], TRIALS, scheduler=4), "scheduler must be"),
        (lambda _: bm.recover([never], TRIALS, simulations=2.5), "simulations must be"),
        (lambda _: bm.recover([never], TRIALS, cores=0), "cores must be"),
        (lambda _: bm.recover([never], TRIALS, metod="laplace"), "no option 'metod'"),
        (lambda _: bm.recover([never], TRIALS, respond="reward"), "respond must be"),
        (lambda _: bm.prior_sensitivity({"a": never, "b": never}, [1, np.nan]), "widths must be"),
        (lambda _: bm.prior_sensitivity({"a": never, "b": never}, [1], budjet=1), "no option 'budjet'"),
        (lambda _: bm.compare_posteriors(None, {"nuts": {}, "laplace": {"draws": 0}}), "draws must be"),
        (lambda study: bm.group_bms(study, "exact", draws=500), "takes no draws"),
        (lambda study: bm.group_bms(study, "auto", draws=5), "at least 100"),
        (lambda study: bm.group_bms(study, prior="1"), "prior must be"),
        (lambda study: bm.group_bms(study, families="wide"), "families must be"),
        (lambda study: bm.group_bms(study, "vb").draws(0), "count must be"),
        (lambda study: bm.fixed_effects(study, mcse={"wide": 0.1}), "one error for each model"),
        (lambda study: bm.between_groups(study, "arm", method="gibbs"), "method must be"),
        (lambda study: bm.between_conditions({(0,): study, (1,): study}, factor=0.5), "factor must be"),
        (lambda study: bm.model_regression(study, "arm", effect_sd=np.inf), "effect_sd must be"),
        (lambda study: bm.average_models(study, absent=np.nan), "absent must be"),
        (lambda study: bm.average_models(study, window="20"), "window must be"),
        (lambda study: bm.average_models(study, "wide"), "group must be"),
        (lambda study: bm.average_parameters(study.fits["wide"], "narrow"), "not a study"),
        (lambda study: bm.peb(study, model="wide", variances="all"), "variances must be"),
        (lambda study: bm.peb(study, model="wide", like="SPM"), "like must be"),
        (lambda study: bm.peb(study, parameters="b", model="wide"), "'b' is not a parameter"),
        (lambda study: quiet_peb(study).leave_one_out("arm", prior_width=0), "prior_width must be"),
        (lambda study: quiet_peb(study).search([]), "at least one covariate"),
        (lambda study: quiet_peb(study).compare(FAMILIES).marginal("age"), "not of 'age'"),
        (lambda study: bm.reduce(study.fits["wide"][1], priors=["a"]), "priors maps"),
        (lambda study: bm.reduce(study.fits["wide"][1], "a", random_seed=-1), "random_seed must be"),
        (lambda study: bm.reduce(study, "a"), "Expected a fit"),
        (lambda _: bm.plots.predictive(wide(TRIALS), prior="yes"), "prior must be"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(call, message, sound):
    with pytest.raises((ValueError, TypeError), match=message):
        call(sound)
