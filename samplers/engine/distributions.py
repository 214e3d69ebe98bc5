"""What distribution a variable has, read from the types in its graph, through every wrapper that PyMC adds.

The classes are imported, not named in text, so that a change in PyMC raises an error and never mutes a check.
"""

from collections.abc import Collection, Iterator, Sequence

import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import _HurdleRV
from pymc.distributions.truncated import TruncatedRV
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.xtensor.basic import XTensorFromTensor
from pytensor.xtensor.shape import Transpose
from pytensor.xtensor.type import XTensorType
from pytensor.xtensor.vectorization import XRV

from bayesmodels.samplers.engine.description import is_library_class, scalar_part

ROUNDING = (ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero)
FLATTENING = (ps.Clip, ps.Maximum, ps.Minimum, *ROUNDING)
ATOMS = (DiracDeltaRV, _HurdleRV, *FLATTENING)  # they put mass on single points


def positional(x: Variable) -> Variable:
    """A tensor, whether or not ``x`` names its dimensions."""
    return pt.as_tensor(x, allow_xtensor_conversion=True)


def bare(rv: Variable) -> Variable:
    """A variable as it is drawn, before its axes are named or rearranged."""
    while isinstance(rv.owner.op, Transpose | XTensorFromTensor | DimShuffle) and rv.owner.inputs[0].owner:
        rv = rv.owner.inputs[0]
    return rv


def family(rv: Variable) -> Op:
    """A variable's distribution, as the Op that it has in plain PyMC."""
    op = bare(rv).owner.op
    return op.core_op if isinstance(op, XRV) else op


def parameters(rv: Variable) -> list[Variable]:
    """A distribution's inputs, less its generators. One that is a graph of others may begin with its size."""
    node = bare(rv).owner
    if isinstance(node.op, XRV):
        return node.inputs[1 + len(node.op.extra_dims) :]
    if isinstance(node.op, RandomVariable):
        return list(node.op.dist_params(node))
    return [x for x in node.inputs if not isinstance(x.type, RandomType)]


def aligned_parameters(rv: Variable) -> list[Variable]:
    """The parameters as tensors whose axes broadcast against ``aligned(rv, rv)``."""
    op, own = bare(rv).owner.op, parameters(rv)
    core_dims = op.core_dims[0] if isinstance(op, XRV) else [()] * len(own)
    return [aligned(x, rv, core) for x, core in zip(own, core_dims, strict=True)]


def aligned(x: Variable, rv: Variable, core: Sequence[str] | None = None) -> Variable:
    """``x`` as a tensor with the variable's independent axes first, and then ``core``: by default, its others."""
    if not isinstance(x.type, XTensorType):
        return x
    op = bare(rv).owner.op
    joint = op.core_dims[1] if isinstance(op, XRV) else ()
    order = [*[dim for dim in rv.type.dims if dim not in joint], *(joint if core is None else core)]
    return x.values.dimshuffle([x.type.dims.index(dim) if dim in x.type.dims else "x" for dim in order])


def definition(rv: Variable) -> Variable | None:
    """The graph from which PyMC derives a variable's density, where it has one, as Censored and CustomDist do."""
    if not getattr(rv.owner.op, "inline_logprob", False):
        return None
    return rv.owner.op.fgraph.bind(rv.owner.inputs)[rv.index]


def values_used(variable: Variable) -> Sequence[Variable]:
    """The inputs whose values matter to a variable, leaving out those that only lend it their shape."""
    node = variable.owner
    if node is None or isinstance(node.op, Shape | Shape_i):
        return []
    return node.inputs[1:] if isinstance(scalar_part(node.op), ps.Second) else node.inputs


def is_random(graphs: Sequence[Variable], given: Collection[Variable] = ()) -> bool:
    above = walk(graphs, lambda variable: [] if variable in given else values_used(variable))
    return any(isinstance(variable.type, RandomType) for variable in above)


def ingredients(rv: Variable, model_rvs: Collection[Variable]) -> list[Op]:
    """A variable's distribution and all those nested in it, such as a mixture's components.

    With them come the scalar operations, such as a clip, that gather a range of its random values on one.
    """
    others = {other for other in model_rvs if other.owner is not rv.owner}
    found, pending, seen = list[Op](), [rv], set[Apply]()
    for graph in pending:
        for node in [node for node in toposort([graph], blockers=others) if node not in seen]:
            seen.add(node)
            found += _distributions_in(node.op)
            if getattr(node.op, "inline_logprob", False):
                pending += node.op.fgraph.bind(node.inputs)
            elif isinstance(scalar_part(node.op), FLATTENING) and is_random(node.inputs, others):
                found.append(node.op.scalar_op)
    return found


def _distributions_in(op: Op) -> Iterator[Op]:
    if isinstance(op, MeasurableOp | RNGConsumerOp):
        yield op
    for part in getattr(op, "__dict__", {}).values():  # as the base of a truncated distribution is
        if isinstance(part, RNGConsumerOp):
            yield from _distributions_in(part)
    if isinstance(op, HasInnerGraph):
        for node in toposort(op.inner_outputs):
            yield from _distributions_in(node.op)


def truncates_a_count(op: Op) -> bool:
    """PyMC gives some of these, such as a truncated Geometric, the type and the transform of a continuous variable."""
    return isinstance(op, TruncatedRV) and "int" in str(getattr(op.base_rv_op, "dtype", op.output_types[0].dtype))


def is_custom(op: Op) -> bool:
    """Whether a distribution is the user's own, of which we know nothing."""
    return not is_library_class(type(op))
