"""Models on which the integral of exp(logp) is not the evidence, as far as their graphs show it.

One rule decides most cases. A PyMC distribution under its own transform integrates to 1. Any other
prior is a *suspect*: its mass is in ``known_masses.py``, or ``prior_mass.py`` measures it. What no
constant can repair is refused here.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from pymc.distributions import transforms
from pymc.distributions.continuous import FlatRV, HalfFlatRV
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.multivariate import CARRV, ICARRV, _LKJCholeskyCovRV
from pymc.distributions.transforms import SimplexTransform
from pymc.distributions.truncated import TruncatedRV
from pymc.ode import DifferentialEquation
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph.basic import Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.random import basic as random
from pytensor.xtensor.type import XTensorType
from scipy.sparse.csgraph import connected_components

from bayesmodels.samplers.base import ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.blueprint import Blueprint, Names, per_structure
from bayesmodels.samplers.engine.distributions import (
    ATOMS,
    family,
    ingredients,
    is_custom,
    parameters,
    truncates_a_count,
)
from bayesmodels.samplers.engine.expressions import evaluate
from bayesmodels.samplers.recognition.observations import Score, score_of
from bayesmodels.samplers.recognition.supports import range_of
from bayesmodels.samplers.recognition.transforms import default_transform, is_default, plain
from bayesmodels.samplers.starts import scattered_points

IMPROPER = (FlatRV, HalfFlatRV)
FIELDS = (CARRV, ICARRV)  # PyMC drops their constants, which the blueprint puts back
LOCATION_SCALE = (
    random.NormalRV,
    random.StudentTRV,
    random.CauchyRV,
    random.LaplaceRV,
    random.LogisticRV,
    random.GumbelRV,
    random.LogNormalRV,
)


def refuse_hazards(density: Density) -> None:
    """Raise a ``ModelError`` if the model has no evidence, or does not determine it."""
    checks = (_of_priors, _of_fields, _of_potentials, _of_likelihoods, _of_numbers)
    if refusal := next(chain.from_iterable(check(density) for check in checks), None):
        raise ModelError(refusal)


def suspects(density: Density) -> Names:
    """The free variables whose prior may not integrate to 1."""

    def is_suspect(rv: Variable) -> bool:
        if not is_made_of_densities(density, rv) or _lacks_a_constant(density, rv) or _has_signed_scales(density, rv):
            return True
        if isinstance(rv.type, XTensorType):  # its transform holds its own bounds, so the numbers matter
            return not is_default(density.model.rvs_to_transforms[rv], rv)
        return not _keeps_its_transform(density.blueprint, rv.name)

    return tuple(rv.name for rv in density.model.free_RVs if is_suspect(rv))


def is_made_of_densities(density: Density, rv: Variable) -> bool:
    """Whether all the distributions in a variable are PyMC's own, and proper, and have no atoms."""
    return not (_has(density, rv, (*IMPROPER, *ATOMS)) or is_custom_within(density, rv.name))


def is_custom_within(density: Density, name: str) -> bool:
    return any(map(is_custom, _ingredients(density.blueprint, name)))


def can_be_invalid(density: Density) -> bool:
    """Whether some prior has parameters that are random, and so might leave their range."""
    is_nested = any(len(density.parents[name]) > 1 for name in density.names)
    return is_nested or any(isinstance(family(rv), HasInnerGraph) for rv in density.model.free_RVs)


def is_simplex(density: Density, name: str) -> bool:
    return isinstance(plain(density.model.rvs_to_transforms[density.model[name]]), SimplexTransform)


def location_scale_names(density: Density) -> Names:
    """The variables that are ``location + scale * z`` on their unconstrained scale."""
    return tuple(rv.name for rv in density.model.free_RVs if isinstance(family(rv), LOCATION_SCALE))


def has_own_term(density: Density) -> bool:
    """False if the prior of some missing data is scored with the observed part, and so counts as likelihood."""
    return not any(_has(density, rv, PartialObservedRV) for rv in density.model.free_RVs)


def solver_inputs(density: Density) -> Names:
    """The variables on which a differential equation's solution depends."""
    blueprint = density.blueprint
    solved = [node for node in toposort([*blueprint.terms.values()]) if isinstance(node.op, DifferentialEquation)]
    used = set(ancestors([x for node in solved for x in node.inputs]))
    return tuple(name for name, value in zip(density.names, blueprint.values, strict=True) if value in used)


def angles(density: Density) -> Names:
    used = density.model.rvs_to_transforms
    return tuple(rv.name for rv in density.model.free_RVs if isinstance(plain(used[rv]), transforms.CircularTransform))


@per_structure
def _ingredients(blueprint: Blueprint, name: str) -> list[Op]:
    return ingredients(blueprint.variable(name), blueprint.free + blueprint.observed)


@per_structure
def _keeps_its_transform(blueprint: Blueprint, name: str) -> bool:
    return is_default(blueprint.transforms[blueprint.variable(name)], blueprint.variable(name))


def _has(density: Density, rv: Variable, kinds: type | tuple[type, ...]) -> bool:
    return any(isinstance(op, kinds) for op in _ingredients(density.blueprint, rv.name))


def _lacks_a_constant(density: Density, rv: Variable) -> bool:
    return _has(density, rv, FIELDS) and rv.name not in density.blueprint.constants


def _has_signed_scales(density: Density, rv: Variable) -> bool:
    """Whether this is an LKJ covariance whose ``sd_dist`` may have mass on anything but positive real numbers."""
    if not isinstance(family(rv), _LKJCholeskyCovRV):
        return False
    scales = parameters(rv)[-1]
    return not (scales.dtype.startswith("float") and range_of(density, scales, np.zeros(density.size))[0] >= 0)


def _of_numbers(density: Density) -> Iterator[str]:
    model = density.model
    for rv in (rv for rv in model.basic_RVs if _has(density, rv, TruncatedRV)):
        for node in toposort([rv], blockers=[other for other in model.basic_RVs if other is not rv]):
            if truncates_a_count(node.op):
                bounds = evaluate(density, node.inputs[-2:], scattered_points(density, 4, np.random.default_rng(0)))
                if any((bound != np.round(bound)).any() for bound in bounds):
                    yield (
                        f"{rv.name!r} is a count truncated between two whole numbers, "
                        "which PyMC normalises wrongly. Round the bound."
                    )
    for rv in (rv for rv in model.observed_RVs if _has(density, rv, ATOMS)):
        if (score_of(density, rv) == Score.PROBABILITY | Score.DENSITY).any():
            yield (
                f"A value of {rv.name!r} lies on a point mass of one component, and PyMC adds to that probability the "
                "density of another. Model which values are on the point with a Bernoulli, and the others apart."
            )


def _of_potentials(density: Density) -> Iterator[str]:
    model = density.model
    if not density.likelihood:
        yield "The model has no observed variable and no Potential for a likelihood. Give its data with observed=."
    for name in (potential.name for potential in model.potentials if potential.name not in density.roles):
        if "marginalapprox_loglik" in name:
            yield (
                f"{name!r} approximates a Gaussian process's likelihood. Use gp.Marginal, "
                "or accept it with potentials='likelihood'."
            )
        if model.observed_RVs:
            yield (
                f"The Potential {name!r} could be part of the prior or of the likelihood, and the evidence differs. "
                f"Say which, with potentials={{{name!r}: 'prior'}} or 'likelihood'."
            )


def _of_priors(density: Density) -> Iterator[str]:
    shaping = [density.parents[name] for name, role in density.roles.items() if role == "prior"]
    for rv in density.model.free_RVs:
        used = density.model.rvs_to_transforms[rv]
        if _has(density, rv, IMPROPER) and not any(rv.name in parents for parents in shaping):
            yield (
                f"{rv.name!r} has an improper (flat) prior, under which the evidence is undefined. "
                "Give it a proper prior"
                + (", or declare a Potential that does with potentials=." if density.model.potentials else ".")
            )
        if _has(density, rv, ATOMS) and rv.name not in density.discrete:
            yield atom_refusal(rv.name)
        if rv.name not in density.discrete and any(map(truncates_a_count, _ingredients(density.blueprint, rv.name))):
            yield f"PyMC takes the truncated count {rv.name!r} for a continuous variable. Write it as a Categorical."
        added = used.transform_list[1:] if isinstance(used, transforms.ChainedTransform) else []
        if any(not isinstance(extra, transforms.Ordered) or extra.positive for extra in added):
            yield (
                f"transform= on {rv.name!r} acts after its default transform, and the two cut off part of its prior. "
                "Remove it, or pass it as default_transform=."
            )
        if used is None and (own := default_transform(rv)) is not None and own.ndim_supp:
            yield (
                f"Without its default transform, {rv.name!r} can leave the surface that its prior lies on. "
                "Keep the transform."
            )


def _of_fields(density: Density) -> Iterator[str]:
    for rv in (rv for rv in density.model.basic_RVs if isinstance(family(rv), FIELDS)):
        if rv.name not in density.blueprint.constants:
            yield (
                f"PyMC leaves out a part of the density of {rv.name!r} that changes with its random sigma or W, so it "
                "samples another model than the one written. Fix them, and scale the field: sigma * pm.ICAR(W=W)."
            )
        if isinstance(family(rv), ICARRV):
            if rv.ndim > 1:
                yield f"PyMC's ICAR density is that of one field, and {rv.name!r} has several. Give each a variable."
            adjacency = evaluate(density, parameters(rv)[:1], density.initial_point[None])[0][0]
            if (parts := connected_components(adjacency)[0]) > 1:
                yield (
                    f"The graph of {rv.name!r} falls into {parts} parts, and an ICAR is flat in the differences "
                    "between their levels, so it is improper. Give each part an ICAR, or link them."
                )


def _of_likelihoods(density: Density) -> Iterator[str]:
    for rv in density.model.observed_RVs:
        if _has(density, rv, MinibatchRandomVariable):
            yield f"total_size rescales the likelihood of {rv.name!r}, which is then not that of any data. Remove it."
        if density.model.rvs_to_transforms[rv] is not None:
            yield f"A transform on the observed {rv.name!r} makes PyMC score other data than you gave. Remove it."
        if _has(density, rv, IMPROPER) or _lacks_a_constant(density, rv):
            yield (
                f"PyMC's density of {rv.name!r} is not normalised (Flat, or a CAR or ICAR inside another "
                "distribution). Use a proper one, such as MvNormal."
            )


def atom_refusal(name: str) -> str:
    return (
        f"The prior of {name!r} puts mass on single points, which an integral misses. "
        "Write it as a Bernoulli indicator times a continuous variable, or leave out missing censored data."
    )
