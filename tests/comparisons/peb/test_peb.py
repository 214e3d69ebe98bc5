"""With Gaussian first levels, PEB is a linear mixed model, whose evidence is known up to one quadrature."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from matplotlib import pyplot as plt
from scipy import stats
from scipy.linalg import block_diag
from scipy.special import logsumexp, softmax

import bayesmodels as bm
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.results import Evidence, Findings, Gaussian

LABELS = ("w[a]", "w[b]")
PRIOR = Gaussian(mean=np.array([0.5, 0]), covariance=np.diag([1.0, 4.0]), labels=LABELS)


def cohort(seed, count=30):
    """Subjects measured with unequal, correlated noise. Age acts on w[a] alone."""
    rng = np.random.default_rng(seed)
    design = pd.DataFrame({"age": rng.normal(50, 10, count), "site": rng.permutation(["x", "y"] * (count // 2))})
    truth = (
        np.array([1.0, -1.0])
        + np.outer(design["age"] - design["age"].mean(), [0.05, 0])
        + rng.normal(0, [0.3, 0.6], (count, 2))
    )
    noises = rng.uniform(0.02, 0.3, (count, 1, 1)) * np.array([[1, 0.5], [0.5, 1]])
    data = np.array([rng.multivariate_normal(*pair) for pair in zip(truth, noises, strict=True)])
    fits = []
    for y, noise in zip(data, noises, strict=True):
        gain = PRIOR.covariance @ np.linalg.inv(PRIOR.covariance + noise)
        log_z = stats.multivariate_normal(PRIOR.mean, PRIOR.covariance + noise).logpdf(y)
        posterior = Gaussian(mean=PRIOR.mean + gain @ (y - PRIOR.mean), covariance=gain @ noise, labels=LABELS)
        evidence = Evidence(log_z=log_z, mcse=0, method="exact", kind="exact")
        fits.append(Findings(gaussian=posterior, prior=PRIOR, evidence=evidence))
    return fits, design, data, noises, truth


FITS, DESIGN, DATA, NOISES, TRUTH = cohort(0)


def assert_is_the_average(gaussian, log_weights, means, covariances):
    """To a hundredth of an SD, which is what the few points over the spreads allow."""
    weights = softmax(log_weights)
    mean = weights @ means
    covariance = np.tensordot(weights, covariances, 1) + (means - mean).T * weights @ (means - mean)
    sd = np.sqrt(covariance.diagonal())
    np.testing.assert_allclose((gaussian.mean - mean) / sd, 0, atol=0.01)
    np.testing.assert_allclose((gaussian.covariance - covariance) / np.outer(sd, sd), 0, atol=0.02)


def test_effects_evidence_and_pymc_model_equal_the_mixed_model():
    result = bm.peb(FITS, DESIGN[["age"]], variances="single")
    age = DESIGN["age"] - DESIGN["age"].mean()
    x = np.kron(np.column_stack([np.ones(30), age]), np.eye(2))
    prior, errors = np.kron(np.diag([1, 1 / np.mean(age**2)]), PRIOR.covariance), (DATA - PRIOR.mean).ravel()
    within = np.einsum("ij,iab->iajb", np.eye(30), NOISES).reshape(60, 60)

    def marginal(g):
        return x @ prior @ x.T + within + np.kron(np.eye(30), PRIOR.covariance / 16 / (np.exp(-8) + np.exp(g)))

    grid = np.arange(-4, 4, 0.05)
    joint = [stats.multivariate_normal(cov=marginal(g)).logpdf(errors) + stats.norm.logpdf(g, 0, 3) for g in grid]
    assert result.evidence.log_z == pytest.approx(logsumexp(joint) + np.log(0.05), abs=0.02)
    best = np.log(1 / 16 / result.between_sd.iloc[0] ** 2 - np.exp(-8))
    assert best == pytest.approx(grid[np.argmax(joint)], abs=0.05)
    gains = np.array([prior @ x.T @ np.linalg.inv(marginal(g)) for g in grid])
    means, covariances = gains @ errors + [0.5, 0, 0, 0], prior - gains @ x @ prior
    assert_is_the_average(result.gaussian, joint, means, covariances)

    gain = prior @ x.T @ np.linalg.inv(marginal(best))
    log_joint = Density(result.model).log_joint(np.append(gain @ errors + [0.5, 0, 0, 0], best)[None])[0]
    log_joint -= stats.multivariate_normal(cov=prior - gain @ x @ prior).logpdf(np.zeros(4))
    expected = stats.multivariate_normal(cov=marginal(best)).logpdf(errors) + stats.norm.logpdf(best, 0, 3)
    assert log_joint + result.model_offset == pytest.approx(expected, abs=1e-6)


def test_updated_subjects_have_their_posterior_in_the_whole_hierarchy():
    """Only w[a] has a group model. With six subjects, its mean and spread are far from known."""
    data, within = (DATA[:6] - PRIOR.mean).ravel(), block_diag(*NOISES[:6])
    grid, joint, means, covariances = np.arange(-10, 12, 0.1), [], [], []
    for g in grid:
        own = np.diag([1 / 16 / (np.exp(-8) + np.exp(g)), 4])
        prior = np.kron(np.ones((6, 6)), np.diag([1, 0])) + np.kron(np.eye(6), own)
        gain = prior[:2] @ np.linalg.inv(prior + within)
        joint.append(stats.multivariate_normal(cov=prior + within).logpdf(data) + stats.norm.logpdf(g, 0, 3))
        means.append(PRIOR.mean + gain @ data)
        covariances.append(prior[:2, :2] - gain @ prior[:, :2])
    assert_is_the_average(bm.peb(FITS[:6], None, "w[a]").subjects[0], joint, np.array(means), np.array(covariances))


def test_spms_subjects_have_the_posterior_under_the_estimated_prior():
    result = bm.peb(FITS, DESIGN[["age"]], "w[a]", like="spm")
    effects = result.effects["mean"].to_numpy()
    expected = effects[0] + effects[1] * (DESIGN["age"][3] - DESIGN["age"].mean())
    own, between = FITS[3].gaussian, result.between_sd.iloc[0] ** 2
    precision = 1 / own.covariance[0, 0] - 1 + 1 / between
    mean = (own.mean[0] / own.covariance[0, 0] - 0.5 + expected / between) / precision
    assert result.subject_means.loc[3, "w[a]"] == pytest.approx(mean, abs=1e-9)
    assert result.subjects[3].covariance[0, 0] == pytest.approx(1 / precision, abs=1e-9)


def test_an_effect_that_rests_on_the_prior_of_a_parameter_left_out_is_doubted():
    """The data tell little but w[a] + w[b]. If w[b] is far from its prior in everyone, w[a] makes up for it."""
    noise = np.array([[4, -3.9], [-3.9, 4]])
    gain = PRIOR.covariance @ np.linalg.inv(PRIOR.covariance + noise)
    data = np.random.default_rng(0).multivariate_normal([0.5, 4], noise, 30)
    posteriors = [replace(PRIOR, mean=PRIOR.mean + gain @ (y - PRIOR.mean), covariance=gain @ noise) for y in data]
    fits = [Findings(gaussian=posterior, prior=PRIOR) for posterior in posteriors]
    with pytest.warns(bm.TrustWarning, match=r"effect on w\[a\] moves by .* if w\[b\] "):
        bm.peb(fits, None, "w[a]")
    effects = bm.peb(fits).effects
    assert (np.abs(effects["mean"] - [0.5, 4]) < 4 * effects["sd"]).all()


def test_error_bars_match_the_errors():
    tables = [bm.peb(fits, design[["age"]]).effects for fits, design, *_ in map(cohort, range(60))]
    scores = np.array([(table["mean"] - [1, -1, 0.05, 0]) / table["sd"] for table in tables]).ravel()
    assert abs(scores.mean()) < 4 / np.sqrt(scores.size)
    assert abs(scores.std() - 1) < 4 / np.sqrt(2 * scores.size)


@pytest.mark.parametrize("like", [None, "spm"])
def test_nothing_depends_on_a_covariates_units(like):
    years, other = (bm.peb(FITS, d, like=like) for d in (DESIGN, DESIGN.assign(age=DESIGN["age"] * 3e7 - 1e9)))
    assert other.evidence.log_z == pytest.approx(years.evidence.log_z, abs=1e-6)
    np.testing.assert_allclose(other.effects.loc["age", "mean"] * 3e7, years.effects.loc["age", "mean"], rtol=1e-5)
    np.testing.assert_allclose(*(r.search().parameters["probability"] for r in (years, other)), atol=1e-6)
    assert other.leave_one_out("age").correlation == pytest.approx(years.leave_one_out("age").correlation, abs=1e-5)


def test_search_templates_and_families_find_the_true_effect(tmp_path):
    result = bm.load(bm.save(bm.peb(FITS, DESIGN), tmp_path / "peb.nc"))
    assert result.search().parameters["kept"].tolist() == [True, True, True, False, False, False]
    single = bm.reduce(result, "age on w[b]").table.loc["full", "probability"]
    assert result.effects.loc[("age", "w[b]"), "probability"] == pytest.approx(single)
    compared = result.compare({"both": [], "a": "w[b]", "b": "w[a]", "none": "w"})
    assert compared.best == ("both", "a")
    assert compared.marginal("age")["both"] == pytest.approx(single, abs=0.01)
    assert compared.families({"has a": ["both", "a"], "lacks a": ["b", "none"]})["has a", "has a"] > 0.99
    assert result.compare({"a": "w[b]", "b": "w[a]"}, "age").best == "a"
    assert [ax.get_title() for ax in result.plot().axes] == ["mean", "age", "site=y"]
    plt.close("all")


def test_leave_one_out_is_calibrated_and_finds_nothing_where_there_is_nothing():
    fits, design, *_ = cohort(1, count=120)
    result = bm.peb(fits, design)
    age = result.leave_one_out("age", prior_width=1)
    scores = (age.table["predicted"] - age.table["actual"]) / age.table["sd"]
    assert abs(scores.std() - 1) < 4 / np.sqrt(240)
    assert abs(age.coverage - 0.95) < 4 * np.sqrt(0.95 * 0.05 / 120)
    assert age.correlation > 0.6
    site = result.leave_one_out("site=y")
    assert site.p_value > 0.01
    assert site.table["predicted"].between(0.1, 0.9).all()
    np.testing.assert_allclose(age.plot().axes[0].collections[1].get_offsets(), age.table[["actual", "predicted"]])
    plt.close("all")


def test_subjects_are_matched_by_name():
    names = [f"s{k}" for k in range(30)]
    shuffled = DESIGN.assign(Subject=names, Constant=1).sample(frac=1, random_state=0)
    by_name = bm.peb(dict(zip(names, FITS, strict=True)), shuffled)
    pd.testing.assert_frame_equal(by_name.effects, bm.peb(FITS, DESIGN).effects)
    with pytest.raises(ValueError, match="no row for subject"):
        bm.peb(dict(zip(names, FITS, strict=True)), shuffled.iloc[1:])


def test_a_parameter_whose_prior_is_not_held_is_refused_unless_left_out():
    half = Gaussian(mean=PRIOR.mean[:1], covariance=PRIOR.covariance[:1, :1], labels=LABELS[:1])
    fits = [Findings(gaussian=fit.gaussian, prior=half) for fit in FITS]
    with pytest.raises(bm.ModelError, match=r"cannot cover 'w\[b\]'"):
        bm.peb(fits)
    pd.testing.assert_frame_equal(bm.peb(fits, None, "w[a]").effects, bm.peb(FITS, None, "w[a]").effects)


def test_a_study_by_its_default_method():
    rng = np.random.default_rng(0)
    dose = np.repeat(np.linspace(-1, 1, 12), 40)
    trials = pd.DataFrame({"subject": np.repeat(range(12), 40), "dose": dose, "y": rng.poisson(np.exp(1 + 0.6 * dose))})

    def counts(rows):
        with pm.Model() as model:
            pm.Poisson("y", pm.LogNormal("rate", 0, 2), observed=rows["y"])
        return model

    study = bm.study({"counts": counts}, trials, by="subject", cores=1, random_seed=0)
    effects = bm.peb(study, ["dose"], "rate").effects
    assert (np.abs(effects["mean"] - [1, 0.6]) < 4 * effects["sd"]).all()
    assert effects["sd"].max() < 0.1


@pytest.mark.parametrize(
    ("design", "message"),
    [
        (DESIGN.iloc[1:], "29 rows, but there are 30"),
        (DESIGN.assign(age=DESIGN["age"].mask(DESIGN.index == 4)), "Subject 4 has no value for 'age'"),
        (DESIGN.assign(months=DESIGN["age"] * 12 + 1), "'months' follows from"),
        (DESIGN.assign(year=2020), "'year' is the same"),
        (DESIGN.assign(note=[f"n{k}" for k in range(30)]), "'note' is text"),
    ],
)
def test_bad_designs_are_named(design, message):
    with pytest.raises(ValueError, match=message):
        bm.peb(FITS, design)
