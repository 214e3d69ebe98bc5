# %% [markdown]
# # 6. Evidence and Occam's razor
#
# **A more flexible model always fits better. Why does it not always win?**
#
# The evidence is the likelihood averaged over the prior:
#
# $$p(y \mid \text{model}) = \int p(y \mid \theta)\, p(\theta)\, d\theta .$$
#
# It sums to 1 over all data sets, so a model that can explain many gives less to each. Compare a fair coin with one of
# unknown bias, for every outcome of 20 tosses.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm

import bayesmodels as bm


def coin(heads, fair):
    with pm.Model() as model:
        pm.Binomial("heads", 20, 0.5 if fair else pm.Beta("rate", 1, 1), observed=heads)
    return model


for name, fair in {"fair": True, "any bias": False}.items():
    plt.plot([np.exp(bm.evidence(coin(heads, fair), "exact").log_z) for heads in range(21)], "o-", label=name)
plt.gca().set(xlabel="heads in 20 tosses", ylabel="evidence", xticks=range(0, 21, 5))
plt.legend()
plt.show()

# %% [markdown]
# From 7 to 13 heads the fair coin wins, though the other model could fit each of those outcomes at least as well.
#
# ## Seven routes to one number
#
# This regression is conjugate, so the truth is known.

# %%
rng = np.random.default_rng(1)
x = np.linspace(-1, 1, 25)
y = 0.5 + x - 1.5 * x**2 + rng.normal(0, 0.4, 25)


def polynomial(degree, width=3):
    with pm.Model() as model:
        precision = pm.Gamma("precision", 2, 0.5)
        weights = pm.Normal("weights", 0, tau=precision / width**2, shape=degree + 1)
        pm.Normal("y", np.polynomial.legendre.legvander(x, degree) @ weights, tau=precision, observed=y)
    return model


methods = ["exact", "smc", "bridge", "full_rank", "laplace", "bic", "aic"]
found = [bm.evidence(polynomial(2), method, random_seed=1) for method in methods]
print(pd.DataFrame([(each.log_z, each.mcse, each.kind) for each in found], methods, ["log_z", "mcse", "kind"]).round(4))

# %% [markdown]
# SMC and the bridge are *estimates*: right within their error bars. The free energy is a *lower bound*. The rest are
# *approximations* with no guarantee. BIC and AIC never look at the prior, and are nats away.
#
# ## Bayes factors
#
# The ratio of two evidences is the Bayes factor, by which the data multiply the odds between two models.

# %%
comparison = bm.compare_models({f"degree {degree}": polynomial(degree) for degree in range(6)}, random_seed=1)
print(comparison)
comparison.plot()
plt.show()

# %% [markdown]
# Too simple a model loses by far. Too complex a one loses by only a few nats, the price of its idle parameters.
#
# ## The prior never washes out
#
# A posterior soon forgets a wide prior, but the evidence does not. Widen the prior of the true model and it will lose
# to a straight line, whatever the data. This is Lindley's paradox.

# %%
models = {"line": polynomial(1), "parabola": lambda width: polynomial(2, width)}
sensitivity = bm.prior_sensitivity(models, [0.3, 1, 3, 10, 100, 1000], random_seed=1)
print(sensitivity)
sensitivity.plot()
plt.show()

# %% [markdown]
# In the limit of a flat prior there is no evidence at all, and `bm.evidence` refuses. Choose widths that you would bet
# on, and report how much the conclusion depends on them.
#
# ## Exercises
#
# 1. Compare `polynomial(2, 3)` with `polynomial(2, 100)`, passing `loo=True`. Does `elpd_loo` notice the width?
# 2. With only 8 points, which degree wins? Is that wrong?
# 3. Give the weights a `pm.Flat` prior, and read the refusal.
