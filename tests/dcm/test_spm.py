"""Against what SPM computed on the 60 subjects of its tutorial."""

import json
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest

import bayesmodels as bm
from bayesmodels.samplers.results import Evidence, Findings, Gaussian


def gaussian(mean, covariance, labels):
    return Gaussian(mean=np.array(mean), covariance=np.array(covariance), labels=tuple(labels))


@pytest.fixture(scope="module")
def group(shared):
    return json.loads((shared / "spm/group.json").read_text())


@pytest.fixture(scope="module")
def first_level(group):
    level = group["first_level"]
    prior = gaussian(level["pE"], np.diag(level["pC_diag"]), level["names"])
    return [
        Findings(
            gaussian=gaussian(mean, covariance, level["names"]),
            prior=prior,
            evidence=Evidence(log_z=log_z, mcse=0, method="SPM", kind="approximation"),
        )
        for mean, covariance, log_z in zip(level["Ep"], level["Cp"], level["F"], strict=True)
    ]


@pytest.fixture(scope="module")
def templates(group):
    return pd.DataFrame(
        group["peb_bmc_templates"]["B_tutorial"]["K"], range(1, 29), group["peb"]["B_tutorial"]["Pnames"]
    )


def test_predictions(shared):
    forward = json.loads((shared / "spm/forward.json").read_text())
    for case in forward["cases"].values():
        given, n = forward["inputs"][case["inputs"]], case["n_regions"]
        spec = bm.dcm.specify(
            [f"R{k}" for k in range(n)],
            np.array(given["u"]),
            dt=given["dt"],
            scans=given["n_scans"],
            repetition_time=given["dt"] * len(given["u"]) / given["n_scans"],
            echo_time=0.04,
            drives=np.ones(np.shape(case["P"]["C"])),
            delays=case["delays"],
            two_state=case["states_per_region"] == 6,
        )
        assert np.abs(bm.dcm.simulate(spec, case["P"]).to_numpy() - case["y_ode"]).max() < 1e-3
        if case["spm_integrator"] == "spm_int":
            assert np.abs(bm.dcm.simulate(spec, case["P"], "spm").to_numpy() - case["y_spm"]).max() < 2e-3


def test_all_sixty_fits(shared, first_level):
    higher = []
    for number, ((spec,), spm) in enumerate(
        zip(bm.dcm.read(shared / "spm/GCM_unestimated.mat"), first_level, strict=True), 1
    ):
        fit = bm.fit(bm.dcm.model(spec, like="spm"), "variational_laplace", draws=10)
        assert tuple(spec.parameters["spm"][:24]) == spm.prior.labels[:24]
        assert (
            np.abs((fit.gaussian.mean[:30] - spm.gaussian.mean) / np.diag(spm.gaussian.covariance) ** 0.5).max() < 0.1
        )
        assert fit.evidence.log_z > spm.evidence.log_z - 0.5
        higher += [number] * (fit.evidence.log_z > spm.evidence.log_z + 0.5)
    assert higher == [19, 30]


def test_three_kinds_of_file_give_one_model(shared):
    estimated = bm.dcm.read(shared / "spm/DCM_sub-37.mat")
    raw = bm.dcm.read_session(
        shared / "spm/raw_sub-37/SPM.mat",
        [shared / f"spm/raw_sub-37/VOI_{region}_1.mat" for region in estimated.regions],
        echo_time=0.05,
        delays=3.6,
        centre=True,
        connections=["lvF <-> ldF", "rvF <-> rdF", "lvF <-> rvF", "ldF <-> rdF"],
        drives=[f"Task -> {region}" for region in estimated.regions],
        modulations={name: [f"{r} -> {r}" for r in estimated.regions] for name in ("Pictures", "Words")},
    )
    specs = estimated, raw, bm.dcm.read(shared / "spm/GCM_unestimated.mat")[36][0]
    for like in (None, "spm"):
        assert np.ptp([bm.fit(bm.dcm.model(s, like), "variational_laplace").evidence.log_z for s in specs]) < 0.01


def test_reduction(shared, group, first_level, templates):
    exact = group["bmr"]["sub37_templates"]["F_exact"]
    np.testing.assert_allclose(
        bm.reduce(first_level[36], templates=templates).table["log_bayes_factor"], exact, atol=1e-6
    )
    stored = bm.dcm.read_estimates(shared / "spm/DCM_sub-37.mat")
    named = templates.set_axis(stored.prior.labels[12:20], axis=1)
    np.testing.assert_allclose(bm.reduce(stored, templates=named).table["log_bayes_factor"], exact, atol=1e-4)
    toy = group["bmr"]["toy"]
    fit = Findings(prior=gaussian(toy["pE"], toy["pC"], "abcd"), gaussian=gaussian(toy["qE"], toy["qC"], "abcd"))
    for case in (toy[f"case{k}"] for k in range(1, 5)):
        priors = dict(zip("abcd", zip(case["rE"], np.sqrt(case["rVar"]), strict=True), strict=True))
        assert bm.reduce(fit, priors=priors).table["log_bayes_factor"].iloc[1] == pytest.approx(
            case["F_exact"], abs=1e-6
        )


@pytest.mark.parametrize("name", ["B_tutorial", "B_default"])
def test_reduction_of_spms_own_peb(group, templates, name):
    spm, labels = group["peb"][name], [f"e{k}" for k in range(40)]
    fit = Findings(
        prior=gaussian(spm["prior_mean"], np.diag(spm["prior_var"]), labels),
        gaussian=gaussian(np.transpose(spm["Ep"]).ravel(), spm["Cp"], labels),
    )
    pairs = pd.DataFrame([[*a, *b] for a in templates.to_numpy() for b in templates.to_numpy()], columns=labels[:16])
    exact = np.ravel(group["peb_bmc_templates"][name]["F_exact"])
    np.testing.assert_allclose(bm.reduce(fit, templates=pairs).table["log_bayes_factor"], exact, atol=1e-6)


@pytest.mark.parametrize("name", ["A_tutorial", "A_default", "B_tutorial", "B_default"])
def test_peb_like_spm_reaches_the_stationary_point_of_spms_objective(shared, group, first_level, name):
    design, variances = pd.read_csv(shared / "spm/design.csv"), "each" if "tutorial" in name else "single"
    result, spm = (
        bm.peb(first_level, design, f"{name[0]}*", variances=variances, like="spm"),
        group["peb"][name],
    )
    np.testing.assert_allclose(
        result.gaussian.mean, np.transpose(spm["stationary_point_not_spm"]["Ep"]).ravel(), atol=1e-5
    )
    assert result.evidence.log_z == pytest.approx(spm["stationary_point_not_spm"]["F"], abs=0.5)


@pytest.mark.parametrize("like", [None, "spm"])
def test_peb_finds_what_spm_finds(shared, group, first_level, templates, like):
    # SPM's estimates are peaks without their models, which only SPM's own second level takes on trust.
    with nullcontext() if like else pytest.warns(bm.TrustWarning, match="without their models"):
        result = bm.peb(first_level, pd.read_csv(shared / "spm/design.csv"), "B*", like=like)
        laterality, compared = result.search().parameters.loc["LI"], result.compare(templates)
        prediction, best = result.leave_one_out("LI", "B(4,4,3)"), compared.marginal("LI").idxmax()
    assert (
        list(laterality.index[laterality["kept"]])
        == list(laterality.index[laterality["probability"] > 0.95])
        == ["B(4,4,3)"]
    )
    assert best == compared.best[1] == 15
    assert prediction.correlation == pytest.approx(0.4, abs=0.03)
    if like:
        spm, task = (
            group["peb_bmc_templates"]["B_tutorial"],
            json.loads((shared / "spm/templates.json").read_text()),
        )
        families = pd.Series(task["families"]["task"], templates.index)
        ours = compared.families(families.groupby(families).groups).unstack()
        np.testing.assert_allclose(ours, spm["task_family"], atol=0.01)
        np.testing.assert_allclose(compared.parameters.loc["LI", "probability"], spm["Px"], atol=0.02)
