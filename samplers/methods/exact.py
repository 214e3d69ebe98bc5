"""The posterior in closed form, for conjugate models.

All normal variables together are one multivariate normal, given the rest. Once they are integrated
out, each remaining variable must have a family of its own, independent of the others. A Gamma variable
may scale the precision of normal ones, which makes the normal-gamma family and Student t marginals.

No table of updates is needed. The log joint is linear in a family's sufficient statistics, so a few of
its gradients give the posterior's parameters (``numerics/exponential_families.py``). For a coin with a
Beta(a, b) prior, they give a + heads and b + tails.

Since p(y, x) = Z p(x | y) at every x, any one point then gives the evidence. That the ratio is the
same at every point tried is the proof that the closed form is right.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from scipy import special

from bayesmodels.samplers.base import Array, Count, ModelError
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.numerics.exponential_families import Categorical, Continuous, Gamma, Normal
from bayesmodels.samplers.recognition.closed_forms import category_probabilities, closed_form, student_form
from bayesmodels.samplers.recognition.conjugacy import (
    Block,
    Joint,
    conjugate_blocks,
    far_and_near,
    matches,
    normal_readers,
)
from bayesmodels.samplers.recognition.factor_graph import Colour, FactorGraph
from bayesmodels.samplers.results import ClosedForm, Evidence, Gaussian, Solution
from bayesmodels.samplers.starts import near_initial_point, nowhere_positive

MAX_STATES = 2**16  # of a discrete network that is enumerated
MAX_COVARIANCE = 3000  # parameters, up to which the covariance matrix is kept: 72 MB
PROBES = 64


@dataclass(frozen=True)
class Posterior:
    """Independent families, and normal variables whose precision a Gamma one may scale: x | tau ~ N(m, S / tau)."""

    families: dict[Block, Continuous]
    labels: dict[Colour, Categorical]
    """Of the discrete variables, in groups whose elements share no factor."""
    columns: Array
    normal: Normal
    """Of those columns, when the other variables are at the point ``at``."""
    governor: Array
    """For each normal column, the column u of its Gamma variable."""
    power: Array
    """tau = exp(power * u): 1 if u is a log precision, -2 if a log SD, and 0 where nothing scales the column."""
    at: Array

    @property
    def _independent(self) -> list[tuple[Block | Colour, Continuous | Categorical]]:
        return [*self.families.items(), *self.labels.items()]

    def _log_stretch(self, points: Array) -> Array:
        return -self.power * (points - self.at)[:, self.governor] / 2

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        points = np.zeros((count, len(self.at)))
        for part, family in self._independent:
            points[:, part.columns] = family.draw(count, rng)
        offsets = self.normal.draw(count, rng) - self.normal.mean
        points[:, self.columns] = self.normal.mean + offsets * np.exp(self._log_stretch(points))
        return points

    def log_density(self, points: Array) -> Array:
        stretch = self._log_stretch(points)
        mean = self.normal.mean
        total = self.normal.log_density(mean + (points[:, self.columns] - mean) * np.exp(-stretch)) - stretch.sum(1)
        for part, family in self._independent:
            total += family.log_density(points[:, part.columns])
        return total


def exact(density: Density, rng: np.random.Generator, *, draws: Count = 4000) -> Solution:
    """Give a conjugate model's posterior and evidence in closed form.

    Parameters
    ----------
    density, rng
        The model's log density and the source of randomness, which ``bm.fit`` supplies.
    draws
        The posterior's independent draws to return.

    Returns
    -------
    Solution
        Draws, each variable's marginal by name, and the evidence.

    Raises
    ------
    ModelError
        If the variables are not jointly conjugate.

    References
    ----------
    Bernardo and Smith (1994). Bayesian Theory, section 5.2. Wiley.

    Chib (1995). Marginal likelihood from the Gibbs output. Journal of the American Statistical Association 90,
    1313-1321.
    """
    if not density.is_continuous.any():
        graph = FactorGraph(density, "exact")
        if sum(len(colour.columns) * np.log2(len(colour.values)) for colour in graph.colours) <= np.log2(MAX_STATES):
            return _enumerated(graph, draws, rng)
    posterior, log_z = solve_exactly(density, density, rng)
    points = posterior.draw(draws, rng)
    forms = _normal_marginals(density, posterior, points[0])
    for block, family in posterior.families.items():
        forms |= closed_form(density, block.name, family, points[0])
    forms |= category_probabilities(density, posterior.labels)
    normal = posterior.normal
    gaussian = None
    if len(posterior.columns) == density.size <= MAX_COVARIANCE:
        gaussian = Gaussian(mean=normal.mean[0], covariance=normal.covariance(), labels=density.labels)
    evidence = Evidence(log_z=log_z, mcse=0.0, method="exact", kind="exact")
    return Solution(points=points[None], closed_forms=forms, gaussian=gaussian, evidence=evidence)


def _enumerated(graph: FactorGraph, draws: int, rng: np.random.Generator) -> Solution:
    """Visit every joint state of a small discrete network, loops and all."""
    density = graph.density
    values = {k: colour.values for colour in graph.colours for k in colour.columns}
    states = np.array(list(product(*[values[k] for k in range(density.size)])), float)
    log_joint = density.log_joint(states)
    if not np.isfinite(log_z := float(special.logsumexp(log_joint))):
        raise nowhere_positive(density)
    weights = np.exp(log_joint - log_z)
    with np.errstate(divide="ignore"):
        log_p = {c: np.log(np.tensordot(weights, states[:, c.columns, None] == c.values, 1)) for c in graph.colours}
    return Solution(
        points=rng.choice(states, draws, p=weights / weights.sum())[None],
        closed_forms=category_probabilities(density, {c: Categorical(x[None], c.values) for c, x in log_p.items()}),
        evidence=Evidence(log_z=log_z, mcse=0.0, method="exact", kind="exact"),
    )


def solve_exactly(density: Density, joint: Joint, rng: np.random.Generator) -> tuple[Posterior, float]:
    """The posterior and log integral of ``joint``, which has the variables and families of ``density``."""
    for posterior in _candidates(density, joint, rng):
        is_normal = np.isin(np.arange(density.size), posterior.columns)
        with np.errstate(all="ignore"):
            probes = _probes(density, posterior, is_normal, rng)
            log_joint = joint.log_joint(probes)
        # Bayes' rule, read backwards: log Z = log p(y, x) - log p(x | y), whatever x is.
        if matches(log_joint, posterior.log_density, probes, is_normal):
            log_z = log_joint[:PROBES] - posterior.log_density(probes[:PROBES])
            return posterior, float(np.median(log_z))
    cure = "'gibbs' or 'coordinate_ascent'" if density.is_continuous.any() else "'belief_propagation'"
    raise ModelError(
        f"Each of {', '.join(map(repr, density.names[:8]))} is conjugate given the others, but together they have no "
        f"proper closed form. Use {cure}."
    )


def _candidates(density: Density, joint: Joint, rng: np.random.Generator) -> Iterator[Posterior]:
    """The closed forms that the posterior might have, cheapest first."""
    blocks = conjugate_blocks(density, "exact", rng)
    point = near_initial_point(density, 1, rng)
    colours = FactorGraph(density, "exact").colours if density.discrete else []
    if np.max(sum(colour.touches.sum(1) for colour in colours)) > 1:
        return  # some factor sees two labels, so they are not independent
    normals = [block for block in blocks if isinstance(block.given(density, point), Normal)]
    rest = [block for block in blocks if block not in normals]
    columns = np.concatenate([np.empty(0, int), *[block.columns for block in normals]])
    for read in normal_readers(len(columns)):
        together = Block("", columns, read)
        try:
            with np.errstate(all="ignore"):
                labels = {colour: colour.given(density, point) for colour in colours}
                rough = _posterior(joint, together, rest, labels, point.copy())
                if not np.isfinite(rough.log_density(rough.at[None])).all():
                    continue
                # A second pass reads the parameters at the posterior itself, where rounding matters least.
                posterior = _posterior(joint, together, rest, labels, rough.draw(1, rng))
        except np.linalg.LinAlgError:
            continue
        yield posterior


def _probes(density: Density, posterior: Posterior, is_normal: Array, rng: np.random.Generator) -> Array:
    """Draws of the posterior, and as many points in its tails."""
    drawn = posterior.draw(PROBES, rng)
    probes = far_and_near(drawn, is_normal)
    probes[:, ~density.is_continuous] = np.tile(drawn, (2, 1))[:, ~density.is_continuous]
    for colour, label in posterior.labels.items():  # a label's tails are its rare values, which draws would miss
        evenly = Categorical(np.where(np.isfinite(label.log_p), 0, -np.inf), label.values)
        probes[PROBES:, colour.columns] = evenly.draw(PROBES, rng)
    return probes


def _posterior(
    joint: Joint, together: Block[Normal], rest: list[Block], labels: dict[Colour, Categorical], at: Array
) -> Posterior:
    def normal_at(point: Array) -> Normal:
        return together.given(joint, point) if len(together.columns) else Normal(np.empty((1, 0)), np.empty((1, 0)))

    def integrated_gradients(block: Block, probes: Array) -> Array:
        """With the normal variables integrated out, the gradient is its average over them, which nodes give."""
        points = block.placed(at, probes)[:, None]
        each = [joint.gradient(together.placed(point, normal_at(point).nodes()[:, None])).gradient for point in points]
        return np.mean(each, axis=1)[:, None, block.columns]

    at[:, together.columns] = normal_at(at).mean
    families = {block: block.read(partial(integrated_gradients, block), at[:, block.columns]) for block in rest}
    normal = normal_at(at)
    governor, power = _governors(families, normal, normal_at, at)
    return Posterior(families, labels, together.columns, normal, governor, power, at[0])


def _governors(
    families: dict[Block, Continuous], normal: Normal, normal_at: Callable[[Array], Normal], at: Array
) -> tuple[Array, Array]:
    """Which Gamma variable scales each normal one, and with what power, from a single further reading.

    Every tau is multiplied by a factor of its own, from e to e². If those of three columns are e, e^1.5 and e², a
    variance that falls by e^1.5 follows the second. One that does not fall follows none.
    """
    powers = np.zeros(at.shape[1])
    for block, family in families.items():
        powers[block.columns] = family.power if isinstance(family, Gamma) else 0
    log_factors = np.linspace(1, 2, len(powers))
    nudges = np.divide(log_factors, powers, out=np.zeros_like(powers), where=powers != 0)
    log_fall = np.log(normal.variance() / normal_at(at + nudges).variance())
    place = np.nan_to_num(np.round((log_fall - 1) * (len(powers) - 1)))
    governor = np.clip(place, 0, len(powers) - 1).astype(int)
    return governor, powers[governor] * (log_fall > log_factors[0] / 2)


def _normal_marginals(density: Density, posterior: Posterior, point: Array) -> dict[str, ClosedForm]:
    """Under tau ~ Gamma(a, b), N(m, S / tau) becomes a Student t with 2a degrees of freedom and scale² = S b / a."""
    mean, variance, freedom = np.zeros((3, density.size))
    mean[posterior.columns], variance[posterior.columns] = posterior.normal.mean[0], posterior.normal.variance()
    freedom[posterior.columns] = np.inf
    for block, family in posterior.families.items():
        governed = np.flatnonzero(np.isin(posterior.governor, block.columns) & (posterior.power != 0))
        if isinstance(family, Gamma):
            own = posterior.governor[governed] - block.columns[0]
            columns = posterior.columns[governed]
            shape, rate = family.shape[0, own], family.rate[0, own]
            variance[columns] *= np.exp(family.power * posterior.at[posterior.governor[governed]]) * rate / shape
            freedom[columns] = 2 * shape
    forms: dict[str, ClosedForm] = {}
    for name, own in density.slices.items():
        if np.isinf(freedom[own]).all():
            forms |= closed_form(density, name, Normal(mean[None, own], variance[None, own] ** -0.5), point)
        elif freedom[own].all():
            forms |= student_form(density, name, point, df=freedom[own], loc=mean[own], scale=np.sqrt(variance[own]))
    return forms
