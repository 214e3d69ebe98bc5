# %% [markdown]
# # 7. A group study
#
# **Each person has an evidence for each model. What can we say of the population?**
#
# Simulate 24 people who learn which of two arms pays. Three quarters of them are *sticky*: they tend to repeat their
# last choice. A model is a function from one subject's rows to a `pm.Model`.

# %%
import warnings
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd

import bayesmodels as bm

warnings.simplefilter("ignore", bm.TrustWarning)  # each result prints its own warnings
trials = bm.models.simulate_bandit(24, 200, sticky_share=0.75, random_seed=1)
models = {
    "plain": bm.models.rescorla_wagner,
    "sticky": partial(bm.models.rescorla_wagner, sticky=True),
    "rule": bm.models.win_stay_lose_shift,
}
study = bm.study(models, trials, by="subject", cores=1, progressbar=False, random_seed=1)
group = bm.group_bms(study, random_seed=1)
print(group)
group.plot()
plt.show()

# %% [markdown]
# This is a *random-effects* analysis: each person's model is drawn from unknown frequencies. *Exceedance* is the
# probability that a model is the most frequent. The sticky frequency is above the true 0.75, though its interval holds
# it: a plain learner looks much like one who is slightly sticky, so the rest of the group sways their attribution.
#
# ## One outlier
#
# A *fixed-effects* analysis assumes that everyone uses one model, and adds up the log evidences. Take eight of our
# people and add one, X, who follows the rule to the letter, with a margin of 400 nats.

# %%
with_outlier = study.log_z[["sticky", "rule"]].head(8)
with_outlier.loc["X"] = [-500, -100]
print(bm.fixed_effects(with_outlier))
print(bm.group_bms(with_outlier, "exact").table[["frequency", "exceedance"]].round(2))

# %% [markdown]
# Under fixed effects that person outvotes the other eight. Under random effects they are one person in nine.
#
# ## Protected exceedance
#
# Exceedance takes for granted that the frequencies differ. The *omnibus risk* is the probability that they do not, and
# the protected exceedance allows for it. Here 20 people each favour A by a trivial 0.05 nats.

# %%
weak = pd.DataFrame({"A": [0.05] * 20, "B": 0.0})
for method in ("exact", "vb"):
    result = bm.group_bms(weak, method)
    print(method, result.table.loc["A", ["exceedance", "protected_exceedance"]].round(2).to_dict())

# %% [markdown]
# The true exceedance is 0.62. The usual variational scheme says 0.97, because it counts each undecided person as a
# whole observation.
#
# ## Families, averaging and diagnosis
#
# Do people learn values at all? Pool the models that say so. Each family starts with the same prior weight.

# %%
families = {"learning": ["plain", "sticky"], "heuristic": ["rule"]}
print(bm.group_bms(study, "exact", families=families).families[["frequency", "exceedance"]].round(2))

# %% [markdown]
# To estimate a parameter without betting on one model, average over them, each weighted by its probability for that
# person.

# %%
average = bm.average_models(study, group, absent={"stickiness": 0}, random_seed=1)
ax = average.estimates.query("parameter == 'stickiness'").plot.scatter("true_stickiness", "mean")
ax.axline((0, 0), slope=1, color="grey")
ax.set(xlabel="true stickiness", ylabel="estimated stickiness")
plt.show()

# %% [markdown]
# The group's frequencies are also a prior for the next person. With evidence that is even between two models, the
# diagnosis leans to the commoner one.

# %%
print(group.diagnose(pd.DataFrame({"plain": [-100.0], "sticky": -100.0, "rule": -110.0})).round(2))

# %% [markdown]
# ## Exercises
#
# 1. With 40 trials a person in place of 200, what happens to the omnibus risk?
# 2. Add a hopeless model, with `weak.assign(C=-50.0)`. Why does the protected exceedance of A rise?
# 3. Simulate a second group with `sticky_share=0.25`, and pass a dict of the two studies to `bm.between_groups`.
