"""The Bayes point machine: a probit classifier trained by expectation propagation (Minka, 2001).

It predicts by averaging over all the boundaries that the data allow, so its probabilities are cautious
where cases are few. Features are standardised, so rescaling or shifting one changes nothing.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from scipy import special
from scipy.spatial.distance import cdist

from bayesmodels.comparisons.figures.effects import plot_effects
from bayesmodels.models.inputs import Tensor, codes, require_length, require_positive, spread, table
from bayesmodels.samplers.base import Array, checked, generator
from bayesmodels.samplers.base.result import Parts, warned
from bayesmodels.samplers.figures.plotted import Plotted
from bayesmodels.samplers.figures.style import Drawn, Place
from bayesmodels.samplers.fit import quiet_fit
from bayesmodels.samplers.results import Gaussian

type KernelName = Literal["linear", "rbf"]
type WeightPrior = Literal["gaussian", "heavy_tailed"]

MAX_CENTRES = 300  # training costs their cube
AMPLITUDE = 3.0  # the prior SD of a kernel machine's score, which lets it be nearly certain
MAX_ALTERNATIONS = 30  # each is a whole fit, so beyond this sampling is the better route
PRECISION_TOLERANCE = 0.01  # the change in a log precision


@dataclass(frozen=True, kw_only=True)
class Basis:
    """What the weights multiply: a constant, and the standardised features or their likeness to some centres."""

    features: list[Any]
    centre: Array
    spread: Array
    centres: Array | None = None
    whitening: Array | None = None

    def __call__(self, x: ArrayLike, rows: int | None = None) -> Array:
        if isinstance(x, pd.DataFrame) and self.features != list(range(len(self.features))):
            if missing := [name for name in self.features if name not in x]:
                raise ValueError(f"x lacks the feature {missing[0]!r}.")
            x = x[self.features]
        x = table(x, "x", rows)[0]
        if x.shape[1] != len(self.features):
            raise ValueError(f"x must have a row for each case and {len(self.features)} columns, not {x.shape[1]}.")
        z = (x - self.centre) / self.spread
        return np.c_[np.ones(len(z)), z if self.centres is None else _likeness(z, self.centres) @ self.whitening]

    @property
    def labels(self) -> list[str]:
        return ["(bias)", *map(str, self.features if self.whitening is None else range(self.whitening.shape[1]))]


@dataclass(frozen=True, kw_only=True, repr=False)
class Classifier(Plotted):
    """A trained Bayes point machine.

    Its ``plot`` shows the weights with their intervals.

    Attributes
    ----------
    classes
        The two labels, sorted. Probabilities are those of the second.
    mean, covariance
        The posterior of the weights on the standardised features, with the bias first.
    precisions
        The weights' prior precisions, which the heavy-tailed prior learns.
    """

    classes: list[Any]
    basis: Basis
    prior: WeightPrior
    mean: Array
    covariance: Array
    precisions: Array
    cases: int = 0
    warnings: tuple[str, ...] = ()

    NUMBER_FORMAT = "{:.3f}"

    def predict(self, x: ArrayLike) -> Array:
        """Each case's probability of ``classes[1]``, averaged over the posterior.

        Parameters
        ----------
        x
            A row of features for each case.

        Returns
        -------
        ndarray
            A probability for each case.
        """
        design = self.basis(x)
        return special.ndtr(design @ self.mean / np.sqrt(1 + ((design @ self.covariance) * design).sum(1)))

    def update(self, x: ArrayLike, y: ArrayLike) -> "Classifier":
        """A classifier that has also seen these cases. Today's posterior is their prior, so no old case is needed.

        The standardisation and a kernel's centres stay those of the first cases.

        Parameters
        ----------
        x, y
            A row of features and a label for each new case.

        Returns
        -------
        Classifier
            A new one. This one is unchanged.
        """
        outcome = pd.Index(self.classes).get_indexer(pd.Index(np.atleast_1d(y)).astype(object))
        if (outcome < 0).any():
            raise ValueError(f"y must hold only the classes {self.classes}.")
        return warned(_train(self, self.basis(x, len(outcome)), outcome))

    @property
    def table(self) -> pd.DataFrame:
        """The posterior of each weight."""
        return Gaussian(mean=self.mean, covariance=self.covariance, labels=tuple(self.basis.labels)).table

    def _parts(self) -> Parts:
        heading = f"Bayes point machine for {self.classes[1]!r} against {self.classes[0]!r}, from {self.cases} cases"
        return [heading, self.table[["mean", "sd"]]] if self.basis.centres is None else [heading]

    def _draw(self, ax: Place) -> Drawn:
        return plot_effects(ax, self.table)


@checked
def bayes_point_machine(
    x: ArrayLike,
    y: ArrayLike,
    *,
    kernel: KernelName = "linear",
    prior: WeightPrior = "gaussian",
    length_scale: Any = None,
) -> pm.Model:
    """A probit regression of two classes on standardised features, with ``weights`` whose first is the bias.

    Parameters
    ----------
    x, y
        A row of features and a label for each case.
    kernel
        ``"rbf"`` lets the boundary curve, over ``length_scale`` SDs: by default the root of half the number of
        features. It is a Gaussian process, exactly up to 300 cases and through 300 of them beyond that.
    prior
        ``"gaussian"`` is standard normal, and suits ``expectation_propagation``. ``"heavy_tailed"`` gives each
        weight a Gamma precision with a Gamma rate, so that a few can be large while the rest shrink.
    length_scale
        ``"rbf"`` lets the boundary curve, over ``length_scale`` SDs: by default the root of half the number of
        features. It is a Gaussian process, exactly up to 300 cases and through 300 of them beyond that.

    Returns
    -------
    pm.Model
        It observes ``y``.

    References
    ----------
    Herbrich, Graepel and Campbell (2001). Bayes point machines. Journal of Machine Learning Research 1, 245-279.
    """
    basis, outcome, _ = _prepare(x, y, kernel, length_scale)
    with pm.Model(coords={"feature": basis.labels}, model=None) as model:
        precisions = 1.0
        if prior == "heavy_tailed":
            precisions = pm.Gamma("precisions", 1, pm.Gamma("rates", 1, 1, dims="feature"), dims="feature")
        _probit(basis(x) @ pm.Normal("weights", 0, tau=precisions, dims="feature"), outcome)
    return model


@checked
def train_classifier(
    x: ArrayLike,
    y: ArrayLike,
    *,
    kernel: KernelName = "linear",
    prior: WeightPrior = "gaussian",
    length_scale: Any = None,
) -> Classifier:
    """Fit :func:`bayes_point_machine`, which takes the same arguments, by expectation propagation.

    Under the heavy-tailed prior that alternates with variational updates of the precisions.

    Parameters
    ----------
    x, y
        A row of features and a label for each case.
    kernel, prior, length_scale
        As for :func:`bayes_point_machine`.

    Returns
    -------
    Classifier
        It predicts new cases, and can learn from more.

    References
    ----------
    Herbrich, Graepel and Campbell (2001). Bayes point machines. Journal of Machine Learning Research 1, 245-279.

    Minka (2001). Expectation propagation for approximate Bayesian inference. Uncertainty in Artificial Intelligence 17,
    362-369.

    Examples
    --------
    >>> classifier = train_classifier([[-2.0], [-1], [1], [2]], ["no", "no", "yes", "yes"])
    >>> classifier.predict([[0.0]]).round(2).tolist()
    [0.5]
    """
    basis, outcome, classes = _prepare(x, y, kernel, length_scale)
    unit = np.ones(len(basis.labels))
    new = Classifier(
        classes=classes, basis=basis, prior=prior, mean=0 * unit, covariance=np.diag(unit), precisions=unit
    )
    return warned(_train(new, basis(x), outcome))


def _train(before: Classifier, design: Array, outcome: Array) -> Classifier:
    precisions, doubts = before.precisions, tuple[str, ...]()
    for _ in range(MAX_ALTERNATIONS):
        start = _under(before, precisions)
        with pm.Model(model=None) as model:
            _probit(design @ pm.MvNormal("weights", start.mean, start.covariance), outcome)
        fit = quiet_fit(model, "expectation_propagation", None, generator(0), {"draws": 2})
        assert fit.gaussian is not None
        trained = replace(start, mean=fit.gaussian.mean, covariance=fit.gaussian.covariance)
        if before.prior == "heavy_tailed":
            trained = _learn_precisions(trained)
        if np.abs(np.log(trained.precisions / precisions)).max() < PRECISION_TOLERANCE:
            break
        precisions = trained.precisions
    else:
        doubts = ("The precisions did not settle. Use prior='gaussian', or fit bayes_point_machine by 'nuts'.",)
    doubts = tuple(dict.fromkeys(before.warnings + fit.warnings + doubts))
    return replace(trained, cases=before.cases + len(outcome), warnings=doubts)


def _learn_precisions(trained: Classifier) -> Classifier:
    """Coordinate ascent on q(rate) = Gamma(2, 1 + E precision) and q(precision) = Gamma(3/2, E rate + E w² / 2)."""
    for _ in range(500):
        before = trained.precisions
        trained = _under(trained, 1.5 / (2 / (1 + before) + (trained.mean**2 + trained.covariance.diagonal()) / 2))
        if np.allclose(trained.precisions, before, rtol=1e-4, atol=0):
            break
    return trained


def _under(classifier: Classifier, precisions: Array) -> Classifier:
    """Swap the prior for another, keeping what the cases have said."""
    precision = np.linalg.inv(classifier.covariance)
    covariance = np.linalg.inv(precision + np.diag(precisions - classifier.precisions))
    mean = covariance @ (precision @ classifier.mean)
    return replace(classifier, mean=mean, covariance=(covariance + covariance.T) / 2, precisions=precisions)


def _probit(score: Tensor, outcome: Array) -> None:
    """A Bernoulli with p = Φ(score), on the log scale, where a confident mistake does not round to impossible."""
    pm.CustomDist("y", score, logp=_probit_logp, random=_probit_draw, dtype="int64", observed=outcome)


def _probit_logp(outcome: Tensor, score: Tensor) -> Tensor:
    return pm.logcdf(pm.Normal.dist(), (2 * outcome - 1) * score)


def _probit_draw(score: Array, rng: np.random.Generator, size: Any = None) -> Array:
    return rng.normal(score, size=size) > 0


def _prepare(x: ArrayLike, y: ArrayLike, kernel: KernelName, length_scale: Any) -> tuple[Basis, Array, list[Any]]:
    if length_scale is not None and kernel != "rbf":
        raise ValueError("length_scale belongs to kernel='rbf'. Choose that kernel, or leave it out.")
    outcome, classes = codes(y, "y")
    if len(classes) != 2:
        raise ValueError(f"y must have two classes, not {len(classes)}: {classes[:6]}.")
    x, features = table(x, "x", len(outcome))
    basis = Basis(features=features, centre=x.mean(0), spread=spread(x))
    if kernel == "rbf":  # under these features, standard normal weights give the kernel's covariance (Nyström)
        length_scale = np.sqrt(len(features) / 2) if length_scale is None else length_scale
        require_positive(length_scale=length_scale)
        require_length(len(features), "features", length_scale=length_scale)
        basis = replace(basis, spread=basis.spread * length_scale)
        centres = (x[generator(0).permutation(len(x))[:MAX_CENTRES]] - basis.centre) / basis.spread
        values, vectors = np.linalg.eigh(_likeness(centres, centres))
        kept = values > 1e-8 * values[-1]
        basis = replace(basis, centres=centres, whitening=AMPLITUDE * vectors[:, kept] / np.sqrt(values[kept]))
    return basis, outcome, classes


def _likeness(z: Array, centres: Array) -> Array:
    return np.exp(-cdist(z, centres, "sqeuclidean") / 2)
