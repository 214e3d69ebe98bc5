# %% [markdown]
# # 3. Sampling
#
# **When the posterior has no formula, can we still draw from it, and how do we know that the draws are right?**
#
# Take a regression whose intercept and slope are strongly correlated. It happens to have a closed form, so every
# sampler can be marked.

# %%
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import bayesmodels as bm

warnings.simplefilter("ignore", bm.TrustWarning)  # each result prints its own warnings
x = np.linspace(2, 4, 15)
y = 1 + 0.5 * x + np.random.default_rng(1).normal(0, 0.5, 15)
with pm.Model() as model:
    pm.Normal("y", pm.Normal("intercept", 0, 2) + pm.Normal("slope", 0, 2) * x, 0.5, observed=y)

comparison = bm.compare_posteriors(model, ["exact", "rejection", "metropolis", "gibbs", "nuts"], random_seed=1)
print(comparison)
print(f"Rejection kept {comparison.fits['rejection'].diagnostics['acceptance']:.1%} of its proposals.")

# %% [markdown]
# `mean_error` is the worst error of a mean, in posterior SDs. `sd_low` and `sd_high` are the least and greatest ratio
# of an SD to the true one. Every sampler is right, up to its own noise.
#
# - **Rejection** draws from the prior and keeps each draw in proportion to its likelihood. Its draws are independent,
#   but it keeps about 1 in 200 here, and exponentially fewer with more parameters.
# - **Metropolis** takes random steps, and accepts a step downhill only sometimes.
# - **Gibbs** draws each variable given the others. On a narrow ridge those moves are tiny, hence its warning.
# - **NUTS** follows the gradient along the ridge.

# %%
figure, axes = plt.subplots(1, 3, figsize=(12, 3.6), sharex=True, sharey=True, layout="constrained")
for ax, name in zip(axes, ["metropolis", "gibbs", "nuts"], strict=True):
    bm.plots.pair(comparison.fits["exact"], "intercept", "slope", ax=ax)
    chain = comparison.fits[name].idata.posterior.isel(chain=0, draw=slice(30))
    ax.plot(chain["intercept"], chain["slope"], ".-", linewidth=0.8)
    ax.set_title(f"30 draws of {name}")
plt.show()

# %% [markdown]
# ## R-hat and effective sample size
#
# *R-hat* compares chains that started apart, and is near 1 when they agree. The *effective sample size* is the number
# of independent draws that they are worth. Fix the Metropolis step by hand to see both at work.

# %%
figure, axes = plt.subplots(1, 3, figsize=(12, 3), sharey=True, layout="constrained")
for ax, step in zip(axes, [0.005, None, 5], strict=True):
    fit = bm.fit(model, "metropolis", step=step, chains=4, random_seed=1)
    ax.plot(fit.idata.posterior["slope"].values.T, linewidth=0.6)
    found = fit.diagnostics
    ax.set_title(f"step {step or 'tuned'}: R-hat {found['r_hat']:.2f}, ESS {found['ess_bulk']:.0f}")
plt.show()

# %% [markdown]
# Short steps are nearly all accepted, but go nowhere. Long ones are nearly all refused.
#
# ## Divergences
#
# In a hierarchical model, a small spread squeezes the effects into the neck of a funnel, which NUTS cannot enter. It
# reports *divergences*. These are Rubin's (1981) eight schools.

# %%
with pm.Model() as schools:
    effects = pm.Normal("effects", pm.Normal("mean", 0, 5), pm.HalfCauchy("spread", 5), shape=8)
    pm.Normal("y", effects, [15, 10, 16, 11, 9, 11, 10, 18], observed=[28, 8, -3, 7, -1, 1, 18, 12])

for method in ("nuts", "smc"):
    fit = bm.fit(schools, method, random_seed=1)
    print(f"{method}: P(spread < 0.5) = {fit.probability(lambda spread: spread < 0.5):.3f}", *fit.warnings, sep="\n  ")

# %% [markdown]
# SMC puts about a tenth of the posterior in the neck. NUTS all but misses it, and says that it cannot be trusted.
#
# ## Exercises
#
# 1. Centre `x`. Why does that cure Gibbs?
# 2. Write the effects as `mean + spread * pm.Normal("z", shape=8)`. Does NUTS now find the neck?
# 3. Add predictors to the regression one at a time. At how many does rejection give up?
