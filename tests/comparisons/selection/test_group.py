import itertools
import json
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesmodels as bm
from bayesmodels.comparisons.selection.dirichlet import DirichletMixture

METHODS = ["nuts", "exact", "vb"]


def random_table(subjects, models, spread=1.5, seed=0):
    return np.random.default_rng(seed).normal(0, spread, (subjects, models))


def decisive(*counts):
    return -60.0 * (1 - np.eye(len(counts))[np.repeat(range(len(counts)), counts)])


def by_enumeration(log_z, prior):
    """The evidence, frequencies and attributions, summed over every assignment of subjects to models."""
    subjects, models = log_z.shape
    chosen = np.eye(models)[np.array(list(itertools.product(range(models), repeat=subjects)))]
    alpha = prior + chosen.sum(axis=1)
    log_weights = (chosen * log_z).sum(axis=(1, 2)) + special.gammaln(alpha).sum(axis=1)
    constant = special.gammaln(prior.sum()) - special.gammaln(alpha[0].sum()) - special.gammaln(prior).sum()
    weights = special.softmax(log_weights)
    return (
        special.logsumexp(log_weights) + constant,
        weights @ alpha / alpha[0].sum(),
        np.tensordot(weights, chosen, 1),
    )


def on_a_grid(log_z):
    """The posterior of the first of two frequencies, under a flat prior."""
    r = (np.arange(20_000) + 0.5) / 20_000
    log_joint = np.logaddexp(np.log(r)[:, None] + log_z[:, 0], np.log1p(-r)[:, None] + log_z[:, 1]).sum(axis=1)
    return r, special.softmax(log_joint), special.logsumexp(log_joint) - np.log(len(r))


@pytest.mark.parametrize(("subjects", "models"), [(1, 2), (7, 3), (3, 8), (5, 5)])
def test_exact_equals_the_sum_over_assignments(subjects, models):
    log_z, prior = random_table(subjects, models), np.linspace(0.2, 2, models)
    log_z[0, 0] = -np.inf
    log_evidence, frequency, attributions = by_enumeration(np.maximum(log_z, -1e4), prior)
    group = bm.group_bms(log_z, "exact", prior=prior)
    assert group.evidence.log_z == pytest.approx(log_evidence)
    np.testing.assert_allclose(group.table["frequency"], frequency, atol=1e-6)
    np.testing.assert_allclose(group.attributions, attributions, atol=1e-9)


@pytest.mark.parametrize("method", ["nuts", "exact"])
def test_1100_subjects_with_evidences_near_minus_a_million(method):
    log_z = random_table(1100, 2) + np.array([0.1, 0])
    log_z = log_z[np.argsort(log_z[:, 0] - log_z[:, 1])]
    r, weights, log_evidence = on_a_grid(log_z)
    group = bm.group_bms(log_z - 1e6, method, random_seed=1)
    row, null = group.table.iloc[0], (special.logsumexp(log_z, axis=1) - np.log(2)).sum()
    assert row["frequency"] == pytest.approx(weights @ r, abs=4 * row["frequency_mcse"] + 1e-6)
    assert row["exceedance"] == pytest.approx(weights[r > 0.5].sum(), abs=4 * row["exceedance_mcse"] + 1e-5)
    np.testing.assert_allclose(row[["lower", "upper"]], np.interp([0.025, 0.975], weights.cumsum(), r), atol=2e-3)
    assert group.omnibus_risk == pytest.approx(special.expit(null - log_evidence), abs=1e-5)


def test_weak_subjects_mislead_only_the_variational_scheme():
    log_z = np.tile([0.05, 0], (20, 1))
    found = {method: bm.group_bms(log_z, method, random_seed=1).table["exceedance"][0] for method in METHODS}
    r, weights, _ = on_a_grid(log_z)
    assert found["exact"] == pytest.approx(weights[r > 0.5].sum(), abs=1e-5)
    assert found["nuts"] == pytest.approx(0.622, abs=0.01)
    assert found["vb"] == pytest.approx(0.970, abs=0.001)


@pytest.mark.parametrize("method", METHODS)
def test_decisive_subjects_give_one_dirichlet(method):
    group = bm.group_bms(decisive(9, 4, 2), method, random_seed=1)
    draws = stats.dirichlet([10, 5, 3]).rvs(200_000, random_state=0)
    np.testing.assert_allclose(group.table["frequency"], np.array([10, 5, 3]) / 18, atol=1e-6)
    np.testing.assert_allclose(group.table["exceedance"], np.bincount(draws.argmax(1)) / len(draws), atol=0.003)
    np.testing.assert_allclose(group.table["lower"], stats.beta([10, 5, 3], [8, 13, 15]).ppf(0.025), atol=1e-5)
    assert group.pairwise().loc[1, 2] == pytest.approx(stats.beta(5, 3).sf(0.5))
    assert group.draws(4000, 1).mean()[0] == pytest.approx(10 / 18, abs=4 * draws[:, 0].std() / 4000**0.5)
    assert "Dirichlet prior with a count of 1 for each model" in repr(group)


@pytest.mark.parametrize("alpha", [(11.8, 2.2), (0.01, 1.01), (0.6, 0.5), (5000, 5100)])
def test_exceedance_of_two_is_a_beta_tail(alpha):
    posterior = DirichletMixture(prior=np.array(alpha), counts=np.zeros((1, 2)), weights=np.ones(1))
    assert posterior.exceedances()[0, 0] == pytest.approx(stats.beta(*alpha).sf(0.5), abs=1e-7)


def test_the_published_example_of_stephan_et_al():
    posterior = DirichletMixture(prior=np.ones(2), counts=np.array([[10.8, 1.2]]), weights=np.ones(1))
    assert (posterior.means()[0, 0].round(3), posterior.exceedances()[0, 0].round(3)) == (0.843, 0.997)


def test_nuts_error_bars_match_its_errors_from_exact():
    log_z, runs = random_table(100, 4), 24  # large enough that the evidence comes from the bridge
    exact = bm.group_bms(log_z, "exact")
    groups = [bm.group_bms(log_z, draws=600, random_seed=seed) for seed in range(runs)]
    scores = [[(group.evidence.log_z - exact.evidence.log_z) / group.evidence.mcse for group in groups]]
    for name in ("frequency", "exceedance"):
        scores += [[((g.table[name] - exact.table[name]) / g.table[f"{name}_mcse"])[0] for g in groups]]
    assert np.abs(np.mean(scores, axis=1)).max() < 4 / np.sqrt(runs)
    assert np.abs(np.std(scores, axis=1) - 1).max() < 4 / np.sqrt(2 * runs)
    np.testing.assert_allclose(groups[0].attributions, exact.attributions, atol=0.01)


@pytest.mark.parametrize("prior", [1, 1 / 8])
def test_three_subjects_and_eight_models(prior):
    log_z = random_table(3, 8, spread=3)
    sampled, exact = (bm.group_bms(log_z, method, prior=prior, random_seed=1) for method in ("nuts", "exact"))
    np.testing.assert_allclose(sampled.table.iloc[:, :5], exact.table.iloc[:, :5], atol=0.015)
    assert sampled.table.equals(bm.group_bms(log_z, prior=prior, random_seed=1).table)


@pytest.mark.parametrize("method", ["exact", "vb"])
def test_subjects_errors_reach_the_result(method):
    log_z, mcse, runs = random_table(15, 3), 0.05, 150
    group = bm.group_bms(log_z, method, mcse=mcse)
    again = [bm.group_bms(log_z + random_table(15, 3, mcse, seed + 1), method) for seed in range(runs)]
    for name in ("frequency", "exceedance"):
        np.testing.assert_allclose(
            group.table[f"{name}_mcse"], np.std([g.table[name] for g in again], axis=0), rtol=0.45
        )
    assert group.omnibus_risk_mcse == pytest.approx(np.std([g.omnibus_risk for g in again]), rel=4 / (2 * runs) ** 0.5)
    with pytest.warns(bm.TrustWarning, match="Monte Carlo error"):
        bm.group_bms(log_z, method, mcse=1.0)


def test_families_of_unequal_size_are_treated_alike():
    families = {"many": [0, 1, 2], "one": [3]}
    group = bm.group_bms(np.zeros((10, 4)), "exact", families=families)
    np.testing.assert_allclose(group.families[["frequency", "exceedance"]], 0.5, atol=1e-6)
    assert group.family_omnibus_risk == pytest.approx(0.5)
    assert "for each family" in repr(group)
    np.testing.assert_allclose(bm.fixed_effects(np.zeros((10, 4)), families=families).families["probability"], 0.5)
    for same in (["many", "many", "many", "one"], {0: "many", 1: "many", 2: "many", 3: "one"}):
        assert bm.group_bms(np.zeros((10, 4)), "exact", families=same).families.equals(group.families)


def test_families_may_be_equally_frequent_though_their_models_are_not():
    group = bm.group_bms(decisive(12, 0, 8, 0), "exact", families=["a", "a", "b", "b"])
    odds = 0.5**20 / special.beta(13, 9)
    assert group.family_omnibus_risk == pytest.approx(odds / (1 + odds))
    assert group.omnibus_risk < 0.001


def test_the_pymc_model_has_the_same_evidence():
    group = bm.group_bms(random_table(12, 3) - 100, "exact")
    evidence = bm.evidence(group.model, random_seed=1)
    assert evidence.log_z == pytest.approx(group.evidence.log_z, abs=4 * evidence.mcse)


def test_diagnosis_equals_the_attribution_on_joining_the_group():
    log_z = random_table(9, 3)
    diagnosis = bm.group_bms(log_z[:-1], "exact").diagnose(dict(enumerate(log_z[-1])))
    np.testing.assert_allclose(diagnosis.iloc[0], bm.group_bms(log_z, "exact").attributions.iloc[-1], atol=1e-6)


def test_fixed_effects_name_the_outlier():
    log_z = pd.DataFrame({"a": [2.0, 2, 2, -20], "b": 0.0}, index=["s1", "s2", "s3", "odd"])
    with pytest.warns(bm.TrustWarning, match="without subject odd, a wins"):
        result = bm.fixed_effects(log_z, mcse=0.1)
    expected = [-14, -14, 0.1 * np.sqrt(8), np.exp(-3.5), special.expit(-14), 3]
    np.testing.assert_allclose(result.table.loc["a"], expected)
    assert not bm.fixed_effects(log_z.iloc[:3]).warnings


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (
            pd.DataFrame({"a": [0, np.nan], "b": 0}, ["x", "y"]),
            {},
            r"subject y \(row 2\) in column 'a' is missing",
        ),
        (pd.DataFrame({"a": [0, "oops"], "b": 0}), {}, "'oops', not a finite number"),
        (pd.DataFrame({"a": 0, "b": 0}, ["x", "x"]), {}, "Subject x appears twice"),
        (pd.DataFrame({"subject": [1, 2], "a": 0, "b": 0}), {}, "not a model"),
        (np.zeros((4, 1)), {}, "two models"),
        (np.full((2, 2), -np.inf), {}, "zero evidence for subject 0"),
        (np.zeros((2, 2001)), {}, "limits"),
        (np.zeros((200, 20)), {"method": "exact"}, "too many"),
        (np.zeros((2, 2)), {"method": "gibs"}, "must be 'nuts'"),
        (np.zeros((2, 2)), {"prior": 0}, "positive"),
        (np.zeros((2, 3)), {"families": {"x": [0], "y": [1]}}, "2 has none"),
        (np.zeros((2, 2)), {"families": {"x": [0, 1], "y": [1]}}, "two families"),
    ],
)
def test_bad_input_is_named(table, options, message):
    with pytest.raises(ValueError, match=message):
        bm.group_bms(table, **options)


def test_vb_and_exact_do_not_import_pymc():
    code = "import sys, bayesmodels as bm; [bm.group_bms([[0, 1]], m) for m in ('vb', 'exact')]"
    code += "; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pandas" in modules
    assert "pymc" not in modules


def test_labels_are_drawn_as_typed():
    table = pd.DataFrame(random_table(5, 2), columns=[r"$\oops{$", "_b"])
    figure = bm.group_bms(table, "exact").plot()
    figure.canvas.draw()
    assert [label.get_text() for label in figure.axes[2].get_yticklabels()] == [r"\$\oops{\$", "_b"]


def dirichlet_multinomial(counts):
    """The log probability of one sequence with these counts, under a flat Dirichlet prior."""
    log_orders = special.gammaln(sum(counts) + 1) - special.gammaln(np.add(counts, 1)).sum()
    return stats.dirichlet_multinomial(np.ones(len(counts)), sum(counts)).logpmf(counts) - log_orders


def test_between_groups_is_a_test_of_a_contingency_table():
    first, second = decisive(8, 1, 1), decisive(2, 7, 3)
    expected = dirichlet_multinomial([8, 1, 1]) + dirichlet_multinomial([2, 7, 3]) - dirichlet_multinomial([10, 8, 4])
    labels = pd.Series(["x"] * 10 + ["y"] * 12)
    for result in (
        bm.between_groups({"x": first, "y": pd.DataFrame(second).iloc[:, ::-1]}),
        bm.between_groups(np.vstack([first, second]), labels.sample(frac=1, random_state=0)),
    ):
        assert result.log_bayes_factor == pytest.approx(expected)
        assert result.table.loc[("y", 1), "frequency"] == pytest.approx(8 / 15)
    with pytest.raises(ValueError, match="Subject 21 has no value"):
        bm.between_groups(np.vstack([first, second]), labels[:-1])


def test_between_conditions_counts_the_subjects_who_change():
    before, after = pd.DataFrame(decisive(6, 4)), pd.DataFrame(decisive(3, 7))  # three change
    result = bm.between_conditions({"before": before, "after": after.iloc[::-1]})
    assert result.families.loc["same", "exceedance"] == pytest.approx(stats.beta(8, 4).sf(0.5), abs=1e-6)
    with pytest.raises(ValueError, match="same subjects"):
        bm.between_conditions({"before": before, "after": after.iloc[1:]})


def test_regression_agrees_with_quadrature_in_any_units():
    rng = np.random.default_rng(1)
    age = rng.normal(size=40)
    age = (age - age.mean()) / age.std(ddof=1)
    first = rng.random(40) < special.expit(1.5 * age)
    r, slope = (np.arange(200) + 0.5) / 200, np.linspace(-5, 5, 201)
    log_odds = special.logit(r)[:, None, None] + slope[:, None] * age
    likelihood = special.expit(np.where(first, log_odds, -log_odds)).prod(axis=2).mean(axis=0)
    weights = likelihood * stats.norm.pdf(slope) * 0.05
    result = bm.model_regression(
        -60.0 * np.column_stack([~first, first]), pd.Series(1e4 * age + 7, name="age"), random_seed=1
    )
    row = result.table.loc["age"]
    assert row["log_bayes_factor"] == pytest.approx(np.log(weights.sum() / likelihood[100]), abs=4 * row["mcse"] + 1e-3)
    assert 2 * result.effects.loc[("age", 0), "mean"] == pytest.approx(weights @ slope / weights.sum(), abs=0.06)


@pytest.mark.parametrize("dtype", [None, pd.CategoricalDtype(["closed", "a", "b", "unused", "c"])])
def test_a_regression_on_text_has_an_effect_for_each_further_level_in_use(dtype):
    sites = pd.Series(list("abc") * 4, name="site", dtype=dtype)
    result = bm.model_regression(-60.0 * np.column_stack([sites == "b", sites != "b"]), sites, random_seed=1)
    second = result.effects["mean"].xs(1, level="model")
    assert second.index.tolist() == ["site = b", "site = c"]
    assert second["site = b"] > 0 > second["site = c"]


@pytest.fixture(scope="module")
def recorded(shared):
    return json.loads((shared / "spm" / "group.json").read_text())


def test_vb_reproduces_spm(recorded):
    for case in recorded["bms"].values():
        group, spm = bm.group_bms(case["log_evidence"], "vb"), case["spm_BMS"]
        np.testing.assert_allclose(group.table["alpha"], spm["alpha"], atol=1e-8)
        np.testing.assert_allclose(group.table["exceedance"], spm["xp_by_quadrature"], atol=1e-7)
        np.testing.assert_allclose(group.table["protected_exceedance"], spm["pxp"], atol=1e-3)
        assert group.omnibus_risk == pytest.approx(spm["bor"], abs=1e-8)


def assert_matches_gibbs(table, frequency, error, exceedance):
    assert (np.abs(table["frequency"] - frequency) < 4.5 * np.hypot(error, table["frequency_mcse"])).all()
    # SPM records no error for its exceedances. Its 10,000 draws are worth at least 1,000.
    spread = np.sqrt(table["exceedance"] * (1 - table["exceedance"]) / 1000)
    assert (np.abs(table["exceedance"] - exceedance) < 4 * spread + 1e-3).all()


def test_the_default_matches_spms_gibbs_sampler(recorded):
    for case in recorded["bms"].values():
        log_z, spm = case["log_evidence"], case["spm_BMS_gibbs"]
        assert_matches_gibbs(bm.group_bms(log_z, random_seed=1).table, spm["exp_r"], spm["exp_r_mcse"], spm["xp"])
        if "families" in case:
            group, spm = (
                bm.group_bms(log_z, families=case["families"], random_seed=1),
                case["spm_compare_families_RFX"],
            )
            assert_matches_gibbs(group.families, spm["family_exp_r"], spm["family_exp_r_mcse"], spm["family_xp"])
            with warnings.catch_warnings(action="ignore", category=bm.TrustWarning):
                fixed = bm.fixed_effects(log_z, families=case["families"])
            np.testing.assert_allclose(
                fixed.table["probability"], case["spm_compare_families_FFX"]["model_post"], atol=1e-9
            )


def test_spms_stored_result_on_faces(shared):
    table = bm.group_bms(shared / "data" / "face_dcm_log_evidence.csv", random_seed=1).table.loc[["m10", "m11"]]
    np.testing.assert_allclose(table[["frequency", "exceedance"]], [[0.2028, 0.5695], [0.1454, 0.2298]], atol=0.015)


def test_vb_reproduces_vba_between_groups_and_conditions(recorded):
    for case in recorded["between_groups"].values():
        result = bm.between_groups({k: case[f"log_evidence_group{k}"] for k in (1, 2)}, method="vb", prior=1 / 3)
        assert result.probability_same == pytest.approx(case["p_same"], rel=0.01)
    for name, case in recorded["between_conditions"].items():
        tables = np.moveaxis(case["log_evidence"], 2, 0)
        factorial = name.startswith("factorial")
        conditions = dict(zip([(0, 0), (0, 1), (1, 0), (1, 1)] if factorial else "ab", tables, strict=True))
        for factor in (0, 1) if factorial else (0,):
            options = {"factor": factor} if factorial else {"families": case.get("families")}
            result = bm.between_conditions(conditions, method="vb", prior=0.5, **options)
            gain = result.evidence.log_z - case[f"factor{factor + 1}"]["F"]
            if (name, factor) == ("factorial_20x2x4", 1):
                assert gain > 10  # VBA stops at a poor fixed point
                continue
            assert abs(gain) < 0.01
            expected = [np.atleast_1d(case[key])[factor] for key in ("ep_same", "pep_same")]
            found = result.families.loc["same", ["exceedance", "protected_exceedance"]]
            np.testing.assert_allclose(found, expected, atol=0.003)


def test_with_families_the_models_risk_is_still_that_of_equal_models():
    """With sure subjects, the evidence is a ratio of Beta functions, and that of the null is 3 ** -6."""
    log_z = pd.DataFrame(-50.0 * (1 - np.eye(3)[[0, 1, 2, 2, 2, 2]]), columns=list("abc"))
    group = bm.group_bms(log_z, "exact", families={"pair": ["a", "b"], "single": ["c"]})
    evidence = 0.5 * 0.5 * (1 * 2 * 3 * 4) / (2 * 3 * 4 * 5 * 6 * 7)
    assert group.omnibus_risk == pytest.approx(3**-6 / (3**-6 + evidence))


def test_the_outlier_warning_names_every_other_winner():
    log_z = pd.DataFrame({"a": 0.0, "b": [-9.0, 3, 3], "c": [3.0, -9, 3]})
    with pytest.warns(bm.TrustWarning, match="without subject 0 or 1, b or c wins instead of a"):
        bm.fixed_effects(log_z)
