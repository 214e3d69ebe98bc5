"""Information criteria, on the scale of a log evidence. They ignore the prior, and so only approximate it.

-BIC / 2 = log p(y | best fit) - k/2 log n        -AIC / 2 = log p(y | best fit) - k
"""

from math import prod

import numpy as np

from bayesmodels.samplers.base import ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.optimise import peaks, require_small
from bayesmodels.samplers.results import Evidence, Solution
from bayesmodels.samplers.starts import scattered_points


def criterion(density: Density, rng: np.random.Generator, method: str) -> Solution:
    """``method`` is ``"bic"`` or ``"aic"``. Every free scalar counts towards k, and every likelihood term towards n.

    Values that PyMC imputes count towards neither.
    """
    imputed = _imputed(density, method)
    counted = [name for name in density.names if name not in imputed]
    density.require_continuous(method, counted)
    parameters = sum(prod(density.shapes[name]) for name in counted)
    require_small(density.size, method)
    likelihood = density.only((), density.likelihood)
    point = np.empty(0)
    if density.size:  # a maximum on a boundary is approached and never reached, so the highest point counts
        found = peaks(likelihood.gradient, scattered_points(density, 64, rng), count=8)
        point = max(found, key=lambda peak: peak.log_density).point
    terms = likelihood.factors(point[None])
    best = sum(term.sum() for term in terms.values())
    count = sum(term.size for term in terms.values())
    if method == "bic" and not density.model.observed_RVs and count == len(terms):
        raise ModelError(
            f"BIC needs the number of observations, which the Potential {density.likelihood[0]!r} hides. "
            "Leave it unsummed."
        )
    log_z = best - parameters * (np.log(count) / 2 if method == "bic" else 1)
    diagnostics = {"log_likelihood": float(best), "parameters": parameters, "observations": count}
    evidence = Evidence(log_z=float(log_z), mcse=0.0, method=method, kind="approximation", diagnostics=diagnostics)
    return Solution(points=point[None, None], evidence=evidence)


def _imputed(density: Density, method: str) -> list[str]:
    """PyMC splits a variable with missing values into ``y_observed`` and ``y_unobserved``, and joins them as ``y``."""
    joined = [each.name for each in density.model.deterministics if f"{each.name}_observed" in density.likelihood]
    imputed = [f"{name}_unobserved" for name in joined if f"{name}_unobserved" in density.names]
    for name in imputed:
        if any(name in density.parents[term] for term in density.likelihood):
            raise ModelError(f"The likelihood needs the missing {name!r}, so {method} is undefined. Use 'auto'.")
    return imputed
