"""One small example of each result."""

import datetime
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pymc as pm

import bayesmodels as bm


def line(rows, slope_sd=1.0):
    with pm.Model(coords={"term": ["shift", "slope"]}) as model:
        effect = pm.Normal("effect", 0, [1, slope_sd], dims="term")
        pm.Normal("y", effect[0] + effect[1] * rows["x"].to_numpy(), 1, observed=rows["y"])
    return model


@cache
def make_results():
    trials = pd.DataFrame({"subject": np.repeat(["007", "b", "c", "d"], 3), "x": [-1.0, 0, 1] * 4})
    trials = trials.assign(y=np.sin(np.arange(12)), patient=np.repeat([0, 1], 6), visit=datetime.date(2024, 1, 2))
    trials["band"] = pd.cut(20 + 20 * trials["patient"], [0, 30, 99])
    models = {"wide": line, "narrow": lambda rows: line(rows, 0.1)}
    study = bm.study(models, trials, cores=1, random_seed=1)
    with pm.Model() as hierarchy:
        pm.Normal("y", pm.Normal("effects", 0, pm.HalfFlat("spread"), shape=5), 1, observed=[4.5, 1, 7, -1.5, 3.5])
    events = pd.DataFrame({"onset": [0], "duration": 4, "trial_type": "cue"})
    scans = np.random.default_rng(1).normal(size=(3, 4, 20))
    with warnings.catch_warnings(action="ignore", category=bm.TrustWarning):
        return {
            "evidence": bm.evidence(line(trials), random_seed=1),
            "fit": bm.fit(line(trials), "laplace", draws=20, random_seed=1),
            "models": bm.compare_models({name: build(trials) for name, build in models.items()}, random_seed=1),
            "reduction": bm.reduce(bm.fit(line(trials), "laplace", draws=20, random_seed=1), "effect[slope]"),
            "peb": (peb := bm.peb(study, ["patient"], model="wide")),
            "findings": peb.findings,
            "leave_one_out": peb.leave_one_out("patient"),
            "posteriors": bm.compare_posteriors(line(trials), ["grid", "laplace"], random_seed=1),
            "sensitivity": bm.prior_sensitivity(
                {"any": lambda width: line(trials, width), "wide": line(trials)}, [0.5, 2], random_seed=1
            ),
            "empirical_bayes": bm.empirical_bayes(hierarchy, "spread", random_seed=1),
            "study": study,
            "population": (people := bm.population(study, covariates="patient", draws=256, cores=1, random_seed=1)),
            "diagnosis": people.diagnose(trials[:3].assign(subject="new"), random_seed=1),
            "subject_fit": study.fits["wide"]["b"],
            "specification": bm.dcm.specify(
                ["V1"], events, repetition_time=2, echo_time=0.03, drives=["cue -> V1"], scans=12
            ),
            "group": bm.group_bms(study, "exact", families={"w": ["wide"], "n": ["narrow"]}),
            "fixed": bm.fixed_effects(study),
            "groups": bm.between_groups(study, "patient"),
            "regression": bm.model_regression(study, "patient", random_seed=1),
            "average": bm.average_models(study, random_seed=1),
            "pooled": bm.average_parameters(study, "wide"),
            "map": bm.models.probability_map(scans, np.arange(20)[:, None] % 2, [1]),
            "segmentation": bm.models.segment(scans[0] + 9 * (np.arange(20) % 2), 2, random_seed=1),
            "classifier": bm.models.train_classifier(trials[["x", "y"]], trials["patient"], kernel="rbf"),
            "recovery": bm.recover(models, trials, simulations=2, cores=1, random_seed=1),
        }
