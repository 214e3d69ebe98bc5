# %% [markdown]
# # 10. The brain as an inference machine
#
# **Why does a rare tone evoke a larger response than a common one?**
#
# In tutorial 1, a posterior mean moved by the prediction error times its share of the precision. *Predictive coding*
# proposes that the cortex does that sum, and that evoked responses are its precision-weighted prediction errors. Play
# such an observer an oddball sequence: standard tones (0), and now and then a deviant (1).

# %%
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import bayesmodels as bm

tones = bm.models.oddball(300, deviant_share=0.15, random_seed=1)
observer = bm.models.prediction_errors(tones, volatility=0.1)

figure, axes = plt.subplots(2, 1, figsize=(10, 4.5), sharex=True, layout="constrained")
axes[0].plot(tones[:80], "o", color="grey", markersize=4, label="tone")
axes[0].plot(observer["prediction"][:80], label="prediction")
axes[0].legend(loc="center right")
axes[1].bar(range(80), observer["weighted_error"][:80].abs(), color=np.where(tones[:80], "tab:red", "grey"))
axes[1].set(xlabel="trial", ylabel="|weighted error|")
plt.show()

# %% [markdown]
# Each deviant (red) is a surprise, and the standards after it evoke less and less. The difference between deviants and
# standards is the *mismatch response*. It is larger when deviants are rarer:

# %%
for share in (0.05, 0.15, 0.3):
    sequence = bm.models.oddball(2000, deviant_share=share, random_seed=1)
    size = bm.models.prediction_errors(sequence, volatility=0.1)["weighted_error"].abs()
    print(f"{share:.0%} deviants: mismatch {size[sequence == 1].mean() - size[sequence == 0].mean():.2f}")

# %% [markdown]
# ## Observing the observer
#
# The observer infers the tones, and we infer the observer. Simulate one noisy amplitude for each trial, and set
# predictive coding against a rival in which deviants simply have a fixed, larger response.

# %%
amplitudes = 1 + 10 * observer["weighted_error"].abs().to_numpy() + np.random.default_rng(1).normal(0, 0.4, 300)

coding = bm.models.predictive_coding(tones, amplitudes)
with pm.Model() as fixed:
    expected = pm.Normal("baseline", 1, 2) + pm.Normal("mismatch", 0, 3) * tones
    pm.Normal("response", expected, pm.HalfNormal("noise"), observed=amplitudes)
print(bm.compare_models({"predictive coding": coding, "fixed response": fixed}, random_seed=1))

# %% [markdown]
# Both models have a mismatch response, so an average over trials could not tell them apart. The evidence can, from how
# the response changes from trial to trial. The same data give the observer's belief about how changeable its world is,
# which we set to 0.1, and the gain, which was 10:

# %%
fit = bm.fit(coding, "smc", random_seed=1)
print(fit.summary().loc[["volatility", "gain"]].round(2))
bm.plots.marginals(fit, ["volatility", "gain"])
plt.show()

# %% [markdown]
# ## Exercises
#
# 1. Raise the observer's volatility to 1. What happens to the response to the standard that follows a deviant?
# 2. Simulate the amplitudes from the fixed model. Does the evidence change sides?
# 3. Give 20 patients a lower gain than 20 controls, and test for it with `bm.study` and its `estimates()`.
