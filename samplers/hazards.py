"""Models on which the integral of exp(logp) is not the evidence, as far as their graphs show it.

One rule decides most cases. A PyMC distribution under its own transform integrates to 1. Any other
prior is a *suspect*: ``normalisation.py`` measures its mass. What no constant can repair is refused here.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pymc.distributions.transforms import ChainedTransform, Ordered, _default_transform
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.basic import Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors

from bayesmodels.samplers.blueprint import Names
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.errors import ModelError
from bayesmodels.samplers.structure import structure_of

IMPROPER = {"FlatRV", "HalfFlatRV"}
ATOMS = {"DiracDeltaRV", "CensoredRV", "_HurdleRV"}  # part of their mass sits on single points
NO_CONSTANT = {"CARRV", "ICARRV"}
CUSTOM = {"CustomDistRV", "CustomSymbolicDistRV"}
PARTLY_OBSERVED = {"PartialObservedRV"}


def refuse_hazards(density: Density) -> None:
    """Raise a ``ModelError`` if the model has no evidence, or does not determine it."""
    model, memo = density.model, density.blueprint.memo
    if ("is safe", density.prior, tuple(density.roles)) not in memo:
        for refusal in (*_of_priors(density), *_of_potentials(density), *_of_likelihoods(density)):
            raise ModelError(refusal)
        memo["is safe", density.prior, tuple(density.roles)] = True
    for rv in model.basic_RVs:  # this one depends on the numbers, so each model is asked
        if type(rv.owner.op).__name__ == "TruncatedRV" and not rv.dtype.startswith("float"):
            bounds = density.evaluate(
                [x for x in rv.owner.inputs if hasattr(x, "dtype")][-2:],
                density.starts(4, np.random.default_rng(0)),
            )
            if any((bound != np.round(bound)).any() for bound in bounds):
                raise ModelError(
                    f"{rv.name!r} is a count truncated between two whole numbers, "
                    "which PyMC normalises wrongly. Round the bound."
                )


def suspects(density: Density) -> Names:
    """The free variables whose prior may not integrate to 1."""
    memo = density.blueprint.memo
    if "suspects" not in memo:
        unusual = IMPROPER | ATOMS | NO_CONSTANT | CUSTOM | {"foreign"}
        free = density.model.free_RVs
        memo["suspects"] = tuple(
            rv.name for rv in free if families(density, rv) & unusual or not _has_own_transform(density, rv)
        )
    return memo["suspects"]


def has_own_term(density: Density) -> bool:
    """False if the prior of some missing data is scored with the observed part, and so counts as likelihood."""
    memo = density.blueprint.memo
    if "has own term" not in memo:
        memo["has own term"] = not any(families(density, rv) & PARTLY_OBSERVED for rv in density.model.free_RVs)
    return memo["has own term"]


def angles(density: Density) -> Names:
    transforms = density.model.rvs_to_transforms
    return tuple(rv.name for rv in density.model.free_RVs if getattr(transforms[rv], "name", "") == "circular")


def families(density: Density, rv: Variable) -> set[str]:
    """The classes of a variable's distribution and of all those nested in it, such as a mixture's components."""
    others = [other for other in density.model.basic_RVs if other.owner is not rv.owner]
    found, pending = set(), [[v for v in ancestors([rv], blockers=others) if v not in others]]
    for variables in pending:
        for op in (variable.owner.op for variable in variables if variable.owner):
            if isinstance(op, MeasurableOp):
                found |= {kind.__name__ for kind in type(op).__mro__}
                found |= set() if type(op).__module__.startswith(("pymc.", "pytensor.")) else {"foreign"}
            if isinstance(op, HasInnerGraph):
                pending.append(list(ancestors(op.inner_outputs)))
    return found


def _has_own_transform(density: Density, rv: Variable) -> bool:
    used, own = density.model.rvs_to_transforms[rv], _default_transform(rv.owner.op, rv)
    if used is None or own is None:
        return used is None  # without a transform the density has walls, and still its whole mass
    value = density.model.rvs_to_values[rv]

    def shape_of(transform: Any) -> str:
        return structure_of(
            [value, *rv.owner.inputs], [], verbatim=[transform.backward(value, *rv.owner.inputs)]
        ).digest

    return type(used) is type(own) and shape_of(used) == shape_of(own)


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
    shaping = [density.blueprint.parents[name] for name, role in density.roles.items() if role == "prior"]
    for rv in density.model.free_RVs:
        kinds, used = families(density, rv), density.model.rvs_to_transforms[rv]
        if kinds & IMPROPER and not any(rv.name in parents for parents in shaping):
            yield (
                f"{rv.name!r} has an improper (flat) prior, under which the evidence is undefined. "
                "Give it a proper prior"
                + (", or declare a Potential that does with potentials=." if density.model.potentials else ".")
            )
        if kinds & ATOMS and rv.name not in density.discrete:
            yield atom_refusal(rv.name)
        added = used.transform_list[1:] if isinstance(used, ChainedTransform) else []
        if any(not isinstance(extra, Ordered) or extra.positive for extra in added):
            yield (
                f"transform= on {rv.name!r} acts after its default transform, and the two cut off part of its prior. "
                "Remove it, or pass it as default_transform=."
            )
        own = _default_transform(rv.owner.op, rv)
        if used is None and own is not None and own.ndim_supp:
            yield (
                f"Without its default transform, {rv.name!r} can leave the surface that its prior lies on. "
                "Keep the transform."
            )


def _of_likelihoods(density: Density) -> Iterator[str]:
    for rv in density.model.observed_RVs:
        kinds = families(density, rv)
        if "MinibatchRandomVariable" in kinds:
            yield f"total_size rescales the likelihood of {rv.name!r}, which is then not that of any data. Remove it."
        if density.model.rvs_to_transforms[rv] is not None:
            yield f"A transform on the observed {rv.name!r} makes PyMC score other data than you gave. Remove it."
        if kinds & (IMPROPER | NO_CONSTANT):
            yield (
                f"PyMC's density of {rv.name!r} is not normalised (Flat, CAR or ICAR). Use a proper one, "
                "such as MvNormal."
            )


def atom_refusal(name: str) -> str:
    return (
        f"The prior of {name!r} puts mass on single points, which an integral misses. "
        "Write it as a Bernoulli indicator times a continuous variable, or leave out missing censored data."
    )
