"""Laplace approximations to each person's posterior, given the mixing distribution.

A damped Gauss-Newton method finds the mode of each person's latent normals b. The log-likelihood is
then represented as the quadratic h'b - b'Hb / 2. The axis k is a segment or a taste.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from choicezoo.design.design_matrix import PersonCovariates
from choicezoo.estimation.laplace_em.m_step import MAX_NEWTON_STEP
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.likelihood.numba import person_whitening
from choicezoo.parameters.population import MixingDistribution
from choicezoo.utils.typing import FloatArray, IntArray

_MAX_NEWTON_ITERATIONS = 30
_MAX_BACKTRACKING_STEPS = 6
_LOG_JOINT_TOLERANCE = 1e-3


class PersonPrior:
    """Normal prior on the persons' latent values of the random terms.

    Points have the shape (person, k, point, random term). Without covariate effects, the person
    axis of the means has length 1.

    Attributes
    ----------
    person_means : (person, k, term), including the fixed terms.
    random_mean : (person, k, 1, random term).
    precision : (k, random term, random term), or the diagonal (k, 1, random term) if uncorrelated.
    log_det : (k,), the log determinant of the covariance's Cholesky factor.
    """

    def __init__(
        self,
        distribution: MixingDistribution,
        covariates: PersonCovariates,
        random_indices: IntArray,
    ) -> None:
        assert distribution.sd is not None
        assert distribution.component_correlation is None, "the prior is independent by k"
        self.distribution = distribution
        self.person_covariates = covariates
        self.random_indices = random_indices
        self.person_means = distribution.compute_person_means(covariates)
        sd = distribution.sd[:, random_indices]
        self.random_mean = np.ascontiguousarray(self.person_means[:, :, None, random_indices])

        self.precision = sd[:, None] ** -2.0
        self.log_det = np.log(sd).sum(axis=1)
        if distribution.correlation_cholesky is not None:
            cholesky = distribution.correlation_cholesky[
                ..., random_indices[:, None], random_indices
            ]
            precision_factor = np.linalg.inv(cholesky) / sd[:, None]
            self.precision = precision_factor.mT @ precision_factor
            self.log_det += np.log(np.diagonal(cholesky, axis1=-2, axis2=-1)).sum(axis=-1)
        self.precision = np.ascontiguousarray(self.precision)

    def compute_quadratic_form(self, deviation: FloatArray) -> FloatArray:
        """Return deviation' precision deviation, summed over k, as (person, point)."""
        if self.distribution.correlation_cholesky is None:
            weighted_deviation = deviation * self.precision
        else:
            weighted_deviation = deviation @ self.precision
        return np.asarray(np.einsum("pkmd,pkmd->pm", deviation, weighted_deviation))

    def expand_terms(self, random_values: FloatArray) -> FloatArray:
        """Expand `random_values` (person, k, random term) to (person, k, term)."""
        return insert_fixed_terms(self.person_means, self.random_indices, random_values)

    def to_likelihood_parameters(self, random_values: FloatArray) -> LikelihoodParameters:
        """Return the likelihood's parameters for `random_values` (person, k, random term)."""
        return self.distribution.to_likelihood_parameters(
            self.person_covariates, self.expand_terms(random_values)
        )

    def compute_log_joint(self, likelihood: Likelihood, points: FloatArray) -> FloatArray:
        """Return log-likelihood plus log prior (person, point), without the log(2 pi) terms."""
        logliks = [
            likelihood.compute_group_loglik(self.to_likelihood_parameters(points[:, :, i]))
            for i in range(points.shape[2])
        ]
        return (
            np.transpose(logliks)
            - self.compute_quadratic_form(points - self.random_mean) / 2
            - self.log_det.sum()
        )


def insert_fixed_terms(
    means: FloatArray, random_indices: IntArray, random_values: FloatArray
) -> FloatArray:
    """Return (..., term) with `random_values` in the random terms and `means` in the others."""
    if len(random_indices) == means.shape[-1]:
        return random_values
    values = np.broadcast_to(means, (*random_values.shape[:-1], means.shape[-1])).copy()
    values[..., random_indices] = random_values
    return values


def _compute_derivatives(
    likelihood: Likelihood, prior: PersonPrior, random_values: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return each person's negative Hessian and gradient of the log-likelihood in `random_values`.

    The shapes are (person, k, random term, random term) and (person, k, random term).
    """
    distribution = prior.distribution
    random_indices = prior.random_indices
    parameters = prior.to_likelihood_parameters(random_values)
    negative_hessian = likelihood.compute_information(parameters)
    gradient = likelihood.compute_gradient(parameters).coef

    if not distribution.transform.is_identity:
        # The Gauss-Newton approximation J'HJ is always positive semidefinite.
        assert distribution.sd is not None
        jacobian = distribution.transform.backpropagate_gradient(
            prior.expand_terms(random_values)[:, :, None],
            prior.person_means[:, :, None],
            distribution.sd[:, None],
            np.eye(gradient.shape[-1]),
        ).normal
        negative_hessian = jacobian.mT @ negative_hessian @ jacobian
        gradient = np.vecmat(gradient, jacobian)
    return (
        negative_hessian[..., random_indices[:, None], random_indices],
        gradient[..., random_indices],
    )


def compute_expected_quadratics(
    likelihood: Likelihood,
    draws: Iterable[tuple[MixingDistribution, FloatArray]],
    random_indices: IntArray,
) -> tuple[FloatArray, FloatArray]:
    """Return the H and h that match the log-likelihood's average Hessian and gradient over `draws`.

    Each draw is a mixing distribution and the persons' latent normals (person, k, term). Together
    with the prior, the result is the best Gaussian approximation in the variational sense.
    """
    sums: list[Any] = [0, 0, 0, 0]  # negative Hessian, gradient, point and number of draws
    for distribution, latent_values in draws:
        distribution = distribution._replace(
            transform=distribution.transform.to_smooth_approximation()
        )
        random_values = latent_values[..., random_indices]
        prior = PersonPrior(distribution, likelihood.design.person_covariates, random_indices)
        derivatives = _compute_derivatives(likelihood, prior, random_values)
        increments = (*derivatives, random_values, 1)
        sums = [total + increment for total, increment in zip(sums, increments, strict=True)]

    negative_hessian, gradient, center = (total / sums[3] for total in sums[:3])
    return negative_hessian, gradient + np.matvec(negative_hessian, center)


def compute_laplace_approximations(
    likelihood: Likelihood,
    distribution: MixingDistribution,
    random_indices: IntArray,
    start: FloatArray | None = None,
) -> tuple[FloatArray, FloatArray]:
    """Return each person's H and h at their posterior mode.

    H is (person, k, random term, random term) and h is (person, k, random term). The search begins
    at `start` (person, k, term), or by default at the prior means.
    """
    transform = distribution.transform.to_smooth_approximation()
    sd = distribution.sd
    scale = likelihood.design.term_scale
    assert sd is not None
    prior = PersonPrior(
        distribution._replace(transform=transform),
        likelihood.design.person_covariates,
        random_indices,
    )
    start = prior.person_means if start is None else start
    start = np.broadcast_to(start, (likelihood.group_count, *sd.shape))
    mode = start[:, :, None, random_indices].copy()

    # The change in utility per unit of each latent normal.
    term_scale = likelihood.term_scale
    if not transform.is_identity and transform.rescaling is None:
        latent_unit = transform.compute_latent_unit(
            transform.to_central_coefficients(distribution.mean), scale
        )
        term_scale = term_scale / scale / latent_unit[..., None, :]

    log_joint = prior.compute_log_joint(likelihood, mode)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        negative_hessian, gradient = _compute_derivatives(likelihood, prior, mode[:, :, 0])
        linear_term = gradient + np.matvec(negative_hessian, mode[:, :, 0])

        # Zero noise is transformed to the mode of the quadratic approximation.
        packed = person_whitening.pack_quadratics(negative_hessian, linear_term)
        step = (
            person_whitening.transform_noise(
                prior.random_mean, prior.precision, packed, np.zeros(mode.shape)
            )[0]
            - mode
        )
        step_size = abs(step * term_scale[..., random_indices]).max(axis=(1, 2, 3), keepdims=True)
        step *= MAX_NEWTON_STEP / np.maximum(step_size, MAX_NEWTON_STEP)

        # Halve each person's step until their log joint density increases.
        previous_log_joint = log_joint
        for _ in range(_MAX_BACKTRACKING_STEPS):
            trial_log_joint = prior.compute_log_joint(likelihood, mode + step)
            is_improved = (trial_log_joint > log_joint)[:, 0]
            mode[is_improved] += step[is_improved]
            step = np.where(is_improved[:, None, None, None], 0, step / 2)
            log_joint = np.fmax(trial_log_joint, log_joint)
            if not step.any():
                break

        if (log_joint - previous_log_joint).max() < _LOG_JOINT_TOLERANCE:
            break
    return negative_hessian, linear_term
