# %% [markdown]
# # 8. Images
#
# **Which tissue is each pixel, and where is the brain active?**
#
# Both are posterior probabilities, one for each pixel. Start with a toy slice of three tissues, seen through noise.

# %%
import matplotlib.pyplot as plt
import numpy as np

import bayesmodels as bm

rng = np.random.default_rng(1)
row, column = np.mgrid[-1:1:96j, -1:1:96j]
radius = np.hypot(row, column / 0.85) + 0.05 * np.sin(9 * np.arctan2(row, column))
tissue = np.digitize(-radius, [-0.85, -0.55])
image = rng.normal(np.array([20, 60, 100])[tissue], 10)

result = bm.models.segment(image, 3, random_seed=1)
print(result.classes.round(2))
print(f"{(result.labels == tissue).mean():.0%} of pixels are classed rightly")

figure, axes = plt.subplots(1, 3, figsize=(11, 3.5), layout="constrained")
panels = {"image": image, "likeliest class": result.labels, "probability of class 1": result.probabilities[..., 1]}
for ax, (title, values) in zip(axes, panels.items(), strict=True):
    ax.imshow(values, cmap="gray")
    ax.set(title=title, xticks=[], yticks=[])
plt.show()

# %% [markdown]
# The model is a mixture of Gaussians with a label for each pixel, fitted by coordinate ascent. It finds the means of
# 20, 60 and 100 without being told. Its errors are speckles, because it knows nothing of neighbours.
#
# ## Posterior probability maps
#
# Now scan the slice 120 times. A task raises the signal by 1 in one spot and by 0.3 in another, and the noise is
# correlated in time. Each pixel gets a linear model with autoregressive noise, under priors estimated from all pixels.

# %%
task = np.tile(np.repeat([0.0, 1.0], 10), 6)
effect = 1.0 * (np.hypot(row + 0.3, column + 0.3) < 0.25) + 0.3 * (np.hypot(row - 0.3, column - 0.3) < 0.25)
noise = rng.normal(0, 0.5, (96, 96, 120))
for scan in range(1, 120):
    noise[..., scan] += 0.3 * noise[..., scan - 1]
scans = 100 + effect[..., None] * task + noise

figure, axes = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for ax, threshold in zip(axes, [0, 0.5], strict=True):
    activation = bm.models.probability_map(scans, task[:, None], [1], threshold=threshold, mask=tissue > 0)
    activation.plot(ax=ax)
    shares = {size: round(float((activation.probability[effect == size] > 0.95).mean()), 2) for size in (0.3, 1.0)}
    print(f"share of each spot with P(effect > {threshold}) above 0.95: {shares}")
plt.show()

# %% [markdown]
# A p-value can say only that an effect is not zero. A posterior can say that it is *large enough to matter*: above 0.5,
# the weak spot and the stray pixels are gone.
#
# The map is variational. Any pixel's model is a `pm.Model`, so check one with NUTS.

# %%
print(f"map: {activation.effect[33, 33]:.2f} ± {activation.effect_sd[33, 33]:.2f}")
mean, sd = bm.fit(activation.model(33, 33), "nuts", random_seed=1).summary().loc["effect", ["mean", "sd"]]
print(f"NUTS: {mean:.2f} ± {sd:.2f}")

# %% [markdown]
# ## Exercises
#
# 1. Segment the image into 2 classes, and into 5. What do the extra classes do?
# 2. Fit the map with `order=0`. Why do more stray pixels appear?
# 3. The strong spot's estimate is below 1. Which prior shrinks it, and where did that prior come from?
