# %% [markdown]
# # 4. Laplace, EM and variational Bayes
#
# **If we replace the posterior with something simpler, what do we lose?**
#
# For any distribution q, the *free energy* is
#
# $$
# F = \underbrace{\mathbb{E}_q[\log p(y \mid \theta)]}_{\text{accuracy}} -
# \underbrace{\mathrm{KL}[q \,\|\, \text{prior}]}_{\text{complexity}}
# = \log \text{evidence} - \mathrm{KL}[q \,\|\, \text{posterior}] .
# $$
#
# So F never exceeds the log evidence, and raising it pulls q towards the posterior. Integration becomes optimisation.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm

import bayesmodels as bm

rng = np.random.default_rng(2)
dose = np.linspace(0, 4, 25)
responded = rng.random(25) < 1 / (1 + np.exp(3 - 1.5 * dose))
with pm.Model() as model:
    pm.Bernoulli("y", logit_p=pm.Normal("base", 0, 5) + pm.Normal("slope", 0, 5) * dose, observed=responded)

comparison = bm.compare_posteriors(model, ["grid", "nuts", "laplace", "mean_field", "full_rank"], random_seed=1)
fits = comparison.fits
print(comparison)

figure, axes = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
bm.plots.pair([fits[name] for name in ("nuts", "laplace", "mean_field", "full_rank")], "base", "slope", ax=axes[0])
bm.plots.free_energy([fits["mean_field"], fits["full_rank"]], comparison.evidence, ax=axes[1])
plt.show()

# %% [markdown]
# - **Laplace** puts a Gaussian at the peak. The posterior is skewed, so the peak is not the mean.
# - **Full rank** finds the best Gaussian, and has the smallest `gap`, which is KL(q ‖ posterior).
# - **Mean field** makes the parameters independent. It cannot lie along the ridge, so its SDs are under half the true
#   ones: it is confident, not accurate.
#
# A `pareto_k` above 0.7 says that q's tails are too thin for its draws to be reweighted into the posterior.
#
# ## Accuracy and complexity
#
# Complexity is how far the data have moved q from the prior. Fit polynomials to data from a parabola.

# %%
x = np.linspace(-1, 1, 30)
y = 1 - 2 * x**2 + rng.normal(0, 0.3, 30)
parts = []
for degree in range(8):
    with pm.Model() as polynomial:
        curve = np.polynomial.legendre.legvander(x, degree) @ pm.Normal("weights", 0, 2, shape=degree + 1)
        pm.Normal("y", curve, tau=pm.Gamma("precision", 1, 0.1), observed=y)
    parts.append(bm.fit(polynomial, "coordinate_ascent", random_seed=1).diagnostics)

for name in ("accuracy", "complexity", "free_energy"):
    plt.plot([part[name] for part in parts], "o-", label=name)
plt.xlabel("degree")
plt.legend()
plt.show()

# %% [markdown]
# Accuracy stops rising at degree 2 and complexity goes on, so the free energy peaks at the true degree.
# `coordinate_ascent` is the classical scheme: it updates one variable at a time, in closed form.
#
# ## EM
#
# Expectation maximisation is the same ascent with the parameters held to a point, and a distribution kept only for the
# latent variables. Here those are the labels of a mixture.

# %%
z = rng.normal(np.repeat([-1.5, 1.5], 20))
with pm.Model() as mixture:
    means = pm.Normal("means", [-2, 2], 1)
    pm.Normal("z", means[pm.Categorical("label", [0.5, 0.5], shape=40)], 1, observed=z)

fits = [bm.fit(mixture, method, random_seed=1) for method in ("gibbs", "coordinate_ascent", "em")]
bm.plots.marginals(fits, ["means"])
plt.show()

# %% [markdown]
# EM gives a point. Variational Bayes adds a width, a little too narrow because it ignores how the labels and the means
# depend on each other.
#
# ## Exercises
#
# 1. Centre `dose`. What happens to mean field's gap, and why?
# 2. With 250 doses in place of 25, which method improves, and which does not?
# 3. Plot `fits[1].path.free_energy`. Can it ever fall?
