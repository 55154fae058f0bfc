"""Variational EM with a factor-analysis M-step.

Each iteration approximates the persons' posteriors, updates the means by generalized least squares
and the covariance by `update_factor_covariance`, and moves the persons toward their new means.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from choicezoo.design.scaling import compute_prior_precision
from choicezoo.estimation.laplace_em.em import fit_penalized_mnl
from choicezoo.estimation.laplace_em.m_step import MAX_NEWTON_STEP, CovariateRegression
from choicezoo.estimation.low_rank.factor_analysis import (
    FactorCovariance,
    ScoreMoments,
    update_factor_covariance,
)
from choicezoo.estimation.low_rank.person_posteriors import (
    PersonDensity,
    PersonPosteriors,
    approximate_posteriors,
)
from choicezoo.estimation.simulated_ml.fit import match_moments
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.population import MixingDistribution
from choicezoo.parameters.random_coefficients import RandomCoefficientSpec
from choicezoo.utils.typing import FloatArray

_INITIAL_UTILITY_SD = 1.0  # over all random terms together
_PAIR_COUNT = 4  # antithetic pairs of draws per person
# Persons differ in their information, so a full step on the covariance would overshoot.
_INITIAL_STEP_LENGTH = 0.7
_MIN_STEP_LENGTH = 0.05
_MAX_REVERSAL_RATIO = 0.7  # the step length is halved if a step reverses more of the previous one
_REQUIRED_CONVERGED_ITERATIONS = 2  # consecutive


@dataclass(frozen=True, eq=False)
class LowRankResult:
    """The result of an E-step, in the units of the latent normals."""

    density: PersonDensity  # has the mixing distribution, with a smoothed transform
    covariance: FactorCovariance  # of the random terms
    posteriors: PersonPosteriors
    information: FloatArray  # (term, term), about the latent means
    converged: bool


class LowRankEM:
    """Maximizes the approximate marginal likelihood, with a weak penalty that keeps it finite.

    It starts from a multinomial logit, and each call of `run` resumes the previous one.
    """

    def __init__(
        self, likelihood: Likelihood, spec: RandomCoefficientSpec, rng: np.random.Generator
    ) -> None:
        assert spec.rank is not None and spec.correlated_indices is not None
        design = likelihood.design
        random_count = len(spec.random_indices)
        self._spec = spec
        self._transform = transform = spec.transform.to_smooth_approximation()
        self._weight = likelihood.group_weight
        self._is_correlated = np.isin(spec.random_indices, spec.correlated_indices)

        initial_sd = _INITIAL_UTILITY_SD / np.sqrt(random_count)
        mnl_mean = fit_penalized_mnl(likelihood).mean
        start = match_moments(
            mnl_mean, initial_sd / likelihood.term_scale[None], spec, design.term_scale
        )
        mean = start.mean[0]
        unit = transform.compute_latent_unit(
            transform.to_central_coefficients(mean), design.term_scale
        )
        utility_per_unit = 1 / (unit * design.term_scale)
        self._term_scale = likelihood.term_scale * utility_per_unit
        self._random_unit = 1 / self._term_scale[spec.random_indices]

        # The penalty on the means is centered at 0, or for a lognormal term at its initial value.
        self._center = np.zeros(len(mean))
        self._center[transform.lognormal_indices] = mean[transform.lognormal_indices]
        unit_products = np.outer(utility_per_unit, utility_per_unit)
        self._prior_precision = compute_prior_precision(design) * unit_products

        regressors = np.ones((likelihood.group_count, 1))
        covariates = design.person_covariates
        if spec.covariate_mask.any():
            standardized = covariates.covariates / covariates.covariate_sd
            regressors = np.column_stack([regressors, standardized])
        free_mask = np.vstack([np.ones(len(mean), bool), spec.covariate_mask.T])
        self._regression = CovariateRegression(regressors, free_mask)
        self._parameter_count = free_mask.sum() + random_count * (spec.rank + 1)
        self._noise = rng.standard_normal((likelihood.group_count, random_count, _PAIR_COUNT))

        # The state: the regression's coefficients relative to the center, the covariance in units
        # of utility, and the persons' draws, which are their means plus the offsets.
        self._effects: FloatArray = np.zeros(free_mask.shape)
        self._effects[0] = mean - self._center
        self._covariance = FactorCovariance(
            np.full(random_count, initial_sd), np.zeros((random_count, spec.rank))
        )
        self._person_means: FloatArray = np.repeat(start.mean, likelihood.group_count, axis=0)
        self._offsets: FloatArray = np.zeros((1, *self._person_means.shape))
        self._previous_hessian: FloatArray | None = None
        self._previous_step: FloatArray = np.zeros((random_count, random_count))
        self._step_length = _INITIAL_STEP_LENGTH
        self._gains = deque([np.inf], _REQUIRED_CONVERGED_ITERATIONS)  # per parameter

    def run(self, likelihood: Likelihood, max_iterations: int, tolerance: float) -> LowRankResult:
        """Iterate until the predicted gain in log-likelihood per parameter is below `tolerance`."""
        for _ in range(max_iterations):
            is_first_iteration = len(self._offsets) == 1
            density = self._make_density(likelihood)
            unique_sd, loadings = self._covariance
            posteriors = approximate_posteriors(
                density, self._person_means, self._offsets, self._previous_hessian
            )
            precision, linear_term = posteriors.compute_marginal_quadratics()
            information = np.tensordot(self._weight, precision, 1)

            gain = self._update_means(precision, linear_term, information)
            updated_density = self._make_density(likelihood)
            prior_means = updated_density.prior_means
            self._person_means = updated_density.step_toward(
                self._person_means,
                posteriors.compute_means(prior_means),
                self._offsets,
                self._term_scale,
            )
            self._offsets = posteriors.transform_noise(self._noise)
            if is_first_iteration:  # the quadratics at the population mean are too poor to reuse
                continue

            self._previous_hessian = posteriors.negative_hessian
            scores = linear_term - np.matvec(precision, prior_means)
            gain += self._update_covariance(precision, scores, information)
            self._gains.append(gain / self._parameter_count)
            if self._is_converged(tolerance):
                break

        unit = self._random_unit
        covariance = FactorCovariance(unique_sd * unit, loadings * unit[:, None])
        converged = self._is_converged(tolerance)
        return LowRankResult(density, covariance, posteriors, information, converged)

    def compute_posterior_draws(self, likelihood: Likelihood) -> LikelihoodParameters:
        """Return the persons' draws as components, which are equally likely given the choices."""
        density = self._make_density(likelihood)
        draws = [density.to_likelihood_parameters(self._person_means + x) for x in self._offsets]
        loglik = np.column_stack([likelihood.compute_group_loglik(draw) for draw in draws])
        coef = np.concatenate([draw.coef for draw in draws], axis=1)
        return LikelihoodParameters(coef, log_softmax(-loglik, axis=1))

    def _is_converged(self, tolerance: float) -> bool:
        return all(gain < tolerance for gain in self._gains)

    def _make_density(self, likelihood: Likelihood) -> PersonDensity:
        """Return the persons' density under the current population parameters."""
        indices = self._spec.random_indices
        matrix = self._covariance.to_matrix()
        random_sd = np.sqrt(np.diag(matrix))
        sd = np.zeros((1, len(self._center)))
        sd[0, indices] = random_sd * self._random_unit
        correlation = np.eye(len(self._center))
        correlation[np.ix_(indices, indices)] = matrix / np.outer(random_sd, random_sd)

        covariate_effects = None
        if len(self._effects) > 1:
            covariate_sd = likelihood.design.person_covariates.covariate_sd
            covariate_effects = self._effects[1:].T[None] / covariate_sd
        distribution = MixingDistribution(
            self._center + self._effects[:1],
            sd=sd,
            correlation_cholesky=np.linalg.cholesky(correlation),
            covariate_effects=covariate_effects,
            transform=self._transform,
        )
        return PersonDensity(likelihood, distribution, indices)

    def _update_means(
        self, precision: FloatArray, linear_term: FloatArray, information: FloatArray
    ) -> float:
        """Take a Newton step on the persons' marginal quadratics, and return its predicted gain."""
        centered_linear_term = linear_term - precision @ self._center
        target = self._regression.solve_normal_equations(
            precision[:, None], centered_linear_term[:, None], self._prior_precision, self._weight
        )
        step = target[:, 0] - self._effects
        step_size = abs(step * self._term_scale).max()
        self._effects = self._effects + step * MAX_NEWTON_STEP / max(step_size, MAX_NEWTON_STEP)
        return float(np.vdot(step @ information, step)) / 2

    def _update_covariance(
        self, precision: FloatArray, scores: FloatArray, information: FloatArray
    ) -> float:
        """Take a damped step in the covariance, and return the predicted gain of a full one."""
        indices = self._spec.random_indices
        unit = self._random_unit
        person_count = float(self._weight.sum())
        weight = self._weight / person_count
        scores = scores[:, indices] * unit
        moments = ScoreMoments(
            information[np.ix_(indices, indices)] * np.outer(unit, unit) / person_count,
            (scores.T * weight) @ scores,
            weight @ (precision[:, indices, indices] * unit**2) ** 2,
            person_count,
        )
        updated, gain = update_factor_covariance(
            self._covariance, moments, self._is_correlated, self._step_length
        )

        step = moments.information @ (updated.to_matrix() - self._covariance.to_matrix())
        previous_step = self._previous_step
        reversal = -np.vdot(step.T, previous_step)
        if reversal > _MAX_REVERSAL_RATIO * np.vdot(previous_step.T, previous_step):
            self._step_length = max(self._step_length / 2, _MIN_STEP_LENGTH)
        self._covariance, self._previous_step = updated, step
        return gain
