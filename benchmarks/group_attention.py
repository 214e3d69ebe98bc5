"""Do inattentive participants use different models? The data are those of Zorowitz et al. (2023).

python -m benchmarks.group_attention
"""

import runpy

import bayesmodels as bm
from benchmarks.common import SHARED

models = runpy.run_path(str(SHARED / "study" / "reversal.py"))["MODELS"]
study = bm.study(models, SHARED / "data" / "reversal_learning.csv", random_seed=1)
print(bm.between_groups(study, "inattentive", random_seed=1), end="\n\n")
print(bm.model_regression(study, "inattentive", random_seed=1))
