"""Do inattentive participants use different models? The data are those of Zorowitz et al. (2023).

python benchmarks/group_attention.py path/to/reversal.py path/to/reversal_learning.csv
"""

import runpy
import sys

import bayesmodels as bm

study = bm.study(runpy.run_path(sys.argv[1])["MODELS"], sys.argv[2], random_seed=1)
print(bm.between_groups(study, "inattentive", random_seed=1), end="\n\n")
print(bm.model_regression(study, "inattentive", random_seed=1))
