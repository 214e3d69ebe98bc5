# %% [markdown]
# # 9. DCM, model reduction and PEB
#
# **Attention makes V5 respond more. Which connection does it change, and does that differ between people?**
#
# A dynamic causal model explains fMRI by a network of neural populations, each seen through its blood supply. Matrix A
# holds the connections, C the driving inputs, and B the changes that an input makes to A. Specify a model in which
# attention may act on either connection, and simulate data in which it acts on the forward one.

# %%
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import bayesmodels as bm

warnings.simplefilter("ignore", bm.TrustWarning)  # each result prints its own warnings
events = pd.DataFrame({"onset": range(10, 490, 40), "duration": 20, "trial_type": ["passive", "attention"] * 6})
design = bm.dcm.specify(
    ["V1", "V5"],
    events,
    scans=250,
    repetition_time=2.0,
    echo_time=0.03,
    inputs={"photic": ["passive", "attention"]},
    drives=["photic -> V1"],
    connections=["V1 <-> V5"],
    modulations={"attention": ["V1 -> V5", "V5 -> V1"]},
)
forward, backward = "B[attention: V1 -> V5]", "B[attention: V5 -> V1]"


def scan_and_fit(effect, seed):
    truth = {"C[photic -> V1]": 1.0, "A[V1 -> V5]": 0.2, forward: effect}
    spec = design.with_bold(bm.dcm.simulate(design, truth, noise=0.3, random_seed=seed))
    return bm.fit(bm.dcm.model(spec), "variational_laplace", random_seed=1)


fit = scan_and_fit(0.3, seed=1)
bm.dcm.plot_bold(fit)
bm.dcm.plot_network(fit)
plt.show()

# %% [markdown]
# ## Is the free energy right?
#
# Variational Laplace takes the posterior to be Gaussian. A DCM is a PyMC model like any other, so we can check.

# %%
print(fit.evidence)
print(bm.evidence(fit.model, tolerance=0.05, budget=10, random_seed=1))

# %% [markdown]
# They agree to within about a tenth of a nat.
#
# ## Model reduction
#
# A model without a connection is the full model with that parameter's prior shrunk to zero. Under a Gaussian posterior,
# its evidence follows from the full fit, with no refitting. Each template lists what is switched off.

# %%
templates = {"both": [], "forward": [backward], "backward": [forward], "neither": [forward, backward]}
print(bm.reduce(fit, templates=templates))

# %% [markdown]
# The model that generated the data wins.
#
# ## Parametric empirical Bayes
#
# Now scan 16 people, in whom the forward effect grows with age. PEB is a regression on their parameters that uses each
# person's whole posterior, so a noisy estimate counts for less.

# %%
rng = np.random.default_rng(1)
people = pd.DataFrame({"age": rng.uniform(20, 70, 16)})
effects = 0.3 + 0.006 * (people["age"] - 45) + rng.normal(0, 0.03, 16)
group = bm.peb([scan_and_fit(effect, seed) for seed, effect in enumerate(effects)], people, "B")
print(group.effects.round(3))
group.plot()
plt.show()

# %% [markdown]
# It finds the forward effect, a slope near the true 0.006 a year, and no effect on the backward connection. Is the
# slope large enough to tell a new person's age? Leave each one out in turn.

# %%
prediction = group.leave_one_out("age", forward)
print(f"correlation {prediction.correlation:.2f}")
prediction.plot()
plt.show()

# %% [markdown]
# ## Exercises
#
# 1. Raise the noise to 1. Which templates can still be told apart?
# 2. Fit the "forward" model afresh, and set its free energy beside the one that reduction gave.
# 3. Give age in months. Which columns of `group.effects` change?
