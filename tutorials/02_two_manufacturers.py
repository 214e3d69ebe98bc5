# %% [markdown]
# # 2. The two manufacturers
#
# **Two firms make a part. B's cost more, and are worth it only if they last over 3 hours longer. Do they?**
#
# The example is adapted from Jaynes (1976), *Confidence intervals vs Bayesian intervals*. The 13 lifetimes are recalled
# from a lecture on Bayesian inference, and have not been checked against a written copy.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
from scipy import stats

import bayesmodels as bm

a = np.array([59.5814, 37.3953, 47.5956, 40.5607, 48.6468, 36.2789, 31.511, 31.3606, 45.6517])
b = np.array([48.8506, 48.7296, 59.1971, 51.8895])
print(f"pooled t-test: p = {stats.ttest_ind(b, a).pvalue:.3f}")
print(f"Welch's t-test: p = {stats.ttest_ind(b, a, equal_var=False).pvalue:.3f}")

# %% [markdown]
# One test finds "no significant difference" (p = 0.066) and the other finds one (p = 0.027). Neither answers the
# question: a p-value is the chance of data as extreme *if the means were equal*.
#
# ## Ask the question itself
#
# Give each firm an unknown mean and precision under a normal-gamma prior, and take the uninformative limit.

# %%
model = bm.models.normal_gamma(np.r_[a, b], ["A"] * len(a) + ["B"] * len(b), kappa=0, shape=0, rate=0)
fit = bm.fit(model, "exact", draws=200_000, random_seed=1)
print(fit.closed_forms["mean"])
worth_it = fit.probability(lambda mean: mean[1] - mean[0] > 3)
print(f"P(B lasts over 3 hours longer) = {worth_it:.3f} ± {worth_it.mcse:.4f}")

# %%
gain = np.diff(fit.idata.posterior["mean"].values[0]).ravel()
bins = np.arange(-10, 30, 0.5)
plt.hist([gain[gain <= 3], gain[gain > 3]], bins, density=True, stacked=True, color=["lightgrey", "tab:blue"])
plt.xlabel("B's mean lifetime less A's (hours)")
plt.show()

# %% [markdown]
# Each mean is a Student t, and the probability is 0.95. The prior is improper, so this model has a posterior but no
# evidence:

# %%
print(fit.refusal)

# %% [markdown]
# ## Credible and confidence intervals
#
# A 95% *credible* interval holds the parameter with probability 0.95, given these data and the model. A 95%
# *confidence* interval comes from a recipe that catches the parameter in 95% of repeated experiments, and promises
# nothing about this one. They often look alike:

# %%
print(fit.summary().loc[["mean[A]", "mean[B]"]].round(1))
print("confidence interval for A:", np.round(stats.t.interval(0.95, len(a) - 1, a.mean(), stats.sem(a)), 1))

# %% [markdown]
# They part when something is known beforehand. Suppose that a quantity cannot be negative, and noise of SD 1 gives a
# reading of −2.5. The usual confidence interval, −2.5 ± 1.96, holds only impossible values.

# %%
with pm.Model() as positive:
    pm.Normal("reading", pm.HalfNormal("quantity", 10), 1, observed=-2.5)
print(bm.fit(positive, "grid", random_seed=1).summary().round(2))

# %% [markdown]
# ## Exercises
#
# 1. For what margin, in place of 3 hours, is the probability one half?
# 2. Put `kappa=1, shape=2, rate=100, prior_mean=45`. How much does the answer move, and why is there now an evidence?
# 3. What is the probability that B's parts vary less than A's? Use `lambda precision: ...`.
