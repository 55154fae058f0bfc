"""The E-step: a normal approximation to each person's posterior, under any covariance matrix.

A person's latent normals b have the shape (term,), with the fixed terms at their means. Over their
posterior, their log-likelihood is approximately h'b - b'Hb / 2.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from choicezoo.estimation.laplace_em.m_step import MAX_NEWTON_STEP
from choicezoo.likelihood.likelihood import Likelihood, LikelihoodParameters
from choicezoo.parameters.population import MixingDistribution
from choicezoo.utils.typing import FloatArray, IntArray

_MAX_BACKTRACKING_STEPS = 6
_OBJECTIVE_TOLERANCE = 1e-3  # backtracking accepts a decrease this small
_MAX_HESSIAN_DRAWS = 4  # a Hessian costs far more than a gradient


@dataclass(frozen=True, eq=False)
class PersonDensity:
    """The joint density of each person's choices and latent normals (person, term)."""

    likelihood: Likelihood
    distribution: MixingDistribution  # with one component, and a `correlation_cholesky`
    random_indices: IntArray

    @property
    def prior_means(self) -> FloatArray:
        """The latent means (person, term), with one row if all persons share them."""
        covariates = self.likelihood.design.person_covariates
        return self.distribution.compute_person_means(covariates)[:, 0]

    @property
    def covariance_factor(self) -> FloatArray:
        """The Cholesky factor (term, random term) of the covariance, with 0 for fixed terms."""
        sd, cholesky = self.distribution.sd, self.distribution.correlation_cholesky
        assert sd is not None and cholesky is not None
        return np.asarray((sd.T * cholesky)[:, self.random_indices])

    def to_likelihood_parameters(self, latent_values: FloatArray) -> LikelihoodParameters:
        """Return the likelihood's parameters for `latent_values` (person, term)."""
        covariates = self.likelihood.design.person_covariates
        return self.distribution.to_likelihood_parameters(covariates, latent_values[:, None])

    def compute_log_joint(self, latent_values: FloatArray) -> FloatArray:
        """Return each person's log-likelihood minus half their squared Mahalanobis distance."""
        deviations = (latent_values - self.prior_means)[:, self.random_indices]
        cholesky = self.covariance_factor[self.random_indices]
        noise = solve_triangular(cholesky, deviations.T, lower=True)
        loglik = self.likelihood.compute_group_loglik(self.to_likelihood_parameters(latent_values))
        return np.asarray(loglik - (noise**2).sum(axis=0) / 2)

    def _backpropagate_rows(self, latent_values: FloatArray, rows: FloatArray) -> FloatArray:
        """Multiply `rows` (person, row, term) by the Jacobian of the coefficients."""
        assert self.distribution.sd is not None
        return self.distribution.transform.backpropagate_gradient(
            latent_values[:, None], self.prior_means[:, None], self.distribution.sd, rows
        ).normal

    def compute_gradient(self, latent_values: FloatArray) -> FloatArray:
        """Return the gradient (person, term) of the log-likelihood."""
        gradient = self.likelihood.compute_gradient(self.to_likelihood_parameters(latent_values))
        return self._backpropagate_rows(latent_values, gradient.coef)[:, 0]

    def compute_negative_hessian(self, latent_values: FloatArray) -> FloatArray:
        """Return the Gauss-Newton approximation (person, term, term) of the log-likelihood's H."""
        parameters = self.to_likelihood_parameters(latent_values)
        information = self.likelihood.compute_information(parameters)[:, 0]
        if self.distribution.transform.is_identity:
            return information
        half_product = self._backpropagate_rows(latent_values, information)
        return self._backpropagate_rows(latent_values, half_product.mT)

    def step_toward(
        self, means: FloatArray, target: FloatArray, offsets: FloatArray, term_scale: FloatArray
    ) -> FloatArray:
        """Move each person's mean toward `target`, halving the step until their objective rises.

        The objective is the average log joint density at the mean plus each of `offsets`.
        `term_scale` (term,) is the change in utility per unit of each latent normal. The fixed
        terms are taken from `target`.
        """

        def compute_objective(values: FloatArray) -> FloatArray:
            return np.asarray(np.mean([self.compute_log_joint(values + x) for x in offsets], 0))

        start = target.copy()
        start[:, self.random_indices] = means[:, self.random_indices]
        step = target - start
        step_size = abs(step * term_scale).max(axis=1, keepdims=True)
        step *= MAX_NEWTON_STEP / np.maximum(step_size, MAX_NEWTON_STEP)

        min_objective = compute_objective(start) - _OBJECTIVE_TOLERANCE
        for _ in range(_MAX_BACKTRACKING_STEPS):
            is_rejected = ~(compute_objective(start + step) >= min_objective)
            if not is_rejected.any():
                break
            step[is_rejected] /= 2
        return np.asarray(start + step)


class PersonPosteriors(NamedTuple):
    """Normal approximations to the persons' posteriors."""

    negative_hessian: FloatArray  # H (person, term, term)
    linear_term: FloatArray  # h (person, term)
    factor: FloatArray  # F (person, term, random term), where F F' is the posterior covariance
    log_det: FloatArray  # (person,): the log of det(F) over that of the population's factor

    def compute_means(self, prior_means: FloatArray) -> FloatArray:
        """Return the means (person, term) of the approximations under `prior_means`."""
        gradient = self.linear_term - np.matvec(self.negative_hessian, prior_means)
        return np.asarray(prior_means + np.matvec(self.factor, np.vecmat(gradient, self.factor)))

    def transform_noise(self, noise: FloatArray) -> FloatArray:
        """Map `noise` (person, random term, pair) to antithetic offsets (draw, person, term)."""
        offsets = np.moveaxis(self.factor @ noise, -1, 0)
        return np.stack([offsets, -offsets], axis=1).reshape(-1, *offsets.shape[1:])

    def compute_marginal_quadratics(self) -> tuple[FloatArray, FloatArray]:
        """Return H and h of each person's marginal log-likelihood in their prior mean."""
        products = self.negative_hessian @ self.factor
        precision = products @ products.mT
        np.subtract(self.negative_hessian, precision, out=precision)
        shrinkage = np.matvec(products, np.vecmat(self.linear_term, self.factor))
        return precision, self.linear_term - shrinkage


def approximate_posteriors(
    density: PersonDensity,
    means: FloatArray,
    offsets: FloatArray,
    previous_hessian: FloatArray | None,
) -> PersonPosteriors:
    """Match the log-likelihood's average gradient and Hessian over the draws `means + offsets`.

    `means` has the shape (person, term), and `offsets` (draw, person, term). At a fixed point, the
    result is the best normal approximation in the variational sense. An expansion at the mode would
    bias the estimate wherever the posterior is skewed, as it is for a rare attribute. The Hessian
    is averaged with any `previous_hessian`, because the undamped iteration can oscillate.
    """
    gradient = np.mean([density.compute_gradient(means + offset) for offset in offsets], axis=0)
    hessian_offsets = offsets[:_MAX_HESSIAN_DRAWS]
    negative_hessian = density.compute_negative_hessian(means + hessian_offsets[0])
    for offset in hessian_offsets[1:]:
        negative_hessian += density.compute_negative_hessian(means + offset)
    negative_hessian /= len(hessian_offsets)
    if previous_hessian is not None:
        negative_hessian += previous_hessian
        negative_hessian /= 2

    prior_factor = density.covariance_factor
    identity = np.eye(prior_factor.shape[1])
    factor = np.empty((len(means), *prior_factor.shape))
    log_det = np.empty(len(means))
    for person, matrix in enumerate(negative_hessian):
        cholesky = np.linalg.cholesky(identity + prior_factor.T @ matrix @ prior_factor)
        # NumPy has no triangular inverse, and SciPy's wrappers cost more than this routine.
        factor[person] = prior_factor @ lapack.dtrtri(cholesky.T)[0]
        log_det[person] = -np.log(cholesky.diagonal()).sum()
    linear_term = gradient + np.matvec(negative_hessian, means)
    return PersonPosteriors(negative_hessian, linear_term, factor, log_det)
