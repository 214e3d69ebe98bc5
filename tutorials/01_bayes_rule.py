# %% [markdown]
# # 1. Bayes' rule
#
# **A coin lands heads 7 times in 10. What should we now believe about it?**
#
# A generative model has a *prior* $p(\theta)$, for what we believed before, and a *likelihood* $p(y \mid \theta)$,
# for how data arise. Bayes' rule turns it round:
#
# $$p(\theta \mid y) = \frac{p(y \mid \theta)\, p(\theta)}{p(y)} .$$
#
# The denominator is the *evidence*.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import bayesmodels as bm


def coin(heads, tosses, a, b):
    with pm.Model() as model:
        pm.Binomial("heads", tosses, pm.Beta("rate", a, b), observed=heads)
    return model


fit = bm.fit(coin(7, 10, 4, 4), "exact", random_seed=1)
print(fit.closed_forms["rate"])
bm.plots.bayes_rule(fit)
plt.show()

# %% [markdown]
# The posterior is Beta(11, 7): the prior's counts plus the data's. A prior whose family the update keeps is
# *conjugate*.
#
# ## Precision weighting
#
# With normal distributions, precisions (inverse variances) add. The mean moves by the *prediction error*, times the
# datum's share of the total precision. Here the prior is N(0, 1) and the datum is 4.

# %%
figure, axes = plt.subplots(1, 3, figsize=(12, 3), layout="constrained")
for ax, noise in zip(axes, [2, 1, 0.5], strict=True):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("position", 0, 1), noise, observed=4.0)
    fit = bm.fit(model, "exact", random_seed=1)
    bm.plots.bayes_rule(fit, ax=ax)
    ax.set_title(f"noise SD {noise}: posterior mean {fit.summary().loc['position', 'mean']:.1f}")
plt.show()

# %% [markdown]
# The datum's shares are 1/5, 1/2 and 4/5, so the means are 0.8, 2.0 and 3.2.
#
# ## Where do priors come from?
#
# A *subjective* prior states what you know: most coins are nearly fair. *Jeffreys'* prior, Beta(½, ½), is the same
# whichever scale you measure the rate on. An *empirical* prior is fitted to similar cases, here 12 other coins, by
# maximising their evidence.

# %%
with pm.Model() as other_coins:
    rates = pm.Beta("rates", pm.HalfFlat("a"), pm.HalfFlat("b"), shape=12)
    pm.Binomial("heads", 30, rates, observed=[6, 14, 9, 12, 4, 11, 16, 8, 10, 5, 13, 9])
learnt = bm.empirical_bayes(other_coins, ["a", "b"], random_seed=1).values

priors = {"Jeffreys": (0.5, 0.5), "subjective": (20, 20), "empirical": (learnt["a"], learnt["b"])}
figure, axes = plt.subplots(1, 2, figsize=(11, 3.2), layout="constrained")
for ax, tosses in zip(axes, [10, 1000], strict=True):
    fits = {name: bm.fit(coin(0.7 * tosses, tosses, *prior), "exact", random_seed=1) for name, prior in priors.items()}
    bm.plots.marginals(fits, axes=[ax])
    ax.set(title=f"70% heads in {tosses} tosses", xlim=(0, 1))
plt.show()

# %% [markdown]
# After 10 tosses the prior decides much. After 1,000 the three nearly agree.
#
# ## Predictive checks
#
# A model can simulate data. From the prior, that shows what you have assumed. From the posterior, it shows what the
# model cannot explain. Try a normal model on reaction times, which are skewed.

# %%
times = np.random.default_rng(1).lognormal(-1, 0.7, 150)
with pm.Model() as symmetric:
    pm.Normal("seconds", pm.Normal("mean", 0.5, 0.5), pm.HalfNormal("sd", 0.5), observed=times)

figure, axes = plt.subplots(1, 2, figsize=(11, 3.5), layout="constrained")
bm.plots.predictive(symmetric, ax=axes[0], random_seed=1)
bm.plots.predictive(bm.fit(symmetric, "grid", random_seed=1), ax=axes[1], random_seed=1)
plt.show()

# %% [markdown]
# Even the fitted model predicts negative times, and the data's curve leaves the bundle.
#
# ## Exercises
#
# 1. Update Beta(4, 4) on 3 heads in 5, then use that posterior as the prior for 4 heads in 5. Do you reach Beta(11, 7)?
# 2. Replace the normal likelihood of the reaction times with `pm.LogNormal`, and check again.
# 3. How many tosses at 70% does the subjective prior need before `fit.probability(lambda rate: rate > 0.5)` exceeds
#    0.99?
