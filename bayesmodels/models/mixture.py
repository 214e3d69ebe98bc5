"""A mixture of Gaussians, and the segmentation of an image by its intensities."""

from dataclasses import dataclass
from numbers import Integral
from typing import Annotated

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from scipy import special

from bayesmodels.models.inputs import Tensor, numbers, scale
from bayesmodels.samplers.base import Array, Rule, Seed, checked, generator
from bayesmodels.samplers.base.result import Parts, warned
from bayesmodels.samplers.base.runtime import one_thread
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place, panel
from bayesmodels.samplers.fit import solve

QUANTILES = 2000

type Classes = Annotated[
    int, Rule("a whole number from 2 to 32", lambda x: isinstance(x, Integral) and 2 <= int(x) <= 32)
]


@checked
def gaussian_mixture(y: ArrayLike, classes: Classes) -> pm.Model:
    """Each value has one of the ``labels``, drawn with the ``shares``, and that class's mean and precision.

    The labels are explicit, so ``coordinate_ascent``, ``em`` and ``gibbs`` serve the model.

    Parameters
    ----------
    y
        The values.
    classes
        How many Gaussians, from 2 to 32.

    Returns
    -------
    pm.Model
        It observes ``y``.

    References
    ----------
    Bishop (2006). Pattern Recognition and Machine Learning. Springer.
    """
    y = numbers(y, "y")
    with pm.Model(coords={"class": range(classes)}, model=None) as model:
        means, precisions = class_means(y, classes), class_precisions(y, classes)
        labels = pm.Categorical("labels", pm.Dirichlet("shares", np.ones(classes), dims="class"), shape=len(y))
        pm.Normal("y", means[labels], tau=precisions[labels], observed=y)
    return model


def class_means(y: Array, classes: int, name: str = "means") -> Tensor:
    """Wide priors, centred in rising order across the data so that the classes start apart."""
    low, high = np.quantile(y, [0.005, 0.995])
    return pm.Normal(name, np.linspace(low, high, 2 * classes + 1)[1::2], 2 * scale(y, "y"))


def class_precisions(y: Array, classes: int, name: str = "precisions") -> Tensor:
    return pm.Gamma(name, 1, (scale(y, "y") / classes) ** 2, shape=classes)


@dataclass(frozen=True, kw_only=True, repr=False)
class Segmentation(Plotted):
    """An image's classes, from the darkest to the brightest.

    Its ``plot`` shows the labels, or those of a volume's middle section.

    Attributes
    ----------
    labels, probabilities
        Each pixel's likeliest class, and the probability of each on a last axis. Outside the mask, -1 and NaN.
    classes
        Each one's share, mean and SD.
    """

    labels: Array
    probabilities: Array
    classes: pd.DataFrame
    warnings: tuple[str, ...] = ()

    @property
    def table(self) -> pd.DataFrame:
        """The ``classes``."""
        return self.classes

    def _parts(self) -> Parts:
        return [f"Segmentation of {(self.labels >= 0).sum()} pixels into {len(self.classes)} classes", self.classes]

    def _draw(self, ax: Place) -> Drawn:
        ax, labels = panel(ax), np.ma.masked_less(np.atleast_3d(self.labels), 0)
        image = ax.imshow(labels[..., labels.shape[-1] // 2], vmin=-0.5, vmax=len(self.classes) - 0.5)
        image.set_cmap(image.get_cmap().resampled(len(self.classes)))
        ax.figure.colorbar(image, ax=ax, label="class", ticks=self.classes.index)
        ax.set(xticks=[], yticks=[])
        return ax


@checked
def segment(
    image: ArrayLike, classes: Classes, *, mask: ArrayLike | None = None, random_seed: Seed = None
) -> Segmentation:
    """Classify the pixels of a grey image or volume by :func:`gaussian_mixture` and ``coordinate_ascent``.

    The classes are learnt from 2,000 evenly spaced quantiles of the intensities, which have the histogram of
    the whole image. Pixels that are NaN or outside ``mask`` are left out. Neighbours play no part.

    Parameters
    ----------
    image
        An array of intensities.
    classes
        How many, from 2 to 32.
    mask
        An array like the image, positive where pixels are to be classified.
    random_seed
        A whole number or a NumPy Generator, which makes the result repeatable.

    Returns
    -------
    Segmentation
        Each pixel's class, and each class's share, mean and SD.

    References
    ----------
    Bishop (2006). Pattern Recognition and Machine Learning. Springer.
    """
    image = np.asarray(image, float)
    if mask is not None and np.shape(mask) != image.shape:
        raise ValueError(f"The mask has shape {np.shape(mask)}, but the image has shape {image.shape}.")
    inside = np.isfinite(image) & (True if mask is None else np.asarray(mask) > 0)
    y = numbers(image[inside], "image")
    count = min(len(y), QUANTILES)
    sample = np.sort(y)[((np.arange(count) + 0.5) * len(y) / count).astype(int)]
    with one_thread():
        fit = solve(Density(gaussian_mixture(sample, classes)), generator(random_seed), "coordinate_ascent", draws=2)
    means, precisions = (fit.closed_forms[name].distribution for name in ("means", "precisions"))
    counts, shapes = fit.closed_forms["shares"].parameters["alpha"], precisions.kwds["a"]

    # The labels' own update, for every pixel: E[log share + log Normal(y | mean, precision)].
    log_p = special.digamma(counts) + (special.digamma(shapes) + np.log(precisions.kwds["scale"])) / 2
    log_p = log_p - precisions.mean() * ((y[:, None] - means.mean()) ** 2 + means.var()) / 2
    order, probabilities = means.mean().argsort(), np.full((*image.shape, classes), np.nan)
    probabilities[inside] = special.softmax(log_p[:, order], axis=1)
    found = {"share": counts / counts.sum(), "mean": means.mean(), "sd": precisions.mean() ** -0.5}
    table = pd.DataFrame(found).take(order).reset_index(drop=True)
    labels = np.where(inside, probabilities.argmax(-1), -1)
    return warned(Segmentation(labels=labels, probabilities=probabilities, classes=table, warnings=fit.warnings))
