"""Specifying a DCM, and using it as any other PyMC model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib import pyplot as plt
from scipy import stats
from scipy.special import logsumexp

import bayesmodels as bm
from bayesmodels.samplers.density import Density
from benchmarks.dcm_attention import RIVALS, rival, simulated

EVENTS = pd.DataFrame({"onset": np.arange(0, 200, 25.0), "duration": 12.0, "trial_type": ["go", "stop"] * 4})
WIRING = {
    "repetition_time": 2.0,
    "echo_time": 0.03,
    "scans": 100,
    "inputs": {"task": ["go", "stop"]},
    "drives": ["task -> $V1"],
    "connections": ["$V1 -> V2"],
    "modulations": {"stop": ["$V1 -> V2"]},
}
TRUTH = {"C[task -> $V1]": 0.9, "A[$V1 -> V2]": 0.2, "B[stop: $V1 -> V2]": 0.5}


def specify(events=EVENTS, **changes):
    return bm.dcm.specify(["$V1", "V2"], events, **WIRING | changes)


def subject(seed, **changes):
    spec = specify(**changes)
    return spec.with_bold(bm.dcm.simulate(spec, TRUTH, noise=[0.2, 0.4], random_seed=seed))


@pytest.fixture(scope="module")
def fit():
    return bm.fit(bm.dcm.model(subject(0)), "variational_laplace", random_seed=0)


def test_arrows_and_events_become_masks_and_inputs():
    spec = specify(connections=["$V1 <-> V2"], modulations={"stop": ["$V1 -> V2"], "V2": ["$V1 -> $V1"]})
    assert spec.parameters["spm"].iloc[:7].to_dict() == {
        "A[$V1 -> $V1]": "A(1,1)",
        "A[$V1 -> V2]": "A(2,1)",
        "A[V2 -> $V1]": "A(1,2)",
        "A[V2 -> V2]": "A(2,2)",
        "B[stop: $V1 -> V2]": "B(2,1,2)",
        "C[task -> $V1]": "C(1,1)",
        "D[V2: $V1 -> $V1]": "D(1,1,2)",
    }
    assert (spec.inputs.sum() * spec.dt).to_dict() == {"task": 96, "stop": 48}
    assert spec.inputs["stop"].idxmax() * spec.dt == 25


def test_brief_events_keep_their_area_and_height():
    events = EVENTS.assign(duration=[0, 0.01] * 4, modulation=3)
    assert (specify(events).inputs.sum() * 0.125).tolist() == pytest.approx([12.12, 0.12])


def test_events_file_as_saved_by_a_spreadsheet(tmp_path):
    table = EVENTS.rename(columns=str.title).to_csv(sep=";", index=False, decimal=",")
    (tmp_path / "events.csv").write_text(f"Run 1\n\n{table}\n\n")
    pd.testing.assert_frame_equal(specify(tmp_path / "events.csv").inputs, specify().inputs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"echo_time": 30}, "in seconds"),
        ({"repetition_time": 2000}, "in seconds"),
        ({"connections": ["V1 -> V2"]}, "'V1' should be one of"),
        ({"connections": ["$V1 to V2"]}, "source -> target"),
        ({"drives": ["tusk -> V2"]}, "'tusk' is neither"),
        ({"drives": []}, "No input drives"),
        ({"delays": [1.0, 900.0]}, "delays"),
        ({"confounds": np.ones((99, 1))}, "100 rows"),
        ({"events": EVENTS.assign(onset=EVENTS.onset * 1000)}, "the scans end at 200 s"),
        ({"events": EVENTS.assign(duration="n/a")}, "row 1 has the duration"),
        ({"events": EVENTS.drop(columns="onset")}, "no column 'onset'"),
        ({"two_state": True, "connections": []}, "must be in connections"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        specify(**changes)


def test_data_that_are_not_bold_are_refused():
    spec = subject(0)
    with pytest.raises(bm.ModelError, match="percent signal change"):
        bm.dcm.model(spec.with_bold(spec.bold * 200))
    with pytest.raises(bm.ModelError, match="constant"):
        bm.dcm.model(specify())
    with pytest.raises(ValueError, match="row 4"):
        spec.with_bold(spec.bold.drop(3).reindex(range(100)))
    with pytest.raises(bm.ModelError, match="leading modes"):
        bm.dcm.model(replace(spec, spm_max_regions=1), like="spm")


def test_likelihood_is_that_of_the_scans_with_the_confounds_integrated_out():
    drift = np.cos(np.outer(np.linspace(0, np.pi, 100), [1, 2, 2])) / 1000  # one of them twice
    spec = subject(1, confounds=drift)
    density = Density(bm.dcm.model(spec))
    values = spec.parameters["prior_mean"].to_dict() | TRUTH
    errors = spec.bold - spec.bold.mean() - bm.dcm.simulate(spec, values)
    axes, lengths, _ = np.linalg.svd(spec.confounds)
    expected = sum(
        stats.norm(0, np.sqrt(np.exp(-h) + 1e8 * np.pad(lengths, (0, 96)) ** 2)).logpdf(errors[r] @ axes).sum()
        for r, h in zip(spec.regions, (3.0, 2.0), strict=True)
    )
    point = np.array([[*values.values(), 3.0, 2.0]])
    assert density.terms(point)[1][0] == pytest.approx(expected, abs=1e-6)
    steps = 1e-6 * np.eye(density.size)
    differences = (density.log_joint(point + steps) - density.log_joint(point - steps)) / 2e-6
    np.testing.assert_allclose(density.gradient(point)[2][0], differences, atol=1e-4, rtol=1e-5)


def test_fit_recovers_the_connections_and_the_noise(fit):
    mean, sd = (pd.Series(x, fit.gaussian.labels) for x in (fit.gaussian.mean, np.diag(fit.gaussian.covariance) ** 0.5))
    truth = pd.Series(TRUTH | {"log_precision[$V1]": -2 * np.log(0.2), "log_precision[V2]": -2 * np.log(0.4)})
    assert ((mean - truth) / sd).abs().max() < 3.5
    assert sd[truth.index].max() < 0.2
    predicted, observed = bm.dcm.predict(fit)
    assert (observed - predicted).std().tolist() == pytest.approx([0.2, 0.4], rel=0.25)


@pytest.mark.filterwarnings("ignore:The (chains disagree|draws of)")  # its thresholds are for longer runs
@pytest.mark.slow
def test_free_energy_is_near_the_evidence_and_nuts_agrees():
    spec = specify()
    bold = bm.dcm.simulate(spec, TRUTH, "spm", noise=0.05, random_seed=0)
    model = bm.dcm.model(spec.with_bold(bold), like="spm")  # whose gradient is the cheaper
    fit = bm.fit(model, "variational_laplace", converge=True, random_seed=0)
    mean, sd = fit.idata.posterior.mean(("chain", "draw")), fit.idata.posterior.std(("chain", "draw"))
    for rv in model.free_RVs:
        model.set_initval(rv, mean[rv.name].values)
    settings = {"draws": 500, "tune": 300, "chains": 2, "target_accept": 0.92, "adaptation": "low_rank"}
    sampled = bm.fit(model, "nuts", cores=1, random_seed=1, **settings)
    assert sampled.diagnostics["r_hat"] < 1.05
    for name in "ABC":
        assert np.abs((sampled.idata.posterior[name].mean(("chain", "draw")) - mean[name]) / sd[name]).max() < 0.5
    proposal = stats.multivariate_t(fit.gaussian.mean, fit.gaussian.covariance, df=5, seed=0)
    points = proposal.rvs(20_000)
    log_z = logsumexp(Density(model).log_joint(points) - proposal.logpdf(points)) - np.log(len(points))
    assert fit.evidence.log_z == pytest.approx(log_z, abs=0.5)


def test_a_model_that_was_added_to_does_not_take_spms_route():
    model = bm.dcm.model(subject(0), like="spm")
    with model:
        pm.Normal("known", model["B"][0], 0.001, observed=0.1)
    assert bm.fit(model, "variational_laplace").idata.posterior["B"].mean() == pytest.approx(0.1, abs=0.01)


def test_study_group_selection_and_peb_take_dcms():
    data = {f"s{k}": subject(k).bold for k in range(6)}
    models = {
        "modulated": lambda bold: bm.dcm.model(specify().with_bold(bold)),
        "fixed": lambda bold: bm.dcm.model(specify(modulations={}).with_bold(bold)),
    }
    study = bm.study(models, data, method="variational_laplace", cores=1, random_seed=0)
    assert bm.group_bms(study, method="vb").table["frequency"].idxmax() == "modulated"
    group = bm.peb(study, parameters="B", model="modulated")
    assert {*group.pooled, *group.between_sd.index} == set(study.fits["modulated"]["s0"].gaussian.labels)
    effect = group.effects.loc["mean", "B[stop: $V1 -> V2]"]
    assert abs(effect["mean"] - 0.5) < 4 * effect["sd"] < 0.3


def test_spms_fits_are_not_replaced_by_the_default_peb():
    models = [bm.dcm.model(subject(k), like="spm") for k in range(3)]
    fits = [bm.fit(model, "variational_laplace", draws=2, random_seed=0) for model in models]
    with pytest.warns(bm.TrustWarning, match="from where SPM's steps end"):
        group = bm.peb(fits, None, "B")
    for fit, (_, posterior) in zip(fits, group.first_level, strict=True):
        np.testing.assert_array_equal(posterior.mean, fit.gaussian.marginal(posterior.labels).mean)


@pytest.mark.parametrize("truth", RIVALS)
def test_the_generating_model_of_attention_wins(truth):
    bold = simulated(truth, seed=0)
    free_energy = {
        name: bm.fit(bm.dcm.model(rival(name).with_bold(bold)), "variational_laplace", draws=10).evidence.log_z
        for name in RIVALS
    }
    assert max(free_energy, key=free_energy.get) == truth


def test_plots_show_the_estimates_and_names_as_text(fit, tmp_path):
    loaded = bm.load(bm.save(fit, tmp_path / "fit.nc"))
    network, bold = bm.dcm.plot_network(loaded), bm.dcm.plot_bold(loaded, bm.dcm.model(subject(0)))
    texts = [text.get_text() for text in network.axes[1].texts]
    assert texts == [r"\$V1", "V2", f"{fit.gaussian.mean[3]:.2g}"]
    np.testing.assert_allclose(bold.axes[1].lines[1].get_ydata(), bm.dcm.predict(fit)[0]["V2"])
    plt.close("all")


def test_fractions_in_place_of_percent_are_refused():
    spec = subject(0)
    with pytest.raises(bm.ModelError, match="not as fractions"):
        bm.dcm.model(spec.with_bold(spec.bold / 100))


def test_an_arrow_needs_no_spaces_in_a_reduction(fit):
    assert bm.reduce(fit, "B[stop:$V1->V2]").table.equals(bm.reduce(fit, "B[stop: $V1 -> V2]").table)


def test_the_wrong_kind_of_argument_is_named(fit):
    with pytest.raises(ValueError, match="Give the fit of a DCM"):
        bm.dcm.predict(specify())
    with pytest.raises(TypeError, match="single fit"):
        bm.peb(fit)
