# %% [markdown]
# # 5. Expectation propagation and belief propagation
#
# **A posterior is a product of many factors. Can each factor be dealt with alone?**
#
# *Expectation propagation* stands a Gaussian in for each awkward factor. It takes one stand-in out, puts the true
# factor back, and matches the mean and variance of the result. Try it on a classifier with few cases, whose posterior
# is skewed.

# %%
import matplotlib.pyplot as plt
import numpy as np

import bayesmodels as bm

rng = np.random.default_rng(1)
x = rng.normal(size=(15, 2))
y = x @ [2, -1] + rng.normal(0, 0.3, 15) > 0
model = bm.models.bayes_point_machine(x, y)
print(bm.compare_posteriors(model, ["grid", "laplace", "mean_field", "expectation_propagation"], random_seed=1))

# %% [markdown]
# Laplace sits on the peak, which is 0.3 SDs from the mean. Expectation propagation comes closest, in the means and in
# the evidence.
#
# ## The Bayes point machine
#
# Many boundaries fit the cases. The *Bayes point* is their posterior mean, and a prediction averages over all of them,
# so it is less sure far from the data. A kernel lets the boundary curve.

# %%
x = rng.normal(size=(120, 2))
y = (x**2).sum(1) + rng.normal(0, 0.3, 120) > 1.4
axis = np.linspace(-4, 4, 80)
plane = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)

figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for ax, kernel in zip(axes, ["linear", "rbf"], strict=True):
    chance = bm.models.train_classifier(x, y, kernel=kernel).predict(plane)
    shading = ax.contourf(axis, axis, np.reshape(chance, (80, 80)), np.linspace(0, 1, 11), cmap="RdBu_r")
    ax.scatter(*x.T, c=y, cmap="RdBu_r", edgecolors="white")
    ax.set_title(kernel)
figure.colorbar(shading, label="probability of red")
plt.show()

# %% [markdown]
# ## Belief propagation
#
# With discrete variables the messages are tables, and need no approximation. In a *hidden Markov model* a state jumps
# now and then, and is seen through noise. Messages run forwards and backwards along the chain.

# %%
states = np.cumsum(rng.random(150) < 0.05) % 2
seen = rng.normal(states, 0.7)
chain = bm.models.hidden_markov(seen, transition=[[0.95, 0.05], [0.05, 0.95]], means=[0, 1], sigma=0.7)
fit = bm.fit(chain, "belief_propagation", random_seed=1)
belief = fit.closed_forms["states"].parameters["p"][:, 1]
print(fit.evidence)
print(f"right from each point alone: {((seen > 0.5) == states).mean():.0%}")
print(f"right from the whole chain: {((belief > 0.5) == states).mean():.0%}")

plt.figure(figsize=(10, 3))
plt.plot(seen, ".", color="grey", label="seen")
plt.plot(states, color="black", linewidth=0.8, label="true state")
plt.plot(belief, linewidth=2, label="belief")
plt.legend(ncols=3)
plt.show()

# %% [markdown]
# Neighbours lend each other evidence, so the chain does far better than any point alone. The evidence is exact: it sums
# over all 2¹⁵⁰ paths, at the cost of a few passes. On a network with loops the same messages give an approximation.
#
# ## Exercises
#
# 1. Multiply one feature by 1,000. Do the classifier's predictions change?
# 2. Train on half of the cases and `.update` with the rest. How close is that to training on all?
# 3. Leave out `transition` and fit the chain by `"gibbs"`. Does it find the rate of jumps?
