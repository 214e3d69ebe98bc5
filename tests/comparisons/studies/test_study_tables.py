"""What a study knows of its whole table reaches its models and the analyses built on it."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import bayesmodels as bm

QUIET = {"method": "exact", "cores": 1, "progressbar": False}
NARROW = {
    "a": lambda rows: bm.models.normal_normal(rows.y, 1e-4, prior_sigma=1e-4),
    "b": lambda rows: bm.models.normal_normal(rows.y, 1e-3, prior_sigma=1e-3),
}


def test_an_arm_that_one_subject_never_tried_is_asked_about():
    trials = pd.DataFrame({"subject": [1, 1, 1, 2, 2], "choice": [0, 1, 2, 1, 2], "reward": 0})
    learners = {"unsaid": bm.models.win_stay_lose_shift, "m": partial(bm.models.win_stay_lose_shift, arms=3)}
    with pytest.warns(bm.TrustWarning, match="subject 2 under unsaid .*lack 0"):
        study = bm.study(learners, trials, cores=1, progressbar=False, random_seed=1)
    assert study.log_z.loc[2, "m"] == pytest.approx(np.log(1 / 3 * 1 / 2 * 1 / 2), abs=0.03)


def test_its_own_positive_evidences_are_not_questioned_but_a_slip_in_a_covariate_is(tmp_path):
    (path := tmp_path / "trials.csv").write_text("subject,y,age\n1,0,30\n2,0.0001,4o\n3,0,30\n")
    with pytest.warns(UserWarning, match="'4o' is not a number"):
        study = bm.study(NARROW, path, **QUIET)
    assert (study.log_z > 0).all(axis=None)
    group = bm.group_bms(study.log_z.head(2), "exact")
    assert group.diagnose(study.log_z.loc[3]).idxmax(axis=1).item() == "a"
    with pytest.raises(ValueError, match="'4o' is not a number"):
        bm.between_groups(study, "age")
