"""A population that the user writes in PyMC.

Its model has a variable for each parameter that it describes, with the same name and a first axis of subjects. The rest
of its variables are the hyperparameters. Each draw of the subjects is then weighted by that model's own density.
"""

from collections.abc import Callable, Sequence

import numpy as np
from pytensor.graph.traversal import ancestors

from bayesmodels.comparisons.populations.cohort import Cohort
from bayesmodels.comparisons.populations.family import Plates, References, Row
from bayesmodels.comparisons.studies.subject_fit import flatten, small_deterministics
from bayesmodels.samplers.base import Array, ModelError, listed
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine.expressions import deterministics, simulate
from bayesmodels.samplers.integration.effects.covering import Reference
from bayesmodels.samplers.integration.effects.plate import NOWHERE, Averages, tally
from bayesmodels.samplers.integration.effects.sketch import Sketch
from bayesmodels.samplers.numerics.gaussians import standard_normal_log_density
from bayesmodels.samplers.recognition.hazards import angles, suspects
from bayesmodels.samplers.starts import scattered_points
from bayesmodels.samplers.weights import log_mean_exp, normalised

MAX_NUMBERS = 2**22  # in the points that are evaluated at once
SIMULATED = 512  # draws of each subject, which give the reference
WIDENING = 1.2  # of their spread


def described(whole: Density, example: Density) -> list[str]:
    """The subject's variables that a population's model describes."""
    names = [name for name in example.names if name in whole.model.named_vars]
    for name in names:
        if name not in whole.names:
            raise ModelError(f"In the population, {name!r} must be a random variable, as in pm.Normal({name!r}, ...).")
    if not names:
        raise ModelError(f"The population has none of the subjects' variables, which are: {listed(example.names, 20)}.")
    model = whole.model
    for name in (*[x.name for x in (*model.observed_RVs, *model.potentials)], *whole.discrete, *angles(whole)):
        raise ModelError(f"A population can have no data, Potential, angle or discrete variable, and has {name!r}.")
    for name in suspects(whole):
        raise ModelError(f"In the population, the prior of {name!r} may not have a mass of 1. Use an ordinary one.")
    if len(names) == len(whole.names):
        raise ModelError("The population has no parameters of its own. For fixed priors, use bm.study.")
    return names


class CustomFamily:
    """A ``Family`` of one model."""

    is_normal, work = False, 100.0

    def __init__(self, whole: Density, cohort: Cohort, example: Density):
        self.models, self.effects = [0], dict[Row, int]()
        self._whole, self._name, self._own = whole, cohort.models[0], cohort.parameters[0]
        self._shared, subjects = self._own.shared, len(cohort.subjects)
        self.names = tuple(name for name in whole.names if name not in self._shared)
        self.density, self._hyper = whole.only(self.names), whole.columns(*self.names)
        for name in self._shared:
            if whole.shapes[name] != (subjects, *example.shapes[name]):
                shape = (subjects, *example.constrain(example.initial_point[None])[name].shape[1:])
                raise ModelError(f"In the population, {name!r} needs a row for each subject: shape={shape}.")
        self._columns = np.hstack([whole.columns(name).reshape(subjects, -1) for name in self._shared])
        self._require_one_scale(cohort, example)
        self._require_independence()

    def _require_one_scale(self, cohort: Cohort, example: Density) -> None:
        own = self._own.probes(example)
        points = np.tile(self._whole.initial_point, (len(own), 1))
        points[:, self._columns] = own[:, None, example.columns(*self._shared)]
        theirs, ours = self._whole.constrain(points), example.constrain(own)
        for name in self._shared:
            is_common = len({binding.meanings[name] for *_, binding in cohort.bound(0)}) == 1
            if self._whole.parents[name] & set(self.names) and not self._keeps_its_bounds(name, points):
                raise ModelError(f"In the population, the bounds of {name!r} must be fixed.")
            if not (is_common and np.allclose(theirs[name], ours[name][:, None])):
                raise ModelError(f"{name!r} must have the same range in the population as in every subject's model.")

    def _keeps_its_bounds(self, name: str, points: Array) -> bool:
        moved = points + np.isin(np.arange(points.shape[1]), self._hyper) / 2
        return np.allclose(self._whole.constrain(moved)[name], self._whole.constrain(points)[name])

    def _require_independence(self) -> None:
        """Each subject's terms must stay as they are when the others change, whichever half of them that is."""
        whole, subjects = self._whole, len(self._columns)
        halves = np.arange(subjects) >> np.arange(subjects.bit_length())[:, None] & 1 > 0
        halves = np.vstack([np.zeros(subjects, bool), halves, ~halves])
        first, second = scattered_points(whole, 2, np.random.default_rng(0))
        points = np.tile(first, (len(halves), 1))
        points[:, self._columns] = np.where(halves[..., None], second[self._columns], first[self._columns])
        for name, terms in whole.factors(points, whole.names).items():
            if name in self.names:
                is_apart = not whole.parents[name] & set(self._shared)
            else:
                is_apart = terms.shape[1:2] == (subjects,) and np.isclose(terms, terms[0])[~halves].all()
            if not is_apart:
                raise ModelError(f"Subjects must be independent given the population, and {name!r} ties them together.")

    def _points(self, hyper: Array, z: Array) -> Array:
        """A point of the whole model for each of the hyperparameters and each of the subjects' standard coordinates."""
        points = np.empty((len(hyper), z.shape[1], self._whole.size))
        points[..., self._hyper] = hyper[:, None]
        points[..., self._columns] = (self._own.centre + self._own.scale * z)[..., self._own.is_shared].swapaxes(0, 1)
        return points.reshape(-1, self._whole.size)

    def _log_densities(self, hyper: Array, z: Array) -> tuple[Array, dict[str, tuple[int, ...]]]:
        """By subject, point and draw; and the shapes of the terms that they sum."""
        (subjects, count, _), own = z.shape, self._own
        terms = self._whole.factors(self._points(hyper, z), self._shared)
        total = np.sum([x.reshape(len(hyper), count, subjects, -1).sum(3) for x in terms.values()], axis=0)
        kept = standard_normal_log_density(z[..., ~own.is_shared].reshape(subjects * count, (~own.is_shared).sum()))
        total = total.transpose(2, 0, 1) + kept.reshape(subjects, 1, count) + np.log(own.scale[own.is_shared]).sum()
        return np.fmax(total, NOWHERE), {name: x.shape[1:] for name, x in terms.items()}

    def _in_parts(self, points: Array, count: int) -> Sequence[slice]:
        step = max(MAX_NUMBERS // (count * self._whole.size), 1)
        return [slice(first, first + step) for first in range(0, len(points), step)]

    def log_frequencies(self, points: Array) -> Array:
        return np.zeros((1, len(points)))

    def _values(self, points: Array) -> tuple[Array, dict[str, Array]]:
        whole = np.tile(self._whole.initial_point, (len(points), 1))
        whole[:, self._hyper] = points
        return whole, self._whole.constrain(whole)

    def references(self, points: Array, rng: np.random.Generator) -> References:
        values, own = self._values(np.resize(points, (SIMULATED, points.shape[1])))[1], self._own
        x = self._whole.unconstrain(values | simulate(self._whole, values, rng, self._shared))[:, self._columns]
        z = np.nan_to_num((x - own.centre[own.is_shared]) / own.scale[own.is_shared])
        lower, median, upper = np.percentile(z, [16, 50, 84], axis=0)
        means, sds = np.zeros((len(median), len(own.labels))), np.ones((len(median), len(own.labels)))
        means[:, own.is_shared], sds[:, own.is_shared] = median, WIDENING * np.clip((upper - lower) / 2, 1e-9, 1e3)
        return [[Reference(mean, np.diag(sd), is_heavy=True) for mean, sd in zip(means, sds, strict=True)]]

    def on_sketches(self, points: Array, sketches: list[Sketch]) -> tuple[Array, Callable[[Array], Array]]:
        centres, count = sketches[0].centres, sketches[0].centres.shape[1]
        parts = self._in_parts(points, count)
        found, shapes = zip(*[self._log_densities(points[rows], centres) for rows in parts], strict=True)
        log_weights = np.concatenate(found, axis=1) + sketches[0].log_masses[:, None]

        def pullback(_: Array) -> Array:
            slopes = []
            for rows in parts:
                shares = normalised(log_weights[:, rows]).reshape(len(centres), -1).T
                weights = {name: (shares.T * np.ones((*shape[::-1], 1))).T for name, shape in shapes[0].items()}
                gradient = self._whole.weighted_gradient(self._points(points[rows], centres), weights)
                slopes.append(np.nan_to_num(gradient[:, self._hyper]).reshape(-1, count, len(self._hyper)).sum(1))
            return np.vstack(slopes)

        return log_mean_exp(log_weights)[None] + np.log(count), pullback

    def averages(
        self, points: Array, plates: Plates, references: References, shares: Array, cohort: Cohort
    ) -> list[Averages]:
        count = max(len(draws.values) for draws in plates[0])
        z = np.array([x.repeat(count // len(x), 0) for x, _ in plates[0]])
        log_ratios, parts = np.fmax([x.repeat(count // len(x)) for _, x in plates[0]], NOWHERE), []
        for rows in self._in_parts(points, count):
            log_weights = (self._log_densities(points[rows], z)[0] + log_ratios[:, None]).reshape(-1, count)
            found = tally(np.arange(count), log_weights.__getitem__, len(log_weights), cohort.rng)
            parts.append([x.reshape(len(z), -1, *x.shape[1:]) for x in found])
        found = Averages(*[np.concatenate(each, axis=1) for each in zip(*parts, strict=True)])
        return [found._replace(picks=np.take_along_axis(z, found.picks[..., None], 1))]

    def quantities(self, points: Array) -> dict[Row, Array]:
        (whole, values), model = self._values(points), self._whole.model
        subjects = {model[name] for name in self._shared}
        derived = [x for x in small_deterministics(model) if subjects.isdisjoint(ancestors([x]))]
        values = {name: values[name] for name in self.names} | deterministics(self._whole, derived, whole)
        labels, draws = flatten(values, model)
        return {(self._name, "population", label): column for label, column in zip(labels, draws.T, strict=True)}
