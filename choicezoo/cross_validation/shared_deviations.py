"""The importance proposal for a person's deviation, where all of their tastes share it.

A person has term + taste - 1 standard normal coordinates: their tastes' mean deviation in each
term, and the contrasts of their tastes' intercepts. A deviation can compensate for a missing taste,
so the posterior has a mode for each subset of tastes. The proposal is a mixture of Student-t
distributions, one for each of the person's most probable subsets.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import helmert
from scipy.special import log_softmax

from choicezoo.cross_validation.psis import compute_log_mean_exp
from choicezoo.cross_validation.student_t import compute_log_student_t, sample_radial_factor
from choicezoo.likelihood.catalog.factored import FactoredLikelihood, FactoredParameters
from choicezoo.likelihood.likelihood import Likelihood
from choicezoo.parameters.population import MixingDistribution
from choicezoo.utils.typing import FloatArray, IntArray

_MAX_SEARCHED_SUBSETS = 15
_MAX_COMPONENTS = 3
_ASCENT_STEP_COUNT = 12
_CENTERING_STEP_COUNT = 12
_FINITE_DIFFERENCE_STEP = 1e-5
_MIN_PRECISION = 0.5  # relative to the prior's. The smooth maximum is not log-concave.
_DEFENSIVE_WEIGHT = 0.03  # which is divided equally among the components


class _Evaluation(NamedTuple):
    """Each person's log joint density, without the log(2 pi) terms, at one point."""

    log_joint: FloatArray  # (person,)
    gradient: FloatArray  # (person, coordinate)
    posterior: FloatArray  # (person, subset)


class _PersonDensity:
    """The joint density of the persons' choices and coordinates, under one population."""

    def __init__(self, factored: FactoredLikelihood, population: MixingDistribution) -> None:
        correlation = population.component_correlation
        assert population.sd is not None
        assert correlation is not None
        self._factored = factored
        self._population = population
        self._log_weight = population.compute_log_weights(
            factored.likelihood.design.person_covariates
        )

        taste_count = len(population.mean)
        self._contrasts = helmert(taste_count)  # (taste - 1, taste), with orthonormal rows
        mean_sd = population.sd[0] * np.sqrt((1 + (taste_count - 1) * correlation) / taste_count)
        contrast_sd = population.sd[0] * np.sqrt(1 - correlation) @ factored.is_intercept
        self.scale = np.append(mean_sd, np.full(taste_count - 1, contrast_sd))

    def evaluate_point(self, point: FloatArray, subset: IntArray | None = None) -> _Evaluation:
        """Evaluate `point` (person, coordinate), jointly with each person's `subset` if given."""
        log_weight = self._log_weight
        if subset is not None:
            is_selected = subset[:, None] == np.arange(log_weight.shape[1])
            log_weight = np.where(is_selected, log_weight, -np.inf)

        mean = self._population.mean
        person_coef, contrast = np.split(point * self.scale, [mean.shape[1]], axis=1)
        result = self._factored.compute_gradient(
            FactoredParameters(
                mean,
                person_coef,
                contrast @ self._contrasts,
                log_weight,
                self._population.structural_parameters,
            )
        )
        gradient = np.hstack([result.person_coef, result.person_intercept @ self._contrasts.T])
        log_joint = result.loglik - np.vecdot(point, point) / 2
        return _Evaluation(log_joint, gradient * self.scale - point, result.posterior)

    def to_point(self, coef: FloatArray, rng: np.random.Generator) -> FloatArray:
        """Return the coordinates of `coef` (person, taste, term). Any with no effect are drawn."""
        deviation = coef - self._population.mean
        contrast = deviation @ self._factored.is_intercept @ self._contrasts.T
        values = np.hstack([deviation.mean(axis=1), contrast])
        has_effect = self.scale > 0
        point = values / np.where(has_effect, self.scale, 1)
        return np.where(has_effect, point, rng.normal(size=values.shape))

    def compute_principal_axes(
        self, point: FloatArray, subset: IntArray | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the SDs (person, axis) and axes (person, coordinate, axis) of a Laplace fit."""
        gradient = self.evaluate_point(point, subset).gradient
        differences = [
            gradient - self.evaluate_point(point + step, subset).gradient
            for step in _FINITE_DIFFERENCE_STEP * np.eye(len(self.scale))
        ]
        precision, axes = np.linalg.eigh(np.stack(differences, axis=1) / _FINITE_DIFFERENCE_STEP)
        return np.maximum(abs(precision), _MIN_PRECISION) ** -0.5, axes

    def find_mode(
        self, point: FloatArray, covariance: FloatArray, subset: IntArray | None = None
    ) -> tuple[FloatArray, _Evaluation]:
        """Ascend from `point`, preconditioned by `covariance`, with a step size for each person."""
        point = point.copy()
        current = self.evaluate_point(point, subset)
        step_size = np.ones(len(point))
        for _ in range(_ASCENT_STEP_COUNT):
            trial_point = point + step_size[:, None] * np.matvec(covariance, current.gradient)
            trial = self.evaluate_point(trial_point, subset)
            is_improved = trial.log_joint > current.log_joint
            for array, trial_array in zip((point, *current), (trial_point, *trial), strict=True):
                array[is_improved] = trial_array[is_improved]
            step_size *= np.where(is_improved, 1.3, 0.3)
        return point, current


class _Component(NamedTuple):
    """A normal approximation for one subset of each person, or several stacked on axis 1."""

    subset: IntArray  # (person,)
    center: FloatArray  # (person, coordinate)
    sd: FloatArray  # (person, axis)
    axes: FloatArray  # (person, coordinate, axis)
    log_mass: FloatArray  # (person,)


def _fit_component(
    density: _PersonDensity, subset: IntArray, mode: FloatArray, rng: np.random.Generator
) -> _Component:
    """Center a Laplace approximation where its expected gradient is 0.

    With few positive responses the posterior is skewed, so its mean is far from its `mode`.
    """
    sd, axes = density.compute_principal_axes(mode, subset)
    center = mode.copy()
    log_mass = np.log(sd).sum(axis=1)
    for iteration in range(_CENTERING_STEP_COUNT):
        noise = rng.standard_normal(mode.shape)
        offset = np.matvec(axes, sd * noise)
        first, second = (density.evaluate_point(center + x, subset) for x in (offset, -offset))
        step = sd * np.vecmat((first.gradient + second.gradient) / 2, axes)
        center += np.matvec(axes, sd * step.clip(-1, 1)) / (iteration + 1.5)
        elbo = (first.log_joint + second.log_joint + np.vecdot(noise, noise)) / 2
        log_mass += elbo / _CENTERING_STEP_COUNT
    return _Component(subset, center, sd, axes, log_mass)


class SharedDeviationProposal:
    """Proposes each person's coordinates, for populations near `mean_population`."""

    def __init__(
        self, likelihood: Likelihood, mean_population: MixingDistribution, rng: np.random.Generator
    ) -> None:
        temperature = float(mean_population.structural_parameters[0])
        self._factored = FactoredLikelihood.from_likelihood(likelihood, temperature)
        density = _PersonDensity(self._factored, mean_population)

        # Find one mode of the whole posterior, and from there the mode of each probable subset.
        start: FloatArray = np.zeros((likelihood.group_count, len(density.scale)))
        for _ in range(2):
            sd, axes = density.compute_principal_axes(start)
            covariance = axes * sd[:, None] ** 2 @ axes.mT
            start, evaluation = density.find_mode(start, covariance)
        subsets = np.argsort(-evaluation.posterior, axis=1).T[:_MAX_SEARCHED_SUBSETS]
        searches = [density.find_mode(start, covariance, subset) for subset in subsets]
        modes = np.array([mode for mode, _ in searches])
        ranking = np.argsort([-evaluation.log_joint for _, evaluation in searches], axis=0)

        persons = np.arange(len(start))
        components = [
            _fit_component(density, subsets[index, persons], modes[index, persons], rng)
            for index in ranking[:_MAX_COMPONENTS]
        ]
        self._components = _Component._make(
            np.stack(field, axis=1) for field in zip(*components, strict=True)
        )
        self._reference = self._evaluate_centers(density)

    def _evaluate_centers(self, density: _PersonDensity) -> tuple[FloatArray, FloatArray]:
        """Return the log joint density (person, component), and its whitened gradient."""
        subset, center, sd, axes, _ = self._components
        evaluations = map(density.evaluate_point, center.swapaxes(0, 1), subset.T, strict=True)
        log_joint, gradient, _ = (np.stack(x, axis=1) for x in zip(*evaluations, strict=True))
        return log_joint, sd * np.vecmat(gradient, axes)

    def _adapt_components(self, density: _PersonDensity) -> tuple[FloatArray, FloatArray]:
        """Return the components' log weights and centers for `density`, by one Newton step."""
        _, center, sd, axes, log_mass = self._components
        log_joint, gradient = self._evaluate_centers(density)
        step = gradient - self._reference[1]
        log_mass = log_mass + log_joint - self._reference[0] + np.vecdot(step, gradient - step / 2)
        log_weight = np.logaddexp(
            log_softmax(log_mass, axis=1) + np.log1p(-_DEFENSIVE_WEIGHT),
            np.log(_DEFENSIVE_WEIGHT / log_mass.shape[1]),
        )
        return log_weight, center + np.matvec(axes, sd * step)

    def sample_log_weights(
        self,
        population: MixingDistribution,
        person_draw: FloatArray | None,
        pair_count: int,
        rng: np.random.Generator,
    ) -> FloatArray:
        """Return the log importance weights (person, pair), averaged within antithetic pairs.

        `person_draw` (person, taste, term) is used as the first point.
        """
        density = _PersonDensity(self._factored, population)
        log_weight, center = self._adapt_components(density)
        sd, axes = self._components.sd[:, :, None], self._components.axes
        person_count, component_count, dimension_count = center.shape

        def compute_log_terms(points: FloatArray) -> FloatArray:
            """Return the weighted log densities (person, point, component) of `points`."""
            noise = (points[:, None] - center[:, :, None]) @ axes / sd
            log_density = compute_log_student_t(np.vecdot(noise, noise), dimension_count)
            return np.asarray(log_density - np.log(sd).sum(axis=3) + log_weight[..., None]).mT

        persons = np.arange(person_count)[:, None]
        gumbel = rng.gumbel(size=(person_count, pair_count, component_count))
        component = (log_weight[:, None] + gumbel).argmax(axis=2)
        noise = rng.standard_normal((person_count, 1, pair_count, dimension_count))
        noise *= sample_radial_factor((person_count, 1, pair_count, 1), dimension_count, rng)
        offsets = ((sd * noise) @ axes.mT)[persons, component, np.arange(pair_count)]
        points = center[persons, component] + offsets
        if person_draw is not None:  # its component is drawn conditional on it
            points[:, 0] = density.to_point(person_draw, rng)
            component[:, :1] = (compute_log_terms(points[:, :1]) + gumbel[:, :1]).argmax(axis=2)

        points = np.hstack([points, 2 * center[persons, component] - points])
        log_joint = np.transpose([density.evaluate_point(x)[0] for x in points.swapaxes(0, 1)])
        log_proposal = compute_log_mean_exp(compute_log_terms(points)) + np.log(component_count)
        return np.asarray(np.logaddexp(*np.hsplit(log_joint - log_proposal, 2)) - np.log(2))
