"""A hierarchical model as a plate of subjects: the density of its hyperparameters, from draws that are made once."""

from typing import NamedTuple

import numpy as np

from bayesmodels.samplers.base import Array, Terms
from bayesmodels.samplers.integration.budget import SECONDS_PER_OPERATION
from bayesmodels.samplers.integration.effects import plate
from bayesmodels.samplers.integration.effects.conditional import Peaks
from bayesmodels.samplers.integration.effects.covering import Reference, defended, proposal
from bayesmodels.samplers.integration.effects.marginal import MAX_NUMBERS, Marginal
from bayesmodels.samplers.integration.effects.plate import MIN_EFFECTIVE, Averages, Draws, Normals
from bayesmodels.samplers.integration.importance.mixture import Bell, Mixture, Part
from bayesmodels.samplers.integration.importance.sampler import CannotVouch
from bayesmodels.samplers.numerics.ascent import ascend, by_differences
from bayesmodels.samplers.numerics.sobol import power_of_two
from bayesmodels.samplers.recognition.plates import OwnValues

PILOT_DRAWS = (512, 1024)  # for each subject, in the rounds that fit its proposal and find the population
DRAWING_SHARE = 0.3  # of the budget, for the likelihood at the final draws
PICKED_AMONG = 2048  # of a subject's draws, for a point of the posterior
MAX_STORED = 2**25  # numbers
WEIGHING_WORK, FITTING_WORK = 6, 5e6  # operations for each weight, and for each subject's proposal
AGREEMENT = 1e-6  # of the size of a subject's log density
REMOTE = 30  # nats below the peak, from where a rough value of the density will do


class Populations(NamedTuple):
    """Normal distributions, by subject and then by population."""

    means: Array
    choleskys: Array


class Population:
    """An ``Integrable``. Call ``adapt`` first."""

    is_costly, can_be_bridged = True, False
    draws: list[Draws]
    _peak: float
    _laplace_error: float
    """At the peak."""

    def __init__(self, marginal: Marginal, own: OwnValues, rng: np.random.Generator):
        self.marginal, self.own, self._rng = marginal, own, rng
        self.size, self.budget = marginal.size, marginal.budget
        self.starts, self.possible_points, self.prior_draws = (
            marginal.starts,
            marginal.possible_points,
            marginal.prior_draws,
        )
        self._density, self._effects = marginal.integrand.density, marginal.effects
        self._prior = self._density.only(self._density.prior)

    @property
    def work(self) -> float:
        return WEIGHING_WORK * len(self.draws) * len(self.draws[0].values) + 3 * self.marginal.integrand.work

    def _whole(self, values: Array, effects: Array) -> Array:
        """Points of the density. The effects come by subject, row and parameter."""
        points = np.empty((len(values), self._density.size))
        points[:, self.marginal.hyperparameters] = values
        points[:, self._effects.columns] = effects.swapaxes(0, 1).reshape(len(values), -1)
        return points

    def _probed(self, values: Array) -> tuple[Array, Array, Populations]:
        """The affine map from effects to own values, and the own values' prior. Both are exact from unit steps."""
        subjects, size = self.own.cells.shape
        steps = np.vstack([np.zeros(size), np.eye(size)])
        points = self._whole(values.repeat(size + 1, 0), np.tile(steps, (subjects, len(values), 1)))

        def at_zero_and_change(flat: Array) -> tuple[Array, Array]:
            stepped = flat.reshape(len(values), size + 1, subjects, size).transpose(2, 0, 3, 1)
            return stepped[..., 0], stepped[..., 1:] - stepped[..., :1]

        offsets, matrices = at_zero_and_change(self.own.at(points))
        slopes, curvatures = at_zero_and_change(self._prior.gradient(points).gradient[:, self._effects.columns])
        is_sound = (np.abs(np.linalg.det(matrices)) > 0) & (np.linalg.eigvalsh(np.nan_to_num(curvatures))[..., -1] < 0)
        matrices[~is_sound], curvatures[~is_sound], offsets[~is_sound] = np.eye(size), -np.eye(size), np.nan
        roots = matrices @ np.linalg.cholesky(np.linalg.inv(-curvatures))
        upper = np.linalg.qr(roots.mT, "r")
        means = offsets + (matrices @ np.linalg.solve(-curvatures, slopes[..., None]))[..., 0]
        return matrices, offsets, Populations(means, upper.mT * np.sign(upper.diagonal(0, 2, 3))[..., None, :])

    def _points(self, values: Array, matrices: Array, offsets: Array, own: Array) -> Array:
        """The points at which the subjects have these own values. One row of ``values`` serves for many."""
        effects = (np.linalg.inv(matrices) @ (own - offsets)[..., None])[..., 0]
        return self._whole(np.broadcast_to(values, (own.shape[1], self.size)), effects)

    def _log_likelihood(self, centre: Array, own: Array) -> Array:
        """Each subject's terms of the density, less the population's part in them."""
        matrices, offsets, populations = self._probed(centre[None])
        parts = np.array_split(own, -(-own.size // MAX_NUMBERS), axis=1)
        log_joints = np.hstack(
            [self.marginal.conditional.log_joints(self._points(centre[None], matrices, offsets, x))[:-1] for x in parts]
        )
        if np.isnan(log_joints).any():
            raise CannotVouch("the likelihood is undefined at some draws")
        z = np.linalg.inv(populations.choleskys[:, 0]) @ (own - populations.means).mT
        log_volumes = np.linalg.slogdet(np.sqrt(2 * np.pi) * populations.choleskys)[1] - np.linalg.slogdet(matrices)[1]
        return log_joints + (z * z).sum(1) / 2 + log_volumes

    def _averages(self, populations: Populations, most: int | None = None) -> Averages:
        draws, normals = (Draws(x[:most], ratios[:most]) for x, ratios in self.draws), map(Normals.of, *populations)
        return plate.stacked(plate.averages(*each, self._rng) for each in zip(draws, normals, strict=True))

    def _integrals(self, values: Array) -> tuple[Array, Array]:
        self.budget.charge(len(values) * self.work)
        found = self._averages(self._probed(values)[2])
        points = np.tile(self.marginal.start, (len(values), 1))
        points[:, self.marginal.hyperparameters] = values
        return found.log_integrals.sum(0) + self.marginal.conditional.log_joints(points)[-1], found.effective.min(0)

    def heights(self, values: Array) -> Array:
        return np.fmax(self._integrals(values)[0], -np.inf)

    def terms(self, values: Array) -> Terms:
        parts = [self._integrals(part) for part in np.array_split(values, -(-len(values) // 512))]
        log_integrals, effective = np.hstack(parts)
        if (is_beyond := ~(effective > MIN_EFFECTIVE)).any():
            log_integrals[is_beyond] = self._if_remote(values[is_beyond], log_integrals[is_beyond])
        return Terms(np.zeros(len(values)), log_integrals)

    def _if_remote(self, values: Array, log_integrals: Array) -> Array:
        """For populations that the draws do not cover: a rough value if it is negligible, and otherwise NaN.

        The draws miss mass there, so Laplace's approximation, which owes nothing to them, must find it negligible too.
        """
        rough = np.maximum(np.fmax(log_integrals, -np.inf), self.marginal.terms(values).log_joint - self._laplace_error)
        return np.where(rough < self._peak - REMOTE, rough, np.nan)

    def _draw(self, proposals: list[Mixture], count: int, centre: Array) -> None:
        self.budget.charge(len(proposals) * (FITTING_WORK + 400 * count * self.own.cells.shape[1]))
        values, log_q = map(np.array, zip(*[plate.even_draws(q, count, self._rng) for q in proposals], strict=True))
        self.draws = list(map(Draws, values, self._log_likelihood(centre, values) - log_q))

    def adapt(self, bell: Bell, peaks: Peaks, tolerance: float) -> Bell:
        """Alternate between fitting each subject and climbing to the population's peak. Then make the final draws."""
        proposals = self._from_laplace(bell.centre, peaks)
        for count in PILOT_DRAWS:
            self._draw(proposals, count, bell.centre)
            scale = 4 * np.linalg.norm(bell.cholesky, axis=1)
            summits = ascend(self.heights, by_differences(self.heights), bell.centre[None], scale)
            if (found := Bell.at_highest(summits, self.heights)) is None:
                raise CannotVouch("the population has no peak")
            bell = found
            references = map(Reference, *[each[:, 0] for each in self._probed(bell.centre[None])[2]])
            proposals = [proposal(*each, self._rng) for each in zip(self.draws, references, strict=True)]
        self._check(bell.draw(self._rng.random((2, self.size))))
        needed = 4 * count * self.variance(bell.centre[None]) / tolerance**2
        affordable = DRAWING_SHARE * self.budget.left / SECONDS_PER_OPERATION / self.marginal.integrand.work
        self._draw(
            proposals, power_of_two(max(min(needed, affordable, MAX_STORED / self.own.cells.size), count)), bell.centre
        )
        self._peak = self.heights(bell.centre[None])[0]
        self._laplace_error = self.marginal.heights(bell.centre[None])[0] - self._peak
        return bell

    def _from_laplace(self, centre: Array, peaks: Peaks) -> list[Mixture]:
        """A first proposal for each subject, with a bell at each of its peaks."""
        (subjects, size), rows = self.own.cells.shape, len(peaks.points)
        matrices, _, populations = self._probed(centre[None])
        roots = self.marginal.conditional.spread(peaks.factors, np.tile(np.eye(size)[:, None], (subjects, rows, 1)))
        roots = matrices @ roots.reshape(subjects, size, rows, size).swapaxes(1, 2)
        centres, proposals = self.own.at(peaks.points).reshape(rows, subjects, size), []
        for subject, is_found in enumerate(np.isfinite(peaks.log_masses[:, :-1].T) | (np.arange(rows) == 0)):
            own = roots[subject, is_found]
            bells = tuple(map(Bell, centres[is_found, subject], np.linalg.cholesky(own @ own.mT)))
            prior = Bell(populations.means[subject, 0], populations.choleskys[subject, 0])
            proposals.append(defended(Part(bells, np.full(len(bells), 1 / len(bells))), bells[0], prior))
        return proposals

    def _check(self, values: Array) -> None:
        """The model's own density must give the same likelihoods under other populations."""
        some = np.array([draws.values[:16] for draws in self.draws])
        first, second = (self._log_likelihood(each, some) for each in values)
        if not np.allclose(first, second, rtol=AGREEMENT, atol=AGREEMENT):
            raise CannotVouch("the subjects' likelihoods depend on the population")

    def variance(self, values: Array) -> float:
        return float(plate.noise(self._averages(self._probed(values)[2]).copies.mean(1)).sum())

    def complete(self, values: Array) -> Array:
        """Whole points for these hyperparameters."""
        matrices, offsets, populations = self._probed(values)
        return self._points(values, matrices, offsets, self._averages(populations, PICKED_AMONG).picks)
