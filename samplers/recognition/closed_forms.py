"""Conjugate families under SciPy's names, on each variable's own scale."""

from collections.abc import Mapping
from functools import partial
from math import prod

import numpy as np
from scipy import special

from bayesmodels.samplers.base import Array
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.exponential_families import Categorical, Continuous, Dirichlet, Gamma, Normal
from bayesmodels.samplers.recognition.factor_graph import Colour
from bayesmodels.samplers.results import ClosedForm


def scale_of(density: Density, name: str, point: Array) -> str:
    """How a variable follows from its coordinates: ``"same"``, ``"exp"``, ``"expit"``, ``"simplex"`` or ``""``."""
    u, x = point[density.slices[name]], density.constrain(point[None])[name].ravel()
    if len(x) > len(u):
        return "simplex" if np.allclose(x.sum(), len(x) - len(u)) and (x >= 0).all() else ""
    with np.errstate(over="ignore"):
        scales = {"same": u, "exp": np.exp(u), "expit": special.expit(u)}
    return next((scale for scale, mapped in scales.items() if np.allclose(x, mapped, rtol=1e-9, atol=0)), "")


def closed_form(density: Density, name: str, found: Continuous, point: Array) -> dict[str, ClosedForm]:
    """A variable's marginals under SciPy's names, if it has one for them on the variable's own scale."""
    form = partial(_elementwise, density, name)
    match found, scale_of(density, name, point):
        case Normal(mean), "same":
            return form("norm", loc=mean, scale=np.sqrt(found.variance()))
        case Normal(mean), "exp":
            return form("lognorm", s=np.sqrt(found.variance()), scale=np.exp(mean))
        case Gamma(shape, rate, 1 | -1 as power), "exp":
            return form("gamma" if power == 1 else "invgamma", a=shape, scale=rate ** (-1 / power))
        case Gamma(shape, rate, power), "exp":
            return form("gengamma", a=shape, scale=rate ** (-1 / power), c=power + 0 * shape)
        case Dirichlet(counts), "expit":
            return form("beta", a=counts[..., 0], b=counts[..., 1])
        case Dirichlet(counts), "simplex":
            alpha = counts.reshape(*density.shapes[name][:-1], -1)
            if alpha.ndim == 1:
                return {name: ClosedForm(family="dirichlet", parameters={"alpha": alpha})}
            # SciPy's Dirichlet has one row, so a table of them is given entry by entry.
            rest = alpha.sum(-1, keepdims=True) - alpha
            return {name: ClosedForm(family="beta", parameters={"a": alpha, "b": rest})}
    return {}


def student_form(density: Density, name: str, point: Array, **parameters: Array) -> dict[str, ClosedForm]:
    """Student t marginals, which have no name once they are transformed."""
    return _elementwise(density, name, "t", **parameters) if scale_of(density, name, point) == "same" else {}


def _elementwise(density: Density, name: str, family: str, **parameters: Array) -> dict[str, ClosedForm]:
    """One of SciPy's families, from parameters that have a value for each of the variable's elements."""
    shaped = {key: x.reshape(density.shapes[name]) for key, x in parameters.items()}
    return {name: ClosedForm(family=family, parameters=shaped)}


def category_probabilities(density: Density, labels: Mapping[Colour, Categorical]) -> dict[str, ClosedForm]:
    """Each discrete variable's marginals: the probabilities of its values, from the least upwards, on a last axis."""
    tables = {colour.name: np.empty((prod(density.shapes[colour.name]), len(colour.values))) for colour in labels}
    for colour, label in labels.items():
        tables[colour.name][colour.columns - density.slices[colour.name].start] = np.exp(label.log_p[0])
    return {
        name: ClosedForm(family="multinomial", parameters={"n": np.array(1), "p": p.reshape(*density.shapes[name], -1)})
        for name, p in tables.items()
    }
