"""Simulated log-likelihood of a mixed logit, by adaptive importance sampling.

On a long panel, draws from the population distribution rarely have a high likelihood. These draws
come from the Laplace approximation to each person's posterior, within each segment. They move
smoothly with the parameters and carry importance weights. They are quasi-random and antithetic,
and come from a Student-t distribution, which has heavier tails than the normal.

A name `d_x` is the gradient of the log-likelihood with respect to `x`.
"""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import log_softmax, ndtri

from choicezoo.estimation.laplace_em.person_modes import (
    PersonPrior,
    compute_laplace_approximations,
    insert_fixed_terms,
)
from choicezoo.estimation.simulated_ml.parameterization import (
    DistributionGradient,
    PopulationParameterization,
)
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.likelihood.numba import person_whitening
from choicezoo.likelihood.numba.simd import SIMD_WIDTH
from choicezoo.parameters.population import draw_qmc_uniform
from choicezoo.utils.numerics import TINY
from choicezoo.utils.threads import get_reduction_chunk_count, map_in_threads
from choicezoo.utils.typing import FloatArray

_MIN_SD_FRACTION = 0.2  # of the smallest standard deviation that the data could distinguish from 0
_MAX_CHUNK_ELEMENTS = 60_000  # small enough to stay in cache


class ImportanceDraws(NamedTuple):
    """Standardized draws from the importance distribution."""

    points: FloatArray  # (person, 1, draw, random term), from a multivariate Student-t
    # (person, draw): the log self-normalized weight toward a standard normal, plus |point|^2 / 2.
    log_weight: FloatArray


def draw_importance_points(
    person_count: int, draw_count: int, term_count: int, rng: np.random.Generator
) -> ImportanceDraws:
    """Draw antithetic Student-t points from a Sobol sequence. `draw_count` must be even."""
    pair_count = draw_count // 2
    dof = 4 + term_count
    points = draw_qmc_uniform(person_count * pair_count, term_count + 1, rng)
    points = points.reshape(person_count, pair_count, -1)
    # The first coordinate gives the chi-squared scale.
    points = ndtri(points[..., 1:]) / np.sqrt(stats.chi2.ppf(points[..., :1], dof) / dof)
    points = np.concatenate([points, -points], axis=1)

    squared_norm = (points**2).sum(axis=-1)
    log_density_ratio = log_softmax(
        (dof + term_count) / 2 * np.log1p(squared_norm / dof) - squared_norm / 2, axis=1
    )
    return ImportanceDraws(points[:, None], log_density_ratio + squared_norm / 2)


class _SegmentDraws:
    """Importance draws of a chunk of persons within one segment.

    Attributes
    ----------
    mean : (person or 1, 1, term), the prior means.
    deviation : (person, draw, random term), the draws minus their prior means.
    weighted_deviation : `deviation` times the prior precision.
    log_weight : (person, draw), the log prior density minus the log importance density.
    latent_values, coef : (person, draw, term), before and after the coefficient transform.
    """

    def __init__(
        self,
        prior: PersonPrior,
        segment: int,
        persons: slice,
        packed_quadratics: FloatArray,
        draws: ImportanceDraws,
    ) -> None:
        assert prior.distribution.sd is not None
        mean_rows = persons if len(prior.person_means) > 1 else slice(None)
        self.random_indices = prior.random_indices
        self.transform = prior.distribution.transform
        self.sd = prior.distribution.sd[segment]
        self.mean = prior.person_means[mean_rows, segment, None]
        random_mean = prior.random_mean[mean_rows, segment : segment + 1].copy()
        precision = prior.precision[segment]

        self.kernel_inputs = random_mean, precision[None], packed_quadratics, draws.points[persons]
        random_values, log_jacobian, self.factors = person_whitening.transform_noise(
            *self.kernel_inputs
        )
        self.deviation = random_values[:, 0] - random_mean[:, 0]
        self.weighted_deviation = (
            self.deviation @ precision if len(precision) > 1 else self.deviation * precision
        )

        self.log_weight = draws.log_weight[persons] + log_jacobian[:, None] - prior.log_det[segment]
        self.log_weight -= np.vecdot(self.deviation, self.weighted_deviation) / 2
        self.latent_values = insert_fixed_terms(self.mean, self.random_indices, random_values[:, 0])
        self.coef = self.transform.to_coefficients(self.latent_values, self.mean, self.sd)

    def backpropagate_gradient(
        self, d_coef: FloatArray, posterior: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Convert `d_coef` (person, draw, term) and `posterior` (person, draw) to prior gradients.

        The results are the gradients in the means (person or 1, term), in the standard deviations
        (random term,) through the transform only, and in the precision (random term, random term)
        without its log determinant's part. This overwrites `weighted_deviation`, so call it once.
        """
        random_indices = self.random_indices
        random_count = len(self.random_indices)
        gradient = self.transform.backpropagate_gradient(
            self.latent_values, self.mean, self.sd, d_coef
        )

        def sum_draws(array: FloatArray) -> FloatArray:
            """Sum over the draws, and over the persons too if they share their mean."""
            if len(self.mean) > 1:
                return np.asarray(np.einsum("prd->pd", array))
            return np.asarray(np.einsum("prd->d", array)[None])

        self.weighted_deviation *= posterior[..., None]
        has_no_fixed_terms = random_count == len(self.sd)
        d_random_values = (
            gradient.normal if has_no_fixed_terms else gradient.normal[..., random_indices]
        ) - self.weighted_deviation
        d_random_mean, d_precision, _ = person_whitening.backpropagate_whitening(
            *self.kernel_inputs,
            self.factors,
            np.ascontiguousarray(d_random_values)[:, None],
            posterior.sum(axis=1),
        )

        d_mean = sum_draws(gradient.normal)
        d_sd: FloatArray = np.zeros(random_count)
        d_mean[:, random_indices] = d_random_mean[:, 0, 0] + sum_draws(self.weighted_deviation)
        if gradient.mean is not None:
            d_mean = d_mean + sum_draws(gradient.mean)
        if gradient.sd is not None:
            d_sd = sum_draws(gradient.sd).sum(axis=0)[random_indices]

        deviation = self.deviation.reshape(-1, random_count)
        posterior_deviation = deviation * posterior.reshape(-1, 1)
        if d_precision.shape[1] > 1:
            return d_mean, d_sd, d_precision[0] - deviation.T @ posterior_deviation / 2
        sum_of_squares = np.einsum("nd,nd->d", deviation, posterior_deviation)
        return d_mean, d_sd, np.diag(d_precision[0, 0] - sum_of_squares / 2)


class SimulatedLikelihood:
    """Simulated log-likelihood in `theta`, with importance distributions fixed at one expansion.

    Attributes
    ----------
    negative_hessian : (person, segment, random term, random term), H at `expansion_theta`.
    linear_term : (person, segment, random term), h in the log-likelihood h'b - b'Hb / 2.
    chunks : slices of persons, each with its quadratics in the kernels' packed layout.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        parameterization: PopulationParameterization,
        expansion_theta: FloatArray,
        draws: ImportanceDraws,
    ) -> None:
        self.likelihood = likelihood
        self.parameterization = parameterization
        self.importance_draws = draws
        distribution = parameterization.to_rescaled_distribution(expansion_theta)
        person_count, draw_count = draws.log_weight.shape

        segment_quadratics = [
            compute_laplace_approximations(
                likelihood, distribution.select_segment(k), parameterization.random_indices
            )
            for k in range(parameterization.segment_count)
        ]
        self.negative_hessian, self.linear_term = (
            np.hstack(arrays) for arrays in zip(*segment_quadratics, strict=True)
        )

        elements_per_person = (
            draw_count * len(parameterization.random_indices) * parameterization.segment_count
        )
        chunk_size = min(
            _MAX_CHUNK_ELEMENTS // elements_per_person,
            -(-person_count // get_reduction_chunk_count()),
        )
        chunk_size = SIMD_WIDTH * max(1, chunk_size // SIMD_WIDTH)
        person_slices = [
            slice(offset, min(offset + chunk_size, person_count))
            for offset in range(0, person_count, chunk_size)
        ]
        self.chunks = [
            (
                persons,
                person_whitening.pack_quadratics(
                    self.negative_hessian[persons], self.linear_term[persons]
                ),
            )
            for persons in person_slices
        ]

    def with_draws(self, draws: ImportanceDraws) -> SimulatedLikelihood:
        """Return the objective with other `draws` from the same importance distributions."""
        objective = copy(self)
        objective.importance_draws = draws
        return objective

    def apply_min_sd(self, theta: FloatArray) -> FloatArray:
        """Return `theta` with the Cholesky diagonal moved to a minimum distance from 0.

        At a standard deviation of 0 the likelihood is quartic, with a cusp from simulation noise.
        """
        parameterization = self.parameterization
        segment_count = parameterization.segment_count
        data_precision = (
            np.diagonal(self.negative_hessian, axis1=2, axis2=3)
            / parameterization.random_term_scale**2
        )
        variance_information = (data_precision**2).sum(axis=0) / 2 / segment_count
        min_sd = _MIN_SD_FRACTION * (variance_information + 1) ** -0.25

        zero_means = np.zeros((segment_count, len(parameterization.whitening_matrix)))
        min_cholesky = min_sd[:, None] * np.eye(len(parameterization.random_term_scale))
        min_magnitude = parameterization.pack_parameters(
            zero_means, min_cholesky, *np.zeros((2, 0))
        )
        min_magnitude = np.pad(min_magnitude, (0, len(theta) - len(min_magnitude)))
        return np.where(abs(theta) < min_magnitude, np.copysign(min_magnitude, theta), theta)

    def _make_prior(self, theta: FloatArray) -> tuple[PersonPrior, FloatArray]:
        """Return the persons' prior, and the log membership probabilities (person, segment)."""
        distribution = self.parameterization.to_rescaled_distribution(theta)
        covariates = self.likelihood.design.person_covariates
        log_prior = np.broadcast_to(
            distribution.compute_log_weights(covariates), self.linear_term.shape[:2]
        )
        return PersonPrior(
            distribution, covariates, self.parameterization.random_indices
        ), log_prior

    def _transform_draws(
        self, chunk: tuple[slice, FloatArray], prior: PersonPrior, log_prior: FloatArray
    ) -> tuple[list[_SegmentDraws], LikelihoodParameters]:
        """Return a chunk's draws by segment, and as parameters with one component per draw."""
        persons, packed = chunk
        segments = [
            _SegmentDraws(prior, k, persons, packed_segment[None], self.importance_draws)
            for k, packed_segment in enumerate(packed)
        ]
        log_weight = np.hstack(
            [segment.log_weight + log_prior[persons, k, None] for k, segment in enumerate(segments)]
        )
        if len(segments) == 1:
            coef = segments[0].coef
        else:
            coef = np.hstack([segment.coef for segment in segments])
        return segments, LikelihoodParameters(coef, log_weight)

    def __call__(self, theta: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the weighted log-likelihoods (person,), and the gradient of their sum."""
        prior, log_prior = self._make_prior(theta)
        segment_count = self.parameterization.segment_count

        def evaluate_chunk(chunk: tuple[slice, FloatArray]) -> tuple[FloatArray, ...]:
            segments, parameters = self._transform_draws(chunk, prior, log_prior)
            gradient = self.likelihood.compute_weighted_gradient(parameters, chunk[0])
            d_coef = np.split(gradient.coef, segment_count, axis=1)
            posterior = np.split(gradient.posterior, segment_count, axis=1)
            segment_gradients = map(
                _SegmentDraws.backpropagate_gradient, segments, d_coef, posterior, strict=True
            )
            d_mean, d_sd, d_precision = (
                np.array(arrays) for arrays in zip(*segment_gradients, strict=True)
            )
            return gradient.loglik, np.sum(posterior, axis=2), d_mean, d_sd, d_precision

        logliks, posteriors, d_means, d_sds, d_precisions = zip(
            *map_in_threads(evaluate_chunk, self.chunks), strict=True
        )
        loglik = np.hstack(logliks)
        posterior = np.hstack(posteriors)  # (segment, person)
        d_mean = np.hstack(d_means)
        d_sd = np.sum(d_sds, axis=0)
        d_precision = np.sum(d_precisions, axis=0)

        # The covariance acts through the precision, the log determinant and the transform.
        distribution = prior.distribution
        identity = np.eye(len(self.parameterization.random_indices))
        assert distribution.sd is not None
        is_correlated = distribution.correlation_cholesky is not None
        precision = prior.precision if is_correlated else prior.precision * identity
        d_covariance = -precision @ d_precision @ precision
        d_covariance -= posterior.sum(axis=1)[:, None, None] * precision / 2
        d_covariance += identity * (d_sd / distribution.sd[:, prior.random_indices] / 2)[:, None]

        d_effects = np.zeros((*distribution.mean.shape, 0))
        if distribution.covariate_effects is not None:
            d_effects = d_mean.mT @ prior.person_covariates.covariates
        gradient = DistributionGradient(d_mean.sum(axis=1), d_covariance, d_effects, posterior.T)
        return loglik, self.parameterization.backpropagate_gradient(theta, gradient)

    def to_likelihood_parameters(self, theta: FloatArray) -> LikelihoodParameters:
        """Return each person's draws and their log importance weights, as mixture components."""
        prior, log_prior = self._make_prior(theta)
        chunk_parameters = map_in_threads(
            lambda chunk: self._transform_draws(chunk, prior, log_prior)[1][:2], self.chunks
        )
        return LikelihoodParameters(*map(np.vstack, zip(*chunk_parameters, strict=True)))

    def compute_conditional_parameters(self, theta: FloatArray) -> LikelihoodParameters:
        """Return each person's draws and their log posterior weights, with exact censoring.

        The component axis has all draws of the first segment, then those of the second, and so on.
        """
        prior, log_prior = self._make_prior(theta)
        exact_transform = replace(prior.distribution.transform, censoring_width=0.0)
        prior.distribution = prior.distribution._replace(transform=exact_transform)

        def evaluate_chunk(chunk: tuple[slice, FloatArray]) -> tuple[FloatArray, FloatArray]:
            parameters = self._transform_draws(chunk, prior, log_prior)[1]
            return parameters.coef, self.likelihood.compute_gradient(parameters, chunk[0]).posterior

        coef, posterior = map(
            np.vstack, zip(*map_in_threads(evaluate_chunk, self.chunks), strict=True)
        )
        return LikelihoodParameters(coef, np.log(posterior + TINY))
